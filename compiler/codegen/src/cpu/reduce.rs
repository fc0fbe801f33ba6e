//! Reductions and running sums. Every row of a tile is combined in the same order.

use super::emitter::{Buffer, Emitter, Reg};
use super::loops::{Point, innermost};
use tilewright_ir::{Op, ReduceOp, Value};

impl Emitter<'_> {
    pub fn reduce(&self, op: &Op, how: ReduceOp, value: Value, axis: usize, result: Value) {
        let (b, ty) = (self.b, self.kernel.ty(value));
        let (len, identity) = (ty.shape[axis], self.math.constant(how.identity(ty.elem), 1));
        let combine = |x, y| self.math.binary(how.binary(), x, y);
        // Vectorise along the reduced axis if it is contiguous, and otherwise along the result.
        let along = innermost(&ty.shape) == Some(axis);
        let step = if along { self.width.min(len.next_power_of_two()) } else { 1 };
        self.define(op, result, if along { 1 } else { self.width }, |out| {
            let width = step * out.lanes;
            let mut total = self.fold(len, step, vec![b.splat(identity, width)], |start, lanes, total| {
                let mut point = if along { Point { axis, lanes, ..out.clone() } } else { out.clone() };
                point.at.insert(axis, start);
                point.axis += usize::from(!along && out.axis >= axis);
                vec![combine(total[0], self.pad(self.read(value, &point), width, identity))]
            })[0];
            while total.ty.lanes > out.lanes {
                let half = total.ty.lanes / 2;
                total = combine(b.shuffle(total, total, 0..half), b.shuffle(total, total, half..2 * half));
            }
            total
        });
    }

    pub fn scan(&self, value: Value, axis: usize, out: &Buffer) {
        let (b, ty) = (self.b, self.math.ty(out.ty.elem));
        let along = innermost(&out.ty.shape) == Some(axis);
        let mut lines = out.ty.shape.clone();
        let len = std::mem::replace(&mut lines[axis], 1);
        let (step, across) = if along { (self.width, 1) } else { (1, self.width) };
        self.sweep(&lines, across, |line| {
            self.fold(len, step, vec![b.zero(ty.vector(line.lanes))], |start, lanes, before| {
                let mut point = if along { Point { axis, lanes, ..line.clone() } } else { line.clone() };
                point.at[axis] = start;
                let own = self.read(value, &point);
                let sums = b.add(b.splat(before[0], point.lanes), if along { self.running_sum(own) } else { own });
                self.write(out, &point, sums);
                vec![if along { b.extract(sums, lanes - 1) } else { sums }]
            });
        });
    }

    /// Across the lanes, by adding copies shifted by 1, 2, 4, ... lanes.
    fn running_sum(&self, vector: Reg) -> Reg {
        let (b, lanes) = (self.b, vector.ty.lanes);
        (0..lanes.next_power_of_two().ilog2()).fold(vector, |sums, round| {
            let shifted = (0..lanes).map(|lane| lane.checked_sub(1 << round).unwrap_or(lanes));
            b.add(sums, b.shuffle(sums, b.zero(sums.ty), shifted))
        })
    }
}
