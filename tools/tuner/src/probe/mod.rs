//! A *probe* is one run of a library op's [step](steps), with the results that its float64 reference expects. A file
//! that replaces the op runs it on the kernels of one bucket, as it will in an engine.

mod steps;
#[cfg(test)]
mod tests;

use crate::data::POISON;
use crate::workload::{check_memory, is_weight};
use std::collections::BTreeMap;
use steps::Step;
use tilewright_device::{Device, Tensor, dense_strides, strided_bytes};
use tilewright_jit::{Error, OpKey};
use tilewright_ops::{HostTensor, HostTensors, Op, Ready, Storage, TensorSpec};
use tilewright_reference::Reference;

/// The last op's weights, which its other steps and buckets share.
#[derive(Default)]
pub struct Weights {
    key: Option<OpKey>,
    host: HostTensors,
    placed: BTreeMap<String, Tensor>,
}

pub struct Probe {
    device: Device,
    op: Op,
    description: String,
    tensors: BTreeMap<String, Tensor>,
    /// What the outputs that are updated in place start as.
    updated: HostTensors,
    reference: Reference,
}

impl Probe {
    /// The probes for the kernels that are compiled for `op`. They have its strides.
    pub fn all(device: &Device, op: &Op, weights: &mut Weights) -> Result<Vec<Probe>, Error> {
        let fits = |(name, it): (&String, &HostTensor)| op.inputs().contains(&it.spec(name));
        if weights.key != Some(op.key()) || !weights.host.iter().all(fits) {
            *weights = Weights { key: Some(op.key()), ..Weights::default() };
        }
        steps::of(op)?.into_iter().map(|step| Probe::new(device, op, step, weights)).collect()
    }

    fn new(device: &Device, compiled: &Op, step: Step, weights: &mut Weights) -> Result<Probe, Error> {
        let (op, library) = (step.op.clone(), step.op.definition());
        check_memory(device, &op, 0)?;
        let mut inputs = std::mem::take(&mut weights.host);
        inputs.retain(|name, tensor| op.inputs().contains(&tensor.spec(name)));
        weights.placed.retain(|name, _| inputs.contains_key(name));
        step.fill(&mut inputs);
        let reference = Reference::new(library, &inputs, step.rows)
            .ok_or_else(|| Error::Failed(format!("`{}` has no reference", library.name())))?;
        let (mut tensors, mut updated) = (BTreeMap::new(), HostTensors::new());
        for spec in op.inputs().iter().chain(op.outputs()) {
            let name = &spec.name;
            let tensor = match weights.placed.get(name) {
                Some(tensor) => tensor.clone(),
                None => allocate(device, spec, compiled.storage(name))?,
            };
            match inputs.remove(name) {
                Some(host) if op.outputs().contains(spec) => drop(updated.insert(name.clone(), host)),
                Some(host) => {
                    if !weights.placed.contains_key(name) {
                        write(&tensor, &host)?;
                    }
                    if is_weight(library, spec) {
                        weights.placed.insert(name.clone(), tensor.clone());
                        weights.host.insert(name.clone(), host);
                    }
                }
                None => {}
            }
            tensors.insert(name.clone(), tensor);
        }
        Ok(Probe { device: device.clone(), description: step.to_string(), op, tensors, updated, reference })
    }

    /// Runs the kernels of `compiled` on poisoned outputs and scratch memory. The inner result is the verdict.
    pub fn run(&self, compiled: &Ready) -> Result<Result<(), String>, Error> {
        let ready = self.op.reuse(compiled)?;
        let scratch = self.device.alloc(ready.scratch_bytes())?;
        scratch.fill(POISON)?;
        for TensorSpec { name, .. } in self.op.outputs() {
            self.tensors[name].buffer().fill(POISON)?;
            self.updated.get(name).into_iter().try_for_each(|host| write(&self.tensors[name], host))?;
        }
        let tensors: Vec<_> = self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        self.device.run(&ready.bind(&tensors, &scratch)?)?;
        let results = self.op.definition().outputs().iter();
        let results = results.map(|TensorSpec { name, .. }| Ok((name.clone(), read(&self.tensors[name])?)));
        let verdict = self.reference.judge(&results.collect::<Result<_, Error>>()?);
        Ok(verdict.map(drop).map_err(|why| format!("{}, {why}", self.description)))
    }
}

fn allocate(device: &Device, spec: &TensorSpec, storage: Option<&Storage>) -> Result<Tensor, Error> {
    let Some(Storage { strides, .. }) = storage else { return Ok(device.zeros(spec.elem, &spec.shape)?) };
    Ok(device.alloc(strided_bytes(spec.elem, &spec.shape, strides)?)?.strided(spec.elem, &spec.shape, strides)?)
}

/// The bytes of a row, and from one row to the next. An engine's strided tensors are some columns of wider rows.
fn row_and_pitch(tensor: &Tensor) -> [usize; 2] {
    [dense_strides(tensor.shape())[0], tensor.strides()[0]].map(|count| count * tensor.elem().bytes() as usize)
}

/// The gaps between the rows get poison.
fn write(tensor: &Tensor, host: &HostTensor) -> Result<(), Error> {
    if tensor.is_dense() {
        return Ok(tensor.buffer().write(&host.bytes)?);
    }
    let ([row, pitch], mut bytes) = (row_and_pitch(tensor), vec![POISON; tensor.buffer().len()]);
    bytes.chunks_mut(pitch).zip(host.bytes.chunks(row)).for_each(|(to, from)| to[..row].copy_from_slice(from));
    Ok(tensor.buffer().write(&bytes)?)
}

fn read(tensor: &Tensor) -> Result<HostTensor, Error> {
    let mut host = HostTensor::download(tensor)?;
    if !tensor.is_dense() {
        let [row, pitch] = row_and_pitch(tensor);
        host.bytes = host.bytes.chunks(pitch).flat_map(|wide| &wide[..row]).copied().collect();
    }
    Ok(host)
}
