//! Hands out the pages of the KV cache, and lets sequences that start alike share them.
//!
//! A full page is filed under its tokens and the *serial number* of the page before it, so a match is exact: nothing
//! rests on a hash. A first page has its sequence's [`Scope`] in place of that number. A page that nobody holds stays
//! filed until it is needed, the longest unused first.

use crate::Ticket;
use crate::batch::PAGE;
use std::collections::{BTreeMap, HashMap};

type Key = (Parent, [u32; PAGE]);

/// Sequences share pages only within one scope.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Scope {
    pub salt: [u8; 32],
    /// For requests that share only among themselves, the first of them.
    pub owner: Option<Ticket>,
}

/// What comes before a page.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Parent {
    Start(Scope),
    Serial(u64),
}

impl Default for Parent {
    fn default() -> Parent {
        Parent::Start(Scope::default())
    }
}

#[derive(Clone, Default)]
struct Page {
    holders: usize,
    key: Option<Key>,
    /// Its place in `idle`, while it has one.
    released: u64,
}

pub(crate) struct Pages {
    pages: Vec<Page>,
    /// Held by nobody: those that hold nothing of use, and those that are filed, by when they were released.
    empty: Vec<u32>,
    idle: BTreeMap<u64, u32>,
    /// Each filed page, and its serial number.
    filed: HashMap<Key, (u32, u64)>,
    clock: u64,
}

/// One sequence's pages.
#[derive(Default)]
pub(crate) struct Table {
    pub pages: Vec<u32>,
    /// How many of them have been looked up or filed, and what comes before the next.
    chained: usize,
    parent: Parent,
}

impl Pages {
    pub fn new(count: usize) -> Pages {
        let (pages, empty) = (vec![Page::default(); count], (0..count as u32).rev().collect());
        Pages { pages, empty, idle: BTreeMap::new(), filed: HashMap::new(), clock: 0 }
    }

    pub fn available(&self) -> usize {
        self.empty.len() + self.idle.len()
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// A table of the filed pages that hold the start of `tokens`.
    pub fn share(&mut self, scope: Scope, tokens: &[u32]) -> Table {
        let mut table = Table { parent: Parent::Start(scope), ..Table::default() };
        for &run in tokens.as_chunks().0 {
            let Some(&(number, serial)) = self.filed.get(&(table.parent, run)) else { break };
            let page = &mut self.pages[number as usize];
            if page.holders == 0 {
                self.idle.remove(&page.released);
            }
            page.holders += 1;
            table.pages.push(number);
            (table.chained, table.parent) = (table.chained + 1, Parent::Serial(serial));
        }
        table
    }

    /// Makes a table long enough for `positions`, unless that would leave fewer than `spare` pages available.
    pub fn extend(&mut self, table: &mut Table, positions: usize, spare: usize) -> bool {
        let needed = positions.div_ceil(PAGE).saturating_sub(table.pages.len());
        if needed + spare > self.available() {
            return false;
        }
        for _ in 0..needed {
            let number = self.empty.pop().or_else(|| Some(self.idle.pop_first()?.1)).expect("one is available");
            let page = std::mem::replace(&mut self.pages[number as usize], Page { holders: 1, ..Page::default() });
            if let Some(key) = page.key {
                self.filed.remove(&key);
            }
            table.pages.push(number);
        }
        true
    }

    /// Files the pages that `tokens`, whose keys and values are in the cache, now fill.
    pub fn file(&mut self, table: &mut Table, tokens: &[u32]) {
        for (&run, &number) in tokens.as_chunks().0.iter().zip(&table.pages).skip(table.chained) {
            let (key, fresh) = ((table.parent, run), self.tick());
            // Another sequence may have filed the same first.
            let (owner, serial) = *self.filed.entry(key).or_insert((number, fresh));
            if owner == number {
                self.pages[number as usize].key = Some(key);
            }
            (table.chained, table.parent) = (table.chained + 1, Parent::Serial(serial));
        }
    }

    /// From the last page back, so that none is reused before those that follow it.
    pub fn release(&mut self, table: Table) {
        for number in table.pages.into_iter().rev() {
            let now = self.tick();
            let page = &mut self.pages[number as usize];
            (page.holders, page.released) = (page.holders - 1, now);
            match (page.holders, page.key) {
                (0, Some(_)) => drop(self.idle.insert(now, number)),
                (0, None) => self.empty.push(number),
                _ => {}
            }
        }
    }
}
