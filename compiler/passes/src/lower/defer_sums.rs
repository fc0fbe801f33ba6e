//! Lets each thread keep its own part of a running sum, so that threads add up their parts once, after the loop.
//!
//! ```text
//! for .. { total = total * fade + sum(x, 1) }    =>    for .. { parts = parts * fade + own_sum(x) }; total = sum(parts, 1)
//! ```
//!
//! A step then needs no shuffles for it, and no barriers. The parts are an ordinary tile, whose summed axis has one element for
//! each thread along it.

use crate::canonicalize::dead_code::remove_dead_code;
use crate::edit::{define, rebuild_all, uses};
use rustc_hash::FxHashMap;
use tilewright_ir::BinaryOp::{Add, Mul, Sub};
use tilewright_ir::{
    Builder, Def, Digit, Elem, Few, Kernel, Layout, Op, Owner, Partition, ReduceOp, Region, Type, UnaryOp, Value,
};

/// How a sum is spread over threads: the layout of its parts, and the axis that they lie along.
#[derive(Clone, PartialEq)]
struct Spread {
    layout: Layout,
    axis: usize,
}

/// The values that are kept in parts.
type Deferred = FxHashMap<Value, Spread>;

pub fn defer_sums(kernel: &mut Kernel, partition: &Partition) {
    let deferred = running_sums(kernel, partition.body);
    if !deferred.is_empty() {
        keep_in_parts(kernel, partition.body, &deferred);
    }
}

fn shape_of(layout: &Layout) -> Vec<u32> {
    (0..layout.rank()).map(|axis| layout.extent(axis)).collect()
}

/// The layout with these axes in the place of `axis`.
fn with_axes(layout: &Layout, axis: usize, axes: Vec<Vec<Digit>>) -> Layout {
    let mut all: Vec<_> = (0..layout.rank()).map(|axis| layout.digits(axis).to_vec()).collect();
    all.splice(axis..=axis, axes);
    Layout::new(all)
}

/// How a sum of `f32`s is spread, if that is over several threads and its tile has no padding.
fn spread(kernel: &Kernel, op: &Op) -> Option<Spread> {
    let &Op::Reduce { op: ReduceOp::Sum, value, axis } = op else { return None };
    let (ty, layout) = (kernel.ty(value), kernel.layout(value)?);
    let threads: Vec<_> = layout.digits(axis).iter().copied().filter(|digit| digit.owner != Owner::Register).collect();
    (ty.shape[..] == shape_of(layout) && ty.elem == Elem::F32 && !threads.is_empty())
        .then(|| Spread { layout: with_axes(layout, axis, vec![threads]), axis })
}

/// The places of the operands in which an operation is linear. Of two factors it takes one that `is_term`.
fn linear_in(op: &Op, is_term: impl Fn(Value) -> bool) -> Vec<usize> {
    let scaled = |a, b| usize::from(is_term(b) && !is_term(a));
    match *op {
        Op::Binary(Add | Sub, ..) => vec![0, 1],
        Op::Unary(UnaryOp::Neg, _) => vec![0],
        Op::Binary(Mul, a, b) => vec![scaled(a, b)],
        Op::Fma(a, b, _) => vec![scaled(a, b), 2],
        _ => vec![],
    }
}

/// The values that `value` is a linear function of, if it is one.
fn terms(
    kernel: &Kernel,
    inits: &FxHashMap<Region, Vec<Value>>,
    value: Value,
    is_term: impl Fn(Value) -> bool,
) -> Few<Value> {
    let all = match (kernel.def(value), kernel.op_of(value)) {
        (Def::Param(body, place @ 1..), _) if let Some(init) = inits.get(&body) => {
            vec![init[place - 1], kernel.regions[body].yields[place - 1]]
        }
        (Def::Result(_, place), Some(&Op::For { body, .. })) => vec![kernel.regions[body].params[place + 1]],
        (Def::Result(_, place), Some(&Op::If { then, otherwise, .. })) => {
            [then, otherwise].map(|region| kernel.regions[region].yields[place]).into()
        }
        (_, Some(op)) => linear_in(op, is_term).into_iter().map(|place| op.operands()[place]).collect(),
        _ => vec![],
    };
    all.into()
}

/// The sums that loops carry, and all that they are made of. Only a loop's or a branch's result may have any other use.
fn running_sums(kernel: &Kernel, body: Region) -> Deferred {
    let (mut deferred, mut inits, mut values) = (Deferred::default(), FxHashMap::default(), Vec::new());
    for data in kernel.walk(body).into_iter().map(|inst| &kernel.insts[inst]) {
        deferred.extend(spread(kernel, &data.op).map(|spread| (data.results[0], spread)));
        if let Op::For { init, body, .. } = &data.op {
            inits.insert(*body, init.clone());
            values.extend(&kernel.regions[*body].params);
        }
        values.extend(&data.results);
    }
    // First take all that a sum flows into, and then drop what does not qualify, until all that is left does.
    let mut known = 0;
    while std::mem::replace(&mut known, deferred.len()) < deferred.len() {
        for &value in &values {
            let terms = terms(kernel, &inits, value, |it| deferred.contains_key(&it));
            if let Some(spread) = terms.iter().find_map(|term| deferred.get(term)).cloned() {
                deferred.entry(value).or_insert(spread);
            }
        }
    }
    let uses = if deferred.is_empty() { return deferred } else { uses(kernel, body) };
    loop {
        let is_term = |value| deferred.contains_key(&value) || kernel.is_zero(value);
        let mut as_term = FxHashMap::<Value, usize>::default();
        for &value in deferred.keys().filter(|&&value| !matches!(kernel.op_of(value), Some(Op::For { .. }))) {
            terms(kernel, &inits, value, is_term).into_iter().for_each(|term| *as_term.entry(term).or_default() += 1);
        }
        let qualifies = |value: Value, own: &Spread| {
            let is_result = kernel.op_of(value).is_some_and(|op| !op.regions().is_empty());
            let count = as_term.get(&value).copied().unwrap_or(0);
            let agrees = |term| deferred.get(&term).map_or_else(|| kernel.is_zero(term), |other| other == own);
            terms(kernel, &inits, value, is_term).into_iter().all(agrees)
                && (is_result || (count > 0 && count == uses[value].len()))
        };
        let dropped: Vec<_> = deferred.iter().filter(|(value, own)| !qualifies(**value, own)).map(|it| *it.0).collect();
        if dropped.is_empty() {
            return deferred;
        }
        dropped.iter().for_each(|value| drop(deferred.remove(value)));
    }
}

fn laid_out(b: &mut Builder, op: Op, layout: &Layout) -> Value {
    let value = b.value(op, Type::tile(Elem::F32, &shape_of(layout)));
    b.kernel.set_layout(value, layout.clone());
    value
}

/// A factor, or a zero, is the same for all parts.
fn repeat(b: &mut Builder, value: Value, Spread { layout, axis }: &Spread) -> Value {
    let axes = (0..layout.rank()).filter(|other| other != axis).collect();
    laid_out(b, Op::Broadcast { value, axes }, layout)
}

/// Adds up each thread's registers along an axis. Each digit of the axis is first made an axis of its own.
fn own_sums(b: &mut Builder, tile: Value, axis: usize) -> Value {
    let whole = b.kernel.layout(tile).expect("tiles have their layouts");
    let digits: Vec<Digit> = whole.digits(axis).iter().rev().copied().collect();
    let mut layout = with_axes(whole, axis, digits.iter().map(|&digit| vec![digit]).collect());
    let mut value = laid_out(b, Op::Reshape(tile), &layout);
    for place in (0..digits.len()).rev().filter(|&place| digits[place].owner == Owner::Register) {
        layout = layout.without(axis + place);
        value = laid_out(b, Op::Reduce { op: ReduceOp::Sum, value, axis: axis + place }, &layout);
    }
    value
}

fn keep_in_parts(kernel: &mut Kernel, body: Region, deferred: &Deferred) {
    let (anywhere, mut parts) = (kernel.regions[body].insts[0], FxHashMap::default());
    let mut values: Vec<Value> = deferred.keys().copied().collect();
    values.sort();
    for value in values {
        let layout = &deferred[&value].layout;
        parts.insert(value, kernel.new_result(anywhere, 0, Type::tile(Elem::F32, &shape_of(layout))));
        kernel.set_layout(parts[&value], layout.clone());
    }
    let widen =
        |b: &mut Builder, term, spread: &Spread| parts.get(&term).copied().unwrap_or_else(|| repeat(b, term, spread));
    rebuild_all(kernel, body, |b, inst| {
        let (mut op, results) = (b.kernel.insts[inst].op.clone(), b.kernel.insts[inst].results.clone());
        let changed: Vec<_> = results.iter().enumerate().filter_map(|(at, it)| Some((at, deferred.get(it)?))).collect();
        match (&op, &changed[..]) {
            (_, []) => return b.append(inst),
            (&Op::Reduce { value, axis, .. }, _) => {
                let own = own_sums(b, value, axis);
                return define(b, parts[&results[0]], Op::Reshape(own));
            }
            (_, [(_, spread)]) if op.is_elementwise() => {
                let terms = linear_in(&op, |value| deferred.contains_key(&value) || b.kernel.is_zero(value));
                for (place, it) in op.operands_mut().into_iter().enumerate() {
                    *it = if terms.contains(&place) { widen(b, *it, spread) } else { repeat(b, *it, spread) };
                }
                return define(b, parts[&results[0]], op);
            }
            _ => {}
        }
        let renamed = |values: &[Value]| values.iter().map(|it| *parts.get(it).unwrap_or(it)).collect();
        if let Op::For { init, body, .. } = &mut op {
            changed.iter().for_each(|&(place, spread)| init[place] = widen(b, init[place], spread));
            b.kernel.set_params(*body, renamed(&b.kernel.regions[*body].params));
        }
        for region in op.regions() {
            for &(place, spread) in &changed {
                let yielded = b.kernel.regions[region].yields[place];
                let yielded = widen(&mut Builder::new(b.kernel, region), yielded, spread);
                b.kernel.regions[region].yields[place] = yielded;
            }
        }
        b.kernel.insts[inst].op = op;
        b.kernel.set_results(inst, renamed(&results));
        b.append(inst);
        for (place, &Spread { axis, .. }) in changed {
            define(b, results[place], Op::Reduce { op: ReduceOp::Sum, value: parts[&results[place]], axis });
        }
    });
    remove_dead_code(kernel, body, Op::has_effect);
}
