//! How a caller asks for schedules, and the report on those that were chosen.

use crate::error::Result;
use crate::{Built, CacheUse, Error};
use serde::{Deserialize, Serialize};
use std::fmt;
use tilewright_passes::{Quirk, Remark, Schedule};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Choice {
    /// The schedule from a tuning table, or else the cost model's.
    #[default]
    Best,
    /// The cost model's, whatever the tables hold.
    Model,
    /// As `Best`, with these fields overridden. A tuning parameter is set in each kernel that has it; any other field
    /// is set in each kernel with a dot, or in all kernels if none has one. If the table's other fields do not fit with
    /// them, the cost model picks those.
    Flag(Vec<(String, u32)>),
    /// One for each kernel, in order.
    Exact(Vec<Schedule>),
}

impl Choice {
    /// From the text of `--schedule`, as `stages=3,BM=64`.
    pub fn parse(text: &str) -> Result<Choice> {
        let mut fields: Vec<(String, u32)> = Vec::new();
        for field in text.split(',').map(str::trim).filter(|field| !field.is_empty()) {
            let parsed =
                field.split_once('=').and_then(|(name, value)| Some((name.trim(), value.trim().parse().ok()?)));
            let Some((name, value)) = parsed else {
                return Err(Error::Input(format!("--schedule takes NAME=WHOLE_NUMBER, as in stages=3, not `{field}`")));
            };
            if fields.iter().any(|(other, earlier)| other.eq_ignore_ascii_case(name) && *earlier != value) {
                return Err(Error::Input(format!("--schedule gives `{name}` two values")));
            }
            fields.push((name.to_owned(), value));
        }
        Ok(if fields.is_empty() { Choice::Best } else { Choice::Flag(fields) })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Table,
    Model,
    /// The caller set some or all of it.
    Flag,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// One kernel's entry in the JSON of `compile` and `run`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Report {
    pub name: String,
    pub schedule: Schedule,
    pub schedule_from: Origin,
    pub cache: CacheUse,
    /// The target's workarounds that were applied.
    pub quirks: Vec<Quirk>,
    pub remarks: Vec<Remark>,
}

#[derive(Clone, Debug)]
pub struct Chosen {
    pub built: Built,
    pub report: Report,
    /// The file that the schedule is from, if it is a table's.
    pub table: Option<String>,
}
