//! The loops that multiply, and how far their steps can overlap or be divided.

use super::{AccessSite, DotSite, Outline};
use crate::Refusal;
use crate::analysis::dependence::Dependents;
use crate::analysis::masks::has_window;
use crate::analysis::order::Order;
use crate::edit::{Uses, written_tensors};
use rustc_hash::FxHashSet;
use tilewright_ir::{BinaryOp, Def, Elem, Few, Inst, Kernel, Op, Region, Value};

pub struct LoopSite {
    pub inst: Inst,
    pub body: Region,
    pub dots: Few<usize>,
    /// Whether its dots only add to accumulators that it carries, so that nothing in it waits for one.
    pub only_accumulates: bool,
    /// Whether it also does nothing to tiles but load the operands and multiply them.
    pub only_multiplies: bool,
    /// The dots that take an earlier dot's result, if they can run one step late, beside the next step's first dots.
    pub late_dots: Few<usize>,
    pub has_window: bool,
}

pub fn sites(kernel: &Kernel, order: &Order, uses: &Uses, dots: &[DotSite]) -> Vec<LoopSite> {
    let site = |&inst: &Inst| {
        let Op::For { body, .. } = kernel.insts[inst].op else { return None };
        let start = dots.partition_point(|dot| order.span(dot.inst).start < order.span(inst).start);
        let inside =
            (start..dots.len()).take_while(|&dot| order.span(inst).contains(&order.span(dots[dot].inst).start));
        let own: Few<usize> = inside.filter(|&dot| dots[dot].region == body).collect();
        let is_flat = !own.is_empty()
            && order.span(inst).len() == 1 + kernel.regions[body].insts.len()
            && kernel.break_of(body).is_none();
        let only_accumulates = is_flat && chained_dots(kernel, uses, body) == own.len();
        let only_multiplies = only_accumulates
            && kernel.regions[body].insts.iter().all(|&inst| {
                let (op, results) = (&kernel.insts[inst].op, &kernel.insts[inst].results);
                let is_scalar = op.operands().iter().chain(results).all(|&value| kernel.ty(value).is_scalar());
                (is_scalar && !op.has_effect())
                    || matches!(op, Op::Dot { .. })
                    || is_only_multiplied(kernel, uses, inst)
            });
        let late_dots = if is_flat && own.len() > 1 { late_dots(kernel, body, dots, &own) } else { Few::new() };
        let has_window = own.len() > 1 && has_window(kernel, body);
        (!own.is_empty()).then_some(LoopSite {
            inst,
            body,
            dots: own,
            only_accumulates,
            only_multiplies,
            late_dots,
            has_window,
        })
    };
    order.insts.iter().filter_map(site).collect()
}

/// Whether an instruction loads, converts or transposes a tile that nothing but dots takes.
fn is_only_multiplied(kernel: &Kernel, uses: &Uses, inst: Inst) -> bool {
    let feeds = |user: Inst| matches!(kernel.insts[user].op, Op::Dot { .. }) || is_only_multiplied(kernel, uses, user);
    matches!(kernel.insts[inst].op, Op::Load(_) | Op::Cast(_) | Op::Halve(_) | Op::Transpose { .. })
        && uses[kernel.insts[inst].results[0]].iter().all(|user| user.is_some_and(feeds))
}

/// Follows a carried value through the instructions that `adds_to` it, each its only user. Gives how many there are, if
/// the last one's result is what the loop carries on.
fn chain(kernel: &Kernel, uses: &Uses, [param, yielded]: [Value; 2], adds_to: fn(&Op, Value) -> bool) -> Option<usize> {
    let (mut value, mut length) = (param, 0);
    while let [Some(user)] = uses[value][..]
        && adds_to(&kernel.insts[user].op, value)
    {
        (value, length) = (kernel.insts[user].results[0], length + 1);
    }
    (value == yielded && *uses[value] == [None]).then_some(length)
}

fn carried(kernel: &Kernel, body: Region) -> impl Iterator<Item = [Value; 2]> {
    kernel.regions[body].params[1..].iter().zip(&kernel.regions[body].yields).map(|(&param, &yielded)| [param, yielded])
}

fn chained_dots(kernel: &Kernel, uses: &Uses, body: Region) -> usize {
    let adds_to = |op: &Op, sum| matches!(*op, Op::Dot { acc, .. } if acc == sum);
    carried(kernel, body).filter_map(|ends| chain(kernel, uses, ends, adds_to)).sum()
}

/// The values of a loop's body that depend on `roots`, in this step or in later ones. The body has no regions.
pub fn followers(kernel: &Kernel, body: Region, roots: impl IntoIterator<Item = Inst>) -> FxHashSet<Value> {
    let mut found: FxHashSet<Value> = roots.into_iter().map(|root| kernel.insts[root].results[0]).collect();
    loop {
        for data in kernel.regions[body].insts.iter().map(|&inst| &kernel.insts[inst]) {
            if data.op.operands().iter().any(|operand| found.contains(operand)) {
                found.extend(&data.results);
            }
        }
        let params = carried(kernel, body).filter(|[param, yielded]| found.contains(yielded) && !found.contains(param));
        let params: Vec<Value> = params.map(|[param, _]| param).collect();
        if params.is_empty() {
            return found;
        }
        found.extend(params);
    }
}

fn late_dots(kernel: &Kernel, body: Region, dots: &[DotSite], own: &[usize]) -> Few<usize> {
    let result = |dot: usize| kernel.insts[dots[dot].inst].results[0];
    let in_step = Dependents::within(kernel, body, own.iter().map(|&dot| result(dot)));
    let roots = own.iter().filter(|&&dot| dots[dot].operands.iter().any(|&(value, _)| in_step.contain(value)));
    let late = followers(kernel, body, roots.map(|&dot| dots[dot].inst));
    let can_wait = kernel.regions[body].insts.iter().map(|&inst| &kernel.insts[inst]).all(|data| {
        let is_late = data.results.iter().any(|result| late.contains(result));
        !(data.op.has_effect() || is_late && data.op.view().is_some())
    });
    let found: Few<usize> = own.iter().copied().filter(|&dot| late.contains(&result(dot))).collect();
    if can_wait && found.len() < own.len() { found } else { Few::new() }
}

pub fn summing_loop(outline: &Outline) -> Result<Inst, Refusal> {
    let (kernel, order) = (outline.kernel, &outline.order);
    let refuse = |reason: String| Err(Refusal::of_fields(&["split"], reason));
    let loops: Vec<Inst> = order.insts.iter().copied().filter(|&inst| only_adds(kernel, &outline.uses, inst)).collect();
    let [chosen] = loops[..] else {
        return refuse(format!(
            "`split` needs one loop that only adds dots to its accumulators, and there are {}",
            loops.len()
        ));
    };
    // The blocks without the sums would go another way than the one with them.
    let after_sums = Dependents::of(kernel, kernel.insts[chosen].results.clone());
    if order.insts.iter().any(|&inst| after_sums.control(inst)) {
        return refuse("`split` must be 1 where a loop or an `if` depends on the sums".into());
    }
    // Only the first block reads the tensors that the kernel writes, so only the sums' start may come from there.
    let (after_rereads, span) = (outline.after_rereads(), order.span(chosen));
    let is_inside = |value| match kernel.def(value) {
        Def::Result(inst, _) => span.contains(&order.span(inst).start) && kernel.insts[inst].op.view().is_none(),
        Def::Param(region, _) => order.owner(region).is_some_and(|owner| span.contains(&order.span(owner).start)),
    };
    let steps = order.insts[span.start as usize + 1..span.end as usize].iter().map(|&inst| &kernel.insts[inst].op);
    let mut used = steps.flat_map(|op| {
        op.operands().into_iter().chain(op.regions().into_iter().flat_map(|inner| kernel.regions[inner].yields.clone()))
    });
    if used.any(|value| after_rereads.contain(value) && !is_inside(value)) {
        return refuse("`split` must be 1 where the loop reads a tensor that the kernel writes".into());
    }
    Ok(chosen)
}

/// Without clusters, which block gets the sums is known only after the loop. So that runs at most once for a tile, and whatever touches
/// a tensor that the kernel writes comes after it in its own region.
pub fn check_last_arrival(outline: &Outline, summing: Inst) -> Result<(), Refusal> {
    let (kernel, order, written) = (outline.kernel, &outline.order, written_tensors(outline.kernel));
    let end = order.owner(order.region(summing)).map_or(0, |owner| order.span(owner).end);
    let is_in_place = |site: &AccessSite| {
        let follows = order.span(site.inst).start >= order.span(summing).end && order.span(site.inst).end <= end;
        let is_within = order.outwards(site.inst).any(|outer| order.region(outer) == order.region(summing));
        (follows && is_within) || kernel.insts[site.inst].op.view().is_some_and(|view| !written.contains(&view.tensor))
    };
    if order.loops_around(kernel, summing).next().is_none() && outline.accesses.iter().all(is_in_place) {
        return Ok(());
    }
    let reason = "where its parts are not a cluster, `split` needs its loop to be in no other, and every access to a tensor that the \
                  kernel writes to follow it in the same block";
    Err(Refusal::of_fields(&["split", "cluster"], reason))
}

fn only_adds(kernel: &Kernel, uses: &Uses, inst: Inst) -> bool {
    let Op::For { body, .. } = kernel.insts[inst].op else { return false };
    let adds_to = |op: &Op, sum| match *op {
        Op::Dot { acc, .. } | Op::Fma(_, _, acc) => acc == sum,
        _ => matches!(op, Op::Binary(BinaryOp::Add, ..)),
    };
    let is_sum = |ends: [Value; 2]| {
        let ty = kernel.ty(ends[0]);
        !ty.is_scalar() && matches!(ty.elem, Elem::F32 | Elem::I32) && chain(kernel, uses, ends, adds_to).is_some()
    };
    kernel.ops(body).any(|op| matches!(op, Op::Dot { .. }))
        && !kernel.ops(body).any(Op::has_effect)
        && carried(kernel, body).all(is_sum)
}
