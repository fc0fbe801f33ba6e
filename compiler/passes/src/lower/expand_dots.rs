//! Turns each dot that no matrix instruction fits into multiplications and a sum.
//!
//! ```text
//! dot(a[M, K], b[K, N], c)  =>  c + sum(f32(a)[M, 1, K] * f32(b.T)[1, N, K], axis 2)
//! ```

use crate::edit::rebuild_all;
use crate::plan::KernelPlan;
use rustc_hash::FxHashSet;
use tilewright_ir::{BinaryOp, Kernel, Op, ReduceOp};

pub fn expand_dots(kernel: &mut Kernel, plan: &KernelPlan) {
    let plain: FxHashSet<_> = plan.dots.iter().filter(|dot| dot.tiling.is_err()).map(|dot| dot.inst).collect();
    rebuild_all(kernel, kernel.body, |builder, inst| {
        if let Op::Dot { a, b, acc } = builder.kernel.insts[inst].op
            && plain.contains(&inst)
        {
            let shape = [&builder.ty(acc).shape[..], &[builder.ty(a).shape[1]]].concat();
            let b = builder.transpose(b, &[1, 0]);
            let [a, b] = [(a, [0, 2]), (b, [1, 2])].map(|(operand, axes)| {
                let wide = builder.cast(operand, builder.ty(acc).elem);
                builder.broadcast(wide, &axes, &shape)
            });
            let products = builder.binary(BinaryOp::Mul, a, b);
            let sums = builder.reduce(ReduceOp::Sum, products, 2);
            builder.kernel.insts[inst].op = Op::Binary(BinaryOp::Add, acc, sums);
        }
        builder.append(inst);
    });
}
