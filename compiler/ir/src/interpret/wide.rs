//! The instructions that take or give `i64`s. Each element of such a tile is two words, the low one first.

use super::compute::{rearrange, running, split};
use crate::{BinaryOp, Elem, Kernel, Op, Scalar, Type, Value};

pub(super) fn is_wide(kernel: &Kernel, op: &Op, ty: &Type) -> bool {
    ty.elem == Elem::I64 || matches!(*op, Op::Cast(a) | Op::Compare(_, a, _) if kernel.ty(a).elem == Elem::I64)
}

pub(super) fn scalars(elem: Elem, words: &[u32]) -> Vec<Scalar> {
    let bits = |words: &[u32]| words.iter().rev().fold(0, |bits, &word| bits << 32 | u64::from(word));
    words.chunks(elem.bytes().div_ceil(4) as usize).map(|words| Scalar { elem, bits: bits(words) }).collect()
}

pub(super) fn words(scalars: impl IntoIterator<Item = Scalar>) -> Vec<u32> {
    let each = |it: Scalar| [it.word(), (it.bits >> 32) as u32].into_iter().take(it.elem.bytes().div_ceil(4) as usize);
    scalars.into_iter().flat_map(each).collect()
}

/// As [`compute`](super::compute::compute).
pub(super) fn compute<'v>(kernel: &Kernel, op: &Op, ty: &Type, bits: impl Fn(Value) -> &'v [u32]) -> Option<Vec<u32>> {
    let each = |value: Value| scalars(kernel.ty(value).elem, bits(value)).into_iter();
    Some(match *op {
        Op::Unary(op, a) => words(each(a).map(|x| x.unary(op))),
        Op::Binary(op, a, b) => words(each(a).zip(each(b)).map(|(a, b)| a.binary(op, b))),
        Op::Compare(op, a, b) => words(each(a).zip(each(b)).map(|(a, b)| a.compare(op, b))),
        Op::Select(condition, a, b) => {
            words(each(condition).zip(each(a).zip(each(b))).map(|(c, (a, b))| if c.to_bool() { a } else { b }))
        }
        Op::Cast(a) => words(each(a).map(|x| x.cast(ty.elem))),
        Op::Broadcast { value, ref axes } | Op::Transpose { value, ref axes } => {
            words(rearrange(each(value).as_slice(), &kernel.ty(value).shape, axes, &ty.shape))
        }
        Op::Reduce { op, value, axis } => {
            let (length, inner) = split(&kernel.ty(value).shape, axis);
            let running = running(op.binary(), each(value).collect(), length, inner);
            words(running.chunks_exact(length * inner).flat_map(|all| &all[(length - 1) * inner..]).copied())
        }
        Op::Scan { value, axis } => {
            let (length, inner) = split(&ty.shape, axis);
            words(running(BinaryOp::Add, each(value).collect(), length, inner))
        }
        _ => return None,
    })
}
