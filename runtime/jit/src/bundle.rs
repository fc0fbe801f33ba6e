//! Compiled ops in one movable file. A context that has a bundle takes every op from it, and compiles nothing.
//!
//! The file is a line that names the format and its version, a SHA-256 of the rest in hexadecimal on a line, a line
//! of JSON, and then the binaries. It holds machine code, so it must be trusted as a program is.

use crate::error::Result;
use crate::store::Key;
use crate::{CacheUse, Chosen, Error, Jit, Origin, Report, Work, write_atomically};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use tilewright_codegen::{BinaryKind, COMPILER, Compiled};
use tilewright_passes::{LaunchPlan, Machine, Schedule};

const FIRST_LINE: &str = "tilewright bundle 1";
const LARGEST_FILE: u64 = 1 << 30;

pub struct Bundle {
    index: Index,
    binaries: Vec<Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
struct Index {
    compiler: String,
    target: String,
    /// A hash of all that the compiler knows of the target, such as a CPU's features.
    features: String,
    /// The number of processors that the ops were arranged for, which decides how some of them split their work.
    processors: u32,
    binaries: Vec<Binary>,
    /// Each op's kernels, keyed by a hash of everything that determines them.
    ops: BTreeMap<String, Vec<Kernel>>,
}

#[derive(Serialize, Deserialize)]
struct Binary {
    kind: BinaryKind,
    plan: LaunchPlan,
    bytes: usize,
}

#[derive(Serialize, Deserialize)]
struct Kernel {
    binary: usize,
    schedule: Schedule,
    origin: Origin,
    table: Option<String>,
}

fn key(work: &Work) -> String {
    let kernels: Vec<_> = work.kernels.iter().map(|kernel| kernel.identity()).collect();
    Key::of(&[format!("{} {} {kernels:?}", work.key, work.tokens)]).to_string()
}

impl Bundle {
    /// An empty one, for what this context compiles.
    pub fn new(jit: &Jit) -> Bundle {
        let mut target = jit.hardware().target.clone();
        // The number of chiplets only orders the tiles, so a card's bundle runs on its partitions too.
        if let Machine::Gpu(gpu) = &mut target.machine {
            gpu.chiplets = 1;
        }
        let (compiler, features) = (COMPILER.to_owned(), Key::of(&[format!("{target:?}")]).to_string());
        let (target, processors) = (target.name.to_string(), jit.hardware().processors);
        let index = Index { compiler, target, features, processors, binaries: Vec::new(), ops: BTreeMap::new() };
        Bundle { index, binaries: Vec::new() }
    }

    pub fn add(&mut self, work: &Work, chosen: &[Chosen]) -> Result<()> {
        let mut kernels = Vec::new();
        for Chosen { built, report, table } in chosen {
            let compiled =
                built.compiled().ok_or_else(|| Error::Input("the interpreter has no binaries to bundle".into()))?;
            let mut known = self.binaries.iter().zip(&self.index.binaries);
            let binary = known
                .position(|(bytes, it)| *bytes == compiled.binary && it.plan == compiled.plan)
                .unwrap_or_else(|| {
                    self.index.binaries.push(Binary {
                        kind: compiled.kind,
                        plan: compiled.plan.clone(),
                        bytes: compiled.binary.len(),
                    });
                    self.binaries.push(compiled.binary.clone());
                    self.binaries.len() - 1
                });
            // Keep only the table's file name, since the bundle will be used on another machine.
            let table = table.as_ref().map(|path| format!("{} (bundled)", path.rsplit('/').next().unwrap_or(path)));
            let Report { schedule, schedule_from: origin, .. } = report.clone();
            kernels.push(Kernel { binary, schedule, origin, table });
        }
        self.index.ops.insert(key(work), kernels);
        Ok(())
    }

    /// How many distinct binaries it has.
    pub fn kernels(&self) -> usize {
        self.binaries.len()
    }

    /// Whether every binary is machine code, so that the driver has no PTX to assemble.
    pub fn is_assembled(&self) -> bool {
        self.index.binaries.iter().all(|binary| binary.kind != BinaryKind::Ptx)
    }

    /// Writes the bundle, and returns the file's length.
    pub fn write(&self, path: &Path) -> Result<usize> {
        let failed = |error: &dyn std::fmt::Display| Error::Failed(format!("cannot write {}: {error}", path.display()));
        let index = serde_json::to_vec(&self.index).map_err(|error| failed(&error))?;
        let contents = [index, b"\n".to_vec(), self.binaries.concat()].concat();
        let file = [format!("{FIRST_LINE}\n{}\n", Key::of(&[&contents])).into_bytes(), contents].concat();
        write_atomically(path, &file).map(|()| file.len()).map_err(|error| failed(&error))
    }

    pub fn read(path: &Path) -> Result<Bundle> {
        let bad = |why: &str| Error::Input(format!("{}: {why}", path.display()));
        let mut file = Vec::new();
        let read = std::fs::File::open(path).and_then(|opened| opened.take(LARGEST_FILE).read_to_end(&mut file));
        read.map_err(|error| bad(&error.to_string()))?;
        let (first, rest) = split_line(&file);
        if first != FIRST_LINE.as_bytes() {
            return Err(bad(&format!("not a bundle that this version reads, which starts with `{FIRST_LINE}`")));
        }
        let (checksum, contents) = split_line(rest);
        if checksum != Key::of(&[contents]).to_string().as_bytes() {
            return Err(bad("the bundle is damaged or cut short"));
        }
        let (index, mut rest) = split_line(contents);
        // Check the compiler before parsing the rest, whose format may differ between compilers.
        let compiler = serde_json::from_slice::<serde_json::Value>(index).unwrap_or_default()["compiler"].take();
        if compiler != COMPILER {
            return Err(bad(&format!(
                "it was made by Tilewright {compiler}, and this is \"{COMPILER}\"; bundle again"
            )));
        }
        let index: Index = serde_json::from_slice(index).map_err(|error| bad(&error.to_string()))?;
        let binaries: Option<Vec<_>> =
            index.binaries.iter().map(|it| Some(rest.split_off(..it.bytes)?.to_vec())).collect();
        let is_whole = |binaries: &Vec<_>| index.ops.values().flatten().all(|kernel| kernel.binary < binaries.len());
        Ok(Bundle {
            binaries: binaries.filter(is_whole).ok_or_else(|| bad("the bundle lacks some of its binaries"))?,
            index,
        })
    }

    pub(crate) fn choose(&self, jit: &Jit, work: &Work) -> Result<Vec<Chosen>> {
        let kernels = self.index.ops.get(&key(work)).ok_or_else(|| {
            let advice = "make it for the same model, flags and kind of device";
            Error::Input(format!("the bundle has no {} at {} tokens: {advice}", work.key, work.tokens))
        })?;
        let each = kernels.iter().zip(&work.kernels).map(|(Kernel { binary, schedule, origin, table }, spec)| {
            let Binary { kind, plan, .. } = &self.index.binaries[*binary];
            let compiled = || Compiled {
                binary: self.binaries[*binary].clone(),
                kind: *kind,
                plan: plan.clone(),
                resources: None,
            };
            let (name, schedule, quirks) = (spec.name.clone(), schedule.clone(), plan.quirks.clone());
            Chosen {
                built: jit.adopt(Key::of(&[format!("bundled {binary}")]), compiled),
                report: Report {
                    name,
                    schedule,
                    schedule_from: *origin,
                    cache: CacheUse::Hit,
                    quirks,
                    remarks: plan.remarks.clone(),
                },
                table: table.clone(),
            }
        });
        Ok(each.collect())
    }
}

fn split_line(bytes: &[u8]) -> (&[u8], &[u8]) {
    bytes.iter().position(|&byte| byte == b'\n').map_or((bytes, &[]), |end| (&bytes[..end], &bytes[end + 1..]))
}

impl Jit {
    /// A context that takes every op from the bundle.
    pub fn with_bundle(self, bundle: Bundle) -> Result<Jit> {
        // A card with native paths also runs the code of its first target.
        let other = self
            .device()
            .filter(|it| it.target().name != bundle.index.target)
            .and_then(|it| it.with_target(&bundle.index.target).ok());
        if let Some(device) =
            other.filter(|it| it.target().paths().is_empty() && !self.hardware.target.paths().is_empty())
        {
            return self.on(&device).with_bundle(bundle);
        }
        let (ours, theirs) = (Bundle::new(&self).index, &bundle.index);
        if ours.features != theirs.features {
            let kind = if ours.target == theirs.target { "another kind of " } else { "" };
            let is_tested = !kind.is_empty() && !self.hardware.target.paths().is_empty();
            let help =
                if is_tested { ". If `doctor` shows a path that failed, make the bundle on this card" } else { "" };
            return Err(Error::Input(format!(
                "the bundle is for {kind}{}, and this device is {}{help}",
                theirs.target, ours.target
            )));
        }
        Ok(self.taking(bundle.into()))
    }

    /// Ops are then arranged as they were for the bundle. Grids still follow the device's own number of processors.
    pub(crate) fn taking(mut self, bundle: Arc<Bundle>) -> Jit {
        self.hardware.processors = bundle.index.processors;
        self.bundle = Some(bundle);
        self
    }
}
