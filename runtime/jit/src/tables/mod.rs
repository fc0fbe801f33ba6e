//! Tuning tables: measured schedules for one device and one version of its toolchain.

mod format;
mod lookup;
mod places;
mod row;
mod table;
mod write;

pub(crate) use lookup::Entry;
pub use lookup::Tables;
pub use places::Found;
pub use row::{Row, Setup};
pub use table::{Table, TableId};
