//! A pool of pages, or of states, that are counted by reference and may be cached (*filed*) under a key.
//!
//! An entry that nobody holds stays cached until it is needed, and the least recently used is evicted first.

use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

#[derive(Clone)]
struct Entry<K> {
    holders: usize,
    key: Option<K>,
    /// Its key in `idle`, while it is there.
    released: u64,
}

pub struct Pool<K> {
    entries: Vec<Entry<K>>,
    /// The entries that nobody holds: those with no useful contents, and the cached ones by release time.
    empty: Vec<u32>,
    idle: BTreeMap<u64, u32>,
    /// Each cached entry, and its *serial number*, which no other has ever had.
    filed: HashMap<K, (u32, u64)>,
    clock: u64,
}

impl<K: Copy + Eq + Hash> Pool<K> {
    pub fn new(count: usize) -> Pool<K> {
        let (entries, empty) =
            (vec![Entry { holders: 0, key: None, released: 0 }; count], (0..count as u32).rev().collect());
        Pool { entries, empty, idle: BTreeMap::new(), filed: HashMap::new(), clock: 0 }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn available(&self) -> usize {
        self.empty.len() + self.idle.len()
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// A cached entry, and its serial number.
    pub fn find(&self, key: &K) -> Option<(u32, u64)> {
        self.filed.get(key).copied()
    }

    pub fn hold(&mut self, number: u32) {
        let entry = &mut self.entries[number as usize];
        if entry.holders == 0 {
            self.idle.remove(&entry.released);
        }
        entry.holders += 1;
    }

    /// An entry for new contents, which the caller then holds. One must be available.
    pub fn take(&mut self) -> u32 {
        let number = self.empty.pop().or_else(|| Some(self.idle.pop_first()?.1)).expect("one is available");
        let old = std::mem::replace(&mut self.entries[number as usize], Entry { holders: 1, key: None, released: 0 });
        old.key.and_then(|key| self.filed.remove(&key));
        number
    }

    /// Caches an entry, unless another has that key already. Returns the serial number of the one that is cached.
    pub fn file(&mut self, key: K, number: u32) -> u64 {
        let fresh = self.tick();
        let (owner, serial) = *self.filed.entry(key).or_insert((number, fresh));
        if owner == number {
            self.entries[number as usize].key = Some(key);
        }
        serial
    }

    pub fn release(&mut self, number: u32) {
        let now = self.tick();
        let entry = &mut self.entries[number as usize];
        (entry.holders, entry.released) = (entry.holders - 1, now);
        match (entry.holders, entry.key) {
            (0, Some(_)) => drop(self.idle.insert(now, number)),
            (0, None) => self.empty.push(number),
            _ => {}
        }
    }
}
