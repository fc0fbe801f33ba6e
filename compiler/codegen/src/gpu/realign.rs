//! Vectorised accesses to rows that start at unaligned addresses.
//!
//! A thread's run of consecutive elements then straddles aligned *units* of up to 16 bytes. To load it, the thread
//! reads one extra unit and shifts the words into place. To store it, the thread takes the first words of the next lane
//! and writes whole units; only a row's ends are written element by element. Every unit that is read holds at least one
//! byte of the tensor, so the read cannot fault.

use super::partition::{PartitionEmitter, Registers};
use super::{Isa, Piece};
use crate::mlir::{Guard, Predicate, Type, Value};
use tilewright_ir::{self as ir, Digit, Index, InstData, Layout, Op, Owner, View};
use tilewright_passes::geometry::realigned_unit;

/// A view's last axis, and how this thread holds it.
pub struct Row {
    element: Type,
    element_bytes: u32,
    /// The elements in a unit, and in a run, which is a whole number of units.
    unit: u32,
    run: u32,
    start: Value,
    /// The positions that are in bounds end here.
    limit: Value,
    is_in_bounds: bool,
    /// For each run: its address, whether its other indices are in bounds, and its first coordinate in the tile.
    runs: Vec<(Piece, Value)>,
}

impl<I: Isa> PartitionEmitter<'_, I> {
    /// Emits a load or a store, if it is to be realigned.
    pub(super) fn realigned_access(&self, inst: &InstData) -> Option<Registers> {
        match inst.op {
            Op::Load(ref view) if view.mode.is_realigned => {
                let row = self.row(view, &self.layout(inst.results[0]), None)?;
                Some(self.realigned_runs(&row).flatten().collect())
            }
            Op::Store(ref view, value) if view.mode.is_realigned => self.realigned_store(view, value).map(|()| vec![]),
            _ => None,
        }
    }

    /// `None` if the view is not to be realigned.
    pub fn row(&self, view: &View, layout: &Layout, guard: Guard) -> Option<Row> {
        let (b, tensor, last) = (self.b, &self.kernel.tensors[view.tensor], layout.rank().checked_sub(1)?);
        let (index @ &Index::Span { start, end, .. }, &dim) = view.index.last().zip(tensor.dims.last())? else {
            return None;
        };
        let (run, element_bytes) = (layout.run(last), tensor.elem.bytes());
        let unit = view.mode.is_realigned.then(|| realigned_unit(layout, element_bytes))?;
        let inside = self.inside(layout, &self.kernel.view_type(view).shape[..last], guard);
        let coordinates = self.coordinates(layout, last);
        let runs = self.unbounded_runs(view, layout, run).into_iter().map(|piece| {
            let coordinate = coordinates[piece.first % coordinates.len()];
            (Piece { in_bounds: b.both(piece.in_bounds, inside[piece.first]), ..piece }, coordinate)
        });
        let (element, is_in_bounds) = (self.math.ty(tensor.elem), self.facts.in_bounds(index, dim));
        let (start, limit) = (self.scalar(start), self.limit(end, dim));
        Some(Row { element, element_bytes, unit, run, start, limit, is_in_bounds, runs: runs.collect() })
    }

    /// The bytes by which a pointer lies past the start of its unit.
    fn misalignment(&self, row: &Row, pointer: Value) -> Value {
        let address = self.b.value("llvm.ptrtoint", &[pointer], Type::I32, &[]);
        self.b.and_const(address, (row.unit * row.element_bytes - row.element_bytes).into())
    }

    /// Shifts `words` down by `bytes`. `words` must be one unit longer than the result.
    fn shifted(&self, row: &Row, mut words: Registers, bytes: Value) -> Registers {
        let b = self.b;
        for step in [2, 1].into_iter().filter(|step| 4 * step < row.unit * row.element_bytes) {
            let moves = b.compare(Predicate::Ne, b.and_const(bytes, (4 * step).into()), self.int(0));
            words =
                words.iter().zip(&words[step as usize..]).map(|(&own, &later)| b.select(moves, later, own)).collect();
        }
        let bits = b.shl(b.and_const(bytes, 3), 3);
        words.windows(2).map(|pair| b.intrinsic("llvm.fshr.i32", &[pair[1], pair[0], bits], &[Type::I32])[0]).collect()
    }

    /// Loads the runs one by one, as they are asked for.
    pub fn realigned_runs(&self, row: &Row) -> impl Iterator<Item = Registers> {
        let (b, unit_bytes) = (self.b, row.unit * row.element_bytes);
        row.runs.iter().map(move |(piece, coordinate)| {
            let (bytes, first) = (self.misalignment(row, piece.pointer), b.add(row.start, *coordinate));
            let aligned = b.offset(piece.pointer, b.sext(b.sub(self.int(0), bytes), Type::I64));
            let last_of_first =
                b.add_const(b.sub(first, b.shr(bytes, row.element_bytes.ilog2())), (row.unit - 1).into());
            let has_any = b.both(piece.in_bounds, Some(b.compare(Predicate::Lt, self.int(0), row.limit)));
            let load = |number: u32| {
                let last = b.add_const(last_of_first, (number * row.unit).into());
                let meets_row = b.compare(Predicate::Below, last, b.add_const(row.limit, (row.unit - 1).into()));
                let is_wanted = (number * row.unit == row.run).then(|| b.compare(Predicate::Ne, bytes, self.int(0)));
                let guard = [has_any, is_wanted].into_iter().flatten().fold(meets_row, |all, one| b.and(all, one));
                I::load_global(self, guard, unit_bytes / 4, b.offset_const(aligned, (number * unit_bytes).into()))
            };
            let words = self.shifted(row, (0..=row.run / row.unit).flat_map(load).collect(), bytes);
            let each = 4 / row.element_bytes;
            let masked = (0..).zip(words).map(|(number, word)| {
                let bits = |place: u32| {
                    let is_in =
                        b.compare(Predicate::Below, b.add_const(first, (number * each + place).into()), row.limit);
                    b.select(is_in, self.int(u32::MAX >> (32 - 32 / each) << (32 / each * place)), self.int(0))
                };
                if row.is_in_bounds {
                    word
                } else {
                    b.and(word, (1..each).fold(bits(0), |all, it| b.or(all, bits(it))))
                }
            });
            masked.flat_map(|word| b.elements(word, row.element)).collect()
        })
    }

    fn realigned_store(&self, view: &View, value: ir::Value) -> Option<()> {
        let (b, layout, registers) = (self.b, self.layout(value), self.registers(value));
        let &[_, lanes @ Digit { owner: Owner::Lane { stride }, size }, ..] =
            layout.digits(layout.rank().checked_sub(1)?)
        else {
            return None;
        };
        let (row, len) =
            (self.row(view, &layout, self.is_first_holder(&layout))?, *self.kernel.ty(value).shape.last()?);
        let (unit_bytes, is_last) =
            (row.unit * row.element_bytes, b.compare(Predicate::Eq, self.digit(lanes)?, self.int(size - 1)));
        // The last lane of a row takes the first lane's words, and writes them back where that one's run starts.
        let back = |steps: u32| b.select(is_last, b.i32(-steps.cast_signed()), self.int(0));
        let next_lane = b.add(b.add_const(self.lane, stride.into()), back(size * stride));
        for (piece, coordinate) in &row.runs {
            let mut words = b.words(&registers[piece.first..][..row.run as usize], Type::I32);
            let next: Registers =
                words[..unit_bytes as usize / 4].iter().map(|&word| I::shuffle(self, word, next_lane)).collect();
            words.extend(next);
            let bytes =
                b.and_const(b.sub(self.int(0), self.misalignment(&row, piece.pointer)), (unit_bytes - 1).into());
            let skipped = b.shr(bytes, row.element_bytes.ilog2());
            // Whether the element at `offset` from the start of the run may be written.
            let is_in = |offset: Value| {
                let at = b.add(*coordinate, offset);
                let inside = b.and(
                    b.compare(Predicate::Below, at, self.int(len)),
                    b.compare(Predicate::Below, b.add(row.start, at), row.limit),
                );
                piece.in_bounds.map_or(inside, |others| b.and(others, inside))
            };
            let address =
                |offset| b.offset(piece.pointer, b.sext(b.mul_const(offset, row.element_bytes.into()), Type::I64));
            for (number, unit) in (0..).zip(self.shifted(&row, words, bytes).chunks(unit_bytes as usize / 4)) {
                let offset = |place: u32| {
                    let offset = b.add_const(skipped, (number * row.unit + place).into());
                    b.select(
                        b.compare(Predicate::Lt, offset, self.int(row.run)),
                        offset,
                        b.add(offset, back(size * row.run)),
                    )
                };
                let (first, last) = (offset(0), offset(row.unit - 1));
                let is_whole = b.and(b.compare(Predicate::Lt, first, last), b.and(is_in(first), is_in(last)));
                I::store_global(self, is_whole, unit, address(first));
                b.when(b.xor(is_whole, b.bool(true)), || {
                    for (place, element) in (0..).zip(unit.iter().flat_map(|&word| b.elements(word, row.element))) {
                        I::store_global(self, is_in(offset(place)), &[element], address(offset(place)));
                    }
                });
            }
        }
        Some(())
    }
}
