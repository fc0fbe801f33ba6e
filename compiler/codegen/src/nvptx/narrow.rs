//! Floats of 16 bits or fewer, two to an instruction.

use super::role::{Registers, RoleEmitter};
use crate::mlir::{Type, Value};
use std::collections::HashMap;
use tilewright_ir::{self as ir, Elem};

/// An `i32` with `half` in both halves.
const fn twice(half: i64) -> i64 {
    half << 16 | half
}

impl RoleEmitter<'_> {
    /// A `Cast` from `f32`. Left to find the pairs itself, LLVM also keeps single conversions, and ptxas serialises
    /// matrix instructions whose accumulators those read.
    pub fn narrow_in_pairs(&self, value: ir::Value, result: ir::Value) -> Option<Registers> {
        let (layout, to) = (self.layout(value), self.kernel.ty(result).elem);
        let narrows = self.kernel.ty(value).elem == Elem::F32 && to.is_float();
        let axis = (0..layout.rank()).rfind(|&axis| narrows && layout.run(axis).is_multiple_of(2))?;
        let apart = layout.register_shape()[axis + 1..].iter().product::<u32>() as usize;
        let mut registers = self.registers(value);
        for low in (0..registers.len()).filter(|i| (i / apart).is_multiple_of(2)) {
            [registers[low], registers[low + apart]] =
                self.halves(self.narrow_pair(registers[low], registers[low + apart], to), to);
        }
        Some(registers)
    }

    fn narrow_pair(&self, low: Value, high: Value, to: Elem) -> Value {
        let (mode, constraints, word) =
            if to == Elem::E4m3 { (".satfinite", "=h,f,f", Type::I16) } else { ("", "=r,f,f", Type::I32) };
        self.b.pure_asm(&format!("cvt.rn{mode}.{to}x2.f32 $0, $2, $1;"), constraints, &[low, high], &[word])[0]
    }

    fn halves(&self, word: Value, elem: Elem) -> [Value; 2] {
        let pair = self.b.bitcast(word, self.math.ty(elem).vector(2));
        [0, 1].map(|half| self.b.extract(pair, half))
    }

    /// An instruction on words of two `bf16`s.
    fn packed(&self, name: &str, operands: &[Value]) -> Value {
        let (names, constraints) = if operands.len() == 2 { ("$1, $2", "=r,r,r") } else { ("$1, $2, $3", "=r,r,r,r") };
        self.b.pure_asm(&format!("{name}.bf16x2 $0, {names};"), constraints, operands, &[Type::I32])[0]
    }

    /// Two `e4m3`s as `bf16`s. The hardware only goes to `f16`.
    fn widen_e4m3_pair(&self, codes: [Value; 2]) -> Value {
        let b = self.b;
        let word =
            b.pure_asm("cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", &self.ptx.words(&codes, Type::I16), &[Type::I32])[0];
        let [low, high] = self.halves(word, Elem::F16).map(|half| self.math.cast(half, Elem::F16, Elem::F32));
        self.narrow_pair(low, high, Elem::Bf16)
    }

    /// A byte's two E2M1 numbers as `bf16`s.
    ///
    /// With its exponent and fraction at the boundary of a `bf16`'s, a code stands for its value times 2^-126,
    /// subnormals included. Multiplications do the shifts, since they leave the integer pipe to the masks.
    fn widen_e2m1_pair(&self, byte: Value) -> Value {
        let b = self.b;
        let times = |value, factor: i64| {
            b.pure_asm(&format!("mul.lo.u32 $0, $1, {factor};"), "=r,r", &[value], &[Type::I32])[0]
        };
        let nibbles = b.and_const(times(b.zext(byte, Type::I32), 1 << 18 | 1 << 6), twice(0x03c0));
        let tiny = b.and_const(times(nibbles, 1 << 6 | 1), twice(0x81c0));
        self.packed("mul.rn", &[tiny, b.int(Type::I32, twice((127 + 126) << 7))])
    }

    /// An E8M0 scale in both halves. The maximum makes byte 0 the subnormal 2^-127, and the product with zero makes
    /// the infinity of byte 255 a NaN.
    fn widen_e8m0(&self, byte: Value) -> Value {
        let b = self.b;
        let power =
            self.packed("max", &[b.mul_const(b.zext(byte, Type::I32), twice(1 << 7)), b.int(Type::I32, twice(0x40))]);
        self.packed("fma.rn", &[power, self.int(0), power])
    }

    pub fn dequantize(&self, codes: ir::Value, scales: ir::Value, result: ir::Value) -> Registers {
        let in_nibbles = self.kernel.ty(codes).elem == Elem::U8;
        let in_powers = self.kernel.ty(scales).elem == Elem::U8;
        let (codes, scales) = (self.registers(codes), self.registers(scales));
        let pairs = self.layout(result).registers() as usize / 2;
        let mut widened = HashMap::new();
        let pair = |i: usize| {
            let numbers = if in_nibbles {
                self.widen_e2m1_pair(codes[i])
            } else {
                self.widen_e4m3_pair([codes[2 * i], codes[2 * i + 1]])
            };
            let widen =
                |&scale: &Value| if in_powers { self.widen_e8m0(scale) } else { self.widen_e4m3_pair([scale; 2]) };
            let scale = *widened.entry(scales[i / (pairs / scales.len())]).or_insert_with_key(widen);
            self.halves(self.packed("mul.rn", &[numbers, scale]), Elem::Bf16)
        };
        (0..pairs).flat_map(pair).collect()
    }
}
