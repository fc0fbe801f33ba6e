//! Ends a text before its first stop string, holding back what may be the start of one.

use std::sync::Arc;

pub struct Stops {
    /// None of them is empty.
    strings: Arc<[String]>,
    held: String,
}

impl Stops {
    pub fn new(strings: Arc<[String]>) -> Stops {
        Stops { strings, held: String::new() }
    }

    /// The text that can be shown now, and whether a stop string follows it.
    pub fn push(&mut self, text: &str) -> (String, bool) {
        self.held += text;
        if let Some(start) = self.strings.iter().filter_map(|stop| self.held.find(stop)).min() {
            return (std::mem::take(&mut self.held)[..start].to_owned(), true);
        }
        let mut places = self.held.char_indices().map(|(place, _)| place);
        let doubtful = places.find(|&place| self.strings.iter().any(|stop| stop.starts_with(&self.held[place..])));
        (self.held.drain(..doubtful.unwrap_or(self.held.len())).collect(), false)
    }

    /// What was held back, now that no more will come.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
