//! The types and shapes of one instruction's operands, regions and results.

use super::shared;
use crate::fault::{Checked, require};
use crate::{Elem, Index, InstData, Kernel, Op, Operand, Region, Shape, TmemOp, Type, UnaryOp, Value, View};

const INT: Type = Type::scalar(Elem::I32);

pub(super) fn check(kernel: &Kernel, inst: &InstData) -> Checked {
    let found = types_of(kernel, &inst.results);
    let expected = results(kernel, &inst.op, found.first())?;
    require!(found == expected, "its results should be ({})", names(&expected));
    Ok(())
}

fn types_of(kernel: &Kernel, values: &[Value]) -> Vec<Type> {
    values.iter().map(|&value| kernel.ty(value).clone()).collect()
}

fn names(types: &[Type]) -> String {
    types.iter().map(Type::to_string).collect::<Vec<_>>().join(", ")
}

pub(super) fn expect(kernel: &Kernel, value: Value, ty: &Type) -> Checked {
    require!(kernel.ty(value) == ty, "an operand is {} where {ty} is needed", kernel.ty(value));
    Ok(())
}

fn number(ty: &Type) -> Checked<Type> {
    require!(matches!(ty.elem, Elem::I32 | Elem::I64 | Elem::F32), "there is no such arithmetic on {}", ty.elem);
    Ok(ty.clone())
}

pub(super) fn matrix(ty: &Type) -> Checked<[u32; 2]> {
    ty.shape.as_slice().try_into().map_err(|_| format!("an operand is {ty} where a matrix is needed"))
}

fn signature(kernel: &Kernel, region: Region, params: &[Type], yields: &[Type]) -> Checked {
    let region = &kernel.regions[region];
    require!(types_of(kernel, &region.params) == params, "its region should take ({})", names(params));
    let found = types_of(kernel, &region.yields);
    require!(found == yields, "its region yields ({}) instead of ({})", names(&found), names(yields));
    Ok(())
}

/// The type of the tile that a valid view stands for.
pub(super) fn view(kernel: &Kernel, view: &View) -> Checked<Type> {
    let tensor = kernel.tensors.get(view.tensor).ok_or("the kernel has no such tensor")?;
    require!(view.index.len() == tensor.dims.len(), "`{}` has {} axes", tensor.name, tensor.dims.len());
    for index in &view.index {
        match *index {
            Index::At(value) => expect(kernel, value, &INT)?,
            Index::Span { start, end, .. } => {
                end.into_iter().chain([start]).try_for_each(|v| expect(kernel, v, &INT))?
            }
            Index::Gather(value) => expect(kernel, value, &kernel.ty(value).with_elem(Elem::I32))?,
        }
    }
    let gathered = |index: &Index| if let Index::Gather(it) = index { Some(kernel.ty(*it)) } else { None };
    let shapes: Vec<_> = view.index.iter().filter(|_| view.is_paired).filter_map(gathered).collect();
    require!(shapes.windows(2).all(|pair| pair[0] == pair[1]), "its paired indices have several shapes");
    view.only_if.map_or(Ok(()), |condition| expect(kernel, condition, &Type::scalar(Elem::Bool)))?;
    Ok(kernel.view_type(view))
}

pub(super) fn write(kernel: &Kernel, to: &View, value: Value) -> Checked<Type> {
    let ty = view(kernel, to)?;
    require!(kernel.tensors[to.tensor].mutable, "`{}` is not mutable", kernel.tensors[to.tensor].name);
    expect(kernel, value, &ty)?;
    Ok(ty)
}

/// Checks the product of `a[M, K]` and `b[N, K]`, and gives its type.
pub(super) fn product(kernel: &Kernel, a: &Type, b: &Type, acc: Value) -> Checked<Type> {
    let ([m, k], [n, depth]) = (matrix(a)?, matrix(b)?);
    let is_integer = a.elem == Elem::I8 && k <= crate::MAX_INTEGER_DEPTH;
    require!(a.elem == b.elem && (a.elem.is_float() || is_integer), "there is no dot of {a} and {b}");
    require!(k == depth, "the operands are {k} and {depth} deep");
    let ty = Type::tile(a.elem.sums(), &[m, n]);
    expect(kernel, acc, &ty)?;
    Ok(ty)
}

/// The types that the results must have. Some operations leave part of that to the `declared` first result.
fn results(kernel: &Kernel, op: &Op, declared: Option<&Type>) -> Checked<Vec<Type>> {
    match *op {
        Op::Store(ref to, value) => write(kernel, to, value).map(|_| vec![]),
        Op::For { count, ref init, body } => {
            let carried = types_of(kernel, init);
            expect(kernel, count, &INT)?;
            signature(kernel, body, &[&[INT], carried.as_slice()].concat(), &carried)?;
            Ok(carried)
        }
        Op::If { condition, then, otherwise } => {
            let yields = types_of(kernel, &kernel.regions[then].yields);
            expect(kernel, condition, &Type::scalar(Elem::Bool))?;
            [then, otherwise].into_iter().try_for_each(|region| signature(kernel, region, &[], &yields))?;
            Ok(yields)
        }
        Op::Tiles { ref counts, body } => {
            counts.iter().try_for_each(|&count| expect(kernel, count, &INT))?;
            signature(kernel, body, &vec![INT; counts.len()], &[]).map(|()| vec![])
        }
        Op::Claim { first, stride, count, body } => {
            [first, stride, count].into_iter().try_for_each(|value| expect(kernel, value, &INT))?;
            signature(kernel, body, &[INT], &[]).map(|()| vec![])
        }
        Op::Partitions(ref partitions) => {
            partitions.iter().try_for_each(|partition| signature(kernel, partition.body, &[], &[]))?;
            shared::partitions(partitions).map(|()| vec![])
        }
        Op::CheckCount(condition) | Op::BreakIf(condition) => {
            expect(kernel, condition, &Type::scalar(Elem::Bool)).map(|()| vec![])
        }
        Op::Barrier | Op::AwaitPrevious | Op::LaunchDependents | Op::TakeTurn | Op::PassTurn => Ok(vec![]),
        Op::Stagger | Op::Unstagger | Op::Interleave => Ok(vec![]),
        Op::WorkspaceSum { ref values, slot, part, .. } => {
            [slot, part].into_iter().try_for_each(|value| expect(kernel, value, &INT))?;
            Ok([types_of(kernel, values), vec![Type::scalar(Elem::Bool)]].concat())
        }
        Op::Prefetch { ref from, .. } => view(kernel, from).map(|_| vec![]),
        Op::AwaitWriters(_) => Ok(vec![]),
        Op::AreSettled(_) => Ok(vec![Type::scalar(Elem::Bool)]),
        Op::StopsReserving { pipeline, .. } | Op::WasReserved(pipeline) => {
            shared::pipeline(kernel, pipeline).map(|()| vec![Type::scalar(Elem::Bool)])
        }
        Op::Acquire(pipeline) | Op::Reserve(pipeline) | Op::Wait(pipeline) => {
            shared::pipeline(kernel, pipeline).map(|()| vec![INT])
        }
        Op::Commit(pipeline) | Op::Release(pipeline) | Op::Peek(pipeline) | Op::PipelineBarrier { pipeline, .. } => {
            shared::pipeline(kernel, pipeline).map(|()| vec![])
        }
        Op::Copy { ref from, to, engine } => shared::copy(kernel, from, to, engine).map(|()| vec![]),
        Op::SharedStore { value, to } => shared::shared_store(kernel, value, to).map(|()| vec![]),
        Op::TmaStore { ref to, value, staging, .. } => shared::tma_store(kernel, to, value, staging).map(|()| vec![]),
        Op::Tmem(TmemOp::Mma { plan, .. }) => {
            require!(!plan.is_paired || kernel.cluster == 2, "a pair is a cluster of two");
            let operand = |slot| shared::operand(kernel, Operand::Shared { slot, transposed: false }).map(drop);
            op.slots_read().into_iter().try_for_each(operand).map(|()| vec![])
        }
        Op::Tmem(TmemOp::Allocate(count)) => {
            require!(count >= 32 && count.is_power_of_two(), "columns come in powers of two from 32 on");
            Ok(vec![])
        }
        Op::Tmem(TmemOp::Free | TmemOp::Store { .. }) => Ok(vec![]),
        Op::MmaWait { ref values, .. } | Op::ClusterSum(ref values) => Ok(types_of(kernel, values)),
        _ => Ok(vec![result(kernel, op, declared.ok_or("it should have a result")?)?]),
    }
}

fn result(kernel: &Kernel, op: &Op, declared: &Type) -> Checked<Type> {
    let ty = |value| kernel.ty(value).clone();
    let both = |a, b| expect(kernel, b, kernel.ty(a)).map(|()| ty(a));
    Ok(match *op {
        Op::Const(scalar) => {
            let bits = if scalar.elem == Elem::Bool { 1 } else { scalar.elem.bytes() * 8 };
            require!(scalar.bits.unbounded_shr(bits) == 0, "the constant has more bits than its type");
            Type::scalar(scalar.elem)
        }
        Op::Arg(arg) => Type::scalar(kernel.args.get(arg).ok_or("the kernel has no such argument")?.elem),
        Op::BlockId | Op::BlockCount => INT,
        Op::Iota => Type::tile(Elem::I32, &[declared.shape.first().copied().unwrap_or(1)]),
        Op::Unary(UnaryOp::Neg | UnaryOp::Abs, value) => number(&ty(value))?,
        Op::Unary(_, value) => expect(kernel, value, &ty(value).with_elem(Elem::F32)).map(|()| ty(value))?,
        Op::Binary(op, a, b) => {
            require!(op.accepts(ty(a).elem), "there is no such arithmetic on {}", ty(a).elem);
            both(a, b)?
        }
        Op::Fma(a, b, c) => {
            expect(kernel, c, &both(a, b)?.with_elem(Elem::F32))?;
            both(a, c)?
        }
        Op::Compare(_, a, b) => number(&both(a, b)?)?.with_elem(Elem::Bool),
        Op::Select(condition, a, b) => expect(kernel, condition, &ty(a).with_elem(Elem::Bool)).and(both(a, b))?,
        Op::Cast(value) => ty(value).with_elem(declared.elem),
        Op::Halve(value) => {
            expect(kernel, value, &ty(value).with_elem(Elem::E4m3))?;
            ty(value).with_elem(Elem::E4m3Fnuz)
        }
        Op::Bitcast(value) => {
            let (from, to) = (ty(value).elem, declared.elem);
            require!(
                from.bytes() == to.bytes() && ![from, to].contains(&Elem::Bool),
                "{from} has not the bits of {to}"
            );
            ty(value).with_elem(to)
        }
        Op::Broadcast { value, ref axes } => {
            let from = ty(value);
            require!(axes.len() == from.shape.len() && axes.is_sorted_by(|a, b| a < b), "the axes do not suit {from}");
            let fits =
                |(&axis, &size): (&usize, &u32)| declared.shape.get(axis).is_some_and(|&to| size == 1 || size == to);
            require!(axes.iter().zip(&from.shape).all(fits), "{from} does not broadcast to the result");
            declared.with_elem(from.elem)
        }
        Op::Transpose { value, ref axes } => {
            let from = ty(value);
            let source = |to: usize| from.shape.get(axes.iter().position(|&axis| axis == to)?).copied();
            let shape: Option<Shape> = (0..axes.len().max(from.shape.len())).map(source).collect();
            Type { elem: from.elem, shape: shape.ok_or_else(|| format!("the axes do not permute those of {from}"))? }
        }
        Op::Reshape(value) => {
            require!(ty(value).elements() == declared.elements(), "{} has another number of elements", ty(value));
            declared.with_elem(ty(value).elem)
        }
        Op::Reduce { value, axis, .. } | Op::Scan { value, axis } => {
            let mut ty = number(&ty(value))?;
            require!(axis < ty.shape.len(), "{ty} has no such axis");
            if matches!(op, Op::Reduce { .. }) {
                ty.shape.remove(axis);
            }
            ty
        }
        Op::Dot { a, b, acc } => {
            let [k, n] = matrix(&ty(b))?;
            product(kernel, &ty(a), &Type::tile(ty(b).elem, &[n, k]), acc)?
        }
        Op::Mma { a, b, scales, acc, plan } => {
            let [a, b] = [(a, 0), (b, 1)].map(|(operand, side)| {
                let mut own = shared::operand(kernel, operand)?;
                if plan.is_paired && (side == 1) != plan.swap {
                    own.shape[0] *= 2;
                }
                scales.map_or(Ok(own.clone()), |scales| Type::dequantized(&own, &ty(scales[side])))
            });
            product(kernel, &a?, &b?, acc)?
        }
        Op::Tmem(TmemOp::Load { .. }) => declared.clone(),
        Op::ScaledMma { a, b, scale, acc, .. } => {
            product(kernel, &shared::operand(kernel, a)?, &shared::operand(kernel, b)?, acc)?;
            both(scale, acc)?
        }
        Op::StripMma { a, b, strip, plan } => {
            let [down, across] = if plan.swap { [b, a] } else { [a, b] }.map(|it| shared::operand(kernel, it));
            let (down, across) = (down?, across?);
            let fits = [plan.shape[0], plan.band_rows()].into_iter().any(|rows| down.shape == [rows, plan.depth])
                && across == Type::tile(down.elem, &[plan.shape[1], plan.depth]);
            require!(fits && plan.has(strip), "{down} and {across} do not give this strip");
            plan.strip_type()
        }
        Op::AddStrip { products, scale, acc, strip, plan } => {
            let [rows, columns] = plan.shape;
            require!(plan.has(strip), "the strip lies outside the accumulator");
            expect(kernel, products, &plan.strip_type())?;
            expect(kernel, acc, &Type::tile(Elem::F32, &if plan.swap { [columns, rows] } else { [rows, columns] }))?;
            both(scale, acc)?
        }
        Op::LoadBand { from, band, plan } => {
            let whole = shared::operand(kernel, Operand::Shared { slot: from, transposed: false })?;
            require!(plan.rows_of(band).end <= whole.shape[0], "{whole} has no such band");
            Type::tile(whole.elem, &[plan.band_rows(), whole.shape[1]])
        }
        Op::LoadOperand { from: slot, transposed, side, part: [part, parts], .. } => {
            let whole = shared::operand(kernel, Operand::Shared { slot, transposed })?;
            require!(side < 2 && part < parts && whole.shape[1].is_multiple_of(parts), "{whole} has no such part");
            Type::tile(whole.elem, &[whole.shape[0], whole.shape[1] / parts])
        }
        Op::BlockScaledMma { codes, scales, acc, .. } => {
            let [a, b] = [0, 1].map(|side| Type::dequantized(&ty(codes[side]), &ty(scales[side])));
            product(kernel, &a?, &b?, acc)?
        }
        Op::Dequantize { codes, scales, zeros: None } => Type::dequantized(&ty(codes), &ty(scales))?,
        Op::Dequantize { codes, scales, zeros: Some(zeros) } => {
            Type::dequantized_int4(&ty(codes), &ty(scales), &ty(zeros))?
        }
        Op::SharedLoad(from) => shared::shared_load(kernel, from, declared).map(|()| declared.clone())?,
        Op::Load(ref from) => view(kernel, from)?,
        Op::Atomic(ref to, value, op) => {
            let ty = write(kernel, to, value)?;
            require!(op.accepts(ty.elem), "there is no such atomic on {}", ty.elem);
            if let Some(second) = op.second() { both(value, second)? } else { ty }
        }
        Op::Convert(value) => ty(value),
        _ => return Err("it should not have exactly one result".into()),
    })
}
