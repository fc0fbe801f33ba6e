//! The time of a GPU kernel whose warps copy for their own dots, in a software pipeline.
//!
//! A block's step takes its arithmetic, its barriers, and whatever of memory's latency its stages do not cover. Other
//! blocks on the processor fill the gaps, up to the rates of its matrix units and its shared memory. Times are in
//! nanoseconds.

use super::Planned;
use super::plain::{BARRIER, LATENCY, LAUNCH, LAVISHNESS, MOST_THREADS, SHUFFLES, work_time};
use super::traffic::{in_waves, memory_bytes, overlapped};
use crate::Rates;
use crate::profile::DECODE_COST;
use tilewright_ir::Engine;
use tilewright_passes::Numbers;
use tilewright_passes::plan::Place;

/// A processor has this many matrix units, and a warp stays with one.
const UNITS: f64 = 4.0;
/// Operations to convert an FP8 number on its way to shared memory, beyond the one that the profile counts.
const CONVERSION_COST: f64 = 1.5;
/// Operations to write a 16-bit number to shared memory, or to read it, on its own.
const EXCHANGE_COST: f64 = 4.0;
/// From one dot's last instruction to the first of a dot that takes its sums.
const DEPENDENT_DOT: f64 = 150.0;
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
            for side in [0, 1] {
                let (elements, readers) =
                    (dot.runs * f64::from(shape[side]) * depth, f64::from(groups[1 - side]) * repeats);
                let is_computed = plan.operands[tiling.operand_on(side)] == Place::Registers;
                all.read += elements * bytes * readers * if is_computed { 0.25 } else { 1.0 };
                if mma.operand == Numbers::Mxfp4 {
                    all.work -= elements * DECODE_COST;
                } else if is_computed {
                    all.work += elements * DECODE_COST * (readers - 1.0);
                }
            }
            // Where several warps hold parts of a row, they must exchange them, and so must a reduction along it.
            let shares_rows = groups[tiling.operand_on(1)] > 1;
            let is_exchanged =
                plan.operands[0] == Place::Registers && mma.operand != Numbers::Mxfp4 && (shares_rows || repeats > 1.0);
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

pub fn time(planned @ Planned { chip, gpu, profile, plan }: Planned) -> f64 {
    let (schedule, rates) = (&plan.schedule, Rates::of(chip.target));
    let dots = Dots::of(planned, rates.products * if schedule.mma_sync == 1 { MMA_SYNC_SHARE } else { 1.0 });
    let threads = f64::from(schedule.warps * gpu.lanes);
    let fitting = f64::from(gpu.processor_shared_bytes / (plan.shared.needed + gpu.reserved_shared_bytes).max(1));
    let taken = (f64::from(plan.registers.needed) * LAVISHNESS).min(gpu.thread_registers.into());
    let resident = (f64::from(gpu.processor_registers) / taken / threads).floor().max(schedule.resident.into());
    let resident = resident.min(fitting).min(MOST_THREADS / threads).max(1.0);

    let written: f64 =
        planned.streamed().map(|(load, staged)| f64::from(plan.buffers[staged.buffer].slot_bytes()) * load.runs).sum();
    let (matrix, reading) = (dots.clocks / rates.clock, (dots.read + written) / rates.shared / rates.clock);
    let work = (profile.looped_work + dots.work).max(0.0);
    let units = (f64::from(schedule.warps) / UNITS).min(1.0);
    // A warp that is alone on its unit does one thing at a time, for the most part.
    let exposed = if f64::from(schedule.warps) > UNITS { 0.25 } else { 0.5 };
    let busy = matrix / units + exposed * (reading + work_time(work, schedule.warps));
    let has_one_slot = planned.streamed().all(|(_, staged)| plan.buffers[staged.buffer].slots == 1);
    let barriers = dots.barriers + profile.steps * if has_one_slot { 2.0 } else { 1.0 };
    let busy = busy + dots.waits + barriers * BARRIER + profile.reductions * SHUFFLES;
    // What passes through registers is only one step ahead.
    let by_threads = planned.streamed().any(|(_, staged)| staged.engine == Engine::Threads);
    let looping = match schedule.stages {
        1 => busy + profile.steps * LATENCY + written / rates.processor,
        stages => overlapped(&[busy, profile.steps * LATENCY / if by_threads { 1.0 } else { f64::from(stages - 1) }]),
    };
    let moved: f64 = profile.accesses.iter().map(|it| it.moved() * (64.0 / it.row_bytes).clamp(1.0, 2.0)).sum();
    // Each warp loads an unstaged operand for itself, in pieces that are smaller than a sector.
    let unstaged = profile.loads().filter(|load| load.feeds_dot && planned.staged(load).is_none());
    let moved = moved + unstaged.map(|load| load.moved() * f64::from(schedule.warps)).sum::<f64>();
    let epilogue = work_time(profile.straight_work, schedule.warps) + profile.stored() / rates.processor;
    let alone = 2.0 * LATENCY + looping + epilogue;

    let (processors, tiles) = (f64::from(chip.processors), profile.tiles());
    let from_memory = memory_bytes(profile, processors * resident, schedule.band, chip.l2_bytes) / tiles;
    let waves = in_waves(tiles, processors * resident, |wave| {
        let own = [matrix, reading, work_time(work + profile.straight_work, gpu.max_warps), moved / rates.processor];
        let own = (wave / processors).ceil() * overlapped(&own);
        overlapped(&[alone, own, wave * moved / rates.l2, wave * from_memory / rates.memory])
    });
    LAUNCH + waves.max(profile.unevenness() * alone)
}
