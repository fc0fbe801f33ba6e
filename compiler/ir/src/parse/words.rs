//! Splits the text of the IR into tokens.

use crate::fault::Checked;
use std::str::FromStr;

const PUNCTUATION: &str = "()[]{},:=<>#\n";
const SPAN: &str = "..+";

/// Names and numbers, punctuation marks, and ends of lines. Comments, from `//` on, are dropped.
pub(super) struct Words<'t> {
    words: Vec<&'t str>,
    next: usize,
}

impl<'t> Words<'t> {
    pub fn of(mut text: &'t str) -> Words<'t> {
        let mut words = Vec::new();
        loop {
            text = text.trim_start_matches([' ', '\r']);
            if text.starts_with("//") {
                text = text.trim_start_matches(|c| c != '\n');
            }
            let end = text.find(|c| c == ' ' || c == '\r' || PUNCTUATION.contains(c)).unwrap_or(text.len());
            let end = match text[..end].find(SPAN) {
                _ if text.is_empty() => return Words { words, next: 0 },
                Some(0) => SPAN.len(),
                span => span.unwrap_or(end).max(1),
            };
            words.push(&text[..end]);
            text = &text[end..];
        }
    }

    /// The line of the last word that was taken.
    pub fn line(&self) -> usize {
        1 + self.words[..self.next.saturating_sub(1)].iter().filter(|&&word| word == "\n").count()
    }

    /// The next word, which is empty at the end of the text.
    pub fn peek(&self) -> &'t str {
        self.words.get(self.next).copied().unwrap_or_default()
    }

    pub fn take(&mut self) -> Checked<&'t str> {
        let word = self.words.get(self.next).ok_or("the text ends too early")?;
        self.next += 1;
        Ok(word)
    }

    /// Takes the next word if it is this one.
    pub fn accept(&mut self, word: &str) -> bool {
        let is_next = self.peek() == word;
        self.next += usize::from(is_next);
        is_next
    }

    pub fn expect(&mut self, word: &str) -> Checked {
        let found = self.take()?;
        if found == word { Ok(()) } else { Err(format!("expected {word:?}, not {found:?}")) }
    }

    pub fn skip_blank_lines(&mut self) {
        while self.accept("\n") {}
    }

    /// A number that follows `prefix` in one word, as in `buffer3`.
    pub fn numbered<T: FromStr>(&mut self, prefix: &str) -> Checked<T> {
        let word = self.take()?;
        let number = word.strip_prefix(prefix).and_then(|digits| digits.parse().ok());
        number.ok_or_else(|| format!("expected {prefix}<number>, not {word:?}"))
    }

    pub fn number<T: FromStr>(&mut self) -> Checked<T> {
        self.numbered("")
    }

    /// A number after a keyword.
    pub fn field<T: FromStr>(&mut self, keyword: &str) -> Checked<T> {
        self.expect(keyword).and_then(|()| self.number())
    }

    /// The same, or `None` if the keyword is not next.
    pub fn optional<T: FromStr>(&mut self, keyword: &str) -> Checked<Option<T>> {
        self.accept(keyword).then(|| self.number()).transpose()
    }

    /// As in `[1, 2]`.
    pub fn numbers<T: FromStr>(&mut self) -> Checked<Vec<T>> {
        self.expect("[")?;
        let mut numbers = Vec::new();
        while !self.accept("]") {
            numbers.push(self.number()?);
            self.accept(",");
        }
        Ok(numbers)
    }

    pub fn array<const N: usize>(&mut self) -> Checked<[u32; N]> {
        self.numbers()?.try_into().map_err(|_| format!("expected {N} numbers"))
    }
}
