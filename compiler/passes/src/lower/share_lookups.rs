//! Multicasts a copy whose place is looked up, for those tiles in which the blocks of a cluster find the same place.
//!
//! Neighbouring blocks of sorted rows mostly have one expert, but only the run can tell. Each block works out its
//! neighbours' places too, so all come to the same answer and none has to ask another:
//!
//! ```text
//! e = load expert[b]                 e = load expert[b]; same = e == load expert[neighbour of b]
//! copy.multicast w[e, n, k]    =>    if same { copy.multicast w[e, n, k] } else { copy.tma w[e, n, k] }
//! ```

use crate::analysis::sharing::ClusterAxis;
use crate::context::Context;
use crate::edit::{Renames, rebuild, rebuild_all, types};
use crate::lower::lower_tiles::clamp_index;
use rustc_hash::FxHashMap;
use tilewright_ir::{BinaryOp, Builder, CompareOp, Engine, Inst, Kernel, Op, Value};

pub fn share_lookups(kernel: &mut Kernel, cx: Context) {
    let Some(axis) = (cx.schedule.cluster > 1).then(|| ClusterAxis::of(kernel, cx.schedule.cluster_axis)).flatten()
    else {
        return;
    };
    let looked_up = |op: &Op| match op {
        Op::Copy { from, engine: Engine::Tma { multicast: true }, .. } => axis.differing(from).collect(),
        _ => Vec::new(),
    };
    let chain = |value| (value, axis.lookup(kernel, value).expect("a copy that cannot be shared is not multicast"));
    let chains: FxHashMap<Value, Vec<Inst>> = kernel.ops(axis.body).flat_map(looked_up).map(chain).collect();
    let mut agreements = FxHashMap::default();
    rebuild(kernel, axis.body, |b, inst| {
        b.append(inst);
        for value in b.kernel.insts[inst].results.clone() {
            if let Some(chain) = chains.get(&value) {
                agreements.insert(value, agreement(&axis, b, value, chain, cx.schedule.cluster.cast_signed()));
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
                b.effect(Op::Copy { from: from.clone(), to, engine: Engine::Tma { multicast } });
                vec![]
            })
        });
        b.effect(Op::If { condition, then, otherwise });
    });
}

/// Whether `value`, which `chain` gives, is the same in all `blocks`.
fn agreement(axis: &ClusterAxis, b: &mut Builder, value: Value, chain: &[Inst], blocks: i32) -> Value {
    let place = b.binary_const(BinaryOp::URem, axis.index, blocks);
    let first = b.binary(BinaryOp::Sub, axis.index, place);
    let mut all = b.constant(true);
    for distance in 1..blocks {
        let place = b.binary_const(BinaryOp::Add, place, distance);
        let place = b.binary_const(BinaryOp::URem, place, blocks);
        let index = b.binary(BinaryOp::Add, first, place);
        let mut renames = Renames::default();
        // A spare block repeats the last tile.
        renames.add(axis.index, clamp_index(b, index, axis.count));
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
