//! The op calls of a decoder, from input token ids to sampled token ids.

use super::Place::{self, Index, Work};
use super::{DRAFTED, Extent, LOGITS, SAMPLED, Writer};
use crate::batch::PAGE;
use crate::config::{Attention, Experts, Layer, Projection};
use crate::{Config, Error, Format};
use tilewright_ir::Elem;
use tilewright_ops::Settings;

pub const RESIDUAL: Place = Work("residual");
pub const NORMED: Place = Work("normed");
/// The final hidden states of the rows that need logits.
pub const PICKED: Place = Work("picked");
/// A page table for each decode row.
const ROW_PAGES: Place = Work("row_pages");

impl Writer<'_> {
    fn formatted(&self, settings: Settings, format: Format) -> Settings {
        let elem = self.stack.config.elem;
        match format {
            Format::Plain | Format::Widened => settings.with("format", elem),
            Format::Mxfp4Inputs(rule) => {
                settings.with("format", format).with("dtype", elem).with("activations", rule.setting())
            }
            _ => settings.with("format", format).with("dtype", elem),
        }
    }

    /// The settings of a GEMM with an f32 result. In 16 bits close scores would tie, and the wrong token could win.
    pub(super) fn product(&self, [n, k]: [usize; 2], Projection { format, bias }: Projection) -> Settings {
        self.formatted(settings!(n = n, k = k, bias = bias, out = Elem::F32), format)
    }

    pub(super) fn model(&mut self) -> Result<(), Error> {
        let config = self.stack.config;
        self.layers("embedding.table")?;
        self.on_leader(|writer| {
            writer.head(if config.head.is_some() { "head.w" } else { "embedding.table" }, config.head)?;
            let draws = ["temperature", "top_k", "top_p", "uniform"].map(|name| (name, Index(name)));
            let tensors = |out| [&draws[..], &[("logits", LOGITS), ("ids", out)]].concat();
            let (sample, vocabulary) = (("sample", Extent::Answers), settings!(vocab = config.vocabulary));
            match writer.design.verification.and_then(|verification| verification.rule()) {
                None => writer.call("sample", sample, vocabulary, &tensors(SAMPLED)),
                Some(rule) => {
                    writer.call("sample", sample, vocabulary.clone(), &tensors(Work("drawn")))?;
                    let trial = ["proposed", "sources", "depths", "trial"].map(|name| (name, Index(name)));
                    let others = [("drawn", Work("drawn")), ("drafted", DRAFTED)];
                    let settings = vocabulary.with("rule", rule).with("scale", config.scales.logits);
                    let tensors = [&tensors(SAMPLED)[..], &trial, &others].concat();
                    writer.call("verify", ("verify", Extent::Answers), settings, &tensors)
                }
            }
        })
    }

    /// Emits everything from the embedding lookup in the weight `table` to the final norm.
    pub(super) fn layers(&mut self, table: &str) -> Result<(), Error> {
        let (config, extent) = (self.stack.config, self.stack.extent);
        let &Config { vocabulary, hidden, elem, scales, .. } = config;
        let embedding = settings!(format = elem, vocab = vocabulary, h = hidden, scale = scales.embedding);
        let tensors = [("ids", Index("ids")), ("table", Place::Weight(table.into())), ("out", RESIDUAL)];
        self.call("embedding", ("embedding", extent), embedding, &tensors)?;
        if self.design.verification.is_some() {
            let tensors = [("owners", Index("owners")), ("tables", Place::DecodePages), ("out", ROW_PAGES)];
            self.call("pages", ("gather_pages", Extent::Decode), Settings::default(), &tensors)?;
        }
        for (index, Layer { attention, experts, shared }) in config.layers.iter().enumerate() {
            self.norm(&format!("{index}.attention_norm"))?;
            self.tap(index)?;
            self.attention(index, attention)?;
            self.norm(&format!("{index}.experts_norm"))?;
            let mut branches = vec![("branch", Work("branch"))];
            self.experts(index, "experts", experts, Work("branch"))?;
            if let Some(shared) = shared {
                self.experts(index, "shared", shared, Work("shared"))?;
                branches.push(("shared", Work("shared")));
            }
            self.branches = Some((settings!(scale = scales.residual), branches));
        }
        self.norm("norm")?;
        self.tap(config.layers.len())
    }

    /// Emits the output head, with the weight `name`, for the rows that need logits.
    pub(super) fn head(&mut self, name: &str, format: Option<Format>) -> Result<(), Error> {
        let &Config { vocabulary, hidden, elem, .. } = self.stack.config;
        let picks = [("x", NORMED), ("rows", Index("picks")), ("out", PICKED)];
        self.call("pick", ("gather_rows", Extent::Picking), settings!(format = elem, h = hidden), &picks)?;
        let projection = Projection { format: format.unwrap_or(Format::Plain), bias: false };
        let tensors = [("a", PICKED), ("w", Place::Weight(name.into())), ("out", LOGITS)];
        self.call("head", ("gemm", Extent::Answers), self.product([vocabulary, hidden], projection), &tensors)
    }

    pub(super) fn norm(&mut self, label: &str) -> Result<(), Error> {
        let &Config { hidden, elem, norm_epsilon, .. } = self.stack.config;
        let (settings, branches) = self.branches.take().unwrap_or_default();
        let settings = settings.with("format", elem).with("h", hidden).with("eps", norm_epsilon);
        let settings = branches.iter().fold(settings, |settings, (name, _)| settings.with(name, true));
        let tensors = [&branches[..], &[("residual", RESIDUAL), ("out", NORMED)]].concat();
        self.call(label, ("rms_norm", self.stack.extent), settings, &tensors)
    }

    fn heads(&self, index: usize, attention: &Attention) -> (Settings, [(&'static str, Place); 3]) {
        let (&Attention { kv_heads, head_dim, value_dim, .. }, elem) = (attention, self.stack.config.elem);
        let cache = |name| (name, Place::Cache(self.stack.first_cache + index, name));
        let shape = settings!(format = elem, kv_heads = kv_heads, head_dim = head_dim, value_dim = value_dim);
        (shape, [("q", Work("q")), cache("keys"), cache("values")])
    }

    /// Emits the QKV projection, and then RoPE with the write to the KV cache. `parts` labels the two calls.
    pub(super) fn file(&mut self, index: usize, attention: &Attention, parts: [&str; 2]) -> Result<(), Error> {
        let (&Config { hidden, norm_epsilon, .. }, extent) = (self.stack.config, self.stack.extent);
        let &Attention { heads, kv_heads, head_dim, value_dim, .. } = attention;
        let width = heads * head_dim + kv_heads * (head_dim + value_dim);
        let (qkv, labels) = (self.product([width, hidden], attention.qkv), parts.map(|part| format!("{index}.{part}")));
        self.call(&labels[0], ("gemm", extent), qkv, &[("a", NORMED), ("out", Work("qkv"))])?;

        let rotaries = &mut self.program.rotaries;
        let rotary = rotaries.iter().position(|rotary| *rotary == attention.rotary).unwrap_or_else(|| {
            rotaries.push(attention.rotary.clone());
            rotaries.len() - 1
        });
        let (shape, all_heads) = self.heads(index, attention);
        let mut rope = shape.with("heads", heads).with("rotary_dim", attention.rotary.channels);
        let places = ["positions", "slots"].map(|name| (name, Index(name)));
        let mut tensors =
            [&all_heads[..], &places, &[("qkv", Work("qkv")), ("rotation", Place::Rotation(rotary))]].concat();
        if let Some(over) = attention.norm_over {
            rope = rope.with("gain", true).with("norm_over", over).with("eps", norm_epsilon);
        }
        // The mean of the ranks' means is the global mean, also when KV heads are replicated.
        if let (Some("token"), Some(ranks)) = (attention.norm_over, self.design.ranks) {
            let [queries, keys] = [heads, kv_heads].map(|count| count * head_dim);
            let settings = settings!(n = width, queries = queries, keys = keys, scale = 1.0 / ranks as f64);
            let squares = (&[("qkv", Work("qkv"))][..], Work("squares"));
            self.call_summed(&format!("{index}.squares"), ("mean_squares", extent), settings, squares)?;
            rope = rope.with("squares", true);
            tensors.push(("squares", Work("squares")));
        }
        self.call(&labels[1], ("rope", extent), rope.with("projected", Elem::F32), &tensors)
    }

    fn attention(&mut self, index: usize, attention: &Attention) -> Result<(), Error> {
        let (&Config { hidden, elem, scales, .. }, extent) = (self.stack.config, self.stack.extent);
        let &Attention { heads, kv_heads, value_dim, .. } = attention;
        self.file(index, attention, ["qkv", "rope"])?;

        let (shape, all_heads) = self.heads(index, attention);
        let settings = shape.with("group", heads / kv_heads).with("page", PAGE).with("scale", attention.scale);
        let settings = settings.with("window", attention.window.unwrap_or(0)).with("sinks", attention.sinks);
        let pages = if self.design.verification.is_some() { ROW_PAGES } else { Place::DecodePages };
        let decode_tensors = [("pages", pages), ("lengths", Index("decode_lengths"))];
        let prefill_tensors = [
            ("pages", Place::PrefillPages),
            ("lengths", Index("prefill_lengths")),
            ("query_starts", Index("query_starts")),
            ("query_counts", Index("query_counts")),
        ];
        let prefill =
            (extent == Extent::Tokens).then_some((("attention_prefill", Extent::Prefill), &prefill_tensors[..]));
        for (op, own) in [(("attention_decode", Extent::Decode), &decode_tensors[..])].into_iter().chain(prefill) {
            let tensors = [&all_heads[..], own, &[("out", Work("attended"))]].concat();
            self.call(&format!("{index}.attention"), op, settings.clone(), &tensors)?;
        }

        let out = self.product([hidden, heads * value_dim], attention.out).with("out", elem);
        self.call_summed(&format!("{index}.out"), ("gemm", extent), out, (&[("a", Work("attended"))], Work("branch")))?;
        // Everything after the values is linear, so their scale can be applied here instead.
        let joining = settings!(scale = scales.residual * attention.value_scale);
        self.branches = Some((joining, vec![("branch", Work("branch"))]));
        Ok(())
    }

    fn experts(&mut self, index: usize, part: &str, experts: &Experts, out: Place) -> Result<(), Error> {
        let (&Config { hidden, elem, norm_epsilon, .. }, extent) = (self.stack.config, self.stack.extent);
        let &Experts { count, projections: Projection { format, bias }, .. } = experts;
        let mut choice = [("topk_ids", Work("zeros")), ("topk_weights", Place::Ones)];
        if let Some(router) = experts.router {
            let weights = if router.elem == elem { elem } else { Elem::F32 };
            let scores = settings!(format = elem, weights = weights, experts = count, hidden = hidden);
            let scores = scores.with("eps", norm_epsilon).with("bias", router.logit_bias);
            let gain = Place::Weight(format!("{}{index}.experts_norm.weight", self.stack.prefix));
            let tensors = [("residual", RESIDUAL), ("gain", gain), ("logits", Work("scores"))];
            self.call(&format!("{index}.router"), ("router", extent), scores, &tensors)?;
            let route = settings!(
                experts = count,
                top_k = router.top_k,
                scoring = router.scoring,
                renormalize = router.renormalize,
                groups = router.groups,
                top_groups = router.top_groups,
                scale = router.scale,
                bias = router.choice_bias,
            );
            choice = [("topk_ids", Place::Choices(index)), ("topk_weights", Work("shares"))];
            let tensors = [&choice[..], &[("logits", Work("scores"))]].concat();
            self.call(&format!("{index}.route"), ("route", extent), route, &tensors)?;
        }
        let moe = settings!(
            experts = count,
            top_k = experts.router.map_or(1, |router| router.top_k),
            hidden = hidden,
            intermediate = experts.intermediate,
            activation = experts.activation,
            w13_bias = bias,
            w2_bias = bias,
        );
        let tensors = [&choice[..], &[("x", NORMED)]].concat();
        self.call_summed(&format!("{index}.{part}"), ("moe", extent), self.formatted(moe, format), (&tensors, out))
    }
}
