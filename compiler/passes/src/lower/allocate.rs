//! Completes the plan's shared memory with what follows from layouts, and refuses tiles that no thread could hold.

use crate::context::Context;
use crate::edit::{Uses, uses};
use crate::plan::KernelPlan;
use crate::plan::shared_memory::{BARRIER_BYTES, MAILBOX_SLOTS, place};
use crate::plan::tensor_memory::PRODUCTS_IN_FLIGHT;
use crate::{Refusal, Remark};
use std::ops::Range;
use tilewright_ir::{InstData, Kernel, Layout, Op, Owner, Partition, TmemOp, Value};

/// A tile passes through too small a scratch memory in rounds: at most about so many, of at least so many bytes.
const MOST_ROUNDS: u32 = 16;
const LEAST_ROUND_BYTES: u32 = 1024;

/// Where things other than buffers are in a block's shared memory.
#[derive(Clone, Debug)]
pub struct SharedMemory {
    /// Of each pipeline between partitions, the full barriers; the empty ones follow.
    pub barriers: Vec<u32>,
    /// Of each partition, the space through which its threads exchange values.
    pub scratch: Vec<Range<u32>>,
    /// The line of a tile that is too large for that space, and so passes through it in several rounds.
    pub remark: Option<Remark>,
    /// Where the first block of a cluster receives the others' tiles for a `ClusterSum`, after two barriers.
    pub inbox: Option<u32>,
    /// Where a cluster learns its next tile: full barriers, empty ones, and the numbers.
    pub mailbox: Option<u32>,
    /// A word that the computing warps set once the previous kernel has finished, for a producer that preloads.
    pub go_ahead: Option<u32>,
    /// The barriers of the products in tensor memory: those of their ends, and those at which a pair meets. The address of the columns follows.
    pub products: Option<u32>,
    pub bytes: u32,
}

/// The result may be more than a block can have.
pub fn allocate_shared(kernel: &mut Kernel, cx: Context, plan: &KernelPlan, partitions: &[Partition]) -> SharedMemory {
    let least = lay_out(kernel, cx, plan, partitions, 0);
    match plan.shared.limit.checked_sub(least.bytes) {
        None => lay_out(kernel, cx, plan, partitions, least.bytes - plan.shared.limit),
        Some(spare) if deepen_staging(kernel, cx, spare) => lay_out(kernel, cx, plan, partitions, 0),
        Some(_) => least,
    }
}

/// Spends `spare` bytes on more slots for the warps' TMA stores, up to one for each piece. All blocks store at about the same
/// time, so a piece can wait long for the cache to take it, and a warp without a free slot waits with it. Says whether it spent any.
fn deepen_staging(kernel: &mut Kernel, cx: Context, spare: u32) -> bool {
    let mut left = spare;
    for inst in kernel.walk(kernel.body) {
        let Op::TmaStore { value, staging, .. } = kernel.insts[inst].op else { continue };
        let elements = kernel.ty(value).elements() as u32;
        let (buffer, warps) = (&mut kernel.buffers[staging], cx.schedule.warps);
        let (pieces, each) = (elements / (buffer.rows * buffer.columns * warps), buffer.stride * warps);
        // Slots that cut the pieces evenly take turns from one tile to the next.
        let fits = |slots: &u32| (*slots == 2 || pieces.is_multiple_of(*slots)) && (slots - 1) * each <= left;
        if let Some(slots) = (2..=pieces).rfind(fits) {
            (buffer.slots, left) = (slots * warps, left - (slots - 1) * each);
        }
    }
    left < spare
}

/// `cut` is the bytes that the computing partition's scratch memory should give up.
fn lay_out(kernel: &mut Kernel, cx: Context, plan: &KernelPlan, partitions: &[Partition], cut: u32) -> SharedMemory {
    let mut end = place(&mut kernel.buffers, &plan.lifetimes);
    let mut take = |bytes: u32, alignment: u32| {
        let start = end.checked_next_multiple_of(alignment).unwrap_or(u32::MAX);
        end = start.saturating_add(bytes);
        start
    };
    let (uses, mut remark) = (uses(kernel, kernel.body), None);
    let scratch_of = |partition: &Partition| {
        let insts = kernel.walk(partition.body).into_iter().map(|inst| &kernel.insts[inst]);
        let (exchanged, line) =
            insts.clone().map(|it| (exchanged_bytes(kernel, &uses, it), it.line.0)).max().unwrap_or_default();
        let room = exchanged.saturating_sub(cut).max(exchanged / MOST_ROUNDS).max(LEAST_ROUND_BYTES) / 128 * 128;
        let room = if cut > 0 && partition.first_warp == 0 { room.min(exchanged) } else { exchanged };
        let bytes = insts.map(|inst| combined_bytes(kernel, cx, partition, inst, cut > 0)).fold(room, u32::max);
        if bytes < exchanged {
            let reason = format!(
                "a tile changes layout through shared memory in {} rounds, for lack of room. Use smaller tiles",
                exchanged.div_ceil(bytes)
            );
            remark = Some(Remark { line, reason, is_serious: false });
        }
        let start = take(bytes, 16);
        start..start.saturating_add(bytes)
    };
    let scratch = partitions.iter().map(scratch_of).collect();
    let between_partitions = kernel.pipelines.values().filter(|pipeline| !pipeline.local);
    let barriers = between_partitions.map(|pipeline| take(2 * pipeline.slots * BARRIER_BYTES, BARRIER_BYTES)).collect();
    let inbox_bytes = |op: &Op| {
        Some(2 * BARRIER_BYTES + (kernel.cluster - 1) * sent_bytes(kernel, cx.schedule.warps * cx.gpu.lanes, op)?)
    };
    let inbox =
        kernel.ops(kernel.body).find_map(inbox_bytes).filter(|_| !plan.has_workspace).map(|bytes| take(bytes, 16));
    let mailbox = (cx.schedule.queue == 1).then(|| take(3 * MAILBOX_SLOTS * BARRIER_BYTES, BARRIER_BYTES));
    let go_ahead = kernel.ops(kernel.body).any(|op| matches!(op, Op::Reserve(_))).then(|| take(4, 4));
    let columns = kernel
        .ops(kernel.body)
        .find_map(|op| if let Op::Tmem(TmemOp::Allocate(count)) = *op { Some(count) } else { None });
    let products = columns.map(|_| take((2 * PRODUCTS_IN_FLIGHT + 1) * BARRIER_BYTES, BARRIER_BYTES));
    // Blocks of two clusters could each hold the columns that the other's partner waits for. So no more may fit than can allocate.
    let crowded = |columns| cx.gpu.processor_shared_bytes / (cx.gpu.tensor_columns / columns + 1);
    let least = columns.filter(|_| kernel.cluster > 1).map_or(0, crowded);
    SharedMemory { barriers, scratch, remark, inbox, mailbox, go_ahead, products, bytes: end.max(least) }
}

/// A block's part of split-K's sums, 16 bytes from a thread at a time.
pub fn sent_bytes(kernel: &Kernel, threads: u32, op: &Op) -> Option<u32> {
    let (Op::ClusterSum(values) | Op::WorkspaceSum { values, .. }) = op else { return None };
    let registers: u32 = values.iter().filter_map(|&value| kernel.layout(value)).map(Layout::registers).sum();
    Some(4 * registers.next_multiple_of(4) * threads)
}

/// Whether a `Reshape` leaves every element in its thread and register.
pub fn reshapes_in_place(kernel: &Kernel, from: Value, to: Value) -> bool {
    let moved = kernel.layout(from).and_then(|layout| layout.reshaped(&kernel.ty(from).shape, &kernel.ty(to).shape));
    moved.is_some() && moved.as_ref() == kernel.layout(to)
}

/// How many warps hold different parts of an axis.
pub fn warps_along(layout: &Layout, axis: usize) -> u32 {
    layout.digits(axis).iter().filter(|digit| matches!(digit.owner, Owner::Warp { .. })).map(|d| d.size).product()
}

/// The elements from one row of a tile to the next when it changes layout through scratch. The gap moves each row
/// of a wide tile to other banks.
pub fn exchange_pitch(shape: &[u32], elem_bytes: u32) -> u32 {
    match *shape {
        [.., _, columns] if (columns * elem_bytes).is_multiple_of(64) => columns + 16 / elem_bytes,
        _ => shape.last().copied().unwrap_or(1),
    }
}

/// The bytes of a tile that changes threads.
fn exchanged_bytes(kernel: &Kernel, uses: &Uses, inst: &InstData) -> u32 {
    match inst.op {
        Op::Atomic(..) if uses[inst.results[0]].is_empty() => 0,
        Op::Reshape(value) if reshapes_in_place(kernel, value, inst.results[0]) => 0,
        Op::Convert(value) | Op::Reshape(value) | Op::Atomic(_, value, _) => {
            let ty = kernel.ty(value);
            let rows: u32 = ty.shape.iter().rev().skip(1).product();
            rows * exchange_pitch(&ty.shape, ty.elem.bytes()) * ty.elem.bytes()
        }
        _ => 0,
    }
}

/// The bytes of the partial results that the warps of a reduction or a scan give each other.
fn combined_bytes(kernel: &Kernel, cx: Context, partition: &Partition, inst: &InstData, is_short: bool) -> u32 {
    let layout = |value: Value| kernel.layout(value).expect("tiles have their layouts");
    match inst.op {
        Op::Reduce { value, axis, .. } if warps_along(layout(value), axis) > 1 => {
            let kept = layout(value).without(axis);
            kernel.ty(value).elem.bytes()
                * warps_along(layout(value), axis)
                * (0..kept.rank()).map(|axis| kept.extent(axis)).product::<u32>()
        }
        // Whether the block was the last.
        Op::WorkspaceSum { .. } => 4,
        // One total of each thread, and as many more at once as there is room for.
        Op::Scan { value, axis } if warps_along(layout(value), axis) > 1 => {
            let totals = layout(value).registers() / layout(value).run(axis);
            kernel.ty(value).elem.bytes() * partition.warps * cx.gpu.lanes * if is_short { 1 } else { totals }
        }
        _ => 0,
    }
}

/// The most elements of one tile in a thread. Past its registers, they spill.
const MAX_ELEMENTS: u32 = 1024;
/// The most operations on single registers in a partition. The time to compile grows faster than they do.
pub const MAX_OPERATIONS: u32 = 60_000;

/// Refuses a tile that no thread could hold, or too much code, before any time goes into compiling it.
pub fn check_tiles(kernel: &Kernel, cx: Context, partition: &Partition) -> Result<(), Refusal> {
    let mut operations = 0;
    for inst in kernel.walk(partition.body).into_iter().map(|inst| &kernel.insts[inst]) {
        for &value in &inst.results {
            let each = kernel.layout(value).map_or(1, Layout::registers);
            if each > MAX_ELEMENTS {
                let reason = format!(
                    "a tile of {} is too large for the target: each thread of {} warps would hold {each} elements, \
                     and has {} registers",
                    kernel.ty(value),
                    partition.warps,
                    cx.gpu.thread_registers
                );
                return Err(Refusal::at(inst.line, reason));
            }
            operations +=
                each * u32::from(!matches!(inst.op, Op::Broadcast { .. } | Op::AddStrip { .. } | Op::MmaWait { .. }));
            if operations > MAX_OPERATIONS {
                let reason =
                    format!("the kernel is too long for the target: each thread has over {MAX_OPERATIONS} operations");
                return Err(Refusal::at(inst.line, reason + "; use `range` for `unroll`, or smaller tiles"));
            }
        }
    }
    Ok(())
}
