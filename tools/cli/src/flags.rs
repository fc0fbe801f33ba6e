//! The flags that several commands share, and what they open.

use crate::outcome::{Error, say};
use crate::self_test::{Tested, tested};
use clap::ValueEnum;
use std::ffi::OsString;
use std::path::PathBuf;
use tilewright_device::{Device, Kind};
use tilewright_jit::{Choice, Chosen, Jit, Options, Origin, Tables, target_named};
use tilewright_ops::Ready;
use tilewright_ops::{Op, Settings};
use tilewright_passes::{Quirk, Target};

/// The SM count of an interpreted GPU. It is small, so that each CTA processes several tiles.
const INTERPRETED_PROCESSORS: u32 = 4;

#[derive(clap::Args)]
pub struct Global {
    /// The device to run on [default: the best present]
    #[arg(long, global = true, ignore_case = true)]
    pub device: Option<DeviceName>,
    /// A folder of tuning tables, searched first; `tune` writes there
    #[arg(long, global = true, value_name = "DIR")]
    pub tables: Option<PathBuf>,
    /// Stop at a table or a row that cannot be used, as one from another toolchain
    #[arg(long, global = true)]
    pub strict_tables: bool,
    /// The folder of compiled kernels [default: the user's cache folder]
    #[arg(long, global = true, value_name = "DIR")]
    pub cache: Option<PathBuf>,
    /// Make standard output one JSON object
    #[arg(long, global = true)]
    pub json: bool,
    /// The command line that starts this program again.
    #[arg(skip)]
    pub program: Vec<OsString>,
    /// This command line, as a user would type it.
    #[arg(skip)]
    pub words: Vec<OsString>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum DeviceName {
    Cpu,
    Cuda,
    Hip,
    /// Slow, and checks every access; runs any --target
    Interpreter,
}

impl Global {
    pub fn options(&self) -> Result<Options, Error> {
        for (flag, folder) in [("--tables", &self.tables), ("--cache", &self.cache)] {
            if let Some(file) = folder.as_ref().filter(|folder| folder.is_file()) {
                return Err(Error::Input(format!("{flag} should be a folder, but {} is a file", file.display())));
            }
        }
        let (cache, tables, strict_tables) = (self.cache.clone(), self.tables.clone(), self.strict_tables);
        Ok(Options { cache, tables, isolated: false, strict_tables, library_key: Some(Op::library_key) })
    }

    /// The folder that tables are written to.
    pub fn own_tables(&self) -> Result<PathBuf, Error> {
        let folder = self.options()?.tables.or_else(Tables::user_dir);
        folder.ok_or_else(|| Error::Input("there is no folder for the user's tables; give --tables DIR".into()))
    }

    /// The device that `--device` names, or else the best that runs `target`, with the native paths that pass their self-test.
    pub fn device(&self, target: Option<&str>) -> Result<Device, Error> {
        self.trusted(self.untested_device(target)?)
    }

    pub fn tested(&self, device: Device) -> Result<Tested, Error> {
        Ok(tested(device, &self.program, &self.options()?, say))
    }

    fn trusted(&self, device: Device) -> Result<Device, Error> {
        let Tested { device, warnings, .. } = self.tested(device)?;
        warnings.into_iter().for_each(|warning| say(format!("warning: {warning}")));
        Ok(device)
    }

    /// A target to compile for. Targets differ from card to card, so this machine's card is preferred to a typical one.
    pub fn target(&self, name: &str) -> Result<Target, Error> {
        let typical = target_named(name)?;
        let own = Device::for_target(&typical).ok().map(|device| self.trusted(device)).transpose()?;
        Ok(own.map(|device| device.target().clone()).filter(|own| own.name == typical.name).unwrap_or(typical))
    }

    /// As [`Global::device`], with all of its target's native paths.
    pub fn untested_device(&self, target: Option<&str>) -> Result<Device, Error> {
        let target = target.map(target_named).transpose()?;
        let device = match (self.device, &target) {
            (Some(DeviceName::Interpreter), Some(target)) if target.gpu().is_some() => {
                Device::simulator(target.clone(), INTERPRETED_PROCESSORS, 0)
            }
            (Some(DeviceName::Interpreter), _) => Device::interpreter(),
            (Some(DeviceName::Cpu), _) => Device::cpu(),
            (Some(DeviceName::Cuda), _) => Device::gpu(Kind::Cuda, 0)?,
            (Some(DeviceName::Hip), _) => Device::gpu(Kind::Hip, 0)?,
            (None, Some(target)) => Device::for_target(target)?,
            (None, None) => Device::best()?,
        };
        Ok(target
            .map_or_else(|| Ok(device.native().unwrap_or(device.clone())), |target| device.with_target(target.name))?)
    }

    /// As [`Global::device`], for a command that measures.
    pub fn device_for_timing(&self, target: Option<&str>) -> Result<Device, Error> {
        let device = self.device(target)?;
        if matches!(device.info().kind, Kind::Interpreter | Kind::Simulator) {
            return Err(Error::Input("the interpreter's times mean nothing; use --device cpu, cuda or hip".into()));
        }
        Ok(device)
    }

    pub fn open(&self, target: Option<&str>) -> Result<(Device, Jit), Error> {
        let device = self.device(target)?;
        let jit = Jit::new(&device, self.options()?);
        Ok((device, jit))
    }

    /// As [`Global::open`], for a command that measures.
    pub fn open_for_timing(&self, target: Option<&str>) -> Result<(Device, Jit), Error> {
        let device = self.device_for_timing(target)?;
        let jit = Jit::new(&device, self.options()?);
        Ok((device, jit))
    }
}

#[derive(clap::Args)]
pub struct Set {
    /// Sizes and options of the op
    #[arg(long = "set", value_name = "KEY=VALUE")]
    pub pairs: Vec<String>,
}

impl Set {
    pub fn settings(&self) -> Result<Settings, Error> {
        Ok(Settings::parse(&self.pairs.iter().map(String::as_str).collect::<Vec<_>>())?)
    }
}

/// Reads `--set a=1 b=2` as `--set a=1 --set b=2`. Clap's own lists would swallow an op that follows.
pub fn spread_settings(words: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let is_pair = |word: &OsString| {
        let key = word.to_str().filter(|word| !word.ends_with(".tile")).and_then(|word| word.split_once('='));
        key.is_some_and(|(key, _)| !key.starts_with('-'))
    };
    let mut spread: Vec<OsString> = Vec::new();
    for word in words {
        if is_pair(&word) && spread.iter().nth_back(1).is_some_and(|flag| flag == "--set") {
            spread.push("--set".into());
        }
        spread.push(word);
    }
    spread
}

#[derive(clap::Args)]
pub struct Scheduling {
    /// Fields of the schedule of the op's matrix kernels, as in stages=3,BM=128
    #[arg(long, value_name = "FIELD=N,...")]
    schedule: Vec<String>,
    #[command(flatten)]
    pub quirks: Quirks,
}

#[derive(clap::Args)]
pub struct Quirks {
    /// Switch off one of the target's workarounds, which `doctor` lists; can be repeated
    #[arg(long, value_name = "NAME")]
    no_quirk: Vec<String>,
}

/// The quirks of a device's target that have been switched off.
pub fn quirks_off(device: &Device) -> Vec<&'static str> {
    let of = |target: &Target| target.gpu().map(|gpu| gpu.quirks.clone()).unwrap_or_default();
    let (all, on) =
        (Target::gpu_named(device.target().name).iter().flat_map(of).collect::<Vec<_>>(), of(device.target()));
    all.into_iter().filter(|quirk| !on.contains(quirk)).map(Quirk::name).collect()
}

impl Quirks {
    /// With the quirks of `--no-quirk` switched off.
    pub fn target(&self, target: Target) -> Result<Target, Error> {
        let target = self.no_quirk.iter().try_fold(target, |target, name| target.without_quirk(name));
        target.map_err(|refusal| Error::Input(refusal.to_string()))
    }

    /// The same for a device.
    pub fn device(&self, device: Device) -> Result<Device, Error> {
        Ok(self.no_quirk.iter().try_fold(device, |device, name| device.without_quirk(name))?)
    }

    /// The same, with a JIT for it.
    pub fn open(&self, global: &Global, device: Device) -> Result<(Device, Jit), Error> {
        let device = self.device(device)?;
        let jit = Jit::new(&device, global.options()?);
        Ok((device, jit))
    }
}

impl Scheduling {
    pub fn choice(&self) -> Result<Choice, Error> {
        Ok(if self.schedule.is_empty() { Choice::Best } else { Choice::parse(&self.schedule.join(","))? })
    }
}

/// Prints the JIT's pending notes.
pub fn say_notes(jit: &Jit) {
    jit.take_notes().into_iter().for_each(|note| say(format!("note: {note}")));
}

/// Says where each kernel's schedule came from.
pub fn say_schedules(jit: &Jit, kernels: &[Chosen]) {
    say_notes(jit);
    for Chosen { report, table, .. } in kernels {
        let origin = match (report.schedule_from, table) {
            (Origin::Table, Some(table)) => format!("the table {table}"),
            (Origin::Table, None) => "a table".into(),
            (Origin::Model, _) => "the cost model".into(),
            (Origin::Flag, _) => "--schedule".into(),
        };
        let quirks = report.quirks.iter().map(|quirk| quirk.name()).collect::<Vec<_>>().join(", ");
        let quirks = if quirks.is_empty() { quirks } else { format!("; quirks: {quirks}") };
        say(format!("{}: {} (from {origin}{quirks})", report.name, report.schedule));
    }
}

/// What `--explain` prints.
pub fn say_explanations(jit: &Jit, ready: &Ready) -> Result<(), Error> {
    ready.explain(jit)?.into_iter().for_each(say);
    Ok(())
}

/// The pattern of `--only`.
pub fn pattern(text: &str) -> Result<regex::Regex, String> {
    regex::Regex::new(text).map_err(|error| error.to_string())
}
