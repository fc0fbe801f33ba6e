//! Per-thread copies into shared buffers, and shared loads that have a special instruction such as `ldmatrix`.

use super::Nvidia;
use super::ptx::operand_list;
use crate::gpu::{PartitionEmitter, Registers, unit};
use crate::mlir::{Guard, Predicate, Type, Value};
use tilewright_ir::{self as ir, Digit, Engine, Layout, Op, Owner, Slot, View};
use tilewright_passes::COPY_BYTES;
use tilewright_passes::geometry::copy_layout;

/// The most units that a thread keeps in registers between their global load and their shared store.
const MOST_HELD_BACK: usize = 4;

impl PartitionEmitter<'_, Nvidia> {
    pub fn copy(&self, op: &Op, from: &View, to: Slot, engine: Engine) {
        if let Engine::Tma { multicast } = engine {
            return self.tma_load(op, from, to, multicast);
        }
        let (b, buffer, shape) = (self.b, &self.kernel.buffers[to.buffer], self.kernel.view_type(from).shape);
        let layout = copy_layout(buffer, shape.len(), self.gpu, self.partition.warps);
        let address = self.slot_addresses(to, &layout);
        let inside = self.inside(&layout, &shape, self.is_first_holder(&layout));
        let row = self
            .row(from, &layout, self.is_first_holder(&layout))
            .filter(|_| layout.run(shape.len() - 1) == unit(buffer));
        if let Some(row) = row {
            for (first, run) in (0..).step_by(unit(buffer) as usize).zip(self.realigned_runs(&row)) {
                self.hold_back(inside[first], run, address(first));
            }
            return;
        }
        let width = self.width(from, &layout).min(unit(buffer));
        let pieces = self.pieces(from, &layout, width);
        if engine == Engine::Async {
            let bytes = width * buffer.elem.bytes();
            // A narrow copy goes through L1, where later iterations find the rest of its sector. It also prefetches
            // more of the row into L2.
            let name = if bytes == COPY_BYTES { "cg.shared.global" } else { "ca.shared.global.L2::256B" };
            for piece in pieces {
                // A source size of 0 fills the destination with zeros.
                let read =
                    piece.in_bounds.map_or(self.int(bytes), |within| b.select(within, self.int(bytes), self.int(0)));
                let text = format!("cp.async.{name} [$0], [$1], {bytes}, $2;");
                self.ptx().run_if(inside[piece.first], &text, &[address(piece.first), piece.pointer, read]);
            }
            return;
        }
        // Nothing may touch what is loaded before it is stored, or the loads would not be in flight together. So bytes stay in pairs.
        let (element, count) = match (buffer.elem.bytes(), width) {
            (1, 2) => (Type::I16, 1),
            _ => (self.math.ty(buffer.elem), width),
        };
        for unit in pieces.chunks((unit(buffer) / width) as usize) {
            let guard = inside[unit[0].first];
            // The producer stalls on these loads, so prefetch the next iterations' part of each row into L2.
            let loaded = unit.iter().flat_map(|piece| {
                let guard = self.b.both(guard, piece.in_bounds).unwrap_or_else(|| b.bool(true));
                self.ptx().load_as("ld.global.L2::256B", guard, element, count, piece.pointer)
            });
            self.hold_back(guard, loaded.collect(), address(unit[0].first));
        }
    }

    fn hold_back(&self, guard: Guard, values: Registers, address: Value) {
        self.state.held_back.borrow_mut().push((guard, values, address));
        if self.state.held_back.borrow().len() > MOST_HELD_BACK {
            self.finish_copies();
        }
    }

    /// Emits the deferred shared stores. Deferring them to the commit lets a slot's global loads be in flight together.
    pub fn finish_copies(&self) {
        for (guard, values, address) in self.state.held_back.take() {
            self.ptx().store(guard, &values, address);
        }
    }

    /// A `SharedLoad` in a layout that has a fast path; `None` for any other.
    pub fn load_at_once(&self, from: Slot, result: ir::Value) -> Option<Registers> {
        let (layout, shape) = (self.layout(result), &self.kernel.ty(result).shape);
        let is_whole = shape.iter().enumerate().all(|(axis, &size)| layout.extent(axis) == size);
        is_whole.then(|| self.load_as_matrices(from, &layout).or_else(|| self.load_dealt_bytes(from, &layout)))?
    }

    /// Reads a warp's `strip`-th group of 16 rows with `ldmatrix`. Returns the words of the thread's upper row, then
    /// those of its lower row. Only the row axis of `layout` is used.
    pub fn load_matrices(&self, from: Slot, layout: &Layout, strip: u32) -> Registers {
        let (b, buffer) = (self.b, &self.kernel.buffers[from.buffer]);
        let start = self.slot_start(from);
        let row = b.add(self.warp_origin(layout, 0), b.and_const(self.lane, 15));
        let origin = [row, b.mul_const(b.shr(self.lane, 4), unit(buffer).into())];
        let first = layout.register_offsets(0)[2 * strip as usize];
        let text = format!("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {}, [$4];", operand_list(0, 4));
        let four = |column| {
            self.ptx().asm(
                &text,
                &[Type::I32; 4],
                0,
                &[b.offset(start, self.swizzled(buffer, origin, [first, column]))],
            )
        };
        let words: Registers = (0..buffer.columns).step_by(2 * unit(buffer) as usize).flat_map(four).collect();
        words.iter().step_by(2).chain(words.iter().skip(1).step_by(2)).copied().collect()
    }

    /// Loads with `ldmatrix`, if the layout is that of a matrix instruction's operand.
    fn load_as_matrices(&self, from: Slot, layout: &Layout) -> Option<Registers> {
        let (buffer, element) =
            (&self.kernel.buffers[from.buffer], self.math.ty(self.kernel.buffers[from.buffer].elem));
        let each = 4 / buffer.elem.bytes();
        let words = [Digit::register(each), Digit::lane(4, 1), Digit::register(buffer.columns / each / 4)];
        let fits = layout.rank() == 2
            && buffer.swizzle > COPY_BYTES
            && layout.digits(0).starts_with(&[Digit::lane(8, 4), Digit::register(2)])
            && layout.digits(1) == Layout::new(vec![words.to_vec()]).digits(0);
        let strips = (0..fits.then(|| layout.register_shape()[0] / 2)?)
            .flat_map(|strip| self.load_matrices(from, layout, strip));
        let elements = |word| {
            let vector = self.b.bitcast(word, element.vector(each));
            (0..each).map(move |lane| self.b.extract(vector, lane))
        };
        Some(strips.flat_map(elements).collect())
    }

    /// If a row's bytes are interleaved across four lanes, each lane reads 16 at once and picks out its own.
    fn load_dealt_bytes(&self, from: Slot, layout: &Layout) -> Option<Registers> {
        let (b, buffer) = (self.b, &self.kernel.buffers[from.buffer]);
        let columns = (layout.rank() == 2 && unit(buffer) == COPY_BYTES).then(|| layout.digits(1))?;
        let &[lanes @ Digit { owner: Owner::Lane { .. }, size: 4 }, Digit { owner: Owner::Register, size }] = columns
        else {
            return None;
        };
        let whole = Layout::new(vec![layout.digits(0).to_vec(), vec![Digit::register(4 * size)]]);
        let address = self.slot_addresses(from, &whole);
        // The selector takes one byte from the word, and three from the zero operand.
        let selector = b.add_const(self.digit(lanes)?, 0x4440);
        let pick = |word| {
            let byte = b.pure_asm("prmt.b32 $0, $1, 0, $2;", "=r,r,r", &[word, selector], &[Type::I32])[0];
            // Told that the upper bytes are zero, LLVM does not clear them again.
            b.intrinsic("llvm.assume", &[b.compare(Predicate::Below, byte, self.int(256))], &[]);
            b.trunc(byte, Type::I8)
        };
        let words =
            (0..whole.registers() as usize).step_by(16).flat_map(|i| self.ptx().load(None, Type::I32, 4, address(i)));
        Some(words.map(pick).collect())
    }
}
