//! Every elementwise operation on awkward values, in whole vectors, in a tail and as scalars.

use super::harness::{Case, exactly, load, processors};
use tilewright_ir::{BinaryOp, Builder, CompareOp, Dim, Elem, Index, Kernel, Op, Scalar, TensorData, Type, UnaryOp};
use tilewright_ir::{Value, View};
use tilewright_passes::Schedule;

/// The values at which operations change their behaviour.
fn edges(elem: Elem) -> Vec<Scalar> {
    let ints = [0, 1, 2, 3, 7, 31, 32, 33, 255, 256, 65_519, 65_520, (1 << 24) + 1, i32::MAX, i32::MIN];
    let small = [0.0, 1e-45, 1e-40, f32::MIN_POSITIVE, 2.98e-8, 2.99e-8, 6.1e-5, 0.499_999_97, 0.5, 1.0, 1.5, 2.5];
    let large = [126.0, 127.9, 128.0, 65_519.9, 65_520.0, 8_388_607.5, 2_147_483_520.0, 2_147_483_648.0, f32::MAX];
    let floats = small.into_iter().chain(large).chain([f32::INFINITY, f32::NAN]);
    match elem {
        Elem::I32 => ints.into_iter().flat_map(|x| [x, x.wrapping_neg()]).map(Scalar::from).collect(),
        Elem::I64 => {
            let longs = ints.into_iter().map(i64::from).chain([63, 64, 1 << 32, (1 << 40) + 1, i64::MAX, i64::MIN]);
            longs.flat_map(|x| [x, x.wrapping_neg()]).map(Scalar::from).collect()
        }
        _ => floats.flat_map(|x| [x, -x]).map(Scalar::from).collect(),
    }
}

/// Every value of a narrow type. Of a wide one, its edges and a spread that has the ties of both 16-bit floats.
fn samples(elem: Elem) -> Vec<Scalar> {
    let of = |bits: u32| Scalar { elem, bits: bits.into() };
    if elem.bytes() < 4 {
        return (0..1 << (8 * elem.bytes())).map(of).collect();
    }
    let spread = (0..1u32 << 13).map(|i| i.wrapping_mul(0x9e37_79b9));
    let ties = spread.flat_map(|bits| [bits, bits & !0xffff | 0x8000, bits & !0x1fff | 0x1000]);
    edges(elem).into_iter().chain([of(0x7f80_0001), of(u32::MAX)]).chain(ties.map(of)).collect()
}

fn pairs(elem: Elem) -> Vec<Vec<Scalar>> {
    let edges = edges(elem);
    let (left, right) = edges.iter().flat_map(|&x| edges.iter().map(move |&y| (x, y))).unzip();
    vec![left, right]
}

/// Checks a kernel that stores each result of `apply`. A tile takes 19 elements as vectors, and one as a scalar.
fn check(
    mut tensors: Vec<Vec<Scalar>>,
    close: fn(f32, f32) -> bool,
    apply: impl Fn(&mut Builder, &[Value]) -> Vec<Value>,
) {
    let (mut kernel, len) = (Kernel::new("elementwise"), tensors[0].len() as u32);
    let declare = |kernel: &mut Kernel, elem, mutable| {
        let name = format!("t{}", kernel.tensors.len());
        kernel.tensors.push(TensorData::dense(name, elem, vec![Dim::Static(len)], mutable))
    };
    let inputs: Vec<_> = tensors.iter().map(|input| declare(&mut kernel, input[0].elem, false)).collect();
    let top = kernel.body;
    let mut b = Builder::new(&mut kernel, top);
    let counts = vec![b.constant(len.div_ceil(20).cast_signed())];
    let body = b.nest(&[Type::scalar(Elem::I32)], |b, tile| {
        let start = b.binary_const(BinaryOp::Mul, tile[0], 20);
        let last = b.binary_const(BinaryOp::Add, start, 19);
        for index in [Index::Span { start, len: 19, end: None }, Index::At(last)] {
            let operands: Vec<_> = inputs.iter().map(|&tensor| b.load(View::new(tensor, vec![index]))).collect();
            for result in apply(b, &operands) {
                let result = if b.ty(result).elem == Elem::Bool { b.cast(result, Elem::U8) } else { result };
                let elem = b.ty(result).elem;
                let tensor = declare(b.kernel, elem, true);
                tensors.push(vec![Scalar::zero(elem); len as usize]);
                b.effect(Op::Store(View::new(tensor, vec![index]), result));
            }
        }
        Vec::new()
    });
    b.effect(Op::Tiles { counts, body });
    let case = Case { kernel, tensors, args: Vec::new() };
    for processor in processors() {
        case.check(&load(&case.kernel, &processor, &Schedule::default()), &processor.model, close);
    }
}

#[test]
fn casts_are_exact() {
    for from in Elem::ALL.into_iter().filter(|&elem| elem != Elem::Bool) {
        check(vec![samples(from)], exactly, |b, x| Elem::ALL.map(|to| b.cast(x[0], to)).to_vec());
    }
}

#[test]
fn integer_arithmetic_is_exact_and_never_traps() {
    use BinaryOp::{Add, And, Div, Max, Min, Mul, Or, Rem, Shl, Shr, Sub, Xor};
    for elem in [Elem::I32, Elem::I64] {
        check(pairs(elem), exactly, |b, x| {
            let binary = [Add, Sub, Mul, Div, Rem, Min, Max, And, Or, Xor, Shl, Shr].map(|op| b.binary(op, x[0], x[1]));
            [&binary[..], &[UnaryOp::Neg, UnaryOp::Abs].map(|op| b.unary(op, x[0]))].concat()
        });
    }
}

#[test]
fn comparisons_are_exact() {
    use CompareOp::{Eq, Le, Lt, Ne};
    for elem in [Elem::I32, Elem::I64, Elem::F32] {
        check(pairs(elem), exactly, |b, x| [Eq, Ne, Lt, Le].map(|op| b.compare(op, x[0], x[1])).to_vec());
    }
}

#[test]
fn float_arithmetic_is_exact() {
    use BinaryOp::{Add, Div, Max, Min, Mul, Sub};
    use UnaryOp::{Abs, Floor, Neg, Round, Rsqrt, Sqrt, Tf32};
    check(pairs(Elem::F32), exactly, |b, x| [Add, Sub, Mul, Div].map(|op| b.binary(op, x[0], x[1])).to_vec());
    // The minimum or maximum of +0 and -0 may be either.
    check(pairs(Elem::F32), |got, wanted| got == wanted, |b, x| [Min, Max].map(|op| b.binary(op, x[0], x[1])).to_vec());
    let unary = [Neg, Abs, Floor, Round, Sqrt, Rsqrt, Tf32];
    check(vec![samples(Elem::F32)], exactly, |b, x| unary.map(|op| b.unary(op, x[0])).to_vec());
}

#[test]
fn exp2_and_log2_are_within_three_units_in_the_last_place() {
    let close = |got: f32, wanted: f32| {
        let near = wanted.is_finite() && got.to_bits().abs_diff(wanted.to_bits()) <= 3;
        near || wanted.is_subnormal() && got == 0.0
    };
    let dense = (-20_000..20_000).flat_map(|i| [i as f32 / 149.0, 1.0 + i as f32 / 3e4]).map(Scalar::from);
    let inputs = samples(Elem::F32).into_iter().chain(dense).collect();
    check(vec![inputs], close, |b, x| [UnaryOp::Exp2, UnaryOp::Log2].map(|op| b.unary(op, x[0])).to_vec());
}
