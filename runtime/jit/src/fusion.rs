//! Decides whether two kernels become one, and with which schedule.

use crate::notes::lock;
use crate::store::Key;
use crate::{Follower, Jit, KernelSpec, model};
use std::collections::BTreeSet;
use tilewright_cost::{Params, fusion_gain};
use tilewright_ir::{Dim, Kernel, Op};
use tilewright_passes::{Schedule, fuse_kernels, simplified};

/// No tile is made longer than this to match another's.
const LONGEST_TILE: u32 = 8192;

/// A kernel, and how it would run alone.
pub type Scheduled = (KernelSpec, Schedule);

/// The fused kernel's schedule, and its last follower's parameters.
pub(crate) type Joint = Option<(Schedule, Params)>;

/// What fusion may change in its kernels' schedules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Freedom {
    /// The second's undeclared tile sizes become the first's. The knobs are those of the kernel with the dots, or else the most warps.
    TileSizes,
    /// In kernels without dots, anything. A parameter may also be 1 or the length of an axis, so the source must check its own needs.
    All,
}

impl Jit {
    /// One kernel for both, if their tiles can be made to match and the cost model expects a gain. `same` is as in [`Follower`].
    pub fn join(
        &self,
        first: &Scheduled,
        second: &Scheduled,
        same: &[(String, String)],
        freedom: Freedom,
    ) -> Option<Scheduled> {
        let is_plain = |(kernel, _): &&Scheduled| kernel.pinned.is_empty() && kernel.bindings.placements.is_empty();
        self.hardware().target.gpu().filter(|_| [first, second].iter().all(is_plain))?;
        let kernels = [first, second].map(|(kernel, schedule)| (kernel.identity(), &kernel.hints, schedule));
        let question =
            format!("fusion {:?}", (self.hardware().processors, self.hardware().l2_bytes, kernels, same, freedom));
        let key = Key::of(&[&self.toolchain, env!("TILEWRIGHT_JIT_SOURCES"), &question]);
        let remembered = lock(&self.joints).get(&key).cloned();
        let joint =
            remembered.or_else(|| Some(self.store.as_ref()?.read(crate::choose::KIND, key)?.0)).unwrap_or_else(|| {
                let joint = self.decide_joint(first, second, same, freedom);
                self.save(crate::choose::KIND, key, &joint, &[]);
                joint
            });
        lock(&self.joints).insert(key, joint.clone());
        joint.map(|(schedule, params)| (followed(&first.0, &second.0, params, same), schedule))
    }

    fn decide_joint(
        &self,
        first: &Scheduled,
        second: &Scheduled,
        same: &[(String, String)],
        freedom: Freedom,
    ) -> Joint {
        let hardware = self.hardware();
        let [has_dots, next_has_dots] = [first, second].map(|(kernel, schedule)| multiplies(kernel, &schedule.params));
        let is_free = freedom == Freedom::All && !has_dots;
        let leads = if is_free && first.0.followers.is_empty() { choices(first) } else { vec![first.1.params.clone()] };
        let nexts = match freedom {
            _ if next_has_dots => return None,
            Freedom::All => choices(second),
            Freedom::TileSizes => vec![with_tile_sizes(second, &first.1)],
        };
        let (leads, nexts) = (specialized(&first.0, leads), specialized(&second.0, nexts));
        let prefix = Follower::prefix(first.0.followers.len() + 1);
        let pairs = leads.iter().flat_map(|lead| nexts.iter().map(move |next| (lead, next)));
        let fused = pairs
            .filter_map(|(lead, next)| Some((fuse_kernels(&lead.1, &next.1, same, &prefix).ok()?, &lead.0, &next.0)));
        // The fewer loads are left, the more values stay in registers.
        let loads = |kernel: &Kernel| kernel.ops(kernel.body).filter(|op| matches!(op, Op::Load(_))).count();
        let (_, params, own) = fused
            .min_by_key(|(kernel, lead, next)| (loads(kernel), lead.values().chain(next.values()).sum::<u32>()))?;

        let (kernel, fixed) = (followed(&first.0, &second.0, own.clone(), same), Vec::from_iter(params.clone()));
        let schedule = if is_free {
            model::rank(hardware, &kernel, &fixed, &[]).ok()?.into_iter().next()?.schedule
        } else {
            let knobs = if has_dots || first.1.warps >= second.1.warps { &first.1 } else { &second.1 };
            model::fit(hardware, &kernel, &Schedule { params: params.clone(), ..knobs.clone() }, &fixed).ok()?
        };
        let seconds = |(kernel, schedule): &Scheduled| model::estimate(hardware, kernel, schedule);
        let together = model::estimate(hardware, &kernel, &schedule)?;
        (fusion_gain(hardware.target.gpu()?, [seconds(first)?, seconds(second)?], together) > 0.0)
            .then(|| (schedule, own.clone()))
    }
}

fn followed(first: &KernelSpec, second: &KernelSpec, params: Params, same: &[(String, String)]) -> KernelSpec {
    let mut fused = first.clone();
    fused.followers.push(Follower { kernel: second.clone(), params, same: same.to_vec() });
    fused
}

fn multiplies(kernel: &KernelSpec, params: &Params) -> bool {
    kernel.specialize(params).is_ok_and(|ir| ir.ops(ir.body).any(|op| matches!(op, Op::Dot { .. })))
}

fn specialized(kernel: &KernelSpec, choices: Vec<Params>) -> Vec<(Params, Kernel)> {
    choices
        .into_iter()
        .filter_map(|params| kernel.specialize(&params).ok().map(|ir| (params, simplified(ir))))
        .collect()
}

fn with_tile_sizes((kernel, schedule): &Scheduled, first: &Schedule) -> Params {
    let undeclared = kernel.params().into_iter().filter(|(_, values)| values.is_empty());
    let taken = undeclared.filter_map(|(name, _)| first.params.get(&name).map(|&value| (name, value)));
    schedule.params.clone().into_iter().chain(taken).collect()
}

/// Every way to give each parameter its first candidate, 1, or the length of one of the kernel's axes.
fn choices((kernel, schedule): &Scheduled) -> Vec<Params> {
    let tensors = kernel.specialize(&schedule.params).map(|ir| ir.tensors).unwrap_or_default();
    let length = |dim: &Dim| if let Dim::Static(size @ 1..=LONGEST_TILE) = *dim { Some(size) } else { None };
    let lengths: BTreeSet<_> = tensors.values().flat_map(|tensor| &tensor.dims).filter_map(length).chain([1]).collect();
    kernel.params().into_iter().fold(vec![Params::new()], |all, (name, values)| {
        let values: BTreeSet<_> = lengths.iter().chain(values.first()).copied().collect();
        let with = |params: &Params, value| params.clone().into_iter().chain([(name.clone(), value)]).collect();
        all.iter().flat_map(|params| values.iter().map(|&value| with(params, value))).collect()
    })
}
