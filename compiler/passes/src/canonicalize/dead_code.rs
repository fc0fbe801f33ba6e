//! Removes whatever no effect needs, loop-carried values included.
//!
//! The caller says which effects count, so the same pass cuts one role out of a copy of the whole kernel.

use cranelift_entity::{EntitySet, SecondaryMap};
use tilewright_ir::{Def, Inst, Kernel, Op, Region, Value};

pub fn remove_dead_code(kernel: &mut Kernel, region: Region, counts: impl Fn(&Op) -> bool) {
    let mut marker =
        Marker { kernel, owner: SecondaryMap::new(), parent: SecondaryMap::new(), live: Live::default(), work: vec![] };
    let insts = kernel.walk(region);
    for &inst in &insts {
        for inner in kernel.insts[inst].op.regions() {
            marker.owner[inner] = Some(inst);
            kernel.regions[inner].insts.iter().for_each(|&child| marker.parent[child] = Some(inst));
        }
    }
    for &inst in &insts {
        let op = &kernel.insts[inst].op;
        // A tile-level kernel keeps its `Tiles`, even an empty one.
        if counts(op) || matches!(op, Op::Tiles { .. } | Op::Roles(_)) {
            marker.keep(inst);
        }
    }
    while let Some(value) = marker.work.pop() {
        marker.need(value);
    }
    let live = marker.live;
    sweep(kernel, region, &live);
}

#[derive(Default)]
struct Live {
    insts: EntitySet<Inst>,
    values: EntitySet<Value>,
}

struct Marker<'k> {
    kernel: &'k Kernel,
    owner: SecondaryMap<Region, Option<Inst>>,
    parent: SecondaryMap<Inst, Option<Inst>>,
    live: Live,
    work: Vec<Value>,
}

impl Marker<'_> {
    fn keep(&mut self, inst: Inst) {
        if !self.live.insts.insert(inst) {
            return;
        }
        match &self.kernel.insts[inst].op {
            Op::For { count, .. } => self.work.push(*count),
            op => self.work.extend(op.operands()),
        }
        if let Some(parent) = self.parent[inst] {
            self.keep(parent);
        }
    }

    fn need(&mut self, value: Value) {
        if !self.live.values.insert(value) {
            return;
        }
        let kernel = self.kernel;
        match kernel.def(value) {
            Def::Result(inst, i) => {
                self.keep(inst);
                let op = &kernel.insts[inst].op;
                self.work.extend(op.regions().iter().map(|&region| kernel.regions[region].yields[i]));
                if let Op::For { init, .. } = op {
                    self.work.push(init[i]);
                }
            }
            Def::Param(region, i) => {
                // The region may lie around the one that is being cut down.
                let Some(owner) = self.owner[region].map(|owner| &kernel.insts[owner]) else { return };
                if matches!(owner.op, Op::For { .. }) && i > 0 {
                    self.work.push(owner.results[i - 1]);
                }
            }
        }
    }
}

fn sweep(kernel: &mut Kernel, region: Region, live: &Live) {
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
