//! Gives the two ends of the rings to different warps.
//!
//! The kernel is copied. One copy keeps what fills the rings, the other every other effect, and each drops the code
//! that it then does not need. Both walk the same loops, so they meet the slots in the same order.

use crate::Refusal;
use crate::canonicalize::dead_code::remove_dead_code;
use crate::context::Context;
use crate::edit::{Renames, copy_region};
use tilewright_ir::{Builder, Engine, Kernel, Op, Role, Slot};

/// Registers are traded between groups of this many warps, so the producer is given a whole group.
pub const GROUP_WARPS: u32 = 4;

pub fn fills_ring(op: &Op) -> bool {
    matches!(op, Op::Acquire(_) | Op::Copy { .. } | Op::Stash { to: Slot { slot: Some(_), .. }, .. } | Op::Commit(_))
}

pub fn split_roles(kernel: &mut Kernel, cx: Context) -> Result<Vec<Role>, Refusal> {
    let (body, warps) = (kernel.body, cx.schedule.warps);
    let mut roles = vec![Role { first_warp: 0, warps, registers: None, body }];
    if kernel.rings.values().any(|ring| !ring.local) {
        if warps + GROUP_WARPS > cx.gpu.max_warps {
            let most = cx.gpu.max_warps - GROUP_WARPS;
            return Err(Refusal::new(format!(
                "`warps` is {warps}, but beside the warps that copy, {most} is the most"
            )));
        }
        let producer = copy_region(kernel, body, &mut Renames::default());
        remove_dead_code(kernel, producer, fills_ring);
        let by_threads = |op: &Op| matches!(op, Op::Copy { engine: Engine::Async | Engine::Threads, .. });
        let copying = if kernel.ops(producer).any(by_threads) { GROUP_WARPS } else { 1 };
        roles.push(Role { first_warp: warps, warps: copying, registers: None, body: producer });
        remove_dead_code(kernel, body, |op| op.has_effect() && !fills_ring(op));
    }
    kernel.body = kernel.new_region(&[]);
    Builder::new(kernel, kernel.body).effect(Op::Roles(roles.clone()));
    Ok(roles)
}
