//! The knobs and the time of a GPU kernel whose dots are fed from a ring.
//!
//! Tiles run in waves, one to each resident block. A wave takes as long as the slowest of the things that overlap:
//! a processor's arithmetic, its own loads and its ring, the L2 and the memory. All times are in nanoseconds.

use super::gpu::{CLOCK, L2_RATE, LATENCY, LAUNCH, MEMORY_RATE, PROCESSOR_RATE, SHUFFLES, work_time};
use super::profile::{Access, Dot, Profile};
use super::traffic::{in_waves, memory_bytes, overlapped};
use crate::Hardware;
use tilewright_passes::{Gpu, Mma, Schedule};

/// Multiply-adds that a processor's tensor cores do, and bytes that they read from shared memory, in a clock.
const PRODUCTS_PER_CLOCK: f64 = 2048.0;
const OPERAND_BYTES_PER_CLOCK: f64 = 128.0;
/// What a loop step costs in barriers, and what more if its matrix instructions must drain before the next.
const STEP: f64 = 10.0;
const DRAIN: f64 = 60.0;
/// What the copying warps take to start a step's copies.
const COPY_STEP: f64 = 120.0;
/// Bytes that a processor gathers row by row, stores in rows, and stores transposed, in a nanosecond.
const GATHER_RATE: f64 = 50.0;
const STORE_RATE: f64 = 60.0;
const TRANSPOSED_STORE_RATE: f64 = 15.0;
/// The start of a cluster, whose blocks wait for each other.
const CLUSTER_START: f64 = 800.0;
/// The registers of a copying thread; the most of a computing one, and those that it needs beside accumulators.
const COPY_REGISTERS: u32 = 24;
const MOST_REGISTERS: u32 = 232;
const SPARE_REGISTERS: u32 = 32;
/// With more accumulators than this, a thread has few registers for the rest: it is slower, if it does not spill.
const ROOMY_ACCUMULATORS: f64 = 160.0;
const CROWDING: f64 = 1.1;
/// The shared memory that each warp's stores pass through.
const STAGING_BYTES: f64 = 4096.0;
/// No deeper ring helps.
pub const DEEPEST: u32 = 16;

/// The matrix instruction of the kernel's dots, if the target has one for all of them.
pub fn mma<'a>(gpu: &'a Gpu, profile: &Profile) -> Option<&'a Mma> {
    let find = |dot: &Dot| gpu.mma.iter().find(|mma| mma.operand == dot.elem);
    profile.dots.iter().map(find).collect::<Option<Vec<_>>>()?.first().copied()
}

/// Whether a dot takes a computed tile. It has to wait for that, and wants it as its left operand, in registers.
fn is_chained(profile: &Profile) -> bool {
    profile.dots.iter().any(|dot| dot.computed)
}

/// Whether matrix instructions can take the dots as they are shaped, with some setting of the knobs.
pub fn suits(gpu: &Gpu, profile: &Profile) -> bool {
    mma(gpu, profile).is_some_and(|mma| {
        let takes = |swap| {
            let schedule = Schedule { warps: mma.warps, swap, ..Schedule::default() };
            profile.dots.iter().all(|dot| instructions(mma, dot, &schedule).is_some())
        };
        takes(0) || takes(1)
    })
}

/// The values worth trying for each knob, the plainest first.
pub fn knobs(mma: &Mma, profile: &Profile) -> Vec<(&'static str, Vec<u32>)> {
    let chained = is_chained(profile);
    let grid = profile.axes.len() == 2;
    vec![
        ("warps", (1..=3).map(|groups| groups * mma.warps).collect()),
        ("stages", vec![DEEPEST]),
        ("lag", if chained { vec![0] } else { vec![1, 0] }),
        ("swap", if chained { vec![0] } else { vec![0, 1] }),
        ("resident", vec![1, 2]),
        ("band", if grid { vec![8] } else { vec![1] }),
        ("cluster", if grid { vec![1, 2] } else { vec![1] }),
        ("cluster_axis", vec![0, 1]),
    ]
}

/// The instructions across one dot's result and the columns of each, if its shape divides among the groups of warps.
fn instructions(mma: &Mma, dot: &Dot, schedule: &Schedule) -> Option<(u32, u32)> {
    let groups = schedule.warps / mma.warps;
    let (m, n) = if schedule.swap == 1 { (dot.n, dot.m) } else { (dot.m, dot.n) };
    let down = (1..=groups).rfind(|&down| groups.is_multiple_of(down) && (m / mma.rows).is_multiple_of(down))?;
    let across = groups / down;
    (m.is_multiple_of(mma.rows) && n.is_multiple_of(mma.column_step * across) && dot.k.is_multiple_of(mma.depth))
        .then_some((m / mma.rows * across, n / across))
}

fn dot_clocks(mma: &Mma, dot: &Dot, schedule: &Schedule) -> Option<f64> {
    let (count, columns) = instructions(mma, dot, schedule)?;
    let (rows, columns, depth) = (f64::from(mma.rows), f64::from(columns), f64::from(dot.k));
    // Each instruction reads both its operands afresh, so narrow ones wait for shared memory.
    let operand_bytes = (if dot.computed { 0.0 } else { rows } + columns) * depth * f64::from(dot.elem.bytes());
    let each = overlapped(&[rows * columns * depth / PRODUCTS_PER_CLOCK, operand_bytes / OPERAND_BYTES_PER_CLOCK]);
    Some(each * f64::from(count))
}

fn fits_registers(gpu: &Gpu, mma: &Mma, profile: &Profile, schedule: &Schedule) -> bool {
    let threads = schedule.warps.saturating_mul(gpu.lanes);
    let free = (gpu.processor_registers / schedule.resident).saturating_sub(mma.warps * gpu.lanes * COPY_REGISTERS);
    let spare = if is_chained(profile) { 2 * SPARE_REGISTERS } else { SPARE_REGISTERS };
    let budget = (free / threads).min(MOST_REGISTERS).saturating_sub(spare);
    // The assembler wants each instruction to fit in what a thread starts with, before it gets the copiers' registers.
    let initial = gpu.processor_registers / schedule.resident / (threads + mma.warps * gpu.lanes);
    let columns = profile.dots.iter().filter_map(|dot| Some(instructions(mma, dot, schedule)?.1)).max().unwrap_or(0);
    let widest = columns.min(mma.max_columns) * mma.rows / (mma.warps * gpu.lanes);
    profile.accumulators <= f64::from(threads) * f64::from(budget) && widest + SPARE_REGISTERS <= initial
}

/// `None` for a schedule that the passes would surely refuse, or that is the same as another.
pub fn time(hardware: &Hardware, gpu: &Gpu, mma: &Mma, profile: &Profile, schedule: &Schedule) -> Option<f64> {
    if schedule.warps > gpu.max_warps || !schedule.warps.is_multiple_of(mma.warps) {
        return None;
    }
    let clocks = profile.dots.iter().map(|dot| Some(dot_clocks(mma, dot, schedule)? * dot.runs));
    let matrix = clocks.sum::<Option<f64>>()? / CLOCK;
    let (resident, cluster, axis) = (f64::from(schedule.resident), f64::from(schedule.cluster), schedule.cluster_axis);
    let multicast = |load: &Access| load.feeds_dot && load.in_loop && !load.is_gather && !load.depends_on(axis);
    let clustered = if schedule.cluster > 1 { profile.loads().any(multicast) } else { axis == 0 };
    if schedule.resident == 0 || schedule.cluster == 0 || !clustered || !fits_registers(gpu, mma, profile, schedule) {
        return None;
    }

    let operands = |in_loop| profile.loads().filter(move |load| load.feeds_dot && load.in_loop == in_loop);
    let [slot, held] = [true, false].map(|in_loop| operands(in_loop).map(|load| load.bytes).sum::<f64>());
    let room = f64::from(gpu.shared_bytes) / resident - STAGING_BYTES * f64::from(schedule.warps) - held;
    let deepest = (room / slot.max(1.0)).floor();
    let stages = deepest.min(schedule.stages.into());
    if stages <= f64::from(schedule.lag) || (schedule.stages != DEEPEST && deepest + 1.0 < f64::from(schedule.stages)) {
        return None;
    }

    // One tile, alone on its processor. While one group of warps waits, the others keep the tensor cores busy.
    let groups = f64::from(schedule.warps / mma.warps);
    let chain: f64 = profile.dots.iter().filter(|dot| dot.computed).map(|dot| dot.runs).sum();
    let drains = chain + if schedule.lag == 0 { profile.steps } else { 0.0 };
    let steps = profile.steps * STEP + (drains * DRAIN + profile.reductions * SHUFFLES) / groups;
    let store_rate = if schedule.swap == 1 { TRANSPOSED_STORE_RATE } else { STORE_RATE };
    let stored: f64 = profile.stores().map(Access::moved).sum();
    let beside = steps + work_time(profile.looped_work + profile.straight_work, schedule.warps) + stored / store_rate;
    // A slot goes round once in `stages` steps: it is filled, then used, and with a lag it is given back late.
    let filling = profile.steps * (LATENCY + slot / PROCESSOR_RATE);
    let waiting = (filling + matrix * (1.0 + f64::from(schedule.lag) / 2.0)) / stages;
    let rate = |load: &Access| if load.is_gather { GATHER_RATE } else { PROCESSOR_RATE };
    let loading = profile.loads().map(|load| load.bytes * load.runs / rate(load)).sum::<f64>();
    let issuing = profile.steps * COPY_STEP;

    let sharers = |access: &Access| if multicast(access) { cluster } else { 1.0 };
    let from_l2: f64 = profile.accesses.iter().map(|access| access.moved() / sharers(access)).sum();
    let processors = f64::from(hardware.processors);
    let along = profile.axes.get(axis as usize).copied()?;
    let tiles = profile.tiles() / along * (along / cluster).ceil() * cluster;
    let from_memory = memory_bytes(profile, processors * resident, schedule.band, hardware.l2_bytes) / tiles;
    let waves = in_waves(tiles, processors * resident, |wave| {
        // Blocks that share a processor take turns at its tensor cores, and do the rest meanwhile.
        let together = (wave / processors).ceil();
        let arithmetic = (matrix + beside).max(together * matrix.max(beside) + (together - 1.0) * steps);
        let shared = [wave * from_l2 / L2_RATE, wave * from_memory / MEMORY_RATE];
        overlapped(&[arithmetic, together * loading, issuing, waiting, shared[0], shared[1]])
    });
    // Nothing hides the first step's loads, or the last tile's stores.
    let ends = LATENCY + slot / PROCESSOR_RATE + stored / store_rate / 2.0;
    let crowded = profile.accumulators > ROOMY_ACCUMULATORS * f64::from(schedule.warps * gpu.lanes);
    let waves = if crowded { waves * CROWDING } else { waves };
    Some(LAUNCH + ends + waves + if schedule.cluster > 1 { CLUSTER_START } else { 0.0 })
}
