//! Tokenizes a rendered chat, in which control tokens that the client wrote must stay plain text.

use super::{Tokenizer, untokenizable};
use crate::Error;
use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use tokenizers::normalizer::Range::Normalized;
use tokenizers::{Model, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Token};

/// The output of a chat template.
pub struct Rendered {
    pub text: String,
    /// The sorted offsets of characters that came from the client. No control token may contain one.
    pub(crate) quoted: Vec<usize>,
    pub(crate) controls: Arc<HashSet<u32>>,
}

impl Rendered {
    /// Whether the template has put this marker at the end, not counting white space.
    pub fn ends_with(&self, marker: &str) -> bool {
        let before = self.text.trim_end().strip_suffix(marker);
        before.is_some_and(|before| self.quoted_within(&(before.len()..self.text.len())).is_empty())
    }

    fn quoted_within(&self, range: &Range<usize>) -> &[usize] {
        let [start, end] = [range.start, range.end].map(|offset| self.quoted.partition_point(|&it| it < offset));
        &self.quoted[start..end]
    }
}

impl Tokenizer {
    /// Encodes the text as usual, except that a control token which the client wrote is encoded as ordinary tokens.
    pub fn encode_chat(&self, chat: &Rendered) -> Result<Vec<u32>, Error> {
        self.chat_ids(chat).map_err(untokenizable)
    }

    fn chat_ids(&self, chat: &Rendered) -> tokenizers::Result<Vec<u32>> {
        let mut pieces = self.find_added_tokens(&chat.text);
        let has_forged = added_tokens(&pieces).iter().any(|(range, id)| self.is_forged(chat, range, *id));
        if has_forged {
            pieces = self.cut_at_true_tokens(chat, added_tokens(&pieces))?;
        }
        if let Some(pre_tokenizer) = self.0.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|word| match has_forged {
            true => self.spell(chat, word.get()),
            false => self.0.get_model().tokenize(word.get()),
        })?;
        Ok(pieces.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
    }

    fn find_added_tokens(&self, text: &str) -> PreTokenizedString {
        self.0.get_added_vocabulary().extract_and_normalize(self.0.get_normalizer(), text)
    }

    /// Whether a matched control token contains a character from the client, or matches only after normalization.
    fn is_forged(&self, chat: &Rendered, range: &Range<usize>, id: u32) -> bool {
        let is_spelt = || {
            let name = &self.0.get_added_vocabulary().get_added_tokens_decoder()[&id].content;
            chat.text.get(range.clone()).is_some_and(|text| text.contains(name.trim()))
        };
        chat.controls.contains(&id) && (!chat.quoted_within(range).is_empty() || !is_spelt())
    }

    /// The normalized text, cut at the added tokens that are not forged.
    fn cut_at_true_tokens(
        &self,
        chat: &Rendered,
        mut found: Vec<(Range<usize>, u32)>,
    ) -> tokenizers::Result<PreTokenizedString> {
        // A forged token can overlap one of the template's and hide it, so mask it out and search again.
        let mut blotted = chat.text.clone().into_bytes();
        let mut blots = HashSet::new();
        loop {
            let forged = found.iter().filter(|(range, id)| self.is_forged(chat, range, *id));
            let new: Vec<_> =
                forged.flat_map(|(range, _)| chat.quoted_within(range)).filter(|&&it| blots.insert(it)).collect();
            if new.is_empty() {
                break;
            }
            for &offset in new {
                let length = chat.text[offset..].chars().next().map_or(0, char::len_utf8);
                blotted[offset..offset + length].fill(0);
            }
            found = added_tokens(&self.find_added_tokens(str::from_utf8(&blotted)?));
        }
        found.retain(|(range, id)| !self.is_forged(chat, range, *id));

        let mut pieces = PreTokenizedString::from(chat.text.as_str());
        pieces.split(|_, whole| {
            let (mut ranges, mut done) = (Vec::new(), 0);
            for (range, id) in &found {
                let token = Token::new(*id, String::new(), (0, range.len()));
                ranges.extend([(done..range.start, None), (range.clone(), Some(vec![token]))]);
                done = range.end;
            }
            ranges.push((done..chat.text.len(), None));
            let cut = |(range, tokens): (Range<usize>, Option<Vec<Token>>)| {
                Ok((whole.slice(Normalized(range)).ok_or("an added token splits a character")?, tokens))
            };
            ranges.into_iter().filter(|(range, _)| !range.is_empty()).map(cut).collect::<tokenizers::Result<Vec<_>>>()
        })?;
        if let Some(normalizer) = self.0.get_normalizer() {
            pieces.normalize(|piece| normalizer.normalize(piece))?;
        }
        Ok(pieces)
    }

    /// Tokenizes a word without control tokens. If the base vocabulary has one, it is encoded a character at a time.
    fn spell(&self, chat: &Rendered, word: &str) -> tokenizers::Result<Vec<Token>> {
        // The unknown token is special too, but it does not stand for its own name.
        let is_control = |token: &Token, text: &str| chat.controls.contains(&token.id) && text.contains(&token.value);
        let mut tokens = Vec::new();
        for token in self.0.get_model().tokenize(word)? {
            if !is_control(&token, word) {
                tokens.push(token);
                continue;
            }
            for letter in token.value.chars().map(String::from) {
                let pieces = self.0.get_model().tokenize(&letter)?;
                if pieces.iter().any(|piece| is_control(piece, &letter)) {
                    return Err(format!("the tokenizer has no way to spell {} as text", token.value).into());
                }
                tokens.extend(pieces);
            }
        }
        Ok(tokens)
    }
}

/// The range in the text and the id of each added token.
fn added_tokens(pieces: &PreTokenizedString) -> Vec<(Range<usize>, u32)> {
    let splits = pieces.get_splits(OffsetReferential::Original, OffsetType::None).into_iter();
    splits.filter_map(|(_, (start, end), tokens)| Some((start..end, tokens.as_ref()?.first()?.id))).collect()
}
