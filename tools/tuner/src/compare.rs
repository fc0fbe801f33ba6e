//! Whether an output is the expected one, row by row: one wrong row among many right ones must not be averaged away.

use rayon::prelude::*;
use tilewright_ir::{Elem, Scalar};
use tilewright_ops::HostTensor;

/// How many wrong elements a message names.
const NAMED: usize = 3;

/// The relative error that a row may have, where the narrowest float type on the way to it is `elem`.
pub fn tolerance(elem: Elem) -> f64 {
    match elem {
        Elem::Bf16 => 1e-2,
        Elem::F16 => 2e-3,
        _ => 1e-4,
    }
}

pub fn elements(elem: Elem, bytes: &[u8]) -> impl Iterator<Item = Scalar> {
    let bits = |bytes: &[u8]| bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u32::from(byte));
    bytes.chunks_exact(elem.bytes() as usize).map(move |bytes| Scalar { elem, bits: bits(bytes) })
}

/// The bytes of one row, which is a run along the last axis.
pub fn row_bytes(tensor: &HostTensor) -> usize {
    tensor.shape.last().map_or(1, |&len| len.max(1)) * tensor.elem.bytes() as usize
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

/// The relative error of each row, or what is wrong. Integers, infinities and NaNs must match exactly. Where `want` is
/// the same as `unknown`, anything goes.
pub fn row_errors(
    name: &str,
    got: &HostTensor,
    want: &HostTensor,
    unknown: Option<&HostTensor>,
    tolerance: f64,
) -> Result<Vec<f64>, String> {
    let (elem, step) = (want.elem, row_bytes(want));
    let row = |number: usize| -> Result<(f64, f64, f64), String> {
        let range = number * step..(number + 1) * step;
        let (got, want) = (&got.bytes[range.clone()], &want.bytes[range.clone()]);
        let unknown = unknown.map(|unknown| &unknown.bytes[range]);
        if unknown == Some(want) {
            return Ok((0.0, 0.0, 0.0));
        }
        let mut skipped = elements(elem, unknown.unwrap_or_default());
        let (mut off, mut size, mut count) = (0.0, 0.0, 0.0);
        for (column, (got, want)) in elements(elem, got).zip(elements(elem, want)).enumerate() {
            let (a, b) = (f64::from(got.to_f32()), f64::from(want.to_f32()));
            if skipped.next() == Some(want) {
                continue;
            } else if elem.is_float() && a.is_finite() && b.is_finite() {
                (off, size, count) = (off + (a - b) * (a - b), size + b * b, count + 1.0);
            } else if got != want && !(a.is_nan() && b.is_nan()) {
                return Err(format!("`{name}` has {got} in row {number}, column {column}, where {want} is right"));
            }
        }
        Ok((off, size, count))
    };
    if got.bytes == want.bytes {
        return Ok(vec![0.0; want.bytes.len() / step]);
    }
    let rows: Vec<_> = (0..want.bytes.len() / step).into_par_iter().map(row).collect();
    let rows = rows.into_iter().collect::<Result<Vec<_>, _>>()?;
    // A short row may cancel to nearly nothing, so it is measured against a few typical elements at least.
    let (total, count) = rows.iter().fold((0.0, 0.0), |(total, count), row| (total + row.1, count + row.2));
    let floor = (total / f64::max(count, 1.0)).max(f64::MIN_POSITIVE);
    let errors: Vec<_> = rows.iter().map(|(off, size, _)| (off / size.max(floor)).sqrt()).collect();
    match errors.iter().copied().enumerate().max_by(|a, b| a.1.total_cmp(&b.1)) {
        Some((number, error)) if error > tolerance => {
            let cells =
                |tensor: &HostTensor| elements(elem, &tensor.bytes[number * step..][..step]).collect::<Vec<_>>();
            let (blank, pairs) = (unknown.map(cells), cells(got).into_iter().zip(cells(want)).enumerate());
            let mut pairs: Vec<_> =
                pairs.filter(|(at, it)| blank.as_ref().is_none_or(|row| row[*at] != it.1)).collect();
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
    fn integers_are_exact() {
        let [got, want] = [1_000_001, 1_000_000].map(|value| HostTensor::from_i32(&[1], &[value]));
        assert!(compare("ids", &got, &want, None, 1e-2).is_err());
    }
}
