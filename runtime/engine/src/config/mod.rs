//! Parses `config.json` into the description that drives the decoder.
//!
//! A family is a function that fills in a [`Config`]; no later code knows the family. An option that would change the
//! model's output and that the decoder lacks is refused by name.

mod families;
mod fields;
mod network;
mod quantization;
mod rotary;
mod shard;

use crate::files::bad_file;
use crate::{Error, Format, ModelFiles};
use families::FAMILIES;
use fields::Fields;
pub(crate) use network::Network;
pub(crate) use rotary::Rotary;
use serde_json::Value;
use std::path::Path;
use tilewright_ir::Elem;

/// A pre-norm decoder with rotary grouped-query attention and gated experts.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub vocabulary: usize,
    /// The most positions that a sequence may have.
    pub context: usize,
    pub(crate) hidden: usize,
    pub(crate) layers: Vec<Layer>,
    pub(crate) norm_epsilon: f64,
    pub(crate) scales: Scales,
    /// The format of the output projection; `None` if that is the embedding table.
    pub(crate) head: Option<Format>,
    /// The type of the activations, and of the weights that are not quantised.
    pub(crate) elem: Elem,
    /// The scale block sizes, as rows and columns, that the config states for FP8 weights.
    pub(crate) scale_blocks: Vec<[usize; 2]>,
    /// Whether some activations stay in 16 bits although the config asks for dynamic quantisation.
    pub(crate) has_wider_inputs: bool,
    /// The end-of-sequence tokens.
    pub(crate) stop_tokens: Vec<u32>,
}

/// The multipliers of the embeddings, of each branch that is added to the residual stream, and of the logits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Scales {
    pub embedding: f64,
    pub residual: f64,
    pub logits: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Layer {
    pub attention: Attention,
    pub experts: Experts,
    /// One more expert, which every token passes through.
    pub shared: Option<Experts>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub value_dim: usize,
    pub rotary: Rotary,
    /// How many keys a query sees, its own included.
    pub window: Option<usize>,
    pub sinks: bool,
    /// What the QK norm reduces over: the `norm_over` setting of the op `rope`.
    pub norm_over: Option<&'static str>,
    /// The multipliers of the attention scores and of the values.
    pub scale: f64,
    pub value_scale: f64,
    pub qkv: Projection,
    pub out: Projection,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Projection {
    pub format: Format,
    pub bias: bool,
}

/// A dense layer is one expert and no router.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Experts {
    pub count: usize,
    pub intermediate: usize,
    /// The `activation` setting of the op `moe`.
    pub activation: &'static str,
    pub projections: Projection,
    /// Whether checkpoints alternate gate and up rows, and store unquantised matrices transposed.
    pub interleaved: bool,
    pub router: Option<Router>,
}

/// The settings of the op `route`, and of the router's GEMM before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Router {
    /// The type of the router's weights in the checkpoint. They are never rounded.
    pub elem: Elem,
    pub top_k: usize,
    pub scoring: &'static str,
    pub renormalize: bool,
    pub groups: usize,
    pub top_groups: usize,
    pub scale: f64,
    pub logit_bias: bool,
    pub choice_bias: bool,
}

impl Config {
    pub fn load(files: &ModelFiles) -> Result<Config, Error> {
        let path = files.require(&["config.json"], &[])?;
        let fields = Fields::read(&path)?;
        let model_type = fields.get("model_type").and_then(Value::as_str);
        let Some(family) = FAMILIES.iter().find(|family| model_type == Some(family.model_type)) else {
            let known = FAMILIES.map(|family| family.model_type).join(", ");
            return Err(fields.expected("model_type", &format!("a supported family: {known}")));
        };
        fields.only("architectures", &[[family.architecture].into()])?;
        fields.only("is_causal", &[true.into()])?;
        let mut config = (family.describe)(&fields)?;
        config.context = config.layers.iter().map(|it| it.attention.rotary.reach(config.context)).min().unwrap_or(1);
        quantization::apply(files, &fields, &mut config)?;
        config.fit_elem();
        config.check(&path).map(|()| config)
    }

    fn check(&self, path: &Path) -> Result<(), Error> {
        self.layers.iter().try_for_each(Layer::check).map_err(|why| bad_file(path, why))
    }

    /// Reads the stop tokens from `generation_config.json`, if the model has that file.
    pub(crate) fn read_stop_tokens(&mut self, files: &ModelFiles) -> Result<(), Error> {
        if let Some(path) = files.present("generation_config.json")
            && let Some(tokens) = Fields::read(&path)?.stop_tokens()?
        {
            self.stop_tokens = tokens;
        }
        Ok(())
    }

    /// Gives the experts this format. Attention's projections get it too, unless it is a 4-bit format.
    pub(crate) fn set_format(&mut self, format: Format) {
        for Layer { attention, experts, shared } in &mut self.layers {
            let own = if format.has_four_bits() { Format::Plain } else { format };
            (attention.qkv.format, attention.out.format) = (own, own);
            shared.iter_mut().chain([experts]).for_each(|experts| experts.projections.format = format);
        }
        // `tune --format bf16` leaves no matrix quantised.
        self.head = self.head.map(|own| if format == Format::Plain { format } else { own });
        self.fit_elem();
    }

    /// The formats of all weight matrices except the routers'.
    pub(crate) fn formats(&self) -> impl Iterator<Item = Format> {
        let projections = self.layers.iter().flat_map(|Layer { attention, experts, shared }| {
            shared.iter().chain([experts]).map(|it| it.projections).chain([attention.qkv, attention.out])
        });
        projections.map(|projection| projection.format).chain(self.head)
    }

    /// An f16 model runs in bf16 if one of its formats has no kernel for f16.
    pub(crate) fn fit_elem(&mut self) {
        if self.formats().any(Format::needs_bf16) {
            self.elem = Elem::Bf16;
        }
    }

    pub(crate) fn is_quantized(&self) -> bool {
        self.formats().any(|format| format.stored() != Format::Plain)
    }
}

impl Layer {
    fn check(&self) -> Result<(), String> {
        let (&Attention { heads, kv_heads, head_dim, .. }, count) = (&self.attention, self.experts.count);
        let rotating = self.attention.rotary.channels;
        if !heads.is_multiple_of(kv_heads) {
            return Err(format!("num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})"));
        }
        if rotating == 0 || rotating > head_dim || !rotating.is_multiple_of(2) {
            return Err(format!(
                "{rotating} channels of head_dim ({head_dim}) would rotate; expected a positive, even number of them"
            ));
        }
        match self.experts.router {
            Some(Router { groups, top_groups, .. }) if !count.is_multiple_of(groups) || top_groups > groups => Err(
                format!("n_group ({groups}) must divide the {count} experts, and be topk_group ({top_groups}) or more"),
            ),
            Some(Router { top_k, groups, top_groups, .. }) if top_k > count / groups * top_groups => {
                Err(format!("num_experts_per_tok ({top_k}) is more than the experts to choose from"))
            }
            _ => Ok(()),
        }
    }
}
