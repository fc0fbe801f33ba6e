//! Reductions and scans, one digit of the axis at a time: across registers in the thread, across lanes by shuffles, and
//! across warps through shared memory. Every thread that holds a result combines the same values in the same order.

use super::Isa;
use super::partition::{PartitionEmitter, Registers};
use super::threads::register_sources;
use crate::mlir::{Predicate, Value};
use tilewright_ir::{self as ir, Digit, Owner, ReduceOp};
use tilewright_passes::COPY_BYTES;
use tilewright_passes::geometry::warps_along;

/// Combines neighbours, then pairs of them, and so on, which keeps the chain of dependent instructions short.
fn tree(values: &[Value], combine: &impl Fn(Value, Value) -> Value) -> Value {
    match values.split_at(values.len() / 2) {
        ([], only) => only[0],
        (low, high) => combine(tree(low, combine), tree(high, combine)),
    }
}

/// The bits of the lane number that make up a digit.
fn lane_bits(digit: Digit) -> impl Iterator<Item = u32> {
    let stride = if let Owner::Lane { stride } = digit.owner { Some(stride) } else { None };
    stride.into_iter().flat_map(move |stride| (0..digit.size.ilog2()).map(move |bit| stride << bit))
}

impl<I: Isa> PartitionEmitter<'_, I> {
    fn butterfly(&self, value: Value, mask: u32) -> Value {
        self.b.by_words(value, |word| I::butterfly(self, word, mask))
    }

    pub fn reduce(&self, op: ReduceOp, value: ir::Value, axis: usize) -> Registers {
        let (b, ty, layout) = (self.b, self.kernel.ty(value), self.layout(value));
        let (combine, bytes) = (|x, y| self.math.binary(op.binary(), x, y), ty.elem.bytes());
        let (kept, identity) = (layout.without(axis), self.math.constant(op.identity(ty.elem), 1));
        let kept_axes: Vec<usize> = (0..layout.rank()).filter(|&other| other != axis).collect();

        let mut parts = vec![Registers::new(); kept.registers() as usize];
        let own = self.registers(value).into_iter().zip(self.inside_axis(&layout, axis, ty.shape[axis]));
        for ((register, inside), result) in own.zip(register_sources(&layout, &kept_axes, &kept.register_shape())) {
            parts[result].push(inside.map_or(register, |inside| b.select(inside, register, identity)));
        }
        let mut results: Registers = parts.iter().map(|part| tree(part, &combine)).collect();

        let bits: Vec<u32> = layout.digits(axis).iter().copied().flat_map(lane_bits).collect();
        let is_whole_warp = 1 << bits.len() == self.gpu.lanes && bytes == 4;
        match results.iter().map(|&own| is_whole_warp.then(|| I::reduce_warp(self, op, own))?).collect() {
            Some(reduced) => results = reduced,
            None => {
                for bit in bits {
                    results = results.into_iter().map(|own| combine(own, self.butterfly(own, bit))).collect();
                }
            }
        }

        let warps = warps_along(&layout, axis);
        if warps == 1 {
            return results;
        }
        // Scratch holds [register, warp / run, thread, warp % run], so lanes read neighbouring vectors, with no bank conflicts.
        // It has room for padding too, so no access needs a bounds check.
        let run = (COPY_BYTES / bytes).min(1 << warps.trailing_zeros());
        let mut threads: Vec<_> = (0..kept.rank()).flat_map(|axis| kept.digits(axis)).copied().collect();
        threads.retain(|digit| digit.owner != Owner::Register);
        threads.sort();
        let pitch = run * bytes * threads.iter().map(|digit| digit.size).product::<u32>();
        let origin = self.number(threads, run * bytes);
        let own = layout.digits(axis).iter().copied().filter(|digit| matches!(digit.owner, Owner::Warp { .. }));
        let own = self.number(own, 1);
        let place = b.add(
            b.mul_const(b.div(own, self.int(run)), pitch.into()),
            b.mul_const(b.rem(own, self.int(run)), bytes.into()),
        );
        let offsets: Vec<u32> = (0..kept.registers()).map(|register| register * (warps / run) * pitch).collect();
        self.publish(&results, b.add(origin, place), &offsets, self.is_first_holder(&layout));
        let read = |offset: u32| {
            I::load_shared(self, None, identity.ty, run, self.scratch(b.add_const(origin, offset.into())))
        };
        let gather = |offset: u32| (0..warps / run).flat_map(|part| read(offset + part * pitch)).collect();
        offsets.into_iter().map(gather).map(|all: Registers| tree(&all, &combine)).collect()
    }

    /// This thread's number in these digits, the least significant first, times `unit`.
    fn number(&self, digits: impl IntoIterator<Item = Digit>, unit: u32) -> Value {
        let weighted = |step: &mut u32, digit: Digit| Some((digit, std::mem::replace(step, *step * digit.size)));
        self.weigh(digits.into_iter().scan(unit, weighted))
    }

    /// Padding comes last along an axis, so it does not affect the sums of real elements.
    pub fn scan(&self, value: ir::Value, axis: usize) -> Registers {
        let (b, layout, registers) = (self.b, self.layout(value), self.registers(value));
        let others: Vec<usize> = (0..layout.rank()).filter(|&other| other != axis).collect();
        let kept = layout.without(axis);
        let mut lines = vec![Vec::new(); kept.registers() as usize];
        for (register, line) in register_sources(&layout, &others, &kept.register_shape()).enumerate() {
            lines[line].push(register);
        }
        // A run is the registers that the digits so far span. `sums` are prefix sums within a run, and `totals` has
        // each run's total.
        let order = lines.concat();
        let mut sums: Registers = order.iter().map(|&register| registers[register]).collect();
        let (mut totals, mut run) = (sums.clone(), 1);
        let add_to = |sums: &mut [Value], before: Value| sums.iter_mut().for_each(|sum| *sum = b.add(before, *sum));
        let zero = b.zero(registers[0].ty);
        for &digit in layout.digits(axis) {
            let size = digit.size as usize;
            match digit.owner {
                Owner::Register => {
                    let join = |(sums, totals): (&mut [Value], &[Value])| {
                        sums.chunks_mut(run).zip(totals).skip(1).fold(totals[0], |before, (sums, &total)| {
                            add_to(sums, before);
                            b.add(before, total)
                        })
                    };
                    totals = sums.chunks_mut(run * size).zip(totals.chunks(size)).map(join).collect();
                    run *= size;
                }
                Owner::Lane { .. } => {
                    for (sums, total) in sums.chunks_mut(run).zip(&mut totals) {
                        let mut before = zero;
                        for bit in lane_bits(digit) {
                            let other = self.butterfly(*total, bit);
                            let is_upper = b.compare(Predicate::Ne, b.and_const(self.lane, bit.into()), self.int(0));
                            before = b.add(before, b.select(is_upper, other, zero));
                            *total = b.add(*total, other);
                        }
                        add_to(sums, before);
                    }
                }
                Owner::Warp { stride } => {
                    let bytes = self.kernel.ty(value).elem.bytes();
                    let (warp_bytes, own) = (bytes * self.gpu.lanes, self.weigh([(digit, 1)]));
                    let place = b.add(b.mul_const(self.warp, warp_bytes.into()), b.mul_const(self.lane, bytes.into()));
                    // The totals take several rounds if scratch memory is short.
                    let (room, each) =
                        (self.scheduled.shared.scratch[self.number].len(), self.partition.warps * warp_bytes);
                    let offsets: Vec<u32> = (0..room as u32 / each).map(|i| i * each).collect();
                    let first = b.sub(place, b.mul_const(own, (stride * warp_bytes).into()));
                    let own_totals = totals.clone();
                    for (number, (sums, total)) in sums.chunks_mut(run).zip(&mut totals).enumerate() {
                        if number.is_multiple_of(offsets.len()) {
                            self.publish(&own_totals[number..], place, &offsets, None);
                        }
                        let offset = offsets[number % offsets.len()];
                        let mut before = zero;
                        *total = zero;
                        for warp in 0..digit.size {
                            before = b.select(b.compare(Predicate::Eq, own, self.int(warp)), *total, before);
                            *total = b.add(*total, self.published(zero.ty, first, offset + warp * stride * warp_bytes));
                        }
                        add_to(sums, before);
                    }
                }
            }
        }
        let mut results = registers;
        for (register, sum) in order.into_iter().zip(sums) {
            results[register] = sum;
        }
        results
    }
}
