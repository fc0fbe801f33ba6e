//! Which matrix instruction a dot gets, and how the computing warps share it.

use crate::context::Context;
use crate::lower::split_roles::GROUP_WARPS;
use crate::{Fragments, Gpu, Mma, Numbers};
use std::ops::Deref;
use tilewright_ir::{Digit, Elem, Kernel, Layout, MmaPlan, Op, Value};

/// What a matrix instruction needs beside its accumulator.
const INSTRUCTION_REGISTERS: u32 = 32;

/// A plan with the instruction that it names.
#[derive(Clone, Debug)]
pub struct Tiling {
    pub mma: &'static Mma,
    pub plan: MmaPlan,
}

impl Deref for Tiling {
    type Target = MmaPlan;

    fn deref(&self) -> &MmaPlan {
        &self.plan
    }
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

impl Context<'_> {
    /// The instruction that applies scales itself, if it can be had, and else that for `elem`.
    pub fn best_tiling(&self, elem: Elem, both_coded: bool, shape: &[u32], depth: u32) -> Result<Tiling, String> {
        let tiling = |numbers| self.tiling(numbers, [shape[0], shape[1]], depth);
        both_coded.then(|| tiling(Numbers::Mxfp4).ok()).flatten().map_or_else(|| tiling(elem.into()), Ok)
    }

    /// The tiling of `[m, depth] @ [depth, n]`, or why there is none.
    pub fn tiling(&self, operand: Numbers, [m, n]: [u32; 2], depth: u32) -> Result<Tiling, String> {
        let found = self.gpu.mma.iter().zip(0..).find(|(mma, _)| mma.operand == operand);
        let (mma, instruction) = found.ok_or_else(|| format!("there is no matrix instruction for {operand}"))?;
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
        let (columns, lag) = (shape[1] / groups[1], self.schedule.lag == 1);
        // The most that cut a group's columns evenly.
        let up_to = |most: u32| {
            let widths = (mma.column_step..=most.min(widest)).step_by(mma.column_step as usize);
            widths.filter(|&width| columns.is_multiple_of(width)).max().unwrap_or(mma.column_step)
        };
        // Past 192, a whole row of products would not fit beside its sums, and with `lag` there are two strips at a time.
        let strip_columns = up_to(match (lag, columns.is_multiple_of(64)) {
            (false, _) => 192,
            (true, true) => 64,
            (true, false) => 96,
        });
        let (instruction_columns, keeps_rows) = (up_to(mma.max_columns), lag && strip_columns < columns);
        let plan = MmaPlan { instruction, swap, shape, depth, groups, instruction_columns, strip_columns, keeps_rows };
        Ok(Tiling { mma, plan })
    }
}

impl Tiling {
    /// `gpu` is the target as the kernel's schedule [uses it](Gpu::under).
    pub fn of(gpu: &Gpu, plan: MmaPlan) -> Tiling {
        Tiling { mma: &gpu.mma[plan.instruction as usize], plan }
    }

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
}
