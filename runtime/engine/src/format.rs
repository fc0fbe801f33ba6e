//! The formats in which kernels take a matrix of weights.

use crate::Error;
use std::fmt;
use std::str::FromStr;
use tilewright_ir::Elem;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Unquantised, in the type of the model's activations.
    Plain,
    Fp8Block,
    Mxfp4,
    Mxfp8,
    Nvfp4,
    /// MXFP4 weights, with the activations quantised to MXFP4 too.
    Mxfp4Inputs(ScaleRule),
    /// Quantised in the checkpoint, and dequantised to 16 bits at load time.
    Widened,
}

/// How the largest magnitude in a block of MX activations is rounded to a power of two, to give the block's scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleRule {
    Floor,
    /// Round to the precision of a code first, and then down.
    Even,
    Ceil,
}

impl ScaleRule {
    /// The value of the ops' setting `activations`.
    pub(crate) fn setting(self) -> &'static str {
        match self {
            ScaleRule::Floor => "native",
            ScaleRule::Even => "native_even",
            ScaleRule::Ceil => "native_ceil",
        }
    }
}

const QUANTIZED: [Format; 4] = [Format::Fp8Block, Format::Mxfp4, Format::Mxfp8, Format::Nvfp4];

/// The rows and columns of block FP8 that share a scale.
pub(crate) const FP8_BLOCK: usize = 128;
/// The columns that share a scale in the MX formats.
pub(crate) const MX_BLOCK: usize = 32;
pub(crate) const NVFP4_BLOCK: usize = 16;

/// The value of each 4-bit code, without its sign bit.
pub(crate) const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

pub(crate) fn plain_type(name: &str) -> Option<Elem> {
    [Elem::Bf16, Elem::F16].into_iter().find(|elem| elem.name().eq_ignore_ascii_case(name.trim()))
}

impl Format {
    /// The format of the weights on the device.
    pub(crate) fn stored(self) -> Format {
        match self {
            Format::Mxfp4Inputs(_) => Format::Mxfp4,
            Format::Widened => Format::Plain,
            _ => self,
        }
    }

    /// How many of a row's weights share a scale.
    pub(crate) fn block_columns(self) -> usize {
        match self {
            Format::Plain | Format::Widened => 1,
            Format::Fp8Block => FP8_BLOCK,
            Format::Mxfp4 | Format::Mxfp4Inputs(_) | Format::Mxfp8 => MX_BLOCK,
            Format::Nvfp4 => NVFP4_BLOCK,
        }
    }

    pub(crate) fn has_four_bits(self) -> bool {
        matches!(self.stored(), Format::Mxfp4 | Format::Nvfp4)
    }

    pub(crate) fn needs_bf16(self) -> bool {
        self.has_four_bits() || self == Format::Mxfp8
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Format::Plain | Format::Widened => "unquantised",
            Format::Fp8Block => "fp8_block",
            Format::Mxfp4 | Format::Mxfp4Inputs(_) => "mxfp4",
            Format::Mxfp8 => "mxfp8",
            Format::Nvfp4 => "nvfp4",
        })
    }
}

/// Reads the name of a quantised format.
impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Format, Error> {
        QUANTIZED.into_iter().find(|format| format.to_string().eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
            let known = QUANTIZED.map(|format| format.to_string()).join(", ");
            Error::Input(format!("the format `{name}` is not supported; the quantised ones are {known}"))
        })
    }
}
