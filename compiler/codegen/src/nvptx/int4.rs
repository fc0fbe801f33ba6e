//! Decodes 4-bit integers to 16-bit floats, two to an instruction.
//!
//! A code is put in the low bits of a float whose last bit is worth 1. With its bits inverted and that float negative, it gives
//! `code - offset`, where the offset is 143 for `bf16`. Then `offset - zero` is exact for every `u8`, and so is the sum of the two.

use super::Nvidia;
use crate::gpu::{PartitionEmitter, Registers, twice};
use crate::mlir::{Type, Value};
use tilewright_ir::{self as ir, Elem};

/// `(a & b) ^ c`, as the table of a `lop3`.
const AND_XOR: u32 = (0xf0 & 0xcc) ^ 0xaa;
/// The bits of 2^23, whose last is worth 1.
const INTEGERS: i64 = 0x4b00_0000;

impl PartitionEmitter<'_, Nvidia> {
    /// Words with a code in the low bits of each half, and the indices of those two. Codes that are four apart lie in the two halves
    /// of a word already. A lone byte must be spread first.
    fn nibble_pairs(&self, codes: ir::Value, bytes: &[Value]) -> Vec<([usize; 2], Value)> {
        let (b, layout) = (self.b, self.layout(codes));
        if !layout.run(layout.rank() - 1).is_multiple_of(4) {
            let spread = |(i, &byte)| ([2 * i, 2 * i + 1], self.times(b.zext(byte, Type::I32), 1 << 12 | 1));
            return bytes.iter().enumerate().map(spread).collect();
        }
        let four = |(number, word): (usize, Value)| {
            (0..4).map(move |i| ([8 * number + i, 8 * number + i + 4], b.shr(word, 4 * i as u32)))
        };
        b.words(bytes, Type::I32).into_iter().enumerate().flat_map(four).collect()
    }

    pub fn dequantize_int4(&self, parts: [ir::Value; 2], [codes, scales, zeros]: &[Registers; 3]) -> Registers {
        let (b, elem) = (self.b, self.kernel.ty(parts[1]).elem);
        let (least, offset, one) = if elem == Elem::Bf16 { (0xc30f, 143.0, 0x3f80) } else { (0xe40f, 1039.0, 0x3c00) };
        let word = |half| b.int(Type::I32, twice(half));
        // Before Hopper, `bf16x2` has no other arithmetic.
        let fma = |operands: [Value; 3]| {
            b.pure_asm(&format!("fma.rn.{elem}x2 $0, $1, $2, $3;"), "=r,r,r,r", &operands, &[Type::I32])[0]
        };
        let bias = |&zero: &Value| {
            let zero = b.bitcast(b.or(b.zext(zero, Type::I32), b.int(Type::I32, INTEGERS)), Type::F32);
            let bias = b.sub(b.floats(1, 8_388_608.0 + offset), zero);
            self.narrow_pair(bias, bias, elem)
        };
        let biases: Registers = zeros.iter().map(bias).collect();
        let factors: Registers = scales.iter().map(|&scale| b.words(&[scale; 2], Type::I32)[0]).collect();
        let (mut registers, group) = (vec![scales[0]; 2 * codes.len()], 2 * codes.len() / scales.len());
        for ([low, high], pair) in self.nibble_pairs(parts[0], codes) {
            let text = format!("lop3.b32 $0, $1, $2, $3, {AND_XOR};");
            let shifted = b.pure_asm(&text, "=r,r,r,r", &[pair, word(15), word(least)], &[Type::I32])[0];
            let centred = fma([shifted, word(one), biases[low / group]]);
            [registers[low], registers[high]] = self.halves(fma([centred, factors[low / group], word(0x8000)]), elem);
        }
        registers
    }
}
