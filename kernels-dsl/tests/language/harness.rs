//! Compiles and runs kernels, with every tensor held as `f64`s.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use std::collections::BTreeMap;
use tilewright_dsl::{Bindings, Call, Diagnostic, Module, Signature};
use tilewright_ir::{Bytes, Elem, Kernel, Scalar, Trial, interpret, verify};

pub type Input<'a> = (&'a str, Elem, &'a [usize], &'a [f64]);

/// What an output holds before the kernel runs.
pub const UNWRITTEN: f64 = -77.0;

pub fn tile_sizes() -> BTreeMap<String, u32> {
    [("BM", 4), ("BN", 8), ("BK", 16)].map(|(name, size)| (name.to_owned(), size)).into()
}

/// Gives 8 to all that has no default, and more to a latent head, of which other dimensions are parts.
pub fn any_bindings(signature: &Signature) -> Bindings {
    let consts = signature.consts.iter().filter(|param| param.default.is_none()).map(|param| &param.name);
    let size = |name: &str| if signature.name.starts_with("mla_") && name == "D" { 16 } else { 8 };
    signature.static_dims.iter().chain(consts).fold(Bindings::default(), |all, name| all.with(name, size(name)))
}

/// Lowers every kernel, without and with its optional tensors. Panics if the verifier rejects one.
pub fn compile(module: &Module) -> Result<Vec<Kernel>, Diagnostic> {
    let mut kernels = Vec::new();
    for signature in module.kernels() {
        let bare = any_bindings(signature);
        // Scales go with other types than the default ones.
        let others = signature.tensors.iter().filter(|tensor| !tensor.name.contains("_scale"));
        let full = others.fold(bare.clone(), |all, tensor| all.with_tensor(&tensor.name));
        for bindings in [bare, full] {
            let kernel = module.specialize(&signature.name, &bindings, &tile_sizes())?;
            verify(&kernel).unwrap_or_else(|fault| panic!("{fault}, from:\n{}", module.text()));
            kernels.push(kernel);
        }
    }
    Ok(kernels)
}

pub fn compile_text(source: &str) -> Result<Vec<Kernel>, Diagnostic> {
    compile(&Module::parse("test.tile", source)?)
}

/// Gives every tensor as the kernel leaves it.
pub fn run(module: &Module, name: &str, settings: &[(&str, &str)], inputs: &[Input]) -> BTreeMap<String, Vec<f64>> {
    let (signature, mut call) = (module.signature(name).unwrap(), Call::default());
    settings.iter().for_each(|(name, text)| signature.set(&mut call, name, text).unwrap());
    let types: Vec<_> = inputs.iter().map(|&(name, elem, shape, _)| (name, elem, shape)).collect();
    signature.infer(&mut call, &types).unwrap();
    let kernel = module.specialize(name, &call.bindings, &tile_sizes()).unwrap();
    let fill = |tensor: &tilewright_ir::TensorData| match inputs.iter().find(|input| input.0 == tensor.name) {
        Some(input) => encode(input.3, tensor.elem),
        None => {
            let (elem, shape) = signature.tensor_type(&call, &tensor.name).unwrap();
            encode(&vec![UNWRITTEN; shape.iter().product()], elem)
        }
    };
    let mut memory: Vec<_> = kernel.tensors.values().map(fill).collect();
    let mut tensors: Vec<_> = memory.iter_mut().map(|bytes| Bytes::Write(bytes)).collect();
    let args: Vec<_> = kernel.args.values().map(|arg| call.args[&arg.name]).collect();
    interpret(&kernel, &mut tensors, &args, &Trial::default()).unwrap();
    kernel
        .tensors
        .values()
        .zip(memory)
        .map(|(tensor, bytes)| (tensor.name.clone(), decode(&bytes, tensor.elem)))
        .collect()
}

fn encode(values: &[f64], elem: Elem) -> Vec<u8> {
    let bits = values.iter().map(|&value| Scalar::from(value as f32).cast(elem).bits);
    bits.flat_map(|bits| bits.to_le_bytes().into_iter().take(elem.bytes() as usize)).collect()
}

fn decode(bytes: &[u8], elem: Elem) -> Vec<f64> {
    bytes.chunks(elem.bytes() as usize).map(|bytes| Scalar::from_bytes(elem, bytes).to_f32().into()).collect()
}

/// Multiples of 1/32 below 4, which every float type holds exactly.
pub fn numbers(seed: u64, count: usize) -> Vec<f64> {
    let mut rng = StdRng::seed_from_u64(seed);
    (0..count).map(|_| f64::from(rng.random_range(-127..=127)) / 32.0).collect()
}

/// The error may be `tolerance` times the larger of the expected value and `floor`.
#[track_caller]
pub fn assert_close(found: &[f64], expected: &[f64], tolerance: f64, floor: f64) {
    assert_eq!(found.len(), expected.len());
    for (i, (found, expected)) in found.iter().zip(expected).enumerate() {
        let close = (found - expected).abs() <= tolerance * expected.abs().max(floor);
        assert!(close, "element {i} is {found:e}, not {expected:e}");
    }
}

pub fn softmax(row: &[f64]) -> Vec<f64> {
    let top = row.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = row.iter().map(|x| (x - top).exp()).sum();
    row.iter().map(|x| (x - top).exp() / total).collect()
}

/// By its series up to 2, and by its continued fraction beyond.
pub fn erfc(x: f64) -> f64 {
    let density = (-x * x).exp() / std::f64::consts::PI.sqrt();
    match x {
        ..0.0 => 2.0 - erfc(-x),
        ..2.0 => {
            1.0 - 2.0 * density * x * (1..60).rfold(1.0, |rest, n| 1.0 + rest * 2.0 * x * x / f64::from(2 * n + 1))
        }
        _ => density / (1..200).rfold(x, |rest, n| x + f64::from(n) / 2.0 / rest),
    }
}

pub fn gelu(x: f64) -> f64 {
    x * erfc(-x / 2.0_f64.sqrt()) / 2.0
}
