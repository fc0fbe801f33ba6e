//! Passes on content or reasoning, without the white space that only sets it off from a marker.

#[derive(Clone, Default)]
pub struct Prose {
    /// Trailing white space, which is dropped if only markers follow it.
    held: String,
    has_text: bool,
    follows_marker: bool,
}

impl Prose {
    pub fn push(&mut self, text: &str, out: &mut String) {
        let (body, tail) = text.split_at(text.trim_end().len());
        if !body.is_empty() {
            let all = std::mem::take(&mut self.held) + body;
            let lead = &all[..all.len() - all.trim_start().len()];
            // The first line keeps its indentation.
            let skipped = lead.rfind('\n').map_or(lead.len(), |place| place + 1);
            *out += &all[if self.follows_marker && !self.has_text { skipped } else { 0 }..];
            (self.has_text, self.follows_marker) = (true, false);
        }
        self.held += tail;
    }

    pub fn mark(&mut self) {
        self.follows_marker = true;
    }

    /// Starts another message of the same kind.
    pub fn resume(&mut self) {
        if self.has_text && self.held.is_empty() {
            self.held.push('\n');
        }
        self.mark();
    }

    pub fn finish(&mut self, out: &mut String) {
        if !self.follows_marker {
            *out += &std::mem::take(&mut self.held);
        }
    }
}
