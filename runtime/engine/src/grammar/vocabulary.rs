//! Compiles grammars for one model's tokens.

use super::{Grammar, compile};
use crate::{Error, Tokenizer};
use llguidance::ParserFactory;
use llguidance::earley::SlicedBiasComputer;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use rayon::prelude::{IntoParallelIterator, ParallelIterator};
use serde_json::Value;
use std::sync::Arc;

pub struct Grammars {
    factory: ParserFactory,
    /// The added tokens that give an answer its structure. No text of a grammar matches them.
    markers: Vec<(u32, String)>,
}

impl Grammars {
    /// A finished grammar allows only the `stop_tokens`.
    pub fn new(tokenizer: &Tokenizer, vocabulary: usize, stop_tokens: &[u32]) -> Result<Grammars, Error> {
        let ends: Vec<_> = stop_tokens.iter().copied().filter(|&id| (id as usize) < vocabulary).collect();
        let &end = ends.first().ok_or_else(|| Error::Input("the model has no stop token to end the answer".into()))?;
        let added = tokenizer.added_tokens().into_iter().map(|(id, token)| (id, token.content));
        let is_tag = |name: &str| name.len() > 2 && name.starts_with(['<', '[', ']']);
        let markers: Vec<_> = added
            .filter(|(id, name)| (*id as usize) < vocabulary && (tokenizer.is_special(*id) || is_tag(name)))
            .collect();
        let mut words: Vec<_> = (0..vocabulary as u32).into_par_iter().map(|id| tokenizer.bytes(id)).collect();
        for id in markers.iter().map(|it| it.0).chain(ends.iter().copied()) {
            words[id as usize] = [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{id}>").as_bytes()].concat();
        }
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, end), &words).with_eos_tokens(&ends);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let factory = ParserFactory::new(&tokens, Default::default(), &SlicedBiasComputer::general_slices());
        let mut factory = factory.map_err(|error| Error::Failed(format!("cannot index the vocabulary: {error}")))?;
        factory.quiet();
        // Those errors would quote the answer.
        factory.limits_mut().verbose_errors = false;
        Ok(Grammars { factory, markers })
    }

    /// Compiles a grammar in llguidance's dialect of Lark.
    pub fn compile(&self, lark: String) -> Result<Grammar, Error> {
        compile(&self.factory, lark).map(Grammar)
    }

    /// The terms of a Lark rule for this text, in which each marker is its token.
    pub fn spell(&self, text: &str) -> String {
        let found = self.markers.iter().filter_map(|(id, name)| Some((text.find(name)?, name.len(), id)));
        match found.min_by_key(|&(place, length, _)| (place, std::cmp::Reverse(length))) {
            Some((place, length, id)) => {
                format!("{} <[{id}]> {}", self.spell(&text[..place]), self.spell(&text[place + length..]))
            }
            None if text.is_empty() => String::new(),
            None => Value::from(text).to_string(),
        }
    }

    /// A Lark term for the texts that a regular expression matches as a whole.
    pub fn pattern(regex: &str) -> String {
        format!("/{}/", llguidance::regex_to_lark(regex, ""))
    }
}
