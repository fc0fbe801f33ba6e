//! `tables import`: reads SGLang's and vLLM's tuning files.

use crate::flags::{Global, Set};
use crate::outcome::{Error, Outcome, say};
use serde_json::json;
use std::fs;
use std::path::{Path, PathBuf};
use tilewright_tuner::Import;

#[derive(clap::Args)]
pub struct Args {
    /// Files named as E=...,N=...,device_name=....json or N=...,K=..., or folders to search for such
    #[arg(required = true, value_name = "FILE")]
    sources: Vec<PathBuf>,
    // What their names leave out: a layer's `hidden` and `top_k`.
    #[command(flatten)]
    set: Set,
}

pub fn run(args: &Args, global: &Global) -> Result<Outcome, Error> {
    let (folder, settings, mut files) = (global.own_tables()?, args.set.settings()?, Vec::new());
    for source in &args.sources {
        let found = if source.is_dir() { search(source) } else { vec![source.clone()] };
        if found.is_empty() {
            return Err(Error::Input(format!(
                "{} has no file named as E=...,N=....json or N=...,K=....json",
                source.display()
            )));
        }
        files.extend(found);
    }
    // All are read before any is written.
    let imports = files.iter().map(|file| Import::read(file, &settings)).collect::<Result<Vec<_>, _>>()?;
    let (mut described, mut text) = (Vec::new(), String::new());
    for (file, import) in files.iter().zip(&imports) {
        let (path, tokens, missing) = (import.write(&folder)?, import.tokens(), import.missing());
        let shape: String = import.shape.iter().map(|(key, value)| format!(" {key}={value}")).collect();
        text += &format!("{}: {}{shape}, {} token counts\n", file.display(), import.op, tokens.len());
        if let Some(format) = &import.foreign_format {
            say(format!("note: {}: {format} is not a format here, so its configs are tried for any", import.from));
        }
        described.push(json!({
            "file": file.display().to_string(), "path": path.display().to_string(), "op": import.op,
            "shape": import.shape, "tokens": tokens, "missing": missing, "foreign_format": import.foreign_format,
        }));
    }
    text += "Nothing is used until it is measured. `tune` now tries these configs first, and `tune --imported` tunes these shapes.\n";
    if let Some(import) = imports.iter().find(|import| !import.missing().is_empty()) {
        let missing: String = import.missing().iter().map(|key| format!(" {key}=...")).collect();
        text += &format!("For that, import with what the names leave out, as in --set{missing}\n");
    }
    Ok(Outcome::new(json!({ "files": described }), text))
}

/// Links to folders are not followed.
fn search(folder: &Path) -> Vec<PathBuf> {
    let found = fs::read_dir(folder).into_iter().flatten().flatten().flat_map(|entry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => search(&entry.path()),
        _ => Vec::from_iter(Import::is_named(&entry.file_name().to_string_lossy()).then(|| entry.path())),
    });
    let mut found: Vec<_> = found.collect();
    found.sort();
    found
}
