//! A first-fit allocator for a thread's scratch memory. It frees each piece when its lifetime ends.

use super::MAX_SCRATCH_BYTES;
use super::lifetimes::Time;
use tilewright_ir::Line;
use tilewright_passes::Refusal;

const CACHE_LINE: u64 = 64;

struct Piece {
    start: u64,
    end: u64,
    /// The last time at which it is in use.
    until: Time,
}

#[derive(Default)]
pub struct Scratch {
    /// In order of address.
    pieces: Vec<Piece>,
    peak: u64,
    /// The source line at which the limit was first passed.
    overflow: Option<Line>,
    pub now: Time,
    pub line: Line,
}

impl Scratch {
    /// The offset of a new piece, which stays in use at least for the current instruction.
    pub fn take(&mut self, bytes: u64) -> u64 {
        let (bytes, now) = (bytes.next_multiple_of(CACHE_LINE), self.now);
        self.pieces.retain(|piece| piece.until >= now);
        let after = |place: usize| place.checked_sub(1).map_or(0, |before| self.pieces[before].end);
        let gap = (0..self.pieces.len()).find(|&place| after(place) + bytes <= self.pieces[place].start);
        let place = gap.unwrap_or(self.pieces.len());
        let start = after(place);
        self.pieces.insert(place, Piece { start, end: start + bytes, until: now });
        self.peak = self.peak.max(start + bytes);
        if self.peak > MAX_SCRATCH_BYTES {
            self.overflow.get_or_insert(self.line);
        }
        start
    }

    /// Keeps the piece at `offset` at least until then.
    pub fn keep(&mut self, offset: u64, until: Time) {
        let piece = self.pieces.iter_mut().find(|piece| piece.start == offset).expect("the piece is in use");
        piece.until = piece.until.max(until);
    }

    /// How much memory the pieces have needed.
    pub fn bytes(&self) -> Result<u64, Refusal> {
        let Some(line) = self.overflow else { return Ok(self.peak) };
        let (needed, limit) = (self.peak.div_ceil(1 << 10), MAX_SCRATCH_BYTES >> 10);
        let reason = format!("the tiles need {needed} KiB of scratch memory on each thread; the limit is {limit} KiB");
        Err(Refusal::at(line, reason))
    }
}
