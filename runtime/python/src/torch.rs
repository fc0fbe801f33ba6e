//! All that is asked of PyTorch: what a tensor is and where, new tensors, and the current stream.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple, PyType};
use tilewright_device::Kind;
use tilewright_ir::Elem;

/// Each type that a tensor may have, and what a kernel takes it for. `int64` has no such type.
const DTYPES: [(&str, Option<Elem>); 10] = [
    ("bfloat16", Some(Elem::Bf16)),
    ("float32", Some(Elem::F32)),
    ("int32", Some(Elem::I32)),
    ("float16", Some(Elem::F16)),
    ("float8_e4m3fn", Some(Elem::E4m3)),
    ("uint8", Some(Elem::U8)),
    ("int64", None),
    ("float8_e4m3fnuz", Some(Elem::E4m3Fnuz)),
    ("float8_e8m0fnu", Some(Elem::U8)),
    ("float4_e2m1fn_x2", Some(Elem::U8)),
];

/// The CPU, or a GPU by the driver's number.
pub type Place = Option<usize>;

pub struct Torch {
    tensor: Py<PyType>,
    /// `Tensor.__torch_dispatch__`, which a subclass replaces if it is not just memory.
    no_dispatch: Py<PyAny>,
    /// Those of [`DTYPES`] that this version has.
    dtypes: Vec<(Py<PyAny>, Option<Elem>)>,
    empty: Py<PyAny>,
    zeros: Py<PyAny>,
    is_grad_enabled: Py<PyAny>,
    /// Each is true while calls are being recorded.
    recorders: [Py<PyAny>; 2],
    increment_version: Py<PyAny>,
    /// A build for the CPU has none.
    raw_stream: Option<Py<PyAny>>,
    /// What it means by `cuda`.
    pub gpu: Kind,
}

/// The arguments of `torch.empty` for one tensor.
pub struct Blank(Py<PyTuple>, Py<PyDict>);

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
                empty: get("empty")?,
                zeros: get("zeros")?,
                is_grad_enabled: get("is_grad_enabled")?,
                recorders: [get("_C._len_torch_dispatch_stack")?, get("_C._is_tracing")?],
                increment_version: get("_C._increment_version")?,
                raw_stream: get("_C._cuda_getCurrentRawStream").ok(),
                gpu: if find("version.hip")?.is_none() { Kind::Cuda } else { Kind::Hip },
            })
        })
    }

    /// Whether PyTorch has to see a call on these tensors: to record it, for autograd, or for a subclass's sake.
    pub fn must_see(&self, tensors: &Bound<PyTuple>) -> PyResult<bool> {
        let py = tensors.py();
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

    /// Checks that the argument `name` is a dense tensor, and gives its type: `None` for `int64`.
    pub fn dense_elem(&self, name: &str, value: &Bound<PyAny>) -> PyResult<Option<Elem>> {
        let py = value.py();
        if !self.is_tensor(value) {
            return Err(PyTypeError::new_err(format!("`{name}` should be a tensor, not {}", value.get_type().name()?)));
        }
        // A sparse tensor may not even answer.
        if !value.call_method0(intern!(py, "is_contiguous")).is_ok_and(|answer| answer.is_truthy().unwrap_or(false)) {
            let (shape, layout) = (shape(value)?, value.getattr("layout")?.to_string());
            let has =
                if layout == "torch.strided" { format!("strides {}", value.call_method0("stride")?) } else { layout };
            let message = format!("tensor `{name}` is {shape:?} with {has}, but should be contiguous");
            return Err(PyValueError::new_err(message));
        }
        if value.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            return Err(PyValueError::new_err(format!("tensor `{name}` is a negated view; call `resolve_neg` on it")));
        }
        self.elem(name, &value.getattr(intern!(py, "dtype"))?)
    }

    pub fn elem(&self, name: &str, dtype: &Bound<PyAny>) -> PyResult<Option<Elem>> {
        let found = self.dtypes.iter().find(|(known, _)| dtype.is(known)).map(|&(_, elem)| elem);
        found.ok_or_else(|| PyTypeError::new_err(format!("tensor `{name}` is {dtype}, which no kernel takes")))
    }

    pub fn dtype<'py>(&self, py: Python<'py>, elem: Elem) -> PyResult<Bound<'py, PyAny>> {
        let found = self.dtypes.iter().find(|(_, known)| *known == Some(elem)).map(|(dtype, _)| dtype.bind(py).clone());
        found.ok_or_else(|| PyTypeError::new_err(format!("this PyTorch has no type for {elem}")))
    }

    pub fn blank(&self, elem: Elem, shape: &[usize], device: &Bound<PyAny>) -> PyResult<Blank> {
        let (py, options) = (device.py(), PyDict::new(device.py()));
        options.set_item(intern!(py, "dtype"), self.dtype(py, elem)?)?;
        options.set_item(intern!(py, "device"), device)?;
        Ok(Blank(PyTuple::new(py, [PyTuple::new(py, shape)?])?.unbind(), options.unbind()))
    }

    pub fn allocate<'py>(&self, py: Python<'py>, blank: &Blank, is_zero: bool) -> PyResult<Bound<'py, PyAny>> {
        let make = if is_zero { &self.zeros } else { &self.empty };
        make.bind(py).call(blank.0.bind(py), Some(blank.1.bind(py)))
    }

    /// Lets autograd notice if it had saved what the tensors held.
    pub fn mark_written(&self, tensors: &Bound<PyTuple>) -> PyResult<()> {
        self.increment_version.call1(tensors.py(), (tensors,)).map(drop)
    }

    pub fn stream(&self, py: Python, place: Place) -> PyResult<usize> {
        let Some((index, raw_stream)) = place.zip(self.raw_stream.as_ref()) else { return Ok(0) };
        raw_stream.bind(py).call1((index,))?.extract()
    }
}

pub fn axes<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyTuple>> {
    Ok(tensor.getattr(intern!(tensor.py(), "shape"))?.cast_into()?)
}

pub fn shape(tensor: &Bound<PyAny>) -> PyResult<Vec<usize>> {
    axes(tensor)?.extract()
}

pub fn address(tensor: &Bound<PyAny>) -> PyResult<usize> {
    tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract()
}

pub fn device<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    tensor.getattr(intern!(tensor.py(), "device"))
}

/// Of the tensor `name`, which is on `device`.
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
