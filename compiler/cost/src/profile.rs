//! What one typical tile of a kernel does, read off its tile-level IR.
//!
//! The kernel is walked once. Scalars are evaluated as if the tile were the middle one and each loop at its middle
//! step, so a triangular loop counts as half its length. Nothing here depends on a target or on a knob.

use crate::{Hints, Params};
use rustc_hash::{FxHashMap, FxHashSet};
use tilewright_ir::{BinaryOp, Dim, Index, Inst, Kernel, MAX_DIM, Op, Region, Scalar, Tensor, UnaryOp, Value, View};
use tilewright_passes::{Dependents, edge_work};

/// What a loop's steps, the positions that it covers, and an axis of `tiles` are taken to count where that comes from
/// memory and no hint covers it.
const UNKNOWN_TRIPS: f64 = 2.0;
const UNKNOWN_LENGTH: f64 = 2048.0;
const UNKNOWN_TILES: f64 = 64.0;
/// The steps of a loop that are taken to be masked.
const EDGE_STEPS: f64 = 2.0;
/// The steps after which a loop that can break is taken to do so.
const STEPS_TO_BREAK: f64 = 16.0;
/// The special-function unit has an eighth of the lanes of the others.
const SPECIAL_COST: f64 = 8.0;
pub const DECODE_COST: f64 = 3.5;
/// How far a scale's factors are looked into.
const MOST_FACTORS: u32 = 4;

#[derive(Clone, Debug, Default)]
pub struct Profile {
    /// The count of each axis of `tiles`.
    pub axes: Vec<f64>,
    pub dots: Vec<Dot>,
    pub accesses: Vec<Access>,
    /// Loop steps in a tile.
    pub steps: f64,
    /// Those of the first or the last tile, if they can differ from tile to tile, as under a causal mask or in a ragged batch.
    pub most_steps: Option<f64>,
    /// Operations on single elements in a tile, inside loops and outside them.
    pub looped_work: f64,
    pub straight_work: f64,
    /// Reductions and scans in a tile.
    pub reductions: f64,
    /// How often a tile must wait for memory before it can ask for more.
    pub round_trips: f64,
    /// The elements of the largest tile that is computed or loaded.
    pub widest: f64,
}

#[derive(Clone, Debug)]
pub struct Dot {
    pub m: u32,
    pub n: u32,
    pub k: u32,
    /// How often it runs in a tile.
    pub runs: f64,
    /// Its place among the dots of a plan.
    pub number: usize,
    /// If its result is scaled, how many different scales there are along its rows and along its columns.
    pub scales: [u32; 2],
}

impl Dot {
    pub fn products(&self) -> f64 {
        f64::from(self.m) * f64::from(self.n) * f64::from(self.k)
    }
}

/// A load or a store.
#[derive(Clone, Debug)]
pub struct Access {
    pub tensor: Tensor,
    pub bytes: f64,
    pub element_bytes: f64,
    /// The length of a run of neighbouring bytes.
    pub row_bytes: f64,
    /// The share of the elements that is in bounds.
    pub filled: f64,
    /// How often it runs in a tile.
    pub runs: f64,
    /// The axes of `tiles` that decide the place, a bit each, and those of them that do so only through memory.
    pub axes: u32,
    pub looked_up: u32,
    /// The bytes of the tensor that the whole kernel touches, at most.
    pub footprint: f64,
    pub is_store: bool,
    /// Its place among the accesses of a plan.
    pub number: usize,
    /// Whether the tensor has no dynamic dimension, and whether the place is known before the kernel may start.
    pub is_weight: bool,
    pub is_foreseen: bool,
    pub is_gather: bool,
    pub in_loop: bool,
    /// Whether a dot takes it as it is, and whether it is a load in a loop that has a dot.
    pub feeds_dot: bool,
    pub is_beside_dot: bool,
}

impl Access {
    /// The bytes that a tile moves through it.
    pub fn moved(&self) -> f64 {
        self.bytes * self.filled * self.runs
    }

    pub fn depends_on(&self, axis: u32) -> bool {
        self.axes >> axis & 1 == 1
    }
}

impl Profile {
    /// The kernel has been simplified.
    pub fn of(kernel: &Kernel, hints: &Hints, params: &Params) -> Profile {
        let at = |place| Profile::of_tile(kernel, hints, params, place);
        let middle = at(0.5);
        if middle.most_steps.is_none() {
            return middle;
        }
        let longest = std::cmp::max_by(at(0.0), at(1.0), |a, b| a.steps.total_cmp(&b.steps));
        // Where most tiles find nothing to do, the others decide the time.
        Profile { most_steps: Some(longest.steps), ..if middle.steps < 1.0 { longest } else { middle } }
    }

    /// Of the tile that lies this share of the way along each axis.
    fn of_tile(kernel: &Kernel, hints: &Hints, params: &Params, place: f64) -> Profile {
        let operands = kernel.ops(kernel.body).flat_map(|op| match *op {
            Op::Dot { a, b, .. } => [loaded(kernel, a), loaded(kernel, b)],
            _ => [None, None],
        });
        let operands = operands.flatten().collect();
        let mut reader = Reader {
            kernel,
            hints,
            params,
            place,
            operands,
            at_edges: edge_work(kernel),
            known: FxHashMap::default(),
            dots: 0,
            accesses: 0,
            profile: Profile::default(),
        };
        reader.region(kernel.body, 1.0, false);
        reader.profile
    }

    /// How many times as many steps the longest tile has as a typical one.
    pub fn unevenness(&self) -> f64 {
        self.most_steps.map_or(1.0, |most| (most / self.steps.max(1.0)).max(1.0))
    }

    pub fn tiles(&self) -> f64 {
        self.axes.iter().product()
    }

    /// The last two axes of `tiles`, if they are the rows and columns of a matrix product, so that their order matters.
    pub fn grid(&self) -> Option<[u32; 2]> {
        let rows = u32::try_from(self.axes.len().checked_sub(2)?).ok().filter(|&rows| rows < 30)?;
        let only = |own, other| self.loads().any(|it| it.is_beside_dot && it.depends_on(own) && !it.depends_on(other));
        (rows == 0 || (only(rows, rows + 1) && only(rows + 1, rows))).then_some([rows, rows + 1])
    }

    pub fn loads(&self) -> impl Iterator<Item = &Access> {
        self.accesses.iter().filter(|access| !access.is_store)
    }

    pub fn stores(&self) -> impl Iterator<Item = &Access> {
        self.accesses.iter().filter(|access| access.is_store)
    }

    /// The bytes of a tile's stores, in or out of bounds.
    pub fn stored(&self) -> f64 {
        self.stores().map(|store| store.bytes * store.runs).sum()
    }

    /// Multiply-adds in a tile.
    pub fn products(&self) -> f64 {
        self.dots.iter().map(|dot| dot.products() * dot.runs).sum()
    }

    /// How many times the tiles touch each of an access's bytes.
    pub fn uses(&self, access: &Access) -> f64 {
        access.moved() * self.tiles() / self.distinct(access)
    }

    /// The bytes that all tiles together touch through an access, each counted once.
    pub fn distinct(&self, access: &Access) -> f64 {
        let places = self.axes.iter().zip(0..).filter(|&(_, axis)| access.depends_on(axis)).map(|(count, _)| count);
        // Several accesses to one tensor, such as its two halves, divide its footprint among them.
        let sharers = self.accesses.iter().filter(|other| other.tensor == access.tensor);
        let all: f64 = sharers.map(Access::moved).sum();
        (access.moved() * places.product::<f64>()).min(access.footprint * access.moved() / all.max(1.0))
    }
}

/// The load that `value` is, but for a rearrangement.
fn loaded(kernel: &Kernel, value: Value) -> Option<Value> {
    match *kernel.op_of(value)? {
        Op::Load(_) => Some(value),
        Op::Transpose { value, .. } | Op::Reshape(value) => loaded(kernel, value),
        _ => None,
    }
}

/// How many different values a matrix has along each axis, at most.
fn spread(kernel: &Kernel, tile: Value, depth: u32) -> [u32; 2] {
    let mut counts = [0, 1].map(|axis| kernel.ty(tile).shape[axis]);
    match kernel.op_of(tile) {
        Some(Op::Broadcast { value, axes }) => {
            // A vector that repeats each of its elements, as the scales of blocks do.
            let repeated = match kernel.op_of(*value).filter(|_| axes.len() == 1) {
                Some(&Op::Reshape(table)) if let Some(Op::Broadcast { value, .. }) = kernel.op_of(table) => *value,
                _ => *value,
            };
            counts = [1; 2];
            axes.iter().zip(&kernel.ty(repeated).shape).for_each(|(&axis, &size)| counts[axis] = size);
        }
        Some(op) if op.is_elementwise() && depth > 0 => {
            let each = op.operands().into_iter().map(|operand| spread(kernel, operand, depth - 1));
            counts = each.fold([1; 2], |all, own| [0, 1].map(|axis| all[axis].max(own[axis])));
        }
        _ => {}
    }
    counts
}

#[derive(Clone, Copy, Default)]
struct Known {
    typical: Option<Scalar>,
    /// The axes of `tiles` that the value depends on by arithmetic, and through memory.
    direct: u32,
    looked_up: u32,
    /// The longest chain of loads that it waits for.
    depth: u32,
}

struct Reader<'a> {
    kernel: &'a Kernel,
    hints: &'a Hints,
    params: &'a Params,
    place: f64,
    /// The loads that dots take.
    operands: Vec<Value>,
    at_edges: FxHashSet<Inst>,
    known: FxHashMap<Value, Known>,
    /// How many of each have been met, with those before `tiles`.
    dots: usize,
    accesses: usize,
    profile: Profile,
}

impl Reader<'_> {
    fn get(&self, value: Value) -> Known {
        self.known.get(&value).copied().unwrap_or_default()
    }

    fn count(&self, value: Value) -> Option<f64> {
        self.get(value).typical.map(|count| count.to_i32().max(0).into())
    }

    fn size(&self, dim: Dim) -> Option<f64> {
        match dim {
            Dim::Static(size) => Some(size.into()),
            Dim::Dynamic(arg) => self.hints.arg(&self.kernel.args[arg].name),
        }
    }

    /// How many positions of an axis an index reaches over the whole kernel, at most.
    fn reach(&self, index: &Index, dim: Dim) -> f64 {
        let size = self.size(dim).unwrap_or(MAX_DIM.into());
        let (Index::At(value) | Index::Gather(value)) = *index else { return size };
        let Some(Op::Load(from)) = self.kernel.op_of(value) else { return size };
        self.hints.distinct(&self.kernel.tensors[from.tensor].name).map_or(size, |distinct| distinct.min(size))
    }

    /// Takes in a region that runs `runs` times in a tile.
    fn region(&mut self, region: Region, runs: f64, in_loop: bool) {
        let kernel = self.kernel;
        let (mut first, mut last) = (u32::MAX, 0);
        let own = || kernel.regions[region].insts.iter().map(|&inst| &kernel.insts[inst].op);
        let is_beside_dot = in_loop && own().any(|op| matches!(op, Op::Dot { .. }));
        for &inst in &kernel.regions[region].insts {
            let (op, results) = (&kernel.insts[inst].op, &kernel.insts[inst].results);
            let mut known = Known { typical: self.evaluate(op, results), ..Known::default() };
            for operand in op.operands() {
                let operand = self.get(operand);
                known.direct |= operand.direct;
                known.looked_up |= operand.looked_up;
                known.depth = known.depth.max(operand.depth);
            }
            match op {
                Op::Tiles { counts, body } => self.tiles(counts, *body),
                Op::For { count, body, .. } => {
                    let trips = self.count(*count).unwrap_or_else(|| self.loaded_trips(*body, known.looked_up));
                    let trips = if kernel.break_of(*body).is_some() { trips.min(STEPS_TO_BREAK) } else { trips };
                    // The step's number does not depend on what the loop's variables start from.
                    let step = Known { typical: middle(trips), depth: known.depth, ..self.get(*count) };
                    self.known.insert(kernel.regions[*body].params[0], step);
                    self.profile.steps += runs * trips;
                    if self.get(*count).direct | self.get(*count).looked_up != 0 {
                        self.profile.most_steps = Some(self.profile.steps);
                    }
                    self.region(*body, runs * trips, true);
                }
                // The middle tile may be one that skips its work, so both sides count in full.
                Op::If { then, otherwise, .. } => {
                    [*then, *otherwise].into_iter().for_each(|side| self.region(side, runs, in_loop));
                }
                Op::Dot { a, b, .. } => {
                    let (left, right) = (kernel.ty(*a), kernel.ty(*b));
                    let (m, k, n) = (left.shape[0], left.shape[1], right.shape[1]);
                    let scale = |op: &Op| match *op {
                        Op::Fma(x, y, _) if [x, y].contains(&results[0]) => Some(if x == results[0] { y } else { x }),
                        _ => None,
                    };
                    let scales = own().find_map(scale).map_or([1; 2], |scale| spread(kernel, scale, MOST_FACTORS));
                    self.profile.dots.push(Dot { m, n, k, runs, number: self.dots, scales });
                    self.dots += 1;
                }
                Op::Load(view) | Op::Store(view, _) | Op::Atomic(view, _, _) => {
                    self.access(
                        view,
                        results.first().copied().filter(|_| !op.writes_tensor()),
                        runs,
                        in_loop,
                        is_beside_dot,
                    );
                    if !results.is_empty() {
                        first = first.min(known.depth);
                        (known.looked_up, known.direct) = (known.looked_up | known.direct, 0);
                        known.depth += 1;
                        last = last.max(known.depth);
                    }
                }
                _ if self.at_edges.contains(&inst) => self.arithmetic(op, results, runs.min(EDGE_STEPS), in_loop),
                _ => self.arithmetic(op, results, runs, in_loop),
            }
            self.known.extend(results.iter().map(|&result| (result, known)));
        }
        self.profile.round_trips += runs * f64::from(last.saturating_sub(first));
    }

    /// The steps of a loop whose count comes from memory, through the `axes` of `tiles`. A loop that steps along a
    /// tensor's first axis is taken to share that out among those tiles, as offsets do. Any other covers a typical length.
    fn loaded_trips(&self, body: Region, axes: u32) -> f64 {
        let kernel = self.kernel;
        let stepping = Dependents::within(kernel, body, [kernel.regions[body].params[0]]);
        let sharers = self.profile.axes.iter().zip(0..32).filter(|&(_, axis)| axes >> axis & 1 == 1);
        let sharers: f64 = sharers.map(|(count, _)| count).product();
        let trips = |view: &View| {
            let dims = &kernel.tensors[view.tensor].dims;
            view.index.iter().zip(dims).enumerate().find_map(|(place, (index, &dim))| match *index {
                Index::Span { start, len, .. } if stepping.contain(start) => {
                    let size = self.size(dim).unwrap_or(UNKNOWN_LENGTH);
                    let length = if place == 0 { size / sharers } else { size.min(UNKNOWN_LENGTH) };
                    Some((length / f64::from(len)).ceil().max(1.0))
                }
                _ => None,
            })
        };
        let step = |op: &Op| match *op {
            Op::Binary(BinaryOp::Mul, index, step) if index == kernel.regions[body].params[0] => kernel.constant(step),
            _ => None,
        };
        let by_step = || Some((UNKNOWN_LENGTH / f64::from(kernel.ops(body).find_map(step)?.to_i32().max(1))).ceil());
        kernel.ops(body).filter_map(Op::view).find_map(trips).or_else(by_step).unwrap_or(UNKNOWN_TRIPS)
    }

    fn tiles(&mut self, counts: &[Value], body: Region) {
        // What comes before `tiles` is done once, and is no part of a tile.
        self.profile = Profile::default();
        for (axis, (&count, &index)) in counts.iter().zip(&self.kernel.regions[body].params).enumerate() {
            let count = self.count(count).unwrap_or(UNKNOWN_TILES).max(1.0);
            self.profile.axes.push(count);
            let typical = Some(((count * self.place).min(count - 1.0) as i32).into());
            self.known.insert(index, Known { typical, direct: 1 << axis.min(31), ..Known::default() });
        }
        self.region(body, 1.0, false);
    }

    fn evaluate(&self, op: &Op, results: &[Value]) -> Option<Scalar> {
        let ty = self.kernel.ty(*results.first()?);
        let typical = |value: &Value| self.get(*value).typical;
        let hinted = |value: f64| Scalar::from(value.ceil() as f32).cast(ty.elem);
        match op {
            _ if !ty.is_scalar() => None,
            Op::Const(scalar) => Some(*scalar),
            Op::Arg(arg) => self.hints.arg(&self.kernel.args[*arg].name).map(hinted),
            Op::Load(view) => self.hints.loaded(&self.kernel.tensors[view.tensor].name, self.params).map(hinted),
            Op::Unary(op, a) => Some(typical(a)?.unary(*op)),
            Op::Binary(op, a, b) => Some(typical(a)?.binary(*op, typical(b)?)),
            Op::Compare(op, a, b) => Some(typical(a)?.compare(*op, typical(b)?)),
            Op::Select(condition, a, b) => typical(if typical(condition)?.to_bool() { a } else { b }),
            Op::Cast(a) => Some(typical(a)?.cast(ty.elem)),
            _ => None,
        }
    }

    fn arithmetic(&mut self, op: &Op, results: &[Value], runs: f64, in_loop: bool) {
        let kernel = self.kernel;
        let is_spread = |value: Value| matches!(kernel.op_of(value), Some(Op::Broadcast { .. }));
        let (tile, cost) = match *op {
            // An outer product of scales, most of whose elements a thread has in common. A dot's price has the rest.
            Op::Binary(BinaryOp::Mul, a, b) if is_spread(a) && is_spread(b) => (results[0], 0.125),
            Op::Dequantize { .. } => (results[0], DECODE_COST),
            Op::Reduce { value, .. } | Op::Scan { value, .. } => {
                self.profile.reductions += runs;
                (value, if matches!(op, Op::Scan { .. }) { 3.0 } else { 1.0 })
            }
            Op::Unary(UnaryOp::Exp2 | UnaryOp::Log2 | UnaryOp::Sqrt | UnaryOp::Rsqrt, _)
            | Op::Binary(BinaryOp::Div | BinaryOp::Rem, ..) => (results[0], SPECIAL_COST),
            _ if op.is_elementwise() => (results[0], 1.0),
            _ => return,
        };
        let elements = kernel.ty(tile).elements() as f64;
        self.profile.widest = self.profile.widest.max(elements);
        let work = if in_loop { &mut self.profile.looped_work } else { &mut self.profile.straight_work };
        *work += elements * cost * runs;
    }

    /// `result` is what a load gives, and `None` for what writes.
    fn access(&mut self, view: &View, result: Option<Value>, runs: f64, in_loop: bool, is_beside_dot: bool) {
        let (tensor, ty) = (&self.kernel.tensors[view.tensor], self.kernel.view_type(view));
        let elem_bytes = f64::from(ty.elem.bytes());
        let known: Vec<_> = view.operands().into_iter().map(|value| self.get(value)).collect();
        let (direct, looked_up) = known.iter().fold((0, 0), |(a, b), known| (a | known.direct, b | known.looked_up));
        let filled = view.index.iter().zip(&tensor.dims).map(|(index, &dim)| match (index, self.size(dim)) {
            (&Index::Span { len, .. }, Some(size)) if size > 0.0 => {
                size / ((size / f64::from(len)).ceil() * f64::from(len))
            }
            _ => 1.0,
        });
        let filled = filled.product();
        let reached: f64 = view.index.iter().zip(&tensor.dims).map(|(index, &dim)| self.reach(index, dim)).product();
        let feeds_dot = result.is_some_and(|result| self.operands.contains(&result));
        if !feeds_dot {
            self.profile.widest = self.profile.widest.max(ty.elements() as f64);
        }
        let access = Access {
            tensor: view.tensor,
            bytes: ty.elements() as f64 * elem_bytes,
            element_bytes: elem_bytes,
            row_bytes: match view.index.last().zip(tensor.dims.last()) {
                Some((&Index::Span { len, .. }, &dim)) => {
                    self.size(dim).unwrap_or(f64::MAX).clamp(1.0, len.into()) * elem_bytes
                }
                _ => elem_bytes,
            },
            filled,
            runs,
            axes: direct | looked_up,
            looked_up: looked_up & !direct,
            footprint: reached * elem_bytes,
            is_store: result.is_none(),
            number: self.accesses,
            is_weight: tensor.dims.iter().all(|dim| matches!(dim, Dim::Static(_))),
            is_foreseen: looked_up == 0 || self.hints.indices_are_early,
            is_gather: view.index.iter().any(|index| matches!(index, Index::Gather(_))),
            in_loop,
            feeds_dot,
            is_beside_dot: is_beside_dot && result.is_some(),
        };
        self.profile.accesses.push(access);
        self.accesses += 1;
    }
}

fn middle(count: f64) -> Option<Scalar> {
    Some(((count / 2.0) as i32).into())
}
