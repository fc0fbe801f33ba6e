//! `Mma` as `wgmma` instructions. MLIR's own operation has no form with a register operand, so they are inline.

use super::Nvidia;
use super::ptx::operand_list;
use crate::gpu::{Registers, RoleEmitter, as_tile};
use crate::mlir::{Type, Value};
use tilewright_ir::{self as ir, BufferData, Def, Elem, Op, Operand, Scalar, Slot};
use tilewright_passes::decisions::Tiling;

/// The bits of an address that are its offset in the block's own shared memory.
const SHARED_OFFSET: i64 = 0x3ffff;

/// All of a matrix descriptor but the address. The strides, in 16-byte units, lead to the next panel (used only
/// when the depth runs down the rows) and to the next eight rows.
fn descriptor_fields(buffer: &BufferData, transposed: bool) -> i64 {
    let next_panel = if transposed { buffer.panel_bytes() / 16 } else { 1 };
    let swizzle = 8 - buffer.swizzle.ilog2();
    (u64::from(next_panel) << 16 | u64::from(buffer.alignment() / 16) << 32 | u64::from(swizzle) << 62).cast_signed()
}

/// The part of a group's accumulator that one run of instructions covers.
#[derive(Clone, Copy)]
pub struct Strip {
    /// Which of the group's strips of rows it is in.
    pub number: u32,
    column: u32,
    pub width: u32,
    /// A thread's registers in one row of the whole accumulator.
    per_row: u32,
}

impl Strip {
    pub fn all(tiling: &Tiling, width: u32) -> impl Iterator<Item = Strip> {
        let (columns, count) = (tiling.group_columns(), tiling.shape[0] / tiling.mma.rows / tiling.groups[0]);
        let across = move |number| {
            (0..columns / width).map(move |i| Strip { number, column: i * width, width, per_row: columns / 4 })
        };
        (0..count).flat_map(across)
    }

    /// For each eight columns, the instruction wants two registers of the upper row, then two of the lower.
    pub fn registers(self) -> impl Iterator<Item = usize> {
        let place = move |i| (2 * self.number + i / 2 % 2) * self.per_row + self.column / 4 + i / 4 * 2 + i % 2;
        (0..self.width / 2).map(place).map(|place| place as usize)
    }
}

impl RoleEmitter<'_, Nvidia> {
    /// Gives the descriptor of a shared operand's block at `[row, depth]`, counting rows from `origin`.
    fn descriptors(&self, slot: Slot, transposed: bool, origin: Value) -> impl Fn(u32, u32) -> Value {
        let (b, buffer) = (self.b, &self.kernel.buffers[slot.buffer]);
        // The origin is a whole number of panels, or of eight rows.
        let row_bytes = if transposed { buffer.panel_bytes() / buffer.panel_columns() } else { buffer.swizzle };
        let base = b.and_const(b.value("llvm.ptrtoint", &[self.shared], Type::I32, &[]), SHARED_OFFSET);
        let start = b.add(base, self.slot_offset(slot.buffer, slot.slot.map(|slot| self.scalar(slot))));
        let start = b.shr(b.add(start, b.mul_const(origin, row_bytes.into())), 4);
        let fields = descriptor_fields(buffer, transposed);
        move |row, depth| {
            let offset = if transposed { buffer.plain_offset(depth, row) } else { buffer.plain_offset(row, depth) };
            let low = b.add_const(start, i64::from(offset / 16) + (fields & 0xffff_ffff));
            b.bitcast(b.pack(&[low, b.int(Type::I32, fields >> 32)]), Type::I64)
        }
    }

    /// Gets the operands ready, and gives the function that issues the instructions for one strip. That
    /// takes the strip's sums, whether to add to them, and its rows if they have been read from their buffer already.
    pub fn issuer<'s>(
        &'s self,
        first: &Operand,
        second: &Operand,
        tiling: &'s Tiling,
    ) -> impl Fn(Strip, Option<Registers>, bool, Option<&[Value]>) -> Registers + 's {
        let (b, mma, depth) = (self.b, tiling.mma, tiling.depth);
        let (row_side, column_side) = if tiling.swap { (second, first) } else { (first, second) };
        let Operand::Shared { slot, transposed: columns_transposed } = *column_side else {
            unreachable!("the passes stash the operand that cannot be in registers")
        };
        let group = b.div(self.warp, self.int(mma.warps));
        let down = b.mul_const(b.rem(group, self.int(tiling.groups[0])), mma.rows.into());
        let across = b.mul_const(b.div(group, self.int(tiling.groups[0])), tiling.group_columns().into());
        let columns_at = self.descriptors(slot, columns_transposed, across);
        let (rows_at, fragments, rows_transposed) = match *row_side {
            Operand::Shared { slot, transposed } => {
                (Some(self.descriptors(slot, transposed, down)), vec![], transposed)
            }
            // Whatever the instructions read from registers must be there before the fence.
            Operand::Registers(value) => {
                (None, self.ptx().pin("", &self.b.words(&self.registers(value), Type::I32)), false)
            }
        };
        move |strip, sums, adds, read| {
            let in_registers = read.or(fragments.chunks(depth as usize / 4).nth(strip.number as usize));
            let modes = match (mma.flexible, in_registers) {
                (false, _) => String::new(),
                (true, Some(_)) => format!(", {}", u8::from(columns_transposed)),
                (true, None) => format!(", {}, {}", u8::from(rows_transposed), u8::from(columns_transposed)),
            };
            let name = format!(
                "wgmma.mma_async.sync.aligned.m{}n{}k{}.f32.{3}.{3}",
                mma.rows, strip.width, mma.depth, mma.operand
            );
            let (count, mut operands) = (strip.width as usize / 2, sums.unwrap_or_default());
            let (tied, mut lines) = (operands.len(), Vec::new());
            for k in (0..depth).step_by(mma.depth as usize) {
                let at = count + operands.len();
                let rows = if let Some(words) = in_registers {
                    // Of the upper and the lower row in turn.
                    let word = |i: u32| i % 2 * words.len() as u32 / 2 + k / mma.depth * 2 + i / 2;
                    operands.extend((0..4).map(|i| words[word(i) as usize]));
                    operand_list(at, 4)
                } else {
                    operands.extend(rows_at.as_ref().map(|at| at(strip.number * tiling.groups[0] * mma.rows, k)));
                    format!("${at}")
                };
                let (columns, adds) = (count + operands.len(), u8::from(adds || k > 0));
                operands.push(columns_at(strip.column, k));
                lines.push(format!("{name} {}, {rows}, ${columns}, {adds}, 1, 1{modes};", operand_list(0, count)));
            }
            self.ptx().asm(&lines.join("\n\t"), &vec![Type::F32; count], tied, &operands)
        }
    }

    pub fn mma(&self, first: &Operand, second: &Operand, acc: ir::Value, plan: ir::MmaPlan) -> Registers {
        let tiling = Tiling::of(self.cx.gpu, plan);
        let issue = self.issuer(first, second, &tiling);
        let fresh = self.is_zero(acc);
        let mut sums = self.as_instruction(acc, &tiling);
        if !fresh && !matches!(self.kernel.op_of(acc), Some(Op::Mma { .. })) {
            sums = self.ptx().pin("", &sums);
        }
        self.b.op("nvvm.wgmma.fence.aligned", &[], &[], &[]);
        for strip in Strip::all(&tiling, tiling.instruction_columns) {
            let before = (!fresh).then(|| strip.registers().map(|i| sums[i]).collect());
            strip.registers().zip(issue(strip, before, !fresh, None)).for_each(|(i, sum)| sums[i] = sum);
        }
        self.b.op("nvvm.wgmma.commit.group.sync.aligned", &[], &[], &[]);
        as_tile(sums, &tiling)
    }

    /// Also if a loop of one step starts it so. LLVM would clear it between two dots, and ptxas then waits for the first.
    fn is_zero(&self, acc: ir::Value) -> bool {
        let kernel = self.kernel;
        let start = |op: &Op| match (op, kernel.def(acc)) {
            (Op::For { count, init, body }, Def::Param(region, place))
                if *body == region && kernel.constant(*count) == Some(1.into()) =>
            {
                Some(init[place - 1])
            }
            _ => None,
        };
        kernel.constant(kernel.ops(kernel.body).find_map(start).unwrap_or(acc)) == Some(Scalar::zero(Elem::F32))
    }

    pub fn mma_wait(&self, pending: u32, registers: &[Value]) -> Registers {
        self.ptx().pin(&format!("wgmma.wait_group.sync.aligned {pending};"), registers)
    }
}
