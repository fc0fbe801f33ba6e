//! `own/NAME`: the profile's ops and `.tile` files, against their recorded outputs or else a reference.

use crate::gate::{Finding, Gate, Stop};
use crate::profile::Own;
use tilewright_conformance::run_guarded;
use tilewright_jit::{Choice, Error};
use tilewright_ops::{HostTensor, HostTensors, Op, Settings, read_safetensors};
use tilewright_tuner::{Reference, compare, index_tensors, tolerance};

pub struct Case {
    name: String,
    op: Op,
    inputs: Option<HostTensors>,
    outputs: Option<HostTensors>,
    tolerance: Option<f64>,
}

pub fn read(gate: &Gate) -> Result<Vec<Case>, Error> {
    let profile = gate.plan.profile;
    let named = profile.own.iter().map(|(name, own)| (format!("own/{name}"), own));
    let admitted = named.filter(|(name, _)| gate.admits(name));
    admitted.map(|(name, own)| Case::read(gate, &name, own).map_err(|error| error.within(name))).collect()
}

impl Case {
    fn read(gate: &Gate, name: &str, own: &Own) -> Result<Case, Error> {
        let folder = &gate.plan.profile.folder;
        let text = |value: &toml::Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let settings = own.set.iter().fold(Settings::default(), |all, (key, value)| all.with(key, text(value)));
        let is_file = own.op.contains(['.', '/']);
        let op = if is_file { folder.join(&own.op).display().to_string() } else { own.op.clone() };
        let [inputs, outputs] = [&own.input, &own.output]
            .map(|path| path.as_ref().map(|it| read_safetensors(&folder.join(it))).transpose());
        let (inputs, outputs) = (inputs?, outputs?);
        let specs: Option<Vec<_>> = inputs.as_ref().map(|all| all.iter().map(|(name, it)| it.spec(name)).collect());
        let op = specs.map_or_else(|| Op::new(&op, &settings), |specs| Op::infer(&op, &settings, &specs))?;

        let indices = if is_file && inputs.is_none() { index_tensors(gate.plan.jit, &op)? } else { Vec::new() };
        let differs = |all: &HostTensors| {
            op.outputs().iter().find(|&spec| all.get(&spec.name).is_none_or(|it| it.spec(&spec.name) != *spec)).cloned()
        };
        Err(Error::Input(if outputs.is_some() && inputs.is_none() {
            "`output` needs the `input` that it was made from".into()
        } else if outputs.is_none() && own.tolerance.is_some() {
            "`tolerance` is for a recorded `output`; a reference has its own".into()
        } else if let Some(name) = indices.first() {
            format!("`{name}` holds integers, and random ones would mean nothing: give an `input`")
        } else if let Some(spec) = outputs.as_ref().and_then(differs) {
            format!("its `output` should have the tensor `{}`, {spec}", spec.name)
        } else {
            return Ok(Case { name: name.into(), op, inputs, outputs, tolerance: own.tolerance.map(|it| it.0) });
        }))
    }

    pub fn check(&self, gate: &Gate) {
        gate.check(&self.name, || self.judge(gate));
    }

    fn judge(&self, gate: &Gate) -> Finding {
        let (jit, op, profile) = (gate.plan.jit, &self.op, gate.plan.profile);
        let ready = op.compile(jit, &Choice::Best)?;
        let (mut reference, mut inputs) = match (&self.inputs, &self.outputs) {
            (Some(inputs), Some(_)) => (None, inputs.clone()),
            (given, _) => Reference::with_inputs(jit, op, given.as_ref(), profile.seed).map(|it| (Some(it.0), it.1))?,
        };
        for spec in op.outputs() {
            // `run` initialises outputs to zero. With a reference, it gives the initial values that matter, and all
            // other outputs start as poison.
            let zeros = || HostTensor { elem: spec.elem, shape: spec.shape.clone(), bytes: vec![0; spec.bytes()] };
            let initial = reference.as_ref().map_or_else(|| Some(zeros()), |it| it.initial(&spec.name).cloned());
            if let Some(initial) = initial {
                inputs.entry(spec.name.clone()).or_insert(initial);
            }
        }
        let kernels: String = ready.reports().iter().map(|it| format!("; {} {}", it.name, it.schedule)).collect();
        let wrong = |why: String| Stop::Failed(format!("{why} [{} tokens={}{kernels}]", op.key(), op.tokens()));
        let outputs = run_guarded(jit, &ready, &inputs, profile.guards).map_err(wrong)?;
        if let Some(reference) = &mut reference {
            let share = 100.0 * reference.judge(&outputs, &mut inputs).map_err(wrong)?;
            return agreed(
                format!("within {:.0}% of the tolerance of {}", share.ceil(), reference.authority()),
                &outputs,
            );
        }
        let mut worst = 0.0;
        for (name, output) in &outputs {
            let recorded = self.outputs.as_ref().and_then(|all| all.get(name)).expect("`read` has seen it");
            let limit = self.tolerance.unwrap_or_else(|| tolerance(output.elem));
            worst = compare(name, output, recorded, None, limit).map_err(wrong)?.max(worst);
        }
        agreed(format!("within a relative error of {worst:.1e} of its recorded output"), &outputs)
    }
}

/// Skips if no output is finite. Agreement on NaNs proves nothing, and random inputs often produce them.
fn agreed(said: String, outputs: &HostTensors) -> Finding {
    let numbers: Vec<_> = outputs.values().flat_map(HostTensor::to_f32).collect();
    match numbers.iter().filter(|number| number.is_finite()).count() {
        0 => Err(Stop::Skipped("its outputs hold no finite number to compare: give an `input` that makes some".into())),
        finite if finite < numbers.len() => Ok(format!("{said}; {finite} of {} elements are finite", numbers.len())),
        _ => Ok(said),
    }
}
