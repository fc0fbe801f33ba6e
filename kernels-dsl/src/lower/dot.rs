//! The operator `@`.

use super::Lowering;
use super::shape::check_shape;
use super::value::{Num, Operand};
use crate::Diagnostic;
use crate::diagnostic::{Loc, Result};
use tilewright_ir::{Elem, MAX_INTEGER_DEPTH, Op, Scalar, Type};

/// A batched dot is one dot for each matrix.
const LARGEST_BATCH: u32 = 64;

impl Lowering<'_> {
    pub(super) fn dot(&mut self, a: Operand, b: Operand, loc: Loc) -> Result<Num> {
        let (left, right) = (self.ty(a.num), self.ty(b.num));
        let refuse = |message: String| self.with_types(Diagnostic::at(loc, message), &[a, b]);
        let (&[ref left_batch @ .., rows, inner], &[ref right_batch @ .., other_inner, columns]) =
            (&left.shape[..], &right.shape[..])
        else {
            return Err(refuse("`@` takes two tiles of 2 axes, or of 3 for a batch".to_owned()));
        };
        if inner != other_inner {
            let error = refuse(format!("`@` takes [M, K] and [K, N], but K is {inner} and {other_inner} here"));
            return Err(if inner == columns { error.help("transpose the right side with `.T`") } else { error });
        }
        if left.elem != right.elem || !(left.elem.is_float() || left.elem == Elem::I8) {
            let error = refuse("`@` takes one float type on both sides, or `i8`".to_owned());
            return Err(error.help("cast a side, as in `bf16(x)`; the sums of floats are `f32` whatever the type"));
        }
        let count = match (left_batch, right_batch) {
            ([], []) => {
                return check_shape(&[rows, columns], loc).and_then(|()| self.matrix_product(a.num, b.num, loc));
            }
            (&[count], []) | ([], &[count]) if count <= LARGEST_BATCH => count,
            (&[count], &[other]) if count == other && count <= LARGEST_BATCH => count,
            _ => {
                return Err(refuse(format!(
                    "the sides of a batched `@` have one batch axis, of one length up to {LARGEST_BATCH}"
                )));
            }
        };
        check_shape(&[count, rows, columns], loc)?;
        let mut products = Vec::new();
        for number in (0..count as i32).map(Num::of) {
            let mut matrix =
                |tile: Num, batch: &[u32]| if batch.is_empty() { Ok(tile) } else { self.take(tile, 0, number, loc) };
            let (a, b) = (matrix(a.num, left_batch)?, matrix(b.num, right_batch)?);
            let product = self.matrix_product(a, b, loc)?;
            products.push(self.expand(product, 0));
        }
        self.concat(&products, 0, loc)
    }

    fn matrix_product(&mut self, a: Num, b: Num, loc: Loc) -> Result<Num> {
        let (left, columns) = (self.ty(a), self.ty(b).shape[1]);
        let (depth, ty) = (left.shape[1], Type::tile(left.elem.sums(), &[left.shape[0], columns]));
        let longest = if left.elem == Elem::I8 { MAX_INTEGER_DEPTH } else { depth };
        let mut sums = None;
        for first in (0..depth).step_by(longest as usize) {
            let (start, len) = (Num::of(first as i32), longest.min(depth - first));
            let parts = if len == depth {
                [a, b]
            } else {
                [self.slice(a, 1, start, len, loc)?, self.slice(b, 0, start, len, loc)?]
            };
            let [a, b] = parts.map(|part| self.value(part));
            let acc = sums.unwrap_or_else(|| self.emit().splat(Scalar::zero(ty.elem), &ty.shape));
            sums = Some(self.emit().value(Op::Dot { a, b, acc }, ty.clone()));
        }
        Ok(Num::Value(sums.expect("a tile has no empty axis")))
    }
}
