//! Gives every tile of a partition a layout, in three walks.
//!
//! 1. *Anchor*, forwards. A matrix instruction fixes its accumulator's layout, and that flows on through elementwise
//!    operations, reductions and loops. Whatever else must exist in one layout only gets the default for its shape.
//!    The remaining tiles are *free*: constants, indices, loads, broadcasts, and arithmetic on those.
//! 2. *Demand*, backwards. Each use asks for its operands in the layouts that it needs.
//! 3. *Supply*, forwards. A free tile is computed again in each layout asked for. Only an anchored one is converted.

use crate::context::Context;
use crate::lower::transposes::transposed_loads;
use crate::plan::buffers::{copy_layout, run_layout, transposing_layout, widening_layout};
use crate::plan::tiling::Tiling;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::BTreeSet;
use std::ops::Range;
use tilewright_ir::{
    Builder, Def, Index, Inst, InstData, Kernel, Layout, Line, MmaPlan, Op, Operand, Partition, Region, Slot, Value,
    View,
};

pub fn assign_layouts(kernel: &mut Kernel, cx: Context, partition: &Partition) {
    let mut plan = Layouts {
        cx,
        warps: partition.warps,
        awkward: FxHashSet::default(),
        transposed: transposed_loads(kernel, cx, partition),
        streamed: FxHashMap::default(),
        anchors: FxHashMap::default(),
        demands: FxHashMap::default(),
    };
    loop {
        // The second walk carries what the first learnt at the ends of loops back to their starts. The third
        // leaves loops as they are, so that every other anchor follows from the final ones.
        for move_loops in [true, true, false] {
            plan.anchor(kernel, partition.body, move_loops);
        }
        plan.demand(kernel, partition.body, &[]);
        match kernel.walk(partition.body).into_iter().find_map(|inst| plan.splits_codes(kernel, inst)) {
            Some(value) => drop(plan.awkward.insert(value)),
            None if plan.settle_streamed(kernel, partition.body) => {}
            None => break,
        }
        (plan.anchors, plan.demands) = Default::default();
    }
    plan.supply(kernel, partition.body, &[], &mut FxHashMap::default());
}

#[derive(Clone)]
struct Anchor {
    layout: Layout,
    source: Source,
}

/// Where a layout comes from. Where two meet, the first of these wins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Mma,
    Shape,
    /// A load that is going to be transposed, and the same after that.
    Load,
    TransposedLoad,
}

struct Layouts<'a> {
    cx: Context<'a>,
    warps: u32,
    /// Dequantised tiles that are asked for in a layout that they cannot be made in.
    awkward: FxHashSet<Value>,
    transposed: FxHashMap<Value, Layout>,
    /// The streamed weights that loops carry. Each is free at first, and then keeps the layout that its dots asked for.
    streamed: FxHashMap<Value, Layout>,
    anchors: FxHashMap<Value, Anchor>,
    demands: FxHashMap<Value, BTreeSet<Layout>>,
}

impl Layouts<'_> {
    fn strongest(&self, values: impl IntoIterator<Item = Value>) -> Option<Anchor> {
        values.into_iter().filter_map(|value| self.anchors.get(&value)).min_by_key(|anchor| anchor.source).cloned()
    }

    /// The strongest anchor among values of one shape, or the default.
    fn settled(&self, kernel: &Kernel, values: &[Value]) -> Anchor {
        self.strongest(values.iter().copied()).unwrap_or_else(|| self.by_shape(kernel, values[0]))
    }

    fn by_shape(&self, kernel: &Kernel, value: Value) -> Anchor {
        Anchor { layout: self.cx.default_layout(&kernel.ty(value).shape, self.warps), source: Source::Shape }
    }

    /// The layout in which `value` is written: its own, or that of an index tile which spans it. A transposed load
    /// lies across the rows that are written, so it changes layout first.
    fn written(&self, kernel: &Kernel, view: &View, value: Value) -> Anchor {
        let spanning = view.operands().into_iter().filter(|&index| kernel.ty(index).shape == kernel.ty(value).shape);
        let anchor =
            self.strongest([value].into_iter().chain(spanning)).filter(|it| it.source != Source::TransposedLoad);
        anchor.unwrap_or_else(|| self.by_shape(kernel, value))
    }

    fn anchor(&mut self, kernel: &Kernel, region: Region, move_loops: bool) {
        for &inst in &kernel.regions[region].insts {
            let data = &kernel.insts[inst];
            for inner in data.op.regions() {
                self.anchor(kernel, inner, move_loops);
            }
            if !move_loops && matches!(data.op, Op::For { .. }) {
                continue;
            }
            for (i, &result) in data.results.iter().enumerate().filter(|(_, value)| !kernel.ty(**value).is_scalar()) {
                let Some(anchor) = self.anchor_of(kernel, &data.op, i, result) else { continue };
                if let Op::For { body, .. } = data.op {
                    self.anchors.insert(kernel.regions[body].params[i + 1], anchor.clone());
                }
                self.anchors.insert(result, anchor);
            }
        }
    }

    fn anchor_of(&self, kernel: &Kernel, op: &Op, i: usize, result: Value) -> Option<Anchor> {
        let yielded = |region: &Region| kernel.regions[*region].yields[i];
        let with =
            |anchor: Anchor, change: &dyn Fn(&Layout) -> Layout| Anchor { layout: change(&anchor.layout), ..anchor };
        Some(match op {
            Op::Mma { plan, .. }
            | Op::ScaledMma { plan, .. }
            | Op::BlockScaledMma { plan, .. }
            | Op::AddStrip { plan, .. } => {
                Anchor { layout: Tiling::of(self.cx.gpu, *plan).accumulator(), source: Source::Mma }
            }
            Op::StripMma { plan, .. } => Anchor { layout: Tiling::of(self.cx.gpu, *plan).strip(), source: Source::Mma },
            Op::LoadBand { plan, .. } => {
                Anchor { layout: Tiling::of(self.cx.gpu, *plan).band(kernel.ty(result).elem), source: Source::Mma }
            }
            &Op::LoadOperand { side, part: [_, parts], plan, .. } => {
                let tiling = Tiling::of(self.cx.gpu, MmaPlan { depth: plan.depth / parts, ..plan });
                Anchor { layout: tiling.operand(side, false), source: Source::Shape }
            }
            Op::MmaWait { values, .. } | Op::ClusterSum(values) | Op::WorkspaceSum { values, .. } => {
                self.settled(kernel, &values[i..=i])
            }
            Op::For { body, .. } if is_streamed(kernel, yielded(body)) => {
                Anchor { layout: self.streamed.get(&result)?.clone(), source: Source::Shape }
            }
            Op::Transpose { value, axes } => {
                let Anchor { layout, source } = self.strongest([*value])?;
                let source = if source == Source::Load { Source::TransposedLoad } else { source };
                Anchor { layout: layout.transposed(axes), source }
            }
            Op::Reduce { value, axis, .. } => with(self.settled(kernel, &[*value]), &|layout| layout.without(*axis)),
            Op::Scan { value, .. } => self.settled(kernel, &[*value]),
            Op::Reshape(value) => {
                let anchor = self.strongest([*value])?;
                match anchor.layout.reshaped(&kernel.ty(*value).shape, &kernel.ty(result).shape) {
                    Some(layout) => Anchor { layout, ..anchor },
                    None => self.settled(kernel, &[result]),
                }
            }
            Op::Dequantize { .. } if self.awkward.contains(&result) => Anchor {
                layout: Layout::coalesced(&kernel.ty(result).shape, 8, self.cx.gpu.lanes, self.warps),
                source: Source::Shape,
            },
            Op::Load(_) => Anchor { layout: self.transposed.get(&result)?.clone(), source: Source::Load },
            Op::Atomic(view, value, _) => self.written(kernel, view, *value),
            Op::For { init, body, .. } => self.settled(kernel, &[yielded(body), init[i]]),
            Op::If { then, otherwise, .. } => self.settled(kernel, &[yielded(then), yielded(otherwise)]),
            _ if op.is_elementwise() => self.strongest(op.operands())?,
            _ => return None,
        })
    }

    /// The layouts in which an instruction's result is computed, where it is a free tile.
    fn free_layouts(&self, kernel: &Kernel, inst: Inst) -> Option<Vec<Layout>> {
        let &[result] = &kernel.insts[inst].results[..] else { return None };
        let free = !kernel.ty(result).is_scalar() && !self.anchors.contains_key(&result);
        free.then(|| self.demands.get(&result).into_iter().flatten().cloned().collect())
    }

    /// The result of a free `Dequantize`, if some layout asked of it has a pair of numbers in different threads, or no
    /// digits for their scales.
    fn splits_codes(&self, kernel: &Kernel, inst: Inst) -> Option<Value> {
        let InstData { op: Op::Dequantize { scales, .. }, results, .. } = &kernel.insts[inst] else { return None };
        let group = (kernel.ty(results[0]).elements() / kernel.ty(*scales).elements()) as u32;
        let suits =
            |layout: &Layout| layout.run(layout.rank() - 1).is_multiple_of(2) && layout.coarsened(group).is_some();
        (!self.free_layouts(kernel, inst)?.iter().all(suits)).then_some(results[0])
    }

    /// Gives a layout to each streamed weight that has none yet, and says whether there was any.
    fn settle_streamed(&mut self, kernel: &Kernel, region: Region) -> bool {
        let known = self.streamed.len();
        for data in kernel.walk(region).into_iter().map(|inst| &kernel.insts[inst]) {
            let Op::For { body, .. } = data.op else { continue };
            let carried = kernel.regions[body].params[1..].iter().zip(&kernel.regions[body].yields).zip(&data.results);
            for ((param, _), &result) in carried.filter(|((_, next), _)| is_streamed(kernel, **next)) {
                let asked = self.demands.get(param).and_then(BTreeSet::first).cloned();
                let layout = asked.unwrap_or_else(|| self.by_shape(kernel, result).layout);
                self.streamed.entry(result).or_insert(layout);
            }
        }
        self.streamed.len() > known
    }

    /// The anchored layout of each of an instruction's results; a scalar's has no axes.
    fn result_layouts(&self, kernel: &Kernel, inst: Inst) -> Vec<Layout> {
        kernel.insts[inst].results.iter().map(|&result| self.settled(kernel, &[result]).layout).collect()
    }

    /// The layout that an operation needs for each of its operands, to give its results in `results`.
    fn needs(&self, kernel: &Kernel, inst: &InstData, results: &[Layout]) -> Vec<Layout> {
        let (op, shape) = (&inst.op, inst.results.first().map_or(&[][..], |&result| &kernel.ty(result).shape));
        let scalar = || Layout::new(vec![]);
        let own = |value: &Value| vec![self.settled(kernel, &[*value]).layout];
        let access = |view: &View, tile: Layout| [index_layouts(kernel, view, &tile), vec![tile]].concat();
        match op {
            Op::Broadcast { value, axes } => vec![results[0].project(axes, &kernel.ty(*value).shape)],
            // An axis of one element keeps any padding, which a projection would drop.
            Op::Transpose { axes, .. } => {
                vec![Layout::new(axes.iter().map(|&axis| results[0].digits(axis).to_vec()).collect())]
            }
            Op::Reshape(value) if !self.anchors.contains_key(value) => {
                results[0].reshaped(shape, &kernel.ty(*value).shape).map_or_else(|| own(value), |layout| vec![layout])
            }
            Op::SharedStore { value, to: Slot { buffer, slot: Some(_) } } => {
                let (buffer, gpu) = (&kernel.buffers[*buffer], self.cx.gpu);
                let tile = match kernel.op_of(*value) {
                    Some(Op::Transpose { .. }) => transposing_layout(buffer, gpu.lanes, self.warps),
                    Some(&Op::Cast(loaded)) => {
                        widening_layout(buffer, kernel.ty(loaded).elem, kernel.ty(loaded).shape.len(), gpu, self.warps)
                    }
                    _ => copy_layout(buffer, kernel.ty(*value).shape.len(), gpu, self.warps),
                };
                vec![tile, scalar()]
            }
            Op::Reduce { value, .. } | Op::Reshape(value) | Op::SharedStore { value, .. } => own(value),
            Op::Dequantize { .. } => {
                let factor =
                    |value: &Value| (shape.iter().product::<u32>() as u64 / kernel.ty(*value).elements()) as u32;
                let coarse = |value| results[0].coarsened(factor(value)).unwrap_or_else(|| own(value).remove(0));
                op.operands().iter().map(coarse).collect()
            }
            Op::Load(view) => index_layouts(kernel, view, &results[0]),
            Op::Store(view, value) => access(view, self.written(kernel, view, *value).layout),
            Op::TmaStore { to, plan, .. } => access(to, Tiling::of(self.cx.gpu, *plan).accumulator()),
            Op::Atomic(view, ..) => [access(view, results[0].clone()), results.to_vec()].concat(),
            Op::Copy { from, to, .. } if from.mode.run > 1 => {
                let tile = run_layout(&kernel.buffers[to.buffer], from.mode.run, self.cx.gpu, self.warps);
                [index_layouts(kernel, from, &tile), vec![scalar()]].concat()
            }
            Op::Copy { from, to, .. } => {
                let tile = copy_layout(
                    &kernel.buffers[to.buffer],
                    kernel.view_type(from).shape.len(),
                    self.cx.gpu,
                    self.warps,
                );
                [index_layouts(kernel, from, &tile), vec![scalar()]].concat()
            }
            Op::AddStrip { products, .. } => [own(products), vec![results[0].clone(); 2]].concat(),
            Op::Mma { a, b, plan, .. } | Op::ScaledMma { a, b, plan, .. } | Op::StripMma { a, b, plan, .. } => {
                let tiling = Tiling::of(self.cx.gpu, *plan);
                let held = |operand: &Operand| if let Operand::Registers(tile) = operand { Some(*tile) } else { None };
                let like_sums =
                    self.strongest([a, b].into_iter().filter_map(held)).is_some_and(|it| it.source == Source::Mma);
                let for_operand = |(operand, is_second): (&Operand, bool)| match operand {
                    Operand::Registers(band) if matches!(kernel.op_of(*band), Some(Op::LoadBand { .. })) => {
                        own(band).pop()
                    }
                    Operand::Registers(_) => Some(tiling.operand((is_second != tiling.swap).into(), like_sums)),
                    Operand::Shared { slot, .. } => slot.slot.map(|_| scalar()),
                };
                let operands = [(a, false), (b, true)].into_iter().filter_map(for_operand);
                let scales = (0..2)
                    .filter(|_| tiling.reads_codes())
                    .map(|side| tiling.held_scales(tiling.operand_on(side), self.cx.gpu));
                operands
                    .chain(scales)
                    .chain(std::iter::repeat(tiling.accumulator()))
                    .take(op.operands().len())
                    .collect()
            }
            Op::BlockScaledMma { plan, .. } => {
                let tiling = Tiling::of(self.cx.gpu, *plan);
                let [[a, a_scales], [b, b_scales]] =
                    [0, 1].map(|side| tiling.codes_and_scales(tiling.operand_on(side)));
                vec![a, b, a_scales, b_scales, tiling.accumulator()]
            }
            Op::LoadOperand { .. } => vec![scalar()],
            Op::WorkspaceSum { .. } => [results, &[scalar()]].concat(),
            Op::For { .. } => [&[scalar()], results].concat(),
            Op::MmaWait { .. } | Op::ClusterSum(_) => results.to_vec(),
            _ => vec![results.first().cloned().unwrap_or_else(scalar); op.operands().len()],
        }
    }

    fn ask(&mut self, kernel: &Kernel, values: &[Value], layouts: &[Layout]) {
        for (&value, layout) in values.iter().zip(layouts).filter(|(value, _)| !kernel.ty(**value).is_scalar()) {
            self.demands.entry(value).or_default().insert(layout.clone());
        }
    }

    fn demand(&mut self, kernel: &Kernel, region: Region, yields: &[Layout]) {
        self.ask(kernel, &kernel.regions[region].yields, yields);
        for &inst in kernel.regions[region].insts.iter().rev() {
            let op = &kernel.insts[inst].op;
            let versions = match self.free_layouts(kernel, inst) {
                Some(layouts) => layouts.into_iter().map(|layout| vec![layout]).collect(),
                None => vec![self.result_layouts(kernel, inst)],
            };
            for results in versions {
                for inner in op.regions() {
                    self.demand(kernel, inner, &results);
                }
                self.ask(kernel, &op.operands(), &self.needs(kernel, &kernel.insts[inst], &results));
            }
        }
    }

    fn supply(&self, kernel: &mut Kernel, region: Region, yields: &[Layout], made: &mut Versions) {
        let insts = std::mem::take(&mut kernel.regions[region].insts);
        for param in kernel.regions[region].params.clone() {
            self.supply_anchored(kernel, region, param, made);
        }
        for inst in insts {
            let data = kernel.insts[inst].clone();
            if let Some(layouts) = self.free_layouts(kernel, inst) {
                for layout in layouts {
                    let mut op = data.op.clone();
                    pick(op.operands_mut(), &self.needs(kernel, &data, std::slice::from_ref(&layout)), made);
                    add_version(Builder { kernel, region, line: data.line }, op, data.results[0], layout, made);
                }
                continue;
            }
            let results = self.result_layouts(kernel, inst);
            for inner in data.op.regions() {
                self.supply(kernel, inner, &results, made);
            }
            let needs = self.needs(kernel, &data, &results);
            pick(kernel.insts[inst].op.operands_mut(), &needs, made);
            kernel.regions[region].insts.push(inst);
            for result in data.results {
                self.supply_anchored(kernel, region, result, made);
            }
        }
        pick(&mut kernel.regions[region].yields, yields, made);
    }

    /// Appends the conversions of an anchored value that its uses ask for.
    fn supply_anchored(&self, kernel: &mut Kernel, region: Region, value: Value, made: &mut Versions) {
        let Some(Anchor { layout: own, .. }) = self.anchors.get(&value) else { return };
        kernel.set_layout(value, own.clone());
        let line = if let Def::Result(inst, _) = kernel.def(value) { kernel.insts[inst].line } else { Line::default() };
        for layout in self.demands.get(&value).into_iter().flatten().filter(|layout| *layout != own) {
            add_version(Builder { kernel, region, line }, Op::Convert(value), value, layout.clone(), made);
        }
    }
}

fn is_streamed(kernel: &Kernel, tile: Value) -> bool {
    matches!(kernel.op_of(tile), Some(Op::Load(view)) if view.mode.evicts_first)
}

/// The value that holds a tile in a layout, where that is not the tile's own value.
type Versions = FxHashMap<(Value, Layout), Value>;

fn add_version(mut b: Builder, op: Op, of: Value, layout: Layout, made: &mut Versions) {
    let version = b.value(op, b.ty(of));
    b.kernel.set_layout(version, layout.clone());
    made.insert((of, layout), version);
}

fn pick<'v>(values: impl IntoIterator<Item = &'v mut Value>, layouts: &[Layout], made: &Versions) {
    for (value, layout) in values.into_iter().zip(layouts) {
        *value = made.get(&(*value, layout.clone())).copied().unwrap_or(*value);
    }
}

/// The layout of each of a view's operands, where its tile has the layout `tile`.
fn index_layouts(kernel: &Kernel, view: &View, tile: &Layout) -> Vec<Layout> {
    let scalar = Layout::new(vec![]);
    let for_index = |(index, axes): (&Index, Range<usize>)| match *index {
        Index::At(_) => vec![scalar.clone()],
        Index::Span { end, .. } => vec![scalar.clone(); 1 + usize::from(end.is_some())],
        Index::Gather(positions) => vec![tile.project(&Vec::from_iter(axes), &kernel.ty(positions).shape)],
    };
    view.index
        .iter()
        .zip(kernel.view_axes(view))
        .flat_map(for_index)
        .chain(view.only_if.map(|_| scalar.clone()))
        .collect()
}
