//! Gives every way to add up products one form, so that equal maths gets equal code.
//!
//! ```text
//! c + dot(a, b, 0)            =>  dot(a, b, c)
//! c - dot(a, b, 0)            =>  0 - dot(a, b, 0 - c)        and a loop carries `0 - c` in the place of `c`
//! c ± dot(a, b, 0) * s * t    =>  fma(dot(a, b, 0), ±(s * t), c)
//! c + dot(a, b, dot(p, q, 0)) =>  dot(a, b, dot(p, q, c))
//! c + dot(a, b, 0).T          =>  dot(b.T, a.T, c)
//! c ± a * b                   =>  fma(±a, b, c)
//! ```
//!
//! A product is fused only with its one use. This is the one place where rounding changes on every target, so the
//! back ends and the interpreter of scheduled kernels agree on where it does.

use crate::canonicalize::dead_code::remove_dead_code;
use crate::canonicalize::simplify::simplify;
use crate::edit::{Renames, define, rebuild, rebuild_all, uses};
use rustc_hash::FxHashSet;
use tilewright_ir::BinaryOp::{Add, Mul, Sub};
use tilewright_ir::{Builder, Def, Elem, Kernel, Op, Scalar, UnaryOp, Value};

/// The most factors and signs that are looked through to find a dot.
const LONGEST_CHAIN: usize = 8;

/// `±dot * scales[0] * scales[1] ...`, where the dot starts from zero.
struct Term {
    dot: Value,
    /// Of each dot that it adds up, in order.
    operands: Vec<[Value; 2]>,
    is_transposed: bool,
    scales: Vec<Value>,
    is_negative: bool,
}

pub fn fuse_products(kernel: &mut Kernel) {
    let (uses, mut is_rearranged) = (uses(kernel, kernel.body), false);
    for region in kernel.nested_regions(kernel.body) {
        // A product from an outer region stays there: fusing would repeat it in the loop.
        let mut fusable = FxHashSet::<Value>::default();
        rebuild(kernel, region, |b, inst| {
            let data = b.kernel.insts[inst].clone();
            fusable.extend(data.results.iter().filter(|&&result| uses[result].len() == 1));
            if let Op::Binary(op @ (Add | Sub), x, y) = data.op
                && let elem @ (Elem::F32 | Elem::I32) = b.kernel.ty(x).elem
            {
                // Integers have no FMA.
                let is_float = elem == Elem::F32;
                let term = |value, sign: bool| {
                    let term = Term::of(b.kernel, &fusable, value, LONGEST_CHAIN)?;
                    (is_float || term.scales.is_empty()).then(|| term.signed(sign))
                };
                let sum =
                    term(y, op == Sub).map(|it| (it, x)).or_else(|| Some((term(x, false).filter(|_| op == Add)?, y)));
                let source =
                    |value: Value| b.kernel.op_of(value).filter(|_| is_float && fusable.contains(&value)).cloned();
                b.kernel.insts[inst].op = match (op, sum, source(x), source(y)) {
                    (_, Some((term, acc)), ..) if term.is_negative || term.is_transposed || term.scales.len() != 1 => {
                        is_rearranged |= term.is_negative || term.is_transposed || term.scales.len() > 1;
                        if let Def::Result(dot, _) = b.kernel.def(term.dot) {
                            b.line = b.kernel.insts[dot].line;
                            b.kernel.insts[inst].line = b.line;
                        }
                        term.added_to(b, acc)
                    }
                    (Add, _, Some(Op::Binary(Mul, p, q)), _) => Op::Fma(p, q, y),
                    (Add, _, _, Some(Op::Binary(Mul, p, q))) => Op::Fma(p, q, x),
                    (_, _, Some(Op::Binary(Mul, p, q)), _) => Op::Fma(p, q, b.unary(UnaryOp::Neg, y)),
                    (_, _, _, Some(Op::Binary(Mul, p, q))) => Op::Fma(b.unary(UnaryOp::Neg, p), q, x),
                    _ => data.op,
                };
            }
            b.append(inst);
        });
    }
    remove_dead_code(kernel, kernel.body, Op::has_effect);
    if is_rearranged {
        carry_negated(kernel);
        simplify(kernel);
    }
}

impl Term {
    fn of(kernel: &Kernel, fusable: &FxHashSet<Value>, value: Value, depth: usize) -> Option<Term> {
        let inner = |value| Term::of(kernel, fusable, value, depth.checked_sub(1)?);
        match *kernel.op_of(value).filter(|_| fusable.contains(&value))? {
            Op::Dot { a, b, acc } if kernel.is_zero(acc) => {
                let (operands, scales) = (vec![[a, b]], Vec::new());
                Some(Term { dot: value, operands, is_transposed: false, scales, is_negative: false })
            }
            Op::Dot { a, b, acc } => {
                let first = inner(acc).filter(|it| it.scales.is_empty() && !it.is_negative && !it.is_transposed)?;
                Some(Term { dot: value, operands: [first.operands, vec![[a, b]]].concat(), ..first })
            }
            Op::Transpose { value, .. } => {
                let term = inner(value).filter(|term| term.scales.is_empty())?;
                Some(Term { is_transposed: !term.is_transposed, ..term })
            }
            Op::Unary(UnaryOp::Neg, value) => Some(inner(value)?.signed(true)),
            Op::Binary(Mul, p, q) => {
                let (mut term, scale) = inner(p).map(|term| (term, q)).or_else(|| Some((inner(q)?, p)))?;
                term.scales.push(scale);
                Some(term)
            }
            _ => None,
        }
    }

    fn signed(self, flips: bool) -> Term {
        Term { is_negative: self.is_negative != flips, ..self }
    }

    fn added_to(self, b: &mut Builder, acc: Value) -> Op {
        let ty = b.ty(acc);
        let dot = |b: &mut Builder, start: Value| {
            let mut last = None;
            for &[left, right] in &self.operands {
                let acc = last.map_or(start, |op| b.value(op, ty.clone()));
                let [a, b] =
                    if self.is_transposed { [right, left].map(|it| b.transpose(it, &[1, 0])) } else { [left, right] };
                last = Some(Op::Dot { a, b, acc });
            }
            last.expect("a term has a dot")
        };
        let mut scales = self.scales.clone();
        if let (Some(first), true) = (scales.first_mut(), self.is_negative) {
            *first = b.unary(UnaryOp::Neg, *first);
        }
        match scales.into_iter().reduce(|product, scale| b.binary(Mul, product, scale)) {
            Some(scale) if self.is_transposed => {
                let zero = b.splat(0f32, &ty.shape);
                let product = dot(b, zero);
                Op::Fma(b.value(product, ty), scale, acc)
            }
            Some(scale) => Op::Fma(self.dot, scale, acc),
            None if self.is_negative => {
                let start = negated(b, acc);
                let sum = dot(b, start);
                Op::Binary(Sub, zeros_like(b, acc), b.value(sum, ty))
            }
            None => dot(b, acc),
        }
    }
}

fn zeros_like(b: &mut Builder, value: Value) -> Value {
    let ty = b.ty(value);
    b.splat(Scalar::zero(ty.elem), &ty.shape)
}

/// The `x` of `0 - x`.
fn negation_of(kernel: &Kernel, value: Value) -> Option<Value> {
    match *kernel.op_of(value)? {
        Op::Binary(Sub, zero, x) if kernel.is_zero(zero) => Some(x),
        _ => None,
    }
}

/// Unlike `-value`, this keeps a zero positive, as a subtraction from the accumulator would.
fn negated(b: &mut Builder, value: Value) -> Value {
    negation_of(b.kernel, value).unwrap_or_else(|| {
        let zero = zeros_like(b, value);
        b.binary(Sub, zero, value)
    })
}

/// Where each step of a loop negates an accumulator at its start and again at its end, does so around the loop.
fn carry_negated(kernel: &mut Kernel) {
    let uses = uses(kernel, kernel.body);
    rebuild_all(kernel, kernel.body, |b, inst| {
        let Op::For { count, mut init, body } = b.kernel.insts[inst].op.clone() else { return b.append(inst) };
        let (mut results, mut renames, mut moved) = (b.kernel.insts[inst].results.to_vec(), Renames::default(), vec![]);
        for place in 0..init.len() {
            let (param, yielded) = (b.kernel.regions[body].params[place + 1], b.kernel.regions[body].yields[place]);
            let [Some(user)] = uses[param][..] else { continue };
            let first = b.kernel.insts[user].results.first().filter(|&&it| negation_of(b.kernel, it) == Some(param));
            let Some((&first, last)) = first.zip(negation_of(b.kernel, yielded)) else { continue };
            // That would be one more use of a parameter, whose sign may be about to change.
            if b.kernel.regions[body].params.contains(&last) {
                continue;
            }
            renames.add(first, param);
            b.kernel.regions[body].yields[place] = last;
            init[place] = negated(b, init[place]);
            let carried = b.kernel.new_result(inst, place, b.ty(param));
            moved.push((std::mem::replace(&mut results[place], carried), carried));
        }
        b.kernel.insts[inst].op = Op::For { count, init, body };
        b.kernel.set_results(inst, results);
        renames.apply_within(b.kernel, inst);
        b.append(inst);
        for (result, carried) in moved {
            let zero = zeros_like(b, carried);
            define(b, result, Op::Binary(Sub, zero, carried));
        }
    });
}
