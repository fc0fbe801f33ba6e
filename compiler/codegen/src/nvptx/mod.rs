//! Per-thread MLIR for NVIDIA GPUs, from a scheduled kernel.
//!
//! The passes have made every decision. Here a tile becomes the list of one thread's registers, in the order of its
//! layout, and each instruction becomes what one thread does for it.

mod access;
mod bulk;
mod cluster_sum;
mod exchange;
mod mma;
mod narrow;
mod ptx;
mod queue;
mod reduce;
mod rings;
mod role;
mod scaled;
mod slots;
mod threads;

use crate::elementwise::{Elementwise, Hardware};
use crate::mlir::{Builder, Predicate, Type, Value};
use ptx::Ptx;
use role::RoleEmitter;
use tilewright_ir::{Arg, Facts, Role, Tensor};
use tilewright_passes::decisions::Context;
use tilewright_passes::{Gpu, GpuLaunch, Param, Scheduled};

/// A tensor map is passed by value, and used where it lies in constant memory.
const TENSOR_MAP: &str = "llvm.byval = !llvm.array<128 x i8>, llvm.align = 64 : i64, nvvm.grid_constant";

/// What all the threads of a block have in common, and who this one is.
pub struct Block<'a> {
    b: &'a Builder,
    ptx: Ptx<'a>,
    math: Elementwise<'a>,
    cx: Context<'a>,
    scheduled: &'a Scheduled,
    facts: Facts,
    params: Vec<(Param, Value)>,
    shared: Value,
    warp: Value,
    lane: Value,
    /// The block's place in its cluster.
    rank: Value,
}

pub fn emit(b: &Builder, scheduled: &Scheduled, gpu: &Gpu) -> GpuLaunch {
    let (kernel, grid) = (&scheduled.kernel, &scheduled.grid);
    let (math, cx) = (Elementwise::new(b, Hardware::GPU), Context { gpu, schedule: &scheduled.schedule });
    let mut params: Vec<Param> = Vec::new();
    for map in kernel.ops(kernel.body).filter_map(|op| bulk::tensor_map(kernel, gpu, op)).map(Param::Map) {
        params.extend((!params.contains(&map)).then_some(map));
    }
    params.extend(kernel.tensors.keys().map(Param::Pointer).chain(kernel.args.keys().map(Param::Arg)));
    params.extend(scheduled.shared.mailbox.map(|_| Param::Queue));
    let signature = params.iter().map(|param| match param {
        Param::Map(_) => (Type::PTR, TENSOR_MAP),
        Param::Pointer(_) | Param::Queue => (Type::pointer(ptx::GLOBAL), "llvm.align = 16 : i64"),
        Param::Blocks => (Type::I32, ""),
        Param::Arg(arg) => (math.ty(kernel.args[*arg].elem), ""),
    });

    let threads = scheduled.warps * gpu.lanes;
    let (block_shape, cluster_shape) =
        (format!("array<i32: {threads}>"), format!("array<i32: {}, 1, 1>", grid.cluster));
    // This also fixes the registers at entry, without which ptxas ignores the trade between roles.
    let resident = format!("{} : i32", scheduled.schedule.resident);
    let mut attributes = vec![("nvvm.kernel", "unit"), ("nvvm.reqntid", &block_shape), ("nvvm.minctasm", &resident)];
    attributes.extend((grid.cluster > 1).then_some(("nvvm.cluster_dim", &*cluster_shape)));
    // The prefix keeps a kernel's name apart from PTX's own words.
    let entry = format!("tile_{}", kernel.name);

    b.function(&entry, &signature.collect::<Vec<_>>(), &attributes, |values| {
        let (ptx, lanes) = (Ptx(b), b.i32(gpu.lanes.cast_signed()));
        let thread = ptx.special("tid.x");
        let block = Block {
            b,
            ptx,
            math,
            cx,
            scheduled,
            facts: Facts::of(kernel),
            params: params.iter().cloned().zip(values.iter().copied()).collect(),
            shared: b.external_global("shared_memory", 0, 1024, ptx::SHARED),
            warp: b.rem(ptx.uniform(b.div(thread, lanes)), b.i32(gpu.max_warps.cast_signed())),
            lane: b.rem(thread, lanes),
            rank: b.rem(ptx.special("ctaid.x"), b.i32(grid.cluster.cast_signed())),
        };
        block.set_up_inbox(thread);
        block.set_up_mailbox(thread);
        block.set_up_rings(thread);
        block.run_roles();
        None
    });
    GpuLaunch { entry, params, grid: grid.clone(), threads, shared_bytes: scheduled.shared.bytes, dependent: true }
}

impl Block<'_> {
    fn param(&self, wanted: &Param) -> Value {
        self.params.iter().find(|(param, _)| param == wanted).expect("the signature has every parameter").1
    }

    fn pointer(&self, tensor: Tensor) -> Value {
        self.param(&Param::Pointer(tensor))
    }

    fn arg(&self, arg: Arg) -> Value {
        self.param(&Param::Arg(arg))
    }

    fn int(&self, value: u32) -> Value {
        self.b.i32(value.cast_signed())
    }

    /// A place in shared memory.
    fn shared_at(&self, offset: Value) -> Value {
        self.b.offset(self.shared, offset)
    }

    /// Each role is one arm of one branch, which is the form in which ptxas honours a trade of registers.
    fn run_roles(&self) {
        let b = self.b;
        let within = |role: &Role| b.compare(Predicate::Below, self.warp, self.int(role.first_warp + role.warps));
        let trade = |role: &Role, direction: &str| {
            if let Some(registers) = role.registers {
                self.ptx.run(&format!("setmaxnreg.{direction}.sync.aligned.u32 {registers};"), &[]);
            }
        };
        let [consumer, producer] = &self.scheduled.roles[..] else {
            return RoleEmitter::run(self, 0);
        };
        let compute = || {
            trade(consumer, "inc");
            RoleEmitter::run(self, 0);
            vec![]
        };
        let copy = || {
            trade(producer, "dec");
            b.when(within(producer), || RoleEmitter::run(self, 1));
            vec![]
        };
        b.if_else(within(consumer), &[], compute, copy);
    }
}
