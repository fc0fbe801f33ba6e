//! `reduce` and `scan`, which combine the elements of an axis by a function of the user's.
//!
//! Both work up a tree, whose levels are the prime factors of the axis's length. Each call of the function takes earlier elements on
//! the left, so it must be associative, but need not be commutative or have an identity.

use super::Lowering;
use super::slices::replaced;
use super::value::{Num, Val};
use crate::Diagnostic;
use crate::ast::{CallExpr, ExprKind, Name};
use crate::diagnostic::{Loc, Result};
use tilewright_ir::{BinaryOp, CompareOp};

/// A level of the tree inlines the function once for each of its branches.
const WIDEST_LEVEL: u32 = 128;

/// The user's function, and whether it takes tuples.
#[derive(Clone, Copy)]
struct Combiner<'a> {
    name: &'a Name,
    takes_tuples: bool,
    loc: Loc,
}

impl Combiner<'_> {
    fn pack<'v>(self, tiles: &[Num]) -> Val<'v> {
        if self.takes_tuples { Val::Tuple(tiles.iter().map(|&tile| tile.into()).collect()) } else { tiles[0].into() }
    }
}

impl<'a> Lowering<'a> {
    pub(super) fn combine(&mut self, call: &'a CallExpr, is_scan: bool, loc: Loc) -> Result<Val<'a>> {
        let ExprKind::Name(name) = &call.args[2].kind else { unreachable!("the checker has found a function here") };
        let (given, axis) = ((self.expr(&call.args[0])?, call.args[0].loc), self.expr(&call.args[1])?);
        let (combiner, operands) =
            (Combiner { name, takes_tuples: matches!(given.0, Val::Tuple(_)), loc }, self.tiles_of(&given)?);
        let shape = self.joint_shape(&operands, loc)?;
        let axis = self.axis(&axis, shape.len(), call.args[1].loc)?;
        self.at(loc);
        let widen = |num: Num| {
            let wide = self.cast(num, self.elem(num).arithmetic());
            self.broadcast(wide, &shape)
        };
        let mut totals: Vec<Num> = operands.iter().map(|operand| operand.num).map(widen).collect();
        let (mut prefixes, mut groups) = (totals.clone(), shape[axis]);
        while groups > 1 {
            let Some(width) = (2..=WIDEST_LEVEL).find(|&width| groups.is_multiple_of(width)) else {
                let message =
                    format!("an axis of {} has a prime factor above {WIDEST_LEVEL}, the limit here", shape[axis]);
                return Err(Diagnostic::at(loc, message).help("pad the tile, best to a power of two"));
            };
            groups /= width;
            let grouped: Vec<_> =
                totals.iter().map(|&it| self.reshaped(it, &replaced(&shape, axis, &[groups, width]))).collect();
            let branch = |this: &mut Self, number: u32| {
                grouped
                    .iter()
                    .map(|&it| this.take(it, axis + 1, Num::of(number as i32), loc))
                    .collect::<Result<Vec<_>>>()
            };
            // For each branch after the first, the total of those before it.
            let mut before = vec![branch(self, 0)?];
            for number in 1..width {
                let own = branch(self, number)?;
                before.push(self.combined(combiner, &before[before.len() - 1], &own)?);
            }
            totals = before.pop().expect("a level has branches");
            if is_scan {
                prefixes = self.extend_prefixes(combiner, &prefixes, &before, axis)?;
            }
        }
        let dropped = replaced(&shape, axis, &[]);
        Ok(combiner.pack(&if is_scan {
            prefixes
        } else {
            totals.iter().map(|&it| self.reshaped(it, &dropped)).collect()
        }))
    }

    /// Makes the prefixes within each branch of a level into those within its group.
    fn extend_prefixes(
        &mut self,
        combiner: Combiner<'a>,
        prefixes: &[Num],
        before: &[Vec<Num>],
        axis: usize,
    ) -> Result<Vec<Num>> {
        let (shape, groups, width) =
            (self.ty(prefixes[0]).shape, self.ty(before[0][0]).shape[axis], before.len() as u32 + 1);
        let run = shape[axis] / groups / width;
        let positions = Num::Value(self.emit().iota(shape[axis]));
        let runs = self.apply(BinaryOp::Div, positions, Num::of(run as i32));
        let branches = self.apply(BinaryOp::Rem, runs, Num::of(width as i32));
        let from_branch = |this: &mut Self, number: usize, new: &[Num], old: &[Num]| -> Vec<Num> {
            let (branches, mut b) = (this.value(branches), this.emit());
            let first = b.splat(number as i32, &shape[axis..=axis]);
            let is_new = b.compare(CompareOp::Le, first, branches);
            let is_new = b.broadcast(is_new, &[axis], &shape);
            let pick = |(&new, &old): (&Num, &Num)| {
                let [new, old] = [new, old].map(|num| this.value(num));
                Num::Value(this.emit().select(is_new, new, old))
            };
            new.iter().zip(old).map(pick).collect()
        };
        let mut earlier: Vec<Num> = Vec::new();
        for (number, totals) in (1..).zip(before) {
            let repeat = |&total: &Num| {
                let column = self.expand(total, axis + 1);
                let repeated = self.broadcast(column, &replaced(&shape, axis, &[groups, width * run]));
                self.reshaped(repeated, &shape)
            };
            let repeated: Vec<_> = totals.iter().map(repeat).collect();
            earlier = if number == 1 { repeated } else { from_branch(self, number, &repeated, &earlier) };
        }
        let extended = self.combined(combiner, &earlier, prefixes)?;
        Ok(from_branch(self, 1, &extended, prefixes))
    }

    /// Calls the function, whose results must have the types of its arguments.
    fn combined(
        &mut self,
        combiner @ Combiner { name, loc, .. }: Combiner<'a>,
        left: &[Num],
        right: &[Num],
    ) -> Result<Vec<Num>> {
        let result = self.call_with(name, vec![(combiner.pack(left), loc), (combiner.pack(right), loc)], loc)?;
        let results = self.tiles_of(&(result.clone(), name.ident.loc))?;
        if results.len() != left.len() {
            let wanted = format!("`{}` to give {}", name.ident.text, self.describe(&combiner.pack(left)));
            return Err(self.expected(&wanted, &result, name.ident.loc));
        }
        self.at(loc);
        let fit = |(result, &like)| {
            let ty = self.ty(like);
            self.coerce(result, &ty, ty.elem.name(), loc)
        };
        results.into_iter().zip(left).map(fit).collect()
    }
}
