//! Rotary embedding, which also writes the KV cache.

use super::cache::{self, Cache, CacheFormat};
use super::{BYTES, LAYER, NORM_TYPES, blocks, ids, invariance};
use crate::recipe::{Arrangement, Recipe, Request};
use crate::values::Values;
use crate::{Error, HostTensors, Result};

const CACHES: &[Cache] = &[cache::KEYS, cache::VALUES];
const LATENTS: &[Cache] = &[cache::KEYS];

pub const ROPE: Recipe = Recipe {
    name: "rope",
    kernels: &["rope"],
    keys: &[("head_dim", "D"), ("value_dim", "DV"), ("rotary_dim", "R")],
    defaults: &[("eps", "1e-6")],
    alike: &[("DV", "D"), ("R", "D")],
    input_types: NORM_TYPES,
    interface: |signature, request| {
        cache::declare(signature, request, CACHES);
        Ok(())
    },
    deduce: |request| rotated(request).into_iter().chain(cache::deduce(request, CACHES)).collect(),
    // Only a norm has a sum whose order a schedule could change.
    pins: |values, gpu| {
        let bindings = &values.0.bindings;
        let has_norm = bindings.present.contains("gain") || bindings.constants.get("NORM_VALUES") == Some(&true.into());
        if has_norm { invariance::rows(values, gpu) } else { Vec::new() }
    },
    sparse: &["rotation", "keys", "values", "key_scales", "value_scales"],
    admit,
    complete: |values| {
        blocks::at_least(values, 0, &["SPARE"])?;
        complete(values, CACHES, 32)
    },
    arrange: |values, _| arrange(values, CACHES),
    cost: |values| {
        let filed = values.product(&["KV_HEADS", "D"]) + values.product(&["KV_HEADS", "DV"]);
        (0.0, values.product(&["TOKENS"]) * (4.0 * values.product(&["R"]) + CacheFormat::of(values).bytes() * filed))
    },
    ..LAYER
};

pub const MLA_ROPE: Recipe = Recipe {
    name: "mla_rope",
    kernels: &["mla_rope"],
    keys: &[("head_dim", "D"), ("query_dim", "DQ"), ("rotary_dim", "R")],
    defaults: &[("eps", "1e-6"), ("D", "576"), ("R", "64")],
    alike: &[("DQ", "D")],
    updated: &["q"],
    interface: |signature, request| {
        cache::declare(signature, request, LATENTS);
        Ok(())
    },
    deduce: |request| rotated(request).into_iter().collect(),
    complete: |values| {
        let [rotated, keys, queries] = ["R", "D", "DQ"].map(|name| values.size(name));
        if rotated == 0 || rotated >= keys || rotated > queries {
            let heads = format!("some of a key's {keys} channels, and at most a query's {queries}");
            return Err(Error::Input(format!("`rotary_dim` is {rotated}, but should be {heads}")));
        }
        complete(values, LATENTS, 16)
    },
    arrange: |values, _| arrange(values, LATENTS),
    sparse: &["rotation", "keys", "key_scales", "q"],
    cost: |values| {
        let rotated = values.product(&["R"]) * (4.0 + 2.0 * BYTES * values.product(&["HEADS"]));
        (0.0, values.product(&["TOKENS"]) * (rotated + CacheFormat::of(values).bytes() * values.product(&["D"])))
    },
    ..ROPE
};

fn admit(values: &Values, inputs: &HostTensors) -> Result<()> {
    ids::within(values, inputs, "positions", "POSITIONS")?;
    for (head, start) in inputs.get("starts").iter().flat_map(|starts| starts.to_i32()).enumerate() {
        let is_value = head as u64 >= values.size("HEADS") + values.size("KV_HEADS");
        let last = inputs["qkv"].shape[1] as u64 - values.size(if is_value { "DV" } else { "D" });
        if !u64::try_from(start).is_ok_and(|start| start <= last) {
            return ids::refuse("starts", &head.to_string(), start, &format!("from 0 to {last}"));
        }
    }
    ids::within_or_padding(values, inputs, "slots", "SLOTS")
}

fn rotated(request: &Request) -> Option<(&'static str, usize)> {
    Some(("R", 2 * request.tensor("rotation")?.shape.last()?))
}

/// In NVFP4, the channels that rotate must be a multiple of `step`, so that no block has some that do not.
fn complete(values: &mut Values, caches: &[Cache], step: u64) -> Result<()> {
    cache::check(values, caches)?;
    let rotated = values.size("R");
    if CacheFormat::of(values) == CacheFormat::Nvfp4 && !rotated.is_multiple_of(step) {
        return Err(Error::Input(format!("`rotary_dim` is {rotated}, but nvfp4 needs a multiple of {step}")));
    }
    ["SLOTS", "POSITIONS"].iter().try_for_each(|name| values.set_default(name, values.size("TOKENS")))
}

fn arrange(values: &mut Values, caches: &[Cache]) -> Arrangement {
    cache::arrange(values, caches);
    Arrangement::new(values.hints())
}
