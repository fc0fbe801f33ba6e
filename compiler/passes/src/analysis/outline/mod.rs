//! All that planning needs to know of a tile-level kernel, whatever its schedule. A search plans hundreds of schedules
//! for one kernel, so this is worked out once.

mod accesses;
mod dots;
mod loops;
mod streams;

pub use accesses::{AccessSite, Codes, Misalignment, Reader, Stageable, TmaRows, stored_matrix};
pub use dots::{DotSite, Scaling, is_tf32, narrower_numbers, scaling_of, signed_scales};
pub use loops::{LoopSite, check_last_arrival, followers};
pub use streams::StreamSite;

use crate::Refusal;
use crate::analysis::dependence::Dependents;
use crate::analysis::liveness::{Peak, peak};
use crate::analysis::order::Order;
use crate::analysis::sharing::ClusterAxis;
use crate::edit::{Uses, tiles, uses, written_tensors};
use rustc_hash::FxHashSet;
use std::cell::OnceCell;
use tilewright_ir::{Few, Inst, Kernel, Op, Value};

pub struct Outline<'k> {
    pub kernel: &'k Kernel,
    pub order: Order,
    /// Every dot, every load, store or atomic, and every loop with a dot in its own body, each in the order of the text.
    pub dots: Vec<DotSite>,
    pub accesses: Vec<AccessSite>,
    pub loops: Vec<LoopSite>,
    pub streams: Vec<StreamSite>,
    /// The dots of each region that has any.
    pub dots_by_region: Vec<Few<usize>>,
    pub peak: Peak,
    uses: Uses,
    /// For each axis of `tiles`, whether neighbours along it may have each access in common.
    sharing: Vec<OnceCell<Vec<bool>>>,
    summing_loop: OnceCell<Result<Inst, Refusal>>,
    suits_clusters: OnceCell<bool>,
}

impl<'k> Outline<'k> {
    /// With `converts`, a load can be converted to another type on its way to shared memory.
    pub fn of(kernel: &'k Kernel, converts: bool) -> Outline<'k> {
        let (order, uses) = (Order::of(kernel), uses(kernel, kernel.body));
        let dots = dots::sites(kernel, &order, &uses);
        let (accesses, loops) =
            (accesses::sites(kernel, &order, &uses, &dots, converts), loops::sites(kernel, &order, &uses, &dots));
        let mut by_region: Vec<_> = (0..dots.len()).collect();
        by_region.sort_by_key(|&dot| dots[dot].region);
        let dots_by_region =
            by_region.chunk_by(|&a, &b| dots[a].region == dots[b].region).map(Few::from_slice).collect();

        // An operand goes to shared memory or is made in pieces, and a scaled product is added in strips.
        let scaled = dots.iter().filter_map(|dot| Some([kernel.insts[dot.inst].results[0], dot.scaling?.scale]));
        let staged = accesses.iter().filter_map(|access| access.stageable.as_ref().filter(|it| !it.readers.is_empty()));
        let elsewhere: FxHashSet<Value> = scaled.flatten().chain(staged.map(|load| load.tile)).collect();
        let peak = peak(kernel, &order, |value| elsewhere.contains(&value));
        let sharing = vec![OnceCell::new(); tiles(kernel).map_or(0, |(_, counts, _)| counts.len())];
        let (summing_loop, suits_clusters) = Default::default();
        Outline {
            kernel,
            streams: streams::sites(kernel, &order),
            order,
            dots,
            accesses,
            loops,
            dots_by_region,
            peak,
            uses,
            sharing,
            summing_loop,
            suits_clusters,
        }
    }

    /// Whether some loop's largest loads can run ahead.
    pub fn has_streams(&self) -> bool {
        self.streams.iter().any(|site| !site.loads.is_empty())
    }

    /// The axes of `tiles`.
    pub fn axes(&self) -> usize {
        self.sharing.len()
    }

    /// Whether neighbours along an axis of `tiles` come to an access together, and may read the same place.
    pub fn is_shared(&self, access: usize, axis: u32) -> bool {
        let all = self.sharing[axis as usize].get_or_init(|| {
            let axis = ClusterAxis::of(self.kernel, axis);
            let is_shared = |site: &AccessSite| {
                let view = self.kernel.insts[site.inst].op.view().filter(|_| site.stageable.is_some());
                axis.as_ref().zip(view).is_some_and(|(axis, view)| axis.may_share(self.kernel, site.inst, view))
            };
            self.accesses.iter().map(is_shared).collect()
        });
        all[access]
    }

    /// Whether they are sure to read the same place, with no look-up to tell.
    pub fn is_always_shared(&self, access: usize, axis: u32) -> bool {
        let (view, own) = (self.kernel.insts[self.accesses[access].inst].op.view(), ClusterAxis::of(self.kernel, axis));
        self.is_shared(access, axis) && own.zip(view).is_some_and(|(axis, view)| axis.differing(view).next().is_none())
    }

    /// The loop that split-K divides.
    pub fn summing_loop(&self) -> Result<Inst, Refusal> {
        self.summing_loop.get_or_init(|| loops::summing_loop(self)).clone()
    }

    /// A block of a cluster may have nothing to store. It then reads zeros from the tensors that the kernel writes, and
    /// must still take the same steps as the others.
    pub fn suits_clusters(&self) -> bool {
        *self.suits_clusters.get_or_init(|| {
            let dependents = self.after_rereads();
            self.order.insts.iter().all(|&inst| match self.kernel.insts[inst].op {
                Op::Atomic(..) => false,
                Op::Store(..) | Op::Dot { .. } => !dependents.control(inst),
                Op::CheckCount(_) | Op::BreakIf(_) => !dependents.reach(self.kernel, inst),
                _ => true,
            })
        })
    }

    /// What depends on a read of a tensor that the kernel writes.
    fn after_rereads(&self) -> Dependents {
        let written = written_tensors(self.kernel);
        let insts = self.accesses.iter().map(|site| &self.kernel.insts[site.inst]);
        let rereads = insts.filter(|data| data.op.view().is_some_and(|view| written.contains(&view.tensor)));
        Dependents::of(self.kernel, rereads.flat_map(|data| data.results.clone()))
    }
}
