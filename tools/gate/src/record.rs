//! What is kept of a run.

use crate::{Outcome, Profile, Report, Secrets, Status, junit, stored};
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use tilewright_device::{Device, Kind};
use tilewright_jit::{Error, Jit, write_atomically};

const VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// Our version, and a hash of the compiler's sources.
    pub(crate) tilewright: String,
    /// When it started, in UTC.
    pub(crate) time: String,
    pub(crate) ran_on: Backing,
    pub(crate) target: String,
    pub(crate) device: String,
    pub(crate) toolchain: String,
    driver: Option<String>,
    tables: Vec<TableHash>,
    pub model: Option<String>,
    /// The flags that narrowed or changed the run: the pattern of `--only`, and the pairs of `--set`.
    pub only: Option<String>,
    pub set: Vec<String>,
    /// The target's quirks that were switched off.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub no_quirk: Vec<String>,
    /// It was run with `--record`, and so compared nothing with a baseline.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_recording: bool,
    /// The SHA-256 of its profile's file, if it had one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) profile: Option<String>,
    #[serde(flatten)]
    pub(crate) report: Report,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Backing {
    Hardware,
    Simulator,
    Interpreter,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct TableHash {
    is_built_in: bool,
    rows: usize,
    /// The hash of the table as the tuner would write it, so without comments.
    sha256: String,
}

impl Record {
    /// The record of a run that has just begun. It counts as failed until it is finished.
    pub fn begin(device: &Device, jit: &Jit, profile: &Profile) -> Record {
        let (info, id) = (device.info(), jit.hardware().table_id());
        let used = jit.tables().survey().into_iter().filter(|found| found.unused(&id).is_none());
        let tables = used.filter_map(|found| {
            let table = found.table.ok()?;
            Some(TableHash {
                is_built_in: found.folder.is_none(),
                rows: table.rows.len(),
                sha256: stored::sha256(&table.to_toml()),
            })
        });
        Record {
            version: VERSION,
            tilewright: tilewright_codegen::COMPILER.into(),
            time: format!("{:.0}", jiff::Timestamp::now()),
            ran_on: match info.kind {
                Kind::Interpreter | Kind::Simulator => Backing::Interpreter,
                _ if profile.is_simulated() => Backing::Simulator,
                _ => Backing::Hardware,
            },
            target: device.target().name.into(),
            device: info.name.clone(),
            toolchain: info.toolchain.clone(),
            driver: info.driver.clone(),
            tables: tables.collect(),
            model: None,
            only: None,
            set: Vec::new(),
            no_quirk: Vec::new(),
            is_recording: false,
            profile: profile.hash.clone(),
            report: Report::new(vec![Outcome::new("run", Status::Fail, "it did not finish")]),
        }
    }

    /// Its target, and the quirks that it ran without.
    pub(crate) fn variant(&self) -> String {
        if self.no_quirk.is_empty() {
            self.target.clone()
        } else {
            format!("{} without {}", self.target, self.no_quirk.join(", "))
        }
    }

    /// Whether another run's checks are the same experiments. A different timeout does not matter.
    pub(crate) fn is_like(&self, other: &Record) -> bool {
        let [own, others] =
            [self, other].map(|it| Vec::from_iter(it.set.iter().filter(|pair| !pair.starts_with("timeout="))));
        own == others && self.profile == other.profile
    }

    pub fn finished(&self, report: Report) -> Record {
        Record { report, ..self.clone() }
    }

    pub fn read(path: &Path) -> Result<Record, Error> {
        stored::read(path, "record of `check`", VERSION)
    }

    /// Reserves a new file name in a folder, for [`Record::write`].
    pub fn reserve(&self, folder: &Path) -> io::Result<PathBuf> {
        fs::create_dir_all(folder)?;
        let stem = format!("{}-{}", self.target, self.time.replace(['-', ':'], ""));
        let mut paths =
            (1..).map(|n| folder.join(if n == 1 { format!("{stem}.json") } else { format!("{stem}-{n}.json") }));
        let taken = paths.find_map(|path| match File::create_new(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => None,
            created => Some(created.map(|_| path)),
        });
        taken.unwrap_or_else(|| Err(ErrorKind::AlreadyExists.into()))
    }

    /// Writes it as JSON with a line for each check, and as JUnit XML beside that.
    pub fn write(&self, path: &Path, secrets: &Secrets) -> io::Result<()> {
        let mut clean = self.clone();
        let details = clean.report.checks.iter_mut().map(|check| &mut check.detail);
        details.chain(&mut clean.set).chain(&mut clean.model).for_each(|text| *text = secrets.remove_from(text));
        let json = serde_json::to_string(&clean)?.replace("{\"name\":", "\n{\"name\":") + "\n";
        write_atomically(path, json.as_bytes())?;
        write_atomically(&path.with_extension("xml"), junit::xml(&clean)?.as_bytes())
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use serde_json::{Value, json};

    const FIXTURE: &str = include_str!("fixtures/record-v1.json");

    pub fn fixture() -> Record {
        stored::parse(FIXTURE, "record", VERSION).unwrap()
    }

    #[test]
    fn version_1_opens_whole() {
        assert_eq!(json!(fixture()), serde_json::from_str::<Value>(FIXTURE).unwrap());
    }
}
