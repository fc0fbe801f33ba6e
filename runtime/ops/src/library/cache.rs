//! The formats of a KV cache: how each is recognised, the tensors that it has, and the parameters that it gives
//! `cache.tile`.

use super::BYTES;
use super::invariance::{self, Pins};
use crate::recipe::Request;
use crate::values::Values;
use crate::{Error, Result};
use tilewright_dsl::{ConstParam, Constant, ElemRef, Signature, Size};
use tilewright_ir::Elem;
use tilewright_jit::Hardware;

/// The constant that names the format of an op's caches.
pub const KV_FORMAT: &str = "KV_FORMAT";

/// The channels that share a scale in NVFP4.
const BLOCK: u32 = 16;
/// With more queries, a cache is better decoded once into shared memory than for each product in registers.
const FEW_QUERIES: u64 = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CacheFormat {
    /// The type of the activations.
    Auto,
    Fp8,
    Nvfp4,
}

/// The names of one cache's tensors, and of the dimension that counts its channels.
pub struct Cache {
    pub codes: &'static str,
    pub block_scales: &'static str,
    pub tensor_scale: &'static str,
    pub channels: &'static str,
}

pub const KEYS: Cache = Cache { codes: "keys", block_scales: "key_scales", tensor_scale: "k_scale", channels: "D" };
pub const VALUES: Cache =
    Cache { codes: "values", block_scales: "value_scales", tensor_scale: "v_scale", channels: "DV" };

impl CacheFormat {
    const ALL: [CacheFormat; 3] = [CacheFormat::Auto, CacheFormat::Fp8, CacheFormat::Nvfp4];

    pub fn name(self) -> &'static str {
        ["auto", "fp8", "nvfp4"][self as usize]
    }

    fn code(self) -> Option<Elem> {
        [None, Some(Elem::E4m3), Some(Elem::U8)][self as usize]
    }

    /// Numbers in one element of the codes.
    pub fn pack(self) -> u32 {
        if self == CacheFormat::Nvfp4 { 2 } else { 1 }
    }

    fn named(name: &str) -> Option<CacheFormat> {
        CacheFormat::ALL.into_iter().find(|format| format.name().eq_ignore_ascii_case(name.trim()))
    }

    pub fn of(values: &Values) -> CacheFormat {
        let name = values.0.bindings.constants.get(KV_FORMAT);
        name.and_then(|name| CacheFormat::named(&name.to_string())).unwrap_or(CacheFormat::Auto)
    }

    /// The quantised format that is set, or else the one of the first cache that is given.
    pub fn requested(request: &Request, caches: &[Cache]) -> CacheFormat {
        let set = request.settings.get("kv_format").and_then(CacheFormat::named).filter(|it| it.code().is_some());
        let given = caches.iter().find_map(|cache| request.tensor(cache.codes));
        let inferred = given.and_then(|given| CacheFormat::ALL.into_iter().find(|it| it.code() == Some(given.elem)));
        set.or(inferred).unwrap_or(CacheFormat::Auto)
    }

    /// Bytes per number, including its share of a scale.
    pub fn bytes(self) -> f64 {
        [BYTES, 1.0, 0.5 + 1.0 / f64::from(BLOCK)][self as usize]
    }
}

/// In the signature, replaces the parameters of `cache.tile` by the format's name, which determines them, and keeps only
/// the tensors that the format has. The last axis of each cache's codes becomes its channels, packed.
pub fn declare(signature: &mut Signature, request: &Request, caches: &[Cache]) {
    let format = CacheFormat::requested(request, caches);
    signature.types.retain(|param| param.name != "Cached");
    signature.consts.retain(|param| !["KV_PACK", "KV_PERMUTED"].contains(&param.name.as_str()));
    let choices = CacheFormat::ALL.map(|format| format.name().into()).to_vec();
    signature.consts.push(ConstParam { name: KV_FORMAT.into(), default: Some(format.name().into()), choices });
    for cache in caches {
        signature.tensors.retain(|tensor| {
            (tensor.name != cache.block_scales || format == CacheFormat::Nvfp4)
                && (tensor.name != cache.tensor_scale || format != CacheFormat::Auto)
        });
        for tensor in &mut signature.tensors {
            tensor.optional &= tensor.name != cache.block_scales;
            if let Some(width) = tensor.dims.last_mut().filter(|_| tensor.name == cache.codes) {
                let channels = Size::Static(cache.channels.into());
                *width = match format.pack() {
                    1 => channels,
                    pack => Size::Binary('/', Box::new([channels, Size::Fixed(pack)])),
                };
                tensor.elem = format.code().map_or(ElemRef::Param("T".into()), ElemRef::Fixed);
            }
        }
    }
}

/// The channels of each packed cache that is given, since they are not the length of an axis.
pub fn deduce(request: &Request, caches: &[Cache]) -> Vec<(&'static str, usize)> {
    let pack = CacheFormat::requested(request, caches).pack() as usize;
    let channels = |cache: &Cache| Some((cache.channels, pack * request.tensor(cache.codes)?.shape.last()?));
    caches.iter().filter(|_| pack > 1).filter_map(channels).collect()
}

/// Checks the format's constraints.
pub fn check(values: &Values, caches: &[Cache]) -> Result<()> {
    let is_nvfp4 = CacheFormat::of(values) == CacheFormat::Nvfp4;
    if !is_nvfp4 && values.0.bindings.constants.get("Q8KV4") == Some(&Constant::Bool(true)) {
        return Err(Error::Input("`q8kv4=true` needs `kv_format=nvfp4`".into()));
    }
    match caches.iter().find(|cache| is_nvfp4 && !values.size(cache.channels).is_multiple_of(BLOCK.into())) {
        Some(Cache { codes, channels, .. }) => Err(Error::Input(format!(
            "tensor `{codes}` has heads of {} channels, but nvfp4 needs a multiple of {BLOCK}",
            values.size(channels)
        ))),
        None => Ok(()),
    }
}

/// Binds the kernels' format parameters.
pub fn arrange(values: &mut Values, caches: &[Cache]) {
    let (format, bindings) = (CacheFormat::of(values), &mut values.0.bindings);
    bindings.types.extend(format.code().map(|code| ("Cached".into(), code)));
    bindings.constants.insert("KV_PACK".into(), format.pack().into());
    if format == CacheFormat::Nvfp4 {
        bindings.present.extend(caches.iter().map(|cache| cache.block_scales.into()));
    }
}

/// For a kernel that multiplies this many queries at a time by the caches: if those then decode faster, reorders their
/// channels as `cache.tile` describes, and pins the schedule that the order is for. It changes the order of summation, so
/// batch invariance goes without.
pub fn permute(values: &mut Values, hardware: &Hardware, caches: &[Cache], queries: u64) -> Pins {
    let is_async = hardware.target.gpu().is_some_and(|gpu| gpu.has_async_mma());
    let is_quantized = CacheFormat::of(values) != CacheFormat::Auto;
    // A step's decoded keys and values must fit in registers.
    let fits = caches.iter().all(|cache| [64, 128, 192, 256].contains(&values.size(cache.channels)));
    if !(is_async && is_quantized && fits && queries <= FEW_QUERIES) || invariance::is_asked(values) {
        return Vec::new();
    }
    values.0.bindings.constants.insert("KV_PERMUTED".into(), true.into());
    vec![("swap", 1), ("warps", 4), ("mma_sync", 0)]
}
