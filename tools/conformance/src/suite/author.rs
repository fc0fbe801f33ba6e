//! Writes random programs that are valid and within the language's limits.
//!
//! Every value is a whole number, and the author tracks a bound on each. It keeps sums below 2²², where `f32` adds
//! exactly in any order, so a device must give exactly the interpreter's results.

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
        text: format!(
            "{declared}fn later(a, b) {{ where(b > 0, b, a) }}\nkernel random({}) {{\n{body}}}\n",
            parameters.join(", ")
        ),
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

    fn tiles(&mut self) {
        let mut axes = vec![self.stepped(1, 3, "BM")];
        if self.chance(0.85) {
            axes.push(self.stepped(axes[0].longest.min(128), 3, "BN"));
        }
        let bounds: Vec<_> = axes.iter().map(|axis| format!("{} by {}", axis.dimension, axis.length)).collect();
        let [batch, batches] = if self.has_batch { ["batch, ", "2, "] } else { [""; 2] };
        let (place, shape) = (format!("{batch}{}", list(&axes, |it| &it.span)), list(&axes, |it| &it.dimension));
        let indices = if place.contains(',') { format!("({place})") } else { place.clone() };
        self.line(&format!("for {indices} in tiles({batches}{}) {{", bounds.join(", ")));
        for _ in 0..self.any(&[1, 1, 2]) {
            let value = if self.chance(0.5) { self.accumulated(&axes, 2) } else { self.value(&axes, 3) };
            let elem = self.any(&["bf16", "bf16", "bf16", "f16", "f32", "f32", "f32", "i32", "i64"]);
            let (ty, kind) = (format!("mut [{batches}{shape}] {elem}"), self.random.random_range(0..10));
            let value = within(value, if elem == "f16" { 1 << 15 } else { EXACT }).text;
            let statement = match kind {
                0 | 1 => {
                    let name = self.tensor("updated", &ty);
                    format!("{name}[{place}] = {elem}({value} + f32({name}[{place}]))")
                }
                2 => {
                    let atomic = self.any(&["atomic_add", "atomic_add", "atomic_min", "atomic_max"]);
                    format!("{atomic}({}[{place}], {value})", self.tensor("sums", &ty.replace(elem, "f32")))
                }
                3 if axes.len() == 2 => {
                    let ty = format!("mut [{batches}{}, {}] {elem}", axes[1].dimension, axes[0].dimension);
                    format!(
                        "{}[{batch}{}, {}] = {elem}({value}).T",
                        self.tensor("out", &ty),
                        axes[1].span,
                        axes[0].span
                    )
                }
                _ => format!("{}[{place}] = {elem}({value})", self.tensor("out", &ty)),
            };
            self.line(&statement);
        }
        self.line("}");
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

    fn leaf(&mut self, axes: &[Axis]) -> Expr {
        let known: Vec<_> = self.scope.iter().filter(|(own, _)| own == axes).map(|(_, value)| value.clone()).collect();
        match (known.choose(self.random), axes) {
            (Some(value), _) if self.random.random_bool(0.5) => value.clone(),
            (_, [axis]) if self.random.random_bool(0.2) => expr(format!("f32(positions({}) % 5)", axis.span), 4),
            _ => {
                let elem =
                    self.any(&["bf16", "bf16", "f16", "f32", "f32", "e4m3", "e5m2", "i32", "i64", "u8", "i8", "bool"]);
                expr(format!("f32({})", self.load(axes, elem)), if elem.ends_with('8') { 255 } else { 12 })
            }
        }
    }

    /// A tile of exactly these axes.
    fn value(&mut self, axes: &[Axis], depth: u32) -> Expr {
        let Some(depth) = depth.checked_sub(1) else { return self.leaf(axes) };
        let value = match (self.random.random_range(0..18), axes) {
            (0..=2, _) => self.arithmetic(axes, depth),
            (3, _) => {
                let (a, b, c) = (self.value(axes, depth), self.part(axes, 0), self.part(axes, depth));
                expr(format!("where({} < {}, {}, -{})", a.text, b.text, c.text, a.text), a.bound.max(c.bound))
            }
            (4..=6, [rows, columns]) => {
                let inner = self.whole(rows.longest.max(columns.longest));
                self.dot([rows, columns], &inner, depth)
            }
            (4..=7, _) if axes.len() < 3 && elements(axes) <= LARGEST_TILE / 16 => {
                let inner = self.whole(elements(axes));
                self.reduction(axes, inner, depth)
            }
            (8 | 9, [_] | [_, _]) => self.accumulated(axes, depth),
            (10, [rows, columns]) => {
                let Expr { text, bound } = self.value(&[columns.clone(), rows.clone()], depth);
                expr(format!("({text}).T"), bound)
            }
            (11, [_, ..]) => {
                let axis = self.random.random_range(0..axes.len());
                let Expr { text, bound } = within(self.value(axes, depth), 255);
                expr(format!("cumsum({text}, {axis})"), bound * u64::from(axes[axis].longest))
            }
            (12, [_, _]) => {
                let (name, Expr { text, bound }) = (self.name("t"), self.value(axes, depth));
                self.line(&format!("let {name} = {text}"));
                let largest = self.any(&["max(@, 1)[:, None]", "min(@, 0)[None, :]"]).replace('@', &name);
                expr(format!("({name} - {largest})"), 2 * bound)
            }
            (13, _) => {
                let (elem, Expr { text, bound }) = (self.any(FLOATS), within(self.value(axes, depth), 400));
                expr(format!("f32({elem}({text}))"), 2 * bound)
            }
            (14 | 15, [_, ..]) => self.rearranged(axes, depth),
            _ => self.leaf(axes),
        };
        let value = within(value, EXACT / 4);
        if self.chance(0.7) {
            return value;
        }
        let name = self.name("t");
        self.line(&format!("let {name} = {}", value.text));
        self.scope.push((axes.to_vec(), expr(name.clone(), value.bound)));
        expr(name, value.bound)
    }

    /// Cuts, sorts or scans a tile along one of its axes.
    fn rearranged(&mut self, axes: &[Axis], depth: u32) -> Expr {
        let (axis, name, Expr { text, bound }) =
            (self.random.random_range(0..axes.len()), self.name("t"), self.value(axes, depth));
        let (length, size) = (axes[axis].longest, elements(axes));
        self.line(&format!("let {name} = {text}"));
        let part =
            |range: String| format!("{name}[{}{range}{}]", ":, ".repeat(axis), ", :".repeat(axes.len() - 1 - axis));
        let cut = length / self.any(&[2, 2, 4]);
        let text = match self.random.random_range(0..4) {
            _ if axes.iter().any(|axis| axis.length.starts_with('B')) || cut == 0 || size > LARGEST_TILE / 4 => name,
            0 if length.is_power_of_two() => format!("sort({name}, {axis})"),
            1 => format!("scan({name}, {axis}, later)"),
            _ => format!("concat(({}, {}), {axis})", part(format!("{cut}:")), part(format!(":{cut}"))),
        };
        expr(text, bound)
    }

    /// A value that broadcasts to these axes.
    fn part(&mut self, axes: &[Axis], depth: u32) -> Expr {
        let kept: Vec<_> = axes.iter().map(|_| self.chance(0.6)).collect();
        let own: Vec<_> = axes.iter().zip(&kept).filter(|(_, kept)| **kept).map(|(axis, _)| axis.clone()).collect();
        let Expr { text, bound } = self.value(&own, depth);
        let index: Vec<_> = kept.iter().map(|&kept| if kept { ":" } else { "None" }).collect();
        expr(if own.is_empty() { text } else { format!("({text})[{}]", index.join(", ")) }, bound)
    }

    fn arithmetic(&mut self, axes: &[Axis], depth: u32) -> Expr {
        let (a, b) = (self.value(axes, depth), self.part(axes, depth));
        match self.any(&["+", "-", "*", "*", "maximum", "minimum"]) {
            "*" => {
                let (a, b) = (within(a, 1 << 14), within(b, 1 << 8));
                expr(format!("({} * {})", a.text, b.text), a.bound * b.bound)
            }
            sign @ ("+" | "-") => expr(format!("({} {sign} {})", a.text, b.text), a.bound + b.bound),
            function => expr(format!("{function}({}, {})", a.text, b.text), a.bound.max(b.bound)),
        }
    }

    fn reduction(&mut self, axes: &[Axis], inner: Axis, depth: u32) -> Expr {
        let (place, length, mut all) = (self.random.random_range(0..=axes.len()), inner.longest, axes.to_vec());
        all.insert(place, inner);
        let (function, value) = (self.any(&["sum", "sum", "max", "min", "argmax"]), self.value(&all, depth));
        let Expr { text, bound } = within(value, 1 << 12);
        expr(format!("f32({function}({text}, {place}))"), bound * u64::from(length))
    }

    fn dot(&mut self, [rows, columns]: [&Axis; 2], inner: &Axis, depth: u32) -> Expr {
        let elem = if self.chance(0.1) { "tf32" } else { self.any(FLOATS) };
        let [a, b] = [[rows, inner], [inner, columns]].map(|axes| {
            let axes = axes.map(Axis::clone);
            match self.chance(0.7) {
                true if matches!(elem, "bf16" | "f16") && inner.length != "BK" && self.chance(0.15) => {
                    self.integers(&axes, inner, elem)
                }
                true if elem == "tf32" => expr(format!("tf32({})", self.load(&axes, "f32")), 4),
                true => expr(self.load(&axes, elem), 4),
                false => {
                    let Expr { text, bound } =
                        within(self.value(&axes, depth.max(1)), if elem == "e4m3" { 4 } else { 16 });
                    expr(format!("{elem}({text})"), bound)
                }
            }
        });
        // The CPU's `BK` can be far longer than a GPU's.
        let length = if inner.length == "BK" { 4096 } else { inner.longest };
        expr(format!("({} @ {})", a.text, b.text), a.bound * b.bound * u64::from(length))
    }

    /// An operand that is decoded from 4-bit integers, if its `inner` axis is whole groups.
    fn integers(&mut self, axes: &[Axis; 2], inner: &Axis, elem: &str) -> Expr {
        let group = self.any(&[16, 32, 64]);
        if !inner.longest.is_multiple_of(group) {
            return expr(self.load(axes, elem), 4);
        }
        let (is_left, outer) = (axes[1] == *inner, &axes[usize::from(axes[1] != *inner)]);
        let mut part = |per: u32, elem: &str| {
            let (columns, length) = (inner.size.div_ceil(per), inner.longest / per);
            let name = self.tensor("x", &format!("[{}, {columns}] {elem}", outer.dimension));
            format!("{name}[{}, span({}.start / {per}, {length})]", outer.span, inner.span)
        };
        let (codes, scales, zeros) = (part(2, "u8"), part(group, elem), part(group, "u8"));
        expr(format!("dequantize_int4({codes}, {scales}, u8({zeros} & 15)){}", if is_left { "" } else { ".T" }), 60)
    }

    /// A loop that adds up dots or reductions.
    fn accumulated(&mut self, axes: &[Axis], depth: u32) -> Expr {
        let start = if self.chance(0.3) { self.part(axes, depth.min(1)) } else { expr("0".into(), 0) };
        let (acc, start) = (self.name("acc"), within(start, 1 << 12));
        self.line(&format!("var {acc}: [{}] f32 = {}", list(axes, |it| &it.length), start.text));
        let top = (axes.len() == 2 && self.chance(0.2)).then(|| self.name("top"));
        top.iter().for_each(|top| self.line(&format!("var {top}: [{}] f32 = 0", axes[0].length)));

        let is_outer = axes.len() == 2 && axes[0].length == "BM" && axes[1].length == "BN";
        let room = axes.iter().map(|axis| axis.longest.min(128)).max().unwrap_or(1);
        let inner = self.stepped(room, 5, if is_outer { "BK" } else { "" });
        let end = match self.chance(0.15) {
            true => format!("minimum({} * 20, {})", self.load(&[], "i32"), inner.dimension),
            false => inner.dimension.clone(),
        };
        self.line(&format!("for {} in range({end} by {}) {{", inner.span, inner.length));
        if self.chance(0.1) {
            let (flag, exit) = (self.load(&[], "i32"), self.any(&["break", "continue"]));
            self.line(&format!("if {}.start / {} % 3 == {flag} % 3 {{ {exit} }}", inner.span, inner.length));
        }
        let (outer_scope, is_guarded) = (self.scope.len(), self.chance(0.15));
        if is_guarded {
            let flags = self.tensor("flags", &format!("[{}] i32", inner.dimension));
            self.line(&format!("if {flags}[{}.start] > 2 {{", inner.span));
        }
        let term = match (axes, &top) {
            ([rows, columns], Some(top)) => self.attention(&acc, top, [rows, columns], &inner),
            ([rows, columns], None) => self.dot([rows, columns], &inner, depth.saturating_sub(1)),
            _ => self.reduction(axes, inner.clone(), depth.saturating_sub(1)),
        };
        // A tunable length is at least 16.
        let steps = u64::from(inner.size.div_ceil(if inner.length == "BK" { 16 } else { inner.longest }));
        let mut term = within(term, EXACT / 4 / steps);
        if term.bound * 16 * steps <= EXACT / 4 && self.chance(0.3) {
            term = expr(format!("{} * {}", term.text, within(self.part(axes, 0), 16).text), 16 * term.bound);
        }
        let operator = self.any(&["+=", "+=", "+=", "-="]);
        self.line(&format!("{acc} {operator} {}{}}}", term.text, if is_guarded { "}" } else { "" }));
        self.scope.truncate(outer_scope);
        expr(acc, start.bound + steps * term.bound)
    }

    /// One step of an online softmax, in whole numbers: a dot, a running maximum, a rescaled accumulator and a second dot.
    fn attention(&mut self, acc: &str, top: &str, [rows, columns]: [&Axis; 2], keys: &Axis) -> Expr {
        let channels = self.whole(rows.longest.max(keys.longest).min(128));
        let (scores, elem) = (self.name("scores"), self.any(&["bf16", "f16"]));
        let product = self.dot([rows, keys], &channels, 0);
        self.line(&format!("let {scores} = {}", product.text));
        self.line(&format!("{acc} *= where(max({scores}, 1) > {top}, -1.0, 1.0)[:, None]"));
        self.line(&format!("{top} = maximum({top}, max({scores}, 1))"));
        let weights = within(expr(format!("{scores} - {top}[:, None]"), EXACT), 4).text;
        let values = self.load(&[keys.clone(), columns.clone()], elem);
        expr(format!("({elem}({weights}) @ {values})"), 16 * u64::from(keys.size + keys.longest))
    }
}
