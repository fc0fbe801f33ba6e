//! The context: a device or a bare target, with its cache and tables.

use crate::built::Binaries;
use crate::choose::Decision;
use crate::error::Result;
use crate::notes::Notes;
use crate::store::{Key, Store};
use crate::{Bundle, Error, Hardware, OpKey, Tables};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use tilewright_codegen::{Assembler, COMPILER, llvm_version, oldest_assembler};
use tilewright_device::Device;
use tilewright_passes::{Target, Vendor};

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// The cache folder, if not the user's default.
    pub cache: Option<PathBuf>,
    /// A folder of tables to look in before the user's own and the built-in ones.
    pub tables: Option<PathBuf>,
    /// Whether to use only `cache` and `tables`, and ignore the user's folders and the built-in tables.
    pub isolated: bool,
    /// Whether skipping a table or a row is an error rather than a note.
    pub strict_tables: bool,
    /// Turns a row's op and shape into the library's canonical key, or says what is wrong with them.
    pub library_key: Option<fn(&OpKey) -> Result<OpKey>>,
}

pub struct Jit {
    device: Option<Device>,
    pub(crate) hardware: Hardware,
    /// An error here is reported only when something is compiled.
    pub(crate) assembler: Result<Assembler>,
    /// The target and the version of every tool between source and binary.
    pub(crate) toolchain: String,
    pub(crate) store: Option<Store>,
    tables: Tables,
    pub(crate) binaries: Binaries,
    pub(crate) decisions: Mutex<HashMap<Key, Decision>>,
    pub(crate) joints: Mutex<HashMap<Key, crate::fusion::Joint>>,
    pub(crate) notes: Notes,
    pub(crate) bundle: Option<Arc<Bundle>>,
    options: Options,
}

impl Jit {
    pub fn new(device: &Device, options: Options) -> Jit {
        Jit::with(Some(device.clone()), Hardware::of(device), Ok(device.assembler().clone()), options)
    }

    /// With the same cache, tables and bundle, for another device of the same target.
    pub fn on(&self, device: &Device) -> Jit {
        let jit = Jit::new(device, self.options.clone());
        if let Some(bundle) = &self.bundle { jit.taking(bundle.clone()) } else { jit }
    }

    /// A context that compiles but cannot run. `toolchain` and `device_name` pick a table; without them it compiles
    /// what [`Jit::new`] would for this machine's device of that target, or for a typical one.
    pub fn for_target(target: Target, toolchain: Option<&str>, device_name: Option<&str>, options: Options) -> Jit {
        let (mut hardware, assembler) = match Device::for_target(&target).ok() {
            Some(device) => (Hardware { target, ..Hardware::of(&device) }, Ok(device.assembler().clone())),
            None if target.gpu().is_some_and(|gpu| gpu.vendor == Vendor::Amd) => {
                (Hardware::typical(target, "rocm-unknown".into()), Ok(Assembler::None))
            }
            None => {
                let found =
                    Assembler::find_ptxas(oldest_assembler([&target])).map_err(|error| Error::Input(error.to_string()));
                let release = match &found {
                    Ok(Some(Assembler::Ptxas { version, .. })) => version.split('.').take(2).collect(),
                    _ => vec!["unknown"],
                };
                let hardware = Hardware::typical(target, format!("cuda-{}", release.join(".")));
                (hardware, found.map(Option::unwrap_or_default))
            }
        };
        hardware.toolchain = toolchain.map_or(hardware.toolchain, |name| name.trim().to_ascii_lowercase());
        hardware.device = device_name.map_or(hardware.device, |name| name.trim().to_owned());
        Jit::with(None, hardware, assembler, options)
    }

    fn with(device: Option<Device>, hardware: Hardware, assembler: Result<Assembler>, options: Options) -> Jit {
        let tables = Tables::new(&hardware, &options);
        let assembler_version = assembler.as_ref().map_or_else(Error::to_string, Assembler::to_string);
        let toolchain = Key::of(&[COMPILER, &llvm_version(), &assembler_version, &format!("{:?}", hardware.target)]);
        Jit {
            device,
            hardware,
            assembler,
            toolchain: toolchain.to_string(),
            store: Store::of(&options),
            tables,
            binaries: Binaries::default(),
            decisions: Mutex::default(),
            joints: Mutex::default(),
            notes: Notes::default(),
            bundle: None,
            options,
        }
    }

    pub fn device(&self) -> Option<&Device> {
        self.device.as_ref()
    }

    pub fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    pub fn tables(&self) -> &Tables {
        &self.tables
    }

    pub fn cache_dir(&self) -> Option<&Path> {
        self.store.as_ref().map(Store::folder)
    }

    /// Leaves a note for the user, unless it has been left before.
    pub fn note(&self, note: String) {
        self.notes.add(note);
    }

    /// Takes the notes for the user, such as that a table was skipped. Each note is returned once.
    pub fn take_notes(&self) -> Vec<String> {
        self.notes.take()
    }

    /// What the cache holds of this device's self-test, for its target, its driver and this build.
    pub fn verdict<T: DeserializeOwned>(&self) -> Option<T> {
        Some(self.store.as_ref()?.read(crate::choose::KIND, self.verdict_key())?.0)
    }

    pub fn keep_verdict(&self, verdict: &impl Serialize) {
        self.save(crate::choose::KIND, self.verdict_key(), verdict, &[]);
    }

    fn verdict_key(&self) -> Key {
        let device = format!("self-test {:?}", self.device().map(|device| (device.info(), device.ordinal())));
        Key::of(&[&self.toolchain, env!("TILEWRIGHT_JIT_SOURCES"), &device])
    }

    /// Saves an entry on disk. A failure only adds a note, since it costs only speed.
    pub(crate) fn save(&self, kind: &str, key: Key, record: &impl Serialize, bytes: &[u8]) {
        if let Some(store) = &self.store
            && let Err(error) = store.write(kind, key, record, bytes)
        {
            let (folder, why) = (store.folder().display(), error.kind());
            self.notes.add(format!("cannot write to the cache in {folder} ({why}), so each run compiles again"));
        }
    }
}
