//! A scaled dot, computed one [`Strip`] of the accumulator at a time: `StripMma`, `AddStrip` and `LoadBand`.

use super::Nvidia;
use super::mma::strip_registers;
use crate::gpu::{PartitionEmitter, Registers, register_sources};
use crate::mlir::{Type, Value};
use std::collections::HashMap;
use tilewright_ir::{self as ir, MmaPlan, Op, Operand, Slot, Strip};
use tilewright_passes::geometry::Tiling;

#[derive(Default)]
pub struct Strips {
    /// Two sets of stack slots, which LLVM turns into registers. Given fresh registers for each strip, ptxas overlaps
    /// more strips than fit.
    cells: [Vec<Value>; 2],
    /// The words of each operand in registers, which are pinned once for all its strips.
    rows: HashMap<ir::Value, Registers>,
}

impl PartitionEmitter<'_, Nvidia> {
    pub fn strip_mma(&self, operands: [&Operand; 2], strip: Strip, plan: MmaPlan) -> Registers {
        let (b, tiling) = (self.b, Tiling::of(self.gpu, plan));
        let (issue, rows) = (self.issuer(operands, &tiling), self.band(operands[tiling.operand_on(0)], strip, &plan));
        let stale = self.cells(strip.set, &plan).into_iter().map(|cell| b.load(Type::F32, cell, 4)).collect();
        b.op("nvvm.wgmma.fence.aligned", &[], &[], &[]);
        let products = issue(strip, Some(stale), false, rows.as_deref());
        b.op("nvvm.wgmma.commit.group.sync.aligned", &[], &[], &[]);
        let mut registers = products.clone();
        own_registers(&plan).zip(products).for_each(|(place, product)| registers[place] = product);
        registers
    }

    /// The words of a strip's rows, if they are in registers.
    fn band(&self, operand: &Operand, strip: Strip, plan: &MmaPlan) -> Option<Registers> {
        let (&Operand::Registers(tile), rows) = (operand, &mut self.state.strips.borrow_mut().rows) else {
            return None;
        };
        if matches!(self.kernel.op_of(tile), Some(Op::LoadBand { .. })) {
            return rows.get(&tile).cloned();
        } else if [strip.band, strip.column] == [0, 0] {
            rows.insert(tile, self.pinned_words(operand)?);
        }
        rows[&tile].chunks(plan.depth as usize / 4).nth(strip.band as usize).map(<[Value]>::to_vec)
    }

    pub fn load_band(&self, from: Slot, band: u32, plan: MmaPlan, result: ir::Value) -> Registers {
        let words = self.ptx().pin("", &self.load_matrices(from, &Tiling::of(self.gpu, plan).operand(0, false), band));
        self.state.strips.borrow_mut().rows.insert(result, words.clone());
        words.into_iter().flat_map(|word| self.b.elements(word, self.math.ty(self.kernel.ty(result).elem))).collect()
    }

    pub fn add_strip(&self, [products, scale, acc]: [ir::Value; 3], strip: Strip, plan: MmaPlan) -> Registers {
        let (layout, axes) = (self.layout(acc), if plan.swap { [1, 0] } else { [0, 1] });
        let place_of: Vec<_> = register_sources(&layout.transposed(&axes), &axes, &layout.register_shape()).collect();
        let places: Vec<_> = strip_registers(&plan, strip, plan.group_columns()).map(|i| place_of[i]).collect();
        let [products, scales, mut sums] = [products, scale, acc].map(|tile| self.registers(tile));
        let products: Registers = own_registers(&plan).map(|place| products[place]).collect();
        products.iter().zip(self.cells(strip.set, &plan)).for_each(|(&product, cell)| self.b.store(product, cell, 4));
        let added =
            places.iter().zip(products).map(|(&place, product)| self.math.fma(product, scales[place], sums[place]));
        let added = self.ptx().pin("", &added.collect::<Registers>());
        places.into_iter().zip(added).for_each(|(place, sum)| sums[place] = sum);
        sums
    }

    fn cells(&self, set: u32, plan: &MmaPlan) -> Vec<Value> {
        let (cells, count) = (&mut self.state.strips.borrow_mut().cells[set as usize], plan.columns as usize / 2);
        let missing = count.saturating_sub(cells.len());
        cells.extend((0..missing).map(|_| self.b.alloca(4, 4)));
        cells[..count].to_vec()
    }
}

/// The indices of a strip's products in their own tile, in the instruction's register order.
fn own_registers(plan: &MmaPlan) -> impl Iterator<Item = usize> + use<> {
    strip_registers(plan, Strip::default(), plan.columns)
}
