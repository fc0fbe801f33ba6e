//! Specialises a kernel for a tensor that is not dense.
//!
//! The axis whose stride is 1 becomes the tensor's last, and tiles are transposed to match. So a GEMM on `w.T` is the same
//! kernel as one that was written for that layout, and keeps its wide accesses and TMA.

use crate::{ArgData, AtomicOp, Builder, Dim, Elem, Index, Inst, Kernel, Op, Strides, Tensor};
use serde::{Deserialize, Serialize};

const ROW_ALIGNMENT: usize = 16;

/// What is compiled in of a tensor's strides. The fields are those of [`Strides`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Placement {
    pub unit_axis: Option<usize>,
    /// A stride that spans a `dyn` axis changes with it, and so is a run-time argument.
    pub pitches: Vec<Option<u32>>,
    pub is_aligned: bool,
}

/// One axis of a caller's tensor.
#[derive(Clone, Copy)]
pub struct PlacedAxis {
    pub size: usize,
    /// In elements, and at most `MAX_DIM`.
    pub stride: usize,
    pub is_dynamic: bool,
}

impl Placement {
    /// The stride that stands for any along an axis of one element.
    pub const UNUSED_PITCH: u32 = 16;

    /// `starts_aligned` says that the tensor's address is a multiple of 16.
    pub fn of(elem: Elem, axes: &[PlacedAxis], starts_aligned: bool) -> Placement {
        let unit_axis = axes.iter().rposition(|axis| axis.stride == 1 && axis.size > 1);
        let unit_axis = unit_axis.or_else(|| axes.iter().rposition(|axis| axis.size == 1));
        let others = || axes.iter().enumerate().filter(|&(place, _)| Some(place) != unit_axis);
        let pitch = |(place, axis): (usize, &PlacedAxis)| {
            let is_inside =
                |(other, it): (usize, &PlacedAxis)| other != place && it.is_dynamic && it.stride <= axis.stride;
            match axis.size {
                ..=1 => Some(Placement::UNUSED_PITCH),
                _ if axis.stride > 0 && axes.iter().enumerate().any(is_inside) => None,
                _ => Some(axis.stride as u32),
            }
        };
        let is_aligned = |(_, axis): (usize, &PlacedAxis)| {
            axis.size <= 1 || (axis.stride * elem.bytes() as usize).is_multiple_of(ROW_ALIGNMENT)
        };
        Placement {
            unit_axis,
            pitches: others().map(pitch).collect(),
            is_aligned: starts_aligned && others().all(is_aligned),
        }
    }

    /// Changes a dense tensor of a tile-level kernel, and every access to it.
    pub fn apply(&self, kernel: &mut Kernel, tensor: Tensor) {
        let name = kernel.tensors[tensor].name.clone();
        let pitch = |(axis, pitch): (usize, &Option<u32>)| {
            let arg = || ArgData { name: format!("{name}.pitch{axis}"), elem: Elem::I32, is_dim: true, multiple: 1 };
            pitch.map_or_else(|| Dim::Dynamic(kernel.args.push(arg())), Dim::Static)
        };
        let pitches = self.pitches.iter().enumerate().map(pitch).collect();
        let data = &mut kernel.tensors[tensor];
        data.strides = Some(Strides { unit_axis: self.unit_axis, pitches, is_aligned: self.is_aligned });
        let last = self.unit_axis.map_or(Dim::Static(1), |axis| data.dims.remove(axis));
        data.dims.push(last);
        for region in kernel.nested_regions(kernel.body) {
            for inst in std::mem::take(&mut kernel.regions[region].insts) {
                let b = &mut Builder { line: kernel.insts[inst].line, kernel, region };
                match b.kernel.insts[inst].op.view() {
                    Some(view) if view.tensor == tensor => self.reorder(b, inst),
                    _ => b.append(inst),
                }
            }
        }
    }

    fn reorder(&self, b: &mut Builder, inst: Inst) {
        let mut op = b.kernel.insts[inst].op.clone();
        let view = op.view_mut().expect("it is an access");
        let mut before = b.kernel.view_axes(view);
        let (index, axes) = match self.unit_axis {
            Some(axis) => (view.index.remove(axis), before.remove(axis)),
            None => (Index::At(b.constant(0)), 0..0),
        };
        view.index.push(index);
        before.push(axes);
        let (ty, after) = (b.kernel.view_type(view), b.kernel.view_axes(view));
        let (mut forth, mut back) = (vec![0; ty.shape.len()], vec![0; ty.shape.len()]);
        for (old, new) in before.into_iter().flatten().zip(after.into_iter().flatten()) {
            (forth[old], back[new]) = (new, old);
        }
        if let Op::Atomic(_, _, AtomicOp::CompareSwap(second) | AtomicOp::Wait(second)) = &mut op {
            *second = b.transpose(*second, &forth);
        }
        if let Op::Store(_, value) | Op::Atomic(_, value, _) = &mut op {
            *value = b.transpose(*value, &forth);
        }
        if !b.kernel.insts[inst].results.is_empty() {
            op = Op::Transpose { value: b.value(op, ty), axes: back };
        }
        b.kernel.insts[inst].op = op;
        b.append(inst);
    }
}
