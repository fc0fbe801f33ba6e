//! The formats in which kernels take a matrix of weights, and a KV cache.

use crate::Error;
use std::fmt;
use std::str::FromStr;
use tilewright_ir::Elem;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Unquantised, in the type of the model's activations.
    Plain,
    Fp8Block,
    /// These two have a scale for each row, and quantise each token's activations.
    Fp8Channel,
    Int8,
    /// In a config, a `group` of 0 is a whole row.
    Int4 {
        group: usize,
        has_zeros: bool,
    },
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

const QUANTIZED: [Format; 7] = [
    Format::Fp8Block,
    Format::Mxfp4,
    Format::Mxfp8,
    Format::Nvfp4,
    Format::Int4 { group: 128, has_zeros: false },
    Format::Int8,
    Format::Fp8Channel,
];

/// The rows and columns of block FP8 that share a scale.
pub(crate) const FP8_BLOCK: usize = 128;
/// The columns that share a scale in the MX formats.
pub(crate) const MX_BLOCK: usize = 32;
pub(crate) const NVFP4_BLOCK: usize = 16;
/// A group of `int4` is a multiple of this.
pub(crate) const INT4_STEP: usize = 32;

/// The value of each 4-bit code, without its sign bit.
pub(crate) const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

pub(crate) fn plain_type(name: &str) -> Option<Elem> {
    [Elem::Bf16, Elem::F16].into_iter().find(|elem| elem.name().eq_ignore_ascii_case(name.trim()))
}

pub(crate) fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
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

    /// The format in which one op can take matrices of both.
    pub(crate) fn join(self, other: Format) -> Format {
        match (self, other) {
            _ if self == other => self,
            (Format::Int4 { group: a, has_zeros: first }, Format::Int4 { group: b, has_zeros: second }) => {
                Format::Int4 { group: gcd(a, b), has_zeros: first || second }
            }
            _ if (self.stored(), other.stored()) == (Format::Mxfp4, Format::Mxfp4) => Format::Mxfp4,
            _ => Format::Widened,
        }
    }

    /// A row can be cut at multiples of this many weights.
    pub(crate) fn block_columns(self) -> usize {
        match self {
            Format::Plain | Format::Widened | Format::Fp8Channel | Format::Int8 => 1,
            Format::Fp8Block => FP8_BLOCK,
            Format::Mxfp4 | Format::Mxfp4Inputs(_) | Format::Mxfp8 => MX_BLOCK,
            Format::Nvfp4 => NVFP4_BLOCK,
            Format::Int4 { .. } => INT4_STEP,
        }
    }

    /// The suffixes of the tensors that an op takes for a matrix. The first is that of its codes.
    pub(crate) fn suffixes(self) -> &'static [&'static str] {
        match self {
            Format::Plain | Format::Widened => &[""],
            Format::Nvfp4 => &["", "_scale", "_scale_2"],
            Format::Int4 { has_zeros: true, .. } => &["", "_scale", "_zero"],
            _ => &["", "_scale"],
        }
    }

    pub(crate) fn has_four_bits(self) -> bool {
        matches!(self.stored(), Format::Mxfp4 | Format::Nvfp4 | Format::Int4 { .. })
    }

    pub(crate) fn needs_bf16(self) -> bool {
        matches!(self.stored(), Format::Mxfp4 | Format::Nvfp4 | Format::Mxfp8)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Format::Plain | Format::Widened => "unquantised",
            Format::Fp8Block => "fp8_block",
            Format::Fp8Channel => "fp8_channel",
            Format::Int8 => "int8",
            Format::Int4 { .. } => "int4",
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KvFormat {
    /// The type of the model's activations.
    #[default]
    Auto,
    Fp8,
    Nvfp4,
}

impl fmt::Display for KvFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["auto", "fp8", "nvfp4"][*self as usize])
    }
}

impl FromStr for KvFormat {
    type Err = Error;

    fn from_str(name: &str) -> Result<KvFormat, Error> {
        let all = [KvFormat::Auto, KvFormat::Fp8, KvFormat::Nvfp4];
        let found = all.into_iter().find(|format| format.to_string().eq_ignore_ascii_case(name.trim()));
        found.ok_or_else(|| Error::Input(format!("--kv-format takes auto, fp8 or nvfp4, not `{name}`")))
    }
}
