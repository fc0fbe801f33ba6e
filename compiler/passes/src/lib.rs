//! Targets, schedules and the passes that apply them. [`prepare`] and [`schedule`] list the passes in order.
//!
//! No pass knows a kernel or a chip by name, and none does any I/O.

mod analysis;
mod canonicalize;
mod context;
mod edit;
mod launch;
mod lower;
mod pipeline;
mod plan;
mod quirks;
mod refusal;
mod schedule;
mod target;

pub use analysis::dependence::Dependents;
pub use launch::{Count, GpuLaunch, Grid, Launch, Param, Plan, TensorMap};
pub use pipeline::{Prepared, Scheduled, adapt_dots, most_stages, prepare, schedule, schedule_traced, simplified};
pub use plan::explain::{Explanation, Remark};
pub use quirks::Quirk;
pub use refusal::Refusal;
pub use schedule::Schedule;
pub use target::{Card, Cpu, Fragments, Gpu, Machine, Mma, Numbers, Target, Vendor};

/// The decisions behind a scheduled kernel, which a back end must read the same way as the passes did.
pub mod decisions {
    pub use crate::canonicalize::legalize_dots::multiplied_as;
    pub use crate::context::Context;
    pub use crate::lower::allocate::{
        BARRIER_BYTES, MAILBOX_SLOTS, exchange_pitch, reshapes_in_place, sent_bytes, warps_along,
    };
    pub use crate::lower::bulk_stores::store_tiling;
    pub use crate::lower::split_roles::GROUP_WARPS;
    pub use crate::plan::copies::{COPY_BYTES, access_width, copy_layout, is_near, is_weight};
    pub use crate::plan::tiling::{Tiling, is_mxfp4_dot};
}
