//! Inner products, for few rows and a K-major `b`, such as a model's weights during decoding.
//!
//! Each lane sums its own share of K, and the lanes are added at the end. `b` is read once from memory, with no copy.

use super::{Dot, even_runs};
use crate::cpu::access::Cache;
use crate::cpu::dequantize::Quantised;
use crate::cpu::emitter::Reg;
use crate::cpu::loops::Point;
use tilewright_ir::Op;

/// The columns of `b` that are read side by side.
const STREAMS: u32 = 4;
/// The hardware prefetchers reach full speed on streams of at least this many bytes, if a column has at least 1/32 of
/// them.
const LONG_STREAM_BYTES: u32 = 32 << 10;
/// How far each stream is prefetched.
const AHEAD_BYTES: u32 = 2 << 10;
/// A step along K takes a cache line of each column, and at most so many vectors.
const LINE_BYTES: u32 = 64;
const MOST_VECTORS: u32 = 8;
const THIN_BYTES: u32 = 4 * LINE_BYTES;

/// How `b` is read.
struct Right {
    /// The transpose of `b`, if that is decoded on the way.
    quantised: Option<Quantised>,
    /// The elements of a column in one step.
    step: u32,
    /// How many of those are widened at once. Bytes are cheapest to decode in full registers.
    piece: u32,
    /// Where `b` starts along K, if it is a thin slice of longer rows. The first such slice would wait for all the rows, and
    /// memory would be idle during the others. So each prefetches its share of the rows that follow, in the order of memory.
    slice_start: Option<Reg>,
}

impl Dot<'_> {
    pub(super) fn inner(&self) {
        let (e, b) = (self.e, self.e.b);
        // Half of the registers hold sums.
        let height = even_runs(self.m, e.cpu.vector_registers / 2 / STREAMS);
        let (share, column_bytes) = (self.n / STREAMS, e.stored_bytes(self.b).div_ceil(self.n));
        let quantised = match e.fusion.fused_op(self.b) {
            Some(Op::Transpose { value, axes }) if axes[..] == [1, 0] && e.fusion.is_fused(*value) => {
                e.quantised(*value)
            }
            _ => None,
        };
        let quantised = quantised.map(|tile| e.widen_factors(tile));
        // With many rows the products outweigh the rest of a step, so a longer one would only be more code.
        let vectors = (LINE_BYTES * self.k / column_bytes / e.width).min(MOST_VECTORS / height).max(1);
        let step = e.width << vectors.ilog2();
        let (piece, is_thin) = (if column_bytes == self.k { step } else { e.width }, column_bytes <= THIN_BYTES);
        let right = Right { quantised, step, piece, slice_start: e.slice_start(self.b).filter(|_| is_thin) };
        let steps_ahead = AHEAD_BYTES.div_ceil(column_bytes).min(4);
        let blocks = |first: Reg, count: u32, gap: u32, ahead: u32| {
            let columns: Vec<_> = (0..count).map(|j| b.add_const(first, (j * gap).into())).collect();
            e.runs(self.m, height, |row, rows| {
                self.inner_block(&right, &self.positions(row, rows), &columns, gap, ahead)
            });
        };
        if share.min(32) * column_bytes < LONG_STREAM_BYTES {
            return e.runs(self.n, STREAMS, |first, count| blocks(first, count, 1, steps_ahead * STREAMS));
        }
        // Each stream takes its own range of the columns, which gives a fifth more memory bandwidth than adjacent
        // columns do.
        e.runs(share, 1, |first, _| blocks(first, STREAMS, share, steps_ahead));
        e.runs(self.n % STREAMS, STREAMS, |_, count| blocks(b.i64((share * STREAMS).into()), count, 1, 1));
    }

    /// `columns` are `gap` apart. Those that lie `ahead` of them are prefetched.
    fn inner_block(&self, right: &Right, rows: &[Reg], columns: &[Reg], gap: u32, ahead: u32) {
        let (e, b, width) = (self.e, self.e.b, self.e.width);
        let zero = b.floats(1, 0.0);
        let zeros = vec![b.floats(width, 0.0); rows.len() * columns.len()];
        let piece = |k: Reg, len: u32, mut sums: Vec<Reg>| {
            for (j, &column) in columns.iter().enumerate() {
                let whole = match &right.quantised {
                    Some(tile) => e.reader().decode(tile, &Point::across(column, k, len)),
                    None => e.read_wide(self.b, &Point::down(k, column, len)),
                };
                for at in (0..len).step_by(width as usize) {
                    let lanes = width.min(len - at);
                    let right = if lanes == len { whole } else { b.shuffle(whole, whole, at..at + lanes) };
                    for (sum, &row) in sums[j..].iter_mut().step_by(columns.len()).zip(rows) {
                        let left = e.fetch(&self.a, &Point::across(row, b.add_const(k, at.into()), lanes));
                        *sum = e.math.fma(e.pad(left, width, zero), e.pad(right, width, zero), *sum);
                    }
                }
            }
            sums
        };
        let sums = e.fold(self.k, right.step, zeros, |k, len, sums| {
            for &column in columns {
                e.prefetch(self.b, &Point::down(k, b.add_const(column, ahead.into()), 1), Cache::First);
                if let Some(start) = right.slice_start {
                    let place = b.add(b.mul_const(start, i64::from(self.n) - 1), b.mul_const(column, self.k.into()));
                    e.prefetch(self.b, &Point::down(b.add(place, k), b.i64(self.n.into()), 1), Cache::Second);
                }
            }
            let starts = (0..len).step_by(right.piece as usize);
            starts.fold(sums.to_vec(), |sums, at| piece(b.add_const(k, at.into()), right.piece.min(len - at), sums))
        });
        let (totals, run) = (self.add_lanes(sums), if gap == 1 { columns.len() } else { 1 });
        let starts = rows.iter().flat_map(|&row| columns.iter().step_by(run).map(move |&column| (row, column)));
        for (i, (row, column)) in (0u32..).step_by(run).zip(starts) {
            let (vector, lane, point) = ((i / width) as usize, i % width, Point::across(row, column, run as u32));
            let own = b.shuffle(totals[vector], totals[(vector + 1) % totals.len()], lane..lane + point.lanes);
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
