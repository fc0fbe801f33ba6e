//! Compares outputs with a reference, element by element, and names the worst.

use super::{Matrix, Part, Reference, cache};
use rayon::prelude::*;
use tilewright_ops::{HostTensor, HostTensors};

/// How many wrong elements a report names.
const NAMED: usize = 4;

/// Why outputs are wrong.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Mismatch(String);

impl Reference {
    /// The worst error as a share of its tolerance, from 0 to 1, or what is wrong.
    pub fn judge(&self, outputs: &HostTensors) -> Result<f64, Mismatch> {
        let output = |name: &str| outputs.get(name).ok_or_else(|| Mismatch(format!("there is no output `{name}`")));
        if let Some((name, limit)) = self.distinct {
            distinct(name, output(name)?, limit)?;
        }
        let worst =
            self.parts.iter().try_fold(0.0, |worst, part| Ok(compare(part, output(&part.name)?)?.max(worst)))?;
        if let Some(Part { name, .. }) = self.parts.first().filter(|_| self.sampled) {
            let matrix = Matrix::by_first_axis(output(name)?);
            let has_nan = |&row: &usize| matrix.row(row).iter().any(|value| value.is_nan());
            if let Some(row) = (0..matrix.rows).into_par_iter().find_first(has_nan) {
                return Err(Mismatch(format!("row {row} of `{name}` holds a NaN, or was not written")));
            }
        }
        Ok(worst)
    }
}

fn compare(part: &Part, tensor: &HostTensor) -> Result<f64, Mismatch> {
    let (name, matrix) = (&part.name, Matrix::by_first_axis(tensor));
    let (mut worst, mut wrong) = (0.0, Vec::new());
    let pack = if part.has_nibbles { 2 } else { 1 };
    for (row, expected) in &part.rows {
        if *row >= matrix.rows || expected.len() != pack * matrix.columns {
            return Err(Mismatch(format!("`{name}` has the wrong shape, {:?}", tensor.shape)));
        }
        let found = if part.has_nibbles { cache::numbers(matrix, *row) } else { matrix.row(*row) };
        for (column, (&expected, found)) in expected.iter().zip(found).enumerate() {
            let share = expected.share(found);
            worst = share.max(worst);
            if share > 1.0 {
                wrong.push((share, *row, column / pack, found, expected));
            }
        }
    }
    let (Some(&(_, first, ..)), Some(&(_, last, ..))) = (wrong.first(), wrong.last()) else { return Ok(worst) };
    let (count, checked) = (wrong.len(), part.rows.len() * pack * matrix.columns);
    wrong.sort_by(|a, b| b.0.total_cmp(&a.0));
    let named = wrong.iter().take(NAMED).map(|&(_, row, column, found, expected)| {
        let place = coordinates(row * matrix.columns + column, &tensor.shape);
        let (found, value) = (found as f32, expected.value as f32);
        format!("{place:?} is {found:?}, not {value:?} ± {:.1e}", expected.bound)
    });
    let named = named.collect::<Vec<_>>().join("; ");
    let shape = &tensor.shape;
    Err(Mismatch(format!(
        "{count} of {checked} elements of `{name}` {shape:?} are wrong, in rows {first} to {last}: {named}"
    )))
}

fn coordinates(place: usize, shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| place / shape[axis + 1..].iter().product::<usize>() % shape[axis]).collect()
}

fn distinct(name: &str, tensor: &HostTensor, limit: usize) -> Result<(), Mismatch> {
    let matrix = Matrix::by_first_axis(tensor);
    for row in 0..matrix.rows {
        let ids = matrix.row(row);
        if ids.iter().enumerate().any(|(i, id)| !(0.0..limit as f64).contains(id) || ids[..i].contains(id)) {
            return Err(Mismatch(format!("row {row} of `{name}` is {ids:?}: not distinct ids below {limit}")));
        }
    }
    Ok(())
}
