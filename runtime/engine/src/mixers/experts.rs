//! Experts. A dense MLP is one expert and no router. Each rank has a share of every expert's width.

use super::Router;
use crate::checkpoint::{Arrangement, Fill, Linear, Numbers, Source, Stack};
use crate::graph::{Builder, Node, Place, Role, kinds};
use crate::{Error, Format};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Experts {
    /// The module that holds them: its published name, and then any others.
    pub modules: &'static [&'static str],
    /// The published names of an expert's matrices, as in [`LAYOUTS`].
    pub matrices: &'static [&'static str],
    pub count: usize,
    pub intermediate: usize,
    /// The `activation` setting of the op `moe`.
    pub activation: &'static str,
    pub has_bias: bool,
    /// Whether checkpoints alternate gate and up rows, and store unquantised matrices transposed.
    pub interleaved: bool,
    pub router: Option<Router>,
}

/// The tensors of an expert's gate, up and down projections. With two names the first holds both the gate and the up
/// projection, or else there is no gate. `#` stands for the prefix of an expert's own module, and without one all
/// experts share a tensor.
const LAYOUTS: [&[&str]; 7] = [
    Experts::SEPARATE,
    Experts::NUMBERED,
    Experts::JOINED,
    Experts::UNGATED,
    Experts::STACKED,
    &["experts.up_proj", "experts.down_proj"],
    Experts::GRANITE,
];

/// What transformers 5 calls any family's experts while a tool quantises them.
const ALIASES: [&str; 2] = ["mlp.experts", "mlp.experts.down_proj"];

/// The parts of one expert's `w13`, and its `w2`.
type Expert = (Vec<Linear>, Linear);

impl Experts {
    pub const SEPARATE: &[&str] = &["#gate_proj.weight", "#up_proj.weight", "#down_proj.weight"];
    pub const NUMBERED: &[&str] = &["#w1.weight", "#w3.weight", "#w2.weight"];
    pub const JOINED: &[&str] = &["#gate_up_proj.weight", "#down_proj.weight"];
    pub const UNGATED: &[&str] = &["#up_proj.weight", "#down_proj.weight"];
    pub const STACKED: &[&str] = &["experts.gate_up_proj", "experts.down_proj"];
    pub const GRANITE: &[&str] = &["input_linear.weight", "output_linear.weight"];

    /// A dense MLP.
    pub fn dense(intermediate: usize) -> Experts {
        let (modules, matrices, activation) = (&["mlp"], Experts::SEPARATE, "swiglu");
        Experts {
            modules,
            matrices,
            count: 1,
            intermediate,
            activation,
            has_bias: false,
            interleaved: false,
            router: None,
        }
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let count = self.count;
        match self.router {
            Some(Router { groups, top_groups, .. }) if !count.is_multiple_of(groups) || top_groups > groups => Err(
                format!("n_group ({groups}) must divide the {count} experts, and be topk_group ({top_groups}) or more"),
            ),
            Some(Router { top_k, groups, top_groups, .. }) if top_k > count / groups * top_groups => {
                Err(format!("num_experts_per_tok ({top_k}) is more than the experts to choose from"))
            }
            _ => Ok(()),
        }
    }

    /// The matrices in `w13`.
    fn halves(&self) -> usize {
        if self.activation == "relu2" { 1 } else { 2 }
    }

    fn tensor(&self, module: &str, name: &str, expert: usize) -> String {
        let own = if self.router.is_some() { format!("experts.{expert}.") } else { String::new() };
        format!("{module}{}", name.replace('#', &own))
    }

    /// The prefix of their tensors' names in the layer `layer`, and the layout that those have.
    pub(super) fn locate(&self, source: &Source, layer: &str) -> Result<(String, &'static [&'static str]), Error> {
        let prefix = |module: &str| if module.is_empty() { layer.to_owned() } else { format!("{layer}{module}.") };
        let is_gated = |names: &&[&str]| !names[0].ends_with("#up_proj.weight") && names[0] != "experts.up_proj";
        let layouts =
            [self.matrices].into_iter().chain(LAYOUTS).filter(|names| is_gated(names) == (self.halves() == 2));
        let mut all = self.modules.iter().flat_map(|module| layouts.clone().map(move |names| (prefix(module), names)));
        let published = (prefix(self.modules[0]), self.matrices);
        match all.find(|(module, names)| source.has(&self.tensor(module, names[0], 0))) {
            Some(found) => Ok(found),
            None => source.missing(&[self.tensor(&published.0, self.matrices[0], 0)]).map_or(Ok(published), Err),
        }
    }

    /// Each expert's projections, whole, for inputs of this `width`.
    fn find(&self, source: &mut Source, layer: &str, width: usize) -> Result<Vec<Expert>, Error> {
        let ((module, names), inner) = (self.locate(source, layer)?, self.intermediate);
        let aliases =
            Vec::from_iter(ALIASES.iter().filter(|_| self.router.is_some()).map(|name| format!("{layer}{name}")));
        // If no rule names an expert by its index, the first stands for all.
        let (is_apart, are_alike) = (names[0].starts_with('#'), !source.rules.numbers_experts);
        let count = if is_apart && are_alike && !source.has_checkpoint() { 1 } else { self.count };
        let mut projections = Vec::new();
        for (index, name) in names.iter().enumerate() {
            let is_down = index + 1 == names.len();
            let sides = if is_down { [width, inner] } else { [self.halves() * inner / (names.len() - 1), width] };
            let tensor = |expert| self.tensor(&module, name, expert);
            let state = |source: &Source, expert| source.stated(tensor(expert).trim_end_matches(".weight"), &aliases);
            let usual = state(source, 0);
            let apart = |expert| {
                let (name, stated) = (tensor(expert), if are_alike { usual } else { state(source, expert) });
                let module = name.trim_end_matches(".weight");
                Ok(Linear {
                    matrix: source.matrix(module, sides, stated)?,
                    bias: source.bias(module, sides[0], self.has_bias)?,
                })
            };
            projections.push(if is_apart {
                (0..count).map(apart).collect::<Result<Vec<_>, Error>>()?
            } else {
                self.stacked(source, &tensor(0), sides, usual)?
            });
        }
        let down = projections.pop().expect("a layout has a down projection");
        let expert = |(expert, down): (usize, Linear)| match &projections[..] {
            [both] if self.interleaved => {
                gate_first(&both[expert], &self.tensor(&module, names[0], expert)).map(|up| (up, down))
            }
            _ => Ok((projections.iter().map(|all| all[expert].clone()).collect(), down)),
        };
        down.into_iter().enumerate().map(expert).collect()
    }

    /// One projection of all the experts, from the tensor that they share.
    fn stacked(
        &self,
        source: &mut Source,
        name: &str,
        sides: [usize; 2],
        stated: Format,
    ) -> Result<Vec<Linear>, Error> {
        let (count, rows) = (self.count, sides[0]);
        let arrangement = if self.interleaved { Arrangement::Transposed } else { Arrangement::Stacked };
        let matrices = source.matrices(name, sides, self.router.map(|_| (count, arrangement)), stated)?;
        let biases =
            self.has_bias.then(|| source.numbers(&[format!("{name}_bias")], &[count, rows], Fill::Constant(0.0)));
        let biases = biases.transpose()?;
        let bias = |expert: usize| biases.as_ref().map(|all| all.slice(expert * rows..(expert + 1) * rows));
        Ok(matrices.into_iter().enumerate().map(|(expert, matrix)| Linear { matrix, bias: bias(expert) }).collect())
    }

    /// Emits the experts of the layer whose names start with `layer`, on `x` of this `width`. `choice` is each token's
    /// experts and their weights, and the ranks' results are summed in `out`.
    pub(super) fn emit(
        &self,
        builder: &mut Builder,
        (part, layer): (&str, &str),
        (x, width): (Place, usize),
        [ids, weights]: [Place; 2],
        out: Place,
    ) -> Result<Place, Error> {
        let (all, inner) = (self.find(&mut builder.source, layer, width)?, self.intermediate);
        let own = builder.shard.share("intermediate_size", inner)?;
        let format = builder.format_for(all[0].1.matrix.format(), Role::Experts);
        builder.shard.check_columns("intermediate_size", own.len(), format)?;
        let own_rows = |whole: &Linear| match whole.matrix.rows / inner {
            _ if own.len() == inner => vec![whole.clone()],
            halves => (0..halves).map(|half| whole.rows(half * inner + own.start..half * inner + own.end)).collect(),
        };
        let ups: Vec<Vec<_>> = all.iter().map(|(up, _)| up.iter().flat_map(own_rows).collect()).collect();
        let w13 = Stack::new(
            ups.iter().map(|parts| parts.iter().map(|it| it.matrix.clone()).collect()).collect(),
            self.halves(),
        );
        let w2 = Stack::new(all.iter().map(|(_, down)| vec![down.matrix.cut([0..width, own.clone()])]).collect(), 1);
        let format = builder.settle_format(w13.format.join(w2.format), Role::Experts);
        let biases = |parts: Vec<Option<Numbers>>| {
            parts.into_iter().collect::<Option<_>>().map(|parts| Numbers::concat(parts).repeat(self.count / all.len()))
        };
        let w13_bias = biases(ups.iter().flatten().map(|part| part.bias.clone()).collect());
        let w2_bias = builder.once(biases(all.iter().map(|(_, down)| down.bias.clone()).collect()));

        let node = Node::default().formatted(format, builder.elem, &["w13", "w2"]).set("activation", self.activation);
        let node = node.set("experts", self.count).set("top_k", self.router.map_or(1, |router| router.top_k));
        let node = node.set("hidden", width).set("intermediate", own.len()).with("x", x);
        let node = node.with("w13", w13.taken_as(format)).with("w2", w2.of_branch().taken_as(format));
        let node = node.maybe("w13_bias", w13_bias).maybe("w2_bias", w2_bias).with("topk_ids", ids);
        Ok(builder.emit_summed(part, &kinds::MOE, node.with("topk_weights", weights), out))
    }
}

/// The gate rows and the up rows of the tensor `name`, in which they alternate.
fn gate_first(both: &Linear, name: &str) -> Result<Vec<Linear>, Error> {
    let why = || Error::Input(format!("tensor {name} alternates gate and up rows, and its blocks part such pairs"));
    let halves = both.matrix.alternate_rows().ok_or_else(why)?.into_iter().enumerate();
    Ok(halves
        .map(|(first, matrix)| Linear { matrix, bias: both.bias.as_ref().map(|bias| bias.alternate(first)) })
        .collect())
}
