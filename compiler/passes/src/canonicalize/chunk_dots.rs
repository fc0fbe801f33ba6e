//! Turns a dot with a very long K into a loop over parts of it, which fit a CTA and can be pipelined.
//!
//! ```text
//! dot(load a[m, 0..4096], load b[0..4096, n], c)  =>  for k < 64 { c = dot(load a[m, 64 from 64k], load b[64 from 64k, n], c) }
//! ```
//!
//! The operands are computed again for each part, back to their loads, as `pad_dots` does.

use crate::canonicalize::pad_dots::{Wider, collect, sources, span_of};
use crate::edit::{rebuild_all, written_tensors};
use crate::plan::tiling::LONGEST_WHOLE_DEPTH;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use tilewright_ir::BinaryOp::{Add, Min, Mul};
use tilewright_ir::{Builder, CompareOp, Elem, Index, Kernel, Op, Scalar, Type, UnaryOp, Value};

/// The bytes of a part's rows.
const PART_BYTES: u32 = 128;

/// Says whether there was such a dot.
pub fn chunk_dots(kernel: &mut Kernel) -> bool {
    if !kernel
        .ops(kernel.body)
        .any(|op| matches!(op, Op::Dot { a, .. } if kernel.ty(*a).shape[1] > LONGEST_WHOLE_DEPTH))
    {
        return false;
    }
    let (written, mut is_changed) = (written_tensors(kernel), false);
    rebuild_all(kernel, kernel.body, |builder, inst| {
        if let Op::Dot { a, b, acc } = builder.kernel.insts[inst].op {
            let (kernel, mut found) = (&*builder.kernel, BTreeSet::new());
            let (depth, len) = (kernel.ty(a).shape[1], PART_BYTES / kernel.ty(a).elem.bytes());
            let operands = [(a, 1, len), (b, 0, len)];
            // The loads move to the place of the dot.
            let reads_written =
                |wider: &Wider| kernel.op_of(wider.0).and_then(Op::view).is_some_and(|it| written.contains(&it.tensor));
            if depth > LONGEST_WHOLE_DEPTH
                && operands.into_iter().all(|operand| collect(kernel, operand, &mut found).is_some())
                && !found.iter().any(reads_written)
            {
                let ty = builder.ty(acc);
                let body = builder.nest(&[Type::scalar(Elem::I32), ty.clone()], |builder, params| {
                    let first = builder.binary_const(Mul, params[0], len.cast_signed());
                    let mut part = Part { first, depth, made: FxHashMap::default() };
                    let [a, b] = operands.map(|operand| part.operand(builder, operand));
                    vec![builder.value(Op::Dot { a, b, acc: params[1] }, ty)]
                });
                let count = builder.constant(depth.div_ceil(len).cast_signed());
                (builder.kernel.insts[inst].op, is_changed) = (Op::For { count, init: vec![acc], body }, true);
            }
        }
        builder.append(inst);
    });
    is_changed
}

/// The positions of K from `first` on.
struct Part {
    first: Value,
    depth: u32,
    made: FxHashMap<Wider, Value>,
}

impl Part {
    fn positions(&self, b: &mut Builder, len: u32) -> Value {
        let (offsets, first) = (b.iota(len), b.broadcast(self.first, &[], &[len]));
        b.binary(Add, first, offsets)
    }

    /// The last part may reach past K. A load gives zeros there, and arithmetic anything.
    fn operand(&mut self, b: &mut Builder, wider @ (value, axis, len): Wider) -> Value {
        let (part, mut source) = (self.of(b, wider), value);
        while let Some(&(Op::Cast(value) | Op::Unary(UnaryOp::Tf32, value) | Op::Transpose { value, .. })) =
            b.kernel.op_of(source)
        {
            source = value;
        }
        if self.depth.is_multiple_of(len) || matches!(b.kernel.op_of(source), Some(Op::Load(_))) {
            return part;
        }
        let (ty, positions, depth) = (b.ty(part), self.positions(b, len), b.splat(self.depth.cast_signed(), &[len]));
        let is_real = b.compare(CompareOp::Lt, positions, depth);
        let (is_real, zero) = (b.broadcast(is_real, &[axis], &ty.shape), b.splat(Scalar::zero(ty.elem), &ty.shape));
        b.select(is_real, part, zero)
    }

    fn of(&mut self, b: &mut Builder, wider @ (value, axis, len): Wider) -> Value {
        if let Some(&made) = self.made.get(&wider) {
            return made;
        }
        let (mut op, mut ty) = (b.kernel.op_of(value).expect("it was collected").clone(), b.ty(value));
        ty.shape[axis] = len;
        for source in sources(b.kernel, wider).into_iter().flatten() {
            let part = self.of(b, source);
            op.operands_mut().into_iter().filter(|operand| **operand == source.0).for_each(|it| *it = part);
        }
        if let Op::Load(view) = &mut op
            && let Some(place) = span_of(b.kernel, view, axis)
            && let Index::Span { start, end, .. } = view.index[place]
        {
            let own_end =
                (!self.depth.is_multiple_of(len)).then(|| b.binary_const(Add, start, self.depth.cast_signed()));
            let end = end.into_iter().chain(own_end).reduce(|end, own| b.binary(Min, end, own));
            view.index[place] = Index::Span { start: b.binary(Add, start, self.first), len, end };
        }
        let made = if op == Op::Iota { self.positions(b, len) } else { b.value(op, ty) };
        self.made.insert(wider, made);
        made
    }
}
