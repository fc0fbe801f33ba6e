//! The device memory that a decoder computes in: the KV cache, and what passes from op to op.

use crate::{Config, Error, Limits};
use tilewright_device::{Device, Tensor};
use tilewright_ir::Elem;

/// What outlives a step.
pub(crate) struct Cache {
    /// Keys and values for each layer, `[slots, kv_heads, head_dim]`.
    pub layers: Vec<[Tensor; 2]>,
    /// The cosines and the sines of each position's rotary angles, `[context, 2, head_dim / 2]`.
    pub rotation: Tensor,
}

impl Cache {
    pub fn new(device: &Device, config: &Config, elem: Elem, limits: &Limits) -> Result<Cache, Error> {
        let shape = [limits.slots(), config.kv_heads, config.head_dim];
        let sizes = shape.into_iter().chain([2 * config.layers, elem.bytes() as usize]);
        let (bytes, memory) = (sizes.map(|size| size as f64).product::<f64>(), device.info().memory_bytes as f64);
        if bytes > memory || limits.slots().max(limits.context) > i32::MAX as usize {
            return Err(Error::Input(format!(
                "a KV cache for {} positions takes {:.1} GB, and the device has {:.1} GB: ask for fewer tokens",
                limits.slots(),
                bytes / 1e9,
                memory / 1e9
            )));
        }
        let pair = |_| -> Result<_, Error> { Ok([device.zeros(elem, &shape)?, device.zeros(elem, &shape)?]) };
        let layers = (0..config.layers).map(pair).collect::<Result<_, _>>()?;

        // In f64: far into a context, an f32 angle is off by thousandths of a radian.
        let half = config.head_dim / 2;
        let frequencies: Vec<f64> = (0..half).map(|i| config.rope_theta.powf(-(i as f64) / half as f64)).collect();
        let mut table = Vec::with_capacity(limits.context * config.head_dim);
        for position in 0..limits.context {
            for wave in [f64::cos, f64::sin] {
                table.extend(frequencies.iter().map(|frequency| wave(position as f64 * frequency) as f32));
            }
        }
        let rotation = device.zeros(Elem::F32, &[limits.context, 2, half])?;
        rotation.write(&table)?;
        Ok(Cache { layers, rotation })
    }
}

/// One set serves every layer and every step. A row is a token, and from `last` on, a sequence.
pub(crate) struct Activations {
    pub residual: Tensor,
    pub normed: Tensor,
    pub qkv: Tensor,
    pub queries: Tensor,
    pub attended: Tensor,
    /// The output of attention or of the experts, which the next norm adds to `residual`.
    pub branch: Tensor,
    pub router_logits: Tensor,
    pub topk_ids: Tensor,
    pub topk_weights: Tensor,
    pub last: Tensor,
    pub logits: Tensor,
    pub best: Tensor,
}

impl Activations {
    pub fn new(device: &Device, config: &Config, elem: Elem, limits: &Limits) -> Result<Activations, Error> {
        let &Config { vocabulary, hidden, heads, kv_heads, head_dim, experts, top_k, .. } = config;
        let per_token = |elem, width| device.zeros(elem, &[limits.tokens, width]);
        Ok(Activations {
            residual: per_token(Elem::F32, hidden)?,
            normed: per_token(elem, hidden)?,
            qkv: per_token(elem, (heads + 2 * kv_heads) * head_dim)?,
            queries: per_token(elem, heads * head_dim)?,
            attended: per_token(elem, heads * head_dim)?,
            branch: per_token(elem, hidden)?,
            router_logits: per_token(Elem::F32, experts)?,
            topk_ids: per_token(Elem::I32, top_k)?,
            topk_weights: per_token(Elem::F32, top_k)?,
            last: device.zeros(elem, &[limits.sequences, hidden])?,
            logits: device.zeros(Elem::F32, &[limits.sequences, vocabulary])?,
            best: device.zeros(Elem::I32, &[limits.sequences])?,
        })
    }
}
