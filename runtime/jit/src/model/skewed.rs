//! The knobs and the time of a GPU kernel whose warps copy for their own dots, in a skewed loop.
//!
//! A block's step takes its arithmetic, its barriers, and whatever of memory's latency its stages do not cover. Other
//! blocks on the processor fill the gaps, up to the rates of its matrix units and its shared memory. Times are in
//! nanoseconds.

use super::gpu::{BARRIER, LATENCY, LAUNCH, MOST_THREADS, SHUFFLES, work_time};
use super::profile::{Access, DECODE_COST, Dot, Profile};
use super::rates::Rates;
use super::traffic::{in_waves, memory_bytes, overlapped};
use crate::Hardware;
use tilewright_ir::{Elem, MmaPlan};
use tilewright_passes::decisions::{Context, Tiling, multiplied_as};
use tilewright_passes::{Gpu, Numbers, Quirk, Schedule};

/// A processor has this many matrix units, and a warp stays with one.
const UNITS: f64 = 4.0;
/// What a thread needs for addresses and counters; and for the temporaries of a loop that also reduces.
const BASE_REGISTERS: f64 = 36.0;
const REDUCING_REGISTERS: f64 = 40.0;
/// With room to spare, the assembler takes this much more than it must.
const LAVISHNESS: f64 = 1.25;
/// Operations to convert an FP8 number on its way to shared memory.
const CONVERSION_COST: f64 = 2.5;
/// What a block leaves of its shared memory for tiles that change layout.
const SCRATCH_BYTES: f64 = 2048.0;
/// The share of `wgmma`'s rate that `mma.sync` reaches on the same tensor cores.
const MMA_SYNC_SHARE: f64 = 0.62;
/// No more of a chiplet's tiles run at once.
const LONGEST_RUN: f64 = 32.0;

fn quirks<'a>(gpu: &'a Gpu, profile: &Profile) -> &'a [Quirk] {
    Quirk::among(gpu, profile.dots.iter().map(|dot| dot.elem))
}

fn tiling(cx: Context, profile: &Profile, dot: &Dot) -> Option<Tiling> {
    let is_widened = dot.elem == Elem::E4m3 && quirks(cx.gpu, profile).contains(&Quirk::Bf16Contraction);
    let elem = if is_widened { Elem::Bf16 } else { multiplied_as(cx.gpu, dot.elem) };
    cx.best_tiling(elem, dot.is_mxfp4, &[dot.m, dot.n], dot.k).ok()
}

/// Whether there are dots, and matrix instructions can take them as they are shaped.
pub fn suits(gpu: &Gpu, profile: &Profile) -> bool {
    let cx = Context { gpu, schedule: &Schedule { warps: 1, ..Schedule::default() } };
    !profile.dots.is_empty() && profile.dots.iter().all(|dot| tiling(cx, profile, dot).is_some())
}

/// The values worth trying for each knob, the plainest first.
pub fn knobs(gpu: &Gpu, profile: &Profile) -> Vec<(&'static str, Vec<u32>)> {
    let grid = profile.grid().is_some();
    let can_skew = profile.loads().any(|load| load.is_staged) && !quirks(gpu, profile).contains(&Quirk::SingleStage);
    let run = (profile.tiles() / f64::from(gpu.chiplets)).clamp(1.0, LONGEST_RUN) as u32;
    vec![
        ("warps", vec![4, 8, 2, 1, 16]),
        ("across", vec![1, 2, 4, 8]),
        ("stages", if can_skew { vec![2, 3, 4, 1] } else { vec![1] }),
        ("resident", vec![1, 2]),
        ("band", vec![if grid { 8 } else { 1 }]),
        ("mma_sync", vec![u32::from(!gpu.warp_mma.is_empty())]),
        ("chiplet_run", vec![if grid && gpu.chiplets > 1 && run >= 8 { 1 << run.ilog2() } else { 1 }]),
    ]
}

/// What a tile's dots take of one processor.
#[derive(Default)]
struct Dots {
    /// Clocks of the matrix units, and bytes read from shared memory.
    clocks: f64,
    read: f64,
    /// Operations on single elements, beyond those of the profile.
    work: f64,
    barriers: f64,
    /// Of one thread, beside its accumulators.
    registers: f64,
    scratch: f64,
    /// How many times its size a loaded operand is in shared memory, if it is converted on its way.
    growth: Option<f64>,
}

impl Dots {
    fn of(cx: Context, rates: &Rates, profile: &Profile) -> Option<Dots> {
        let (mut all, lanes) = (Dots::default(), f64::from(cx.gpu.lanes));
        for dot in &profile.dots {
            let Tiling { mma, plan: MmaPlan { shape, groups, swap, .. } } = tiling(cx, profile, dot)?;
            let fragments = mma.fragments?;
            let (bytes, depth) = (f64::from(mma.operand.bits()) / 8.0, f64::from(dot.k));
            // Lanes that share no depth hold the same numbers.
            let repeats = lanes / f64::from(fragments.sharers.size * mma.column_step);
            let step = f64::from(4 * fragments.words * fragments.sharers.size) / bytes;
            all.clocks +=
                dot.runs * f64::from(shape[0] * shape[1]) * (depth / step).ceil() * step * bytes / 2.0 / rates.products;
            let mut registers = 0.0;
            for side in [0, 1] {
                let (rows, readers) = (f64::from(shape[side]), f64::from(groups[1 - side]) * repeats);
                let held = rows / f64::from(groups[side]) * repeats * bytes / 4.0 / lanes;
                let is_computed = dot.computed[side ^ usize::from(swap)];
                all.read += dot.runs * rows * depth * bytes * readers * if is_computed { 0.25 } else { 1.0 };
                registers += held * if is_computed { depth * 0.5 } else { depth.min(1.5 * step) };
                if mma.operand == Numbers::Mxfp4 {
                    all.work -= dot.runs * rows * depth * DECODE_COST;
                } else if is_computed {
                    all.work += dot.runs * rows * depth * DECODE_COST * (readers - 1.0);
                } else if mma.operand != dot.elem.into() {
                    all.work += dot.runs * rows * depth * CONVERSION_COST;
                    all.growth = Some(bytes);
                }
            }
            if dot.computed[0] && !dot.is_mxfp4 && (groups[usize::from(!swap)] > 1 || repeats > 1.0) {
                all.barriers += 2.0 * dot.runs;
                all.scratch = all.scratch.max(f64::from(dot.m) * (depth * bytes + 16.0));
            }
            if groups[usize::from(!swap)] > 1 && profile.reductions >= profile.steps {
                all.barriers += 2.0 * dot.runs;
            }
            let sums = f64::from(shape[0] * shape[1]) / f64::from(cx.schedule.warps) / lanes;
            all.registers = all.registers.max(registers + if dot.scaled { sums * 0.75 } else { 0.0 });
        }
        Some(all)
    }
}

/// `None` for a schedule that the passes would surely refuse, or that is the same as another.
pub fn time(hardware: &Hardware, gpu: &Gpu, profile: &Profile, schedule: &Schedule) -> Option<f64> {
    let mut schedule = schedule.clone();
    quirks(gpu, profile).iter().for_each(|quirk| quirk.constrain(&mut schedule));
    let (cx, rates) = (Context::new(gpu, &schedule).ok()?, Rates::of(&hardware.target));
    let share = if schedule.mma_sync == 1 { MMA_SYNC_SHARE } else { 1.0 };
    let rates = Rates { products: rates.products * share, ..rates };
    let dots = Dots::of(cx, &rates, profile)?;
    let (threads, stages) = (f64::from(schedule.warps * gpu.lanes), f64::from(schedule.stages));

    let growth = |load: &Access| dots.growth.filter(|_| load.feeds_dot);
    let is_direct = |load: &Access| {
        growth(load).is_none() && gpu.async_bytes.contains(&load.unit) && !(gpu.async_in_lane_order && load.is_gather)
    };
    let staged = || profile.loads().filter(|load| load.is_staged);
    let in_shared = |load: &Access| load.bytes * growth(load).unwrap_or(1.0);
    let slot: f64 = staged().map(in_shared).sum();
    let once: f64 = profile.loads().filter(|load| load.feeds_dot && !load.in_loop).map(in_shared).sum();
    let in_registers: f64 =
        staged().filter(|load| !is_direct(load)).map(|load| load.bytes * (4.0 / f64::from(load.unit)).max(1.0)).sum();
    let slots = if staged().any(is_direct) { stages } else { (stages - 1.0).max(1.0) };
    let is_reducing = profile.reductions >= profile.steps.max(1.0);
    let shared = slots * slot + once + dots.scratch.max(if profile.reductions > 0.0 { SCRATCH_BYTES } else { 0.0 });
    let registers = (profile.accumulators + 1.25 * in_registers / 4.0) / threads
        + dots.registers
        + BASE_REGISTERS
        + f64::from(is_reducing) * REDUCING_REGISTERS;
    let resident = f64::from(schedule.resident);
    let fitting = (f64::from(gpu.processor_shared_bytes) / (shared + f64::from(gpu.reserved_shared_bytes))).floor();
    if registers > cx.starting_registers(schedule.warps).into()
        || shared > gpu.shared_bytes.into()
        || fitting < resident
    {
        return None;
    }
    let taken = (registers * LAVISHNESS).min(gpu.thread_registers.into());
    let resident = (f64::from(gpu.processor_registers) / taken / threads).floor().max(resident);
    let resident = resident.min(fitting).min(MOST_THREADS / threads);

    let (matrix, reading) =
        (dots.clocks / rates.clock, (dots.read + profile.steps * slot) / rates.shared / rates.clock);
    let work = (profile.looped_work + dots.work).max(0.0);
    let units = (f64::from(schedule.warps) / UNITS).min(1.0);
    // A warp that is alone on its unit does one thing at a time, for the most part.
    let exposed = if f64::from(schedule.warps) > UNITS { 0.25 } else { 0.5 };
    let busy = matrix / units + exposed * (reading + work_time(work, schedule.warps));
    let barriers = dots.barriers + profile.steps * if slots > 1.0 { 1.0 } else { 2.0 };
    let busy = busy + barriers * BARRIER + profile.reductions * SHUFFLES;
    let ahead = if in_registers > 0.0 { 1.0 } else { stages - 1.0 };
    let looping = match schedule.stages {
        1 => busy + profile.steps * LATENCY,
        _ => overlapped(&[busy, profile.steps * LATENCY / ahead]),
    };
    let moved: f64 = profile.accesses.iter().map(|it| it.moved() * (64.0 / it.row_bytes).clamp(1.0, 2.0)).sum();
    let epilogue = work_time(profile.straight_work, schedule.warps) + profile.stored() / rates.processor;
    let alone = 2.0 * LATENCY + looping + epilogue;

    let (processors, tiles) = (f64::from(hardware.processors), profile.tiles());
    let from_memory = memory_bytes(profile, processors * resident, schedule.band, hardware.l2_bytes) / tiles;
    let waves = in_waves(tiles, processors * resident, |wave| {
        let own = [matrix, reading, work_time(work + profile.straight_work, gpu.max_warps), moved / rates.processor];
        let own = (wave / processors).ceil() * overlapped(&own);
        overlapped(&[alone, own, wave * moved / rates.l2, wave * from_memory / rates.memory])
    });
    Some(LAUNCH + waves)
}
