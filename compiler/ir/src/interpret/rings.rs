//! One block's shared memory: the state of its rings, and what its buffers hold.

use crate::fault::{Checked, require};
use crate::{Buffer, Kernel, Ring, Scalar};
use cranelift_entity::SecondaryMap;
use std::collections::HashMap;
use std::ops::Range;

/// A ring's slots are taken in *turns*: turn `t` uses slot `t % slots`. Each field counts the turns that got so far.
#[derive(Clone, Default)]
pub(super) struct Cursors {
    pub acquired: u64,
    pub committed: u64,
    pub waited: u64,
    pub released: u64,
    /// Of a local ring, the turns that a barrier has shown to be full, and to be over.
    seen_full: u64,
    seen_free: u64,
}

/// What a buffer outside rings has been through since its role's last `Barrier`.
#[derive(Clone, Default)]
pub(super) struct Unordered {
    pub written: bool,
    pub read: bool,
}

pub(super) struct Shared<'k> {
    kernel: &'k Kernel,
    pub rings: SecondaryMap<Ring, Cursors>,
    /// The copies that a turn expects, less those that have landed. A peer's share may land before it is expected.
    owed: HashMap<(Ring, u64), i64>,
    /// By buffer and turn, which is 0 outside rings.
    contents: HashMap<(Buffer, u64), Vec<u32>>,
    pub unordered: SecondaryMap<Buffer, Unordered>,
}

impl<'k> Shared<'k> {
    pub fn new(kernel: &'k Kernel) -> Shared<'k> {
        let (owed, contents) = (HashMap::new(), HashMap::new());
        Shared { kernel, rings: SecondaryMap::new(), owed, contents, unordered: SecondaryMap::new() }
    }

    /// A turn finds its slot full of NaN, so that what it did not write cannot pass for data.
    pub fn contents(&mut self, buffer: Buffer, turn: u64) -> &mut Vec<u32> {
        let data = &self.kernel.buffers[buffer];
        let poison = || vec![Scalar::from(f32::NAN).cast(data.elem).bits; (data.rows * data.columns) as usize];
        self.contents.entry((buffer, turn)).or_insert_with(poison)
    }

    fn slots(&self, ring: Ring) -> u64 {
        self.kernel.rings[ring].slots.into()
    }

    pub fn is_free(&self, ring: Ring, turn: u64) -> bool {
        turn < self.rings[ring].released + self.slots(ring)
    }

    pub fn next_is_full(&self, ring: Ring) -> bool {
        let Cursors { waited, committed, .. } = self.rings[ring];
        waited < committed && self.owed.get(&(ring, waited)).is_none_or(|&owed| owed == 0)
    }

    pub fn owe(&mut self, ring: Ring, turn: u64, copies: i64) {
        *self.owed.entry((ring, turn)).or_default() += copies;
    }

    /// Whether the copies into all but the last `pending` committed slots have landed.
    pub fn has_landed(&self, ring: Ring, pending: u32) -> bool {
        let end = self.rings[ring].committed.saturating_sub(pending.into());
        self.owed.iter().all(|(&(other, turn), &owed)| other != ring || turn >= end || owed == 0)
    }

    pub fn pass_barrier(&mut self, ring: Ring, pending: Option<u32>) {
        let cursors = &mut self.rings[ring];
        let landed = pending.map_or(0, |pending| cursors.committed.saturating_sub(pending.into()));
        cursors.seen_full = cursors.seen_full.max(landed);
        self.rings.values_mut().for_each(|cursors| cursors.seen_free = cursors.released);
    }

    /// Comes before each write to a buffer. The others in the same bytes must be out of use, and lose what they hold.
    pub fn take_bytes(&mut self, buffer: Buffer, is_read: impl Fn(Buffer) -> bool) -> Checked {
        let buffers = &self.kernel.buffers;
        for (other, data) in buffers.iter().filter(|&(other, data)| other != buffer && data.overlaps(&buffers[buffer]))
        {
            let is_idle = match data.ring {
                Some(ring) => self.rings[ring].acquired == self.rings[ring].seen_free,
                None => !self.unordered[other].read && !is_read(other),
            };
            require!(is_idle, "{buffer} shares its bytes with {other}, which may still be in use");
            self.contents.remove(&(other, 0));
        }
        Ok(())
    }

    /// Gives the slot's number.
    pub fn acquire(&mut self, ring: Ring) -> Checked<u32> {
        let Cursors { acquired: turn, seen_free, .. } = self.rings[ring];
        let is_safe = !self.kernel.rings[ring].local || turn < seen_free + self.slots(ring);
        require!(is_safe, "no barrier has shown that all warps are done with the slot");
        self.rings[ring].acquired += 1;
        Ok((turn % self.slots(ring)) as u32)
    }

    pub fn commit(&mut self, ring: Ring) -> Checked {
        let cursors = &mut self.rings[ring];
        require!(cursors.committed < cursors.acquired, "no slot is held to commit");
        cursors.committed += 1;
        Ok(())
    }

    /// Gives the slot's number.
    pub fn wait(&mut self, ring: Ring) -> Checked<u32> {
        let Cursors { waited: turn, seen_full, .. } = self.rings[ring];
        require!(!self.kernel.rings[ring].local || turn < seen_full, "no barrier has shown that the slot is full");
        self.rings[ring].waited += 1;
        Ok((turn % self.slots(ring)) as u32)
    }

    /// Gives the turn that has ended.
    pub fn release(&mut self, ring: Ring) -> Checked<u64> {
        let Cursors { released: turn, waited, .. } = self.rings[ring];
        require!(turn < waited, "no slot is held to release");
        self.rings[ring].released += 1;
        self.owed.remove(&(ring, turn));
        self.contents.retain(|&(buffer, held), _| (self.kernel.buffers[buffer].ring, held) != (Some(ring), turn));
        Ok(turn)
    }

    /// The turn in which the producer holds `slot`.
    pub fn filling(&self, ring: Ring, slot: i32) -> Checked<u64> {
        self.turn_of(ring, slot, self.rings[ring].committed..self.rings[ring].acquired)
    }

    /// The turn in which the consumer holds `slot`.
    pub fn draining(&self, ring: Ring, slot: i32) -> Checked<u64> {
        self.turn_of(ring, slot, self.rings[ring].released..self.rings[ring].waited)
    }

    fn turn_of(&self, ring: Ring, slot: i32, mut held: Range<u64>) -> Checked<u64> {
        let turn = held.find(|turn| Ok(turn % self.slots(ring)) == u64::try_from(slot));
        turn.ok_or_else(|| format!("slot {slot} of {ring} is not held"))
    }

    /// A block that ends with a ring in use would leave copies or signals on their way to memory that is gone.
    pub fn check_drained(&self) -> Checked {
        for (ring, cursors) in self.rings.iter() {
            let Cursors { acquired, committed, waited, released, .. } = *cursors;
            require!(acquired == committed && waited == released, "a slot of {ring} is still held at the end");
            require!(committed == waited, "a slot of {ring} is filled but unread at the end");
        }
        require!(self.owed.is_empty(), "a peer's multicast lands in a slot that is never taken");
        Ok(())
    }
}
