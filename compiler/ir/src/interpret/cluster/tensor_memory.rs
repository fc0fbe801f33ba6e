//! A block's tensor memory: what its columns hold, and which accesses to them no barrier has ordered yet.

use super::{Actor, Cluster};
use crate::fault::{Checked, require};
use crate::interpret::product::{Product, Source, Sums, scaled};
use crate::interpret::thread::Data;
use crate::{Columns, Inst, MmaPlan, Operand, TmemOp, TmemOperand, Type};

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Load,
    Store,
    /// By a product that the issuing warp has seen complete.
    Write,
    Read,
}

#[derive(Default)]
pub(super) struct TensorMemory {
    allocated: Option<u32>,
    tiles: Vec<(Columns, Data, Type)>,
    /// Those since the last barrier.
    unordered: Vec<(Columns, Access)>,
}

impl TensorMemory {
    pub fn pass_barrier(&mut self) {
        self.unordered.clear();
    }

    /// Takes the columns of a product.
    pub fn complete(&mut self, columns: &[Columns]) {
        let kinds = [Access::Write].into_iter().chain(std::iter::repeat(Access::Read));
        self.unordered.extend(columns.iter().copied().zip(kinds));
    }

    pub fn check_freed(&self) -> Checked {
        require!(self.allocated.is_none(), "a block ends without freeing its tensor memory");
        Ok(())
    }

    /// Fails if the columns are not the block's, or if one of the `conflicts` with them is unordered.
    fn check(&self, columns: Columns, conflicts: &[Access]) -> Checked {
        require!(Some(columns.end()) <= self.allocated, "the columns of tensor memory are not allocated");
        let is_unordered =
            self.unordered.iter().any(|(other, access)| other.overlaps(columns) && conflicts.contains(access));
        require!(!is_unordered, "there is no barrier between an earlier access to these columns and this");
        Ok(())
    }

    fn tile(&self, columns: Columns) -> Checked<(Data, Type)> {
        let found = self.tiles.iter().find(|tile| tile.0 == columns);
        found.map(|(_, data, ty)| (data.clone(), ty.clone())).ok_or_else(|| "the columns hold no such tile".into())
    }

    fn put(&mut self, columns: Columns, data: Data, ty: Type) {
        self.tiles.retain(|tile| !tile.0.overlaps(columns));
        self.tiles.push((columns, data, ty));
    }
}

impl Actor<'_> {
    /// Whether an incomplete product has some of the columns among its own at these places.
    fn is_in_use(&self, columns: Columns, places: impl Fn(usize) -> bool) -> bool {
        let mut used = self.incomplete.iter().flat_map(|product| product.columns.iter().enumerate());
        used.any(|(place, other)| places(place) && other.overlaps(columns))
    }
}

impl Cluster<'_> {
    pub(super) fn use_tensor_memory(&mut self, id: usize, inst: Inst, op: &TmemOp) -> Checked {
        let (kernel, actor) = (self.kernel, &mut self.actors[id]);
        match *op {
            TmemOp::Allocate(count) => {
                require!(actor.tensor_memory.allocated.replace(count).is_none(), "tensor memory is allocated twice");
            }
            TmemOp::Free => {
                let all = Columns { first: 0, count: actor.tensor_memory.allocated.unwrap_or(1) };
                require!(!actor.is_in_use(all, |_| true), "tensor memory is freed while an incomplete mma uses it");
                actor.tensor_memory.check(all, &[Access::Load, Access::Store])?;
                actor.tensor_memory = TensorMemory::default();
            }
            TmemOp::Store { value, to, .. } => {
                require!(!actor.is_in_use(to, |_| true), "an incomplete mma uses these columns");
                actor.tensor_memory.check(to, &[Access::Load, Access::Store, Access::Write, Access::Read])?;
                actor.tensor_memory.put(to, actor.thread.get(value).clone(), kernel.ty(value).clone());
                actor.tensor_memory.unordered.push((to, Access::Store));
            }
            TmemOp::Load { from, .. } => {
                require!(!actor.is_in_use(from, |place| place == 0), "an incomplete mma writes these columns");
                actor.tensor_memory.check(from, &[Access::Store, Access::Write])?;
                let ((data, ty), result) = (actor.tensor_memory.tile(from)?, kernel.insts[inst].results[0]);
                require!(ty == *kernel.ty(result), "the columns hold {ty}");
                actor.thread.set(result, data.bits().to_vec().into());
                actor.tensor_memory.unordered.push((from, Access::Load));
            }
            TmemOp::Mma { operands, scales, sums, adds, plan } => {
                let is_issuer =
                    |other: &usize| *other == id || (plan.is_paired && self.actors[*other].next == Some(inst));
                let team: Vec<usize> = (0..self.actors.len()).filter(is_issuer).collect();
                for &member in &team {
                    self.start_product(member, &team, operands, scales, (sums, adds), plan)?;
                }
            }
        }
        Ok(())
    }

    /// `team` has the actors that run the instruction together. The operands are read at once, and must then stay until it completes.
    fn start_product(
        &mut self,
        id: usize,
        team: &[usize],
        operands: [TmemOperand; 2],
        scales: Option<[Columns; 2]>,
        (sums, adds): (Columns, bool),
        plan: MmaPlan,
    ) -> Checked {
        let (mut product_reads, mut columns) = (Vec::new(), vec![sums]);
        let mut source = |side: usize| -> Checked<(Vec<u32>, Type)> {
            let holders = if (side == 1) != plan.swap { team } else { &[id] };
            let (mut bits, mut ty) = (Vec::new(), Type::scalar(crate::Elem::F32));
            for &holder in holders {
                let (part, own, slot) = self.read(holder, operands[side])?;
                product_reads.extend(slot.filter(|_| holder == id));
                bits.extend(part);
                ty = Type::tile(own.elem, &[own.shape[0] * holders.len() as u32, own.shape[1]]);
            }
            columns.extend(if let TmemOperand::Held(held) = operands[side] { Some(held) } else { None });
            let Some(scales) = scales.map(|both| both[side]) else { return Ok((bits, ty)) };
            columns.push(scales);
            let (scale_bits, scale_type, _) = self.read(id, TmemOperand::Held(scales))?;
            scaled((&bits, &ty), (&scale_bits, &scale_type))
        };
        let [a, b] = [source(0)?, source(1)?];
        require!(a.1.elem == b.1.elem && a.1.shape[1] == b.1.shape[1], "there is no dot of {} and {}", a.1, b.1);
        let (ty, actor) = (Type::tile(a.1.elem.sums(), &[a.1.shape[0], b.1.shape[0]]), &mut self.actors[id]);
        actor.tensor_memory.check(sums, &[Access::Load, Access::Store])?;
        let is_read = actor.is_in_use(sums, |place| place > 0) || columns[1..].iter().any(|it| it.overlaps(sums));
        require!(!is_read, "the sums overlap an operand");
        let (start, held) =
            if adds { actor.tensor_memory.tile(sums)? } else { (vec![0; ty.elements() as usize].into(), ty.clone()) };
        require!(held == ty, "the columns hold {held}, and the products are {ty}");
        let sources = [a, b].map(|(bits, ty)| Source::Registers(bits.into(), ty));
        let product = Product::new(sources, Sums::Whole(start), actor.next_number());
        let promise = actor.push(Product { reads: product_reads, columns, ..product });
        actor.tensor_memory.put(sums, promise, ty);
        Ok(())
    }

    /// An actor's operand as `[rows, K]`, with any buffer and turn that it is in.
    fn read(&mut self, id: usize, operand: TmemOperand) -> Checked<Operated> {
        let actor = &self.actors[id];
        let (slot, transposed) = match operand {
            TmemOperand::Shared { slot, transposed } => (slot, transposed),
            TmemOperand::Held(columns) => {
                actor.tensor_memory.check(columns, &[Access::Store])?;
                let (data, ty) = actor.tensor_memory.tile(columns)?;
                require!(ty.shape.len() == 2 && !matches!(data, Data::Promised(_)), "the columns hold no operand");
                return Ok((data.bits().to_vec(), ty, None));
            }
        };
        let (shared, data) = (&mut self.blocks[actor.rank], &self.kernel.buffers[slot.buffer]);
        let place = actor.source(self.kernel, shared, Operand::Shared { slot, transposed })?.slot();
        let held = shared.contents(slot.buffer, place.map_or(0, |(_, turn)| turn));
        let [rows, depth] = if transposed { [data.columns, data.rows] } else { [data.rows, data.columns] };
        let at = |i: u32| if transposed { i % depth * rows + i / depth } else { i };
        Ok(((0..rows * depth).map(|i| held[at(i) as usize]).collect(), Type::tile(data.elem, &[rows, depth]), place))
    }
}

type Operated = (Vec<u32>, Type, Option<(crate::Buffer, u64)>);
