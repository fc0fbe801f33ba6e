//! Bounds on rounding errors.

use tilewright_ir::Elem;

/// The largest relative error of rounding to `f32`.
pub(super) const F32: f64 = 1.0 / (1 << 24) as f64;

/// An element's exact value, and how far a correct result may be from it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Expected {
    pub value: f64,
    pub bound: f64,
}

impl Expected {
    /// Accepts any value, for where the op's definition leaves the result open.
    pub const ANY: Expected = Expected { value: 0.0, bound: f64::INFINITY };

    pub fn exactly(value: f64) -> Expected {
        Expected { value, bound: 0.0 }
    }

    /// After this many operations in `f32`.
    pub fn after(self, operations: f64) -> Expected {
        Expected { bound: self.bound + operations * F32 * self.value.abs(), ..self }
    }

    /// The product, in `f32`.
    pub fn times(self, other: Expected) -> Expected {
        let bound = self.bound * (other.value.abs() + other.bound) + self.value.abs() * other.bound;
        Expected { value: self.value * other.value, bound }.after(1.0)
    }

    /// After rounding to nearest in `elem`. An exact zero stays exact.
    pub fn rounded(self, elem: Elem) -> Expected {
        let size = self.value.abs() + self.bound;
        Expected { bound: self.bound + if size == 0.0 { 0.0 } else { rounding(elem, size) }, ..self }
    }

    /// The error of `found` as a fraction of the bound: above 1 is wrong. Whether a non-finite input gives NaN or
    /// infinity depends on the order of operations, so an inexact expected NaN accepts either.
    pub fn share(self, found: f64) -> f64 {
        let open = self.bound == f64::INFINITY && self.value.is_finite();
        let spoilt = found.is_nan() || (found.is_infinite() && self.bound != 0.0);
        if found == self.value || open || (self.value.is_nan() && spoilt) {
            return 0.0;
        }
        let share = (found - self.value).abs() / self.bound;
        if share.is_nan() { f64::INFINITY } else { share }
    }
}

/// The largest error of rounding a number of this magnitude to `elem`. Subnormal `f32`s, and so `bf16`s, may be
/// flushed.
pub(super) fn rounding(elem: Elem, size: f64) -> f64 {
    let (relative, least) = match elem {
        Elem::Bf16 => (1.0 / 256.0, f32::MIN_POSITIVE.into()),
        Elem::F16 => (1.0 / 2048.0, F32 / 2.0),
        _ => (F32, f32::MIN_POSITIVE.into()),
    };
    f64::max(relative * size, least)
}

/// The bound for a sum of `terms` products in `f32`, in any order; `magnitude` is the sum of their absolute values.
///
/// Round-to-nearest errors are random, and total about `√terms` roundings of the largest partial sum. Matrix
/// instructions truncate instead, so their errors accumulate, though only while the partial sums keep one sign. The
/// worst-case bound, `terms` roundings of `magnitude`, would hide a dropped term of a long sum.
pub(super) fn sum(value: f64, magnitude: f64, terms: usize) -> Expected {
    let terms = terms as f64;
    Expected { value, bound: F32 * ((2.0 * terms.sqrt() + 2.0) * magnitude + terms / 2.0 * value.abs()) }
}

/// The sum of independent rounding errors, from the sum of the squares of their bounds. Each is uniform at worst,
/// so this is six standard deviations or more.
pub(super) fn independent(squares: f64) -> f64 {
    3.5 * squares.sqrt()
}
