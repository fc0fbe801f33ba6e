//! A library op or a user's file, as Python calls it.

use crate::call::next_number;
use crate::exception;
use crate::session::{Machinery, Session};
use crate::torch::Torch;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use tilewright_dsl::{Signature, Size};
use tilewright_ir::Elem;
use tilewright_jit::{Choice, Error, Source, Stage, target_named};
use tilewright_ops::{HostTensor, HostTensors, Op, Settings, TensorSpec, write_safetensors};
use tilewright_passes::Schedule;

/// What the key of a setting starts with if it is a field of the schedule.
const SCHEDULE: &str = "schedule.";

/// A tensor's name, whether it is written, and the name of each axis that is dynamic.
type Parameter = (String, bool, Vec<Option<String>>);
/// A tensor's name, `torch.dtype` and shape.
type Described<'py> = (String, Bound<'py, PyAny>, Vec<usize>);

#[pyclass(frozen, name = "Op", module = "tilewright._native")]
pub struct NativeOp {
    pub number: usize,
    /// A library op's name, or a file's name and hash.
    #[pyo3(get)]
    pub name: String,
    source: Option<Source>,
    /// Its tensor parameters, in the order that `run` takes them.
    #[pyo3(get)]
    pub tensors: Vec<Parameter>,
    #[pyo3(get)]
    scalars: Vec<String>,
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
        // A dimension that is part of an expression cannot stay a symbol.
        let sizes = source.module().kernels().iter().flat_map(|kernel| &kernel.tensors).flat_map(|param| &param.dims);
        let computed: Vec<_> =
            sizes.filter(|size| !matches!(size, Size::Dynamic(_))).flat_map(Size::dynamic_dims).collect();
        for kernel in source.module().kernels() {
            for param in &kernel.tensors {
                let dynamic = |size: &Size| size.dynamic_dims().pop().filter(|name| !computed.contains(name)).cloned();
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

    /// The names of a file's settings, and of the tensors that it must write.
    #[getter]
    fn declared(&self) -> (BTreeSet<&str>, BTreeSet<&str>) {
        let kernels = || self.source.iter().flat_map(|source| source.module().kernels());
        let outputs = kernels().flat_map(|kernel| &kernel.tensors).filter(|param| param.mutable && !param.optional);
        (kernels().flat_map(Signature::settable).collect(), outputs.map(|param| param.name.as_str()).collect())
    }

    /// The outputs for such input tensors, and the settings that give `tune` their shapes. Nothing is compiled.
    fn describe<'py>(
        &self,
        tensors: Vec<Described<'py>>,
        settings: &Bound<'py, PyDict>,
    ) -> PyResult<(Vec<Described<'py>>, BTreeMap<String, String>)> {
        let (py, op) = (settings.py(), self.described(&tensors, settings)?);
        let outputs =
            op.outputs().iter().map(|it| Ok((it.name.clone(), Torch::get(py)?.dtype(py, it.elem)?, it.shape.clone())));
        let mut shape = op.key().shape;
        shape.extend(op.arguments().into_iter().chain(op.setting("tokens").map(|count| ("tokens".into(), count))));
        Ok((outputs.collect::<PyResult<_>>()?, shape))
    }

    /// Those of such input tensors for which random values would mean nothing.
    fn indices(&self, tensors: Vec<Described>, settings: &Bound<PyDict>) -> PyResult<Vec<String>> {
        let (op, session) = (self.described(&tensors, settings)?, Session::current(settings.py())?);
        let names = || {
            Ok(tilewright_tuner::index_tensors(session.jit(Machinery::Cpu)?, &op)?
                .into_iter()
                .map(str::to_owned)
                .collect())
        };
        session.apart(settings.py(), names)
    }

    /// Runs the op on a tensor or `None` for each parameter, and returns its outputs. If the call must go through
    /// PyTorch's dispatcher and `is_seen` says that it has not, this runs nothing and returns `None`.
    #[pyo3(signature = (arguments, settings, is_seen, is_interpreted = false))]
    fn run<'py>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        settings: &Bound<'py, PyDict>,
        is_seen: bool,
        is_interpreted: bool,
    ) -> PyResult<Option<Bound<'py, PyTuple>>> {
        let py = arguments.py();
        if !is_seen && Torch::get(py)?.must_see(arguments)? {
            return Ok(None);
        }
        let session = Session::current(py)?;
        let (question, given) = self.ask(arguments, settings, is_interpreted)?;
        let call = session.calls.get_or_make(question, |question| self.prepare(py, &session, question, &given))?;
        call.run(py, &session, given).map(Some)
    }

    /// The assembly of such a call's kernels, or else their plans, for a target or for the tensors' device. Nothing runs.
    fn show(
        &self,
        arguments: &Bound<PyTuple>,
        settings: &Bound<PyDict>,
        target: Option<&str>,
        is_asm: bool,
    ) -> PyResult<String> {
        let (py, (question, given)) = (arguments.py(), self.ask(arguments, settings, false)?);
        let (session, gpu) = (Session::current(py)?, Torch::get(py)?.gpu);
        let context = |place| match target {
            Some(name) => target_named(name).map(|target| session.jit_for(target)),
            None => session.own_jit(Machinery::of(gpu, place)),
        };
        let (jit, plan, _) = self.plan(&session, (&question.settings, &given), context)?;
        let texts =
            session.apart(py, || if is_asm { plan.ready.emit(&jit, Stage::Asm) } else { plan.ready.explain(&jit) })?;
        Ok(texts.join("\n"))
    }
}

impl NativeOp {
    fn described(&self, tensors: &[Described], settings: &Bound<PyDict>) -> PyResult<Op> {
        let specs = tensors
            .iter()
            .map(|(name, dtype, shape)| Ok(spec(name, Torch::get(settings.py())?.elem(name, dtype)?, shape)));
        Ok(self.op(&pairs(settings)?, &specs.collect::<PyResult<Vec<_>>>()?).map_err(exception)?.0)
    }

    fn tuning_parameters(&self) -> Vec<String> {
        let Some(source) = &self.source else { return Op::tuning_parameters(&self.name) };
        source.module().kernels().iter().flat_map(|kernel| &kernel.tuning).map(|param| param.name.clone()).collect()
    }

    /// The op for dense tensors, and the tuning parameters and fields of its schedule that the settings name.
    pub fn op(&self, settings: &[String], tensors: &[TensorSpec]) -> Result<(Op, Choice), Error> {
        let tuning = self.tuning_parameters();
        let is_tuning = |(key, _): (&str, &str)| tuning.iter().any(|name| name.eq_ignore_ascii_case(key));
        let is_field = |pair: &&String| pair.starts_with(SCHEDULE) || pair.split_once('=').is_some_and(is_tuning);
        let (fields, settings): (Vec<_>, Vec<_>) = settings.iter().partition(is_field);
        let fields = Vec::from_iter(fields.into_iter().map(|pair| pair.strip_prefix(SCHEDULE).unwrap_or(pair)));
        let settings = Settings::parse(&settings)?;
        let op = match &self.source {
            Some(source) => Op::from_source(source, &settings, tensors),
            None => Op::infer(&self.name, &settings, tensors),
        };
        // When two tensors' sizes disagree, the blamed one may be the correct one, so list them all.
        let op = op.map_err(|error| match error {
            Error::Input(message) if message.starts_with("tensor `") => {
                let all: Vec<_> = tensors.iter().map(|spec| format!("{} {spec}", spec.name)).collect();
                Error::Input(format!("{message}\n = note: the call has {}", all.join(", ")))
            }
            Error::Input(message) => Error::Input(with_schedule_help(message, &settings)),
            other => other,
        });
        Ok((op?, Choice::parse(&fields.join(","))?))
    }
}

/// If the message refuses a setting that means a field of the schedule, adds how to give that.
fn with_schedule_help(message: String, settings: &Settings) -> String {
    let refused = settings.iter().find(|(key, _)| message.contains(&format!("no setting `{key}`")));
    match refused.and_then(|(key, value)| Some((Schedule::knob_meant(key)?, value))) {
        Some((knob, value)) => format!("{message}\n = help: write `schedule={{\"{knob}\": {value}}}`"),
        None => message,
    }
}

/// Writes tensors, each with its bytes, as a safetensors file.
#[pyfunction]
pub fn save(py: Python, path: PathBuf, tensors: Vec<(Described, Vec<u8>)>) -> PyResult<()> {
    let mut all = HostTensors::new();
    for ((name, dtype, shape), bytes) in tensors {
        let TensorSpec { name, elem, shape } = spec(&name, Torch::get(py)?.elem(&name, &dtype)?, &shape);
        all.insert(name, HostTensor { elem, shape, bytes });
    }
    py.detach(|| write_safetensors(&path, &all)).map_err(exception)
}

/// A tensor's spec. A zero-dimensional tensor counts as having one element.
pub fn spec(name: &str, elem: Elem, shape: &[usize]) -> TensorSpec {
    TensorSpec::new(name, elem, if shape.is_empty() { &[1] } else { shape })
}

/// The settings as `KEY=VALUE` strings, as `--set` takes them.
pub fn pairs(settings: &Bound<PyDict>) -> PyResult<Vec<String>> {
    settings.iter().map(|(key, value)| Ok([key.str()?.to_str()?, "=", value.str()?.to_str()?].concat())).collect()
}
