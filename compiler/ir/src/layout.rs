//! Which thread and register holds each element of a tile.
//!
//! A coordinate is a mixed-radix number. Each digit of it is owned by a thread's registers or by a digit of the
//! thread's lane or warp number. Radices need not be powers of two, so a tile can be 112 or 192 wide.
//!
//! - A part of the lane or warp number that owns no digit means replication: those threads hold the same elements.
//! - An axis's digits may count past its length. The elements beyond it are padding, and hold anything.
//! - A thread's registers form a small dense row-major tile of their own, so there is one way to write a layout,
//!   and broadcasts, transposes and reductions act on registers as they do on tiles.

use std::fmt;

/// The row length from which padding to whole vectors wastes little.
const PADDED_ROW: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Owner {
    Register,
    /// The digit is `lane / stride % size`.
    Lane {
        stride: u32,
    },
    /// The digit is `warp / stride % size`, counting from the partition's first warp.
    Warp {
        stride: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Digit {
    pub owner: Owner,
    pub size: u32,
}

impl Digit {
    pub const fn register(size: u32) -> Digit {
        Digit { owner: Owner::Register, size }
    }

    pub const fn lane(size: u32, stride: u32) -> Digit {
        Digit { owner: Owner::Lane { stride }, size }
    }

    pub const fn warp(size: u32, stride: u32) -> Digit {
        Digit { owner: Owner::Warp { stride }, size }
    }

    /// The high part of this digit after a low digit of radix `low` is split off. `None` if `low` does not divide the
    /// radix, and `Some(None)` if nothing is left.
    fn above(self, low: u32) -> Option<Option<Digit>> {
        let owner = match self.owner {
            Owner::Register => Owner::Register,
            Owner::Lane { stride } => Owner::Lane { stride: stride * low },
            Owner::Warp { stride } => Owner::Warp { stride: stride * low },
        };
        self.size.is_multiple_of(low).then(|| (self.size > low).then_some(Digit { owner, size: self.size / low }))
    }

    /// This digit and the next more significant one as a single digit, if they are contiguous in the same owner.
    fn merged(self, high: Digit) -> Option<Digit> {
        let joins = match (self.owner, high.owner) {
            (Owner::Register, Owner::Register) => true,
            (Owner::Lane { stride }, Owner::Lane { stride: next })
            | (Owner::Warp { stride }, Owner::Warp { stride: next }) => stride * self.size == next,
            _ => false,
        };
        joins.then_some(Digit { owner: self.owner, size: self.size * high.size })
    }
}

/// The digits of each axis, least significant first.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Layout {
    axes: Vec<Vec<Digit>>,
}

impl Layout {
    pub fn new(axes: Vec<Vec<Digit>>) -> Layout {
        let canonical = |digits: Vec<Digit>| {
            let mut kept: Vec<Digit> = Vec::new();
            for digit in digits.into_iter().filter(|digit| digit.size > 1) {
                let merged = kept.last().and_then(|low| low.merged(digit));
                kept.truncate(kept.len() - usize::from(merged.is_some()));
                kept.push(merged.unwrap_or(digit));
            }
            kept
        };
        Layout { axes: axes.into_iter().map(canonical).collect() }
    }

    /// The layout for coalesced access to a row-major tile: up to `vector` consecutive elements of the last axis in one
    /// thread, then lanes from the last axis backwards, then warps from the first axis on, then more registers.
    pub fn coalesced(shape: &[u32], vector: u32, lanes: u32, warps: u32) -> Layout {
        let mut axes = vec![Vec::new(); shape.len()];
        let mut left = shape.to_vec();
        let mut take = |left: &mut [u32], axis: usize, digit: Digit| {
            axes[axis].push(digit);
            left[axis] = left[axis].div_ceil(digit.size);
        };
        if let Some(last) = shape.len().checked_sub(1) {
            // A long row of odd length is padded to whole vectors.
            let vectors = shape[last].div_ceil(vector);
            let covered = vector * vectors.next_multiple_of(vectors.next_power_of_two().min(lanes));
            let is_padded =
                shape[last].trailing_zeros() < 2 && shape[last] >= PADDED_ROW && 2 * covered <= 3 * shape[last];
            let most = if is_padded { vector } else { 1 << shape[last].trailing_zeros() };
            take(&mut left, last, Digit::register(vector.min(most)));
        }
        let mut lane_stride = 1;
        for axis in (0..shape.len()).rev() {
            let size = (lanes / lane_stride).min(left[axis].next_power_of_two());
            take(&mut left, axis, Digit::lane(size, lane_stride));
            lane_stride *= size;
        }
        // Warps go to the first axes, so that a reduction along a row stays inside one warp where it can.
        let mut warp_stride = 1;
        for axis in 0..shape.len() {
            let spare = warps / warp_stride;
            let size = (1..spare).find(|&size| spare.is_multiple_of(size) && size >= left[axis]).unwrap_or(spare);
            take(&mut left, axis, Digit::warp(size, warp_stride));
            warp_stride *= size;
        }
        for axis in 0..shape.len() {
            let size = left[axis];
            take(&mut left, axis, Digit::register(size));
        }
        Layout::new(axes)
    }

    pub fn rank(&self) -> usize {
        self.axes.len()
    }

    pub fn digits(&self, axis: usize) -> &[Digit] {
        &self.axes[axis]
    }

    /// The digits of an axis, each with what a step of it adds to the coordinate.
    pub fn weighted_digits(&self, axis: usize) -> impl Iterator<Item = (Digit, u32)> {
        self.axes[axis].iter().scan(1, |weight, &digit| Some((digit, std::mem::replace(weight, *weight * digit.size))))
    }

    /// The axis's length including any padding.
    pub fn extent(&self, axis: usize) -> u32 {
        self.axes[axis].iter().map(|digit| digit.size).product()
    }

    /// What each of a thread's registers along an axis adds to the thread's own coordinate.
    pub fn register_offsets(&self, axis: usize) -> Vec<u32> {
        let registers = self.weighted_digits(axis).filter(|(digit, _)| digit.owner == Owner::Register);
        registers.fold(vec![0], |low, (digit, weight)| {
            (0..digit.size).flat_map(|i| low.iter().map(move |offset| offset + i * weight)).collect()
        })
    }

    /// The shape of one thread's registers.
    pub fn register_shape(&self) -> Vec<u32> {
        let registers = |digits: &Vec<Digit>| {
            digits.iter().filter(|digit| digit.owner == Owner::Register).map(|digit| digit.size).product()
        };
        self.axes.iter().map(registers).collect()
    }

    pub fn registers(&self) -> u32 {
        self.register_shape().iter().product()
    }

    /// For each register in order, what it adds to the thread's coordinates.
    pub fn register_coordinates(&self) -> Vec<Vec<u32>> {
        (0..self.rank()).fold(vec![vec![]], |heads, axis| {
            let offsets = self.register_offsets(axis);
            heads.iter().flat_map(|head| offsets.iter().map(|&offset| [head.as_slice(), &[offset]].concat())).collect()
        })
    }

    /// The coordinate along `axis` of a thread's first register.
    pub fn thread_offset(&self, axis: usize, warp: u32, lane: u32) -> u32 {
        let part = |(digit, weight): (Digit, u32)| match digit.owner {
            Owner::Register => 0,
            Owner::Lane { stride } => lane / stride % digit.size * weight,
            Owner::Warp { stride } => warp / stride % digit.size * weight,
        };
        self.weighted_digits(axis).map(part).sum()
    }

    /// How many consecutive elements along `axis` a thread holds.
    pub fn run(&self, axis: usize) -> u32 {
        self.axes[axis].first().filter(|digit| digit.owner == Owner::Register).map_or(1, |digit| digit.size)
    }

    /// The layout of a tile of `shape` whose axis `i` lies along this one's `axes[i]`. An axis that is 1 long is
    /// replicated.
    pub fn project(&self, axes: &[usize], shape: &[u32]) -> Layout {
        let digits = |(&axis, &size): (&usize, &u32)| if size == 1 { vec![] } else { self.axes[axis].clone() };
        Layout { axes: axes.iter().zip(shape).map(digits).collect() }
    }

    /// The layout after axis `i` has become axis `axes[i]`.
    pub fn transposed(&self, axes: &[usize]) -> Layout {
        let mut moved = self.axes.clone();
        for (digits, &axis) in self.axes.iter().zip(axes) {
            moved[axis] = digits.clone();
        }
        Layout { axes: moved }
    }

    /// The layout for shape `to` that keeps every element in its thread and register, if the digits allow one.
    pub fn reshaped(&self, from: &[u32], to: &[u32]) -> Option<Layout> {
        if (0..self.rank()).any(|axis| self.extent(axis) != from[axis]) {
            return None;
        }
        let flat = Layout::new(vec![self.axes.iter().rev().flatten().copied().collect()]);
        let mut digits: Vec<Digit> = flat.axes[0].iter().rev().copied().collect();
        let mut axes = vec![Vec::new(); to.len()];
        for (axis, &size) in axes.iter_mut().zip(to).rev() {
            let mut left = size;
            while left > 1 {
                let digit = digits.pop()?;
                let low = if left.is_multiple_of(digit.size) { digit.size } else { left };
                digits.extend(digit.above(low)?);
                axis.push(Digit { size: low, ..digit });
                left /= low;
            }
        }
        Some(Layout::new(axes))
    }

    /// The layout of a tile with one element for every `factor` consecutive ones along the last axis, such as their
    /// scale. Every thread that holds any element of a group holds the group's element.
    pub fn coarsened(&self, factor: u32) -> Option<Layout> {
        let (last, others) = self.axes.split_last()?;
        let extent = self.extent(others.len());
        let split = Layout { axes: vec![last.clone()] }.reshaped(&[extent], &[extent / factor, factor])?;
        extent.is_multiple_of(factor).then(|| Layout { axes: [others, &split.axes[..1]].concat() })
    }

    /// The layout of a reduction along `axis`.
    pub fn without(&self, axis: usize) -> Layout {
        let mut axes = self.axes.clone();
        axes.remove(axis);
        Layout { axes }
    }
}

/// Most significant digit first, as numbers are written: `w4 r2 l8/4` is 4 warps, 2 registers, and `lane / 4 % 8`.
impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digit = |digit: &Digit| match digit.owner {
            Owner::Register => format!("r{}", digit.size),
            Owner::Lane { stride: 1 } => format!("l{}", digit.size),
            Owner::Warp { stride: 1 } => format!("w{}", digit.size),
            Owner::Lane { stride } => format!("l{}/{stride}", digit.size),
            Owner::Warp { stride } => format!("w{}/{stride}", digit.size),
        };
        let axis = |digits: &Vec<Digit>| match digits.as_slice() {
            [] => "_".to_owned(),
            _ => digits.iter().rev().map(digit).collect::<Vec<_>>().join(" "),
        };
        write!(f, "<{}>", self.axes.iter().map(axis).collect::<Vec<_>>().join(", "))
    }
}
