//! Sequential loops, and the ways out of them.

use super::{Author, Axis, EXACT, Expr, expr, list, within};

impl Author<'_> {
    /// A loop that adds up dots or reductions.
    pub(super) fn accumulated(&mut self, axes: &[Axis], depth: u32) -> Expr {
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
        let Axis { span, length, .. } = &inner;
        if self.chance(0.1) {
            let next = self.name("next");
            self.line(&format!("var {next} = 0\nwhile {next} < {end} {{"));
            self.line(&format!("let {span} = span({next}, {length}, {end})\n{next} += {length}"));
        } else {
            self.line(&format!("for {span} in range({end} by {length}) {{"));
        }
        if self.chance(0.15) {
            let (flag, exit) = (self.load(&[], "i32"), self.any(&["break", "break", "continue", "continue", "return"]));
            self.line(&format!("if {span}.start / {length} % 3 == {flag} % 3 {{ {exit} }}"));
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

    /// Halves a tile until all of it is small, so that a reduction ends the loop.
    pub(super) fn halved(&mut self, axes: &[Axis], depth: u32) -> Expr {
        let (rest, steps, Expr { text, .. }) = (self.name("rest"), self.name("steps"), self.value(axes, depth));
        self.line(&format!("var ({rest}, {steps}) = (abs(i32({text})), 0)"));
        let largest = axes.iter().fold(rest.clone(), |tile, _| format!("max({tile}, 0)"));
        let exit = self.any(&["", "if @ == 2 { break }; ", "if @ == 2 { continue }; "]).replace('@', &steps);
        self.line(&format!("while {largest} > 3 {{ {steps} += 1; {exit}{rest} /= 2 }}"));
        expr(format!("f32({rest} % 64 + {steps})"), 64 + 32)
    }
}
