//! GEMM and the mixture of experts.

use super::bounds::{self, Expected, F32};
use super::{Matrix, Part, Problem};
use rayon::prelude::*;
use std::collections::BTreeMap;
use std::f64::consts::SQRT_2;
use std::ops::Range;

/// The sum of exact products.
pub(super) fn dot(a: &[f64], b: &[f64]) -> Expected {
    let (mut value, mut magnitude) = (0.0, 0.0);
    for (a, b) in a.iter().zip(b) {
        let product = a * b;
        (value, magnitude) = (value + product, magnitude + product.abs());
    }
    bounds::sum(value, magnitude, a.len())
}

/// The sum of products whose first factors were each rounded, apart from the others.
pub(super) fn rounded_dot(a: &[Expected], b: &[f64]) -> Expected {
    let (mut value, mut magnitude, mut squares) = (0.0, 0.0, 0.0);
    for (a, b) in a.iter().zip(b) {
        let (product, error) = (a.value * b, a.bound * b);
        (value, magnitude, squares) = (value + product, magnitude + product.abs(), squares + error * error);
    }
    Expected { value, bound: bounds::sum(value, magnitude, a.len()).bound + bounds::independent(squares) }
}

/// `product(row, w[n])` for each row and each `n` in `columns`. A row of `w` is decoded once for all.
fn multiply<A: Sync>(
    rows: &[Vec<A>],
    w: Matrix,
    columns: Range<usize>,
    product: fn(&[A], &[f64]) -> Expected,
) -> Vec<Vec<Expected>> {
    let column = |n| {
        let weights = w.row(n);
        rows.iter().map(|row| product(row, &weights)).collect::<Vec<_>>()
    };
    let turned: Vec<_> = columns.into_par_iter().with_min_len(16).map(column).collect();
    (0..rows.len()).map(|row| turned.iter().map(|column| column[row]).collect()).collect()
}

pub(super) fn gemm(problem: &Problem) -> Part {
    let (a, w, rows) = (problem.matrix("a"), problem.matrix("w"), problem.rows("a"));
    let bias = problem.optional("bias").unwrap_or_else(|| vec![0.0; w.rows]);
    let elem = problem.op.outputs()[0].elem;
    let mut out = multiply(&rows.iter().map(|&row| a.row(row)).collect::<Vec<_>>(), w, 0..w.rows, dot);
    for (sum, bias) in out.iter_mut().flat_map(|row| row.iter_mut().zip(&bias)) {
        *sum = Expected { value: sum.value + bias, ..*sum }.after(1.0).rounded(elem);
    }
    Part::new("out", &rows, out)
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn swiglu(gate: f64, up: f64) -> f64 {
    gate * sigmoid(gate) * up
}

fn swiglu_oai(gate: f64, up: f64) -> f64 {
    let gate = gate.clamp(f64::NEG_INFINITY, 7.0);
    gate * sigmoid(1.702 * gate) * (up.clamp(-7.0, 7.0) + 1.0)
}

fn gelu(gate: f64, up: f64) -> f64 {
    gate * libm::erfc(-gate / SQRT_2) / 2.0 * up
}

/// An activation of two inexact sums. The factor between 0 and 1 in each is allowed 16 roundings of 1.
fn activate(activation: fn(f64, f64) -> f64, gate: Expected, up: Expected) -> Expected {
    let value = activation(gate.value, up.value);
    let moved = |gate, up| (activation(gate, up) - value).abs();
    let inherited = moved(gate.value + gate.bound, up.value) + moved(gate.value, up.value + up.bound);
    Expected { value, bound: 2.0 * inherited + 16.0 * F32 * gate.value.abs() * (up.value.abs() + 1.0) }
}

/// The op may round the activations, each expert's result, and their weighted sum.
pub(super) fn moe(problem: &Problem) -> Part {
    let (x, w13, w2) = (problem.matrix("x"), problem.matrix("w13"), problem.matrix("w2"));
    let (ids, weights, rows) = (problem.matrix("topk_ids"), problem.matrix("topk_weights"), problem.rows("x"));
    let (experts, hidden, inner) = (problem.shape("w2")[0], x.columns, w2.columns);
    let others = [("swiglu_oai", swiglu_oai as fn(f64, f64) -> f64), ("gelu", gelu)];
    let activation = others.into_iter().find(|(name, _)| problem.is("activation", name)).map_or(swiglu as _, |it| it.1);

    let mut routed: BTreeMap<usize, Vec<(usize, f64)>> = BTreeMap::new();
    for (place, &row) in rows.iter().enumerate() {
        let valid = ids.row(row).into_iter().zip(weights.row(row)).filter(|(id, _)| (0.0..experts as f64).contains(id));
        valid.for_each(|(id, weight)| routed.entry(id as usize).or_default().push((place, weight)));
    }
    let mut out = vec![vec![Expected::exactly(0.0); hidden]; rows.len()];
    for (expert, pairs) in routed {
        let tokens: Vec<_> = pairs.iter().map(|&(place, _)| x.row(rows[place])).collect();
        let activations = |sums: Vec<Expected>| -> Vec<Expected> {
            (0..inner).map(|i| activate(activation, sums[i], sums[inner + i]).rounded(x.elem)).collect()
        };
        let sums = multiply(&tokens, w13, 2 * expert * inner..2 * (expert + 1) * inner, dot);
        let activated: Vec<_> = sums.into_iter().map(activations).collect();
        let results = multiply(&activated, w2, expert * hidden..(expert + 1) * hidden, rounded_dot);
        for ((place, weight), result) in pairs.into_iter().zip(results) {
            for (total, part) in out[place].iter_mut().zip(result) {
                total.value += weight * part.value;
                total.bound += weight.abs() * part.rounded(x.elem).after(ids.columns as f64 + 1.0).bound;
            }
        }
    }
    out.iter_mut().flatten().for_each(|total| *total = total.rounded(x.elem));
    Part::new("out", &rows, out)
}
