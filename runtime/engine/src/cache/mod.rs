//! Allocates what sequences keep between steps, and shares it among those with a common prefix.
//!
//! Every position of a sequence has a place in the *full* pool of pages. Layers with a sliding window have a pool for
//! each window, in which a sequence holds only the pages that its next token sees. Recurrent layers have a pool of
//! states, with one for each running sequence.
//!
//! A filled page of the full pool is cached under its tokens and the serial number of the page before it, so matches are
//! exact and do not rely on a hash. A first page has its sequence's [`Scope`] in place of that number. A window's page is
//! cached under the full page's serial number, and so is a *snapshot*: a copy of the state at that page's end. A prefix
//! can be shared up to a page where all three are cached.

mod pool;
mod sizes;

use crate::batch::PAGE;
use crate::{Limits, Ticket};
use pool::Pool;
pub(crate) use sizes::Demand;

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

pub(crate) struct Cache {
    full: Pool<(Parent, [u32; PAGE])>,
    windows: Vec<(usize, Pool<u64>)>,
    /// It is empty if the model has no recurrent layers.
    states: Pool<u64>,
    /// States that must be copied from one slot to another before the next step, in this order.
    pub copies: Vec<[u32; 2]>,
}

/// What one sequence holds.
#[derive(Default)]
pub(crate) struct Table {
    /// Its pages in each pool, the full one first. In a window's pool, it no longer holds those before `firsts`.
    pub pages: Vec<Vec<u32>>,
    firsts: Vec<usize>,
    pub state: Option<u32>,
    /// How many of the pages have been found in or added to the prefix cache, and the parent of the next.
    chained: usize,
    parent: Parent,
}

impl Table {
    /// The positions that it has pages for in every pool.
    pub fn room(&self) -> usize {
        self.pages.iter().map(Vec::len).min().unwrap_or(0) * PAGE
    }
}

/// How many positions of a prefix a new sequence shares, and how many it would if windows and states were cached too.
pub(crate) struct Match {
    pub shared: usize,
    pub known: usize,
}

/// The first page that the token at `position` sees.
fn first_seen(position: usize, window: usize) -> usize {
    (position + 1).saturating_sub(window) / PAGE
}

impl Cache {
    pub fn new(limits: Limits) -> Cache {
        let windows = limits.windows.iter().flatten().map(|it| (it.window, Pool::new(it.pages))).collect();
        Cache { full: Pool::new(limits.pages), windows, states: Pool::new(limits.states), copies: Vec::new() }
    }

    /// The pages that sequences hold. If a window's pool is fuller, that many of the full pool would be as full.
    pub fn pages_used(&self) -> usize {
        let scaled =
            |(_, pool): &(_, Pool<u64>)| ((pool.len() - pool.available()) * self.full.len()).div_ceil(pool.len());
        self.windows.iter().map(scaled).fold(self.full.len() - self.full.available(), usize::max)
    }

    /// Whether there is room for a snapshot beside a running sequence's state.
    pub fn keeps_snapshots(&self) -> bool {
        self.states.len() > 1
    }

    /// Returns a table with the cached pages that match the start of `tokens`.
    pub fn share(&mut self, scope: Scope, tokens: &[u32]) -> (Table, Match) {
        let (mut chain, mut parent, mut count) = (Vec::new(), Parent::Start(scope), 0);
        // For each window, the first page from which all of its pages so far are cached.
        let mut whole_from = vec![0; self.windows.len()];
        for &run in tokens.as_chunks().0 {
            let Some((number, serial)) = self.full.find(&(parent, run)) else { break };
            chain.push((number, serial));
            parent = Parent::Serial(serial);
            let mut is_whole = self.states.len() == 0 || self.states.find(&serial).is_some();
            for ((window, pool), from) in self.windows.iter().zip(&mut whole_from) {
                *from = if pool.find(&serial).is_some() { *from } else { chain.len() };
                is_whole &= *from <= first_seen(chain.len() * PAGE, *window);
            }
            count = if is_whole { chain.len() } else { count };
        }
        let found = Match { shared: count * PAGE, known: chain.len() * PAGE };
        chain.truncate(count);
        chain.iter().for_each(|&(number, _)| self.full.hold(number));
        let parent = chain.last().map_or(Parent::Start(scope), |&(_, serial)| Parent::Serial(serial));
        let mut table =
            Table { pages: vec![chain.iter().map(|it| it.0).collect()], chained: count, parent, ..Table::default() };
        for (window, pool) in &mut self.windows {
            let first = first_seen(found.shared, *window);
            let held: Vec<_> = chain[first..].iter().filter_map(|(_, serial)| Some(pool.find(serial)?.0)).collect();
            held.iter().for_each(|&number| pool.hold(number));
            table.pages.push([vec![0; first], held].concat());
            table.firsts.push(first);
        }
        (table, found)
    }

    /// Gives a table a state, pages for `all` positions in the full pool, and for `soon` in the others. It does nothing
    /// if that would leave fewer than `spare` pages available in any pool.
    pub fn extend(&mut self, table: &mut Table, [all, soon]: [usize; 2], spare: usize) -> bool {
        let needed =
            |pool: usize| if pool == 0 { all } else { soon }.div_ceil(PAGE).saturating_sub(table.pages[pool].len());
        let needed: Vec<_> = (0..table.pages.len()).map(needed).collect();
        let available =
            [self.full.available()].into_iter().chain(self.windows.iter().map(|(_, pool)| pool.available()));
        let needs_state = self.states.len() > 0 && table.state.is_none();
        if needed.iter().zip(available).any(|(needed, available)| needed + spare > available)
            || (needs_state && self.states.available() == 0)
        {
            return false;
        }
        table.pages[0].extend((0..needed[0]).map(|_| self.full.take()));
        for (index, (_, pool)) in (1..).zip(&mut self.windows) {
            table.pages[index].extend((0..needed[index]).map(|_| pool.take()));
        }
        if needs_state {
            table.state = Some(self.restore(table.parent));
        }
        true
    }

    /// Takes a state, which starts as the snapshot after `parent` if that is a page.
    fn restore(&mut self, parent: Parent) -> u32 {
        let Parent::Serial(serial) = parent else { return self.states.take() };
        let (snapshot, _) = self.states.find(&serial).expect("a prefix is shared only up to a snapshot");
        // This makes the snapshot the last to be evicted. If it is the only free state, it becomes the sequence's own.
        self.states.hold(snapshot);
        self.states.release(snapshot);
        let own = self.states.take();
        self.copies.extend((own != snapshot).then_some([snapshot, own]));
        own
    }

    /// Adds newly filled pages to the prefix cache, and lets go of those that have left a window. `tokens` are the ones
    /// that have been computed.
    pub fn advance(&mut self, table: &mut Table, tokens: &[u32]) {
        for (index, &run) in tokens.as_chunks().0.iter().enumerate().skip(table.chained) {
            // Another sequence may have cached the same tokens first.
            let serial = self.full.file((table.parent, run), table.pages[0][index]);
            for ((_, pool), pages) in self.windows.iter_mut().zip(&table.pages[1..]) {
                pool.file(serial, pages[index]);
            }
            (table.chained, table.parent) = (index + 1, Parent::Serial(serial));
        }
        for (((window, pool), pages), first) in self.windows.iter_mut().zip(&table.pages[1..]).zip(&mut table.firsts) {
            let seen = first_seen(tokens.len(), *window);
            pages[std::mem::replace(first, seen)..seen].iter().for_each(|&number| pool.release(number));
        }
    }

    /// Caches a copy of a sequence's state, if there is room. The state must be at the end of its last filled page.
    pub fn snapshot(&mut self, table: &Table) {
        let (Parent::Serial(serial), Some(own)) = (table.parent, table.state) else { return };
        if self.states.find(&serial).is_none() && self.states.available() > 0 {
            let copy = self.states.take();
            self.copies.push([own, copy]);
            self.states.file(serial, copy);
            self.states.release(copy);
        }
    }

    /// Releases a sequence's pages, last first, so that no page is evicted before those that follow it.
    pub fn release(&mut self, table: Table) {
        let Some((full, others)) = table.pages.split_first() else { return };
        full.iter().rev().for_each(|&number| self.full.release(number));
        for (((_, pool), pages), first) in self.windows.iter_mut().zip(others).zip(table.firsts) {
            pages[first..].iter().rev().for_each(|&number| pool.release(number));
        }
        table.state.into_iter().for_each(|state| self.states.release(state));
    }
}
