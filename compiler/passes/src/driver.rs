//! The order of the passes.

use crate::analysis::masks::repays_splitting;
use crate::analysis::races::refuse_races;
use crate::canonicalize::chunk_dots::chunk_dots;
use crate::canonicalize::fuse::fuse_products;
use crate::canonicalize::hoist_loads::hoist_loads;
use crate::canonicalize::hoist_scales::hoist_scales;
use crate::canonicalize::legalize_dots::{legalize_dots, widen_integer_dots};
use crate::canonicalize::pad_dots::pad_dots;
use crate::canonicalize::reroll::reroll_sums;
use crate::canonicalize::simplify::simplify;
use crate::canonicalize::split_f32::split_f32_dots;
use crate::context::{Context, check_cpu_knobs};
use crate::edit::tiles;
use crate::lower::allocate::{SharedMemory, allocate_shared, check_tiles};
use crate::lower::assign_layouts::assign_layouts;
use crate::lower::defer_sums::defer_sums;
use crate::lower::expand_dots::expand_dots;
use crate::lower::lower_tiles::lower_tiles;
use crate::lower::order_accesses::order_accesses;
use crate::lower::overlap::overlap_launch;
use crate::lower::pipeline::{
    ahead::run_ahead, behind::run_behind, edges::split_edges, loads::load_ahead, order::order_steps, turns::take_turns,
    waits::place_waits,
};
use crate::lower::realign::{SourceAccess, confirm_realignment};
use crate::lower::share_lookups::share_lookups;
use crate::lower::specialize_warps::specialize_warps;
use crate::lower::split_loop::split_loop;
use crate::lower::stage_loads::stage_loads;
use crate::lower::tensor_memory::use_tensor_memory;
use crate::plan::shared_memory;
use crate::{Explanation, Gpu, Grid, KernelPlan, Planner, Quirk, Refusal, Schedule, Target};
use tilewright_ir::{Facts, Kernel, MAX_DIM, Partition, Type, View};

/// Is shown the name of each pass, with the kernel after it.
pub type Trace<'a> = &'a mut dyn FnMut(&str, &Kernel);

/// A kernel at the tile level, with only such dots as its target takes.
#[derive(Clone, Debug)]
pub struct Prepared {
    pub kernel: Kernel,
    /// The one that was asked for, but for what the quirks override.
    pub schedule: Schedule,
    pub quirks: Vec<Quirk>,
}

/// A kernel at the scheduled level, with all that a back end needs to emit and launch it.
#[derive(Clone, Debug)]
pub struct Scheduled {
    pub kernel: Kernel,
    /// The target as the schedule [uses it](Gpu::under).
    pub gpu: Gpu,
    /// The computing partition, then the producer if there is one.
    pub partitions: Vec<Partition>,
    pub warps: u32,
    /// The blocks that must fit on a multiprocessor together, which bounds their registers.
    pub least_resident: u32,
    /// Whether the next kernel may start as soon as this one has, where the launcher knows no better.
    pub launches_dependents_at_once: bool,
    pub shared: SharedMemory,
    pub grid: Grid,
    /// The accesses that the plan would realign, and whose layouts do not gain by that.
    narrow: Vec<SourceAccess>,
    pub explanation: Explanation,
}

/// Runs one pass. A debug build verifies what it leaves.
fn pass<T>(kernel: &mut Kernel, trace: Trace, name: &str, run: impl FnOnce(&mut Kernel) -> T) -> T {
    let outcome = run(kernel);
    trace(name, kernel);
    if cfg!(debug_assertions)
        && let Err(fault) = tilewright_ir::verify_between_passes(kernel)
    {
        panic!("after {name}: {fault}\n{kernel}");
    }
    outcome
}

/// The passes that need neither a target nor a schedule.
pub fn simplified(kernel: Kernel) -> Kernel {
    simplified_traced(kernel, &mut |_, _| {})
}

fn simplified_traced(mut kernel: Kernel, trace: Trace) -> Kernel {
    pass(&mut kernel, trace, "simplify", simplify);
    if pass(&mut kernel, trace, "hoist_scales", hoist_scales) {
        pass(&mut kernel, trace, "simplify", simplify);
    }
    pass(&mut kernel, trace, "fuse", fuse_products);
    if pass(&mut kernel, trace, "reroll", reroll_sums) {
        pass(&mut kernel, trace, "simplify", simplify);
    }
    kernel
}

/// The passes that every target shares.
pub fn prepare(kernel: Kernel, target: &Target, schedule: &Schedule) -> Result<Prepared, Refusal> {
    prepare_traced(kernel, target, schedule, &mut |_, _| {})
}

pub fn prepare_traced(kernel: Kernel, target: &Target, schedule: &Schedule, trace: Trace) -> Result<Prepared, Refusal> {
    let (mut kernel, mut schedule) = (simplified_traced(kernel, trace), schedule.clone());
    if let Some((inst, counts, _)) = tiles(&kernel) {
        let (facts, line) = (Facts::of(&kernel), kernel.insts[inst].line);
        let least = counts.iter().fold(1i64, |product, &count| product.saturating_mul(facts.get(count).min.max(0)));
        if least > MAX_DIM.into() {
            return Err(Refusal::at(line, format!("`tiles` has {least} iterations; the limit is {MAX_DIM}")));
        }
        if schedule.band > 1 && counts.len() < 2 {
            return Err(Refusal::at(line, "`band` must be 1 where `tiles` has only one axis"));
        }
    }
    refuse_races(&kernel)?;
    let Some(gpu) = target.gpu() else {
        pass(&mut kernel, trace, "widen_integer_dots", widen_integer_dots);
        return check_cpu_knobs(&schedule).map(|()| Prepared { kernel, schedule, quirks: Vec::new() });
    };
    let gpu = &*gpu.under(&schedule);
    let quirks = Quirk::triggered(&kernel, gpu);
    quirks.iter().for_each(|quirk| quirk.constrain(&mut schedule));
    Context::new(gpu, &schedule)?;
    legalize(&mut kernel, gpu, std::slice::from_ref(&schedule), trace);
    Ok(Prepared { kernel, schedule, quirks })
}

/// Rewrites a simplified kernel for a target. A dot is padded, or split if it is of `f32`, where a matrix instruction then
/// fits it with one of these schedules.
pub fn legalize(kernel: &mut Kernel, gpu: &Gpu, schedules: &[Schedule], trace: Trace) {
    for quirk in Quirk::triggered(kernel, gpu) {
        pass(kernel, trace, quirk.name(), |kernel| quirk.rewrite(kernel));
    }
    if pass(kernel, trace, "chunk_dots", chunk_dots) {
        pass(kernel, trace, "simplify", simplify);
    }
    if !gpu.specializes_warps {
        pass(kernel, trace, "hoist_loads", hoist_loads);
    }
    pass(kernel, trace, "legalize_dots", |kernel| legalize_dots(kernel, gpu));
    let fits = |a: &Type, shape: &[u32]| {
        let tiling =
            |schedule| Context { gpu, schedule }.tiling(a.elem.into(), [shape[0], shape[1]], a.shape[1], false);
        schedules.iter().any(|schedule| tiling(schedule).is_ok())
    };
    let is_padded = pass(kernel, trace, "pad_dots", |kernel| pad_dots(kernel, &fits));
    if pass(kernel, trace, "split_f32", |kernel| split_f32_dots(kernel, gpu, &fits)) || is_padded {
        pass(kernel, trace, "simplify", simplify);
    }
}

/// Takes a prepared kernel to the scheduled level.
pub fn schedule(prepared: &Prepared, gpu: &Gpu) -> Result<Scheduled, Refusal> {
    let gpu = &*gpu.under(&prepared.schedule);
    let planner = Planner::new(&prepared.kernel, gpu);
    let (mut plan, scheduled) = settle(&planner, prepared, gpu, false)?;
    for access in &mut plan.accesses {
        let data = &prepared.kernel.insts[access.inst];
        let is_narrow = |view: &View| scheduled.narrow.contains(&(data.line, view.tensor, data.op.writes_tensor()));
        access.mode.is_realigned &= !data.op.view().is_some_and(is_narrow);
    }
    let mut explanation = planner.explain(&plan);
    explanation.remarks.extend(scheduled.shared.remark.clone());
    Ok(Scheduled { explanation, ..scheduled })
}

/// Shows each pass of [`schedule`].
pub fn schedule_traced(prepared: &Prepared, gpu: &Gpu, trace: Trace) -> Result<(), Refusal> {
    let gpu = &*gpu.under(&prepared.schedule);
    let (plan, _) = settle(&Planner::new(&prepared.kernel, gpu), prepared, gpu, false)?;
    lower(prepared.kernel.clone(), gpu, &plan, trace).map(drop)
}

/// The most `stages`, up to the schedule's own, with which [`schedule`] accepts a kernel and leaves it enough scratch memory.
pub fn most_stages(prepared: &Prepared, gpu: &Gpu) -> Result<u32, Refusal> {
    let gpu = &*gpu.under(&prepared.schedule);
    Ok(settle(&Planner::new(&prepared.kernel, gpu), prepared, gpu, true)?.0.schedule.stages)
}

/// Plans and lowers a kernel. Its layouts may need more scratch memory than the plan foresaw, and it is then planned again.
fn settle(planner: &Planner, prepared: &Prepared, gpu: &Gpu, trims: bool) -> Result<(KernelPlan, Scheduled), Refusal> {
    let mut plan = planner.plan_from(&prepared.schedule, trims, 0)?;
    loop {
        let scheduled = lower(prepared.kernel.clone(), gpu, &plan, &mut |_, _| {})?;
        let fits = shared_memory::check(scheduled.shared.bytes, plan.shared.limit);
        let Schedule { stages, lag, .. } = plan.schedule;
        plan = if trims && stages > 1 + lag && (fits.is_err() || scheduled.shared.remark.is_some()) {
            planner.plan_from(&Schedule { stages: stages - 1, ..plan.schedule }, trims, 0)?
        } else if fits.is_err() && plan.can_unstage() {
            planner.plan_from(&plan.schedule, trims, plan.unstaged + 1)?
        } else {
            return fits.map(|()| (plan, scheduled));
        };
    }
}

/// Carries out a plan.
fn lower(mut kernel: Kernel, gpu: &Gpu, plan: &KernelPlan, trace: Trace) -> Result<Scheduled, Refusal> {
    let (cx, k) = (Context { gpu, schedule: &plan.schedule }, &mut kernel);
    let splits_edges = repays_splitting(k, gpu);
    pass(k, trace, "expand_dots", |k| expand_dots(k, plan));
    pass(k, trace, "split_loop", |k| split_loop(k, plan));
    pass(k, trace, "order_accesses", |k| order_accesses(k, plan));
    pass(k, trace, "stage_loads", |k| stage_loads(k, cx, plan));
    pass(k, trace, "run_behind", |k| run_behind(k, plan));
    pass(k, trace, "order_steps", |k| order_steps(k, cx));
    pass(k, trace, "place_waits", |k| place_waits(k, cx, plan));
    pass(k, trace, "load_ahead", |k| load_ahead(k, plan));
    pass(k, trace, "run_ahead", |k| run_ahead(k, plan));
    pass(k, trace, "share_lookups", |k| share_lookups(k, cx));
    let busy = pass(k, trace, "lower_tiles", |k| lower_tiles(k, cx));
    pass(k, trace, "simplify", simplify);
    let partitions = pass(k, trace, "specialize_warps", |k| specialize_warps(k, plan));
    if splits_edges {
        pass(k, trace, "split_edges", |k| split_edges(k, cx, &partitions[0]));
    }
    pass(k, trace, "assign_layouts", |k| partitions.iter().for_each(|partition| assign_layouts(k, cx, partition)));
    partitions.iter().try_for_each(|partition| check_tiles(k, cx, partition))?;
    pass(k, trace, "defer_sums", |k| defer_sums(k, &partitions[0]));
    pass(k, trace, "take_turns", |k| take_turns(k, cx, &partitions[0]));
    let narrow = pass(k, trace, "confirm_realignment", |k| {
        partitions.iter().flat_map(|partition| confirm_realignment(k, cx, partition)).collect()
    });
    pass(k, trace, "overlap_launch", |k| overlap_launch(k, cx, plan, &partitions));
    pass(k, trace, "use_tensor_memory", |k| use_tensor_memory(k, cx, plan, &partitions[0]))?;
    let shared = pass(k, trace, "allocate_shared", |k| allocate_shared(k, cx, plan, &partitions));

    // A producer carries on into the next tile, so its block stays. Other blocks are cheap, and balance the load.
    let (warps, persistent, least_resident) = (plan.block_warps(), partitions.len() > 1, plan.schedule.resident);
    let fitting = (gpu.processor_shared_bytes / shared.bytes.max(1)).min(gpu.max_warps / warps).max(1);
    let resident = match (persistent, kernel.pipelines.is_empty()) {
        (true, _) => least_resident,
        (false, true) => gpu.max_warps / warps,
        (false, false) => fitting,
    };
    Ok(Scheduled {
        grid: Grid { cluster: kernel.cluster, busy, resident, persistent },
        kernel,
        gpu: gpu.clone(),
        partitions,
        warps,
        least_resident,
        launches_dependents_at_once: plan.schedule.early == 1,
        shared,
        narrow,
        explanation: Explanation::default(),
    })
}
