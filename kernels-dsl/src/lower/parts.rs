//! The built-in functions that take or give several tiles: `split`, `concat`, `stack` and `zip`.

use super::Lowering;
use super::call::Argument;
use super::slices::replaced;
use super::value::{Num, Operand, Span, Val};
use crate::Diagnostic;
use crate::diagnostic::{Loc, Result};
use crate::parser::MAX_LIST;
use tilewright_ir::{BinaryOp, CompareOp, Type};

impl<'a> Lowering<'a> {
    pub(super) fn split(&mut self, args: &[Argument], loc: Loc) -> Result<Val<'a>> {
        let (tile, count) = (self.number(&args[0])?, self.length(&args[1].0, args[1].1)?);
        let shape = self.ty(tile.num).shape;
        let axis = self.axis(&args[2].0, shape.len(), args[2].1)?;
        if !shape[axis].is_multiple_of(count) || !(2..=MAX_LIST).contains(&(count as usize)) {
            let error = Diagnostic::at(
                args[1].1,
                format!("an axis of {} cannot be split into {count} equal parts", shape[axis]),
            );
            return Err(error.help(format!("`split` gives 2 to {MAX_LIST} parts; take any other as in `x[:, 0:48]`")));
        }
        let len = shape[axis] / count;
        let part =
            |number| Ok(Val::Num(self.slice(tile.num, axis, Num::of((number * len) as i32), len, loc)?, tile.mark));
        (0..count).map(part).collect::<Result<_>>().map(Val::Tuple)
    }

    /// `concat`, or `stack` if the axis `is_new`.
    pub(super) fn join_tiles(&mut self, args: &[Argument], is_new: bool, loc: Loc) -> Result<Val<'a>> {
        let tiles = self.tiles_of(&args[0]).and_then(|tiles| match args[0].0 {
            Val::Tuple(_) => Ok(tiles),
            _ => Err(self.expected("a tuple of tiles, as in `(a, b)`", &args[0].0, args[0].1)),
        })?;
        let first = self.ty(tiles[0].num);
        let axis = self.axis(&args[1].0, first.shape.len() + usize::from(is_new), args[1].1)?;
        let rest = |ty: &Type| {
            if is_new || axis >= ty.shape.len() { ty.shape.to_vec() } else { replaced(&ty.shape, axis, &[0]) }
        };
        let mut types = tiles.iter().map(|tile| self.ty(tile.num));
        if let Some(other) = types.find(|ty| ty.elem != first.elem || rest(ty) != rest(&first)) {
            let error =
                Diagnostic::at(args[0].1, format!("`{first}` and `{other}` cannot be joined along axis {axis}"));
            return Err(error.help("the tiles need one element type, and one length along each other axis"));
        }
        let nums: Vec<_> =
            tiles.iter().map(|tile| if is_new { self.expand(tile.num, axis) } else { tile.num }).collect();
        let joined = self.concat(&nums, axis, loc)?;
        Ok(Val::Num(joined, self.inherit(&tiles, joined)?))
    }

    /// One tile, or those of a tuple, which is not empty.
    pub(super) fn tiles_of(&self, (val, loc): &Argument) -> Result<Vec<Operand>> {
        match val {
            Val::Tuple(items) if !items.is_empty() => items.iter().map(|item| self.operand_of(item, *loc)).collect(),
            _ => Ok(vec![self.operand_of(val, *loc)?]),
        }
    }

    /// Indices as `i32` tiles of one shape.
    pub(super) fn zip(&mut self, args: &[Argument], loc: Loc) -> Result<Val<'a>> {
        let mut all = Vec::new();
        for (val, loc) in args {
            let positions =
                if let Val::Span(span) = val { self.span_positions(*span) } else { self.position(val, *loc)? };
            all.push(positions.at(*loc));
        }
        let shape = self.joint_shape(&all, loc)?;
        Ok(Val::Zip(all.iter().map(|it| self.broadcast(it.num, &shape)).collect()))
    }

    /// Those from the span's end on are -1.
    fn span_positions(&mut self, Span { start, len, end }: Span) -> Num {
        let offsets = Num::Value(self.emit().iota(len));
        let positions = self.apply(BinaryOp::Add, offsets, start);
        let Some(end) = end.map(|end| self.broadcast(end, &[len])) else { return positions };
        let ([positions, end], mut b) = ([positions, end].map(|num| self.value(num)), self.emit());
        let (is_inside, nowhere) = (b.compare(CompareOp::Lt, positions, end), b.splat(-1, &[len]));
        Num::Value(b.select(is_inside, positions, nowhere))
    }
}
