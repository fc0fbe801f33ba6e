//! Targets, schedules and the passes that apply them.

mod plan;
mod refusal;
mod schedule;
mod target;

pub use plan::{Count, GpuLaunch, Grid, Launch, Param, Plan, TensorMap};
pub use refusal::Refusal;
pub use schedule::Schedule;
pub use target::{Cpu, Gpu, Machine, Mma, Target};
