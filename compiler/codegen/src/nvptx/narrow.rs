//! Floats of 16 bits or fewer, two to an instruction.

use super::Nvidia;
use crate::gpu::{PartitionEmitter, Registers, twice};
use crate::mlir::{Predicate, Type, Value};
use tilewright_ir::{self as ir, Elem};

impl PartitionEmitter<'_, Nvidia> {
    /// A `Cast` from `f32`, two elements at a time. If LLVM pairs them itself it also keeps scalar conversions, and
    /// ptxas serialises the `wgmma`s whose accumulators those read.
    pub fn narrow_in_pairs(&self, value: ir::Value, result: ir::Value) -> Option<Registers> {
        let (layout, to) = (self.layout(value), self.kernel.ty(result).elem);
        let narrows = self.kernel.ty(value).elem == Elem::F32
            && (matches!(to, Elem::F16 | Elem::Bf16) || to == Elem::E4m3 && self.converts_fp8());
        let axis = (0..layout.rank()).rfind(|&axis| narrows && layout.run(axis).is_multiple_of(2))?;
        let apart = layout.register_shape()[axis + 1..].iter().product::<u32>() as usize;
        let mut registers = self.registers(value);
        for low in (0..registers.len()).filter(|i| (i / apart).is_multiple_of(2)) {
            [registers[low], registers[low + apart]] =
                self.halves(self.narrow_pair(registers[low], registers[low + apart], to), to);
        }
        Some(registers)
    }

    /// A `Cast` from `e4m3`, two neighbours at a time. The hardware only goes to `f16`.
    pub fn widen_in_pairs(&self, value: ir::Value, result: ir::Value) -> Option<Registers> {
        let (layout, to) = (self.layout(value), self.kernel.ty(result).elem);
        let widens = self.kernel.ty(value).elem == Elem::E4m3 && matches!(to, Elem::F16 | Elem::Bf16 | Elem::F32);
        if !(widens && self.converts_fp8() && layout.registers().is_multiple_of(2)) {
            return None;
        }
        let halves = self.e4m3_to_f16(&self.registers(value)).into_iter().flatten();
        // LLVM packs the `bf16`s in whichever pairs their user wants.
        let widen = |half| self.math.cast(self.math.cast(half, Elem::F16, Elem::F32), Elem::F32, to);
        Some(halves.map(|half| if to == Elem::F16 { half } else { widen(half) }).collect())
    }

    /// Converts `e4m3`s two at a time. The upper half of a word is shifted down, not unpacked: ptxas (12.8 to 13.0) folds
    /// an unpacking into the conversion, and encodes a wrong operand if it then finds the word to be a constant, as that
    /// of a load that is always masked is.
    fn e4m3_to_f16(&self, codes: &[Value]) -> Vec<[Value; 2]> {
        let pair = |word, shift: u32| {
            let text = format!(
                "{{ .reg .b32 low; .reg .b16 codes; shr.u32 low, $1, {shift}; cvt.u16.u32 codes, low; \
                 cvt.rn.f16x2.e4m3x2 $0, codes; }}"
            );
            self.halves(self.b.pure_asm(&text, "=r,r", &[word], &[Type::I32])[0], Elem::F16)
        };
        let words = self.b.words(codes, Type::I32);
        (0..codes.len() / 2).map(|i| pair(words[i / 2], 16 * (i as u32 % 2))).collect()
    }

    fn converts_fp8(&self) -> bool {
        self.gpu.compute_capability >= 89
    }

    pub(super) fn narrow_pair(&self, low: Value, high: Value, to: Elem) -> Value {
        let (mode, constraints, word) =
            if to == Elem::E4m3 { (".satfinite", "=h,f,f", Type::I16) } else { ("", "=r,f,f", Type::I32) };
        self.b.pure_asm(&format!("cvt.rn{mode}.{to}x2.f32 $0, $2, $1;"), constraints, &[low, high], &[word])[0]
    }

    pub(super) fn halves(&self, word: Value, elem: Elem) -> [Value; 2] {
        let pair = self.b.bitcast(word, self.math.ty(elem).vector(2));
        [0, 1].map(|half| self.b.extract(pair, half))
    }

    /// An instruction on words of two `bf16`s.
    fn packed(&self, name: &str, operands: &[Value]) -> Value {
        let (names, constraints) = if operands.len() == 2 { ("$1, $2", "=r,r,r") } else { ("$1, $2, $3", "=r,r,r,r") };
        self.b.pure_asm(&format!("{name}.bf16x2 $0, {names};"), constraints, operands, &[Type::I32])[0]
    }

    /// A `bf16x2` multiplication. Before Hopper there is only `fma`.
    fn product(&self, x: Value, y: Value) -> Value {
        let minus_zero = || self.b.int(Type::I32, twice(0x8000));
        if self.gpu.compute_capability >= 90 {
            self.packed("mul.rn", &[x, y])
        } else {
            self.packed("fma.rn", &[x, y, minus_zero()])
        }
    }

    /// `e4m3`s as words of two `bf16`s. The hardware only goes to `f16`.
    fn widen_e4m3_pairs(&self, codes: &[Value]) -> Registers {
        if !self.converts_fp8() {
            let pair = |two| self.b.words(&self.shorten(&self.widen_e4m3(two)), Type::I32)[0];
            return codes.chunks(2).map(pair).collect();
        }
        self.e4m3_to_f16(codes).into_iter().map(|halves| self.f16_to_bf16(halves)).collect()
    }

    /// An `e4m3` scale as a `bf16` in both halves. A doubled byte is no half of a wider word, so it needs no shift.
    fn widen_e4m3_scale(&self, code: Value) -> Value {
        if !self.converts_fp8() {
            return self.widen_e4m3_pairs(&[code; 2])[0];
        }
        let codes = self.b.words(&[code; 2], Type::I16);
        let word = self.b.pure_asm("cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", &codes, &[Type::I32])[0];
        self.f16_to_bf16([self.halves(word, Elem::F16)[0]; 2])
    }

    fn f16_to_bf16(&self, halves: [Value; 2]) -> Value {
        let [low, high] = halves.map(|half| self.math.cast(half, Elem::F16, Elem::F32));
        self.narrow_pair(low, high, Elem::Bf16)
    }

    /// A multiplication that LLVM will not turn into shifts, which share the integer pipe with the masks.
    pub(super) fn times(&self, value: Value, factor: i64) -> Value {
        self.b.pure_asm(&format!("mul.lo.u32 $0, $1, {factor};"), "=r,r", &[value], &[Type::I32])[0]
    }

    /// Converts the E2M1 code at bit `at` of each half of a word to a `bf16` of 2^-126 times its value. That is the
    /// result of aligning the code's exponent and fraction bits with a `bf16`'s, subnormals included.
    fn tiny_pair(&self, word: Value, at: u32) -> Value {
        let codes = self.b.and_const(word, twice(0xf << at));
        self.b.and_const(self.times(codes, (1 << 12 | 1 << 6) >> at), twice(0x81c0))
    }

    /// Decodes codes to `bf16x2` pairs, each with the indices of its two elements. A whole word of E2M1 codes takes 13
    /// instructions, because numbers four apart already lie in its two halves. A lone byte must be spread first, and
    /// takes four.
    fn pairs(&self, codes: ir::Value, registers: &[Value]) -> Vec<([usize; 2], Value)> {
        let (b, layout) = (self.b, self.layout(codes));
        let neighbours = |(i, pair)| ([2 * i, 2 * i + 1], pair);
        if self.kernel.ty(codes).elem == Elem::E4m3 {
            return self.widen_e4m3_pairs(registers).into_iter().enumerate().map(neighbours).collect();
        }
        if !layout.run(layout.rank() - 1).is_multiple_of(4) {
            let spread = |&byte| self.tiny_pair(self.times(b.zext(byte, Type::I32), 1 << 18 | 1 << 6), 6);
            return registers.iter().map(spread).enumerate().map(neighbours).collect();
        }
        let four = |(number, word): (usize, Value)| {
            let halves = [word, b.shr(word, 8)];
            (0..4)
                .map(move |i| ([8 * number + i, 8 * number + i + 4], self.tiny_pair(halves[i / 2], 4 * (i as u32 % 2))))
        };
        self.b.words(registers, Type::I32).into_iter().enumerate().flat_map(four).collect()
    }

    /// Converts an E8M0 scale to a `bf16` in both halves. The `max` turns byte 0 into the subnormal 2^-127, and the
    /// product with zero turns the infinity of byte 255 into a NaN.
    fn widen_e8m0(&self, byte: Value) -> Value {
        let b = self.b;
        let power =
            self.packed("max", &[b.mul_const(b.zext(byte, Type::I32), twice(1 << 7)), b.int(Type::I32, twice(0x40))]);
        self.packed("fma.rn", &[power, self.int(0), power])
    }

    pub fn dequantize(&self, parts: [ir::Value; 2], codes: &[Value], scales: &[Value]) -> Registers {
        let b = self.b;
        let [is_tiny, in_powers] = parts.map(|value| self.kernel.ty(value).elem == Elem::U8);
        let is_whole = codes.len() == self.layout(parts[0]).registers() as usize;
        let times = |numbers: Registers, factors: Registers| -> Registers {
            let each = numbers.len() / factors.len();
            numbers.iter().enumerate().map(|(i, &pair)| self.product(pair, factors[i / each])).collect()
        };
        let pairs = self.pairs(parts[0], codes);
        let numbers = |codes: &[Value]| self.pairs(parts[0], codes).into_iter().map(|(_, pair)| pair).collect();
        let in_two_steps = |codes: &[Value]| {
            let numbers = numbers(codes);
            let numbers =
                if is_tiny { times(numbers, vec![b.int(Type::I32, twice((127 + 126) << 7))]) } else { numbers };
            let widen = |&scale: &Value| if in_powers { self.widen_e8m0(scale) } else { self.widen_e4m3_scale(scale) };
            times(numbers, scales.iter().map(widen).collect())
        };
        let products = if is_tiny && in_powers && is_whole {
            // If every scale is at most 1, as nearly all are, the factor of 2^126 folds into the scales' exponents.
            // That is worth a branch for a whole tile.
            let folded = |&scale| b.add_const(b.mul_const(b.zext(scale, Type::I32), twice(1 << 7)), twice(126 << 7));
            let word = |part: &[Value]| {
                if part.len() == 4 {
                    self.b.words(part, Type::I32)
                } else {
                    part.iter().map(|&byte| b.zext(byte, Type::I32)).collect()
                }
            };
            let any = scales.chunks(4).flat_map(word).fold(self.int(0), |any, word| b.or(any, word));
            let small = b.compare(Predicate::Eq, b.and_const(any, twice(0x8080)), self.int(0));
            let all_small = b.intrinsic("llvm.nvvm.vote.all.sync", &[b.i32(-1), small], &[Type::I1])[0];
            // Decoding is mostly integer work, and the products are not, so the two should be interleaved. If both arms decoded the
            // same words, the assembler would do that before the branch. So the second gets its words through a shuffle.
            let apart = || match codes.len() % 4 {
                0 => {
                    let words = b.words(codes, Type::I32).into_iter().map(|word| self.ptx().butterfly(word, 0));
                    words.flat_map(|word| b.elements(word, Type::I8)).collect()
                }
                _ => codes.to_vec(),
            };
            let at_once = || times(numbers(codes), scales.iter().map(folded).collect());
            b.if_else(all_small, &vec![Type::I32; pairs.len()], at_once, || in_two_steps(&apart()))
        } else {
            in_two_steps(codes)
        };
        let mut registers = vec![b.zero(Type::BF16); 2 * pairs.len()];
        for (&([low, high], _), product) in pairs.iter().zip(products) {
            [registers[low], registers[high]] = self.halves(product, Elem::Bf16);
        }
        registers
    }
}
