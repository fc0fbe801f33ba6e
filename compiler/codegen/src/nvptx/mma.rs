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

/// The part of a group's accumulator that one run of instructions covers.
#[derive(Clone, Copy)]
struct Strip {
    /// Which of the group's strips of rows it is in.
    number: u32,
    column: u32,
    width: u32,
    /// A thread's registers in one row of the whole accumulator.
    per_row: u32,
}

impl Strip {
    fn all(tiling: &Tiling, width: u32) -> impl Iterator<Item = Strip> {
        let (columns, count) = (tiling.group_columns(), tiling.shape[0] / tiling.mma.rows / tiling.groups[0]);
        let across = move |number| {
            (0..columns / width).map(move |i| Strip { number, column: i * width, width, per_row: columns / 4 })
        };
        (0..count).flat_map(across)
    }

    /// For each eight columns, the instruction wants two registers of the upper row, then two of the lower.
    fn registers(self) -> impl Iterator<Item = usize> {
        let place = move |i| (2 * self.number + i / 2 % 2) * self.per_row + self.column / 4 + i / 4 * 2 + i % 2;
        (0..self.width / 2).map(place).map(|place| place as usize)
    }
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

    /// Gets the operands ready, and gives the function that issues the instructions for one strip.
    fn issuer<'s>(
        &'s self,
        first: &Operand,
        second: &Operand,
        tiling: &'s Tiling,
        depth: u32,
    ) -> impl Fn(Strip, Option<Registers>, bool) -> Registers + 's {
        let (b, mma) = (self.b, tiling.mma);
        let (row_side, column_side) = if tiling.swap { (second, first) } else { (first, second) };
        let Operand::Shared { slot, transposed: columns_transposed } = *column_side else {
            unreachable!("the passes stash the operand that cannot be in registers")
        };
        let group = b.div(self.warp, self.int(mma.warps));
        let down = b.mul_const(b.rem(group, self.int(tiling.groups[0])), mma.rows.into());
        let across = b.mul_const(b.div(group, self.int(tiling.groups[0])), tiling.group_columns().into());
        let columns_at = self.descriptors(slot, columns_transposed, across);
        let (rows_at, fragments, modes) = match *row_side {
            Operand::Shared { slot, transposed } => {
                let modes = format!(", {}, {}", u8::from(transposed), u8::from(columns_transposed));
                (
                    Some(self.descriptors(slot, transposed, down)),
                    vec![],
                    if mma.flexible { modes } else { String::new() },
                )
            }
            // Whatever the instructions read from registers must be there before the fence.
            Operand::Registers(value) => {
                let words = self.ptx.words(&self.registers(value), Type::I32);
                (None, self.ptx.pin("", &words), format!(", {}", u8::from(columns_transposed)))
            }
        };
        move |strip, sums, adds| {
            let name = format!(
                "wgmma.mma_async.sync.aligned.m{}n{}k{}.f32.{3}.{3}",
                mma.rows, strip.width, mma.depth, mma.operand
            );
            let (count, mut operands) = (strip.width as usize / 2, sums.unwrap_or_default());
            let (tied, mut lines) = (operands.len(), Vec::new());
            for k in (0..depth).step_by(mma.depth as usize) {
                let at = count + operands.len();
                let rows = if let Some(rows_at) = &rows_at {
                    operands.push(rows_at(strip.number * tiling.groups[0] * mma.rows, k));
                    format!("${at}")
                } else {
                    let word = |i: u32| (2 * strip.number + i % 2) * depth / 8 + k / 8 + i / 2;
                    operands.extend((0..4).map(|i| fragments[word(i) as usize]));
                    operand_list(at, 4)
                };
                let (columns, adds) = (count + operands.len(), u8::from(adds || k > 0));
                operands.push(columns_at(strip.column, k));
                lines.push(format!("{name} {}, {rows}, ${columns}, {adds}, 1, 1{modes};", operand_list(0, count)));
            }
            self.ptx.asm(&lines.join("\n\t"), &vec![Type::F32; count], tied, &operands)
        }
    }

    pub fn mma(&self, first: &Operand, second: &Operand, acc: ir::Value) -> Registers {
        let (tiling, depth) = mma_tiling(self.kernel, self.cx, first, acc);
        let issue = self.issuer(first, second, &tiling, depth);
        let fresh = self.kernel.constant(acc) == Some(Scalar::zero(Elem::F32));
        let mut sums = self.as_instruction(acc, &tiling);
        if !fresh && !matches!(self.kernel.op_of(acc), Some(Op::Mma { .. })) {
            sums = self.ptx.pin("", &sums);
        }
        self.b.op("nvvm.wgmma.fence.aligned", &[], &[], &[]);
        for strip in Strip::all(&tiling, tiling.instruction_columns()) {
            let before = (!fresh).then(|| strip.registers().map(|i| sums[i]).collect());
            strip.registers().zip(issue(strip, before, !fresh)).for_each(|(i, sum)| sums[i] = sum);
        }
        self.b.op("nvvm.wgmma.commit.group.sync.aligned", &[], &[], &[]);
        as_tile(sums, &tiling)
    }

    pub fn scaled_mma(&self, first: &Operand, second: &Operand, scale: ir::Value, acc: ir::Value) -> Registers {
        let (b, (tiling, depth)) = (self.b, mma_tiling(self.kernel, self.cx, first, acc));
        let issue = self.issuer(first, second, &tiling, depth);
        let (scales, mut sums) = (self.as_instruction(scale, &tiling), self.as_instruction(acc, &tiling));
        for strip in Strip::all(&tiling, tiling.strip_columns()) {
            // Every strip goes through the same registers. Given fresh ones, ptxas overlaps two strips and spills.
            let cells = self.strip_cells(strip.width / 2);
            let stale = cells.iter().map(|&cell| b.load(Type::F32, cell, 4)).collect();
            b.op("nvvm.wgmma.fence.aligned", &[], &[], &[]);
            let products = issue(strip, Some(stale), false);
            b.op("nvvm.wgmma.commit.group.sync.aligned", &[], &[], &[]);
            let products = self.mma_wait(0, &products);
            products.iter().zip(cells).for_each(|(&product, cell)| b.store(product, cell, 4));
            let added: Registers =
                strip.registers().zip(products).map(|(i, x)| self.math.fma(x, scales[i], sums[i])).collect();
            strip.registers().zip(self.ptx.pin("", &added)).for_each(|(i, sum)| sums[i] = sum);
        }
        as_tile(sums, &tiling)
    }

    /// Stack slots, which LLVM turns into registers, for the products of a strip.
    fn strip_cells(&self, count: u32) -> Vec<Value> {
        let mut cells = self.strip.borrow_mut();
        let missing = (count as usize).saturating_sub(cells.len());
        cells.extend((0..missing).map(|_| self.b.alloca(4, 4)));
        cells[..count as usize].to_vec()
    }

    pub fn mma_wait(&self, pending: u32, registers: &[Value]) -> Registers {
        self.ptx.pin(&format!("wgmma.wait_group.sync.aligned {pending};"), registers)
    }
}

/// Undoes [`RoleEmitter::as_instruction`].
fn as_tile(registers: Registers, tiling: &Tiling) -> Registers {
    if tiling.swap { transpose(&registers, &tiling.mma.layout(tiling.shape, tiling.groups)) } else { registers }
}

/// The registers of the transpose of a tile that has `layout`.
fn transpose(registers: &[Value], layout: &Layout) -> Registers {
    register_sources(&layout.transposed(&[1, 0]), &[1, 0], &layout.register_shape()).map(|i| registers[i]).collect()
}
