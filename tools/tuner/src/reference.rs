//! The expected outputs of an op.
//!
//! A reference that covers only a sample cannot see an error elsewhere. So the first outputs that pass are kept as the
//! *witness*, and later outputs must also agree with it everywhere. Where correct results may differ widely, the tokens
//! that do differ get a float64 reference of their own.

use crate::compare::{check_updated, row_bytes, row_errors, tolerance};
use crate::data::FileData;
use crate::interpreted::{Effort, Interpreted};
use std::collections::BTreeMap;
use tilewright_ir::Elem;
use tilewright_jit::{Error, Jit};
use tilewright_ops::{HostTensor, HostTensors, Op};
use tilewright_reference::{Rows, random_inputs};

/// The multiply-adds that a float64 reference may take, and the fewest and the most tokens that it covers.
const PRODUCTS: f64 = 5e8;
const TOKENS: [f64; 2] = [3.0, 32.0];
/// The most tokens of one run that get a reference of their own.
const DISPUTES: usize = 4;
/// The inputs of a MoE layer that have a row for each token.
const TOKEN_INPUTS: [&str; 3] = ["x", "topk_ids", "topk_weights"];

enum Authority {
    /// A float64 reference, and the initial values of the outputs that are updated in place.
    Float64(tilewright_reference::Reference, HostTensors),
    Interpreter(Box<Interpreted>),
}

pub struct Reference {
    op: Op,
    authority: Authority,
    /// The relative error by which a row may differ from the witness.
    agreement: f64,
    /// The [`TOKEN_INPUTS`]. They are kept only if `agreement` is looser than the output's rounding error.
    tokens: Option<HostTensors>,
    /// The first outputs that passed, and their error.
    witness: Option<(HostTensors, f64)>,
}

impl Reference {
    /// The reference for any op on the `given` tensors or else random ones, and the tensors to run the op on.
    pub fn with_inputs(
        jit: &Jit,
        op: &Op,
        given: Option<&HostTensors>,
        seed: u64,
    ) -> Result<(Reference, HostTensors), Error> {
        if op.source().is_some() {
            let data = FileData::new(jit, op, (given.unwrap_or(&HostTensors::new()), seed), None, Effort::Full)?;
            return Ok((Reference::of_file(op, data.reference), data.tensors));
        }
        let inputs = given.cloned().unwrap_or_else(|| random_inputs(op, seed));
        Ok((Reference::of_library(op, &inputs, Effort::Full)?, inputs))
    }

    pub(crate) fn of_file(op: &Op, interpreted: Interpreted) -> Reference {
        Reference::new(op, Authority::Interpreter(Box::new(interpreted)), &HostTensors::new())
    }

    pub(crate) fn of_library(op: &Op, inputs: &HostTensors, effort: Effort) -> Result<Reference, Error> {
        let tokens = (PRODUCTS / (op.flops() / 2.0 / f64::from(op.tokens())).max(1.0)).clamp(TOKENS[0], TOKENS[1]);
        let rows = Rows::Sample(if effort == Effort::Full { tokens as usize } else { 2 });
        let reference = tilewright_reference::Reference::new(op, inputs, rows);
        let reference = reference.ok_or_else(|| Error::Input(format!("an input of `{}` is missing", op.name())))?;
        let updated = inputs.iter().filter(|(name, _)| op.outputs().iter().any(|spec| spec.name == **name));
        let updated = updated.map(|(name, tensor)| (name.clone(), tensor.clone())).collect();
        Ok(Reference::new(op, Authority::Float64(reference, updated), inputs))
    }

    fn new(op: &Op, authority: Authority, inputs: &HostTensors) -> Reference {
        let agreement = match &authority {
            Authority::Float64(..) => agreement(op),
            Authority::Interpreter(interpreted) => interpreted.tolerance,
        };
        let is_loose = op.name() == "moe" && agreement > tolerance(Elem::Bf16);
        let tokens = is_loose.then(|| TOKEN_INPUTS.map(|name| (name.to_owned(), inputs[name].clone())).into());
        Reference { op: op.clone(), authority, agreement, tokens, witness: None }
    }

    /// What an output must hold before a run, unless that is poison.
    pub fn initial(&self, name: &str) -> Option<&HostTensor> {
        match &self.authority {
            Authority::Float64(_, updated) => updated.get(name),
            Authority::Interpreter(interpreted) => interpreted.initial.get(name),
        }
    }

    /// The kind of reference, for messages.
    pub fn authority(&self) -> &'static str {
        match &self.authority {
            Authority::Float64(..) => "float64",
            Authority::Interpreter(interpreted) if interpreted.sampled => "the interpreter, on a sample of its tiles",
            Authority::Interpreter(_) => "the interpreter",
        }
    }

    /// The tuning parameters that the reference was computed with, if any.
    pub fn params(&self) -> Option<&BTreeMap<String, u32>> {
        match &self.authority {
            Authority::Float64(..) => None,
            Authority::Interpreter(interpreted) => Some(&interpreted.params),
        }
    }

    /// The worst error as a fraction of the tolerance, or a description of the mismatch. `weights` holds the op's
    /// weights, which are left unchanged.
    pub fn judge(&mut self, outputs: &HostTensors, weights: &mut HostTensors) -> Result<f64, String> {
        let checked = match &self.authority {
            Authority::Interpreter(interpreted) => interpreted.check.as_ref().map(|check| check.apply(outputs)),
            Authority::Float64(..) => None,
        };
        let checked = checked.transpose().map_err(|error| format!("its check failed: {error}"))?;
        let outputs = checked.as_ref().unwrap_or(outputs);
        let same = |witness: &HostTensors| witness.values().zip(outputs.values()).all(|(a, b)| a.bytes == b.bytes);
        if let Some((_, error)) = self.witness.as_ref().filter(|(witness, _)| same(witness)) {
            return Ok(*error);
        }
        let error = match &self.authority {
            Authority::Float64(reference, _) => reference.judge(outputs).map_err(|mismatch| mismatch.to_string())?,
            Authority::Interpreter(interpreted) => interpreted.judge(outputs)?,
        };
        match &self.witness {
            None => self.witness = Some((outputs.clone(), error)),
            Some((witness, _)) => {
                for (name, want) in witness {
                    let differs = |why| format!("against the first schedule that passed, {why}");
                    let errors = row_errors(name, &outputs[name], want, None, self.agreement).map_err(differs)?;
                    if let Some(before) = self.initial(name).filter(|_| self.op.source().is_some()) {
                        check_updated(name, &outputs[name], want, before).map_err(differs)?;
                    }
                    self.settle(name, &outputs[name], &errors, weights)?;
                }
            }
        }
        Ok(error)
    }

    /// Checks the tokens that differ most from the witness against float64, as a small batch of their own.
    fn settle(&self, name: &str, output: &HostTensor, errors: &[f64], weights: &mut HostTensors) -> Result<(), String> {
        let mut disputed: Vec<_> = (0..errors.len()).filter(|&row| errors[row] > tolerance(Elem::Bf16)).collect();
        disputed.sort_by(|&a, &b| errors[b].total_cmp(&errors[a]));
        disputed.truncate(DISPUTES);
        let Some(tokens) = self.tokens.as_ref().filter(|_| !disputed.is_empty()) else { return Ok(()) };
        let picked = |tensor: &HostTensor| {
            let rows = disputed.iter().flat_map(|&row| &tensor.bytes[row * row_bytes(tensor)..][..row_bytes(tensor)]);
            HostTensor {
                elem: tensor.elem,
                shape: vec![disputed.len(), tensor.shape[1]],
                bytes: rows.copied().collect(),
            }
        };
        // The weights are too large to copy, so add the tokens' inputs to the same map.
        weights.extend(tokens.iter().map(|(name, tensor)| (name.clone(), picked(tensor))));
        let few = self.op.with_tokens(disputed.len() as u32).ok();
        let reference = few.and_then(|few| tilewright_reference::Reference::new(&few, weights, Rows::All));
        let reference = reference.ok_or_else(|| format!("tokens {disputed:?} differ from the first schedule's"))?;
        let verdict = reference.judge(&[(name.to_owned(), picked(output))].into());
        verdict.map(drop).map_err(|why| format!("of the tokens {disputed:?}, {why}"))
    }
}

/// The relative error allowed between two correct rows. A MoE that quantises its intermediate result may round a value
/// to either of two codes, depending on the order of summation. That value can dominate a row, so two correct rows can
/// differ by as much as two neighbouring codes do.
fn agreement(op: &Op) -> f64 {
    let requantizes = op.name() == "moe";
    match [op.setting("format"), op.setting("activations")].each_ref().map(Option::as_deref) {
        [Some("mxfp4" | "nvfp4"), Some("native" | "native_even" | "native_ceil")] if requantizes => 0.5,
        [Some("fp8_block" | "fp8_channel" | "int8"), _]
        | [_, Some("native" | "native_even" | "native_ceil" | "mxfp8")]
            if requantizes =>
        {
            0.125
        }
        // Softmax weights are rounded to e4m3 beside a running maximum, which depends on the schedule.
        _ if op.setting("q8kv4").is_some_and(|setting| setting == "true") => 0.125,
        _ => tolerance(Elem::Bf16),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tilewright_device::Device;
    use tilewright_jit::{Choice, Options};
    use tilewright_ops::Settings;
    use tilewright_reference::make_exact;

    #[test]
    fn an_fp8_token_that_is_a_twentieth_off_fails_in_the_sample_and_outside_it() {
        let sizes = ["tokens=80", "experts=4", "top_k=2", "hidden=256", "intermediate=128", "format=fp8_block"];
        let (op, device) = (Op::new("moe", &Settings::parse(&sizes).unwrap()).unwrap(), Device::cpu());
        let jit = Jit::new(&device, Options { isolated: true, ..Options::default() });
        let mut inputs = random_inputs(&op, 0);
        inputs.iter_mut().for_each(|(name, tensor)| _ = make_exact(&op, name, tensor, 1));
        let right = op.compile(&jit, &Choice::Model).unwrap().run(&device, &inputs).unwrap();
        let mut reference = Reference::of_library(&op, &inputs, Effort::Full).unwrap();
        reference.judge(&right, &mut inputs).unwrap();
        for (token, why) in [(79, "in rows 79 to 79"), (78, "of the tokens [78]")] {
            let mut values = right["out"].to_f32();
            values[token * 256..][..256].iter_mut().for_each(|value| *value *= 1.05);
            let off = [("out".into(), HostTensor::from_f32(Elem::Bf16, &[80, 256], &values))].into();
            let verdict = reference.judge(&off, &mut inputs).unwrap_err();
            assert!(verdict.contains(why), "{verdict}");
        }
    }
}
