//! Reads register use from a code object's metadata. Any scratch memory counts as a spill.

use crate::{Error, Resources};
use tilewright_passes::Refusal;

/// The most VGPRs that LLVM sets aside for spilled SGPRs, one in each lane. Past that it spills those VGPRs too, and LLVM 22 can
/// then save the wrong one.
pub const SGPR_SPILL_VGPRS: u32 = 64;

pub fn audit(object: &[u8], lanes: u32) -> Result<Resources, Error> {
    let figure = |key| number(object, key).ok_or_else(|| Error::Internal(format!("the code object has no `{key}`")));
    let (scalars, most) = (figure(".sgpr_spill_count")?, SGPR_SPILL_VGPRS * lanes);
    if scalars > most {
        return Err(Refusal::new(format!(
            "it spills {scalars} scalar registers, and the limit is {most}: use smaller tiles"
        ))
        .into());
    }
    let spill_bytes = figure(".private_segment_fixed_size")?;
    Ok(Resources { registers: figure(".vgpr_count")?, spill_bytes, ..Resources::default() })
}

/// The metadata is MessagePack, in which a short key comes after its length and before its value.
fn number(object: &[u8], key: &str) -> Option<u32> {
    let field = [&[0xa0 + key.len() as u8], key.as_bytes()].concat();
    match object[object.windows(field.len()).position(|bytes| bytes == field)? + field.len()..] {
        [small @ ..0x80, ..] | [0xcc, small, ..] => Some(small.into()),
        [0xcd, high, low, ..] => Some(u16::from_be_bytes([high, low]).into()),
        [0xce, a, b, c, d, ..] => Some(u32::from_be_bytes([a, b, c, d])),
        _ => None,
    }
}
