//! The knobs and the time of a GPU kernel whose dots are fed by a producer.
//!
//! Tiles run in waves, one to each resident block. A wave takes as long as the slowest of the things that overlap:
//! a processor's arithmetic, its own loads and its ring, the L2 and the memory. All times are in nanoseconds.

use super::gpu::{CLOCK, LATENCY, LAUNCH, SHUFFLES, work_time};
use super::profile::{Access, Dot, Profile};
use super::rates::HOPPER;
use super::traffic::{in_waves, memory_bytes, overlapped};
use crate::Hardware;
use tilewright_passes::{Gpu, Mma, Schedule};

/// Bytes of one operand that a processor's tensor cores multiply by a number of the other, and bytes that they read
/// from shared memory, in a clock.
const PRODUCT_BYTES_PER_CLOCK: f64 = 2.0 * HOPPER.products;
const OPERAND_BYTES_PER_CLOCK: f64 = HOPPER.shared;
/// What a loop step costs a group of warps in barriers, and what it costs to wait for a matrix instruction.
const STEP: f64 = 50.0;
const DRAIN: f64 = 110.0;
/// What the producer takes for a step, and for each box that it copies.
const PRODUCER_STEP: f64 = 80.0;
const BOX: f64 = 25.0;
/// However narrow it is, a matrix instruction holds up its group for this long.
const ISSUE: f64 = 22.0;
/// Bytes that a processor gathers row by row, and stores, in a nanosecond.
const GATHER_RATE: f64 = 60.0;
const STORE_RATE: f64 = 60.0;
/// The time of a thread's load from the L2 while memory is busy.
const CACHE_LATENCY: f64 = 900.0;
/// The start of a cluster, whose blocks wait for each other, and what it takes them to add up a tile.
const CLUSTER_START: f64 = 350.0;
const CLUSTER_SUM: f64 = 300.0;
/// Bytes of the other blocks' sums that the first takes in and adds in a nanosecond.
const SUM_RATE: f64 = 30.0;
/// What a store is slowed by if its rows are not aligned, so that a lane's pair is two stores. With `swap` lanes lie along a row.
const UNPAIRED: f64 = 4.0;
/// Blocks that share a load less often than this only hold each other up.
const SELDOM_SHARED: f64 = 0.25;
/// The registers of a copying thread; the most of a computing one, and those that it needs beside accumulators.
const COPY_REGISTERS: u32 = 40;
const MOST_REGISTERS: u32 = 232;
const SPARE_REGISTERS: u32 = 32;
/// What a block prefetches: its share of what memory delivers between two kernels.
const PREFETCH_BYTES: f64 = 49152.0;
/// The share of memory's time that is left when weights displace nothing from the cache.
const STREAMED: f64 = 0.98;
/// What a kernel is slowed by if a computed operand passes through shared memory, where the other `swap` would spare that.
const STASHED: f64 = 3.0;
/// The widest strip of a scaled dot.
const STRIP: u32 = 192;
/// The shared memory that each warp's stores pass through.
const STAGING_BYTES: f64 = 4096.0;
/// No deeper ring helps.
pub const DEEPEST: u32 = 16;

/// The matrix instruction of the kernel's dots, if the target has one for all of them.
pub fn mma<'a>(gpu: &'a Gpu, profile: &Profile) -> Option<&'a Mma> {
    let find = |dot: &Dot| gpu.instruction(dot.elem);
    profile.dots.iter().map(find).collect::<Option<Vec<_>>>()?.first().copied()
}

/// Whether matrix instructions can take the dots as they are shaped, with some setting of the knobs.
pub fn suits(gpu: &Gpu, profile: &Profile) -> bool {
    mma(gpu, profile).is_some_and(|mma| {
        let takes = |swap| {
            let schedule = Schedule { warps: mma.warps, swap, ..Schedule::default() };
            profile.dots.iter().all(|dot| dot_cost(mma, dot, &schedule).is_some())
        };
        takes(0) || takes(1)
    })
}

/// The values worth trying for each knob, the plainest first.
pub fn knobs(hardware: &Hardware, gpu: &Gpu, mma: &Mma, profile: &Profile) -> Vec<(&'static str, Vec<u32>)> {
    // Only the instruction's first operand can come from registers, and a dot that has one must be waited for.
    let [left, right] = [0, 1].map(|side| profile.dots.iter().any(|dot| dot.computed[side]));
    let waits = left || right;
    let grid = profile.grid().is_some();
    let few_tiles = profile.tiles() < 2.0 * f64::from(hardware.processors) && profile.reductions < profile.steps;
    let weights: Vec<&Access> = profile.loads().filter(|load| is_bulk(load) && load.is_weight).collect();
    let step_bytes: f64 = weights.iter().map(|load| load.bytes).sum();
    let foreseen = !weights.is_empty() && weights.iter().all(|load| load.is_foreseen);
    // The cache fetches 256 bytes at a time. Of a streamed weight, what a step does not use may be gone by the next.
    let read_once =
        |load: &&Access| load.row_bytes >= 256.0 && load.moved() * profile.tiles() < 1.1 * profile.distinct(load);
    let shares_weights = weights.iter().any(|load| load.moved() * profile.tiles() > 1.1 * profile.distinct(load));
    // A shallower ring leaves room to stage the whole of a tile's stores.
    let slot: f64 = profile.loads().filter(|load| load.is_staged).map(|load| load.bytes).sum();
    let roomy = ((f64::from(gpu.shared_bytes) - profile.stored()) / slot.max(1.0)) as u32;
    let choices = |first: u32, second: u32, both: bool| if both { vec![first, second] } else { vec![first] };
    vec![
        ("warps", (1..=3).map(|groups| groups * mma.warps).collect()),
        ("stages", choices(DEEPEST, roomy, roomy > 1 && profile.stored() > 8.0 * STAGING_BYTES)),
        ("prefetch", vec![if foreseen { ((PREFETCH_BYTES / step_bytes).ceil() as u32).min(6) } else { 0 }]),
        ("stream", vec![u32::from(!weights.is_empty() && weights.iter().all(read_once))]),
        ("lag", if waits { vec![0] } else { vec![1, 0] }),
        ("swap", if left == right { vec![0, 1] } else { vec![right.into()] }),
        ("queue", vec![u32::from(profile.tiles() > 3.0 * f64::from(hardware.processors) && shares_weights)]),
        ("resident", vec![1, 2]),
        ("band", if grid { vec![8] } else { vec![1] }),
        ("cluster", if grid { vec![1, 2] } else { vec![1] }),
        (
            "cluster_axis",
            profile.grid().filter(|&[rows, _]| rows > 0).map_or(vec![0, 1], |[rows, columns]| vec![0, rows, columns]),
        ),
        ("split", if few_tiles { vec![1, 2, 3, 4, 8] } else { vec![1] }),
    ]
}

/// Whether a bulk copy is likely to take a load.
fn is_bulk(load: &Access) -> bool {
    load.is_staged && load.is_box && load.unit == 16 && load.row_bytes > 16.0 && load.bytes >= 8.0 * load.row_bytes
}

/// The share of a load's runs in which neighbours along an axis of `tiles` want the same box.
fn multicast_share(profile: &Profile, load: &Access, axis: u32) -> f64 {
    if !is_bulk(load) {
        0.0
    } else if !load.depends_on(axis) {
        1.0
    } else if load.looked_up.checked_shr(axis).is_some_and(|bits| bits & 1 == 1) {
        // Tiles that look up one place are taken to come in runs.
        1.0 - (profile.distinct(load) / (load.moved() * profile.tiles())).min(1.0)
    } else {
        0.0
    }
}

/// The clocks of one dot; if it is scaled, also the registers that a strip takes, and a group's strips. `None` if its shape
/// does not divide among the groups of warps.
fn dot_cost(mma: &Mma, dot: &Dot, schedule: &Schedule) -> Option<(f64, u32, u32)> {
    let (groups, swap) = (schedule.warps / mma.warps, schedule.swap == 1);
    let (m, n) = if swap { (dot.n, dot.m) } else { (dot.m, dot.n) };
    let down = (1..=groups).rfind(|&down| groups.is_multiple_of(down) && (m / mma.rows).is_multiple_of(down))?;
    let across = groups / down;
    if !(m.is_multiple_of(mma.rows) && n.is_multiple_of(mma.column_step * across) && dot.k.is_multiple_of(mma.depth)) {
        return None;
    }
    // Groups side by side would gain nothing on so few columns, would each work out the same operand, or would fall
    // into step with their strips.
    if across > 1 && (n < 16 * across || dot.computed[usize::from(swap)] || (dot.scaled && m > mma.rows)) {
        return None;
    }
    let widest = if schedule.lag == 0 {
        STRIP
    } else if (n / across).is_multiple_of(64) {
        64
    } else {
        STRIP / 2
    };
    let strips = if dot.scaled { (n / across).div_ceil(widest) } else { 1 };
    let (rows, columns, bytes) = (f64::from(mma.rows), f64::from(n / across / strips), f64::from(dot.elem.bytes()));
    // Each instruction reads both its operands afresh, so narrow ones wait for shared memory.
    let read = if dot.computed[usize::from(swap)] {
        columns
    } else if schedule.lag == 1 {
        rows / f64::from(strips) + columns
    } else {
        rows + columns
    };
    let each = overlapped(&[rows * columns / PRODUCT_BYTES_PER_CLOCK, read / OPERAND_BYTES_PER_CLOCK])
        * f64::from(dot.k)
        * bytes;
    Some((
        each * f64::from(m / mma.rows * across * strips),
        u32::from(dot.scaled) * (1 + schedule.lag.min(1)) * n / across / strips / 2,
        u32::from(dot.scaled) * strips * m / mma.rows / down,
    ))
}

fn fits_registers(gpu: &Gpu, mma: &Mma, profile: &Profile, schedule: &Schedule, strip: u32) -> bool {
    let threads = schedule.warps.saturating_mul(gpu.lanes);
    let copiers = mma.warps * gpu.lanes;
    // Threads get their registers in eights.
    let block = threads.saturating_add(copiers);
    let pool = gpu.processor_registers / schedule.resident / block / 8 * 8 * block;
    let free = pool.saturating_sub(copiers * COPY_REGISTERS);
    // About half of a decoded operand is in registers at a time, beside the words that it comes from.
    let decoded = profile.dots.iter().filter(|dot| schedule.swap == 1 && dot.computed[1]);
    let decoded: f64 = decoded.map(|dot| f64::from(dot.n) * f64::from(dot.k * dot.elem.bytes()) / 4.0 / 2.0).sum();
    let busy = decoded > 0.0 || profile.reductions >= profile.steps.max(1.0);
    let spare = if busy { 2 * SPARE_REGISTERS } else { SPARE_REGISTERS };
    let budget = (free / threads).min(MOST_REGISTERS).saturating_sub(spare + strip);
    profile.accumulators + decoded <= f64::from(threads) * f64::from(budget)
}

/// `None` for a schedule that the passes would surely refuse, or that is the same as another.
pub fn time(hardware: &Hardware, gpu: &Gpu, mma: &Mma, profile: &Profile, schedule: &Schedule) -> Option<f64> {
    // Beyond this, threads start with too few registers.
    let possible = schedule.warps.saturating_add(mma.warps).saturating_mul(schedule.resident) < gpu.max_warps
        && schedule.warps.is_multiple_of(mma.warps);
    let [resident, cluster, split] = [schedule.resident, schedule.cluster, schedule.split].map(f64::from);
    let axis = schedule.cluster_axis;
    let multicast = |load: &Access| multicast_share(profile, load, axis);
    let gains = |load| multicast(load) > SELDOM_SHARED;
    let clustered = if cluster > 1.0 { split == 1.0 && profile.loads().any(gains) } else { axis == 0 };
    if !possible || resident * cluster * split == 0.0 || !clustered || split > profile.steps.max(1.0) {
        return None;
    }
    let (mut matrix, mut strip, mut drains, mut issued) = (0.0, 0, 0.0, 0.0);
    for dot in &profile.dots {
        let (clocks, registers, strips) = dot_cost(mma, dot, schedule)?;
        issued += dot.runs * f64::from(dot.k / mma.depth * [dot.m, dot.n][schedule.swap.min(1) as usize] / mma.rows);
        drains += dot.runs * f64::from(strips.max(dot.computed[0].into()));
        (matrix, strip) = (matrix + clocks * dot.runs / CLOCK, strip.max(registers));
    }

    let bytes = |counts: &dyn Fn(&Access) -> bool| {
        profile.loads().filter(|load| counts(load)).map(|load| load.bytes).sum::<f64>()
    };
    let (slot, held) = (bytes(&|load| load.is_staged), bytes(&|load| load.feeds_dot && !load.in_loop));
    let inbox = (split - 1.0) * 4.0 * profile.accumulators;
    let room = f64::from(gpu.shared_bytes) / resident - STAGING_BYTES * f64::from(schedule.warps) - held - inbox;
    let deepest = (room / slot.max(1.0)).floor();
    let stages = deepest.min(schedule.stages.into());
    let too_deep = schedule.stages != DEEPEST && deepest + 1.0 < f64::from(schedule.stages);
    if stages <= f64::from(schedule.lag) || too_deep || !fits_registers(gpu, mma, profile, schedule, strip) {
        return None;
    }

    // One block's share of one tile. Its groups of warps take turns at the tensor cores, and do the rest meanwhile.
    let share = (profile.steps / split).ceil() / profile.steps.max(1.0);
    let share = if split > 1.0 { share } else { 1.0 };
    let groups = f64::from(schedule.warps / mma.warps);
    let (matrix, work) = (share * matrix, share * work_time(profile.looped_work, gpu.max_warps));
    // With `lag`, only a scaled dot waits, and for less.
    let drains = if schedule.lag == 0 { drains.max(profile.steps) } else { drains * 0.6 };
    let stalls = share * (profile.steps * STEP + drains * DRAIN) + profile.reductions * SHUFFLES;
    // Transposed, a row's scale belongs to a column of the instruction, and a thread has many of those.
    let work_factor = if schedule.swap == 1 && profile.dots.iter().any(|dot| dot.scaled) { 1.8 } else { 1.0 };
    let work = work * work_factor;
    let one_group =
        (matrix.max(share * issued * ISSUE) + work_factor * share * work_time(profile.looped_work, mma.warps)) / groups
            + stalls;
    let stored: f64 = profile.stores().map(Access::moved).sum();
    let all_staged = room - stages * slot + STAGING_BYTES * f64::from(schedule.warps) >= stored;
    let unpaired: f64 = profile.stores().filter(|store| store.unit <= 4 && schedule.swap == 0).map(Access::moved).sum();
    let stored = if all_staged { stored / 2.0 } else { stored } + unpaired * (UNPAIRED - 1.0);
    let summing = if split > 1.0 { CLUSTER_SUM + inbox / SUM_RATE } else { 0.0 };
    let epilogue = work_time(profile.straight_work, schedule.warps) + stored / STORE_RATE + summing;
    // Slots that the dots hold are not in flight, and the rest take a whole latency to fill.
    let ahead = (stages - f64::from(schedule.lag) - 0.5).max(0.5);
    let boxes: f64 = profile.loads().filter(|load| load.is_staged).map(|load| (load.row_bytes / 128.0).ceil()).sum();
    // Threads that copy unaligned rows wait for each load.
    let waited_for = f64::from(u8::from(profile.loads().any(|load| load.is_staged && load.unit < 4)));
    let waiting =
        share * profile.steps * (LATENCY / ahead).max(waited_for * CACHE_LATENCY).max(PRODUCER_STEP + boxes * BOX);
    let rate = |load: &Access| if load.is_gather { GATHER_RATE } else { HOPPER.processor };
    // A row shorter than a cache line costs a bulk copy as much as a whole one, and so does one out of bounds.
    let lines = |load: &Access| {
        if is_bulk(load) { load.bytes * load.runs * (128.0 / load.row_bytes).max(1.0) } else { load.moved() }
    };
    let loading = share * profile.loads().map(|load| lines(load) / rate(load)).sum::<f64>();

    let sharers = |access: &Access| split / (1.0 - multicast(access) * (1.0 - 1.0 / cluster));
    let from_l2: f64 = profile.accesses.iter().map(|access| access.moved() / sharers(access)).sum();
    let processors = usable(hardware.processors, schedule.cluster * schedule.split);
    let along = profile.axes.get(axis as usize).copied()?;
    let tiles = profile.tiles() / along * (along / cluster).ceil() * cluster * split;
    let from_memory = memory_bytes(profile, processors * resident / split, schedule.band, hardware.l2_bytes) / tiles;
    let from_memory = if schedule.stream == 1 { from_memory * STREAMED } else { from_memory };
    let waves = in_waves(tiles, processors * resident, |wave| {
        let together = (wave / processors).ceil();
        let alone = overlapped(&[matrix, work, one_group]) + epilogue;
        let arithmetic = overlapped(&[together * matrix, together * (work + epilogue)]).max(alone);
        let shared = [wave * from_l2 / HOPPER.l2, wave * from_memory / HOPPER.memory];
        overlapped(&[arithmetic, together * loading, waiting, shared[0], shared[1]])
    });
    // Nothing hides the first step's loads, or the last tile's stores.
    let ends = LATENCY + slot / HOPPER.processor + epilogue / 2.0;
    let is_stashed = |dot: &Dot| dot.computed == if schedule.swap == 1 { [true, false] } else { [false, true] };
    let waves =
        if profile.dots.iter().any(is_stashed) || profile.computes_many_operands() { waves * STASHED } else { waves };
    Some(LAUNCH + ends + waves + if cluster * split > 1.0 { CLUSTER_START } else { 0.0 })
}

/// The processors that clusters of this size can fill. A cluster lies within one group of 16 or 18.
fn usable(processors: u32, cluster: u32) -> f64 {
    f64::from(if cluster <= 2 { processors } else { (processors * 10 / 11 / cluster).max(1) * cluster })
}
