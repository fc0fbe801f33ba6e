//! The scheduled level: one correct pipelined product, and the same with one fault planted at a time.

use crate::{assert_fault, run, span, tensor};
use tilewright_ir::{BinaryOp, Buffer, BufferData, Builder, Digit, Elem, Engine, Fault, Kernel, Layout, Op, Operand};
use tilewright_ir::{
    Index, Partition, Pipeline, PipelineData, ReduceOp, Slot, Tensor, Trial, Type, Value, View, verify,
};

const INT: Type = Type::scalar(Elem::I32);
const STEPS: i32 = 3;
const BLOCKS: i32 = 4;

#[derive(Clone, Copy, PartialEq)]
enum Plant {
    Nothing,
    NoRelease,
    NoLastRelease,
    EarlyRelease,
    DoubleRelease,
    StaleSlot,
    CopyAfterCommit,
    NoCopy,
    ExtraStep,
    EarlyResult,
    StoreUnderMma,
    NoBarrierAfterStore,
    NoBarrierBeforeStore,
    DifferentViews,
    SameOutput,
    NoBarrierBetweenAccesses,
    LateAwait,
    SkippedAwait,
}

/// Block `i` computes `out[8i..+8] = a[8i..+8] @ w.T`. Its cluster shares `w` through a pipeline, and it stores `a`.
struct Product {
    plant: Plant,
    tensors: [Tensor; 3],
    pipeline: Pipeline,
    staged: Buffer,
    stored: Buffer,
}

fn repeat(
    b: &mut Builder,
    trips: i32,
    init: &[Value],
    fill: impl FnOnce(&mut Builder, &[Value]) -> Vec<Value>,
) -> Vec<Value> {
    let carried: Vec<_> = init.iter().map(|&value| b.ty(value)).collect();
    let (count, body) = (b.constant(trips), b.nest(&[&[INT], &carried[..]].concat(), |b, params| fill(b, params)));
    b.inst(Op::For { count, init: init.to_vec(), body }, &carried).to_vec()
}

impl Product {
    fn unless(&self, plant: Plant, b: &mut Builder, op: Op) {
        if self.plant != plant {
            b.effect(op);
        }
    }

    fn only(&self, plant: Plant, b: &mut Builder, op: Op) {
        if self.plant == plant {
            b.effect(op);
        }
    }

    fn produce(&self, b: &mut Builder) {
        let row = if self.plant == Plant::DifferentViews { b.value(Op::BlockId, INT) } else { b.constant(0) };
        repeat(b, STEPS + i32::from(self.plant == Plant::ExtraStep), &[], |b, params| {
            let k = b.binary_const(BinaryOp::Mul, params[0], 16);
            let from = View::new(self.tensors[1], vec![span(row, 8), span(k, 16)]);
            let to = Slot { buffer: self.staged, slot: Some(b.value(Op::Acquire(self.pipeline), INT)) };
            let copy = Op::Copy { from, to, engine: Engine::Tma { multicast: true } };
            self.unless(Plant::NoCopy, b, copy.clone());
            b.effect(Op::Commit(self.pipeline));
            self.only(Plant::CopyAfterCommit, b, copy);
            vec![]
        });
        self.only(Plant::LateAwait, b, Op::AwaitPrevious);
    }

    fn step(&self, b: &mut Builder, row: Value, step: Value, acc: Value) -> Value {
        let k = b.binary_const(BinaryOp::Mul, step, 16);
        let value = b.load(View::new(self.tensors[0], vec![span(row, 8), span(k, 16)]));
        self.unless(Plant::NoBarrierBeforeStore, b, Op::Barrier);
        b.effect(Op::SharedStore { value, to: Slot { buffer: self.stored, slot: None } });
        self.unless(Plant::NoBarrierAfterStore, b, Op::Barrier);
        let slot = b.value(Op::Wait(self.pipeline), INT);
        let slot = if self.plant == Plant::StaleSlot { b.constant(0) } else { slot };
        let shared = |buffer, slot| Operand::Shared { slot: Slot { buffer, slot }, transposed: false };
        let sum = b.value(
            Op::Mma {
                a: shared(self.stored, None),
                b: shared(self.staged, Some(slot)),
                scales: None,
                acc,
                plan: Default::default(),
            },
            b.ty(acc),
        );
        self.only(Plant::EarlyRelease, b, Op::Release(self.pipeline));
        self.only(Plant::StoreUnderMma, b, Op::SharedStore { value, to: Slot { buffer: self.stored, slot: None } });
        let pending = u32::from(self.plant == Plant::EarlyResult);
        let sum = b.value(Op::MmaWait { pending, values: vec![sum] }, b.ty(sum));
        let sum = b.binary_const(BinaryOp::Mul, sum, 1.0);
        self.only(Plant::DoubleRelease, b, Op::Release(self.pipeline));
        match self.plant {
            Plant::NoRelease => {}
            Plant::NoLastRelease => {
                let more = b.binary_const(BinaryOp::Sub, step, STEPS - 1);
                let more = b.cast(more, Elem::Bool);
                b.when(more, |b| b.effect(Op::Release(self.pipeline)));
            }
            _ => b.effect(Op::Release(self.pipeline)),
        }
        sum
    }

    fn consume(&self, b: &mut Builder) {
        if self.plant == Plant::SkippedAwait {
            return drop(repeat(b, 0, &[], |b, _| {
                b.effect(Op::AwaitPrevious);
                vec![]
            }));
        }
        let (block, zero) = (b.value(Op::BlockId, INT), b.constant(0));
        let (row, acc) = (b.binary_const(BinaryOp::Mul, block, 8), b.splat(0.0, &[8, 8]));
        let sum = repeat(b, STEPS, &[acc], |b, params| vec![self.step(b, row, params[0], params[1])])[0];
        let row = if self.plant == Plant::SameOutput { zero } else { row };
        let out = View::new(self.tensors[2], vec![span(row, 8), span(zero, 8)]);
        b.load(out.clone());
        self.unless(Plant::NoBarrierBetweenAccesses, b, Op::Barrier);
        b.effect(Op::Store(out, sum));
    }
}

fn product(plant: Plant) -> Kernel {
    let mut kernel = Kernel::new("product");
    kernel.cluster = 2;
    let tensors = [
        tensor(&mut kernel, "a", Elem::Bf16, &[32, 48], false),
        tensor(&mut kernel, "w", Elem::Bf16, &[8, 48], false),
        tensor(&mut kernel, "out", Elem::F32, &[32, 8], true),
    ];
    let pipeline = kernel.pipelines.push(PipelineData { slots: 2, clustered: true, local: false });
    let slot = BufferData {
        pad: 0,
        elem: Elem::Bf16,
        rows: 8,
        columns: 16,
        swizzle: 32,
        slots: 1,
        pipeline: None,
        offset: 0,
        stride: 256,
    };
    let stored = kernel.buffers.push(slot.clone());
    let staged = kernel.buffers.push(BufferData { slots: 2, pipeline: Some(pipeline), offset: 256, ..slot });
    let product = Product { plant, tensors, pipeline, staged, stored };
    let body = kernel.body;
    let mut b = Builder::new(&mut kernel, body);
    let partitions = [Product::produce, Product::consume].into_iter().zip(0..).map(|(fill, first_warp)| {
        let body = b.nest(&[], |b, _| {
            fill(&product, b);
            vec![]
        });
        Partition { first_warp, warps: 1, registers: None, body }
    });
    let partitions = partitions.collect();
    b.effect(Op::Partitions(partitions));
    lay_out(&mut kernel);
    kernel
}

/// Gives each tile that has none the coalesced layout of its shape.
fn lay_out(kernel: &mut Kernel) {
    let params = kernel.regions.values().flat_map(|region| region.params.clone());
    for value in params.chain(kernel.insts.values().flat_map(|inst| inst.results.clone())).collect::<Vec<_>>() {
        if !kernel.ty(value).is_scalar() && kernel.layout(value).is_none() {
            kernel.set_layout(value, Layout::coalesced(&kernel.ty(value).shape, 2, 32, 1));
        }
    }
}

fn numbers(count: i32, step: i32) -> Vec<i32> {
    (0..count).map(|i| i * step % 13 - 6).collect()
}

fn outcome(plant: Plant, seed: u64) -> Result<Vec<i32>, Fault> {
    let trial = Trial { seed, blocks: BLOCKS.cast_unsigned(), races: true };
    run(&product(plant), &[&numbers(32 * 48, 5), &numbers(8 * 48, 7), &[1; 32 * 8]], trial)
}

#[test]
fn a_correct_pipeline_is_right_in_every_order() {
    let (a, w) = (numbers(32 * 48, 5), numbers(8 * 48, 7));
    let dot = |a: &[i32], w: &[i32]| a.iter().zip(w).map(|(a, w)| a * w).sum::<i32>();
    let expected: Vec<i32> = a.chunks(48).flat_map(|a| w.chunks(48).map(|w| dot(a, w))).collect();
    for seed in 0..100 {
        assert_eq!(outcome(Plant::Nothing, seed).unwrap(), expected);
    }
}

#[test]
fn each_planted_fault_is_found_with_every_seed() {
    let faults = [
        (Plant::NoRelease, "deadlock: block"),
        (Plant::NoLastRelease, "still held at the end"),
        (Plant::EarlyRelease, "released while an incomplete mma reads it"),
        (Plant::DoubleRelease, "no slot is held to release"),
        (Plant::StaleSlot, "slot 0 of pipeline0 is not held"),
        (Plant::CopyAfterCommit, "slot 0 of pipeline0 is not held"),
        (Plant::ExtraStep, "filled but unread at the end"),
        (Plant::EarlyResult, "the result of an incomplete mma"),
        (Plant::StoreUnderMma, "an incomplete mma reads buffer0"),
        (Plant::NoBarrierAfterStore, "no barrier between the store to buffer0"),
        (Plant::NoBarrierBeforeStore, "no barrier between the last reader of buffer0"),
        (Plant::DifferentViews, "multicast different views"),
        (Plant::NoBarrierBetweenAccesses, "no barrier between two accesses to `out["),
        (Plant::SameOutput, "a race: block"),
        (Plant::LateAwait, "the kernel before may still be using"),
        (Plant::SkippedAwait, "ends without waiting"),
    ];
    for (plant, reason) in faults {
        (0..10).for_each(|seed| assert_fault(outcome(plant, seed), reason));
    }
}

#[test]
fn a_slot_that_nothing_filled_is_poison() {
    // NaN casts to the integer 0, as a slot of zeros would, so the kernel tests for NaN itself.
    let mut kernel = product(Plant::NoCopy);
    let store = *kernel.walk(kernel.body).last().unwrap();
    let Op::Store(view, sum) = kernel.insts[store].op.clone() else { panic!("the kernel ends in its store") };
    let region = last_partition(&kernel);
    kernel.regions[region].insts.pop();
    let mut b = Builder::new(&mut kernel, region);
    let is_nan = b.compare(tilewright_ir::CompareOp::Ne, sum, sum);
    let is_nan = b.cast(is_nan, Elem::F32);
    b.effect(Op::Store(view, is_nan));
    lay_out(&mut kernel);
    let trial = Trial { blocks: BLOCKS.cast_unsigned(), ..Trial::default() };
    assert_eq!(run(&kernel, &[&[1; 32 * 48], &[1; 8 * 48], &[0; 32 * 8]], trial).unwrap(), [1; 32 * 8]);
}

fn last_partition(kernel: &Kernel) -> tilewright_ir::Region {
    *kernel.ops(kernel.body).next().unwrap().regions().last().unwrap()
}

/// Verifies the product with more instructions at the end of its consumer, which start from an `[8, 8]` tile.
#[track_caller]
fn assert_invalid(reason: &str, append: impl FnOnce(&mut Builder, Value)) {
    let mut kernel = product(Plant::Nothing);
    let region = last_partition(&kernel);
    let mut b = Builder::new(&mut kernel, region);
    let tile = b.splat(1, &[8, 8]);
    append(&mut b, tile);
    lay_out(&mut kernel);
    assert_fault(verify(&kernel), reason);
}

#[test]
fn layouts_must_cover_fit_and_agree() {
    let rows = |digits: &[Digit]| Layout::new(vec![digits.to_vec(), vec![Digit::register(8)]]);
    assert_invalid("does not cover", |b, tile| b.kernel.set_layout(tile, rows(&[Digit::lane(4, 1)])));
    assert_invalid("needs 8 warps", |b, tile| b.kernel.set_layout(tile, rows(&[Digit::warp(8, 1)])));
    assert_invalid("counts some lanes twice", |b, tile| b.kernel.set_layout(tile, rows(&[Digit::lane(4, 1); 2])));
    assert_invalid("has the layout <l8, r8> where <l8/4, l4 r2> is needed", |b, tile| {
        b.kernel.set_layout(tile, rows(&[Digit::lane(8, 1)]));
        b.binary(BinaryOp::Add, tile, tile);
    });
    assert_invalid("where <l8/4> is needed", |b, tile| _ = b.reduce(ReduceOp::Sum, tile, 1));
    assert_invalid("where <l4 r2, l8/4> is needed", |b, tile| _ = b.transpose(tile, &[1, 0]));
    assert_invalid("where <l8/4> is needed", |b, _| {
        let column = b.iota(8);
        b.broadcast(column, &[0], &[8, 8]);
    });
    assert_invalid("where <l8/4> is needed", |b, _| {
        let (rows, zero, tensor) = (b.iota(8), b.constant(0), b.kernel.tensors.keys().next().unwrap());
        b.load(View::new(tensor, vec![Index::Gather(rows), span(zero, 8)]));
    });
}

#[test]
fn shared_memory_has_one_owner_and_no_overlap() {
    assert_invalid("buffer1 and buffer0 overlap", |b, _| {
        b.kernel.buffers.values_mut().for_each(|data| data.offset = 0)
    });
    assert_invalid("misaligned", |b, _| b.kernel.buffers.values_mut().for_each(|data| data.offset += 16));
    assert_invalid("needs a clustered pipeline", |b, _| {
        b.kernel.pipelines.values_mut().for_each(|pipeline| pipeline.clustered = false)
    });
    assert_invalid("two partitions fill pipeline0", |b, _| b.effect(Op::Commit(Pipeline::from_u32(0))));
    assert_invalid("does not fill a slot", |b, value| {
        b.effect(Op::SharedStore { value, to: Slot { buffer: Buffer::from_u32(0), slot: None } })
    });
}

#[test]
fn prints() {
    insta::assert_snapshot!(product(Plant::Nothing));
}
