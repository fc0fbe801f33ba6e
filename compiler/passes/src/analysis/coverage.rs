//! Finds the tensors that one launch of a tile-level kernel writes whole and never reads.

use std::collections::{BTreeSet, HashMap};
use tilewright_ir::{BinaryOp, Dim, Index, Kernel, Op, Region, Scalar, Tensor, Value, View};

/// What is known of a scalar in this launch.
#[derive(Clone, Copy)]
enum Known {
    Number(Scalar),
    /// A loop's `counter`, which takes each value below `count`, times `step`.
    Strided {
        counter: Value,
        count: i64,
        step: i64,
    },
}

struct Coverage<'a, F> {
    kernel: &'a Kernel,
    argument: F,
    known: HashMap<Value, Known>,
    written: BTreeSet<Tensor>,
}

/// `argument` gives a scalar or a dimension by its name. The result may miss a tensor, but has none with an element that is left alone.
pub fn overwritten(kernel: &Kernel, argument: impl Fn(&str) -> Option<Scalar>) -> BTreeSet<Tensor> {
    let mut coverage = Coverage { kernel, argument, known: HashMap::new(), written: BTreeSet::new() };
    coverage.visit(kernel.body);
    for op in kernel.ops(kernel.body) {
        if let Op::Load(view) | Op::Atomic(view, ..) = op {
            coverage.written.remove(&view.tensor);
        }
    }
    coverage.written
}

impl<F: Fn(&str) -> Option<Scalar>> Coverage<'_, F> {
    /// Visits a region that is sure to run, with every combination of the counters around it.
    fn visit(&mut self, region: Region) {
        for &inst in &self.kernel.regions[region].insts {
            let inst = &self.kernel.insts[inst];
            match &inst.op {
                Op::Tiles { counts, body } => self.enter(counts, *body),
                Op::For { count, body, .. } if self.kernel.break_of(*body).is_none() => self.enter(&[*count], *body),
                Op::Store(view, _) => self.written.extend(self.covers(view).map(|()| view.tensor)),
                op => self.known.extend(
                    inst.results.first().copied().and_then(|result| Some((result, self.evaluate(op, result)?))),
                ),
            }
        }
    }

    fn enter(&mut self, counts: &[Value], body: Region) {
        let count = |&count: &Value| self.number(count).map(Scalar::to_i64).filter(|&count| count > 0);
        let Some(counts) = counts.iter().map(count).collect::<Option<Vec<_>>>() else { return };
        let counters = self.kernel.regions[body].params.iter().zip(counts);
        self.known.extend(counters.map(|(&counter, count)| (counter, Known::Strided { counter, count, step: 1 })));
        self.visit(body);
    }

    fn number(&self, value: Value) -> Option<Scalar> {
        if let Known::Number(number) = self.known.get(&value)? { Some(*number) } else { None }
    }

    fn evaluate(&self, op: &Op, result: Value) -> Option<Known> {
        Some(Known::Number(match *op {
            Op::Const(number) => number,
            Op::Arg(arg) => (self.argument)(&self.kernel.args[arg].name)?,
            Op::Binary(op, a, b) => match (op, *self.known.get(&a)?, self.number(b)?) {
                (_, Known::Number(a), b) if !a.elem.is_float() => a.binary(op, b),
                (BinaryOp::Add, strided @ Known::Strided { .. }, b) if b.to_i64() == 0 => return Some(strided),
                (BinaryOp::Mul, Known::Strided { counter, count, step: 1 }, b) => {
                    return Some(Known::Strided { counter, count, step: b.to_i64() });
                }
                _ => return None,
            },
            Op::Compare(op, a, b) => self.number(a)?.compare(op, self.number(b)?),
            Op::Select(condition, a, b) => self.number(if self.number(condition)?.to_bool() { a } else { b })?,
            Op::Cast(from) => self.number(from)?.cast(self.kernel.ty(result).elem),
            _ => return None,
        }))
    }

    /// Whether each index runs over all of its axis, with a counter of its own.
    fn covers(&self, view: &View) -> Option<()> {
        let mut counters = BTreeSet::new();
        view.index.iter().zip(&self.kernel.tensors[view.tensor].dims).try_for_each(|(index, dim)| {
            let size = match *dim {
                Dim::Static(size) => size.into(),
                Dim::Dynamic(arg) => (self.argument)(&self.kernel.args[arg].name)?.to_i64(),
            };
            let (start, len, end) = match *index {
                Index::At(start) => (start, 1, None),
                Index::Span { start, len, end } => (start, i64::from(len), end),
                Index::Gather(_) => return None,
            };
            let reach = match *self.known.get(&start)? {
                Known::Number(first) if first.to_i64() == 0 => len,
                Known::Strided { counter, count, step } if step == len && counters.insert(counter) => count * len,
                _ => return None,
            };
            let end = end.map_or(Some(reach), |end| self.number(end).map(Scalar::to_i64))?;
            (reach.min(end) >= size).then_some(())
        })
    }
}
