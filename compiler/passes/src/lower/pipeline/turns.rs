//! Ping-pong: the warpgroups take turns to start their matrix instructions, so that one's softmax runs beside another's dots.
//!
//! ```text
//! take_turn; s = mma q, k; acc = mma p, v; pass_turn; s = mma_wait s; p = softmax(s) ..
//! ```
//!
//! A turn covers the dots that a step starts before it waits for any. It ends sooner at anything that may need a barrier, which
//! the warpgroups that wait for their turn could never reach.

use crate::context::Context;
use tilewright_ir::{Inst, Kernel, Op, Partition};

pub fn take_turns(kernel: &mut Kernel, cx: Context, partition: &Partition) {
    let body_of = |op: &Op| if let Op::For { body, .. } = op { Some(*body) } else { None };
    let bodies: Vec<_> = kernel
        .ops(partition.body)
        .filter(|_| cx.schedule.pingpong == 1 && cx.gpu.specializes_warps)
        .filter_map(body_of)
        .collect();
    for body in bodies {
        let insts = kernel.regions[body].insts.clone();
        let starts = |inst: &Inst| matches!(kernel.insts[*inst].op, Op::Mma { .. });
        let stays_in_warp = |inst: &&Inst| kernel.insts[**inst].op.suits_turn();
        let Some(first) = insts.iter().position(starts) else { continue };
        let turn = &insts[first..first + insts[first..].iter().take_while(stays_in_warp).count()];
        let Some(last) = turn.iter().rposition(starts).filter(|&last| last > 0) else { continue };
        let line = kernel.insts[insts[first]].line;
        for (place, op) in [(first + last + 1, Op::PassTurn), (first, Op::TakeTurn)] {
            let inst = kernel.new_inst(op, &[], line);
            kernel.regions[body].insts.insert(place, inst);
        }
    }
}
