//! Replaces a load of just what the tile has stored by the stored value.

use crate::edit::{Renames, ops_within, rebuild, tiles};
use rustc_hash::FxHashMap;
use tilewright_ir::{BinaryOp, Builder, CompareOp, Facts, Index, Kernel, Op, Scalar, Tensor, Type, Value, View};

/// `reshaped` pairs tensors that are other shapes of the same memory, the one that is read first. Each access to those covers the same run of it.
pub fn forward_stores(kernel: &mut Kernel, reshaped: &[(Tensor, Tensor)]) {
    let (.., body) = tiles(kernel).expect("a tile-level kernel has a `Tiles`");
    let (facts, mut renames, mut stored) =
        (Facts::of(kernel), Renames::default(), FxHashMap::<_, (View, Value)>::default());
    rebuild(kernel, body, |b, inst| {
        renames.apply_within(b.kernel, inst);
        let op = b.kernel.insts[inst].op.clone();
        if let Op::Load(view) = &op
            && let tensor = reshaped.iter().find(|it| it.0 == view.tensor).map_or(view.tensor, |it| it.1)
            && let Some((store, value)) = stored.get(&tensor)
            && are_same(b.kernel, store, view)
        {
            let result = b.kernel.insts[inst].results[0];
            return renames.add(result, as_loaded(b, &facts, view, *value, b.ty(result)));
        }
        for view in ops_within(b.kernel, inst).filter(|op| op.writes_tensor()).filter_map(Op::view) {
            stored.remove(&view.tensor);
        }
        if let Op::Store(view, value) = op {
            stored.insert(view.tensor, (view, value));
        }
        b.append(inst);
    });
}

/// The start and the length along each axis, unless the view gathers or has an end.
fn extents(view: &View) -> Option<Vec<(Value, u32)>> {
    let extent = |index: &Index| match *index {
        Index::At(start) => Some((start, 1)),
        Index::Span { start, len, end: None } => Some((start, len)),
        _ => None,
    };
    view.index.iter().map(extent).collect()
}

fn are_same(kernel: &Kernel, store: &View, load: &View) -> bool {
    let (Some(stored), Some(loaded)) = (extents(store), extents(load)) else { return false };
    let [from, to] = [store, load].map(|view| kernel.view_type(view));
    (store.tensor != load.tensor || stored == loaded) && (from.is_scalar() || !to.is_scalar())
}

/// A stored value in the load's shape, with zeros where the load is out of bounds.
fn as_loaded(b: &mut Builder, facts: &Facts, view: &View, value: Value, ty: Type) -> Value {
    let mut value = match b.ty(value) {
        own if own == ty => value,
        own if own.is_scalar() => b.broadcast(value, &[], &ty.shape),
        _ => b.value(Op::Reshape(value), ty.clone()),
    };
    let (axes, dims) = (b.kernel.view_axes(view), b.kernel.tensors[view.tensor].dims.clone());
    for ((index, axes), dim) in
        view.index.iter().zip(axes).zip(dims).filter(|((index, _), dim)| !facts.in_bounds(index, *dim))
    {
        let (Index::At(start) | Index::Span { start, .. } | Index::Gather(start)) = *index;
        let (axes, size) = (Vec::from_iter(axes), b.dim(dim));
        let shape = Vec::from_iter(axes.iter().map(|&axis| ty.shape[axis]));
        let [mut position, size] = [start, size].map(|scalar| b.broadcast(scalar, &[], &shape));
        for &len in &shape {
            let offsets = b.iota(len);
            position = b.binary(BinaryOp::Add, position, offsets);
        }
        let zero = b.splat(0, &shape);
        let (is_past_start, is_before_end) =
            (b.compare(CompareOp::Le, zero, position), b.compare(CompareOp::Lt, position, size));
        let is_inside = b.binary(BinaryOp::And, is_past_start, is_before_end);
        let (is_inside, zeros) = (b.broadcast(is_inside, &axes, &ty.shape), b.splat(Scalar::zero(ty.elem), &ty.shape));
        value = b.select(is_inside, value, zeros);
    }
    value
}
