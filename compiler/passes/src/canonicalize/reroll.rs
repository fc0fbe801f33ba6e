//! Turns a long unrolled sum of dots back into a loop. A loop can be pipelined, and an assembler's time grows far faster than
//! the number of its matrix instructions.
//!
//! ```text
//! c = dot(load a[m, 0], .., c); c = dot(load a[m, 64], .., c); ...  =>  for i < n { c = dot(load a[m, 64 * i], .., c) }
//! ```
//!
//! The terms must be the same computation, but for integer constants that change in equal steps. They are added in the same order.

use crate::edit::{rebuild, uses, written_tensors};
use rustc_hash::{FxHashMap, FxHashSet};
use tilewright_ir::{BinaryOp, Builder, Elem, Kernel, Op, Tensor, Type, Value};

/// Fewer terms stay as they are written.
const LEAST_TERMS: usize = 9;
/// The most values in which terms differ.
const MOST_VALUES: usize = 64;

/// Says whether there was such a sum.
pub fn reroll_sums(kernel: &mut Kernel) -> bool {
    if kernel.ops(kernel.body).filter(|op| matches!(op, Op::Dot { .. })).count() < LEAST_TERMS {
        return false;
    }
    let (uses, written, mut is_changed) = (uses(kernel, kernel.body), written_tensors(kernel), false);
    for region in kernel.nested_regions(kernel.body) {
        // The partial sums so far of each sum that the next term may continue, by the last of them.
        let mut sums = FxHashMap::<Value, Vec<Value>>::default();
        rebuild(kernel, region, |b, inst| {
            if let Some(before) = added_to(&b.kernel.insts[inst].op) {
                let (result, mut partial) = (b.kernel.insts[inst].results[0], sums.remove(&before).unwrap_or_default());
                partial.push(result);
                if matches!(uses[result][..], [Some(user)] if added_to(&b.kernel.insts[user].op) == Some(result)) {
                    sums.insert(result, partial);
                } else if partial.len() >= LEAST_TERMS {
                    // An offset of 0 or a factor of 1 is folded away, which makes the first terms differ from the others.
                    let rolled = (0..3).find_map(|first| as_loop(b, &partial[first..], &written));
                    is_changed |= rolled.is_some();
                    rolled.into_iter().for_each(|op| b.kernel.insts[inst].op = op);
                }
            }
            b.append(inst);
        });
    }
    is_changed
}

fn added_to(op: &Op) -> Option<Value> {
    if let Op::Dot { acc, .. } | Op::Fma(_, _, acc) = *op { Some(acc) } else { None }
}

fn as_loop(b: &mut Builder, partial: &[Value], written: &FxHashSet<Tensor>) -> Option<Op> {
    let before: Vec<Value> = partial.iter().map(|&sum| added_to(b.kernel.op_of(sum)?)).collect::<Option<_>>()?;
    let (init, mut term) = (vec![before[0]], None);
    let body = b.nest(&[Type::scalar(Elem::I32), b.ty(init[0])], |b, params| {
        let made = FxHashMap::from_iter([(before, params[1])]);
        term = Step { index: params[0], written, made, left: MOST_VALUES }.value(b, partial.to_vec());
        term.into_iter().collect()
    });
    let has_dot = term.is_some() && b.kernel.ops(body).any(|op| matches!(op, Op::Dot { .. }));
    has_dot.then(|| Op::For { count: b.constant(partial.len() as i32), init, body })
}

/// One step of the new loop.
struct Step<'a> {
    index: Value,
    written: &'a FxHashSet<Tensor>,
    made: FxHashMap<Vec<Value>, Value>,
    left: usize,
}

impl Step<'_> {
    /// The value that is `each[i]` in step `i`.
    fn value(&mut self, b: &mut Builder, each: Vec<Value>) -> Option<Value> {
        if let Some(&made) = self.made.get(&each) {
            return Some(made);
        } else if each.iter().all(|&value| value == each[0]) {
            return Some(each[0]);
        }
        self.left = self.left.checked_sub(1)?;
        let ty = Some(b.ty(each[0])).filter(|ty| each.iter().all(|&value| b.kernel.ty(value) == ty))?;
        let ops: Vec<Op> = each.iter().map(|&value| b.kernel.op_of(value).cloned()).collect::<Option<_>>()?;
        let made = match ops[0] {
            Op::Const(_) if ty.elem == Elem::I32 => self.progression(b, &each)?,
            _ => {
                let op = self.common(b, &ops)?;
                b.value(op, ty)
            }
        };
        self.made.insert(each, made);
        Some(made)
    }

    fn progression(&self, b: &mut Builder, each: &[Value]) -> Option<Value> {
        let numbers: Vec<i32> = each.iter().map(|&it| Some(b.kernel.constant(it)?.to_i32())).collect::<Option<_>>()?;
        let step = numbers[1].wrapping_sub(numbers[0]);
        numbers.windows(2).all(|pair| pair[1].wrapping_sub(pair[0]) == step).then(|| {
            let offset = b.binary_const(BinaryOp::Mul, self.index, step);
            b.binary_const(BinaryOp::Add, offset, numbers[0])
        })
    }

    /// The operation that all of `ops` are but for their operands, if it may move to the end of the sum.
    fn common(&mut self, b: &mut Builder, ops: &[Op]) -> Option<Op> {
        let (mut op, first) = (ops[0].clone(), ops[0].operands());
        let reads_written = op.view().is_some_and(|view| self.written.contains(&view.tensor));
        let is_alike = |other: &Op| {
            let mut other = other.clone();
            other.operands_mut().into_iter().zip(&first).for_each(|(operand, &value)| *operand = value);
            other == op
        };
        if op.has_effect() || reads_written || !op.regions().is_empty() || !ops.iter().all(is_alike) {
            return None;
        }
        for (place, operand) in op.operands_mut().into_iter().enumerate() {
            *operand = self.value(b, ops.iter().map(|op| op.operands()[place]).collect())?;
        }
        Some(op)
    }
}
