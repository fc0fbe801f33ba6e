//! The NVIDIA back end: warp specialisation, TMA and `wgmma`, `tcgen05` or `mma.sync` from Hopper on; `cp.async` and `mma.sync` before.

mod access;
mod cluster_sum;
mod int4;
mod isa;
mod mma;
mod mma_sync;
mod narrow;
mod overlap;
mod pipelines;
mod ptx;
mod queue;
mod slots;
mod stale_reads;
mod strips;
mod tcgen05;
mod tensor_memory;
mod tma;
mod tma_edge;
mod tma_ragged;
mod tma_store;
mod turns;

pub use stale_reads::separate_stale_reads;

use crate::Release;
use crate::gpu::{Block, GLOBAL, PartitionEmitter, SHARED, entry_name, own_params, param_type};
use crate::mlir::{Builder, Predicate, Type};
use isa::Nvidia;
use ptx::Ptx;
use tilewright_ir::Partition;
use tilewright_passes::{Gpu, GpuLaunch, Overlap, Param, Scheduled};

/// A tensor map is passed by value, and used where it lies in constant memory.
const TENSOR_MAP: &str = "llvm.byval = !llvm.array<128 x i8>, llvm.align = 64 : i64, nvvm.grid_constant";

/// The oldest release of CUDA that assembles a GPU's code, and LLVM's name for that release's version of PTX.
pub fn ptx_version(gpu: &Gpu) -> (Release, &'static str) {
    let (minor, feature) = match gpu.compute_capability {
        0..=80 => (0, "+ptx80"),
        89 => (4, "+ptx84"),
        90 if gpu.paths.is_empty() => (3, "+ptx83"),
        90..=120 => (8, "+ptx87"),
        _ => (9, "+ptx88"),
    };
    (Release { major: 12, minor }, feature)
}

/// What the PTX is written for. Before Hopper, later cards can assemble it too.
pub fn ptx_target(gpu: &Gpu) -> String {
    if gpu.compute_capability < 90 { format!("sm_{}", gpu.compute_capability) } else { gpu.processor.clone() }
}

pub fn emit(b: &Builder, scheduled: &Scheduled) -> GpuLaunch {
    let Scheduled { kernel, grid, gpu, .. } = scheduled;
    let mut params: Vec<Param> = Vec::new();
    let edges: Vec<_> = kernel.ops(kernel.body).filter_map(|op| tma_edge::edge_map(kernel, gpu, op)).collect();
    let maps = kernel.ops(kernel.body).filter_map(|op| tma::tensor_map(kernel, gpu, op));
    for map in maps.chain(edges.iter().map(|(_, map)| map.clone())).map(Param::Map) {
        params.extend((!params.contains(&map)).then_some(map));
    }
    params.extend(own_params(scheduled));
    params.extend(scheduled.shared.mailbox.map(|_| Param::Queue));
    params.extend(
        gpu.overlaps_launches.then(|| Param::Overlap(Overlap::of(kernel, scheduled.launches_dependents_at_once))),
    );
    let signature = params.iter().map(|param| match param {
        Param::Map(_) => (Type::PTR, TENSOR_MAP),
        param => param_type(b, kernel, param),
    });

    let threads = scheduled.warps * gpu.lanes;
    let (block_shape, cluster_shape) =
        (format!("array<i32: {threads}>"), format!("array<i32: {}, 1, 1>", grid.cluster));
    // `minctasm` also fixes the register count at entry, without which ptxas ignores `setmaxnreg`.
    let resident = format!("{} : i32", scheduled.least_resident);
    let mut attributes = vec![("nvvm.kernel", "unit"), ("nvvm.reqntid", &block_shape), ("nvvm.minctasm", &resident)];
    attributes.extend((grid.cluster > 1).then_some(("nvvm.cluster_dim", &*cluster_shape)));
    let entry = entry_name(kernel);

    kernel.file.iter().for_each(|path| b.record_lines(path, &entry));
    b.function(&entry, &signature.collect::<Vec<_>>(), &attributes, |values| {
        let (ptx, lanes) = (Ptx(b), b.i32(gpu.lanes.cast_signed()));
        if !edges.is_empty() {
            b.device_global(tma_edge::ZEROS, tma_edge::ZERO_BYTES, GLOBAL, true);
        }
        let thread = ptx.special("tid.x");
        let shared = b.external_global("shared_memory", 0, 1024, SHARED);
        let warp = b.rem(ptx.uniform(b.div(thread, lanes)), b.i32(gpu.max_warps.cast_signed()));
        let lane = b.rem(thread, lanes);
        let isa = Nvidia { rank: b.rem(ptx.special("ctaid.x"), b.i32(grid.cluster.cast_signed())) };
        let params = params.iter().cloned().zip(values.iter().copied()).collect();
        let block = Block::new(b, isa, scheduled, params, [shared, warp, lane]);
        // The next kernel could take the columns of tensor memory, and then wait for this one. So it starts only once this has them.
        let allocates = scheduled.shared.products.is_some();
        if gpu.overlaps_launches && !allocates {
            block.launch_dependents_if_early();
        }
        block.set_up_barriers(thread);
        if allocates {
            block.launch_dependents_if_early();
        }
        block.run_partitions();
        None
    });
    let (shared_bytes, dependent) = (scheduled.shared.bytes, gpu.overlaps_launches);
    GpuLaunch { entry, params, grid: grid.clone(), threads, shared_bytes, dependent }
}

impl Block<'_, Nvidia> {
    fn ptx(&self) -> Ptx<'_> {
        Ptx(self.b)
    }

    fn run_partition(&self, number: usize) {
        let emitter = PartitionEmitter::run(self, number);
        emitter.finish_pipelines();
        emitter.finish_cluster_sums();
        emitter.finish_tma_stores();
    }

    /// Each partition is one arm of a single branch, which is the form in which ptxas honours `setmaxnreg`.
    fn run_partitions(&self) {
        let b = self.b;
        let within = |partition: &Partition| {
            b.compare(Predicate::Below, self.warp, self.int(partition.first_warp + partition.warps))
        };
        let trade = |partition: &Partition, direction: &str| {
            if let Some(registers) = partition.registers {
                self.ptx().run(&format!("setmaxnreg.{direction}.sync.aligned.u32 {registers};"), &[]);
            }
        };
        let [consumer, producer] = &self.scheduled.partitions[..] else {
            return self.run_partition(0);
        };
        let compute = || {
            trade(consumer, "inc");
            self.run_partition(0);
            vec![]
        };
        let copy = || {
            trade(producer, "dec");
            b.when(within(producer), || self.run_partition(1));
            vec![]
        };
        b.if_else(within(consumer), &[], compute, copy);
    }
}
