//! Text to tokens, and tokens to text as they arrive.

mod rendered;
mod settings;

use crate::files::{bad_file, read_text};
use crate::text::template;
use crate::{Error, ModelFiles};
pub use rendered::Rendered;
pub(crate) use settings::{SETTINGS, Settings};
use std::sync::Arc;
use tokenizers::AddedToken;

const FILE: &str = "tokenizer.json";
/// How many preceding tokens are searched for the last complete character.
const LONGEST_CONTEXT: usize = 8;

#[derive(Clone)]
pub struct Tokenizer(Arc<tokenizers::Tokenizer>, Arc<Settings>);

impl Tokenizer {
    pub fn load(files: &ModelFiles) -> Result<Tokenizer, Error> {
        let path = files.require(&[FILE], &[settings::FILES, template::FILES].concat())?;
        let broken = |error| bad_file(&path, format!("not a tokenizer: {error}"));
        let mut tokenizer: tokenizers::Tokenizer = read_text(&path)?.parse().map_err(broken)?;
        // Padding and truncation settings left over from training would silently change a prompt.
        tokenizer.with_padding(None).with_truncation(None).map_err(broken)?;
        let settings = Settings::read(files)?;
        let missing = settings.missing_tokens(&tokenizer);
        tokenizer.add_tokens(missing).map_err(broken)?;
        Ok(Tokenizer(Arc::new(tokenizer), Arc::new(settings)))
    }

    /// The stop tokens that the tokenizer's files name, if those files are on this machine.
    pub(crate) fn stop_tokens(files: &ModelFiles) -> Result<Vec<u32>, Error> {
        if files.present(FILE).is_none() || Settings::read(files)?.ends.is_empty() {
            return Ok(Vec::new());
        }
        let Tokenizer(tokenizer, settings) = Tokenizer::load(files)?;
        Ok(settings.ends.iter().filter_map(|name| tokenizer.token_to_id(name)).collect())
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.1
    }

    pub(crate) fn added_tokens(&self) -> Vec<(u32, AddedToken)> {
        self.0.get_added_tokens_decoder().into_iter().collect()
    }

    /// Loads the tokenizer, or returns `None` for a folder that has none.
    pub fn find(files: &ModelFiles) -> Result<Option<Tokenizer>, Error> {
        let is_absent = matches!(files, ModelFiles::Folder(_)) && files.present(FILE).is_none();
        (!is_absent).then(|| Tokenizer::load(files)).transpose()
    }

    /// Encodes plain text, adding the special tokens that the tokenizer puts around a text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.ids(text, true)
    }

    /// Encodes text that has its special tokens already.
    pub fn encode_rendered(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.ids(text, false)
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, Error> {
        let encoding = self.0.encode_fast(text, add_special_tokens);
        Ok(encoding.map_err(untokenizable)?.get_ids().to_vec())
    }

    /// Decodes ids, special tokens included. An id that the tokenizer lacks has no text.
    pub fn decode(&self, ids: &[u32]) -> String {
        self.0.decode(ids, false).unwrap_or_default()
    }

    /// A token's text in the middle of others, where it keeps a leading space.
    pub fn token(&self, id: u32) -> String {
        let once = self.decode(&[id]);
        self.decode(&[id, id]).strip_prefix(&once).map(str::to_owned).unwrap_or(once)
    }

    /// The same as bytes, which need not be whole characters.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let text = self.token(id);
        let name = self.0.id_to_token(id).filter(|_| text.contains(char::REPLACEMENT_CHARACTER));
        let of_name = |name: String| match name.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')) {
            Some(digits) => u8::from_str_radix(digits, 16).ok().map(|byte| vec![byte]),
            None => name.chars().map(byte_of).collect(),
        };
        name.and_then(of_name).unwrap_or_else(|| text.into_bytes())
    }

    /// Starts an incremental decoder for the text after the tokens `before`, which decide whether it starts with a
    /// space.
    pub fn stream(&self, before: &[u32], skips_special: bool) -> TextStream {
        let text = |ids: &[u32]| self.0.decode(ids, skips_special).unwrap_or_default();
        let mut tails = (1..=before.len().min(LONGEST_CONTEXT)).map(|count| &before[before.len() - count..]);
        let is_whole = |tail: &&[u32]| !text(tail).is_empty() && !text(tail).contains(char::REPLACEMENT_CHARACTER);
        let ids = tails.find(is_whole).unwrap_or_default();
        TextStream {
            tokenizer: self.0.clone(),
            skips_special,
            ids: ids.to_vec(),
            shown: text(ids),
            shown_ids: ids.len(),
        }
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.0.id_to_token(id).is_some_and(|name| self.0.get_added_vocabulary().is_special_token(&name))
    }
}

/// Turns tokens into pieces of text that end on whole characters.
pub struct TextStream {
    tokenizer: Arc<tokenizers::Tokenizer>,
    /// Whether special tokens give no text.
    skips_special: bool,
    /// The tokens of the last piece, since a token's text can depend on the one before it, and then those held back.
    ids: Vec<u32>,
    shown: String,
    shown_ids: usize,
}

impl TextStream {
    /// The text that this token completes; empty while a character is unfinished.
    pub fn push(&mut self, id: u32) -> Result<String, Error> {
        let TextStream { tokenizer, skips_special, ids, shown, shown_ids } = self;
        let piece = tokenizers::step_decode_stream(tokenizer, vec![id], *skips_special, ids, shown, shown_ids);
        piece.map(Option::unwrap_or_default).or_else(|_| self.start_again())
    }

    /// Decodes the tokens that were held back without those before them. With byte fallback, one stray byte turns a
    /// whole run of bytes into U+FFFD, those that have been shown included.
    fn start_again(&mut self) -> Result<String, Error> {
        let held = std::mem::take(&mut self.ids).split_off(self.shown_ids);
        self.shown = self.tokenizer.decode(&held, self.skips_special).map_err(undecodable)?;
        (self.shown_ids, self.ids) = (held.len(), held);
        Ok(self.shown.clone())
    }

    /// Flushes the text that was held back. An incomplete character becomes U+FFFD.
    pub fn finish(mut self) -> Result<String, Error> {
        let text = self.tokenizer.decode(&self.ids, self.skips_special).map_err(undecodable)?;
        text.strip_prefix(&self.shown).map(str::to_owned).map_or_else(|| self.start_again(), Ok)
    }
}

/// A byte-level vocabulary spells a printable byte as itself, and the others in order from U+0100.
fn byte_of(letter: char) -> Option<u8> {
    let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..);
    match u8::try_from(letter) {
        Ok(byte) => Some(byte).filter(is_printable),
        Err(_) => (0..=u8::MAX).filter(|byte| !is_printable(byte)).nth(letter as usize - 0x100),
    }
}

fn untokenizable(error: tokenizers::Error) -> Error {
    Error::Input(format!("cannot tokenize the prompt: {error}"))
}

fn undecodable(error: tokenizers::Error) -> Error {
    Error::Failed(format!("cannot turn tokens into text: {error}"))
}
