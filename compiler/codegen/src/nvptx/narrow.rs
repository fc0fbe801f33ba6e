//! Floats of 16 bits or fewer, two to an instruction.

use super::Nvidia;
use crate::gpu::{PartitionEmitter, Registers, twice};
use crate::mlir::{Predicate, Type, Value};
use tilewright_ir::{self as ir, Elem};

/// The sign of a `bf16`, the two lowest bits of its exponent, and the highest of its fraction.
const TINY_BITS: i64 = 0x81c0;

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

    /// Converts the two E2M1 codes of a byte to `bf16`s of 2^-126 times their values. That is the result of aligning a code's
    /// exponent and fraction bits with a `bf16`'s, subnormals included.
    fn tiny_pair(&self, byte: Value) -> Value {
        let codes = self.b.and_const(self.times(self.b.zext(byte, Type::I32), 1 << 18 | 1 << 6), twice(0xf << 6));
        self.b.and_const(self.times(codes, 1 << 6 | 1), twice(TINY_BITS))
    }

    /// The same for a word of eight codes, as pairs of those that are four apart and so already lie in its two halves. One
    /// selection moves the signs of two pairs away from their other bits.
    fn tiny_pairs(&self, word: Value) -> [Value; 4] {
        let b = self.b;
        let select = |sizes, signs| {
            let text = format!("lop3.b32 $0, $1, $2, {}, 0xe4;", twice(0x01ff));
            b.pure_asm(&text, "=r,r,r", &[sizes, signs], &[Type::I32])[0]
        };
        let (low, high) = (select(self.times(word, 1 << 2), self.times(word, 1 << 8)), select(b.shr(word, 6), word));
        [self.times(low, 1 << 4), low, self.times(high, 1 << 4), high].map(|it| b.and_const(it, twice(TINY_BITS)))
    }

    /// Whether each thread has whole words of E2M1 codes.
    fn has_code_words(&self, codes: ir::Value) -> bool {
        let layout = self.layout(codes);
        self.kernel.ty(codes).elem == Elem::U8 && layout.run(layout.rank() - 1).is_multiple_of(4)
    }

    /// Decodes codes to `bf16x2` pairs. A whole word of E2M1 codes takes 11 instructions, and a lone byte four.
    fn pairs(&self, codes: ir::Value, registers: &[Value]) -> Registers {
        if self.kernel.ty(codes).elem == Elem::E4m3 {
            self.widen_e4m3_pairs(registers)
        } else if self.has_code_words(codes) {
            self.b.words(registers, Type::I32).into_iter().flat_map(|word| self.tiny_pairs(word)).collect()
        } else {
            registers.iter().map(|&byte| self.tiny_pair(byte)).collect()
        }
    }

    /// Converts an E8M0 scale to a `bf16` in both halves. The `max` turns byte 0 into the subnormal 2^-127, and the
    /// product with zero turns the infinity of byte 255 into a NaN.
    fn widen_e8m0(&self, byte: Value) -> Value {
        let b = self.b;
        let power =
            self.packed("max", &[b.mul_const(b.zext(byte, Type::I32), twice(1 << 7)), b.int(Type::I32, twice(0x40))]);
        self.packed("fma.rn", &[power, self.int(0), power])
    }

    /// E8M0 scales of at most 1, times 2^126, each as a `bf16` in both halves. Four are converted as two pairs, since a product can
    /// take either half of a word for both of its own.
    fn folded_scales(&self, scales: &[Value]) -> Registers {
        let b = self.b;
        let folded = |bytes, factor| b.add_const(b.mul_const(bytes, factor), twice(126 << 7));
        if scales.len() < 4 {
            return scales.iter().map(|&byte| folded(b.zext(byte, Type::I32), twice(1 << 7))).collect();
        }
        let word = b.words(scales, Type::I32)[0];
        let bytes =
            |places: u32| b.pure_asm(&format!("prmt.b32 $0, $1, 0, {places};"), "=r,r", &[word], &[Type::I32])[0];
        let pairs = [0x4140, 0x4342].map(|places| folded(bytes(places), 1 << 7));
        let doubled = |i: usize| {
            let text = format!("{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, $1; mov.b32 $0, {{h{0}, h{0}}}; }}", i % 2);
            b.pure_asm(&text, "=r,r", &[pairs[i / 2]], &[Type::I32])[0]
        };
        (0..4).map(doubled).collect()
    }

    pub fn dequantize(&self, parts: [ir::Value; 2], codes: &[Value], scales: &[Value]) -> Registers {
        let b = self.b;
        let [is_tiny, in_powers] = parts.map(|value| self.kernel.ty(value).elem == Elem::U8);
        let is_whole = codes.len() == self.layout(parts[0]).registers() as usize;
        let times = |numbers: Registers, factors: Registers| -> Registers {
            let each = numbers.len() / factors.len();
            numbers.iter().enumerate().map(|(i, &pair)| self.product(pair, factors[i / each])).collect()
        };
        let numbers = |codes: &[Value]| self.pairs(parts[0], codes);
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
            let at_once =
                || times(numbers(codes), scales.chunks(4).flat_map(|part| self.folded_scales(part)).collect());
            b.if_else(all_small, &vec![Type::I32; codes.len()], at_once, || in_two_steps(&apart()))
        } else {
            in_two_steps(codes)
        };
        let mut registers = vec![b.zero(Type::BF16); 2 * products.len()];
        let apart = if self.has_code_words(parts[0]) { 4 } else { 1 };
        for (pair, product) in products.into_iter().enumerate() {
            let low = pair / apart * 2 * apart + pair % apart;
            [registers[low], registers[low + apart]] = self.halves(product, Elem::Bf16);
        }
        registers
    }
}
