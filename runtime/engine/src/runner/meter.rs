//! The meter: counts the infinities and NaNs in what each op of a forward pass writes.
//!
//! It synchronises after every op and counts on the host, so that it relies on no kernel. That is slow, but costs
//! nothing when the meter is off.

use crate::Error;
use crate::batch::{Limits, Phase, Sequence, Sizes};
use crate::graph::{Call, Extent, Place};
use serde::Serialize;
use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use tilewright_device::{ALIGNMENT, Tensor};
use tilewright_ops::{HostTensor, Op};

/// One output of one op in one layer, over all steps.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Reading {
    /// `None` before the first layer and after the last.
    pub layer: Option<usize>,
    /// The op's label in the model, such as `qkv` or `experts`.
    pub op: String,
    pub tensor: String,
    pub values: u64,
    pub infinities: u64,
    pub nans: u64,
    /// The largest finite magnitude, which shows how near an overflow is.
    pub largest: f32,
}

/// Its readings are in the order of the forward pass.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Meter {
    pub readings: Vec<Reading>,
    /// A snapshot of the first reading that had a non-finite value. Later ones may only have inherited it.
    pub first_bad: Option<Reading>,
    #[serde(skip)]
    places: HashMap<(String, String), usize>,
}

impl Meter {
    /// Reads what a call has just written for a batch. `views` are its tensors.
    pub(crate) fn read(
        &mut self,
        (call, extent): (&Call, Extent),
        op: &Op,
        views: &[(&str, Tensor)],
        (batch, limits): (&[Sequence], Limits),
    ) -> Result<(), Error> {
        for ((name, tensor), (_, place)) in views.iter().zip(&call.tensors) {
            if tensor.elem().is_float() && op.outputs().iter().any(|output| output.name == *name) {
                let index = self.place(&call.label, name);
                let reading = &mut self.readings[index];
                for rows in written(place, extent, batch, limits) {
                    reading.count(&download(tensor, rows)?.to_f32());
                }
                if self.first_bad.is_none() && reading.is_bad() {
                    self.first_bad = Some(reading.clone());
                }
            }
        }
        Ok(())
    }

    fn place(&mut self, label: &str, tensor: &str) -> usize {
        *self.places.entry((label.into(), tensor.into())).or_insert_with(|| {
            let numbered = label.split_once('.').and_then(|(layer, op)| Some((layer.parse().ok()?, op)));
            let (layer, op) = numbered.map_or((None, label), |(layer, op)| (Some(layer), op));
            self.readings.push(Reading { layer, op: op.into(), tensor: tensor.into(), ..Reading::default() });
            self.readings.len() - 1
        })
    }
}

/// The rows that hold this step's results. The others are padding, or were written earlier.
fn written(place: &Place, extent: Extent, batch: &[Sequence], limits: Limits) -> Vec<Range<usize>> {
    if let &Place::Cache { pool, .. } = place {
        let slots = batch.iter().flat_map(|it| (it.past..it.length()).map(move |position| it.slot(pool, position)));
        let slots: Vec<_> = slots.collect();
        return slots.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len()).collect();
    }
    if matches!(place, Place::State(_)) {
        let own = batch.iter().filter(|it| (it.phase == Phase::Prefill) == (extent == Extent::Prefill));
        return own.filter_map(|it| it.state).map(|slot| slot as usize..slot as usize + 1).collect();
    }
    let sizes = Sizes::exactly(batch, limits);
    let rows = if extent == Extent::Prefill { sizes.decode_rows..sizes.tokens } else { 0..extent.count(&sizes) };
    vec![rows]
}

fn download(tensor: &Tensor, rows: Range<usize>) -> Result<HostTensor, Error> {
    let (elem, width) = (tensor.elem(), tensor.shape()[1..].iter().product::<usize>());
    let [start, end] = [rows.start, rows.end].map(|row| row * width * elem.bytes() as usize);
    let early = start % ALIGNMENT;
    let bytes = tensor.buffer().slice(start - early, early + end - start)?.read()?.split_off(early);
    Ok(HostTensor { elem, shape: vec![rows.len(), width], bytes })
}

impl Reading {
    pub fn is_bad(&self) -> bool {
        self.infinities + self.nans > 0
    }

    fn count(&mut self, values: &[f32]) {
        self.values += values.len() as u64;
        self.infinities += values.iter().filter(|value| value.is_infinite()).count() as u64;
        self.nans += values.iter().filter(|value| value.is_nan()).count() as u64;
        let sizes = values.iter().filter(|value| value.is_finite()).map(|value| value.abs());
        self.largest = sizes.fold(self.largest, f32::max);
    }

    fn name(&self) -> String {
        let layer = self.layer.map(|layer| format!("layer {layer}, ")).unwrap_or_default();
        format!("{layer}op `{}`, tensor `{}`", self.op, self.tensor)
    }
}

impl fmt::Display for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} infinities and {} NaNs in {} values", self.name(), self.infinities, self.nans, self.values)
    }
}

/// One line: the first bad reading, or else the largest value.
impl fmt::Display for Meter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (all, bad) = (self.readings.len(), self.readings.iter().filter(|reading| reading.is_bad()).count());
        match (&self.first_bad, self.readings.iter().max_by(|a, b| a.largest.total_cmp(&b.largest))) {
            (Some(first), _) => write!(f, "{bad} of {all} outputs are not finite, and the first was {first}"),
            (None, Some(top)) => {
                write!(f, "all {all} outputs are finite; the largest value is {} in {}", top.largest, top.name())
            }
            (None, None) => f.write_str("no op has run"),
        }
    }
}
