//! The values that are worth trying for each tuning parameter and knob, the plainest first.

use crate::price::Planned;
use crate::price::specialized::is_streamed_by_tma;
use crate::profile::Access;
use crate::{Chip, Profile, Rates};
use tilewright_passes::{Context, Gpu, Schedule};

pub type Knobs = Vec<(&'static str, Vec<u32>)>;

/// No deeper pipeline helps.
const DEEPEST: u32 = 16;
/// A tile that stores more than this may be better off with a shallower pipeline, which leaves room to stage all its stores.
const LARGE_STORES: f64 = 32768.0;
/// What a block prefetches: its share of what memory delivers between two kernels.
const PREFETCH_BYTES: f64 = 49152.0;
/// With no more tiles than this for each processor, a launch is bound by latency.
const FEW_WAVES: f64 = 2.0;
/// What is read fewer times than this is taken to be read once.
const READ_ONCE: f64 = 1.1;
/// The cache fetches this much of a row at a time.
const FETCH_BYTES: f64 = 256.0;
/// What is read more often than this needs the cache.
const SELDOM_REREAD: f64 = 1.6;
/// Weights that would fill more than this share of the cache displace the other operand.
const DISPLACING: f64 = 0.6;
/// The other operand can stay in the cache if it fills less than this share.
const WORTH_KEEPING: f64 = 0.3;
/// With more rows of tiles, a product is bound by arithmetic, and gains nothing by evicting its weights first.
const FEW_ROWS: f64 = 8.0;
/// A band in which neighbouring tiles lie in one column.
const HIGH_BAND: u32 = 16;
/// The fewest steps that are worth a block of their own.
const LEAST_STEPS: f64 = 2.0;
/// No more of a chiplet's tiles run at once.
const LONGEST_RUN: f64 = 32.0;

/// How a kernel's dots are run. Each way has its own knobs and tile sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Asynchronous matrix instructions, fed by a producer.
    Specialized,
    /// Synchronous ones, fed by a producer.
    Fed,
    /// Synchronous ones, in a software pipeline.
    Pipelined,
    /// None.
    Plain,
}

pub fn for_cpu(profile: &Profile) -> Knobs {
    vec![("band", if profile.axes.len() == 2 && !profile.dots.is_empty() { vec![8] } else { vec![1] })]
}

impl Family {
    /// `gpu` is the target as the family's schedules use it.
    pub fn knobs(self, chip: Chip, gpu: &Gpu, profile: &Profile) -> Knobs {
        let (grid, processors) = (profile.grid(), f64::from(chip.processors));
        let band = ("band", vec![if grid.is_some() { 8 } else { 1 }]);
        match self {
            Family::Specialized => {
                let few_tiles = profile.tiles() < 2.0 * processors && profile.reductions < profile.steps;
                let slot: f64 = profile.loads().filter(|load| load.is_beside_dot).map(|load| load.bytes).sum();
                let roomy = ((f64::from(gpu.shared_bytes) - profile.stored()) / slot.max(1.0)) as u32;
                let is_roomy = (2..DEEPEST).contains(&roomy) && profile.stored() > LARGE_STORES;
                vec![
                    ("warps", (1..=3).map(|groups| groups * gpu.mma[0].warps).collect()),
                    ("stages", [DEEPEST].into_iter().chain(is_roomy.then_some(roomy)).collect()),
                    ("lag", vec![1, 0]),
                    ("swap", vec![0, 1]),
                    ("across", if gpu.tensor_columns > 0 { vec![1, 2] } else { vec![1] }),
                    ("resident", vec![1, 2]),
                    band,
                    ("cluster", if grid.is_some() { vec![1, 2] } else { vec![1] }),
                    (
                        "cluster_axis",
                        grid.map_or(
                            vec![0],
                            |[rows, columns]| if rows > 0 { vec![0, rows, columns] } else { vec![0, 1] },
                        ),
                    ),
                    ("split", if few_tiles { vec![1, 2, 3, 4, 8] } else { vec![1] }),
                ]
            }
            Family::Fed => vec![
                ("warps", vec![4, 8]),
                ("across", vec![1, 2, 4, 8]),
                ("stages", vec![DEEPEST]),
                ("swap", vec![0, 1]),
                ("resident", vec![1, 2]),
                ("split", workspace_splits(profile, processors)),
                band,
            ],
            Family::Pipelined => {
                let run = (profile.tiles() / f64::from(gpu.chiplets)).clamp(1.0, LONGEST_RUN) as u32;
                let is_read_about_once =
                    |load: &Access| load.is_weight && load.is_beside_dot && profile.uses(load) < SELDOM_REREAD;
                let streams = !gpu.deals_pairs() && profile.loads().any(is_read_about_once);
                let splits = if gpu.warp_mma.is_empty() { workspace_splits(profile, processors) } else { vec![1] };
                // NVIDIA's assembler orders a loop by itself. Where memory bounds the speed, the order matters little.
                let interleaves =
                    gpu.staggers_warps && !streams && splits.len() == 1 && profile.reductions < profile.steps;
                let either = |is_tried: bool| if is_tried { vec![0, 1] } else { vec![0] };
                vec![
                    ("lag", either(interleaves)),
                    ("pingpong", either(interleaves)),
                    ("stream", either(streams)),
                    ("split", splits),
                    ("warps", vec![4, 8, 2, 1, 16]),
                    ("across", vec![1, 2, 4, 8]),
                    ("stages", vec![2, 3, 4, 1]),
                    ("resident", vec![1, 2]),
                    band,
                    ("mma_sync", vec![u32::from(!gpu.warp_mma.is_empty())]),
                    (
                        "chiplet_run",
                        vec![if grid.is_some() && gpu.chiplets > 1 && run >= 8 { 1 << run.ilog2() } else { 1 }],
                    ),
                ]
            }
            // Such a kernel takes few resources, and is often over sooner than the next can be launched.
            Family::Plain => vec![
                ("warps", vec![4, 1, 2, 8, 16, 32]),
                ("stages", if profile.steps > 1.0 { vec![1, 2] } else { vec![1] }),
                ("early", vec![gpu.overlaps_launches.into()]),
            ],
        }
    }
}

/// No split, and those that come nearest to one block and to two blocks on each processor, with no empty part.
fn workspace_splits(profile: &Profile, processors: f64) -> Vec<u32> {
    let most = if profile.reductions < profile.steps && profile.tiles() < processors {
        (profile.steps / LEAST_STEPS).min(Context::MAX_SPLIT.into())
    } else {
        1.0
    };
    let nearest = |blocks: f64| {
        let parts = (blocks * processors / profile.tiles()).min(most).floor().max(1.0);
        (profile.steps / (profile.steps / parts).ceil()).ceil().max(1.0) as u32
    };
    let mut splits = vec![1, nearest(1.0), nearest(2.0)];
    splits.dedup();
    splits
}

/// The knobs that change nothing else in a plan, and follow from it: the hints for the cache, the order of the tiles, and ping-pong.
/// With 0 a knob stays as it is.
pub fn following(planned @ Planned { chip, gpu, profile, plan }: Planned) -> [(&'static str, u32); 5] {
    let weights = || profile.loads().filter(|load| load.is_weight && is_streamed_by_tma(planned, load));
    let step_bytes = weights().map(|load| load.bytes).sum::<f64>();
    let is_foreseen = step_bytes > 0.0 && weights().all(|load| load.is_foreseen);
    // Of a streamed weight, what a step does not use may be gone by the next.
    let is_read_once =
        step_bytes > 0.0 && weights().all(|load| load.row_bytes >= FETCH_BYTES && profile.uses(load) < READ_ONCE);
    let waves = profile.tiles() / f64::from(chip.processors);
    let is_uneven = profile.most_steps.is_some() && plan.producer_warps > 0 && waves > 2.0;
    let wants_queue = is_uneven || (waves > 3.0 && weights().any(|load| profile.uses(load) > READ_ONCE));
    let is_paged = plan.accesses.iter().any(|access| access.mode.run > 1 && !access.mode.is_scattered);
    let prefetch = match step_bytes > 0.0 {
        _ if !gpu.overlaps_launches => 0,
        true if is_foreseen => ((PREFETCH_BYTES / step_bytes).ceil() as u32).min(6),
        false if waves <= FEW_WAVES && (is_paged || plan.pipelines.is_empty()) => 1 + u32::from(is_paged),
        _ => 0,
    };
    [
        ("prefetch", prefetch),
        ("band", merging_band(planned).unwrap_or(0)),
        ("stream", (is_read_once || weights_are_read_together(planned)).into()),
        ("queue", (wants_queue && !plan.has_workspace).into()),
        ("pingpong", plan.can_take_turns().into()),
    ]
}

/// The rows and columns of a matrix product that looks up no place, so that it is known which tiles share what.
fn known_grid(planned @ Planned { profile, .. }: Planned) -> Option<[u32; 2]> {
    profile.grid().filter(|_| !planned.is_chained() && profile.loads().all(|load| load.looked_up == 0))
}

fn is_one_wave(Planned { chip, profile, plan, .. }: Planned) -> bool {
    profile.tiles() * f64::from(plan.schedule.split) <= f64::from(chip.processors)
}

/// The band that makes neighbours of the tiles which share the operand that is not multicast, so that their requests are merged.
fn merging_band(planned: Planned) -> Option<u32> {
    let Schedule { cluster, cluster_axis, .. } = planned.plan.schedule;
    let [rows, columns] =
        known_grid(planned).filter(|_| cluster > 1 && Rates::of(planned.chip.target).merges_neighbours)?;
    // Past one wave, a low band would read the weights from memory again.
    if cluster_axis == columns { Some(HIGH_BAND) } else { (cluster_axis == rows && is_one_wave(planned)).then_some(1) }
}

/// Whether all their tiles read the weights at the same time, and they would displace another operand that the cache could keep.
fn weights_are_read_together(planned @ Planned { chip, profile, plan, .. }: Planned) -> bool {
    let Some([rows, _]) = known_grid(planned) else { return false };
    let share = |loads: &mut dyn Iterator<Item = &Access>| {
        loads.map(|load| profile.distinct(load)).sum::<f64>() / chip.l2_bytes as f64
    };
    let weights = || profile.loads().filter(|load| load.is_weight && is_streamed_by_tma(planned, load));
    // Decoding makes a step so long that the rest of a fetch is gone by the next.
    let is_used_up = |load: &Access| load.feeds_dot || load.row_bytes >= FETCH_BYTES;
    let (Schedule { band, cluster, cluster_axis, .. }, height) = (&plan.schedule, profile.axes[rows as usize]);
    let is_one_band = height <= f64::from(*band) * f64::from(if *cluster_axis == rows { *cluster } else { 1 });
    // A later matrix of a batch would read shared weights again.
    let is_one_pass = |load: &Access| {
        is_one_band && (0..rows).all(|axis| load.depends_on(axis) || profile.axes[axis as usize] <= 1.0)
    };
    height <= FEW_ROWS
        && weights()
            .all(|load| !load.depends_on(rows) && is_used_up(load) && (is_one_wave(planned) || is_one_pass(load)))
        && share(&mut weights()) > DISPLACING
        && share(&mut profile.loads().filter(|load| !load.is_weight)) < WORTH_KEEPING
}

/// What a first plan has shown of a kernel.
#[derive(Clone, Copy)]
pub enum Kind {
    NoDots,
    DotsOnCpu,
    Dots(Family),
    /// Dots that compute many of their operands, as those of `f32` do, or whose operands are wide, as those of TF32 are.
    HeavyDots,
}

impl Kind {
    /// Further values of such a tile size, with which the tiles may fill their last wave better.
    pub fn finer_sizes(self, name: &str) -> &'static [u32] {
        match (self, name) {
            (Kind::Dots(Family::Specialized), "BM") => &[112, 160, 176, 208, 224],
            (Kind::Dots(Family::Specialized), "BN") => &[80, 144, 176, 224],
            _ => &[],
        }
    }

    /// The values of a tile size that the kernel declares none for.
    pub fn tile_sizes(self, name: &str) -> &'static [u32] {
        match (self, name) {
            (Kind::Dots(Family::Plain), _) => &[16, 8, 32, 64],
            (Kind::Dots(Family::Pipelined | Family::Fed) | Kind::HeavyDots, "BM" | "BN") => &[64, 128, 16, 32, 256],
            (Kind::HeavyDots, _) => &[32, 16, 64, 128],
            (Kind::Dots(Family::Pipelined | Family::Fed), _) => &[64, 32, 128, 256, 512],
            (Kind::Dots(Family::Specialized), "BM") => &[64, 128, 16, 8, 32, 48, 80, 96, 144, 192, 256],
            (Kind::Dots(Family::Specialized), "BN") => &[64, 128, 256, 16, 32, 48, 96, 112, 160, 192],
            (Kind::Dots(Family::Specialized), _) => &[128, 64, 256],
            (Kind::DotsOnCpu, "BM") => &[64, 1, 2, 4, 8, 16, 32, 128, 256],
            (Kind::DotsOnCpu, "BN") => &[64, 32, 128, 256],
            (Kind::DotsOnCpu, _) => &[512, 64, 128, 256, 768, 1024, 2048, 4096],
            (Kind::NoDots, "BM") => &[1, 4, 16, 64],
            (Kind::NoDots, _) => &[256, 16, 64, 1024, 4096],
        }
    }
}
