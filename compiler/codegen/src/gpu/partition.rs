//! The walk over one partition's instructions, and those that need no other thread: control flow and arithmetic.

use super::slots::Cursor;
use super::threads::register_sources;
use super::{Block, Isa, Piece};
use crate::mlir::{Type, Value};
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use tilewright_ir::{
    self as ir, AtomicOp, BinaryOp, Elem, InstData, Kernel, Layout, Op, Partition, Region, UnaryOp, View,
};
use tilewright_passes::geometry::reshapes_in_place;

/// The most IR instructions in one basic block. Some of LLVM's passes are quadratic in a block's length.
const LONGEST_BLOCK: usize = 256;

/// One thread's part of a tile.
pub type Registers = Vec<Value>;

/// The functions that the IR lets hardware approximate.
#[derive(Clone, Copy)]
pub enum Approximation {
    Exp2,
    Log2,
    Sqrt,
    Rsqrt,
    Reciprocal,
    Quotient,
}

pub struct PartitionEmitter<'a, I: Isa> {
    pub block: &'a Block<'a, I>,
    pub kernel: &'a Kernel,
    pub partition: &'a Partition,
    pub number: usize,
    /// The warp index, relative to the partition's first warp.
    pub warp: Value,
    /// For each pipeline, a counter for each [`Cursor`].
    pub(super) cursors: Vec<[Value; 2]>,
    pub state: I::State,
    /// The tiles that anything but a matrix instruction uses.
    pub(super) needed_whole: HashSet<ir::Value>,
    values: RefCell<HashMap<ir::Value, Registers>>,
}

impl<'a, I: Isa> std::ops::Deref for PartitionEmitter<'a, I> {
    type Target = Block<'a, I>;

    fn deref(&self) -> &Block<'a, I> {
        self.block
    }
}

impl<'a, I: Isa> PartitionEmitter<'a, I> {
    /// Emits a partition's body. The caller can append to it through the returned emitter.
    pub fn run(block: &'a Block<'a, I>, number: usize) -> Self {
        let (kernel, partition) = (&block.scheduled.kernel, &block.scheduled.partitions[number]);
        let warp = block.b.add_const(block.warp, -i64::from(partition.first_warp));
        let cursors = kernel.pipelines.keys().map(|_| [block.counter(), block.counter()]).collect();
        let (state, values) = (I::start_partition(block), RefCell::default());
        let used = kernel.ops(partition.body).filter(|op| op.matrix_operands().is_none()).flat_map(Op::operands);
        let yielded =
            kernel.nested_regions(partition.body).into_iter().flat_map(|region| kernel.regions[region].yields.clone());
        let needed_whole = used.chain(yielded).collect();
        let emitter = PartitionEmitter { block, kernel, partition, number, warp, cursors, state, needed_whole, values };
        I::enter(&emitter);
        emitter.region(partition.body);
        emitter
    }

    pub fn registers(&self, value: ir::Value) -> Registers {
        self.values.borrow()[&value].clone()
    }

    pub fn scalar(&self, value: ir::Value) -> Value {
        self.values.borrow()[&value][0]
    }

    /// A scalar's layout has no axes: one register, the same in every thread.
    pub fn layout(&self, value: ir::Value) -> Layout {
        self.kernel.layout(value).cloned().unwrap_or_else(|| Layout::new(vec![]))
    }

    /// The start of the partition's own scratch memory, moved on by `offset` bytes.
    pub fn scratch(&self, offset: Value) -> Value {
        self.shared_at(self.b.add_const(offset, self.scheduled.shared.scratch[self.number].start.into()))
    }

    pub fn all_registers(&self, values: &[ir::Value]) -> Registers {
        values.iter().flat_map(|&value| self.registers(value)).collect()
    }

    /// Splits `registers` among `values`, in order.
    pub fn bind(&self, values: &[ir::Value], mut registers: &[Value]) {
        for &value in values {
            let own;
            (own, registers) = registers.split_at(self.layout(value).registers() as usize);
            self.values.borrow_mut().insert(value, own.to_vec());
        }
    }

    /// Gives the registers of what the region yields.
    pub fn region(&self, region: Region) -> Registers {
        let data = &self.kernel.regions[region];
        let last_uses = if data.insts.len() < LONGEST_BLOCK { HashMap::new() } else { self.last_uses(region) };
        for (number, insts) in data.insts.chunks(LONGEST_BLOCK).enumerate() {
            let block = insts.iter().map(|&inst| &self.kernel.insts[inst]);
            block.clone().for_each(|inst| self.emit(inst));
            if insts.len() == LONGEST_BLOCK {
                let computed = block.filter(|inst| inst.op.is_elementwise() || matches!(inst.op, Op::Reduce { .. }));
                let is_live =
                    |value: &ir::Value| last_uses.get(value).is_some_and(|last| last / LONGEST_BLOCK > number);
                let live = computed.map(|inst| inst.results[0]).filter(is_live);
                let words: Vec<_> = live.filter(|&value| self.kernel.ty(value).elem.bytes() == 4).collect();
                I::end_block(self, &self.all_registers(&words));
            }
        }
        self.all_registers(&data.yields)
    }

    /// For each value that a region uses, the place in it of the last instruction that does.
    fn last_uses(&self, region: Region) -> HashMap<ir::Value, usize> {
        let (kernel, data) = (self.kernel, &self.kernel.regions[region]);
        let mut last = HashMap::new();
        for (place, op) in data.insts.iter().map(|&inst| &kernel.insts[inst].op).enumerate() {
            let nested = op.regions().into_iter().flat_map(|inner| kernel.ops(inner));
            last.extend(nested.chain([op]).flat_map(Op::operands).map(|value| (value, place)));
        }
        last.extend(data.yields.iter().map(|&value| (value, data.insts.len())));
        last
    }

    fn emit(&self, inst: &InstData) {
        self.b.move_to_line(inst.line.0);
        let realigned = self.realigned_access(inst);
        let mut registers = realigned.or_else(|| I::instruction(self, inst)).unwrap_or_else(|| self.instruction(inst));
        let is_from_other_lanes = inst.op.view().is_some() || matches!(inst.op, Op::Reduce { .. } | Op::Reshape(_));
        if is_from_other_lanes && inst.results.first().is_some_and(|&result| self.kernel.ty(result).is_scalar()) {
            registers[0] = self.b.by_words(registers[0], |word| I::uniform(self, word));
        }
        self.bind(&inst.results, &registers);
    }

    fn instruction(&self, inst: &InstData) -> Registers {
        let (b, results) = (self.b, &inst.results);
        match &inst.op {
            Op::Const(scalar) => vec![self.math.constant(*scalar, 1)],
            Op::Arg(arg) => vec![self.arg(*arg)],
            Op::Iota => self.coordinates(&self.layout(results[0]), 0),
            Op::Broadcast { value, axes } | Op::Transpose { value, axes } => {
                let (source, from) = (self.registers(*value), self.layout(*value));
                register_sources(&self.layout(results[0]), axes, &from.register_shape()).map(|i| source[i]).collect()
            }
            Op::Reshape(value) if reshapes_in_place(self.kernel, *value, results[0]) => self.registers(*value),
            Op::Convert(value) | Op::Reshape(value) => self.exchange(&self.registers(*value), *value, results[0]),
            Op::Reduce { op, value, axis } => self.reduce(*op, *value, *axis),
            Op::Scan { value, axis } => self.scan(*value, *axis),
            Op::Atomic(view, value, op) => self.atomic(*op, view, *value, results[0]),
            Op::SharedStore { value, to } => {
                self.shared_store(*value, *to);
                vec![]
            }
            Op::SharedLoad(slot) => self.shared_load(*slot, results[0]),
            // Only local pipelines get here, and `PipelineBarrier` does their waiting. The `Mma`s here are synchronous.
            Op::Acquire(pipeline) => vec![self.advance(*pipeline, Cursor::Leading).0],
            Op::Wait(pipeline) => vec![self.advance(*pipeline, Cursor::Trailing).0],
            Op::Commit(_) | Op::Release(_) | Op::BreakIf(_) | Op::Interleave => vec![],
            Op::WorkspaceSum { values, slot, part, .. } => {
                self.workspace_sum(&self.all_registers(values), self.scalar(*slot), self.scalar(*part))
            }
            &Op::LoadOperand { from, transposed, side, part, plan } => {
                self.load_operand((from, transposed), side, part, plan)
            }
            &Op::BlockScaledMma { codes, scales, acc, plan } => self.block_scaled_mma(codes, scales, acc, plan),
            Op::Mma { a, b, acc, plan, .. } => self.warp_mma([a, b], None, *acc, *plan),
            Op::ScaledMma { a, b, scale, acc, plan } => self.warp_mma([a, b], Some(*scale), *acc, *plan),
            Op::MmaWait { values, .. } => self.all_registers(values),
            Op::For { count, init, body } => {
                let (params, yields) = (&self.kernel.regions[*body].params, &self.kernel.regions[*body].yields);
                let (count, first) = (self.scalar(*count), self.carried_words(init));
                let step = |index, carried: &[Value]| {
                    self.bind(params, &[vec![index], self.carried_elements(init, carried)].concat());
                    self.region(*body);
                    self.carried_words(yields)
                };
                let last = match self.kernel.break_of(*body) {
                    Some(is_last) => {
                        b.breaking_loop(count, &first, |index, it| (step(index, it), self.scalar(is_last)))
                    }
                    None => b.for_loop(b.i32(0), count, b.i32(1), &first, step),
                };
                self.carried_elements(init, &last)
            }
            Op::If { condition, then, otherwise } => {
                let ty = |&result| self.math.ty(self.kernel.ty(result).elem);
                let types =
                    results.iter().flat_map(|result| vec![ty(result); self.layout(*result).registers() as usize]);
                let types: Vec<_> = types.collect();
                b.if_else(self.scalar(*condition), &types, || self.region(*then), || self.region(*otherwise))
            }
            Op::CheckCount(condition) => {
                b.if_else(self.scalar(*condition), &[], Vec::new, || b.intrinsic("llvm.trap", &[], &[]))
            }
            Op::Dequantize { .. } => self.decoded(results[0]),
            Op::Halve(value) => self.halve(&self.registers(*value)),
            Op::Cast(value) if [*value, results[0]].map(|it| self.kernel.ty(it).elem) == [Elem::E4m3, Elem::Bf16] => {
                self.shorten(&self.widen_e4m3(&self.registers(*value)))
            }
            op => self.elementwise(op, self.kernel.ty(results[0]).elem),
        }
    }

    fn is_used(&self, value: ir::Value) -> bool {
        let is_operand = |op: &Op| op.matrix_operands().is_some() && op.operands().contains(&value);
        self.needed_whole.contains(&value) || self.kernel.ops(self.partition.body).any(is_operand)
    }

    /// How many elements of a tile a loop carries in one register.
    fn per_word(&self, value: ir::Value) -> u32 {
        let (elem, layout) = (self.kernel.ty(value).elem, self.layout(value));
        let fills_words = |each: &u32| layout.rank() > 0 && layout.run(layout.rank() - 1).is_multiple_of(*each);
        Some(4 / elem.bytes()).filter(|&each| each > 1 && elem != Elem::Bool).filter(fills_words).unwrap_or(1)
    }

    /// The registers in which a loop carries some values. Narrow elements stay packed in words, because unpacking a
    /// carried load would force a wait for it.
    fn carried_words(&self, values: &[ir::Value]) -> Registers {
        let words = |&value: &ir::Value| match self.per_word(value) {
            1 => self.registers(value),
            _ => self.b.words(&self.registers(value), Type::I32),
        };
        values.iter().flat_map(words).collect()
    }

    fn carried_elements(&self, values: &[ir::Value], words: &[Value]) -> Registers {
        let (mut words, mut registers) = (words.iter().copied(), Registers::new());
        for &value in values {
            let (each, element) = (self.per_word(value), self.math.ty(self.kernel.ty(value).elem));
            let own = words.by_ref().take((self.layout(value).registers() / each) as usize);
            registers.extend(own.flat_map(|word| if each == 1 { vec![word] } else { self.b.elements(word, element) }));
        }
        registers
    }

    fn atomic(&self, op: AtomicOp, view: &View, value: ir::Value, result: ir::Value) -> Registers {
        let (layout, registers, elem) = (self.layout(value), self.registers(value), self.kernel.ty(value).elem);
        let second = self.registers(op.second().unwrap_or(value));
        let first_holder = self.is_first_holder(&layout);
        let change = |Piece { first, pointer, in_bounds }| {
            let (operands, ty) = ([registers[first], second[first]], registers[first].ty);
            let change =
                || vec![self.math.atomic(op, elem, pointer, &operands, I::DEVICE_SCOPE, || I::nanoseconds(self))];
            let guarded =
                || in_bounds.map_or_else(change, |it| self.b.if_else(it, &[ty], change, || vec![self.b.zero(ty)]))[0];
            let is_sum_of_words = op == AtomicOp::Add && elem.bytes() == 4;
            is_sum_of_words
                .then(|| I::atomic_add(self, in_bounds, pointer, operands[0]))
                .flatten()
                .unwrap_or_else(guarded)
        };
        let old: Registers = self.guarded_pieces(view, &layout, 1, first_holder).into_iter().map(change).collect();
        if first_holder.is_some() && self.is_used(result) { self.exchange(&old, value, value) } else { old }
    }

    fn elementwise(&self, op: &Op, to: Elem) -> Registers {
        let from = self.kernel.ty(op.operands()[0]).elem;
        let mut operands: Vec<Registers> = op.operands().into_iter().map(|value| self.registers(value)).collect();
        let approximation = match op {
            Op::Unary(UnaryOp::Exp2, _) => Some(Approximation::Exp2),
            Op::Unary(UnaryOp::Log2, _) => Some(Approximation::Log2),
            Op::Unary(UnaryOp::Sqrt, _) => Some(Approximation::Sqrt),
            Op::Unary(UnaryOp::Rsqrt, _) => Some(Approximation::Rsqrt),
            Op::Binary(BinaryOp::Div, one, _) if self.kernel.constant(*one) == Some(1f32.into()) => {
                operands.remove(0);
                Some(Approximation::Reciprocal)
            }
            Op::Binary(BinaryOp::Div, ..) if to == Elem::F32 => Some(Approximation::Quotient),
            _ => None,
        };
        // Registers with the same operands, as after a broadcast, are computed once.
        let mut done = HashMap::new();
        let each = |i: usize| {
            *done.entry(operands.iter().map(|all| all[i]).collect()).or_insert_with_key(|own: &Registers| {
                approximation.map_or_else(|| self.math.apply(op, own, from, to), |it| I::approximate(self, it, own))
            })
        };
        (0..operands[0].len()).map(each).collect()
    }
}
