//! The matrix product, where the interpreter spends most of its time.

use crate::{Elem, Scalar};

/// An operand seen as `[rows, depth]`, in `f32`.
pub(super) struct Rows {
    values: Vec<f32>,
    depth: usize,
}

impl Rows {
    /// From a row-major tile of `shape`, which is `[depth, rows]` if it is `transposed`.
    pub fn new(bits: &[u32], elem: Elem, shape: &[u32], transposed: bool) -> Rows {
        let (height, width) = (shape[0] as usize, shape[1] as usize);
        let values: Vec<f32> = match elem {
            Elem::Bf16 => bits.iter().map(|&bits| f32::from_bits(bits << 16)).collect(),
            _ => bits.iter().map(|&bits| if bits == 0 { 0.0 } else { Scalar { elem, bits }.to_f32() }).collect(),
        };
        if !transposed {
            return Rows { values, depth: width };
        }
        let mut turned = vec![0.0; values.len()];
        for (row, values) in values.chunks_exact(width).enumerate() {
            values.iter().enumerate().for_each(|(column, &value)| turned[column * height + row] = value);
        }
        Rows { values: turned, depth: height }
    }

    fn len(&self) -> usize {
        self.values.len() / self.depth
    }

    /// The rows that can change a sum with those of `other`. Tiles of small tensors are mostly zeros, which do so
    /// only against an infinity or a NaN.
    fn live(&self, other: &Rows) -> Vec<(usize, &[f32])> {
        let finite = other.values.iter().all(|value| value.is_finite());
        let rows = self.values.chunks_exact(self.depth).enumerate();
        rows.filter(|(_, row)| !finite || row.iter().any(|&value| value != 0.0)).collect()
    }
}

/// `acc[M, N] + a[M, K] @ b[N, K]ᵀ`, with each sum taken in the order of K.
pub(super) fn dot(a: &Rows, b: &Rows, acc: &[u32]) -> Vec<u32> {
    let mut sums = acc.to_vec();
    let (width, columns) = (b.len(), b.live(a));
    for (m, row) in a.live(b) {
        let sums = &mut sums[m * width..][..width];
        // Four sums at a time hide the latency of an addition. A short last group repeats its last column.
        for group in columns.chunks(4) {
            let [(n0, b0), (n1, b1), (n2, b2), (n3, b3)] = [0, 1, 2, 3].map(|i| group[i.min(group.len() - 1)]);
            let [mut s0, mut s1, mut s2, mut s3] = [n0, n1, n2, n3].map(|n| f32::from_bits(sums[n]));
            for ((((x, y0), y1), y2), y3) in row.iter().zip(b0).zip(b1).zip(b2).zip(b3) {
                (s0, s1, s2, s3) = (s0 + x * y0, s1 + x * y1, s2 + x * y2, s3 + x * y3);
            }
            [sums[n0], sums[n1], sums[n2], sums[n3]] = [s0, s1, s2, s3].map(f32::to_bits);
        }
    }
    sums
}
