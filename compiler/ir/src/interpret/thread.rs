//! One sequential stream of instructions: a tile-level kernel, or one partition of one block. Its stack is explicit, so
//! that it can suspend at any instruction that interacts with other partitions.

use super::compute::{binary, compute};
use super::memory::{Axis, Memory, OUTSIDE, Who, Window};
use super::wide;
use crate::fault::Checked;
use crate::{Elem, Fault, Index, Inst, Kernel, Op, Region, Scalar, Value, View};
use cranelift_entity::{EntityRef, SecondaryMap};
use std::cell::OnceCell;
use std::rc::Rc;

/// The result of an `Mma`.
#[derive(Default)]
pub(super) struct Promise {
    /// Its sequence number among the partition's `Mma`s.
    pub number: u64,
    /// Set when the product is computed, which may be before the kernel can know.
    pub bits: OnceCell<Data>,
}

/// What an SSA value holds.
#[derive(Clone)]
pub(super) enum Data {
    Scalar(u32),
    Tile(Rc<Vec<u32>>),
    Promised(Rc<Promise>),
}

impl From<u32> for Data {
    fn from(bits: u32) -> Data {
        Data::Scalar(bits)
    }
}

impl From<Scalar> for Data {
    fn from(scalar: Scalar) -> Data {
        if scalar.elem == Elem::I64 { wide::words([scalar]).into() } else { scalar.word().into() }
    }
}

impl From<Vec<u32>> for Data {
    fn from(bits: Vec<u32>) -> Data {
        if let [bits] = bits[..] { Data::Scalar(bits) } else { Data::Tile(Rc::new(bits)) }
    }
}

impl Data {
    pub fn bits(&self) -> &[u32] {
        match self {
            Data::Scalar(bits) => std::slice::from_ref(bits),
            Data::Tile(bits) => bits,
            Data::Promised(promise) => promise.bits.get().map_or(&[], Data::bits),
        }
    }
}

struct Frame {
    region: Region,
    next: usize,
    /// The `For` or `If` that the region belongs to.
    owner: Option<Inst>,
    trip: i32,
}

pub(super) struct Thread<'k> {
    kernel: &'k Kernel,
    values: SecondaryMap<Value, Data>,
    frames: Vec<Frame>,
    /// For each loop's body, whether its current step is the last.
    breaks: SecondaryMap<Region, bool>,
    who: Who,
    /// Whether any value has been a promise.
    promised: bool,
    /// Whether it has an `AwaitPrevious` and has not yet come to one, and whether it has a `Prefetch`.
    is_early: bool,
    prefetches: bool,
    /// Whether an `AwaitWriters` has waited.
    has_waited: bool,
}

impl<'k> Thread<'k> {
    pub fn new(kernel: &'k Kernel, region: Region, unit: u32) -> Thread<'k> {
        let values = SecondaryMap::with_default(Data::Scalar(0));
        let who = Who { unit, barriers: kernel.is_scheduled().then_some(0) };
        let is_early = kernel.ops(region).any(|op| matches!(op, Op::AwaitPrevious));
        let prefetches = kernel.ops(region).any(|op| matches!(op, Op::Prefetch { .. }));
        let (frames, breaks) = Default::default();
        let mut thread =
            Thread { kernel, values, frames, breaks, who, promised: false, is_early, prefetches, has_waited: false };
        thread.start(region, unit);
        thread
    }

    /// Begins another region, with the values so far.
    pub fn start(&mut self, region: Region, unit: u32) {
        self.frames = vec![Frame { region, next: 0, owner: None, trip: 0 }];
        self.who.unit = unit;
    }

    pub fn pass_barrier(&mut self) {
        self.who.barriers = self.who.barriers.map(|count| count.wrapping_add(1));
    }

    pub fn get(&self, value: Value) -> &Data {
        &self.values[value]
    }

    pub fn int(&self, value: Value) -> i32 {
        self.get(value).bits()[0].cast_signed()
    }

    pub fn set(&mut self, value: Value, data: Data) {
        self.promised |= matches!(data, Data::Promised(_));
        self.values[value] = data;
    }

    /// Assigns all at once: a loop may yield its parameters in another order.
    fn pass(&mut self, from: &[Value], to: &[Value]) {
        let data: Vec<Data> = from.iter().map(|&value| self.get(value).clone()).collect();
        to.iter().zip(data).for_each(|(&value, data)| self.set(value, data));
    }

    pub fn window(&self, view: &View, memory: &Memory) -> Window {
        let mut places = vec![if view.only_if.is_none_or(|condition| self.int(condition) != 0) { 0 } else { OUTSIDE }];
        // Saturation keeps an element `OUTSIDE` once one of its indices is.
        let mut terms: Vec<Vec<usize>> = Vec::new();
        let mut paired: Option<usize> = None;
        for (index, &Axis { size, stride }) in view.index.iter().zip(memory.axes(view.tensor)) {
            let within = |end: i64| move |at: i64| if (0..end).contains(&at) { at as usize * stride } else { OUTSIDE };
            let offsets: Vec<usize> = match *index {
                Index::At(value) | Index::Gather(value) => {
                    self.get(value).bits().iter().map(|at| at.cast_signed().into()).map(within(size.into())).collect()
                }
                Index::Span { start, len, end } => {
                    let (start, end) = (i64::from(self.int(start)), end.map_or(i32::MAX, |end| self.int(end)));
                    (start..start + i64::from(len)).map(within(i64::from(end).min(size.into()))).collect()
                }
            };
            let first =
                (view.is_paired && matches!(index, Index::Gather(_))).then(|| *paired.get_or_insert(terms.len()));
            match first.and_then(|first| terms.get_mut(first)) {
                Some(first) => first.iter_mut().zip(offsets).for_each(|(all, own)| *all = all.saturating_add(own)),
                None => terms.push(offsets),
            }
        }
        for offsets in terms {
            let mut inner = Vec::with_capacity(places.len() * offsets.len());
            for row in places {
                inner.extend(offsets.iter().map(|&at| row.saturating_add(at)));
            }
            places = inner;
        }
        Window { tensor: view.tensor, places }
    }

    /// Runs to the end, or to an instruction that the caller must carry out before it calls again.
    pub fn run(&mut self, memory: &mut Memory) -> Result<Option<Inst>, Fault> {
        while let Some(frame) = self.frames.last_mut() {
            let Some(&inst) = self.kernel.regions[frame.region].insts.get(frame.next) else {
                self.leave();
                continue;
            };
            frame.next += 1;
            if !self.execute(inst, memory).map_err(|reason| Fault::at(self.kernel, inst, &reason))? {
                return Ok(Some(inst));
            }
        }
        if self.is_early {
            return Err(Fault::new(self.kernel, "a partition ends without waiting for the kernel before"));
        }
        Ok(None)
    }

    fn leave(&mut self) {
        let Some(Frame { region, owner: Some(owner), trip, .. }) = self.frames.pop() else { return };
        let kernel = self.kernel;
        let trip = if std::mem::take(&mut self.breaks[region]) { i32::MAX - 1 } else { trip };
        self.repeat_or_finish(owner, trip + 1, &kernel.regions[region].yields);
    }

    /// Hands `carried` to that trip of a loop if there is one, or else to the instruction's results.
    fn repeat_or_finish(&mut self, inst: Inst, trip: i32, carried: &[Value]) {
        let kernel = self.kernel;
        match kernel.insts[inst].op {
            Op::For { count, body, .. } if trip < self.int(count) => {
                let params = &kernel.regions[body].params;
                self.pass(carried, &params[1..]);
                self.set(params[0], trip.cast_unsigned().into());
                self.frames.push(Frame { region: body, next: 0, owner: Some(inst), trip });
            }
            // A static round-robin is one of the orders in which the queue could hand out its indices.
            Op::Claim { first, stride, count, body }
                if let number = self.int(first) + trip * self.int(stride)
                    && number < self.int(count) =>
            {
                self.set(kernel.regions[body].params[0], number.cast_unsigned().into());
                self.frames.push(Frame { region: body, next: 0, owner: Some(inst), trip });
            }
            _ => self.pass(carried, &kernel.insts[inst].results),
        }
    }

    /// A product must come through an `MmaWait` that saw it complete: nothing else keeps a back end from moving its
    /// use before the wait.
    fn check_promises(&self, op: &Op) -> Checked {
        let mut used = op.operands();
        match op {
            Op::For { .. } | Op::MmaWait { .. } => used.clear(),
            Op::Mma { .. } => used.truncate(used.len() - 1),
            _ => {}
        }
        if used.into_iter().any(|value| matches!(self.get(value), Data::Promised(_))) {
            return Err("it uses the result of an incomplete mma, or one that did not come through an mma_wait".into());
        }
        Ok(())
    }

    /// Runs an instruction. Returns false if the caller must run it instead.
    fn execute(&mut self, inst: Inst, memory: &mut Memory) -> Checked<bool> {
        let kernel = self.kernel;
        let (op, results) = (&kernel.insts[inst].op, &kernel.insts[inst].results);
        if self.promised {
            self.check_promises(op)?;
        }
        let needs_wait = |op: &Op| match op {
            Op::Load(_) if self.prefetches => false,
            Op::Load(view) | Op::Copy { from: view, .. } => !memory.settled.contains(&view.tensor),
            _ => op.view().is_some() || matches!(op, Op::Claim { .. } | Op::WorkspaceSum { .. }),
        };
        if self.is_early && !self.has_waited && needs_wait(op) {
            return Err("it touches memory that the kernel before may still be using".into());
        }
        let bits = |value| self.get(value).bits();
        let result: Data = match *op {
            Op::Const(scalar) => scalar.into(),
            Op::Arg(arg) => memory.args[arg.index()].into(),
            Op::BlockId => self.who.unit.into(),
            Op::Binary(op, a, b) if kernel.ty(a).is_scalar() && kernel.ty(a).elem != Elem::I64 => {
                let [a, b] = [a, b].map(|value| Scalar { elem: kernel.ty(value).elem, bits: bits(value)[0].into() });
                binary(op, a, b).into()
            }
            Op::Bitcast(value) | Op::Reshape(value) | Op::Convert(value) => self.get(value).clone(),
            Op::Load(ref view) => memory.load(&self.window(view, memory), self.who)?.into(),
            Op::Atomic(ref view, value, op) => {
                let operands = [bits(value), op.second().map_or(&[], bits)];
                memory.atomic(op, &self.window(view, memory), operands, self.who)?.into()
            }
            Op::BreakIf(condition) => {
                let body = self.frames.last().expect("an instruction is in a region").region;
                self.breaks[body] = self.int(condition) != 0;
                return Ok(true);
            }
            Op::Store(ref view, value) | Op::TmaStore { to: ref view, value, .. } => {
                return memory.store(&self.window(view, memory), bits(value), self.who).map(|()| true);
            }
            Op::AwaitPrevious => {
                self.is_early = false;
                return Ok(true);
            }
            Op::AwaitWriters(tensor) => {
                self.has_waited |= !memory.settled.contains(&tensor);
                return Ok(true);
            }
            Op::AreSettled(ref tensors) => u32::from(tensors.iter().all(|it| memory.settled.contains(it))).into(),
            Op::CheckCount(condition) if self.int(condition) == 0 => {
                return Err("a loop has more iterations than its limit".into());
            }
            Op::Prefetch { .. } | Op::CheckCount(_) | Op::Peek(_) | Op::LaunchDependents => return Ok(true),
            Op::TakeTurn | Op::PassTurn | Op::Interleave => return Ok(true),
            Op::AddStrip { products, scale, acc, strip, plan } => {
                let (mut sums, [rows, columns]) = (bits(acc).to_vec(), plan.shape);
                let places = plan.rows_of(strip.band).flat_map(|row| {
                    let place = move |column| if plan.swap { column * rows + row } else { row * columns + column };
                    plan.columns_of(strip).map(place)
                });
                for (at, &product) in places.map(|place| place as usize).zip(bits(products)) {
                    let [product, scale, sum] = [product, bits(scale)[at], sums[at]].map(f32::from_bits);
                    sums[at] = product.mul_add(scale, sum).to_bits();
                }
                sums.into()
            }
            Op::Claim { .. } => {
                self.repeat_or_finish(inst, 0, &[]);
                return Ok(true);
            }
            Op::For { ref init, .. } => {
                self.repeat_or_finish(inst, 0, init);
                return Ok(true);
            }
            Op::If { condition, then, otherwise } => {
                let region = if self.int(condition) != 0 { then } else { otherwise };
                self.frames.push(Frame { region, next: 0, owner: Some(inst), trip: 0 });
                return Ok(true);
            }
            _ => match results.first().and_then(|&result| compute(kernel, op, kernel.ty(result), bits)) {
                Some(bits) => bits.into(),
                None => return Ok(false),
            },
        };
        self.set(results[0], result);
        Ok(true)
    }
}
