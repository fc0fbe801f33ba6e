//! One cluster of a scheduled kernel. Each step picks at random among the events that could happen next: a partition
//! runs an instruction that interacts with others, a copy completes, or an `Mma` reads its operands.
//!
//! A partition treats an `Mma` as incomplete until an `MmaWait` covers it, however early it really ran. So ordering
//! bugs within one partition are found with every seed.

mod tensor_memory;

use super::Random;
use super::dot::{Rows, dot};
use super::memory::{Memory, Who, Window};
use super::pipelines::Shared;
use super::product::{Product, Source, Sums, scaled};
use super::sums::{Workspace, total};
use super::thread::{Data, Thread};
use crate::fault::{Checked, require};
use crate::print::Printer;
use crate::{Buffer, Engine, Fault, Inst, Kernel, Op, Operand, Pipeline, Slot, TmemOp, Value, View};
use rand::RngExt;
use rand::seq::IndexedRandom;
use std::collections::{HashMap, VecDeque};
use tensor_memory::TensorMemory;

/// One partition of one block.
struct Actor<'k> {
    thread: Thread<'k>,
    /// Its block's rank in the cluster.
    rank: usize,
    /// The instruction that it has stopped at; `None` at the end.
    next: Option<Inst>,
    incomplete: VecDeque<Product>,
    /// How many of `incomplete` have been computed.
    computed: usize,
    completed: u64,
    stops_reserving: bool,
    /// The buffers outside pipelines that its next `Barrier` orders.
    touched: Vec<Buffer>,
    tensor_memory: TensorMemory,
}

/// An asynchronous copy in flight into one block's slot, starting at element `first` of the slot.
struct Transfer {
    inst: Inst,
    from: Window,
    rank: usize,
    pipeline: Pipeline,
    to: (Buffer, u64),
    first: usize,
}

#[derive(Clone, Copy)]
enum Event {
    Step(usize),
    Land(usize),
    Multiply(usize),
}

pub(super) struct Cluster<'k> {
    kernel: &'k Kernel,
    first_block: u32,
    block_count: u32,
    actors: Vec<Actor<'k>>,
    blocks: Vec<Shared<'k>>,
    transfers: Vec<Transfer>,
    /// For each buffer and turn, the view that some blocks have multicast, and how many have.
    multicasts: HashMap<(Buffer, u64), (Window, u32)>,
    workspace: &'k mut Workspace,
}

impl<'k> Cluster<'k> {
    pub fn new(kernel: &'k Kernel, number: u32, block_count: u32, workspace: &'k mut Workspace) -> Cluster<'k> {
        let first_block = number * kernel.cluster;
        let partitions = kernel.insts[kernel.regions[kernel.body].insts[0]].op.regions();
        let actor = |rank: u32, partition| Actor {
            thread: Thread::new(kernel, partition, first_block + rank),
            rank: rank as usize,
            next: None,
            incomplete: VecDeque::new(),
            computed: 0,
            completed: 0,
            stops_reserving: false,
            touched: Vec::new(),
            tensor_memory: TensorMemory::default(),
        };
        let actors = (0..kernel.cluster)
            .flat_map(|rank| partitions.iter().map(move |&partition| actor(rank, partition)))
            .collect();
        let blocks = (0..kernel.cluster).map(|_| Shared::new(kernel)).collect();
        Cluster {
            kernel,
            first_block,
            block_count,
            actors,
            blocks,
            transfers: Vec::new(),
            multicasts: HashMap::new(),
            workspace,
        }
    }

    pub fn run(mut self, memory: &mut Memory, random: &mut Random) -> Result<(), Fault> {
        for actor in &mut self.actors {
            actor.next = actor.thread.run(memory)?;
        }
        while let Some(&event) = self.events().choose(random) {
            match event {
                Event::Step(id) => {
                    let Some(inst) = self.actors[id].next else { continue };
                    self.execute(id, inst, memory, random).map_err(|reason| Fault::at(self.kernel, inst, &reason))?;
                    let together = is_collective(&self.kernel.insts[inst].op);
                    for (other, actor) in self.actors.iter_mut().enumerate() {
                        if other == id || (together && actor.next == Some(inst)) {
                            actor.next = actor.thread.run(memory)?;
                        }
                    }
                }
                Event::Land(transfer) => self.land(transfer, memory)?,
                Event::Multiply(id) => self.multiply(id),
            }
        }
        self.check_finished().map_err(|reason| Fault::new(self.kernel, &reason))
    }

    fn events(&self) -> Vec<Event> {
        let mut events: Vec<_> = (0..self.transfers.len()).map(Event::Land).collect();
        for (id, actor) in self.actors.iter().enumerate() {
            events.extend(actor.next.filter(|&inst| self.is_ready(actor, inst)).map(|_| Event::Step(id)));
            events.extend((actor.computed < actor.incomplete.len()).then_some(Event::Multiply(id)));
        }
        events
    }

    fn is_ready(&self, actor: &Actor, inst: Inst) -> bool {
        let own = &self.blocks[actor.rank];
        match self.kernel.insts[inst].op {
            Op::Acquire(pipeline) | Op::Wait(pipeline) if self.kernel.pipelines[pipeline].local => true,
            Op::PipelineBarrier { pipeline, pending } => {
                pending.is_none_or(|pending| own.has_landed(pipeline, pending))
            }
            Op::Acquire(pipeline) => {
                let blocks =
                    if self.kernel.pipelines[pipeline].clustered { &self.blocks } else { std::slice::from_ref(own) };
                blocks.iter().all(|block| block.is_free(pipeline, own.pipelines[pipeline].acquired))
            }
            Op::Wait(pipeline) => own.next_is_full(pipeline),
            Op::MmaWait { pending, .. } => actor.incomplete.len() - actor.computed <= pending as usize,
            ref op if is_collective(op) => {
                self.actors.iter().filter(|other| other.next == Some(inst)).count() == self.blocks.len()
            }
            _ => true,
        }
    }

    fn check_finished(&self) -> Checked {
        let stuck = self.actors.iter().filter_map(|actor| {
            let (block, inst) = (self.first_block as usize + actor.rank, actor.next?);
            Some(format!("block {block} at `{}`", Printer::new(self.kernel).heading(inst)))
        });
        let stuck: Vec<_> = stuck.collect();
        require!(stuck.is_empty(), "deadlock: {}", stuck.join(", "));
        self.blocks.iter().try_for_each(Shared::check_drained)?;
        require!(
            self.actors.iter().all(|actor| actor.incomplete.is_empty()),
            "a partition ends with an incomplete mma"
        );
        self.actors.iter().try_for_each(|actor| actor.tensor_memory.check_freed())
    }

    fn execute(&mut self, id: usize, inst: Inst, memory: &Memory, random: &mut Random) -> Checked {
        let kernel = self.kernel;
        let results = &kernel.insts[inst].results;
        let actor = &mut self.actors[id];
        let shared = &mut self.blocks[actor.rank];
        match kernel.insts[inst].op {
            Op::BlockCount => actor.thread.set(results[0], self.block_count.into()),
            Op::Acquire(pipeline) => actor.thread.set(results[0], shared.acquire(pipeline)?.into()),
            Op::Reserve(pipeline) => actor.thread.set(results[0], shared.reserve(pipeline)?.into()),
            Op::StopsReserving { pipeline, .. } => {
                // The previous kernel finishes at a random time.
                actor.stops_reserving |= shared.is_all_reserved(pipeline) || random.random_ratio(1, 4);
                actor.thread.set(results[0], u32::from(actor.stops_reserving).into());
            }
            Op::WasReserved(pipeline) => {
                let cursors = &shared.pipelines[pipeline];
                actor.thread.set(results[0], u32::from(cursors.acquired <= cursors.reserved).into());
            }
            Op::Copy { ref from, to, engine } => self.copy(id, inst, from, to, engine, memory)?,
            Op::Commit(pipeline) => shared.commit(pipeline)?,
            Op::Wait(pipeline) => actor.thread.set(results[0], shared.wait(pipeline)?.into()),
            Op::PipelineBarrier { pipeline, pending } => shared.pass_barrier(pipeline, pending),
            Op::Release(pipeline) => {
                let turn = shared.release(pipeline)?;
                let freed =
                    |(buffer, held): (Buffer, u64)| kernel.buffers[buffer].pipeline == Some(pipeline) && held == turn;
                require!(!actor.reads().any(freed), "the slot is released while an incomplete mma reads it");
            }
            Op::Stagger => shared.stagger(true)?,
            Op::Unstagger => shared.stagger(false)?,
            Op::Barrier => {
                require!(!shared.is_staggered(), "staggered warps do not meet at a barrier");
                actor.thread.pass_barrier();
                actor.tensor_memory.pass_barrier();
                actor.touched.drain(..).for_each(|buffer| shared.unordered[buffer] = Default::default());
            }
            Op::SharedStore { value, to }
                if let Some((pipeline, slot)) = kernel.buffers[to.buffer].pipeline.zip(to.slot) =>
            {
                let turn = shared.filling(pipeline, actor.thread.int(slot))?;
                shared.take_bytes(to.buffer, |_| false)?;
                shared.contents(to.buffer, turn).copy_from_slice(actor.thread.get(value).bits());
            }
            Op::SharedStore { value, to: Slot { buffer: to, .. } } => {
                require!(actor.reads().all(|(buffer, _)| buffer != to), "an incomplete mma reads {to}");
                require!(!shared.unordered[to].read, "there is no barrier between the last reader of {to} and this");
                shared.take_bytes(to, |other| actor.reads().any(|(buffer, _)| buffer == other))?;
                shared.contents(to, 0).copy_from_slice(actor.thread.get(value).bits());
                shared.unordered[to].written = true;
                actor.touched.push(to);
            }
            Op::Mma { a, b, acc, .. } => {
                let promise = actor.start(kernel, shared, [a, b], Sums::Whole(actor.thread.get(acc).clone()))?;
                actor.thread.set(results[0], promise);
            }
            Op::StripMma { a, b, strip, plan } => {
                let promise = actor.start(kernel, shared, [a, b], Sums::Strip(strip, plan))?;
                actor.thread.set(results[0], promise);
            }
            Op::LoadBand { from, band, plan } => {
                let (turn, count) = (actor.turn(kernel, shared, from)?, (plan.band_rows() * plan.depth) as usize);
                let rows = &shared.contents(from.buffer, turn)[band as usize * count..][..count];
                actor.thread.set(results[0], rows.to_vec().into());
            }
            Op::LoadOperand { from, transposed, part: [part, _], .. } => {
                let (turn, pitch) = (actor.turn(kernel, shared, from)?, kernel.buffers[from.buffer].columns as usize);
                let ([rows, depth], held) =
                    ([0, 1].map(|axis| kernel.ty(results[0]).shape[axis] as usize), shared.contents(from.buffer, turn));
                let places = (0..rows * depth).map(|i| (i / depth, part as usize * depth + i % depth));
                let tile: Vec<u32> =
                    places.map(|(row, k)| held[if transposed { k * pitch + row } else { row * pitch + k }]).collect();
                actor.thread.set(results[0], tile.into());
            }
            Op::BlockScaledMma { codes, scales, acc, .. } => {
                let bits = |value| actor.thread.get(value).bits();
                let [a, b] = [0, 1].map(|side| -> Checked<Rows> {
                    let [codes, scales] = [codes, scales].map(|both| (bits(both[side]), kernel.ty(both[side])));
                    scaled(codes, scales).map(|(numbers, ty)| Rows::new(&numbers, ty.elem, &ty.shape, false))
                });
                let sums = dot(&a?, &b?, bits(acc));
                actor.thread.set(results[0], sums.into());
            }
            Op::WorkspaceSum { ref values, slot, part, parts } => {
                let own: Vec<_> = values.iter().map(|&value| actor.thread.get(value).bits().to_vec()).collect();
                let place = [actor.thread.int(part), parts.cast_signed()];
                let all = self.workspace.leave(actor.thread.int(slot), place, own.clone())?;
                for (i, &result) in results[..values.len()].iter().enumerate() {
                    let sum = |all: &Vec<Vec<Vec<u32>>>| total(kernel.ty(result).elem, all.iter().map(|it| &it[i][..]));
                    actor.thread.set(result, all.as_ref().map_or_else(|| vec![u32::MAX; own[i].len()], sum).into());
                }
                actor.thread.set(results[values.len()], u32::from(all.is_some()).into());
            }
            Op::MmaWait { pending, ref values } => {
                actor.complete(kernel, shared, pending as usize);
                for (&value, &result) in values.iter().zip(results) {
                    let data = match actor.thread.get(value) {
                        Data::Promised(promise) if promise.number < actor.completed => promise.bits.get(),
                        _ => None,
                    };
                    actor.thread.set(result, data.unwrap_or(actor.thread.get(value)).clone());
                }
            }
            Op::SharedLoad(slot) => {
                let turn = actor.turn(kernel, shared, slot)?;
                actor.thread.set(results[0], shared.contents(slot.buffer, turn).to_vec().into());
            }
            Op::ScaledMma { a, b, scale, acc, .. } => {
                require!(actor.incomplete.is_empty(), "an mma is incomplete");
                let operands = [actor.source(kernel, shared, a)?, actor.source(kernel, shared, b)?];
                let zeros = vec![0; actor.thread.get(acc).bits().len()].into();
                let product = Product::new(operands, Sums::Whole(zeros), 0);
                let [scale, acc] =
                    [scale, acc].map(|value| actor.thread.get(value).bits().iter().map(|&x| f32::from_bits(x)));
                let terms = product.compute(kernel, shared).into_iter().zip(scale).zip(acc);
                let sums: Vec<u32> =
                    terms.map(|((x, scale), acc)| f32::from_bits(x).mul_add(scale, acc).to_bits()).collect();
                actor.thread.set(results[0], sums.into());
                actor.incomplete.push_back(product);
                actor.computed += 1;
                actor.complete(kernel, shared, 0);
            }
            Op::ClusterSum(ref values) => {
                values.iter().zip(results).for_each(|(&value, &sum)| self.sum(inst, value, sum))
            }
            Op::Tmem(ref op) => self.use_tensor_memory(id, inst, op)?,
            _ => return Err("a partition cannot run this".into()),
        }
        Ok(())
    }

    /// Adds up `value` in the first of the actors that stand at `inst`, and poisons it in the others.
    fn sum(&mut self, inst: Inst, value: Value, result: Value) {
        let mut actors: Vec<_> = self.actors.iter_mut().filter(|actor| actor.next == Some(inst)).collect();
        let total = total(self.kernel.ty(value).elem, actors.iter().map(|actor| actor.thread.get(value).bits()));
        for actor in &mut actors {
            actor.thread.set(result, if actor.rank == 0 { total.clone() } else { vec![u32::MAX; total.len()] }.into());
        }
    }

    fn copy(&mut self, id: usize, inst: Inst, from: &View, to: Slot, engine: Engine, memory: &Memory) -> Checked {
        let Actor { ref thread, rank, .. } = self.actors[id];
        let (pipeline, slot) =
            self.kernel.buffers[to.buffer].pipeline.zip(to.slot).ok_or("it copies to no pipeline")?;
        let turn = self.blocks[rank].filling(pipeline, thread.int(slot))?;
        self.blocks[rank].take_bytes(to.buffer, |_| false)?;
        let (from, to) = (thread.window(from, memory), (to.buffer, turn));
        if engine != (Engine::Tma { multicast: true }) {
            self.blocks[rank].owe(pipeline, turn, 1);
            self.transfers.push(Transfer { inst, from, rank, pipeline, to, first: 0 });
            return Ok(());
        }
        let (agreed, count) = self.multicasts.entry(to).or_insert_with(|| (from.clone(), 0));
        require!(*agreed == from, "the blocks of the cluster multicast different views");
        *count += 1;
        if *count == self.kernel.cluster {
            self.multicasts.remove(&to);
        }
        self.blocks[rank].owe(pipeline, turn, self.kernel.cluster.into());
        let share = from.places.len() / self.blocks.len();
        let first = rank * share;
        let from = Window { tensor: from.tensor, places: from.places[first..][..share].to_vec() };
        let deliveries =
            (0..self.blocks.len()).map(|rank| Transfer { inst, from: from.clone(), rank, pipeline, to, first });
        self.transfers.extend(deliveries);
        Ok(())
    }

    fn land(&mut self, transfer: usize, memory: &mut Memory) -> Result<(), Fault> {
        let Transfer { inst, from, rank, pipeline, to: (buffer, turn), first } = self.transfers.swap_remove(transfer);
        let bits = memory.load(&from, Who { unit: self.first_block + rank as u32, barriers: None });
        let bits = bits.map_err(|reason| Fault::at(self.kernel, inst, &reason))?;
        self.blocks[rank].contents(buffer, turn)[first..][..bits.len()].copy_from_slice(&bits);
        self.blocks[rank].owe(pipeline, turn, -1);
        Ok(())
    }

    /// Computes an actor's oldest `Mma` that has not been computed yet.
    fn multiply(&mut self, id: usize) {
        let actor = &mut self.actors[id];
        let product = &actor.incomplete[actor.computed];
        product.result.bits.get_or_init(|| product.compute(self.kernel, &mut self.blocks[actor.rank]).into());
        actor.computed += 1;
    }
}

/// Whether all blocks of the cluster run it together.
fn is_collective(op: &Op) -> bool {
    matches!(op, Op::ClusterSum(_)) || matches!(op, Op::Tmem(TmemOp::Mma { plan, .. }) if plan.is_paired)
}

impl Actor<'_> {
    /// Starts a matrix instruction, and gives the promise of its result.
    fn start(&mut self, kernel: &Kernel, shared: &Shared, [a, b]: [Operand; 2], sums: Sums) -> Checked<Data> {
        let operands = [self.source(kernel, shared, a)?, self.source(kernel, shared, b)?];
        Ok(self.push(Product::new(operands, sums, self.next_number())))
    }

    fn next_number(&self) -> u64 {
        self.completed + self.incomplete.len() as u64
    }

    fn push(&mut self, product: Product) -> Data {
        let result = Data::Promised(product.result.clone());
        self.incomplete.push_back(product);
        result
    }

    /// The buffers and turns that its incomplete `Mma`s read.
    fn reads(&self) -> impl Iterator<Item = (Buffer, u64)> {
        self.incomplete.iter().flat_map(|product| product.reads.iter().copied())
    }

    fn source(&self, kernel: &Kernel, shared: &Shared, operand: Operand) -> Checked<Source> {
        match operand {
            Operand::Registers(value) => {
                Ok(Source::Registers(self.thread.get(value).clone(), kernel.ty(value).clone()))
            }
            Operand::Shared { slot, transposed } => {
                Ok(Source::Shared { buffer: slot.buffer, turn: self.turn(kernel, shared, slot)?, transposed })
            }
        }
    }

    /// The turn in which it holds a slot. Fails if it may not read the slot.
    fn turn(&self, kernel: &Kernel, shared: &Shared, Slot { buffer, slot }: Slot) -> Checked<u64> {
        require!(!shared.unordered[buffer].written, "there is no barrier between the store to {buffer} and this");
        let in_pipeline = kernel.buffers[buffer].pipeline.zip(slot);
        in_pipeline.map_or(Ok(0), |(pipeline, slot)| shared.draining(pipeline, self.thread.int(slot)))
    }

    /// Retires all but the last `pending` `Mma`s. Those of the partition's other warps may still be running, so a
    /// buffer that they read is not free until the next `Barrier`.
    fn complete(&mut self, kernel: &Kernel, shared: &mut Shared, pending: usize) {
        for product in self.incomplete.drain(..self.incomplete.len().saturating_sub(pending)) {
            self.tensor_memory.complete(&product.columns);
            for (buffer, _) in
                product.reads.into_iter().filter(|&(buffer, _)| kernel.buffers[buffer].pipeline.is_none())
            {
                shared.unordered[buffer].read = true;
                self.touched.push(buffer);
            }
            self.computed -= 1;
            self.completed += 1;
        }
    }
}
