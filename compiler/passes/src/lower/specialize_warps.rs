//! Gives the two ends of the pipelines to different warps.
//!
//! The kernel is copied. One copy keeps what fills the pipelines, the other every other effect, and each drops the code
//! that it then does not need. Both walk the same loops, so they meet the slots in the same order.

use crate::canonicalize::dead_code::remove_dead_code;
use crate::edit::{Renames, copy_region};
use crate::plan::KernelPlan;
use tilewright_ir::{Builder, Kernel, Op, Partition, Slot};

pub fn fills_pipeline(op: &Op) -> bool {
    matches!(
        op,
        Op::Acquire(_) | Op::Copy { .. } | Op::SharedStore { to: Slot { slot: Some(_), .. }, .. } | Op::Commit(_)
    )
}

pub fn specialize_warps(kernel: &mut Kernel, plan: &KernelPlan) -> Vec<Partition> {
    let (body, warps) = (kernel.body, plan.schedule.warps);
    let [computing, copying] = [0, 1].map(|partition| plan.traded_registers.map(|registers| registers[partition]));
    let mut partitions = vec![Partition { first_warp: 0, warps, registers: computing, body }];
    if plan.producer_warps > 0 {
        let producer = copy_region(kernel, body, &mut Renames::default());
        remove_dead_code(kernel, producer, fills_pipeline);
        partitions.push(Partition {
            first_warp: warps,
            warps: plan.producer_warps,
            registers: copying,
            body: producer,
        });
        remove_dead_code(kernel, body, |op| op.has_effect() && !fills_pipeline(op));
    }
    kernel.body = kernel.new_region(&[]);
    Builder::new(kernel, kernel.body).effect(Op::Partitions(partitions.clone()));
    partitions
}
