//! Constants, arithmetic and lane shuffles. Operands are scalars or vectors of one type, and no operation carries a
//! fast-math or no-wrap flag.

use super::{Builder, Lane, Type, Value};

/// On integers `Lt` and `Le` are signed. On floats only `Ne` is true if an operand is NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Predicate {
    Eq,
    Ne,
    Lt,
    Le,
    /// Unsigned `<`, on integers alone: one test for `0 <= a < b`.
    Below,
}

/// A per-thread predicate; `None` is always true.
pub type Guard = Option<Value>;

impl Builder {
    /// The constant with these bits in every lane. Only as many low bits count as a lane has.
    pub fn bits(&self, ty: Type, bits: u64) -> Value {
        let bits = bits & (u64::MAX >> (64 - ty.lane_bits()));
        if let Some(&known) = self.constants.borrow().get(&(ty, bits)) {
            return known;
        }
        let text = if ty.lanes > 1 { format!("dense<{bits:#x}> : {ty}") } else { format!("{bits:#x} : {ty}") };
        let value = self.hoisted("llvm.mlir.constant", &[], ty, &[("value", &text)]);
        self.constants.borrow_mut().insert((ty, bits), value);
        value
    }

    pub fn int(&self, ty: Type, value: i64) -> Value {
        self.bits(ty, value.cast_unsigned())
    }

    pub fn bool(&self, value: bool) -> Value {
        self.bits(Type::I1, value.into())
    }

    pub fn i32(&self, value: i32) -> Value {
        self.int(Type::I32, value.into())
    }

    pub fn i64(&self, value: i64) -> Value {
        self.int(Type::I64, value)
    }

    /// An `f32` constant, `lanes` wide.
    pub fn floats(&self, lanes: u32, value: f32) -> Value {
        self.bits(Type::F32.vector(lanes), value.to_bits().into())
    }

    pub fn zero(&self, ty: Type) -> Value {
        self.bits(ty, 0)
    }

    /// `0, 1, 2, ...` across the lanes of an integer type.
    pub fn lane_numbers(&self, ty: Type) -> Value {
        if ty.lanes == 1 {
            return self.zero(ty);
        }
        let numbers: Vec<_> = (0..ty.lanes).collect();
        self.hoisted("llvm.mlir.constant", &[], ty, &[("value", &format!("dense<{numbers:?}> : {ty}"))])
    }

    /// A value that nothing may depend on.
    pub fn poison(&self, ty: Type) -> Value {
        self.value("llvm.mlir.poison", &[], ty, &[])
    }

    /// An operation whose operands and result have one type, such as `arith.divui`.
    pub fn binary(&self, name: &str, a: Value, b: Value) -> Value {
        self.value(name, &[a, b], a.ty, &[])
    }

    /// As [`Builder::binary`], such as `math.sqrt`.
    pub fn unary(&self, name: &str, a: Value) -> Value {
        self.value(name, &[a], a.ty, &[])
    }

    fn either(&self, [int, float]: [&str; 2], a: Value, b: Value) -> Value {
        self.binary(if a.ty.is_float() { float } else { int }, a, b)
    }

    pub fn add(&self, a: Value, b: Value) -> Value {
        self.either(["arith.addi", "arith.addf"], a, b)
    }

    pub fn sub(&self, a: Value, b: Value) -> Value {
        self.either(["arith.subi", "arith.subf"], a, b)
    }

    pub fn mul(&self, a: Value, b: Value) -> Value {
        self.either(["arith.muli", "arith.mulf"], a, b)
    }

    /// Unsigned on integers, where `b` must not be 0.
    pub fn div(&self, a: Value, b: Value) -> Value {
        self.either(["arith.divui", "arith.divf"], a, b)
    }

    /// Unsigned, and `b` must not be 0.
    pub fn rem(&self, a: Value, b: Value) -> Value {
        self.binary("arith.remui", a, b)
    }

    /// Signed on integers. Given a NaN and a number, it returns the number.
    pub fn min(&self, a: Value, b: Value) -> Value {
        self.either(["arith.minsi", "arith.minnumf"], a, b)
    }

    pub fn max(&self, a: Value, b: Value) -> Value {
        self.either(["arith.maxsi", "arith.maxnumf"], a, b)
    }

    pub fn and(&self, a: Value, b: Value) -> Value {
        self.binary("arith.andi", a, b)
    }

    pub fn both(&self, a: Guard, b: Guard) -> Guard {
        a.zip(b).map(|(a, b)| self.and(a, b)).or(a).or(b)
    }

    pub fn or(&self, a: Value, b: Value) -> Value {
        self.binary("arith.ori", a, b)
    }

    pub fn xor(&self, a: Value, b: Value) -> Value {
        self.binary("arith.xori", a, b)
    }

    pub fn add_const(&self, a: Value, b: i64) -> Value {
        if b == 0 { a } else { self.add(a, self.int(a.ty, b)) }
    }

    pub fn mul_const(&self, a: Value, b: i64) -> Value {
        if b == 1 { a } else { self.mul(a, self.int(a.ty, b)) }
    }

    pub fn and_const(&self, a: Value, b: i64) -> Value {
        self.and(a, self.int(a.ty, b))
    }

    pub fn shl(&self, a: Value, bits: u32) -> Value {
        self.binary("arith.shli", a, self.int(a.ty, bits.into()))
    }

    /// Shifts zeros in.
    pub fn shr(&self, a: Value, bits: u32) -> Value {
        self.binary("arith.shrui", a, self.int(a.ty, bits.into()))
    }

    pub fn compare(&self, predicate: Predicate, a: Value, b: Value) -> Value {
        // The numbers of `arith`'s enumerations.
        let (int, float) = match predicate {
            Predicate::Eq => ("0", "1"),
            Predicate::Ne => ("1", "13"),
            Predicate::Lt => ("2", "4"),
            Predicate::Le => ("3", "5"),
            Predicate::Below => ("6", "4"),
        };
        let (name, number) = if a.ty.is_float() { ("arith.cmpf", float) } else { ("arith.cmpi", int) };
        self.value(name, &[a, b], Type::I1.vector(a.ty.lanes), &[("predicate", number)])
    }

    /// `condition` is a scalar, or has a lane for each of `a`'s.
    pub fn select(&self, condition: Value, a: Value, b: Value) -> Value {
        self.value("arith.select", &[condition, a, b], a.ty, &[])
    }

    /// Converts each lane to the element type of `to` by an operation such as `arith.sitofp`.
    pub fn convert(&self, name: &str, a: Value, to: Type) -> Value {
        if a.ty.lane == to.lane { a } else { self.value(name, &[a], to.vector(a.ty.lanes), &[]) }
    }

    pub fn sext(&self, a: Value, to: Type) -> Value {
        self.convert("arith.extsi", a, to)
    }

    pub fn zext(&self, a: Value, to: Type) -> Value {
        self.convert("arith.extui", a, to)
    }

    pub fn trunc(&self, a: Value, to: Type) -> Value {
        self.convert("arith.trunci", a, to)
    }

    /// The same bits as a type of the same total size.
    pub fn bitcast(&self, a: Value, to: Type) -> Value {
        if a.ty == to { a } else { self.value("llvm.bitcast", &[a], to, &[]) }
    }

    /// The bits of each lane, as an integer.
    pub fn to_bits(&self, a: Value) -> Value {
        self.bitcast(a, Type { lane: Lane::Int(a.ty.lane_bits() as u8), ..a.ty })
    }

    /// One lane of a vector; a scalar is its own lane 0.
    pub fn extract(&self, vector: Value, lane: u32) -> Value {
        if vector.ty.lanes == 1 {
            return vector;
        }
        self.value("llvm.extractelement", &[vector, self.i32(lane.cast_signed())], vector.ty.element(), &[])
    }

    pub fn insert(&self, vector: Value, lane: u32, scalar: Value) -> Value {
        if vector.ty.lanes == 1 {
            return scalar;
        }
        self.value("llvm.insertelement", &[vector, scalar, self.i32(lane.cast_signed())], vector.ty, &[])
    }

    /// A vector of these scalars.
    pub fn pack(&self, scalars: &[Value]) -> Value {
        let empty = self.poison(scalars[0].ty.vector(scalars.len() as u32));
        (0..).zip(scalars).fold(empty, |vector, (lane, &scalar)| self.insert(vector, lane, scalar))
    }

    /// Packs consecutive values into integers of type `word`, little-endian. The last word is padded with zeros.
    pub fn words(&self, values: &[Value], word: Type) -> Vec<Value> {
        if values[0].ty.lane_bits() > word.lane_bits() {
            return values.iter().flat_map(|&value| self.elements(value, word)).collect();
        }
        let (each, zero) = ((word.lane_bits() / values[0].ty.lane_bits()) as usize, self.zero(values[0].ty));
        let filled = |part: &[Value]| [part, &vec![zero; each - part.len()]].concat();
        values.chunks(each).map(|part| self.bitcast(self.pack(&filled(part)), word)).collect()
    }

    /// Applies a function of 32 bits, such as a shuffle, to each word of a value of 32 or 64.
    pub fn by_words(&self, value: Value, change: impl Fn(Value) -> Value) -> Value {
        if value.ty != Type::I64 {
            return change(value);
        }
        self.words(&Vec::from_iter(self.elements(value, Type::I32).into_iter().map(change)), Type::I64)[0]
    }

    /// The lanes of a vector; a scalar is its own only one.
    pub fn unpack(&self, vector: Value) -> Vec<Value> {
        (0..vector.ty.lanes).map(|lane| self.extract(vector, lane)).collect()
    }

    /// Undoes [`Builder::words`] for one word.
    pub fn elements(&self, word: Value, element: Type) -> Vec<Value> {
        self.unpack(self.bitcast(word, element.vector(word.ty.lane_bits() / element.lane_bits())))
    }

    /// Picks lanes from those of the vector `a` followed by those of `b`.
    pub fn shuffle(&self, a: Value, b: Value, picks: impl IntoIterator<Item = u32>) -> Value {
        let picks: Vec<_> = picks.into_iter().collect();
        if let [pick] = picks[..] {
            return self.extract(if pick < a.ty.lanes { a } else { b }, pick % a.ty.lanes);
        }
        let mask = format!("array<i32: {}>", format!("{picks:?}").trim_matches(['[', ']']));
        self.value("llvm.shufflevector", &[a, b], a.ty.vector(picks.len() as u32), &[("mask", &mask)])
    }

    /// Broadcasts a scalar to `lanes` lanes. A value that already has that many is returned as it is.
    pub fn splat(&self, scalar: Value, lanes: u32) -> Value {
        if scalar.ty.lanes == lanes {
            return scalar;
        }
        let first = self.insert(self.poison(scalar.ty.vector(lanes)), 0, scalar);
        self.shuffle(first, first, (0..lanes).map(|_| 0))
    }
}
