//! Divides the memory that is left for the cache among its pools.

use crate::batch::{PAGE, WINDOWS};
use crate::{Limits, Options};
use tilewright_ir::MAX_DIM;

/// Where no layer keeps every position, the full pool only names prefixes, and this many pages are enough for that.
const MOST_NAMING_PAGES: usize = 1 << 20;

/// The bytes of one page of each pool, and of one sequence's state.
#[derive(Default)]
pub(crate) struct Demand {
    pub pages: [usize; 1 + WINDOWS],
    pub state: usize,
}

impl Demand {
    pub fn bytes(&self, limits: &Limits) -> usize {
        let pools = (0..limits.pools()).map(|pool| limits.pool_pages(pool).saturating_mul(self.pages[pool]));
        pools.fold(limits.states * self.state, usize::saturating_add)
    }

    /// The pools for `room` bytes. They take more only if they must, to hold one sequence or what the user asks for.
    ///
    /// States and windows need room for each running sequence, and get twice that, so that prefixes stay cached. When
    /// memory is short, states get at most half of it, and windows three quarters of the rest.
    pub fn fit(&self, room: usize, options: &Options, limits: Limits) -> Limits {
        let (whole, chunk) = (limits.context.div_ceil(PAGE), limits.tokens.div_ceil(PAGE) + 1);
        let asked = options.kv_tokens.map(|tokens| tokens.div_ceil(PAGE));
        let least = asked.unwrap_or(options.context.unwrap_or(1).div_ceil(PAGE));
        let spare = room.saturating_sub(least.saturating_mul(self.pages[0]));
        let copies = if options.only_prompt.is_some() { 1 } else { 2 };
        let states = (spare / 2).checked_div(self.state).map_or(0, |fit| fit.clamp(1, copies * limits.sequences));

        let spare = spare.saturating_sub(states * self.state);
        let share = if self.pages[0] == 0 { spare } else { spare / 4 * 3 };
        let affordable = share / self.pages[1..].iter().sum::<usize>().max(1);
        let with = |pages: usize| {
            let mut sized = limits;
            (sized.pages, sized.states) = (pages, states);
            for pool in sized.windows.iter_mut().flatten() {
                let seen = pool.window.div_ceil(PAGE) + 1;
                let most = copies * (limits.sequences * (seen + 1) + 2 * chunk);
                pool.pages = affordable.max((seen + chunk).min(whole)).min(most).min(pages);
            }
            sized
        };
        let most = if self.pages[0] == 0 { MOST_NAMING_PAGES.max(whole) } else { MAX_DIM as usize / PAGE };
        let (mut fits, mut too_many) = (least, asked.unwrap_or((limits.sequences * whole).min(most)) + 1);
        while fits + 1 < too_many {
            let middle = fits.midpoint(too_many);
            (fits, too_many) = if self.bytes(&with(middle)) <= room { (middle, too_many) } else { (fits, middle) };
        }
        with(fits)
    }
}
