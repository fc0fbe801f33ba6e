//! Which matrix instruction a dot gets, and how the computing warps share it.

use crate::analysis::alignment::COPY_BYTES;
use crate::context::{Context, GROUP_WARPS};
use crate::{Fragments, Gpu, Mma, Numbers};
use std::ops::Deref;
use tilewright_ir::{Digit, Elem, Layout, MmaPlan};

/// The block scales in a word of tensor memory.
const SCALES_IN_WORD: u32 = 4;
/// What a matrix instruction needs beside its accumulator.
const INSTRUCTION_REGISTERS: u32 = 32;
/// With a shorter K and at most so many products, plain multiply-adds are as fast as padded matrix instructions.
pub const LEAST_PADDED_DEPTH: u32 = 8;
const FEW_PRODUCTS: u64 = 1 << 14;
/// The most elements of an operand in a thread. Where two lanes hold the same ones, that is the limit of any tile.
const MOST_HELD: u64 = 512;
/// The longest K that is not cut into parts. It leaves attention's widest heads alone.
pub const LONGEST_WHOLE_DEPTH: u32 = 640;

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

/// Why no matrix instruction fits a dot.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Misfit {
    #[error("there is no matrix instruction for {0}")]
    Type(Numbers),
    #[error("the matrix instruction needs {what} in multiples of {step}, not {size}")]
    Size { what: &'static str, step: u32, size: u32 },
    #[error("a warp cannot hold its part of an operand with a K of {0}")]
    Depth(u32),
    #[error("the block-scaled instruction takes at most {0} columns")]
    Wide(u32),
}

impl Context<'_> {
    /// The tiling of `[m, depth] @ [depth, n]`. A dot that `is_scaled` is taken in strips where instructions are asynchronous.
    pub fn tiling(&self, operand: Numbers, shape: [u32; 2], depth: u32, is_scaled: bool) -> Result<Tiling, Misfit> {
        // Of the forms in tensor memory, the largest that gives each group of warps rows of its own is best.
        let forms =
            self.gpu.forms(operand).enumerate().take_while(|(place, (_, mma))| *place == 0 || mma.uses_tensor_memory);
        let tilings = forms.map(|(_, (instruction, _))| self.tiling_with(instruction, shape, depth, is_scaled));
        let groups_across = |it: &Result<Tiling, Misfit>| it.as_ref().map_or(u32::MAX, |tiling| tiling.groups[1]);
        tilings.min_by_key(groups_across).unwrap_or(Err(Misfit::Type(operand)))
    }

    /// The same with an instruction of the target's table.
    pub fn tiling_with(
        &self,
        instruction: u32,
        [m, n]: [u32; 2],
        depth: u32,
        is_scaled: bool,
    ) -> Result<Tiling, Misfit> {
        let mma = &self.gpu.mma[instruction as usize];
        let (warps, across, swap) = (self.schedule.warps, self.schedule.across, self.schedule.swap == 1);
        let (mut shape, names) = if swap { ([n, m], ["columns", "rows"]) } else { ([m, n], ["rows", "columns"]) };
        let needs =
            |what, size: u32, step| size.is_multiple_of(step).then_some(()).ok_or(Misfit::Size { what, step, size });
        needs("`warps`", warps, mma.warps * across)?;
        // Fragments in registers can be padding.
        let padded = |size: u32, step| if mma.is_async() { size } else { size.next_multiple_of(step) };
        shape[0] = padded(shape[0], mma.rows);
        needs(names[0], shape[0], mma.rows)?;
        let is_worth_padding = depth >= LEAST_PADDED_DEPTH || u64::from(m) * u64::from(n * depth) > FEW_PRODUCTS;
        let depth = if is_worth_padding && mma.operand.blocks().is_none() { padded(depth, mma.depth) } else { depth };
        needs("a depth", depth, mma.depth)?;
        // Unless `across` says otherwise, splitting the rows is better: each row then has one owner.
        let (all, strips) = (warps / mma.warps, shape[0] / mma.rows);
        // Rows that are padded anyway are padded until the warps share them evenly.
        let is_padded = shape[0] != if swap { n } else { m };
        let divides = |down| if is_padded { down <= strips.next_power_of_two() } else { strips.is_multiple_of(down) };
        let down = (1..=all).rfind(|&down| (all / across).is_multiple_of(down) && divides(down)).unwrap_or(1);
        let groups = [down, all / down];
        shape[0] = shape[0].next_multiple_of(mma.rows * down);
        shape[1] = padded(shape[1], mma.column_step * groups[1]);
        needs(names[1], shape[1], mma.column_step * groups[1])?;
        let plan = |columns| MmaPlan {
            instruction,
            swap,
            shape,
            depth,
            groups,
            rows: mma.rows,
            columns,
            run: None,
            is_paired: false,
        };
        if mma.uses_tensor_memory {
            needs(names[1], shape[1], mma.wide_step)?;
            let mut widths = (1..=mma.max_columns / mma.wide_step).rev().map(|steps| steps * mma.wide_step);
            let columns = widths.find(|&width| shape[1].is_multiple_of(width)).unwrap_or(mma.wide_step);
            if let Some((_, block)) = mma.operand.blocks() {
                needs("a depth", depth, SCALES_IN_WORD * block)?;
                (columns == shape[1]).then_some(()).ok_or(Misfit::Wide(mma.max_columns))?;
            }
            return Ok(Tiling { mma, plan: plan(columns) });
        }
        // Each warp holds all of K, so a long one that could not be cut into parts is better off without padding.
        let held = u64::from((shape[0] / groups[0]).max(shape[1] / groups[1])) * u64::from(depth);
        if !mma.is_async() && depth > LONGEST_WHOLE_DEPTH && held > MOST_HELD * u64::from(self.gpu.lanes) {
            return Err(Misfit::Depth(depth));
        }
        // The assembler wants one instruction to fit the registers that a thread starts with, whatever it gains later.
        let room = self.starting_registers(warps + GROUP_WARPS).saturating_sub(INSTRUCTION_REGISTERS);
        let (own, widest) = (shape[1] / groups[1], (room * mma.warps * self.gpu.lanes / mma.rows).min(mma.max_columns));
        // Past 192, a whole row of products would not fit beside its sums, and with `lag` there are two strips at a time.
        let most = match (is_scaled || mma.short_sums, self.schedule.lag, own.is_multiple_of(64)) {
            (false, ..) => widest,
            (true, 0, _) => widest.min(192),
            (true, _, true) => widest.min(64),
            (true, _, false) => widest.min(96),
        };
        let widths = (1..=most.min(own) / mma.column_step).rev().map(|steps| steps * mma.column_step);
        let columns = widths
            .filter(|&width| width <= 32 || width.is_multiple_of(mma.wide_step))
            .find(|&width| own.is_multiple_of(width))
            .unwrap_or(mma.column_step);
        Ok(Tiling { mma, plan: plan(columns) })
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

    /// The registers of a thread's part of a tile of `f32`s with that many rows and columns in each warp or warpgroup.
    pub fn registers(&self, [rows, columns]: [u32; 2], gpu: &Gpu) -> u32 {
        rows * columns / (self.mma.warps * gpu.lanes)
    }

    /// The layout of one strip's products.
    pub fn strip(&self) -> Layout {
        self.mma.layout([self.band_rows(), self.columns * self.groups[1]], self.groups)
    }

    /// The layout of one band of the operand along the instruction's rows, in words that are dealt to four lanes.
    pub fn band(&self, elem: Elem) -> Layout {
        let each = 4 / elem.bytes();
        let words = vec![Digit::register(each), Digit::lane(4, 1), Digit::register(self.depth / each / 4)];
        Layout::new(vec![self.strip().digits(0).to_vec(), words])
    }

    /// The layout in registers of the `[rows, depth]` operand along the instruction's rows (side 0) or columns (1). With
    /// `like_sums`, the depth is shared out as an accumulator's columns are, so that one can be the operand as it lies.
    pub fn operand(&self, side: usize, like_sums: bool) -> Layout {
        let Some(Fragments { rows, sharers, run_bits, .. }) = self.mma.fragments else {
            return self.mma.layout([self.shape[0], self.depth], [self.groups[0], self.groups_along_depth()]);
        };
        // A lane holds whole words.
        let bits = self.mma.operand.bits();
        let widest = if like_sums { self.mma.accumulator[1][0].size.max(32 / bits) } else { u32::MAX };
        let widest = widest.min(self.run.unwrap_or(run_bits / bits));
        let each = self.depth / sharers.size;
        let run = widest.min(1 << each.trailing_zeros());
        let rows = self.mma.repeated(rows[side], side, self.shape[side], self.groups);
        Layout::new(vec![rows, vec![Digit::register(run), sharers, Digit::register(each / run)]])
    }

    /// The groups of warps that share out the K of an operand in registers. They can where it goes to tensor memory.
    pub fn groups_along_depth(&self) -> u32 {
        let is_shared = self.mma.uses_tensor_memory && self.depth.is_multiple_of(self.mma.depth * self.groups[1]);
        if is_shared { self.groups[1] } else { 1 }
    }

    /// The layout of an operand's block scales on their way to tensor memory. Every warp holds them all, since each quarter of the lanes
    /// needs its own copy.
    pub fn held_scales(&self, side: usize, gpu: &Gpu) -> Layout {
        let (_, block) = self.mma.operand.blocks().expect("only block-scaled instructions take scales");
        let rows = vec![Digit::lane(gpu.lanes, 1), Digit::register(self.shape[side].div_ceil(gpu.lanes))];
        Layout::new(vec![rows, vec![Digit::register(self.depth / block)]])
    }

    /// Whether the instruction reads codes from shared memory.
    pub fn reads_codes(&self) -> bool {
        self.mma.is_async() && self.mma.operand.blocks().is_some()
    }

    /// The layouts of the codes and of the scales of an operand on that side of a block-scaled instruction. Its K cannot be
    /// permuted across blocks: lanes take runs of codes in turn. Where they are as many as its scales they take one each, and else all.
    pub fn codes_and_scales(&self, side: usize) -> [Layout; 2] {
        let (Some((bits, block)), Some(Fragments { rows, sharers, run_bits, scale_rows, .. })) =
            (self.mma.operand.blocks(), self.mma.fragments)
        else {
            unreachable!("only block-scaled instructions take codes")
        };
        let (bits, blocks) = (bits[self.operand_on(side)], self.depth / block);
        let run = if scale_rows.is_some() { run_bits / 8 * bits / self.mma.operand.bits() } else { COPY_BYTES };
        let codes = vec![Digit::register(run), sharers, Digit::register(self.depth * bits / 8 / run / sharers.size)];
        let scales = match scale_rows.is_none() && sharers.size == self.mma.depth / block {
            true => vec![sharers, Digit::register(blocks / sharers.size)],
            false => vec![Digit::register(blocks)],
        };
        [(rows, codes), (scale_rows.unwrap_or(rows), scales)].map(|(rows, depth)| {
            Layout::new(vec![self.mma.repeated(rows[side], side, self.shape[side], self.groups), depth])
        })
    }

    /// Whether half of K is whole instructions, with the operands' elements in the same lanes as for all of it.
    pub fn has_halves(&self) -> bool {
        let bits = |it: Fragments| it.sharers.size * it.run_bits.max(32 * it.words);
        self.mma.fragments.is_some_and(|it| (self.depth * self.mma.operand.bits()).is_multiple_of(2 * bits(it)))
    }

    /// The dot's operand, 0 for the left or 1 for the right, that lies along the instruction's rows (side 0) or columns (1).
    /// It also gives the side of an operand.
    pub fn operand_on(&self, side: usize) -> usize {
        side ^ usize::from(self.swap)
    }
}
