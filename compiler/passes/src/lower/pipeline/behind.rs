//! Moves the end of each step of a loop into the next step.
//!
//! A loop that only accumulates releases its slot one step late, so its dots need no wait and the tensor cores never drain:
//!
//! ```text
//! for i < n { wait pipeline; acc = mma ..; if i > 0 { release pipeline } }
//! if n > 0 { release pipeline }
//! ```
//!
//! Where one dot feeds another, as in attention, the second runs a step late, beside the arithmetic between the two. A matrix
//! instruction under a branch would have to be waited for, so the first and the last half-step are peeled off:
//!
//! ```text
//! if n > 0 { front(0); for i < n - 1 { front(i + 1); back(i) }; back(n - 1) }
//! ```

use crate::analysis::outline::followers;
use crate::edit::{Renames, rebuild_all, types};
use crate::plan::{KernelPlan, Overlap};
use rustc_hash::FxHashSet;
use tilewright_ir::{BinaryOp, Builder, CompareOp, Elem, Inst, Kernel, Op, Pipeline, Region, RegionData, Type, Value};

pub fn run_behind(kernel: &mut Kernel, plan: &KernelPlan) {
    rebuild_all(kernel, kernel.body, |b, inst| {
        let Op::For { count, ref init, body } = b.kernel.insts[inst].op else { return b.append(inst) };
        match plan.loops.iter().find(|it| it.inst == inst).map(|it| &it.overlap) {
            Some(&Overlap::ReleaseBehind(pipeline)) => {
                let step = b.kernel.regions[body].params[0];
                let mut insts = std::mem::take(&mut b.kernel.regions[body].insts);
                insts.retain(|&inst| b.kernel.insts[inst].op != Op::Release(pipeline));
                b.kernel.regions[body].insts = insts;
                release_if_positive(&mut Builder { kernel: b.kernel, region: body, line: b.line }, step, pipeline);
                b.append(inst);
                release_if_positive(b, count, pipeline);
            }
            Some(Overlap::DotsBehind(dots)) => {
                let (init, halves) = (init.clone(), Halves::of(b.kernel, body, dots));
                b.kernel.insts[inst].op = halves.peeled(b, count, init);
                b.append(inst);
            }
            _ => b.append(inst),
        }
    });
}

fn is_positive(b: &mut Builder, value: Value) -> Value {
    let zero = b.constant(0);
    b.compare(CompareOp::Lt, zero, value)
}

fn release_if_positive(b: &mut Builder, value: Value, pipeline: Pipeline) {
    let condition = is_positive(b, value);
    b.when(condition, |b| b.effect(Op::Release(pipeline)));
}

/// A loop's body in two parts.
struct Halves {
    body: RegionData,
    front: Vec<Inst>,
    back: Vec<Inst>,
    /// For each carried value, whether the back carries it.
    is_late: Vec<bool>,
    /// What the back takes from the front of the same step.
    crossing: Vec<Value>,
}

impl Halves {
    fn of(kernel: &Kernel, region: Region, dots: &[Inst]) -> Halves {
        let (body, mut late) = (kernel.regions[region].clone(), followers(kernel, region, dots.iter().copied()));
        let (mut front, mut back) = (Vec::new(), Vec::new());
        let is_late = body.yields.iter().map(|value| late.contains(value)).collect();
        let follows = |inst: &&Inst| kernel.insts[**inst].results.iter().any(|result| late.contains(result));
        let slots = body.insts.iter().filter(follows).flat_map(|&inst| kernel.insts[inst].op.slots_read());
        let late_pipelines: Vec<Pipeline> = slots.filter_map(|slot| kernel.buffers[slot.buffer].pipeline).collect();
        let (mut for_front, mut for_back) = (FxHashSet::from_iter(body.yields.clone()), FxHashSet::default());
        for &inst in body.insts.iter().rev() {
            let (op, results) = (&kernel.insts[inst].op, &kernel.insts[inst].results);
            let is_among = |values: &FxHashSet<Value>| results.iter().any(|result| values.contains(result));
            let [is_front, is_back] = match *op {
                _ if is_among(&late) => [false, true],
                Op::Release(pipeline) => [!late_pipelines.contains(&pipeline), late_pipelines.contains(&pipeline)],
                Op::Wait(_) => [is_among(&for_front), !is_among(&for_front)],
                // It costs nothing to do again, and its operand takes no more registers than its result.
                Op::Broadcast { .. } | Op::Transpose { .. } => [is_among(&for_front), is_among(&for_back)],
                _ => [true, false],
            };
            for (is_in, insts, needed) in [(is_front, &mut front, &mut for_front), (is_back, &mut back, &mut for_back)]
            {
                if is_in {
                    insts.push(inst);
                    needed.extend(op.operands());
                }
            }
        }
        front.reverse();
        back.reverse();
        late.extend(back.iter().flat_map(|&inst| &kernel.insts[inst].results));
        let own = body.params.iter().chain(body.insts.iter().flat_map(|&inst| &kernel.insts[inst].results));
        let crossing = own.copied().filter(|value| for_back.contains(value) && !late.contains(value)).collect();
        Halves { body, front, back, is_late, crossing }
    }

    /// Appends one half, and updates the values that it carries. `known` are other values of the body, with what stands for them.
    fn emit(&self, b: &mut Builder, is_back: bool, known: [&[Value]; 2], carried: &mut [Value]) -> Renames {
        let mut renames = Renames::default();
        renames.add_all(&self.body.params[1..], carried);
        renames.add_all(known[0], known[1]);
        for &inst in if is_back { &self.back } else { &self.front } {
            let mut data = b.kernel.insts[inst].clone();
            renames.apply(data.op.operands_mut());
            b.line = data.line;
            renames.add_all(&data.results, &b.inst(data.op, &types(b.kernel, &data.results)));
        }
        for place in (0..carried.len()).filter(|&place| self.is_late[place] == is_back) {
            carried[place] = renames.get(self.body.yields[place]);
        }
        renames
    }

    /// Gives what crosses to the back.
    fn front(&self, b: &mut Builder, step: Value, carried: &mut [Value]) -> Vec<Value> {
        let renames = self.emit(b, false, [&self.body.params[..1], &[step]], carried);
        self.crossing.iter().map(|&value| renames.get(value)).collect()
    }

    fn back(&self, b: &mut Builder, crossing: &[Value], carried: &mut [Value]) {
        self.emit(b, true, [&self.crossing, crossing], carried);
    }

    fn peeled(&self, b: &mut Builder, count: Value, init: Vec<Value>) -> Op {
        let condition = is_positive(b, count);
        let then = b.nest(&[], |b, _| {
            let (mut carried, first) = (init.clone(), b.constant(0));
            let crossing = self.front(b, first, &mut carried);
            let start = [carried, crossing].concat();
            let all = types(b.kernel, &start);
            let body = b.nest(&[&[Type::scalar(Elem::I32)], &all[..]].concat(), |b, params| {
                let (step, (carried, crossing)) =
                    (b.binary_const(BinaryOp::Add, params[0], 1), params[1..].split_at(init.len()));
                let mut carried = carried.to_vec();
                let next = self.front(b, step, &mut carried);
                self.back(b, crossing, &mut carried);
                [carried, next].concat()
            });
            let count = b.binary_const(BinaryOp::Sub, count, 1);
            let mut carried = b.inst(Op::For { count, init: start, body }, &all).to_vec();
            let crossing = carried.split_off(init.len());
            self.back(b, &crossing, &mut carried);
            carried
        });
        Op::If { condition, then, otherwise: b.nest(&[], |_, _| init) }
    }
}
