//! Weights that are small enough to convert in one go, such as norms and biases. They are read only when they are placed.

use super::dummy;
use super::view::View;
use rand::RngExt;
use std::ops::Range;
use std::sync::Arc;

#[derive(Clone)]
pub struct Numbers {
    len: usize,
    read: Arc<dyn Fn(Range<usize>) -> Vec<f32> + Send + Sync>,
}

/// What stands for a tensor in a model with random weights.
#[derive(Clone, Copy)]
pub enum Fill {
    Constant(f32),
    /// This magnitude, with a random sign.
    Signs(f32),
}

impl Numbers {
    fn new(len: usize, read: impl Fn(Range<usize>) -> Vec<f32> + Send + Sync + 'static) -> Numbers {
        Numbers { len, read: Arc::new(read) }
    }

    /// `make` gives all of them.
    pub fn computed(len: usize, make: impl Fn() -> Vec<f32> + Send + Sync + 'static) -> Numbers {
        Numbers::new(len, move |range| make()[range].to_vec())
    }

    pub fn constant(len: usize, value: f32) -> Numbers {
        Numbers::new(len, move |range| vec![value; range.len()])
    }

    /// `row` must have one row.
    pub(super) fn stored(row: View) -> Numbers {
        Numbers::new(row.columns, move |range| row.cut([0..1, range]).numbers(0))
    }

    pub fn random(name: &str, len: usize, fill: Fill) -> Numbers {
        let random = dummy::seeded(name);
        match fill {
            Fill::Constant(value) => Numbers::constant(len, value),
            Fill::Signs(size) => Numbers::computed(len, move || {
                random
                    .clone()
                    .random_iter()
                    .take(len)
                    .map(|is_negative| if is_negative { -size } else { size })
                    .collect()
            }),
        }
    }

    pub fn concat(parts: Vec<Numbers>) -> Numbers {
        Numbers::new(parts.iter().map(Numbers::len).sum(), move |range| {
            let (mut numbers, mut start) = (Vec::with_capacity(range.len()), 0);
            for part in &parts {
                let [from, to] = [range.start, range.end].map(|at| at.saturating_sub(start).min(part.len));
                numbers.extend(part.slice(from..to).read());
                start += part.len;
            }
            numbers
        })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn read(&self) -> Vec<f32> {
        if self.len == 0 { Vec::new() } else { (self.read)(0..self.len) }
    }

    pub fn slice(&self, own: Range<usize>) -> Numbers {
        let read = self.read.clone();
        Numbers::new(own.len(), move |range| read(own.start + range.start..own.start + range.end))
    }

    pub fn repeat(&self, count: usize) -> Numbers {
        Numbers::concat(vec![self.clone(); count])
    }

    pub fn map(self, change: impl Fn(f32) -> f32 + Send + Sync + 'static) -> Numbers {
        Numbers::new(self.len, move |range| (self.read)(range).into_iter().map(&change).collect())
    }

    /// Every second one, from `first`.
    pub fn alternate(&self, first: usize) -> Numbers {
        let all = self.clone();
        Numbers::computed(self.len / 2, move || all.read().into_iter().skip(first).step_by(2).collect())
    }
}
