//! Numbers the kernel's instructions in order, and finds when each stored tile is read for the last time.
//!
//! A fused tile reads its sources where it is used. A tile that a loop reads from outside lives until the loop is over.

use super::fusion::{Fusion, Source};
use cranelift_entity::SecondaryMap;
use tilewright_ir::{Inst, Kernel, Op, Region, Value};

pub type Time = u32;

#[derive(Default)]
pub struct Lifetimes {
    pub start: SecondaryMap<Inst, Time>,
    /// When a region yields. Nothing happens at the time after that.
    pub end: SecondaryMap<Region, Time>,
    pub last_read: SecondaryMap<Value, Time>,
    /// How many loops surround a value's definition.
    depth: SecondaryMap<Value, usize>,
    /// For each loop that is open, outermost first, the tiles that must outlive it.
    loops: Vec<Vec<Value>>,
    now: Time,
}

impl Lifetimes {
    pub fn of(kernel: &Kernel, fusion: &Fusion) -> Lifetimes {
        let mut lifetimes = Lifetimes::default();
        lifetimes.region(kernel, fusion, kernel.body);
        lifetimes
    }

    fn read(&mut self, sources: Vec<Source>) {
        for Source { value, .. } in sources {
            self.last_read[value] = self.now;
            if let Some(outliving) = self.loops.get_mut(self.depth[value]) {
                outliving.push(value);
            }
        }
    }

    fn define(&mut self, values: &[Value]) {
        for &value in values {
            self.depth[value] = self.loops.len();
        }
    }

    fn region(&mut self, kernel: &Kernel, fusion: &Fusion, region: Region) {
        self.define(&kernel.regions[region].params);
        for &inst in &kernel.regions[region].insts {
            let (op, results) = (&kernel.insts[inst].op, &kernel.insts[inst].results);
            self.now += 1;
            self.start[inst] = self.now;
            self.define(results);
            if !results.first().is_some_and(|&result| fusion.is_fused(result)) {
                self.read(fusion.sources_of(op));
            }
            if let Op::For { body, .. } | Op::Tiles { body, .. } = op {
                self.loops.push(Vec::new());
                self.region(kernel, fusion, *body);
                for value in self.loops.pop().unwrap_or_default() {
                    self.last_read[value] = self.now;
                }
            } else {
                op.regions().into_iter().for_each(|inner| self.region(kernel, fusion, inner));
            }
        }
        self.now += 1;
        self.end[region] = self.now;
        for &value in &kernel.regions[region].yields {
            self.read(fusion.sources(value));
        }
        self.now += 1;
    }
}
