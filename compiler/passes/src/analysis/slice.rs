//! The backward slice of some instructions: all that they need, through data and through control.

use cranelift_entity::{EntitySet, SecondaryMap};
use tilewright_ir::{Def, Inst, Kernel, Op, Region, Value};

#[derive(Default)]
pub struct Slice {
    pub insts: EntitySet<Inst>,
    /// The values that those instructions use.
    pub values: EntitySet<Value>,
}

impl Slice {
    pub fn of(kernel: &Kernel, region: Region, is_root: impl Fn(&Op) -> bool) -> Slice {
        let (owner, parent) = (SecondaryMap::new(), SecondaryMap::new());
        let (mut marker, insts) =
            (Marker { kernel, owner, parent, live: Slice::default(), work: vec![] }, kernel.walk(region));
        for &inst in &insts {
            for inner in kernel.insts[inst].op.regions() {
                marker.owner[inner] = Some(inst);
                kernel.regions[inner].insts.iter().for_each(|&child| marker.parent[child] = Some(inst));
            }
        }
        insts.into_iter().filter(|&inst| is_root(&kernel.insts[inst].op)).for_each(|inst| marker.keep(inst));
        while let Some(value) = marker.work.pop() {
            marker.need(value);
        }
        marker.live
    }
}

struct Marker<'k> {
    kernel: &'k Kernel,
    owner: SecondaryMap<Region, Option<Inst>>,
    parent: SecondaryMap<Inst, Option<Inst>>,
    live: Slice,
    work: Vec<Value>,
}

impl Marker<'_> {
    fn keep(&mut self, inst: Inst) {
        if !self.live.insts.insert(inst) {
            return;
        }
        match &self.kernel.insts[inst].op {
            &Op::For { count, body, .. } => {
                let (kernel, steps) = (self.kernel, &self.kernel.regions[body].insts);
                steps.iter().filter(|&&it| matches!(kernel.insts[it].op, Op::BreakIf(_))).for_each(|&it| self.keep(it));
                self.work.push(count);
            }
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
