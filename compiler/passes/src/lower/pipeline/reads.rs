//! Overlaps the reads of operands with warp-level matrix instructions, in a loop that only multiplies. There are two ways.
//!
//! With one warp on each matrix unit, a warp reads half a step ahead, among its own instructions:
//!
//! ```text
//! for i < n { second = read(i); mma first; release; barrier; fill(i + slots); first = read(i + 1); mma second }
//! ```
//!
//! With two, they are staggered by one barrier, so that one multiplies while the other reads and copies (ping-pong):
//!
//! ```text
//! stagger; for i < n { fill(i + slots - 1); all = read(i); release; barrier; mma all; barrier }; unstagger
//! ```

use super::ahead::{Fill, Started, drain};
use crate::analysis::alignment::is_near;
use crate::edit::{Renames, types};
use tilewright_ir::{
    Buffer, Builder, Elem, Inst, Kernel, MmaPlan, Op, Operand, Pipeline, RegionData, Slot, Type, Value,
};

/// An operand, as the instructions of a plan take it on one side.
#[derive(Clone, Copy, PartialEq)]
struct Read {
    buffer: Buffer,
    transposed: bool,
    side: usize,
    plan: MmaPlan,
}

/// The dots of a loop's body, taken in `parts` along K.
struct Dots<'a> {
    body: &'a RegionData,
    reads: Vec<Read>,
    parts: u32,
}

fn reads_of(op: &Op) -> Option<[Read; 2]> {
    let &Op::Mma { a, b, plan, .. } = op else { return None };
    let read = |(operand, is_second): (Operand, bool)| match operand {
        Operand::Shared { slot, transposed } => {
            Read { buffer: slot.buffer, transposed, side: (is_second != plan.swap).into(), plan }
        }
        Operand::Registers(_) => unreachable!("the plan has staged every operand"),
    };
    Some([(a, false), (b, true)].map(read))
}

impl<'a> Dots<'a> {
    fn of(kernel: &Kernel, body: &'a RegionData, parts: u32) -> Dots<'a> {
        let mut reads = Vec::new();
        for read in body.insts.iter().filter_map(|&inst| reads_of(&kernel.insts[inst].op)).flatten() {
            reads.extend((!reads.contains(&read)).then_some(read));
        }
        Dots { body, reads, parts }
    }

    /// Appends what the body does beside its pipeline and its dots, which is arithmetic on scalars. Returns the accumulators as the
    /// step finds them, and the scalars as it leaves them.
    fn start(&self, b: &mut Builder, renames: &Renames) -> Vec<Value> {
        for &inst in &self.body.insts {
            let op = &b.kernel.insts[inst].op;
            if !op.has_effect() {
                renames.apply_within(b.kernel, inst);
                b.append(inst);
            }
        }
        let carried = self.body.params[1..].iter().zip(&self.body.yields);
        carried.map(|(&param, &next)| renames.get(if self.is_sum(b.kernel, next) { param } else { next })).collect()
    }

    fn is_sum(&self, kernel: &Kernel, value: Value) -> bool {
        matches!(kernel.op_of(value), Some(Op::Mma { .. } | Op::MmaWait { .. }))
    }

    fn read(&self, b: &mut Builder, slot: Value, part: u32) -> Vec<Value> {
        let load = |&Read { buffer, transposed, side, plan }: &Read| {
            let ty = Type::tile(b.kernel.buffers[buffer].elem, &[plan.shape[side], plan.depth / self.parts]);
            let from = Slot { buffer, slot: Some(slot) };
            b.value(Op::LoadOperand { from, transposed, side, part: [part, self.parts], plan }, ty)
        };
        self.reads.iter().map(load).collect()
    }

    /// Adds the products of one part's `operands` to the accumulators among `carried`. `last` comes after the instructions.
    fn multiply(&self, b: &mut Builder, operands: &[Value], carried: &mut [Value], last: Op) {
        let mut sums = Renames::default();
        sums.add_all(&self.body.params[1..], carried);
        for data in self.body.insts.iter().map(|&inst| b.kernel.insts[inst].clone()).collect::<Vec<_>>() {
            match (&data.op, reads_of(&data.op)) {
                (&Op::Mma { acc, plan, .. }, Some(reads)) => {
                    let place = |read| self.reads.iter().position(|other| *other == read).expect("it has been read");
                    let [left, right] = reads.map(|read| Operand::Registers(operands[place(read)]));
                    let plan = MmaPlan { depth: plan.depth / self.parts, ..plan };
                    sums.add(
                        data.results[0],
                        b.value(Op::Mma { a: left, b: right, scales: None, acc: sums.get(acc), plan }, b.ty(acc)),
                    );
                }
                (Op::MmaWait { values, .. }, _) => {
                    values.iter().zip(&data.results).for_each(|(&value, &result)| sums.add(result, sums.get(value)));
                }
                _ => {}
            }
        }
        b.effect(last);
        let places: Vec<usize> = (0..carried.len()).filter(|&i| self.is_sum(b.kernel, self.body.yields[i])).collect();
        let values: Vec<Value> = places.iter().map(|&i| sums.get(self.body.yields[i])).collect();
        let complete = b.inst(Op::MmaWait { pending: 0, values: values.clone() }, &types(b.kernel, &values));
        places.into_iter().zip(complete).for_each(|(i, sum)| carried[i] = sum);
    }
}

fn wait(b: &mut Builder, pipeline: Pipeline) -> Value {
    b.value(Op::Wait(pipeline), Type::scalar(Elem::I32))
}

pub fn read_ahead(b: &mut Builder, inst: Inst, pipeline: Pipeline) {
    let slots = b.kernel.pipelines[pipeline].slots;
    let started = Started::new(b, inst, pipeline, slots);
    let dots = Dots::of(b.kernel, &started.consumer, 2);
    b.effect(Op::PipelineBarrier { pipeline, pending: Some(slots - 1) });
    let slot = wait(b, pipeline);
    let first = dots.read(b, slot, 0);
    started.finish(b, &[&[slot], &first[..]].concat(), |b, Fill { loads, copies, stores }, renames, held| {
        let mut carried = dots.start(b, &renames);
        loads.into_iter().for_each(|inst| b.append(inst));
        let second = dots.read(b, held[0], 1);
        dots.multiply(b, &held[1..], &mut carried, Op::Interleave);
        b.effect(Op::Release(pipeline));
        b.effect(Op::PipelineBarrier { pipeline, pending: Some(slots - 2) });
        let slot = wait(b, pipeline);
        // A copy from whole pointers may have to wait for the reads before it.
        let (near, far): (Vec<Inst>, Vec<Inst>) = copies
            .into_iter()
            .partition(|&inst| b.kernel.insts[inst].op.view().is_some_and(|view| is_near(b.kernel, view)));
        far.into_iter().for_each(|inst| b.append(inst));
        let first = dots.read(b, slot, 0);
        near.into_iter().chain(stores).for_each(|inst| b.append(inst));
        dots.multiply(b, &second, &mut carried, Op::Interleave);
        [carried, vec![slot], first].concat()
    });
    b.effect(Op::Release(pipeline));
    drain(b, pipeline, slots - 1);
}

pub fn stagger(b: &mut Builder, inst: Inst, pipeline: Pipeline) {
    let ahead = b.kernel.pipelines[pipeline].slots - 1;
    let started = Started::new(b, inst, pipeline, ahead);
    let dots = Dots::of(b.kernel, &started.consumer, 1);
    b.effect(Op::PipelineBarrier { pipeline, pending: Some(ahead - 1) });
    b.effect(Op::Stagger);
    started.finish(b, &[], |b, Fill { loads, copies, mut stores }, renames, _| {
        let mut carried = dots.start(b, &renames);
        // What passes through registers is stored, and so committed, only after the dots.
        let is_late = stores.iter().any(|&inst| matches!(b.kernel.insts[inst].op, Op::SharedStore { .. }));
        let early = if is_late { Vec::new() } else { std::mem::take(&mut stores) };
        loads.into_iter().chain(copies).chain(early).for_each(|inst| b.append(inst));
        let slot = wait(b, pipeline);
        let operands = dots.read(b, slot, 0);
        b.effect(Op::Release(pipeline));
        b.effect(Op::PipelineBarrier { pipeline, pending: Some(ahead - 1 - u32::from(is_late)) });
        b.effect(Op::TakeTurn);
        dots.multiply(b, &operands, &mut carried, Op::PassTurn);
        stores.into_iter().for_each(|inst| b.append(inst));
        b.effect(Op::PipelineBarrier { pipeline, pending: None });
        carried
    });
    b.effect(Op::Unstagger);
    drain(b, pipeline, ahead);
}
