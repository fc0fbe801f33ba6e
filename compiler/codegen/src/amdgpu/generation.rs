//! Which instructions a chip has. Given an intrinsic that the chip lacks, LLVM aborts the process or, worse, emits an
//! invalid instruction, so every choice of an intrinsic matches on the generation.

use tilewright_passes::Gpu;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Generation {
    Cdna2,
    Cdna3,
    Cdna4,
    Rdna3,
    Rdna4,
    Gfx125,
}

impl Generation {
    pub fn of(gpu: &Gpu) -> Generation {
        match gpu.processor.as_str() {
            "gfx90a" => Generation::Cdna2,
            "gfx942" => Generation::Cdna3,
            "gfx950" => Generation::Cdna4,
            "gfx1100" | "gfx1150" | "gfx1151" => Generation::Rdna3,
            "gfx1201" => Generation::Rdna4,
            "gfx1250" => Generation::Gfx125,
            other => unreachable!("{other} is not among the targets"),
        }
    }

    /// Whether its FP8 conversions are to and from `e4m3`.
    pub fn converts_e4m3(self) -> bool {
        matches!(self, Generation::Cdna4 | Generation::Rdna4 | Generation::Gfx125)
    }

    /// The cache policy of a non-temporal load.
    pub fn non_temporal(self) -> u32 {
        if matches!(self, Generation::Rdna4 | Generation::Gfx125) { 1 } else { 2 }
    }

    /// The period of its real-time counter, which runs at 25 MHz or at 100.
    pub fn tick_nanoseconds(self) -> u8 {
        if self == Generation::Cdna2 { 40 } else { 10 }
    }

    /// The last word of a buffer's descriptor: raw 32-bit data, whose offsets are checked against its length.
    pub fn buffer_flags(self) -> u32 {
        const RAW: u32 = 7 << 12 | 4 << 15;
        match self {
            Generation::Cdna2 | Generation::Cdna3 | Generation::Cdna4 => RAW,
            Generation::Rdna3 | Generation::Rdna4 => RAW | 1 << 24 | 3 << 28,
            Generation::Gfx125 => 0,
        }
    }
}
