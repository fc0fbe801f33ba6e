//! Runs a loop's loads one step ahead. They wait in registers.
//!
//! ```text
//! for i < n { x = load(i); .. }    =>    x = load(0); for i < n { next = load(i + 1); ..; x = next }
//! ```
//!
//! A load past the last step reads nothing. A streamed weight is loaded only once its dots are done with the last, into the same
//! registers.

use crate::edit::{Renames, rebuild_all, types};
use crate::lower::lower_tiles::clamp_index;
use crate::plan::{KernelPlan, Overlap};
use rustc_hash::FxHashSet;
use tilewright_ir::{BinaryOp, Builder, CompareOp, Inst, Kernel, Op, Region, Value};

pub fn load_ahead(kernel: &mut Kernel, plan: &KernelPlan) {
    rebuild_all(kernel, kernel.body, |b, inst| {
        let ahead = plan.loops.iter().filter(|it| it.inst == inst).find_map(|it| match &it.overlap {
            Overlap::LoadsAhead(loads) => Some(loads),
            _ => None,
        });
        ahead.into_iter().for_each(|loads| pipeline_loads(b, inst, loads));
        b.append(inst);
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
    let places: Vec<_> = loads.iter().map(|&load| reloaded_after(b.kernel, body, load)).collect();
    let steps = b.nest(&params, |b, params| {
        let (step, mut renames) = (b.binary_const(BinaryOp::Add, params[0], 1), Renames::default());
        let tiles: Vec<_> = loads.iter().map(|&load| b.kernel.insts[load].results[0]).collect();
        renames.add_all(&[&old.params[..], &tiles].concat(), params);
        let (mut next, mut insts) = (tiles, Vec::new());
        // The body's own instructions are renamed last, since the loads are copied from them.
        for place in [None].into_iter().chain(old.insts.iter().filter(|inst| !loads.contains(inst)).copied().map(Some))
        {
            insts.extend(place);
            place.into_iter().for_each(|inst| b.append(inst));
            let due: Vec<usize> = (0..loads.len()).filter(|&load| places[load] == place).collect();
            let loaded = loads_of_step(b, body, &Vec::from_iter(due.iter().map(|&load| loads[load])), step, count);
            due.into_iter().zip(loaded).for_each(|(load, tile)| next[load] = tile);
        }
        insts.into_iter().for_each(|inst| renames.apply_within(b.kernel, inst));
        old.yields.iter().map(|&value| renames.get(value)).chain(next).collect()
    });
    let mut results = b.kernel.insts[inst].results.to_vec();
    for (place, ty) in carried.into_iter().enumerate().skip(results.len()) {
        results.push(b.kernel.new_result(inst, place, ty));
    }
    b.kernel.insts[inst].op = Op::For { count, init: [init, first].concat(), body: steps };
    b.kernel.set_results(inst, results);
}

/// For a streamed weight, the last instruction of the step that needs it.
fn reloaded_after(kernel: &Kernel, body: Region, load: Inst) -> Option<Inst> {
    kernel.insts[load].op.view().filter(|view| view.mode.evicts_first)?;
    let (mut derived, mut last) = (kernel.insts[load].results.to_vec(), None);
    for &inst in &kernel.regions[body].insts {
        let (op, results) = (&kernel.insts[inst].op, &kernel.insts[inst].results);
        if op.operands().iter().any(|operand| derived.contains(operand)) {
            derived.extend(results.iter().filter(|_| !op.has_effect()));
            last = Some(inst);
        }
    }
    last
}

/// Appends a copy of the loads for one step, with all that their addresses need of the loop's body.
fn loads_of_step(b: &mut Builder, body: Region, loads: &[Inst], step: Value, count: Value) -> Vec<Value> {
    if loads.is_empty() {
        return Vec::new();
    }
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
