//! Numbers the iterations of `tiles`, so that threads can each take a run of them.
//!
//! The last axis moves fastest. With `band` (Triton's `GROUP_SIZE_M`), the axis before it is cut into groups of that
//! many rows, and each group is traversed column by column.

use super::emitter::{Emitter, Reg};
use crate::mlir::Type;
use tilewright_ir::{MAX_DIM, Region, Value};

impl Emitter<'_> {
    /// The counts as 64-bit values, each raised to at least `least`.
    fn extents(&self, counts: &[Value], least: i32) -> Vec<Reg> {
        let b = self.b;
        counts.iter().map(|&count| b.zext(b.max(self.scalar(count), b.i32(least)), Type::I64)).collect()
    }

    pub fn count_tiles(&self, counts: &[Value]) -> Reg {
        let b = self.b;
        // Capping a product that is already too large keeps the next one from wrapping.
        let too_many = b.i64(i64::from(MAX_DIM) + 1);
        self.extents(counts, 0).into_iter().fold(b.i64(1), |product, extent| b.mul(b.min(product, too_many), extent))
    }

    pub fn run_tiles(&self, counts: &[Value], body: Region, band: u32, first: Reg, end: Reg) {
        let (b, extents, body) = (self.b, self.extents(counts, 1), &self.kernel.regions[body]);
        b.for_loop(first, end, b.i64(1), &[], |number, _| {
            let (mut indices, mut rest) = (extents.clone(), number);
            for index in indices.iter_mut().rev() {
                (*index, rest) = (b.rem(rest, *index), b.div(rest, *index));
            }
            if let ([.., row, column], &[.., rows, columns], 2..) = (&mut indices[..], &extents[..], band) {
                let band = b.i64(band.into());
                let below_top = b.rem(*row, band);
                let (top, place) = (b.sub(*row, below_top), b.add(b.mul(below_top, columns), *column));
                let height = b.min(band, b.sub(rows, top));
                (*row, *column) = (b.add(top, b.rem(place, height)), b.div(place, height));
            }
            body.params
                .iter()
                .zip(indices)
                .for_each(|(&param, index)| self.set_scalar(param, b.trunc(index, Type::I32)));
            self.insts(&body.insts);
            Vec::new()
        });
    }
}
