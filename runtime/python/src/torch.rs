//! Every use of PyTorch: a tensor's type, shape and device, allocation, and the current stream.

use crate::dlpack::Exchange;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple, PyType};
use tilewright_device::Kind;
use tilewright_ir::Elem;

/// Each supported dtype, and its element type in a kernel. An output has the first dtype of its type.
const DTYPES: [(&str, Elem); 13] = [
    ("bfloat16", Elem::Bf16),
    ("float32", Elem::F32),
    ("int32", Elem::I32),
    ("float16", Elem::F16),
    ("float8_e4m3fn", Elem::E4m3),
    ("uint8", Elem::U8),
    ("int64", Elem::I64),
    ("int8", Elem::I8),
    ("bool", Elem::Bool),
    ("float8_e5m2", Elem::E5m2),
    ("float8_e4m3fnuz", Elem::E4m3Fnuz),
    ("float8_e8m0fnu", Elem::U8),
    ("float4_e2m1fn_x2", Elem::U8),
];

/// The CPU, or a GPU by the driver's number.
pub type Place = Option<usize>;

pub struct Torch {
    tensor: Py<PyType>,
    /// `Tensor.__torch_dispatch__`, which a subclass overrides if it is not plain memory.
    no_dispatch: Py<PyAny>,
    /// Those of [`DTYPES`] that this version has.
    dtypes: Vec<(Py<PyAny>, Elem)>,
    exchange: Exchange,
    empty: Py<PyAny>,
    /// Inductor's allocator for the current GPU, which bypasses the dispatcher, and a function that says which GPU that
    /// is.
    empty_on_gpu: Option<(Py<PyAny>, Py<PyAny>)>,
    zeros: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    /// Functions that each return true while calls are being traced.
    recorders: [Py<PyAny>; 2],
    forward_ad: Py<PyAny>,
    increment_version: Py<PyAny>,
    /// Returns the current stream. A CPU-only build of PyTorch has no such function.
    raw_stream: Option<Py<PyAny>>,
    /// The kind of GPU that this build of PyTorch means by `cuda`.
    pub gpu: Kind,
}

/// How to allocate one tensor.
pub struct Blank {
    /// For `torch.empty`.
    arguments: Py<PyTuple>,
    keywords: Py<PyDict>,
    /// Its sizes, strides and type.
    strided: Py<PyTuple>,
}

impl Torch {
    pub fn get(py: Python<'_>) -> PyResult<&'static Torch> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let torch = py.import("torch")?;
            let find = |path: &str| path.split('.').try_fold(torch.clone().into_any(), |it, name| it.getattr(name));
            let get = |path: &str| find(path).map(Bound::unbind);
            Ok(Torch {
                tensor: find("Tensor")?.cast_into()?.unbind(),
                no_dispatch: get("Tensor.__torch_dispatch__")?,
                dtypes: DTYPES.iter().filter_map(|&(name, elem)| Some((get(name).ok()?, elem))).collect(),
                exchange: Exchange::of(&find("Tensor")?)?,
                empty: get("empty")?,
                empty_on_gpu: get("_C._dynamo.guards._empty_strided_cuda").ok().zip(get("_C._cuda_getDevice").ok()),
                zeros: get("zeros")?,
                is_grad_enabled: get("is_grad_enabled")?,
                recorders: [get("_C._len_torch_dispatch_stack")?, get("_C._is_tracing")?],
                forward_ad: py.import("torch.autograd.forward_ad")?.into_any().unbind(),
                increment_version: get("_C._increment_version")?,
                raw_stream: get("_C._cuda_getCurrentRawStream").ok(),
                gpu: if find("version.hip")?.is_none() { Kind::Cuda } else { Kind::Hip },
            })
        })
    }

    /// Whether a call on these tensors must go through PyTorch's dispatcher: for tracing, for autograd, or for a tensor
    /// subclass.
    pub fn must_see(&self, tensors: &Bound<PyTuple>) -> PyResult<bool> {
        let py = tensors.py();
        let forward_ad = self.forward_ad.bind(py);
        if forward_ad.getattr(intern!(py, "_current_level"))?.extract::<i64>()? >= 0 {
            for tensor in tensors.iter().filter(|it| self.is_tensor(it)) {
                if !forward_ad.call_method1("unpack_dual", (tensor,))?.getattr("tangent")?.is_none() {
                    return Err(PyValueError::new_err(
                        "a tensor has a tangent, and Tilewright has no forward-mode gradients",
                    ));
                }
            }
        }
        for recorder in &self.recorders {
            if recorder.bind(py).call0()?.is_truthy()? {
                return Ok(true);
            }
        }
        let has_autograd = self.is_grad_enabled.bind(py).call0()?.is_truthy()?;
        for tensor in tensors.iter().filter(|it| self.is_tensor(it)) {
            let class = tensor.get_type();
            if !(class.is(&self.tensor) || class.getattr(intern!(py, "__torch_dispatch__"))?.is(&self.no_dispatch))
                || has_autograd && tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn is_tensor(&self, value: &Bound<PyAny>) -> bool {
        // SAFETY: both are live objects, and the second is a type. `isinstance` would call Python code.
        unsafe { pyo3::ffi::PyObject_TypeCheck(value.as_ptr(), self.tensor.as_ptr().cast()) != 0 }
    }

    /// Appends to `words` all that [`Torch::checked_elem`], [`shape`], [`strides`] and [`place`] depend on, and gives the address.
    pub fn read(&self, name: &str, value: &Bound<PyAny>, words: &mut Vec<usize>) -> PyResult<usize> {
        if !self.is_tensor(value) {
            return Err(PyTypeError::new_err(format!("`{name}` should be a tensor, not {}", value.get_type().name()?)));
        }
        words.push(value.call_method0(intern!(value.py(), "is_neg"))?.is_truthy()?.into());
        // SAFETY: it is a tensor.
        unsafe { self.exchange.read(value, words) }.or_else(|error| {
            self.checked_elem(name, value)?;
            place(name, value, &device(value)?)?;
            Err(PyValueError::new_err(format!("tensor `{name}` has no memory: {}", error.value(value.py()))))
        })
    }

    /// Checks that the tensor `name` is plain strided memory, and gives its type.
    pub fn checked_elem(&self, name: &str, value: &Bound<PyAny>) -> PyResult<Elem> {
        let (py, layout) = (value.py(), value.getattr("layout")?.to_string());
        if layout != "torch.strided" {
            return Err(PyValueError::new_err(format!("tensor `{name}` is {layout}, but should be torch.strided")));
        }
        if value.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            return Err(PyValueError::new_err(format!("tensor `{name}` is a negated view; call `resolve_neg` on it")));
        }
        self.elem(name, &value.getattr(intern!(py, "dtype"))?)
    }

    pub fn elem(&self, name: &str, dtype: &Bound<PyAny>) -> PyResult<Elem> {
        let found = self.dtypes.iter().find(|(known, _)| dtype.is(known)).map(|&(_, elem)| elem);
        found.ok_or_else(|| PyTypeError::new_err(format!("tensor `{name}` is {dtype}, which no kernel takes")))
    }

    pub fn dtype<'py>(&self, py: Python<'py>, elem: Elem) -> PyResult<Bound<'py, PyAny>> {
        let found = self.dtypes.iter().find(|(_, known)| *known == elem).map(|(dtype, _)| dtype.bind(py).clone());
        found.ok_or_else(|| PyTypeError::new_err(format!("this PyTorch has no type for {elem}")))
    }

    pub fn blank(&self, elem: Elem, shape: &[usize], device: &Bound<PyAny>) -> PyResult<Blank> {
        let (py, keywords) = (device.py(), PyDict::new(device.py()));
        let (dtype, sizes) = (self.dtype(py, elem)?, PyTuple::new(py, shape)?);
        keywords.set_item(intern!(py, "dtype"), &dtype)?;
        keywords.set_item(intern!(py, "device"), device)?;
        let stride = |axis: usize| shape[axis + 1..].iter().map(|size| size.max(&1)).product::<usize>();
        let strides = PyTuple::new(py, (0..shape.len()).map(stride))?;
        Ok(Blank {
            arguments: PyTuple::new(py, [&sizes])?.unbind(),
            keywords: keywords.unbind(),
            strided: (sizes, strides, dtype).into_pyobject(py)?.unbind(),
        })
    }

    pub fn allocate<'py>(
        &self,
        py: Python<'py>,
        blank: &Blank,
        place: Place,
        is_zero: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        if let (Some((empty, current)), Some(index), false) = (&self.empty_on_gpu, place, is_zero)
            && current.bind(py).call0()?.extract::<usize>()? == index
        {
            return empty.bind(py).call1(blank.strided.bind(py));
        }
        let make = if is_zero { &self.zeros } else { &self.empty };
        make.bind(py).call(blank.arguments.bind(py), Some(blank.keywords.bind(py)))
    }

    /// Increments the tensors' version counters, so that autograd notices if it had saved their old contents.
    pub fn mark_written(&self, tensors: &Bound<PyTuple>) -> PyResult<()> {
        self.increment_version.call1(tensors.py(), (tensors,)).map(drop)
    }

    pub fn stream(&self, py: Python, place: Place) -> PyResult<usize> {
        let Some((index, raw_stream)) = place.zip(self.raw_stream.as_ref()) else { return Ok(0) };
        raw_stream.bind(py).call1((index,))?.extract()
    }
}

pub fn shape(tensor: &Bound<PyAny>) -> PyResult<Vec<usize>> {
    tensor.getattr(intern!(tensor.py(), "shape"))?.extract()
}

pub fn strides(tensor: &Bound<PyAny>) -> PyResult<Vec<usize>> {
    tensor.call_method0(intern!(tensor.py(), "stride"))?.extract()
}

/// A copy that is dense and aligned.
pub fn dense<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let contiguous = tensor.call_method0(intern!(tensor.py(), "contiguous"))?;
    if contiguous.is(tensor) { tensor.call_method0("clone") } else { Ok(contiguous) }
}

pub fn address(tensor: &Bound<PyAny>) -> PyResult<usize> {
    tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract()
}

pub fn device<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    tensor.getattr(intern!(tensor.py(), "device"))
}

/// The place of the tensor `name`, which is on `device`.
pub fn place(name: &str, tensor: &Bound<PyAny>, device: &Bound<PyAny>) -> PyResult<Place> {
    let py = tensor.py();
    if tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? {
        device.getattr(intern!(py, "index"))?.extract().map(Some)
    } else if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
        Ok(None)
    } else {
        Err(PyValueError::new_err(format!("tensor `{name}` is on the device {device}, but should be on cpu or cuda")))
    }
}
