//! `Mma` as `wgmma` instructions, in inline PTX because MLIR's own operation cannot take an operand in registers.

use super::Nvidia;
use super::ptx::operand_list;
use crate::gpu::{PartitionEmitter, Registers, as_tile};
use crate::mlir::{Type, Value};
use std::collections::HashSet;
use tilewright_ir::{self as ir, BufferData, Elem, Kernel, MmaPlan, Op, Operand, Slot, Strip};
use tilewright_passes::Numbers;
use tilewright_passes::geometry::Tiling;

/// The bits of an address that are its offset in the block's own shared memory.
const SHARED_OFFSET: i64 = 0x3ffff;

/// The most columns of a buffer whose descriptors may be worked out before a loop.
const WIDEST_HOISTED: u32 = 256;

/// The fields of a matrix descriptor other than the address. The offsets, in 16-byte units, lead to the next panel
/// (used only for an MN-major operand) and to the next eight rows. `tcgen05` takes version 1 of the descriptor.
fn descriptor_fields(buffer: &BufferData, transposed: bool, version: u32) -> i64 {
    let next_panel = if transposed { buffer.panel_bytes() / 16 } else { 1 - version };
    let swizzle = 8 - buffer.swizzle.ilog2();
    (u64::from(next_panel) << 16
        | u64::from(buffer.alignment() / 16) << 32
        | u64::from(version) << 46
        | u64::from(swizzle) << 62)
        .cast_signed()
}

/// The type of an instruction's sums, and PTX's names for that and for its operands'.
pub fn types_of(numbers: Numbers) -> (Type, [String; 2]) {
    match numbers {
        Numbers::Plain(Elem::I8) => (Type::I32, ["s32".into(), "s8".into()]),
        _ => (Type::F32, ["f32".into(), numbers.to_string()]),
    }
}

/// PTX's names for a block-scaled instruction's kind and for its scales, and the bits that count in a word of those.
pub fn scaled_kind(numbers: Numbers) -> (&'static str, &'static str, i64) {
    match numbers {
        Numbers::Nvfp4 => ("kind::mxf4nvf4.block_scale.scale_vec::4X", "ue4m3", 0x7f7f_7f7f),
        Numbers::Mx([4, 4]) => ("kind::mxf4.block_scale.scale_vec::2X", "ue8m0", -1),
        _ => ("kind::mxf8f6f4.block_scale.scale_vec::1X", "ue8m0", -1),
    }
}

/// The indices of a strip's registers, in the order of the `wgmma` accumulator: for each eight columns, two of the
/// upper row and then two of the lower. They index a tile with `columns` columns in each warpgroup.
pub fn strip_registers(
    plan: &MmaPlan,
    Strip { band, column, .. }: Strip,
    columns: u32,
) -> impl Iterator<Item = usize> + use<> {
    let place = move |i| (2 * band + i / 2 % 2) * columns / 4 + column / 4 + i / 4 * 2 + i % 2;
    (0..plan.columns / 2).map(place).map(|place| place as usize)
}

/// The accumulators that a single-iteration loop initialises to zero. LLVM would clear such an accumulator between two
/// dots, and ptxas would then wait for the first dot.
pub fn zeros_of_single_steps(kernel: &Kernel) -> HashSet<ir::Value> {
    let carried = kernel.ops(kernel.body).filter_map(|op| match op {
        Op::For { count, init, body } if kernel.constant(*count) == Some(1.into()) => {
            Some(init.iter().zip(&kernel.regions[*body].params[1..]))
        }
        _ => None,
    });
    carried.flatten().filter(|(start, _)| kernel.is_zero(**start)).map(|(_, &param)| param).collect()
}

impl PartitionEmitter<'_, Nvidia> {
    /// Returns a function from `(row, k)` to the matrix descriptor of a shared operand there. Rows count from `origin`.
    pub fn descriptors(&self, slot: Slot, transposed: bool, origin: Value) -> impl Fn(u32, u32) -> Value {
        let (b, buffer) = (self.b, &self.kernel.buffers[slot.buffer]);
        // The origin is a whole number of panels, or of eight rows.
        let row_bytes = if transposed { buffer.panel_bytes() / buffer.panel_columns() } else { buffer.swizzle };
        let base = b.and_const(b.value("llvm.ptrtoint", &[self.shared], Type::I32, &[]), SHARED_OFFSET);
        let start = b.add(base, self.slot_offset(slot.buffer, slot.slot.map(|slot| self.scalar(slot))));
        let start = b.shr(b.add(start, b.mul_const(origin, row_bytes.into())), 4);
        // Those of a wider buffer would not fit in the uniform registers.
        let start = if buffer.columns > WIDEST_HOISTED { self.ptx().pin("", &[start])[0] } else { start };
        let fields = descriptor_fields(buffer, transposed, (self.gpu.tensor_columns > 0).into());
        move |row, depth| {
            let offset = if transposed { buffer.plain_offset(depth, row) } else { buffer.plain_offset(row, depth) };
            let low = b.add_const(start, i64::from(offset / 16) + (fields & 0xffff_ffff));
            b.bitcast(b.pack(&[low, b.int(Type::I32, fields >> 32)]), Type::I64)
        }
    }

    /// The words of an operand in registers, pinned so that they are written before the `wgmma.fence`.
    pub fn pinned_words(&self, operand: &Operand) -> Option<Registers> {
        let Operand::Registers(value) = *operand else { return None };
        Some(self.ptx().pin("", &self.b.words(&self.registers(value), Type::I32)))
    }

    /// Returns a function that issues the `wgmma`s for one strip. It takes the strip, its accumulator registers,
    /// whether to add to them, and the words of the A operand if that is in registers.
    pub fn issuer<'s>(
        &'s self,
        operands: [&Operand; 2],
        tiling: &'s Tiling,
    ) -> impl Fn(Strip, Option<Registers>, bool, Option<&[Value]>) -> Registers + 's {
        let (b, mma, depth) = (self.b, tiling.mma, tiling.depth);
        let [row_side, column_side] = [0, 1].map(|side| operands[tiling.operand_on(side)]);
        let Operand::Shared { slot, transposed: columns_transposed } = *column_side else {
            unreachable!("the plan puts this operand in shared memory")
        };
        let group = b.div(self.warp, self.int(mma.warps));
        let down = b.mul_const(b.rem(group, self.int(tiling.groups[0])), mma.rows.into());
        let across = b.mul_const(b.div(group, self.int(tiling.groups[0])), tiling.group_columns().into());
        let columns_at = self.descriptors(slot, columns_transposed, across);
        let (rows_at, rows_transposed) = match *row_side {
            Operand::Shared { slot, transposed } => (Some(self.descriptors(slot, transposed, down)), transposed),
            Operand::Registers(_) => (None, false),
        };
        move |strip, sums, adds, in_registers| {
            let (sum, [sums_name, name]) = types_of(mma.operand);
            let modes = match (mma.flexible, in_registers) {
                _ if !sum.is_float() => String::new(),
                (false, _) => ", 1, 1".into(),
                (true, Some(_)) => format!(", 1, 1, {}", u8::from(columns_transposed)),
                (true, None) => format!(", 1, 1, {}, {}", u8::from(rows_transposed), u8::from(columns_transposed)),
            };
            let name = format!(
                "wgmma.mma_async.sync.aligned.m{}n{}k{}.{sums_name}.{name}.{name}",
                mma.rows, tiling.columns, mma.depth
            );
            let (count, mut operands) = (tiling.columns as usize / 2, sums.unwrap_or_default());
            let (tied, mut lines) = (operands.len(), Vec::new());
            for k in (0..depth).step_by(mma.depth as usize) {
                let at = count + operands.len();
                let rows = if let Some(words) = in_registers {
                    // The words alternate between the upper and the lower row.
                    let word = |i: u32| i % 2 * words.len() as u32 / 2 + k / mma.depth * 2 + i / 2;
                    operands.extend((0..4).map(|i| words[word(i) as usize]));
                    operand_list(at, 4)
                } else {
                    operands.extend(rows_at.as_ref().map(|at| at(tiling.rows_of(strip.band).start, k)));
                    format!("${at}")
                };
                let (columns, adds) = (count + operands.len(), u8::from(adds || k > 0));
                operands.push(columns_at(strip.column, k));
                lines.push(format!("{name} {}, {rows}, ${columns}, {adds}{modes};", operand_list(0, count)));
            }
            self.ptx().asm(&lines.join("\n\t"), &vec![sum; count], tied, &operands)
        }
    }

    pub fn mma(&self, operands: [&Operand; 2], acc: ir::Value, plan: MmaPlan) -> Registers {
        let tiling = Tiling::of(self.gpu, plan);
        let (issue, words) = (self.issuer(operands, &tiling), self.pinned_words(operands[tiling.operand_on(0)]));
        let fresh = self.state.zeros.contains(&acc) || self.kernel.is_zero(acc);
        let mut sums = self.as_instruction(acc, &tiling);
        if !fresh && !matches!(self.kernel.op_of(acc), Some(Op::Mma { .. })) {
            sums = self.ptx().pin("", &sums);
        }
        self.b.op("nvvm.wgmma.fence.aligned", &[], &[], &[]);
        for strip in plan.strips() {
            let places = || strip_registers(&plan, strip, plan.group_columns());
            let before = (!fresh).then(|| places().map(|i| sums[i]).collect());
            let rows = words.as_ref().and_then(|words| words.chunks(plan.depth as usize / 4).nth(strip.band as usize));
            places().zip(issue(strip, before, !fresh, rows)).for_each(|(i, sum)| sums[i] = sum);
        }
        self.b.op("nvvm.wgmma.commit.group.sync.aligned", &[], &[], &[]);
        as_tile(sums, &tiling)
    }

    pub fn mma_wait(&self, pending: u32, registers: &[Value]) -> Registers {
        self.ptx().pin(&format!("wgmma.wait_group.sync.aligned {pending};"), registers)
    }
}
