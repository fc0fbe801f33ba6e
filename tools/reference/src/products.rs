//! GEMM and the mixture of experts, in every format, and the GEMM for each head.

use super::bounds::{Expected, F32};
use super::dots::{block_dot, dot, quantized_dot, rounded_dot};
use super::formats::{BLOCK, E2M1, E4M3, RowRule, ScaleRule, Weights, between, quantize_blocks, quantize_mx};
use super::formats::{is_nvfp4_native, quantize_nvfp4};
use super::gates::gelu_argument;
use super::{Part, Problem};
use rayon::prelude::*;
use std::collections::BTreeMap;
use std::f64::consts::SQRT_2;
use tilewright_ir::{Elem, Scalar};

/// One token's activations, as a product takes them.
#[derive(Clone)]
enum Operand {
    Exact(Vec<f64>),
    Rounded(Vec<Expected>),
    Quantized(Vec<Expected>),
    /// Codes, and a scale for each block.
    Blocks(Vec<Expected>, Vec<Expected>),
    /// Codes whose products are summed exactly, and their one scale.
    Integers(Vec<Expected>, Expected),
}

impl Operand {
    fn with_row_scale(rule: RowRule, (codes, scale): (Vec<Expected>, Expected)) -> Operand {
        let blocks = codes.len().div_ceil(BLOCK);
        if rule == RowRule::Int8 {
            Operand::Integers(codes, scale)
        } else {
            Operand::Blocks(codes, vec![scale; blocks])
        }
    }

    /// `None` if the op does not quantise its activations.
    fn quantized(problem: &Problem, row: &[Expected]) -> Option<Operand> {
        if problem.is("format", "fp8_block") {
            let (codes, scales) = quantize_blocks(row);
            return Some(Operand::Blocks(codes, scales));
        } else if let Some(rule) = RowRule::of(problem) {
            return Some(Operand::with_row_scale(rule, rule.quantize(row)));
        } else if is_nvfp4_native(problem) {
            return Some(Operand::Quantized(quantize_nvfp4(row)));
        }
        let grid = if problem.is("format", "mxfp4") && !problem.is("activations", "mxfp8") { E2M1 } else { E4M3 };
        ScaleRule::of(problem).map(|rule| Operand::Quantized(quantize_mx(row, grid, rule)))
    }

    fn given(problem: &Problem, name: &str, row: usize) -> Operand {
        let exact = |name| problem.matrix(name).row(row).into_iter().map(Expected::exactly).collect::<Vec<_>>();
        if problem.inputs.contains_key("a_scale") {
            return match RowRule::of(problem) {
                Some(rule) => Operand::with_row_scale(rule, (exact(name), exact("a_scale")[0])),
                None => Operand::Blocks(exact(name), exact("a_scale")),
            };
        }
        Operand::quantized(problem, &exact(name)).unwrap_or_else(|| Operand::Exact(problem.matrix(name).row(row)))
    }

    fn computed(problem: &Problem, row: &[Expected], elem: Elem) -> Operand {
        if RowRule::of(problem).is_some() || is_nvfp4_native(problem) {
            // Both ends are rounded, so that only a value near a step of `elem` is left open.
            let round = |value: f64| f64::from(Scalar::from(value as f32).cast(elem).to_f32());
            let ends = |it: &Expected| between(round(it.value - it.bound), round(it.value + it.bound));
            return Operand::quantized(problem, &Vec::from_iter(row.iter().map(ends)))
                .expect("the format quantises rows");
        }
        let rounded = || Operand::Rounded(row.iter().map(|it| it.rounded(elem)).collect());
        Operand::quantized(problem, row).unwrap_or_else(rounded)
    }

    fn times(&self, weights: &[f64], scales: &[f64]) -> Expected {
        match self {
            Operand::Exact(row) => dot(row, weights),
            Operand::Rounded(row) => rounded_dot(row, weights),
            Operand::Quantized(row) => quantized_dot(row, weights),
            Operand::Blocks(codes, own) => block_dot(codes, own, weights, scales),
            Operand::Integers(codes, own) => {
                let (sum, factor) = (quantized_dot(codes, weights), scales[0]);
                let bound = (sum.bound * own.value + (sum.value.abs() + sum.bound) * own.bound) * factor.abs();
                Expected { value: sum.value * own.value * factor, bound }.after(3.0)
            }
        }
    }
}

/// Each row times one expert's weights `name`, with their second scale and the `bias`, where the op has those.
fn multiply(problem: &Problem, rows: &[Operand], name: &str, bias: &str, expert: usize) -> Vec<Vec<Expected>> {
    let w = Weights::of(problem, name);
    let bias = problem.inputs.contains_key(bias).then(|| problem.matrix(bias).row(expert));
    // The second scale is per tensor, per expert, or per half of an expert's rows.
    let factors = problem.inputs.get(&format!("{name}_scale_2")).map(|it| match it.to_f32() {
        all if all.len() == 1 => all,
        all => all.chunks(all.len() / it.shape[0]).nth(expert).unwrap_or_default().to_vec(),
    });
    // A row of weights is decoded once for all tokens.
    let column = |n: usize| -> Vec<Expected> {
        let (weights, scales) = w.row(expert * w.height + n);
        let finish = |mut sum: Expected| {
            if let Some(factor) = factors.as_ref().map(|it| f64::from(it[n * it.len() / w.height])) {
                sum = Expected { value: sum.value * factor, bound: sum.bound * factor.abs() }.after(1.0);
            }
            bias.as_ref().map_or(sum, |bias| Expected { value: sum.value + bias[n], ..sum }.after(1.0))
        };
        rows.iter().map(|row| finish(row.times(&weights, &scales))).collect()
    };
    let turned: Vec<_> = (0..w.height).into_par_iter().with_min_len(16).map(column).collect();
    (0..rows.len()).map(|row| turned.iter().map(|column| column[row]).collect()).collect()
}

pub(super) fn gemm(problem: &Problem) -> Part {
    let (rows, elem) = (problem.rows("a"), problem.op.outputs()[0].elem);
    let tokens: Vec<_> = rows.iter().map(|&row| Operand::given(problem, "a", row)).collect();
    let mut out = multiply(problem, &tokens, "w", "bias", 0);
    out.iter_mut().flatten().for_each(|sum| *sum = sum.rounded(elem));
    Part::new("out", &rows, out)
}

pub(super) fn head_gemm(problem: &Problem) -> Part {
    let (a, w) = (problem.matrix("a"), problem.matrix("w"));
    let &[heads, height, depth] = problem.shape("w") else { unreachable!("each head has a matrix") };
    let head = |token: usize, head: usize| -> Vec<Expected> {
        let row = a.row(token * heads + head);
        let (multiplied, kept) = row.split_at(depth);
        let products = (0..height).map(|n| dot(multiplied, &w.row(head * height + n)).rounded(a.elem));
        products.chain(kept.iter().copied().map(Expected::exactly)).collect()
    };
    Part::compute("out", &problem.rows("a"), |token| (0..heads).flat_map(|number| head(token, number)).collect())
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

fn gelu_tanh(gate: f64, up: f64) -> f64 {
    gate * sigmoid(gelu_argument(gate)) * up
}

/// The activation that has no gate. It is convex, so an error in its sum counts for most upwards.
fn relu2(up: Expected) -> Expected {
    let square = |x: f64| if x < 0.0 { 0.0 } else { x * x };
    Expected { value: square(up.value), bound: square(up.value + up.bound) - square(up.value) }.after(1.0)
}

/// The activation of two inexact sums. Each activation has a factor between 0 and 1, whose error may be 16 roundings of
/// 1.
fn activate(activation: fn(f64, f64) -> f64, gate: Expected, up: Expected) -> Expected {
    let value = activation(gate.value, up.value);
    let moved = |gate, up| (activation(gate, up) - value).abs();
    let inherited = moved(gate.value + gate.bound, up.value) + moved(gate.value, up.value + up.bound);
    Expected { value, bound: 2.0 * inherited + 16.0 * F32 * gate.value.abs() * (up.value.abs() + 1.0) }
}

/// For each expert, the indices in `rows` of its tokens, with their routing weights.
fn routing(problem: &Problem, rows: &[usize]) -> BTreeMap<usize, Vec<(usize, f64)>> {
    let (ids, weights, map) =
        (problem.matrix("topk_ids"), problem.matrix("topk_weights"), problem.optional("expert_map"));
    let experts = problem.shape("w2")[0];
    let first_shared = experts - problem.number("shared_experts") as usize;
    let below = |id: f64, limit: usize| (0.0..limit as f64).contains(&id).then_some(id as usize);
    let local = |id: f64| below(map.as_ref().map_or(Some(id), |map| Some(map[below(id, map.len())?]))?, first_shared);

    let mut routed: BTreeMap<usize, Vec<_>> = BTreeMap::new();
    for (place, &row) in rows.iter().enumerate() {
        let chosen =
            ids.row(row).into_iter().zip(weights.row(row)).filter_map(|(id, weight)| Some((local(id)?, weight)));
        for (expert, weight) in chosen.chain((first_shared..experts).map(|shared| (shared, 1.0))) {
            routed.entry(expert).or_default().push((place, weight));
        }
    }
    routed
}

/// The op may round the activations, each expert's result, and their weighted sum.
pub(super) fn moe(problem: &Problem) -> Part {
    let (x, rows, has_gate) = (problem.matrix("x"), problem.rows("x"), !problem.is("activation", "relu2"));
    let others = [("swiglu_oai", swiglu_oai as fn(f64, f64) -> f64), ("gelu", gelu), ("gelu_tanh", gelu_tanh)];
    let activation = others.into_iter().find(|(name, _)| problem.is("activation", name)).map_or(swiglu as _, |it| it.1);
    let terms = (problem.shape("topk_ids")[1] + problem.number("shared_experts") as usize) as f64;

    let given: Vec<_> = rows.iter().map(|&row| Operand::given(problem, "x", row)).collect();
    let mut out = vec![vec![Expected::exactly(0.0); x.columns]; rows.len()];
    for (expert, pairs) in routing(problem, &rows) {
        let tokens: Vec<_> = pairs.iter().map(|&(place, _)| given[place].clone()).collect();
        let activations = |sums: Vec<Expected>| {
            let row: Vec<_> = if has_gate {
                let (gates, ups) = sums.split_at(sums.len() / 2);
                gates.iter().zip(ups).map(|(&gate, &up)| activate(activation, gate, up)).collect()
            } else {
                sums.into_iter().map(relu2).collect()
            };
            Operand::computed(problem, &row, x.elem)
        };
        let activated: Vec<_> =
            multiply(problem, &tokens, "w13", "w13_bias", expert).into_iter().map(activations).collect();
        for ((place, weight), result) in pairs.into_iter().zip(multiply(problem, &activated, "w2", "w2_bias", expert)) {
            for (total, part) in out[place].iter_mut().zip(result) {
                total.value += weight * part.value;
                total.bound += weight.abs() * part.rounded(x.elem).after(terms + 1.0).bound;
            }
        }
    }
    out.iter_mut().flatten().for_each(|total| *total = total.rounded(x.elem));
    Part::new("out", &rows, out)
}
