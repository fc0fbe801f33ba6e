//! `mma.sync`, and `ldmatrix` to feed it.

use super::Nvidia;
use super::mma::{scaled_kind, types_of};
use super::ptx::{constraint, operand_list};
use crate::gpu::{Fragment, PartitionEmitter, Registers, Source, WordPlace};
use crate::mlir::{Type, Value};
use tilewright_passes::Numbers;

impl PartitionEmitter<'_, Nvidia> {
    /// Reads four matrices of 8 rows of 16 bytes: two words of two of the thread's rows. Lanes 8i to 8i + 7 give the addresses of the
    /// rows of matrix i, as the buffer holds it.
    pub fn read_matrices(&self, source: &Source, place: WordPlace) -> Vec<(WordPlace, Value)> {
        let (b, buffer, rows) = (self.b, &self.kernel.buffers[source.slot.buffer], source.layout.register_offsets(0));
        let ([row, word], width) = (place.map(|at| at & !1), 16 / buffer.elem.bytes());
        // With no next row, the last is read twice.
        let next = (row + 1).min(rows.len() as u32 - 1);
        let bits = |shift, count: i64| b.and_const(b.shr(self.lane, shift), (1 << count) - 1);
        // The matrices are loaded in the register order of `mma.sync`, to avoid moves.
        let (row_bit, word_bit) = if source.rows > 1 { (0, 1) } else { (1, 0) };
        let down = b.mul_const(bits(3 + row_bit, 1), (rows[next as usize] - rows[row as usize]).into());
        let mut origin =
            [b.add(self.warp_origin(&source.layout, 0), down), b.mul_const(bits(3 + word_bit, 1), width.into())];
        let mut offset = [rows[row as usize], width * word];
        if source.transposed {
            origin.reverse();
            offset.reverse();
        }
        origin[0] = b.add(origin[0], bits(0, 3));
        let address = b.offset(self.slot_start(source.slot), self.swizzled(buffer, origin, offset));
        let mode = if source.transposed { ".trans" } else { "" };
        let text = format!("ldmatrix.sync.aligned.m8n8.x4{mode}.shared.b16 {}, [$4];", operand_list(0, 4));
        let places = (0..4).map(|i| [[row, next][i >> row_bit & 1], word + (i >> word_bit & 1) as u32]);
        places.zip(self.ptx().asm(&text, &[Type::I32; 4], 0, &[address])).collect()
    }

    pub fn mma_sync(&self, numbers: Numbers, [rows, columns]: [&Fragment; 2], sums: &[Value]) -> Registers {
        if numbers.blocks().is_some() {
            return self.block_scaled_sync(numbers, [rows, columns], sums);
        }
        let lists = [(0, 4), (4, 4), (8, 2), (10, 4)].map(|(first, count)| operand_list(first, count)).join(", ");
        let ((sum, [sums_name, name]), depth) = (types_of(numbers), 256 / numbers.bits());
        let text = format!("mma.sync.aligned.m16n8k{depth}.row.col.{sums_name}.{name}.{name}.{sums_name} {lists};");
        let constraints = "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f".replace('f', constraint(sum));
        self.b.asm(&text, &constraints, &[&rows.words, &columns.words, sums].concat(), &[sum; 4])
    }

    /// Each operand's scales are in the low bytes of a word. Those of the rows come from the first two lanes of each four.
    fn block_scaled_sync(&self, numbers: Numbers, operands: [&Fragment; 2], sums: &[Value]) -> Registers {
        // FP4 beside FP8 has half the words.
        let is_narrow = [operands[0].words.len() < 4, operands[1].words.len() < 2];
        let [a, b] = is_narrow.map(|is_narrow| if is_narrow || numbers.bits() == 4 { "e2m1" } else { "e4m3" });
        let (kind, scale, mask) = scaled_kind(numbers);
        let lists = [(0, 4), (4, 4), (8, 2), (10, 4)].map(|(first, count)| operand_list(first, count)).join(", ");
        let text = format!(
            "mma.sync.aligned.m16n8k{}.row.col.{kind}.f32.{a}.{b}.f32.{scale} {lists}, $14, {{0, 0}}, $15, {{0, 0}};",
            256 / numbers.bits()
        );
        let [rows, columns] = [0, 1].map(|side| {
            if is_narrow[side] { self.in_bytes(&operands[side].words) } else { operands[side].words.clone() }
        });
        let scales = operands.map(|it| self.b.and_const(it.scale.expect("codes have scales"), mask));
        self.b.asm(
            &text,
            "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f,r,r",
            &[&rows, &columns, sums, &scales].concat(),
            &[Type::F32; 4],
        )
    }

    /// Puts each E2M1 code in bits 2 to 5 of a byte. Gives the first four codes of each word, and then the last four of each.
    fn in_bytes(&self, words: &[Value]) -> Registers {
        let b = self.b;
        let half = |selector: u32, word: Value| {
            let apart = [b.mul_const(word, 4), b.shr(word, 2)].map(|it| b.and_const(it, 0x3c3c_3c3c));
            b.pure_asm(&format!("prmt.b32 $0, $1, $2, {selector:#x};"), "=r,r,r", &apart, &[Type::I32])[0]
        };
        [0x5140, 0x7362].into_iter().flat_map(|selector| words.iter().map(move |&word| half(selector, word))).collect()
    }
}
