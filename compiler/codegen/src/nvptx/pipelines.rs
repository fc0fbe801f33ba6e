//! Pipelines as pairs of `mbarrier`s.
//!
//! A slot's *full* barrier expects one `expect_tx` arrival from each warp that starts TMA copies, and one arrival from each producer
//! thread for each other copy engine. Its *empty* barrier expects one from each consumer warp of each block that shares
//! the slot.

use super::Nvidia;
use crate::gpu::{Block, Cursor, PartitionEmitter};
use crate::mlir::{Guard, Predicate, Type, Value};
use std::collections::{BTreeSet, HashSet};
use tilewright_ir::{Buffer, Engine, Op, Pipeline};
use tilewright_passes::Param;
use tilewright_passes::geometry::BARRIER_BYTES;

/// What fills each slot of a pipeline.
#[derive(Default)]
struct Filling {
    tma_bytes: u32,
    /// Whether all the producer's warps start TMA copies, and not just its first.
    by_warps: bool,
    by_async: bool,
    by_threads: bool,
    /// Whether a matrix instruction reads what `cp.async` wrote, and what ordinary stores wrote. Both need a proxy
    /// fence.
    async_operand: bool,
    threads_operand: bool,
}

impl Block<'_, Nvidia> {
    fn filling(&self, pipeline: Pipeline) -> Filling {
        let (kernel, mut filling) = (&self.scheduled.kernel, Filling::default());
        // Either of two branches may fill a buffer.
        let mut filled = HashSet::new();
        for op in kernel.ops(kernel.body) {
            match *op {
                Op::Copy { to, .. }
                    if kernel.buffers[to.buffer].pipeline != Some(pipeline) || !filled.insert(to.buffer) => {}
                Op::Copy { ref from, to, engine: Engine::Tma { .. } } => {
                    filling.by_warps |= from.mode.run > 1;
                    filling.tma_bytes += kernel.buffers[to.buffer].slot_bytes();
                }
                Op::Copy { to, engine: Engine::Async, .. } => {
                    filling.by_async = true;
                    filling.async_operand |= !self.is_read_by_threads(|buffer| buffer == to.buffer);
                }
                Op::Copy { to, engine: Engine::Threads, .. } => {
                    filling.by_threads = true;
                    filling.threads_operand |= !self.is_read_by_threads(|buffer| buffer == to.buffer);
                }
                _ => {}
            }
        }
        filling
    }

    fn is_read_by_threads(&self, among: impl Fn(Buffer) -> bool) -> bool {
        let kernel = &self.scheduled.kernel;
        !self.gpu.has_async_mma()
            || kernel.ops(kernel.body).any(|op| matches!(op, Op::SharedLoad(slot) if among(slot.buffer)))
    }

    pub fn full_barrier(&self, pipeline: Pipeline, slot: Value) -> Value {
        let first = self.scheduled.shared.barriers[pipeline.as_u32() as usize];
        self.shared_at(self.b.add_const(self.b.mul_const(slot, BARRIER_BYTES.into()), first.into()))
    }

    fn empty_barrier(&self, pipeline: Pipeline, slot: Value) -> Value {
        self.full_barrier(pipeline, self.b.add_const(slot, self.scheduled.kernel.pipelines[pipeline].slots.into()))
    }

    /// The blocks that share a pipeline's slots.
    fn sharers(&self, pipeline: Pipeline) -> u32 {
        let kernel = &self.scheduled.kernel;
        if kernel.pipelines[pipeline].clustered { kernel.cluster } else { 1 }
    }

    pub fn set_up_barriers(&self, thread: Value) {
        let (b, kernel) = (self.b, &self.scheduled.kernel);
        let (consumer, producer) = match &self.scheduled.partitions[..] {
            [consumer, producer] => (consumer, producer),
            [only] if kernel.cluster > 1 || self.scheduled.shared.products.is_some() => (only, only),
            _ => return,
        };
        b.when(b.compare(Predicate::Eq, thread, self.int(producer.first_warp * self.gpu.lanes)), || {
            for (_, map) in self.params.iter().filter(|(param, _)| matches!(param, Param::Map(_))) {
                self.ptx().run("prefetch.tensormap [$0];", &[*map]);
            }
        });
        b.when(b.compare(Predicate::Eq, thread, self.int(0)), || {
            self.set_up_inbox();
            self.set_up_mailbox();
            self.set_up_product_barriers();
            self.set_go_ahead(0);
            for (pipeline, data) in &kernel.pipelines {
                let Filling { tma_bytes, by_warps, by_async, by_threads, .. } = self.filling(pipeline);
                let each_thread = u32::from(by_async) + u32::from(by_threads);
                let issuers = if by_warps { producer.warps } else { u32::from(tma_bytes > 0) };
                let fillers = issuers + each_thread * producer.warps * self.gpu.lanes;
                for slot in (0..data.slots).map(|slot| self.int(slot)) {
                    self.ptx().init_barrier(self.full_barrier(pipeline, slot), fillers);
                    self.ptx()
                        .init_barrier(self.empty_barrier(pipeline, slot), consumer.warps * self.sharers(pipeline));
                }
            }
        });
        self.ptx().run("fence.mbarrier_init.release.cluster;", &[]);
        self.allocate_columns();
        if kernel.cluster > 1 {
            // The fence has released the barriers' initialisation. An arrival with release semantics would flush to the
            // whole GPU.
            self.ptx().run("barrier.cluster.arrive.relaxed.aligned;", &[]);
            self.ptx().run("barrier.cluster.wait.aligned;", &[]);
        } else {
            self.ptx().run("bar.sync 0;", &[]);
        }
    }
}

impl PartitionEmitter<'_, Nvidia> {
    /// Advances to the next slot, and returns its index and phase parity.
    fn next_slot(&self, pipeline: Pipeline) -> (Value, Value) {
        let (b, counter) = (self.b, self.state.laps[pipeline.as_u32() as usize]);
        let ((slot, wraps), lap) = (self.advance(pipeline, Cursor::Leading), b.load(Type::I32, counter, 4));
        b.store(b.xor(lap, b.zext(wraps, Type::I32)), counter, 4);
        (slot, lap)
    }

    /// Runs `body` in the partition's first warp alone.
    pub fn in_first_warp(&self, body: impl FnOnce()) {
        if self.partition.warps == 1 {
            body()
        } else {
            self.b.when(self.b.compare(Predicate::Eq, self.warp, self.int(0)), body)
        }
    }

    /// Runs `body` in the one thread that issues the partition's TMA copies.
    pub fn in_issuer(&self, body: impl FnOnce()) {
        self.in_first_warp(|| self.b.when(self.ptx().elect(), body));
    }

    fn await_empty(&self, pipeline: Pipeline) -> Value {
        let ((slot, lap), filling) = (self.next_slot(pipeline), self.filling(pipeline));
        let wait = || self.ptx().await_phase(self.empty_barrier(pipeline, slot), self.b.xor(lap, self.int(1)));
        // A warp that copies nothing must not wait: the pipeline could lap it, and it would mistake the phase.
        if filling.by_warps || filling.by_async || filling.by_threads {
            wait()
        } else {
            self.in_first_warp(wait)
        }
        slot
    }

    pub fn acquire(&self, pipeline: Pipeline) -> Value {
        let (slot, Filling { tma_bytes: bytes, by_warps, .. }) = (self.await_empty(pipeline), self.filling(pipeline));
        if by_warps {
            // Every warp arrives, so that the pipeline cannot lap one that has no rows.
            let own =
                self.b.select(self.b.compare(Predicate::Eq, self.warp, self.int(0)), self.int(bytes), self.int(0));
            let announce = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;";
            self.ptx().run_if(Some(self.ptx().elect()), announce, &[self.full_barrier(pipeline, slot), own]);
        } else if bytes > 0 {
            let announce = format!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {bytes};");
            self.in_issuer(|| self.ptx().run(&announce, &[self.full_barrier(pipeline, slot)]));
        }
        slot
    }

    pub fn commit(&self, pipeline: Pipeline) {
        let (filling, full) =
            (self.filling(pipeline), self.full_barrier(pipeline, self.advance(pipeline, Cursor::Trailing).0));
        if filling.by_async {
            self.ptx().run("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", &[full]);
        }
        if filling.by_threads {
            self.finish_copies();
        }
        if filling.threads_operand {
            self.ptx().fence_async_proxy();
        }
        if filling.by_threads {
            self.ptx().run("mbarrier.arrive.shared::cta.b64 _, [$0];", &[full]);
        }
    }

    pub fn wait(&self, pipeline: Pipeline) -> Value {
        let (b, (slot, lap), seen) =
            (self.b, self.next_slot(pipeline), self.state.seen_full[pipeline.as_u32() as usize]);
        b.when(b.compare(Predicate::Eq, b.load(Type::I32, seen, 4), self.int(0)), || {
            self.ptx().await_phase(self.full_barrier(pipeline, slot), lap);
            self.fence_operands(pipeline, None);
        });
        b.store(self.int(0), seen, 4);
        slot
    }

    /// Tests the next slot's full barrier. If that has completed, the next `wait` is skipped.
    pub fn peek(&self, pipeline: Pipeline) {
        let (b, number) = (self.b, pipeline.as_u32() as usize);
        let (slot, lap) = (self.slot_at(pipeline, Cursor::Leading), b.load(Type::I32, self.state.laps[number], 4));
        let is_full = self.ptx().test_phase(self.full_barrier(pipeline, slot), lap);
        self.fence_operands(pipeline, Some(is_full));
        b.store(b.zext(is_full, Type::I32), self.state.seen_full[number], 4);
    }

    /// The consumer issues the proxy fence for `cp.async` data, because the producer never sees those copies complete.
    fn fence_operands(&self, pipeline: Pipeline, guard: Guard) {
        if self.filling(pipeline).async_operand {
            self.ptx().fence_async_proxy_if(guard);
        }
    }

    /// Lane `i` arrives on the empty barrier of block `i` of the cluster.
    pub fn release(&self, pipeline: Pipeline) {
        let empty = self.empty_barrier(pipeline, self.advance(pipeline, Cursor::Trailing).0);
        if self.is_read_by_threads(|buffer| self.kernel.buffers[buffer].pipeline == Some(pipeline)) {
            self.ptx().sync_warp();
        }
        let tells = Some(self.b.compare(Predicate::Below, self.lane, self.int(self.sharers(pipeline))));
        if self.sharers(pipeline) == 1 {
            return self.ptx().run_if(tells, "mbarrier.arrive.shared::cta.b64 _, [$0];", &[empty]);
        }
        self.ptx().arrive_at(tells, empty, self.b.rem(self.lane, self.int(self.sharers(pipeline))));
    }

    /// The producer must not exit until its copies have completed and no other block will arrive on its barriers.
    pub fn finish_pipelines(&self) {
        let b = self.b;
        let acquired = self
            .kernel
            .ops(self.partition.body)
            .filter_map(|op| if let Op::Acquire(pipeline) = *op { Some(pipeline) } else { None });
        for pipeline in acquired.collect::<BTreeSet<_>>() {
            if self.filling(pipeline).by_async {
                self.ptx().run("cp.async.wait_all;", &[]);
            }
            if self.sharers(pipeline) > 1 {
                b.for_loop(b.i32(0), self.int(self.kernel.pipelines[pipeline].slots), b.i32(1), &[], |_, _| {
                    self.await_empty(pipeline);
                    vec![]
                });
            }
        }
    }
}
