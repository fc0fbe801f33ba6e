//! The instructions whose result depends on their operands alone. A tile is its elements' bits in row-major order.

use super::dot::{Rows, dot};
use super::wide;
use crate::{BinaryOp, Elem, Kernel, Op, Scalar, Type, Value};

/// The result of `UDiv` and `URem` if the operands' signs are not as a pass assumed. This is not a fault by itself,
/// because the instruction may have been hoisted out of a loop that does not run.
const UNDEFINED: u32 = 0xbad0_bad0;

/// The result of `op`, of type `ty`; `None` if it is not such an instruction.
pub(super) fn compute<'v>(kernel: &Kernel, op: &Op, ty: &Type, bits: impl Fn(Value) -> &'v [u32]) -> Option<Vec<u32>> {
    if wide::is_wide(kernel, op, ty) {
        return wide::compute(kernel, op, ty, bits);
    }
    let each = |value: Value| {
        let elem = kernel.ty(value).elem;
        bits(value).iter().map(move |&bits| Scalar { elem, bits: bits.into() })
    };
    let triples = |a, b, c| bits(a).iter().zip(bits(b)).zip(bits(c)).map(|((&a, &b), &c)| [a, b, c]);
    Some(match *op {
        Op::Iota => (0..ty.shape[0]).collect(),
        Op::Unary(op, value) => each(value).map(|x| x.unary(op).word()).collect(),
        // The commonest cases have their own arms, so that their loops are vectorised.
        Op::Binary(BinaryOp::Add, a, b) if ty.elem == Elem::F32 => floats(BinaryOp::Add, bits(a), bits(b)),
        Op::Binary(BinaryOp::Mul, a, b) if ty.elem == Elem::F32 => floats(BinaryOp::Mul, bits(a), bits(b)),
        Op::Binary(op, a, b) => each(a).zip(each(b)).map(|(a, b)| binary(op, a, b)).collect(),
        Op::Compare(op, a, b) => each(a).zip(each(b)).map(|(a, b)| a.compare(op, b).word()).collect(),
        Op::Fma(a, b, c) => {
            triples(a, b, c).map(|bits| bits.map(f32::from_bits)).map(|[a, b, c]| a.mul_add(b, c).to_bits()).collect()
        }
        Op::Select(condition, a, b) => triples(condition, a, b).map(|[c, a, b]| if c != 0 { a } else { b }).collect(),
        Op::Cast(value) => each(value).map(|x| x.cast(ty.elem).word()).collect(),
        Op::Halve(value) => each(value).map(|x| x.halve().word()).collect(),
        Op::Broadcast { value, ref axes } | Op::Transpose { value, ref axes } => {
            rearrange(bits(value), &kernel.ty(value).shape, axes, &ty.shape)
        }
        Op::Reduce { op, value, axis } => {
            let (length, inner) = split(&kernel.ty(value).shape, axis);
            let running = running(op.binary(), each(value).collect(), length, inner);
            running
                .chunks_exact(length * inner)
                .flat_map(|all| &all[(length - 1) * inner..])
                .map(|x| x.word())
                .collect()
        }
        Op::Scan { value, axis } => {
            let (length, inner) = split(&ty.shape, axis);
            running(BinaryOp::Add, each(value).collect(), length, inner).iter().map(|x| x.word()).collect()
        }
        Op::Dot { a, b, acc } => {
            let rows =
                |value, transposed| Rows::new(bits(value), kernel.ty(value).elem, &kernel.ty(value).shape, transposed);
            dot(&rows(a, false), &rows(b, true), bits(acc))
        }
        Op::Dequantize { codes, scales, zeros: Some(zeros) } => {
            let group = (ty.elements() / kernel.ty(scales).elements()) as usize;
            let groups = each(scales).zip(each(zeros)).flat_map(|pair| std::iter::repeat_n(pair, group));
            let codes = each(codes).flat_map(|byte| [byte.word() & 15, byte.word() >> 4]);
            let weight =
                |(code, (scale, zero)): (u32, (Scalar, Scalar))| (code as f32 - zero.to_f32()) * scale.to_f32();
            codes.zip(groups).map(|parts| Scalar::from(weight(parts)).cast(ty.elem).word()).collect()
        }
        Op::Dequantize { codes, scales, zeros: None } => {
            let [codes, scales] = [codes, scales].map(|value| (bits(value), kernel.ty(value).elem));
            decode(codes, scales, ty)
        }
        _ => return None,
    })
}

/// A `Dequantize` with no zero points, whose result is `ty`.
pub(super) fn decode(codes: (&[u32], Elem), scales: (&[u32], Elem), ty: &Type) -> Vec<u32> {
    let group = ty.elements() as usize / scales.0.len();
    let [codes, scales] =
        [codes, scales].map(|(bits, elem)| bits.iter().map(move |&it| Scalar { elem, bits: it.into() }));
    let scales = scales.flat_map(|scale| std::iter::repeat_n(scale.decode_scale(), group));
    let numbers = codes.flat_map(Scalar::decode).zip(scales);
    numbers.map(|(number, scale)| Scalar::from(number * scale).cast(ty.elem).word()).collect()
}

#[inline]
pub(super) fn binary(op: BinaryOp, a: Scalar, b: Scalar) -> u32 {
    match op {
        BinaryOp::UDiv | BinaryOp::URem if a.to_i32() < 0 || b.to_i32() <= 0 => UNDEFINED,
        _ => a.binary(op, b).word(),
    }
}

#[inline(always)]
fn floats(op: BinaryOp, a: &[u32], b: &[u32]) -> Vec<u32> {
    let (float, mut result) = (|bits| Scalar::from(f32::from_bits(bits)), a.to_vec());
    for (a, &b) in result.iter_mut().zip(b) {
        *a = float(*a).binary(op, float(b)).word();
    }
    result
}

/// The length of an axis, and the distance between its elements.
pub(super) fn split(shape: &[u32], axis: usize) -> (usize, usize) {
    (shape[axis] as usize, shape[axis + 1..].iter().product::<u32>() as usize)
}

/// Combines each element with all before it along an axis.
pub(super) fn running(op: BinaryOp, mut values: Vec<Scalar>, length: usize, inner: usize) -> Vec<Scalar> {
    for slab in values.chunks_exact_mut(length * inner) {
        for i in inner..slab.len() {
            slab[i] = slab[i - inner].binary(op, slab[i]);
        }
    }
    values
}

/// A tile of shape `to` whose axis `axes[i]` runs along axis `i` of `bits`, and which repeats along the others.
pub(super) fn rearrange<T: Copy>(bits: &[T], from: &[u32], axes: &[usize], to: &[u32]) -> Vec<T> {
    let mut steps = vec![0; to.len()];
    for (axis, &target) in axes.iter().enumerate().filter(|&(axis, _)| from[axis] > 1) {
        steps[target] = split(from, axis).1;
    }
    let mut axes = to.iter().map(|&size| size as usize).zip(steps);
    let (width, step) = axes.next_back().unwrap_or((1, 0));
    let starts = axes.fold(vec![0], |starts, (size, step)| {
        starts.iter().flat_map(|start| (0..size).map(move |i| start + i * step)).collect()
    });
    let mut result = Vec::with_capacity(starts.len() * width);
    for start in starts {
        match step {
            0 => result.resize(result.len() + width, bits[start]),
            1 => result.extend_from_slice(&bits[start..][..width]),
            _ => result.extend((0..width).map(|i| bits[start + i * step])),
        }
    }
    result
}
