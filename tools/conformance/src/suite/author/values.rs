//! Expressions that give a tile of the axes that are asked for.

use super::{Author, Axis, EXACT, Expr, FLOATS, LARGEST_TILE, elements, expr, list, within};
use rand::RngExt;
use rand::seq::IndexedRandom;

impl Author<'_> {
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
    pub(super) fn value(&mut self, axes: &[Axis], depth: u32) -> Expr {
        let Some(depth) = depth.checked_sub(1) else { return self.leaf(axes) };
        let value = match (self.random.random_range(0..22), axes) {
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
            (14..=16, [_, ..]) => self.rearranged(axes, depth),
            (17 | 18, _) => self.function(axes, depth),
            (19, _) => self.halved(axes, depth),
            _ => self.leaf(axes),
        };
        let value = within(value, EXACT / 4);
        if self.chance(0.7) {
            return value;
        }
        let name = self.name("t");
        self.line(&format!("let {name} = {}", value.text));
        if self.chance(0.12) {
            self.message(&name);
        }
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
        // Orders tell -0 from 0, and the sign of a zero is not the same on every device.
        let keys = format!("{}(i32({name}))", self.any(&["f32", "i32"]));
        let (first, second) = (self.name("t"), self.name("t"));
        let text = match self.random.random_range(0..8) {
            _ if axes.iter().any(|axis| axis.length.starts_with('B')) || cut == 0 || size > LARGEST_TILE / 4 => name,
            0 if length.is_power_of_two() => format!("sort({name}, {axis})"),
            1 if length.is_power_of_two() => format!("f32(argsort({keys}, {axis}))"),
            2 => {
                let count = cut.min(self.any(&[1, 3, 8, 32]));
                self.line(&format!("let ({first}, {second}) = topk({keys}, {count}, {axis})"));
                format!("concat((f32({first} + {second}), {}), {axis})", part(format!("{count}:")))
            }
            3 => format!("scan({name}, {axis}, later)"),
            4 => {
                let other = within(self.value(axes, 0), 12).text;
                self.line(&format!("let ({first}, {second}) = scan(({name}, {other}), {axis}, leading)"));
                format!("({first} + {second})")
            }
            5 | 6 if length.is_multiple_of(2) => {
                self.line(&format!("let ({first}, {second}) = split({name}, 2, {axis})"));
                let new = self.random.random_range(0..=axes.len());
                format!("reshape(stack(({second}, -{first}), {new}), [{}])", list(axes, |it| &it.length))
            }
            _ => format!("concat(({}, {}), {axis})", part(format!("{cut}:")), part(format!(":{cut}"))),
        };
        expr(text, bound + u64::from(length.max(12)))
    }

    /// A function of each element, from the prelude or with a `return`.
    fn function(&mut self, axes: &[Axis], depth: u32) -> Expr {
        let value = self.value(axes, depth);
        let (x, small) = (&value.text, within(value.clone(), 4).text);
        match self.random.random_range(0..7) {
            0 => expr(format!("f32(isnan({}({x} * INF)))", self.any(FLOATS)), 1),
            1 => expr(format!("round(pow({small}, i32({}) % 4))", self.part(axes, 0).text), 64),
            2 => expr(
                format!("round({})", self.any(&["log1p(abs(@)) * 4", "log1p(@ / 16) * 64"]).replace('@', &small)),
                18,
            ),
            // Ten rounds for each element are much code.
            3 | 4 if elements(axes) <= LARGEST_TILE / 4 => {
                let (seed, drawn) = (self.load(&[], "i64"), self.any(&["floor(rand(@) * 16)", "f32(randint(@) % 16)"]));
                expr(drawn.replace('@', &format!("{seed}, i32({x})")), 15)
            }
            _ => expr(format!("turned({x}, {})", self.load(&[], "i32")), value.bound),
        }
    }

    /// A value that broadcasts to these axes.
    pub(super) fn part(&mut self, axes: &[Axis], depth: u32) -> Expr {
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

    pub(super) fn reduction(&mut self, axes: &[Axis], inner: Axis, depth: u32) -> Expr {
        let (place, length, mut all) = (self.random.random_range(0..=axes.len()), inner.longest, axes.to_vec());
        all.insert(place, inner);
        let call = self.any(&["sum(@)", "sum(@)", "max(@)", "min(@)", "argmax(@)", "reduce(@, later)"]);
        let Expr { text, bound } = within(self.value(&all, depth), 1 << 12);
        expr(format!("f32({})", call.replace('@', &format!("{text}, {place}"))), bound * u64::from(length))
    }
}
