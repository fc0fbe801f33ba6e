//! The loops whose loads can run ahead of their arithmetic.

use crate::analysis::dependence::Dependents;
use crate::analysis::order::Order;
use crate::edit::written_tensors;
use tilewright_ir::{Few, Inst, Kernel, Op};

pub struct StreamSite {
    pub inst: Inst,
    /// The loop's largest loads. A smaller one is mostly broadcast, and so is best loaded in the layout of its user.
    pub loads: Few<Inst>,
    pub bytes: u64,
    /// All its loads that could run ahead.
    pub movable: Few<Inst>,
}

/// The innermost loops with loads whose addresses follow from the loop's index, and from nothing that it carries or writes.
pub fn sites(kernel: &Kernel, order: &Order) -> Vec<StreamSite> {
    let written = written_tensors(kernel);
    let site = |&inst: &Inst| {
        let Op::For { body, .. } = kernel.insts[inst].op else { return None };
        if kernel.ops(body).any(|op| matches!(op, Op::For { .. } | Op::BreakIf(_))) {
            return None;
        }
        let (params, own) = (&kernel.regions[body].params, kernel.regions[body].insts.iter().copied());
        let is_stuck = |op: &Op| !op.regions().is_empty() || op.view().is_some_and(|it| written.contains(&it.tensor));
        let stuck = own.clone().map(|inst| &kernel.insts[inst]).filter(|data| is_stuck(&data.op));
        let stuck = Dependents::within(kernel, body, stuck.flat_map(|data| &data.results).chain(&params[1..]).copied());
        let stepping = Dependents::within(kernel, body, [params[0]]);
        let tile = |load: Inst| kernel.insts[load].results[0];
        let loads = own.filter(|&inst| matches!(kernel.insts[inst].op, Op::Load(_)));
        let largest = loads.clone().map(|load| kernel.ty(tile(load)).elements()).max()?;
        let can_move = |&load: &Inst| stepping.contain(tile(load)) && !stuck.contain(tile(load));
        let movable: Few<Inst> = loads.filter(can_move).collect();
        let loads: Few<Inst> =
            movable.iter().copied().filter(|&load| kernel.ty(tile(load)).elements() == largest).collect();
        let bytes = loads.iter().map(|&load| largest * u64::from(kernel.ty(tile(load)).elem.bytes())).sum();
        (!movable.is_empty()).then_some(StreamSite { inst, loads, bytes, movable })
    };
    order.insts.iter().filter_map(site).collect()
}
