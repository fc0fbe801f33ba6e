//! The KV cache's page allocator, with prefix caching.
//!
//! A full page is cached (*filed*) under its tokens and the *serial number* of the page before it, so matches are exact
//! and do not rely on a hash. A first page has its sequence's [`Scope`] in place of that number. An unreferenced page
//! stays cached until it is needed, and the least recently used is evicted first.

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
    /// Its key in `idle`, while it is there.
    released: u64,
}

pub(crate) struct Pages {
    pages: Vec<Page>,
    /// The unreferenced pages: those with no useful contents, and the cached ones by release time.
    empty: Vec<u32>,
    idle: BTreeMap<u64, u32>,
    /// The prefix cache: each cached page, and its serial number.
    filed: HashMap<Key, (u32, u64)>,
    clock: u64,
}

/// One sequence's pages.
#[derive(Default)]
pub(crate) struct Table {
    pub pages: Vec<u32>,
    /// How many of the pages have been found in or added to the prefix cache, and the parent of the next.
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

    /// Returns a page table with the cached pages that match the start of `tokens`.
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

    /// Adds newly filled pages to the prefix cache. The keys and values of `tokens` must have been computed.
    pub fn file(&mut self, table: &mut Table, tokens: &[u32]) {
        for (&run, &number) in tokens.as_chunks().0.iter().zip(&table.pages).skip(table.chained) {
            let (key, fresh) = ((table.parent, run), self.tick());
            // Another sequence may have cached the same tokens first.
            let (owner, serial) = *self.filed.entry(key).or_insert((number, fresh));
            if owner == number {
                self.pages[number as usize].key = Some(key);
            }
            (table.chained, table.parent) = (table.chained + 1, Parent::Serial(serial));
        }
    }

    /// Releases a sequence's pages, last first, so that no page is evicted before those that follow it.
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
