//! The layouts of a scheduled kernel. Only `Convert`, `Reshape` and the reductions move data between threads, so all
//! other instructions need operands that are already where they are used. Types are checked before this.

use crate::fault::{Checked, require};
use crate::{Index, InstData, Kernel, Layout, Op, Owner, Type, Value, View};

/// The widest warp of any target.
const MAX_LANES: u32 = 64;

/// Whether a value's layout gives each of its elements to some thread of a partition of `warps` warps.
pub(super) fn fits(ty: &Type, layout: Option<&Layout>, warps: u32) -> Checked {
    let Some(layout) = layout else {
        require!(ty.is_scalar(), "a tile of {ty} has no layout");
        return Ok(());
    };
    require!(!ty.is_scalar(), "a scalar has a layout");
    let extent = |axis| layout.digits(axis).iter().try_fold(1u32, |extent, digit| extent.checked_mul(digit.size));
    let covers = layout.rank() == ty.shape.len() && (0..layout.rank()).all(|axis| extent(axis) >= Some(ty.shape[axis]));
    require!(covers, "the layout {layout} does not cover {ty}");

    let (mut lane_digits, mut warp_digits) = (Vec::new(), Vec::new());
    for digit in (0..layout.rank()).flat_map(|axis| layout.digits(axis)) {
        match digit.owner {
            Owner::Register => {}
            Owner::Lane { stride } => lane_digits.push((stride, digit.size)),
            Owner::Warp { stride } => warp_digits.push((stride, digit.size)),
        }
    }
    for (mut digits, most, name) in [(lane_digits, MAX_LANES, "lanes"), (warp_digits, warps, "warps")] {
        digits.sort_unstable();
        let mut used = 1;
        for (stride, size) in digits {
            require!(stride > 0 && stride.is_multiple_of(used), "the layout {layout} counts some {name} twice");
            used = stride.saturating_mul(size);
        }
        require!(used <= most, "the layout {layout} needs {used} {name}, and there are {most}");
    }
    Ok(())
}

/// Whether the layouts of an instruction's operands, regions and results agree.
pub(super) fn agree(kernel: &Kernel, inst: &InstData) -> Checked {
    let results = inst.results.as_slice();
    let as_results = |values: &[Value]| values.iter().zip(results).try_for_each(|(&a, &b)| same(kernel, a, b));
    match inst.op {
        ref op if op.is_elementwise() => op.operands().into_iter().try_for_each(|value| as_results(&[value])),
        Op::Scan { value, .. } | Op::Dot { acc: value, .. } | Op::Mma { acc: value, .. } => as_results(&[value]),
        Op::ScaledMma { scale, acc, .. } | Op::AddStrip { scale, acc, .. } => {
            as_results(&[scale]).and_then(|()| as_results(&[acc]))
        }
        Op::BlockScaledMma { acc, .. } => as_results(&[acc]),
        Op::MmaWait { ref values, .. } | Op::ClusterSum(ref values) | Op::WorkspaceSum { ref values, .. } => {
            as_results(values)
        }
        Op::Dequantize { .. } => inst.op.operands().into_iter().try_for_each(|value| {
            let columns = |value| kernel.ty(value).shape.last().copied().unwrap_or(1);
            let needed = kernel.layout(results[0]).and_then(|all| all.coarsened(columns(results[0]) / columns(value)));
            require!(kernel.layout(value) == needed.as_ref(), "a thread lacks codes or scales of what it holds");
            Ok(())
        }),
        Op::Broadcast { value, ref axes } => {
            derived(kernel, value, results[0], |result| result.project(axes, &kernel.ty(value).shape))
        }
        Op::Transpose { value, ref axes } => derived(kernel, results[0], value, |operand| operand.transposed(axes)),
        Op::Reduce { value, axis, .. } => derived(kernel, results[0], value, |operand| operand.without(axis)),
        Op::Load(ref view) => gathers(kernel, view, results[0]),
        Op::Atomic(_, _, op) if let Err(fault) = as_results(op.second().as_slice()) => Err(fault),
        Op::Store(ref view, value) | Op::Atomic(ref view, value, _) => {
            as_results(&[value]).and_then(|()| gathers(kernel, view, value))
        }
        Op::For { ref init, body, .. } => {
            let body = &kernel.regions[body];
            [init, &body.params[1..], &body.yields].into_iter().try_for_each(as_results)
        }
        Op::If { then, otherwise, .. } => {
            [then, otherwise].iter().try_for_each(|&r| as_results(&kernel.regions[r].yields))
        }
        _ => Ok(()),
    }
}

fn same(kernel: &Kernel, value: Value, other: Value) -> Checked {
    derived(kernel, value, other, Layout::clone)
}

/// Whether `value`, unless it is a scalar, has the layout that `derive` makes of that of `from`.
fn derived(kernel: &Kernel, value: Value, from: Value, derive: impl Fn(&Layout) -> Layout) -> Checked {
    if let (Some(found), Some(from)) = (kernel.layout(value), kernel.layout(from)) {
        let needed = derive(from);
        require!(*found == needed, "a tile of {} has the layout {found} where {needed} is needed", kernel.ty(value));
    }
    Ok(())
}

/// A thread must hold the gathered positions of the elements of `tile` that it holds.
fn gathers(kernel: &Kernel, view: &View, tile: Value) -> Checked {
    for (index, axes) in view.index.iter().zip(kernel.view_axes(view)) {
        if let Index::Gather(positions) = *index {
            let axes: Vec<_> = axes.collect();
            derived(kernel, positions, tile, |layout| layout.project(&axes, &kernel.ty(positions).shape))?;
        }
    }
    Ok(())
}
