//! What an op's outputs must be.
//!
//! A reference that covers only a sample cannot see a fault elsewhere. So the first outputs that pass are kept as a
//! witness, and later ones must agree with those everywhere too.

use crate::compare::{compare, tolerance};
use crate::interpreted::Interpreted;
use std::collections::BTreeMap;
use tilewright_gate::Rows;
use tilewright_ir::Elem;
use tilewright_jit::{Error, Jit};
use tilewright_ops::{HostTensor, HostTensors, Op};

/// The multiply-adds that a float64 reference may take, and the fewest and the most tokens that it covers.
const PRODUCTS: f64 = 5e8;
const TOKENS: [f64; 2] = [3.0, 32.0];

enum Authority {
    /// With the outputs that are inputs too.
    Float64(tilewright_gate::Reference, HostTensors),
    Interpreter(Interpreted),
}

pub struct Reference {
    authority: Authority,
    /// The relative error by which a row may differ from the witness.
    agreement: f64,
    /// With their error.
    witness: Option<(HostTensors, f64)>,
}

impl Reference {
    pub fn new(jit: &Jit, op: &Op, inputs: &HostTensors) -> Result<Reference, Error> {
        let tokens = (PRODUCTS / (op.flops() / 2.0 / f64::from(op.tokens())).max(1.0)).clamp(TOKENS[0], TOKENS[1]);
        let rows = Rows::Sample(tokens as usize);
        let authority = match op.source().is_none().then(|| tilewright_gate::Reference::new(op, inputs, rows)).flatten()
        {
            Some(reference) => {
                let updated = inputs.iter().filter(|(name, _)| op.outputs().iter().any(|spec| spec.name == **name));
                Authority::Float64(reference, updated.map(|(name, tensor)| (name.clone(), tensor.clone())).collect())
            }
            None => Authority::Interpreter(Interpreted::new(op, &op.work(jit).kernels, inputs)?),
        };
        let agreement = match &authority {
            Authority::Float64(..) => agreement(op),
            Authority::Interpreter(interpreted) => interpreted.tolerance,
        };
        Ok(Reference { authority, agreement, witness: None })
    }

    /// What an output must hold before a run, unless that is poison.
    pub fn initial(&self, name: &str) -> Option<&HostTensor> {
        match &self.authority {
            Authority::Float64(_, updated) => updated.get(name),
            Authority::Interpreter(interpreted) => interpreted.initial.get(name),
        }
    }

    /// The tuning parameters that it was worked out with, if any.
    pub fn params(&self) -> Option<&BTreeMap<String, u32>> {
        match &self.authority {
            Authority::Float64(..) => None,
            Authority::Interpreter(interpreted) => Some(&interpreted.params),
        }
    }

    /// The worst error as a share of its tolerance, or what is wrong.
    pub fn judge(&mut self, outputs: HostTensors) -> Result<f64, String> {
        let same = |witness: &HostTensors| witness.values().zip(outputs.values()).all(|(a, b)| a.bytes == b.bytes);
        if let Some((_, error)) = self.witness.as_ref().filter(|(witness, _)| same(witness)) {
            return Ok(*error);
        }
        let error = match &self.authority {
            Authority::Float64(reference, _) => reference.judge(&outputs).map_err(|mismatch| mismatch.to_string())?,
            Authority::Interpreter(interpreted) => interpreted.judge(&outputs)?,
        };
        match &self.witness {
            None => self.witness = Some((outputs, error)),
            Some((witness, _)) => {
                for (name, want) in witness {
                    let differs = |why| format!("against the first schedule that passed, {why}");
                    compare(name, &outputs[name], want, None, self.agreement).map_err(differs)?;
                }
            }
        }
        Ok(error)
    }
}

/// A MoE that quantises what it has computed may round a value to either of two codes, as its sums' order has it. That
/// value can be most of a row, so two right rows can differ by as much as two neighbouring codes do.
fn agreement(op: &Op) -> f64 {
    let requantizes = op.name() == "moe";
    match [op.setting("format"), op.setting("activations")].each_ref().map(Option::as_deref) {
        [Some("mxfp4"), Some("native")] if requantizes => 0.5,
        [Some("fp8_block"), _] | [_, Some("native")] if requantizes => 0.125,
        _ => tolerance(Elem::Bf16),
    }
}
