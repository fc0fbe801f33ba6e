//! The drafter that needs no weights: it finds where a sequence's last tokens came before, and proposes what followed.

use super::{Class, Drafter, Proposal};
use crate::decoder::Decoder;
use crate::job::Job;
use crate::{Error, Ticket};
use std::collections::HashMap;

/// How many of the latest places with the last two tokens are compared, and how far back.
const CANDIDATES: usize = 64;
const LONGEST_MATCH: usize = 32;

pub struct Ngram {
    depth: usize,
    indices: HashMap<Ticket, Index>,
}

/// Each pair of a sequence's tokens, as a chain of the places that follow it.
#[derive(Default)]
struct Index {
    latest: HashMap<[u32; 2], u32>,
    /// For each place from 2 on, the one before it in its chain.
    earlier: Vec<Option<u32>>,
}

impl Index {
    /// The place whose past is most like the end of `tokens`, the latest of equals; and for how many tokens.
    fn find(&mut self, tokens: &[u32]) -> Option<(usize, usize)> {
        for place in self.earlier.len() + 2..=tokens.len() {
            self.earlier.push(self.latest.insert([tokens[place - 2], tokens[place - 1]], place as u32));
        }
        let chain = std::iter::successors(*self.earlier.last()?, |&place| self.earlier[place as usize - 2]);
        let alike = |place: usize| {
            let pairs = tokens[..place].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
            (place, pairs.take_while(|(a, b)| a == b).count())
        };
        chain.take(CANDIDATES).map(|place| alike(place as usize)).max_by_key(|&(place, length)| (length, place))
    }
}

impl Ngram {
    pub fn new(depth: usize) -> Ngram {
        Ngram { depth, indices: HashMap::new() }
    }
}

impl Drafter for Ngram {
    fn forecast(&self) -> Option<Vec<Class>> {
        None
    }

    fn propose(&mut self, _: &mut Decoder, jobs: &mut [Job]) -> Result<Vec<Proposal>, Error> {
        let mut known = std::mem::take(&mut self.indices);
        let propose = |job: &Job| {
            let index = self.indices.entry(job.ticket).or_insert(known.remove(&job.ticket).unwrap_or_default());
            let Some((place, length)) = index.find(&job.tokens) else { return Proposal::default() };
            Proposal {
                // A match that runs into the end is a period.
                tokens: job.tokens[place..].iter().copied().cycle().take(self.depth).collect(),
                classes: (length..length + self.depth).map(|it| Class::matched(it.min(LONGEST_MATCH))).collect(),
                ..Proposal::default()
            }
        };
        Ok(jobs.iter().map(propose).collect())
    }
}
