//! The order of the passes.

use crate::analysis::races::refuse_races;
use crate::canonicalize::fuse::fuse_products;
use crate::canonicalize::legalize_dots::legalize_dots;
use crate::canonicalize::pad_dots::pad_dots;
use crate::canonicalize::simplify::simplify;
use crate::canonicalize::split_f32::split_f32_dots;
use crate::context::Context;
use crate::edit::tiles;
use crate::lower::allocate::{SharedMemory, allocate_shared, block_warps, share_registers, shared_limit};
use crate::lower::assign_layouts::assign_layouts;
use crate::lower::bulk_stores::{deepen_staging, use_bulk_stores};
use crate::lower::expand_dots::expand_dots;
use crate::lower::lower_tiles::lower_tiles;
use crate::lower::order_accesses::order_accesses;
use crate::lower::overlap_launch::overlap_launch;
use crate::lower::place_waits::place_waits;
use crate::lower::share_lookups::share_lookups;
use crate::lower::skew_loops::skew_loops;
use crate::lower::split_loop::split_loop;
use crate::lower::split_roles::split_roles;
use crate::lower::stage_loads::stage_loads;
use crate::quirks::triggered;
use crate::{Gpu, Grid, Quirk, Refusal, Schedule, Target};
use tilewright_ir::{Facts, Kernel, MAX_DIM, Op, Ring, Role, Type};

type Trace<'a> = &'a mut dyn FnMut(&str, &Kernel);

/// A kernel at the tile level, with only such dots as its target takes.
#[derive(Clone, Debug)]
pub struct Prepared {
    pub kernel: Kernel,
    /// The one that was asked for, but for what the quirks override.
    pub schedule: Schedule,
    pub quirks: Vec<Quirk>,
}

/// A kernel at the scheduled level, with what launching it takes.
#[derive(Clone, Debug)]
pub struct Scheduled {
    pub kernel: Kernel,
    pub schedule: Schedule,
    /// The computing role, then the producer if there is one.
    pub roles: Vec<Role>,
    pub warps: u32,
    pub shared: SharedMemory,
    pub grid: Grid,
}

/// The passes that need neither a target nor a schedule.
pub fn simplified(mut kernel: Kernel) -> Kernel {
    simplify(&mut kernel);
    fuse_products(&mut kernel);
    kernel
}

/// The passes that every target shares.
pub fn prepare(kernel: Kernel, target: &Target, schedule: &Schedule) -> Result<Prepared, Refusal> {
    let (mut kernel, mut schedule) = (simplified(kernel), schedule.clone());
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
    let Some(gpu) = target.gpu() else { return Ok(Prepared { kernel, schedule, quirks: Vec::new() }) };
    let gpu = &*gpu.under(&schedule);
    let quirks = triggered(&kernel, gpu);
    for quirk in &quirks {
        quirk.constrain(&mut schedule);
        quirk.rewrite(&mut kernel)?;
    }
    legalize_dots(&mut kernel, gpu);
    let cx = Context::new(gpu, &schedule)?;
    adapt_dots(&mut kernel, &|a, shape| cx.best_tiling(a.elem, false, shape, a.shape[1]).is_ok());
    Ok(Prepared { kernel, schedule, quirks })
}

/// Pads dots and splits `f32` ones, where `fits` accepts what that gives: the type of the first operand, and the shape of
/// the result. Says whether it changed any.
pub fn adapt_dots(kernel: &mut Kernel, fits: &dyn Fn(&Type, &[u32]) -> bool) -> bool {
    let is_changed = pad_dots(kernel, fits) | split_f32_dots(kernel, fits);
    if is_changed {
        simplify(kernel);
    }
    is_changed
}

/// Takes a prepared kernel to the scheduled level.
pub fn schedule(prepared: &Prepared, gpu: &Gpu) -> Result<Scheduled, Refusal> {
    schedule_traced(prepared, gpu, &mut |_, _| {})
}

/// The same, and shows `trace` the name of each pass with the kernel after it.
pub fn schedule_traced(prepared: &Prepared, gpu: &Gpu, trace: Trace) -> Result<Scheduled, Refusal> {
    let gpu = &*gpu.under(&prepared.schedule);
    let cx = Context::new(gpu, &prepared.schedule)?;
    trace("prepare", &prepared.kernel);
    let (mut scheduled, _) = arrange(prepared.kernel.clone(), cx, trace)?;
    check_shared(&scheduled.shared, cx)?;
    deepen_staging(&mut scheduled.kernel, cx, shared_limit(cx) - scheduled.shared.bytes);
    scheduled.shared = allocate_shared(&mut scheduled.kernel, cx, &scheduled.roles);
    trace("allocate_shared", &scheduled.kernel);
    Ok(scheduled)
}

/// The most `stages` that fit with the rest of the schedule; 1 for a kernel that stages nothing. A skewed loop is
/// built anew for each number, so for that none is tried above the schedule's own.
pub fn most_stages(Prepared { kernel, schedule, .. }: &Prepared, gpu: &Gpu) -> Result<u32, Refusal> {
    let gpu = &*gpu.under(schedule);
    let with_stages = |stages| {
        let schedule = Schedule { stages, ..schedule.clone() };
        arrange(kernel.clone(), Context::new(gpu, &schedule)?, &mut |_, _| {})
    };
    let cx = Context { gpu, schedule };
    if !gpu.specializes_warps {
        let fits = |&stages: &u32| with_stages(stages).is_ok_and(|(it, _)| check_shared(&it.shared, cx).is_ok());
        if let Some(stages) = (2..=schedule.stages.min(Context::MAX_STAGES)).rfind(fits) {
            return Ok(stages);
        }
    } else if let Ok((Scheduled { mut kernel, roles, .. }, inner_rings)) = with_stages(2) {
        for stages in (2..=Context::MAX_STAGES).rev() {
            for &ring in &inner_rings {
                kernel.rings[ring].slots = stages;
                kernel.buffers.values_mut().filter(|b| b.ring == Some(ring)).for_each(|b| b.slots = stages);
            }
            let buffers: u64 = kernel.buffers.values().map(|b| u64::from(b.slot_bytes()) * u64::from(b.slots)).sum();
            if buffers <= shared_limit(cx).into() && check_shared(&allocate_shared(&mut kernel, cx, &roles), cx).is_ok()
            {
                return Ok(stages);
            }
        }
    }
    let (scheduled, _) = with_stages(1 + schedule.lag.min(1))?;
    check_shared(&scheduled.shared, cx).map(|()| 1)
}

/// Also returns the rings whose depth is `stages`.
fn arrange(mut kernel: Kernel, cx: Context, trace: Trace) -> Result<(Scheduled, Vec<Ring>), Refusal> {
    expand_dots(&mut kernel, cx)?;
    trace("expand_dots", &kernel);
    split_loop(&mut kernel, cx)?;
    trace("split_loop", &kernel);
    order_accesses(&mut kernel);
    trace("order_accesses", &kernel);
    let inner_rings = stage_loads(&mut kernel, cx)?;
    trace("stage_loads", &kernel);
    place_waits(&mut kernel, cx)?;
    trace("place_waits", &kernel);
    share_lookups(&mut kernel, cx);
    trace("share_lookups", &kernel);
    if !cx.gpu.specializes_warps {
        skew_loops(&mut kernel, if cx.schedule.stages > 1 { &inner_rings } else { &[] });
        trace("skew_loops", &kernel);
    }
    let busy = lower_tiles(&mut kernel, cx)?;
    trace("lower_tiles", &kernel);
    simplify(&mut kernel);
    trace("simplify", &kernel);
    let mut roles = split_roles(&mut kernel, cx)?;
    trace("split_roles", &kernel);
    overlap_launch(&mut kernel, cx, &roles)?;
    trace("overlap_launch", &kernel);
    for role in &roles {
        assign_layouts(&mut kernel, cx, role);
    }
    trace("assign_layouts", &kernel);
    use_bulk_stores(&mut kernel, cx, &roles[0]);
    trace("use_bulk_stores", &kernel);
    share_registers(&kernel, cx, &mut roles)?;
    let shared = allocate_shared(&mut kernel, cx, &roles);
    let only = kernel.regions[kernel.body].insts[0];
    kernel.insts[only].op = Op::Roles(roles.clone());

    let warps = block_warps(&roles);
    // A producer carries on into the next tile, so its block stays. Other blocks are cheap, and balance the load.
    let persistent = roles.len() > 1;
    let fitting = (cx.gpu.processor_shared_bytes / shared.bytes.max(1)).min(cx.gpu.max_warps / warps).max(1);
    let resident = match (persistent, kernel.rings.is_empty()) {
        (true, _) => cx.schedule.resident,
        (false, true) => cx.gpu.max_warps / warps,
        (false, false) => fitting,
    };
    let grid = Grid { cluster: kernel.cluster, busy, resident, persistent };
    Ok((Scheduled { kernel, schedule: cx.schedule.clone(), roles, warps, shared, grid }, inner_rings))
}

fn check_shared(shared: &SharedMemory, cx: Context) -> Result<(), Refusal> {
    let (bytes, limit) = (shared.bytes, shared_limit(cx));
    if bytes <= limit {
        return Ok(());
    }
    Err(Refusal::new(format!(
        "the schedule needs {bytes} bytes of shared memory, and a block may have {limit}: use fewer `stages` or a \
         smaller tile"
    )))
}
