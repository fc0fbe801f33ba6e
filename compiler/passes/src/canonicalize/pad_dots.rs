//! Pads the K of a dot with zeros, up to a multiple that matrix instructions take.
//!
//! ```text
//! dot(load a[m, 72 from s], load b[72 from s, n])  =>  dot(load a[m, 80 from s to s + 72], load b[80 from s to s + 72, n])
//! ```
//!
//! An operand is computed again at the new size, back to its loads, whose spans get an end. One that comes from a
//! reduction, a loop or another dot cannot be. Its dot is then padded in registers, which only warp-level instructions allow.

use crate::edit::rebuild_all;
use crate::plan::tiling::LEAST_PADDED_DEPTH;
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use tilewright_ir::BinaryOp::{Add, Min};
use tilewright_ir::{Builder, CompareOp, Elem, Index, Kernel, Op, Scalar, Type, UnaryOp, Value, View};

/// The most tiles that are computed again for one dot.
const MOST_TILES: usize = 64;

/// A tile, an axis of it, and that axis's new length.
pub(super) type Wider = (Value, usize, u32);

/// Pads each dot for which `fits` accepts the new type of its first operand and the shape of its result. Says whether
/// there was one.
pub fn pad_dots(kernel: &mut Kernel, fits: &dyn Fn(&Type, &[u32]) -> bool) -> bool {
    let (mut wanted, mut depths) = (BTreeSet::new(), FxHashMap::default());
    for inst in kernel.walk(kernel.body) {
        let Op::Dot { a, b, acc } = kernel.insts[inst].op else { continue };
        let (mut ty, mut needs) = (kernel.ty(a).clone(), BTreeSet::new());
        let depth = ty.shape[1].next_multiple_of(if ty.elem.bytes() == 1 { 32 } else { 16 });
        let old = std::mem::replace(&mut ty.shape[1], depth);
        let ty = if ty.elem == Elem::F32 { ty.with_elem(Elem::Bf16) } else { ty };
        if (LEAST_PADDED_DEPTH..depth).contains(&old)
            && fits(&ty, &kernel.ty(acc).shape)
            && [(a, 1, depth), (b, 0, depth)].into_iter().all(|operand| collect(kernel, operand, &mut needs).is_some())
        {
            wanted.extend(needs);
            depths.insert(inst, depth);
        }
    }
    if depths.is_empty() {
        return false;
    }
    let mut made = FxHashMap::<Wider, Value>::default();
    rebuild_all(kernel, kernel.body, |builder, inst| {
        if let (Op::Dot { a, b, acc }, Some(&depth)) = (builder.kernel.insts[inst].op.clone(), depths.get(&inst)) {
            let [a, b] = [(a, 1, depth), (b, 0, depth)].map(|operand| masked(builder, operand, made[&operand]));
            builder.kernel.insts[inst].op = Op::Dot { a, b, acc };
        }
        builder.append(inst);
        if let [result] = builder.kernel.insts[inst].results[..] {
            for &wider in wanted.range((result, 0, 0)..=(result, usize::MAX, 0)) {
                made.insert(wider, widened(builder, wider, &made));
            }
        }
    });
    true
}

/// The place among a view's indices of the span that gives a tile's axis.
pub(super) fn span_of(kernel: &Kernel, view: &View, axis: usize) -> Option<usize> {
    let place = kernel.view_axes(view).iter().position(|axes| axes.contains(&axis));
    place.filter(|&place| matches!(view.index[place], Index::Span { .. }))
}

/// The operands that must be wider for a tile to be, or `None` if it cannot.
pub(super) fn sources(kernel: &Kernel, (value, axis, len): Wider) -> Option<Vec<Wider>> {
    match kernel.op_of(value)? {
        Op::Iota => Some(Vec::new()),
        Op::Load(view) => span_of(kernel, view, axis).map(|_| Vec::new()),
        Op::Broadcast { value, axes } | Op::Transpose { value, axes } => {
            let own = axes.iter().position(|&it| it == axis).filter(|&own| kernel.ty(*value).shape[own] > 1);
            Some(own.map(|own| (*value, own, len)).into_iter().collect())
        }
        op if op.is_elementwise() => Some(op.operands().into_iter().map(|operand| (operand, axis, len)).collect()),
        _ => None,
    }
}

pub(super) fn collect(kernel: &Kernel, wider: Wider, found: &mut BTreeSet<Wider>) -> Option<()> {
    if !found.insert(wider) {
        return Some(());
    }
    let sources = sources(kernel, wider).filter(|_| found.len() <= MOST_TILES)?;
    sources.into_iter().try_for_each(|source| collect(kernel, source, found))
}

fn widened(b: &mut Builder, wider @ (value, axis, len): Wider, made: &FxHashMap<Wider, Value>) -> Value {
    let (mut op, mut ty) = (b.kernel.op_of(value).expect("it was collected").clone(), b.ty(value));
    let old = std::mem::replace(&mut ty.shape[axis], len);
    for source in sources(b.kernel, wider).into_iter().flatten() {
        op.operands_mut().into_iter().filter(|operand| **operand == source.0).for_each(|it| *it = made[&source]);
    }
    if let Op::Load(view) = &mut op
        && let Some(place) = span_of(b.kernel, view, axis)
        && let Index::Span { start, end, .. } = view.index[place]
    {
        let own_end = b.binary_const(Add, start, old.cast_signed());
        let end = end.map_or(own_end, |end| b.binary(Min, end, own_end));
        view.index[place] = Index::Span { start, len, end: Some(end) };
    }
    b.value(op, ty)
}

/// A load's padding is zero already. Arithmetic may have made it anything.
fn masked(b: &mut Builder, (old, axis, len): Wider, padded: Value) -> Value {
    let mut source = old;
    while let Some(
        &(Op::Cast(value) | Op::Unary(UnaryOp::Tf32, value) | Op::Halve(value) | Op::Transpose { value, .. }),
    ) = b.kernel.op_of(source)
    {
        source = value;
    }
    if matches!(b.kernel.op_of(source), Some(Op::Load(_))) {
        return padded;
    }
    let (ty, positions, depth) = (b.ty(padded), b.iota(len), b.splat(b.ty(old).shape[axis].cast_signed(), &[len]));
    let is_real = b.compare(CompareOp::Lt, positions, depth);
    let (is_real, zero) = (b.broadcast(is_real, &[axis], &ty.shape), b.splat(Scalar::zero(ty.elem), &ty.shape));
    b.select(is_real, padded, zero)
}
