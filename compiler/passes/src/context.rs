//! What every GPU pass is given: the target and the schedule, checked against each other.

use crate::split_roles::GROUP_WARPS;
use crate::{Gpu, Mma, Refusal, Schedule};
use tilewright_ir::{Elem, Layout};

/// What a matrix instruction needs beside its accumulator.
const INSTRUCTION_REGISTERS: u32 = 32;

#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub gpu: &'a Gpu,
    pub schedule: &'a Schedule,
}

/// How the computing warps share one dot.
#[derive(Clone, Debug)]
pub struct Tiling {
    pub mma: &'static Mma,
    /// Whether the instruction's rows are the dot's columns.
    pub swap: bool,
    /// The accumulator's rows and columns, as the instruction sees them.
    pub shape: [u32; 2],
    /// The groups of warps down and across that.
    pub groups: [u32; 2],
    /// The most columns that one instruction may have.
    widest: u32,
    lag: bool,
}

impl<'a> Context<'a> {
    pub const MAX_STAGES: u32 = 32;

    pub fn new(gpu: &'a Gpu, schedule: &'a Schedule) -> Result<Context<'a>, Refusal> {
        let limits = [
            ("warps", schedule.warps, 1..=gpu.max_warps),
            ("stages", schedule.stages, 1..=Context::MAX_STAGES),
            ("lag", schedule.lag, 0..=1),
            ("cluster", schedule.cluster, 1..=gpu.max_cluster),
            ("split", schedule.split, 1..=gpu.max_cluster),
            ("prefetch", schedule.prefetch, 0..=Context::MAX_STAGES),
            ("stream", schedule.stream, 0..=1),
            ("queue", schedule.queue, 0..=1),
            ("band", schedule.band, 1..=1024),
            ("swap", schedule.swap, 0..=1),
            ("resident", schedule.resident, 1..=4),
        ];
        match limits.into_iter().find(|(_, value, range)| !range.contains(value)) {
            Some((name, value, range)) => {
                Err(Refusal::new(format!("`{name}` is {value}, but must be from {} to {}", range.start(), range.end())))
            }
            None => Ok(Context { gpu, schedule }),
        }
    }

    /// The matrix instruction for `[m, k] @ [k, n]`, or why there is none.
    pub fn tiling(&self, operand: Elem, [m, n]: [u32; 2], k: u32) -> Result<Tiling, String> {
        let mma = self.gpu.mma.iter().find(|mma| mma.operand == operand);
        let mma = mma.ok_or_else(|| format!("there is no matrix instruction for {operand}"))?;
        let (warps, swap) = (self.schedule.warps, self.schedule.swap == 1);
        let (shape, names) = if swap { ([n, m], ["columns", "rows"]) } else { ([m, n], ["rows", "columns"]) };
        let needs = |what: &str, size: u32, step: u32| match size % step {
            0 => Ok(()),
            _ => Err(format!("the matrix instruction needs {what} in multiples of {step}, not {size}")),
        };
        needs("`warps`", warps, mma.warps)?;
        needs(names[0], shape[0], mma.rows)?;
        needs("a depth", k, mma.depth)?;
        // Splitting the rows is better: the groups then share the wider operand, and each row has one owner.
        let all = warps / mma.warps;
        let down = (1..=all).rfind(|&down| all.is_multiple_of(down) && (shape[0] / mma.rows).is_multiple_of(down));
        let groups = down.map_or([1, all], |down| [down, all / down]);
        needs(names[1], shape[1], mma.column_step * groups[1])?;
        // The assembler wants one instruction to fit the registers that a thread starts with, whatever it gains later.
        let room = self.starting_registers(warps + GROUP_WARPS).saturating_sub(INSTRUCTION_REGISTERS);
        let widest = (room * mma.warps * self.gpu.lanes / mma.rows).min(mma.max_columns);
        Ok(Tiling { mma, swap, shape, groups, widest, lag: self.schedule.lag == 1 })
    }

    /// Each thread's even share of the registers, in a block of `warps`.
    pub fn starting_registers(&self, warps: u32) -> u32 {
        let threads = self.schedule.resident * warps.next_multiple_of(GROUP_WARPS) * self.gpu.lanes;
        (self.gpu.processor_registers / threads / 8 * 8).min(self.gpu.thread_registers)
    }

    /// The layout of a tile that nothing else decides. It depends on the shape alone, so that tiles which meet
    /// agree without a conversion.
    pub fn default_layout(&self, shape: &[u32], warps: u32) -> Layout {
        let each = shape.iter().product::<u32>().div_ceil(warps * self.gpu.lanes);
        Layout::coalesced(shape, each.next_power_of_two().min(8), self.gpu.lanes, warps)
    }
}

impl Tiling {
    pub fn accumulator(&self) -> Layout {
        let layout = self.mma.layout(self.shape, self.groups);
        if self.swap { layout.transposed(&[1, 0]) } else { layout }
    }

    /// The layout of the `[rows, depth]` operand that may come from registers.
    pub fn register_operand(&self, depth: u32) -> Layout {
        self.mma.layout([self.shape[0], depth], [self.groups[0], 1])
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
