//! Places the waits for matrix instructions, as late as their results allow, and releases each ring slot as soon
//! as its last reader has completed.
//!
//! With `lag`, a loop that only accumulates keeps one step in flight, so the tensor cores never drain:
//!
//! ```text
//! for i { wait ring; acc = mma ..; mma_wait 1; if i > 0 { release ring } }
//! acc = mma_wait 0; if count > 0 { release ring }
//! ```

use crate::Refusal;
use crate::context::Context;
use crate::edit::{Renames, ops_within, rebuild, types, uses};
use tilewright_ir::{Builder, CompareOp, Inst, Kernel, Op, Operand, Region, Ring, Value};

pub fn place_waits(kernel: &mut Kernel, cx: Context) -> Result<(), Refusal> {
    let loops = kernel.walk(kernel.body).into_iter().filter(|_| cx.schedule.lag == 1);
    let lagging: Vec<Lagging> = loops.filter_map(|inst| Lagging::of(kernel, inst)).collect();
    if cx.schedule.lag == 1 && cx.schedule.stages < 2 {
        return Err(Refusal::new("`lag` holds a slot while the next is read, so it needs `stages` of 2 or more"));
    }
    // A `ScaledMma` lags from one of its strips to the next.
    let has_strips = kernel.ops(kernel.body).any(|op| matches!(op, Op::ScaledMma { .. }));
    if cx.schedule.lag == 1 && lagging.is_empty() && !has_strips {
        return Err(Refusal::of_fields(
            &["lag"],
            "`lag` needs a loop whose dots read staged loads and only add to their accumulators",
        ));
    }
    for region in kernel.nested_regions(kernel.body) {
        match lagging.iter().find(|lag| lag.body == region) {
            Some(lag) => {
                let step = kernel.regions[region].params[0];
                let mut b = Builder::new(kernel, region);
                b.effect(Op::MmaWait { pending: lag.mmas, values: vec![] });
                release_if_positive(&mut b, step, lag.ring);
            }
            None => wait_before_uses(kernel, region, &lagging),
        }
    }
    Ok(())
}

/// A loop whose matrix instructions may run on into its next step.
struct Lagging {
    inst: Inst,
    count: Value,
    body: Region,
    ring: Ring,
    mmas: u32,
    /// The loop's results that are accumulators.
    accumulators: Vec<Value>,
}

impl Lagging {
    fn of(kernel: &Kernel, inst: Inst) -> Option<Lagging> {
        let Op::For { count, body, .. } = kernel.insts[inst].op else { return None };
        let ops: Vec<&Op> = kernel.ops(body).collect();
        let [ring] = ops.iter().filter_map(|op| waited_ring(op)).collect::<Vec<_>>()[..] else { return None };
        if ops.iter().any(|op| !op.regions().is_empty()) {
            return None;
        }
        let (uses, data) = (uses(kernel, body), &kernel.regions[body]);
        let (mut mmas, mut accumulators) = (0, Vec::new());
        for (i, &param) in data.params[1..].iter().enumerate() {
            let (mut value, mut chain) = (param, 0);
            while let [Some(user)] = uses[value][..]
                && let Op::Mma { acc, .. } = kernel.insts[user].op
                && acc == value
                && rings_read(kernel, &kernel.insts[user].op).len() == 2
            {
                (value, chain) = (kernel.insts[user].results[0], chain + 1);
            }
            if chain > 0 && *uses[value] == [None] && data.yields[i] == value {
                mmas += chain;
                accumulators.push(kernel.insts[inst].results[i]);
            }
        }
        let all = ops.iter().filter(|op| matches!(op, Op::Mma { .. } | Op::ScaledMma { .. })).count();
        (mmas > 0 && mmas as usize == all).then_some(Lagging { inst, count, body, ring, mmas, accumulators })
    }
}

fn waited_ring(op: &Op) -> Option<Ring> {
    if let Op::Wait(ring) = op { Some(*ring) } else { None }
}

/// The ring of each slot that an instruction reads from one.
fn rings_read(kernel: &Kernel, op: &Op) -> Vec<Ring> {
    op.slots_read().into_iter().filter_map(|slot| kernel.buffers[slot.buffer].ring).collect()
}

fn release_if_positive(b: &mut Builder, value: Value, ring: Ring) {
    let zero = b.constant(0);
    let positive = b.compare(CompareOp::Lt, zero, value);
    b.when(positive, |b| b.effect(Op::Release(ring)));
}

/// What is under way at one point of a region.
#[derive(Default)]
struct InFlight {
    /// Results of incomplete instructions.
    results: Vec<Value>,
    /// Rings whose last reader has started.
    finished_with: Vec<Ring>,
    renames: Renames,
}

impl InFlight {
    fn settle(&mut self, b: &mut Builder) {
        let values = std::mem::take(&mut self.results);
        if !values.is_empty() {
            let settled = b.inst(Op::MmaWait { pending: 0, values: values.clone() }, &types(b.kernel, &values));
            self.renames.add_all(&values, &settled);
        }
        for ring in self.finished_with.drain(..) {
            b.effect(Op::Release(ring));
        }
    }

    /// Whether an instruction must not start while others are incomplete.
    fn blocks(&self, op: &Op) -> bool {
        let in_flight =
            |operand: &Operand| matches!(operand, Operand::Registers(value) if self.results.contains(value));
        match op {
            Op::Mma { a, b, .. } => in_flight(a) || in_flight(b),
            // Another warp may be about to write what these instructions read.
            Op::Barrier => true,
            Op::ScaledMma { .. } => true,
            _ => !op.regions().is_empty() || op.operands().iter().any(|value| self.results.contains(value)),
        }
    }
}

fn wait_before_uses(kernel: &mut Kernel, region: Region, lagging: &[Lagging]) {
    let insts = kernel.regions[region].insts.clone();
    let last_reader = |ring: Ring| {
        let reads = |inst: &Inst| ops_within(kernel, *inst).any(|op| rings_read(kernel, op).contains(&ring));
        insts.iter().copied().rfind(reads).map(|inst| (ring, inst))
    };
    let rings = insts.iter().filter_map(|&inst| waited_ring(&kernel.insts[inst].op));
    let last_readers: Vec<(Ring, Inst)> = rings.filter_map(last_reader).collect();
    let uses = uses(kernel, region);
    let mut state = InFlight::default();
    rebuild(kernel, region, |b, inst| {
        // An accumulator is updated in place, so one that something else reads must be complete to be copied.
        let shares_acc = matches!(b.kernel.insts[inst].op, Op::Mma { acc, .. } if uses[acc].len() > 1 && state.results.contains(&acc));
        state.renames.apply_within(b.kernel, inst);
        if shares_acc || state.blocks(&b.kernel.insts[inst].op) {
            state.settle(b);
            state.renames.apply_within(b.kernel, inst);
        }
        b.append(inst);
        if let Op::Mma { acc, .. } = b.kernel.insts[inst].op {
            state.results.retain(|&value| value != acc);
            state.results.push(b.kernel.insts[inst].results[0]);
        }
        if let Some(lag) = lagging.iter().find(|lag| lag.inst == inst) {
            state.results.extend(&lag.accumulators);
            state.settle(b);
            release_if_positive(b, state.renames.get(lag.count), lag.ring);
        }
        state.finished_with.extend(last_readers.iter().filter(|(_, last)| *last == inst).map(|(ring, _)| ring));
        if state.results.is_empty() {
            state.settle(b);
        }
    });
    state.settle(&mut Builder::new(kernel, region));
    state.renames.apply(&mut kernel.regions[region].yields);
}
