//! Which part of a tensor each tile owns, and which tiles of two kernels own the same parts.

use super::Imports;
use crate::edit::tiles;
use crate::{Count, Refusal};
use tilewright_ir::{BinaryOp, Builder, Dim, Index, Kernel, Op, Tensor, Value, View};

/// For each of a tensor's axes, the axis of `tiles` that cuts it, if any, and the length of the pieces. A tile stays within its own piece.
type Cell = Vec<Option<(usize, u32)>>;

/// A kernel's `tiles`.
struct Grid<'k> {
    kernel: &'k Kernel,
    indices: &'k [Value],
    counts: Vec<Count>,
    /// The axes that can have several tiles.
    axes: Vec<usize>,
}

impl<'k> Grid<'k> {
    fn of(kernel: &'k Kernel) -> Option<Grid<'k>> {
        let (_, counts, body) = tiles(kernel)?;
        let counts: Vec<_> = counts.iter().map(|&count| Count::of(kernel, count)).collect::<Option<_>>()?;
        let axes = (0..counts.len()).filter(|&axis| counts[axis] != Count::Const(1)).collect();
        Some(Grid { kernel, indices: &kernel.regions[body].params, counts, axes })
    }

    fn cut(&self, index: &Index) -> Option<(usize, u32)> {
        let (start, len) = match *index {
            Index::At(start) => (start, 1),
            Index::Span { start, len, .. } => (start, len),
            Index::Gather(_) => return None,
        };
        let (index, step) = match self.kernel.op_of(start) {
            Some(&Op::Binary(BinaryOp::Mul, index, step)) => (index, self.kernel.constant(step)?.to_i32()),
            _ => (start, 1),
        };
        let axis = self.axes.iter().copied().find(|&axis| self.indices[axis] == index)?;
        (i64::from(len) == i64::from(step)).then_some((axis, len))
    }

    fn views(&self, tensor: Tensor) -> impl Iterator<Item = &View> {
        self.kernel.ops(self.kernel.body).filter_map(Op::view).filter(move |view| view.tensor == tensor)
    }

    /// The cell that all accesses to the tensor keep to, if no two tiles share it. It is `Some(None)` if there are none.
    fn cell(&self, tensor: Tensor) -> Option<Option<Cell>> {
        let mut cells = self.views(tensor).map(|view| Cell::from_iter(view.index.iter().map(|index| self.cut(index))));
        let Some(cell) = cells.next() else { return Some(None) };
        let is_cut_by = |axis: &usize| cell.iter().flatten().any(|cut| cut.0 == *axis);
        (cells.all(|other| other == cell) && self.axes.iter().all(is_cut_by)).then_some(Some(cell))
    }

    /// Whether the tiles, in their own order, own consecutive runs of the tensor's elements, each within one row, and access them whole.
    fn owns_runs(&self, tensor: Tensor, cell: &Cell) -> bool {
        let (dims, cuts) = (&self.kernel.tensors[tensor].dims, Vec::from_iter(cell.iter().map_while(|&cut| cut)));
        let is_even = |(place, &(axis, len)): (usize, &(usize, u32))| match (&self.counts[axis], dims[place]) {
            _ if place == 0 => len == 1,
            (&Count::Const(count), Dim::Static(size)) => {
                i64::from(count) * i64::from(len) == size.into() && (len == 1 || place + 1 == cuts.len())
            }
            _ => false,
        };
        let is_in_order = cuts.iter().map(|cut| cut.0).eq(self.axes.iter().copied());
        let is_whole = |(index, &dim): (&Index, &Dim)| matches!(*index, Index::Span { start, len, .. } if self.kernel.is_zero(start) && dim == Dim::Static(len));
        let are_whole = self.views(tensor).all(|view| view.index.iter().zip(dims).skip(cuts.len()).all(is_whole));
        is_in_order && are_whole && cuts.iter().enumerate().all(is_even)
    }

    /// The axes after the first that can have several tiles, with their counts, if those are constants.
    fn inner(&self) -> Option<Vec<(usize, i32)>> {
        let counted =
            |&axis: &usize| if let Count::Const(count @ 1..) = self.counts[axis] { Some((axis, count)) } else { None };
        self.axes.get(1..)?.iter().map(counted).collect()
    }
}

/// How the second kernel's tile follows from the first's.
pub struct Pairing {
    /// For each of the second's axes, the first's axis that it follows, if any.
    axes: Vec<Option<usize>>,
    /// Where both cut rows into equal runs, but along other axes: those of each kernel, with their counts.
    runs: [Vec<(usize, i32)>; 2],
}

impl Pairing {
    /// `conflicts` pairs each tensor of the second with one of the first, where either kernel may write it.
    pub fn of(kernels: [&Kernel; 2], conflicts: &[(Tensor, Tensor)], imports: &Imports) -> Result<Pairing, Refusal> {
        Pairing::find(kernels, conflicts, imports)
            .ok_or_else(|| Refusal::new("the kernels' tiles do not own the same parts of their tensors"))
    }

    fn find(kernels: [&Kernel; 2], conflicts: &[(Tensor, Tensor)], imports: &Imports) -> Option<Pairing> {
        let (first, second) = (Grid::of(kernels[0])?, Grid::of(kernels[1])?);
        let mut pairing = Pairing { axes: vec![None; second.counts.len()], runs: Default::default() };
        let mut cells = Vec::new();
        for &(own, other) in conflicts {
            cells.extend(first.cell(other)?.zip(second.cell(own)?).map(|(a, b)| ([other, own], [a, b])));
        }
        let mut follow = |own: usize, other: usize| {
            *pairing.axes[own].get_or_insert(other) == other
                && renamed(&second.counts[own], imports) == first.counts[other]
        };
        if imports.reshaped.is_empty() {
            let mut cuts = cells.iter().flat_map(|(_, [a, b])| a.iter().zip(b));
            let are_equal = cuts.all(|cuts| match cuts {
                (&Some((other, len)), &Some((own, own_len))) => len == own_len && follow(own, other),
                (a, b) => a == b,
            });
            let is_followed_once = |axis: &usize| pairing.axes.iter().filter(|it| **it == Some(*axis)).count() == 1;
            return (!cells.is_empty() && are_equal && first.axes.iter().all(is_followed_once)).then_some(pairing);
        }
        let runs = [first.inner()?, second.inner()?];
        let [all, own] = runs.each_ref().map(|axes| axes.iter().fold(1i64, |all, it| all.saturating_mul(it.1.into())));
        let are_runs = cells.iter().all(|([a, b], [cell, own])| first.owns_runs(*a, cell) && second.owns_runs(*b, own));
        (!cells.is_empty() && are_runs && all == own && follow(second.axes[0], first.axes[0]))
            .then_some(Pairing { runs, ..pairing })
    }

    /// The second kernel's indices, given the first's.
    pub fn indices(&self, b: &mut Builder, first: &[Value]) -> Vec<Value> {
        let mut run = b.constant(0);
        let mut indices: Vec<_> = self.axes.iter().map(|axis| axis.map_or(run, |axis| first[axis])).collect();
        for &(axis, count) in &self.runs[0] {
            run = b.binary_const(BinaryOp::Mul, run, count);
            run = b.binary(BinaryOp::Add, run, first[axis]);
        }
        for &(axis, count) in self.runs[1].iter().rev() {
            indices[axis] = b.binary_const(BinaryOp::URem, run, count);
            run = b.binary_const(BinaryOp::UDiv, run, count);
        }
        indices
    }
}

fn renamed(count: &Count, imports: &Imports) -> Count {
    match count {
        Count::Const(_) => count.clone(),
        Count::Arg(arg) => Count::Arg(imports.arg(*arg)),
        Count::Binary(op, a, b) => Count::Binary(*op, renamed(a, imports).into(), renamed(b, imports).into()),
    }
}
