//! Lets the same warps fill and drain each pipeline, where there is no producer.
//!
//! A loop's copies run some steps ahead of its dots. They are cut out of a copy of the loop, as a producer is, so they
//! carry their own values from step to step.
//!
//! ```text
//! for i < ahead { fill(i) }
//! for i < n { pipeline_barrier; start fill(i + ahead); wait; mma; release; finish fill(i + ahead) }
//! ```
//!
//! The one barrier both shows a step's slot to all warps and frees the last step's. What goes through registers is
//! loaded before the dots and stored after them, so with a single slot a second barrier comes between. A fill past
//! the end reads nothing, which keeps the loop one basic block, and the number of copies in flight the same.
//!
//! Any other pipeline has one slot, and is filled where it is needed.

use super::reads::{read_ahead, stagger};
use crate::analysis::dependence::Dependents;
use crate::canonicalize::dead_code::remove_dead_code;
use crate::edit::{Renames, copy_region, rebuild, types};
use crate::lower::lower_tiles::clamp_index;
use crate::lower::specialize_warps::fills_pipeline;
use crate::plan::{KernelPlan, Overlap};
use tilewright_ir::{
    BinaryOp, Builder, CompareOp, Elem, Few, Inst, Kernel, Op, Pipeline, Region, RegionData, Type, Value,
};

pub fn run_ahead(kernel: &mut Kernel, plan: &KernelPlan) {
    let loops = plan.loops.iter().filter_map(|it| match it.overlap {
        Overlap::CopiesAhead(pipeline, _) | Overlap::ReadsAhead(pipeline) | Overlap::Staggered(pipeline) => {
            Some((it.inst, pipeline, &it.overlap))
        }
        _ => None,
    });
    let in_place =
        |pipeline: Pipeline| plan.pipelines[pipeline].local && loops.clone().all(|(_, other, _)| other != pipeline);
    for region in kernel.nested_regions(kernel.body).into_iter().rev() {
        fill_in_place(kernel, region, in_place);
        rebuild(kernel, region, |b, inst| match loops.clone().find(|&(other, ..)| other == inst) {
            Some((_, pipeline, &Overlap::CopiesAhead(_, steps))) => pipeline_copies(b, inst, pipeline, steps),
            Some((_, pipeline, Overlap::ReadsAhead(_))) => read_ahead(b, inst, pipeline),
            Some((_, pipeline, _)) => stagger(b, inst, pipeline),
            None => b.append(inst),
        });
    }
}

/// The pipelines that a region's own instructions acquire, each with its place.
fn acquired(kernel: &Kernel, region: Region) -> impl Iterator<Item = (usize, Pipeline)> {
    let pipeline = |(place, &inst): (usize, &Inst)| match kernel.insts[inst].op {
        Op::Acquire(pipeline) => Some((place, pipeline)),
        _ => None,
    };
    kernel.regions[region].insts.iter().enumerate().filter_map(pipeline)
}

/// A copy of some instructions, cut down to what fills pipelines.
fn producer_of(kernel: &mut Kernel, insts: &[Inst]) -> Vec<Inst> {
    let original = kernel.new_region(&[]);
    kernel.regions[original].insts = insts.to_vec();
    let copy = copy_region(kernel, original, &mut Renames::default());
    remove_dead_code(kernel, copy, fills_pipeline);
    kernel.regions[copy].insts.clone()
}

fn fill_in_place(kernel: &mut Kernel, region: Region, in_place: impl Fn(Pipeline) -> bool) {
    let pipelines: Vec<_> = acquired(kernel, region).filter(|&(_, pipeline)| in_place(pipeline)).collect();
    for (first, pipeline) in pipelines.into_iter().rev() {
        let insts = std::mem::take(&mut kernel.regions[region].insts);
        let commit = insts.iter().position(|&inst| kernel.insts[inst].op == Op::Commit(pipeline));
        let producer = producer_of(kernel, &insts[first..=commit.expect("a slot that is acquired is committed")]);
        let Fill { loads, copies, stores } = Fill::of(kernel, producer);
        let mut b = Builder::new(kernel, region);
        insts[..first].iter().chain(&loads).for_each(|&inst| b.append(inst));
        b.effect(Op::PipelineBarrier { pipeline, pending: None });
        copies.into_iter().chain(stores).for_each(|inst| b.append(inst));
        b.effect(Op::PipelineBarrier { pipeline, pending: Some(0) });
        for (place, &inst) in insts.iter().enumerate().skip(first) {
            if Some(place) > commit || !fills_pipeline(&b.kernel.insts[inst].op) {
                b.append(inst);
            }
        }
    }
}

/// The instructions that fill one slot, in the order in which they can be let wait.
#[derive(Default)]
pub struct Fill {
    /// Addresses, and loads into registers.
    pub loads: Vec<Inst>,
    /// The `Acquire`, and the copies that go straight to the slot.
    pub copies: Vec<Inst>,
    /// Conversions of what was loaded, its stores, and the `Commit`.
    pub stores: Vec<Inst>,
}

impl Fill {
    fn of(kernel: &mut Kernel, insts: Vec<Inst>) -> Fill {
        let staged: Vec<Value> = insts.iter().filter_map(|&inst| stored_load(kernel, inst)).collect();
        let region = kernel.new_region(&[]);
        kernel.regions[region].insts = insts.clone();
        let (waiting, mut fill) = (Dependents::within(kernel, region, staged), Fill::default());
        for inst in insts {
            match kernel.insts[inst].op {
                Op::Acquire(_) | Op::Copy { .. } => fill.copies.push(inst),
                Op::Commit(_) => fill.stores.push(inst),
                _ if waiting.reach(kernel, inst) => fill.stores.push(inst),
                _ => fill.loads.push(inst),
            }
        }
        fill
    }

    fn all(self) -> impl Iterator<Item = Inst> {
        self.loads.into_iter().chain(self.copies).chain(self.stores)
    }
}

/// The load that a `SharedStore` takes its tile from.
fn stored_load(kernel: &Kernel, inst: Inst) -> Option<Value> {
    let Op::SharedStore { mut value, .. } = kernel.insts[inst].op else { return None };
    while let Op::Cast(source) | Op::Halve(source) | Op::Transpose { value: source, .. } = kernel.op_of(value)? {
        value = *source;
    }
    Some(value)
}

/// One step of a producer's loop, as new instructions, and what it yields.
fn step_of(b: &mut Builder, producer: Region, step: Value, count: Value, carried: &[Value]) -> (Fill, Vec<Value>) {
    let (is_real, index) = (b.compare(CompareOp::Lt, step, count), clamp_index(b, step, count));
    let (copy, mut renames) = (copy_region(b.kernel, producer, &mut Renames::default()), Renames::default());
    let copy = b.kernel.regions[copy].clone();
    renames.add_all(&copy.params, &[&[index], carried].concat());
    let staged: Vec<Value> = copy.insts.iter().filter_map(|&inst| stored_load(b.kernel, inst)).collect();
    for &inst in &copy.insts {
        renames.apply_within(b.kernel, inst);
        let data = &mut b.kernel.insts[inst];
        let is_staged = data.results.first().is_none_or(|tile| staged.contains(tile));
        if let Some(view) = data.op.view_mut().filter(|_| is_staged) {
            view.only_if = Some(is_real);
        }
    }
    (Fill::of(b.kernel, copy.insts), copy.yields.iter().map(|&value| renames.get(value)).collect())
}

/// A loop whose first slots have been filled, and whose steps are yet to be rebuilt.
pub struct Started {
    inst: Inst,
    count: Value,
    init: Vec<Value>,
    pub consumer: RegionData,
    producer: Region,
    /// What the producer carries, after its first steps.
    produced: Few<Value>,
    ahead: u32,
}

impl Started {
    /// Appends the first `ahead` fills of a loop's pipeline.
    pub fn new(b: &mut Builder, inst: Inst, pipeline: Pipeline, ahead: u32) -> Started {
        let producer = producer_of(b.kernel, &[inst])[0];
        let (Op::For { count, init, body }, Op::For { init: start, body: producer, .. }) =
            (b.kernel.insts[inst].op.clone(), b.kernel.insts[producer].op.clone())
        else {
            unreachable!("only loops are pipelined")
        };
        let own = types(b.kernel, &start);
        b.effect(Op::PipelineBarrier { pipeline, pending: None });
        let first_steps = b.nest(&[&[Type::scalar(Elem::I32)], &own[..]].concat(), |b, params| {
            let (fill, yields) = step_of(b, producer, params[0], count, &params[1..]);
            fill.all().for_each(|inst| b.append(inst));
            yields
        });
        let trips = b.constant(ahead.cast_signed());
        let produced = b.inst(Op::For { count: trips, init: start, body: first_steps }, &own);
        Started { inst, count, init, consumer: b.kernel.regions[body].clone(), producer, produced, ahead }
    }

    /// Appends the loop, which also carries `extra`. `step` gets the fill that is due, what the consumer's parameters have become, and the
    /// extra ones. It returns what the consumer yields, and then the next extra values.
    pub fn finish(
        &self,
        b: &mut Builder,
        extra: &[Value],
        step: impl FnOnce(&mut Builder, Fill, Renames, &[Value]) -> Vec<Value>,
    ) {
        let init = [&self.init, extra, &self.produced].concat();
        let carried = types(b.kernel, &init);
        let body = b.nest(&[&[Type::scalar(Elem::I32)], &carried[..]].concat(), |b, params| {
            let (consumed, others) = params.split_at(self.consumer.params.len());
            let ((extra, produced), mut renames) = (others.split_at(extra.len()), Renames::default());
            let due = b.binary_const(BinaryOp::Add, params[0], self.ahead.cast_signed());
            let (fill, yields) = step_of(b, self.producer, due, self.count, produced);
            renames.add_all(&self.consumer.params, consumed);
            [step(b, fill, renames, extra), yields].concat()
        });
        let pipelined = b.kernel.new_inst(Op::For { count: self.count, init, body }, &carried, b.line);
        let (results, new) = (b.kernel.insts[self.inst].results.clone(), b.kernel.insts[pipelined].results.clone());
        b.kernel.set_results(pipelined, [&results, &new[results.len()..]].concat());
        b.append(pipelined);
    }
}

/// Waits for the copies past the end of a loop, and frees their slots.
pub fn drain(b: &mut Builder, pipeline: Pipeline, slots: u32) {
    b.effect(Op::PipelineBarrier { pipeline, pending: Some(0) });
    for _ in 0..slots {
        b.value(Op::Wait(pipeline), Type::scalar(Elem::I32));
        b.effect(Op::Release(pipeline));
    }
}

fn pipeline_copies(b: &mut Builder, inst: Inst, pipeline: Pipeline, ahead: u32) {
    let (started, slots) = (Started::new(b, inst, pipeline, ahead), b.kernel.pipelines[pipeline].slots);
    started.finish(b, &[], |b, Fill { loads, mut copies, stores }, renames, _| {
        b.effect(Op::PipelineBarrier { pipeline, pending: Some(ahead - 1) });
        let late = if slots == 1 { std::mem::take(&mut copies) } else { Vec::new() };
        loads.into_iter().chain(copies).for_each(|inst| b.append(inst));
        for &inst in &started.consumer.insts {
            if !fills_pipeline(&b.kernel.insts[inst].op) {
                renames.apply_within(b.kernel, inst);
                b.append(inst);
            }
        }
        if slots == 1 {
            b.effect(Op::PipelineBarrier { pipeline, pending: None });
        }
        late.into_iter().chain(stores).for_each(|inst| b.append(inst));
        started.consumer.yields.iter().map(|&value| renames.get(value)).collect()
    });
    drain(b, pipeline, ahead);
}
