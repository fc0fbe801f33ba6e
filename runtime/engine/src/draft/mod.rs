//! Speculative decoding: a drafter guesses each sequence's next tokens, and one step of the model checks them all.
//!
//! A guess can only cost time, never change what the text would have been or, when sampling, its distribution.

mod costs;
mod depth;
mod network;
mod ngram;
mod odds;

use crate::decoder::Decoder;
use crate::job::Job;
use crate::{Error, Proposed};
pub(crate) use depth::Speculation;
use odds::Class;
use std::str::FromStr;

/// What is asked of a draft.
#[derive(Clone, Debug)]
pub struct Drafting {
    /// `ngram`, `bundled`, or a draft network's folder or hub id.
    pub source: String,
    /// How many proposals to verify in each step. By default that follows what they are seen to cost and to gain.
    pub depth: Option<usize>,
    /// By default `Block`, and with batch invariance `Match`.
    pub verification: Option<Verification>,
    /// In place of what a network's config says: the rows of its block, and the row that proposes the first token.
    pub queries: Option<usize>,
    pub offset: Option<usize>,
}

impl Drafting {
    /// Of one sequence in one step.
    pub const MOST_ROWS: usize = 64;

    pub fn new(source: &str) -> Drafting {
        Drafting { source: source.into(), depth: None, verification: None, queries: None, offset: None }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let most = Drafting::MOST_ROWS;
        for (name, value, range) in [
            ("--draft-depth", self.depth, 1..=most - 1),
            ("--draft-queries", self.queries, 1..=most),
            ("--draft-offset", self.offset, 0..=most - 1),
        ] {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                return Err(Error::Input(format!("{name} is {value}; expected {} to {}", range.start(), range.end())));
            }
        }
        Ok(())
    }
}

/// How the proposals for a sequence that samples are judged. For the likeliest tokens, or for proposals that were not
/// drawn at random, all three come to the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verification {
    /// The draft proposes its likeliest tokens, and each stands if the model draws it. A seed keeps its text.
    Match,
    /// The draft samples, and each proposal in turn is put to a rejection test.
    Token,
    /// The draft samples, and its proposals are tested together, which accepts no fewer on average.
    Block,
}

impl Verification {
    /// As the op `verify` names it.
    pub(crate) fn rule(self) -> Option<&'static str> {
        match self {
            Verification::Match => None,
            Verification::Token => Some("token"),
            Verification::Block => Some("block"),
        }
    }
}

impl FromStr for Verification {
    type Err = Error;

    fn from_str(name: &str) -> Result<Verification, Error> {
        let name = name.trim().to_ascii_lowercase();
        let all = [Verification::Match, Verification::Token, Verification::Block];
        let found = all.into_iter().find(|it| it.rule().unwrap_or("match") == name);
        found.ok_or_else(|| Error::Input(format!("--draft-verify takes block, token or match, not `{name}`")))
    }
}

trait Drafter: Send {
    /// The classes that its proposals will have, if making them takes a pass on the device.
    fn forecast(&self) -> Option<Vec<Class>>;

    /// For each job, whose last token is the only one that is not in the cache.
    fn propose(&mut self, decoder: &mut Decoder, jobs: &mut [Job]) -> Result<Vec<Proposal>, Error>;
}

/// The tokens that a drafter expects after a sequence's last.
#[derive(Default)]
pub(crate) struct Proposal {
    pub tokens: Vec<u32>,
    classes: Vec<Class>,
    /// How many of them the next step verifies.
    pub depth: usize,
    pub sampled: Option<Sampled>,
    /// If its request asks.
    pub report: Option<Proposed>,
}

/// Of tokens that were drawn at random.
pub(crate) struct Sampled {
    verification: Verification,
    /// For each token, its row of the draft's logits.
    pub sources: Vec<u32>,
    /// A random number for each row that may be verified.
    pub trials: Vec<f32>,
}

/// What `verify` gives a row at which its sequence's step does not end.
const GOES_ON: u32 = -2i32 as u32;

impl Proposal {
    /// Given the ids of a sequence's rows: how many tokens stand, and those with what the model puts after them.
    pub fn outcome(&self, ids: &[u32]) -> (usize, Vec<u32>) {
        let found = match self.sampled.as_ref().map(|sampled| sampled.verification) {
            Some(Verification::Token) => ids.iter().position(|&id| id != GOES_ON),
            Some(Verification::Block) => ids.iter().rposition(|&id| id != GOES_ON),
            _ => ids.iter().zip(&self.tokens[..self.depth]).position(|(id, token)| id != token),
        };
        let accepted = found.unwrap_or(self.depth);
        (accepted, [&self.tokens[..accepted], &ids[accepted..ids.len() - (self.depth - accepted)]].concat())
    }
}
