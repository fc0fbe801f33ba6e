//! Tuning tables: measured schedules for one device and one version of its toolchain.

mod format;
mod lookup;
mod table;

pub(crate) use lookup::Entry;
pub use lookup::{Found, Tables};
pub use table::{Row, Table, TableId};
