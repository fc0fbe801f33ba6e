//! MFMA and WMMA, and the reads that feed them.

use super::generation::Generation::{Cdna2, Cdna3, Cdna4, Gfx125, Rdna3, Rdna4};
use super::isa::Amd;
use crate::gpu::{Fragment, Isa, PartitionEmitter, Registers, Source, WordPlace, unit};
use crate::mlir::{Type, Value};
use tilewright_ir::Elem::{Bf16, E4m3, E4m3Fnuz, F16, I8};
use tilewright_passes::Numbers::{self, Mxfp4, Plain};

impl PartitionEmitter<'_, Amd> {
    /// Reads the consecutive elements along K that include a word. The passes transpose an operand that needs it when
    /// they store it to shared memory.
    pub fn read_run(&self, source: &Source, [row, word]: WordPlace) -> Vec<(WordPlace, Value)> {
        let (buffer, layout) = (&self.kernel.buffers[source.slot.buffer], &source.layout);
        let per_word = 4 / buffer.elem.bytes();
        let count = (1 << (layout.run(1) | unit(buffer)).trailing_zeros()) / per_word;
        let first = word / count * count;
        let offset =
            [layout.register_offsets(0)[row as usize], layout.register_offsets(1)[(first * per_word) as usize]];
        let within = self.swizzled(buffer, [0, 1].map(|axis| self.origin(layout, axis)), offset);
        let words = Amd::load_shared(self, None, Type::I32, count, self.b.offset(self.slot_start(source.slot), within));
        (first..).map(|word| [row, word]).zip(words).collect()
    }

    /// The instruction's rows are the tile's columns, so the operands are swapped.
    pub fn matrix_instruction(&self, numbers: Numbers, [rows, columns]: [&Fragment; 2], sums: &[Value]) -> Registers {
        let (b, sums, generation) = (self.b, self.b.pack(sums), self.isa.generation);
        let (name, element) = match (generation, numbers) {
            (Cdna2 | Cdna3, Plain(Bf16)) => ("mfma.f32.16x16x16bf16.1k", Type::I16),
            (Cdna2 | Cdna3, Plain(F16)) => ("mfma.f32.16x16x16f16", Type::F16),
            (Cdna3, Plain(E4m3Fnuz)) => ("mfma.f32.16x16x32.fp8.fp8", Type::I64),
            (Cdna4, Plain(Bf16)) => ("mfma.f32.16x16x32.bf16", Type::BF16),
            (Cdna4, Plain(F16)) => ("mfma.f32.16x16x32.f16", Type::F16),
            (Cdna4, Plain(E4m3) | Mxfp4) => ("mfma.scale.f32.16x16x128.f8f6f4", Type::I32),
            (Rdna3 | Rdna4, Plain(Bf16)) => ("wmma.f32.16x16x16.bf16", Type::I16),
            (Rdna3 | Rdna4, Plain(F16)) => ("wmma.f32.16x16x16.f16", Type::F16),
            (Rdna4, Plain(E4m3)) => ("wmma.f32.16x16x16.fp8.fp8", Type::I32),
            (Gfx125, Plain(Bf16)) => ("wmma.f32.16x16x32.bf16", Type::BF16),
            (Gfx125, Plain(F16)) => ("wmma.f32.16x16x32.f16", Type::F16),
            (Gfx125, Plain(E4m3)) => ("wmma.f32.16x16x64.fp8.fp8", Type::I32),
            (Cdna2, Plain(I8)) => ("mfma.i32.16x16x16i8", Type::I32),
            (Cdna3, Plain(I8)) => ("mfma.i32.16x16x32.i8", Type::I64),
            (Cdna4, Plain(I8)) => ("mfma.i32.16x16x64.i8", Type::I32),
            (Rdna3 | Rdna4, Plain(I8)) => ("wmma.i32.16x16x16.iu8", Type::I32),
            (Gfx125, Plain(I8)) => ("wmma.i32.16x16x64.iu8", Type::I32),
            _ => unreachable!("{generation:?} has no matrix instruction for {numbers}"),
        };
        let [x, y] = [columns, rows].map(|Fragment { words, .. }| {
            b.bitcast(b.pack(words), element.vector(32 * words.len() as u32 / element.lane_bits()))
        });
        let (zero, no, signed, plain) = (self.int(0), b.bool(false), b.bool(true), b.zero(Type::I16));
        let operands = match (generation, numbers) {
            // If both scales are constant zeros, LLVM selects the unscaled instruction.
            (Cdna4, Plain(E4m3) | Mxfp4) => {
                let format = self.int(if numbers == Mxfp4 { 4 } else { 0 });
                let [x_scale, y_scale] =
                    [columns, rows].map(|it| it.scale.map_or(zero, |byte| b.zext(byte, Type::I32)));
                vec![x, y, sums, format, format, zero, x_scale, zero, y_scale]
            }
            (Cdna2 | Cdna3 | Cdna4, _) => vec![x, y, sums, zero, zero, zero],
            (Rdna3 | Rdna4, Plain(I8)) => vec![signed, x, signed, y, sums, no],
            (Gfx125, Plain(I8)) => vec![signed, x, signed, y, sums, no, no, no],
            (Rdna3 | Rdna4, _) => vec![x, y, sums],
            (Gfx125, Plain(E4m3)) => vec![x, y, plain, sums, no, no],
            (Gfx125, _) => vec![no, x, no, y, plain, sums, no, no],
        };
        b.unpack(self.call(name, &operands, sums.ty))
    }
}
