//! One block's shared memory: the state of its pipelines, and what its buffers hold.

use crate::fault::{Checked, require};
use crate::{Buffer, Kernel, Pipeline, Scalar};
use cranelift_entity::SecondaryMap;
use std::collections::HashMap;
use std::ops::Range;

/// A pipeline's slots are used in *turns*: turn `t` uses slot `t % slots`. Each field counts the turns that have
/// reached that step.
#[derive(Clone, Default)]
pub(super) struct Cursors {
    pub reserved: u64,
    pub acquired: u64,
    pub committed: u64,
    pub waited: u64,
    pub released: u64,
    seen: Seen,
}

/// For a local pipeline, the turns that a barrier has shown to be full, and to be released.
#[derive(Clone, Copy, Default)]
struct Seen {
    full: u64,
    free: u64,
}

/// The accesses to a buffer outside pipelines since its partition's last `Barrier`.
#[derive(Clone, Default)]
pub(super) struct Unordered {
    pub written: bool,
    pub read: bool,
}

pub(super) struct Shared<'k> {
    kernel: &'k Kernel,
    pub pipelines: SecondaryMap<Pipeline, Cursors>,
    /// The copies that a turn expects, minus those that have completed. It can be negative, because another block's
    /// multicast may arrive before this block expects it.
    owed: HashMap<(Pipeline, u64), i64>,
    /// By buffer and turn, which is 0 outside pipelines.
    contents: HashMap<(Buffer, u64), Vec<u32>>,
    pub unordered: SecondaryMap<Buffer, Unordered>,
    /// While the warps are staggered, what the next barrier will show.
    delayed: Option<SecondaryMap<Pipeline, Seen>>,
}

impl<'k> Shared<'k> {
    pub fn new(kernel: &'k Kernel) -> Shared<'k> {
        let (owed, contents) = (HashMap::new(), HashMap::new());
        Shared { kernel, pipelines: SecondaryMap::new(), owed, contents, unordered: SecondaryMap::new(), delayed: None }
    }

    /// Each turn's slot starts full of NaN, so that unwritten elements cannot pass for data.
    pub fn contents(&mut self, buffer: Buffer, turn: u64) -> &mut Vec<u32> {
        let data = &self.kernel.buffers[buffer];
        let poison = || vec![Scalar::from(f32::NAN).cast(data.elem).word(); (data.rows * data.columns) as usize];
        self.contents.entry((buffer, turn)).or_insert_with(poison)
    }

    fn slots(&self, pipeline: Pipeline) -> u64 {
        self.kernel.pipelines[pipeline].slots.into()
    }

    pub fn is_free(&self, pipeline: Pipeline, turn: u64) -> bool {
        turn < self.pipelines[pipeline].released + self.slots(pipeline)
    }

    pub fn next_is_full(&self, pipeline: Pipeline) -> bool {
        let Cursors { waited, committed, .. } = self.pipelines[pipeline];
        waited < committed && self.owed.get(&(pipeline, waited)).is_none_or(|&owed| owed == 0)
    }

    pub fn owe(&mut self, pipeline: Pipeline, turn: u64, copies: i64) {
        *self.owed.entry((pipeline, turn)).or_default() += copies;
    }

    /// Whether the copies into all but the last `pending` committed slots have landed.
    pub fn has_landed(&self, pipeline: Pipeline, pending: u32) -> bool {
        let end = self.pipelines[pipeline].committed.saturating_sub(pending.into());
        self.owed.iter().all(|(&(other, turn), &owed)| other != pipeline || turn >= end || owed == 0)
    }

    pub fn pass_barrier(&mut self, pipeline: Pipeline, pending: Option<u32>) {
        let mut shown = SecondaryMap::<Pipeline, Seen>::new();
        self.pipelines.iter().for_each(|(other, cursors)| shown[other].free = cursors.released);
        shown[pipeline].full = pending.map_or(0, |it| self.pipelines[pipeline].committed.saturating_sub(it.into()));
        if let Some(delayed) = &mut self.delayed {
            std::mem::swap(delayed, &mut shown);
        }
        for (other, Cursors { seen, .. }) in self.pipelines.iter_mut() {
            *seen = Seen { full: seen.full.max(shown[other].full), free: seen.free.max(shown[other].free) };
        }
    }

    pub fn is_staggered(&self) -> bool {
        self.delayed.is_some()
    }

    pub fn stagger(&mut self, starts: bool) -> Checked {
        require!(starts != self.is_staggered(), "the warps would not all pass the same number of barriers");
        self.delayed = starts.then(SecondaryMap::new);
        Ok(())
    }

    /// Call before each write to a buffer. Buffers that alias it must be idle, and lose their contents.
    pub fn take_bytes(&mut self, buffer: Buffer, is_read: impl Fn(Buffer) -> bool) -> Checked {
        let buffers = &self.kernel.buffers;
        for (other, data) in buffers.iter().filter(|&(other, data)| other != buffer && data.overlaps(&buffers[buffer]))
        {
            let is_idle = match data.pipeline {
                Some(pipeline) => self.pipelines[pipeline].acquired == self.pipelines[pipeline].seen.free,
                None => !self.unordered[other].read && !is_read(other),
            };
            require!(is_idle, "{buffer} shares its bytes with {other}, which may still be in use");
            self.contents.remove(&(other, 0));
        }
        Ok(())
    }

    /// Gives the slot's number.
    pub fn acquire(&mut self, pipeline: Pipeline) -> Checked<u32> {
        let Cursors { acquired: turn, seen, .. } = self.pipelines[pipeline];
        let is_safe = !self.kernel.pipelines[pipeline].local || turn < seen.free + self.slots(pipeline);
        require!(is_safe, "no barrier has shown that all warps are done with the slot");
        self.pipelines[pipeline].acquired += 1;
        Ok((turn % self.slots(pipeline)) as u32)
    }

    /// Gives the slot's number.
    pub fn reserve(&mut self, pipeline: Pipeline) -> Checked<u32> {
        let Cursors { reserved, acquired, .. } = self.pipelines[pipeline];
        require!(acquired == 0 && !self.is_all_reserved(pipeline), "the slot may be in use");
        self.pipelines[pipeline].reserved += 1;
        Ok(reserved as u32)
    }

    pub fn is_all_reserved(&self, pipeline: Pipeline) -> bool {
        self.pipelines[pipeline].reserved == self.slots(pipeline)
    }

    pub fn commit(&mut self, pipeline: Pipeline) -> Checked {
        let cursors = &mut self.pipelines[pipeline];
        require!(cursors.committed < cursors.acquired, "no slot is held to commit");
        cursors.committed += 1;
        Ok(())
    }

    /// Gives the slot's number.
    pub fn wait(&mut self, pipeline: Pipeline) -> Checked<u32> {
        let Cursors { waited: turn, seen, .. } = self.pipelines[pipeline];
        require!(
            !self.kernel.pipelines[pipeline].local || turn < seen.full,
            "no barrier has shown that the slot is full"
        );
        self.pipelines[pipeline].waited += 1;
        Ok((turn % self.slots(pipeline)) as u32)
    }

    /// Gives the turn that has ended.
    pub fn release(&mut self, pipeline: Pipeline) -> Checked<u64> {
        let Cursors { released: turn, waited, .. } = self.pipelines[pipeline];
        require!(turn < waited, "no slot is held to release");
        self.pipelines[pipeline].released += 1;
        self.owed.remove(&(pipeline, turn));
        self.contents
            .retain(|&(buffer, held), _| (self.kernel.buffers[buffer].pipeline, held) != (Some(pipeline), turn));
        Ok(turn)
    }

    /// The turn in which the producer holds `slot`.
    pub fn filling(&self, pipeline: Pipeline, slot: i32) -> Checked<u64> {
        let Cursors { reserved, acquired, committed, .. } = self.pipelines[pipeline];
        self.turn_of(pipeline, slot, committed..if acquired == 0 { reserved } else { acquired })
    }

    /// The turn in which the consumer holds `slot`.
    pub fn draining(&self, pipeline: Pipeline, slot: i32) -> Checked<u64> {
        self.turn_of(pipeline, slot, self.pipelines[pipeline].released..self.pipelines[pipeline].waited)
    }

    fn turn_of(&self, pipeline: Pipeline, slot: i32, mut held: Range<u64>) -> Checked<u64> {
        let turn = held.find(|turn| Ok(turn % self.slots(pipeline)) == u64::try_from(slot));
        turn.ok_or_else(|| format!("slot {slot} of {pipeline} is not held"))
    }

    /// A block must not exit with a pipeline in use: copies or barrier arrivals could target freed shared memory.
    pub fn check_drained(&self) -> Checked {
        for (pipeline, cursors) in self.pipelines.iter() {
            let Cursors { reserved, acquired, committed, waited, released, .. } = *cursors;
            require!(reserved <= acquired, "a slot of {pipeline} is reserved and never acquired");
            require!(acquired == committed && waited == released, "a slot of {pipeline} is still held at the end");
            require!(committed == waited, "a slot of {pipeline} is filled but unread at the end");
        }
        require!(!self.is_staggered(), "the warps are still staggered at the end");
        require!(self.owed.is_empty(), "a peer's multicast lands in a slot that is never taken");
        Ok(())
    }
}
