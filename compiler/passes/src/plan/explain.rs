//! What the passes made of a kernel's dots, copies and memory, and where it runs below the target's speed.

use crate::context::Context;
use crate::plan::copies::{COPY_BYTES, access_width};
use crate::plan::tiling::dot_tiling;
use crate::{Gpu, Prepared, Scheduled};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::fmt;
use tilewright_ir::{Dim, Engine, Facts, Index, InstData, Kernel, Layout, Op, Operand, View};

/// A dot with fewer multiply-adds than this gains little from matrix instructions.
const SMALL_DOT: u64 = 16 * 16 * 16;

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
    /// The kernel's warps and shared memory.
    budget: String,
    /// Each decision, with its line.
    decisions: BTreeSet<(u32, String)>,
    pub remarks: BTreeSet<Remark>,
    /// The line of the tile that takes the most registers.
    pub widest_line: u32,
}

impl Explanation {
    pub fn of(prepared: &Prepared, Scheduled { kernel, roles, shared, .. }: &Scheduled, gpu: &Gpu) -> Explanation {
        let cx = Context { gpu: &gpu.under(&prepared.schedule), schedule: &prepared.schedule };
        let producer = roles.get(1).map_or(String::new(), |role| format!(" and {} that copy", role.warps));
        let budget =
            format!("{} warps that compute{producer}, {} bytes of shared memory", roles[0].warps, shared.bytes);
        let mut all = Explanation { budget, ..Explanation::default() };
        for inst in prepared.kernel.walk(prepared.kernel.body) {
            all.dot(&prepared.kernel, cx, &prepared.kernel.insts[inst]);
        }
        let (facts, mut widest) = (Facts::of(kernel), 0);
        for data in kernel.walk(kernel.body).into_iter().map(|inst| &kernel.insts[inst]) {
            all.access(kernel, &facts, cx, data);
            all.operands(kernel, data);
            let held = data.results.iter().filter_map(|&value| kernel.layout(value)).map(Layout::registers).max();
            if let Some(held) = held.filter(|&held| held > widest && data.line.0 > 0) {
                (widest, all.widest_line) = (held, data.line.0);
            }
        }
        all
    }

    fn remark(&mut self, data: &InstData, is_serious: bool, reason: String) {
        self.remarks.insert(Remark { line: data.line.0, reason, is_serious });
    }

    fn dot(&mut self, kernel: &Kernel, cx: Context, data: &InstData) {
        let Op::Dot { a, b, acc } = data.op else { return };
        let dot = format!("{} @ {}", kernel.ty(a), kernel.ty(b));
        let how = match dot_tiling(kernel, cx, [a, b], acc) {
            Ok(tiling) => {
                let (mma, [down, across]) = (tiling.mma, tiling.groups);
                let unit = if mma.warps > 1 { "warpgroups" } else { "warps" };
                let shape = format!("m{}n{}", mma.rows, tiling.instruction_columns);
                let order = if tiling.swap { ", transposed" } else { "" };
                format!("{shape} matrix instructions for {} on {down}x{across} {unit}{order}", mma.operand)
            }
            Err(why) => {
                let is_large = kernel.ty(acc).elements() * u64::from(kernel.ty(a).shape[1]) >= SMALL_DOT;
                let remedy = if cx.gpu.specializes_warps { ", or the schedule `mma_sync=1`" } else { "" };
                let reason = format!("{dot} uses no tensor cores: {why}. Use tile sizes in multiples of 16{remedy}");
                self.remark(data, is_large, reason);
                "plain multiply-adds".to_owned()
            }
        };
        self.decisions.insert((data.line.0, format!("{dot}: {how}")));
    }

    fn operands(&mut self, kernel: &Kernel, data: &InstData) {
        let (Op::Mma { a, b, .. } | Op::ScaledMma { a, b, .. }) = data.op else { return };
        for (name, operand) in [("left", a), ("right", b)] {
            let place = match operand {
                Operand::Registers(_) => "registers",
                Operand::Shared { slot, .. } if kernel.buffers[slot.buffer].ring.is_some() => "a multistage buffer",
                Operand::Shared { .. } => {
                    let reason = "passes through registers, so it is stored to shared memory between two barriers";
                    let remedy =
                        "Load it as it is, in rows of a multiple of 32 bytes, or use the schedule `mma_sync=1`";
                    self.remark(data, false, format!("the {name} operand {reason}. {remedy}"));
                    "shared memory"
                }
            };
            self.decisions.insert((data.line.0, format!("the {name} operand comes from {place}")));
        }
    }

    fn access(&mut self, kernel: &Kernel, facts: &Facts, cx: Context, data: &InstData) {
        let Some(view) = data.op.view().filter(|view| !kernel.view_type(view).is_scalar()) else { return };
        let (tensor, ty) = (&kernel.tensors[view.tensor], kernel.view_type(view));
        let bytes = access_width(kernel, facts, view) * tensor.elem.bytes();
        let how = match data.op {
            Op::Copy { to, engine, .. } => {
                let engine = match engine {
                    Engine::Bulk { multicast: true } => "a TMA multicast".to_owned(),
                    Engine::Bulk { .. } => "TMA".to_owned(),
                    Engine::Async => format!("asynchronous copies of up to {bytes} bytes"),
                    Engine::Threads => format!("loads of up to {bytes} bytes"),
                };
                format!("copied by {engine} to a buffer with {} stages", kernel.buffers[to.buffer].slots)
            }
            Op::BulkStore { .. } => "stored by TMA".to_owned(),
            Op::Load(_) => format!("loaded up to {bytes} bytes at a time"),
            Op::Store(..) => format!("stored up to {bytes} bytes at a time"),
            _ => "added atomically".to_owned(),
        };
        self.decisions.insert((data.line.0, format!("{ty} of `{}`: {how}", tensor.name)));
        if let Some(why) =
            why_narrow(kernel, facts, view).filter(|_| bytes < COPY_BYTES && !matches!(data.op, Op::AtomicAdd(..)))
        {
            self.remark(
                data,
                false,
                format!("`{}` is accessed {bytes} bytes at a time, not {COPY_BYTES}: {why}", tensor.name),
            );
        } else if matches!(data.op, Op::Copy { engine: Engine::Async, .. })
            && cx.gpu.bulk_box > 0
            && ty.shape.len() == 2
        {
            let why =
                "which takes only boxes: no gathered rows, no span with an end, and rows of a multiple of 32 bytes";
            self.remark(data, false, format!("`{}` is not copied by TMA, {why}", tensor.name));
        }
    }
}

/// What keeps the accesses of a view whose rows are long enough from having the full width.
fn why_narrow(kernel: &Kernel, facts: &Facts, view: &View) -> Option<String> {
    let tensor = &kernel.tensors[view.tensor];
    let (width, dim) = (COPY_BYTES / tensor.elem.bytes(), *tensor.dims.last()?);
    let &Index::Span { start, len, end } = view.index.last()? else { return None };
    let (subject, remedy) = match dim {
        _ if len < width => return None,
        _ if kernel.known_multiple(dim).is_multiple_of(width) => {
            match end.filter(|_| facts.get(start).is_multiple_of(width)) {
                _ if !len.is_multiple_of(width) => {
                    ("the span's length is".to_owned(), "Round it up, and give the span an end")
                }
                Some(_) => ("the span's end is".to_owned(), "Load the whole span, and mask it with `where`"),
                None => ("the span's start is".to_owned(), "Compute it as a product"),
            }
        }
        Dim::Static(size) => (format!("the length of its rows, {size}, is"), "Pad the rows"),
        Dim::Dynamic(arg) => (format!("the length of its rows, `{}`, is", kernel.args[arg].name), "Pad the rows"),
    };
    Some(format!("{subject} not known to be a multiple of {width}. {remedy}"))
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "  {}", self.budget)?;
        self.decisions.iter().try_for_each(|(line, decision)| writeln!(f, "  line {line}: {decision}"))
    }
}
