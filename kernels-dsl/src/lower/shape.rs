//! Broadcasting, and the other ways to rearrange a tile.

use super::Lowering;
use super::value::{Num, Operand, Val};
use crate::diagnostic::{Loc, Result, counted};
use crate::{Diagnostic, MAX_RANK};
use tilewright_ir::{Elem, MAX_TILE_ELEMENTS, Op, Shape, Type};

/// Checks the limits on a tile's shape. Every new shape must go through this.
pub(super) fn check_shape(shape: &[u32], loc: Loc) -> Result<()> {
    let refuse = |limit: String| Diagnostic::at(loc, format!("a tile of shape {shape:?} is too large: {limit}"));
    if shape.len() > MAX_RANK {
        return Err(refuse(format!("the limit is {MAX_RANK} axes")));
    }
    if Type::tile(Elem::I32, shape).elements() > MAX_TILE_ELEMENTS {
        let error = refuse(format!("the limit is {MAX_TILE_ELEMENTS} elements"));
        return Err(error.help("work through it in pieces, as in `for k in range(K by 1024)`"));
    }
    Ok(())
}

/// NumPy's rule: shapes line up at their last axes, and an axis that is missing or 1 long is repeated.
pub(super) fn common_shape(a: &[u32], b: &[u32]) -> Option<Shape> {
    let (long, short) = if a.len() < b.len() { (b, a) } else { (a, b) };
    let padded = std::iter::repeat_n(&1, long.len() - short.len()).chain(short);
    long.iter().zip(padded).map(|(&a, &b)| (a == b || a == 1 || b == 1).then_some(a.max(b))).collect()
}

impl Lowering<'_> {
    /// The shape that all operands broadcast to.
    pub(super) fn joint_shape(&self, operands: &[Operand], loc: Loc) -> Result<Shape> {
        let joint =
            operands.iter().try_fold(Shape::SCALAR, |shape, next| common_shape(&shape, &self.ty(next.num).shape));
        let Some(shape) = joint else {
            let shapes = operands.iter().map(|operand| self.ty(operand.num).shape).filter(|shape| !shape.is_empty());
            let shapes: Vec<_> = shapes.map(|shape| format!("{shape:?}")).collect();
            let error = Diagnostic::at(loc, format!("the shapes {} do not match", shapes.join(" and ")));
            let help = "shapes line up at their last axes; `x[:, None]` adds an axis to repeat along";
            return Err(self.with_types(error, operands).help(help));
        };
        check_shape(&shape, loc)?;
        Ok(shape)
    }

    /// Labels each operand with its type.
    pub(super) fn with_types(&self, error: Diagnostic, operands: &[Operand]) -> Diagnostic {
        operands.iter().fold(error, |error, operand| error.also(operand.loc, self.ty(operand.num).to_string()))
    }

    /// Broadcasts `num` to `shape`, which must be compatible.
    pub(super) fn broadcast(&mut self, num: Num, shape: &[u32]) -> Num {
        let rank = self.ty(num).shape.len();
        self.spread(num, (shape.len() - rank..shape.len()).collect(), shape)
    }

    /// Emits a broadcast. Nested broadcasts are merged, so `x[:, None] + y` needs only one.
    pub(super) fn spread(&mut self, num: Num, mut axes: Vec<usize>, shape: &[u32]) -> Num {
        if self.ty(num).shape == shape {
            return num;
        }
        let mut value = self.value(num);
        if let Some(Op::Broadcast { value: source, axes: inner }) = self.kernel.op_of(value) {
            (value, axes) = (*source, inner.iter().map(|&axis| axes[axis]).collect());
        }
        Num::Value(self.emit().broadcast(value, &axes, shape))
    }

    /// Reads the index of one of `rank` axes. Negative ones count from the last.
    pub(super) fn axis(&self, val: &Val, rank: usize, loc: Loc) -> Result<usize> {
        let axis = self.known_integer(val, loc)?;
        let counted_up = if axis < 0 { axis + rank as i32 } else { axis };
        usize::try_from(counted_up).ok().filter(|&axis| axis < rank).ok_or_else(|| {
            Diagnostic::at(loc, format!("there is no axis {axis} in a value of {}", counted(rank, "axis", "axes")))
        })
    }

    /// Axis `i` of the result is axis `order[i]` of `tile`, as in NumPy.
    pub(super) fn transpose(&mut self, tile: Operand, order: &[usize], loc: Loc) -> Result<Num> {
        let ty = self.ty(tile.num);
        let axes: Option<Vec<_>> =
            (0..ty.shape.len()).map(|axis| order.iter().position(|&from| from == axis)).collect();
        let Some(axes) = axes.filter(|axes| axes.len() == order.len()) else {
            return Err(Diagnostic::at(loc, format!("{order:?} does not name each axis of `{ty}` once")));
        };
        if axes.is_sorted() {
            return Ok(tile.num);
        }
        let value = self.value(tile.num);
        Ok(Num::Value(self.emit().transpose(value, &axes)))
    }

    pub(super) fn reshape(&mut self, tile: Operand, shape: &[u32], loc: Loc) -> Result<Num> {
        check_shape(shape, loc)?;
        let from = self.ty(tile.num);
        let to = Type::tile(from.elem, shape);
        if from.elements() != to.elements() {
            let (has, needs) = (from.elements(), to.elements());
            return Err(Diagnostic::at(
                loc,
                format!("`{from}` has {has} elements, but the shape {shape:?} has {needs}"),
            ));
        }
        Ok(self.reshaped(tile.num, shape))
    }
}
