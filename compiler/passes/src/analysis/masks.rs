//! Finds the masks on a dot's result that hide nothing in a loop's interior steps, as causal masks and windows do.

use crate::Gpu;
use crate::analysis::dependence::Dependents;
use rustc_hash::FxHashSet;
use std::cell::OnceCell;
use tilewright_ir::{BinaryOp, CompareOp, Def, Elem, Facts, Few, Inst, InstData, Kernel, Op, Region, Value};

/// A [`Linear`]'s step and offsets are at most this large, so that it wraps around only if its scalars are huge.
const LARGEST: i64 = 1 << 24;
/// The most operations that are looked at for one mask.
const MOST_OPERATIONS: u32 = 128;
/// The clocks that a mask takes of a multiprocessor for each element: three instructions, on 128 lanes.
const MASK_CLOCKS: f64 = 3.0 / 128.0;
/// Masks that take less than this share of the time of a step's dots do not repay copies of the step.
const LEAST_SHARE: f64 = 1.0 / 32.0;

/// A `Select` that gives `kept` in each step in which all the `bounds` hold.
pub struct Mask {
    pub inst: Inst,
    pub kept: Value,
    pub bounds: Vec<Bound>,
}

pub enum Bound {
    /// Each element of `below`, plus `gap`, is at most each element of `above`.
    Ordered { below: Linear, above: Linear, gap: i64 },
    /// A scalar `bool` from before the loop has this value.
    Flag(Value, bool),
}

/// An integer tile as a sum, modulo 2³²: scalars from before the loop times their factors, the loop's index times `step`, and
/// for each element an offset from `offsets[0]` to `offsets[1]`.
#[derive(Clone, Default)]
pub struct Linear {
    pub scalars: Few<(Value, i32)>,
    pub step: i64,
    pub offsets: [i64; 2],
}

impl Linear {
    fn checked(self) -> Option<Linear> {
        [self.step, self.offsets[0], self.offsets[1]].iter().all(|it| it.abs() <= LARGEST).then_some(self)
    }

    fn plus(mut self, other: Linear) -> Option<Linear> {
        self.scalars.extend(other.scalars);
        let offsets = [0, 1].map(|end| self.offsets[end] + other.offsets[end]);
        Linear { step: self.step + other.step, offsets, ..self }.checked()
    }

    fn times(mut self, factor: i32) -> Option<Linear> {
        self.scalars.iter_mut().for_each(|(_, own)| *own = own.wrapping_mul(factor));
        let mut offsets = self.offsets.map(|offset| offset * i64::from(factor));
        offsets.sort_unstable();
        Linear { step: self.step * i64::from(factor), offsets, ..self }.checked()
    }
}

/// The instructions on whole tiles that a kernel's loops run only in their edge steps.
pub fn edge_work(kernel: &Kernel) -> FxHashSet<Inst> {
    let (facts, mut found) = (OnceCell::new(), FxHashSet::default());
    for op in kernel.ops(kernel.body) {
        let Op::For { body, .. } = *op else { continue };
        if !kernel.ops(body).any(|op| matches!(op, Op::Select(..))) {
            continue;
        }
        for Mask { inst, kept, .. } in masks(kernel, facts.get_or_init(|| Facts::of(kernel)), body) {
            let mut work = vec![inst];
            while let Some(inst) = work.pop() {
                let op = &kernel.insts[inst].op;
                let sources = op.operands().into_iter().filter(|&value| value != kept).map(|value| kernel.def(value));
                if op.is_elementwise() && found.insert(inst) {
                    work.extend(
                        sources.filter_map(|def| if let Def::Result(inst, _) = def { Some(inst) } else { None }),
                    );
                }
            }
        }
    }
    found
}

/// Whether some loop of a tile-level kernel gains enough without its masks to be worth copying. Copies take time to compile.
pub fn repays_splitting(kernel: &Kernel, gpu: &Gpu) -> bool {
    let facts = OnceCell::new();
    let elements = |value| kernel.ty(value).elements() as f64;
    kernel.ops(kernel.body).any(|op| {
        let Op::For { body, .. } = *op else { return false };
        let masks = masks(kernel, facts.get_or_init(|| Facts::of(kernel)), body);
        let masked: f64 = masks.iter().map(|mask| elements(mask.kept)).sum();
        let products = kernel.ops(body).map(|op| match *op {
            Op::Dot { a, acc, .. } => elements(acc) * f64::from(kernel.ty(a).shape[1]),
            _ => 0.0,
        });
        masked * MASK_CLOCKS > LEAST_SHARE * products.sum::<f64>() / f64::from(gpu.products)
    })
}

/// Whether this loop's masks have a limit on each side, as a window has. It may be written as one mask or as two.
pub fn has_window(kernel: &Kernel, body: Region) -> bool {
    if !kernel.ops(body).any(|op| matches!(op, Op::Select(..))) {
        return false;
    }
    let masks = masks(kernel, &Facts::of(kernel), body);
    let mut steps = masks.iter().flat_map(|mask| &mask.bounds).filter_map(|bound| match bound {
        Bound::Ordered { below, above, .. } => Some(below.step - above.step),
        Bound::Flag(..) => None,
    });
    steps.clone().any(|step| step < 0) && steps.any(|step| step > 0)
}

/// The masks in the body of an innermost loop that runs all its steps, at either level of the IR.
pub fn masks(kernel: &Kernel, facts: &Facts, body: Region) -> Vec<Mask> {
    let insts = || kernel.regions[body].insts.iter().map(|&inst| (inst, &kernel.insts[inst]));
    let is_innermost = || !kernel.ops(body).any(|op| matches!(op, Op::For { .. } | Op::BreakIf(_)));
    if !insts().any(|(_, data)| matches!(data.op, Op::Select(..))) || !is_innermost() {
        return Vec::new();
    }
    let dots = insts().filter(|(_, data)| matches!(data.op, Op::Dot { .. }) || data.op.matrix_operands().is_some());
    let products = Dependents::within(kernel, body, dots.map(|(_, data)| data.results[0]));
    let inside = insts().flat_map(|(_, data)| &data.results).chain(&kernel.regions[body].params).copied().collect();
    let mut reader = Reader { kernel, facts, index: kernel.regions[body].params[0], inside, budget: 0 };
    let mask = |(inst, data): (Inst, &InstData)| {
        let Op::Select(condition, a, b) = data.op else { return None };
        let is_made_of = |value, part| kernel.op_of(value).is_some_and(|op| op.operands().contains(&part));
        let is_added = || {
            insts().any(|(_, it)| {
                it.op.operands().contains(&data.results[0]) && it.results.iter().any(|&sum| products.contain(sum))
            })
        };
        // The side that is kept is the one nearer to the dot, or the zero of an additive mask.
        let holds = match [a, b].map(|side| (products.contain(side), kernel.constant(side))) {
            _ if kernel.ty(a).shape.len() < 2 => return None,
            [(true, _), (false, _)] => true,
            [(false, _), (true, _)] => false,
            [(true, _), (true, _)] if is_made_of(b, a) => true,
            [(_, Some(x)), (_, Some(y))] if [x, y].contains(&0f32.into()) && is_added() => x == 0f32.into(),
            _ => return None,
        };
        let mut bounds = Vec::new();
        reader.budget = MOST_OPERATIONS;
        reader.require(condition, holds, &mut bounds)?;
        Some(Mask { inst, kept: if holds { a } else { b }, bounds })
    };
    insts().filter_map(mask).collect()
}

struct Reader<'k> {
    kernel: &'k Kernel,
    facts: &'k Facts,
    index: Value,
    /// The values that may differ from step to step.
    inside: FxHashSet<Value>,
    budget: u32,
}

impl<'k> Reader<'k> {
    /// The operation that gives a value's elements, however they are then arranged.
    fn source(&mut self, mut value: Value) -> Option<(Value, Option<&'k Op>)> {
        self.budget = self.budget.checked_sub(1)?;
        while let Some(&(Op::Broadcast { value: from, .. } | Op::Transpose { value: from, .. } | Op::Reshape(from))) =
            self.kernel.op_of(value)
        {
            value = from;
        }
        Some((value, self.kernel.op_of(value)))
    }

    /// Adds bounds from which it follows that all elements of `condition` are `truth`.
    fn require(&mut self, condition: Value, truth: bool, bounds: &mut Vec<Bound>) -> Option<()> {
        let (condition, op) = self.source(condition)?;
        if self.kernel.ty(condition).is_scalar() && !self.inside.contains(&condition) {
            bounds.push(Bound::Flag(condition, truth));
            return Some(());
        }
        match (op?, truth) {
            (&Op::Binary(BinaryOp::And, a, b), true) | (&Op::Binary(BinaryOp::Or, a, b), false) => {
                self.require(a, truth, bounds).and_then(|()| self.require(b, truth, bounds))
            }
            (&Op::Binary(BinaryOp::Xor, a, b), _) => {
                self.require(a, truth != self.kernel.constant(b)?.to_bool(), bounds)
            }
            (&Op::Compare(op @ (CompareOp::Lt | CompareOp::Le), a, b), _) if self.kernel.ty(a).elem == Elem::I32 => {
                let gap = i64::from((op == CompareOp::Lt) == truth);
                self.order(if truth { [a, b] } else { [b, a] }, gap, bounds)
            }
            _ => None,
        }
    }

    fn order(&mut self, [below, above]: [Value; 2], gap: i64, bounds: &mut Vec<Bound>) -> Option<()> {
        let pairs = match (self.source(below)?.1, self.source(above)?.1) {
            (Some(&Op::Binary(BinaryOp::Max, a, b)), _) => [[a, above], [b, above]],
            (_, Some(&Op::Binary(BinaryOp::Min, a, b))) => [[below, a], [below, b]],
            _ => {
                bounds.push(Bound::Ordered { below: self.linear(below)?, above: self.linear(above)?, gap });
                return Some(());
            }
        };
        pairs.into_iter().try_for_each(|pair| self.order(pair, gap, bounds))
    }

    fn linear(&mut self, value: Value) -> Option<Linear> {
        let (value, op) = self.source(value)?;
        let (fact, known) = (self.facts.get(value), |value| Some(self.kernel.constant(value)?.to_i32()));
        let bounded = Linear { offsets: [fact.min, fact.max], ..Linear::default() }.checked();
        match op {
            _ if value == self.index => Some(Linear { step: 1, ..Linear::default() }),
            Some(Op::Const(_)) if bounded.is_some() => bounded,
            _ if self.kernel.ty(value).is_scalar() && !self.inside.contains(&value) => {
                Some(Linear { scalars: Few::from_slice(&[(value, 1)]), ..Linear::default() })
            }
            Some(&Op::Binary(BinaryOp::Add, a, b)) => self.linear(a)?.plus(self.linear(b)?),
            Some(&Op::Binary(BinaryOp::Sub, a, b)) => self.linear(a)?.plus(self.linear(b)?.times(-1)?),
            Some(&Op::Binary(BinaryOp::Mul, a, b)) if let Some(factor) = known(b) => self.linear(a)?.times(factor),
            Some(&Op::Binary(BinaryOp::Mul, a, b)) if let Some(factor) = known(a) => self.linear(b)?.times(factor),
            _ => bounded,
        }
    }
}
