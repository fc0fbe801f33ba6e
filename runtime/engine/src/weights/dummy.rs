//! Random weights, for timing a model from its config alone.
//!
//! Each layer adds little to a token's embedding, so tokens stay unlike each other and choose experts as random routing
//! would. The norms' signs are random, or a tied head would repeat its input.

use super::upload::Upload;
use crate::Error;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use tilewright_device::{Buffer, Device};
use tilewright_ir::Elem;
use tilewright_ops::{HostTensor, Op, TensorSpec};

/// A tensor is made of runs from random places in a pool of this many elements.
const POOL: usize = 1 << 18;
const RUN: usize = POOL / 4;
const PALETTE: usize = 1024;

/// The gain of the projections whose output is added to the residual stream.
const BRANCH_GAIN: f32 = 0.25;
/// The standard deviation of four random bits as E2M1.
const E2M1_DEVIATION: f32 = 2.9;

/// Uploads a random tensor for the weight `name`. `spec` is the input of `op` that takes it.
pub fn place(device: &Device, name: &str, op: &Op, spec: &TensorSpec) -> Result<Buffer, Error> {
    let seed = name.bytes().fold(0, |seed: u64, byte| seed.wrapping_mul(257).wrapping_add(byte.into()));
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let palette: Vec<_> = (0..PALETTE / 2).flat_map(|_| pair(name, op, spec, &mut random)).collect();
    let (palette, size) = (HostTensor::from_f32(spec.elem, &[PALETTE], &palette).bytes, spec.elem.bytes() as usize);
    let (count, mut pool) = (spec.elements(), Vec::new());
    for _ in 0..POOL.min(count) {
        pool.extend_from_slice(&palette[random.random::<u32>() as usize % PALETTE * size..][..size]);
    }
    let mut upload = Upload::new(device, spec.bytes())?;
    for done in (0..count).step_by(RUN) {
        let length = RUN.min(count - done);
        let start = if count <= POOL { done } else { random.random_range(0..=POOL - length) };
        upload.push(&pool[start * size..][..length * size])?;
    }
    upload.finish()
}

/// Two random elements, of opposite sign where the type has one. Weights with a non-zero mean would add a common
/// component to all tokens.
fn pair(name: &str, op: &Op, spec: &TensorSpec, random: &mut Xoshiro256PlusPlus) -> [f32; 2] {
    let (matrix, part) = spec.name.split_once('_').unwrap_or((&spec.name, ""));
    let depth = op.setting(if matrix == "w2" {
        "intermediate"
    } else if matrix == "w13" || op.name() == "router" {
        "hidden"
    } else {
        "k"
    });
    let gain = if matrix == "w2" || name.contains(".out.") { BRANCH_GAIN } else { 1.0 };
    let deviation = gain / depth.and_then(|depth| depth.parse::<f32>().ok()).unwrap_or(1.0).sqrt();
    let is_packed = op.inputs().iter().any(|codes| codes.name == matrix && codes.elem == Elem::U8);
    let scale = if is_packed { deviation / E2M1_DEVIATION } else { deviation };
    // Uniform, with a standard deviation of 1.
    let unit = random.random::<f32>() * 3f32.sqrt();
    match (matrix, part, spec.elem) {
        ("bias" | "sinks", ..) | (_, "bias", _) => [0.0; 2],
        ("weight" | "gain", ..) => [1.0, -1.0],
        (_, "", Elem::U8) => [random.random::<u8>()].map(|byte| [byte, byte ^ 0x88].map(f32::from))[0],
        (_, "", Elem::E4m3) => [unit, -unit],
        (_, "", _) => [unit * deviation, -unit * deviation],
        (.., Elem::U8) => [127.0 + scale.log2().round(); 2],
        (.., Elem::E4m3) => [1.0; 2],
        _ => [scale; 2],
    }
}
