//! Which matrix instruction a dot gets, and how the computing warps share it.

use crate::context::Context;
use crate::split_roles::GROUP_WARPS;
use crate::{Fragments, Mma, Numbers};
use tilewright_ir::{Digit, Elem, Kernel, Layout, Op, Operand, Value};

/// What a matrix instruction needs beside its accumulator.
const INSTRUCTION_REGISTERS: u32 = 32;

#[derive(Clone, Debug)]
pub struct Tiling {
    pub mma: &'static Mma,
    /// Whether the instruction's rows are the dot's columns.
    pub swap: bool,
    /// The accumulator's rows and columns, as the instruction sees them, with any padding.
    pub shape: [u32; 2],
    pub depth: u32,
    /// The groups of warps down and across that.
    pub groups: [u32; 2],
    /// The most columns that one instruction may have.
    widest: u32,
    lag: bool,
}

/// Whether a tile is MXFP4 decoded.
fn is_mxfp4(kernel: &Kernel, tile: Value) -> bool {
    let Some(&Op::Dequantize { codes, scales }) = kernel.op_of(tile) else { return false };
    [codes, scales].iter().all(|&part| kernel.ty(part).elem == Elem::U8)
        && kernel.ty(tile).elements() == 32 * kernel.ty(scales).elements()
}

/// Whether both operands of a `Dot` are that, with their scales along its depth.
pub fn is_mxfp4_dot(kernel: &Kernel, [a, b]: [Value; 2]) -> bool {
    is_mxfp4(kernel, a) && matches!(kernel.op_of(b), Some(&Op::Transpose { value, .. }) if is_mxfp4(kernel, value))
}

/// The tiling of a `Dot`, or why it has none.
pub fn dot_tiling(kernel: &Kernel, cx: Context, [a, b]: [Value; 2], acc: Value) -> Result<Tiling, String> {
    cx.best_tiling(kernel.ty(a).elem, is_mxfp4_dot(kernel, [a, b]), &kernel.ty(acc).shape, kernel.ty(a).shape[1])
}

/// The tiling of an `Mma` or a `ScaledMma`.
pub fn mma_tiling(kernel: &Kernel, cx: Context, operands: [&Operand; 2], acc: Value) -> Tiling {
    let (elem, depth) = match *operands[0] {
        Operand::Registers(value) => (kernel.ty(value).elem, kernel.ty(value).shape[1]),
        Operand::Shared { slot, transposed } => {
            let buffer = &kernel.buffers[slot.buffer];
            (buffer.elem, if transposed { buffer.rows } else { buffer.columns })
        }
    };
    let is_coded = |operand: &Operand| matches!(*operand, Operand::Registers(tile) if is_mxfp4(kernel, tile));
    let tiling = cx.best_tiling(elem, operands.into_iter().all(is_coded), &kernel.ty(acc).shape, depth);
    tiling.expect("only a dot that has a tiling becomes an `Mma`")
}

impl Context<'_> {
    /// The instruction that applies scales itself, if it can be had, and else that for `elem`.
    pub fn best_tiling(&self, elem: Elem, both_coded: bool, shape: &[u32], depth: u32) -> Result<Tiling, String> {
        let tiling = |numbers| self.tiling(numbers, [shape[0], shape[1]], depth);
        both_coded.then(|| tiling(Numbers::Mxfp4).ok()).flatten().map_or_else(|| tiling(elem.into()), Ok)
    }

    /// The tiling of `[m, depth] @ [depth, n]`, or why there is none.
    pub fn tiling(&self, operand: Numbers, [m, n]: [u32; 2], depth: u32) -> Result<Tiling, String> {
        let mma = self.gpu.instruction(operand);
        let mma = mma.ok_or_else(|| format!("there is no matrix instruction for {operand}"))?;
        let (warps, across, swap) = (self.schedule.warps, self.schedule.across, self.schedule.swap == 1);
        let (mut shape, names) = if swap { ([n, m], ["columns", "rows"]) } else { ([m, n], ["rows", "columns"]) };
        let needs = |what: &str, size: u32, step: u32| match size % step {
            0 => Ok(()),
            _ => Err(format!("the matrix instruction needs {what} in multiples of {step}, not {size}")),
        };
        needs("`warps`", warps, mma.warps * across)?;
        // Fragments in registers can be padding.
        let padded = |size: u32, step| if mma.fragments.is_some() { size.next_multiple_of(step) } else { size };
        shape[0] = padded(shape[0], mma.rows);
        needs(names[0], shape[0], mma.rows)?;
        needs("a depth", depth, mma.depth)?;
        // Unless `across` says otherwise, splitting the rows is better: each row then has one owner.
        let (all, strips) = (warps / mma.warps, shape[0] / mma.rows);
        let down = (1..=all).rfind(|&down| (all / across).is_multiple_of(down) && strips.is_multiple_of(down));
        let groups = down.map_or([1, all], |down| [down, all / down]);
        shape[1] = padded(shape[1], mma.column_step * groups[1]);
        needs(names[1], shape[1], mma.column_step * groups[1])?;
        // The assembler wants one instruction to fit the registers that a thread starts with, whatever it gains later.
        let room = self.starting_registers(warps + GROUP_WARPS).saturating_sub(INSTRUCTION_REGISTERS);
        let widest = (room * mma.warps * self.gpu.lanes / mma.rows).min(mma.max_columns);
        Ok(Tiling { mma, swap, shape, depth, groups, widest, lag: self.schedule.lag == 1 })
    }
}

impl Tiling {
    pub fn accumulator(&self) -> Layout {
        let layout = self.mma.layout(self.shape, self.groups);
        if self.swap { layout.transposed(&[1, 0]) } else { layout }
    }

    /// The layout in registers of the `[rows, depth]` operand along the instruction's rows (side 0) or columns (1). With
    /// `like_sums`, the depth is shared out as an accumulator's columns are, so that one can be the operand as it lies.
    pub fn operand(&self, side: usize, like_sums: bool) -> Layout {
        let Some(Fragments { rows, sharers, run_bits, .. }) = self.mma.fragments else {
            return self.mma.layout([self.shape[0], self.depth], [self.groups[0], 1]);
        };
        let widest = if like_sums { self.mma.accumulator[1][0].size } else { run_bits / self.mma.operand.bits() };
        let each = self.depth / sharers.size;
        let run = widest.min(1 << each.trailing_zeros());
        let rows = self.mma.repeated(rows[side], side, self.shape[side], self.groups);
        Layout::new(vec![rows, vec![Digit::register(run), sharers, Digit::register(each / run)]])
    }

    /// The columns of one group.
    pub fn group_columns(&self) -> u32 {
        self.shape[1] / self.groups[1]
    }

    /// The columns of one instruction: the most that cut a group's evenly.
    pub fn instruction_columns(&self) -> u32 {
        self.columns_up_to(self.mma.max_columns)
    }

    /// The columns of one strip of a `ScaledMma`. Past 192, a whole row of products would not fit beside its sums,
    /// and with `lag` there are two strips at a time.
    pub fn strip_columns(&self) -> u32 {
        self.columns_up_to(if !self.lag {
            192
        } else if self.group_columns().is_multiple_of(64) {
            64
        } else {
            96
        })
    }

    /// Whether a `ScaledMma` reads its rows into registers, for several narrow strips to share.
    pub fn keeps_rows(&self) -> bool {
        self.lag && self.strip_columns() < self.group_columns()
    }

    fn columns_up_to(&self, most: u32) -> u32 {
        let widths = (self.mma.column_step..=most.min(self.widest)).step_by(self.mma.column_step as usize);
        widths.filter(|&width| self.group_columns().is_multiple_of(width)).max().unwrap_or(self.mma.column_step)
    }
}
