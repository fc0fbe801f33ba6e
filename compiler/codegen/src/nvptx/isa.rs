//! The [`Isa`] of NVIDIA's GPUs.

use super::mma::zeros_of_single_steps;
use super::strips::Strips;
use crate::gpu::{Approximation, Block, Fragment, Isa, PartitionEmitter, Registers, Source, WordPlace};
use crate::mlir::{Attributes, Guard, Type, Value};
use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use tilewright_ir::{self as ir, InstData, Op, ReduceOp};
use tilewright_passes::Numbers;

pub struct Nvidia {
    /// The block's rank in its cluster.
    pub rank: Value,
}

pub struct State {
    /// For each pipeline, a cell with the partition's mbarrier phase bit, which flips on each lap of the slots.
    pub laps: Vec<Value>,
    /// For each pipeline, a cell that is 1 if a `Peek` has seen the next slot full.
    pub seen_full: Vec<Value>,
    /// A cell with the parity of the number of `ClusterSum`s that the partition has done.
    pub sums_done: Value,
    /// Whether the previous kernel may still be running, under programmatic dependent launch.
    pub early: Cell<bool>,
    /// A cell with the number of slots that are reserved and not yet acquired.
    pub reserved: Value,
    /// For each buffer, cells with the rows that its last copy loaded, and with how many copies in a row loaded as many.
    pub edges: Vec<[Value; 2]>,
    /// The shared stores of `Engine::Threads` copies that are deferred until the commit: guard, values and address.
    pub held_back: RefCell<Vec<(Guard, Registers, Value)>>,
    pub strips: RefCell<Strips>,
    /// Cells with the numbers of the products in tensor memory that have been started, and waited for.
    pub products: [Value; 2],
    /// A cell with the address of the block's first column of tensor memory.
    pub columns: Value,
    /// The accumulators that are known to hold zeros, beside constants.
    pub zeros: HashSet<ir::Value>,
}

impl Isa for Nvidia {
    type State = State;
    const STACK: u8 = 0;
    const DEVICE_SCOPE: Attributes<'static> = &[("syncscope", "\"device\"")];

    fn start_partition(block: &Block<Self>) -> State {
        State {
            laps: block.scheduled.kernel.pipelines.keys().map(|_| block.counter()).collect(),
            seen_full: block.scheduled.kernel.pipelines.keys().map(|_| block.counter()).collect(),
            sums_done: block.counter(),
            early: block.gpu.overlaps_launches.into(),
            reserved: block.counter(),
            edges: block.scheduled.kernel.buffers.keys().map(|_| [block.counter(), block.counter()]).collect(),
            held_back: RefCell::default(),
            strips: RefCell::default(),
            columns: block.counter(),
            products: [block.counter(), block.counter()],
            zeros: zeros_of_single_steps(&block.scheduled.kernel),
        }
    }

    fn enter(e: &PartitionEmitter<Self>) {
        e.start_turns();
    }

    fn instruction(e: &PartitionEmitter<Self>, inst: &InstData) -> Option<Registers> {
        let (ptx, results) = (e.ptx(), &inst.results);
        match &inst.op {
            Op::BlockId => return Some(vec![ptx.special("ctaid.x")]),
            Op::BlockCount => return Some(vec![ptx.special("nctaid.x")]),
            Op::Load(view) => return Some(e.load(view, results[0])),
            Op::SharedLoad(slot) => return e.load_at_once(*slot, results[0]),
            Op::Cast(value) => {
                return e.narrow_in_pairs(*value, results[0]).or_else(|| e.widen_in_pairs(*value, results[0]));
            }
            Op::Store(view, value) => e.store(view, *value),
            Op::Barrier if e.number == 0 && e.scheduled.shared.products.is_some() => e.fenced(|| Nvidia::barrier(e)),
            Op::Barrier => Nvidia::barrier(e),
            Op::Tmem(op) => return Some(e.use_tensor_memory(op, results)),
            Op::MmaWait { pending, .. } if e.scheduled.shared.products.is_some() => e.await_products(*pending),
            Op::Mma { .. } | Op::MmaWait { .. } if !e.gpu.has_async_mma() => return None,
            Op::Copy { from, to, engine } => e.copy(&inst.op, from, *to, *engine),
            op if let Some(registers) = e.overlap_instruction(op) => return Some(registers),
            _ if e.gpu.specializes_warps => return e.between_partitions(inst),
            Op::Commit(_) => ptx.run("cp.async.commit_group;", &[]),
            Op::PipelineBarrier { pending, .. } => {
                pending.iter().for_each(|pending| ptx.run(&format!("cp.async.wait_group {pending};"), &[]));
                Nvidia::barrier(e);
            }
            _ => return None,
        }
        Some(vec![])
    }

    /// A named barrier for this partition alone. A block-wide one would wait for other partitions' warps forever.
    fn barrier(e: &PartitionEmitter<Self>) {
        match e.partition.warps {
            1 => e.ptx().sync_warp(),
            warps => e.ptx().run(&format!("bar.sync {}, {};", e.number + 1, warps * e.gpu.lanes), &[]),
        }
    }

    fn butterfly(e: &PartitionEmitter<Self>, value: Value, mask: u32) -> Value {
        e.ptx().butterfly(value, mask)
    }

    fn reduce_warp(e: &PartitionEmitter<Self>, op: ReduceOp, value: Value) -> Option<Value> {
        e.ptx().reduce_warp(op, value)
    }

    fn shuffle(e: &PartitionEmitter<Self>, word: Value, lane: Value) -> Value {
        e.ptx().shuffle("idx", word, lane)
    }

    fn load_global(e: &PartitionEmitter<Self>, guard: Value, count: u32, pointer: Value) -> Registers {
        // While the previous kernel may be running, bypass L1 so that no stale line stays there. A producer prefetches
        // 256 bytes into L2 for its next iterations.
        let name = match (e.state.early.get(), e.number) {
            (true, _) => "ld.global.cg",
            (false, 0) => "ld.global",
            (false, _) => "ld.global.L2::256B",
        };
        e.ptx().load_as(name, guard, Type::I32, count, pointer)
    }

    fn store_global(e: &PartitionEmitter<Self>, guard: Value, values: &[Value], pointer: Value) {
        e.ptx().store(Some(guard), values, pointer);
    }

    fn pinned(e: &PartitionEmitter<Self>, value: Value) -> Value {
        e.ptx().pin("", &[value])[0]
    }

    fn load_shared(e: &PartitionEmitter<Self>, guard: Guard, element: Type, count: u32, pointer: Value) -> Registers {
        e.ptx().load(guard, element, count, pointer)
    }

    fn store_shared(e: &PartitionEmitter<Self>, guard: Guard, values: &[Value], pointer: Value) {
        e.ptx().store(guard, values, pointer);
    }

    fn atomic_add(e: &PartitionEmitter<Self>, guard: Guard, pointer: Value, addend: Value) -> Option<Value> {
        let kind = if addend.ty.is_float() { "f32" } else { "s32" };
        let operands = [e.b.zero(addend.ty), pointer, addend, guard.unwrap_or_else(|| e.b.bool(true))];
        e.ptx().asm(&format!("@$4 atom.relaxed.gpu.global.add.{kind} $0, [$2], $3;"), &[addend.ty], 1, &operands).pop()
    }

    fn nanoseconds(e: &PartitionEmitter<Self>) -> Value {
        e.ptx().asm("mov.u64 $0, %globaltimer;", &[Type::I64], 0, &[])[0]
    }

    fn approximate(e: &PartitionEmitter<Self>, function: Approximation, operands: &[Value]) -> Value {
        let name = match function {
            Approximation::Exp2 => "ex2.approx.ftz",
            Approximation::Log2 => "lg2.approx.ftz",
            Approximation::Sqrt => "sqrt.approx.ftz",
            Approximation::Rsqrt => "rsqrt.approx.ftz",
            Approximation::Reciprocal => "rcp.approx.ftz",
            Approximation::Quotient => "div.full",
        };
        e.ptx().approximate(name, operands)
    }

    fn dequantize(e: &PartitionEmitter<Self>, parts: [ir::Value; 2], codes: &[Value], scales: &[Value]) -> Registers {
        e.dequantize(parts, codes, scales)
    }

    fn dequantize_int4(e: &PartitionEmitter<Self>, parts: [ir::Value; 2], registers: &[Registers; 3]) -> Registers {
        e.dequantize_int4(parts, registers)
    }

    fn read_operand(e: &PartitionEmitter<Self>, source: &Source, place: WordPlace) -> Vec<(WordPlace, Value)> {
        e.read_matrices(source, place)
    }

    fn multiply(e: &PartitionEmitter<Self>, numbers: Numbers, operands: [&Fragment; 2], sums: &[Value]) -> Registers {
        e.mma_sync(numbers, operands, sums)
    }
}

impl PartitionEmitter<'_, Nvidia> {
    /// The instructions of a target with warp specialisation and TMA.
    fn between_partitions(&self, inst: &InstData) -> Option<Registers> {
        let (op, ptx) = (&inst.op, self.ptx());
        match op {
            Op::Acquire(pipeline) => return Some(vec![self.acquire(*pipeline)]),
            Op::Wait(pipeline) => return Some(vec![self.wait(*pipeline)]),
            Op::Mma { a, b, acc, plan, .. } => return Some(self.mma([a, b], *acc, *plan)),
            Op::StripMma { a, b, strip, plan } => return Some(self.strip_mma([a, b], *strip, *plan)),
            Op::AddStrip { products, scale, acc, strip, plan } => {
                return Some(self.add_strip([*products, *scale, *acc], *strip, *plan));
            }
            Op::LoadBand { from, band, plan } => return Some(self.load_band(*from, *band, *plan, inst.results[0])),
            Op::TakeTurn => self.take_turn(),
            Op::PassTurn => self.pass_turn(),
            Op::Peek(pipeline) => self.peek(*pipeline),
            Op::MmaWait { pending, values } => return Some(self.mma_wait(*pending, &self.all_registers(values))),
            Op::ClusterSum(values) => return Some(self.cluster_sum(op, &self.all_registers(values))),
            Op::Commit(pipeline) => self.commit(*pipeline),
            Op::Release(pipeline) => self.release(*pipeline),
            Op::TmaStore { to, value, staging, plan } => self.tma_store(op, to, *value, *staging, *plan),
            Op::Prefetch { from, buffer, multicast } => self.prefetch(op, from, *buffer, *multicast),
            Op::SharedStore { value, to } => {
                self.shared_store(*value, *to);
                ptx.fence_async_proxy();
            }
            Op::Claim { first, stride, count, body } => {
                self.claim([first, stride, count].map(|&value| self.scalar(value)), |number| {
                    self.bind(&self.kernel.regions[*body].params, &[number]);
                    self.region(*body);
                });
            }
            _ => return None,
        }
        Some(vec![])
    }
}
