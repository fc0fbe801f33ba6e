//! A model's weights, checked against its config and then placed on a device.
//!
//! Every tensor is checked before any is read. On the CPU a weight is the file's own mapped bytes.

use crate::checkpoint::{Checkpoint, Stored};
use crate::{Config, Error, ModelFiles};
use tilewright_device::{Device, Tensor};
use tilewright_ir::Elem;

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// The tensors of a checkpoint that fits its config. A weight of several parts is their rows, one after another.
pub struct Weights(Layout<Vec<Stored>>);

pub(crate) struct Layout<T> {
    pub elem: Elem,
    pub embedding: T,
    pub layers: Vec<Layer<T>>,
    pub final_norm: T,
    /// `None` where the embedding table serves.
    pub head: Option<T>,
}

pub(crate) struct Layer<T> {
    pub attention_norm: T,
    pub qkv: T,
    pub attention_out: T,
    pub moe_norm: T,
    pub router: T,
    pub gate_up: T,
    pub down: T,
}

impl Weights {
    pub fn open(files: &ModelFiles, config: &Config) -> Result<Weights, Error> {
        let &Config { vocabulary, hidden, experts, intermediate, names, .. } = config;
        let (queries, keys) = (config.heads * config.head_dim, config.kv_heads * config.head_dim);
        let mut checkpoint = Checkpoint::open(files)?;
        let elem = checkpoint.elem(EMBEDDING)?;
        // A tied head may be saved all the same, and transformers then uses it.
        let has_head = !config.tied_head || checkpoint.has(HEAD);
        let mut take = |prefix: &str, names: &[&str], shape: &[usize]| {
            let names: Vec<String> = names.iter().map(|name| format!("{prefix}{name}")).collect();
            checkpoint.take(&names, elem, shape).map(|stored| vec![stored])
        };
        let embedding = take("", &[EMBEDDING], &[vocabulary, hidden])?;
        let mut layers = Vec::new();
        for index in 0..config.layers {
            let prefix = &format!("model.layers.{index}.");
            layers.push(Layer {
                attention_norm: take(prefix, &["input_layernorm.weight"], &[hidden])?,
                qkv: [
                    take(prefix, &["self_attn.q_proj.weight"], &[queries, hidden])?,
                    take(prefix, &["self_attn.k_proj.weight"], &[keys, hidden])?,
                    take(prefix, &["self_attn.v_proj.weight"], &[keys, hidden])?,
                ]
                .concat(),
                attention_out: take(prefix, &["self_attn.o_proj.weight"], &[hidden, queries])?,
                moe_norm: take(prefix, &["post_attention_layernorm.weight"], &[hidden])?,
                router: take(prefix, names.router, &[experts, hidden])?,
                gate_up: take(prefix, names.gate_up, &[experts, 2 * intermediate, hidden])?,
                down: take(prefix, names.down, &[experts, hidden, intermediate])?,
            });
        }
        let final_norm = take("", &["model.norm.weight"], &[hidden])?;
        let head = has_head.then(|| take("", &[HEAD], &[vocabulary, hidden])).transpose()?;
        checkpoint.finish()?;
        Ok(Weights(Layout { elem, embedding, layers, final_norm, head }))
    }

    pub(crate) fn elem(&self) -> Elem {
        self.0.elem
    }

    pub(crate) fn place(&self, device: &Device) -> Result<Layout<Tensor>, Error> {
        let Layout { elem, embedding, layers, final_norm, head } = &self.0;
        let place = |parts: &Vec<Stored>| place(device, *elem, parts);
        let layer = |layer: &Layer<_>| -> Result<_, Error> {
            Ok(Layer {
                attention_norm: place(&layer.attention_norm)?,
                qkv: place(&layer.qkv)?,
                attention_out: place(&layer.attention_out)?,
                moe_norm: place(&layer.moe_norm)?,
                router: place(&layer.router)?,
                gate_up: place(&layer.gate_up)?,
                down: place(&layer.down)?,
            })
        };
        Ok(Layout {
            elem: *elem,
            embedding: place(embedding)?,
            layers: layers.iter().map(layer).collect::<Result<_, _>>()?,
            final_norm: place(final_norm)?,
            head: head.as_ref().map(place).transpose()?,
        })
    }
}

fn place(device: &Device, elem: Elem, parts: &[Stored]) -> Result<Tensor, Error> {
    if let [whole] = parts {
        return Ok(device.map(&whole.file, whole.range.clone())?.tensor(elem, &whole.shape)?);
    }
    let mut bytes = Vec::new();
    for part in parts {
        bytes.extend_from_slice(&part.file.bytes()[part.range.clone()]);
        // Or the weight would be resident twice.
        part.file.release(part.range.clone());
    }
    let mut shape = parts[0].shape.clone();
    shape[0] = parts.iter().map(|part| part.shape[0]).sum();
    Ok(device.upload(elem, &shape, &bytes)?)
}
