//! Which loads neighbouring tiles have in common, so that a cluster can multicast them.

use crate::analysis::dependence::Dependents;
use crate::edit::tiles;
use rustc_hash::FxHashSet;
use tilewright_ir::{Inst, Kernel, Op, Region, Value, View};

/// The axis of `tiles` along which the blocks of a cluster are neighbours.
pub struct ClusterAxis {
    pub index: Value,
    pub count: Value,
    pub body: Region,
    differences: Dependents,
}

impl ClusterAxis {
    /// `None` if there is no such axis.
    pub fn of(kernel: &Kernel, axis: u32) -> Option<ClusterAxis> {
        let (_, counts, body) = tiles(kernel)?;
        let (&index, &count) = kernel.regions[body].params.get(axis as usize).zip(counts.get(axis as usize))?;
        Some(ClusterAxis { index, count, body, differences: Dependents::of(kernel, [index]) })
    }

    /// Whether the blocks come to a load together, and read one place, or look up places that may be one.
    pub fn may_share(&self, kernel: &Kernel, load: Inst, view: &View) -> bool {
        !self.differences.control(load) && self.differing(view).all(|value| self.lookup(kernel, value).is_some())
    }

    pub fn differing(&self, view: &View) -> impl Iterator<Item = Value> {
        view.operands().into_iter().filter(|&value| self.differences.contain(value))
    }

    /// The instructions that give `value` from the index, in order. `None` unless they work on scalars once for each
    /// tile, and every way from the index leads through a load.
    pub fn lookup(&self, kernel: &Kernel, value: Value) -> Option<Vec<Inst>> {
        let (mut needed, mut directly) = (FxHashSet::from_iter([value]), FxHashSet::from_iter([value]));
        let mut chain = Vec::new();
        for &inst in kernel.regions[self.body].insts.iter().rev() {
            let data = &kernel.insts[inst];
            let [result] = data.results[..] else { continue };
            if !(data.op.regions().is_empty() && kernel.ty(result).shape.is_empty() && needed.remove(&result)) {
                continue;
            }
            let operands = || data.op.operands().into_iter().filter(|&operand| self.differences.contain(operand));
            needed.extend(operands());
            if directly.contains(&result) && !matches!(data.op, Op::Load(_)) {
                directly.extend(operands());
            }
            chain.push(inst);
        }
        chain.reverse();
        (needed.iter().all(|&left| left == self.index) && !directly.contains(&self.index)).then_some(chain)
    }
}
