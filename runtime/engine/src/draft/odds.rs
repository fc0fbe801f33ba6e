//! The recent acceptance rate of each class of proposals, given that the proposals before them were accepted.

use std::collections::HashMap;

/// A class's prior has the weight of `PRIOR_TRIALS` trials. Trials fade, so that about the latest `MEMORY` count.
const PRIOR_TRIALS: f64 = 4.0;
const MEMORY: f64 = 100.0;

const CONFIDENCE_STEPS: f32 = 10.0;

/// What is known of a proposed token before it is verified.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Class {
    /// The n-gram before it matched at least this many tokens.
    Matched(usize),
    /// Its position among a network's proposals.
    Row(usize),
    /// The bin of the network's confidence in it.
    Confident(u8),
}

impl Class {
    /// Bins match lengths, with two classes for each doubling.
    pub fn matched(length: usize) -> Class {
        Class::Matched(if length <= 4 { length } else { length >> (length.ilog2() - 1) << (length.ilog2() - 1) })
    }

    pub fn confident(chance: f32) -> Class {
        Class::Confident((chance * CONFIDENCE_STEPS).min(CONFIDENCE_STEPS - 1.0) as u8)
    }

    fn prior(self) -> f64 {
        match self {
            // The rate is one half at a match of four or five tokens.
            Class::Matched(length) => 1.0 / (1.0 + 20.0 / (length * length) as f64),
            Class::Row(_) => 0.8,
            Class::Confident(step) => f64::from((f32::from(step) + 0.5) / CONFIDENCE_STEPS),
        }
    }
}

/// Each class's hits and trials.
#[derive(Default)]
pub struct Odds(HashMap<Class, (f64, f64)>);

impl Odds {
    pub fn record(&mut self, class: Class, is_hit: bool) {
        let (hits, trials) = self.0.entry(class).or_default();
        let fade = 1.0 - 1.0 / MEMORY;
        (*hits, *trials) = (*hits * fade + f64::from(u8::from(is_hit)), *trials * fade + 1.0);
    }

    /// For each of a run of proposals, the chance that it and all before it are right.
    pub fn survival(&self, classes: &[Class]) -> Vec<f64> {
        let next = |survival: &mut f64, class: &Class| {
            let (hits, trials) = self.0.get(class).copied().unwrap_or_default();
            *survival *= (hits + PRIOR_TRIALS * class.prior()) / (trials + PRIOR_TRIALS);
            Some(*survival)
        };
        classes.iter().scan(1.0, next).collect()
    }
}
