//! Follows one answer through its grammar, and gives the masks of the tokens that may come next.

use crate::Error;
use llguidance::Matcher;
use std::fmt;

/// A form that an answer must have. [`Grammars`](super::Grammars) makes one.
#[derive(Clone)]
pub struct Grammar(pub(super) Matcher);

impl fmt::Debug for Grammar {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Grammar")
    }
}

pub(crate) struct Guide {
    matcher: Matcher,
    /// How many of the answer's tokens the matcher has had.
    consumed: usize,
    /// A mask for each row that the last step may have drawn a token from.
    pub masks: Vec<Vec<u32>>,
}

/// A mask has a bit for each token, from the lowest bit of its first word on.
pub(crate) fn allows(mask: &[u32], id: usize) -> bool {
    mask.get(id / 32).is_some_and(|word| word >> (id % 32) & 1 == 1)
}

impl Guide {
    pub fn new(grammar: &Grammar) -> Guide {
        // A plain clone would share a lock with the other choices of the request.
        Guide { matcher: grammar.0.deep_clone(), consumed: 0, masks: Vec::new() }
    }

    /// Computes the mask after the `answer` so far, and after each of a draft's proposals up to the first that the
    /// grammar forbids. That one cannot be drawn, so the rows after it do not count. The matcher remembers any error.
    pub fn look_ahead(&mut self, answer: &[u32], proposed: &[u32], stop_tokens: &[u32]) {
        self.masks.clear();
        let _ = self.matcher.consume_tokens(&answer[self.consumed..]);
        self.consumed = answer.len();
        let mut ahead = 0;
        while let Ok(mask) = self.matcher.compute_mask_or_eos() {
            self.masks.push(mask.as_slice().to_vec());
            let next =
                proposed.get(ahead).filter(|id| allows(mask.as_slice(), **id as usize) && !stop_tokens.contains(id));
            if next.is_none_or(|&id| self.matcher.consume_token(id).is_err()) {
                break;
            }
            ahead += 1;
        }
        if ahead > 0 {
            let _ = self.matcher.rollback(ahead);
        }
    }

    /// Fails if the grammar has met one of llguidance's limits, or has no way to go on.
    pub fn check(&self) -> Result<(), Error> {
        self.matcher.get_error().map_or(Ok(()), |why| Err(super::refused(why)))
    }
}
