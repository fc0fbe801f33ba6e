//! N-gram drafting (prompt lookup), which needs no weights: it finds an earlier occurrence of a sequence's last tokens,
//! and proposes what followed it.

use super::{Class, Drafter, Proposal};
use crate::runner::Decoder;
use crate::schedule::Job;
use crate::{Error, Ticket};
use std::collections::HashMap;

/// How many of the latest occurrences of the last two tokens are compared, and over how many tokens.
const CANDIDATES: usize = 64;
const LONGEST_MATCH: usize = 32;

pub struct Ngram {
    depth: usize,
    indices: HashMap<Ticket, Index>,
}

/// Maps each pair of adjacent tokens to a linked list of the positions that follow it.
#[derive(Default)]
struct Index {
    latest: HashMap<[u32; 2], u32>,
    /// For each position from 2 on, the previous position in its list.
    earlier: Vec<Option<u32>>,
}

impl Index {
    /// The position whose preceding tokens best match the end of `tokens`, and the length of the match. Ties go to the
    /// latest.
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
                // If the continuation reaches the end of the text, the text is periodic, so repeat it.
                tokens: job.tokens[place..].iter().copied().cycle().take(self.depth).collect(),
                classes: (length..length + self.depth).map(|it| Class::matched(it.min(LONGEST_MATCH))).collect(),
                ..Proposal::default()
            }
        };
        Ok(jobs.iter().map(propose).collect())
    }
}
