//! `acc + a @ b` by blocks of sums that stay in registers. Products and sums are `f32`.
//!
//! `a` is widened into scratch memory first. Then `inner` reads `b` in place along K, or `outer` reads it along N.
//! Within either, every element's products are added in the same order, so a row's result does not depend on its
//! position in the tile or on the other rows.

mod inner;
mod outer;

use super::emitter::{Buffer, Emitter, Reg};
use super::loops::Point;
use tilewright_ir::{Elem, Type, Value};

struct Dot<'e> {
    e: &'e Emitter<'e>,
    /// `[m, k]` in `f32`, with its rows padded.
    a: Buffer,
    b: Value,
    out: &'e Buffer,
    m: u32,
    n: u32,
    k: u32,
}

/// The size that cuts `len` into the fewest runs of at most `most`, as evenly as one size can.
fn even_runs(len: u32, most: u32) -> u32 {
    len.div_ceil(len.div_ceil(most))
}

impl Emitter<'_> {
    pub fn dot(&self, a: Value, b: Value, acc: Value, out: &Buffer) {
        let ([m, n], k) = ([out.ty.shape[0], out.ty.shape[1]], self.kernel.ty(a).shape[1]);
        // A pitch of an odd number of vectors avoids cache set conflicts between rows.
        let pitch = if k < self.width { k } else { (k.div_ceil(self.width) | 1) * self.width };
        let wide = self.temporary(&Type::tile(Elem::F32, &[m, pitch]));
        self.sweep(&[m, k], self.width, |point| self.write(&wide, point, self.read_wide(a, point)));
        self.copy(acc, out);
        let dot = Dot { e: self, a: wide, b, out, m, n, k };
        let along_k = self.grain(b) == Some(0);
        // `inner` pays a horizontal reduction for each output, and `outer` a transpose for each element of `b`. Past 32
        // rows `outer` wins at any K, because it loads less for each product.
        if along_k && (m <= 4 || m <= 32 && 16 * m <= k) { dot.inner() } else { dot.outer(along_k) }
    }

    fn read_wide(&self, value: Value, point: &Point) -> Reg {
        self.math.cast(self.read(value, point), self.kernel.ty(value).elem, Elem::F32)
    }
}

impl Dot<'_> {
    /// `count` positions from `start`.
    fn positions(&self, start: Reg, count: u32) -> Vec<Reg> {
        (0..count).map(|i| self.e.b.add_const(start, i.into())).collect()
    }
}
