//! From PTX to a cubin, and the audit of the assembler's log.
//!
//! The assembler spills, serialises `wgmma` and ignores `setmaxnreg` with no more than a note. Each slows a kernel
//! down, so each is reported, and the search for a default schedule tries further candidates.

use crate::Error;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::{env, fmt, fs};
use tilewright_passes::Refusal;

/// The environment variable that names the `ptxas` to use.
pub const PTXAS_VARIABLE: &str = "TILEWRIGHT_PTXAS";

/// A release of CUDA.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release {
    pub major: i32,
    pub minor: i32,
}

impl Release {
    /// Parses a version such as `13.0` or `13.0.88`.
    pub fn parse(version: &str) -> Option<Release> {
        let mut numbers = version.split('.').map(|number| number.parse().ok());
        Some(Release { major: numbers.next()??, minor: numbers.next()?? })
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// A cubin with the assembler's verbose log. If a driver does not expose its cubin, `cubin` holds the PTX instead.
pub struct Assembled {
    pub cubin: Vec<u8>,
    pub log: String,
}

/// Assembles PTX for the named architecture, or gives the error log.
pub type Link = dyn Fn(&str, &str) -> Result<Assembled, String> + Send + Sync;

/// What turns PTX into a cubin. Other targets need none, and ignore it.
#[derive(Clone, Default)]
pub enum Assembler {
    /// The binary is the PTX itself, and is not audited.
    #[default]
    None,
    Ptxas {
        path: PathBuf,
        /// As `13.0.88`.
        version: String,
    },
    /// The linker in the NVIDIA driver.
    Driver { version: String, link: Arc<Link> },
}

/// What the assembler says that one thread of a kernel uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    pub registers: u32,
    pub spill_bytes: u32,
    pub stack_bytes: u32,
    /// Whether it serialised `wgmma`s, or ignored `setmaxnreg`.
    pub is_serialized: bool,
    /// Whether it is warp-specialised with `setmaxnreg`, and so persistent.
    pub trades_registers: bool,
}

/// The assembler spills the values that are used least first. In a persistent kernel, so few bytes belong to its loop over tiles.
const HARMLESS_SPILL: u32 = 32;

impl Resources {
    /// Describes the spill or serialisation, if there was one that matters.
    pub fn loss(self) -> Option<String> {
        let Resources { registers, spill_bytes, is_serialized, trades_registers, .. } = self;
        let cause = match (spill_bytes, is_serialized) {
            (0, false) => return None,
            (..=HARMLESS_SPILL, false) if trades_registers => return None,
            (0, true) => "the assembler serialised the matrix instructions".to_owned(),
            _ => format!("each thread spills {spill_bytes} bytes beyond its {registers} registers"),
        };
        Some(cause + ". Use smaller tiles or more warps")
    }
}

/// Names the assembler and its version, for people and for cache keys.
impl fmt::Display for Assembler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Assembler::None => f.write_str("none"),
            Assembler::Ptxas { version, .. } => write!(f, "ptxas {version}"),
            Assembler::Driver { version, .. } => write!(f, "driver {version}"),
        }
    }
}

impl Assembler {
    /// The `ptxas` that [`PTXAS_VARIABLE`] names, which must work; else the first that works on `PATH`, under
    /// `CUDA_HOME` or under `/usr/local/cuda`; else `None`. The value `none` also gives `None`. A `ptxas` older than
    /// `oldest` counts as not working.
    pub fn find_ptxas(oldest: Release) -> Result<Option<Assembler>, Error> {
        if let Some(path) = env::var_os(PTXAS_VARIABLE).filter(|path| !path.is_empty()) {
            if path == "none" {
                return Ok(None);
            }
            let named = |error| Error::Assembler(format!("{error} (set by {PTXAS_VARIABLE})"));
            return Assembler::ptxas_at(Path::new(&path), oldest).map(Some).map_err(named);
        }
        let path = env::var_os("PATH").unwrap_or_default();
        let toolkits = env::var_os("CUDA_HOME").map(PathBuf::from).into_iter().chain(["/usr/local/cuda".into()]);
        let folders = env::split_paths(&path).chain(toolkits.map(|toolkit| toolkit.join("bin")));
        let mut files = folders.map(|folder| folder.join("ptxas")).filter(|file| file.is_file());
        Ok(files.find_map(|file| Assembler::ptxas_at(&file, oldest).ok()))
    }

    fn ptxas_at(path: &Path, oldest: Release) -> Result<Assembler, String> {
        let banner = run(Command::new(path).arg("--version"))?;
        let version = banner.split_once(", V").and_then(|(_, rest)| rest.split_whitespace().next());
        let version = version.ok_or_else(|| format!("`{}` does not answer as ptxas does", path.display()))?;
        if Release::parse(version).is_none_or(|release| release < oldest) {
            return Err(format!("`{}` is of CUDA {version}, and the target needs {oldest} or newer", path.display()));
        }
        Ok(Assembler::Ptxas { path: path.to_owned(), version: version.to_owned() })
    }

    /// The audited cubin, unless there is no assembler.
    pub(crate) fn assemble(&self, ptx: &str, arch: &str) -> Result<Option<(Vec<u8>, Resources)>, Error> {
        let assembled = match self {
            Assembler::None => return Ok(None),
            Assembler::Ptxas { path, .. } => run_ptxas(path, ptx, arch),
            Assembler::Driver { link, .. } => link(ptx, arch),
        };
        let Assembled { cubin, log } = assembled.map_err(blame)?;
        Ok(Some((cubin, Resources { trades_registers: ptx.contains("setmaxnreg"), ..audit(&log)? })))
    }
}

/// Gives all that the command prints.
fn run(command: &mut Command) -> Result<String, String> {
    let program = command.get_program().display().to_string();
    let output = command.output().map_err(|error| format!("cannot run `{program}`: {error}"))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() { Ok(text) } else { Err(format!("`{program}` failed ({}): {text}", output.status)) }
}

fn run_ptxas(ptxas: &Path, ptx: &str, arch: &str) -> Result<Assembled, String> {
    let no_file = |error| format!("cannot use a temporary file in {}: {error}", env::temp_dir().display());
    let folder = tempfile::tempdir().map_err(no_file)?;
    let (source, cubin) = (folder.path().join("kernel.ptx"), folder.path().join("kernel.cubin"));
    fs::write(&source, ptx).map_err(no_file)?;
    let log = run(Command::new(ptxas)
        .args(["-v", "--generate-line-info", "--gpu-name", arch, "-o"])
        .args([&cubin, &source]))?;
    Ok(Assembled { cubin: fs::read(&cubin).map_err(no_file)?, log })
}

/// An instruction that needs more registers than a thread may have is the schedule's fault.
fn blame(log: String) -> Error {
    match log.lines().find_map(|line| line.split_once("(C7602)")) {
        Some((_, note)) => {
            Refusal::new(format!("each thread has too few registers: (C7602){}", note.trim_end())).into()
        }
        None => Error::Assembler(log),
    }
}

fn audit(log: &str) -> Result<Resources, Error> {
    // Every figure is the word before its unit.
    let figure = |unit: &str| {
        let before = |(at, _)| log[..at].split_whitespace().next_back()?.parse::<u32>().ok();
        log.match_indices(unit).filter_map(before).max()
    };
    let silent = || Error::Assembler(format!("its log does not say how many registers the kernel uses: {log}"));
    Ok(Resources {
        registers: figure(" registers").ok_or_else(silent)?,
        spill_bytes: figure(" bytes spill stores").unwrap_or(0),
        stack_bytes: figure(" bytes stack frame").unwrap_or(0),
        is_serialized: log.contains("(C75"),
        ..Resources::default()
    })
}
