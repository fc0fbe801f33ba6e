//! Places the waits for matrix instructions as late as their results allow. A release that comes while an instruction may
//! still read its slot is put off until a wait has covered that.

use crate::context::Context;
use crate::edit::{Renames, Uses, rebuild, types, uses};
use crate::plan::{KernelPlan, Overlap};
use std::collections::VecDeque;
use tilewright_ir::{Builder, Def, Few, Inst, Kernel, Op, Operand, Pipeline, Region, Value};

pub fn place_waits(kernel: &mut Kernel, cx: Context, plan: &KernelPlan) {
    let running_on =
        plan.loops.iter().filter(|it| matches!(it.overlap, Overlap::ReleaseBehind(_))).map(|it| it.inst).collect();
    let (uses, renames) = (uses(kernel, kernel.body), Renames::default());
    Placer { lags: cx.schedule.lag == 1, running_on, uses, renames }.region(kernel, kernel.body, false);
}

struct Placer {
    /// Whether a wait leaves later instructions in flight.
    lags: bool,
    /// The loops whose matrix instructions run on into the next step.
    running_on: Vec<Inst>,
    uses: Uses,
    renames: Renames,
}

/// A matrix instruction that may be incomplete.
#[derive(Default)]
struct Running {
    /// `None` once another has taken it as its accumulator.
    result: Option<Value>,
    pipelines: Few<Pipeline>,
    /// The values that a loop carries on in the registers which it reads.
    successors: Few<Value>,
    /// The registers that it writes, if it is a strip.
    set: Option<u32>,
}

/// What is under way at one point of a region.
#[derive(Default)]
struct InFlight {
    /// The oldest first.
    running: Vec<Running>,
    /// Releases that have been put off.
    due: Vec<Inst>,
    /// The registers of the strips that have yet to be added.
    sets: VecDeque<u32>,
}

impl InFlight {
    /// How many instructions must complete for a value to be ready.
    fn needed_for(&self, value: Value) -> usize {
        self.running.iter().position(|it| it.result == Some(value)).map_or(0, |place| place + 1)
    }

    /// How many must complete before a value may be written.
    fn needed_to_write(&self, value: Value) -> usize {
        self.running.iter().rposition(|it| it.successors.contains(&value)).map_or(0, |place| place + 1)
    }
}

impl Placer {
    /// Gives the places among the region's yields of those that are still in flight, which only a loop that `runs_on` has.
    fn region(&mut self, kernel: &mut Kernel, region: Region, runs_on: bool) -> Vec<usize> {
        let mut state = InFlight::default();
        rebuild(kernel, region, |b, inst| {
            let is_shared = matches!(b.kernel.insts[inst].op, Op::Mma { acc, .. } if self.uses[acc].len() > 1);
            self.renames.apply(b.kernel.insts[inst].op.operands_mut());
            if runs_on && !b.kernel.insts[inst].op.regions().is_empty() {
                // This releases the slot of the step before.
                b.effect(Op::MmaWait { pending: state.running.len() as u32, values: vec![] });
            } else {
                let count = self.needed(b.kernel, &state, inst, is_shared);
                self.wait(b, &mut state, count);
                self.renames.apply(b.kernel.insts[inst].op.operands_mut());
            }
            self.start(b, &mut state, inst);
        });
        if !runs_on {
            let count = state.running.len();
            self.wait(&mut Builder::new(kernel, region), &mut state, count);
        }
        self.renames.apply(&mut kernel.regions[region].yields);
        let yields = &kernel.regions[region].yields;
        (0..yields.len()).filter(|&place| state.needed_for(yields[place]) > 0).collect()
    }

    /// How many of the running instructions must complete before another starts. An accumulator is updated in place, so one that
    /// `is_shared` with another user must be complete to be copied.
    fn needed(&self, kernel: &Kernel, state: &InFlight, inst: Inst, is_shared: bool) -> usize {
        let (op, all) = (&kernel.insts[inst].op, state.running.len());
        let mut operands = op.operands();
        let count = match *op {
            // Another warp may be about to write what these instructions read.
            Op::Barrier | Op::ScaledMma { .. } => all,
            Op::Acquire(pipeline) if kernel.pipelines[pipeline].local && !state.due.is_empty() => all,
            Op::Wait(pipeline) if state.due.iter().any(|&due| kernel.insts[due].op == Op::Release(pipeline)) => all,
            _ if !op.regions().is_empty() => all,
            _ => {
                operands.truncate(operands.len() - usize::from(matches!(op, Op::Mma { .. }) && !is_shared));
                let written = kernel.insts[inst].results.iter().map(|&result| state.needed_to_write(result));
                operands.into_iter().map(|operand| state.needed_for(operand)).chain(written).max().unwrap_or(0)
            }
        };
        if self.lags || count == 0 { count } else { all }
    }

    /// Waits for the `count` oldest instructions, and releases the slots that no other reads.
    fn wait(&mut self, b: &mut Builder, state: &mut InFlight, count: usize) {
        if count == 0 {
            return;
        }
        let values: Vec<Value> = state.running.drain(..count).filter_map(|it| it.result).collect();
        let op = Op::MmaWait { pending: state.running.len() as u32, values: values.clone() };
        self.renames.add_all(&values, &b.inst(op, &types(b.kernel, &values)));
        for due in std::mem::take(&mut state.due) {
            self.release(b, state, due);
        }
    }

    fn release(&self, b: &mut Builder, state: &mut InFlight, inst: Inst) {
        let is_read =
            |it: &Running| it.pipelines.iter().any(|&pipeline| b.kernel.insts[inst].op == Op::Release(pipeline));
        if state.running.iter().any(is_read) { state.due.push(inst) } else { b.append(inst) }
    }

    /// Appends an instruction, and notes what it sets running.
    fn start(&mut self, b: &mut Builder, state: &mut InFlight, inst: Inst) {
        let (op, results) = (b.kernel.insts[inst].op.clone(), b.kernel.insts[inst].results.clone());
        let pipelines = op.slots_read().into_iter().filter_map(|slot| b.kernel.buffers[slot.buffer].pipeline).collect();
        let successor = |value: Value| match b.kernel.def(value) {
            Def::Param(region, place @ 1..) => b.kernel.regions[region].yields.get(place - 1).copied(),
            _ => None,
        };
        let in_registers = |operand: Operand| if let Operand::Registers(tile) = operand { Some(tile) } else { None };
        let successors =
            op.matrix_operands().into_iter().flatten().filter_map(in_registers).filter_map(successor).collect();
        match &mut b.kernel.insts[inst].op {
            Op::Release(_) => return self.release(b, state, inst),
            Op::Mma { acc, .. } => {
                state.running.iter_mut().filter(|it| it.result == Some(*acc)).for_each(|it| it.result = None);
                state.running.push(Running { result: Some(results[0]), pipelines, successors, set: None });
            }
            Op::StripMma { strip, .. } => {
                strip.set = state.running.iter().rev().find_map(|it| it.set).map_or(0, |set| 1 - set);
                state.running.push(Running { result: Some(results[0]), pipelines, successors, set: Some(strip.set) });
                state.sets.push_back(strip.set);
            }
            Op::AddStrip { strip, .. } => strip.set = state.sets.pop_front().expect("strips are added in order"),
            _ => {}
        }
        for region in op.regions() {
            let in_flight = self.region(b.kernel, region, self.running_on.contains(&inst));
            let running = |place: usize| Running { result: Some(results[place]), ..Running::default() };
            state.running.extend(in_flight.into_iter().map(running));
        }
        b.append(inst);
        // The loop's last step is waited for at once, so that its slot can be released.
        if self.running_on.contains(&inst) {
            let count = state.running.len();
            self.wait(b, state, count);
        }
    }
}
