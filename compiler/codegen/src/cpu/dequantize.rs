//! `Dequantize` at a point, so that a dot decodes its weights in registers, straight from their tensor.

use super::emitter::Reg;
use super::host;
use super::loops::Point;
use super::read::Reader;
use crate::mlir::Type;
use tilewright_ir::{Elem, Value};

impl Reader<'_> {
    /// `len` is the length of the result's last axis.
    pub fn dequantize(&mut self, codes: Value, scales: Value, len: u32, point: &Point) -> Reg {
        let (b, math) = (self.e.b, self.e.math);
        let [code_elem, scale_elem] = [codes, scales].map(|value| self.e.kernel.ty(value).elem);
        let scale = self.read_shared(scales, len, point, |scale| math.widen_scale(scale, scale_elem));
        let number = if code_elem == Elem::U8 {
            let nibbles = self.nibbles(codes, len, point);
            self.widen_e2m1(nibbles)
        } else {
            self.read_shared(codes, len, point, |code| math.cast(code, Elem::E4m3, Elem::F32))
        };
        let product = b.mul(number, scale);
        // A product has at most eight significant bits, so it is exact in `bf16`. Only `e4m3` codes times the smallest
        // E8M0 scales underflow, and need rounding.
        match (code_elem, scale_elem) {
            (Elem::E4m3, Elem::U8) => math.cast(product, Elem::F32, Elem::Bf16),
            _ => b.trunc(b.shr(b.to_bits(product), 16), Type::I16),
        }
    }

    pub fn dequantize_int4(&mut self, [codes, scales, zeros]: [Value; 3], len: u32, point: &Point) -> Reg {
        let (b, math, elem) = (self.e.b, self.e.math, self.e.kernel.ty(scales).elem);
        let scale = self.read_shared(scales, len, point, |scale| math.cast(scale, elem, Elem::F32));
        let zero = self.read_shared(zeros, len, point, |zero| math.cast(zero, Elem::U8, Elem::F32));
        let code = math.cast(b.and_const(self.nibbles(codes, len, point), 15), Elem::I32, Elem::F32);
        math.cast(b.mul(b.sub(code, zero), scale), Elem::F32, elem)
    }

    /// `i32`s with a code in their low four bits.
    fn nibbles(&mut self, codes: Value, len: u32, point: &Point) -> Reg {
        let (b, last) = (self.e.b, point.at.len() - 1);
        let pairs = self.read_shared(codes, len, point, |pair| b.zext(pair, Type::I32));
        let position = match point.lanes_along(last) {
            1 => b.splat(b.trunc(point.at[last], Type::I32), point.lanes),
            lanes => b.lane_numbers(Type::I32.vector(lanes)),
        };
        b.binary("arith.shrui", pairs, b.shl(b.and_const(position, 1), 2))
    }

    /// Reads a tile whose last axis is stretched to `len`, and converts each element before it is repeated.
    fn read_shared(&mut self, value: Value, len: u32, point: &Point, convert: impl Fn(Reg) -> Reg) -> Reg {
        let (b, factor) = (self.e.b, len / self.e.kernel.ty(value).shape[point.at.len() - 1]);
        let coarse = point.coarsened(b, factor);
        let elements = convert(self.read(value, &coarse));
        if elements.ty.lanes == 1 || coarse.lanes == point.lanes {
            return b.splat(elements, point.lanes);
        }
        b.shuffle(elements, elements, (0..point.lanes).map(|lane| lane / factor))
    }

    /// AVX-512 looks all sixteen numbers up in one register, by the low four bits of each lane.
    fn widen_e2m1(&self, bits: Reg) -> Reg {
        let (b, math) = (self.e.b, self.e.math);
        if bits.ty.lanes != 16 || !host::has(self.e.cpu, "avx512f") {
            return math.widen_e2m1(bits);
        }
        let table = math.widen_e2m1(b.lane_numbers(bits.ty));
        b.intrinsic("llvm.x86.avx512.permvar.sf.512", &[table, bits], &[table.ty])[0]
    }
}
