//! How ops are described and bound. The conformance suite checks what they compute.

mod attention;
mod describe;
mod files;
mod formats;
mod fusion;
mod invariance;
mod layers;
mod peers;
mod recurrent;
mod replacing;
mod run;
mod sparse;

use crate::{HostTensor, HostTensors, Op, Result, Settings, TensorSpec};
use std::fmt::Debug;
use tilewright_device::Device;
use tilewright_jit::{Jit, Options};

fn settings(text: &str) -> Settings {
    Settings::parse(&text.split_whitespace().collect::<Vec<_>>()).unwrap()
}

fn op(name: &str, text: &str) -> Result<Op> {
    Op::new(name, &settings(text))
}

fn jit(device: &Device) -> Jit {
    Jit::new(device, Options { isolated: true, ..Options::default() })
}

/// All of an op's tensors, as zeros.
fn zeros(op: &Op) -> HostTensors {
    let zeros = |it: &TensorSpec| HostTensor { elem: it.elem, shape: it.shape.clone(), bytes: vec![0; it.bytes()] };
    op.tensors().map(|it| (it.name.clone(), zeros(it))).collect()
}

#[track_caller]
fn refused(result: Result<impl Debug>, expected: &str) {
    let error = result.unwrap_err();
    assert!(error.is_bad_input() && error.to_string().contains(expected), "{error}");
}
