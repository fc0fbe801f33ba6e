//! Tensor memory: its allocation, and the loads and stores of each warp's own lanes.
//!
//! An address is a lane in the upper half and a column in the lower. Warp `w` of a block reaches only the 32 lanes from `32 * (w % 4)`.

use super::Nvidia;
use super::mma::{scaled_kind, types_of};
use super::ptx::operand_list;
use crate::gpu::{Block, PartitionEmitter, Registers, as_tile};
use crate::mlir::{Predicate, Type, Value};
use tilewright_ir::{self as ir, Columns, Op, Role, TmemOp};
use tilewright_passes::geometry::{BARRIER_BYTES, PRODUCTS_IN_FLIGHT, Tiling, scale_columns};

/// The most repeats of its shape in one load or store.
const MOST_REPEATS: u32 = 8;

/// One load or store: its address, its repeats, and the places of its registers among the thread's.
type Piece = (Value, u32, Vec<usize>);

impl Block<'_, Nvidia> {
    /// The columns that the block allocates, and PTX's name for the blocks that run its instructions.
    pub fn allocation(&self) -> Option<(u32, &'static str)> {
        let (kernel, mut count, mut group) = (&self.scheduled.kernel, None, "cta_group::1");
        for op in kernel.ops(kernel.body) {
            match *op {
                Op::Tmem(TmemOp::Allocate(own)) => count = Some(own),
                Op::Tmem(TmemOp::Mma { plan, .. }) if plan.is_paired => group = "cta_group::2",
                _ => {}
            }
        }
        Some((count?, group))
    }

    fn address_cell(&self) -> Value {
        let start = self.scheduled.shared.products.expect("the kernel uses tensor memory");
        self.shared_at(self.int(start + 2 * PRODUCTS_IN_FLIGHT * BARRIER_BYTES))
    }

    /// Runs a barrier so that it orders the accesses to tensor memory too.
    pub fn fenced(&self, barrier: impl FnOnce()) {
        self.ptx().run("tcgen05.wait::st.sync.aligned; tcgen05.fence::before_thread_sync;", &[]);
        barrier();
        self.ptx().run("tcgen05.fence::after_thread_sync;", &[]);
    }

    /// Both blocks of a pair must be running before either allocates.
    fn meet_pair(&self, group: &str) {
        if group.ends_with('2') {
            self.ptx().run("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;", &[]);
        }
    }

    /// All threads run this at the block's start, in the place of the `Allocate`.
    pub fn allocate_columns(&self) {
        let Some((count, group)) = self.allocation() else { return };
        self.meet_pair(group);
        self.b.when(self.b.compare(Predicate::Eq, self.warp, self.int(0)), || {
            let text = format!(
                "tcgen05.alloc.{group}.sync.aligned.shared::cta.b32 [$0], {count}; \
                 tcgen05.relinquish_alloc_permit.{group}.sync.aligned;"
            );
            self.ptx().run(&text, &[self.address_cell()]);
        });
        self.fenced(|| self.ptx().run("bar.sync 0;", &[]));
    }
}

impl PartitionEmitter<'_, Nvidia> {
    pub fn use_tensor_memory(&self, op: &TmemOp, results: &[ir::Value]) -> Registers {
        match *op {
            TmemOp::Allocate(_) => {
                let address = self.ptx().uniform(self.b.load(Type::I32, self.address_cell(), 4));
                self.b.store(address, self.state.columns, 4);
            }
            TmemOp::Free => {
                let (count, group) = self.allocation().expect("what is freed was allocated");
                self.meet_pair(group);
                let text = format!("tcgen05.dealloc.{group}.sync.aligned.b32 $0, {count};");
                self.in_first_warp(|| self.ptx().run(&text, &[self.column(0)]));
            }
            TmemOp::Store { value, to, role, plan } => self.store_tile(value, to, role, &Tiling::of(self.gpu, plan)),
            TmemOp::Load { from, plan } => return self.load_sums(from, &Tiling::of(self.gpu, plan), results[0]),
            TmemOp::Mma { operands, scales, sums, adds, plan } => {
                self.start_product(operands, scales, (sums, adds), &Tiling::of(self.gpu, plan))
            }
        }
        Vec::new()
    }

    /// The address of a column in the first lane.
    pub fn column(&self, column: u32) -> Value {
        self.b.add_const(self.b.load(Type::I32, self.state.columns, 4), column.into())
    }

    /// The same in this warp's first lane.
    fn own_column(&self, column: u32) -> Value {
        self.b.add(self.column(column), self.b.mul_const(self.b.rem(self.warp, self.int(4)), 32 << 16))
    }

    /// The accesses to a tile of `width` columns a strip, which `sharers` groups of warps share out. The shape of each is 16 lanes
    /// by four times `words`, so that a thread has `words` of two rows.
    fn pieces_of(&self, columns: Columns, tiling: &Tiling, [width, sharers, words]: [u32; 3]) -> Vec<Piece> {
        let (b, [down, _], own) = (self.b, tiling.groups, width / sharers);
        let group = b.div(self.warp, self.int(tiling.mma.warps));
        let [strip, part] = [b.rem(group, self.int(down)), b.rem(b.div(group, self.int(down)), self.int(sharers))];
        let start = b.add(
            self.own_column(columns.first),
            b.add(b.mul_const(strip, width.into()), b.mul_const(part, own.into())),
        );
        let (halves, steps, mut pieces) = (tiling.rows / 64, own / (4 * words), Vec::new());
        for pair in 0..tiling.shape[0] / tiling.band_rows() * halves {
            let mut step = 0;
            while step < steps {
                let repeats = 1 << (steps - step).min(MOST_REPEATS).ilog2();
                let offset = (pair % halves * 16) << 16 | (pair / halves * down * width + step * 4 * words);
                let place = |i: u32| ((2 * pair + i / words % 2) * steps + step + i / (2 * words)) * words + i % words;
                let places = (0..repeats * 2 * words).map(|i| place(i) as usize).collect();
                pieces.push((b.add_const(start, offset.into()), repeats, places));
                step += repeats;
            }
        }
        pieces
    }

    fn load_sums(&self, from: Columns, tiling: &Tiling, result: ir::Value) -> Registers {
        let ty = types_of(tiling.mma.operand).0;
        let mut sums = vec![self.b.poison(ty); self.layout(result).registers() as usize];
        for (address, repeats, places) in self.pieces_of(from, tiling, [tiling.shape[1], tiling.groups[1], 2]) {
            let list = operand_list(0, places.len());
            let text = format!("tcgen05.ld.sync.aligned.16x256b.x{repeats}.b32 {list}, [${}];", places.len());
            let loaded = self.ptx().asm(&text, &vec![ty; places.len()], 0, &[address]);
            places.into_iter().zip(loaded).for_each(|(place, sum)| sums[place] = sum);
        }
        as_tile(self.ptx().pin("tcgen05.wait::ld.sync.aligned;", &sums), tiling)
    }

    fn store_tile(&self, value: ir::Value, to: Columns, role: Role, tiling: &Tiling) {
        let (b, words) = (self.b, || self.b.words(&self.registers(value), Type::I32));
        let (shape, registers, pieces) = match role {
            Role::Sums => {
                let pieces = self.pieces_of(to, tiling, [tiling.shape[1], tiling.groups[1], 2]);
                ("16x256b", self.as_instruction(value, tiling), pieces)
            }
            Role::Rows => {
                ("16x128b", words(), self.pieces_of(to, tiling, [tiling.depth / 2, tiling.groups_along_depth(), 1]))
            }
            Role::Scales => {
                // Lane `l` of column `c` has four scales of row `32 * c + l`.
                let (held, mask) = (self.layout(value).register_shape(), scaled_kind(tiling.mma.operand).2);
                let (pitch, each) = (scale_columns(self.kernel.ty(value).shape[0]), held[1] / 4);
                let piece = |[word, first]: [u32; 2]| {
                    let places = (first..first + 4).map(|row| (row.min(held[0] - 1) * each + word) as usize).collect();
                    (self.own_column(to.first + word * pitch + first), 4, places)
                };
                let pieces =
                    (0..each).flat_map(|word| (0..pitch).step_by(4).map(move |first| [word, first])).map(piece);
                ("32x32b", words().into_iter().map(|word| b.and_const(word, mask)).collect(), pieces.collect())
            }
        };
        for (address, repeats, places) in pieces {
            let text =
                format!("tcgen05.st.sync.aligned.{shape}.x{repeats}.b32 [$0], {};", operand_list(1, places.len()));
            self.ptx()
                .run(&text, &Vec::from_iter([address].into_iter().chain(places.into_iter().map(|it| registers[it]))));
        }
    }
}
