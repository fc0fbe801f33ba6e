//! Takes parts of tiles, and joins tiles.
//!
//! Neither is an instruction. A part of a load is a smaller load. Any other is an exact sum of bits over a `where`, which costs
//! nothing along registers, and a shuffle along lanes.

use super::Lowering;
use super::shape::check_shape;
use super::value::{Num, Operand, Span, Val};
use crate::Diagnostic;
use crate::ast::Subscript;
use crate::diagnostic::{Loc, Result, counted};
use tilewright_ir::{BinaryOp, CompareOp, Elem, Index, MAX_TILE_ELEMENTS, Op, ReduceOp, Scalar, Type, Value};

/// How many operations back the alignment of a run-time start is followed.
const ALIGNMENT_DEPTH: u32 = 10;

fn gcd(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// `shape` with its axis replaced by some others.
pub(super) fn replaced(shape: &[u32], axis: usize, by: &[u32]) -> Vec<u32> {
    [&shape[..axis], by, &shape[axis + 1..]].concat()
}

impl<'a> Lowering<'a> {
    /// A tile's subscripts: `:`, `None`, and any index that a tensor takes.
    pub(super) fn subscript(&mut self, tile: Operand, subscripts: &'a [Subscript], loc: Loc) -> Result<Num> {
        let (ty, mut num, mut axis) = (self.ty(tile.num), tile.num, 0);
        let given = subscripts.iter().filter(|it| !matches!(it, Subscript::NewAxis(_))).count();
        if given != ty.shape.len() {
            let (has, given) = (counted(ty.shape.len(), "axis", "axes"), counted(given, "index", "indices"));
            return Err(Diagnostic::at(loc, format!("`{ty}` has {has}, but {given} here")));
        }
        for subscript in subscripts {
            let (shape, place) = (self.ty(num).shape, subscript.loc());
            let index = match subscript {
                Subscript::NewAxis(_) => {
                    (num, axis) = (self.expand(num, axis), axis + 1);
                    continue;
                }
                Subscript::Range(range) => self.subscript_range(range, Num::of(shape[axis].cast_signed()))?,
                Subscript::Expr(expr) => self.expr(expr)?,
            };
            self.at(loc);
            let rank = self.index_of_tile(&mut num, axis, &index, place)?;
            axis += rank;
        }
        check_shape(&self.ty(num).shape, loc).map(|()| num)
    }

    /// Applies one index to `tile`, and gives the number of axes that are left in its place.
    fn index_of_tile(&mut self, tile: &mut Num, axis: usize, index: &Val, loc: Loc) -> Result<usize> {
        let size = self.ty(*tile).shape[axis];
        let (start, len) = match *index {
            Val::Span(Span { start, len, .. }) => (start, len),
            _ => (self.position(index, loc)?, 1),
        };
        if let Num::Const(first) = start
            && !(0..=i64::from(size) - i64::from(len)).contains(&first.to_i64())
        {
            let error = Diagnostic::at(loc, format!("this reaches outside an axis of {size}, from position {first}"));
            return Err(error.help("positions count from 0, and never from the end"));
        }
        let Val::Span(Span { end, .. }) = *index else {
            *tile = self.take(*tile, axis, start, loc)?;
            return Ok(self.ty(start).shape.len());
        };
        *tile = self.slice(*tile, axis, start, len, loc)?;
        if let Some(end) = end {
            let (ty, offsets) = (self.ty(*tile), Num::Value(self.emit().iota(len)));
            let (positions, end) = (self.apply(BinaryOp::Add, offsets, start), self.broadcast(end, &[len]));
            let [positions, end, kept] = [positions, end, *tile].map(|num| self.value(num));
            let mut b = self.emit();
            let is_inside = b.compare(CompareOp::Lt, positions, end);
            let (is_inside, zero) =
                (b.broadcast(is_inside, &[axis], &ty.shape), b.splat(Scalar::zero(ty.elem), &ty.shape));
            *tile = Num::Value(b.select(is_inside, kept, zero));
        }
        Ok(1)
    }

    /// Inserts an axis that is 1 long.
    pub(super) fn expand(&mut self, tile: Num, axis: usize) -> Num {
        let mut shape = self.ty(tile).shape;
        shape.insert(axis, 1);
        self.spread(tile, (0..shape.len()).filter(|&other| other != axis).collect(), &shape)
    }

    /// The same elements in a shape that the caller has checked.
    pub(super) fn reshaped(&mut self, tile: Num, shape: &[u32]) -> Num {
        let ty = self.ty(tile);
        if ty.shape == shape || ty.is_scalar() {
            return self.broadcast(tile, shape);
        }
        let value = self.value(tile);
        Num::Value(self.emit().value(Op::Reshape(value), Type::tile(ty.elem, shape)))
    }

    /// The elements at some positions of an axis, whose axes replace it. A position out of range gives zeros.
    pub(super) fn take(&mut self, tile: Num, axis: usize, positions: Num, loc: Loc) -> Result<Num> {
        let (ty, value, own) = (self.ty(tile), self.value(tile), self.ty(positions).shape);
        if let Num::Const(at) = positions
            && let Some(narrower) = self.narrowed(value, axis, at.word(), None)
        {
            return Ok(Num::Value(narrower));
        }
        let (size, summed) = (ty.shape[axis], axis + own.len());
        let shape = replaced(&ty.shape, axis, &[&own[..], &[size]].concat());
        if Type::tile(ty.elem, &shape).elements() > MAX_TILE_ELEMENTS {
            let error = Diagnostic::at(
                loc,
                format!("picking {own:?} of {size} positions or runs of a `{ty}` takes too many operations"),
            );
            return Err(error.help("index the tensor instead, or cut at multiples of a larger number"));
        }
        let bits = self.bits(value);
        let bits = self.spread(
            bits,
            (0..ty.shape.len()).map(|it| if it < axis { it } else { it + own.len() }).collect(),
            &shape,
        );
        let (wanted, bits) = (self.value(positions), self.value(bits));
        let mut b = self.emit();
        let (all, pairs) = (b.iota(size), &shape[axis..=summed]);
        let (all, wanted) =
            (b.broadcast(all, &[own.len()], pairs), b.broadcast(wanted, &Vec::from_iter(0..own.len()), pairs));
        let is_wanted = b.compare(CompareOp::Eq, all, wanted);
        let is_wanted = b.broadcast(is_wanted, &Vec::from_iter(axis..=summed), &shape);
        let zero = b.splat(Scalar::zero(b.ty(bits).elem), &shape);
        let kept = b.select(is_wanted, bits, zero);
        let sums = b.reduce(ReduceOp::Sum, kept, summed);
        Ok(self.with_bits(sums, ty.elem))
    }

    /// `len` positions of an axis from `start`.
    pub(super) fn slice(&mut self, tile: Num, axis: usize, start: Num, len: u32, loc: Loc) -> Result<Num> {
        let (shape, value) = (self.ty(tile).shape, self.value(tile));
        let aligned = match start {
            _ if start == Num::of(0) && len == shape[axis] => return Ok(tile),
            Num::Const(first)
                if first.word().checked_add(len).is_some_and(|end| end <= shape[axis])
                    && let Some(narrower) = self.narrowed(value, axis, first.word(), Some(len)) =>
            {
                return Ok(Num::Value(narrower));
            }
            Num::Const(first) => first.to_i32().unsigned_abs(),
            Num::Value(_) => 1 << self.low_zeros(start, ALIGNMENT_DEPTH).min(20),
        };
        // It is made of whole runs of the axis, the fewer the cheaper.
        let run = gcd(gcd(len, shape[axis]), aligned);
        let (runs, first) = (
            replaced(&shape, axis, &[shape[axis] / run, run]),
            self.apply(BinaryOp::Div, start, Num::of(run.cast_signed())),
        );
        let offsets = if len == run { Num::of(0) } else { Num::Value(self.emit().iota(len / run)) };
        let (runs, wanted) = (self.reshaped(tile, &runs), self.apply(BinaryOp::Add, offsets, first));
        let taken = self.take(runs, axis, wanted, loc)?;
        Ok(self.reshaped(taken, &replaced(&shape, axis, &[len])))
    }

    /// Joins tiles that have one type, and one shape but for `axis`.
    pub(super) fn concat(&mut self, tiles: &[Num], axis: usize, loc: Loc) -> Result<Num> {
        let lengths: Vec<u32> = tiles.iter().map(|&tile| self.ty(tile).shape[axis]).collect();
        let (total, run) = (lengths.iter().sum(), lengths.iter().copied().fold(0, gcd));
        let shape = replaced(&self.ty(tiles[0]).shape, axis, &[total]);
        check_shape(&shape, loc)?;
        let (runs, numbers) = (replaced(&shape, axis, &[total / run, run]), Num::Value(self.emit().iota(total / run)));
        let (mut joined, mut first) = (None, 0);
        for (&tile, len) in tiles.iter().zip(lengths) {
            let own = self.reshaped(tile, &replaced(&shape, axis, &[len / run, run]));
            let places = self.apply(BinaryOp::Sub, numbers, Num::of(first));
            let placed = if len == run { self.broadcast(own, &runs) } else { self.take(own, axis, places, loc)? };
            let [places, placed] = [places, placed].map(|num| self.value(num));
            let mut b = self.emit();
            let zero = b.splat(0, &[total / run]);
            let has_begun = b.compare(CompareOp::Le, zero, places);
            let has_begun = b.broadcast(has_begun, &[axis], &runs);
            joined = Some(joined.map_or(placed, |earlier| b.select(has_begun, placed, earlier)));
            first += (len / run).cast_signed();
        }
        Ok(self.reshaped(Num::Value(joined.expect("there is a tile")), &shape))
    }

    /// A part of a tile that is a load of a tensor which nothing writes, as a load of its own. With no `len` the axis is dropped.
    fn narrowed(&mut self, tile: Value, axis: usize, first: u32, len: Option<u32>) -> Option<Value> {
        match self.kernel.op_of(tile)?.clone() {
            Op::Load(mut view)
                if !self.kernel.tensors[view.tensor].mutable && first < self.kernel.ty(tile).shape[axis] =>
            {
                let place = self.kernel.view_axes(&view).iter().position(|axes| axes.contains(&axis))?;
                let Index::Span { start, end, .. } = view.index[place] else { return None };
                let mut b = self.emit();
                let start = b.binary_const(BinaryOp::Add, start, first.cast_signed());
                view.index[place] = match (len, end) {
                    (Some(len), _) => Index::Span { start, len, end },
                    (None, None) => Index::At(start),
                    (None, Some(end)) => {
                        let (is_inside, nowhere) = (b.compare(CompareOp::Lt, start, end), b.constant(-1));
                        Index::At(b.select(is_inside, start, nowhere))
                    }
                };
                Some(b.load(view))
            }
            Op::Cast(from) if matches!(self.kernel.op_of(from), Some(Op::Load(_))) => {
                let (narrower, elem) = (self.narrowed(from, axis, first, len)?, self.kernel.ty(tile).elem);
                Some(self.emit().cast(narrower, elem))
            }
            Op::Transpose { value, mut axes } if !matches!(self.kernel.op_of(value), Some(Op::Transpose { .. })) => {
                let own = axes.iter().position(|&it| it == axis)?;
                let narrower = self.narrowed(value, own, first, len)?;
                if len.is_none() {
                    axes.remove(own);
                    axes.iter_mut().for_each(|it| *it -= usize::from(*it > axis));
                }
                Some(self.emit().transpose(narrower, &axes))
            }
            _ => None,
        }
    }

    /// A tile as `i32`s or `i64`s that [`Self::with_bits`] turns back into the same numbers.
    fn bits(&mut self, value: Value) -> Num {
        let (ty, mut b) = (self.kernel.ty(value).clone(), self.emit());
        Num::Value(match ty.elem {
            Elem::I64 => value,
            elem if !elem.is_float() => b.cast(value, Elem::I32),
            elem if elem.bytes() == 1 => {
                let bytes = b.value(Op::Bitcast(value), ty.with_elem(Elem::U8));
                b.cast(bytes, Elem::I32)
            }
            _ => {
                let wide = b.cast(value, Elem::F32);
                b.value(Op::Bitcast(wide), ty.with_elem(Elem::I32))
            }
        })
    }

    fn with_bits(&mut self, bits: Value, elem: Elem) -> Num {
        let (ty, mut b) = (self.kernel.ty(bits).clone(), self.emit());
        Num::Value(match elem {
            _ if !elem.is_float() => b.cast(bits, elem),
            _ if elem.bytes() == 1 => {
                let bytes = b.cast(bits, Elem::U8);
                b.value(Op::Bitcast(bytes), ty.with_elem(elem))
            }
            _ => {
                let wide = b.value(Op::Bitcast(bits), ty.with_elem(Elem::F32));
                b.cast(wide, elem)
            }
        })
    }
}
