//! `Mma` as `wgmma` instructions. MLIR's own operation has no form with a register operand, so they are inline.

use super::ptx::operand_list;
use super::role::{Registers, RoleEmitter};
use super::threads::register_sources;
use crate::mlir::{Type, Value};
use tilewright_ir::{self as ir, BufferData, Elem, Layout, Op, Operand, Owner, Scalar, Slot};
use tilewright_passes::decisions::{Tiling, mma_tiling};

/// The bits of an address that are its offset in the block's own shared memory.
const SHARED_OFFSET: i64 = 0x3ffff;

/// All of a matrix descriptor but the address. The strides, in 16-byte units, lead to the next panel (used only
/// when the depth runs down the rows) and to the next eight rows.
fn descriptor_fields(buffer: &BufferData, transposed: bool) -> i64 {
    let next_panel = if transposed { buffer.panel_bytes() / 16 } else { 1 };
    let swizzle = 8 - buffer.swizzle.ilog2();
    (u64::from(next_panel) << 16 | u64::from(buffer.alignment() / 16) << 32 | u64::from(swizzle) << 62).cast_signed()
}

impl RoleEmitter<'_> {
    /// A tile's registers in the order of the instruction's rows and columns.
    pub fn as_instruction(&self, value: ir::Value, tiling: &Tiling) -> Registers {
        let (layout, registers) = (self.layout(value), self.registers(value));
        if tiling.swap { transpose(&registers, &layout) } else { registers }
    }

    /// The coordinate along `axis` of the first element of this thread's warp.
    pub fn warp_origin(&self, layout: &Layout, axis: usize) -> Value {
        self.weigh(layout.weighted_digits(axis).filter(|(digit, _)| matches!(digit.owner, Owner::Warp { .. })))
    }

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

    pub fn mma(&self, first: &Operand, second: &Operand, acc: ir::Value) -> Registers {
        let b = self.b;
        let (tiling, depth) = mma_tiling(self.kernel, self.cx, first, acc);
        let (mma, width) = (tiling.mma, tiling.instruction_columns());
        let (row_side, column_side) = if tiling.swap { (second, first) } else { (first, second) };
        let Operand::Shared { slot, transposed: columns_transposed } = *column_side else {
            unreachable!("the passes stash the operand that cannot be in registers")
        };
        let group = b.div(self.warp, self.int(mma.warps));
        let down = b.mul_const(b.rem(group, self.int(tiling.groups[0])), mma.rows.into());
        let across = b.mul_const(b.div(group, self.int(tiling.groups[0])), tiling.group_columns().into());
        let columns_at = self.descriptors(slot, columns_transposed, across);

        // Whatever the instructions read from registers must be there before the fence.
        let fresh = self.kernel.constant(acc) == Some(Scalar::zero(Elem::F32));
        let in_flight = matches!(self.kernel.op_of(acc), Some(Op::Mma { .. }));
        let mut sums = self.as_instruction(acc, &tiling);
        if !fresh && !in_flight {
            sums = self.ptx.pin("", &sums);
        }
        let (rows_at, fragments, modes) = match *row_side {
            Operand::Shared { slot, transposed } => {
                let modes = format!("{}, {}", u8::from(transposed), u8::from(columns_transposed));
                (Some(self.descriptors(slot, transposed, down)), vec![], modes)
            }
            Operand::Registers(value) => {
                let words = self.ptx.words(&self.registers(value), Type::I32);
                (None, self.ptx.pin("", &words), u8::from(columns_transposed).to_string())
            }
        };
        b.op("nvvm.wgmma.fence.aligned", &[], &[], &[]);

        let name = format!("wgmma.mma_async.sync.aligned.m{}n{width}k{}.f32.{2}.{2}", mma.rows, mma.depth, mma.operand);
        let (per_row, count) = (tiling.group_columns() as usize / 4, width as usize / 2);
        let words_per_row = depth as usize / 8;
        for strip in 0..tiling.shape[0] / mma.rows / tiling.groups[0] {
            let upper = 2 * strip as usize;
            for column in (0..tiling.group_columns()).step_by(width as usize) {
                // For each eight columns, the instruction wants two of the upper row, then two of the lower.
                let own = |i: usize| (upper + i / 2 % 2) * per_row + column as usize / 4 + i / 4 * 2 + i % 2;
                let mut operands: Registers = (0..count).filter(|_| !fresh).map(|i| sums[own(i)]).collect();
                let (tied, mut text) = (operands.len(), String::new());
                for k in (0..depth).step_by(mma.depth as usize) {
                    let at = count + operands.len();
                    let rows = if let Some(rows_at) = &rows_at {
                        operands.push(rows_at(strip * tiling.groups[0] * mma.rows, k));
                        format!("${at}")
                    } else {
                        operands.extend(
                            (0..4).map(|i| fragments[(upper + i % 2) * words_per_row + k as usize / 8 + i / 2]),
                        );
                        operand_list(at, 4)
                    };
                    let (columns, adds) = (count + operands.len(), u8::from(!fresh || k > 0));
                    operands.push(columns_at(column, k));
                    text +=
                        &format!("{name} {}, {rows}, ${columns}, {adds}, 1, 1, {modes};\n\t", operand_list(0, count));
                }
                let results = self.ptx.asm(text.trim_end(), &vec![Type::F32; count], tied, &operands);
                results.into_iter().enumerate().for_each(|(i, result)| sums[own(i)] = result);
            }
        }
        b.op("nvvm.wgmma.commit.group.sync.aligned", &[], &[], &[]);
        if tiling.swap { transpose(&sums, &mma.layout(tiling.shape, tiling.groups)) } else { sums }
    }

    pub fn mma_wait(&self, pending: u32, registers: &[Value]) -> Registers {
        self.ptx.pin(&format!("wgmma.wait_group.sync.aligned {pending};"), registers)
    }
}

/// The registers of the transpose of a tile that has `layout`.
fn transpose(registers: &[Value], layout: &Layout) -> Registers {
    register_sources(&layout.transposed(&[1, 0]), &[1, 0], &layout.register_shape()).map(|i| registers[i]).collect()
}
