//! Floats of eight bits or fewer, a word at a time.

use super::generation::Generation;
use super::isa::Amd;
use crate::gpu::{PartitionEmitter, Registers};
use crate::mlir::{Predicate, Type, Value};
use tilewright_ir::{self as ir, Elem, Op};

/// The upper bytes of the `f16`s that E2M1's eight magnitudes stand for, the last first. Their lower bytes are zero.
const E2M1_AS_F16: [u32; 2] = [0x4644_4240, 0x3e3c_3800];

impl PartitionEmitter<'_, Amd> {
    /// A `Cast` from `f32` to `e4m3`, if the chip has an instruction for it. That does not saturate, so this clamps
    /// first.
    pub fn narrow_to_e4m3(&self, value: ir::Value, result: ir::Value) -> Option<Registers> {
        let (b, numbers) = (self.b, self.registers(value));
        let types = [value, result].map(|tile| self.kernel.ty(tile).elem);
        if types != [Elem::F32, Elem::E4m3] || !self.isa.generation.converts_e4m3() {
            return None;
        }
        let saturated = |x| {
            let clamped = self.call("fmed3", &[x, b.floats(1, -448.0), b.floats(1, 448.0)], Type::F32);
            b.select(b.compare(Predicate::Ne, x, x), x, clamped)
        };
        let add_pair = |word, (high, pair): (bool, &[Value])| {
            let operands = [saturated(pair[0]), saturated(pair[pair.len() - 1]), word, b.bool(high)];
            self.call("cvt.pk.fp8.f32", &operands, Type::I32)
        };
        let word = |four: &[Value]| [false, true].into_iter().zip(four.chunks(2)).fold(self.int(0), add_pair);
        Some(numbers.chunks(4).flat_map(|four| b.elements(word(four), Type::I8)).take(numbers.len()).collect())
    }

    /// A `Cast` of what was just cast to `e4m3`, if the chip has no instruction for that.
    pub fn through_e4m3(&self, value: ir::Value, result: ir::Value) -> Option<Registers> {
        let &Op::Cast(source) = self.kernel.op_of(value)? else { return None };
        let [from, through, to] = [source, value, result].map(|tile| self.kernel.ty(tile).elem);
        let round = |x| self.math.cast(self.math.round_to_e4m3(self.math.cast(x, from, Elem::F32)), Elem::F32, to);
        let applies = through == Elem::E4m3 && from.is_float() && to.is_float() && !self.isa.generation.converts_e4m3();
        applies.then(|| self.registers(source).into_iter().map(round).collect())
    }

    /// A word's eight E2M1 codes as `f32`s. One permutation looks up four of them.
    fn widen_e2m1(&self, word: Value) -> impl Iterator<Item = Value> {
        let (b, [high, low]) = (self.b, E2M1_AS_F16.map(|table| self.int(table)));
        let nibbles = [(word, b.shl(word, 4)), (b.shr(word, 4), word)].map(|(magnitudes, signs)| {
            let bytes = self.call("perm", &[high, low, b.and_const(magnitudes, 0x0707_0707)], Type::I32);
            self.widen_bytes(b.or(bytes, b.and_const(signs, 0x8080_8080)), |halves| halves)
        });
        (0..8).map(move |i| nibbles[i % 2][i / 2])
    }

    pub fn dequantize(&self, parts: [ir::Value; 2], bytes: &[Value], scales: &[Value]) -> Registers {
        let (b, [code, scale]) = (self.b, parts.map(|tile| self.kernel.ty(tile).elem));
        let scales: Registers = scales.iter().map(|&it| self.math.widen_scale(it, scale)).collect();
        let count = bytes.len() * if code == Elem::U8 { 2 } else { 1 };
        let (scale_of, words) = (|i: usize| scales[i / (count / scales.len())], b.words(bytes, Type::I32));
        if (code, scale, self.isa.generation) == (Elem::U8, Elem::U8, Generation::Cdna4) {
            let pair = |i: usize| {
                let operands = [words[i / 4], scale_of(2 * i), self.int(i as u32 % 4)];
                b.unpack(self.call("cvt.scalef32.pk.bf16.fp4", &operands, Type::BF16.vector(2)))
            };
            return (0..bytes.len()).flat_map(pair).collect();
        }
        let numbers = match code {
            Elem::U8 => words.into_iter().flat_map(|word| self.widen_e2m1(word)).take(count).collect(),
            _ => self.widen_e4m3(bytes),
        };
        let products: Registers = numbers.into_iter().enumerate().map(|(i, x)| b.mul(x, scale_of(i))).collect();
        // The product is exact in `bf16`, except for the smallest `e4m3` codes times the smallest E8M0 scales.
        if (code, scale) == (Elem::E4m3, Elem::U8) {
            return products.into_iter().map(|x| self.math.cast(x, Elem::F32, Elem::Bf16)).collect();
        }
        self.shorten(&products)
    }
}
