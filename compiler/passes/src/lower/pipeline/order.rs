//! Orders each step so that arithmetic runs beside asynchronous matrix instructions.
//!
//! While a warpgroup adds a strip or takes a softmax, its tensor cores have only the other warpgroups' work. With `lag`, what
//! needs one instruction's result is therefore put after the start of the next:
//!
//! ```text
//! p = mma.strip 0; acc += p; q = mma.strip 1; acc += q    =>    p = mma.strip 0; q = mma.strip 1; acc += p; acc += q
//! ```
//!
//! The time from one strip's end to the next one's start must fit in the other warpgroups' strips. So what can be done while a
//! long strip runs is done then: reading its scales, and looking whether the pipeline's next slot is full.

use crate::context::Context;
use crate::lower::specialize_warps::fills_pipeline;
use rustc_hash::FxHashSet;
use tilewright_ir::{Inst, Kernel, Op, Value};

/// The columns from which a strip takes longer than a read of shared memory does.
const LONG_STRIP: u32 = 96;
/// In a shallower pipeline, the next slot is seldom full yet.
const PEEKING_SLOTS: u32 = 3;

pub fn order_steps(kernel: &mut Kernel, cx: Context) {
    for region in kernel.nested_regions(kernel.body) {
        let mut insts = Vec::new();
        for inst in std::mem::take(&mut kernel.regions[region].insts) {
            fill_long_strip(kernel, &mut insts, inst);
        }
        kernel.regions[region].insts =
            if cx.schedule.lag == 1 && cx.gpu.specializes_warps { start_early(kernel, insts) } else { insts };
    }
}

/// Appends an instruction, and moves other work into the time of a long strip.
fn fill_long_strip(kernel: &mut Kernel, insts: &mut Vec<Inst>, inst: Inst) {
    let ends_in_long_strip = || {
        insts.last().is_some_and(
            |&last| matches!(kernel.insts[last].op, Op::AddStrip { plan, .. } if plan.columns >= LONG_STRIP),
        )
    };
    match kernel.insts[inst].op {
        Op::StripMma { plan, .. } if plan.columns >= LONG_STRIP => {
            let scales = take_unneeded(kernel, insts, kernel.insts[inst].op.operands().into_iter().collect());
            return insts.extend([inst].into_iter().chain(scales));
        }
        Op::Release(pipeline) if kernel.pipelines[pipeline].slots >= PEEKING_SLOTS && ends_in_long_strip() => {
            insts.insert(insts.len() - 1, kernel.new_inst(Op::Peek(pipeline), &[], kernel.insts[inst].line));
        }
        _ => {}
    }
    insts.push(inst);
}

/// Takes from the end of `insts` the arithmetic and the reads of slots that give none of the `needed` values.
fn take_unneeded(kernel: &Kernel, insts: &mut Vec<Inst>, mut needed: FxHashSet<Value>) -> Vec<Inst> {
    let (mut taken, mut left) = (Vec::new(), Vec::new());
    let can_pass = |op: &Op| {
        fills_pipeline(op) || !(op.has_effect() || matches!(op, Op::AddStrip { .. }) || !op.regions().is_empty())
    };
    while let Some(inst) = insts.pop_if(|inst| can_pass(&kernel.insts[*inst].op)) {
        let (op, results) = (&kernel.insts[inst].op, &kernel.insts[inst].results);
        let is_own = op.is_elementwise() || matches!(op, Op::SharedLoad(_) | Op::Broadcast { .. } | Op::Reshape(_));
        if is_own && !needed.contains(&results[0]) {
            taken.push(inst);
        } else {
            needed.extend(op.operands());
            left.push(inst);
        }
    }
    insts.extend(left.into_iter().rev());
    taken.into_iter().rev().collect()
}

/// Holds back what waits for a matrix instruction until the next one has started, or something with an effect comes.
fn start_early(kernel: &Kernel, insts: Vec<Inst>) -> Vec<Inst> {
    let (mut ordered, mut held) = (Vec::new(), Vec::<Inst>::new());
    // The results of matrix instructions that nothing has waited for, and those of what is held back.
    let (mut running, mut later) = (FxHashSet::<Value>::default(), FxHashSet::<Value>::default());
    for inst in insts {
        let (op, results) = (&kernel.insts[inst].op, &kernel.insts[inst].results);
        let needs = |values: &FxHashSet<Value>| op.operands().iter().any(|operand| values.contains(operand));
        let starts = matches!(op, Op::Mma { .. } | Op::StripMma { .. });
        let (is_held, goes_first) = match *op {
            _ if starts => (false, !needs(&later)),
            Op::Release(_) => (!held.is_empty(), true),
            Op::Wait(pipeline) => (false, !held.iter().any(|&other| kernel.insts[other].op == Op::Release(pipeline))),
            Op::Peek(_) => (false, true),
            _ if fills_pipeline(op) => (false, !needs(&later)),
            _ if op.has_effect() || !op.regions().is_empty() => (false, false),
            // A thread has few predicate registers, so a mask that is worked out early must be packed and unpacked again.
            Op::Compare(..) if !running.is_empty() && kernel.ty(results[0]).shape.len() > 1 => (true, true),
            _ => (needs(&running) || needs(&later), true),
        };
        if is_held {
            held.push(inst);
            later.extend(results);
            continue;
        }
        ordered.extend(goes_first.then_some(inst));
        if starts || !goes_first {
            ordered.append(&mut held);
            later.clear();
            running.clear();
        }
        ordered.extend((!goes_first).then_some(inst));
        running.extend(results.iter().filter(|_| starts));
    }
    ordered.append(&mut held);
    ordered
}
