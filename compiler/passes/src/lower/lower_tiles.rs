//! Lowers `Tiles` to a loop in which each cluster takes every n-th tile, for any number n of clusters, or the next
//! from a queue.
//!
//! The last axis runs fastest, unless `band` folds the last two. The blocks of a cluster take neighbouring tiles.
//! Where the axis does not divide among them, a spare block repeats the last tile, to do its share of the copies,
//! and stores nothing.
//!
//! Where split-K goes through the workspace, clusters take the parts of tiles in turn, and each tile has a slot. If the tiles are more
//! than the slots, each of that many blocks has a slot, and takes all parts of its tiles. The sums are the same either way.

use crate::Count;
use crate::context::Context;
use crate::edit::{Renames, rebuild_all, tiles};
use tilewright_ir::BinaryOp::{Add, And, Max, Min, Mul, Sub, UDiv, URem};
use tilewright_ir::{
    Builder, CompareOp, Elem, Facts, Inst, InstData, Kernel, MAX_DIM, Op, Region, Type, Value, workspace_slots,
};

/// Returns how many clusters have work, if the host can tell.
pub fn lower_tiles(kernel: &mut Kernel, cx: Context) -> Option<Count> {
    let (inst, mut counts, body) = tiles(kernel).expect("a tile-level kernel has a `Tiles`");
    let (cluster, axis, band) =
        (cx.schedule.cluster.cast_signed(), cx.schedule.cluster_axis as usize, cx.schedule.band);
    let parts = cx.splits_through_workspace().then_some(cx.schedule.split);
    counts.truncate(counts.len() - usize::from(parts.is_some()));
    let blocks_per_tile = if parts.is_some() { 1 } else { cx.schedule.split.cast_signed() };
    kernel.cluster = cx.schedule.cluster * blocks_per_tile.cast_unsigned();
    let (top, facts) = (kernel.body, Facts::of(kernel));
    let most = counts.iter().fold(1i64, |product, &count| product.saturating_mul(facts.get(count).max.max(0)));
    let may_overflow = most > MAX_DIM.into();
    // A slot that was filled before the tiles is released after them.
    let place = kernel.regions[top].insts.iter().position(|&other| other == inst).expect("`Tiles` is at the top");
    let after: Vec<_> = kernel.regions[top].insts.drain(place..).skip(1).collect();
    let mut b = Builder::new(kernel, top);
    b.line = b.kernel.insts[inst].line;
    let int = Type::scalar(Elem::I32);

    let mut sizes: Vec<Value> = counts.iter().map(|&count| b.binary_const(Max, count, 0)).collect();
    let unrounded = sizes.clone();
    if cluster > 1 {
        // A count that is past the limit stays so, and does not wrap around.
        let capped = b.binary_const(Min, sizes[axis], MAX_DIM.cast_signed() + 1);
        let rounded = b.binary_const(Add, capped, cluster - 1);
        sizes[axis] = b.binary_const(UDiv, rounded, cluster);
    }
    let total = product(&mut b, &sizes);
    let busy = Count::of(b.kernel, total);
    if busy.is_none() && may_overflow {
        check_count(&mut b, &unrounded);
    }
    let (block, blocks) = (b.value(Op::BlockId, int.clone()), b.value(Op::BlockCount, int.clone()));
    let (first, stride) = [block, blocks].map(|value| b.binary_const(UDiv, value, cluster * blocks_per_tile)).into();
    let dealer = parts.map(|parts| Dealer::new(&mut b, parts, cluster, total, [first, stride]));
    let count = dealer.as_ref().map_or_else(|| turns(&mut b, total, first, stride), |dealer| dealer.steps);

    let steps = b.nest(&[int], |b, params| {
        let mut renames = Renames::default();
        let number = if let Some(dealer) = &dealer {
            let [number, part, slot] = dealer.deal(b, params[0]);
            renames.add(b.kernel.regions[body].params[counts.len()], part);
            let (first_slot, rank) = (b.binary_const(Mul, slot, cluster), rank_in_cluster(b, cluster));
            let slot = b.binary(Add, first_slot, rank);
            let has_sums = give_slot(b.kernel, body, slot);
            store_only_if(b.kernel, body, has_sums);
            number
        } else {
            let skipped = b.binary(Mul, params[0], stride);
            if cx.schedule.queue == 1 { params[0] } else { b.binary(Add, first, skipped) }
        };
        let number = grouped_by_chiplet(b, cx, number, total);
        let mut indices = coordinates(b, number, &sizes, band);
        if cluster > 1 {
            let (base, rank) = (b.binary_const(Mul, indices[axis], cluster), rank_in_cluster(b, cluster));
            indices[axis] = b.binary(Add, base, rank);
            let real = b.compare(CompareOp::Lt, indices[axis], counts[axis]);
            store_only_if(b.kernel, body, real);
        }
        if blocks_per_tile > 1 {
            let (rank, zero) = (rank_in_cluster(b, blocks_per_tile), b.constant(0));
            let has_sums = b.compare(CompareOp::Eq, rank, zero);
            store_only_if(b.kernel, body, has_sums);
        }
        for (i, (index, &count)) in indices.into_iter().zip(&counts).enumerate() {
            let index = clamp_index(b, index, count);
            renames.add(b.kernel.regions[body].params[i], index);
        }
        for inst in b.kernel.regions[body].insts.clone() {
            renames.apply_within(b.kernel, inst);
            b.append(inst);
        }
        vec![]
    });
    b.effect(match cx.schedule.queue {
        0 => Op::For { count, init: vec![], body: steps },
        _ => Op::Claim { first, stride, count: total, body: steps },
    });
    kernel.regions[top].insts.extend(after);
    let times = |tiles: Count, parts: u32| Count::Binary(Mul, tiles.into(), Count::Const(parts.cast_signed()).into());
    busy.map(|tiles| parts.into_iter().fold(tiles, times))
}

/// How many of the numbers below `total` are `first` plus a multiple of `stride`.
fn turns(b: &mut Builder, total: Value, first: Value, stride: Value) -> Value {
    let left = b.binary(Sub, total, first);
    let left = b.binary(Add, left, stride);
    let left = b.binary_const(Sub, left, 1);
    b.binary(UDiv, left, stride)
}

/// Deals the parts of tiles to blocks. A cluster counts as one block here, with one tile and one slot.
struct Dealer {
    parts: i32,
    /// Whether each tile has a slot.
    is_spread: Value,
    block: Value,
    /// The blocks that take part.
    workers: Value,
    steps: Value,
}

impl Dealer {
    fn new(b: &mut Builder, parts: u32, cluster: i32, total: Value, [block, blocks]: [Value; 2]) -> Dealer {
        let (slots, parts) = (b.constant(workspace_slots(parts).cast_signed() / cluster), parts.cast_signed());
        let (is_spread, with_slots) = (b.compare(CompareOp::Le, total, slots), b.binary(Min, blocks, slots));
        let (workers, all_parts) = (b.select(is_spread, blocks, with_slots), b.binary_const(Mul, total, parts));
        let (spread, own) = (turns(b, all_parts, block, blocks), b.binary(Min, block, with_slots));
        let (tiles, works, zero) =
            (turns(b, total, own, with_slots), b.compare(CompareOp::Lt, block, slots), b.constant(0));
        let whole = b.binary_const(Mul, tiles, parts);
        let whole = b.select(works, whole, zero);
        Dealer { parts, is_spread, block, workers, steps: b.select(is_spread, spread, whole) }
    }

    /// The tile, the part and the slot of a block's step.
    fn deal(&self, b: &mut Builder, step: Value) -> [Value; 3] {
        let round = b.binary_const(UDiv, step, self.parts);
        let round = b.select(self.is_spread, step, round);
        let skipped = b.binary(Mul, round, self.workers);
        let item = b.binary(Add, self.block, skipped);
        let (shared, counter) = (b.binary_const(UDiv, item, self.parts), b.select(self.is_spread, item, step));
        let part = b.binary_const(URem, counter, self.parts);
        [b.select(self.is_spread, shared, item), part, b.select(self.is_spread, shared, self.block)]
    }
}

/// Completes a tile's `WorkspaceSum`, and returns whether the block has the sums.
fn give_slot(kernel: &mut Kernel, body: Region, given: Value) -> Value {
    let insts = kernel.walk(body);
    let complete = |inst: Inst| {
        let InstData { op: Op::WorkspaceSum { slot, .. }, results, .. } = &mut kernel.insts[inst] else { return None };
        *slot = given;
        results.last().copied()
    };
    insts.into_iter().find_map(complete).expect("a split loop has its sum")
}

fn product(b: &mut Builder, factors: &[Value]) -> Value {
    factors[1..].iter().fold(factors[0], |product, &factor| b.binary(Mul, product, factor))
}

/// The device's own check of a count that the host cannot know. The product in `f32` shows whether the exact one has
/// wrapped around.
fn check_count(b: &mut Builder, sizes: &[Value]) {
    let floats: Vec<_> = sizes.iter().map(|&size| b.cast(size, Elem::F32)).collect();
    let (exact, rough) = (product(b, sizes), product(b, &floats));
    let (limit, rough_limit) = (b.constant(MAX_DIM.cast_signed()), b.constant(1.5 * MAX_DIM as f32));
    let (is_within, is_near) = (b.compare(CompareOp::Le, exact, limit), b.compare(CompareOp::Le, rough, rough_limit));
    let holds = b.binary(And, is_within, is_near);
    b.effect(Op::CheckCount(holds));
}

pub fn rank_in_cluster(b: &mut Builder, blocks: i32) -> Value {
    let block = b.value(Op::BlockId, Type::scalar(Elem::I32));
    b.binary_const(URem, block, blocks)
}

/// Keeps an index in `0..count`. Even where it cannot stray, this states its range for later passes.
pub fn clamp_index(b: &mut Builder, index: Value, count: Value) -> Value {
    let count = b.binary_const(Max, count, 1);
    let last = b.binary_const(Sub, count, 1);
    let index = b.binary_const(Max, index, 0);
    b.binary(Min, index, last)
}

/// Blocks are dealt to chiplets in turn. This permutes the numbers below `total` so that each chiplet gets runs of
/// neighbours; those after the last whole round of runs stay.
fn grouped_by_chiplet(b: &mut Builder, cx: Context, number: Value, total: Value) -> Value {
    let (chiplets, run) = (cx.gpu.chiplets.cast_signed(), cx.schedule.chiplet_run.cast_signed());
    if run == 1 {
        return number;
    }
    let inside = b.binary_const(URem, number, chiplets * run);
    let (chiplet, turn) = (b.binary_const(URem, inside, chiplets), b.binary_const(UDiv, inside, chiplets));
    let (round, skipped) = (b.binary(Sub, number, inside), b.binary_const(Mul, chiplet, run));
    let (start, end) = (b.binary(Add, round, skipped), b.binary_const(Add, round, chiplets * run));
    let (moved, is_whole) = (b.binary(Add, start, turn), b.compare(CompareOp::Le, end, total));
    b.select(is_whole, moved, number)
}

/// The indices of tile `number`.
fn coordinates(b: &mut Builder, number: Value, sizes: &[Value], band: u32) -> Vec<Value> {
    // The loop runs only if every size is positive, but a division may be hoisted out of it.
    let sizes: Vec<Value> = sizes.iter().map(|&size| b.binary_const(Max, size, 1)).collect();
    let mut rest = number;
    let mut indices = Vec::new();
    for &size in sizes[1..].iter().rev() {
        indices.push(b.binary(URem, rest, size));
        rest = b.binary(UDiv, rest, size);
    }
    indices.push(rest);
    indices.reverse();
    if let ([.., row, column], &[.., rows, columns], 2..) = (&mut indices[..], &sizes[..], band) {
        let inside = b.binary_const(URem, *row, band.cast_signed());
        let top = b.binary(Sub, *row, inside);
        let place = b.binary(Mul, inside, columns);
        let place = b.binary(Add, place, *column);
        let height = b.binary(Sub, rows, top);
        let height = b.binary_const(Min, height, band.cast_signed());
        let down = b.binary(URem, place, height);
        (*row, *column) = (b.binary(Add, top, down), b.binary(UDiv, place, height));
    }
    indices
}

fn store_only_if(kernel: &mut Kernel, region: Region, condition: Value) {
    let stores = kernel.ops(region).filter(|op| op.writes_tensor());
    let written: Vec<_> = stores.filter_map(Op::view).map(|view| view.tensor).collect();
    rebuild_all(kernel, region, |b, inst| match &b.kernel.insts[inst].op {
        Op::Store(..) | Op::TmaStore { .. } => b.when(condition, |b| b.append(inst)),
        Op::Load(view) if written.contains(&view.tensor) => {
            let both = view.only_if.map_or(condition, |earlier| b.binary(And, earlier, condition));
            b.kernel.insts[inst].op.view_mut().expect("it is a load").only_if = Some(both);
            b.append(inst);
        }
        _ => b.append(inst),
    });
}
