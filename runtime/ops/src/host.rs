//! Tensors in the host's memory, and safetensors files of them.

use crate::{Error, Result};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use tilewright_device::{Device, MappedFile, Tensor, tensor_bytes};
use tilewright_ir::{Elem, Scalar};

/// A tensor's name, type and shape.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    pub name: String,
    pub elem: Elem,
    pub shape: Vec<usize>,
}

impl TensorSpec {
    pub fn new(name: &str, elem: Elem, shape: &[usize]) -> TensorSpec {
        TensorSpec { name: name.to_owned(), elem, shape: shape.to_vec() }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().fold(1, |product, &size| product.saturating_mul(size))
    }

    pub fn bytes(&self) -> usize {
        self.elements().saturating_mul(self.elem.bytes() as usize)
    }

    /// Returns the spec, or an error if it is too large for a device to address.
    pub(crate) fn checked(self) -> Result<TensorSpec> {
        tensor_bytes(self.elem, &self.shape)
            .map_err(|error| Error::from(error).within(format!("tensor `{}`", self.name)))?;
        Ok(self)
    }
}

/// As `[4, 64] bf16`.
impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.shape, self.elem)
    }
}

/// Dense, row-major and little-endian.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostTensor {
    pub elem: Elem,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

pub type HostTensors = BTreeMap<String, HostTensor>;

impl HostTensor {
    /// Converts as a cast in a kernel does.
    pub fn from_f32(elem: Elem, shape: &[usize], values: &[f32]) -> HostTensor {
        HostTensor { elem, shape: shape.to_vec(), bytes: Scalar::encode(elem, values) }
    }

    pub fn from_i32(shape: &[usize], values: &[i32]) -> HostTensor {
        HostTensor { elem: Elem::I32, shape: shape.to_vec(), bytes: bytemuck::cast_slice(values).to_vec() }
    }

    pub fn to_f32(&self) -> Vec<f32> {
        self.scalars().map(Scalar::to_f32).collect()
    }

    pub fn to_i32(&self) -> Vec<i32> {
        self.scalars().map(Scalar::to_i32).collect()
    }

    fn scalars(&self) -> impl Iterator<Item = Scalar> {
        self.bytes.chunks_exact(self.elem.bytes() as usize).map(|bytes| Scalar::from_bytes(self.elem, bytes))
    }

    pub fn spec(&self, name: &str) -> TensorSpec {
        TensorSpec::new(name, self.elem, &self.shape)
    }

    pub fn upload(&self, device: &Device) -> Result<Tensor> {
        Ok(device.upload(self.elem, &self.shape, &self.bytes)?)
    }

    pub fn download(tensor: &Tensor) -> Result<HostTensor> {
        Ok(HostTensor { elem: tensor.elem(), shape: tensor.shape().to_vec(), bytes: tensor.buffer().read()? })
    }
}

fn dtype(elem: Elem) -> Dtype {
    match elem {
        Elem::Bool => Dtype::BOOL,
        Elem::U8 => Dtype::U8,
        Elem::I8 => Dtype::I8,
        Elem::I32 => Dtype::I32,
        Elem::I64 => Dtype::I64,
        Elem::E5m2 => Dtype::F8_E5M2,
        Elem::E4m3 => Dtype::F8_E4M3,
        Elem::E4m3Fnuz => Dtype::F8_E4M3FNUZ,
        Elem::F16 => Dtype::F16,
        Elem::Bf16 => Dtype::BF16,
        Elem::F32 => Dtype::F32,
    }
}

pub fn read_safetensors(path: &Path) -> Result<HostTensors> {
    let place = path.display();
    let file = MappedFile::open(path).map_err(|error| Error::Input(format!("cannot read {place}: {error}")))?;
    let tensors = SafeTensors::deserialize(file.bytes())
        .map_err(|error| Error::Input(format!("{place} is not a whole safetensors file: {error}")))?;
    let known = || Elem::ALL.into_iter();
    let read = |(name, view): (&str, TensorView)| {
        // Kernels take the E8M0 scales of MX formats as `u8`.
        let found = if view.dtype() == Dtype::F8_E8M0 { Dtype::U8 } else { view.dtype() };
        let Some(elem) = known().find(|&elem| dtype(elem) == found) else {
            let (found, known) = (found.to_string().to_lowercase(), known().map(Elem::name).collect::<Vec<_>>());
            return Err(Error::Input(format!(
                "{place}: tensor `{name}` is {found}; the types are {}",
                known.join(", ")
            )));
        };
        Ok((name.to_owned(), HostTensor { elem, shape: view.shape().to_vec(), bytes: view.data().to_vec() }))
    };
    tensors.iter().collect::<BTreeMap<_, _>>().into_iter().map(read).collect()
}

/// Writes a safetensors file atomically.
pub fn write_safetensors(path: &Path, tensors: &HostTensors) -> Result<()> {
    let views =
        tensors.iter().map(|(name, it)| Ok((name, TensorView::new(dtype(it.elem), it.shape.clone(), &it.bytes)?)));
    let bytes = views.collect::<std::result::Result<Vec<_>, _>>().and_then(|views| safetensors::serialize(views, None));
    let message = |error: &dyn fmt::Display| format!("cannot write {}: {error}", path.display());
    let bytes = bytes.map_err(|error| Error::Input(message(&error)))?;
    tilewright_jit::write_atomically(path, &bytes).map_err(|error| match error.kind() {
        kind @ (std::io::ErrorKind::NotFound
        | std::io::ErrorKind::NotADirectory
        | std::io::ErrorKind::IsADirectory
        | std::io::ErrorKind::PermissionDenied) => Error::Input(message(&kind)),
        _ => Error::Failed(message(&error)),
    })
}
