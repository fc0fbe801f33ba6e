//! Gives the two ends of the rings to different warps.
//!
//! The kernel is copied. One copy keeps what fills the rings, the other every other effect, and each drops the code
//! that it then does not need. Both walk the same loops, so they meet the slots in the same order.

use crate::canonicalize::dead_code::remove_dead_code;
use crate::edit::{Renames, copy_region};
use crate::plan::KernelPlan;
use tilewright_ir::{Builder, Kernel, Op, Role, Slot};

pub fn fills_ring(op: &Op) -> bool {
    matches!(op, Op::Acquire(_) | Op::Copy { .. } | Op::Stash { to: Slot { slot: Some(_), .. }, .. } | Op::Commit(_))
}

pub fn split_roles(kernel: &mut Kernel, plan: &KernelPlan) -> Vec<Role> {
    let (body, warps) = (kernel.body, plan.schedule.warps);
    let [computing, copying] = [0, 1].map(|role| plan.traded_registers.map(|registers| registers[role]));
    let mut roles = vec![Role { first_warp: 0, warps, registers: computing, body }];
    if plan.producer_warps > 0 {
        let producer = copy_region(kernel, body, &mut Renames::default());
        remove_dead_code(kernel, producer, fills_ring);
        roles.push(Role { first_warp: warps, warps: plan.producer_warps, registers: copying, body: producer });
        remove_dead_code(kernel, body, |op| op.has_effect() && !fills_ring(op));
    }
    kernel.body = kernel.new_region(&[]);
    Builder::new(kernel, kernel.body).effect(Op::Roles(roles.clone()));
    roles
}
