//! Where a paged cache keeps each position of each head.

use super::inputs::{setting, shape};
use tilewright_ops::Op;

#[derive(Clone, Copy)]
pub(super) struct Pages {
    /// The positions in a page, and the slots from the start of one page to the start of the next.
    pub size: usize,
    pitch: usize,
    heads: usize,
    is_head_major: bool,
    slots: usize,
}

impl Pages {
    pub fn of(op: &Op) -> Pages {
        let (size, heads) = (setting(op, "page").max(1), shape(op, "q")[1]);
        let is_head_major = op.setting("head_major").is_some_and(|text| text == "true");
        let pitch = setting(op, "page_pitch").max(if is_head_major { size * heads } else { size });
        Pages { size, pitch, heads, is_head_major, slots: shape(op, "keys")[0] }
    }

    /// How many pages have their whole pitch in the cache.
    pub fn count(self) -> usize {
        self.slots / self.pitch
    }

    /// The rows that the cache has, counting across its slots and heads.
    pub fn rows(self) -> usize {
        if self.is_head_major { self.slots } else { self.slots * self.heads }
    }

    /// The row of a head at a position that lies in the page `id`, if the cache has that row.
    pub fn row(self, id: i64, position: usize, head: usize) -> Option<usize> {
        let slot = usize::try_from(id).ok()? * self.pitch + position % self.size;
        let row = if self.is_head_major { slot + head * self.size } else { slot * self.heads + head };
        (row < self.rows()).then_some(row)
    }
}
