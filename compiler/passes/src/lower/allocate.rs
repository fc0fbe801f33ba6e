//! Places buffers, barriers and scratch in shared memory, shares out the registers, and refuses what does not fit.

use crate::Refusal;
use crate::context::Context;
use crate::lower::split_roles::GROUP_WARPS;
use crate::plan::copies::copy_layout;
use crate::plan::tiling::Tiling;
use tilewright_ir::{Engine, InstData, Kernel, Layout, Op, Operand, Owner, Role, Value};

/// A ring between roles has two barriers for each slot: full and empty.
pub const BARRIER_BYTES: u32 = 8;

/// How many tiles the producer can be ahead.
pub const MAILBOX_SLOTS: u32 = 8;

/// Where things other than buffers are in a block's shared memory.
#[derive(Clone, Debug)]
pub struct SharedMemory {
    /// Of each ring between roles, the full barriers; the empty ones follow.
    pub barriers: Vec<u32>,
    /// Of each role, the space through which its threads exchange values.
    pub scratch: Vec<u32>,
    /// Where the first block of a cluster receives the others' tiles for a `ClusterSum`, after two barriers.
    pub inbox: Option<u32>,
    /// Where a cluster learns its next tile: full barriers, empty ones, and the numbers.
    pub mailbox: Option<u32>,
    pub bytes: u32,
}

pub fn allocate_shared(kernel: &mut Kernel, cx: Context, roles: &[Role]) -> SharedMemory {
    let mut end = 0u32;
    let mut take = |bytes: u32, alignment: u32| {
        let start = end.checked_next_multiple_of(alignment).unwrap_or(u32::MAX);
        end = start.saturating_add(bytes);
        start
    };
    let mut buffers: Vec<_> = kernel.buffers.values_mut().collect();
    buffers.sort_by_key(|buffer| std::cmp::Reverse(buffer.alignment()));
    for buffer in buffers {
        buffer.stride = buffer.slot_bytes().next_multiple_of(buffer.alignment());
        buffer.offset = take(buffer.stride * buffer.slots, buffer.alignment());
    }
    let scratch_of = |role: &Role| {
        let needs = kernel.walk(role.body).into_iter().map(|inst| scratch_bytes(kernel, cx, role, &kernel.insts[inst]));
        take(needs.max().unwrap_or(0), 16)
    };
    let scratch = roles.iter().map(scratch_of).collect();
    let between_roles = kernel.rings.values().filter(|ring| !ring.local);
    let barriers = between_roles.map(|ring| take(2 * ring.slots * BARRIER_BYTES, BARRIER_BYTES)).collect();
    let inbox_bytes = |op: &Op| Some(2 * BARRIER_BYTES + (kernel.cluster - 1) * sent_bytes(kernel, cx, op)?);
    let inbox = kernel.ops(kernel.body).find_map(inbox_bytes).map(|bytes| take(bytes, 16));
    let mailbox = (cx.schedule.queue == 1).then(|| take(3 * MAILBOX_SLOTS * BARRIER_BYTES, BARRIER_BYTES));
    SharedMemory { barriers, scratch, inbox, mailbox, bytes: end }
}

/// What each other block sends to the first for a `ClusterSum`, 16 bytes from a thread at a time.
pub fn sent_bytes(kernel: &Kernel, cx: Context, op: &Op) -> Option<u32> {
    let Op::ClusterSum(values) = op else { return None };
    let registers: u32 = values.iter().filter_map(|&value| kernel.layout(value)).map(Layout::registers).sum();
    Some(4 * registers.next_multiple_of(4) * cx.schedule.warps * cx.gpu.lanes)
}

/// Whether a `Reshape` leaves every element in its thread and register.
pub fn reshapes_in_place(kernel: &Kernel, from: Value, to: Value) -> bool {
    let moved = kernel.layout(from).and_then(|layout| layout.reshaped(&kernel.ty(from).shape, &kernel.ty(to).shape));
    moved.is_some() && moved.as_ref() == kernel.layout(to)
}

/// The shared memory that each block may have.
pub fn shared_limit(cx: Context) -> u32 {
    let share = cx.gpu.processor_shared_bytes / cx.schedule.resident - cx.gpu.reserved_shared_bytes;
    share.min(cx.gpu.shared_bytes)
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

fn scratch_bytes(kernel: &Kernel, cx: Context, role: &Role, inst: &InstData) -> u32 {
    let layout = |value: Value| kernel.layout(value).expect("tiles have their layouts");
    match inst.op {
        Op::Reshape(value) if reshapes_in_place(kernel, value, inst.results[0]) => 0,
        Op::Convert(value) | Op::Reshape(value) | Op::AtomicAdd(_, value) => {
            let ty = kernel.ty(value);
            let rows: u32 = ty.shape.iter().rev().skip(1).product();
            rows * exchange_pitch(&ty.shape, ty.elem.bytes()) * ty.elem.bytes()
        }
        Op::Reduce { value, axis, .. } if warps_along(layout(value), axis) > 1 => {
            let kept = layout(value).without(axis);
            4 * warps_along(layout(value), axis) * (0..kept.rank()).map(|axis| kept.extent(axis)).product::<u32>()
        }
        Op::Scan { value, axis } if warps_along(layout(value), axis) > 1 => {
            4 * layout(value).registers() / layout(value).run(axis) * role.warps * cx.gpu.lanes
        }
        _ => 0,
    }
}

/// What a thread needs beside its accumulators, for addresses, counters and the epilogue's temporaries.
const WORKING_REGISTERS: u32 = 56;
/// More than this beside its accumulators are of more use to the producer.
const AMPLE_REGISTERS: u32 = 96;

/// The warps of a block, with the producer's idle ones.
pub fn block_warps(roles: &[Role]) -> u32 {
    match roles {
        [only] => only.warps,
        _ => roles.iter().map(|role| role.warps.next_multiple_of(GROUP_WARPS)).sum(),
    }
}

/// Lets the producer hand registers to the computing warps where their accumulators need more than an even share.
pub fn share_registers(kernel: &Kernel, cx: Context, roles: &mut [Role]) -> Result<(), Refusal> {
    let groups = block_warps(roles).div_ceil(GROUP_WARPS);
    let even = cx.starting_registers(block_warps(roles));
    let accumulators = accumulator_registers(kernel, cx, &roles[0]);
    if let [consumer, producer] = roles
        && accumulators + WORKING_REGISTERS > even
    {
        let (pool, consumers) = (even * groups, groups - 1);
        let spare = pool.saturating_sub(producer_registers(kernel, cx, producer)) / consumers;
        let gained = spare.min(accumulators + AMPLE_REGISTERS).min(cx.gpu.thread_registers) / 8 * 8;
        if gained > even {
            (consumer.registers, producer.registers) = (Some(gained), Some(pool - gained * consumers));
        }
    }
    let most = roles[0].registers.unwrap_or(even);
    if accumulators + 16 > most {
        return Err(Refusal::new(format!(
            "the tile is too large for the target: its accumulators take {accumulators} of the {most} registers that \
             each thread of {} warps has, which leaves too few to work with",
            roles[0].warps
        )));
    }
    roles.iter().try_for_each(|role| check_tiles(kernel, cx, role))
}

/// The most registers that one region's matrix instructions hold sums and decoded operands in.
fn accumulator_registers(kernel: &Kernel, cx: Context, role: &Role) -> u32 {
    let in_region = |region| {
        let (mut sums, mut strip) = (0, 0);
        for op in kernel.regions[region].insts.iter().map(|&inst| &kernel.insts[inst].op) {
            let (Op::Mma { a, b, acc, plan } | Op::ScaledMma { a, b, acc, plan, .. }) = op else { continue };
            let tiling = Tiling::of(cx.gpu, *plan);
            // A decoded operand is made while the one before it is still being read.
            if [a, b].iter().any(|operand| matches!(operand, Operand::Registers(_)))
                && tiling.swap
                && tiling.mma.is_async()
            {
                sums += tiling.operand(0, false).registers() / 2;
            }
            if !matches!(kernel.op_of(*acc), Some(Op::Mma { .. } | Op::ScaledMma { .. } | Op::MmaWait { .. })) {
                sums += tiling.accumulator().registers();
            }
            if matches!(op, Op::ScaledMma { .. }) {
                let products = tiling.mma.layout([tiling.mma.rows, tiling.strip_columns], [1, 1]).registers();
                strip = strip.max(products * (1 + cx.schedule.lag));
            }
        }
        sums + strip
    };
    kernel.nested_regions(role.body).into_iter().map(in_region).max().unwrap_or(0)
}

/// Issuing bulk copies takes 40 registers. Copying by threads takes an address and a flag for each of a thread's rows.
fn producer_registers(kernel: &Kernel, cx: Context, producer: &Role) -> u32 {
    let rows = kernel.ops(producer.body).map(|op| match *op {
        Op::Copy { to, engine: Engine::Async | Engine::Threads, .. } => {
            copy_layout(&kernel.buffers[to.buffer], 1, cx.gpu, producer.warps).registers()
        }
        _ => 0,
    });
    (32 + 3 * rows.max().unwrap_or(0)).next_multiple_of(8).max(40)
}

/// The most operations on single registers in a role. The time to compile grows faster than they do.
const MAX_OPERATIONS: u32 = 60_000;

/// Refuses a tile that no thread could hold, or too much code, before any time goes into compiling it.
fn check_tiles(kernel: &Kernel, cx: Context, role: &Role) -> Result<(), Refusal> {
    let mut operations = 0;
    for inst in kernel.walk(role.body).into_iter().map(|inst| &kernel.insts[inst]) {
        for &value in &inst.results {
            let each = kernel.layout(value).map_or(1, Layout::registers);
            let packed = if kernel.ty(value).elem.bytes() <= 2 { 2 } else { 1 };
            if each > packed * (cx.gpu.thread_registers + 1) {
                let reason = format!(
                    "a tile of {} is too large for the target: each thread of {} warps would hold {each} elements, \
                     and has {} registers",
                    kernel.ty(value),
                    role.warps,
                    cx.gpu.thread_registers
                );
                return Err(Refusal::at(inst.line, reason));
            }
            operations += each * u32::from(!matches!(inst.op, Op::Broadcast { .. }));
            if operations > MAX_OPERATIONS {
                let reason =
                    format!("the kernel is too long for the target: each thread has over {MAX_OPERATIONS} operations");
                return Err(Refusal::at(inst.line, reason + "; use `range` for `unroll`, or smaller tiles"));
            }
        }
    }
    Ok(())
}
