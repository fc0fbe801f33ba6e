//! Writes random programs that are valid and within the language's limits.
//!
//! Every value is a whole number, and the author tracks a bound on each. It keeps sums below 2²², where `f32` adds
//! exactly in any order, so a device must give exactly the interpreter's results. An inexact function is
//! rounded, at arguments whose results are far from a tie.

mod loops;
mod products;
mod stores;
mod values;

use rand::RngExt;
use rand::seq::IndexedRandom;
use std::fmt::Write;
use tilewright_reference::Random;

/// No value or partial sum is larger.
const EXACT: u64 = 1 << 22;
/// The most elements of a tile.
const LARGEST_TILE: u32 = 1 << 14;
/// Lengths of tiles. Those that matrix instructions take are the most likely.
const LENGTHS: &[u32] = &[1, 3, 8, 16, 16, 24, 32, 32, 40, 64, 64, 64, 64, 64, 72, 100, 128, 128, 128];
const FLOATS: &[&str] = &["bf16", "bf16", "bf16", "f16", "f16", "f32", "e4m3"];
/// The functions that every program declares. The first two are associative, and do not commute.
const FUNCTIONS: &str = "\
fn later(a, b) { where(b > 0, b, a) }
fn leading(a, b) { let (x, i) = a; let (y, j) = b; (maximum(x, y), where(y > x, j, i)) }
fn turned(x, flag) { if flag > 6 { return -x }; if flag < 0 { return x }; abs(x) }
";

pub struct Program {
    pub text: String,
    /// The values of its `dyn` dimensions, as `--set` takes them.
    pub settings: String,
}

/// One axis of a tile, and the axis of the tensors that it runs along.
#[derive(Clone, PartialEq)]
struct Axis {
    span: String,
    /// The span's length as the source has it, and the largest value that a GPU gives that.
    length: String,
    longest: u32,
    dimension: String,
    size: u32,
}

/// An expression of `f32`s, with a bound on their magnitude.
#[derive(Clone)]
struct Expr {
    text: String,
    bound: u64,
}

struct Author<'r> {
    random: &'r mut Random,
    parameters: Vec<String>,
    dynamic: Vec<(String, u32)>,
    body: String,
    names: usize,
    /// The named tiles in scope.
    scope: Vec<(Vec<Axis>, Expr)>,
    has_batch: bool,
    /// Whether the compiler chooses the sizes of the outer tiles.
    is_tunable: bool,
}

pub fn program(random: &mut Random) -> Program {
    let (has_batch, is_tunable) = (random.random_bool(0.25), random.random_bool(0.25));
    let (parameters, dynamic, body, scope) = Default::default();
    let mut author = Author { random, parameters, dynamic, body, names: 0, scope, has_batch, is_tunable };
    author.tiles();
    let Author { parameters, dynamic, body, .. } = author;
    let declared: String = dynamic.iter().map(|(name, _)| format!("dyn {name}\n")).collect();
    Program {
        text: format!("{declared}{FUNCTIONS}kernel random({}) {{\n{body}}}\n", parameters.join(", ")),
        settings: dynamic.iter().map(|(name, size)| format!("{name}={size} ")).collect(),
    }
}

fn expr(text: String, bound: u64) -> Expr {
    Expr { text, bound }
}

/// Folds a value into `-4..=4` if it may be larger than `most`.
fn within(value: Expr, most: u64) -> Expr {
    if value.bound <= most { value } else { expr(format!("f32(i32({}) % 9 - 4)", value.text), 4) }
}

fn list(axes: &[Axis], part: fn(&Axis) -> &String) -> String {
    axes.iter().map(|axis| part(axis).as_str()).collect::<Vec<_>>().join(", ")
}

fn elements(axes: &[Axis]) -> u32 {
    axes.iter().map(|axis| axis.longest).product()
}

impl Author<'_> {
    fn any<T: Copy>(&mut self, options: &[T]) -> T {
        *options.choose(self.random).expect("there are options")
    }

    fn chance(&mut self, chance: f64) -> bool {
        self.random.random_bool(chance)
    }

    fn name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    fn line(&mut self, text: &str) {
        writeln!(self.body, "{text}").expect("a string takes any text");
    }

    fn tensor(&mut self, prefix: &str, ty: &str) -> String {
        let name = self.name(prefix);
        self.parameters.push(format!("{name}: {ty}"));
        name
    }

    /// An axis that a loop steps along, in at most `steps` steps. A tile of `room` times its length is not too large.
    fn stepped(&mut self, room: u32, steps: u32, tunable: &str) -> Axis {
        let Axis { mut length, mut longest, .. } = self.whole(room);
        let multiple = self.any(&[1, 1, 8, 8, longest]);
        let size = self.random.random_range(1..=longest * steps).next_multiple_of(multiple);
        if self.is_tunable && !tunable.is_empty() {
            (length, longest) = (tunable.to_owned(), 256);
        }
        let mut dimension = size.to_string();
        // Only a dimension that some tensor is sure to have can be `dyn`.
        if self.chance(0.3) {
            dimension = self.name("D");
            self.tensor("sized", &format!("[{dimension}] u8"));
            self.dynamic.push((dimension.clone(), size));
        }
        Axis { span: self.name("s"), length, longest, dimension, size }
    }

    /// An axis that one tile covers.
    fn whole(&mut self, room: u32) -> Axis {
        let size = self.any(LENGTHS).min(LARGEST_TILE / room).max(1);
        Axis {
            span: format!("span(0, {size})"),
            length: size.to_string(),
            longest: size,
            dimension: size.to_string(),
            size,
        }
    }

    /// A tile of `elem`s from a new tensor.
    fn load(&mut self, axes: &[Axis], elem: &str) -> String {
        let is_turned = axes.len() == 2 && self.chance(0.4);
        let stored: Vec<_> = if is_turned { axes.iter().rev().cloned().collect() } else { axes.to_vec() };
        let index = |Axis { span, length, dimension, .. }: &Axis| match self.random.random_range(0..24) {
            0 => format!("span({span}.start + {}, {length})", self.any(&["1", "3", "8", "0 - 2", "0 - 16"])),
            1 => format!("span({span}.start, {length}, {})", self.random.random_range(0..100)),
            2 => format!("{}[{span}]", self.tensor("rows", &format!("[{dimension}] i32"))),
            4 => format!("{}[{span}]", self.tensor("rows", &format!("[{dimension}] i64"))),
            3 => format!("positions({span}) / 2"),
            _ => span.clone(),
        };
        let mut place: Vec<_> = stored.iter().map(index).collect();
        let mut shape: Vec<_> = stored.into_iter().map(|axis| axis.dimension).collect();
        if axes.is_empty() || (self.has_batch && self.chance(0.6)) {
            place.insert(0, if self.has_batch { "batch" } else { "1" }.into());
            shape.insert(0, "2".into());
        }
        let name = self.tensor("x", &format!("[{}] {elem}", shape.join(", ")));
        format!("{name}[{}]{}", place.join(", "), if is_turned { ".T" } else { "" })
    }
}
