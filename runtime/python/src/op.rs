//! A library op or a user's file, as Python calls it.

use crate::exception;
use crate::marks::check_order;
use crate::plan::{IDS, Plan};
use crate::session::Session;
use crate::torch::{self, Blank, Place, Torch};
use pyo3::exceptions::{PyRuntimeWarning, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use tilewright_device::ALIGNMENT;
use tilewright_dsl::Size;
use tilewright_ir::Elem;
use tilewright_jit::{Chosen, Error, Jit, Source};
use tilewright_ops::{HostTensor, HostTensors, Op, Settings, TensorSpec, write_safetensors};

/// A tensor's name, whether it is written, and the name of each axis that is dynamic.
type Parameter = (String, bool, Vec<Option<String>>);
/// A tensor's name, `torch.dtype` and shape.
type Described<'py> = (String, Bound<'py, PyAny>, Vec<usize>);

#[pyclass(frozen, name = "Op", module = "tilewright._native")]
pub struct NativeOp {
    number: usize,
    /// A library op's name, or a file's name and hash.
    #[pyo3(get)]
    name: String,
    source: Option<Source>,
    /// Its tensor parameters, in the order that `run` takes them.
    #[pyo3(get)]
    tensors: Vec<Parameter>,
    #[pyo3(get)]
    scalars: Vec<String>,
}

/// The cache key of a [`Call`].
#[derive(PartialEq, Eq, Hash)]
pub struct Question {
    op: usize,
    /// For each tensor that is given: its position, and what [`Torch::read`] says of it.
    tensors: Vec<usize>,
    settings: Vec<String>,
}

/// A plan, and the tensors that PyTorch allocates for each run of it.
pub struct Call {
    number: usize,
    place: Place,
    plan: Plan,
    outputs: Vec<Blank>,
    scratch: Option<Blank>,
}

fn next_number() -> usize {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    COUNT.fetch_add(1, Ordering::Relaxed)
}

#[pymethods]
impl NativeOp {
    #[staticmethod]
    fn library(name: String, tensors: Vec<Parameter>) -> NativeOp {
        NativeOp { number: next_number(), name, source: None, tensors, scalars: Vec::new() }
    }

    /// Loads a `.tile` file. If `text` is given, it is used instead of the file's contents.
    #[staticmethod]
    fn file(py: Python, path: PathBuf, text: Option<&str>) -> PyResult<NativeOp> {
        let read = || text.map_or_else(|| Source::read(&path), |text| Source::parse(&path.to_string_lossy(), text));
        let source = Session::current(py)?.apart(py, read)?;
        let (mut tensors, mut scalars) = (Vec::<Parameter>::new(), Vec::new());
        for kernel in source.module().kernels() {
            for param in &kernel.tensors {
                let dynamic = |size: &Size| if let Size::Dynamic(name) = size { Some(name.clone()) } else { None };
                match tensors.iter_mut().find(|known| known.0 == param.name) {
                    Some(known) => known.1 |= param.mutable,
                    None => tensors.push((param.name.clone(), param.mutable, param.dims.iter().map(dynamic).collect())),
                }
            }
            let new: Vec<_> =
                kernel.scalars.iter().map(|it| it.name.clone()).filter(|it| !scalars.contains(it)).collect();
            scalars.extend(new);
        }
        let name = format!("{}@{}", path.file_name().unwrap_or_default().display(), &source.hash()[..16]);
        Ok(NativeOp { number: next_number(), name, source: Some(source), tensors, scalars })
    }

    #[getter]
    fn text(&self) -> Option<&str> {
        self.source.as_ref().map(|source| source.module().text())
    }

    /// A file's tensors and scalars in the order of its source, with repeats.
    #[getter]
    fn parameters(&self) -> Vec<&str> {
        self.source.iter().flat_map(|source| source.module().parameters()).collect()
    }

    /// The outputs for such input tensors, and the settings that give `tune` their shapes. Nothing is compiled.
    fn describe<'py>(
        &self,
        tensors: Vec<Described<'py>>,
        settings: &Bound<'py, PyDict>,
    ) -> PyResult<(Vec<Described<'py>>, BTreeMap<String, String>)> {
        let (py, torch) = (settings.py(), Torch::get(settings.py())?);
        let specs = tensors.iter().map(|(name, dtype, shape)| self.spec(name, torch.elem(name, dtype)?, shape));
        let op = self.op(&pairs(settings)?, &specs.collect::<PyResult<Vec<_>>>()?).map_err(exception)?;
        let outputs = op.outputs().iter().map(|it| Ok((it.name.clone(), torch.dtype(py, it.elem)?, it.shape.clone())));
        let mut shape = op.key().shape;
        shape.extend(op.arguments().into_iter().chain(op.setting("tokens").map(|count| ("tokens".into(), count))));
        Ok((outputs.collect::<PyResult<_>>()?, shape))
    }

    /// Runs the op on a tensor or `None` for each parameter, and returns its outputs. If the call must go through
    /// PyTorch's dispatcher and `is_seen` says that it has not, this runs nothing and returns `None`.
    fn run<'py>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        settings: &Bound<'py, PyDict>,
        is_seen: bool,
    ) -> PyResult<Option<Bound<'py, PyTuple>>> {
        let (py, torch) = (arguments.py(), Torch::get(arguments.py())?);
        if !is_seen && torch.must_see(arguments)? {
            return Ok(None);
        }
        let session = Session::current(py)?;
        let (question, mut given) = self.ask(torch, arguments, settings)?;
        let call = session.calls.get_or_make(question, |question| self.prepare(torch, &session, question, &given))?;

        let (place, mut key) = (call.place, Vec::with_capacity(call.plan.tensors.len() + 2));
        key.push(call.number);
        for ((_, is_written, _), tensor, address) in &mut given {
            if place.is_some() && !address.is_multiple_of(ALIGNMENT) && !*is_written {
                *tensor = tensor.call_method0("clone")?;
                *address = torch::address(tensor)?;
            }
            key.push(*address);
        }
        let outputs = if call.outputs.is_empty() {
            let written: Vec<_> = given.iter().filter(|(parameter, ..)| parameter.1).map(|it| &it.1).collect();
            PyTuple::new(py, written).and_then(|written| torch.mark_written(&written).map(|()| written))?
        } else {
            // The library's kernels write all of their outputs, but a user's may not, so those start as zeros.
            let fresh = call.outputs.iter().map(|blank| torch.allocate(py, blank, place, self.source.is_some()));
            let fresh = fresh.collect::<PyResult<Vec<_>>>()?;
            fresh.iter().try_for_each(|tensor| torch::address(tensor).map(|address| key.push(address)))?;
            PyTuple::new(py, fresh)?
        };
        let scratch = call.scratch.as_ref().map(|blank| torch.allocate(py, blank, place, false)).transpose()?;
        key.push(scratch.as_ref().map_or(Ok(0), torch::address)?);

        let (plan, stream) = (&call.plan, torch.stream(py, place)?);
        let launches = session.launches.get_or_make(key, |key| {
            // SAFETY: the launches are found again only by a call that has this plan and these addresses.
            let bound = plan.device.as_guest(|| unsafe { plan.bind(&key[1..]) });
            plan.device.sequence(bound.map_err(exception)?.map_err(exception)?).map(Arc::new).map_err(exception)
        })?;
        // SAFETY: kernels and devices are never freed. The tensors are held until the launches have been started, and
        // PyTorch reuses their memory only for later work on the stream, or keeps it for a captured graph.
        py.detach(|| unsafe { launches.run_on(stream) }).map_err(exception)?;
        Ok(Some(outputs))
    }
}

/// Each tensor, with its address.
type Given<'a, 'py> = Vec<(&'a Parameter, Bound<'py, PyAny>, usize)>;

impl NativeOp {
    fn ask<'py>(
        &self,
        torch: &Torch,
        arguments: &Bound<'py, PyTuple>,
        settings: &Bound<PyDict>,
    ) -> PyResult<(Question, Given<'_, 'py>)> {
        let (mut tensors, mut given) = (Vec::with_capacity(12 * arguments.len()), Vec::with_capacity(arguments.len()));
        for (position, (parameter, tensor)) in self.tensors.iter().zip(arguments).enumerate() {
            if !tensor.is_none() {
                tensors.push(position);
                let address = torch.read(&parameter.0, &tensor, &mut tensors)?;
                check_order(&parameter.0, &tensor)?;
                given.push((parameter, tensor, address));
            }
        }
        Ok((Question { op: self.number, tensors, settings: pairs(settings)? }, given))
    }

    /// Checks the tensors and compiles. Only the first call with a given key needs this.
    fn prepare(&self, torch: &Torch, session: &Session, question: &Question, given: &Given) -> PyResult<Arc<Call>> {
        let none = || PyTypeError::new_err(format!("`{}` needs a tensor, which says where it runs", self.name));
        let ((first, ..), tensor, _) = given.first().ok_or_else(none)?;
        let (device, mut specs, mut has_wide_ids) = (torch::device(tensor)?, Vec::new(), false);
        let place = torch::place(first, tensor, &device)?;
        for ((name, ..), tensor, _) in given {
            let (elem, own) = (torch.dense_elem(name, tensor)?, torch::device(tensor)?);
            if !own.eq(&device)? {
                let message = format!("tensor `{name}` is on the device {own}, but `{first}` is on {device}");
                return Err(PyValueError::new_err(message));
            }
            has_wide_ids |= elem.is_none();
            specs.push(self.spec(name, elem, &torch::shape(tensor)?)?);
        }
        let (py, gpu) = (device.py(), torch.gpu);
        let (jit, plan) = session.apart(py, || {
            let (op, jit) = (self.op(&question.settings, &specs)?, session.jit(gpu, place)?);
            Ok((jit, Plan::new(jit, &op, specs, has_wide_ids)?))
        })?;
        tell(py, jit, &plan)?;
        let outputs = plan.tensors[given.len()..].iter().map(|spec| torch.blank(spec.elem, &spec.shape, &device));
        let scratch = Some(plan.scratch_bytes()).filter(|&bytes| bytes > 0);
        let scratch = scratch.map(|bytes| torch.blank(Elem::U8, &[bytes], &device)).transpose()?;
        Ok(Arc::new(Call { number: next_number(), place, outputs: outputs.collect::<PyResult<_>>()?, plan, scratch }))
    }

    /// A tensor as the op is to see it.
    fn spec(&self, name: &str, elem: Option<Elem>, shape: &[usize]) -> PyResult<TensorSpec> {
        spec(name, elem.or((self.source.is_none() && name == IDS).then_some(Elem::I32)), shape)
    }

    fn op(&self, settings: &[String], tensors: &[TensorSpec]) -> Result<Op, Error> {
        let settings = Settings::parse(settings)?;
        let op = match &self.source {
            Some(source) => Op::from_source(source, &settings, tensors),
            None => Op::infer(&self.name, &settings, tensors),
        };
        // When two tensors' sizes disagree, the blamed one may be the correct one, so list them all.
        op.map_err(|error| match error {
            Error::Input(message) if message.starts_with("tensor `") => {
                let all: Vec<_> = tensors.iter().map(|spec| format!("{} {spec}", spec.name)).collect();
                Error::Input(format!("{message}\n = note: the call has {}", all.join(", ")))
            }
            other => other,
        })
    }
}

/// Writes tensors, each with its bytes, as a safetensors file.
#[pyfunction]
pub fn save(py: Python, path: PathBuf, tensors: Vec<(Described, Vec<u8>)>) -> PyResult<()> {
    let mut all = HostTensors::new();
    for ((name, dtype, shape), bytes) in tensors {
        let TensorSpec { name, elem, shape } = spec(&name, Torch::get(py)?.elem(&name, &dtype)?, &shape)?;
        all.insert(name, HostTensor { elem, shape, bytes });
    }
    py.detach(|| write_safetensors(&path, &all)).map_err(exception)
}

/// A tensor's spec. A zero-dimensional tensor counts as having one element.
fn spec(name: &str, elem: Option<Elem>, shape: &[usize]) -> PyResult<TensorSpec> {
    let wide = || PyTypeError::new_err(format!("tensor `{name}` is torch.int64, and a kernel's integers are int32"));
    Ok(TensorSpec::new(name, elem.ok_or_else(wide)?, if shape.is_empty() { &[1] } else { shape }))
}

/// The settings as `KEY=VALUE` strings, as `--set` takes them.
fn pairs(settings: &Bound<PyDict>) -> PyResult<Vec<String>> {
    settings.iter().map(|(key, value)| Ok([key.str()?.to_str()?, "=", value.str()?.to_str()?].concat())).collect()
}

/// Logs where each schedule came from, and raises the JIT's notes as warnings.
fn tell(py: Python, jit: &Jit, plan: &Plan) -> PyResult<()> {
    let logger = py.import("logging")?.call_method1("getLogger", ("tilewright",))?;
    for Chosen { report, table, .. } in plan.kernels() {
        let origin = table.as_ref().map_or("the cost model".into(), |table| format!("the table {table}"));
        let line = format!("{:?}: {}: {} (from {origin})", plan.op(), report.name, report.schedule);
        logger.call_method1("info", ("%s", line))?;
    }
    let (warnings, category) = (py.import("warnings")?, py.get_type::<PyRuntimeWarning>());
    jit.take_notes().into_iter().try_for_each(|note| warnings.call_method1("warn", (note, &category)).map(drop))
}
