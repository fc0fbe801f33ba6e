//! The quantised formats, from their definitions: what stored weights mean, and what activations may be rounded to.
//!
//! Rounding is a step function, so an inexact value near a step may land on either side of it. The quantisers here
//! round both ends of a value's error interval, and return the midpoint and half the distance. For most values that
//! distance is 0.

use super::bounds::{Expected, F32};
use super::{Matrix, Problem};
use half::bf16;
use tilewright_ir::{Elem, Scalar};

/// The side of a block of `fp8_block`, and the length of a group of the MX formats.
pub(super) const BLOCK: usize = 128;
const MX_GROUP: usize = 32;

pub(crate) const E2M1_CODES: [f64; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// A small float type with subnormals, which saturates.
#[derive(Clone, Copy)]
pub(crate) struct Grid {
    fraction_bits: i32,
    least_exponent: i32,
    largest: f64,
}

pub(crate) const E2M1: Grid = Grid { fraction_bits: 1, least_exponent: 0, largest: 6.0 };
pub(crate) const E4M3: Grid = Grid { fraction_bits: 3, least_exponent: -6, largest: 448.0 };

const INT8: Grid = Grid { fraction_bits: 7, least_exponent: 7, largest: 127.0 };

impl Grid {
    /// To nearest, with ties to even.
    pub fn round(self, value: f64) -> f64 {
        let step = libm::ldexp(1.0, exponent(value).max(self.least_exponent) - self.fraction_bits);
        ((value / step).round_ties_even() * step).clamp(-self.largest, self.largest)
    }
}

/// `floor(log2(|value|))`, and -1023 for 0.
pub(super) fn exponent(value: f64) -> i32 {
    (value.abs().to_bits() >> 52) as i32 - 1023
}

/// A weight tensor with its scales. Its rows are numbered across all experts.
#[derive(Clone, Copy)]
pub(super) struct Weights<'a> {
    codes: Matrix<'a>,
    scales: Option<Matrix<'a>>,
    zeros: Option<Matrix<'a>>,
    scales_rows: bool,
    drops_signs: bool,
    /// The rows of one expert.
    pub height: usize,
}

impl<'a> Weights<'a> {
    pub fn of(problem: &'a Problem, name: &str) -> Weights<'a> {
        let [scales, zeros] =
            ["scale", "zero"].map(|part| problem.inputs.get(&format!("{name}_{part}")).map(Matrix::of));
        let scales_rows = RowRule::of(problem).is_some();
        Weights {
            codes: problem.matrix(name),
            scales,
            zeros,
            scales_rows,
            drops_signs: is_nvfp4_native(problem),
            height: *problem.shape(name).iter().nth_back(1).unwrap_or(&0),
        }
    }

    /// A row's values, and the scale of each block. Only formats with `f32` scales return them; other formats' are already
    /// applied.
    pub fn row(&self, row: usize) -> (Vec<f64>, Vec<f64>) {
        let Some(scales) = self.scales else { return (self.codes.row(row), Vec::new()) };
        if [Elem::Bf16, Elem::F16].contains(&scales.elem) {
            return (self.int4_row(row, scales), Vec::new());
        } else if self.scales_rows {
            return (self.codes.row(row), scales.row(row).repeat(self.codes.columns.div_ceil(BLOCK).max(1)));
        }
        let mut numbers = match self.codes.elem {
            Elem::U8 => {
                let nibbles = self.codes.row_bytes(row).iter().map(|byte| [byte & 15, byte >> 4]);
                nibbles.map(|pair| pair.map(|code| E2M1_CODES[usize::from(code)])).collect::<Vec<_>>().into_flattened()
            }
            _ => self.codes.row(row),
        };
        let scales: Vec<_> = match scales.elem {
            Elem::F32 => {
                let block = row / self.height * self.height.div_ceil(BLOCK) + row % self.height / BLOCK;
                return (numbers, scales.row(block));
            }
            Elem::U8 => scales.row_bytes(row).iter().map(|&byte| e8m0(byte)).collect(),
            _ => scales.row(row).into_iter().map(|it| if self.drops_signs { it.abs() } else { it }).collect(),
        };
        let group = (numbers.len() / scales.len().max(1)).max(1);
        for (numbers, scale) in numbers.chunks_mut(group).zip(scales) {
            numbers.iter_mut().for_each(|number| *number *= scale);
            // A code times its scale has few enough digits for `bf16`, but may be outside its range.
            if exponent(scale).abs() > 100 {
                numbers.iter_mut().for_each(|number| *number = to_bf16(*number));
            }
        }
        (numbers, Vec::new())
    }

    /// Each weight is rounded to the type of the scales.
    fn int4_row(&self, row: usize, scales: Matrix) -> Vec<f64> {
        let codes = self.codes.row_bytes(row).iter().flat_map(|byte| [byte & 15, byte >> 4]);
        let (zeros, factors) = (self.zeros.map(|zeros| zeros.row(row)), scales.row(row));
        let weight = |(k, code): (usize, u8)| {
            let group = k * factors.len() / (2 * self.codes.columns);
            let exact = (f64::from(code) - zeros.as_ref().map_or(8.0, |zeros| zeros[group])) * factors[group];
            f64::from(Scalar::from(exact as f32).cast(scales.elem).to_f32())
        };
        codes.enumerate().map(weight).collect()
    }
}

fn e8m0(byte: u8) -> f64 {
    if byte == 255 { f64::NAN } else { libm::ldexp(1.0, i32::from(byte) - 127) }
}

fn to_bf16(value: f64) -> f64 {
    bf16::from_f32(value as f32).to_f64()
}

pub(super) fn between(low: f64, high: f64) -> Expected {
    Expected { value: f64::midpoint(low, high), bound: (high - low).abs() / 2.0 }
}

/// The lower and upper bounds of the largest magnitude. NaN is ignored.
fn peak(group: &[Expected]) -> [f64; 2] {
    [-1.0, 1.0].map(|side| group.iter().map(|it| it.value.abs() + side * it.bound).fold(0.0, f64::max))
}

/// The codes of a group that shares an `f32` scale, and that scale. A smaller magnitude than `least_peak` does not lower it.
fn quantize_group(group: &[Expected], grid: Grid, least_peak: f64) -> (Vec<Expected>, Expected) {
    // Allows for two divisions, each up to 2 ulp off on a GPU, and a multiplication.
    const SLACK: f64 = 9.0 * F32;
    let [least, most] = peak(group).map(|peak| peak.max(least_peak) / grid.largest);
    let (least, most) = (least * (1.0 - SLACK), most * (1.0 + SLACK));
    let code = |it: &Expected| {
        let (low, high) = (it.value - it.bound, it.value + it.bound);
        between(grid.round((low / least).min(low / most)), grid.round((high / least).max(high / most)))
    };
    (group.iter().map(code).collect(), between(least, most))
}

/// The e4m3 codes of a row in `fp8_block`, and the scale of each block.
pub(super) fn quantize_blocks(row: &[Expected]) -> (Vec<Expected>, Vec<Expected>) {
    let (codes, scales): (Vec<_>, _) = row.chunks(BLOCK).map(|group| quantize_group(group, E4M3, 1e-10)).unzip();
    (codes.concat(), scales)
}

/// The formats that give a whole row one scale.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RowRule {
    Int8,
    Fp8,
}

impl RowRule {
    pub fn of(problem: &Problem) -> Option<RowRule> {
        let rules = [("int8", RowRule::Int8), ("fp8_channel", RowRule::Fp8)];
        rules.into_iter().find(|(name, _)| problem.is("format", name)).map(|(_, rule)| rule)
    }

    pub fn quantize(self, row: &[Expected]) -> (Vec<Expected>, Expected) {
        match self {
            RowRule::Int8 => quantize_group(row, INT8, 1e-30),
            RowRule::Fp8 => quantize_group(row, E4M3, 1.0 / 512.0),
        }
    }
}

/// How a block's largest magnitude is rounded to the power of two that determines its scale.
#[derive(Clone, Copy)]
pub(super) enum ScaleRule {
    Floor,
    /// It is first rounded to an element's precision, with ties going up.
    Even,
    Ceil,
}

impl ScaleRule {
    /// `None` if the op takes its activations as they are given.
    pub fn of(problem: &Problem) -> Option<ScaleRule> {
        let rules = [
            ("native", ScaleRule::Floor),
            ("native_even", ScaleRule::Even),
            ("native_ceil", ScaleRule::Ceil),
            ("mxfp8", ScaleRule::Ceil),
        ];
        rules.into_iter().find(|(name, _)| problem.is("activations", name)).map(|(_, rule)| rule)
    }

    /// The exponent of the scale.
    fn exponent(self, peak: f64, grid: Grid) -> i32 {
        let significand = libm::ldexp(peak, -exponent(peak));
        let goes_up = match self {
            ScaleRule::Floor => false,
            ScaleRule::Even => significand >= 2.0 - libm::ldexp(1.0, -grid.fraction_bits - 1),
            ScaleRule::Ceil => significand > 1.0,
        };
        (exponent(peak) + i32::from(goes_up) - exponent(grid.largest)).clamp(-126, 127)
    }
}

/// The numbers of a row after it is rounded to `bf16` and then to an MX format with these elements.
pub(super) fn quantize_mx(row: &[Expected], grid: Grid, rule: ScaleRule) -> Vec<Expected> {
    let quantize = |group: &[Expected]| -> Vec<Expected> {
        let [least, most] = peak(group).map(|peak| rule.exponent(to_bf16(peak), grid));
        let results = |value: f64| {
            let scales = (least..=most).map(|exponent| libm::ldexp(1.0, exponent));
            scales.map(move |scale| to_bf16(scale * grid.round(to_bf16(value) / scale)))
        };
        let number = |it: &Expected| match it.value.is_finite() {
            true => between(
                results(it.value - it.bound).fold(f64::INFINITY, f64::min),
                results(it.value + it.bound).fold(f64::NEG_INFINITY, f64::max),
            ),
            false => Expected::exactly(f64::NAN),
        };
        group.iter().map(number).collect()
    };
    row.chunks(MX_GROUP).flat_map(quantize).collect()
}

pub(super) fn is_nvfp4_native(problem: &Problem) -> bool {
    problem.is("format", "nvfp4") && problem.is("activations", "native")
}

/// The numbers of a row after it is rounded to NVFP4, with a second scale of its own.
pub(super) fn quantize_nvfp4(row: &[Expected]) -> Vec<Expected> {
    // Allows for four divisions, each up to 2 ulp off on a GPU, and the multiplications.
    const SLACK: f64 = 20.0 * F32;
    if row.iter().any(|it| !it.value.is_finite()) {
        return vec![Expected::exactly(f64::NAN); row.len()];
    }
    let [least, most] = peak(row).map(|peak| peak.max(1e-30) / (E2M1.largest * E4M3.largest));
    let seconds = [least * (1.0 - SLACK), most * (1.0 + SLACK)];
    let scales: Vec<_> = (1..0x7f).map(|bits| f64::from(Scalar { elem: Elem::E4m3, bits }.to_f32())).collect();
    let quantize = |block: &[Expected]| -> Vec<Expected> {
        let scale = |peak: f64, second: f64| E4M3.round((peak / second / E2M1.largest).max(scales[0]));
        let possible = scale(peak(block)[0], seconds[1])..=scale(peak(block)[1], seconds[0]);
        let results = |value: f64| {
            let own = scales.iter().filter(|scale| possible.contains(scale));
            let codes = own.flat_map(move |scale| seconds.map(|second| scale * E2M1.round(value / second / scale)));
            codes.flat_map(|number| seconds.map(|second| number * second))
        };
        let number = |it: &Expected| {
            let low = results(it.value - it.bound).fold(f64::INFINITY, f64::min);
            between(low, results(it.value + it.bound).fold(f64::NEG_INFINITY, f64::max))
        };
        block.iter().map(number).collect()
    };
    row.chunks(16).flat_map(quantize).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn grids_round_ties_to_even_and_saturate() {
        assert_eq!([0.25, 0.75, 2.5, -3.5, 5.0, 7.9].map(|it| E2M1.round(it)), [0.0, 1.0, 2.0, -4.0, 4.0, 6.0]);
        let tiny = 1.0 / 1024.0;
        assert_eq!(
            [tiny, 3.0 * tiny, 17.0, 19.0, -500.0].map(|it| E4M3.round(it)),
            [0.0, 4.0 * tiny, 16.0, 20.0, -448.0]
        );
    }

    #[test]
    fn each_rule_doubles_the_scale_at_its_own_peak() {
        let of_e2m1 = |rule: ScaleRule| [4.0, 4.03125, 6.96875, 7.0, 8.0].map(|peak| rule.exponent(peak, E2M1));
        assert_eq!(of_e2m1(ScaleRule::Floor), [0, 0, 0, 0, 1]);
        assert_eq!(of_e2m1(ScaleRule::Even), [0, 0, 0, 1, 1]);
        assert_eq!(of_e2m1(ScaleRule::Ceil), [0, 1, 1, 1, 1]);
        assert_eq!([448.0, 494.0, 496.0].map(|peak| ScaleRule::Even.exponent(peak, E4M3)), [0, 0, 1]);
    }

    #[test]
    fn only_a_value_on_a_step_is_left_open() {
        let (codes, _) = quantize_blocks(&[448.0, 17.0, 17.5].map(Expected::exactly));
        assert_eq!(
            codes.iter().map(|it| (it.value, it.bound)).collect::<Vec<_>>(),
            [(448.0, 0.0), (17.0, 1.0), (18.0, 0.0)]
        );
    }
}
