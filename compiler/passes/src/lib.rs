//! Targets, schedules and the passes that apply them. [`prepare`] and [`schedule`] list the passes in order.
//!
//! No pass knows a kernel or a chip by name, and none does any I/O.

mod analysis;
mod canonicalize;
mod context;
mod driver;
mod edit;
mod fusion;
mod launch;
mod lower;
pub mod plan;
mod quirks;
mod refusal;
mod schedule;
mod target;

pub use analysis::alignment::COPY_BYTES;
pub use analysis::coverage::overwritten;
pub use analysis::dependence::Dependents;
pub use analysis::masks::edge_work;
pub use canonicalize::legalize_dots::multiplied_as;
pub use context::Context;
pub use driver::{
    Prepared, Scheduled, legalize, most_stages, prepare, prepare_traced, schedule, schedule_traced, simplified,
};
pub use fusion::fuse_kernels;
pub use launch::{Count, GpuLaunch, Grid, Launch, LaunchPlan, Overlap, Param, TensorMap, Workspace};
pub use plan::explain::{Explanation, Remark};
pub use plan::{KernelPlan, Planner};
pub use quirks::Quirk;
pub use refusal::Refusal;
pub use schedule::Schedule;
pub use target::{Card, Cpu, Fragments, Gpu, Machine, Mma, NativePath, Numbers, Target, Vendor};

/// Where things lie in registers and in shared memory. These are facts about a scheduled kernel, and decide nothing.
pub mod geometry {
    pub use crate::analysis::alignment::is_near;
    pub use crate::lower::allocate::{exchange_pitch, reshapes_in_place, sent_bytes, warps_along};
    pub use crate::lower::realign::realigned_unit;
    pub use crate::plan::buffers::{copy_layout, run_layout};
    pub use crate::plan::shared_memory::{BARRIER_BYTES, MAILBOX_SLOTS};
    pub use crate::plan::tensor_memory::{PRODUCTS_IN_FLIGHT, scale_columns};
    pub use crate::plan::tiling::Tiling;
}
