//! A model's weights, checked against its config and then uploaded to a device.
//!
//! Every tensor is checked before any is read. The kernels' inputs decide each weight's type and format.

mod checkpoint;
pub mod cuts;
mod dummy;
mod encode;
mod headwise;
mod matrix;
mod names;
mod network;
mod scales;
mod stack;
mod upload;
mod view;

use crate::{Config, Error, Format, ModelFiles};
pub(crate) use checkpoint::Checkpoint;
use cuts::Cuts;
use indicatif::{ProgressBar, ProgressStyle};
use stack::Stack;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use tilewright_device::{Buffer, Device};
use tilewright_ops::{Op, TensorSpec};
use upload::Upload;
use view::View;

pub(crate) const WIDENED: &str = "some quantised matrices are widened to 16 bits, as no kernel takes them as they are";

/// If `stored` is empty, the weights are random.
#[derive(Default)]
pub(crate) struct Weights {
    stored: HashMap<String, Weight>,
    /// Notes about the weights, to show to the user.
    pub notes: BTreeSet<&'static str>,
}

#[derive(Clone)]
enum Weight {
    /// Matrices, which also supply their scale tensors.
    Matrices(Stack),
    /// A tensor that is small enough to convert in one go.
    Numbers(Vec<View>),
}

/// Each weight's name, with an op that takes it and that op's tensor.
pub(crate) type Wanted<'a> = BTreeMap<&'a str, (&'a Op, &'a TensorSpec)>;

impl Weights {
    /// Gives `config` the type and the formats that the checkpoint has.
    pub fn open(files: &ModelFiles, config: &mut Config) -> Result<Weights, Error> {
        names::find(Checkpoint::open(files)?, config)
    }

    pub fn are_random(&self) -> bool {
        self.stored.is_empty()
    }

    /// One row of every weight, to fingerprint the checkpoint. All are needed, because a fine-tune may leave any one
    /// unchanged.
    pub fn sample(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for weight in BTreeMap::from_iter(&self.stored).into_values() {
            match weight {
                Weight::Matrices(stack) => stack.experts[0].iter().for_each(|it| it.codes.append_row(0, &mut bytes)),
                Weight::Numbers(views) => views.iter().take(1).for_each(|view| view.append_row(0, &mut bytes)),
            }
        }
        bytes
    }

    /// Gives up once `is_abandoned` is set.
    pub fn place(
        &self,
        device: &Device,
        (wanted, cuts): (&Wanted, &Cuts),
        shows_progress: bool,
        is_abandoned: &AtomicBool,
    ) -> Result<HashMap<String, Buffer>, Error> {
        let style = ProgressStyle::with_template("loading {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
        let bytes = wanted.values().map(|(_, spec)| spec.bytes() as u64).sum();
        let bar = if shows_progress { ProgressBar::new(bytes) } else { ProgressBar::hidden() };
        let bar = bar.with_style(style.map_err(|error| Error::Failed(error.to_string()))?);
        let mut placed = HashMap::new();
        // The names are sorted, so a matrix comes before its scales.
        for (&name, &(op, spec)) in wanted {
            if is_abandoned.load(Ordering::Relaxed) {
                bar.finish_and_clear();
                return Err(Error::Failed("loading the weights was abandoned".into()));
            }
            match self.stored.get(name) {
                Some(Weight::Matrices(stack)) => {
                    let names = ["", "_scale", "_scale_2"].map(|suffix| format!("{name}{suffix}"));
                    let specs: Vec<_> = names.iter().filter_map(|name| Some(wanted.get(name.as_str())?.1)).collect();
                    let format = op.setting("format").and_then(|name| name.parse().ok()).unwrap_or(Format::Plain);
                    let part = cuts.get(name).map(|cut| cut.stack(stack));
                    placed.extend(names.into_iter().zip(part.as_ref().unwrap_or(stack).place(device, format, &specs)?));
                }
                Some(Weight::Numbers(views)) => {
                    let numbers = cuts.get(name).into_iter().fold(numbers(views), |all, cut| cut.numbers(all));
                    placed.insert(name.to_owned(), Upload::whole(device, &encode::plain(&numbers, spec.elem))?);
                }
                None if self.are_random() => {
                    drop(placed.insert(name.to_owned(), dummy::place(device, name, op, spec)?))
                }
                None => {}
            }
            if placed.get(name).map(Buffer::len) != Some(spec.bytes()) {
                return Err(Error::Failed(format!("the weight {name} was not loaded as {spec}")));
            }
            bar.inc(spec.bytes() as u64);
        }
        bar.finish_and_clear();
        Ok(placed)
    }
}

fn numbers(views: &[View]) -> Vec<f32> {
    views.iter().flat_map(|view| (0..view.rows).flat_map(|row| view.numbers(row))).collect()
}
