//! Starts a tile's loads at its beginning.
//!
//! A launch of one wave lasts as long as its chain of loads, and the assembler moves none above a store or a barrier. First come the loads that
//! are likely to be settled, which then run beside the previous kernel: weights, indices, and what those look up.

use crate::analysis::alignment::is_weight;
use crate::edit::ops_within;
use rustc_hash::{FxHashMap, FxHashSet};
use tilewright_ir::{Def, Inst, Kernel, Layout, Op, Region, Tensor};

/// When an instruction can run: whether only after the wait, and after how many loads in a row.
type Rank = (bool, u32);

/// Moves up as many of the region's own loads as fit in `registers`. If the region `has_wait`, this returns how many instructions then
/// come before that.
pub fn hoist_loads(kernel: &mut Kernel, region: Region, registers: u32, has_wait: bool) -> usize {
    let (insts, ranks) = (kernel.regions[region].insts.clone(), ranks(kernel, region));
    let is_load = |inst: &Inst| matches!(kernel.insts[*inst].op, Op::Load(_)) && ranks.contains_key(inst);
    let mut loads: Vec<_> = insts.iter().copied().filter(is_load).collect();
    loads.sort_by_key(|load| ranks[load]);

    let (mut order, mut moved, mut left, mut early) = (Vec::new(), FxHashSet::default(), registers, 0);
    let mut awaited = FxHashSet::default();
    for load in loads {
        let needed = slice(kernel, region, load, &moved);
        let held = |&inst: &Inst| if let Op::Load(_) = kernel.insts[inst].op { words(kernel, inst) } else { 0 };
        let Some(rest) = left.checked_sub(needed.iter().map(held).sum()) else { continue };
        for &inst in insts.iter().filter(|inst| needed.contains(inst)) {
            let (tensor, line) = (kernel.insts[inst].op.view().map(|view| view.tensor), kernel.insts[inst].line);
            if let Some(tensor) = tensor.filter(|&tensor| has_wait && !ranks[&load].0 && awaited.insert(tensor)) {
                order.push(kernel.new_inst(Op::AwaitWriters(tensor), &[], line));
            }
            order.push(inst);
        }
        moved.extend(needed);
        (left, early) = (rest, if ranks[&load].0 { early } else { order.len() });
    }
    order.extend(insts.into_iter().filter(|inst| !moved.contains(inst)));
    kernel.regions[region].insts = order;
    early
}

/// The instructions that can move up: loads of what the region has not written yet, and what a thread computes from those alone.
fn ranks(kernel: &Kernel, region: Region) -> FxHashMap<Inst, Rank> {
    let (mut ranks, mut seen) = (FxHashMap::<Inst, Rank>::default(), FxHashSet::default());
    let mut written = FxHashSet::<Tensor>::default();
    for &inst in &kernel.regions[region].insts {
        let op = &kernel.insts[inst].op;
        let join = |all: Rank, value| match kernel.def(value) {
            Def::Result(from, _) if seen.contains(&from) => ranks.get(&from).map(|it| (all.0 || it.0, all.1.max(it.1))),
            _ => Some(all),
        };
        let rank = op.operands().into_iter().try_fold((false, 0), join).and_then(|(is_late, depth)| match op {
            Op::Load(view) if !written.contains(&view.tensor) => {
                let tensor = &kernel.tensors[view.tensor];
                let is_likely = !tensor.mutable && (is_weight(kernel, view) || tensor.elem.is_index() || depth > 0);
                Some((is_late || !is_likely, depth + 1))
            }
            _ => stays_in_thread(op).then_some((is_late, depth)),
        });
        ranks.extend(rank.map(|rank| (inst, rank)));
        seen.insert(inst);
        // A barrier may order a load after a store of an earlier step.
        written.extend(kernel.tensors.keys().filter(|&it| *op == Op::Barrier && kernel.tensors[it].mutable));
        written
            .extend(ops_within(kernel, inst).filter(|op| op.writes_tensor()).filter_map(Op::view).map(|it| it.tensor));
    }
    ranks
}

/// Whether it only computes, with no help from other threads.
pub fn stays_in_thread(op: &Op) -> bool {
    op.is_elementwise()
        || matches!(op, Op::Const(_) | Op::Arg(_) | Op::Iota | Op::BlockId | Op::BlockCount)
        || matches!(op, Op::Broadcast { .. } | Op::Transpose { .. })
}

/// An instruction, and those of the region that it needs and that have not `moved`.
fn slice(kernel: &Kernel, region: Region, root: Inst, moved: &FxHashSet<Inst>) -> FxHashSet<Inst> {
    let (mut found, mut work) = (FxHashSet::default(), vec![root]);
    while let Some(inst) = work.pop() {
        if !moved.contains(&inst) && kernel.regions[region].insts.contains(&inst) && found.insert(inst) {
            let defs = kernel.insts[inst].op.operands().into_iter().map(|value| kernel.def(value));
            work.extend(defs.filter_map(|def| if let Def::Result(from, _) = def { Some(from) } else { None }));
        }
    }
    found
}

/// The registers of a thread that a load fills. Narrow elements may be unpacked at once.
fn words(kernel: &Kernel, load: Inst) -> u32 {
    let result = kernel.insts[load].results[0];
    kernel.layout(result).map_or(1, Layout::registers) * kernel.ty(result).elem.bytes().div_ceil(4)
}
