//! The loads, stores and atomics of a kernel, and the ways to memory that are open to each.

use super::DotSite;
use crate::analysis::alignment::{COPY_BYTES, access_width, is_near, is_weight};
use crate::analysis::dependence::Dependents;
use crate::analysis::order::Order;
use crate::analysis::slice::Slice;
use crate::edit::{Uses, written_tensors};
use cranelift_entity::SecondaryMap;
use tilewright_ir::{BinaryOp, Def, Dim, Fact, Facts, Few, Index, Inst, Kernel, Op, Region, Tensor, Type, Value, View};

/// The most axes that a tensor map has.
const MAX_TMA_RANK: usize = 5;

pub struct AccessSite {
    pub inst: Inst,
    pub region: Region,
    pub ty: Type,
    /// See [`access_width`].
    pub width: u32,
    /// Why that is less than the full width, if its rows are long enough for more.
    pub misalignment: Option<Misalignment>,
    /// Whether neighbours in the tile are not neighbours in the tensor, because its last index is one position.
    pub is_strided: bool,
    pub is_weight: bool,
    pub is_near: bool,
    /// Whether a tensor map can describe it. The rows of a store may have an end.
    pub is_box: bool,
    pub stageable: Option<Stageable>,
    /// For a store that needs no order with any other access: the dot whose accumulator it stores, and what is known of the
    /// starts of its two spans.
    pub accumulator: Option<(usize, [Fact; 2])>,
}

/// What is not known to be a multiple of the full width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Misalignment {
    Rows(Dim),
    Start,
    Length,
    End,
}

/// A load whose address other warps can work out: neither that nor the loops around it depend on a dot or on what the kernel
/// writes.
pub struct Stageable {
    /// What is loaded, or the conversion that is its only use.
    pub tile: Value,
    /// The dots that take that tile as it is. Empty if anything else uses it too.
    pub readers: Few<Reader>,
    /// A dot of the same region that needs it in registers, as it does a scale or a code to decode.
    pub wanted_by: Option<usize>,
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
    let site = |(inst, view): (Inst, &View)| {
        let (tensor, op) = (&kernel.tensors[view.tensor], &kernel.insts[inst].op);
        let width = access_width(kernel, &facts, view);
        let mut spans = view.index.iter().filter(|index| !matches!(index, Index::At(_))).enumerate();
        let is_box = spans.all(|(place, index)| match index {
            Index::Span { end, .. } => end.is_none() || (place == 0 && op.writes_tensor()),
            _ => false,
        });
        let is_unordered = || needs_no_order(kernel, order, inst, view, &accesses[view.tensor]);
        AccessSite {
            inst,
            region: order.region(inst),
            ty: kernel.view_type(view),
            width,
            misalignment: misalignment(kernel, &facts, view, width),
            is_strided: matches!(view.index.last(), Some(Index::At(_))) && tensor.dims.last() != Some(&Dim::Static(1)),
            is_weight: is_weight(kernel, view),
            is_near: is_near(kernel, view),
            is_box: is_box && tensor.dims.len() <= MAX_TMA_RANK && !tensor.dims.contains(&Dim::Static(0)),
            stageable: feeding.as_ref().and_then(|it| it.stageable(inst)),
            accumulator: feeding.as_ref().and_then(|it| it.accumulator(op, &facts)).filter(|_| is_unordered()),
        }
    };
    views().map(site).collect()
}

fn misalignment(kernel: &Kernel, facts: &Facts, view: &View, width: u32) -> Option<Misalignment> {
    let tensor = &kernel.tensors[view.tensor];
    let (full, dim) = (COPY_BYTES / tensor.elem.bytes(), *tensor.dims.last()?);
    let &Index::Span { start, len, .. } = view.index.last()? else { return None };
    Some(match () {
        () if width == full || len < full => return None,
        () if !kernel.known_multiple(dim).is_multiple_of(full) => Misalignment::Rows(dim),
        () if !len.is_multiple_of(full) => Misalignment::Length,
        () if !facts.get(start).is_multiple_of(full) => Misalignment::Start,
        () => Misalignment::End,
    })
}

/// Whether a store may land at any later time. `all` are the accesses to its tensor. Loads that come before it have
/// ended by then, and the steps of a loop must store side by side.
fn needs_no_order(kernel: &Kernel, order: &Order, store: Inst, view: &View, all: &[Inst]) -> bool {
    match order.loops_around(kernel, store).collect::<Few<_>>()[..] {
        [] => all.split_last().is_some_and(|(&last, others)| {
            last == store && others.iter().all(|&other| matches!(kernel.insts[other].op, Op::Load(_)))
        }),
        [around] if all.len() == 1 => view.index.iter().any(|index| match *index {
            Index::Span { start, len, .. } => step_of(kernel, order, around, start) == Some(len.cast_signed()),
            Index::At(position) => step_of(kernel, order, around, position) == Some(1),
            Index::Gather(_) => false,
        }),
        _ => false,
    }
}

/// What each step of a loop adds to a value, if that is its index times a constant, plus something from before the loop.
fn step_of(kernel: &Kernel, order: &Order, around: Inst, value: Value) -> Option<i32> {
    let index = kernel.regions[kernel.insts[around].op.regions()[0]].params[0];
    let is_earlier = |value| match kernel.def(value) {
        Def::Result(inst, _) => order.span(inst).end <= order.span(around).start,
        Def::Param(region, _) => {
            order.owner(region).is_some_and(|owner| order.span(owner).start < order.span(around).start)
        }
    };
    let product = match kernel.op_of(value) {
        Some(&Op::Binary(BinaryOp::Add, a, b)) => [[a, b], [b, a]].into_iter().find(|pair| is_earlier(pair[0]))?[1],
        _ => value,
    };
    match kernel.op_of(product) {
        Some(&Op::Binary(BinaryOp::Mul, a, b)) if a == index => Some(kernel.constant(b)?.to_i32()),
        _ => (product == index).then_some(1),
    }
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
        if kernel.ty(value).shape.len() > 2 || self.computed.contain(value) || self.computed.control(inst) {
            return None;
        }
        let tile = match self.uses[value][..] {
            [Some(user)] if self.converts && matches!(kernel.insts[user].op, Op::Cast(_) | Op::Halve(_)) => {
                kernel.insts[user].results[0]
            }
            _ => value,
        };
        let wanted_by = self.wanted_by[value].filter(|_| !self.addresses.values.contains(value));
        let readers = self.readers(tile, true).unwrap_or_default();
        (wanted_by.is_some() || !readers.is_empty()).then_some(Stageable { tile, readers, wanted_by })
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

    fn accumulator(&self, op: &Op, facts: &Facts) -> Option<(usize, [Fact; 2])> {
        let Op::Store(view, value) = op else { return None };
        let dot = self.sums_of[*value].filter(|&dot| self.kernel.ty(*value).shape == self.dots[dot].shape)?;
        let start = |index: &Index| if let Index::Span { start, .. } = index { Some(facts.get(*start)) } else { None };
        Some((dot, view.index.iter().filter_map(start).collect::<Vec<_>>().try_into().ok()?))
    }
}
