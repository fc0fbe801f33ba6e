//! Targets, schedules and the passes that apply them. [`prepare`] and [`schedule`] list the passes in order.
//!
//! No pass knows a kernel or a chip by name, and none does any I/O.

mod allocate;
mod assign_layouts;
mod bulk_stores;
mod choose_loads;
mod context;
mod copies;
mod dead_code;
mod dependence;
mod edit;
mod expand_dots;
mod fuse;
mod legalize_dots;
mod lower_tiles;
mod order_accesses;
mod overlap_launch;
mod pipeline;
mod place_waits;
mod plan;
mod quirks;
mod races;
mod refusal;
mod schedule;
mod share_lookups;
mod simplify;
mod skew_loops;
mod split_loop;
mod split_roles;
mod stage_loads;
mod target;
mod tiling;

pub use dependence::Dependents;
pub use pipeline::{Prepared, Scheduled, most_stages, prepare, schedule, simplified};
pub use plan::{Count, GpuLaunch, Grid, Launch, Param, Plan, TensorMap};
pub use quirks::Quirk;
pub use refusal::Refusal;
pub use schedule::Schedule;
pub use target::{Card, Cpu, Fragments, Gpu, Machine, Mma, Numbers, Target, Vendor};

/// The decisions behind a scheduled kernel, which a back end must read the same way as the passes did.
pub mod decisions {
    pub use crate::allocate::{
        BARRIER_BYTES, MAILBOX_SLOTS, exchange_pitch, reshapes_in_place, sent_bytes, warps_along,
    };
    pub use crate::bulk_stores::store_tiling;
    pub use crate::context::Context;
    pub use crate::copies::{COPY_BYTES, access_width, copy_layout, is_near, is_weight};
    pub use crate::legalize_dots::multiplied_as;
    pub use crate::split_roles::GROUP_WARPS;
    pub use crate::tiling::{Tiling, is_mxfp4_dot, mma_tiling};
}
