//! An op that is compiled for the shapes of a call, and binding it to borrowed memory.

use std::sync::LazyLock;
use tilewright_device::{Device, Launch, Tensor};
use tilewright_ir::Elem;
use tilewright_jit::{Choice, Chosen, Error, Jit, Source};
use tilewright_ops::{Op, Ready, Settings, TensorSpec};

/// The one tensor that may be `int64`.
pub const IDS: &str = "topk_ids";

pub struct Plan {
    pub device: Device,
    ready: Ready,
    /// A kernel that converts `int64` ids to `i32`. Its output is placed after the op's own scratch memory.
    narrow: Option<Ready>,
    /// All of the op's tensors: those that were given, and then the outputs that were not.
    pub tensors: Vec<TensorSpec>,
}

impl Plan {
    /// Compiles and loads all that it needs.
    pub fn new(jit: &Jit, op: &Op, mut tensors: Vec<TensorSpec>, has_wide_ids: bool) -> Result<Plan, Error> {
        let is_given = |output: &&TensorSpec| tensors.iter().any(|given| given.name == output.name);
        let (given, missing): (Vec<_>, Vec<_>) = op.outputs().iter().partition(is_given);
        if let ([given, ..], [missing, ..]) = (&given[..], &missing[..]) {
            let (given, missing) = (&given.name, &missing.name);
            return Err(Error::Input(format!("`{given}` is given, so `{missing}` must be: give all outputs or none")));
        }
        tensors.extend(missing.into_iter().cloned());

        let ids = tensors.iter().find(|spec| has_wide_ids && spec.name == IDS);
        let narrow = ids.map(|ids| narrowing(ids.elements())?.compile(jit, &Choice::Best)).transpose()?;
        let device = jit.device().ok_or_else(|| Error::Failed("there is no device to run on".into()))?.clone();
        let plan = Plan { device, ready: op.compile(jit, &Choice::Best)?, narrow, tensors };
        plan.device.as_guest(|| plan.kernels().try_for_each(|kernel| kernel.built.program().map(drop)))??;
        Ok(plan)
    }

    pub fn op(&self) -> &Op {
        self.ready.op()
    }

    pub fn kernels(&self) -> impl Iterator<Item = &Chosen> {
        self.narrow.iter().chain([&self.ready]).flat_map(Ready::kernels)
    }

    pub fn is_written(&self, name: &str) -> bool {
        self.op().outputs().iter().any(|output| output.name == name)
    }

    pub fn scratch_bytes(&self) -> usize {
        self.ready.scratch_bytes() + self.narrow.as_ref().map_or(0, |narrow| narrow.op().outputs()[0].bytes())
    }

    /// `addresses` has one for each of its tensors, and then the scratch memory's.
    ///
    /// # Safety
    /// The launches run only while such tensors, and that much scratch memory, are at these addresses.
    pub unsafe fn bind(&self, addresses: &[usize]) -> Result<Vec<Launch>, Error> {
        // SAFETY: the caller vouches for the memory.
        let scratch = unsafe { self.device.borrow(addresses[self.tensors.len()], self.scratch_bytes()) }?;
        let mut tensors: Vec<(&str, Tensor)> = Vec::new();
        for (spec, &address) in self.tensors.iter().zip(addresses) {
            let halves = self.narrow.as_ref().filter(|_| spec.name == IDS).map(|narrow| &narrow.op().inputs()[0]);
            let (name, spec) = (spec.name.as_str(), halves.unwrap_or(spec));
            if spec.bytes() > 0 && (address == 0 || !address.is_multiple_of(spec.elem.bytes() as usize)) {
                let why = if address == 0 { "has no memory" } else { "does not start at a whole element" };
                return Err(Error::Input(format!("tensor `{name}` {why}")));
            }
            // SAFETY: as above.
            let buffer = unsafe { self.device.borrow(address, spec.bytes()) };
            let buffer = buffer.map_err(|error| Error::from(error).within(format!("tensor `{name}`")))?;
            // Each launch checks its own tensors for overlap, but one kernel's output could overlap another's input.
            let mut overlapped = tensors.iter().filter(|(_, other)| other.buffer().overlaps(&buffer));
            if let Some((other, _)) = overlapped.find(|(other, _)| self.is_written(name) || self.is_written(other)) {
                return Err(Error::Input(format!(
                    "tensors `{other}` and `{name}` overlap, and one of them is written"
                )));
            }
            tensors.push((name, buffer.tensor(spec.elem, &spec.shape)?));
        }

        let (own, mut launches) = (self.ready.scratch_bytes(), Vec::new());
        if let Some((narrow, at)) = self.narrow.as_ref().zip(self.tensors.iter().position(|spec| spec.name == IDS)) {
            let spec = &self.tensors[at];
            let ids = scratch.slice(own, spec.bytes())?.tensor(Elem::I32, &[spec.elements()])?;
            launches = narrow.bind(&[("halves", &tensors[at].1), ("ids", &ids)], &scratch.slice(0, 0)?)?;
            tensors[at].1 = ids.reshape(&spec.shape)?;
        }
        let named: Vec<_> = tensors.iter().map(|(name, tensor)| (*name, tensor)).collect();
        launches.extend(self.ready.bind(&named, &scratch)?);
        Ok(launches)
    }
}

fn narrowing(ids: usize) -> Result<Op, Error> {
    static SOURCE: LazyLock<Result<Source, Error>> =
        LazyLock::new(|| Source::parse("narrow_ids.tile", include_str!("narrow_ids.tile")));
    Op::from_source(SOURCE.as_ref().map_err(Error::clone)?, &Settings::default().with("ids", ids), &[])
}
