//! Shares out the registers between the partitions, and estimates how many a computing thread needs.

use super::buffers::copy_layout;
use super::tiling::Tiling;
use super::{Budget, DotPlan, KernelPlan, Overlap, Place, Route};
use crate::Refusal;
use crate::analysis::outline::{DotSite, Outline};
use crate::context::{Context, GROUP_WARPS};
use tilewright_ir::Engine;

/// What any thread needs beside its tiles, for addresses, counters and temporaries.
const BASE: u32 = 24;
/// The same in a loop of asynchronous instructions, and in one of synchronous ones. Decoding takes as much again, and so
/// do reductions beside synchronous ones.
const ASYNC_BASE: u32 = 32;
const SYNC_BASE: u32 = 38;
/// What reductions add beside asynchronous instructions. With `lag`, two steps' results are live.
const REDUCING: u32 = 9;
/// What a mask with two limits adds: a second limit for each row, and the ends of a third copy of the loop.
const WINDOW: u32 = 8;
/// A computing thread that has fewer than this beside its accumulators takes registers from the producer, up to `AMPLE`.
const WORKING: u32 = 56;
const AMPLE: u32 = 96;
/// With fewer than this beside its accumulators, a thread cannot run at all.
const LEAST_SPARE: u32 = 16;
/// What issuing TMA copies takes.
const LEAST_PRODUCER: u32 = 40;
/// What a producer needs to have several realigned loads in flight.
const REALIGNING: u32 = 128;
/// What it needs to look up and check the runs of a gather.
const CHECKING_RUNS: u32 = 24;
/// The assembler does not reach the hardware's limit beside `wgmma` without spilling.
const MOST_BESIDE_ASYNC: u32 = 232;
/// The fields that decide how many accumulators a thread has, and its registers.
const FIELDS: &[&str] = &["warps", "swap", "across", "resident", "lag"];

pub fn budget(plan: &mut KernelPlan, outline: &Outline, cx: Context) -> Result<(), Refusal> {
    let (warps, gpu) = (cx.schedule.warps, cx.gpu);
    if plan.pipelines.values().any(|pipeline| !pipeline.local) {
        if !warps.is_multiple_of(GROUP_WARPS) {
            let reason = format!(
                "`warps` is {warps}, but beside the warps that copy it must be a multiple of {GROUP_WARPS}. Use `mma_sync=1`"
            );
            return Err(Refusal::of_fields(&["warps"], reason));
        } else if warps + GROUP_WARPS > gpu.max_warps {
            let reason = format!(
                "`warps` is {warps}, but beside the warps that copy, {} is the most",
                gpu.max_warps - GROUP_WARPS
            );
            return Err(Refusal::of_fields(&["warps"], reason));
        }
        let by_threads =
            plan.accesses.iter().filter_map(|it| it.staged()).any(|it| !matches!(it.engine, Engine::Tma { .. }));
        let by_warps = plan.accesses.iter().any(|it| it.mode.run > 1);
        plan.producer_warps = if by_threads || by_warps { GROUP_WARPS } else { 1 };
    }
    let in_regions =
        |of: &dyn Fn(&[usize]) -> u32| outline.dots_by_region.iter().map(|dots| of(dots)).max().unwrap_or(0);
    let accumulators = in_regions(&|dots| accumulators(plan, outline, cx, dots));
    let multiplying = in_regions(&|dots| while_multiplying(plan, outline, cx, dots));
    let loads_ahead =
        plan.pipelines.is_empty() && plan.loops.iter().any(|it| matches!(it.overlap, Overlap::LoadsAhead(_)));
    let ahead = outline.streams.iter().filter(|_| loads_ahead).map(|site| site.bytes / 4).max().unwrap_or(0);
    let live = u32::try_from((outline.peak.words + ahead).div_ceil((warps * gpu.lanes).into())).unwrap_or(u32::MAX / 2);
    let (even, mut limit) = (cx.starting_registers(plan.block_warps()), cx.starting_registers(plan.block_warps()));
    if plan.producer_warps > 0 {
        let consumers = warps.div_ceil(GROUP_WARPS);
        let pool = even * (consumers + 1);
        let spare = pool.saturating_sub(producer_registers(plan, cx)) / consumers;
        let wanted = (accumulators.max(live) + AMPLE).max(multiplying + LEAST_SPARE);
        let gained = spare.min(wanted).min(gpu.thread_registers) / 8 * 8;
        if (accumulators + WORKING).max(multiplying + LEAST_SPARE) > even && gained > even {
            plan.traded_registers = Some([gained, pool - gained * consumers]);
        }
        limit = (pool.saturating_sub(LEAST_PRODUCER) / consumers).max(even).min(MOST_BESIDE_ASYNC);
    }
    // Sums that nothing else reads in their loop can lie in the accumulation registers.
    if outline.loops.iter().all(|site| site.only_accumulates) && plan.dots.iter().all(|dot| !dot.is_scaled) {
        limit += (cx.register_share(warps).saturating_sub(gpu.thread_registers))
            .min(gpu.accumulation_registers)
            .min(accumulators);
    }
    let most = plan.traded_registers.map_or(if plan.producer_warps > 0 { even } else { limit }, |[gained, _]| gained);
    if accumulators + LEAST_SPARE > most {
        let reason = format!(
            "the tile is too large for the target: its accumulators take {accumulators} of the {most} registers that each \
             thread of {warps} warps has, which leaves too few to work with"
        );
        return Err(Refusal::of_fields(FIELDS, reason));
    }
    // A producer can only give registers away, so what it lacks spills.
    let lacking = if plan.producer_warps > 0 { producer_registers(plan, cx).saturating_sub(even) } else { 0 };
    let needed = multiplying.max(live + BASE);
    plan.registers = Budget { needed: if lacking > 0 { needed.max(limit) + lacking } else { needed }, limit };
    Ok(())
}

impl KernelPlan {
    /// The warps of a block. Registers are traded between whole groups, so the producer is given one.
    pub fn block_warps(&self) -> u32 {
        let warps = self.schedule.warps;
        if self.producer_warps > 0 { warps.next_multiple_of(GROUP_WARPS) + GROUP_WARPS } else { warps }
    }
}

fn tiled<'p>(plan: &'p KernelPlan, outline: &'p Outline, dots: &'p [usize]) -> impl Iterator<Item = Tiled<'p>> {
    dots.iter().filter_map(|&dot| Some((&plan.dots[dot], plan.dots[dot].tiling.as_ref().ok()?, &outline.dots[dot])))
}

type Tiled<'p> = (&'p DotPlan, &'p Tiling, &'p DotSite);

/// A thread's part of a dot's accumulator.
fn sums(tiling: &Tiling, cx: Context) -> u32 {
    tiling.registers([tiling.shape[0] / tiling.groups[0], tiling.group_columns()], cx.gpu)
}

/// The products that a thread holds while it scales them. Those in tensor memory are loaded all at once.
fn products(tiling: &Tiling, cx: Context) -> u32 {
    let strips = tiling.registers([tiling.rows, tiling.columns], cx.gpu) * (1 + cx.schedule.lag);
    if tiling.mma.uses_tensor_memory { sums(tiling, cx) } else { strips }
}

/// A thread's part of all the accumulators that are in use while a dot runs.
fn live_sums(plan: &KernelPlan, cx: Context, site: &DotSite) -> u32 {
    site.beside.iter().filter_map(|&dot| plan.dots[dot].tiling.as_ref().ok()).map(|tiling| sums(tiling, cx)).sum()
}

/// Whether the right operand is decoded into the registers that an asynchronous instruction reads.
fn is_decoded((dot, tiling, _): Tiled) -> bool {
    tiling.swap && tiling.mma.is_async() && dot.operands[1] == Place::Registers
}

/// The registers in which one region's matrix instructions hold sums and decoded operands.
fn accumulators(plan: &KernelPlan, outline: &Outline, cx: Context, dots: &[usize]) -> u32 {
    let (mut held, mut live, mut strip) = (0, 0, 0);
    for all @ (dot, tiling, site) in tiled(plan, outline, dots) {
        // A decoded operand is made while the one before it is still being read.
        held += u32::from(is_decoded(all))
            * tiling.registers([tiling.shape[0] / tiling.groups[0], tiling.depth], cx.gpu)
            / 2;
        live = live.max(live_sums(plan, cx, site));
        strip = strip.max(u32::from(dot.is_scaled) * products(tiling, cx));
    }
    held + live + strip
}

/// All that a thread needs in a region with dots.
fn while_multiplying(plan: &KernelPlan, outline: &Outline, cx: Context, dots: &[usize]) -> u32 {
    let threads = cx.schedule.warps * cx.gpu.lanes;
    let (mut held, mut chained, mut passing, mut base) = (0, 0, 0, 0);
    for all @ (dot, tiling, site) in tiled(plan, outline, dots) {
        // An operand takes over the registers of the sums that it is made of, unless the next step's are there by then.
        let is_own = |side: usize| !(site.takes_sums[side] && tiling.mma.is_async()) || dot.is_late;
        // Codes that an instruction takes are read piece by piece, and so is a streamed weight decoded.
        let is_whole = tiling.mma.operand.blocks().is_none() && (cx.schedule.stream == 0 || tiling.mma.is_async());
        let computed = (0..2).filter(|&side| {
            is_whole
                && site.is_first_reader[side]
                && is_own(side)
                && !matches!(dot.operands[side], Place::Staged { .. })
        });
        let mut operands = computed.map(|side| site.shape[side] * site.depth / 2).sum::<u32>() / threads;
        let is_busy = u32::from(site.reduces || is_decoded(all));
        if tiling.mma.is_async() {
            // About half of a decoded operand is in registers at a time, beside the words that it comes from.
            operands += u32::from(is_decoded(all)) * site.shape[1] * site.depth * site.elem.bytes() / 8 / threads;
            let strip = products(tiling, cx);
            let extra =
                if is_decoded(all) { ASYNC_BASE } else { u32::from(site.reduces) * (REDUCING << cx.schedule.lag) };
            (passing, base) = (passing.max(u32::from(dot.is_scaled) * strip), base.max(ASYNC_BASE + extra));
        } else {
            let scaled = u32::from(dot.is_scaled) * sums(tiling, cx) * 3 / 4;
            (passing, base) = (passing.max(fragments(all, cx) + scaled), base.max(SYNC_BASE << is_busy));
        }
        // The dots of one sum run back to back, so their operands are made together.
        chained = operands + if site.continues || dot.is_late { chained } else { 0 };
        held = held.max(chained + live_sums(plan, cx, site));
    }
    // A dot without matrix instructions holds all its products at once.
    let plain = dots.iter().filter(|&&dot| plan.dots[dot].tiling.is_err()).map(|&dot| outline.dots[dot].products());
    let plain = plain.max().map_or(0, |products| products.div_ceil(threads.into()) as u32 + BASE);
    let has_window = outline.loops.iter().any(|site| site.has_window && site.dots[..] == *dots);
    (held + passing + base + u32::from(has_window) * WINDOW + in_transit(plan, outline, cx, dots)).max(plain)
}

/// The operands of synchronous instructions: a step and a half of one that is read from shared memory, or all of it with `lag`,
/// and half of any other.
fn fragments((dot, tiling, _): Tiled, cx: Context) -> u32 {
    let Some(fragments) = tiling.mma.fragments else { return 0 };
    let bits = tiling.mma.operand.bits();
    // Lanes that share no depth hold the same numbers.
    let (sharers, step) = (fragments.sharers.size, 32 * fragments.words * fragments.sharers.size / bits);
    let repeats = cx.gpu.lanes / (sharers * tiling.mma.column_step);
    let of_side = |side: usize| {
        let is_staged = matches!(dot.operands[tiling.operand_on(side)], Place::Staged { .. });
        let depth = match is_staged {
            true if cx.schedule.lag == 1 => tiling.depth,
            true => tiling.depth.min(3 * step / 2),
            false if cx.schedule.stream == 1 => tiling.depth.min(step),
            false => tiling.depth / 2,
        };
        tiling.shape[side] / tiling.groups[side] * repeats * depth * bits / 32 / cx.gpu.lanes
    };
    of_side(0) + of_side(1)
}

/// The loads that the computing threads hold on their way to shared memory or to the next step, with their addresses.
fn in_transit(plan: &KernelPlan, outline: &Outline, cx: Context, dots: &[usize]) -> u32 {
    let groups = plan.groups.iter().filter(|group| group.is_deep && !cx.gpu.specializes_warps);
    let loads = groups.flat_map(|group| &group.loads).filter(|&&load| plan.staged(load).engine == Engine::Threads);
    let bytes = loads.filter(|&&load| outline.accesses[load].region == outline.dots[dots[0]].region).map(|&load| {
        let (ty, mode) = (&outline.accesses[load].ty, plan.accesses[load].mode);
        let unit = mode.width * ty.elem.bytes();
        ty.elements() as u32 * ty.elem.bytes() * if mode.is_realigned { 2 } else { (4 / unit).max(1) }
    });
    let streamed = plan.accesses.iter().zip(&outline.accesses).filter(|(it, _)| matches!(it.route, Route::Streamed));
    let streamed = streamed.map(|(_, site)| site.ty.elements() as u32 * site.ty.elem.bytes());
    bytes.chain(streamed).sum::<u32>() * 5 / 16 / (cx.schedule.warps * cx.gpu.lanes)
}

/// Copying by threads takes an address and a flag for each of a thread's rows.
fn producer_registers(plan: &KernelPlan, cx: Context) -> u32 {
    let by_threads =
        plan.accesses.iter().filter_map(|it| it.staged()).filter(|it| !matches!(it.engine, Engine::Tma { .. }));
    let rows =
        by_threads.map(|staged| copy_layout(&plan.buffers[staged.buffer], 1, cx.gpu, plan.producer_warps).registers());
    let shifting =
        if plan.accesses.iter().any(|it| it.mode.is_realigned && it.staged().is_some()) { REALIGNING } else { 0 };
    let checking = if plan.accesses.iter().any(|it| it.mode.run > 1) { CHECKING_RUNS } else { 0 };
    (32 + checking + 3 * rows.max().unwrap_or(0) + shifting).next_multiple_of(8).max(LEAST_PRODUCER)
}
