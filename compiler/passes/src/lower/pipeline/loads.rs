//! Runs a loop's loads one step ahead, in a kernel that stages nothing. They wait in registers.
//!
//! ```text
//! for i < n { x = load(i); .. }    =>    x = load(0); for i < n { next = load(i + 1); ..; x = next }
//! ```
//!
//! A load past the last step reads nothing.

use crate::edit::{Renames, rebuild_all, types};
use crate::lower::lower_tiles::clamp_index;
use crate::plan::{KernelPlan, Overlap};
use rustc_hash::FxHashSet;
use tilewright_ir::{BinaryOp, Builder, CompareOp, Inst, Kernel, Op, Region, Value};

pub fn load_ahead(kernel: &mut Kernel, plan: &KernelPlan) {
    rebuild_all(kernel, kernel.body, |b, inst| {
        match plan.loops.iter().find(|it| it.inst == inst).map(|it| &it.overlap) {
            Some(Overlap::LoadsAhead(loads)) => pipeline_loads(b, inst, loads),
            _ => b.append(inst),
        }
    });
}

fn pipeline_loads(b: &mut Builder, inst: Inst, loads: &[Inst]) {
    let Op::For { count, init, body } = b.kernel.insts[inst].op.clone() else {
        unreachable!("only loops are pipelined")
    };
    let (old, zero) = (b.kernel.regions[body].clone(), b.constant(0));
    let first = loads_of_step(b, body, loads, zero, count);
    let carried = types(b.kernel, &[init.clone(), first.clone()].concat());
    let params = [types(b.kernel, &old.params[..1]), carried.clone()].concat();
    let steps = b.nest(&params, |b, params| {
        let (step, mut renames) = (b.binary_const(BinaryOp::Add, params[0], 1), Renames::default());
        let next = loads_of_step(b, body, loads, step, count);
        let tiles: Vec<_> = loads.iter().map(|&load| b.kernel.insts[load].results[0]).collect();
        renames.add_all(&[&old.params[..], &tiles].concat(), params);
        for &inst in old.insts.iter().filter(|inst| !loads.contains(inst)) {
            renames.apply_within(b.kernel, inst);
            b.append(inst);
        }
        old.yields.iter().map(|&value| renames.get(value)).chain(next).collect()
    });
    let pipelined = b.kernel.new_inst(Op::For { count, init: [init, first].concat(), body: steps }, &carried, b.line);
    let (results, new) = (b.kernel.insts[inst].results.clone(), b.kernel.insts[pipelined].results.clone());
    b.kernel.set_results(pipelined, [&results, &new[results.len()..]].concat());
    b.append(pipelined);
}

/// Appends a copy of the loads for one step, with all that their addresses need of the loop's body.
fn loads_of_step(b: &mut Builder, body: Region, loads: &[Inst], step: Value, count: Value) -> Vec<Value> {
    let (mut needed, mut insts) = (FxHashSet::default(), b.kernel.regions[body].insts.clone());
    insts.reverse();
    insts.retain(|inst| {
        let data = &b.kernel.insts[*inst];
        let is_needed = loads.contains(inst) || data.results.iter().any(|result| needed.contains(result));
        needed.extend(data.op.operands().into_iter().filter(|_| is_needed));
        is_needed
    });
    let (is_real, mut renames) = (b.compare(CompareOp::Lt, step, count), Renames::default());
    renames.add(b.kernel.regions[body].params[0], clamp_index(b, step, count));
    for inst in insts.into_iter().rev() {
        let mut data = b.kernel.insts[inst].clone();
        renames.apply(data.op.operands_mut());
        data.op.view_mut().into_iter().for_each(|view| view.only_if = Some(is_real));
        b.line = data.line;
        renames.add_all(&data.results, &b.inst(data.op, &types(b.kernel, &data.results)));
    }
    loads.iter().map(|&load| renames.get(b.kernel.insts[load].results[0])).collect()
}
