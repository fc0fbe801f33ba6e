//! The software pipeliner, for every target. It moves parts of a loop's body to other steps, as the plan's `Overlap` says.
//!
//! | Stage | What runs there | Pass |
//! |---|---|---|
//! | Ahead of the loop's index | Copies, where there is no producer to run ahead with them | `ahead` |
//! | One step ahead | Loads into registers: streamed weights, or those of a kernel that stages nothing | `loads` |
//! | Half a step ahead | The reads of the operands of warp-level instructions | `reads` |
//! | At the index | All else | |
//! | One step behind | A slot's release, or the dots that take another dot's result | `behind` |
//!
//! Within a step, `order` then starts matrix instructions early, and `waits` waits for them late. The other way to overlap
//! copies is by partition and not by stage: `specialize_warps` gives them to other warps. Last, `edges` drops the masks from a loop's
//! interior steps, and `turns` staggers the warpgroups.

pub mod ahead;
pub mod behind;
pub mod edges;
pub mod loads;
pub mod order;
mod reads;
pub mod turns;
pub mod waits;
