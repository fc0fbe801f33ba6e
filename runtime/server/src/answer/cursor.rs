//! Reads a text of which more may still come. What it decides about a text holds for every continuation of it.

use serde::de::IgnoredAny;

/// The limit on how deep a call's arguments nest, in the formats that are read recursively.
pub const DEEPEST: usize = 64;
const LONGEST_NAME: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Miss {
    /// The text ends too early to tell.
    Short,
    Wrong,
}

pub type Read<T> = Result<T, Miss>;

/// The text that is left.
#[derive(Clone, Copy)]
pub struct Cursor<'a>(pub &'a str);

impl<'a> Cursor<'a> {
    /// Takes `word` and the white space before it, if they are next.
    pub fn accept(&mut self, word: &str) -> Read<bool> {
        let text = self.0.trim_start();
        match text.strip_prefix(word) {
            Some(rest) => self.0 = rest,
            None if word.starts_with(text) => return Err(Miss::Short),
            None => return Ok(false),
        }
        Ok(true)
    }

    pub fn expect(&mut self, word: &str) -> Read<()> {
        self.accept(word)?.then_some(()).ok_or(Miss::Wrong)
    }

    /// Takes all up to and with `end`, and returns what came before it.
    pub fn until(&mut self, end: &str) -> Read<&'a str> {
        let before;
        (before, self.0) = self.0.split_once(end).ok_or(Miss::Short)?;
        Ok(before)
    }

    /// Takes a short text on one line, up to any of `ends`, and trims it.
    pub fn word(&mut self, ends: &[char]) -> Read<&'a str> {
        let text = self.0.trim_start();
        match text.find(|letter| letter == '\n' || ends.contains(&letter)) {
            None if text.len() <= LONGEST_NAME => Err(Miss::Short),
            Some(length @ 1..=LONGEST_NAME) => {
                self.0 = &text[length..];
                Ok(text[..length].trim_end())
            }
            _ => Err(Miss::Wrong),
        }
    }

    /// Takes a name, and then `end`.
    pub fn name(&mut self, end: &str) -> Read<&'a str> {
        let name = self.word(&Vec::from_iter(end.chars().next()))?;
        self.expect(end).map(|()| name)
    }

    /// Takes a JSON value, and returns it as it was written.
    pub fn json(&mut self) -> Read<&'a str> {
        let text = self.0.trim_start();
        // serde_json calls a number that is cut off invalid, and not unfinished.
        let settled = text.trim_end_matches(|letter: char| letter.is_ascii_digit() || "+-.eE".contains(letter));
        let mut values = serde_json::Deserializer::from_str(settled).into_iter::<IgnoredAny>();
        values.next().ok_or(Miss::Short)?.map_err(|error| if error.is_eof() { Miss::Short } else { Miss::Wrong })?;
        let value;
        (value, self.0) = text.split_at(values.byte_offset());
        Ok(value)
    }

    pub fn json_object(&mut self) -> Read<&'a str> {
        Cursor(self.0).expect("{")?;
        self.json()
    }

    /// Reads items that have commas between them, and then takes `end`.
    pub fn list<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Read<T>) -> Read<Vec<T>> {
        let mut items = Vec::new();
        while !self.accept(end)? {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }
}
