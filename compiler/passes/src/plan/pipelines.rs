//! Puts the staged loads into pipelines, and decides how the steps of each loop overlap.

use super::dots::direct_readers;
use super::fragments::overlap_reads;
use super::shared_memory::limit;
use super::{DotPlan, Group, KernelPlan, LoopPlan, Overlap, Place, Route, Staged};
use crate::Refusal;
use crate::analysis::outline::{LoopSite, Outline, StreamSite, TmaRows};
use crate::context::Context;
use cranelift_entity::{EntityRef, PrimaryMap};
use std::ops::Range;
use tilewright_ir::{Buffer, Engine, Few, Inst, Op, Pipeline, PipelineData};

/// Loads of one region that may fill one slot together.
struct Run {
    loads: Few<usize>,
    is_deep: bool,
    last_reader: Inst,
}

pub fn group_loads(plan: &mut KernelPlan, outline: &Outline, cx: Context) {
    for site in outline
        .loops
        .iter()
        .filter(|site| cx.schedule.lag == 1 && cx.gpu.has_async_mma() && can_run_late(&plan.dots, site))
        .collect::<Few<_>>()
    {
        site.late_dots.iter().for_each(|&dot| plan.dots[dot].is_late = true);
    }
    let (order, local) = (&outline.order, !cx.gpu.specializes_warps);
    let mut runs = runs(plan, outline, cx);
    runs.sort_by_key(|run| order.owner(outline.accesses[run.loads[0]].region).map(|owner| order.span(owner).start));
    let mut is_reusing = false;
    for Run { loads, is_deep, last_reader } in runs {
        let mut clustered = false;
        for &load in &loads {
            let Route::Staged(Staged { buffer, engine: Engine::Tma { multicast }, is_halved: false, .. }) =
                &mut plan.accesses[load].route
            else {
                continue;
            };
            // Each block's share must be whole periods of the swizzle.
            *multicast = cx.schedule.cluster > 1
                && outline.accesses[load].tma == Some(TmaRows::Span)
                && plan.buffers[*buffer].rows.is_multiple_of(8 * cx.schedule.cluster)
                && outline.is_shared(load, cx.schedule.cluster_axis);
            clustered |= *multicast;
        }
        let mut group = Group { loads, pipeline: plan.pipelines.next_key(), is_deep, last_reader };
        // A producer may fill a pipeline at any time, so its bytes cannot be lent. The pipeline itself can.
        if let Some(earlier) = (!local).then(|| twin(plan, outline, &group)).flatten() {
            for (&load, &other) in group.loads.iter().zip(&earlier.loads) {
                let (theirs, own) = (plan.staged(other).buffer, plan.staged(load));
                plan.accesses[load].route = Route::Staged(Staged { buffer: theirs, ..own });
            }
            (group.pipeline, is_reusing) = (earlier.pipeline, true);
        } else {
            plan.pipelines.push(PipelineData { slots: 1, clustered, local });
            for buffer in group.loads.iter().map(|&load| plan.staged(load).buffer).collect::<Few<_>>() {
                plan.buffers[buffer].pipeline = Some(group.pipeline);
                if local {
                    plan.lifetimes[buffer.index()] = lifetime(outline, &group);
                }
            }
        }
        plan.groups.push(group);
    }
    if is_reusing {
        drop_unused_buffers(plan);
    }
}

/// Whether all of a loop's dots are asynchronous and need no barrier, and some can wait for the next step.
fn can_run_late(dots: &[DotPlan], site: &LoopSite) -> bool {
    let suits = |dot: &DotPlan| {
        dot.tiling.as_ref().is_ok_and(|tiling| !tiling.reads_codes())
            && !dot.is_scaled
            && !dot.operands.iter().any(|place| matches!(place, Place::Stored { before: None, .. }))
    };
    !site.late_dots.is_empty() && site.dots.iter().all(|&dot| suits(&dots[dot]))
}

/// The staged loads in runs. A run ends wherever its region nests other staged loads: a slot that waited for a later load could
/// never be committed while the nested pipeline was full.
fn runs(plan: &KernelPlan, outline: &Outline, cx: Context) -> Vec<Run> {
    let (order, sites) = (&outline.order, &outline.accesses);
    let staged: Vec<usize> = (0..sites.len()).filter(|&load| plan.accesses[load].staged().is_some()).collect();
    let readers = |load: usize| {
        let all = sites[load].stageable.iter().flat_map(|it| direct_readers(it, &plan.dots));
        all.filter(move |_| !plan.staged(load).is_read_back).map(|reader| reader.dot)
    };
    let last_reader = |load: usize| {
        let users = readers(load).map(|dot| plan.dots[dot].scaling.map_or(plan.dots[dot].inst, |scaling| scaling.user));
        let own =
            users.filter_map(|user| order.outwards(user).find(|&outer| order.region(outer) == sites[load].region));
        own.max_by_key(|&inst| order.span(inst).start).unwrap_or(sites[load].inst)
    };
    let mut runs = Vec::new();
    for loads in staged.chunk_by(|&a, &b| sites[a].region == sites[b].region) {
        let (owner, region) = (order.owner(sites[loads[0]].region), sites[loads[0]].region);
        let is_nested = |&load: &usize| {
            sites[load].region != region && order.outwards(sites[load].inst).any(|outer| order.region(outer) == region)
        };
        let is_loop = owner.is_some_and(|owner| matches!(outline.kernel.insts[owner].op, Op::For { .. }))
            && outline.kernel.break_of(region).is_none();
        let is_deep = (cx.gpu.specializes_warps || is_loop) && !staged.iter().any(is_nested);
        let run = |loads: Few<usize>, is_deep| {
            let last_reader = loads.iter().map(|&load| last_reader(load)).max_by_key(|&inst| order.span(inst).start)?;
            Some(Run { loads, is_deep, last_reader })
        };
        let bytes: u64 = loads.iter().map(|&load| u64::from(plan.buffers[plan.staged(load).buffer].slot_bytes())).sum();
        if bytes > limit(cx).into() {
            // They do not fit together, so a run ends wherever all its loads have been read.
            let mut end = 0;
            let overlaps = |&earlier: &usize, &next: &usize| {
                end = end.max(order.span(last_reader(earlier)).end);
                order.span(sites[next].inst).start < end
            };
            runs.extend(
                loads.chunk_by(overlaps).filter_map(|loads| run(loads.into(), is_deep && cx.gpu.specializes_warps)),
            );
        } else {
            // What only late dots read is held for longer, so it gets a pipeline of its own.
            let is_late = |load: &usize| readers(*load).map(|dot| plan.dots[dot].is_late).min() == Some(true);
            let (late, early) = loads.iter().copied().partition(|load| is_late(load) && is_loop);
            runs.extend([early, late].into_iter().filter_map(|loads| run(loads, is_deep)));
        }
    }
    runs
}

/// Where in the kernel's text a group's slots are in use. Copies that run ahead use them all through their loop.
fn lifetime(outline: &Outline, group: &Group) -> Range<u32> {
    let (order, first) = (&outline.order, &outline.accesses[group.loads[0]]);
    match order.owner(first.region).filter(|_| group.is_deep) {
        Some(owner) => order.span(owner),
        None => order.span(first.inst).start..order.span(group.last_reader).end,
    }
}

/// A group with the same buffers and engines, whose pipeline is never in use at the same place as this one's would be.
fn twin(plan: &KernelPlan, outline: &Outline, group: &Group) -> Option<Group> {
    let form = |&load: &usize| {
        let Staged { buffer, engine, is_read_back, .. } = plan.staged(load);
        let data = &plan.buffers[buffer];
        (data.elem, data.rows, data.columns, data.swizzle, engine, is_read_back, plan.accesses[load].mode.run)
    };
    let span = |group: &Group| {
        let order = &outline.order;
        let is_whole_loop = order.owner(outline.accesses[group.loads[0]].region).is_some_and(|owner| {
            outline
                .loops
                .iter()
                .any(|site| site.inst == owner && site.late_dots.iter().any(|&dot| plan.dots[dot].is_late))
        });
        lifetime(outline, &Group { is_deep: is_whole_loop, ..group.clone() })
    };
    let own = span(group);
    let is_apart = |other: &Group| span(other).end <= own.start || own.end <= span(other).start;
    let is_alike = |other: &&Group| {
        other.is_deep == group.is_deep && other.loads.iter().map(form).eq(group.loads.iter().map(form))
    };
    let is_free = |other: &&Group| plan.groups.iter().filter(|it| it.pipeline == other.pipeline).all(is_apart);
    plan.groups.iter().filter(is_alike).find(is_free).cloned()
}

/// Removes the buffers of the groups that took another's pipeline.
fn drop_unused_buffers(plan: &mut KernelPlan) {
    let (old, lifetimes) =
        (std::mem::replace(&mut plan.buffers, PrimaryMap::new()), std::mem::take(&mut plan.lifetimes));
    let mut renamed: Vec<Option<Buffer>> = vec![None; old.len()];
    let staged = plan.accesses.iter_mut().filter_map(|access| match &mut access.route {
        Route::Staged(staged) => Some(&mut staged.buffer),
        _ => None,
    });
    let places = plan.dots.iter_mut().flat_map(|dot| &mut dot.operands);
    for buffer in staged
        .chain(places.filter_map(|place| if let Place::Stored { buffer, .. } = place { Some(buffer) } else { None }))
    {
        *buffer = *renamed[buffer.index()].get_or_insert_with(|| {
            plan.lifetimes.push(lifetimes[buffer.index()].clone());
            plan.buffers.push(old[*buffer].clone())
        });
    }
}

/// Comes after the pipelines have their depths.
pub fn overlap_steps(plan: &mut KernelPlan, outline: &Outline, cx: Context) -> Result<(), Refusal> {
    let owner = |group: &Group| outline.order.owner(outline.accesses[group.loads[0]].region);
    if plan.pipelines.is_empty() && cx.schedule.stages > 1 {
        let ahead = |site: &StreamSite| LoopPlan { inst: site.inst, overlap: Overlap::LoadsAhead(site.loads.clone()) };
        plan.loops = outline.streams.iter().filter(|site| !site.loads.is_empty()).map(ahead).collect();
    } else if !cx.gpu.specializes_warps && cx.schedule.stages > 1 {
        let ahead = |group: &Group| {
            let overlap = Overlap::CopiesAhead(group.pipeline, (plan.pipelines[group.pipeline].slots - 1).max(1));
            Some(LoopPlan { inst: owner(group)?, overlap })
        };
        plan.loops = plan.groups.iter().filter(|group| group.is_deep).filter_map(ahead).collect();
    }
    if !cx.gpu.specializes_warps {
        return overlap_reads(plan, outline, cx);
    } else if cx.schedule.lag == 0 {
        return check_turns(plan, cx);
    } else if cx.schedule.stages < 2 {
        return Err(Refusal::new("`lag` holds a slot while the next is read, so it needs `stages` of 2 or more"));
    }
    let behind = |site: &LoopSite| {
        let dots = || site.dots.iter().map(|&dot| &plan.dots[dot]);
        let late: Few<Inst> = dots().filter(|dot| dot.is_late).map(|dot| dot.inst).collect();
        let pipelines: Few<Pipeline> =
            plan.groups.iter().filter(|group| owner(group) == Some(site.inst)).map(|it| it.pipeline).collect();
        // Block scales are stored to tensor memory, which must wait for the step before.
        let has_scales = |dot: &DotPlan| dot.is_scaled || dot.tiling.as_ref().is_ok_and(|it| it.reads_codes());
        let reads_pipelines =
            dots().all(|dot| !has_scales(dot) && dot.operands.iter().all(|it| matches!(it, Place::Staged { .. })));
        let overlap = match pipelines[..] {
            _ if !late.is_empty() => Overlap::DotsBehind(late),
            [pipeline] if site.only_accumulates && reads_pipelines => Overlap::ReleaseBehind(pipeline),
            _ => return None,
        };
        Some(LoopPlan { inst: site.inst, overlap })
    };
    plan.loops = outline.loops.iter().filter(|_| !plan.pipelines.is_empty()).filter_map(behind).collect();
    // A scaled dot lags from one of its strips to the next.
    if plan.loops.is_empty() && !plan.dots.iter().any(|dot| dot.is_scaled) {
        let reason = "`lag` needs a loop whose dots read staged loads and only add to their accumulators, or in which one dot \
                      feeds another";
        return Err(Refusal::of_fields(&["lag", "swap", "warps"], reason));
    }
    check_turns(plan, cx)
}

/// Refuses `pingpong` where the warpgroups have no turns to take.
fn check_turns(plan: &KernelPlan, cx: Context) -> Result<(), Refusal> {
    if cx.schedule.pingpong == 1 && !plan.can_take_turns() {
        let reason = "`pingpong` needs several warpgroups with rows of their own, and `lag` in a loop in which one dot feeds another";
        return Err(Refusal::of_fields(&["pingpong", "lag", "swap", "warps"], reason));
    }
    Ok(())
}

impl KernelPlan {
    /// Whether it could have `pingpong`.
    pub fn can_take_turns(&self) -> bool {
        let has_own_rows = self
            .dots
            .iter()
            .flat_map(|dot| &dot.tiling)
            .all(|tiling| tiling.groups[0] > 1 && tiling.groups[1] == 1 && !tiling.mma.uses_tensor_memory);
        has_own_rows && self.loops.iter().any(|it| matches!(it.overlap, Overlap::DotsBehind(_)))
    }

    pub(crate) fn staged(&self, load: usize) -> Staged {
        self.accesses[load].staged().expect("a group has only staged loads")
    }
}
