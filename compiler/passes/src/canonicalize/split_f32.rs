//! Runs `f32` dots on `bf16` matrix instructions, with `f32`'s accuracy.
//!
//! Three `bf16` numbers add up to an `f32` exactly. Of the nine products of two operands' pieces, six reach `f32`'s last
//! bit. The matrix units truncate their sums, so each dot is summed from zero, the smallest terms first, and is added to
//! its accumulator by ordinary arithmetic.

use crate::Gpu;
use crate::analysis::outline::narrower_numbers;
use crate::edit::rebuild_all;
use tilewright_ir::BinaryOp::{Add, And, Sub};
use tilewright_ir::{Builder, CompareOp, Elem, Kernel, Op, Type, UnaryOp, Value};

/// The pieces of `a` and of `b` that each small term takes, where 0 is the largest.
const SMALL_TERMS: [[usize; 2]; 5] = [[2, 0], [0, 2], [1, 1], [1, 0], [0, 1]];

/// Rewrites each dot for which `fits` accepts the type of its first operand and the shape of its result. Says whether
/// there was one. A dot of TF32 numbers stays whole where the target has an instruction for those.
pub fn split_f32_dots(kernel: &mut Kernel, gpu: &Gpu, fits: &dyn Fn(&Type, &[u32]) -> bool) -> bool {
    let mut is_changed = false;
    rebuild_all(kernel, kernel.body, |builder, inst| {
        if let Op::Dot { a, b, acc } = builder.kernel.insts[inst].op
            && builder.ty(a).elem == Elem::F32
            && narrower_numbers(builder.kernel, [a, b]).is_none_or(|numbers| gpu.instruction(numbers).is_none())
            && fits(&builder.ty(a).with_elem(Elem::Bf16), &builder.ty(acc).shape)
        {
            let (ty, [a, b]) = (builder.ty(acc), [a, b].map(|operand| pieces(builder, operand)));
            let dot = |builder: &mut Builder, acc, [i, j]: [usize; 2]| {
                builder.value(Op::Dot { a: a[i], b: b[j], acc }, ty.clone())
            };
            let zero = builder.splat(0f32, &ty.shape);
            let small = SMALL_TERMS.into_iter().fold(zero, |sum, term| dot(builder, sum, term));
            // An infinity has NaNs for its smaller pieces, and the largest term alone is then right.
            let (size, infinity) = (builder.unary(UnaryOp::Abs, small), builder.splat(f32::INFINITY, &ty.shape));
            let is_finite = builder.compare(CompareOp::Lt, size, infinity);
            let small = builder.select(is_finite, small, zero);
            builder.kernel.insts[inst].op = Op::Binary(Add, acc, dot(builder, small, [0, 0]));
            is_changed = true;
        }
        builder.append(inst);
    });
    is_changed
}

/// The largest first. They are truncated, since the largest finite numbers would round to infinity.
fn pieces(b: &mut Builder, value: Value) -> [Value; 3] {
    let ty = b.ty(value);
    let truncated = |b: &mut Builder, value| {
        let bits = b.value(Op::Bitcast(value), ty.with_elem(Elem::I32));
        let kept = b.binary_const(And, bits, -1 << 16);
        b.value(Op::Bitcast(kept), ty.clone())
    };
    let high = truncated(b, value);
    let rest = b.binary(Sub, value, high);
    let middle = truncated(b, rest);
    let low = b.binary(Sub, rest, middle);
    // A NaN may have all of its payload in the low half.
    let is_number = b.compare(CompareOp::Eq, value, value);
    [b.select(is_number, high, value), middle, low].map(|piece| b.cast(piece, Elem::Bf16))
}
