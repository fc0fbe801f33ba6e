//! The simplifier's rewrites. None changes a result's bits.

use super::Simplifier;
use tilewright_ir::{BinaryOp, CompareOp, Elem, Index, Op, Scalar, Shape, Type, UnaryOp, Value, View};

impl Simplifier<'_> {
    pub(super) fn apply_rules(&mut self, op: &Op, ty: &Type) -> Option<Value> {
        match *op {
            // A dot can then read a transposed operand where it lies.
            Op::Unary(UnaryOp::Tf32, tile)
                if let Some(Op::Transpose { value, axes }) = self.kernel.op_of(tile).cloned() =>
            {
                let value = self.make(Op::Unary(UnaryOp::Tf32, value), self.kernel.ty(value).clone());
                Some(self.make(Op::Transpose { value, axes }, ty.clone()))
            }
            _ if op.is_elementwise() => {
                self.fold(op, ty).or_else(|| self.identity(op, ty)).or_else(|| self.before_broadcast(op, ty))
            }
            Op::Broadcast { value, .. } | Op::Reshape(value) if self.kernel.ty(value) == ty => Some(value),
            Op::Transpose { value, ref axes } if axes.is_sorted() => Some(value),
            Op::Transpose { value, .. } | Op::Reshape(value) if let Some(known) = self.kernel.constant(value) => {
                Some(self.splat(known, &ty.shape))
            }
            Op::Broadcast { value, ref axes } => match self.kernel.op_of(value)? {
                Op::Broadcast { value, axes: first } => {
                    Some(self.make(Op::Broadcast { value: *value, axes: compose(first, axes) }, ty.clone()))
                }
                _ => None,
            },
            Op::Transpose { value, ref axes } => match self.kernel.op_of(value)? {
                Op::Transpose { value, axes: first } => {
                    Some(self.make(Op::Transpose { value: *value, axes: compose(first, axes) }, ty.clone()))
                }
                _ => None,
            },
            Op::Load(ref view) if !view.is_paired => self.without_uniform_gather(view, ty),
            Op::Reshape(value) => {
                let axes = embedding(&self.kernel.ty(value).shape, &ty.shape)?;
                Some(self.make(Op::Broadcast { value, axes }, ty.clone()))
            }
            _ => None,
        }
    }

    pub(super) fn splat(&mut self, scalar: Scalar, shape: &[u32]) -> Value {
        let value = self.make(Op::Const(scalar), Type::scalar(scalar.elem));
        self.make(Op::Broadcast { value, axes: vec![] }, Type::tile(scalar.elem, shape))
    }

    fn fold(&mut self, op: &Op, ty: &Type) -> Option<Value> {
        let known = |value| self.kernel.constant(value);
        let result = match *op {
            Op::Unary(op, a) => known(a)?.unary(op),
            Op::Binary(op, a, b) => known(a)?.binary(op, known(b)?),
            Op::Compare(op, a, b) => self.decide(op, a, b)?.into(),
            Op::Cast(a) => known(a)?.cast(ty.elem),
            Op::Bitcast(a) => Scalar { elem: ty.elem, bits: known(a)?.bits },
            Op::Select(condition, a, b) => return Some(if known(condition)?.to_bool() { a } else { b }),
            _ => return None,
        };
        Some(self.splat(result, &ty.shape))
    }

    fn decide(&self, op: CompareOp, a: Value, b: Value) -> Option<bool> {
        if let (Some(a), Some(b)) = (self.kernel.constant(a), self.kernel.constant(b)) {
            return Some(a.compare(op, b).to_bool());
        }
        let (a, b) = (self.facts.get(a), self.facts.get(b));
        let (below, above) = (a.max < b.min, a.min > b.max);
        match op {
            CompareOp::Eq | CompareOp::Ne => (below || above).then_some(op == CompareOp::Ne),
            CompareOp::Lt => (below || a.min >= b.max).then_some(below),
            CompareOp::Le => (above || a.max <= b.min).then_some(!above),
        }
    }

    fn identity(&mut self, op: &Op, ty: &Type) -> Option<Value> {
        match (op, ty.elem) {
            (&(Op::Cast(a) | Op::Bitcast(a)), _) if self.kernel.ty(a) == ty => Some(a),
            (&Op::Select(_, a, b), _) if a == b => Some(a),
            (&Op::Binary(op, a, b), Elem::I32) => self.integer_identity(op, a, b, ty),
            (&Op::Binary(op @ (BinaryOp::And | BinaryOp::Or), a, b), Elem::Bool) => {
                let known = |constant, other| Some((self.kernel.constant(constant)?.to_bool(), constant, other));
                let (truth, constant, other) = known(a, b).or_else(|| known(b, a))?;
                Some(if truth == (op == BinaryOp::And) { other } else { constant })
            }
            (&Op::Binary(BinaryOp::Mul, a, b), Elem::F32) => {
                (self.kernel.constant(b) == Some(1f32.into())).then_some(a)
            }
            // The reciprocal of a power of two is exact.
            (&Op::Binary(BinaryOp::Div, a, b), Elem::F32) => {
                let divisor = self.kernel.constant(b).filter(|it| it.word() << 9 == 0)?.to_f32();
                let factor = Some(divisor.recip()).filter(|factor| factor.is_normal() && divisor.is_normal())?;
                let factor = self.splat(factor.into(), &ty.shape);
                Some(self.make(Op::Binary(BinaryOp::Mul, a, factor), ty.clone()))
            }
            _ => None,
        }
    }

    fn integer_identity(&mut self, op: BinaryOp, a: Value, b: Value, ty: &Type) -> Option<Value> {
        use BinaryOp::{Add, And, Div, Max, Min, Mul, Or, Rem, Shl, Shr, Sub, UDiv, URem, Xor};
        let (left, right) = (self.facts.get(a), self.facts.get(b));
        let power = right.known().filter(|&b| b > 0 && b.count_ones() == 1).map(|b| b.trailing_zeros().cast_signed());
        let (op, b) = match (op, left.known(), right.known(), power) {
            (Add | Sub | Or | Xor | Shl | Shr, _, Some(0), _) | (Mul | Div | UDiv, _, Some(1), _) => return Some(a),
            (Add | Or | Xor, Some(0), ..) | (Mul, Some(1), ..) => return Some(b),
            (Min | Max, ..) if left.max <= right.min => return Some(if op == Min { a } else { b }),
            (Min | Max, ..) if right.max <= left.min => return Some(if op == Min { b } else { a }),
            (Rem | URem, ..) if left.min >= 0 && left.max < right.min => return Some(a),
            (Div | UDiv, _, Some(divisor), _) if let Some(start) = self.start_within_block(a, divisor) => {
                return Some(self.make(Op::Binary(op, start, b), ty.clone()));
            }
            (Div | Rem, ..) if left.min >= 0 && right.min > 0 => (if op == Div { UDiv } else { URem }, b),
            // Division rounds down, so these hold for negative numbers too.
            (Div, .., Some(bits)) => (Shr, self.splat(bits.into(), &ty.shape)),
            (Rem, .., Some(bits)) => (And, self.splat(((1 << bits) - 1).into(), &ty.shape)),
            _ => return None,
        };
        Some(self.make(Op::Binary(op, a, b), ty.clone()))
    }

    /// The scalar that all of a tile's elements are.
    fn uniform(&self, tile: Value) -> Option<Value> {
        match self.kernel.op_of(tile)? {
            Op::Broadcast { value, axes } if axes.is_empty() => Some(*value),
            _ => None,
        }
    }

    /// The `start` of `start + offsets`, if that never passes a multiple of `block`, as a span's positions seldom do.
    fn start_within_block(&self, sum: Value, block: i64) -> Option<Value> {
        let &Op::Binary(BinaryOp::Add, a, b) = self.kernel.op_of(sum)? else { return None };
        let [start, offsets] = [[a, b], [b, a]].into_iter().find(|pair| self.uniform(pair[0]).is_some())?;
        let (start_fact, offsets) = (self.facts.get(start), self.facts.get(offsets));
        let run = 1i64 << (start_fact.divisor | block.cast_unsigned()).trailing_zeros().min(31);
        (block > 0 && offsets.min >= 0 && offsets.max < run).then_some(start)
    }

    /// A gather of one position, many times over, is a load of that position and a broadcast.
    fn without_uniform_gather(&mut self, view: &View, ty: &Type) -> Option<Value> {
        let (mut view, mut axes, mut next) = (view.clone(), Vec::new(), 0);
        for index in &mut view.index {
            let first = next;
            match *index {
                Index::At(_) => {}
                Index::Span { .. } => next += 1,
                Index::Gather(positions) => {
                    next += self.kernel.ty(positions).shape.len();
                    if let Some(position) = self.uniform(positions).filter(|_| self.kernel.ty(positions).elements() > 1)
                    {
                        *index = Index::At(position);
                        continue;
                    }
                }
            }
            axes.extend(first..next);
        }
        let own = (axes.len() < next).then(|| self.kernel.view_type(&view))?;
        let value = self.make(Op::Load(view), own);
        Some(self.make(Op::Broadcast { value, axes }, ty.clone()))
    }

    /// `f(broadcast(a), broadcast(b))` is `broadcast(f(a, b))`, which does the work once.
    fn before_broadcast(&mut self, op: &Op, ty: &Type) -> Option<Value> {
        let mut sources = Vec::new();
        let mut common: Option<(Vec<usize>, Shape)> = None;
        for operand in op.operands() {
            let Op::Broadcast { value, axes } = self.kernel.op_of(operand)? else { return None };
            let this = (axes.clone(), self.kernel.ty(*value).shape.clone());
            if !axes.is_empty() && *common.get_or_insert_with(|| this.clone()) != this {
                return None;
            }
            sources.push(*value);
        }
        let (axes, shape) = common.unwrap_or_default();
        let mut small = op.clone();
        for (operand, value) in small.operands_mut().into_iter().zip(sources) {
            let ty = Type::tile(self.kernel.ty(value).elem, &shape);
            *operand = self.make(Op::Broadcast { value, axes: vec![] }, ty);
        }
        let value = self.make(small, Type::tile(ty.elem, &shape));
        Some(self.make(Op::Broadcast { value, axes }, ty.clone()))
    }
}

fn compose(first: &[usize], second: &[usize]) -> Vec<usize> {
    first.iter().map(|&axis| second[axis]).collect()
}

/// Where the axes of `from` lie in `to`, if `to` only adds axes that are 1 long. Both have as many elements.
fn embedding(from: &[u32], to: &[u32]) -> Option<Vec<usize>> {
    let mut rest = to.iter().enumerate();
    from.iter().map(|size| rest.find(|(_, other)| *other == size).map(|(axis, _)| axis)).collect()
}
