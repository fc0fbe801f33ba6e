//! Split-K's sums, and the workspace in which blocks leave their parts of them.

use crate::fault::{Checked, require};
use crate::{BinaryOp, Elem, Scalar};
use std::collections::{BTreeMap, HashMap};

/// The tiles that one block adds to the sums.
type Part = Vec<Vec<u32>>;

/// Adds up tiles in their order.
pub(super) fn total<'a>(elem: Elem, tiles: impl Iterator<Item = &'a [u32]>) -> Vec<u32> {
    let number = |word: u32| Scalar { elem, bits: word.into() };
    let add = |a: Vec<u32>, b: Vec<u32>| {
        a.iter().zip(b).map(|(&a, b)| number(a).binary(BinaryOp::Add, number(b)).word()).collect()
    };
    tiles.map(<[u32]>::to_vec).reduce(add).unwrap_or_default()
}

/// The parts that wait in each slot.
#[derive(Default)]
pub(super) struct Workspace(HashMap<i32, BTreeMap<i32, Part>>);

impl Workspace {
    /// Gives all the slot's parts in order, if this was the last.
    pub fn leave(&mut self, slot: i32, [number, parts]: [i32; 2], part: Part) -> Checked<Option<Vec<Part>>> {
        let slots = crate::workspace_slots(parts.cast_unsigned()).cast_signed();
        require!((0..slots).contains(&slot) && (0..parts).contains(&number), "the workspace has no such place");
        let waiting = self.0.entry(slot).or_default();
        require!(waiting.insert(number, part).is_none(), "part {number} of slot {slot} is left twice");
        let is_last = waiting.len() == parts as usize;
        Ok(is_last.then(|| self.0.remove(&slot)).flatten().map(|all| all.into_values().collect()))
    }

    pub fn check_empty(&self) -> Checked {
        require!(self.0.is_empty(), "a slot of the workspace lacks some of its parts at the end");
        Ok(())
    }
}
