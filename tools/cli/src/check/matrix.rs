//! `tilewright check matrix`: records as a support matrix.

use crate::outcome::{Error, Outcome};
use serde_json::json;
use std::path::{Path, PathBuf};
use tilewright_gate::{Record, matrix, splice};
use tilewright_jit::{read_text, write_atomically};

const LARGEST_PAGE: usize = 16 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Records, or folders of them
    #[arg(required = true, value_name = "RECORDS")]
    records: Vec<PathBuf>,
    /// Put it in this page, between `<!-- matrix -->` and `<!-- end of matrix -->`
    #[arg(long, value_name = "PAGE.md")]
    into: Option<PathBuf>,
    /// Change nothing, and fail if the page differs
    #[arg(long, requires = "into")]
    verify: bool,
}

fn files(path: &Path) -> Result<Vec<PathBuf>, Error> {
    let Ok(entries) = path.read_dir() else { return Ok(vec![path.into()]) };
    let is_json = |path: &PathBuf| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    let mut files: Vec<_> = entries.flatten().map(|entry| entry.path()).filter(is_json).collect();
    files.sort_by(|a, b| a.file_stem().cmp(&b.file_stem()));
    if files.is_empty() { Err(Error::Input(format!("{} has no records", path.display()))) } else { Ok(files) }
}

pub fn run(args: &Args) -> Result<Outcome, Error> {
    let files = args.records.iter().map(|path| files(path)).collect::<Result<Vec<_>, _>>()?.concat();
    let matrix = matrix(&files.iter().map(|file| Record::read(file)).collect::<Result<Vec<_>, _>>()?);
    let json = json!({ "matrix": matrix });
    let Some(path) = &args.into else { return Ok(Outcome::new(json, matrix)) };
    let (page, name) = (read_text(path, LARGEST_PAGE)?, path.display());
    let new = splice(&page, &matrix).map_err(|why| Error::Input(format!("{name}: {why}")))?;
    if new == page {
        Ok(Outcome::new(json, format!("{name} has the matrix of these records\n")))
    } else if args.verify {
        Ok(Outcome {
            json,
            text: format!("{name} differs from the records, whose matrix is:\n{matrix}"),
            passed: false,
        })
    } else {
        write_atomically(path, new.as_bytes())
            .map_err(|error| Error::Failed(format!("cannot write {name}: {error}")))?;
        Ok(Outcome::new(json, format!("{name} now has the matrix of these records\n")))
    }
}
