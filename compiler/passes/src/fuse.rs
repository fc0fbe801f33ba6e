//! Fuses an addition with the product that only it uses.
//!
//! ```text
//! c + dot(a, b, 0)  =>  dot(a, b, c)
//! c + a * b         =>  fma(a, b, c)
//! ```
//!
//! This is the one place where rounding changes, so every back end and the interpreter of scheduled kernels agree on
//! where it does.

use crate::dead_code::remove_dead_code;
use crate::edit::{rebuild, uses};
use rustc_hash::FxHashSet;
use tilewright_ir::{BinaryOp, Elem, Kernel, Op, Scalar, UnaryOp, Value};

pub fn fuse_products(kernel: &mut Kernel) {
    let uses = uses(kernel, kernel.body);
    for region in kernel.nested_regions(kernel.body) {
        // A product from an outer region stays there: fusing would repeat it in the loop.
        let mut fusable = FxHashSet::<Value>::default();
        rebuild(kernel, region, |b, inst| {
            let data = b.kernel.insts[inst].clone();
            fusable.extend(data.results.iter().filter(|&&result| uses[result].len() == 1));
            if let Op::Binary(op @ (BinaryOp::Add | BinaryOp::Sub), x, y) = data.op
                && b.kernel.ty(x).elem == Elem::F32
            {
                let source = |value: Value| b.kernel.op_of(value).filter(|_| fusable.contains(&value)).cloned();
                let from_zero = |acc| b.kernel.constant(acc) == Some(Scalar::zero(Elem::F32));
                b.kernel.insts[inst].op = match (op, source(x), source(y)) {
                    (BinaryOp::Add, _, Some(Op::Dot { a, b, acc })) if from_zero(acc) => Op::Dot { a, b, acc: x },
                    (BinaryOp::Add, Some(Op::Dot { a, b, acc }), _) if from_zero(acc) => Op::Dot { a, b, acc: y },
                    (BinaryOp::Add, Some(Op::Binary(BinaryOp::Mul, p, q)), _) => Op::Fma(p, q, y),
                    (BinaryOp::Add, _, Some(Op::Binary(BinaryOp::Mul, p, q))) => Op::Fma(p, q, x),
                    (_, Some(Op::Binary(BinaryOp::Mul, p, q)), _) => Op::Fma(p, q, b.unary(UnaryOp::Neg, y)),
                    (_, _, Some(Op::Binary(BinaryOp::Mul, p, q))) => Op::Fma(b.unary(UnaryOp::Neg, p), q, x),
                    _ => data.op,
                };
            }
            b.append(inst);
        });
    }
    remove_dead_code(kernel, kernel.body, Op::has_effect);
}
