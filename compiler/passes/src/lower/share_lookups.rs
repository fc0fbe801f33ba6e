//! Multicasts a copy whose place is looked up, for those tiles in which the blocks of a cluster find the same place.
//!
//! Neighbouring blocks of sorted rows mostly have one expert, but only the run can tell. Each block works out its
//! neighbours' places too, so all come to the same answer and none has to ask another:
//!
//! ```text
//! e = load expert[b]                 e = load expert[b]; same = e == load expert[neighbour of b]
//! copy.multicast w[e, n, k]    =>    if same { copy.multicast w[e, n, k] } else { copy.bulk w[e, n, k] }
//! ```

use crate::analysis::dependence::Dependents;
use crate::context::Context;
use crate::edit::{Renames, rebuild, rebuild_all, tiles, types};
use crate::lower::lower_tiles::clamp_index;
use rustc_hash::{FxHashMap, FxHashSet};
use tilewright_ir::{BinaryOp, Builder, CompareOp, Engine, Inst, Kernel, Op, Region, Value, View};

/// The axis of `tiles` along which the blocks of a cluster are neighbours.
pub struct ClusterAxis {
    index: Value,
    count: Value,
    body: Region,
    differences: Dependents,
}

impl ClusterAxis {
    /// `None` if there are no clusters, or no such axis.
    pub fn of(kernel: &Kernel, cx: Context) -> Option<ClusterAxis> {
        let (_, counts, body) = tiles(kernel).filter(|_| cx.schedule.cluster > 1)?;
        let axis = cx.schedule.cluster_axis as usize;
        let (&index, &count) = kernel.regions[body].params.get(axis).zip(counts.get(axis))?;
        Some(ClusterAxis { index, count, body, differences: Dependents::of(kernel, [index]) })
    }

    /// Whether the blocks come to a load together, and read one place, or look up places that may be one.
    pub fn may_share(&self, kernel: &Kernel, load: Inst, view: &View) -> bool {
        !self.differences.control(load) && self.differing(view).all(|value| self.lookup(kernel, value).is_some())
    }

    fn differing(&self, view: &View) -> impl Iterator<Item = Value> {
        view.operands().into_iter().filter(|&value| self.differences.contain(value))
    }

    /// The instructions that give `value` from the index, in order. `None` unless they work on scalars once for each
    /// tile, and every way from the index leads through a load.
    fn lookup(&self, kernel: &Kernel, value: Value) -> Option<Vec<Inst>> {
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

    /// Whether `value`, which `chain` gives, is the same in all `blocks`.
    fn agreement(&self, b: &mut Builder, value: Value, chain: &[Inst], blocks: i32) -> Value {
        let place = b.binary_const(BinaryOp::URem, self.index, blocks);
        let first = b.binary(BinaryOp::Sub, self.index, place);
        let mut all = b.constant(true);
        for distance in 1..blocks {
            let place = b.binary_const(BinaryOp::Add, place, distance);
            let place = b.binary_const(BinaryOp::URem, place, blocks);
            let index = b.binary(BinaryOp::Add, first, place);
            let mut renames = Renames::default();
            // A spare block repeats the last tile.
            renames.add(self.index, clamp_index(b, index, self.count));
            for &inst in chain {
                let mut data = b.kernel.insts[inst].clone();
                renames.apply(data.op.operands_mut());
                renames.add_all(&data.results, &b.inst(data.op, &types(b.kernel, &data.results)));
            }
            let same = b.compare(CompareOp::Eq, value, renames.get(value));
            all = b.binary(BinaryOp::And, all, same);
        }
        all
    }
}

pub fn share_lookups(kernel: &mut Kernel, cx: Context) {
    let Some(axis) = ClusterAxis::of(kernel, cx) else { return };
    let looked_up = |op: &Op| match op {
        Op::Copy { from, engine: Engine::Bulk { multicast: true }, .. } => axis.differing(from).collect(),
        _ => Vec::new(),
    };
    let chain = |value| (value, axis.lookup(kernel, value).expect("a copy that cannot be shared is not multicast"));
    let chains: FxHashMap<Value, Vec<Inst>> = kernel.ops(axis.body).flat_map(looked_up).map(chain).collect();
    let mut agreements = FxHashMap::default();
    rebuild(kernel, axis.body, |b, inst| {
        b.append(inst);
        for value in b.kernel.insts[inst].results.clone() {
            if let Some(chain) = chains.get(&value) {
                agreements.insert(value, axis.agreement(b, value, chain, cx.schedule.cluster.cast_signed()));
            }
        }
    });
    rebuild_all(kernel, axis.body, |b, inst| {
        let conditions = looked_up(&b.kernel.insts[inst].op).into_iter().map(|value| agreements[&value]);
        let same = conditions.reduce(|all, one| b.binary(BinaryOp::And, all, one));
        let (Some(condition), Op::Copy { from, to, .. }) = (same, b.kernel.insts[inst].op.clone()) else {
            return b.append(inst);
        };
        let [then, otherwise] = [true, false].map(|multicast| {
            b.nest(&[], |b, _| {
                b.effect(Op::Copy { from: from.clone(), to, engine: Engine::Bulk { multicast } });
                vec![]
            })
        });
        b.effect(Op::If { condition, then, otherwise });
    });
}
