//! `tilewright doctor`: reports this machine's devices, toolchains and tables, and what to do about anything missing.

use crate::flags::Global;
use crate::outcome::{Error, Outcome, columns};
use crate::self_test::{Tested, Verdict};
use crate::tables;
use serde_json::{Value, json};
use tilewright_codegen::{Assembler, COMPILER, PTXAS_VARIABLE, llvm_version, oldest_assembler};
use tilewright_device::{Device, HIP_VARIABLE, Info, Kind};
use tilewright_jit::{Jit, Tables};

#[derive(clap::Args)]
pub struct Args {
    /// The target, for a device that runs more than one
    #[arg(long)]
    target: Option<String>,
}

pub fn run(args: &Args, global: &Global) -> Result<Outcome, Error> {
    let device = match &args.target {
        Some(target) => global.untested_device(Some(target))?,
        // A device that fails to open is not an error here: this command explains the failure below.
        None => global.untested_device(None).unwrap_or_else(|_| Device::cpu()),
    };
    let Tested { device, verdict, .. } = global.tested(device)?;
    let jit = Jit::new(&device, global.options()?);
    let (mut lines, mut advice) = (Vec::new(), Vec::new());
    let mut line = |label: &str, text: String| lines.push(vec![label.to_owned(), text]);
    line("compiler", format!("Tilewright {COMPILER}, LLVM and MLIR {}", llvm_version()));

    let mut devices = Vec::new();
    for name in ["cpu", "cuda", "hip"] {
        match Device::named(name) {
            Ok(found) => {
                let (info, targets) = (found.info(), found.targets().iter().map(|target| target.name));
                let (count, targets) = (Device::count(info.kind).max(1), targets.collect::<Vec<_>>());
                let others = if count > 1 { format!(" (the first of {count})") } else { String::new() };
                line(name, format!("{}, runs {}{others}", describe(info), targets.join(" and ")));
                devices
                    .push(json!({ "device": name, "present": true, "count": count, "targets": targets, "info": info }));
            }
            Err(error) => {
                line(name, format!("not usable: {error}"));
                devices.push(json!({ "device": name, "present": false, "reason": error.to_string() }));
            }
        }
    }
    if Device::count(Kind::Cuda) + Device::count(Kind::Hip) == 0 {
        advice.push("To run on an NVIDIA GPU, use an A100 or later with NVIDIA's driver.".to_owned());
        advice.push(format!(
            "To run on an AMD GPU, install ROCm 6 or later, or name its libamdhip64.so in {HIP_VARIABLE}."
        ));
    }
    let (kind, target) = (device.info().kind.to_string(), device.target().name);
    line("in use", format!("{kind}, target {target}, toolchain {}", jit.hardware().toolchain));
    let mut self_test = Value::Null;
    match verdict {
        Some((native, Ok(Verdict(paths)))) => {
            for (path, failure) in &paths {
                let outcome = failure.as_ref().map_or("passed".into(), |why| format!("FAILED, and is not used: {why}"));
                line("self-test", format!("{native} {path}: {outcome}"));
            }
            if paths.iter().any(|(_, failure)| failure.is_some()) {
                advice.push(format!("To see more of a failure: tilewright check --target {native} --only '^native/'. `cache clear` forgets the verdict."));
            }
            let paths = paths.iter().map(|(path, why)| json!({ "path": path, "passed": why.is_none(), "reason": why }));
            self_test = json!({ "target": native, "paths": paths.collect::<Vec<_>>() });
        }
        Some((native, Err(why))) => {
            line("self-test", format!("{native} could not be tested, and is not used: {why}"));
            self_test = json!({ "target": native, "paths": [], "reason": why });
        }
        None => {}
    }

    let ptxas = Assembler::find_ptxas(oldest_assembler([device.target()]))
        .map(|found| found.map(|assembler| assembler.to_string()));
    let ptxas = ptxas.unwrap_or_else(|error| Some(error.to_string()));
    line("ptxas", ptxas.clone().unwrap_or_else(|| "not found; a GPU's driver assembles without it".into()));
    if ptxas.is_none() && device.target().gpu().is_none() {
        advice.push(format!("To compile cubins with no GPU, put ptxas on PATH or name it in {PTXAS_VARIABLE}."));
    }

    let shown = |folder: Option<std::path::PathBuf>| folder.map(|folder| folder.display().to_string());
    let cache = shown(jit.cache_dir().map(Into::into));
    let tunes_into = shown(global.tables.clone().or_else(Tables::user_dir));
    line("cache", cache.clone().unwrap_or_else(|| "in memory only; give --cache DIR".into()));
    line("tunes into", tunes_into.clone().unwrap_or_else(|| "no folder; give --tables DIR".into()));
    let (found, id) = (jit.tables().survey(), jit.hardware().table_id());
    found.iter().for_each(|found| line("table", tables::summary(found, &id)));
    if !found.iter().any(|found| found.unused(&id).is_none()) {
        advice.push(
            "No table applies, so the cost model picks every schedule. To tune: tilewright tune --model M".into(),
        );
    }
    let quirks = device.target().gpu().map_or(&[][..], |gpu| &gpu.quirks);
    quirks.iter().for_each(|quirk| line("quirk", format!("{}: {}", quirk.name(), quirk.reason())));
    if quirks.is_empty() {
        line("quirks", format!("none for {target}"));
    }
    let quirks: Vec<_> = quirks.iter().map(|quirk| json!({ "name": quirk.name(), "reason": quirk.reason() })).collect();

    let tables: Vec<_> = found.iter().map(|found| tables::describe(found, &id)).collect();
    let json = json!({
        "compiler": COMPILER, "llvm": llvm_version(), "devices": devices, "device": kind, "target": target,
        "toolchain": jit.hardware().toolchain, "ptxas": ptxas, "cache": cache, "tunes_into": tunes_into,
        "tables": tables, "quirks": quirks, "self_test": self_test, "advice": advice,
    });
    let advice: String = advice.iter().map(|sentence| format!("\n{sentence}")).collect();
    Ok(Outcome::new(json, format!("{}{advice}\n", columns(&lines))))
}

fn describe(info: &Info) -> String {
    let Info { name, processors, toolchain, .. } = info;
    let driver = info.driver.as_ref().map(|driver| format!(", driver {driver}")).unwrap_or_default();
    let gib = info.memory_bytes as f64 / f64::from(1 << 30);
    format!("{name}, {processors} processors, {gib:.1} GiB{driver}, toolchain {toolchain}")
}
