//! Refuses a kernel in which two iterations of `tiles` can be shown to race.
//!
//! A few iterations are walked with their indices known, and with every `dyn` dimension taken to be large. A race is
//! reported only with a witness: two of those iterations that are sure to touch one element, where one of them writes.
//! What depends on a tensor's contents proves nothing, so a scatter through an index tensor is never refused.

use crate::Refusal;
use crate::analysis::dependence::Dependents;
use crate::edit::{tiles, written_tensors};
use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashSet;
use tilewright_ir::{Arg, BinaryOp, CompareOp, Dim, Elem, Index, Inst, Kernel, Op, Region, Scalar, Tensor, Value};

/// What the first `dyn` dimension is taken to be. Each of the others is a little more.
const LARGE: i32 = 1 << 20;
/// The most accesses of one iteration that are compared with another's.
const MOST_ACCESSES: usize = 64;
/// Along each axis, the indices up to this one are walked, and so many of those at which an index repeats.
const NEAR: i32 = 3;
const MOST_PERIODS: usize = 4;

pub fn refuse_races(kernel: &Kernel) -> Result<(), Refusal> {
    let Some((_, counts, body)) = tiles(kernel) else { return Ok(()) };
    let (written, sized) = (written_tensors(kernel), sized_values(kernel));
    let along = |axis: usize, index: i32| {
        let indices = (0..counts.len()).map(|it| if it == axis { index } else { 0 }).collect();
        let (known, accesses) = (SecondaryMap::new(), Vec::new());
        let mut iteration = Iteration { kernel, written: &written, sized: &sized, indices, known, accesses };
        iteration.region(kernel.body, &[]);
        iteration
    };
    let origin = along(0, 0);
    // A count that is loaded, or is an argument, may be more than 1.
    let has = |axis: usize, index: i32| origin.int(counts[axis]).is_none_or(|count| count > index.into());
    // What is read from a tensor that the kernel writes may differ between any two iterations.
    let reads = kernel.walk(body).into_iter().map(|inst| &kernel.insts[inst]);
    let reads = reads.filter(|data| data.op.view().is_some_and(|view| written.contains(&view.tensor)));
    let reads: Vec<_> = reads.flat_map(|data| data.results.clone()).collect();
    let varying = |axes: &[usize]| {
        let indices = axes.iter().map(|&axis| kernel.regions[body].params[axis]);
        Dependents::of(kernel, indices.chain(reads.iter().copied()))
    };
    let fixed_count = |axis: usize| kernel.constant(counts[axis]).map(Scalar::to_i32);
    let axes: Vec<_> = (0..counts.len()).filter(|&axis| has(axis, 1)).collect();
    for (place, &axis) in axes.iter().enumerate() {
        let (along_axis, last) = (varying(&[axis]), fixed_count(axis).map(|count| count - 1));
        let near: Vec<_> = (0..=NEAR).filter(|&index| has(axis, index)).map(|index| along(axis, index)).collect();
        for (index, later) in near.iter().enumerate() {
            near[..index].iter().try_for_each(|earlier| earlier.compare(later, &along_axis, Clashes::All))?;
        }
        // A ring buffer counts on a `dyn` axis being no longer than the pipeline.
        let clashes = if last.is_some() { Clashes::All } else { Clashes::WithLoads };
        for far in periods(kernel, &along_axis).chain(last).filter(|&far| far > NEAR && has(axis, far)) {
            origin.compare(&along(axis, far), &along_axis, clashes)?;
        }
        // Likewise, a kernel may count on a `dyn` axis being short enough not to reach into the next row of tiles.
        for &other in &axes[..place] {
            if counts[axis] == counts[other] || last.and(fixed_count(other)).is_some() {
                along(other, 1).compare(&near[1], &varying(&[axis, other]), Clashes::All)?;
            }
        }
    }
    Ok(())
}

/// The values that follow from the `dyn` dimensions.
fn sized_values(kernel: &Kernel) -> Dependents {
    let insts = kernel.walk(kernel.body).into_iter().map(|inst| &kernel.insts[inst]);
    let dims = insts.filter(|data| matches!(data.op, Op::Arg(arg) if kernel.args[arg].is_dim));
    Dependents::of(kernel, dims.map(|data| data.results[0]))
}

/// The constants after which a remainder or a mask of a `varying` value starts again.
fn periods<'k>(kernel: &'k Kernel, varying: &'k Dependents) -> impl Iterator<Item = i32> + 'k {
    let each = kernel.ops(kernel.body).filter_map(|op| match *op {
        Op::Binary(BinaryOp::Rem | BinaryOp::URem, a, b) if varying.contain(a) => Some(kernel.constant(b)?.to_i32()),
        Op::Binary(BinaryOp::And, a, b) if varying.contain(a) => kernel.constant(b)?.to_i32().checked_add(1),
        _ => None,
    });
    each.take(MOST_PERIODS)
}

fn assumed_size(dim: Arg) -> i32 {
    LARGE + (dim.as_u32() % 64 * (1 << 16)).cast_signed()
}

/// Which pairs of accesses count.
#[derive(Clone, Copy, PartialEq)]
enum Clashes {
    All,
    WithLoads,
}

/// An access to a tensor that the kernel writes.
struct Access {
    inst: Inst,
    /// The conditions of the branches and the counts of the loops around it that are not known, with the side taken.
    guards: Vec<(Value, bool)>,
}

/// One iteration of `tiles`, with each loop in it at its first step.
struct Iteration<'k> {
    kernel: &'k Kernel,
    written: &'k FxHashSet<Tensor>,
    sized: &'k Dependents,
    indices: Vec<i32>,
    known: SecondaryMap<Value, Option<Scalar>>,
    accesses: Vec<Access>,
}

impl Iteration<'_> {
    fn int(&self, value: Value) -> Option<i64> {
        self.known[value].map(|scalar| scalar.to_i32().into())
    }

    fn region(&mut self, region: Region, guards: &[(Value, bool)]) {
        let kernel = self.kernel;
        for &inst in &kernel.regions[region].insts {
            let data = &kernel.insts[inst];
            match data.op {
                Op::Tiles { body, .. } => {
                    for (&param, &index) in kernel.regions[body].params.iter().zip(&self.indices) {
                        self.known[param] = Some(index.into());
                    }
                    self.region(body, guards);
                }
                Op::For { count, ref init, body } => {
                    let first: Vec<_> = init.iter().map(|&value| self.known[value]).collect();
                    for (&param, value) in
                        kernel.regions[body].params.iter().zip([Some(0.into())].into_iter().chain(first))
                    {
                        self.known[param] = value;
                    }
                    self.guarded(body, (count, true), guards);
                }
                Op::If { condition, then, otherwise } => {
                    self.guarded(then, (condition, true), guards);
                    self.guarded(otherwise, (condition, false), guards);
                }
                ref op if op.view().is_some_and(|view| self.written.contains(&view.tensor)) => {
                    if self.accesses.len() < MOST_ACCESSES {
                        self.accesses.push(Access { inst, guards: guards.to_vec() });
                    }
                }
                ref op => {
                    if let [result] = data.results[..] {
                        self.known[result] = self.evaluate(op, result);
                    }
                }
            }
        }
    }

    /// Walks a region that runs if `value` is positive, or with `side` false if it is not.
    fn guarded(&mut self, region: Region, (value, side): (Value, bool), guards: &[(Value, bool)]) {
        match self.int(value) {
            Some(known) if (known > 0) != side => {}
            Some(_) => self.region(region, guards),
            None => self.region(region, &[guards, &[(value, side)]].concat()),
        }
    }

    fn evaluate(&self, op: &Op, result: Value) -> Option<Scalar> {
        let ty = self.kernel.ty(result);
        match *op {
            _ if !ty.is_scalar() => None,
            Op::Const(scalar) => Some(scalar),
            Op::Arg(arg) => self.kernel.args[arg].is_dim.then(|| assumed_size(arg).into()),
            Op::Unary(op, a) => Some(self.known[a]?.unary(op)),
            Op::Binary(op, a, b) if ty.elem == Elem::I32 && self.is_artefact(op, a, b)? => None,
            Op::Binary(op, a, b) => Some(self.known[a]?.binary(op, self.known[b]?)),
            // A bound that is an argument, as in `if m < n`, is large too.
            Op::Compare(CompareOp::Lt | CompareOp::Le, a, b) if self.is_bound(a) || self.is_bound(b) => {
                self.known[a].or(self.known[b]).map(|_| self.is_bound(b).into())
            }
            Op::Compare(op, a, b) => Some(self.known[a]?.compare(op, self.known[b]?)),
            Op::Select(condition, a, b) => self.known[if self.known[condition]?.to_bool() { a } else { b }],
            Op::Cast(a) => Some(self.known[a]?.cast(ty.elem)),
            _ => None,
        }
    }

    /// Whether a result would only reflect the assumed sizes: it wraps around, or is the ratio of two of them.
    fn is_artefact(&self, op: BinaryOp, a: Value, b: Value) -> Option<bool> {
        let (x, y) = (self.int(a)?, self.int(b)?);
        let exact = match op {
            BinaryOp::Add => x + y,
            BinaryOp::Sub => x - y,
            BinaryOp::Mul => x * y,
            BinaryOp::Shl => x << (y & 31),
            BinaryOp::Div | BinaryOp::UDiv | BinaryOp::Rem | BinaryOp::URem => {
                return Some(self.sized.contain(b) && x >= (LARGE / 1024).into());
            }
            _ => 0,
        };
        Some(i32::try_from(exact).is_err())
    }

    fn is_bound(&self, value: Value) -> bool {
        let is_argument = matches!(self.kernel.op_of(value), Some(&Op::Arg(arg)) if !self.kernel.args[arg].is_dim);
        is_argument && self.kernel.ty(value).elem == Elem::I32
    }

    /// The positions of an axis that an index is known to reach.
    fn reach(&self, index: Index, dim: Dim) -> Option<std::ops::Range<i64>> {
        let size = match dim {
            Dim::Static(size) => size.into(),
            Dim::Dynamic(dim) => assumed_size(dim).into(),
        };
        let (start, len, end) = match index {
            Index::At(at) => (self.int(at)?, 1, size),
            Index::Span { start, len, end } => (self.int(start)?, len, end.map_or(Some(size), |end| self.int(end))?),
            Index::Gather(_) => return None,
        };
        Some(start.max(0)..(start + i64::from(len)).min(end).min(size))
    }

    /// `varying` holds the values that may differ between the two iterations.
    fn compare(&self, other: &Iteration, varying: &Dependents, clashes: Clashes) -> Result<(), Refusal> {
        let kernel = self.kernel;
        let pairs = self.accesses.iter().flat_map(|own| other.accesses.iter().map(move |theirs| (own, theirs)));
        for (own, theirs) in pairs {
            let [first, second] = [own, theirs].map(|access| &kernel.insts[access.inst]);
            let is_harmless = match (&first.op, &second.op) {
                (Op::Load(_), Op::Load(_)) | (Op::Atomic(..), Op::Atomic(..)) => true,
                (Op::Store(..), Op::Store(..)) if clashes == Clashes::WithLoads => true,
                // Whichever wins, the same numbers land in the same places.
                (Op::Store(..), Op::Store(..)) => {
                    first.op == second.op && first.op.operands().into_iter().all(|it| !varying.contain(it))
                }
                _ => false,
            };
            let (Some(a), Some(b)) = (first.op.view(), second.op.view()) else { continue };
            let tensor = &kernel.tensors[a.tensor];
            let meets = |((&a, &b), &dim): ((&Index, &Index), &Dim)| match (self.reach(a, dim), other.reach(b, dim)) {
                (Some(a), Some(b)) => a.start.max(b.start) < a.end.min(b.end),
                _ => a == b && parts(a).all(|value| !varying.contain(value)),
            };
            let (short, long) = if own.guards.len() < theirs.guards.len() { (own, theirs) } else { (theirs, own) };
            if !is_harmless
                && a.tensor == b.tensor
                && long.guards.starts_with(&short.guards)
                && long.guards.iter().all(|&(value, _)| !varying.contain(value))
                && a.index.iter().zip(&b.index).zip(&tensor.dims).all(meets)
            {
                let line = if first.op.writes_tensor() { first.line } else { second.line };
                let reason = format!(
                    "iterations {:?} and {:?} of `tiles` may run at once, and one writes an element of `{}` that the \
                     other uses. To add up from several iterations, use `atomic_add`; otherwise give each its own part \
                     of the tensor, or move the axis from `tiles` to a `range` loop",
                    self.indices, other.indices, tensor.name
                );
                return Err(Refusal::at(line, reason));
            }
        }
        Ok(())
    }
}

fn parts(index: Index) -> impl Iterator<Item = Value> {
    let (first, end) = match index {
        Index::At(value) | Index::Gather(value) => (value, None),
        Index::Span { start, end, .. } => (start, end),
    };
    [first].into_iter().chain(end)
}
