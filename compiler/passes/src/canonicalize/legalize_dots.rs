//! Gives each FP8 dot operands that the target's matrix instructions take. Both ways are exact.
//!
//! ```text
//! dot(a, b, 0) * scale + acc  =>  dot(halve(a), halve(b), 0) * (4 * scale) + acc     with e4m3fnuz instructions
//! dot(a, b, acc)              =>  dot(bf16(a), bf16(b), acc)                         with none for the type
//! ```
//!
//! A conversion goes straight after what gives its operand, so that a load can be converted as it is staged.

use crate::Gpu;
use crate::analysis::order::Order;
use crate::analysis::outline::scaling_of;
use crate::canonicalize::simplify::simplify;
use crate::edit::{rebuild_all, uses};
use rustc_hash::{FxHashMap, FxHashSet};
use tilewright_ir::{BinaryOp, Builder, Elem, Kernel, Op, Value};

/// The type in which a target multiplies operands of type `elem`.
pub fn multiplied_as(gpu: &Gpu, elem: Elem) -> Elem {
    match elem {
        _ if gpu.instruction(elem).is_some() => elem,
        Elem::E4m3 if gpu.instruction(Elem::E4m3Fnuz).is_some() => Elem::E4m3Fnuz,
        Elem::E4m3 | Elem::E4m3Fnuz | Elem::E5m2 => Elem::Bf16,
        _ => elem,
    }
}

pub fn legalize_dots(kernel: &mut Kernel, gpu: &Gpu) {
    for elem in [Elem::E4m3, Elem::E4m3Fnuz, Elem::E5m2] {
        match multiplied_as(gpu, elem) {
            same if same == elem => {}
            Elem::Bf16 => widen_dots(kernel, elem),
            _ => halve_dots(kernel),
        }
    }
}

/// Makes every dot of `elem`s one of `bf16`s.
pub fn widen_dots(kernel: &mut Kernel, elem: Elem) {
    if convert_operands(kernel, elem, Elem::Bf16, Op::Cast) {
        simplify(kernel);
    }
}

/// Makes every dot of `i8`s one of `bf16`s, for the CPU. That is exact too.
pub fn widen_integer_dots(kernel: &mut Kernel) {
    rebuild_all(kernel, kernel.body, |b, inst| {
        if let (Op::Dot { a, b: other, acc }, true) =
            (b.kernel.insts[inst].op.clone(), is_dot_of(b.kernel, inst, Elem::I8))
        {
            let ([a, other], ty) = ([a, other].map(|it| b.cast(it, Elem::Bf16)), b.ty(acc).with_elem(Elem::F32));
            let zero = b.splat(0f32, &ty.shape);
            let sums = b.value(Op::Dot { a, b: other, acc: zero }, ty);
            b.kernel.insts[inst].op = Op::Binary(BinaryOp::Add, acc, b.cast(sums, Elem::I32));
        }
        b.append(inst);
    });
}

fn halve_dots(kernel: &mut Kernel) {
    let (order, uses) = (Order::of(kernel), uses(kernel, kernel.body));
    let (mut scaled, mut plain) = (FxHashMap::default(), FxHashSet::default());
    for &inst in order.insts.iter().filter(|&&inst| is_dot_of(kernel, inst, Elem::E4m3)) {
        match scaling_of(kernel, &order, &uses, inst) {
            Some(found) => drop(scaled.insert(found.user, (kernel.insts[inst].results[0], found))),
            None => drop(plain.insert(inst)),
        }
    }
    if !convert_operands(kernel, Elem::E4m3, Elem::E4m3Fnuz, Op::Halve) {
        return;
    }
    rebuild_all(kernel, kernel.body, |b, inst| {
        if let Some((product, found)) = scaled.get(&inst) {
            b.kernel.insts[inst].op = Op::Fma(*product, b.binary_const(BinaryOp::Mul, found.scale, 4f32), found.acc);
        } else if let (Op::Dot { a, b: other, acc }, true) = (b.kernel.insts[inst].op.clone(), plain.contains(&inst)) {
            let ty = b.ty(acc);
            let (zero, four) = (b.splat(0f32, &ty.shape), b.splat(4f32, &ty.shape));
            b.kernel.insts[inst].op = Op::Fma(b.value(Op::Dot { a, b: other, acc: zero }, ty), four, acc);
        }
        b.append(inst);
    });
    simplify(kernel);
}

fn is_dot_of(kernel: &Kernel, inst: tilewright_ir::Inst, elem: Elem) -> bool {
    matches!(kernel.insts[inst].op, Op::Dot { a, .. } if kernel.ty(a).elem == elem)
}

/// Says whether there were any dots of `from`s.
fn convert_operands(kernel: &mut Kernel, from: Elem, to: Elem, conversion: fn(Value) -> Op) -> bool {
    let dots: Vec<_> = kernel.walk(kernel.body).into_iter().filter(|&inst| is_dot_of(kernel, inst, from)).collect();
    let source = |kernel: &Kernel, operand| match kernel.op_of(operand) {
        Some(&Op::Transpose { value, .. }) => value,
        _ => operand,
    };
    let operands = dots.iter().flat_map(|&dot| kernel.insts[dot].op.operands().into_iter().take(2));
    let loaded: FxHashSet<_> = operands.map(|operand| source(kernel, operand)).collect();
    let convert = |b: &mut Builder, value| b.value(conversion(value), b.ty(value).with_elem(to));
    let mut converted = FxHashMap::default();
    // A region's own instructions come before those of the regions in it, so a load is met before its dots.
    rebuild_all(kernel, kernel.body, |b, inst| {
        if let (Op::Dot { a, b: other, acc }, true) = (b.kernel.insts[inst].op.clone(), dots.contains(&inst)) {
            let [a, other] = [a, other].map(|operand| {
                let source = source(b.kernel, operand);
                let value = converted.get(&source).copied().unwrap_or_else(|| convert(b, source));
                if source == operand { value } else { b.transpose(value, &[1, 0]) }
            });
            b.kernel.insts[inst].op = Op::Dot { a, b: other, acc };
        }
        b.append(inst);
        if let (Op::Load(_), &[tile]) = (&b.kernel.insts[inst].op, &b.kernel.insts[inst].results[..])
            && loaded.contains(&tile)
        {
            converted.insert(tile, convert(b, tile));
        }
    });
    !dots.is_empty()
}
