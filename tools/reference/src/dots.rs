//! Dot products with their tolerances, for each way in which the first operand can be inexact.

use super::bounds::{self, Expected, F32};
use super::formats::{BLOCK, exponent};

/// Hopper adds FP8 products 32 at a time. It aligns them and the accumulator to the largest, and truncates each 13 bits
/// below that. We allow one bit less, because a kernel may start its sums anywhere in a block.
const FP8_STEP: usize = 32;
const FP8_KEPT_BITS: i32 = 12;

/// The sum of exact products.
pub(super) fn dot(a: &[f64], b: &[f64]) -> Expected {
    let (mut value, mut magnitude) = (0.0, 0.0);
    for (a, b) in a.iter().zip(b) {
        let product = a * b;
        (value, magnitude) = (value + product, magnitude + product.abs());
    }
    bounds::sum(value, magnitude, a.len())
}

/// The sums that a tolerance is made from.
#[derive(Clone, Copy, Default)]
struct Terms {
    value: f64,
    magnitude: f64,
    /// The sums of the products' error bounds, and of the squares of those.
    errors: f64,
    squares: f64,
}

impl Terms {
    fn of(a: &[Expected], b: &[f64]) -> Terms {
        let mut sums = Terms::default();
        for (a, b) in a.iter().zip(b) {
            let (product, error) = (a.value * b, a.bound * b);
            sums.value += product;
            sums.magnitude += product.abs();
            sums.errors += error.abs();
            sums.squares += error * error;
        }
        sums
    }

    /// The bound for errors that each equal their whole bound, with a random sign: six standard deviations, or the
    /// worst case if that is smaller.
    fn either_way(self, count: usize) -> Expected {
        let sum = bounds::sum(self.value, self.magnitude, count);
        Expected { bound: sum.bound + f64::min(6.0 * self.squares.sqrt(), self.errors), ..sum }
    }
}

/// The sum of products whose first factors were each rounded independently.
pub(super) fn rounded_dot(a: &[Expected], b: &[f64]) -> Expected {
    let Terms { value, magnitude, squares, .. } = Terms::of(a, b);
    Expected { value, bound: bounds::sum(value, magnitude, a.len()).bound + bounds::independent(squares) }
}

/// The sum of products whose first factors were quantised, where some may have taken either of two codes.
pub(super) fn quantized_dot(a: &[Expected], b: &[f64]) -> Expected {
    Terms::of(a, b).either_way(a.len())
}

/// The sum over blocks of e4m3 products, each block times its two scales.
pub(super) fn block_dot(a: &[Expected], a_scales: &[Expected], b: &[f64], b_scales: &[f64]) -> Expected {
    let (mut all, mut scaling, mut drift, mut cuts) = (Terms::default(), 0.0, 0.0, 0.0);
    for ((a, b), (a_scale, b_scale)) in a.chunks(BLOCK).zip(b.chunks(BLOCK)).zip(a_scales.iter().zip(b_scales)) {
        let (block, scale, (lost, squares)) = (Terms::of(a, b), a_scale.value * b_scale, cut_off(a, b));
        all.value += block.value * scale;
        all.magnitude += block.magnitude * scale.abs();
        all.errors += block.errors * scale.abs();
        all.squares += block.squares * scale * scale;
        scaling += (block.value.abs() + block.errors) * (a_scale.bound * b_scale.abs() + 2.0 * F32 * scale.abs());
        drift += lost * scale;
        cuts += squares * scale * scale;
    }
    let sum = all.either_way(a.len());
    Expected { bound: sum.bound + scaling + drift.abs() + bounds::independent(cuts), ..sum }
}

/// The total truncation loss of one block's products, and the sum of the squared losses. A device that keeps more bits
/// loses only a part of each. Products of small integers lose nothing, and so are checked tightly.
fn cut_off(a: &[Expected], b: &[f64]) -> (f64, f64) {
    let (mut sum, mut peak) = (0.0, 0.0);
    for (a, b) in a.chunks(FP8_STEP).zip(b.chunks(FP8_STEP)) {
        for (a, b) in a.iter().zip(b) {
            let product = a.value * b;
            sum += product;
            peak = if product.abs() > peak { product.abs() } else { peak };
        }
        peak = sum.abs().max(peak);
    }
    let unit = libm::ldexp(1.0, exponent(peak).clamp(-100, 100) - FP8_KEPT_BITS);
    let (mut lost, mut squares, per_unit) = (0.0, 0.0, unit.recip());
    for (a, b) in a.iter().zip(b) {
        let units = a.value * b * per_unit;
        let rest = units - f64::from(units as i32);
        (lost, squares) = (lost + rest, squares + rest * rest);
    }
    // The accumulator is truncated too, on entering and on leaving each step.
    let steps = if squares > 0.0 { 2 * a.len().div_ceil(FP8_STEP) } else { 0 };
    (lost * unit, (squares + steps as f64) * unit * unit)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::E4M3;
    use crate::inputs::Random;
    use rand::{RngExt, SeedableRng};
    use rand_distr::StandardNormal;

    /// Emulates Hopper's FP8 accumulation, keeping `bits` bits below the largest term of a step.
    fn hopper(a: &[f64], b: &[f64], bits: i32) -> f64 {
        let cut = |value: f64, largest: f64| {
            let unit = libm::ldexp(1.0, exponent(largest).max(-100) - bits);
            (value / unit).trunc() * unit
        };
        let products: Vec<_> = a.iter().zip(b).map(|(a, b)| a * b).collect();
        let step = |sum: f64, terms: &[f64]| {
            let largest = terms.iter().fold(sum.abs(), |largest, term| largest.max(term.abs()));
            let total = terms.iter().chain([&sum]).map(|&term| cut(term, largest)).sum();
            cut(total, total)
        };
        products.chunks(BLOCK).map(|block| block.chunks(FP8_STEP).fold(0.0, step)).sum()
    }

    #[test]
    fn fp8_sums_may_keep_13_bits_and_not_10() {
        let mut random = Random::seed_from_u64(0);
        // Test mixed signs, and one sign, where all the losses add up.
        for (length, mean) in [(128, 0.0), (2048, 0.0), (2048, 200.0)] {
            let mut codes = || -> Vec<f64> {
                (0..length).map(|_| E4M3.round(mean + 112.0 * random.sample::<f64, _>(StandardNormal))).collect()
            };
            let mut worst = [0.0; 2];
            for _ in 0..300 {
                let (a, b) = (codes(), codes());
                let exact: Vec<_> = a.iter().copied().map(Expected::exactly).collect();
                let sum = block_dot(&exact, &[Expected::exactly(1.0); 16], &b, &[1.0; 16]);
                worst =
                    [(13, worst[0]), (10, worst[1])].map(|(bits, worst)| sum.share(hopper(&a, &b, bits)).max(worst));
            }
            assert!(worst[0] < 0.75 && worst[1] > 1.0, "{worst:?} for {length} codes about {mean}");
        }
    }
}
