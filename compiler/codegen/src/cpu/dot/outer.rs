//! Outer products, for many rows or an N-major `b`.
//!
//! Each step of K multiplies a few elements of `a`, broadcast, by a few vectors of `b`. Where more than one block of
//! rows reads `b`, a panel of its columns is first packed into scratch memory as `f32`, and stays in cache for all.

use super::{Dot, even_runs};
use crate::cpu::access::Cache;
use crate::cpu::emitter::{Buffer, Reg};
use crate::cpu::loops::Point;
use crate::mlir;
use tilewright_ir::{Elem, Type};

impl Dot<'_> {
    pub(super) fn outer(&self, along_k: bool) {
        let (e, b) = (self.e, self.e.b);
        // Three quarters of the registers hold sums: 6 rows by 4 vectors with 32 registers, 6 by 2 with 16.
        let vectors = even_runs(self.n.div_ceil(e.width), e.cpu.vector_registers / 8);
        let height = even_runs(self.m, (e.cpu.vector_registers * 3 / 4 / vectors).min(12));
        let breadth = vectors * e.width;
        let panel = (along_k || self.m > height).then(|| e.temporary(&Type::tile(Elem::F32, &[self.k, breadth])));
        e.runs(self.n, breadth, |first, columns| {
            match &panel {
                Some(panel) if along_k => self.pack_transposed(panel, first, columns),
                Some(panel) => e.runs(self.k, 1, |k, _| {
                    e.runs(columns, e.width, |column, lanes| {
                        let from = Point::across(k, b.add(first, column), lanes);
                        e.write(panel, &Point::across(k, column, lanes), e.read_wide(self.b, &from));
                    });
                }),
                None => {}
            }
            e.runs(self.m, height, |row, rows| {
                self.outer_block(&self.positions(row, rows), first, columns, panel.as_ref(), |k| {
                    if along_k {
                        self.prefetch_share(b.add_const(first, breadth.into()), breadth, height, row, k);
                    }
                });
            });
        });
    }

    /// Prefetches the panel of `breadth` columns from `first` while the one before it is in use, so that packing does
    /// not wait for memory. Each block of rows takes a share of the columns, and visits them in turn as `k` advances.
    fn prefetch_share(&self, first: Reg, breadth: u32, height: u32, row: Reg, k: Reg) {
        let (e, b) = (self.e, self.e.b);
        let steps_per_line = 64 / e.kernel.ty(self.b).elem.bytes();
        let share = breadth.div_ceil(self.m.div_ceil(height)).next_power_of_two().min(steps_per_line);
        let own = b.rem(b.mul_const(b.div(row, b.i64(height.into())), share.into()), b.i64(breadth.into()));
        let column = b.add(b.add(first, own), b.and_const(k, (share - 1).into()));
        e.prefetch(self.b, &Point::down(k, column, 1), Cache::Second);
    }

    fn outer_block(&self, rows: &[Reg], first: Reg, columns: u32, panel: Option<&Buffer>, meanwhile: impl Fn(Reg)) {
        let (e, b) = (self.e, self.e.b);
        let vectors = |row: Reg, first: Reg| {
            let point = move |at: u32| Point::across(row, b.add_const(first, at.into()), e.width.min(columns - at));
            (0..columns).step_by(e.width as usize).map(point)
        };
        let points: Vec<_> = rows.iter().flat_map(|&row| vectors(row, first)).collect();
        let before = points.iter().map(|point| e.fetch(self.out, point)).collect();
        let after = e.fold(self.k, 1, before, |k, _, sums| {
            meanwhile(k);
            let right: Vec<_> = match panel {
                Some(panel) => vectors(k, b.i64(0)).map(|point| e.fetch(panel, &point)).collect(),
                None => vectors(k, first).map(|point| e.read_wide(self.b, &point)).collect(),
            };
            let mut sums = sums.to_vec();
            for (&row, sums) in rows.iter().zip(sums.chunks_mut(right.len())) {
                let left = e.fetch(&self.a, &Point::across(row, k, 1));
                for (sum, &right) in sums.iter_mut().zip(&right) {
                    *sum = e.math.fma(b.splat(left, right.ty.lanes), right, *sum);
                }
            }
            sums
        });
        points.iter().zip(after).for_each(|(point, sum)| e.write(self.out, point, sum));
    }

    /// Packs a K-major `b` by transposing squares of 32-bit words in registers. Narrow elements stay packed in their
    /// words, which divides the number of shuffles.
    fn pack_transposed(&self, panel: &Buffer, first: Reg, columns: u32) {
        let (e, b, elem) = (self.e, self.e.b, self.e.kernel.ty(self.b).elem);
        let (ty, per_word, words) = (e.math.ty(elem), 4 / elem.bytes(), mlir::Type::I32.vector(e.width));
        e.runs(columns, e.width, |column, count| {
            e.runs(self.k, e.width * per_word, |k, depth| {
                let line = |column| {
                    let elements = e.read(self.b, &Point::down(k, column, depth));
                    b.bitcast(e.pad(elements, e.width * per_word, b.zero(ty)), words)
                };
                let mut square: Vec<_> = self.positions(b.add(first, column), count).into_iter().map(line).collect();
                square.resize(e.width as usize, b.zero(words));
                let square = self.transpose(square);
                for (i, k) in (0..).zip(self.positions(k, depth)) {
                    let word = square[(i / per_word) as usize];
                    let bits =
                        if per_word == 1 { word } else { b.trunc(b.shr(word, i % per_word * ty.lane_bits()), ty) };
                    let wide = e.math.cast(e.math.bitcast(bits, elem), elem, Elem::F32);
                    e.write(panel, &Point::across(k, column, e.width), wide);
                }
            });
        });
    }

    /// Each round swaps one bit of the vector's number with the same bit of the lane's.
    fn transpose(&self, square: Vec<Reg>) -> Vec<Reg> {
        let (b, width) = (self.e.b, self.e.width);
        (0..width.ilog2()).map(|round| 1 << round).fold(square, |square, bit: u32| {
            let vector = |i: u32| {
                let picks = (0..width).map(|lane| (lane & !bit | i & bit) + if lane & bit == 0 { 0 } else { width });
                b.shuffle(square[(i & !bit) as usize], square[(i | bit) as usize], picks)
            };
            (0..width).map(vector).collect()
        })
    }
}
