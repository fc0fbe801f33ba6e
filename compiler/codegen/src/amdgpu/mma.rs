//! MFMA and WMMA.

use super::generation::Generation::{Cdna2, Cdna3, Cdna4, Gfx125, Rdna3, Rdna4};
use super::interleave::Kind;
use super::isa::{Amd, bytes_of};
use crate::gpu::{Fragment, PartitionEmitter, Registers};
use crate::mlir::{Type, Value};
use tilewright_ir::Elem::{Bf16, E4m3, E4m3Fnuz, F16, I8};
use tilewright_passes::Numbers::{self, Mx, Plain};

impl PartitionEmitter<'_, Amd> {
    /// The instruction's rows are the tile's columns, so the operands are swapped.
    pub fn matrix_instruction(&self, numbers: Numbers, [rows, columns]: [&Fragment; 2], sums: &[Value]) -> Registers {
        let (b, sums, generation) = (self.b, self.b.pack(sums), self.isa.generation);
        let is_large = sums.ty.lanes * self.gpu.lanes == 32 * 32;
        let (name, element) = match (generation, numbers) {
            (Cdna3, Plain(Bf16)) if is_large => ("mfma.f32.32x32x8bf16.1k", Type::I16),
            (Cdna3, Plain(F16)) if is_large => ("mfma.f32.32x32x8f16", Type::F16),
            (Cdna4, Plain(Bf16)) if is_large => ("mfma.f32.32x32x16.bf16", Type::BF16),
            (Cdna4, Plain(F16)) if is_large => ("mfma.f32.32x32x16.f16", Type::F16),
            (Cdna2 | Cdna3, Plain(Bf16)) => ("mfma.f32.16x16x16bf16.1k", Type::I16),
            (Cdna2 | Cdna3, Plain(F16)) => ("mfma.f32.16x16x16f16", Type::F16),
            (Cdna3, Plain(E4m3Fnuz)) => ("mfma.f32.16x16x32.fp8.fp8", Type::I64),
            (Cdna4, Plain(Bf16)) => ("mfma.f32.16x16x32.bf16", Type::BF16),
            (Cdna4, Plain(F16)) => ("mfma.f32.16x16x32.f16", Type::F16),
            (Cdna4, Plain(E4m3) | Mx(_)) => ("mfma.scale.f32.16x16x128.f8f6f4", Type::I32),
            (Rdna3 | Rdna4, Plain(Bf16)) => ("wmma.f32.16x16x16.bf16", Type::I16),
            (Rdna3 | Rdna4, Plain(F16)) => ("wmma.f32.16x16x16.f16", Type::F16),
            (Rdna4, Plain(E4m3)) => ("wmma.f32.16x16x16.fp8.fp8", Type::I32),
            (Gfx125, Plain(Bf16)) => ("wmma.f32.16x16x32.bf16", Type::BF16),
            (Gfx125, Plain(F16)) => ("wmma.f32.16x16x32.f16", Type::F16),
            (Gfx125, Plain(E4m3)) => ("wmma.f32.16x16x64.fp8.fp8", Type::I32),
            (Gfx125, Mx(_)) => ("wmma.scale.f32.16x16x128.f8f6f4", Type::I32),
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
        // An operand of 16 rows of 128 has a kibibyte if it is FP4, which is format 4. E4M3 is format 0.
        let [x_format, y_format] =
            [x, y].map(|it| self.int(if bytes_of(it.ty) * self.gpu.lanes == 1024 { 4 } else { 0 }));
        let [x_scale, y_scale] = [columns, rows].map(|it| it.scale.unwrap_or(zero));
        self.note(Kind::Matrix);
        let operands = match (generation, numbers) {
            // If both scales are constant zeros, LLVM selects the unscaled instruction.
            (Cdna4, Plain(E4m3) | Mx(_)) => vec![x, y, sums, x_format, y_format, zero, x_scale, zero, y_scale],
            (Gfx125, Mx(_)) => {
                vec![x_format, x, y_format, y, plain, sums, zero, zero, x_scale, zero, zero, y_scale, no, no]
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
