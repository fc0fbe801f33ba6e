//! Text to tokens, and tokens to text as they arrive.

use crate::files::{bad_file, read_text};
use crate::{Error, ModelFiles, template};
use std::sync::Arc;

const FILE: &str = "tokenizer.json";

#[derive(Clone)]
pub struct Tokenizer(Arc<tokenizers::Tokenizer>);

impl Tokenizer {
    pub fn load(files: &ModelFiles) -> Result<Tokenizer, Error> {
        let path = files.require(&[FILE], &template::FILES)?;
        let broken = |error| bad_file(&path, format!("not a tokenizer: {error}"));
        let mut tokenizer: tokenizers::Tokenizer = read_text(&path)?.parse().map_err(broken)?;
        // Left over from training, these would cut or pad a prompt in silence.
        tokenizer.with_padding(None).with_truncation(None).map_err(broken)?;
        Ok(Tokenizer(Arc::new(tokenizer)))
    }

    /// `None` for a folder that has none.
    pub fn find(files: &ModelFiles) -> Result<Option<Tokenizer>, Error> {
        let is_absent = matches!(files, ModelFiles::Folder(_)) && files.present(FILE).is_none();
        (!is_absent).then(|| Tokenizer::load(files)).transpose()
    }

    /// Plain text, with the special tokens that the tokenizer puts around a text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.ids(text, true)
    }

    /// The output of a chat template, which has its special tokens already.
    pub fn encode_rendered(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.ids(text, false)
    }

    fn ids(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, Error> {
        let encoding = self.0.encode_fast(text, add_special_tokens);
        Ok(encoding.map_err(|error| Error::Input(format!("cannot tokenize the prompt: {error}")))?.get_ids().to_vec())
    }

    /// Special tokens included. An id that the tokenizer lacks has no text.
    pub fn decode(&self, ids: &[u32]) -> String {
        self.0.decode(ids, false).unwrap_or_default()
    }

    /// A token's text in the middle of others, where it keeps a leading space.
    pub fn token(&self, id: u32) -> String {
        let once = self.decode(&[id]);
        self.decode(&[id, id]).strip_prefix(&once).map(str::to_owned).unwrap_or(once)
    }

    pub fn stream(&self) -> TextStream {
        TextStream { tokenizer: self.0.clone(), ids: Vec::new(), shown: String::new(), shown_ids: 0 }
    }
}

/// Turns tokens into pieces of text that end on whole characters. Special tokens give no text.
pub struct TextStream {
    tokenizer: Arc<tokenizers::Tokenizer>,
    /// The tokens of the last piece, since a token's text can depend on the one before it, and then those held back.
    ids: Vec<u32>,
    shown: String,
    shown_ids: usize,
}

impl TextStream {
    /// The text that this token completes; empty while a character is unfinished.
    pub fn push(&mut self, id: u32) -> Result<String, Error> {
        let TextStream { tokenizer, ids, shown, shown_ids } = self;
        let piece = tokenizers::step_decode_stream(tokenizer, vec![id], true, ids, shown, shown_ids);
        Ok(piece.map_err(undecodable)?.unwrap_or_default())
    }

    /// What was held back. A character that was never finished becomes U+FFFD.
    pub fn finish(self) -> Result<String, Error> {
        let text = self.tokenizer.decode(&self.ids, true).map_err(undecodable)?;
        Ok(text.strip_prefix(&self.shown).unwrap_or_default().to_owned())
    }
}

fn undecodable(error: tokenizers::Error) -> Error {
    Error::Failed(format!("cannot turn tokens into text: {error}"))
}
