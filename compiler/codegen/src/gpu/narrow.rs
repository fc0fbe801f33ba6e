//! Bytes of `e4m3` or of 4-bit integers, a word at a time.

use super::Isa;
use super::partition::{PartitionEmitter, Registers};
use crate::mlir::{Type, Value};
use tilewright_ir::Elem;

/// An `i32` with `half` in both halves.
pub const fn twice(half: i64) -> i64 {
    half << 16 | half
}

impl<I: Isa> PartitionEmitter<'_, I> {
    /// Widens a word's four bytes to `f32`s, in order. The even bytes, and then the odd ones, are placed in the upper
    /// byte of each 16-bit half, and `change` turns such a word into two `f16`s.
    fn widen_bytes(&self, word: Value, change: impl Fn(Value) -> Value) -> [Value; 4] {
        let b = self.b;
        let pairs =
            [b.shl(word, 8), word].map(|bytes| b.elements(change(b.and_const(bytes, twice(0xff00))), Type::F16));
        [0, 1, 2, 3].map(|byte| self.math.cast(pairs[byte % 2][byte / 2], Elem::F16, Elem::F32))
    }

    /// Widens four `e4m3`s without a conversion instruction. With its magnitude shifted down one bit, a byte is the
    /// upper byte of the `f16` that has 1/256 of its value, subnormals included.
    pub fn widen_e4m3_word(&self, word: Value) -> [Value; 4] {
        let b = self.b;
        let as_halves = |bytes| {
            let magnitudes = b.shr(b.and_const(bytes, twice(0x7f00)), 1);
            let nans = b.and_const(b.add_const(magnitudes, twice(0x80)), twice(0x4000));
            b.or(b.or(b.and_const(bytes, twice(0x8000)), magnitudes), nans)
        };
        self.widen_bytes(word, as_halves).map(|number| b.mul(number, b.floats(1, 256.0)))
    }

    /// `e4m3`s as `f32`s.
    pub fn widen_e4m3(&self, bytes: &[Value]) -> Registers {
        let words = self.b.words(bytes, Type::I32).into_iter();
        words.flat_map(|word| I::widen_e4m3(self, word)).take(bytes.len()).collect()
    }

    /// Truncates `f32`s to `bf16`. They must be exactly representable.
    pub fn shorten(&self, numbers: &[Value]) -> Registers {
        let b = self.b;
        let word = |pair: &[Value]| {
            let [low, high] = [pair[0], pair[pair.len() - 1]].map(|number| b.to_bits(number));
            b.or(b.shr(low, 16), b.and_const(high, 0xffff_0000))
        };
        numbers.chunks(2).flat_map(|pair| b.elements(word(pair), Type::BF16)).take(numbers.len()).collect()
    }

    /// Each half of a word's nibbles is masked at once, and then converted as bytes.
    pub fn dequantize_int4_as_f32(&self, elem: Elem, [codes, scales, zeros]: &[Registers; 3]) -> Registers {
        let (b, math, group) = (self.b, self.math, 2 * codes.len() / scales.len());
        let nibbles = b.words(codes, Type::I32).into_iter().flat_map(|word| {
            let halves = [word, b.shr(word, 4)].map(|half| b.elements(b.and_const(half, twice(0x0f0f)), Type::I8));
            (0..8).map(move |i| halves[i % 2][i / 2])
        });
        let weight = |(i, code): (usize, Value)| {
            let [code, zero] = [code, zeros[i / group]].map(|byte| math.cast(byte, Elem::U8, Elem::F32));
            math.cast(b.mul(b.sub(code, zero), math.cast(scales[i / group], elem, Elem::F32)), Elem::F32, elem)
        };
        nibbles.take(2 * codes.len()).enumerate().map(weight).collect()
    }

    pub fn halve(&self, bytes: &[Value]) -> Registers {
        let words = self.b.words(bytes, Type::I32).into_iter();
        words.flat_map(|word| self.b.elements(self.math.halve(word), Type::I8)).take(bytes.len()).collect()
    }
}
