//! Finds the runs of consecutive positions in a tile of indices, such as the slots of a paged cache.
//!
//! The result chooses a copy engine, and no result depends on it: a copy checks its runs as it starts.

use rustc_hash::FxHashMap;
use tilewright_ir::{BinaryOp, CompareOp, Facts, Index, Kernel, Op, Value};

/// Stands for any length.
const ALL: u32 = 1 << 30;

/// Powers of two, each the length of aligned groups of a tile's elements.
#[derive(Clone, Copy)]
struct Groups {
    /// In each such group the elements are equal.
    equal: u32,
    /// In each such group they count up by one, but for negative ones at its ends.
    counting: u32,
    /// Those groups, and shorter ones, start at a multiple of their length.
    aligned: u32,
    /// Of `bool`s: in each such group the true ones are neighbours.
    interval: u32,
}

const IRREGULAR: Groups = Groups { equal: 1, counting: 1, aligned: 1, interval: 1 };

/// The length of the aligned runs in which the positions that are in bounds are consecutive. It is a power of two.
pub fn run_length(kernel: &Kernel, facts: &Facts, positions: Value) -> u32 {
    Finder { kernel, facts, known: FxHashMap::default() }.groups(positions, MOST_DEPTH).counting
}

/// How far back an index is followed.
const MOST_DEPTH: u32 = 32;

struct Finder<'k> {
    kernel: &'k Kernel,
    facts: &'k Facts,
    known: FxHashMap<Value, Groups>,
}

fn power_in(number: u64) -> u32 {
    1 << (number | u64::from(ALL)).trailing_zeros()
}

impl Finder<'_> {
    fn groups(&mut self, value: Value, depth: u32) -> Groups {
        let groups = match (self.known.get(&value), &self.kernel.ty(value).shape[..], self.kernel.op_of(value)) {
            (Some(&groups), ..) => return groups,
            (_, [], _) => Groups { equal: ALL, ..IRREGULAR },
            (_, &[len], Some(op)) if depth > 0 => self.derive(op, len, depth - 1),
            _ => IRREGULAR,
        };
        let groups = Groups { interval: groups.interval.max(groups.equal), ..groups };
        self.known.insert(value, groups);
        groups
    }

    fn derive(&mut self, op: &Op, len: u32, depth: u32) -> Groups {
        use BinaryOp::{Add, And, Div, Rem, Shr, Sub, UDiv, URem};
        let operands: Vec<Groups> = op.operands().into_iter().map(|value| self.groups(value, depth)).collect();
        let equal = operands.iter().map(|it| it.equal).min().unwrap_or(ALL);
        let (plain, facts) = (Groups { equal, ..IRREGULAR }, self.facts);
        let shifted = |counter: Groups, offset: Groups, by: Value| {
            let counting = counter.counting.min(offset.equal);
            Groups { counting, aligned: counter.aligned.min(counting).min(power_in(facts.get(by).divisor)), ..plain }
        };
        match (op, &operands[..]) {
            (Op::Iota, _) => Groups { counting: power_in(len.into()), aligned: power_in(len.into()), ..IRREGULAR },
            (&Op::Binary(Add, a, b), &[x, y]) => {
                if x.counting >= y.counting {
                    shifted(x, y, b)
                } else {
                    shifted(y, x, a)
                }
            }
            (&Op::Binary(Sub, _, b), &[x, y]) => shifted(x, y, b),
            (&Op::Binary(op, _, b), &[x, y]) => {
                // A group that starts at a multiple of its length passes no multiple of a longer one.
                let within = |block: i64| x.aligned.min(power_in(block.cast_unsigned()));
                match (op, facts.get(b).known()) {
                    (Div | UDiv, Some(block @ 1..)) => Groups { equal: equal.max(within(block)), ..plain },
                    (Shr, Some(bits @ 0..31)) => Groups { equal: equal.max(within(1 << bits)), ..plain },
                    (Rem | URem, Some(block @ 1..)) => {
                        Groups { counting: within(block), aligned: within(block), ..plain }
                    }
                    (And, Some(mask @ 0..)) => {
                        Groups { counting: within(mask + 1), aligned: within(mask + 1), ..plain }
                    }
                    (And, _) => Groups { interval: x.interval.min(y.interval), ..plain },
                    _ => plain,
                }
            }
            (Op::Compare(CompareOp::Lt | CompareOp::Le, ..), &[x, y]) => {
                Groups { interval: x.counting.min(y.equal).max(y.counting.min(x.equal)), ..plain }
            }
            (&Op::Select(_, a, b), &[condition, x, y]) => {
                let (counting, aligned) = match [a, b].map(|value| facts.get(value).max < 0) {
                    [_, true] => (x.counting.min(condition.interval), x.aligned),
                    [true, _] => (y.counting.min(condition.interval), y.aligned),
                    _ => (x.counting.min(y.counting).min(condition.equal), x.aligned.min(y.aligned)),
                };
                Groups { counting, aligned: aligned.min(counting), ..plain }
            }
            (Op::Load(view), _) if view.index.iter().all(|index| !matches!(index, Index::Span { .. })) => plain,
            (Op::Broadcast { .. }, _) => plain,
            _ if op.is_elementwise() => plain,
            _ => IRREGULAR,
        }
    }
}
