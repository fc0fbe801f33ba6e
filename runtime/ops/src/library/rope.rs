//! Rotary embedding, which also writes the KV cache.

use super::cache::{self, Cache, CacheFormat};
use super::{LAYER, ids, invariance};
use crate::Error;
use crate::recipe::{Arrangement, Recipe};

const CACHES: &[Cache] = &[cache::KEYS, cache::VALUES];

pub const ROPE: Recipe = Recipe {
    name: "rope",
    kernels: &["rope"],
    keys: &[("head_dim", "D"), ("value_dim", "DV"), ("rotary_dim", "R")],
    defaults: &[("eps", "1e-6")],
    alike: &[("DV", "D"), ("R", "D")],
    interface: |signature, request| {
        cache::declare(signature, request, CACHES);
        Ok(())
    },
    deduce: |request| {
        let rotated = request.tensor("rotation").and_then(|rotation| Some(("R", 2 * rotation.shape.last()?)));
        rotated.into_iter().chain(cache::deduce(request, CACHES)).collect()
    },
    // Only a norm has a sum whose order a schedule could change.
    pins: |values, gpu| {
        if values.0.bindings.present.contains("gain") { invariance::rows(values, gpu) } else { Vec::new() }
    },
    sparse: &["rotation", "keys", "values", "key_scales", "value_scales"],
    admit: |values, inputs| {
        ids::within(values, inputs, "positions", "POSITIONS")?;
        ids::within_or_padding(values, inputs, "slots", "SLOTS")
    },
    complete: |values| {
        cache::check(values, CACHES)?;
        let rotated = values.size("R");
        if CacheFormat::of(values) == CacheFormat::Nvfp4 && !rotated.is_multiple_of(32) {
            return Err(Error::Input(format!("`rotary_dim` is {rotated}, but nvfp4 needs a multiple of 32")));
        }
        ["SLOTS", "POSITIONS"].iter().try_for_each(|name| values.set_default(name, values.size("TOKENS")))
    },
    arrange: |values, _| {
        cache::arrange(values, CACHES);
        Arrangement::new(values.hints())
    },
    cost: |values| {
        let filed = values.product(&["KV_HEADS", "D"]) + values.product(&["KV_HEADS", "DV"]);
        (0.0, values.product(&["TOKENS"]) * (4.0 * values.product(&["R"]) + CacheFormat::of(values).bytes() * filed))
    },
    ..LAYER
};
