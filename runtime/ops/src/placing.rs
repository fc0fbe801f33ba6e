//! Specialises an op's kernels for how its caller's tensors lie in memory.

use crate::recipe::{Arrangement, whole};
use crate::values::Values;
use crate::{Error, Op, Result};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use tilewright_device::{ALIGNMENT, Tensor, is_dense, strided_bytes, viewed_strides};
use tilewright_dsl::{Call, Signature, Size, TensorParam};
use tilewright_ir::{PlacedAxis, Placement};
use tilewright_jit::Jit;
use tilewright_passes::COPY_BYTES;

/// How a tensor lies in memory.
#[derive(Clone, Debug)]
pub struct Storage {
    /// In elements.
    pub strides: Vec<usize>,
    /// Whether its address is a multiple of 16.
    pub starts_aligned: bool,
}

impl Storage {
    pub fn of(tensor: &Tensor) -> Storage {
        Storage { strides: tensor.strides(), starts_aligned: tensor.buffer().address().is_multiple_of(ALIGNMENT) }
    }
}

/// A kernel's tensor that is a view of one that is not dense, or not aligned.
pub(crate) struct Placed {
    pub name: String,
    /// `None` if no strides give the shape that the kernel declares.
    pub placement: Option<Placement>,
}

impl Op {
    /// The same op, for one of its tensors as it lies in memory. Any other is dense and aligned.
    pub fn with_storage(mut self, name: &str, storage: Storage) -> Result<Op> {
        let missing = || Error::Input(format!("`{}` has no tensor `{name}`", self.name()));
        let spec = self.tensors().find(|spec| spec.name == name).ok_or_else(missing)?;
        strided_bytes(spec.elem, &spec.shape, &storage.strides)
            .map_err(|it| Error::from(it).within(format!("tensor `{name}`")))?;
        let is_plain = spec.elements() == 0 || (storage.starts_aligned && is_dense(&spec.shape, &storage.strides));
        let all = &mut Arc::make_mut(&mut self.0).storage;
        all.remove(name);
        all.extend((!is_plain).then(|| (name.to_owned(), storage)));
        Ok(self)
    }

    /// The tensors that it cannot take as they lie, because one of its kernels merges axes that their strides keep apart.
    pub fn needs_dense(&self, jit: &Jit) -> BTreeSet<String> {
        let (_, arranged, arrangement, kernels) = self.arrange(jit);
        let placed = kernels.iter().flat_map(|kernel| self.placements(jit, kernel, &arranged, &arrangement));
        placed.filter(|it| it.placement.is_none()).map(|it| whole(&arrangement.views, &it.name).to_owned()).collect()
    }

    pub(crate) fn placements(
        &self,
        jit: &Jit,
        kernel: &Signature,
        arranged: &Values,
        arrangement: &Arrangement,
    ) -> Vec<Placed> {
        let is_cpu = jit.hardware().target.gpu().is_none();
        let place = |param: &TensorParam| {
            let (name, storage) = self.0.storage.get_key_value(whole(&arrangement.views, &param.name))?;
            let (spec, starts_aligned) =
                (self.tensors().find(|spec| spec.name == *name)?, storage.starts_aligned || is_cpu);
            let is_absent = param.optional && !arranged.0.bindings.present.contains(&param.name);
            if is_absent || (starts_aligned && is_dense(&spec.shape, &storage.strides)) {
                return None;
            }
            let call = Call { bindings: arranged.0.bindings.clone(), args: self.0.values.0.args.clone() };
            let shape = kernel.tensor_type(&call, &param.name).ok().map(|(_, shape)| shape);
            let placement =
                shape.filter(|shape| shape.iter().product::<usize>() == spec.elements()).and_then(|shape| {
                    let strides = viewed_strides(&spec.shape, &storage.strides, &shape)?;
                    let axis = |((&size, stride), dim): ((&usize, usize), &Size)| PlacedAxis {
                        size,
                        stride,
                        is_dynamic: !dim.dynamic_dims().is_empty(),
                    };
                    let axes: Vec<_> = shape.iter().zip(strides).zip(&param.dims).map(axis).collect();
                    Some(Placement::of(spec.elem, &axes, starts_aligned))
                });
            Some(Placed { name: param.name.clone(), placement })
        };
        kernel.tensors.iter().filter_map(place).collect()
    }

    /// The divisibility hints of a kernel. On a GPU it has two variants for each `dyn` dimension that is a row length: one for rows
    /// that are a multiple of 16 bytes, and one for any length. The library's dense tensors get none, also in a file that
    /// replaces one of its ops, so that one kernel serves all sizes.
    pub(crate) fn multiples(
        &self,
        jit: &Jit,
        kernel: &Signature,
        placements: &BTreeMap<String, Placement>,
    ) -> BTreeMap<String, u32> {
        let mut wanted = BTreeMap::<_, u32>::new();
        for param in kernel.tensors.iter().filter(|_| jit.hardware().target.gpu().is_some()) {
            let row = match placements.get(&param.name) {
                Some(placement) => placement.unit_axis.map(|axis| &param.dims[axis]),
                None => param.dims.last().filter(|_| self.source().is_some() && self.replaced().is_none()),
            };
            if let (Some(Size::Dynamic(name)), Some(spec)) = (row, self.tensors().find(|it| it.name == param.name)) {
                let multiple = wanted.entry(name.clone()).or_default();
                *multiple = (COPY_BYTES / spec.elem.bytes()).max(*multiple);
            }
        }
        for (name, multiple) in &mut wanted {
            let size = self.0.values.size(name);
            if size == 0 || !size.is_multiple_of((*multiple).into()) {
                *multiple = 1;
            }
        }
        wanted
    }
}
