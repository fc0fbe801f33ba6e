//! The formats of a KV cache, from their definitions: what stored rows mean, what attention rounds, and what may be
//! written.

use super::bounds::{Expected, F32};
use super::formats::{E2M1, E2M1_CODES, E4M3, between};
use super::inputs::{Random, drawn};
use super::{Matrix, Part, Problem, Rows};
use half::{bf16, f16};
use rand::RngExt;
use rand_distr::StandardNormal;
use std::collections::BTreeMap;
use tilewright_ir::Elem;
use tilewright_ops::{HostTensor, TensorSpec};

/// The channels that share a scale in NVFP4.
const BLOCK: usize = 16;

/// The names of a cache's codes, of the scales of its blocks, and of the scale of the whole tensor.
pub(super) type Names = [&'static str; 3];
pub(super) const KEYS: Names = ["keys", "key_scales", "k_scale"];
pub(super) const VALUES: Names = ["values", "value_scales", "v_scale"];

/// A cache that an op reads. Its rows are numbered across slots and heads.
#[derive(Clone, Copy)]
pub(super) struct Cache<'a> {
    codes: Matrix<'a>,
    scales: Option<Matrix<'a>>,
    scale: f64,
    is_rounded: bool,
}

impl<'a> Cache<'a> {
    pub fn of(problem: &'a Problem, [codes, scales, scale]: Names) -> Cache<'a> {
        Cache {
            codes: problem.matrix(codes),
            scales: problem.inputs.get(scales).map(Matrix::of),
            scale: problem.optional(scale).map_or(1.0, |scale| scale[0]),
            is_rounded: is_q8kv4(problem),
        }
    }

    /// The numbers of a row, with every scale applied.
    pub fn row(&self, row: usize) -> Vec<f64> {
        let mut numbers = numbers(self.codes, row);
        for (block, scale) in numbers.chunks_mut(BLOCK).zip(self.scales.iter().flat_map(|scales| scales.row(row))) {
            block.iter_mut().for_each(|number| *number *= scale);
        }
        let rounded = |number| if self.is_rounded { E4M3.round(number) } else { number };
        numbers.into_iter().map(|number| rounded(number) * self.scale).collect()
    }
}

/// The codes of a row as numbers. A byte holds two.
pub(super) fn numbers(codes: Matrix, row: usize) -> Vec<f64> {
    if codes.elem != Elem::U8 {
        return codes.row(row);
    }
    let nibbles = codes.row_bytes(row).iter().flat_map(|byte| [byte & 15, byte >> 4]);
    nibbles.map(|code| E2M1_CODES[usize::from(code)]).collect()
}

fn is_q8kv4(problem: &Problem) -> bool {
    problem.is("q8kv4", "true")
}

/// A query as it multiplies the keys.
pub(super) fn query(problem: &Problem, query: Vec<f64>) -> Vec<f64> {
    if is_q8kv4(problem) { query.into_iter().map(|number| E4M3.round(number)).collect() } else { query }
}

/// The rounding of a softmax weight before it multiplies the values, where `elem` is the type of activations and the
/// largest weight is 1. A kernel rounds it beside the largest so far, which makes it no smaller.
pub(super) fn weight_rounding(problem: &Problem, elem: Elem) -> impl Fn(f64) -> Expected + Copy + use<> {
    let is_e4m3 = is_q8kv4(problem);
    move |value| match is_e4m3 {
        true => Expected { value, bound: f64::max(value / 16.0, value.min(1.0 / 1024.0 / 448.0)) },
        false => Expected::exactly(value).rounded(elem),
    }
}

/// What a cache must hold once each token is written to its slot. `row` gives all heads of a token, before they are
/// rounded to `elem`. With all rows asked for, a slot that no token has must keep the bytes of 255 that outputs start as.
pub(super) fn written(
    problem: &Problem,
    [codes, scales, scale]: Names,
    elem: Elem,
    row: impl Fn(usize) -> Vec<Expected> + Sync,
) -> Vec<Part> {
    let (slots, tokens, shape) = (problem.ints("slots"), problem.rows("slots"), problem.shape(codes));
    let owners: BTreeMap<_, _> = slots.iter().enumerate().rev().map(|(token, &slot)| (slot, token)).collect();
    let owner = |slot: usize| owners.get(&(slot as i32)).copied();
    let asked = |&slot: &usize| owner(slot).map_or(problem.rows == Rows::All, |token| tokens.contains(&token));
    let (filed, width): (Vec<_>, usize) = ((0..shape[0]).filter(asked).collect(), shape[1..].iter().product());
    let part = |name, width, unwritten, row: &(dyn Fn(usize) -> Vec<Expected> + Sync)| {
        Part::compute(name, &filed, |slot| owner(slot).map_or_else(|| vec![Expected::exactly(unwritten); width], row))
    };
    let scale = problem.optional(scale).map(|scale| scale[0]);
    let scaled = |token| row(token).into_iter().map(|number| interval(number, elem, scale)).collect::<Vec<_>>();
    if problem.is("kv_format", "nvfp4") {
        let steps = |token| scaled(token).chunks(BLOCK).map(block_scale).map(|[low, high]| either(low, high)).collect();
        let nibbles = |token| scaled(token).chunks(BLOCK).flat_map(block_codes).collect();
        let codes = Part { has_nibbles: true, ..part(codes, 2 * width, E2M1_CODES[15], &nibbles) };
        vec![codes, part(scales, 2 * width / BLOCK, f64::NAN, &steps)]
    } else if problem.is("kv_format", "fp8") {
        let code = |[low, high]: [f64; 2]| either(E4M3.round(low), E4M3.round(high));
        vec![part(codes, width, f64::NAN, &|token| scaled(token).into_iter().map(code).collect())]
    } else {
        let rounded =
            |it: Expected| if it.bound == 0.0 && round(it.value, elem) == it.value { it } else { it.rounded(elem) };
        vec![part(codes, width, f64::NAN, &|token| row(token).into_iter().map(rounded).collect())]
    }
}

fn round(value: f64, elem: Elem) -> f64 {
    if elem == Elem::F16 { f16::from_f32(value as f32).to_f64() } else { bf16::from_f32(value as f32).to_f64() }
}

fn either(low: f64, high: f64) -> Expected {
    if low.is_nan() { Expected::exactly(low) } else { between(low, high) }
}

/// The least and the most that a number can be once it is rounded to `elem` and divided by the tensor's scale.
fn interval(number: Expected, elem: Elem, scale: Option<f64>) -> [f64; 2] {
    // A GPU's division is up to 2 ulp off.
    let divided = |value: f64, side: f64| scale.map_or(value, |it| value / it + side * 5.0 * F32 * (value / it).abs());
    [-1.0, 1.0].map(|side| divided(round(number.value + side * number.bound, elem), side))
}

/// The least and the most that a block's scale can be.
fn block_scale(block: &[[f64; 2]]) -> [f64; 2] {
    if block.iter().any(|ends| ends[0].is_nan()) {
        return [f64::NAN; 2];
    }
    let least = block.iter().map(|[low, high]| low.max(-high)).fold(0.0, f64::max);
    let most = block.iter().map(|[low, high]| high.max(-low)).fold(0.0, f64::max);
    [least, most].map(|peak| E4M3.round(peak / 6.0))
}

fn block_codes(block: &[[f64; 2]]) -> Vec<Expected> {
    let scales = block_scale(block);
    let codes = |value: f64| scales.map(|scale| if scale > 0.0 { E2M1.round(value / scale) } else { 0.0 });
    let ends = |&[low, high]: &[f64; 2]| between(codes(low)[0].min(codes(low)[1]), codes(high)[0].max(codes(high)[1]));
    block.iter().map(ends).collect()
}

/// Random contents for a tensor of a quantised cache, which decode to numbers near 1, or `None` for any other tensor.
/// `names` lists the op's caches.
pub(super) fn random(spec: &TensorSpec, names: &[Names], random: &mut Random) -> Option<HostTensor> {
    let role = names.iter().find_map(|names| names.iter().position(|name| *name == spec.name))?;
    let nibble = |random: &mut Random| random.random_range(0..16) as f32;
    match (role, spec.elem) {
        (0, Elem::U8) => Some(drawn(spec, random, |it| nibble(it) + 16.0 * nibble(it))),
        (0, _) => None,
        (1, _) => Some(drawn(spec, random, |it| (0.5 * it.sample::<f32, _>(StandardNormal)).exp2() / 3.0)),
        _ => Some(drawn(spec, random, |it| it.random_range(0.5..1.5))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encoded(numbers: &[f64]) -> (f64, Vec<f64>) {
        let block: Vec<_> = numbers.iter().map(|&number| [number; 2]).collect();
        assert!(block_codes(&block).iter().all(|code| code.bound == 0.0));
        (block_scale(&block)[0], block_codes(&block).iter().map(|code| code.value).collect())
    }

    #[test]
    fn nvfp4_rounds_ties_to_even_saturates_and_flushes() {
        assert_eq!(encoded(&[12.0, 0.5, 1.5, -5.0, 10.0]), (2.0, vec![6.0, 0.0, 1.0, -2.0, 4.0]));
        assert_eq!(encoded(&[6.375, -3.5]), (1.0, vec![6.0, -4.0]));
        assert_eq!(encoded(&[1e6, 448.0]), (448.0, vec![6.0, 1.0]));
        assert_eq!(encoded(&[0.005, -0.004]), (0.0, vec![0.0, 0.0]));
    }
}
