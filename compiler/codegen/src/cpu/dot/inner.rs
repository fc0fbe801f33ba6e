//! Inner products, for few rows and a `b` that lies along K: a model's weights while it decodes.
//!
//! Each lane sums its own share of K, and the lanes are added at the end. `b` is read once from memory, with no copy.

use super::{Dot, even_runs};
use crate::cpu::access::Cache;
use crate::cpu::emitter::Reg;
use crate::cpu::loops::Point;

/// The columns of `b` that are read side by side. With the next four prefetched, they take all that memory gives a core.
const STREAMS: u32 = 4;

impl Dot<'_> {
    pub(super) fn inner(&self) {
        let e = self.e;
        // Half of the registers hold sums.
        let height = even_runs(self.m, e.cpu.vector_registers / 2 / STREAMS);
        e.runs(self.n, STREAMS, |column, columns| {
            e.runs(self.m, height, |row, rows| {
                self.inner_block(&self.positions(row, rows), &self.positions(column, columns));
            });
        });
    }

    fn inner_block(&self, rows: &[Reg], columns: &[Reg]) {
        let (e, b, width) = (self.e, self.e.b, self.e.width);
        let (zero, breadth) = (b.floats(1, 0.0), columns.len() as u32);
        let zeros = vec![b.floats(width, 0.0); rows.len() * columns.len()];
        let sums = e.fold(self.k, width, zeros, |k, lanes, sums| {
            let left = rows.iter().map(|&row| e.pad(e.fetch(&self.a, &Point::across(row, k, lanes)), width, zero));
            let (left, mut sums): (Vec<_>, _) = (left.collect(), sums.to_vec());
            for (j, &column) in columns.iter().enumerate() {
                e.prefetch(self.b, &Point::down(k, b.add_const(column, STREAMS.into()), lanes), Cache::First);
                let right = e.pad(e.read_wide(self.b, &Point::down(k, column, lanes)), width, zero);
                for (sum, &left) in sums[j..].iter_mut().step_by(columns.len()).zip(&left) {
                    *sum = e.math.fma(left, right, *sum);
                }
            }
            sums
        });
        let totals = self.add_lanes(sums);
        for (i, &row) in (0..).zip(rows) {
            let (vector, lane) = ((i * breadth / width) as usize, i * breadth % width);
            let own = b.shuffle(totals[vector], totals[(vector + 1) % totals.len()], lane..lane + breadth);
            let point = Point::across(row, columns[0], breadth);
            e.write(self.out, &point, b.add(e.fetch(self.out, &point), own));
        }
    }

    /// Adds up the lanes of each vector, and gives the totals side by side. Each round adds neighbouring lanes of
    /// two vectors at once, so the whole costs about one addition for each vector.
    fn add_lanes(&self, vectors: Vec<Reg>) -> Vec<Reg> {
        let (b, width) = (self.e.b, self.e.width);
        let halve = |pair: &[Reg]| {
            let every_other = |first| b.shuffle(pair[0], pair[pair.len() - 1], (first..2 * width).step_by(2));
            b.add(every_other(0), every_other(1))
        };
        (0..width.ilog2()).fold(vectors, |vectors, _| vectors.chunks(2).map(halve).collect())
    }
}
