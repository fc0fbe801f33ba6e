//! What the mixers with a recurrent state share.

use super::rows_of;
use crate::Error;
use crate::checkpoint::{Fill, Numbers};
use crate::graph::{Builder, Place, kinds};
use std::ops::Range;

/// The `own` part of a parameter that has one number for each of `count` heads.
pub fn by_head(
    builder: &mut Builder,
    module: &str,
    name: &str,
    count: usize,
    own: &Range<usize>,
) -> Result<Numbers, Error> {
    Ok(builder.source.numbers(&[format!("{module}.{name}")], &[count], Fill::Constant(0.0))?.slice(own.clone()))
}

/// Emits the convolution of `x`, which has the `own` ones of the module's channels.
pub fn convolve(
    builder: &mut Builder,
    module: &str,
    x: Place,
    [channels, width]: [usize; 2],
    own: &[Range<usize>],
    has_bias: bool,
) -> Result<Place, Error> {
    let fill = Fill::Signs((width as f32).sqrt().recip());
    let weight = builder.source.numbers(&[format!("{module}.conv1d.weight")], &[channels, 1, width], fill)?;
    let bias = builder.source.bias(&format!("{module}.conv1d"), channels, has_bias)?;
    let kept =
        |all: Numbers, each: usize| Numbers::concat(own.iter().map(|it| all.slice(rows_of(it, each, 0))).collect());
    let node = builder.node().set("channels", own.iter().map(Range::len).sum::<usize>()).set("width", width);
    let node = node.with("x", x).with("weight", kept(weight, width)).maybe("bias", bias.map(|bias| kept(bias, 1)));
    Ok(builder.recur("conv", &kinds::CAUSAL_CONV, node))
}
