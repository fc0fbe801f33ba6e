//! `ScaledMma`: a strip of products, then their scaled addition to the sums, and so on.
//!
//! While a group of warps adds, its tensor cores have only the other groups' work. With `lag`, strips are half as
//! wide and take turns in two sets of registers, so that one runs while the last is added. That carries on into the
//! next `ScaledMma`, and ends at the first instruction that could tell.
//!
//! The time from one strip's end to the next one's start must fit in the other groups' strips. So what can be done
//! while a long strip runs is done then: reading its scales, and looking whether the ring's next slot is full.

use super::Nvidia;
use super::mma::Strip;
use crate::gpu::{Registers, RoleEmitter, register_sources};
use crate::mlir::{Type, Value};
use tilewright_ir::{self as ir, Inst, InstData, Kernel, Op, Operand, Slot};
use tilewright_passes::Mma;
use tilewright_passes::decisions::{Context, Tiling, reshapes_in_place};

/// The columns from which a strip takes longer than a read of shared memory does.
const LONG_STRIP: u32 = 96;
/// In a shallower ring, the next slot is seldom full yet.
const LOOK_AHEAD_SLOTS: u32 = 3;

#[derive(Default)]
pub struct Strips {
    /// Two sets of stack slots, which LLVM turns into registers. Given fresh registers for each strip, ptxas overlaps
    /// more strips than fit.
    cells: [Vec<Value>; 2],
    running: Option<Running>,
    /// The rows that were last read into registers, and where from.
    rows: Option<((Slot, u32), Registers)>,
}

/// A strip whose products have yet to be added.
struct Running {
    products: Registers,
    is_long: bool,
    set: usize,
    scales: Registers,
    /// The tiles that lack them, and in which registers.
    sums: Vec<ir::Value>,
    places: Vec<usize>,
}

/// The instructions that can wait until the first strip of the `ScaledMma` after them has started, in order and each
/// with that one's result: those just before it that give it nothing but its scales, and need no other thread.
pub fn late_scales(kernel: &Kernel, cx: Context) -> Vec<(Inst, ir::Value)> {
    let mut late = Vec::new();
    for region in kernel.nested_regions(kernel.body).into_iter().filter(|_| cx.gpu.mma.iter().any(Mma::is_async)) {
        let mut user: Option<(ir::Value, Vec<ir::Value>)> = None;
        for &inst in kernel.regions[region].insts.iter().rev() {
            let InstData { op, results, .. } = &kernel.insts[inst];
            let is_own = match *op {
                Op::ScaledMma { a, b, acc, plan, .. } => {
                    let is_long = plan.strip_columns >= LONG_STRIP;
                    user = is_long.then(|| (results[0], Op::Mma { a, b, acc, plan }.operands().to_vec()));
                    continue;
                }
                Op::Reshape(value) => reshapes_in_place(kernel, value, results[0]),
                _ => matches!(op, Op::Fetch(_) | Op::Broadcast { .. }) || op.is_elementwise(),
            };
            user = user.filter(|(_, early)| is_own && !early.contains(&results[0]));
            late.extend(user.as_ref().map(|&(sums, _)| (inst, sums)));
        }
    }
    late.reverse();
    late
}

impl RoleEmitter<'_, Nvidia> {
    pub fn scaled_mma(
        &self,
        [first, second]: [&Operand; 2],
        scale: ir::Value,
        acc: ir::Value,
        plan: ir::MmaPlan,
        result: ir::Value,
    ) -> Registers {
        let (b, tiling, layout) = (self.b, Tiling::of(self.cx.gpu, plan), self.layout(acc));
        let (issue, mut scales) = (self.issuer(first, second, &tiling), None);
        let axes = if tiling.swap { [1, 0] } else { [0, 1] };
        let place_of: Vec<_> = register_sources(&layout.transposed(&axes), &axes, &layout.register_shape()).collect();
        self.bind(&[result], &self.registers(acc));
        if let Some(running) =
            self.state.strips.borrow_mut().running.as_mut().filter(|running| running.sums.contains(&acc))
        {
            running.sums.push(result);
        }
        for strip in Strip::all(&tiling, tiling.strip_columns) {
            if self.cx.schedule.lag == 0 {
                self.add_products(0);
            }
            let rows = self.rows_in_registers(if tiling.swap { second } else { first }, &tiling, strip);
            let set = self.state.strips.borrow().running.as_ref().map_or(0, |running| 1 - running.set);
            let stale =
                self.cells(set, strip.width as usize / 2).iter().map(|&cell| b.load(Type::F32, cell, 4)).collect();
            b.op("nvvm.wgmma.fence.aligned", &[], &[], &[]);
            let products = issue(strip, Some(stale), false, rows.as_deref());
            b.op("nvvm.wgmma.commit.group.sync.aligned", &[], &[], &[]);
            self.add_products(1);
            let scales = scales.get_or_insert_with(|| {
                let own = self.state.late_scales.iter().filter(|&&(_, sums)| sums == result);
                own.for_each(|&(inst, _)| self.emit(&self.kernel.insts[inst]));
                self.registers(scale)
            });
            let places: Vec<usize> = strip.registers().map(|i| place_of[i]).collect();
            let scales = places.iter().map(|&i| scales[i]).collect();
            self.state.strips.borrow_mut().running =
                Some(Running { products, is_long: strip.width >= LONG_STRIP, set, scales, sums: vec![result], places });
        }
        self.registers(result)
    }

    /// Finishes the running strip, unless `next` can go ahead of it. `None` is the end of a region.
    pub fn settle_strips(&self, next: Option<&InstData>) {
        let unfinished =
            |value: &ir::Value| self.state.strips.borrow().running.as_ref().is_some_and(|it| it.sums.contains(value));
        let goes_ahead = next.is_some_and(|next| match next.op.operands().split_last() {
            Some((_, others)) if matches!(next.op, Op::ScaledMma { .. }) => !others.iter().any(unfinished),
            _ => !next.op.has_effect() && next.op.regions().is_empty() && !next.op.operands().iter().any(unfinished),
        });
        if !goes_ahead || self.cx.schedule.lag == 0 {
            if let Some(&InstData { op: Op::Release(ring), .. }) = next
                && self.kernel.rings[ring].slots >= LOOK_AHEAD_SLOTS
                && self.state.strips.borrow().running.as_ref().is_some_and(|it| it.is_long)
            {
                self.look_ahead(ring);
            }
            self.add_products(0);
            self.state.strips.borrow_mut().rows = None;
        }
    }

    /// Waits for the running strip, with `pending` later ones under way, and adds it.
    fn add_products(&self, pending: u32) {
        let Some(Running { products, set, scales, sums, places, .. }) = self.state.strips.borrow_mut().running.take()
        else {
            return;
        };
        let products = self.mma_wait(pending, &products);
        products
            .iter()
            .zip(self.cells(set, products.len()))
            .for_each(|(&product, cell)| self.b.store(product, cell, 4));
        let before = self.registers(sums[0]);
        let added: Registers =
            (0..places.len()).map(|i| self.math.fma(products[i], scales[i], before[places[i]])).collect();
        let added = self.ptx().pin("", &added);
        for tile in sums {
            let mut registers = self.registers(tile);
            places.iter().zip(&added).for_each(|(&place, &sum)| registers[place] = sum);
            self.bind(&[tile], &registers);
        }
    }

    /// Narrow strips would each read the same rows from shared memory, and wait for it, so those are read once.
    fn rows_in_registers(&self, operand: &Operand, tiling: &Tiling, strip: Strip) -> Option<Registers> {
        let (&Operand::Shared { slot, transposed: false }, true) = (operand, tiling.keeps_rows) else { return None };
        if self.state.strips.borrow().rows.as_ref().is_none_or(|(from, _)| *from != (slot, strip.number)) {
            // The running strip still reads the registers that these go to.
            self.add_products(0);
            let rows = tiling.operand(0, false);
            let words = self.load_matrices(slot, &rows, strip.number);
            self.state.strips.borrow_mut().rows = Some(((slot, strip.number), self.ptx().pin("", &words)));
        }
        self.state.strips.borrow().rows.as_ref().map(|(_, words)| words.clone())
    }

    fn cells(&self, set: usize, count: usize) -> Vec<Value> {
        let cells = &mut self.state.strips.borrow_mut().cells[set];
        let missing = count.saturating_sub(cells.len());
        cells.extend((0..missing).map(|_| self.b.alloca(4, 4)));
        cells[..count].to_vec()
    }
}
