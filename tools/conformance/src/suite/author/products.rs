//! Dots, and their operands.

use super::{Author, Axis, EXACT, Expr, FLOATS, expr, within};

impl Author<'_> {
    pub(super) fn dot(&mut self, [rows, columns]: [&Axis; 2], inner: &Axis, depth: u32) -> Expr {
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

    /// One step of an online softmax, in whole numbers: a dot, a running maximum, a rescaled accumulator and a second dot.
    pub(super) fn attention(&mut self, acc: &str, top: &str, [rows, columns]: [&Axis; 2], keys: &Axis) -> Expr {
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
