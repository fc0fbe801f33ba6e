//! A user's own check, for a kernel with several valid results, such as one where atomics decide an order.
//!
//! It is a `.tile` file that reads some of the op's tensors by name, and writes something that is the same for all
//! valid results. Its outputs are then compared instead of the outputs that it reads.

use tilewright_device::Device;
use tilewright_jit::{Choice, Error, Jit, Source};
use tilewright_ops::{HostTensors, Op, Ready, Settings, TensorSpec};

pub struct Check {
    ready: Ready,
    device: Device,
    /// Those of the op's inputs that it reads.
    inputs: HostTensors,
}

/// Builds the check as an op. Its sizes, constants and scalars come from those of `op` with the same names.
pub fn check_op(source: &Source, op: &Op) -> Result<Op, Error> {
    let (kernels, file) = (source.module().kernels(), source.module().file_name());
    let refuse = |why: String| Err(Error::Input(format!("--check {file}: {why}")));
    let is_named = |spec: &&TensorSpec| kernels.iter().any(|kernel| kernel.tensor(&spec.name).is_some());
    if op.source().is_none() {
        return refuse(format!("`{}` has its own reference; a check is for a .tile file", op.name()));
    }
    if !op.outputs().iter().any(|spec| is_named(&spec)) {
        return refuse(format!("it should read an output of `{}`, by its name", op.name()));
    }
    let shared: Vec<_> = op.inputs().iter().chain(op.outputs()).filter(is_named).cloned().collect();
    let values = kernels.iter().flat_map(|kernel| kernel.settable()).filter_map(|name| Some((name, op.setting(name)?)));
    let settings = values.fold(Settings::default(), |all, (name, value)| all.with(name, value));
    let check = Op::from_source(source, &settings, &shared).map_err(|error| error.within(format!("--check {file}")))?;
    match check.outputs().iter().find(|own| shared.iter().any(|spec| spec.name == own.name)) {
        Some(spec) => refuse(format!("it may only read `{}`, so leave out `mut`", spec.name)),
        None if check.outputs().is_empty() => refuse("it needs a `mut` tensor of its own, to be compared".into()),
        None => Ok(check),
    }
}

impl Check {
    pub fn new(jit: &Jit, source: &Source, op: &Op, tensors: &HostTensors) -> Result<Check, Error> {
        let check = check_op(source, op)?;
        let device = jit.device().ok_or_else(|| Error::Input("a check needs a device".into()))?.clone();
        let inputs = check.inputs().iter().filter(|spec| op.inputs().contains(spec));
        let inputs = inputs.map(|spec| (spec.name.clone(), tensors[&spec.name].clone())).collect();
        Ok(Check { ready: check.compile(jit, &Choice::Model)?, device, inputs })
    }

    /// Runs the check on an op's outputs, and returns the tensors to compare.
    pub fn apply(&self, outputs: &HostTensors) -> Result<HostTensors, Error> {
        let is_read = |name: &String| self.ready.op().inputs().iter().any(|spec| spec.name == *name);
        let (mut read, mut compared): (HostTensors, HostTensors) =
            outputs.clone().into_iter().partition(|(name, _)| is_read(name));
        read.extend(self.inputs.clone());
        compared.extend(self.ready.run(&self.device, &read)?);
        Ok(compared)
    }
}
