//! Speculative decoding: a drafter guesses each sequence's next tokens, and one step of the model verifies them all.
//!
//! A wrong guess only costs time. It never changes greedy output, or the distribution of sampled output.

mod costs;
mod depth;
mod network;
mod ngram;
mod odds;

use crate::runner::Decoder;
use crate::schedule::Job;
use crate::{Error, Proposed};
pub(crate) use depth::Speculation;
use odds::Class;
use std::str::FromStr;

/// The options of speculative decoding.
#[derive(Clone, Debug)]
pub struct Drafting {
    /// `ngram`, `bundled`, or a draft network's folder or hub id.
    pub source: String,
    /// How many proposals to verify in each step. By default it adapts to their measured cost and acceptance rate.
    pub depth: Option<usize>,
    /// By default `Block`, and with batch invariance `Match`.
    pub verification: Option<Verification>,
    /// Overrides of a network's config: the number of rows in its block, and the row that proposes the first token.
    pub queries: Option<usize>,
    pub offset: Option<usize>,
}

impl Drafting {
    /// The most rows that one sequence may have in one step.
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

/// How proposals are verified when sampling. For greedy decoding, or for proposals that were not sampled, the three
/// rules are equivalent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verification {
    /// The draft proposes greedily, and a proposal is accepted if the model samples the same token. A seed gives the
    /// same text as without a draft.
    Match,
    /// The draft samples, and its proposals go through rejection sampling one by one.
    Token,
    /// The draft samples, and its proposals are tested as a block, which on average accepts at least as many.
    Block,
}

impl Verification {
    /// The rule's name in the op `verify`.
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

    /// Returns a proposal for each job. The KV cache must have all of each job's tokens but its last.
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
    /// The draft's raw output, if the request asked for it.
    pub report: Option<Proposed>,
}

/// What verification needs for proposals that were sampled.
pub(crate) struct Sampled {
    verification: Verification,
    /// For each token, its row of the draft's logits.
    pub sources: Vec<u32>,
    /// A random number for each row that may be verified.
    pub trials: Vec<f32>,
}

/// What `verify` outputs for a row that does not end its sequence's step.
const GOES_ON: u32 = -2i32 as u32;

impl Proposal {
    /// Given the ids that a sequence's rows produced, returns the number of accepted proposals, and those tokens
    /// followed by the model's own.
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
