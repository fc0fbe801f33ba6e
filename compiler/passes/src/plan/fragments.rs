//! Overlaps the reads of operands with warp-level matrix instructions, for `lag` and `pingpong`.

use super::{DotPlan, KernelPlan, LoopPlan, Overlap, Place};
use crate::Refusal;
use crate::analysis::outline::Outline;
use crate::context::{Context, GROUP_WARPS};

/// Comes after the loops have been given their copies that run ahead.
pub fn overlap_reads(plan: &mut KernelPlan, outline: &Outline, cx: Context) -> Result<(), Refusal> {
    let is_staggered = cx.schedule.pingpong == 1;
    if is_staggered && (cx.schedule.lag == 0 || cx.schedule.warps != 2 * GROUP_WARPS) {
        let reason = "`pingpong` needs `lag=1` and 8 warps, so that two warps share each matrix unit";
        return Err(Refusal::of_fields(&["pingpong", "lag", "warps"], reason));
    } else if cx.schedule.lag == 0 {
        return Ok(());
    }
    let (least, mut is_used) = (if is_staggered { 3 } else { 2 }, false);
    for site in outline.loops.iter().filter(|site| site.only_multiplies) {
        let mut own = plan.loops.iter_mut().filter(|it| it.inst == site.inst);
        let (Some(LoopPlan { overlap, .. }), None) = (own.next(), own.next()) else { continue };
        let Overlap::CopiesAhead(pipeline, _) = *overlap else { continue };
        let reads = |dot: &DotPlan| {
            let is_read = |place: &Place| matches!(*place, Place::Staged { access, .. } if outline.accesses[access].region == site.body);
            !dot.is_scaled
                && dot.operands.iter().all(is_read)
                && dot.tiling.as_ref().is_ok_and(|it| is_staggered || it.has_halves())
        };
        if plan.pipelines[pipeline].slots >= least && site.dots.iter().all(|&dot| reads(&plan.dots[dot])) {
            *overlap = if is_staggered { Overlap::Staggered(pipeline) } else { Overlap::ReadsAhead(pipeline) };
            is_used = true;
        }
    }
    let reason = format!(
        "`lag` needs a loop that only multiplies staged loads, with at least {least} stages in shared memory{}",
        if is_staggered { " for `pingpong`" } else { " and a K that is two whole halves of 16 bytes for each lane" }
    );
    is_used
        .then_some(())
        .ok_or_else(|| Refusal::of_fields(&["lag", "pingpong", "stages", "stream", "swap", "warps", "across"], reason))
}
