//! Private-use characters that pass through a template unchanged, and so show where a client's text went.

use crate::Error;
use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

/// Unicode's planes 15 and 16.
const PRIVATE: RangeInclusive<char> = '\u{f0000}'..='\u{10ffff}';

#[derive(Clone, Debug)]
pub struct Marks {
    /// The private-use characters that already occur in the chat or the template.
    taken: Arc<HashSet<char>>,
    free: RangeInclusive<char>,
    meanings: HashMap<char, char>,
    stand_ins: HashMap<char, char>,
}

impl Marks {
    /// None of the marks will be a character of `texts`.
    pub fn avoiding<'a>(texts: impl Iterator<Item = &'a str>) -> Marks {
        let taken = texts.flat_map(str::chars).filter(|letter| PRIVATE.contains(letter)).collect();
        Marks { taken: Arc::new(taken), free: PRIVATE, meanings: HashMap::new(), stand_ins: HashMap::new() }
    }

    /// A new mark, which filters that escape text treat as they would `meaning`.
    pub fn add(&mut self, meaning: char) -> Result<char, Error> {
        let mark = self.free.find(|mark| !self.taken.contains(mark)).ok_or_else(|| {
            Error::Input("a chat may have about 131,000 texts and different private-use characters in all".into())
        })?;
        self.meanings.insert(mark, meaning);
        Ok(mark)
    }

    /// Returns the mark that replaces `letter`, which is the same on every call.
    pub fn stand_in(&mut self, letter: char) -> Result<char, Error> {
        if let Some(&mark) = self.stand_ins.get(&letter) {
            return Ok(mark);
        }
        let mark = self.add(letter)?;
        self.stand_ins.insert(letter, mark);
        Ok(mark)
    }

    pub fn meaning(&self, letter: char) -> Option<char> {
        PRIVATE.contains(&letter).then(|| self.meanings.get(&letter).copied()).flatten()
    }

    pub fn restore(&self, text: &str) -> String {
        text.chars().map(|letter| self.meaning(letter).unwrap_or(letter)).collect()
    }
}
