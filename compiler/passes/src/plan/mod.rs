//! Decides how a kernel runs with a schedule, before any pass changes it.
//!
//! The cost model prices a [`KernelPlan`], `--explain` prints it, and the passes of `lower` carry it out. What a plan leaves
//! open is only what follows from the tiles' layouts: conversions between those, and the scratch memory that they take.

mod accesses;
pub mod buffers;
mod dots;
pub mod explain;
mod fragments;
mod pipelines;
mod registers;
pub mod shared_memory;
mod streaming;
pub mod tensor_memory;
pub mod tiling;

use crate::analysis::outline::{AccessSite, Outline, Scaling, check_last_arrival};
use crate::context::Context;
use crate::{Gpu, Refusal, Schedule};
use cranelift_entity::PrimaryMap;
use std::ops::Range;
use tilewright_ir::{
    AccessMode, Buffer, BufferData, Engine, Few, Inst, Kernel, MmaPlan, Pipeline, PipelineData, Value,
};
use tiling::{Misfit, Tiling};

#[derive(Clone, Debug, Default)]
pub struct KernelPlan {
    pub schedule: Schedule,
    /// Every dot, and every load, store or atomic, in the order of the kernel's text.
    pub dots: Vec<DotPlan>,
    pub accesses: Vec<AccessPlan>,
    pub(crate) groups: Vec<Group>,
    /// The loops that are software-pipelined.
    pub loops: Vec<LoopPlan>,
    /// How many loads go straight to registers only because shared memory has no room for them.
    pub unstaged: usize,
    /// Whether what is loaded once for a tile has a single slot, and stores do without TMA, to make room for a second stage.
    pub is_tight: bool,
    /// The loop that the blocks of a tile divide among them.
    pub(crate) split_loop: Option<Inst>,
    /// The bytes of their sums that the other blocks send to the one that adds them up.
    pub sent_bytes: u32,
    /// Whether those pass through the workspace in global memory, and not through a cluster's shared memory.
    pub has_workspace: bool,
    pub buffers: PrimaryMap<Buffer, BufferData>,
    pub pipelines: PrimaryMap<Pipeline, PipelineData>,
    /// For each buffer, the places in the kernel's text at which it is in use.
    pub(crate) lifetimes: Vec<Range<u32>>,
    /// The warps that only copy; 0 if the kernel is not warp-specialised.
    pub producer_warps: u32,
    /// The registers of a computing thread and of a copying one, if they trade.
    pub(crate) traded_registers: Option<[u32; 2]>,
    pub registers: Budget,
    pub shared: Budget,
    /// Columns of tensor memory.
    pub tensor: Budget,
}

/// Registers of a computing thread, or a block's bytes of shared memory or columns of tensor memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Budget {
    /// An estimate.
    pub needed: u32,
    pub limit: u32,
}

#[derive(Clone, Debug)]
pub struct DotPlan {
    pub inst: Inst,
    /// Its matrix instruction and warp grid, or why it gets plain multiply-adds.
    pub tiling: Result<Tiling, Misfit>,
    /// Where the instruction finds the left and the right operand. An instruction that uses tensor memory finds there what is
    /// in registers.
    pub operands: [Place; 2],
    pub(crate) scaling: Option<Scaling>,
    /// Whether the products are summed from zero, and are then scaled and added by ordinary arithmetic.
    pub is_scaled: bool,
    /// Whether each operand comes from another dot's accumulator, and whether the result is reduced along each axis.
    pub takes_sums: [bool; 2],
    pub is_reduced: [bool; 2],
    /// Whether it runs one step behind the rest of its loop.
    pub is_late: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In the buffer that the access of that number fills. If `transposed`, that holds `[K, rows]`.
    Staged {
        access: usize,
        transposed: bool,
    },
    Registers,
    /// It is computed in registers and stored to this buffer, between two barriers.
    Stored {
        buffer: Buffer,
        transposed: bool,
        /// The outermost loop in which it does not change. It is stored once, before that.
        before: Option<Inst>,
    },
}

#[derive(Clone, Debug)]
pub struct AccessPlan {
    pub inst: Inst,
    pub mode: AccessMode,
    pub route: Route,
}

#[derive(Clone, Copy, Debug)]
pub enum Route {
    /// Between the tensor and the computing threads' registers.
    Direct,
    /// A weight that each warp loads for itself, one step ahead, as the fragments of its matrix instructions.
    Streamed,
    Staged(Staged),
    /// A store of the accumulator of `plan`, through a buffer of each warp.
    Tma {
        staging: Buffer,
        plan: MmaPlan,
    },
}

/// A load that passes through a multistage buffer.
#[derive(Clone, Copy, Debug)]
pub struct Staged {
    pub buffer: Buffer,
    pub engine: Engine,
    /// Whether threads read it from there into registers. If not, matrix instructions read it where it lies.
    pub is_read_back: bool,
    /// The tile that the buffer holds: what is loaded, or a conversion of it.
    pub(crate) tile: Value,
    /// Whether it is converted on its way, and whether it is transposed.
    pub is_converted: bool,
    pub is_transposed: bool,
    /// Whether each block of a CTA pair loads and holds only its half of the rows.
    pub is_halved: bool,
}

/// Staged loads of one region that fill one slot together.
#[derive(Clone, Debug)]
pub(crate) struct Group {
    pub loads: Few<usize>,
    pub pipeline: Pipeline,
    /// Whether the pipeline has the depth that `stages` asks for.
    pub is_deep: bool,
    /// The instruction of the region after which the slot is free.
    pub last_reader: Inst,
}

/// How the steps of a loop overlap. Stage 0 is the step that the loop's index names.
#[derive(Clone, Debug)]
pub struct LoopPlan {
    pub inst: Inst,
    pub overlap: Overlap,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Overlap {
    /// The computing warps fill this pipeline themselves, so many steps ahead. A producer runs ahead of its own accord.
    CopiesAhead(Pipeline, u32),
    /// As that, and the operands of the dots are read from it half a step ahead, among the matrix instructions.
    ReadsAhead(Pipeline),
    /// As `CopiesAhead`, and half of the warps multiply while the others read and copy.
    Staggered(Pipeline),
    /// These loads run one step ahead, into registers.
    LoadsAhead(Few<Inst>),
    /// The dots run on into the next step, so this pipeline's slot is released one step late.
    ReleaseBehind(Pipeline),
    /// These dots, and all that depends on them, run one step late.
    DotsBehind(Few<Inst>),
}

impl KernelPlan {
    /// Whether a load can give up its buffer, as the last way to save shared memory. Only warp-level instructions take both
    /// operands from registers.
    pub(crate) fn can_unstage(&self) -> bool {
        self.schedule.stages == 1
            && self.schedule.resident == 1
            && self.pipelines.values().any(|pipeline| pipeline.local)
    }
}

impl AccessPlan {
    pub fn staged(&self) -> Option<Staged> {
        if let Route::Staged(staged) = self.route { Some(staged) } else { None }
    }
}

impl Budget {
    pub fn excess(self) -> u32 {
        self.needed.saturating_sub(self.limit)
    }
}

/// Plans one prepared kernel for any number of schedules.
pub struct Planner<'k> {
    outline: Outline<'k>,
    gpu: &'k Gpu,
}

impl<'k> Planner<'k> {
    /// `gpu` is the target as the schedules [use it](Gpu::under).
    pub fn new(kernel: &'k Kernel, gpu: &'k Gpu) -> Planner<'k> {
        Planner { outline: Outline::of(kernel, !gpu.specializes_warps), gpu }
    }

    pub fn plan(&self, schedule: &Schedule) -> Result<KernelPlan, Refusal> {
        self.plan_from(schedule, false, 0)
    }

    /// The same with fewer `stages`, if the schedule's do not fit or have no loop to serve.
    pub fn plan_deepest(&self, schedule: &Schedule) -> Result<KernelPlan, Refusal> {
        self.plan_from(schedule, true, 0)
    }

    /// Leaves so many of the largest loads unstaged, or as many more as it takes for the buffers to fit.
    pub(crate) fn plan_from(
        &self,
        schedule: &Schedule,
        trims_stages: bool,
        unstaged: usize,
    ) -> Result<KernelPlan, Refusal> {
        let start =
            |unstaged, is_tight| KernelPlan { schedule: schedule.clone(), unstaged, is_tight, ..KernelPlan::default() };
        let mut plan = self.make(start(unstaged, false), trims_stages)?;
        let is_roomy = |plan: &KernelPlan| plan.shared.excess() == 0 && plan.schedule.stages > 1;
        if !is_roomy(&plan)
            && schedule.stages > 1
            && plan.groups.iter().any(|group| !group.is_deep)
            && plan.producer_warps > 0
        {
            plan = self.make(start(unstaged, true), trims_stages).ok().filter(is_roomy).unwrap_or(plan);
        }
        while let Err(refusal) = shared_memory::check(shared_memory::certain_bytes(&plan), plan.shared.limit) {
            let unstaged = plan.can_unstage().then_some(plan.unstaged + 1).ok_or(refusal)?;
            plan = self.make(KernelPlan { schedule: plan.schedule, ..start(unstaged, false) }, trims_stages)?;
        }
        Ok(plan)
    }

    /// `start` has the schedule, and says how shared memory is to be saved.
    fn make(&self, start: KernelPlan, trims_stages: bool) -> Result<KernelPlan, Refusal> {
        let schedule = &start.schedule.clone();
        let (outline, cx) = (&self.outline, Context::new(self.gpu, schedule)?);
        let split_loop = self.check_clusters(cx)?;
        let dots = dots::select_instructions(outline, cx)?;
        let sums = split_loop.iter().flat_map(|&inst| &outline.kernel.insts[inst].results);
        let sent_bytes = sums
            .map(|&sum| 4 * (schedule.split - 1) * outline.kernel.ty(sum).elements() as u32)
            .fold(0, u32::saturating_add);
        let has_workspace = cx.splits_through_workspace();
        split_loop.filter(|_| has_workspace).map_or(Ok(()), |inst| check_last_arrival(outline, inst))?;
        let mut plan = KernelPlan { dots, split_loop, sent_bytes, has_workspace, ..start };
        let streamed = streaming::stream_weights(&mut plan, outline, cx);
        accesses::route_loads(&mut plan, outline, cx, &streamed);
        dots::place_operands(&mut plan, outline);
        tensor_memory::pair_blocks(&mut plan, outline, cx);
        pipelines::group_loads(&mut plan, outline, cx);
        accesses::route_stores(&mut plan, outline, cx);
        shared_memory::fit_stages(&mut plan, outline, cx, trims_stages);
        let schedule = &plan.schedule.clone();
        let cx = Context { schedule, ..cx };
        check_knobs(&plan, outline, cx)?;
        pipelines::overlap_steps(&mut plan, outline, cx)?;
        streaming::reload_ahead(&mut plan, outline);
        registers::budget(&mut plan, outline, cx)?;
        tensor_memory::budget(&mut plan, outline, cx)?;
        Ok(plan)
    }

    /// Gives the loop that split-K divides.
    fn check_clusters(&self, cx: Context) -> Result<Option<Inst>, Refusal> {
        let (&Schedule { cluster, cluster_axis, split, queue, .. }, axes) = (cx.schedule, self.outline.axes());
        if split > 1 && queue == 1 && cx.splits_through_workspace() {
            let reason = "`queue` must be 0 where the parts of a `split` meet in a workspace";
            return Err(Refusal::of_fields(&["split", "cluster", "queue"], reason));
        } else if cluster_axis as usize >= axes {
            let reason = format!("`cluster_axis` is {cluster_axis}, but `tiles` has {axes} axes");
            return Err(Refusal::of_fields(&["cluster_axis"], reason));
        }
        let split_loop = (split > 1).then(|| self.outline.summing_loop()).transpose()?;
        if cluster * split > 1 && !self.outline.suits_clusters() {
            let fields = if cluster > 1 { &["cluster"] } else { &["split"] };
            let kind = "a kernel with atomics, or whose loops or branches depend on a tensor that it writes";
            return Err(Refusal::of_fields(fields, format!("`{}` must be 1 in {kind}", fields[0])));
        }
        Ok(split_loop)
    }
}

/// Refuses a knob that this kernel gives nothing to act on.
fn check_knobs(plan: &KernelPlan, outline: &Outline, Context { schedule, gpu }: Context) -> Result<(), Refusal> {
    let has_mma = plan.dots.iter().any(|dot| dot.tiling.is_ok());
    let copies_weight = |(access, site): (&AccessPlan, &AccessSite)| {
        site.is_weight && access.staged().is_some_and(|staged| matches!(staged.engine, Engine::Tma { .. }))
    };
    let reason = if (schedule.swap == 1 || schedule.across > 1) && !has_mma {
        format!("`{}` needs a dot that fits a matrix instruction", if schedule.swap == 1 { "swap" } else { "across" })
    } else if schedule.stages > 1 && plan.pipelines.is_empty() && !outline.has_streams() {
        "`stages` must be 1: no load feeds a matrix instruction or steps with a loop, so there is nothing to stage"
            .to_owned()
    } else if schedule.stages > 2 && plan.pipelines.is_empty() {
        "`stages` must be 1 or 2: no load feeds a matrix instruction, so loads that run ahead wait in registers"
            .to_owned()
    } else if schedule.stages > 1 && !plan.pipelines.is_empty() && !plan.groups.iter().any(|group| group.is_deep) {
        "`stages` must be 1: no staged load is in a loop, so there is no later step to load for".to_owned()
    } else if (schedule.resident > 1 || schedule.queue == 1) && plan.pipelines.is_empty() {
        "`resident` must be 1 and `queue` 0: without staged loads, as many blocks run at once as fit".to_owned()
    } else if schedule.cluster > 1 && !plan.is_paired() && !plan.pipelines.values().any(|pipeline| pipeline.clustered) {
        let (Schedule { cluster, cluster_axis, .. }, rows) = (schedule, 8 * schedule.cluster);
        let reason = format!(
            "`cluster` is {cluster}, but neighbours along axis {cluster_axis} of `tiles` have no TMA copy in common whose \
             rows are a multiple of {rows}"
        );
        return Err(Refusal::of_fields(&["cluster", "cluster_axis", "swap", "warps"], reason));
    } else if schedule.stream == 1 && !gpu.deals_pairs() {
        if plan.accesses.iter().any(|access| matches!(access.route, Route::Streamed)) {
            return Ok(());
        }
        let reason = "`stream` needs a weight that is loaded in aligned rows along K, each of which only one warp multiplies. \
                      A weight is a tensor with no dynamic dimension";
        return Err(Refusal::of_fields(&["stream", "warps", "swap", "across"], reason));
    } else if schedule.stream == 1 && !plan.accesses.iter().zip(&outline.accesses).any(copies_weight) {
        let reason = "`stream` needs a TMA copy from a tensor with no dynamic dimension";
        return Err(Refusal::of_fields(Refusal::CACHE_HINTS, reason));
    } else {
        return Ok(());
    };
    Err(Refusal::new(reason))
}
