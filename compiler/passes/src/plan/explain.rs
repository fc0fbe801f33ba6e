//! A plan in words, and the places where it runs below the target's speed.

use super::{AccessPlan, DotPlan, KernelPlan, LoopPlan, Overlap, Place, Planner, Route};
use crate::analysis::alignment::COPY_BYTES;
use crate::analysis::masks::{Bound, masks, repays_splitting};
use crate::analysis::outline::{AccessSite, DotSite, Misalignment};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fmt;
use tilewright_ir::{Dim, Engine, Facts, Inst, Kernel, Op};

/// A dot with fewer multiply-adds than this gains little from matrix instructions.
const SMALL_DOT: u64 = 16 * 16 * 16;
/// A smaller tile is mostly scales or indices, whose accesses cost little however narrow they are.
const LARGE_TILE: u64 = 1024;

/// A place where a kernel is slower than it could be, with the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Remark {
    /// Of the kernel's source; 0 if there is none.
    pub line: u32,
    pub reason: String,
    /// Whether it is likely to cost a large share of the speed, so that the user is told without asking.
    pub is_serious: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Explanation {
    /// The kernel's warps, registers and shared memory.
    budget: String,
    /// Each decision, with its line.
    decisions: BTreeSet<(u32, String)>,
    pub remarks: BTreeSet<Remark>,
    /// The line of the tile that takes the most registers.
    pub widest_line: u32,
}

impl Planner<'_> {
    pub fn explain(&self, plan: &KernelPlan) -> Explanation {
        let producer =
            if plan.producer_warps > 0 { format!(" and {} that copy", plan.producer_warps) } else { String::new() };
        let budget = format!(
            "{} warps that compute{producer}, about {} of {} registers a thread, {} bytes of shared memory",
            plan.schedule.warps, plan.registers.needed, plan.registers.limit, plan.shared.needed
        );
        let columns =
            plan.uses_tensor_memory().then(|| format!(", at least {} columns of tensor memory", plan.tensor.needed));
        let budget = budget + &columns.unwrap_or_default();
        let all = Explanation { budget, widest_line: self.outline.peak.line, ..Explanation::default() };
        let mut writer = Writer { planner: self, kernel: self.outline.kernel, plan, all };
        plan.dots.iter().zip(&self.outline.dots).for_each(|(dot, site)| writer.dot(dot, site));
        plan.accesses.iter().zip(&self.outline.accesses).for_each(|(access, site)| writer.access(access, site));
        plan.loops.iter().for_each(|it| writer.overlap(it));
        if let Some(inst) = plan.split_loop {
            let place = if plan.has_workspace { "global memory" } else { "their cluster's shared memory" };
            writer
                .decide(inst, format!("{} blocks share the loop, and their sums meet in {place}", plan.schedule.split));
        }
        let facts = Facts::of(self.outline.kernel);
        let is_split = repays_splitting(self.outline.kernel, self.gpu);
        let masks = self
            .outline
            .loops
            .iter()
            .filter(|_| is_split)
            .flat_map(|site| masks(self.outline.kernel, &facts, site.body));
        for mask in masks.filter(|mask| mask.bounds.iter().any(|bound| matches!(bound, Bound::Ordered { .. }))) {
            writer.decide(mask.inst, "the mask is applied only in the steps at the loop's edges".to_owned());
        }
        writer.all
    }
}

struct Writer<'a> {
    planner: &'a Planner<'a>,
    kernel: &'a Kernel,
    plan: &'a KernelPlan,
    all: Explanation,
}

impl Writer<'_> {
    fn decide(&mut self, inst: Inst, decision: String) {
        self.all.decisions.insert((self.kernel.insts[inst].line.0, decision));
    }

    fn remark(&mut self, inst: Inst, is_serious: bool, reason: String) {
        self.all.remarks.insert(Remark { line: self.kernel.insts[inst].line.0, reason, is_serious });
    }

    fn dot(&mut self, dot: &DotPlan, site: &DotSite) {
        let DotSite { elem, shape: [m, n], depth, .. } = *site;
        let name = format!("[{m}, {depth}] {elem} @ [{depth}, {n}] {elem}");
        let tiling = match &dot.tiling {
            Ok(tiling) => tiling,
            Err(why) => {
                let remedy = if self.planner.gpu.specializes_warps { ", or the schedule `mma_sync=1`" } else { "" };
                let reason = format!("{name} uses no tensor cores: {why}. Use tile sizes in multiples of 16{remedy}");
                self.remark(dot.inst, site.products() >= SMALL_DOT, reason);
                return self.decide(dot.inst, format!("{name}: plain multiply-adds"));
            }
        };
        let (mma, [down, across]) = (tiling.mma, tiling.groups);
        let unit = if mma.warps > 1 { "warpgroups" } else { "warps" };
        let extras = [
            (tiling.swap, ", transposed"),
            (dot.is_scaled, ", scaled and added in registers"),
            (dot.is_late, ", one step late"),
            (mma.uses_tensor_memory, ", in tensor memory"),
            (tiling.is_paired, ", by a CTA pair"),
        ];
        let extras: String = extras.into_iter().filter(|(holds, _)| *holds).map(|(_, text)| text).collect();
        let shape = format!("m{}n{}", tiling.rows, tiling.columns);
        self.decide(
            dot.inst,
            format!("{name}: {shape} matrix instructions for {} on {down}x{across} {unit}{extras}", mma.operand),
        );
        for (side, place) in ["left", "right"].into_iter().zip(dot.operands) {
            let place = match place {
                Place::Registers if mma.uses_tensor_memory => "registers, through tensor memory",
                Place::Registers => "registers",
                Place::Staged { .. } => "a multistage buffer",
                Place::Stored { before: Some(_), .. } => "shared memory, where it is stored before the loop",
                Place::Stored { .. } => {
                    let reason = "passes through registers, so it is stored to shared memory between two barriers";
                    let remedy =
                        "Load it as it is, in rows of a multiple of 32 bytes, or use the schedule `mma_sync=1`";
                    self.remark(dot.inst, false, format!("the {side} operand {reason}. {remedy}"));
                    "shared memory"
                }
            };
            self.decide(dot.inst, format!("the {side} operand comes from {place}"));
        }
    }

    fn access(&mut self, access: &AccessPlan, site: &AccessSite) {
        let op = &self.kernel.insts[access.inst].op;
        let Some(view) = op.view().filter(|_| !site.ty.is_scalar()) else { return };
        let (name, aligned) = (&self.kernel.tensors[view.tensor].name, access.mode.width * site.ty.elem.bytes());
        let bytes = if access.mode.is_realigned { COPY_BYTES } else { aligned };
        let how = match (access.route, op) {
            (Route::Staged(staged), _) => {
                let engine = match staged.engine {
                    Engine::Tma { multicast: true } => "a TMA multicast".to_owned(),
                    Engine::Tma { .. } if staged.is_halved => "TMA, one half in each block,".to_owned(),
                    Engine::Tma { .. } if access.mode.is_scattered => "TMA, four gathered rows at a time,".to_owned(),
                    Engine::Tma { .. } if access.mode.run > 1 => format!("TMA, in runs of {} rows,", access.mode.run),
                    Engine::Tma { .. } => "TMA".to_owned(),
                    Engine::Tdm => "TDM".to_owned(),
                    Engine::Async => format!("asynchronous copies of up to {bytes} bytes"),
                    Engine::Threads => format!("loads of up to {bytes} bytes"),
                };
                format!("copied by {engine} to a buffer with {} stages", self.plan.buffers[staged.buffer].slots)
            }
            (Route::Streamed, _) => {
                "loaded straight into the registers of the matrix instructions, past the caches".to_owned()
            }
            (Route::Tma { .. }, _) => "stored by TMA".to_owned(),
            (_, Op::Load(_)) => format!("loaded up to {bytes} bytes at a time"),
            (_, Op::Store(..)) => format!("stored up to {bytes} bytes at a time"),
            _ => return self.decide(access.inst, format!("{} of `{name}`: added atomically", site.ty)),
        };
        self.decide(access.inst, format!("{} of `{name}`: {how}", site.ty));
        if self.plan.unstaged > 0 && site.stageable.is_some() && matches!(access.route, Route::Direct) {
            let reason =
                format!("shared memory has no room for `{name}`, so each warp loads it by itself. Use smaller tiles");
            self.remark(access.inst, true, reason);
        }
        if site.is_strided && site.ty.elements() >= LARGE_TILE {
            let reason = "is accessed one element at a time, since the tile does not run along its last axis";
            self.remark(access.inst, true, format!("`{name}` {reason}. Store it with one of the tile's axes last"));
        } else if let Some(misalignment) = site.misalignment {
            let loss = match access.mode.is_realigned {
                true => "is shifted into place in registers".to_owned(),
                false => format!("is accessed {aligned} bytes at a time, not {COPY_BYTES}"),
            };
            let why = self.cause(misalignment, COPY_BYTES / site.ty.elem.bytes());
            self.remark(access.inst, false, format!("`{name}` {loss}: {why}"));
        } else if access.staged().is_some_and(|staged| staged.engine == Engine::Async)
            && self.planner.gpu.tma_box > 0
            && site.ty.shape.len() == 2
        {
            let why = "which needs rows of a multiple of 32 bytes with no end of their own, gathered only in runs of 8 or more";
            self.remark(access.inst, false, format!("`{name}` is not copied by TMA, {why}"));
        }
    }

    fn cause(&self, misalignment: Misalignment, width: u32) -> String {
        let rows = |length: &dyn fmt::Display| (format!("the length of its rows, {length},"), "Pad the rows");
        let (subject, remedy) = match misalignment {
            Misalignment::Rows(Dim::Static(size)) => rows(&size),
            Misalignment::Rows(Dim::Dynamic(arg)) => rows(&format!("`{}`", self.kernel.args[arg].name)),
            Misalignment::Strides => ("the start of each row".to_owned(), "Align the view to 16 bytes, or copy it"),
            Misalignment::Length => ("the span's length".to_owned(), "Round it up, and give the span an end"),
            Misalignment::Start => ("the span's start".to_owned(), "Compute it as a product"),
            Misalignment::End => ("the span's end".to_owned(), "Load the whole span, and mask it with `where`"),
        };
        format!("{subject} is not known to be a multiple of {width}. {remedy}")
    }

    fn overlap(&mut self, LoopPlan { inst, overlap }: &LoopPlan) {
        let how = match overlap {
            Overlap::CopiesAhead(_, 1) => "its copies run one step ahead".to_owned(),
            Overlap::CopiesAhead(_, steps) => format!("its copies run {steps} steps ahead"),
            Overlap::ReadsAhead(_) => {
                "its operands are read half a step ahead, among the matrix instructions".to_owned()
            }
            Overlap::Staggered(_) => "half of the warps multiply while the others read and copy".to_owned(),
            Overlap::LoadsAhead(_) => "its loads run one step ahead".to_owned(),
            Overlap::ReleaseBehind(_) => "its dots run on into the next step".to_owned(),
            Overlap::DotsBehind(_) if self.plan.schedule.pingpong == 1 => {
                "its last dots run beside the next step's arithmetic, and the warpgroups take turns".to_owned()
            }
            Overlap::DotsBehind(_) => "its last dots run beside the next step's arithmetic".to_owned(),
        };
        self.decide(*inst, format!("the loop is software-pipelined: {how}"));
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "  {}", self.budget)?;
        self.decisions.iter().try_for_each(|(line, decision)| writeln!(f, "  line {line}: {decision}"))
    }
}
