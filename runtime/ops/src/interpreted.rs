//! Runs an op's kernel in the tile interpreter, on tensors in the host's memory. The results are the reference for a user's file.

use crate::{Error, HostTensors, Op, Result};
use std::collections::BTreeMap;
use tilewright_ir::message::LOG_WORDS;
use tilewright_ir::{ArgData, Bytes, Dim, Fault, Kernel, Scalar, Trial, interpret};

impl Op {
    /// `kernel` is one of its own, for dense tensors, which are those of `outputs` or else of `inputs`. What it prints and asserts is
    /// dropped. The outer error is a scalar with no value.
    pub fn interpret(
        &self,
        kernel: &Kernel,
        inputs: &HostTensors,
        outputs: &mut HostTensors,
        trial: &Trial,
    ) -> Result<std::result::Result<(), Fault>> {
        let given = kernel
            .tensors
            .values()
            .filter_map(|data| Some((data, outputs.get(&data.name).or(inputs.get(&data.name))?)));
        let axes: Vec<_> = given.flat_map(|(data, tensor)| data.dims.iter().zip(&tensor.shape)).collect();
        let scalar = |(arg, ArgData { name, .. }): (_, &ArgData)| {
            let size =
                axes.iter().find(|(dim, _)| **dim == Dim::Dynamic(arg)).map(|(_, size)| Scalar::from(**size as i32));
            let value = size.or(self.0.values.0.args.get(name).copied());
            value.ok_or_else(|| Error::Input(format!("`{name}` needs a value: --set {name}=...")))
        };
        let args: Vec<_> = kernel.args.iter().map(scalar).collect::<Result<_>>()?;
        let mut log = vec![0; if kernel.messages.is_empty() { 0 } else { 4 * LOG_WORDS as usize }];
        let mut writable: BTreeMap<_, _> =
            outputs.iter_mut().map(|(name, tensor)| (name.as_str(), &mut tensor.bytes)).collect();
        writable.extend((!log.is_empty()).then_some((tilewright_ir::message::LOG, &mut log)));
        let bytes = kernel.tensors.values().map(|tensor| match writable.remove(tensor.name.as_str()) {
            Some(bytes) => Bytes::Write(bytes),
            None => Bytes::Read(&inputs[&tensor.name].bytes),
        });
        Ok(interpret(kernel, &mut bytes.collect::<Vec<_>>(), &args, trial))
    }
}
