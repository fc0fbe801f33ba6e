//! Where each instruction stands in the text of a kernel.

use cranelift_entity::SecondaryMap;
use std::ops::Range;
use tilewright_ir::{Inst, Kernel, Op, Region};

#[derive(Default)]
pub struct Order {
    /// Every instruction, each before those that it holds.
    pub insts: Vec<Inst>,
    spans: SecondaryMap<Inst, Range<u32>>,
    regions: SecondaryMap<Inst, Option<Region>>,
    owners: SecondaryMap<Region, Option<Inst>>,
}

impl Order {
    pub fn of(kernel: &Kernel) -> Order {
        let mut order = Order::default();
        order.visit(kernel, kernel.body);
        order
    }

    fn visit(&mut self, kernel: &Kernel, region: Region) {
        for &inst in &kernel.regions[region].insts {
            let start = self.insts.len() as u32;
            self.insts.push(inst);
            for inner in kernel.insts[inst].op.regions() {
                self.owners[inner] = Some(inst);
                self.visit(kernel, inner);
            }
            (self.spans[inst], self.regions[inst]) = (start..self.insts.len() as u32, Some(region));
        }
    }

    /// The places in `insts` of an instruction and of all that it holds.
    pub fn span(&self, inst: Inst) -> Range<u32> {
        self.spans[inst].clone()
    }

    pub fn region(&self, inst: Inst) -> Region {
        self.regions[inst].expect("the instruction is in the kernel")
    }

    /// The instruction that holds a region.
    pub fn owner(&self, region: Region) -> Option<Inst> {
        self.owners[region]
    }

    /// An instruction, and then those that hold it, from the inside out.
    pub fn outwards(&self, inst: Inst) -> impl Iterator<Item = Inst> {
        std::iter::successors(Some(inst), |&inner| self.owner(self.region(inner)))
    }

    /// The sequential loops around an instruction, from the inside out.
    pub fn loops_around(&self, kernel: &Kernel, inst: Inst) -> impl Iterator<Item = Inst> {
        self.outwards(inst).skip(1).filter(|&outer| matches!(kernel.insts[outer].op, Op::For { .. }))
    }

    /// The outermost loop around `user` that lies within `region`. It keeps a value of that region alive to its end.
    pub fn outermost_loop(&self, kernel: &Kernel, user: Inst, region: Region) -> Option<Inst> {
        let start = self.owner(region).map(|owner| self.span(owner).start);
        self.loops_around(kernel, user).take_while(|&outer| Some(self.span(outer).start) > start).last()
    }
}
