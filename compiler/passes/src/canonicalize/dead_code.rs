//! Removes whatever no effect needs, loop-carried values included.
//!
//! The caller says which effects count, so the same pass cuts one partition out of a copy of the whole kernel.

use crate::analysis::slice::Slice;
use tilewright_ir::{Kernel, Op, Region, Value};

pub fn remove_dead_code(kernel: &mut Kernel, region: Region, counts: impl Fn(&Op) -> bool) {
    // A tile-level kernel keeps its `Tiles`, even an empty one.
    let live = Slice::of(kernel, region, |op| counts(op) || matches!(op, Op::Tiles { .. } | Op::Partitions(_)));
    sweep(kernel, region, &live);
}

fn sweep(kernel: &mut Kernel, region: Region, live: &Slice) {
    kernel.regions[region].insts.retain(|&inst| live.insts.contains(inst));
    for inst in kernel.regions[region].insts.clone() {
        let regions = kernel.insts[inst].op.regions();
        if regions.is_empty() {
            continue;
        }
        let results = kernel.insts[inst].results.clone();
        let kept = |values: &[Value]| -> Vec<Value> {
            values.iter().zip(&results).filter(|&(_, &result)| live.values.contains(result)).map(|(v, _)| *v).collect()
        };
        kernel.set_results(inst, kept(&results));
        if let Op::For { init, body, .. } = &mut kernel.insts[inst].op {
            *init = kept(init);
            let body = *body;
            let params = &kernel.regions[body].params;
            kernel.set_params(body, [&params[..1], &kept(&params[1..])].concat());
        }
        for inner in regions {
            kernel.regions[inner].yields = kept(&kernel.regions[inner].yields);
            sweep(kernel, inner, live);
        }
    }
}
