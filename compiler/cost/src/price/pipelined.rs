//! The time of a GPU kernel with synchronous dots. Its warps copy for themselves in a software pipeline, or a producer does.
//!
//! A block's step takes its arithmetic, its barriers, and whatever of memory's latency its stages do not cover. Other
//! blocks on the processor fill the gaps, up to the rates of its matrix units and its shared memory. Times are in
//! nanoseconds.

use super::Planned;
use super::plain::{self, BARRIER, LATENCY, LAUNCH, LAVISHNESS, MOST_THREADS, SHUFFLES};
use super::traffic::{in_waves, memory_bytes, overlapped};
use crate::Rates;
use crate::profile::{Access, DECODE_COST};
use tilewright_ir::Engine;
use tilewright_passes::plan::{Place, Route};
use tilewright_passes::{COPY_BYTES, Gpu};

/// A processor has this many matrix units, and a warp stays with one.
const UNITS: f64 = 4.0;
/// Operations to convert an FP8 number on its way to shared memory, beyond the one that the profile counts.
const CONVERSION_COST: f64 = 1.5;
/// Operations to write a 16-bit number to shared memory, or to read it, on its own.
const EXCHANGE_COST: f64 = 4.0;
/// From one dot's last instruction to the first of a dot that takes its sums.
const DEPENDENT_DOT: f64 = 150.0;
/// The share of a loop's reads and arithmetic that `lag` leaves beside no matrix instruction.
const OVERLAPPED: f64 = 0.1;
/// The trips to memory of a split loop's last block: its part, its count, and the others' parts.
const WORKSPACE_TRIPS: f64 = 3.0;
/// The instructions of a thread's step beside its tiles: for the loop, and for each load that it stages.
const STEP_COST: f64 = 12.0;
const COPY_COST: f64 = 8.0;
/// What staging is taken to cost a weight that is multiplied with at most about so many rows. It is a guess, from the fastest
/// libraries not doing so. Smaller loads are scales.
const STAGED_STREAM: f64 = 1.4;
const STREAMING_ROWS: f64 = 70.0;
const LEAST_STREAM: f64 = 512.0;
/// The bytes that a CDNA compute unit can have on their way from memory, which is the size of its L1.
const MOST_IN_FLIGHT: f64 = 32768.0;
/// The share of `wgmma`'s rate that `mma.sync` reaches on the same tensor cores.
const MMA_SYNC_SHARE: f64 = 0.62;

/// What a tile's dots take of one processor.
#[derive(Default)]
struct Dots {
    /// Clocks of the matrix units, and bytes read from shared memory.
    clocks: f64,
    read: f64,
    /// Operations on single elements, beyond those of the profile.
    work: f64,
    barriers: f64,
    /// The time in which a dot waits for the one that gives its operand.
    waits: f64,
}

impl Dots {
    fn of(planned: Planned, products: f64) -> Dots {
        let (mut all, lanes) =
            (Dots { work: planned.plain_products(), ..Dots::default() }, f64::from(planned.gpu.lanes));
        for (dot, plan, tiling) in planned.tiled() {
            let (mma, shape, groups) = (tiling.mma, tiling.shape, tiling.groups);
            let Some(fragments) = mma.fragments else { continue };
            let (bytes, depth) = (f64::from(mma.operand.bits()) / 8.0, f64::from(dot.k));
            // Lanes that share no depth hold the same numbers.
            let repeats = lanes / f64::from(fragments.sharers.size * mma.column_step);
            let step = f64::from(4 * fragments.words * fragments.sharers.size) / bytes;
            all.clocks +=
                dot.runs * f64::from(shape[0] * shape[1]) * (depth / step).ceil() * step * bytes / 2.0 / products;
            let is_block_scaled = mma.operand.blocks().is_some();
            for side in [0, 1] {
                let (elements, readers) =
                    (dot.runs * f64::from(shape[side]) * depth, f64::from(groups[1 - side]) * repeats);
                let is_computed = plan.operands[tiling.operand_on(side)] == Place::Registers;
                let is_streamed = is_computed && planned.plan.schedule.stream == 1;
                all.read += elements
                    * bytes
                    * readers
                    * if is_streamed {
                        0.0
                    } else if is_computed && !is_block_scaled {
                        0.25
                    } else {
                        1.0
                    };
                if is_block_scaled {
                    all.work -= elements * DECODE_COST;
                } else if is_computed {
                    all.work += elements * DECODE_COST * (readers - 1.0);
                }
            }
            // Where several warps hold parts of a row, they must exchange them, and so must a reduction along it.
            let shares_rows = groups[tiling.operand_on(1)] > 1;
            let is_exchanged =
                plan.operands[0] == Place::Registers && !is_block_scaled && (shares_rows || repeats > 1.0);
            let is_reduced = shares_rows && planned.profile.reductions >= planned.profile.steps;
            // Sums that become a right operand change threads too, by narrow accesses.
            let is_turned = plan.takes_sums[1];
            all.work += dot.runs * f64::from(u32::from(is_turned) * dot.n * dot.k * (1 + groups[0])) * EXCHANGE_COST;
            all.barriers +=
                2.0 * dot.runs * f64::from(u8::from(is_exchanged) + u8::from(is_reduced) + u8::from(is_turned));
        }
        if planned.is_chained() {
            let waiting = planned.tiled().filter(|(_, plan, _)| plan.operands.contains(&Place::Registers));
            all.waits = waiting.map(|(dot, ..)| dot.runs * DEPENDENT_DOT).sum();
        }
        let converted = planned.streamed().filter(|(_, staged)| staged.is_converted);
        all.work += converted.map(|(load, _)| load.bytes * load.runs * CONVERSION_COST).sum::<f64>();
        all
    }
}

/// What one block's share of a tile's loops takes of its processor.
struct Steps {
    /// That share, which split-K makes less than 1.
    share: f64,
    matrix: f64,
    reading: f64,
    /// Operations on single elements.
    work: f64,
    /// The time of it all, with nothing else on the processor.
    time: f64,
}

/// Whether it is an Instinct chip, whose waves have 64 lanes.
fn is_cdna(gpu: &Gpu) -> bool {
    gpu.lanes == 64
}

/// A wave of 64 takes four clocks for an instruction, so one on each unit keeps that busy.
fn work_time(gpu: &Gpu, rates: &Rates, work: f64, warps: u32) -> f64 {
    match is_cdna(gpu) {
        true => work / f64::from(gpu.lanes) / rates.clock * (UNITS / f64::from(warps)).max(1.0),
        false => plain::work_time(work, warps),
    }
}

impl Steps {
    fn of(planned @ Planned { gpu, profile, plan, .. }: Planned, rates: &Rates) -> Steps {
        let (schedule, all_steps) = (&plan.schedule, profile.steps.max(1.0));
        let dots = Dots::of(planned, rates.products * if schedule.mma_sync == 1 { MMA_SYNC_SHARE } else { 1.0 });
        let (warps, share) =
            (f64::from(schedule.warps), (all_steps / f64::from(schedule.split)).ceil() / all_steps.ceil());
        let slots =
            planned.streamed().map(|(load, staged)| f64::from(plan.buffers[staged.buffer].slot_bytes()) * load.runs);
        let (steps, written, read) = (profile.steps * share, slots.sum::<f64>() * share, dots.read * share);
        let (matrix, reading) = (dots.clocks * share / rates.clock, (read + written) / rates.shared / rates.clock);
        // On AMD, addresses, waits and reads take issue slots that matrix instructions could have.
        let each_step = warps * f64::from(gpu.lanes) * (STEP_COST + COPY_COST * planned.streamed().count() as f64);
        let issued = if gpu.deals_pairs() { 0.0 } else { steps * each_step + read / f64::from(COPY_BYTES) };
        let work = (profile.looped_work + dots.work).max(0.0) * share + issued;

        let (multiplying, others) =
            (matrix / (warps / UNITS).min(1.0), reading + work_time(gpu, rates, work, schedule.warps));
        // A warp that is alone on its unit does one thing at a time, for the most part.
        let busy = match schedule.lag == 1 && is_cdna(gpu) {
            true => multiplying.max(others) + OVERLAPPED * others,
            false => multiplying + others * if warps > UNITS { 0.25 } else { 0.5 },
        };
        let has_one_slot = planned.streamed().all(|(_, staged)| plan.buffers[staged.buffer].slots == 1);
        let in_step = if has_one_slot || schedule.pingpong == 1 { 2.0 } else { f64::from(plan.producer_warps == 0) };
        let barriers = dots.barriers + steps * in_step;
        let busy = busy + dots.waits + barriers * BARRIER + profile.reductions * SHUFFLES;
        // What passes through registers is only one step ahead.
        let by_threads = planned.streamed().any(|(_, staged)| staged.engine == Engine::Threads);
        let time = match schedule.stages {
            1 => busy + steps * LATENCY + written / rates.processor,
            stages => overlapped(&[busy, steps * LATENCY / if by_threads { 1.0 } else { f64::from(stages - 1) }]),
        };
        Steps { share, matrix, reading, work, time }
    }
}

/// The bytes that a tile moves between its processor and the L2.
fn moved_bytes(Planned { gpu, profile, plan, .. }: Planned) -> f64 {
    let line = if is_cdna(gpu) { 128.0 } else { 64.0 };
    let moved: f64 = profile.accesses.iter().map(|it| it.moved() * (line / it.row_bytes).clamp(1.0, 2.0)).sum();
    // Each warp loads an unstaged operand for itself, in pieces that are smaller than a sector.
    let unstaged =
        profile.loads().filter(|load| load.feeds_dot && matches!(plan.accesses[load.number].route, Route::Direct));
    moved + unstaged.map(|load| load.moved() * f64::from(plan.schedule.warps)).sum::<f64>()
}

/// Whether a weight goes through shared memory though it is multiplied with few rows, on a target that could stream it.
fn could_stream(planned @ Planned { gpu, profile, plan, .. }: Planned) -> bool {
    let rows = planned.tiled().map(|(dot, ..)| f64::from(dot.m)).fold(0.0, f64::max);
    let suits =
        |load: &Access| load.is_weight && load.bytes >= LEAST_STREAM && profile.uses(load) * rows <= STREAMING_ROWS;
    !gpu.deals_pairs() && plan.schedule.stream == 0 && planned.streamed().any(|(load, _)| suits(load))
}

pub fn time(planned @ Planned { chip, gpu, profile, plan }: Planned) -> f64 {
    let (schedule, rates) = (&plan.schedule, Rates::of(chip.target));
    let threads = f64::from(schedule.warps * gpu.lanes);
    let fitting = f64::from(gpu.processor_shared_bytes / (plan.shared.needed + gpu.reserved_shared_bytes).max(1));
    let taken =
        (f64::from(plan.registers.needed) * LAVISHNESS).min(gpu.thread_registers.max(plan.registers.limit).into());
    let resident = (f64::from(gpu.processor_registers) / taken / threads).floor().max(schedule.resident.into());
    // A block with a producer stays, and its next tile's first loads are on their way already.
    let (resident, trips) = match plan.producer_warps {
        0 => (resident.min(fitting).min(MOST_THREADS / threads).max(1.0), 2.0),
        _ => (schedule.resident.into(), 0.5),
    };

    let (steps, split, processors) =
        (Steps::of(planned, &rates), f64::from(schedule.split), f64::from(chip.processors));
    // With split-K, each block writes its part of the sums, and the last reads them all.
    let (blocks, part) = (profile.tiles() * split, f64::from(plan.sent_bytes) / (split - 1.0).max(1.0));
    let summing =
        if plan.has_workspace { WORKSPACE_TRIPS * LATENCY + (split + 1.0) * part / rates.processor } else { 0.0 };
    let moved = moved_bytes(planned) * steps.share + 2.0 * part;
    let from_memory = memory_bytes(profile, processors * resident, schedule.band, chip.l2_bytes) / blocks;
    let fetching = if is_cdna(gpu) { from_memory * LATENCY / MOST_IN_FLIGHT } else { 0.0 };
    let epilogue = work_time(gpu, &rates, profile.straight_work, schedule.warps) + profile.stored() / rates.processor;
    let alone = trips * LATENCY + steps.time.max(fetching) + summing + epilogue;

    let arithmetic = work_time(gpu, &rates, steps.work + profile.straight_work, gpu.max_warps);
    let own = overlapped(&[steps.matrix, steps.reading, arithmetic, fetching.max(moved / rates.processor)]);
    let waves = in_waves(blocks, processors * resident, |wave| {
        overlapped(&[
            alone,
            (wave / processors).ceil() * own,
            wave * moved / rates.l2,
            wave * from_memory / rates.memory,
        ])
    });
    LAUNCH + waves.max(profile.unevenness() * alone) * if could_stream(planned) { STAGED_STREAM } else { 1.0 }
}
