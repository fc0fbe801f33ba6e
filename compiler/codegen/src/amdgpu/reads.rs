//! Reads of the LDS: the operands of matrix instructions, and scales.

use super::copies::APART_FROM_COPIES;
use super::generation::Generation;
use super::interleave::Kind;
use super::isa::Amd;
use crate::gpu::{Isa, PartitionEmitter, Registers, Source, WordPlace, unit};
use crate::mlir::{Type, Value};
use tilewright_ir::{self as ir, Owner, Slot};

impl PartitionEmitter<'_, Amd> {
    /// Reads the consecutive elements along K that include a word. Where reads cannot transpose, the passes transpose an operand
    /// when they store it to shared memory.
    pub fn read_run(&self, source: &Source, [row, word]: WordPlace) -> Vec<(WordPlace, Value)> {
        let (buffer, layout) = (&self.kernel.buffers[source.slot.buffer], &source.layout);
        let per_word = 4 / buffer.elem.bytes();
        let count = match (source.transposed, self.isa.generation) {
            (false, _) => (1 << (layout.run(1) | unit(buffer)).trailing_zeros()) / per_word,
            (true, Generation::Cdna4) => 2,
            (true, _) => 4,
        };
        let first = word / count * count;
        let offset =
            [layout.register_offsets(0)[row as usize], layout.register_offsets(1)[(first * per_word) as usize]];
        let origin = [0, 1].map(|axis| self.origin(layout, axis));
        let words = if source.transposed {
            self.read_transposed(source.slot, origin, offset)
        } else {
            let within = self.swizzled(buffer, origin, offset);
            Amd::load_shared(self, None, Type::I32, count, self.b.offset(self.slot_start(source.slot), within))
        };
        (first..).map(|word| [row, word]).zip(words).collect()
    }

    /// A group of neighbouring lanes reads a block of 16-bit numbers in row-major order, and each gets one of its columns. The block is
    /// 4 rows of 16 on gfx950, and 8 rows of 8 on gfx1250. `origin` and `offset` are this lane's column and first row.
    fn read_transposed(&self, slot: Slot, [column, row]: [Value; 2], [across, down]: [u32; 2]) -> Registers {
        let (name, lanes, each) = match self.isa.generation {
            Generation::Cdna4 => ("rocdl.ds.read.tr16.b64", 16, 4),
            Generation::Gfx125 => ("rocdl.ds.load.tr16.b128", 8, 8),
            other => unreachable!("{other:?} has no transposed read"),
        };
        let (b, place, per_row) = (self.b, self.b.rem(self.lane, self.int(lanes)), self.int(lanes / each));
        let column = b.add(b.sub(column, place), b.mul_const(b.rem(place, per_row), each.into()));
        let within = self.swizzled(
            &self.kernel.buffers[slot.buffer],
            [b.add(row, b.div(place, per_row)), column],
            [down, across],
        );
        self.note(Kind::SharedRead);
        let numbers =
            b.value(name, &[b.offset(self.slot_start(slot), within)], Type::I16.vector(each), &[APART_FROM_COPIES]);
        b.unpack(b.bitcast(numbers, Type::I32.vector(each / 2)))
    }

    /// A `SharedLoad` in which two or four lanes take the bytes of a row in turn, as they do scales. Each reads whole words, and
    /// shifts its own bytes out of them.
    pub fn read_dealt_bytes(&self, from: Slot, result: ir::Value) -> Option<Registers> {
        let (b, buffer, layout) = (self.b, &self.kernel.buffers[from.buffer], self.layout(result));
        let is_whole = layout.rank() == 2 && [layout.extent(0), layout.extent(1)] == [buffer.rows, buffer.columns];
        let (lanes, rest) = is_whole.then(|| layout.digits(1).split_first())??;
        let is_dealt = matches!(lanes.owner, Owner::Lane { .. }) && [2, 4].contains(&lanes.size);
        if !is_dealt
            || buffer.elem.bytes() != 1
            || buffer.swizzle < 4
            || rest.iter().any(|it| it.owner != Owner::Register)
        {
            return None;
        }
        let (width, shift) = (unit(buffer), b.shl(self.origin(&layout, 1), 3));
        let row = |row: u32| {
            let read = |column| {
                let within = self.swizzled(buffer, [self.origin(&layout, 0), self.int(0)], [row, column]);
                Amd::load_shared(self, None, Type::I32, width / 4, b.offset(self.slot_start(from), within))
            };
            let words: Registers = (0..buffer.columns).step_by(width as usize).flat_map(read).collect();
            let byte = move |column: u32| {
                let shifted =
                    b.binary("arith.shrui", words[column as usize / 4], b.add_const(shift, (column % 4 * 8).into()));
                b.trunc(shifted, Type::I8)
            };
            layout.register_offsets(1).into_iter().map(byte)
        };
        Some(layout.register_offsets(0).into_iter().flat_map(row).collect())
    }
}
