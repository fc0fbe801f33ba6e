//! Random matrices, for timing a model from its config alone.
//!
//! Each layer adds little to a token's embedding, so tokens stay unlike each other and choose experts as random routing
//! would.

use super::Stack;
use crate::{Error, Format};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use tilewright_device::{Buffer, Device};
use tilewright_ops::{HostTensor, TensorSpec};

/// A tensor repeats after this many elements. It is a prime, so that no two rows are alike.
const PERIOD: usize = 1_048_573;
const PALETTE: usize = 1024;

pub fn seeded(name: &str) -> Xoshiro256PlusPlus {
    let seed = name.bytes().fold(0, |seed: u64, byte| seed.wrapping_mul(257).wrapping_add(byte.into()));
    Xoshiro256PlusPlus::seed_from_u64(seed)
}

/// Uploads the tensors `specs` of the weight `name`, one for each of its format's suffixes.
pub fn place(device: &Device, name: &str, stack: &Stack, specs: &[&TensorSpec]) -> Result<Vec<Buffer>, Error> {
    let (mut random, format) = (seeded(name), stack.format.stored());
    let codes: Vec<_> = (0..PALETTE / 2).flat_map(|_| pair(format, stack.deviation, &mut random)).collect();
    let scale = stack.deviation / code_deviation(format);
    let others = match format {
        Format::Mxfp4 | Format::Mxfp8 => [127.0 + scale.log2().round(), 0.0],
        Format::Nvfp4 => [1.0, scale],
        _ => [scale, 8.0],
    };
    let palettes = [codes].into_iter().chain(others.map(|value| vec![value]));
    specs.iter().zip(palettes).map(|(spec, palette)| fill(device, spec, &palette, &mut random)).collect()
}

/// The standard deviation of what [`pair`] gives for a quantised format.
fn code_deviation(format: Format) -> f32 {
    match format {
        Format::Mxfp4 | Format::Nvfp4 => 2.9,
        Format::Int4 { .. } => 4.3,
        Format::Int8 => 64.0,
        _ => 1.0,
    }
}

/// Two random elements of opposite sign. Weights with a non-zero mean would add a common component to all tokens.
fn pair(format: Format, deviation: f32, random: &mut Xoshiro256PlusPlus) -> [f32; 2] {
    // Uniform, with a standard deviation of 1.
    let unit = random.random::<f32>() * 3f32.sqrt();
    match format {
        Format::Mxfp4 | Format::Nvfp4 => [random.random::<u8>()].map(|byte| [byte, byte ^ 0x88].map(f32::from))[0],
        Format::Int4 { .. } => {
            let [low, high] = [(); 2].map(|()| f32::from(random.random_range(1..16u8)));
            [low + 16.0 * high, (16.0 - low) + 16.0 * (16.0 - high)]
        }
        Format::Int8 => [unit, -unit].map(|unit| (unit * code_deviation(format)).round()),
        Format::Plain => [unit * deviation, -unit * deviation],
        _ => [unit, -unit],
    }
}

fn fill(device: &Device, spec: &TensorSpec, palette: &[f32], random: &mut Xoshiro256PlusPlus) -> Result<Buffer, Error> {
    let (elem, count) = (spec.elem, palette.len());
    let (palette, size) = (HostTensor::from_f32(elem, &[count], palette).bytes, elem.bytes() as usize);
    let mut first = Vec::with_capacity(PERIOD.min(spec.elements()) * size);
    for _ in 0..PERIOD.min(spec.elements()) {
        first.extend_from_slice(&palette[random.random::<u32>() as usize % count * size..][..size]);
    }
    let (buffer, mut done) = (device.alloc(spec.bytes())?, first.len());
    buffer.write(&first)?;
    while done < buffer.len() {
        buffer.copy_within(0, done, done.min(buffer.len() - done))?;
        done *= 2;
    }
    Ok(buffer)
}
