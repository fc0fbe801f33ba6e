//! The matrix product, where the interpreter spends most of its time.

use crate::{Elem, Scalar, UnaryOp};

/// An operand seen as `[rows, K]`, in `f32`.
pub(super) struct Rows {
    values: Vec<f32>,
    depth: usize,
    is_integer: bool,
}

impl Rows {
    /// From a row-major tile of `shape`, which is `[K, rows]` if it is `transposed`.
    pub fn new(bits: &[u32], elem: Elem, shape: &[u32], transposed: bool) -> Rows {
        let (height, width) = (shape[0] as usize, shape[1] as usize);
        let values: Vec<f32> = match elem {
            Elem::Bf16 => bits.iter().map(|&bits| f32::from_bits(bits << 16)).collect(),
            _ => bits
                .iter()
                .map(|&bits| if bits == 0 { 0.0 } else { Scalar { elem, bits: bits.into() }.to_f32() })
                .collect(),
        };
        let is_integer = elem.sums() == Elem::I32;
        if !transposed {
            return Rows { values, depth: width, is_integer };
        }
        let mut turned = vec![0.0; values.len()];
        for (row, values) in values.chunks_exact(width).enumerate() {
            values.iter().enumerate().for_each(|(column, &value)| turned[column * height + row] = value);
        }
        Rows { values: turned, depth: height, is_integer }
    }

    /// As [`Rows::new`], for a matrix instruction, which takes `f32`s as TF32.
    pub fn of_instruction(bits: &[u32], elem: Elem, shape: &[u32], transposed: bool) -> Rows {
        let mut rows = Rows::new(bits, elem, shape, transposed);
        if elem == Elem::F32 {
            rows.values.iter_mut().for_each(|value| *value = Scalar::from(*value).unary(UnaryOp::Tf32).to_f32());
        }
        rows
    }

    pub fn select(&self, rows: impl Iterator<Item = u32>) -> Rows {
        let values = rows.flat_map(|row| &self.values[row as usize * self.depth..][..self.depth]).copied().collect();
        Rows { values, ..*self }
    }

    pub fn len(&self) -> usize {
        self.values.len() / self.depth
    }

    /// The rows that can contribute to a product with `other`. Tiles of small tensors are mostly zero padding, and a
    /// row of zeros matters only if `other` has an infinity or a NaN.
    fn live(&self, other: &Rows) -> Vec<(usize, &[f32])> {
        let finite = other.values.iter().fold(true, |finite, value| finite & value.is_finite());
        let rows = self.values.chunks_exact(self.depth).enumerate();
        rows.filter(|(_, row)| !finite || row.iter().any(|&value| value != 0.0)).collect()
    }
}

/// How many sums are taken side by side, in vector registers.
const LANES: usize = 16;

/// `acc[M, N] + a[M, K] @ b[N, K]ᵀ`, with each sum taken in the order of K.
pub(super) fn dot(a: &Rows, b: &Rows, acc: &[u32]) -> Vec<u32> {
    if !a.is_integer {
        return float_dot(a, b, acc);
    }
    let exact = float_dot(a, b, &vec![0; acc.len()]).into_iter().map(|sum| f32::from_bits(sum) as i32);
    exact.zip(acc).map(|(sum, acc)| acc.wrapping_add_signed(sum)).collect()
}

fn float_dot(a: &Rows, b: &Rows, acc: &[u32]) -> Vec<u32> {
    let (mut sums, width, rows) = (acc.to_vec(), b.len(), a.live(b));
    let mut panel = vec![[0.0; LANES]; b.depth];
    // In a short last group, the spare lanes work on stale values and are not stored.
    for group in b.live(a).chunks(LANES) {
        for (lane, (_, column)) in group.iter().enumerate() {
            panel.iter_mut().zip(*column).for_each(|(lanes, &value)| lanes[lane] = value);
        }
        for &(m, row) in &rows {
            let sums = &mut sums[m * width..][..width];
            let start = std::array::from_fn(|lane| group.get(lane).map_or(0.0, |&(n, _)| f32::from_bits(sums[n])));
            group.iter().zip(accumulate(start, row, &panel)).for_each(|(&(n, _), sum)| sums[n] = sum.to_bits());
        }
    }
    sums
}

fn accumulate(mut sums: [f32; LANES], row: &[f32], panel: &[[f32; LANES]]) -> [f32; LANES] {
    for (x, lanes) in row.iter().zip(panel) {
        for lane in 0..LANES {
            sums[lane] += x * lanes[lane];
        }
    }
    sums
}
