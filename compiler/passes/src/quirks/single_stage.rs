//! `single-stage`: no copy runs ahead of the dot that it feeds.

use crate::Schedule;
use tilewright_ir::{Kernel, Op};

pub fn constrain(schedule: &mut Schedule) {
    (schedule.stages, schedule.lag, schedule.stream) = (1, 0, 0);
}

/// No pipeline is deeper than one, and no load is for a later step, as it would be if registers held a stage.
pub fn holds(kernel: &Kernel) -> bool {
    kernel.pipelines.values().all(|pipeline| pipeline.slots == 1)
        && kernel
            .ops(kernel.body)
            .filter_map(Op::view)
            .all(|view| view.only_if.is_none() || kernel.tensors[view.tensor].mutable)
}
