//! Products in tensor memory, by `tcgen05.mma`.
//!
//! One thread of the partition's first warp issues them all, and that warp alone waits for them, on a ring of `mbarrier`s. In a CTA pair the
//! first block issues, once the second has told it through another ring that its operands are ready.

use super::Nvidia;
use super::mma::scaled_kind;
use crate::gpu::{Block, PartitionEmitter};
use crate::mlir::{Predicate, Type, Value};
use tilewright_ir::{Columns, Elem, TmemOperand};
use tilewright_passes::Numbers;
use tilewright_passes::geometry::{BARRIER_BYTES, PRODUCTS_IN_FLIGHT, Tiling, scale_columns};

/// The rings of barriers.
const DONE: u32 = 0;
const READY: u32 = 1;

/// The instruction's kind, and the codes in its descriptor of its operands' type and of its sums' or scales'.
fn kind_of(numbers: Numbers) -> (&'static str, u32, u32) {
    let (f32_sums, i32_sums, e8m0_scales) = (1 << 4, 2 << 4, 1 << 23);
    match numbers {
        Numbers::Plain(Elem::I8) => ("kind::i8", 1, i32_sums),
        Numbers::Plain(Elem::E4m3) => ("kind::f8f6f4", 0, f32_sums),
        Numbers::Plain(elem) => ("kind::f16", (elem == Elem::Bf16).into(), f32_sums),
        Numbers::Tf32 => ("kind::tf32", 2, f32_sums),
        Numbers::Mx([bits, _]) => (scaled_kind(numbers).0, (bits == 4).into(), e8m0_scales),
        Numbers::Nvfp4 => (scaled_kind(numbers).0, 1, 0),
    }
}

/// `byte` is the place of the instruction's first scale in a word of them.
fn instruction_descriptor(tiling: &Tiling, transposed: [bool; 2], byte: u32) -> u32 {
    let ((_, format, others), rows) = (kind_of(tiling.mma.operand), tiling.rows << u32::from(tiling.is_paired));
    let majors = u32::from(transposed[0]) << 15 | u32::from(transposed[1]) << 16;
    others
        | format << 7
        | format << 10
        | majors
        | (tiling.columns / 8) << 17
        | (rows / 16) << 24
        | byte << 4
        | byte << 29
}

impl Block<'_, Nvidia> {
    /// A ring's barrier for the product of that number, and its phase.
    fn product_barrier(&self, ring: u32, number: Value) -> (Value, Value) {
        let (b, slots) = (self.b, self.int(PRODUCTS_IN_FLIGHT));
        let first = self.scheduled.shared.products.expect("the kernel uses tensor memory")
            + ring * PRODUCTS_IN_FLIGHT * BARRIER_BYTES;
        let offset = b.add_const(b.mul_const(b.rem(number, slots), BARRIER_BYTES.into()), first.into());
        (self.shared_at(offset), b.and_const(b.div(number, slots), 1))
    }

    pub fn set_up_product_barriers(&self) {
        for slot in (0..PRODUCTS_IN_FLIGHT).filter(|_| self.scheduled.shared.products.is_some()) {
            [DONE, READY]
                .into_iter()
                .for_each(|ring| self.ptx().init_barrier(self.product_barrier(ring, self.int(slot)).0, 1));
        }
    }
}

impl PartitionEmitter<'_, Nvidia> {
    pub fn await_products(&self, pending: u32) {
        self.in_first_warp(|| self.await_all_but(pending));
    }

    fn await_all_but(&self, pending: u32) {
        let (b, [started, awaited]) = (self.b, self.state.products.map(|cell| self.b.load(Type::I32, cell, 4)));
        let is_behind = |count: &[Value]| b.compare(Predicate::Below, self.int(pending), b.sub(started, count[0]));
        let last = b.while_loop(&[awaited], is_behind, |count| {
            let (barrier, phase) = self.product_barrier(DONE, count[0]);
            self.ptx().await_phase(barrier, phase);
            vec![b.add_const(count[0], 1)]
        });
        b.store(last[0], self.state.products[1], 4);
    }

    pub fn start_product(
        &self,
        operands: [TmemOperand; 2],
        scales: Option<[Columns; 2]>,
        sums: (Columns, bool),
        tiling: &Tiling,
    ) {
        let (b, ptx) = (self.b, self.ptx());
        self.in_first_warp(|| {
            self.await_all_but(PRODUCTS_IN_FLIGHT - 1);
            let number = b.load(Type::I32, self.state.products[0], 4);
            b.store(b.add_const(number, 1), self.state.products[0], 4);
            let issue = |commit: &str| {
                ptx.run("tcgen05.fence::after_thread_sync;", &[]);
                b.when(ptx.elect(), || {
                    self.issue(operands, scales, sums, tiling);
                    ptx.run(commit, &[self.product_barrier(DONE, number).0]);
                });
                vec![]
            };
            if !tiling.is_paired {
                return drop(issue("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [$0];"));
            }
            let (ready, phase) = self.product_barrier(READY, number);
            let lead = || {
                let wait = "{ .reg .pred done; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [$0], $1; \
                            @!done bra again; }";
                ptx.run(wait, &[ready, phase]);
                issue("{ .reg .b16 both; mov.b16 both, 3; \
                       tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [$0], both; }")
            };
            let follow = || {
                ptx.run("tcgen05.fence::before_thread_sync;", &[]);
                let tell = "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [$0];";
                ptx.run_if(Some(ptx.elect()), tell, &[ptx.in_block(ready, self.int(0))]);
                vec![]
            };
            b.if_else(b.compare(Predicate::Eq, self.isa.rank, self.int(0)), &[], lead, follow);
        });
    }

    fn issue(
        &self,
        operands: [TmemOperand; 2],
        scales: Option<[Columns; 2]>,
        (sums, adds): (Columns, bool),
        tiling: &Tiling,
    ) {
        let (mma, [height, width]) = (tiling.mma, tiling.shape);
        let sides = [0, 1].map(|side| operands[tiling.operand_on(side)]);
        let transposed = sides.map(|it| matches!(it, TmemOperand::Shared { transposed: true, .. }));
        let descriptors = sides.map(|operand| match operand {
            TmemOperand::Shared { slot, transposed } => Ok(self.descriptors(slot, transposed, self.int(0))),
            TmemOperand::Held(columns) => Err(columns),
        });
        // A buffer of FP4 codes counts bytes.
        let operand = |side: usize, row: u32, k: u32| match &descriptors[side] {
            Ok(at) => at(row, if mma.operand.bits() == 4 { k / 2 } else { k }),
            Err(held) => self.column(held.first + (row / tiling.rows * tiling.depth + k) / 2),
        };
        let name = format!("tcgen05.mma.cta_group::{}.{}", 1 + u8::from(tiling.is_paired), kind_of(mma.operand).0);
        let (rows, scale_list) =
            (if descriptors[0].is_ok() { "$1" } else { "[$1]" }, if scales.is_some() { ", [$3], [$4]" } else { "" });
        let each = |size: u32, step: u32| (0..size).step_by(step as usize);
        for k in each(tiling.depth, mma.depth) {
            let scale = mma.operand.blocks().map_or(0, |(_, block)| k / block);
            let (descriptor, adds) = (instruction_descriptor(tiling, transposed, scale % 4), u8::from(adds || k > 0));
            let text = format!(
                "{{ .reg .pred adds; setp.ne.u32 adds, {adds}, 0; {name} [$0], {rows}, $2, {descriptor:#x}{scale_list}, adds; }}"
            );
            for (row, column) in
                each(height, tiling.rows).flat_map(|row| each(width, tiling.columns).map(move |it| (row, it)))
            {
                let mut values = vec![
                    self.column(sums.first + row / tiling.rows * width + column),
                    operand(0, row, k),
                    operand(1, column, k),
                ];
                for (side, first) in [row, column].into_iter().enumerate() {
                    let place = scale / 4 * scale_columns(tiling.shape[side]) + first / 32;
                    values.extend(scales.map(|both| self.column(both[tiling.operand_on(side)].first + place)));
                }
                self.ptx().run(&text, &values);
            }
        }
    }
}
