//! Mamba-2: a short convolution, a selective state space, and a gated norm of each group of heads.

use super::recurrent::{by_head, convolve};
use super::{Modules, rows_of};
use crate::Error;
use crate::graph::{BRANCH, Branch, Builder, NORMED, Output, kinds};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Mamba {
    pub heads: usize,
    pub head_dim: usize,
    /// Neighbouring heads share a group's B and C, and its norm.
    pub groups: usize,
    pub state_dim: usize,
    /// The taps of the convolution.
    pub width: usize,
    pub conv_bias: bool,
    pub has_bias: bool,
    pub min_step: f64,
}

impl Mamba {
    pub(super) fn emit(&self, builder: &mut Builder, modules: &Modules) -> Result<Branch, Error> {
        let (module, hidden) = (modules.of("mixer"), builder.stage.hidden);
        let groups = builder.shard.share("n_groups", self.groups)?;
        let heads = rows_of(&groups, self.heads / self.groups, 0);
        // The projection's rows are the gate z, then the convolution's x, B and C, and then dt.
        let (inner, vectors, own) =
            (self.heads * self.head_dim, self.groups * self.state_dim, rows_of(&heads, self.head_dim, 0));
        let channels =
            [own.clone(), rows_of(&groups, self.state_dim, inner), rows_of(&groups, self.state_dim, inner + vectors)];
        let all = inner + 2 * vectors;
        let whole =
            builder.source.linear(&format!("{module}.in_proj"), [inner + all + self.heads, hidden], self.has_bias)?;
        let outputs = [
            Output::new("in", vec![whole.rows(own.clone())]),
            Output::new("in_xbc", channels.iter().map(|rows| whole.rows(rows_of(rows, 1, inner))).collect()),
            Output::new("in_dt", vec![whole.rows(rows_of(&heads, 1, inner + all))]),
        ];
        let [z, xbc, dt] =
            builder.project(&NORMED, builder.elem, &outputs).try_into().expect("each output has a place");

        let xbc = convolve(builder, &module, xbc, [all, self.width], &channels, self.conv_bias)?;
        let node = builder.node().set("heads", heads.len()).set("groups", groups.len()).set("min_step", self.min_step);
        let node = node.set("head_dim", self.head_dim).set("state_dim", self.state_dim).with("xbc", xbc).with("dt", dt);
        let [a_log, dt_bias, skip] =
            ["A_log", "dt_bias", "D"].map(|name| by_head(builder, &module, name, self.heads, &heads));
        let scanned = builder.recur(
            "scan",
            &kinds::MAMBA2,
            node.with("a_log", a_log?).with("dt_bias", dt_bias?).with("skip", skip?),
        );

        let weight = builder.gain(&format!("{module}.norm"), inner)?.slice(own.clone());
        let node = builder.grouped(scanned, [groups.len(), inner / self.groups], Some(weight)).set("norm", "after");
        let gated = builder.gated_norm("gated", node.maybe("gate", Some(z)));
        let out = builder.source.linear(&format!("{module}.out_proj"), [hidden, inner], self.has_bias)?;
        builder.project_out(gated, out, own, BRANCH).map(Branch::from)
    }
}
