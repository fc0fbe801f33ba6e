//! Layouts at run time: which elements this thread holds.

use super::Isa;
use super::partition::{PartitionEmitter, Registers};
use crate::mlir::{Guard, Predicate, Value};
use tilewright_ir::{Digit, Layout, Owner};

/// For each register of `layout`, its place in a row-major array of shape `source`, whose axis `i` lies along
/// `axes[i]` and is repeated if it is 1 long.
pub fn register_sources(layout: &Layout, axes: &[usize], source: &[u32]) -> impl Iterator<Item = usize> + use<> {
    let shape = layout.register_shape();
    let along = |axis: usize| shape[axis + 1..].iter().product::<u32>();
    let parts: Vec<(u32, u32)> = axes.iter().zip(source).map(|(&axis, &size)| (along(axis), size)).collect();
    let place = move |register| parts.iter().fold(0, |place, (step, size)| place * size + register / step % size);
    (0..layout.registers()).map(place).map(|place| place as usize)
}

/// The largest power of two, up to `most`, of consecutive elements along the last axis that every thread holds.
pub fn held_width(layout: &Layout, shape: &[u32], most: u32) -> u32 {
    shape.last().map_or(1, |size| 1 << (layout.run(shape.len() - 1) | size | most).trailing_zeros())
}

impl<I: Isa> PartitionEmitter<'_, I> {
    /// This thread's value of a lane or warp digit.
    pub fn digit(&self, digit: Digit) -> Option<Value> {
        let (number, stride) = match digit.owner {
            Owner::Register => return None,
            Owner::Lane { stride } => (self.lane, stride),
            Owner::Warp { stride } => (self.warp, stride),
        };
        Some(self.b.rem(self.b.div(number, self.int(stride)), self.int(digit.size)))
    }

    /// The sum of this thread's digits, each times its weight.
    pub fn weigh(&self, digits: impl IntoIterator<Item = (Digit, u32)>) -> Value {
        let term = |(digit, weight): (Digit, u32)| Some(self.b.mul_const(self.digit(digit)?, weight.into()));
        digits.into_iter().filter_map(term).reduce(|sum, term| self.b.add(sum, term)).unwrap_or_else(|| self.int(0))
    }

    /// The coordinate along `axis` of this thread's first register.
    pub fn origin(&self, layout: &Layout, axis: usize) -> Value {
        self.weigh(layout.weighted_digits(axis))
    }

    /// The coordinate along `axis` of the first element of this thread's warp.
    pub fn warp_origin(&self, layout: &Layout, axis: usize) -> Value {
        self.weigh(layout.weighted_digits(axis).filter(|(digit, _)| matches!(digit.owner, Owner::Warp { .. })))
    }

    pub fn origins(&self, layout: &Layout) -> Vec<Value> {
        (0..layout.rank()).map(|axis| self.origin(layout, axis)).collect()
    }

    /// The coordinates of this thread's registers along one axis.
    pub fn coordinates(&self, layout: &Layout, axis: usize) -> Registers {
        let origin = self.origin(layout, axis);
        layout.register_offsets(axis).into_iter().map(|offset| self.b.add_const(origin, offset.into())).collect()
    }

    /// For each register, whether it is not padding along `axis`, which is `size` long.
    pub fn inside_axis(&self, layout: &Layout, axis: usize, size: u32) -> Vec<Guard> {
        if layout.extent(axis) == size {
            return vec![None; layout.registers() as usize];
        }
        let test = |coordinate| self.b.compare(Predicate::Below, coordinate, self.int(size));
        let tests: Registers = self.coordinates(layout, axis).into_iter().map(test).collect();
        register_sources(layout, &[axis], &[tests.len() as u32]).map(|i| Some(tests[i])).collect()
    }

    /// For each register, whether `guard` holds and it is not padding.
    pub fn inside(&self, layout: &Layout, shape: &[u32], guard: Guard) -> Vec<Guard> {
        let mut guards = vec![guard; layout.registers() as usize];
        for (axis, &size) in shape.iter().enumerate() {
            for (guard, inside) in guards.iter_mut().zip(self.inside_axis(layout, axis, size)) {
                *guard = self.b.both(*guard, inside);
            }
        }
        guards
    }

    /// Whether this thread is the first of those that hold the same elements. Only that one may write them.
    pub fn is_first_holder(&self, layout: &Layout) -> Guard {
        let (mut lanes, mut warps) = (Vec::new(), Vec::new());
        for &digit in (0..layout.rank()).flat_map(|axis| layout.digits(axis)) {
            match digit.owner {
                Owner::Lane { stride } => lanes.push((digit, stride)),
                Owner::Warp { stride } => warps.push((digit, stride)),
                Owner::Register => {}
            }
        }
        let accounts_for = |digits: Vec<(Digit, u32)>, number: Value, count: u32| {
            let replicated = digits.iter().map(|(digit, _)| digit.size).product::<u32>() < count;
            replicated.then(|| self.b.compare(Predicate::Eq, self.weigh(digits), number))
        };
        let first_lane = accounts_for(lanes, self.lane, self.gpu.lanes);
        self.b.both(first_lane, accounts_for(warps, self.warp, self.partition.warps))
    }
}
