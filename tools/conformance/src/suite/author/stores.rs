//! The `tiles` loop, and what its iterations write.

use super::{Author, Axis, EXACT, Expr, list, within};
use rand::RngExt;

impl Author<'_> {
    pub(super) fn tiles(&mut self) {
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
            if self.chance(0.08) {
                let flags = self.tensor("flags", &format!("[{}] i32", axes[0].dimension));
                self.line(&format!("if {flags}[{}.start] > 7 {{ return }}", axes[0].span));
            }
            let value = if self.chance(0.5) { self.accumulated(&axes, 2) } else { self.value(&axes, 3) };
            let shape = format!("{batches}{shape}");
            if self.chance(0.25) {
                self.atomic(&axes, (&place, &shape), value);
                continue;
            }
            let elem = self.any(&["bf16", "bf16", "bf16", "f16", "f32", "f32", "f32", "i32", "i64"]);
            let (ty, kind) = (format!("mut [{shape}] {elem}"), self.random.random_range(0..9));
            let value = within(value, if elem == "f16" { 1 << 15 } else { EXACT }).text;
            let statement = match kind {
                0 | 1 => {
                    let name = self.tensor("updated", &ty);
                    format!("{name}[{place}] = {elem}({value} + f32({name}[{place}]))")
                }
                2 if axes.len() == 2 => {
                    let ty = format!("mut [{batches}{}, {}] {elem}", axes[1].dimension, axes[0].dimension);
                    let name = self.tensor("out", &ty);
                    format!("{name}[{batch}{}, {}] = {elem}({value}).T", axes[1].span, axes[0].span)
                }
                _ => format!("{}[{place}] = {elem}({value})", self.tensor("out", &ty)),
            };
            self.line(&statement);
        }
        self.line("}");
    }

    /// An atomic on this tile's `place` in a tensor of that `shape`, or on a few elements that all tiles share.
    fn atomic(&mut self, axes: &[Axis], (place, shape): (&str, &str), value: Expr) {
        let function = self.any(&["atomic_add", "atomic_add", "atomic_add", "atomic_min", "atomic_max", "atomic_cas"]);
        let elem = self.any(&["f32", "i32", "i64", "f16", "bf16"][..if function == "atomic_add" { 5 } else { 3 }]);
        let value = within(value, if elem.ends_with("16") { 128 } else { EXACT }).text;
        // Only these give the same result in any order.
        if function != "atomic_cas" && elem.starts_with('i') && self.chance(0.5) {
            let (name, bins) = (self.tensor("bins", &format!("mut [7] {elem}")), self.value(axes, 0).text);
            return self.line(&format!("{function}({name}[(i32({bins}) & 15) - 1], {elem}({value}))"));
        }
        // Through `i32`, because the sign of a zero is not the same on every device, and bits are compared.
        let expected = (function == "atomic_cas").then(|| format!("{elem}(i32({}) % 3), ", self.part(axes, 0).text));
        let name = self.tensor("sums", &format!("mut [{shape}] {elem}"));
        let call = format!("{function}({name}[{place}], {}{elem}({value}))", expected.unwrap_or_default());
        let kept =
            self.chance(0.4).then(|| format!("{}[{place}] = ", self.tensor("out", &format!("mut [{shape}] {elem}"))));
        self.line(&(kept.unwrap_or_default() + &call));
    }

    /// An `assert` that holds, or a `print` that is never reached. Neither may change a result.
    pub(super) fn message(&mut self, name: &str) {
        let statement = match self.chance(0.5) {
            true => format!("assert(abs({name}) <= {EXACT}, \"too large\")"),
            false => format!("if {} > 100 {{ print(\"never\", {name}) }}", self.load(&[], "i32")),
        };
        self.line(&statement);
    }
}
