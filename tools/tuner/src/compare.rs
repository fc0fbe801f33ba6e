//! Compares an output with the expected one row by row, so that one wrong row among many is not averaged away.

use crate::data::POISON;
use rayon::prelude::*;
use tilewright_ir::{Elem, Scalar};
use tilewright_ops::HostTensor;

/// How many wrong elements a message names.
const NAMED: usize = 3;
/// One element may be off by this many times the row's tolerance, relative to its own magnitude or to the row's typical
/// one. Without this limit, a few completely wrong elements of a long row would pass.
const OUTLIER: f64 = 16.0;
/// One in so many of a row's 8-bit floats may have been rounded the other way.
const FLIPS: usize = 16;
/// A change of no more units in the last place than this may be lost in rounding.
const ROUNDINGS: u64 = 2;

/// The relative error that a row may have, where the narrowest float type on the way to it is `elem`.
pub fn tolerance(elem: Elem) -> f64 {
    match elem {
        Elem::Bf16 => 1e-2,
        Elem::F16 => 2e-3,
        _ => 1e-4,
    }
}

pub fn elements(elem: Elem, bytes: &[u8]) -> impl Iterator<Item = Scalar> {
    bytes.chunks_exact(elem.bytes() as usize).map(move |bytes| Scalar::from_bytes(elem, bytes))
}

/// The bytes of one row, which is a run along the last axis.
pub fn row_bytes(tensor: &HostTensor) -> usize {
    tensor.shape.last().map_or(1, |&len| len.max(1)) * tensor.elem.bytes() as usize
}

/// Sums over the finite elements of a row.
#[derive(Default)]
struct Sums {
    count: f64,
    /// The sums of the squared errors, and of the squared expected values.
    off: f64,
    size: f64,
    /// The largest error that exceeds the outlier limit relative to its own element.
    worst: f64,
}

impl Sums {
    fn add(&mut self, got: f64, want: f64, tolerance: f64) {
        let off = (got - want).abs();
        (self.count, self.off, self.size) = (self.count + 1.0, self.off + off * off, self.size + want * want);
        if off > OUTLIER * tolerance * want.abs() {
            self.worst = self.worst.max(off);
        }
    }

    fn error(&self, least_size: f64) -> f64 {
        let outlier = self.count * (self.worst / OUTLIER).powi(2);
        (self.off.max(outlier) / self.size.max(least_size)).sqrt()
    }
}

/// The largest of the [`row_errors`], or what is wrong.
pub fn compare(
    name: &str,
    got: &HostTensor,
    want: &HostTensor,
    unknown: Option<&HostTensor>,
    tolerance: f64,
) -> Result<f64, String> {
    Ok(row_errors(name, got, want, unknown, tolerance)?.into_iter().fold(0.0, f64::max))
}

/// The relative error of each row, or a description of the mismatch. Integers, infinities and NaNs must match exactly.
/// Elements where `want` equals `unknown` are not checked.
pub fn row_errors(
    name: &str,
    got: &HostTensor,
    want: &HostTensor,
    unknown: Option<&HostTensor>,
    tolerance: f64,
) -> Result<Vec<f64>, String> {
    let (elem, step) = (want.elem, row_bytes(want));
    let pairs = |number: usize| {
        let range = number * step..(number + 1) * step;
        let mut skipped = elements(elem, unknown.map_or(&[], |unknown| &unknown.bytes[range.clone()]));
        let all = elements(elem, &got.bytes[range.clone()]).zip(elements(elem, &want.bytes[range])).enumerate();
        all.filter(move |(_, (_, want))| skipped.next() != Some(*want))
    };
    let row = |number: usize| -> Result<Sums, String> {
        let is_unknown = |it: &HostTensor| it.bytes[number * step..][..step] == want.bytes[number * step..][..step];
        let (mut sums, mut flips) = (Sums::default(), 1 + step / FLIPS);
        if unknown.is_some_and(is_unknown) {
            return Ok(sums);
        }
        for (column, (got, want)) in pairs(number) {
            let (a, b) = (f64::from(got.to_f32()), f64::from(want.to_f32()));
            if elem.is_float() && a.is_finite() && b.is_finite() {
                let is_flip = elem.bytes() == 1 && got.bits.abs_diff(want.bits) == 1 && flips > 0;
                flips -= usize::from(is_flip);
                sums.add(if is_flip { b } else { a }, b, tolerance);
            } else if got != want && !(a.is_nan() && b.is_nan()) {
                return Err(format!("`{name}` has {got} in row {number}, column {column}, where {want} is right"));
            }
        }
        Ok(sums)
    };
    if got.bytes == want.bytes {
        return Ok(vec![0.0; want.bytes.len() / step]);
    }
    let rows: Vec<_> = (0..want.bytes.len() / step).into_par_iter().map(row).collect();
    let rows = rows.into_iter().collect::<Result<Vec<_>, _>>()?;
    // A short row may cancel to nearly zero, so the error's denominator has a floor from the typical element.
    let (total, count) = rows.iter().fold((0.0, 0.0), |(total, count), row| (total + row.size, count + row.count));
    let floor = (total / f64::max(count, 1.0)).max(f64::MIN_POSITIVE);
    let errors: Vec<_> = rows.iter().map(|row| row.error(floor)).collect();
    match errors.iter().copied().enumerate().max_by(|a, b| a.1.total_cmp(&b.1)) {
        Some((number, error)) if error > tolerance => {
            let mut pairs: Vec<_> = pairs(number).collect();
            let off = |(a, b): (Scalar, Scalar)| (a.to_f32() - b.to_f32()).abs().max(0.0);
            pairs.sort_by(|a, b| off(b.1).total_cmp(&off(a.1)));
            let worst = pairs.iter().take(NAMED).map(|(at, (got, want))| format!("column {at} is {got}, not {want}"));
            Err(format!(
                "row {number} of `{name}` has a relative error of {error:.2e}, and the limit is {tolerance:.0e}: {}",
                worst.collect::<Vec<_>>().join("; ")
            ))
        }
        _ => Ok(errors),
    }
}

/// Detects a skipped in-place update, which may be too small relative to the value to exceed the tolerance. An element
/// fails if its bits are unchanged although it should have changed by a typical amount.
pub fn check_updated(name: &str, got: &HostTensor, want: &HostTensor, before: &HostTensor) -> Result<(), String> {
    // An output that starts as poison is not updated in place.
    let is_poison =
        || before.bytes.par_chunks(1 << 16).all(|chunk| chunk.iter().fold(POISON, |all, it| all & it) == POISON);
    if !want.elem.is_float() || got.bytes == want.bytes || is_poison() {
        return Ok(());
    }
    let all = |tensor| elements(want.elem, tensor);
    let changes = || {
        all(&want.bytes).zip(all(&before.bytes)).map(|(want, before)| {
            let change = f64::from(want.to_f32() - before.to_f32()).abs();
            (change.is_finite() && want.bits.abs_diff(before.bits) > ROUNDINGS).then_some((change, want, before))
        })
    };
    let (total, count) = changes().flatten().fold((0.0, 0.0), |(total, count), it| (total + it.0, count + 1.0));
    let missed = changes().zip(all(&got.bytes)).enumerate().find_map(|(place, (change, got))| {
        change.filter(|&(change, _, before)| got == before && change >= total / count / 2.0).map(|it| (place, it))
    });
    let Some((place, (_, right, before))) = missed else { return Ok(()) };
    let columns = row_bytes(want) / want.elem.bytes() as usize;
    Err(format!(
        "`{name}` still has {before} in row {}, column {}, where {right} is right",
        place / columns,
        place % columns
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tensor(change: impl Fn(&mut [f32])) -> HostTensor {
        let mut values = vec![1.0; 4000];
        change(&mut values);
        HostTensor::from_f32(Elem::F32, &[1000, 4], &values)
    }

    #[test]
    fn one_bad_row_or_one_unwritten_element_fails() {
        let check = |got| compare("out", &got, &tensor(|_| {}), None, 1e-2);
        assert!((check(tensor(|values| values[9] = 1.01)).unwrap() - 0.005).abs() < 1e-6);
        let why = check(tensor(|values| values[9] = 1.5)).unwrap_err();
        assert!(why.starts_with("row 2 of `out`") && why.contains("1e-2: column 1 is 1.5, not 1"), "{why}");
        assert!(check(tensor(|values| values[9] = f32::NAN)).unwrap_err().contains("NaN in row 2, column 1"));
    }

    #[test]
    fn only_known_elements_count() {
        let (unknown, want) = (tensor(|values| values.fill(f32::NAN)), tensor(|values| values[6..].fill(f32::NAN)));
        assert_eq!(compare("out", &tensor(|values| values[6] = 9.0), &want, Some(&unknown), 1e-2), Ok(0.0));
        assert!(compare("out", &tensor(|values| values[5] = 9.0), &want, Some(&unknown), 1e-2).is_err());
    }

    #[test]
    fn a_wrong_tail_fails_in_a_long_row() {
        let row = |tail| HostTensor::from_f32(Elem::Bf16, &[49155], &[vec![2.0; 49152], vec![tail; 3]].concat());
        assert!(compare("out", &row(1.0), &row(2.0), None, 1e-2).unwrap_err().contains("column 49152 is 1"));
        assert!(compare("out", &row(2.1), &row(2.0), None, 1e-2).is_ok());
    }

    #[test]
    fn a_few_8_bit_floats_may_be_one_code_off() {
        let check = |count: usize, value| {
            let row =
                |value| HostTensor::from_f32(Elem::E4m3, &[64], &[vec![value; count], vec![1.0; 64 - count]].concat());
            compare("out", &row(value), &row(1.0), None, 1e-4).is_ok()
        };
        assert_eq!([check(2, 1.125), check(2, 1.25), check(20, 1.125)], [true, false, false]);
    }

    #[test]
    fn integers_are_exact() {
        let [got, want] = [1_000_001, 1_000_000].map(|value| HostTensor::from_i32(&[1], &[value]));
        assert!(compare("ids", &got, &want, None, 1e-2).is_err());
    }
}
