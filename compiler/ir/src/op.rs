//! The instructions, and what each means.

use crate::{Arg, Buffer, Elem, MmaPlan, Pipeline, Region, Scalar, Strip, Tensor, TmemOp, TmemOperand, Value};
use serde::{Deserialize, Serialize};

/// `Neg` and `Abs` take integers or `f32`, the others `f32`. `Exp2`, `Log2`, `Sqrt` and `Rsqrt` may be off by a few
/// units in the last place, and may treat subnormal numbers as zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UnaryOp {
    Neg,
    Abs,
    Floor,
    /// To nearest, ties to even.
    Round,
    Exp2,
    Log2,
    Sqrt,
    Rsqrt,
    /// Clears the low 13 bits, which leaves a TF32 number.
    Tf32,
}

impl UnaryOp {
    /// The bits of an `f32` that TF32 keeps.
    pub const TF32_BITS: u32 = !0x1fff;
}

/// Integer arithmetic wraps, and no operation traps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    /// Integers round down, and `a / 0` is 0. Floats may be off by two units in the last place, and `1 / b` may
    /// treat subnormal numbers as zero.
    Div,
    /// `a - a / b * b`, so it has the sign of `b`.
    Rem,
    /// `Div` where `a >= 0` and `b > 0` are known to hold. Only the passes create it.
    UDiv,
    /// `Rem` under the same condition.
    URem,
    /// `Min` and `Max` of a NaN and a number return the number.
    Min,
    Max,
    And,
    Or,
    Xor,
    /// Shifts use the low five bits of `b`, or six for an `i64`. `Shr` keeps the sign.
    Shl,
    Shr,
}

impl BinaryOp {
    pub fn accepts(self, elem: Elem) -> bool {
        use BinaryOp::{Add, And, Div, Max, Min, Mul, Or, Sub, Xor};
        match elem {
            Elem::I32 => true,
            Elem::I64 => !matches!(self, BinaryOp::UDiv | BinaryOp::URem),
            Elem::F32 => matches!(self, Add | Sub | Mul | Div | Min | Max),
            Elem::Bool => matches!(self, And | Or | Xor),
            _ => false,
        }
    }
}

/// On `i32`, `i64` or `f32`. With a NaN, only `Ne` holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CompareOp {
    Eq,
    Ne,
    Lt,
    Le,
}

/// On `i32`, `i64` or `f32`. The order of a sum is unspecified, but fixed for one compiled kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReduceOp {
    Sum,
    Min,
    Max,
}

impl ReduceOp {
    pub fn binary(self) -> BinaryOp {
        match self {
            ReduceOp::Sum => BinaryOp::Add,
            ReduceOp::Min => BinaryOp::Min,
            ReduceOp::Max => BinaryOp::Max,
        }
    }

    /// The reduction's identity element.
    pub fn identity(self, elem: Elem) -> Scalar {
        match (self, elem) {
            (ReduceOp::Sum, _) => Scalar::zero(elem),
            (ReduceOp::Min, Elem::I32) => i32::MAX.into(),
            (ReduceOp::Max, Elem::I32) => i32::MIN.into(),
            (ReduceOp::Min, Elem::I64) => i64::MAX.into(),
            (ReduceOp::Max, Elem::I64) => i64::MIN.into(),
            (ReduceOp::Min | ReduceOp::Max, _) => f32::NAN.into(),
        }
    }
}

/// What an atomic makes of an element and its operand. `Signal` and `Wait` take `i32`. The others take `i32`, `i64` and
/// `f32`, and `Add` takes `f16` and `bf16` too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AtomicOp {
    Add,
    /// As for [`BinaryOp`].
    Min,
    Max,
    /// Writes the operand if the element has the bits of this value.
    CompareSwap(Value),
    /// Writes the operand with release ordering, for all devices. It gives zeros. At the scheduled level a `Barrier` must
    /// come between the accesses that it releases and it.
    Signal,
    /// Waits with acquire ordering until `element - operand >= 0`, for at most this many milliseconds. It gives 1 where it
    /// ran out of time, and else 0. At the scheduled level a `Barrier` must come between it and the accesses that it guards.
    Wait(Value),
}

impl AtomicOp {
    pub fn accepts(self, elem: Elem) -> bool {
        match self {
            AtomicOp::Signal | AtomicOp::Wait(_) => elem == Elem::I32,
            AtomicOp::Add if matches!(elem, Elem::F16 | Elem::Bf16) => true,
            _ => elem.is_index() || elem == Elem::F32,
        }
    }

    /// Its second operand, which has the type of the first.
    pub fn second(self) -> Option<Value> {
        if let AtomicOp::CompareSwap(second) | AtomicOp::Wait(second) = self { Some(second) } else { None }
    }
}

/// How a view picks from one axis of a tensor. All values are `i32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Index {
    /// One position; adds no axis to the tile.
    At(Value),
    /// `len` positions from `start`; adds one axis. Positions at or past `end` count as out of bounds.
    Span { start: Value, len: u32, end: Option<Value> },
    /// The positions in a tile; adds that tile's axes.
    Gather(Value),
}

/// A tile's worth of a tensor: one index per axis. An element with any index out of bounds, negative ones
/// included, reads as zero and is not written.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    pub tensor: Tensor,
    pub index: Vec<Index>,
    /// Whether its gathers, which then have one shape, all run along the axes of the first, so that they pick matching positions.
    pub is_paired: bool,
    /// A scalar predicate. If it is false, every element counts as out of bounds. Used only at the scheduled level.
    pub only_if: Option<Value>,
    pub mode: AccessMode,
}

/// How a GPU accesses a view's elements, as the kernel's plan decided. It affects only speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AccessMode {
    /// The vector width: this many consecutive elements of the last axis, a power of two, always form one aligned
    /// access and are in or out of bounds together.
    pub width: u32,
    /// Whether threads use wider, aligned accesses than `width` allows, and shift the elements into place.
    pub is_realigned: bool,
    /// Whether the access has the L2 evict-first hint.
    pub evicts_first: bool,
    /// A TMA copy of gathered rows takes this many with each box, as it expects them to be consecutive.
    pub run: u32,
    /// Whether those rows may lie anywhere instead, as with TMA's `gather4`.
    pub is_scattered: bool,
}

impl Default for AccessMode {
    fn default() -> AccessMode {
        AccessMode { width: 1, is_realigned: false, evicts_first: false, run: 1, is_scattered: false }
    }
}

/// One slot of a shared buffer, that is, one stage of a multistage buffer. `slot` is the stage index, as returned by an
/// `Acquire` or a `Wait`; it is `None` for a buffer that is in no pipeline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slot {
    pub buffer: Buffer,
    pub slot: Option<Value>,
}

/// An operand of `Mma`, seen as `[rows, K]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    Registers(Value),
    /// If `transposed`, the buffer holds `[K, rows]`.
    Shared {
        slot: Slot,
        transposed: bool,
    },
}

/// What moves a tile from a tensor into a shared buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Engine {
    /// A TMA copy. With `multicast`, every block of the cluster has the same view; each loads an equal share of its
    /// rows, in rank order, and multicasts them to the same slot in every block.
    Tma { multicast: bool },
    /// Asynchronous copies of 4 to 16 bytes by the partition's threads: `cp.async`, or AMD's direct-to-LDS loads.
    Async,
    /// AMD's tensor data mover. Each warp gives it a share of the rows, as a box. No span may start below zero.
    Tdm,
    /// Ordinary loads and stores by the partition's threads, for rows of any alignment.
    Threads,
}

/// A warp-specialised partition: a range of the block's warps, such as the producer or the consumer warps, that runs
/// its own region concurrently with the other partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Partition {
    pub first_warp: u32,
    pub warps: u32,
    /// The registers per thread that the partition requests with `setmaxnreg`, if any.
    pub registers: Option<u32>,
    pub body: Region,
}

/// An instruction. Elementwise operands have the result's shape; broadcasts are explicit.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// A scalar constant.
    Const(Scalar),
    /// A run-time scalar argument or dimension.
    Arg(Arg),
    /// `0, 1, 2, ...` along the result's only axis.
    Iota,
    Unary(UnaryOp, Value),
    Binary(BinaryOp, Value, Value),
    /// `a * b + c` on `f32`, rounded once where the target can. Back ends fuse nothing else.
    Fma(Value, Value, Value),
    Compare(CompareOp, Value, Value),
    /// Condition, value if true, value if false.
    Select(Value, Value, Value),
    /// To the result's element type; see [`Scalar::cast`].
    Cast(Value),
    /// The same bits as another element type of the same size.
    Bitcast(Value),
    /// Halves each `e4m3` into an `e4m3fnuz`. This is exact, and the byte is unchanged except for -0 and NaN. Only the
    /// passes create it.
    Halve(Value),
    /// Axis `i` of `value` becomes axis `axes[i]` of the result, and is repeated if it is 1 long. The value is
    /// repeated along all other axes. `axes` is increasing.
    Broadcast {
        value: Value,
        axes: Vec<usize>,
    },
    /// Axis `i` of `value` becomes axis `axes[i]` of the result. `axes` is a permutation.
    Transpose {
        value: Value,
        axes: Vec<usize>,
    },
    /// The same elements in row-major order.
    Reshape(Value),
    /// Removes `axis`.
    Reduce {
        op: ReduceOp,
        value: Value,
        axis: usize,
    },
    /// The inclusive running sum along `axis`, on `i32`, `i64` or `f32`.
    Scan {
        value: Value,
        axis: usize,
    },
    /// `acc[M, N] + a[M, K] @ b[K, N]`. `a` and `b` have one float type, and `acc` and the sums are `f32`. Or they are `i8`, with
    /// `i32` sums that wrap.
    Dot {
        a: Value,
        b: Value,
        acc: Value,
    },
    /// `bf16(code * scale)`. `codes` are `e4m3`, or `u8` holding two E2M1 numbers, the low nibble first. `scales` are
    /// `e4m3`, or `u8` in E8M0. Along the last axis one scale serves 16 or 32 numbers; the other axes are the same.
    ///
    /// With `zeros`, which are `u8`s in the shape of `scales`, it is `(code - zero) * scale` in the scales' type, `bf16` or `f16`.
    /// `codes` then hold two numbers from 0 to 15, and one scale serves a power of two of them, from 16 to 256.
    Dequantize {
        codes: Value,
        scales: Value,
        zeros: Option<Value>,
    },
    Load(View),
    /// Where two elements have the same position, either may win.
    Store(View, Value),
    /// Atomically changes each element, and returns the old values (0 out of bounds). It orders no other access,
    /// unless it is a signal or a wait.
    Atomic(View, Value, AtomicOp),
    /// Runs `body(i, carried...)` for `i` in `0..count`. The body yields the next carried values, which start as
    /// `init` and end as the results.
    For {
        count: Value,
        init: Vec<Value>,
        body: Region,
    },
    /// Makes this step of a `For` its last if the scalar condition holds. The step still runs to its end. A loop has at most one,
    /// in its own body.
    BreakIf(Value),
    /// On a scalar condition. The results are what the chosen region yields.
    If {
        condition: Value,
        then: Region,
        otherwise: Region,
    },
    /// Fails the launch unless the scalar condition holds, which says that a loop's count is within its limit.
    CheckCount(Value),
    /// Runs `body(i, j, ...)` once for each point of `0..counts[0]` × `0..counts[1]` × ..., in any order and at any
    /// time: no iteration may read or write what another writes, except atomically. There are at most `MAX_DIM`
    /// iterations, and none if a count is below 1. A tile-level kernel ends in its only `Tiles`, and what precedes
    /// that writes nothing and reads no tensor that the kernel writes.
    Tiles {
        counts: Vec<Value>,
        body: Region,
    },

    // The scheduled level. Every block of the grid runs the kernel's body.
    /// This block's (CTA's) index in the grid. A cluster is `Kernel::cluster` blocks with consecutive indices.
    BlockId,
    /// The number of blocks, a multiple of the cluster size.
    BlockCount,
    /// Runs the partitions concurrently. A scheduled kernel's body is this one instruction.
    Partitions(Vec<Partition>),
    /// A dynamic persistent tile scheduler. Runs `body(i)` for `first` and then for indices taken from a grid-wide
    /// queue, while they are below `count`. The clusters start at `0..stride`, and the queue at `stride`. All
    /// partitions and blocks of a cluster get the same indices, and each must reach this instruction once.
    Claim {
        first: Value,
        stride: Value,
        count: Value,
        body: Region,
    },
    /// Programmatic dependent launch: waits until the previous kernel has finished (`griddepcontrol.wait`). Every
    /// partition must run this before it ends. Until then it must not write, and only settled tensors are sure not to be stale.
    AwaitPrevious,
    /// Whether the tensors are *settled*: the launcher has shown that no kernel which may still be running writes them.
    AreSettled(Vec<Tensor>),
    /// Waits for the previous kernel unless the tensor is settled.
    AwaitWriters(Tensor),
    /// Producer, before its first `Acquire`: returns the slot of the next turn that it has not reserved yet, so that
    /// some of that turn's copies can start early.
    Reserve(Pipeline),
    /// Producer: whether to stop reserving, because it has every slot or the previous kernel has finished. Once true, it stays so.
    /// Until then it pauses for as long as memory takes to deliver `bytes` to each block.
    StopsReserving {
        pipeline: Pipeline,
        bytes: u32,
    },
    /// Producer, once after each `Acquire`: whether that turn was reserved.
    WasReserved(Pipeline),
    /// Programmatic dependent launch: lets the next kernel start once every block has run this or has exited
    /// (`griddepcontrol.launch_dependents`).
    LaunchDependents,
    /// Prefetches into L2 what a TMA `Copy` into `buffer` would read. It affects only speed.
    Prefetch {
        from: View,
        buffer: Buffer,
        multicast: bool,
    },
    /// Ping-pong: each warpgroup of the partition waits until the group before it has passed the turn on. Staggered warps
    /// only take priority. It affects only speed. No barrier may come between it and its `PassTurn`.
    TakeTurn,
    PassTurn,
    /// Until `Unstagger`, half of the partition's warps run one barrier behind the others. So it takes two `PipelineBarrier`s
    /// to show anything to all warps, and there may be no other barrier.
    Stagger,
    Unstagger,
    /// Spreads the memory accesses since the last of these, or since the start of the step, among the matrix instructions.
    /// It affects only speed.
    Interleave,
    /// The same tile in the result's layout.
    Convert(Value),
    /// Orders the partition's earlier accesses to memory before its later ones, across its threads.
    Barrier,
    /// Producer: waits until the pipeline's next slot is empty (in every block of the cluster, if the pipeline is
    /// `clustered`), and returns its index.
    Acquire(Pipeline),
    /// Starts to fill an acquired slot.
    Copy {
        from: View,
        to: Slot,
        engine: Engine,
    },
    /// Producer: commits the acquired slot. It becomes full once all copies into it have completed.
    Commit(Pipeline),
    /// Consumer: waits until the pipeline's next slot is full, and returns its index.
    Wait(Pipeline),
    /// Consumer: tests without blocking whether the next slot is full, so that its `Wait` can be skipped. It affects
    /// only speed.
    Peek(Pipeline),
    /// Consumer: frees the oldest slot that the partition holds. Every `Mma` that reads it must have completed.
    Release(Pipeline),
    /// A barrier among the warps of a partition that is both producer and consumer of a pipeline. After it they may
    /// acquire the slots released before it. With `pending` they first wait for their copies into all but the last
    /// `pending` committed slots, as `cp.async.wait_group` does, and may then `Wait` for the completed slots.
    PipelineBarrier {
        pipeline: Pipeline,
        pending: Option<u32>,
    },
    /// Reads a slot that the partition holds into registers, in any layout.
    SharedLoad(Slot),
    /// Writes a tile to an acquired slot, or to a buffer that is in no pipeline; there, `Barrier`s order it against
    /// reads.
    SharedStore {
        value: Value,
        to: Slot,
    },
    /// Starts `acc[M, N] + a[M, K] @ b[N, K]ᵀ`. Until it completes it may read its operands at any time, and its
    /// result may only be the `acc` of another `Mma`, a yield, or an operand of `MmaWait`.
    ///
    /// With `scales`, the operands are codes, as for `BlockScaledMma`. Only a product on its way to a `Tmem` has those, or is paired.
    Mma {
        a: Operand,
        b: Operand,
        scales: Option<[Value; 2]>,
        acc: Value,
        plan: MmaPlan,
    },
    /// Waits until at most `pending` of the partition's `Mma`s are in flight; they complete in order. It returns
    /// `values`, which any instruction may then use.
    MmaWait {
        pending: u32,
        values: Vec<Value>,
    },
    /// Starts one [`Strip`] of `a @ bᵀ`, asynchronously like an `Mma`. The operand along the instruction's M is either
    /// the whole tile or just the strip's band of rows.
    StripMma {
        a: Operand,
        b: Operand,
        strip: Strip,
        plan: MmaPlan,
    },
    /// `acc`, with `products * scale` added in one strip. `scale` has the shape of `acc`.
    AddStrip {
        products: Value,
        scale: Value,
        acc: Value,
        strip: Strip,
        plan: MmaPlan,
    },
    /// Reads one band of a slot's rows into registers, for several strips to share.
    LoadBand {
        from: Slot,
        band: u32,
        plan: MmaPlan,
    },
    /// Reads part `part[0]` of `part[1]` equal parts along K of an operand in a slot, as `[rows, K]`. It is the operand along
    /// the rows (`side` 0) or the columns (1) of the warp-level instructions of `plan`.
    LoadOperand {
        from: Slot,
        transposed: bool,
        side: usize,
        part: [u32; 2],
        plan: MmaPlan,
    },
    /// `acc + dequantize(a) @ dequantize(b)ᵀ` by synchronous instructions that apply the scales themselves. Each operand has an
    /// E8M0 scale for every 32 numbers along K, or an `e4m3` one for every 16, whose sign is ignored. The result is ready at once.
    BlockScaledMma {
        codes: [Value; 2],
        scales: [Value; 2],
        acc: Value,
        plan: MmaPlan,
    },
    /// `acc + (a @ bᵀ) * scale` by synchronous instructions, with `scale` elementwise. No `Mma` may be incomplete, and
    /// the result is ready at once.
    ScaledMma {
        a: Operand,
        b: Operand,
        scale: Value,
        acc: Value,
        plan: MmaPlan,
    },
    Tmem(TmemOp),
    /// Sums `f32` or `i32` tiles across the blocks of the cluster, in rank order, for split-K. Only the first block gets the
    /// sums; the results are undefined in the others.
    ClusterSum(Vec<Value>),
    /// The same for any blocks, through a slot of the launch's workspace. It leaves `values` there as one of `parts`, and waits
    /// for nothing. The block that leaves the last gets the sums, in the order of `part`, and the slot is then free. One more
    /// result says whether this is that block.
    WorkspaceSum {
        values: Vec<Value>,
        slot: Value,
        part: Value,
        parts: u32,
    },
    /// A `Store` of an accumulator of `plan`, in pieces that are written to `staging` and stored from there by TMA.
    /// Only its first span may have an `end`. The view's leading axes are flattened into the value's rows.
    TmaStore {
        to: View,
        value: Value,
        staging: Buffer,
        plan: MmaPlan,
    },
}

impl View {
    pub fn new(tensor: Tensor, index: Vec<Index>) -> View {
        View { tensor, index, is_paired: false, only_if: None, mode: AccessMode::default() }
    }

    /// The first axis that is gathered, or whose span has an end.
    pub fn ragged_axis(&self) -> Option<usize> {
        self.index.iter().position(|index| matches!(index, Index::Gather(_) | Index::Span { end: Some(_), .. }))
    }
}

impl Op {
    pub fn regions_mut(&mut self) -> Vec<&mut Region> {
        match self {
            Op::For { body, .. } | Op::Tiles { body, .. } | Op::Claim { body, .. } => vec![body],
            Op::If { then, otherwise, .. } => vec![then, otherwise],
            Op::Partitions(partitions) => partitions.iter_mut().map(|partition| &mut partition.body).collect(),
            _ => vec![],
        }
    }

    #[inline]
    pub fn regions(&self) -> Vec<Region> {
        match self {
            Op::For { body, .. } | Op::Tiles { body, .. } | Op::Claim { body, .. } => vec![*body],
            Op::If { then, otherwise, .. } => vec![*then, *otherwise],
            Op::Partitions(partitions) => partitions.iter().map(|partition| partition.body).collect(),
            _ => vec![],
        }
    }

    /// The part of a tensor that the instruction reads or writes.
    pub fn view(&self) -> Option<&View> {
        match self {
            Op::Load(view) | Op::Store(view, _) | Op::Atomic(view, _, _) => Some(view),
            Op::Copy { from: view, .. } | Op::TmaStore { to: view, .. } => Some(view),
            _ => None,
        }
    }

    pub fn view_mut(&mut self) -> Option<&mut View> {
        match self {
            Op::Load(view) | Op::Store(view, _) | Op::Atomic(view, _, _) => Some(view),
            Op::Copy { from: view, .. } | Op::TmaStore { to: view, .. } => Some(view),
            _ => None,
        }
    }

    /// The shared buffers that the instruction reads.
    pub fn slots_read(&self) -> Vec<Slot> {
        let slot = |operand: &Operand| if let Operand::Shared { slot, .. } = operand { Some(*slot) } else { None };
        match self {
            Op::SharedLoad(slot) | Op::LoadBand { from: slot, .. } | Op::LoadOperand { from: slot, .. } => vec![*slot],
            Op::Tmem(TmemOp::Mma { operands, .. }) => {
                let slot =
                    |it: &TmemOperand| if let TmemOperand::Shared { slot, .. } = it { Some(*slot) } else { None };
                operands.iter().filter_map(slot).collect()
            }
            _ => self.matrix_operands().iter().flatten().filter_map(slot).collect(),
        }
    }

    /// The two operands, if this runs matrix instructions.
    pub fn matrix_operands(&self) -> Option<[Operand; 2]> {
        match *self {
            Op::Mma { a, b, .. } | Op::StripMma { a, b, .. } | Op::ScaledMma { a, b, .. } => Some([a, b]),
            _ => None,
        }
    }

    /// Whether each element of the result depends on the same element of the operands alone.
    pub fn is_elementwise(&self) -> bool {
        use Op::{Binary, Bitcast, Cast, Compare, Fma, Halve, Select, Unary};
        matches!(self, Unary(..) | Binary(..) | Fma(..) | Compare(..) | Select(..) | Cast(_) | Bitcast(_) | Halve(_))
    }

    /// Whether it may come between a `TakeTurn` and its `PassTurn`, since it never waits for another warpgroup.
    pub fn suits_turn(&self) -> bool {
        self.is_elementwise()
            || matches!(self, Op::Mma { .. } | Op::Wait(_) | Op::Broadcast { .. } | Op::Transpose { .. })
            || matches!(self, Op::Const(_) | Op::Iota | Op::Load(_) | Op::SharedLoad(_))
    }

    pub fn writes_tensor(&self) -> bool {
        matches!(self, Op::Store(..) | Op::Atomic(..) | Op::TmaStore { .. })
    }

    /// Whether the instruction matters even if its results are unused. Its regions are not considered.
    pub fn has_effect(&self) -> bool {
        self.writes_tensor()
            || matches!(self, Op::CheckCount(_) | Op::BreakIf(_))
            || matches!(self, Op::Acquire(_) | Op::Copy { .. } | Op::Commit(_) | Op::Wait(_) | Op::Release(_))
            || matches!(self, Op::Barrier | Op::PipelineBarrier { .. } | Op::SharedStore { .. })
            || matches!(self, Op::Mma { .. } | Op::StripMma { .. } | Op::MmaWait { .. })
            || matches!(self, Op::Peek(_) | Op::LoadBand { .. } | Op::LaunchDependents | Op::TakeTurn | Op::PassTurn)
            || matches!(self, Op::ScaledMma { .. } | Op::ClusterSum(_) | Op::AwaitPrevious | Op::Prefetch { .. })
            || matches!(self, Op::LoadOperand { .. } | Op::BlockScaledMma { .. } | Op::WorkspaceSum { .. })
            || matches!(self, Op::Stagger | Op::Unstagger | Op::Interleave | Op::AwaitWriters(_))
            || matches!(self, Op::Reserve(_) | Op::StopsReserving { .. } | Op::WasReserved(_) | Op::Tmem(_))
    }
}

/// The slots that a `WorkspaceSum` of so many parts has. They hold enough parts to fill any GPU.
pub fn workspace_slots(parts: u32) -> u32 {
    2048 / parts.max(2)
}
