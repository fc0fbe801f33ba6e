//! The launch plan: all that a device needs to run a binary, as plain data.

use crate::{Quirk, Remark};
use serde::{Deserialize, Serialize};
use tilewright_ir::message::Message;
use tilewright_ir::{
    Arg, ArgData, BinaryOp, Elem, Kernel, MAX_DIM, Op, Scalar, Tensor, TensorData, Value, workspace_slots,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaunchPlan {
    pub version: u32,
    pub kernel: String,
    /// Indexed by [`Tensor`].
    pub tensors: Vec<TensorData>,
    /// Indexed by [`Arg`].
    pub args: Vec<ArgData>,
    /// Run in order.
    pub launches: Vec<Launch>,
    /// The workarounds that the code was compiled with.
    pub quirks: Vec<Quirk>,
    pub remarks: Vec<Remark>,
    /// What it can print and assert.
    pub messages: Vec<Message>,
}

impl LaunchPlan {
    pub const VERSION: u32 = 1;

    pub fn new(kernel: &Kernel, launches: Vec<Launch>, quirks: Vec<Quirk>) -> LaunchPlan {
        LaunchPlan {
            version: LaunchPlan::VERSION,
            kernel: kernel.name.clone(),
            tensors: kernel.tensors.values().cloned().collect(),
            args: kernel.args.values().cloned().collect(),
            launches,
            quirks,
            remarks: Vec::new(),
            messages: kernel.messages.clone(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Launch {
    /// `count` names the function that counts the tiles, and `entry` the one that runs a range of them with
    /// `scratch_bytes` of its thread's own memory.
    Cpu {
        count: String,
        entry: String,
        scratch_bytes: u64,
    },
    Gpu(GpuLaunch),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuLaunch {
    pub entry: String,
    pub params: Vec<Param>,
    pub grid: Grid,
    pub threads: u32,
    /// What the launch must provide, beyond any that the binary declares.
    pub shared_bytes: u32,
    /// Whether the kernel itself waits for the one before it, and so may be started while that still runs.
    pub dependent: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Param {
    Pointer(Tensor),
    /// As many bytes as its type has.
    Arg(Arg),
    /// Four bytes: the number of blocks that are started.
    Blocks,
    Map(TensorMap),
    /// A pointer to [`Param::COUNTER_BYTES`] that are zero before and after the launch, with the counter of a queue of tiles or those of
    /// a workspace's slots. One stream's launches can share them.
    Queue,
    Workspace(Workspace),
    Overlap(Overlap),
}

/// Four bytes that say how far a launch may overlap its neighbours. Each of `watched` has a bit, which is set unless the tensor is
/// [settled](Op::AreSettled). The top bit lets the next kernel start as soon as this one has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Overlap {
    pub watched: Vec<Tensor>,
    /// What the schedule says of the top bit.
    pub is_early: bool,
}

impl Overlap {
    pub const EARLY: u32 = 1 << 31;

    pub fn of(kernel: &Kernel, is_early: bool) -> Overlap {
        Overlap { watched: kernel.watched(), is_early }
    }

    /// The bit of the watched tensor at that place. Those past the 31st share one.
    pub fn bit(place: usize) -> u32 {
        1 << place.min(30)
    }

    /// The value that is right whatever runs before the launch.
    pub fn unknown(&self) -> u32 {
        if self.is_early { u32::MAX } else { !Overlap::EARLY }
    }
}

impl Param {
    pub const COUNTER_BYTES: usize = 4096;
}

/// A pointer to the memory in which split-K's parts meet. It may hold anything before the launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Workspace {
    pub parts: u32,
    pub part_bytes: u32,
}

impl Workspace {
    /// What a launch with these arguments uses.
    pub fn bytes(&self, grid: &Grid, args: &[Scalar]) -> u64 {
        let clusters =
            grid.busy.as_ref().map_or(u32::MAX, |busy| busy.evaluate(args).max(0).cast_unsigned() / self.parts);
        let parts = clusters.saturating_mul(grid.cluster).min(workspace_slots(self.parts)) * self.parts;
        u64::from(parts) * u64::from(self.part_bytes)
    }
}

/// A descriptor for TMA copies of boxes of a whole tensor. It is passed by value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorMap {
    pub tensor: Tensor,
    /// One size for each of the tensor's axes, outermost first.
    pub box_shape: Vec<u32>,
    /// 32, 64 or 128 bytes.
    pub swizzle: u32,
    /// The axis along which a box can be clipped anywhere. The map then has four coordinates, innermost first: the column, a
    /// place along that axis which is below the box's height, `BIAS` plus any row of the flattened tensor, and `BIAS`.
    /// The place counts from that row.
    pub ragged: Option<usize>,
    /// The axis along which a box is only as long as the last piece of the tensor, if that is cut into pieces of the box's usual length.
    pub tail: Option<usize>,
}

impl TensorMap {
    pub const BIAS: u32 = 1 << 30;

    /// With the box that it has for a tensor of this shape.
    pub fn cut_to(&self, shape: &[usize]) -> TensorMap {
        let mut box_shape = self.box_shape.clone();
        self.tail.into_iter().for_each(|axis| box_shape[axis] = (shape[axis].max(1) as u32 - 1) % box_shape[axis] + 1);
        TensorMap { box_shape, tail: None, ..*self }
    }
}

/// Any number of clusters gives the right result, because each takes tiles until there are none left.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grid {
    /// Blocks in a cluster.
    pub cluster: u32,
    /// How many clusters have work, unless that depends on device memory.
    pub busy: Option<Count>,
    /// How many blocks fit on a multiprocessor.
    pub resident: u32,
    /// Whether to start no more blocks than fit at once.
    pub persistent: bool,
}

impl Grid {
    /// Whether these arguments ask for more work than the kernel can count.
    pub fn overflows(&self, args: &[Scalar]) -> bool {
        self.busy.as_ref().is_some_and(|count| count.product(args) > (MAX_DIM / self.cluster).into())
    }

    /// The blocks to start on a device that has `processors` multiprocessors. With 0 there is nothing to do.
    pub fn blocks(&self, args: &[Scalar], processors: u32) -> u32 {
        let fit = (processors * self.resident / self.cluster).max(1);
        let busy = self.busy.as_ref().map_or(fit, |count| count.evaluate(args).max(0).cast_unsigned());
        self.cluster * if self.persistent { busy.min(fit) } else { busy }
    }
}

/// An integer that the host can work out from a launch's arguments.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Count {
    Const(i32),
    Arg(Arg),
    Binary(BinaryOp, Box<Count>, Box<Count>),
}

impl Count {
    /// The expression for `value`, if it is a short one of arguments and constants alone.
    pub fn of(kernel: &Kernel, value: Value) -> Option<Count> {
        Count::within(kernel, value, &mut 64)
    }

    fn within(kernel: &Kernel, value: Value, terms: &mut u32) -> Option<Count> {
        *terms = terms.checked_sub(1).filter(|_| kernel.ty(value).elem == Elem::I32)?;
        match *kernel.op_of(value)? {
            Op::Const(scalar) => Some(Count::Const(scalar.to_i32())),
            Op::Arg(arg) => Some(Count::Arg(arg)),
            Op::Binary(op, a, b) => {
                let (a, b) = (Count::within(kernel, a, terms)?, Count::within(kernel, b, terms)?);
                Some(Count::Binary(op, a.into(), b.into()))
            }
            _ => None,
        }
    }

    /// The value of a product of sizes, without wrapping around.
    fn product(&self, args: &[Scalar]) -> i64 {
        match self {
            Count::Binary(BinaryOp::Mul, a, b) => a.product(args).saturating_mul(b.product(args)),
            size => size.evaluate(args).into(),
        }
    }

    pub fn evaluate(&self, args: &[Scalar]) -> i32 {
        match self {
            Count::Const(value) => *value,
            Count::Arg(arg) => args[arg.as_u32() as usize].to_i32(),
            Count::Binary(op, a, b) => Scalar::from(a.evaluate(args)).binary(*op, b.evaluate(args).into()).to_i32(),
        }
    }
}
