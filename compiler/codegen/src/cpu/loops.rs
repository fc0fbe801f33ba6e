//! Loops over tiles. Shapes are static, so a row's tail is one more copy of the body with fewer lanes, and no lane
//! ever lies outside its tile.

use super::MAX_OPERATIONS;
use super::emitter::{Emitter, Reg};
use crate::mlir::Builder;

/// A vector's worth of a tile: `lanes` elements from the position `at`, along `axis`. They start at a multiple of
/// `lanes.next_power_of_two()`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Point {
    /// An `i64` for each axis.
    pub at: Vec<Reg>,
    pub axis: usize,
    pub lanes: u32,
}

impl Point {
    pub fn scalar(at: Vec<Reg>) -> Point {
        Point { at, axis: 0, lanes: 1 }
    }

    /// Along a row of a matrix.
    pub fn across(row: Reg, column: Reg, lanes: u32) -> Point {
        Point { at: vec![row, column], axis: 1, lanes }
    }

    /// Along a column of a matrix.
    pub fn down(row: Reg, column: Reg, lanes: u32) -> Point {
        Point { at: vec![row, column], axis: 0, lanes }
    }

    /// The point of another tile, each of whose axes follows the given one of this tile, or stays at `zero`.
    pub fn project(&self, axes: impl IntoIterator<Item = Option<usize>>, zero: Reg) -> Point {
        let axes: Vec<_> = axes.into_iter().collect();
        let at = axes.iter().map(|axis| axis.map_or(zero, |axis| self.at[axis])).collect();
        match axes.iter().position(|&axis| axis == Some(self.axis)) {
            Some(axis) if self.lanes > 1 => Point { at, axis, lanes: self.lanes },
            _ => Point::scalar(at),
        }
    }

    /// The point of a tile whose last axis has one element for every `factor` here, a power of two.
    pub fn coarsened(&self, b: &Builder, factor: u32) -> Point {
        let (mut point, last) = (self.clone(), self.at.len() - 1);
        point.at[last] = b.shr(self.at[last], factor.ilog2());
        if self.axis == last {
            point.lanes = self.lanes.div_ceil(factor);
        }
        point
    }

    /// How many lanes run along `axis`.
    pub fn lanes_along(&self, axis: usize) -> u32 {
        if axis == self.axis { self.lanes } else { 1 }
    }
}

/// The axis along which a row-major tile is contiguous; `None` if the tile has one element.
pub fn innermost(shape: &[u32]) -> Option<usize> {
    shape.iter().rposition(|&len| len > 1)
}

impl Emitter<'_> {
    /// Runs `body(start, size, carried)` over `0..len` in runs of `step` and a shorter last one.
    pub fn fold(&self, len: u32, step: u32, init: Vec<Reg>, body: impl Fn(Reg, u32, &[Reg]) -> Vec<Reg>) -> Vec<Reg> {
        if self.b.size() > MAX_OPERATIONS {
            // The kernel will be refused for its size, so skipping its loops saves time.
            return init;
        }
        let (b, whole) = (self.b, len - len % step);
        let (zero, end) = (b.i64(0), b.i64(whole.into()));
        let carried = match len / step {
            0 => init,
            1 => body(zero, step, &init),
            _ => b.for_loop(zero, end, b.i64(step.into()), &init, |start, carried| body(start, step, carried)),
        };
        if whole < len { body(end, len - whole, &carried) } else { carried }
    }

    /// As [`Emitter::fold`], carrying nothing.
    pub fn runs(&self, len: u32, step: u32, body: impl Fn(Reg, u32)) {
        self.fold(len, step, Vec::new(), |start, size, _| {
            body(start, size);
            Vec::new()
        });
    }

    /// Visits all of a tile in row-major order, up to `width` elements at a time.
    pub fn sweep(&self, shape: &[u32], width: u32, body: impl Fn(&Point)) {
        self.sweep_from(shape, width, &Point::scalar(vec![self.b.i64(0); shape.len()]), 0, &body);
    }

    fn sweep_from(&self, shape: &[u32], width: u32, outer: &Point, first: usize, body: &dyn Fn(&Point)) {
        let Some(axis) = (first..shape.len()).find(|&axis| shape[axis] > 1) else { return body(outer) };
        self.runs(shape[axis], if innermost(shape) == Some(axis) { width } else { 1 }, |start, lanes| {
            let mut point = Point { at: outer.at.clone(), axis: if lanes > 1 { axis } else { 0 }, lanes };
            point.at[axis] = start;
            self.sweep_from(shape, width, &point, axis + 1, body);
        });
    }

    /// `value` with the lanes of the scalar `filler` added, up to `lanes`.
    pub fn pad(&self, value: Reg, lanes: u32, filler: Reg) -> Reg {
        let b = self.b;
        match value.ty.lanes {
            have if have == lanes => value,
            1 => b.insert(b.splat(filler, lanes), 0, value),
            have => b.shuffle(value, b.splat(filler, have), (0..lanes).map(|lane| lane.min(have))),
        }
    }
}
