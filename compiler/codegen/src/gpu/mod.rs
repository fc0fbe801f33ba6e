//! Per-thread MLIR from a scheduled kernel: all that NVIDIA's and AMD's GPUs have in common.
//!
//! The passes have made every decision. Here a tile becomes the list of one thread's registers, in the order of its
//! layout, and each instruction becomes what one thread does for it. An [`Isa`] supplies the rest.

mod addresses;
mod exchange;
mod fragments;
mod narrow;
mod partition;
mod realign;
mod reduce;
mod slots;
mod threads;
mod workspace;

pub use addresses::{Addresses, Piece, Place};
pub use fragments::{Fragment, Source, WordPlace, as_tile};
pub use narrow::twice;
pub use partition::{Approximation, PartitionEmitter, Registers};
pub use slots::{Cursor, unit};
pub use threads::register_sources;
use workspace::workspace;

use crate::elementwise::{Elementwise, Hardware};
use crate::mlir::{Attributes, Builder, Guard, Type, Value};
use tilewright_ir::{self as ir, Arg, Facts, InstData, Kernel, ReduceOp, Tensor};
use tilewright_passes::{Gpu, Numbers, Param, Scheduled};

/// Address spaces, which both vendors number alike.
pub const GLOBAL: u8 = 1;
pub const SHARED: u8 = 3;

/// What differs from one vendor's instructions to the other's.
pub trait Isa: Sized {
    /// The back end's state for each partition.
    type State;
    /// The address space of stack slots.
    const STACK: u8;
    /// The attributes of an atomic that the whole device sees.
    const DEVICE_SCOPE: Attributes<'static>;

    fn start_partition(block: &Block<Self>) -> Self::State;

    /// Emits what comes before a partition's first instruction.
    fn enter(_: &PartitionEmitter<Self>) {}

    /// Emits an instruction and returns its results' registers, or `None` to leave it to the common code.
    fn instruction(e: &PartitionEmitter<Self>, inst: &InstData) -> Option<Registers>;

    /// Ends the basic block with a branch that the optimiser cannot remove, if long blocks make the back end slow. The
    /// `live` values must be computed before it, or the optimiser would sink all their arithmetic into a later block.
    fn end_block(_: &PartitionEmitter<Self>, _live: &[Value]) {}

    /// The same `i32`. Nothing that is computed from the result moves out of a loop, or to an earlier place.
    fn pinned(e: &PartitionEmitter<Self>, value: Value) -> Value;

    /// Tells the compiler that all lanes have the same value.
    fn uniform(_: &PartitionEmitter<Self>, value: Value) -> Value {
        value
    }

    /// Orders the partition's accesses to shared memory.
    fn barrier(e: &PartitionEmitter<Self>);

    /// A butterfly shuffle: the value in lane `lane ^ mask`. `mask` has one bit set.
    fn butterfly(e: &PartitionEmitter<Self>, value: Value, mask: u32) -> Value;

    /// Combines the values of all a warp's lanes, if that is faster than by butterflies.
    fn reduce_warp(_: &PartitionEmitter<Self>, _: ReduceOp, _: Value) -> Option<Value> {
        None
    }

    /// The word that another lane has.
    fn shuffle(e: &PartitionEmitter<Self>, word: Value, lane: Value) -> Value;

    /// Reads `count` words of a tensor in one access, or gives zeros where the guard fails.
    fn load_global(e: &PartitionEmitter<Self>, guard: Value, count: u32, pointer: Value) -> Registers;

    fn store_global(e: &PartitionEmitter<Self>, guard: Value, values: &[Value], pointer: Value);

    /// Reads `count` consecutive elements in one access, or returns zeros where the guard fails.
    fn load_shared(e: &PartitionEmitter<Self>, guard: Guard, element: Type, count: u32, pointer: Value) -> Registers;

    fn store_shared(e: &PartitionEmitter<Self>, guard: Guard, values: &[Value], pointer: Value);

    /// A predicated addition to an `i32` or `f32`, if there is one. Returns the old value, or zero where the guard fails.
    fn atomic_add(_: &PartitionEmitter<Self>, _: Guard, _pointer: Value, _addend: Value) -> Option<Value> {
        None
    }

    /// Reads a steady clock, as an `i64`.
    fn nanoseconds(e: &PartitionEmitter<Self>) -> Value;

    fn approximate(e: &PartitionEmitter<Self>, function: Approximation, operands: &[Value]) -> Value;

    /// A word's four `e4m3`s as `f32`s.
    fn widen_e4m3(e: &PartitionEmitter<Self>, word: Value) -> [Value; 4] {
        e.widen_e4m3_word(word)
    }

    /// Dequantises some of a thread's codes, with their scales, to `bf16`. `parts` are the `Dequantize`'s operands.
    fn dequantize(e: &PartitionEmitter<Self>, parts: [ir::Value; 2], codes: &[Value], scales: &[Value]) -> Registers;

    /// The same for integer codes, given their registers and those of their scales and zero points.
    fn dequantize_int4(e: &PartitionEmitter<Self>, parts: [ir::Value; 2], registers: &[Registers; 3]) -> Registers {
        e.dequantize_int4_as_f32(e.kernel.ty(parts[1]).elem, registers)
    }

    /// Reads one word of an operand, and whichever others the same instruction can.
    fn read_operand(e: &PartitionEmitter<Self>, source: &Source, place: WordPlace) -> Vec<(WordPlace, Value)>;

    /// One matrix instruction of one warp, on the operands along its rows and its columns.
    fn multiply(e: &PartitionEmitter<Self>, numbers: Numbers, operands: [&Fragment; 2], sums: &[Value]) -> Registers;

    /// Keeps the matrix instructions that gave these sums out of later branches, if the back end would not see to that.
    fn keep_converged(_: &PartitionEmitter<Self>, _sums: &[Value]) {}
}

/// The values that all threads of a block share, and this thread's warp and lane.
pub struct Block<'a, I> {
    pub b: &'a Builder,
    pub isa: I,
    pub math: Elementwise<'a>,
    pub gpu: &'a Gpu,
    pub scheduled: &'a Scheduled,
    pub facts: Facts,
    pub params: Vec<(Param, Value)>,
    pub shared: Value,
    pub warp: Value,
    pub lane: Value,
}

/// The parameters for a kernel's tensors and scalars, and for any workspace.
pub fn own_params(scheduled @ Scheduled { kernel, .. }: &Scheduled) -> impl Iterator<Item = Param> + use<> {
    let params = kernel.tensors.keys().map(Param::Pointer).chain(kernel.args.keys().map(Param::Arg));
    let params = params.chain(workspace(scheduled).into_iter().flat_map(|it| [Param::Queue, Param::Workspace(it)]));
    params.collect::<Vec<_>>().into_iter()
}

/// The type of a parameter that is no tensor map, and its attributes.
pub fn param_type(b: &Builder, kernel: &Kernel, param: &Param) -> (Type, &'static str) {
    match param {
        Param::Arg(arg) => (Elementwise::new(b, Hardware::GPU).ty(kernel.args[*arg].elem), ""),
        Param::Blocks | Param::Overlap(_) => (Type::I32, ""),
        Param::Pointer(tensor) if !kernel.tensors[*tensor].is_aligned() => (Type::pointer(GLOBAL), ""),
        _ => (Type::pointer(GLOBAL), "llvm.align = 16 : i64"),
    }
}

/// The prefix keeps a kernel's name from clashing with an assembler's keywords.
pub fn entry_name(kernel: &Kernel) -> String {
    format!("tile_{}", kernel.name)
}

impl<'a, I: Isa> Block<'a, I> {
    /// The array holds the base of the block's shared memory, the thread's warp and its lane.
    pub fn new(
        b: &'a Builder,
        isa: I,
        scheduled: &'a Scheduled,
        params: Vec<(Param, Value)>,
        [shared, warp, lane]: [Value; 3],
    ) -> Self {
        let (math, gpu) = (Elementwise::new(b, Hardware::GPU), &scheduled.gpu);
        Block { b, isa, math, gpu, scheduled, facts: Facts::of(&scheduled.kernel), params, shared, warp, lane }
    }

    pub fn param(&self, wanted: &Param) -> Value {
        self.params.iter().find(|(param, _)| param == wanted).expect("the signature has every parameter").1
    }

    fn pointer(&self, tensor: Tensor) -> Value {
        self.param(&Param::Pointer(tensor))
    }

    fn arg(&self, arg: Arg) -> Value {
        self.param(&Param::Arg(arg))
    }

    pub fn int(&self, value: u32) -> Value {
        self.b.i32(value.cast_signed())
    }

    /// The address at `offset` in shared memory.
    pub fn shared_at(&self, offset: Value) -> Value {
        self.b.offset(self.shared, offset)
    }

    /// A stack slot initialised to 0, which LLVM promotes to a register.
    pub fn counter(&self) -> Value {
        let cell = self.b.alloca_in(I::STACK, 4, 4);
        self.b.store(self.int(0), cell, 4);
        cell
    }
}
