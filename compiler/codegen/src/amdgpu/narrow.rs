//! Floats of eight bits or fewer, a word at a time.

use super::generation::Generation;
use super::isa::Amd;
use crate::gpu::{PartitionEmitter, Registers};
use crate::mlir::{Predicate, Type, Value};
use tilewright_ir::{self as ir, Elem, Op, Owner};

/// The magnitudes of E2M1's codes.
const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
/// The E8M0 byte of 1.0.
const UNIT_SCALE: u32 = 0x7f;
const EACH_BYTE: u32 = 0x0101_0101;

impl PartitionEmitter<'_, Amd> {
    /// A `Cast` from `f32` to the FP8 type that the chip has an instruction for. That does not saturate, so this clamps first.
    pub fn narrow_to_fp8(&self, value: ir::Value, result: ir::Value) -> Option<Registers> {
        let (b, numbers) = (self.b, self.registers(value));
        let largest = match [value, result].map(|tile| self.kernel.ty(tile).elem) {
            [Elem::F32, Elem::E4m3] if self.isa.generation.converts_e4m3() => 448.0,
            [Elem::F32, Elem::E4m3Fnuz] if self.isa.generation == Generation::Cdna3 => 240.0,
            _ => return None,
        };
        let saturated = |x| {
            let clamped = self.call("fmed3", &[x, b.floats(1, -largest), b.floats(1, largest)], Type::F32);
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

    /// A `Cast` from `e4m3` to `bf16` on gfx1250, which widens eight at once.
    pub fn widen_eights(&self, value: ir::Value, result: ir::Value) -> Option<Registers> {
        let types = [value, result].map(|tile| self.kernel.ty(tile).elem);
        let (bytes, unit) = (self.registers(value), self.int(UNIT_SCALE * EACH_BYTE));
        let applies = types == [Elem::E4m3, Elem::Bf16]
            && self.isa.generation == Generation::Gfx125
            && bytes.len().is_multiple_of(8);
        applies.then(|| bytes.chunks(8).flat_map(|eight| self.b.unpack(self.widen_eight(eight, unit))).collect())
    }

    /// Eight codes, in four bytes or in eight, times an E8M0 scale. The instruction may take any byte of `scales`, from this lane or
    /// from the one 16 away, so all of those must be equal.
    fn widen_eight(&self, bytes: &[Value], scales: Value) -> Value {
        let name = if bytes.len() == 4 { "cvt.scale.pk8.bf16.fp4" } else { "cvt.scale.pk8.bf16.fp8" };
        self.call(name, &[self.b.pack(&self.b.words(bytes, Type::I32)), scales, self.int(0)], Type::BF16.vector(8))
    }

    /// Picks four bytes from those of `low` (0 to 3) and of `high` (4 to 7).
    fn permute(&self, [low, high]: [Value; 2], picks: Value) -> Value {
        self.call("perm", &[high, low, picks], Type::I32)
    }

    /// Four E2M1 codes times a scale, as `bf16`s, by looking up their bytes. The tables have the scale in them, and LLVM computes
    /// them once for all the codes that share it.
    fn look_up_e2m1(&self, word: Value, half: usize, scale: Value, may_be_negative: bool) -> [Value; 2] {
        let (b, numbers) =
            (self.b, E2M1.map(|magnitude| self.b.to_bits(self.b.mul(scale, self.b.floats(1, magnitude)))));
        let pairs = [0, 2, 4, 6].map(|i| self.permute([numbers[i], numbers[i + 1]], self.int(0x0703_0602)));
        let table = |picks: u32| [0, 2].map(|i| self.permute([pairs[i], pairs[i + 1]], self.int(picks)));
        let codes = self.permute([word, b.shr(word, 4)], self.int([0x0501_0400, 0x0703_0602][half]));
        let (magnitudes, signs) =
            (b.and_const(codes, (7 * EACH_BYTE).into()), b.and_const(b.shl(codes, 4), (0x80 * EACH_BYTE).into()));
        let [low, high] = [0x0504_0100, 0x0706_0302].map(|picks| self.permute(table(picks), magnitudes));
        let high = if may_be_negative { b.xor(high, signs) } else { b.or(high, signs) };
        [0x0501_0400, 0x0703_0602].map(|picks| self.permute([low, high], self.int(picks)))
    }

    pub fn dequantize(&self, parts: [ir::Value; 2], bytes: &[Value], given: &[Value]) -> Registers {
        let (b, [code, scale]) = (self.b, parts.map(|tile| self.kernel.ty(tile).elem));
        let scales: Registers = given.iter().map(|&it| self.math.widen_scale(it, scale)).collect();
        let (pack, words) = (if code == Elem::U8 { 2 } else { 1 }, b.words(bytes, Type::I32));
        let (count, group) = (bytes.len() * pack, bytes.len() * pack / scales.len());
        match (code, scale, self.isa.generation) {
            (Elem::U8, Elem::U8, Generation::Cdna4) => {
                let pair = |i: usize| {
                    let operands = [words[i / 4], scales[2 * i / group], self.int(i as u32 % 4)];
                    b.unpack(self.call("cvt.scalef32.pk.bf16.fp4", &operands, Type::BF16.vector(2)))
                };
                (0..bytes.len()).flat_map(pair).collect()
            }
            (.., Generation::Gfx125) if group.is_multiple_of(8) => {
                let layout = self.layout(parts[1]);
                let mut digits = (0..layout.rank()).flat_map(|axis| layout.digits(axis));
                let is_shared = digits.all(|it| !matches!(it.owner, Owner::Lane { stride } if stride * it.size > 16));
                let eight = |(i, eight): (usize, &[Value])| {
                    // An `e4m3` times a tiny scale must be rounded, and we do not know how the conversion would.
                    if is_shared && [code, scale] == [Elem::U8; 2] {
                        return b.unpack(self.widen_eight(
                            eight,
                            b.mul_const(b.zext(given[8 * i / group], Type::I32), EACH_BYTE.into()),
                        ));
                    }
                    let factor = b.splat(self.shorten(&scales[8 * i / group..][..1])[0], 8);
                    b.unpack(b.mul(self.widen_eight(eight, self.int(UNIT_SCALE * EACH_BYTE)), factor))
                };
                bytes.chunks(8 / pack).enumerate().flat_map(eight).collect()
            }
            (Elem::U8, ..) if group.is_multiple_of(4) => {
                let four = |i: usize| self.look_up_e2m1(words[i / 2], i % 2, scales[4 * i / group], scale != Elem::U8);
                (0..count / 4).flat_map(four).flat_map(|word| b.elements(word, Type::BF16)).collect()
            }
            _ => {
                let nibble = |i: usize| self.math.widen_e2m1(b.shr(words[i / 8], 4 * (i as u32 % 8)));
                let numbers = if code == Elem::U8 { (0..count).map(nibble).collect() } else { self.widen_e4m3(bytes) };
                let products: Registers =
                    numbers.into_iter().enumerate().map(|(i, x)| b.mul(x, scales[i / group])).collect();
                // The product is exact in `bf16`, except for the smallest `e4m3` codes times the smallest E8M0 scales.
                if (code, scale) == (Elem::E4m3, Elem::U8) {
                    return products.into_iter().map(|x| self.math.cast(x, Elem::F32, Elem::Bf16)).collect();
                }
                self.shorten(&products)
            }
        }
    }
}
