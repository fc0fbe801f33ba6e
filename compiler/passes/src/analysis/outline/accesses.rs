//! The loads, stores and atomics of a kernel, and the ways to memory that are open to each.

use super::DotSite;
use crate::analysis::alignment::{COPY_BYTES, access_width, is_near, is_weight};
use crate::analysis::dependence::Dependents;
use crate::analysis::order::Order;
use crate::analysis::runs::run_length;
use crate::analysis::slice::Slice;
use crate::edit::{Uses, written_tensors};
use cranelift_entity::SecondaryMap;
use tilewright_ir::{BinaryOp, Def, Dim, Fact, Facts, Few, Index, Inst, Kernel, Op, Region, Tensor, Type, Value, View};
use tilewright_ir::{Elem, TensorData, UnaryOp};

/// The most axes that a tensor map has.
const MAX_TMA_RANK: usize = 5;

pub struct AccessSite {
    pub inst: Inst,
    pub region: Region,
    pub ty: Type,
    pub tensor_rank: usize,
    /// See [`access_width`].
    pub width: u32,
    /// Why that is less than the full width, if its rows are long enough for more.
    pub misalignment: Option<Misalignment>,
    /// Whether neighbours in the tile are not neighbours in the tensor, because its last index is one position.
    pub is_strided: bool,
    pub is_weight: bool,
    pub is_near: bool,
    /// Whether it is a matrix of two spans, neither of which starts below zero.
    pub is_box: bool,
    /// How TMA could take it, if it is aligned.
    pub tma: Option<TmaRows>,
    pub stageable: Option<Stageable>,
    /// For a store that needs no order with any other access: the dot whose accumulator it stores, and what is known of the
    /// starts of its spans.
    pub accumulator: Option<(usize, Few<Fact>)>,
}

/// The rows of a view whose columns are a whole span.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TmaRows {
    Span,
    /// A span with an end of its own.
    Ragged,
    /// Gathered, in runs of this length.
    Runs(u32),
    /// Two spans that are flattened into one axis, as tokens and their heads are. The inner is this long.
    Folded(u32),
}

/// What is not known to be a multiple of the full width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Misalignment {
    Rows(Dim),
    /// The tensor's address, or one of its strides.
    Strides,
    Start,
    Length,
    End,
}

/// A load whose address other warps can work out: neither that nor the loops around it depend on a dot or on what the kernel
/// writes.
pub struct Stageable {
    /// What is loaded, or the conversion, the truncation to TF32 or the flattening to a matrix that is its only use.
    pub tile: Value,
    /// The dots that take that tile as it is. Empty if anything else uses it too.
    pub readers: Few<Reader>,
    /// A dot of the same region that needs it in registers, as it does a scale or a code to decode.
    pub wanted_by: Option<usize>,
    pub codes: Option<Codes>,
}

/// What is known of a load whose only use is to be decoded for dots.
pub struct Codes {
    pub readers: Few<Reader>,
    /// The numbers in one byte.
    pub pack: u32,
}

#[derive(Clone, Copy)]
pub struct Reader {
    pub dot: usize,
    /// 0 for the left operand, and 1 for the right.
    pub side: usize,
}

pub fn sites(kernel: &Kernel, order: &Order, uses: &Uses, dots: &[DotSite], converts: bool) -> Vec<AccessSite> {
    let (facts, mut accesses) = (Facts::of(kernel), SecondaryMap::<Tensor, Vec<Inst>>::new());
    let views = || order.insts.iter().filter_map(|&inst| Some((inst, kernel.insts[inst].op.view()?)));
    views().for_each(|(inst, view)| accesses[view.tensor].push(inst));
    let feeding = (!dots.is_empty()).then(|| Feeding::of(kernel, order, uses, dots, converts));
    // A signal would not wait for a store by TMA.
    let has_peers = kernel.has_peers();
    let site = |(inst, view): (Inst, &View)| {
        let (tensor, op) = (&kernel.tensors[view.tensor], &kernel.insts[inst].op);
        let width = access_width(kernel, &facts, view);
        let is_unordered = || !has_peers && needs_no_order(kernel, order, &facts, inst, view, &accesses[view.tensor]);
        AccessSite {
            inst,
            region: order.region(inst),
            ty: kernel.view_type(view),
            tensor_rank: tensor.dims.len(),
            width,
            misalignment: misalignment(kernel, &facts, view, width),
            is_strided: matches!(view.index.last(), Some(Index::At(_)))
                && (tensor.dims.last() != Some(&Dim::Static(1)) || tensor.strides.is_some()),
            is_weight: is_weight(kernel, view),
            is_near: is_near(kernel, view),
            is_box: is_box(&facts, view)
                && tensor.strides.as_ref().is_none_or(|it| !it.pitches.contains(&Dim::Static(0))),
            tma: tma_rows(kernel, &facts, view, op.writes_tensor()),
            stageable: feeding.as_ref().and_then(|it| it.stageable(inst)),
            accumulator: feeding.as_ref().and_then(|it| it.accumulator(op, &facts)).filter(|_| is_unordered()),
        }
    };
    views().map(site).collect()
}

fn is_box(facts: &Facts, view: &View) -> bool {
    let axes = view.index.iter().filter(|index| !matches!(index, Index::At(_)));
    let is_inside = |index: &Index| matches!(*index, Index::Span { start, .. } if facts.get(start).min >= 0);
    axes.clone().count() == 2 && axes.clone().all(is_inside) && view.index.last().is_some_and(is_inside)
}

/// A store clips its first span by itself.
fn tma_rows(kernel: &Kernel, facts: &Facts, view: &View, is_store: bool) -> Option<TmaRows> {
    let TensorData { dims, strides, .. } = &kernel.tensors[view.tensor];
    let axes: Few<Index> = view.index.iter().copied().filter(|index| !matches!(index, Index::At(_))).collect();
    let (Index::Span { end: None, .. }, rows) = axes.split_last()? else { return None };
    let rows = match *rows {
        [Index::Span { end, .. }] if end.is_none() || is_store => TmaRows::Span,
        [Index::Span { .. }] => TmaRows::Ragged,
        [Index::Gather(positions)] if kernel.ty(positions).shape.len() == 1 && !is_store => {
            TmaRows::Runs(run_length(kernel, facts, positions))
        }
        [Index::Span { end, .. }, Index::Span { len, end: None, .. }] if end.is_none() || is_store => {
            TmaRows::Folded(len)
        }
        _ => return None,
    };
    // A ragged map counts the rows of the whole tensor, so they must be evenly spaced.
    let suits_strides = strides.as_ref().is_none_or(|it| {
        let is_box =
            matches!(rows, TmaRows::Span | TmaRows::Folded(_)) && matches!(view.index.last(), Some(Index::Span { .. }));
        is_box && it.is_aligned && !it.pitches.contains(&Dim::Static(0))
    });
    (dims.len() <= MAX_TMA_RANK && !dims.contains(&Dim::Static(0)) && suits_strides).then_some(rows)
}

/// Whether `matrix` has the elements of a tile of three axes, with the first two flattened.
fn is_folding(kernel: &Kernel, tile: Value, matrix: Value) -> bool {
    matches!((&kernel.ty(tile).shape[..], &kernel.ty(matrix).shape[..]), ([_, _, a], [_, b]) if a == b)
}

/// The matrix that a store writes.
pub fn stored_matrix(kernel: &Kernel, value: Value) -> Value {
    match kernel.op_of(value) {
        Some(&(Op::Reshape(matrix) | Op::Broadcast { value: matrix, .. }))
            if is_folding(kernel, value, matrix) && kernel.ty(value).elements() == kernel.ty(matrix).elements() =>
        {
            matrix
        }
        _ => value,
    }
}

fn misalignment(kernel: &Kernel, facts: &Facts, view: &View, width: u32) -> Option<Misalignment> {
    let tensor = &kernel.tensors[view.tensor];
    let (full, dim) = (COPY_BYTES / tensor.elem.bytes(), *tensor.dims.last()?);
    let &Index::Span { start, len, .. } = view.index.last()? else { return None };
    Some(match () {
        () if width == full || len < full => return None,
        () if !tensor.is_aligned() => Misalignment::Strides,
        () if !kernel.known_multiple(dim).is_multiple_of(full) => Misalignment::Rows(dim),
        () if !len.is_multiple_of(full) => Misalignment::Length,
        () if !facts.get(start).is_multiple_of(full) => Misalignment::Start,
        () => Misalignment::End,
    })
}

/// Whether a store may land at any later time. `all` are the accesses to its tensor. Loads that come before it have
/// ended by then, and the steps of a loop must store side by side.
fn needs_no_order(kernel: &Kernel, order: &Order, facts: &Facts, store: Inst, view: &View, all: &[Inst]) -> bool {
    match order.loops_around(kernel, store).collect::<Few<_>>()[..] {
        [] => all.split_last().is_some_and(|(&last, others)| {
            last == store && others.iter().all(|&other| matches!(kernel.insts[other].op, Op::Load(_)))
        }),
        [around] if all.len() == 1 => view.index.iter().any(|index| match *index {
            Index::Span { start, len, .. } => least_step(kernel, order, facts, around, start) >= Some(len.into()),
            Index::At(position) => least_step(kernel, order, facts, around, position).is_some(),
            Index::Gather(_) => false,
        }),
        _ => false,
    }
}

/// The least that each step of a loop adds to a value, if that is made of its index, and of terms and positive factors from before
/// the loop.
fn least_step(kernel: &Kernel, order: &Order, facts: &Facts, around: Inst, mut value: Value) -> Option<i64> {
    let index = kernel.regions[kernel.insts[around].op.regions()[0]].params[0];
    let is_earlier = |value| match kernel.def(value) {
        Def::Result(inst, _) => order.span(inst).end <= order.span(around).start,
        Def::Param(region, _) => {
            order.owner(region).is_some_and(|owner| order.span(owner).start < order.span(around).start)
        }
    };
    let mut step = 1i64;
    while value != index {
        let &Op::Binary(op @ (BinaryOp::Add | BinaryOp::Mul), a, b) = kernel.op_of(value)? else { return None };
        let [fixed, moving] = [[a, b], [b, a]].into_iter().find(|pair| is_earlier(pair[0]))?;
        let factor = if op == BinaryOp::Mul { Some(facts.get(fixed).min).filter(|&least| least > 0)? } else { 1 };
        (step, value) = (step.saturating_mul(factor), moving);
    }
    Some(step)
}

/// How values flow into and out of the dots.
struct Feeding<'a> {
    kernel: &'a Kernel,
    uses: &'a Uses,
    dots: &'a [DotSite],
    converts: bool,
    computed: Dependents,
    addresses: Slice,
    numbers: SecondaryMap<Inst, Option<usize>>,
    /// For a value from which an operand or a scale is computed in the same region, that dot.
    wanted_by: SecondaryMap<Value, Option<usize>>,
    /// For a value that is computed element by element from a dot's result, that dot.
    sums_of: SecondaryMap<Value, Option<usize>>,
}

impl<'a> Feeding<'a> {
    fn of(kernel: &'a Kernel, order: &Order, uses: &'a Uses, dots: &'a [DotSite], converts: bool) -> Feeding<'a> {
        let written = written_tensors(kernel);
        let is_source =
            |op: &Op| matches!(op, Op::Dot { .. }) || op.view().is_some_and(|it| written.contains(&it.tensor));
        let sources = order.insts.iter().map(|&inst| &kernel.insts[inst]).filter(|data| is_source(&data.op));
        let computed = Dependents::of(kernel, sources.flat_map(|data| data.results.clone()));
        let addresses = Slice::of(kernel, kernel.body, |op| matches!(op, Op::Load(_)));
        let (numbers, wanted_by, sums_of) = (SecondaryMap::new(), SecondaryMap::new(), SecondaryMap::new());
        let mut all = Feeding { kernel, uses, dots, converts, computed, addresses, numbers, wanted_by, sums_of };
        for (number, dot) in dots.iter().enumerate() {
            all.numbers[dot.inst] = Some(number);
            dot.scaling.into_iter().for_each(|scaling| all.want(order, scaling.scale, number, dot.region));
        }
        order.insts.iter().rev().for_each(|&inst| all.pass_wants(order, inst));
        all.pass_sums(kernel.body);
        all
    }

    fn pass_wants(&mut self, order: &Order, inst: Inst) {
        let data = &self.kernel.insts[inst];
        let (dot, operands) = match (&data.op, &data.results[..]) {
            (&Op::Dot { a, b, .. }, _) => (self.numbers[inst], Few::from_slice(&[a, b])),
            (op, &[result]) if op.view().is_none() => (self.wanted_by[result], op.operands()),
            _ => return,
        };
        if let Some(dot) = dot {
            operands.into_iter().for_each(|operand| self.want(order, operand, dot, order.region(inst)));
        }
    }

    fn want(&mut self, order: &Order, value: Value, dot: usize, region: Region) {
        if matches!(self.kernel.def(value), Def::Result(inst, _) if order.region(inst) == region) {
            self.wanted_by[value] = Some(dot);
        }
    }

    fn pass_sums(&mut self, region: Region) {
        let kernel = self.kernel;
        for &inst in &kernel.regions[region].insts {
            let (op, regions) = (&kernel.insts[inst].op, kernel.insts[inst].op.regions());
            regions.iter().for_each(|&inner| self.pass_sums(inner));
            for (place, &result) in kernel.insts[inst].results.iter().enumerate() {
                let own = op.operands().into_iter().filter(|_| op.is_elementwise() || matches!(op, Op::Reshape(_)));
                let mut sources = own.chain(regions.iter().map(|&inner| kernel.regions[inner].yields[place]));
                self.sums_of[result] = self.numbers[inst].or_else(|| sources.find_map(|source| self.sums_of[source]));
            }
        }
    }

    fn stageable(&self, inst: Inst) -> Option<Stageable> {
        let (kernel, data) = (self.kernel, &self.kernel.insts[inst]);
        let (Op::Load(_), &[value]) = (&data.op, &data.results[..]) else { return None };
        if self.computed.contain(value) || self.computed.control(inst) || kernel.ty(value).elem == Elem::I64 {
            return None;
        }
        let tile = match self.uses[value][..] {
            [Some(user)] if kernel.ty(value).shape.len() > 2 && matches!(kernel.insts[user].op, Op::Reshape(_)) => {
                Some(kernel.insts[user].results[0]).filter(|&matrix| is_folding(kernel, value, matrix))?
            }
            _ if kernel.ty(value).shape.len() > 2 => return None,
            [Some(user)] if matches!(kernel.insts[user].op, Op::Unary(UnaryOp::Tf32, _)) => {
                kernel.insts[user].results[0]
            }
            [Some(user)] if self.converts && matches!(kernel.insts[user].op, Op::Cast(_) | Op::Halve(_)) => {
                kernel.insts[user].results[0]
            }
            _ => value,
        };
        let wanted_by = self.wanted_by[value].filter(|_| !self.addresses.values.contains(value));
        let readers = self.readers(tile, true).unwrap_or_default();
        let codes = self.codes(value);
        (wanted_by.is_some() || !readers.is_empty()).then_some(Stageable { tile, readers, wanted_by, codes })
    }

    fn codes(&self, value: Value) -> Option<Codes> {
        let [Some(user)] = self.uses[value][..] else { return None };
        let (op, results) = (&self.kernel.insts[user].op, &self.kernel.insts[user].results);
        let decoded = matches!(*op, Op::Dequantize { codes, .. } if codes == value).then(|| results[0])?;
        let pack = (self.kernel.ty(decoded).elements() / self.kernel.ty(value).elements()) as u32;
        Some(Codes { readers: self.readers(decoded, true)?, pack })
    }

    fn readers(&self, value: Value, may_transpose: bool) -> Option<Few<Reader>> {
        let mut readers = Few::new();
        for user in &self.uses[value] {
            let data = &self.kernel.insts[(*user)?];
            match data.op {
                Op::Transpose { .. } if may_transpose => readers.extend(self.readers(data.results[0], false)?),
                Op::Dot { a, b, acc } if acc != value => {
                    let dot = self.numbers[(*user)?]?;
                    readers.extend((0..2).filter(|&side| [a, b][side] == value).map(|side| Reader { dot, side }));
                }
                _ => return None,
            }
        }
        Some(readers)
    }

    fn accumulator(&self, op: &Op, facts: &Facts) -> Option<(usize, Few<Fact>)> {
        let Op::Store(view, value) = op else { return None };
        let matrix = stored_matrix(self.kernel, *value);
        let dot = self.sums_of[matrix].filter(|&dot| self.kernel.ty(matrix).shape == self.dots[dot].shape)?;
        let start = |index: &Index| if let Index::Span { start, .. } = index { Some(facts.get(*start)) } else { None };
        Some((dot, view.index.iter().filter_map(start).collect()))
    }
}
