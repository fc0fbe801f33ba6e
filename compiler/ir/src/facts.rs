//! Static analysis of integers: each value's range, and a known divisor.
//!
//! This decides which bounds checks can go, how wide an access may be, and which copy engine can take a view.

use crate::{BinaryOp, Dim, Elem, Index, Kernel, MAX_DIM, Op, ReduceOp, Region, Value};
use cranelift_entity::SecondaryMap;

/// What holds for every element of an `i32` value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fact {
    pub min: i64,
    pub max: i64,
    /// Divides the value. It is 0 for the value 0, which every number divides.
    pub divisor: u64,
}

impl Default for Fact {
    fn default() -> Fact {
        Fact { min: i32::MIN.into(), max: i32::MAX.into(), divisor: 1 }
    }
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Fact {
    pub fn exactly(value: i64) -> Fact {
        Fact { min: value, max: value, divisor: value.unsigned_abs() }
    }

    fn between(min: i64, max: i64) -> Fact {
        Fact::wrapping(min, max, 1)
    }

    /// The fact for a result that may have wrapped around. If it may, only a power-of-two divisor still holds.
    fn wrapping(min: i64, max: i64, divisor: u64) -> Fact {
        if min < i32::MIN.into() || max > i32::MAX.into() || divisor > 1 << 31 {
            Fact { divisor: gcd(divisor, 1 << 31), ..Fact::default() }
        } else if min == max {
            Fact::exactly(min)
        } else {
            Fact { min, max, divisor }
        }
    }

    fn either(self, other: Fact) -> Fact {
        Fact::wrapping(self.min.min(other.min), self.max.max(other.max), gcd(self.divisor, other.divisor))
    }

    pub fn known(self) -> Option<i64> {
        (self.min == self.max).then_some(self.min)
    }

    pub fn is_multiple_of(self, n: u32) -> bool {
        self.divisor.is_multiple_of(n.into())
    }

    fn binary(op: BinaryOp, a: Fact, b: Fact) -> Fact {
        let common = gcd(a.divisor, b.divisor);
        let shift = b.known().map(|bits| Fact::exactly(1 << (bits & 31)));
        let quotient = b
            .known()
            .and_then(|b| u64::try_from(b).ok())
            .filter(|&b| b > 0 && a.divisor.is_multiple_of(b))
            .map_or(1, |b| a.divisor / b);
        match (op, shift) {
            (BinaryOp::Add, _) => Fact::wrapping(a.min + b.min, a.max + b.max, common),
            (BinaryOp::Sub, _) => Fact::wrapping(a.min - b.max, a.max - b.min, common),
            (BinaryOp::Mul, _) => {
                let mut corners = [a.min * b.min, a.min * b.max, a.max * b.min, a.max * b.max];
                corners.sort_unstable();
                Fact::wrapping(corners[0], corners[3], a.divisor * b.divisor)
            }
            (BinaryOp::Shl, Some(factor)) => Fact::binary(BinaryOp::Mul, a, factor),
            (BinaryOp::Shr, Some(factor)) => Fact::binary(BinaryOp::Div, a, factor),
            (BinaryOp::Div, _) if b.min > 0 => Fact::wrapping(
                a.min.div_euclid(b.min).min(a.min.div_euclid(b.max)),
                a.max.div_euclid(b.min).max(a.max.div_euclid(b.max)),
                quotient,
            ),
            (BinaryOp::Rem, _) if b.min > 0 => Fact::wrapping(0, b.max - 1, common),
            (BinaryOp::UDiv, _) => Fact::wrapping(a.min.max(0) / b.max.max(1), a.max.max(0) / b.min.max(1), quotient),
            (BinaryOp::URem, _) => Fact::wrapping(0, a.max.min(b.max - 1).max(0), common),
            (BinaryOp::Min, _) => Fact::wrapping(a.min.min(b.min), a.max.min(b.max), common),
            (BinaryOp::Max, _) => Fact::wrapping(a.min.max(b.min), a.max.max(b.max), common),
            (BinaryOp::And, _) if b.min >= 0 => Fact::between(0, b.max),
            (BinaryOp::And, _) if a.min >= 0 => Fact::between(0, a.max),
            _ => Fact::default(),
        }
    }
}

/// The facts of one kernel. Nothing is known of a value created later until [`Facts::learn`] is called for it.
#[derive(Default)]
pub struct Facts(SecondaryMap<Value, Fact>);

impl Facts {
    pub fn of(kernel: &Kernel) -> Facts {
        let mut facts = Facts::default();
        for inst in kernel.walk(kernel.body) {
            let inst = &kernel.insts[inst];
            facts.learn(kernel, &inst.op, &inst.results);
        }
        facts
    }

    pub fn get(&self, value: Value) -> Fact {
        self.0[value]
    }

    /// Adds what follows for an instruction's results and loop indices from the facts of its operands.
    pub fn learn(&mut self, kernel: &Kernel, op: &Op, results: &[Value]) {
        match (op, results) {
            (Op::For { count, body, .. } | Op::Claim { count, body, .. }, _) => {
                self.learn_indices(kernel, *body, &[*count], i32::MAX.into())
            }
            (Op::Tiles { counts, body }, _) => self.learn_indices(kernel, *body, counts, MAX_DIM.into()),
            (_, &[result]) if kernel.ty(result).elem == Elem::I32 => self.0[result] = self.derive(kernel, op, result),
            _ => {}
        }
    }

    /// Adds the ranges of a loop's indices, for a caller that has not yet made the loop.
    pub fn learn_indices(&mut self, kernel: &Kernel, body: Region, counts: &[Value], most: i64) {
        for (&index, &count) in kernel.regions[body].params.iter().zip(counts) {
            self.0[index] = Fact::between(0, (self.get(count).max.min(most) - 1).max(0));
        }
    }

    fn derive(&self, kernel: &Kernel, op: &Op, result: Value) -> Fact {
        match *op {
            Op::Const(scalar) => Fact::exactly(scalar.to_i32().into()),
            Op::Arg(arg) if kernel.args[arg].is_dim => {
                Fact::wrapping(0, MAX_DIM.into(), kernel.args[arg].multiple.into())
            }
            Op::Iota => Fact::between(0, i64::from(kernel.ty(result).shape[0]) - 1),
            Op::BlockId => Fact::between(0, MAX_DIM.into()),
            Op::BlockCount => Fact::between(kernel.cluster.into(), MAX_DIM.into()),
            Op::Binary(op, a, b) => Fact::binary(op, self.get(a), self.get(b)),
            Op::Select(_, a, b) => self.get(a).either(self.get(b)),
            Op::Cast(from) if kernel.ty(from).elem == Elem::Bool => Fact::between(0, 1),
            Op::Cast(from) if kernel.ty(from).elem == Elem::U8 => Fact::between(0, 255),
            Op::Cast(from) if kernel.ty(from).elem == Elem::I8 => Fact::between(-128, 127),
            Op::Broadcast { value, .. } | Op::Transpose { value, .. } => self.get(value),
            Op::Reshape(value) | Op::Convert(value) => self.get(value),
            Op::Reduce { op: ReduceOp::Min | ReduceOp::Max, value, .. } => self.get(value),
            _ => Fact::default(),
        }
    }

    /// Whether every position of `index` is known to be in bounds on an axis of size `dim`.
    pub fn in_bounds(&self, index: &Index, dim: Dim) -> bool {
        let (first, len) = match *index {
            Index::At(value) | Index::Gather(value) => (self.get(value), 1),
            Index::Span { start, len, end: None } => (self.get(start), len),
            Index::Span { end: Some(_), .. } => return false,
        };
        matches!(dim, Dim::Static(size) if first.min >= 0 && first.max + i64::from(len) <= size.into())
    }
}
