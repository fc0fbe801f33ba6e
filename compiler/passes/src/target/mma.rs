//! Matrix instructions, as the layouts in which they take and give tiles.
//!
//! Two freedoms keep these tables small. K may be permuted if A and B agree, so lanes may share out the depth in runs
//! of any length. And a dot may be computed transposed, or with an operand's rows in
//! another order, so AMD's accumulators are described with a lane's registers along a row, where stores want them.

use super::NativePath;
use serde::Serialize;
use std::fmt;
use tilewright_ir::Elem::{Bf16, E4m3, E4m3Fnuz, F16, F32, I8};
use tilewright_ir::{Digit, Elem, Layout};

/// What the operands of a matrix instruction hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub enum Numbers {
    Plain(Elem),
    /// Codes of so many bits in the left and the right operand, E2M1 or E4M3. They have an E8M0 scale for every 32, which the
    /// instruction applies itself.
    Mx([u32; 2]),
    /// E2M1 codes, with an unsigned E4M3 scale for every 16, which the instruction applies too.
    Nvfp4,
    /// `f32`s whose low 13 bits the instruction ignores.
    Tf32,
}

impl Numbers {
    /// Of the wider operand.
    pub const fn bits(self) -> u32 {
        match self {
            Numbers::Plain(elem) => 8 * elem.bytes(),
            Numbers::Mx([left, right]) => {
                if left > right {
                    left
                } else {
                    right
                }
            }
            Numbers::Nvfp4 => 4,
            Numbers::Tf32 => 32,
        }
    }

    /// For codes with block scales: the bits of the left and the right operand's, and how many share a scale.
    pub const fn blocks(self) -> Option<([u32; 2], u32)> {
        match self {
            Numbers::Mx(bits) => Some((bits, 32)),
            Numbers::Nvfp4 => Some(([4, 4], 16)),
            _ => None,
        }
    }

    /// The native path of NVIDIA's instruction for them, if it is newer than Ampere.
    const fn path(self) -> Option<NativePath> {
        Some(match self {
            Numbers::Plain(E4m3) => NativePath::Fp8,
            Numbers::Mx([8, 8]) => NativePath::Mxfp8,
            Numbers::Mx([4, 4]) => NativePath::Mxfp4,
            Numbers::Mx(_) => NativePath::Fp8ByFp4,
            Numbers::Nvfp4 => NativePath::Nvfp4,
            _ => return None,
        })
    }
}

impl From<Elem> for Numbers {
    fn from(elem: Elem) -> Numbers {
        Numbers::Plain(elem)
    }
}

impl fmt::Display for Numbers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Numbers::Plain(elem) => f.write_str(elem.name()),
            Numbers::Mx([left, right]) if left == right => write!(f, "mxfp{left}"),
            Numbers::Mx([left, right]) => write!(f, "mxfp{left} by mxfp{right}"),
            Numbers::Nvfp4 => f.write_str("nvfp4"),
            Numbers::Tf32 => f.write_str("tf32"),
        }
    }
}

/// A family of matrix instructions: `acc[rows, n] += a[rows, depth] @ b[n, depth]ᵀ` with `f32` sums, or `i32` for integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Mma {
    pub operand: Numbers,
    /// The warps that issue one instruction together.
    pub warps: u32,
    pub rows: u32,
    /// `n` is a multiple of `column_step`, up to `max_columns`.
    pub column_step: u32,
    pub max_columns: u32,
    /// From 32 on, `n` is a multiple of this.
    pub wide_step: u32,
    /// A dot's depth must be a multiple of this.
    pub depth: u32,
    /// Whether an operand can come from a buffer that holds it transposed, and `a` from registers.
    pub flexible: bool,
    /// Whether the instruction's own sums keep fewer bits than `f32`. Each dot is then summed from zero, and added to
    /// its accumulator by ordinary arithmetic.
    pub short_sums: bool,
    /// Whether its sums, and any operand that is not in shared memory, are in tensor memory. One thread then issues the instructions
    /// of all the warps, and `n` may span several groups of them.
    pub uses_tensor_memory: bool,
    /// The native path that it belongs to.
    pub path: Option<NativePath>,
    /// The digits of the accumulator's rows, and of one step of its columns.
    #[serde(skip)]
    pub accumulator: [&'static [Digit]; 2],
    /// `None` where the instruction reads shared memory itself, and takes `a` in its accumulator's layout.
    #[serde(skip)]
    pub fragments: Option<Fragments>,
}

/// How the lanes of a warp hold the two operands of one instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Fragments {
    /// The digits of the rows of `a` and of `b`.
    pub rows: [&'static [Digit]; 2],
    /// The lanes that share a row's depth.
    pub sharers: Digit,
    /// The words of a row of the wider operand that each of them gives. Where the depth runs out, the rest are zero.
    pub words: u32,
    /// The bits of neighbours that a lane gets from one read of shared memory.
    pub run_bits: u32,
    /// The digits of the rows of block scales, where a lane gives all those of one row. Otherwise they are the operands'.
    pub scale_rows: Option<[&'static [Digit]; 2]>,
}

impl Mma {
    /// Whether it runs on while its warps go on, and reads shared memory itself, as `wgmma` does.
    pub fn is_async(&self) -> bool {
        self.fragments.is_none()
    }

    /// The layout of a `[rows, columns]` accumulator shared by `groups` groups of warps down and across. Each
    /// group takes every `groups[0]`-th strip of rows, and one run of columns.
    pub fn layout(&self, shape: [u32; 2], groups: [u32; 2]) -> Layout {
        Layout::new([0, 1].map(|axis| self.repeated(self.accumulator[axis], axis, shape[axis], groups)).to_vec())
    }

    /// The digits of an axis of such an accumulator, or of the operand along it, given those of one instruction.
    pub(crate) fn repeated(&self, own: &[Digit], axis: usize, size: u32, groups: [u32; 2]) -> Vec<Digit> {
        let registers = Digit::register(size / [self.rows, self.column_step][axis] / groups[axis]);
        match axis {
            0 => [own, &[Digit::warp(groups[0], self.warps), registers]].concat(),
            _ => [own, &[registers, Digit::warp(groups[1], self.warps * groups[0])]].concat(),
        }
    }
}

const NVIDIA_ROWS: &[Digit] = &[Digit::lane(8, 4), Digit::register(2)];
const NVIDIA_COLUMNS: &[Digit] = &[Digit::register(2), Digit::lane(4, 1)];

pub const HOPPER: &[Mma] = &[
    wgmma(Bf16),
    wgmma(F16),
    wgmma(E4m3),
    Mma { short_sums: false, wide_step: 16, ..wgmma(I8) },
    Mma { operand: Numbers::Tf32, short_sums: false, ..wgmma(F32) },
];

const fn wgmma(operand: Elem) -> Mma {
    const ROWS: &[Digit] = &[Digit::lane(8, 4), Digit::register(2), Digit::warp(4, 1)];
    let wide = operand.bytes() == 2;
    Mma {
        warps: 4,
        rows: 64,
        max_columns: 256,
        short_sums: !wide,
        accumulator: [ROWS, NVIDIA_COLUMNS],
        fragments: None,
        ..mma_sync(operand)
    }
}

pub const AMPERE: &[Mma] =
    &[mma_sync(Bf16), mma_sync(F16), mma_sync(I8), Mma { operand: Numbers::Tf32, ..mma_sync(F32) }];

const fn mma_sync(operand: Elem) -> Mma {
    const COLUMN_LANES: &[Digit] = &[Digit::lane(8, 4)];
    let rows = [NVIDIA_ROWS, COLUMN_LANES];
    Mma {
        operand: Numbers::Plain(operand),
        warps: 1,
        rows: 16,
        column_step: 8,
        max_columns: 8,
        wide_step: 8,
        depth: 32 / operand.bytes(),
        flexible: operand.bytes() == 2,
        short_sums: false,
        uses_tensor_memory: false,
        path: None,
        accumulator: [NVIDIA_ROWS, NVIDIA_COLUMNS],
        fragments: Some(Fragments { rows, sharers: Digit::lane(4, 1), words: 2, run_bits: 32, scale_rows: None }),
    }
}

/// Ada's FP8 instruction keeps as few bits as Hopper's.
pub const ADA: &[Mma] =
    &[AMPERE[0], AMPERE[1], AMPERE[2], AMPERE[3], Mma { short_sums: true, ..narrow_sync(Numbers::Plain(E4m3)) }];

pub const BLOCK_SCALED_SYNC: &[Mma] = &[
    AMPERE[0],
    AMPERE[1],
    AMPERE[2],
    AMPERE[3],
    narrow_sync(Numbers::Plain(E4m3)),
    narrow_sync(Numbers::Mx([8, 8])),
    narrow_sync(Numbers::Mx([4, 4])),
    narrow_sync(Numbers::Mx([8, 4])),
    narrow_sync(Numbers::Mx([4, 8])),
    narrow_sync(Numbers::Nvfp4),
];

/// Beside FP8, a lane takes eight neighbours of a block, so that its FP4 codes are one word.
const fn narrow_sync(operand: Numbers) -> Mma {
    const SCALE_ROWS: [&[Digit]; 2] = [&[Digit::lane(8, 4), Digit::lane(2, 1)], &[Digit::lane(8, 4)]];
    let (plain, run_bits) = (mma_sync(E4m3), if matches!(operand, Numbers::Mx([8, 4] | [4, 8])) { 64 } else { 32 });
    let fragments =
        Fragments { run_bits, scale_rows: Some(SCALE_ROWS), ..plain.fragments.expect("`mma.sync` has fragments") };
    Mma { operand, depth: 256 / operand.bits(), path: operand.path(), fragments: Some(fragments), ..plain }
}

/// With 64 rows an instruction takes as long as with 128, and uses half of each warp's lanes of tensor memory.
pub const TCGEN05: &[Mma] = &[
    tcgen05(Numbers::Plain(Bf16), 128),
    tcgen05(Numbers::Plain(Bf16), 64),
    tcgen05(Numbers::Plain(F16), 128),
    tcgen05(Numbers::Plain(F16), 64),
    tcgen05(Numbers::Plain(E4m3), 128),
    tcgen05(Numbers::Plain(E4m3), 64),
    tcgen05(Numbers::Plain(I8), 128),
    Mma { wide_step: 16, ..tcgen05(Numbers::Plain(I8), 64) },
    tcgen05(Numbers::Tf32, 128),
    tcgen05(Numbers::Tf32, 64),
    tcgen05(Numbers::Mx([8, 8]), 128),
    tcgen05(Numbers::Mx([4, 4]), 128),
    tcgen05(Numbers::Nvfp4, 128),
];

/// Its sums are described as `tcgen05.ld` gives them in the shape `16x256b`, which is that of `mma.sync`'s.
const fn tcgen05(operand: Numbers, rows: u32) -> Mma {
    const ROWS: &[Digit] = &[Digit::lane(8, 4), Digit::register(4), Digit::warp(4, 1)];
    let narrow = wgmma(Bf16);
    Mma {
        operand,
        rows,
        wide_step: rows / 8,
        depth: 256 / operand.bits(),
        flexible: operand.bits() == 16,
        uses_tensor_memory: true,
        path: operand.path(),
        accumulator: if rows == 128 { [ROWS, NVIDIA_COLUMNS] } else { narrow.accumulator },
        ..narrow
    }
}

const SIXTEEN_LANES: &[Digit] = &[Digit::lane(16, 1)];

pub const CDNA2: &[Mma] = &[mfma(Bf16, 2), mfma(F16, 2), mfma(I8, 1)];
pub const CDNA3: &[Mma] =
    &[mfma(Bf16, 2), mfma(F16, 2), mfma(E4m3Fnuz, 2), mfma(I8, 2), large(mfma(Bf16, 2)), large(mfma(F16, 2))];
pub const CDNA4: &[Mma] = &[
    transposing(mfma(Bf16, 4)),
    transposing(mfma(F16, 4)),
    mfma(E4m3, 8),
    block_scaled([4, 4], mfma(E4m3, 4)),
    block_scaled([8, 8], mfma(E4m3, 8)),
    block_scaled([8, 4], mfma(E4m3, 8)),
    block_scaled([4, 8], mfma(E4m3, 8)),
    mfma(I8, 4),
    transposing(large(mfma(Bf16, 4))),
    transposing(large(mfma(F16, 4))),
];

/// For a chip whose reads of shared memory can transpose 16-bit numbers.
const fn transposing(mma: Mma) -> Mma {
    Mma { flexible: true, ..mma }
}

const fn block_scaled(bits: [u32; 2], mma: Mma) -> Mma {
    Mma { operand: Numbers::Mx(bits), depth: 128, ..mma }
}

/// The 32×32 form of an MFMA. It takes half as many instructions, and only two lanes share a row of its sums.
const fn large(mma: Mma) -> Mma {
    const LANES: &[Digit] = &[Digit::lane(32, 1)];
    const COLUMNS: &[Digit] = &[Digit::register(4), Digit::lane(2, 32), Digit::register(4)];
    let fragments =
        Fragments { rows: [LANES; 2], sharers: Digit::lane(2, 32), ..mma.fragments.expect("an MFMA has fragments") };
    Mma { rows: 32, column_step: 32, max_columns: 32, accumulator: [LANES, COLUMNS], fragments: Some(fragments), ..mma }
}

/// The 16×16 forms, which need half the registers of the 32×32 ones for a row of operands, and less power.
const fn mfma(operand: Elem, words: u32) -> Mma {
    const COLUMNS: &[Digit] = &[Digit::register(4), Digit::lane(4, 16)];
    square(
        operand,
        COLUMNS,
        Fragments { rows: [SIXTEEN_LANES; 2], sharers: Digit::lane(4, 16), words, run_bits: 128, scale_rows: None },
    )
}

pub const RDNA3: &[Mma] = &[repeating_wmma(Bf16), repeating_wmma(F16), repeating_wmma(I8)];

/// Both halves of a warp hold the same operands, and they take the instruction's results in turn. The order of the
/// rows of `b` makes runs of four of that.
const fn repeating_wmma(operand: Elem) -> Mma {
    const COLUMNS: &[Digit] = &[Digit::register(4), Digit::lane(2, 16), Digit::register(2)];
    const ROWS: &[Digit] = &[Digit::lane(4, 2), Digit::lane(2, 1), Digit::lane(2, 8)];
    let rows = [SIXTEEN_LANES, ROWS];
    square(
        operand,
        COLUMNS,
        Fragments { rows, sharers: Digit::lane(1, 16), words: 4 * operand.bytes(), run_bits: 128, scale_rows: None },
    )
}

pub const RDNA4: &[Mma] = &[wmma(Bf16, 4), wmma(F16, 4), wmma(E4m3, 2), wmma(I8, 2)];
pub const GFX1250: &[Mma] = &[
    transposing(wmma(Bf16, 8)),
    transposing(wmma(F16, 8)),
    wmma(E4m3, 8),
    wmma(I8, 8),
    block_scaled([4, 4], wmma(E4m3, 8)),
    block_scaled([8, 8], wmma(E4m3, 16)),
    block_scaled([8, 4], wmma(E4m3, 16)),
    block_scaled([4, 8], wmma(E4m3, 16)),
];

const fn wmma(operand: Elem, words: u32) -> Mma {
    const COLUMNS: &[Digit] = &[Digit::register(8), Digit::lane(2, 16)];
    square(
        operand,
        COLUMNS,
        Fragments { rows: [SIXTEEN_LANES; 2], sharers: Digit::lane(2, 16), words, run_bits: 128, scale_rows: None },
    )
}

const fn square(operand: Elem, columns: &'static [Digit], fragments: Fragments) -> Mma {
    Mma {
        column_step: 16,
        max_columns: 16,
        depth: 16,
        flexible: false,
        accumulator: [SIXTEEN_LANES, columns],
        fragments: Some(fragments),
        ..mma_sync(operand)
    }
}
