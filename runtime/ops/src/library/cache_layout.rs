//! The ways in which serving engines lay out the pages of a KV cache, which attention reads in place.

use super::cache::{Cache, CacheFormat};
use crate::recipe::{Arrangement, Request};
use crate::values::Values;
use crate::{Error, Result};
use tilewright_dsl::{Constant, Signature, Size};

/// These are `true` or `false` for the op, and 1 or 0 for its kernels, whose tensors' sizes are computed from them.
const FLAGS: [&str; 2] = ["JOINED", "HEAD_MAJOR"];

fn is_asked(request: &Request, flag: &str) -> bool {
    request.settings.get(flag).is_some_and(|text| text.eq_ignore_ascii_case("true"))
}

fn is_set(values: &Values, flag: &str) -> bool {
    matches!(values.0.bindings.constants.get(flag), Some(Constant::Bool(true) | Constant::Int(1)))
}

/// The slots from a page's start to its last head's.
pub fn last_head(values: &Values) -> u64 {
    if is_set(values, "HEAD_MAJOR") { values.size("KV_HEADS").saturating_sub(1) * values.size("PAGE") } else { 0 }
}

/// The slots from the start of one page to the start of the next.
pub fn pitch(values: &Values) -> u64 {
    values.size("PAGE_PITCH").max(last_head(values) + values.size("PAGE"))
}

/// Gives the caches the shapes of the layout that is asked for.
pub fn declare(signature: &mut Signature, request: &Request, caches: &[Cache]) {
    for param in signature.consts.iter_mut().filter(|param| FLAGS.contains(&param.name.as_str())) {
        param.default = Some(false.into());
    }
    let named = |name: &str| Size::Static(name.into());
    let is_joined = is_asked(request, "JOINED");
    signature.tensors.retain(|tensor| !(is_joined && tensor.name == "values"));
    for tensor in &mut signature.tensors {
        if caches.iter().any(|cache| [cache.codes, cache.block_scales].contains(&tensor.name.as_str())) {
            tensor.dims[1] = if is_asked(request, "HEAD_MAJOR") { Size::Fixed(1) } else { named("KV_HEADS") };
        }
        if is_joined && tensor.name == "keys" {
            tensor.dims[2] = Size::Binary('+', Box::new([named("D"), named("DV")]));
        }
    }
}

/// The channels of values that lie beside their keys.
pub fn deduce(request: &Request) -> Option<(&'static str, usize)> {
    let [joined, keys] = ["keys", "q"].map(|name| request.tensor(name)?.shape.last());
    is_asked(request, "JOINED").then_some(("DV", joined?.saturating_sub(*keys?)))
}

pub fn check(values: &Values) -> Result<()> {
    let (given, least) = (values.get("PAGE_PITCH").unwrap_or(0), last_head(values) + values.size("PAGE"));
    if given != 0 && given < least as i64 {
        return Err(Error::Input(format!("`page_pitch` is {given}, but a page takes {least} slots")));
    }
    if is_set(values, "JOINED") && CacheFormat::of(values) == CacheFormat::Nvfp4 {
        return Err(Error::Input("`joined=true` needs another `kv_format` than nvfp4".into()));
    }
    Ok(())
}

pub fn arrange(values: &mut Values, arrangement: &mut Arrangement) {
    arrangement.views.extend(is_set(values, "JOINED").then_some(("values", "keys")));
    for flag in FLAGS {
        let number = u32::from(is_set(values, flag));
        values.0.bindings.constants.insert(flag.into(), number.into());
    }
}
