//! The native paths of targets that the project has no card for. A device uses one only after it has passed a self-test.

use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NativePath {
    /// TMA and warp specialisation around `mma.sync`.
    Tma,
    /// `tcgen05.mma`, with its accumulators in tensor memory.
    TensorMemory,
    Fp8,
    Mxfp8,
    Mxfp4,
    Fp8ByFp4,
    Nvfp4,
    /// One matrix instruction for two CTAs.
    CtaPairs,
    /// TMA's `gather4`.
    GatheredRows,
}

impl NativePath {
    pub fn name(self) -> &'static str {
        match self {
            NativePath::Tma => "tma",
            NativePath::TensorMemory => "tensor-memory",
            NativePath::Fp8 => "fp8",
            NativePath::Mxfp8 => "mxfp8",
            NativePath::Mxfp4 => "mxfp4",
            NativePath::Fp8ByFp4 => "fp8-by-fp4",
            NativePath::Nvfp4 => "nvfp4",
            NativePath::CtaPairs => "cta-pairs",
            NativePath::GatheredRows => "gathered-rows",
        }
    }
}

impl fmt::Display for NativePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
