//! `Dequantize` at a point, so that a dot decodes its weights in registers, straight from their tensor.

use super::emitter::{Buffer, Emitter, Reg};
use super::host;
use super::loops::Point;
use super::read::Reader;
use crate::mlir::Type;
use tilewright_ir::{Elem, Op, Value};

/// The operands of a `Dequantize`.
pub struct Quantised {
    codes: Value,
    /// The scales, and then the zero points if there are any.
    factors: Vec<Value>,
    /// Those as `f32` in scratch memory, if they were widened beforehand.
    widened: Vec<Buffer>,
    /// The length of the result's last axis.
    len: u32,
}

impl Emitter<'_> {
    pub fn quantised(&self, value: Value) -> Option<Quantised> {
        let &Op::Dequantize { codes, scales, zeros } = self.kernel.op_of(value)? else { return None };
        let (factors, len) = ([scales].into_iter().chain(zeros).collect(), *self.kernel.ty(value).shape.last()?);
        Some(Quantised { codes, factors, widened: Vec::new(), len })
    }

    /// Widens the scales and zero points a vector at a time, which a loop along K could only do one at a time.
    pub fn widen_factors(&self, mut tile: Quantised) -> Quantised {
        for &factor in &tile.factors {
            let shape = &self.kernel.ty(factor).shape;
            let buffer = self.temporary(&tilewright_ir::Type::tile(Elem::F32, shape));
            self.sweep(shape, self.width, |at| {
                self.write(&buffer, at, self.widen(&tile, factor, self.read(factor, at)))
            });
            tile.widened.push(buffer);
        }
        tile
    }

    fn widen(&self, tile: &Quantised, factor: Value, stored: Reg) -> Reg {
        let elem = self.kernel.ty(factor).elem;
        if tile.factors.len() == 1 {
            self.math.widen_scale(stored, elem)
        } else {
            self.math.cast(stored, elem, Elem::F32)
        }
    }
}

impl Reader<'_> {
    pub fn dequantize(&mut self, tile: &Quantised, elem: Elem, point: &Point) -> Reg {
        let (b, wide) = (self.e.b, self.decode(tile, point));
        match (elem, self.e.kernel.ty(tile.codes).elem) {
            (Elem::Bf16, Elem::U8) => b.trunc(b.shr(b.to_bits(wide), 16), Type::I16),
            _ => self.e.math.cast(wide, Elem::F32, elem),
        }
    }

    /// The same numbers as `f32`. A float code times its scale has at most eight significant bits, so it is a `bf16` already.
    /// Only an `e4m3` code under the smallest E8M0 scales keeps bits below 2^-133, which a `bf16` would lose.
    pub fn decode(&mut self, tile: &Quantised, point: &Point) -> Reg {
        let (e, b, math) = (self.e, self.e.b, self.e.math);
        let factors: Vec<_> = (0..tile.factors.len()).map(|index| self.factor(tile, index, point)).collect();
        let [code_elem, scale_elem] = [tile.codes, tile.factors[0]].map(|value| e.kernel.ty(value).elem);
        let factor = |index: usize| b.splat(factors[index], point.lanes);
        let rounded = |number, elem| math.cast(math.cast(number, Elem::F32, elem), elem, Elem::F32);
        if code_elem == Elem::E4m3 {
            let codes = b.splat(self.read(tile.codes, point), point.lanes);
            return b.mul(math.cast(codes, Elem::E4m3, Elem::F32), factor(0));
        }
        let is_integer = factors.len() > 1;
        let number = |nibbles| match is_integer {
            true => {
                let code = math.cast(b.and_const(nibbles, 15), Elem::I32, Elem::F32);
                rounded(b.mul(b.sub(code, factor(1)), factor(0)), scale_elem)
            }
            false => b.mul(math.widen_e2m1(nibbles), factor(0)),
        };
        let nibbles = self.nibbles(tile, point);
        // Where the lanes share their scale, each looks its number up in a register of all that a code can mean.
        let is_shared = point.lanes == e.width && factors.iter().all(|factor| factor.ty.lanes == 1);
        let look_up = |name| {
            let table = number(b.lane_numbers(nibbles.ty));
            b.intrinsic(name, &[table, nibbles], &[table.ty])[0]
        };
        match point.lanes {
            16 if is_shared => look_up("llvm.x86.avx512.permvar.sf.512"),
            8 if is_shared && !is_integer && host::has(e.cpu, "avx2") => {
                let magnitude = look_up("llvm.x86.avx2.permps");
                b.bitcast(b.xor(b.to_bits(magnitude), b.shl(b.shr(nibbles, 3), 31)), magnitude.ty)
            }
            _ => number(nibbles),
        }
    }

    /// `i32`s with a code in their low four bits.
    fn nibbles(&mut self, tile: &Quantised, point: &Point) -> Reg {
        let (b, last, lanes) = (self.e.b, point.at.len() - 1, point.lanes);
        let pairs = point.coarsened(b, 2);
        let bytes = b.splat(self.read(tile.codes, &pairs), pairs.lanes);
        if point.lanes_along(last) == 1 {
            let shift = b.shl(b.and_const(b.trunc(point.at[last], Type::I32), 1), 2);
            return b.binary("arith.shrui", b.zext(bytes, Type::I32), b.splat(shift, lanes));
        }
        // Whole words need no widening.
        let (words, each) = match lanes.is_multiple_of(8) {
            true => (b.bitcast(bytes, Type::I32.vector(lanes / 8)), 8),
            false => (b.zext(bytes, Type::I32), 2),
        };
        let shifts = b.shl(b.and_const(b.lane_numbers(Type::I32.vector(lanes)), i64::from(each) - 1), 2);
        b.binary("arith.shrui", self.stretch(words, each, lanes), shifts)
    }

    /// A scale or a zero point as `f32`. It is a scalar if all lanes have the same.
    fn factor(&mut self, tile: &Quantised, index: usize, point: &Point) -> Reg {
        let (e, factor) = (self.e, tile.factors[index]);
        let each = tile.len / e.kernel.ty(factor).shape[point.at.len() - 1];
        let coarse = point.coarsened(e.b, each);
        let wide = match tile.widened.get(index) {
            Some(buffer) => e.fetch(buffer, &coarse),
            None => e.widen(tile, factor, self.read(factor, &coarse)),
        };
        if wide.ty.lanes == 1 || coarse.lanes == point.lanes { wide } else { self.stretch(wide, each, point.lanes) }
    }

    /// Repeats each lane so many times.
    fn stretch(&self, value: Reg, each: u32, lanes: u32) -> Reg {
        let b = self.e.b;
        if value.ty.lanes == 1 {
            b.splat(value, lanes)
        } else {
            b.shuffle(value, value, (0..lanes).map(|lane| lane / each))
        }
    }
}
