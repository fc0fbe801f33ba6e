//! The instructions, and what each means.

use crate::{Arg, Buffer, Elem, MmaPlan, Pipeline, Region, Scalar, Strip, Tensor, Value};
use serde::{Deserialize, Serialize};

/// `Neg` and `Abs` take `i32` or `f32`, the others `f32`. `Exp2`, `Log2`, `Sqrt` and `Rsqrt` may be off by a few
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
    /// `Div` where `a >= 0` and `b > 0` are known to hold. Only passes make it.
    UDiv,
    /// `Rem` under the same condition.
    URem,
    /// Of a NaN and a number, `Min` and `Max` give the number.
    Min,
    Max,
    And,
    Or,
    Xor,
    /// Shifts use the low five bits of `b`. `Shr` keeps the sign.
    Shl,
    Shr,
}

impl BinaryOp {
    pub fn accepts(self, elem: Elem) -> bool {
        use BinaryOp::{Add, And, Div, Max, Min, Mul, Or, Sub, Xor};
        match elem {
            Elem::I32 => true,
            Elem::F32 => matches!(self, Add | Sub | Mul | Div | Min | Max),
            Elem::Bool => matches!(self, And | Or | Xor),
            _ => false,
        }
    }
}

/// On `i32` or `f32`. With a NaN, only `Ne` holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CompareOp {
    Eq,
    Ne,
    Lt,
    Le,
}

/// On `i32` or `f32`. The order of a sum is unspecified, but fixed for one compiled kernel.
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

    /// The value that changes no result.
    pub fn identity(self, elem: Elem) -> Scalar {
        match (self, elem) {
            (ReduceOp::Sum, _) => Scalar::zero(elem),
            (ReduceOp::Min, Elem::I32) => i32::MAX.into(),
            (ReduceOp::Max, Elem::I32) => i32::MIN.into(),
            (ReduceOp::Min | ReduceOp::Max, _) => f32::NAN.into(),
        }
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
    /// A scalar condition without which every element counts as out of bounds. Only the scheduled level has any.
    pub only_if: Option<Value>,
    pub mode: AccessMode,
}

/// How a GPU moves a view's elements, as the kernel's plan decided. It changes no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AccessMode {
    /// The neighbours along the last axis, a power of two, that always form one aligned access and are in bounds or out
    /// of bounds together.
    pub width: u32,
    /// Whether threads make wider accesses than that, at aligned addresses, and shift the elements into place.
    pub is_realigned: bool,
    /// Whether the L2 cache is told to evict the data first.
    pub evicts_first: bool,
}

impl Default for AccessMode {
    fn default() -> AccessMode {
        AccessMode { width: 1, is_realigned: false, evicts_first: false }
    }
}

/// One slot of a shared buffer. `slot` is the result of an `Acquire` or a `Wait`, and `None` outside pipelines.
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
    /// A TMA copy. With `multicast`, every block of the cluster has the same view; each fetches an equal
    /// share of its rows, in rank order, and delivers them to the same slot in all.
    Tma { multicast: bool },
    /// Asynchronous copies of 4 to 16 bytes by the partition's threads.
    Async,
    /// Ordinary loads and stores by the partition's threads, for rows of any alignment.
    Threads,
}

/// A group of warps that runs its own region, beside the other partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Partition {
    pub first_warp: u32,
    pub warps: u32,
    /// The registers per thread that the partition trades its share for, if it does.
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
    /// Half of each `e4m3` as an `e4m3fnuz`. That is exact, and the same byte but for -0 and NaN. Only passes make it.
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
    /// The inclusive running sum along `axis`, on `i32` or `f32`.
    Scan {
        value: Value,
        axis: usize,
    },
    /// `acc[M, N] + a[M, K] @ b[K, N]`. `a` and `b` have one float type; `acc` and the sums are `f32`.
    Dot {
        a: Value,
        b: Value,
        acc: Value,
    },
    /// `bf16(code * scale)`. `codes` are `e4m3`, or `u8` holding two E2M1 numbers, the low nibble first. `scales` are
    /// `e4m3`, or `u8` in E8M0. Along the last axis one scale serves 16 or 32 numbers; the other axes are the same.
    Dequantize {
        codes: Value,
        scales: Value,
    },
    Load(View),
    /// Where two elements have the same position, either may win.
    Store(View, Value),
    /// Adds `i32` or `f32` elements one by one, atomically; the result is what was there (0 out of bounds).
    AtomicAdd(View, Value),
    /// Runs `body(i, carried...)` for `i` in `0..count`. The body yields the next carried values, which start as
    /// `init` and end as the results.
    For {
        count: Value,
        init: Vec<Value>,
        body: Region,
    },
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
    /// This block's number. A cluster is `Kernel::cluster` blocks with consecutive numbers.
    BlockId,
    /// The number of blocks, a multiple of the cluster size.
    BlockCount,
    /// Runs the partitions side by side. A scheduled kernel's body is this one instruction.
    Partitions(Vec<Partition>),
    /// Runs `body(i)` for `first` and then for numbers that it takes from a queue, while they are below `count`. The
    /// queue starts at `stride` and is shared by the grid, whose clusters start at `0..stride`. All the partitions and
    /// blocks of a cluster get the same numbers, and all must come to this instruction once.
    Claim {
        first: Value,
        stride: Value,
        count: Value,
        body: Region,
    },
    /// Blocks until the kernel launched before this one has finished. Each partition does so before it ends; what it loads
    /// earlier may be out of date, and it must write nothing.
    AwaitPrevious,
    /// Lets the next kernel start, once every block has come here or has ended.
    LaunchDependents,
    /// Asks the cache to fetch what a tma `Copy` into `buffer` would read. It changes no result.
    Prefetch {
        from: View,
        buffer: Buffer,
        multicast: bool,
    },
    /// The same tile in the result's layout.
    Convert(Value),
    /// Orders the partition's earlier accesses to memory before its later ones, across its threads.
    Barrier,
    /// Blocks until the pipeline's next slot is free (in every block of the cluster, if the pipeline is `clustered`), and
    /// gives its number.
    Acquire(Pipeline),
    /// Starts to fill an acquired slot.
    Copy {
        from: View,
        to: Slot,
        engine: Engine,
    },
    /// Hands over the acquired slot: it becomes full once all copies into it have landed.
    Commit(Pipeline),
    /// Blocks until the pipeline's next slot is full, and gives its number.
    Wait(Pipeline),
    /// Tests whether the pipeline's next slot is full, so that its `Wait` has less to do. It changes no result.
    Peek(Pipeline),
    /// Frees the oldest slot that the partition holds. Every `Mma` that reads it must have completed.
    Release(Pipeline),
    /// What orders the warps of a partition that has both ends of a pipeline. They meet, and after that may acquire the slots
    /// that were released. With `pending` they first wait for their copies into all slots but that many of the last
    /// committed, and may then `Wait` for those.
    PipelineBarrier {
        pipeline: Pipeline,
        pending: Option<u32>,
    },
    /// Reads a slot that the partition holds into registers, in any layout.
    SharedLoad(Slot),
    /// Writes a tile to an acquired slot, or to a buffer outside pipelines, where `Barrier`s order it against the readers.
    SharedStore {
        value: Value,
        to: Slot,
    },
    /// Starts `acc[M, N] + a[M, K] @ b[N, K]ᵀ`. Until it completes it may read its operands at any time, and its
    /// result may only be the `acc` of another `Mma`, a yield, or an operand of `MmaWait`.
    Mma {
        a: Operand,
        b: Operand,
        acc: Value,
        plan: MmaPlan,
    },
    /// Blocks until at most `pending` of the partition's `Mma`s are incomplete; they complete in order. The results are
    /// `values` again, free for any use.
    MmaWait {
        pending: u32,
        values: Vec<Value>,
    },
    /// Starts one strip of `a @ bᵀ`, as an `Mma` does. The operand along the instruction's rows is whole, or is just
    /// the strip's band.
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
    /// `acc + (a @ bᵀ) * scale` by synchronous instructions, with `scale` elementwise. No `Mma` may be incomplete, and
    /// the result is ready at once.
    ScaledMma {
        a: Operand,
        b: Operand,
        scale: Value,
        acc: Value,
        plan: MmaPlan,
    },
    /// Every block of the cluster gives `f32` tiles. In the first block the results are their sums, taken in the order
    /// of the blocks; in the others they hold anything.
    ClusterSum(Vec<Value>),
    /// A `Store` of an accumulator of `plan`, in pieces that pass through `staging` and leave by TMA. Only its rows may
    /// have an end.
    TmaStore {
        to: View,
        value: Value,
        staging: Buffer,
        plan: MmaPlan,
    },
}

impl View {
    pub fn new(tensor: Tensor, index: Vec<Index>) -> View {
        View { tensor, index, only_if: None, mode: AccessMode::default() }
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
            Op::Load(view) | Op::Store(view, _) | Op::AtomicAdd(view, _) => Some(view),
            Op::Copy { from: view, .. } | Op::TmaStore { to: view, .. } => Some(view),
            _ => None,
        }
    }

    pub fn view_mut(&mut self) -> Option<&mut View> {
        match self {
            Op::Load(view) | Op::Store(view, _) | Op::AtomicAdd(view, _) => Some(view),
            Op::Copy { from: view, .. } | Op::TmaStore { to: view, .. } => Some(view),
            _ => None,
        }
    }

    /// The shared buffers that the instruction reads.
    pub fn slots_read(&self) -> Vec<Slot> {
        let slot = |operand: &Operand| if let Operand::Shared { slot, .. } = operand { Some(*slot) } else { None };
        match self {
            Op::SharedLoad(slot) | Op::LoadBand { from: slot, .. } => vec![*slot],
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

    pub fn writes_tensor(&self) -> bool {
        matches!(self, Op::Store(..) | Op::AtomicAdd(..) | Op::TmaStore { .. })
    }

    /// Whether the instruction matters even if its results are unused. Its regions are not considered.
    pub fn has_effect(&self) -> bool {
        self.writes_tensor()
            || matches!(self, Op::CheckCount(_))
            || matches!(self, Op::Acquire(_) | Op::Copy { .. } | Op::Commit(_) | Op::Wait(_) | Op::Release(_))
            || matches!(self, Op::Barrier | Op::PipelineBarrier { .. } | Op::SharedStore { .. })
            || matches!(self, Op::Mma { .. } | Op::StripMma { .. } | Op::MmaWait { .. })
            || matches!(self, Op::Peek(_) | Op::LoadBand { .. } | Op::LaunchDependents)
            || matches!(self, Op::ScaledMma { .. } | Op::ClusterSum(_) | Op::AwaitPrevious | Op::Prefetch { .. })
    }
}
