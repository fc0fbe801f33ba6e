//! The time of a GPU kernel whose asynchronous dots are fed by a producer.
//!
//! Tiles run in waves, one to each resident block. A wave takes as long as the slowest of the things that overlap:
//! a processor's arithmetic, its own loads and its pipeline, the L2 and the memory. All times are in nanoseconds.

use super::Planned;
use super::plain::{BARRIER, CLOCK, LATENCY, LAUNCH, SHUFFLES, work_time};
use super::traffic::{in_waves, memory_bytes, merged_share, overlapped};
use crate::Rates;
use crate::profile::{Access, DECODE_COST, Dot};
use tilewright_ir::Engine;
use tilewright_passes::geometry::Tiling;
use tilewright_passes::plan::{DotPlan, Place, Route, Staged};

/// What a loop step costs a group of warps in barriers, and what it costs to wait for a matrix instruction.
const STEP: f64 = 50.0;
const DRAIN: f64 = 110.0;
/// What it costs to pass a tile through tensor memory, beside an operation on each element: a wait and two barriers.
const ROUND_TRIP: f64 = 200.0;
/// What the producer takes for a step, and for each box that it copies.
const PRODUCER_STEP: f64 = 80.0;
const BOX: f64 = 25.0;
/// However narrow it is, a matrix instruction holds up its group for this long.
const ISSUE: f64 = 22.0;
/// Operations to read one more scale and multiply it in.
const SCALE_COST: f64 = 1.6;
/// A thread's operations to reduce one column of an accumulator among lanes and warps.
const COLUMN_COST: f64 = 12.0;
/// Bytes that a processor gathers row by row, and stores, in a nanosecond.
const GATHER_RATE: f64 = 60.0;
const STORE_RATE: f64 = 60.0;
/// A thread's store takes as long for a part of a sector as for the whole of it.
const SECTOR: f64 = 32.0;
/// An asynchronous copy of a few bytes from each row, as of scales, keeps the dots from shared memory for this long a row.
const NARROW_ROW: f64 = 0.25;
/// TMA stores a transposed accumulator in rows of one sector, which are taken to need this many times as long.
const NARROW_PIECES: f64 = 1.2;
/// The time of a thread's load from the L2 while memory is busy, and the bytes that a producer's threads wait for at once.
const CACHE_LATENCY: f64 = 900.0;
const WAITED_BYTES: f64 = 16384.0;
/// The share by which latency grows when memory is busy all the time.
const QUEUEING: f64 = 0.4;
/// The start of a cluster, whose blocks wait for each other, and what it takes them to add up a tile.
const CLUSTER_START: f64 = 520.0;
const CLUSTER_SUM: f64 = 480.0;
/// Bytes of the other blocks' sums that the first takes in and adds in a nanosecond.
const SUM_RATE: f64 = 19.0;
/// The same for the parts that pass through the workspace, and the time of a fence and a count.
const PART_RATE: f64 = 40.0;
const COUNTING: f64 = 800.0;
/// The L2's rate is for typical traffic. A request that is merged with no other takes this many times as long.
const UNMERGED: f64 = 1.21;
/// The share of the requests for a shared box that is taken to be merged, where that has not been measured.
const TYPICALLY_MERGED: f64 = 0.4;
/// A request that is merged still takes power, which costs this share of its time.
const MERGED_COST: f64 = 0.035;
/// The share of a slot's transfer that adds to its latency.
const FILLING: f64 = 0.85;
/// What each slot adds to the start of a kernel.
const FIRST_FILL: f64 = 160.0;
/// Blocks on one processor cannot take turns, so their chains of dots overlap less well: they take this many times as long.
const UNORDERED: f64 = 1.15;
/// The tiles that a block is idle for at the end, where uneven ones come from a queue.
const QUEUE_TAIL: f64 = 0.25;
/// Blocks that share a load less often than this only hold each other up.
const SELDOM_SHARED: f64 = 0.25;
/// The share of memory's time that is left when weights displace nothing from the cache.
const STREAMED: f64 = 0.98;

/// Whether TMA copies a load at each step of a loop.
pub fn is_streamed_by_tma(planned: Planned, load: &Access) -> bool {
    load.in_loop && planned.staged(load).is_some_and(|staged| matches!(staged.engine, Engine::Tma { .. }))
}

/// The share of a load's runs in which the blocks of a cluster want the same box.
fn multicast_share(planned @ Planned { profile, plan, .. }: Planned, load: &Access) -> f64 {
    let is_shared = |staged: Staged| staged.is_halved || staged.engine == Engine::Tma { multicast: true };
    if !(load.in_loop && planned.staged(load).is_some_and(is_shared)) {
        0.0
    } else if load.depends_on(plan.schedule.cluster_axis) {
        // Tiles that look up one place are taken to come in runs.
        1.0 - (profile.distinct(load) / (load.moved() * profile.tiles())).min(1.0)
    } else {
        1.0
    }
}

/// What a tile's dots take.
#[derive(Default)]
struct Dots {
    /// The time of the tensor cores, and of the part of it that late dots take.
    matrix: f64,
    late: f64,
    /// Instructions, and the waits of one group of warps for them.
    issued: f64,
    drains: f64,
    /// Operations on single elements, beyond those of the profile.
    work: f64,
    /// The time in which the warps exchange operands and partial results through shared memory.
    storing: f64,
}

impl Dots {
    fn of(planned: Planned, rates: &Rates) -> Option<Dots> {
        let (mut all, schedule) = (Dots { work: planned.plain_products(), ..Dots::default() }, &planned.plan.schedule);
        for (dot, plan, tiling) in planned.tiled() {
            let ([m, n], [down, across]) = (tiling.shape, tiling.groups);
            let rows_in_registers = plan.operands[tiling.operand_on(0)] == Place::Registers;
            if tiling.mma.uses_tensor_memory {
                all.add_in_tensor_memory(dot, plan, tiling, rates);
                continue;
            }
            // Groups side by side would gain nothing on so few columns, would each work out the same operand, or would fall
            // into step with their strips. Only sums too wide for one group are worth passing an operand between them.
            let is_exchanged = n > tiling.mma.max_columns && rows_in_registers && plan.takes_sums[tiling.operand_on(0)];
            if across > 1
                && (n < 16 * across || (rows_in_registers && !is_exchanged) || (plan.is_scaled && m > tiling.rows))
            {
                return None;
            }
            let [rows, columns, strips] =
                [tiling.rows, tiling.columns, tiling.group_columns() / tiling.columns].map(f64::from);
            let (bands, bytes) = (f64::from(m / tiling.rows), f64::from(dot.k * tiling.mma.operand.bits() / 8));
            // Each instruction reads both its operands afresh, so narrow ones wait for shared memory.
            let sharers = if schedule.lag == 1 && plan.is_scaled { strips } else { 1.0 };
            let read = columns + if rows_in_registers { 0.0 } else { rows / sharers };
            let each = overlapped(&[rows * columns / (2.0 * rates.products), read / rates.shared]) * bytes;
            let time = dot.runs * each * bands * f64::from(across) * strips / CLOCK;
            all.matrix += time;
            all.late += if plan.is_late { time } else { 0.0 };
            all.issued += dot.runs * f64::from(dot.k / tiling.mma.depth) * bands;
            let waits = if plan.is_scaled {
                strips * bands / f64::from(down)
            } else {
                f64::from(plan.operands[0] == Place::Registers)
            };
            all.drains += dot.runs * waits;
            if plan.is_scaled {
                // A thread holds two rows of each band, and a quarter of the columns.
                let held = [2 * m / tiling.band_rows(), tiling.group_columns() / 4];
                let own: u32 = (0..2).map(|side| held[side].min(dot.scales[tiling.operand_on(side)])).product();
                all.work +=
                    dot.runs * f64::from(own.saturating_sub(held[0]) * schedule.warps * planned.gpu.lanes) * SCALE_COST;
            }
            all.storing += dot.runs * f64::from(is_exchanged && across > 1) * (2.0 * BARRIER + DRAIN);
            // Four lanes hold an accumulator's row. Its column lies in eight lanes of every warp.
            for side in (0..2).filter(|&side| plan.is_reduced[tiling.operand_on(side)] && (side == 0 || across > 1)) {
                let shuffled = if side == 0 { f64::from(tiling.group_columns() / 4) * COLUMN_COST } else { 0.0 };
                all.work += dot.runs * shuffled * f64::from(schedule.warps * planned.gpu.lanes);
                all.storing += dot.runs * 2.0 * BARRIER;
            }
            for place in plan.operands {
                if let Place::Stored { buffer, before: None, .. } = place {
                    let writing = f64::from(planned.plan.buffers[buffer].slot_bytes()) / rates.shared / CLOCK;
                    all.storing += dot.runs * (BARRIER + writing);
                }
            }
        }
        Some(all)
    }

    /// An instruction of 64 rows takes as long as one of 128.
    fn add_in_tensor_memory(&mut self, dot: &Dot, plan: &DotPlan, tiling: &Tiling, rates: &Rates) {
        let ([m, n], columns) = (tiling.shape.map(f64::from), f64::from(tiling.columns));
        let (rows, has_rows) = (f64::from(tiling.rows), plan.operands[tiling.operand_on(0)] == Place::Registers);
        let read = columns / if tiling.is_paired { 2.0 } else { 1.0 } + if has_rows { 0.0 } else { rows };
        let each = overlapped(&[128.0 * columns / (2.0 * rates.products), read / rates.shared]);
        let time =
            dot.runs * each * f64::from(dot.k * tiling.mma.operand.bits() / 8) * m / rows * n / columns / rates.clock;
        self.matrix += time;
        self.late += if plan.is_late { time } else { 0.0 };
        let moves_sums = plan.is_scaled || plan.takes_sums.contains(&true) || plan.is_reduced.contains(&true);
        let is_stored = plan.operands.iter().any(|place| matches!(place, Place::Stored { before: None, .. }));
        let is_exchanged =
            tiling.groups[1] > 1 && plan.is_reduced[tiling.operand_on(1)] || plan.is_reduced[tiling.operand_on(0)];
        let trips = [moves_sums, has_rows || tiling.reads_codes(), is_stored, is_exchanged];
        self.storing += dot.runs * ROUND_TRIP * trips.into_iter().map(f64::from).sum::<f64>();
        self.work += dot.runs * m * n * f64::from(moves_sums);
        if tiling.reads_codes() {
            self.work -= dot.runs * (m + n) * f64::from(dot.k) * DECODE_COST;
        }
    }
}

/// The time for a tile's stores to leave the processor.
fn storing(Planned { profile, plan, .. }: Planned) -> f64 {
    let staging = |store: &Access| match plan.accesses[store.number].route {
        Route::Tma { staging, .. } => Some(&plan.buffers[staging]),
        _ => None,
    };
    let held: u32 = profile.stores().filter_map(staging).map(|buffer| buffer.slots * buffer.stride).sum();
    let room = f64::from(held + plan.shared.limit.saturating_sub(plan.shared.needed));
    let is_swapped = plan.schedule.swap == 1;
    let narrowness = if is_swapped { NARROW_PIECES } else { 1.0 };
    let bytes = |store: &Access| match (staging(store), plan.accesses[store.number].mode.width) {
        // If a whole tile's pieces can wait for the cache, the next tile starts meanwhile.
        (Some(_), _) if room >= profile.stores().map(Access::moved).sum() => narrowness * store.moved() / 2.0,
        (Some(_), _) => narrowness * store.moved(),
        // Eight lanes of a warp lie along a row of a transposed accumulator, and four along any other, with two elements each.
        (None, width) => {
            store.moved() * (SECTOR / store.element_bytes / if is_swapped || width > 1 { 8.0 } else { 4.0 }).max(1.0)
        }
    };
    profile.stores().map(bytes).sum::<f64>() / STORE_RATE
}

pub fn time(planned @ Planned { chip, gpu, profile, plan }: Planned) -> Option<f64> {
    let rates = Rates::of(chip.target);
    let (schedule, dots, group_warps) =
        (&plan.schedule, Dots::of(planned, &rates)?, planned.tiled().next()?.2.mma.warps);
    let [resident, cluster, split] = [schedule.resident, schedule.cluster, schedule.split].map(f64::from);
    let gains = cluster == 1.0 || profile.loads().any(|load| multicast_share(planned, load) > SELDOM_SHARED);
    // The workspace buys larger tiles and multicast, which relieve the L2. That is no help where memory is the limit.
    let least_memory = || profile.loads().map(|load| profile.distinct(load)).sum::<f64>() / rates.memory;
    let is_bound_by_memory = || {
        dots.matrix * profile.tiles() / f64::from(chip.processors) < least_memory()
            || planned.streamed().any(|(load, _)| profile.uses(load) < 2.0)
    };
    let gains = gains && !(plan.has_workspace && is_bound_by_memory());
    // Beyond this, threads start with too few registers.
    if (schedule.warps + group_warps) * schedule.resident >= gpu.max_warps || !gains || split > profile.steps.max(1.0) {
        return None;
    }

    // One block's share of one tile. Its groups of warps take turns at the tensor cores, and do the rest meanwhile.
    let share = if split > 1.0 { (profile.steps / split).ceil() / profile.steps.max(1.0) } else { 1.0 };
    let (groups, looped) =
        (f64::from(schedule.warps / group_warps), share * (profile.looped_work + dots.work).max(0.0));
    let narrow = planned.streamed().filter(|(load, staged)| staged.engine == Engine::Async && load.row_bytes < SECTOR);
    let scattering = NARROW_ROW * narrow.map(|(load, _)| load.runs * load.bytes / load.row_bytes).sum::<f64>();
    let (matrix, work) = (share * (dots.matrix + scattering), work_time(looped, gpu.max_warps));
    // With `lag`, only a dot whose result is needed at once waits, and for less.
    let drains = if schedule.lag == 0 || dots.late > 0.0 { dots.drains.max(profile.steps) } else { dots.drains * 0.6 };
    let unstaged =
        profile.loads().filter(|load| load.feeds_dot && planned.staged(load).is_none()).map(|load| load.runs);
    // A lone group passes its barriers while the last step's products still run.
    let step = if groups == 1.0 && drains == 0.0 { STEP / 2.0 } else { STEP };
    let stalls = share * (profile.steps * step + drains * DRAIN + unstaged.fold(0.0, f64::max) * LATENCY)
        + profile.reductions * SHUFFLES;
    let (own_work, issuing) = (work_time(looped, group_warps), share * dots.issued * ISSUE);
    // Late dots have their own pipeline. Threads that copy into two pipelines take longer than the overlap saves.
    let by_tma = planned.streamed().all(|(_, staged)| matches!(staged.engine, Engine::Tma { .. }));
    // Groups that take turns never want the tensor cores together, and so fare as one group does alone.
    let has_turns = schedule.pingpong == 1 || (groups == 1.0 && resident == 1.0 && dots.late > 0.0);
    let hidden = f64::from(by_tma) * if has_turns { dots.matrix } else { dots.late };
    let stalls =
        stalls + if dots.late > 0.0 { 2.0 * DRAIN + if by_tma { 0.0 } else { profile.steps * DRAIN } } else { 0.0 };
    // Groups that scale their products tend to fall into step, so a third hides no more than the second does.
    let apart = if plan.dots.iter().any(|dot| dot.is_scaled) { groups.min(2.0) } else { groups };
    let one_group = (matrix.max(issuing) + own_work - own_work.min(share * hidden)) / apart + stalls;
    // The barriers around a stored operand keep the groups in step, so that none multiplies while another works.
    let one_group = if dots.storing > 0.0 {
        matrix + own_work / groups.min(2.0) + stalls + share * dots.storing
    } else {
        one_group
    };
    // Through the workspace every block writes its part, and the last reads them all.
    let part = f64::from(plan.sent_bytes) / (split - 1.0).max(1.0);
    let (summing, last_sum) = match plan.has_workspace {
        true => (2.0 * COUNTING + part / PART_RATE, COUNTING + split * part / PART_RATE),
        false => (if split > 1.0 { CLUSTER_SUM + f64::from(plan.sent_bytes) / SUM_RATE } else { 0.0 }, 0.0),
    };
    let epilogue = work_time(profile.straight_work, schedule.warps) + storing(planned) + summing;

    // Slots that the dots hold are not in flight, and the rest take a whole latency to fill.
    let reads = |is_late| plan.dots.iter().filter(move |dot| dot.is_late == is_late).flat_map(|dot| dot.operands);
    let access = |place| if let Place::Staged { access, .. } = place { Some(access) } else { None };
    let is_read_twice =
        reads(true).filter_map(access).any(|late| reads(false).any(|early| access(early) == Some(late)));
    let held = f64::from(schedule.lag) * if dots.late > 0.0 && !is_read_twice { 0.0 } else { 1.0 };
    let ahead = (f64::from(schedule.stages) - held - 0.5).max(0.5);
    let boxes: f64 = planned.streamed().map(|(load, _)| (load.row_bytes / 128.0).ceil()).sum();
    let by_threads: f64 =
        planned.streamed().filter(|(_, staged)| staged.engine == Engine::Threads).map(|(load, _)| load.bytes).sum();
    let producing = ((by_threads / WAITED_BYTES).ceil() * CACHE_LATENCY).max(PRODUCER_STEP + boxes * BOX);
    let slot_of = |pipeline| {
        let own = planned.streamed().filter(|(_, staged)| plan.buffers[staged.buffer].pipeline == Some(pipeline));
        own.map(|(load, _)| load.bytes).sum::<f64>()
    };
    let filling = FILLING * plan.pipelines.keys().map(slot_of).fold(0.0, f64::max) / rates.processor;
    let waiting = |latency: f64| share * profile.steps * (latency / ahead).max(producing);
    let rate = |load: &Access| {
        if load.is_gather && !is_streamed_by_tma(planned, load) { GATHER_RATE } else { rates.processor }
    };
    // A row shorter than a cache line costs TMA as much as a whole one, and so does one out of bounds.
    let lines = |load: &Access| match is_streamed_by_tma(planned, load) {
        true => load.bytes * load.runs * (128.0 / load.row_bytes).max(1.0),
        false => load.moved(),
    };
    let loading = share * profile.loads().map(|load| lines(load) / rate(load)).sum::<f64>();

    let sharers = |access: &Access| split / (1.0 - multicast_share(planned, access) * (1.0 - 1.0 / cluster));
    let asked = profile.accesses.iter().map(|access| {
        // How often requests for a looked-up place are merged is not known, and is taken to be typical.
        let is_known = access.looked_up == 0 && !access.is_gather;
        if !rates.merges_neighbours {
            let is_shared = is_known && profile.uses(access) >= 1.5;
            return [1.0, f64::from(is_shared) * TYPICALLY_MERGED]
                .map(|share| share * access.moved() / sharers(access));
        }
        let can_merge = is_known && !access.is_store && multicast_share(planned, access) == 0.0;
        let bytes = access.moved() / sharers(access) * if is_known { UNMERGED } else { 1.0 };
        [bytes, if can_merge { bytes * merged_share(profile, schedule, access) } else { 0.0 }]
    });
    let [from_l2, spared] = asked.fold([0.0; 2], |all, own| [all[0] + own[0], all[1] + own[1]]);
    let processors = usable(chip.processors, schedule.cluster * if plan.has_workspace { 1 } else { schedule.split });
    let along = profile.axes.get(schedule.cluster_axis as usize).copied()?;
    let tiles = profile.tiles() / along * (along / cluster).ceil() * cluster * split;
    let from_memory = memory_bytes(profile, processors * resident / split, schedule.band, chip.l2_bytes) / tiles;
    let from_memory = if schedule.stream == 1 { from_memory * STREAMED } else { from_memory };
    // A single stage cannot be filled while it is read.
    let refilling = if schedule.stages == 1 { share * profile.steps * LATENCY + loading } else { 0.0 };
    let alone = overlapped(&[matrix, work, one_group]) + refilling + epilogue;
    let wave = |wave: f64| {
        let together = (wave / processors).ceil();
        let arithmetic = overlapped(&[together * matrix, together * (work + epilogue)]).max(alone);
        let arithmetic = if together > 1.0 && planned.is_chained() { arithmetic * UNORDERED } else { arithmetic };
        let shared = [wave * (from_l2 - spared) / rates.l2, wave * from_memory / rates.memory];
        let latency = LATENCY * (1.0 + QUEUEING * (shared[1] / arithmetic).min(1.0));
        overlapped(&[arithmetic, together * loading, waiting(latency + together * filling), shared[0], shared[1]])
            + MERGED_COST * wave * spared / rates.l2
    };
    let width = processors * resident;
    let (first, unevenness) = (wave(tiles.min(width)), profile.unevenness());
    let waves = match profile.most_steps.is_some() && schedule.queue == 1 && tiles > width {
        true => first * (tiles / width + QUEUE_TAIL).max(unevenness),
        false => in_waves(tiles, width, wave) + first * (unevenness - 1.0),
    };
    // Nothing hides the first step's loads, or the last tile's stores.
    let slot = planned.streamed().map(|(load, _)| load.bytes).sum::<f64>();
    let ends = LATENCY + slot / rates.processor + epilogue / 2.0;
    // The producer fills its first slots one after another. With weights that are read once, it starts on them before the previous kernel ends.
    let has_head_start = planned.streamed().any(|(load, _)| load.is_weight && profile.uses(load) < 2.0);
    let ends =
        ends + if has_head_start { 0.0 } else { FIRST_FILL * (share * profile.steps).min(schedule.stages.into()) };
    // A block that adds up one tile is late for the next, and so tends to add that up too.
    let last_sums = last_sum * (tiles / width).ceil();
    Some(LAUNCH + ends + waves + last_sums + if cluster * split > 1.0 { CLUSTER_START } else { 0.0 })
}

/// The processors that clusters of this size can fill. A cluster lies within one group of 16 or 18.
fn usable(processors: u32, cluster: u32) -> f64 {
    f64::from(if cluster <= 2 { processors } else { (processors * 10 / 11 / cluster).max(1) * cluster })
}
