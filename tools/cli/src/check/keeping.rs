//! Where a run's record and its baseline are kept.

use super::Args;
use crate::outcome::{Error, say};
use std::path::{Path, PathBuf};
use tilewright_gate::{Record, Report, Secrets};
use tilewright_jit::Jit;

/// The baseline's path. It is `None` if no file is named and the user has no home folder.
pub fn baseline_path(args: &Args, jit: &Jit) -> Result<Option<PathBuf>, Error> {
    let id = jit.hardware().table_id();
    let file = id.path(Path::new("")).with_extension("json");
    let usual = || Some(dirs::data_dir()?.join("tilewright/baselines").join(&id.arch).join(file.file_name()?));
    match args.baseline.clone().or_else(usual) {
        None if args.record => Err(Error::Input("there is no folder for the user's data; give --baseline FILE".into())),
        path => Ok(path),
    }
}

/// Writes the record of one run. It first writes a failing record, so that a crash leaves a failure behind.
pub struct Keeper {
    record: Record,
    secrets: Secrets,
    path: Option<PathBuf>,
}

impl Keeper {
    pub fn open(folder: Option<&Path>, record: Record, secrets: Secrets) -> Result<Keeper, Error> {
        let begin = |folder: &Path| {
            let path = record.reserve(folder).and_then(|path| record.write(&path, &secrets).map(|()| path));
            path.map_err(|error| format!("cannot write a record in {}: {error}", folder.display()))
        };
        let path = match folder {
            Some(folder) => Some(begin(folder).map_err(Error::Input)?),
            None => {
                let usual = dirs::state_dir().ok_or("there is no folder for a record".to_owned());
                let path = usual.and_then(|folder| begin(&folder.join("tilewright/records")));
                path.inspect_err(|why| say(format!("note: {why}; --output DIR names another"))).ok()
            }
        };
        Ok(Keeper { record, secrets, path })
    }

    pub fn keep(&self, report: &Report) -> Result<Record, Error> {
        let record = self.record.finished(report.clone());
        if let Some(path) = &self.path {
            let failed = |error| Error::Failed(format!("cannot write {}: {error}", path.display()));
            record.write(path, &self.secrets).map_err(failed)?;
            say(format!("the record is in {}, with JUnit XML beside it", path.display()));
        }
        Ok(record)
    }

    /// Deletes the record of a run that was refused before it began.
    pub fn discard(&self) {
        for path in self.path.iter().flat_map(|path| [path.clone(), path.with_extension("xml")]) {
            let _ = std::fs::remove_file(path);
        }
    }
}
