//! The weights of one rank, and their upload.

use super::upload::Upload;
use super::{Numbers, Stack, dummy, encode};
use crate::Error;
use indicatif::{ProgressBar, ProgressStyle};
use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use tilewright_device::{Buffer, Device};
use tilewright_ops::TensorSpec;

#[derive(Clone)]
pub enum Weight {
    /// Matrices, which also supply their scales and zero points.
    Matrices(Stack),
    Numbers(Numbers),
}

#[derive(Default)]
pub struct Weights {
    pub named: BTreeMap<String, Weight>,
    /// Whether the matrices are to be random, whatever a checkpoint holds.
    pub are_random: bool,
}

/// The tensor that the ops take for each weight, scale and zero point.
pub type Wanted<'a> = BTreeMap<&'a str, &'a TensorSpec>;

impl Weights {
    /// A few numbers of every weight, to fingerprint the checkpoint. All are needed, because a fine-tune may leave any
    /// one unchanged.
    pub fn sample(&self) -> Vec<u8> {
        let first = |weight: &Weight| match weight {
            Weight::Matrices(_) if self.are_random => Vec::new(),
            Weight::Matrices(stack) => stack.experts[0].iter().flat_map(|part| part.row(0)).collect(),
            Weight::Numbers(numbers) => numbers.slice(0..numbers.len().min(256)).read(),
        };
        self.named.values().flat_map(first).flat_map(f32::to_le_bytes).collect()
    }

    /// Gives up once `is_abandoned` is set.
    pub fn place(
        &self,
        device: &Device,
        wanted: &Wanted,
        shows_progress: bool,
        is_abandoned: &AtomicBool,
    ) -> Result<HashMap<String, Buffer>, Error> {
        let style = ProgressStyle::with_template("loading {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
        let bytes = wanted.values().map(|spec| spec.bytes() as u64).sum();
        let bar = if shows_progress { ProgressBar::new(bytes) } else { ProgressBar::hidden() };
        let bar = bar.with_style(style.map_err(|error| Error::Failed(error.to_string()))?);
        let mut placed = HashMap::new();
        for (name, weight) in &self.named {
            if is_abandoned.load(Ordering::Relaxed) {
                bar.finish_and_clear();
                return Err(Error::Failed("loading the weights was abandoned".into()));
            }
            let suffixes = if let Weight::Matrices(stack) = weight { stack.format.suffixes() } else { &[""] };
            let names: Vec<_> = suffixes.iter().map(|suffix| format!("{name}{suffix}")).collect();
            let specs: Vec<_> = names.iter().map(|name| wanted[name.as_str()]).collect();
            let buffers = match weight {
                Weight::Matrices(stack) if self.are_random => dummy::place(device, name, stack, &specs)?,
                Weight::Matrices(stack) => stack.place(device, &specs)?,
                Weight::Numbers(numbers) => {
                    vec![Upload::whole(device, &encode::plain(&numbers.read(), specs[0].elem))?]
                }
            };
            for ((name, spec), buffer) in names.into_iter().zip(specs).zip(buffers) {
                if buffer.len() != spec.bytes() {
                    return Err(Error::Failed(format!("the weight {name} was not loaded as {spec}")));
                }
                bar.inc(spec.bytes() as u64);
                placed.insert(name, buffer);
            }
        }
        bar.finish_and_clear();
        Ok(placed)
    }
}
