//! One call of an op: what its plan depends on, making that plan, and running it.

use crate::exception;
use crate::marks::check_order;
use crate::op::{NativeOp, pairs, spec};
use crate::plan::{Origin, Plan};
use crate::session::{Machinery, Session};
use crate::torch::{self, Blank, Place, Torch};
use pyo3::exceptions::{PyRuntimeWarning, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use std::borrow::Borrow;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use tilewright_device::{ALIGNMENT, Device, Sequence};
use tilewright_ir::Elem;
use tilewright_jit::{Chosen, Error, Jit};
use tilewright_ops::{Storage, TensorSpec};

/// The cache key of a [`Call`].
#[derive(PartialEq, Eq, Hash)]
pub struct Question {
    op: usize,
    /// For each tensor that is given: its position, what [`Torch::read`] says of it, and whether its address is aligned.
    tensors: Vec<usize>,
    pub settings: Vec<String>,
    is_interpreted: bool,
}

/// A plan, and the tensors that PyTorch allocates for each run of it.
pub struct Call {
    number: usize,
    place: Place,
    device: Device,
    plan: Plan,
    /// One for each slot that is not given.
    blanks: Vec<Blank>,
    /// The slots that the call returns, in the order of the op's parameters.
    outputs: Vec<usize>,
    scratch: Option<Blank>,
    /// The launches of its first run, which later ones move to their own addresses.
    first: OnceLock<Arc<Sequence>>,
}

/// A tensor of the caller's.
pub struct Given<'a, 'py> {
    name: &'a str,
    tensor: Bound<'py, PyAny>,
    address: usize,
}

pub fn next_number() -> usize {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    COUNT.fetch_add(1, Ordering::Relaxed)
}

impl NativeOp {
    /// Reads a tensor or `None` for each parameter.
    pub fn ask<'py>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        settings: &Bound<PyDict>,
        is_interpreted: bool,
    ) -> PyResult<(Question, Vec<Given<'_, 'py>>)> {
        let torch = Torch::get(arguments.py())?;
        let (mut tensors, mut given) =
            (Vec::with_capacity(13 * arguments.len()), Vec::with_capacity(arguments.len() + 2));
        for (position, ((name, ..), tensor)) in self.tensors.iter().zip(arguments).enumerate() {
            if !tensor.is_none() {
                tensors.push(position);
                let address = torch.read(name, &tensor, &mut tensors)?;
                tensors.push(address.is_multiple_of(ALIGNMENT).into());
                check_order(name, &tensor)?;
                given.push(Given { name, tensor, address });
            }
        }
        Ok((Question { op: self.number, tensors, settings: pairs(settings)?, is_interpreted }, given))
    }

    /// Checks the tensors, and compiles for them with the context that `jit` gives for their place.
    pub fn plan<'py, J: Borrow<Jit> + Send>(
        &self,
        session: &Session,
        (settings, given): (&[String], &[Given<'_, 'py>]),
        jit: impl FnOnce(Place) -> Result<J, Error> + Send,
    ) -> PyResult<(J, Plan, Place)> {
        let none = || PyTypeError::new_err(format!("`{}` needs a tensor, which says where it runs", self.name));
        let first = given.first().ok_or_else(none)?;
        let (py, device) = (first.tensor.py(), torch::device(&first.tensor)?);
        let place = torch::place(first.name, &first.tensor, &device)?;
        let mut tensors = Vec::new();
        for Given { name, tensor, address } in given {
            let (elem, own) = (Torch::get(py)?.checked_elem(name, tensor)?, torch::device(tensor)?);
            if !own.eq(&device)? {
                let message = format!("tensor `{name}` is on the device {own}, but `{}` is on {device}", first.name);
                return Err(PyValueError::new_err(message));
            }
            let strides =
                Some(torch::strides(tensor)?).filter(|strides| !strides.is_empty()).unwrap_or_else(|| vec![1]);
            let storage = Storage { strides, starts_aligned: address.is_multiple_of(ALIGNMENT) };
            tensors.push((spec(name, elem, &torch::shape(tensor)?), storage));
        }
        let specs: Vec<TensorSpec> = tensors.iter().map(|(spec, _)| spec.clone()).collect();
        session.apart(py, || {
            let ((op, choice), jit) = (self.op(settings, &specs)?, jit(place)?);
            Plan::new(jit.borrow(), &op, tensors, &choice).map(|plan| (jit, plan, place))
        })
    }

    /// Compiles and loads. Only the first call with a given key needs this.
    pub fn prepare(&self, py: Python, session: &Session, question: &Question, given: &[Given]) -> PyResult<Arc<Call>> {
        let (torch, is_interpreted) = (Torch::get(py)?, question.is_interpreted);
        let gpu = torch.gpu;
        let context = |place: Place| match (place, is_interpreted) {
            (None, true) => session.jit(Machinery::Interpreter),
            (Some(_), true) => Err(Error::Input("the interpreter takes tensors on the CPU".into())),
            _ => session.jit(Machinery::of(gpu, place)),
        };
        let (jit, plan, place) = self.plan(session, (&question.settings, given), context)?;
        let device = jit.device().expect("a session's contexts have devices").clone();
        let load = || plan.ready.kernels().iter().try_for_each(|kernel| kernel.built.program().map(drop));
        session.apart(py, || device.as_guest(load)?)?;
        tell(py, jit, &plan)?;

        let blank = |elem: Elem, shape: &[usize]| torch.blank(elem, shape, &torch::device(&given[0].tensor)?);
        let blanks = plan.slots[given.len()..]
            .iter()
            .map(|slot| blank(slot.spec.elem, &slot.spec.shape))
            .collect::<PyResult<_>>()?;
        let scratch = Some(plan.ready.scratch_bytes())
            .filter(|&bytes| bytes > 0)
            .map(|bytes| blank(Elem::U8, &[bytes]))
            .transpose()?;
        let slot_of =
            |(name, ..): &(String, _, _)| plan.slots.iter().position(|slot| slot.is_written && slot.spec.name == *name);
        let outputs = self.tensors.iter().filter_map(slot_of).collect();
        Ok(Arc::new(Call {
            number: next_number(),
            place,
            device,
            plan,
            blanks,
            outputs,
            scratch,
            first: OnceLock::new(),
        }))
    }
}

impl Call {
    /// Starts its launches on the current stream, and gives its outputs.
    pub fn run<'py>(
        &self,
        py: Python<'py>,
        session: &Session,
        mut all: Vec<Given<'_, 'py>>,
    ) -> PyResult<Bound<'py, PyTuple>> {
        let (torch, slots, count) = (Torch::get(py)?, &self.plan.slots, all.len());
        for (given, _) in all.iter_mut().zip(slots).filter(|(_, slot)| slot.origin == Origin::Copied) {
            given.tensor = torch::dense(&given.tensor)?;
            given.address = torch::address(&given.tensor)?;
        }
        for (blank, slot) in self.blanks.iter().zip(&slots[count..]) {
            let tensor = torch.allocate(py, blank, self.place, slot.origin == Origin::Zeros)?;
            all.push(Given { name: "", address: torch::address(&tensor)?, tensor });
        }
        let updated: Vec<_> =
            self.outputs.iter().filter(|&&slot| slot < count).map(|&slot| &all[slot].tensor).collect();
        if !updated.is_empty() {
            torch.mark_written(&PyTuple::new(py, updated)?)?;
        }
        let scratch = self.scratch.as_ref().map(|blank| torch.allocate(py, blank, self.place, false)).transpose()?;
        let addresses = all.iter().map(|it| it.address).chain([scratch.as_ref().map_or(Ok(0), torch::address)?]);

        let (device, stream) = (&self.device, torch.stream(py, self.place)?);
        let launches = session.launches.get_or_make([self.number].into_iter().chain(addresses).collect(), |key| {
            if let Some(moved) = self.first.get().and_then(|first| first.moved(&key[1..])) {
                return Ok(Arc::new(moved));
            }
            // SAFETY: the launches are found again only by a call that has this plan and these addresses.
            let bound = device.as_guest(|| unsafe { self.plan.bind(device, &key[1..]) });
            let bound = Arc::new(bound.map_err(exception)?.map_err(exception)?);
            self.first.get_or_init(|| bound.clone());
            Ok(bound)
        })?;
        // SAFETY: the stream is PyTorch's current one.
        let lent = Some(unsafe { launches.workspace_to_lend(stream) }.map_err(exception)?).filter(|&bytes| bytes > 0);
        let blank = lent.map(|bytes| torch.blank(Elem::U8, &[bytes], &torch::device(&all[0].tensor)?)).transpose()?;
        let workspace = blank.map(|blank| torch.allocate(py, &blank, self.place, false)).transpose()?;
        let address = workspace.as_ref().map(torch::address).transpose()?;
        // SAFETY: kernels and devices are never freed. The tensors are held until the launches have been started, and
        // PyTorch reuses their memory only for later work on the stream, or keeps it for a captured graph.
        py.detach(|| unsafe { launches.run_on(stream, address) }).map_err(exception)?;
        PyTuple::new(py, self.outputs.iter().map(|&slot| &all[slot].tensor))
    }
}

/// Logs where each schedule came from, and raises the JIT's notes as warnings.
fn tell(py: Python, jit: &Jit, plan: &Plan) -> PyResult<()> {
    let logger = py.import("logging")?.call_method1("getLogger", ("tilewright",))?;
    for Chosen { report, table, .. } in plan.ready.kernels() {
        let origin = match table {
            Some(table) => format!("the table {table}"),
            None if report.schedule_from == tilewright_jit::Origin::Flag => "the call".into(),
            None => "the cost model".into(),
        };
        let line = format!("{:?}: {}: {} (from {origin})", plan.ready.op(), report.name, report.schedule);
        logger.call_method1("info", ("%s", line))?;
    }
    let (warnings, category) = (py.import("warnings")?, py.get_type::<PyRuntimeWarning>());
    jit.take_notes().into_iter().try_for_each(|note| warnings.call_method1("warn", (note, &category)).map(drop))
}
