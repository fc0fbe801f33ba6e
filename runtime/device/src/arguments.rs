//! Matches named tensors and scalars with a plan.
//!
//! Compiled code checks its indices against the plan's sizes and nothing else, so this is what makes a launch safe.

use crate::device::Backend;
use crate::error::Result;
use crate::{ALIGNMENT, Device, Error, Tensor};
use std::sync::Arc;
use tilewright_ir::{Dim, Placement, Scalar, Strides, TensorData};
use tilewright_passes::LaunchPlan;

/// What a kernel runs on, in the order of its plan. Each tensor is on the kernel's device, has the type, sizes and strides
/// that the plan and `scalars` say, and if it is mutable can be written and overlaps no other.
pub struct Arguments {
    pub tensors: Vec<Tensor>,
    pub scalars: Vec<Scalar>,
}

impl Arguments {
    pub fn new(
        device: &Device,
        plan: &LaunchPlan,
        tensors: &[(&str, &Tensor)],
        scalars: &[(&str, Scalar)],
    ) -> Result<Arguments> {
        check(device, plan, tensors, scalars).map_err(|why| Error::Input(format!("kernel `{}`: {why}", plan.kernel)))
    }

    /// Whether any tensor is shared among ranks.
    pub fn has_peers(&self) -> bool {
        self.tensors.iter().any(|tensor| tensor.buffer().share().is_some())
    }
}

type Checked<T> = std::result::Result<T, String>;

fn check(
    device: &Device,
    plan: &LaunchPlan,
    tensors: &[(&str, &Tensor)],
    scalars: &[(&str, Scalar)],
) -> Checked<Arguments> {
    let tensors = by_name("tensor", plan.tensors.iter().map(|data| data.name.as_str()).collect(), tensors)?;
    let mut scalars = by_name("scalar", plan.args.iter().map(|data| data.name.as_str()).collect(), scalars)?;
    let mut bound: Vec<Tensor> = Vec::new();
    for (data, tensor) in plan.tensors.iter().zip(tensors) {
        let name = &data.name;
        let tensor = tensor.ok_or_else(|| format!("tensor `{name}` is missing"))?;
        if !tensor.buffer().device().is(device) {
            return Err(format!("tensor `{name}` is on another device"));
        }
        let tensor = as_compiled(data, tensor, &mut scalars)?;
        check_shape(plan, data, &tensor, &mut scalars)?;
        let needs_alignment = data.is_aligned() && matches!(device.backend(), Backend::Gpu(_));
        if needs_alignment && !tensor.buffer().is_empty() && !tensor.buffer().address().is_multiple_of(ALIGNMENT) {
            return Err(format!("the address of tensor `{name}` is not a multiple of {ALIGNMENT}"));
        } else if data.mutable && tensor.overlaps_itself() {
            return Err(format!("tensor `{name}` is written, but its strides {:?} overlap", tensor.strides()));
        }
        for (earlier, other) in plan.tensors.iter().zip(&bound) {
            let shares = tensor.buffer().share().zip(other.buffer().share());
            if shares.is_some_and(|(a, b)| a.rank != b.rank || !Arc::ptr_eq(&a.order, &b.order)) {
                return Err(format!("the shared tensors `{}` and `{name}` are not those of one rank", earlier.name));
            }
            if (data.mutable || earlier.mutable) && tensor.overlaps(other) {
                return Err(format!("tensors `{}` and `{name}` overlap, and one of them is written", earlier.name));
            }
        }
        bound.push(tensor);
    }
    let scalars = plan.args.iter().zip(scalars).map(|(data, scalar)| match scalar {
        None => Err(format!("scalar `{}` is missing", data.name)),
        Some(scalar) if scalar.elem != data.elem => {
            Err(format!("scalar `{}` must be {}, not {}", data.name, data.elem, scalar.elem))
        }
        Some(scalar) if data.is_dim && scalar.word() > tilewright_ir::MAX_DIM => {
            Err(format!("`{}` cannot be {}, since it is a size", data.name, scalar.to_i32()))
        }
        Some(scalar) if !scalar.word().is_multiple_of(data.multiple) => Err(format!(
            "`{}` is {}, and the kernel is compiled for multiples of {}",
            data.name, scalar.bits, data.multiple
        )),
        Some(scalar) => Ok(scalar),
    });
    Ok(Arguments { tensors: bound, scalars: scalars.collect::<Checked<_>>()? })
}

/// Puts `given` in the order of `names`.
fn by_name<T: Copy>(kind: &str, names: Vec<&str>, given: &[(&str, T)]) -> Checked<Vec<Option<T>>> {
    let mut values = vec![None; names.len()];
    for &(name, value) in given {
        let Some(index) = names.iter().position(|&known| known == name) else {
            return Err(format!("there is no {kind} `{name}`; the {kind}s are [{}]", names.join(", ")));
        };
        if values[index].replace(value).is_some() {
            return Err(format!("{kind} `{name}` is given twice"));
        }
    }
    Ok(values)
}

/// The tensor with its axes in the kernel's order, if it has the strides that the kernel was compiled for. This sets those that
/// are arguments.
fn as_compiled(data: &TensorData, tensor: &Tensor, scalars: &mut [Option<Scalar>]) -> Checked<Tensor> {
    let unlike = || format!("it was not compiled for the strides {:?} of tensor `{}`", tensor.strides(), data.name);
    let Some(Strides { unit_axis, pitches, is_aligned }) = &data.strides else {
        return if tensor.is_dense() { Ok(tensor.clone()) } else { Err(unlike()) };
    };
    let mut axes: Vec<_> = tensor.shape().iter().copied().zip(tensor.strides()).collect();
    let (length, step) = unit_axis.filter(|&axis| axis < axes.len()).map_or((1, 1), |axis| axes.remove(axis));
    let mut fits = axes.len() == pitches.len() && (length <= 1 || step == 1);
    for ((size, stride), pitch) in axes.iter_mut().zip(pitches) {
        *stride = if *size > 1 { *stride } else { Placement::UNUSED_PITCH as usize };
        fits &= !is_aligned || (*stride * data.elem.bytes() as usize).is_multiple_of(ALIGNMENT);
        match *pitch {
            Dim::Static(pitch) => fits &= *size <= 1 || *stride == pitch as usize,
            Dim::Dynamic(arg) => {
                scalars[arg.as_u32() as usize] = Some(i32::try_from(*stride).map_err(|_| unlike())?.into())
            }
        }
    }
    let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().chain([(length, 1)]).unzip();
    tensor.buffer().strided(tensor.elem(), &shape, &strides).ok().filter(|_| fits).ok_or_else(unlike)
}

/// The first axis that has a dynamic dimension fixes it.
fn check_shape(plan: &LaunchPlan, data: &TensorData, tensor: &Tensor, scalars: &mut [Option<Scalar>]) -> Checked<()> {
    let mut fits = tensor.elem().stored() == data.elem && tensor.shape().len() == data.dims.len();
    for (dim, &size) in data.dims.iter().zip(tensor.shape()) {
        let actual = Scalar::from(size as i32);
        fits &= match *dim {
            Dim::Static(expected) => expected as usize == size,
            Dim::Dynamic(arg) => *scalars[arg.as_u32() as usize].get_or_insert(actual) == actual,
        };
    }
    if fits {
        return Ok(());
    }
    let describe = |dim: &Dim| match *dim {
        Dim::Static(size) => size.to_string(),
        Dim::Dynamic(arg) => {
            let (index, name) = (arg.as_u32() as usize, &plan.args[arg.as_u32() as usize].name);
            scalars[index].map_or(name.clone(), |size| format!("{name}={}", size.to_i32()))
        }
    };
    let expected = data.dims.iter().map(describe).collect::<Vec<_>>().join(", ");
    Err(format!(
        "tensor `{}` must be [{expected}] {}, not {:?} {}",
        data.name,
        data.elem,
        tensor.shape(),
        tensor.elem()
    ))
}
