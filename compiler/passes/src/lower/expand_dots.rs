//! Turns each dot that no matrix instruction fits into multiplications and a sum, if it is small enough for that.
//!
//! ```text
//! dot(a[M, K], b[K, N], c)  =>  c + sum(f32(a)[M, 1, K] * f32(b.T)[1, N, K], axis 2)
//! ```
//!
//! Afterwards [`dot_tiling`] succeeds for every dot.

use crate::Refusal;
use crate::context::Context;
use crate::edit::rebuild_all;
use crate::plan::tiling::dot_tiling;
use tilewright_ir::{BinaryOp, Elem, Kernel, Op, ReduceOp};

/// The most products that one thread takes on.
const MAX_PRODUCTS: u64 = 128;

pub fn expand_dots(kernel: &mut Kernel, cx: Context) -> Result<(), Refusal> {
    let mut outcome = Ok(());
    rebuild_all(kernel, kernel.body, |builder, inst| {
        if let Op::Dot { a, b, acc } = builder.kernel.insts[inst].op
            && let Err(why) = dot_tiling(builder.kernel, cx, [a, b], acc)
        {
            let shape = [&builder.ty(acc).shape[..], &[builder.ty(a).shape[1]]].concat();
            let most = MAX_PRODUCTS * u64::from(cx.schedule.warps * cx.gpu.lanes);
            let products: u64 = shape.iter().copied().map(u64::from).product();
            if products > most && outcome.is_ok() {
                let reason = format!(
                    "cannot multiply {} by {}: {why}, and without it {} warps take at most {most} products, not \
                     {products}",
                    builder.ty(a),
                    builder.ty(b),
                    cx.schedule.warps
                );
                outcome = Err(Refusal::at(builder.line, reason));
            }
            let b = builder.transpose(b, &[1, 0]);
            let [a, b] = [(a, [0, 2]), (b, [1, 2])].map(|(operand, axes)| {
                let wide = builder.cast(operand, Elem::F32);
                builder.broadcast(wide, &axes, &shape)
            });
            let products = builder.binary(BinaryOp::Mul, a, b);
            let sums = builder.reduce(ReduceOp::Sum, products, 2);
            builder.kernel.insts[inst].op = Op::Binary(BinaryOp::Add, acc, sums);
        }
        builder.append(inst);
    });
    outcome
}
