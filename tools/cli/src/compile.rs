//! `tilewright compile`: one stage of each of an op's kernels, for any target, with no device.

use crate::flags::{Global, Scheduling, Set, say_explanations, say_schedules};
use crate::outcome::{Error, Outcome};
use clap::ValueEnum;
use serde_json::json;
use std::fs;
use std::path::{Path, PathBuf};
use tilewright_codegen::{BinaryKind, Stage};
use tilewright_jit::{Chosen, Jit, KernelSpec};
use tilewright_ops::Op;
use tilewright_passes::Vendor;

#[derive(clap::Args)]
pub struct Args {
    /// A library op (gemm, moe, route, ...) or a .tile file
    op: String,
    /// cpu, sm_80, sm_89, sm_90a, sm_100a, sm_120a, sm_121a, gfx90a, gfx942, gfx950, gfx1100, gfx1150, gfx1151, gfx1201 or gfx1250 [default: that of the device]
    #[arg(long)]
    target: Option<String>,
    #[command(flatten)]
    set: Set,
    /// The stage to write
    #[arg(long, value_name = "STAGE", default_value = "binary", ignore_case = true)]
    emit: Emit,
    /// The folder to write to. Without it, a stage that is text is printed
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    #[command(flatten)]
    scheduling: Scheduling,
    /// Print each kernel's plan, and every place where it runs below the target's speed, with the line and the reason
    #[arg(long)]
    explain: bool,
    /// The toolchain whose table to use, as in cuda-13.0
    #[arg(long)]
    toolchain: Option<String>,
    /// The device whose table to use
    #[arg(long, value_name = "NAME")]
    device_name: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Emit {
    Tile,
    Passes,
    Scheduled,
    Mlir,
    Llvm,
    Asm,
    Binary,
}

struct File {
    name: String,
    bytes: Vec<u8>,
}

pub fn run(args: &Args, global: &Global) -> Result<Outcome, Error> {
    let target = match &args.target {
        Some(name) => global.target(name)?,
        None => global.device(None)?.target().clone(),
    };
    let (target, choice) = (args.scheduling.quirks.target(target)?, args.scheduling.choice()?);
    let op = Op::new(&args.op, &args.set.settings()?)?;
    let jit = Jit::for_target(target, args.toolchain.as_deref(), args.device_name.as_deref(), global.options()?);
    let ready = op.compile(&jit, &choice)?;
    say_schedules(&jit, ready.kernels());
    if args.explain {
        say_explanations(&jit, &ready)?;
    }

    let mut files = Vec::new();
    for (kernel, chosen) in op.work(&jit).kernels.iter().zip(ready.kernels()) {
        files.extend(emit(&jit, kernel, chosen, &chosen.report.name, args.emit)?);
    }
    for fusion in ready.fusions() {
        files.extend(emit(&jit, &fusion.work.kernels[0], &fusion.chosen, fusion.name(), args.emit)?);
    }
    let mut json = json!({ "op": op.name(), "target": jit.hardware().target.name, "kernels": ready.reports() });
    let text = match &args.output {
        Some(folder) => {
            let paths = files.iter().map(|file| write(folder, file)).collect::<Result<Vec<_>, _>>()?;
            json["files"] = json!(paths);
            paths.iter().map(|path| format!("{path}\n")).collect()
        }
        None if args.emit == Emit::Binary => "Compiled into the cache. To get the files, add -o DIR.\n".into(),
        None => {
            json["text"] = files.iter().map(|file| String::from_utf8_lossy(&file.bytes)).collect::<String>().into();
            json["text"].as_str().unwrap_or_default().to_owned()
        }
    };
    Ok(Outcome::new(json, text))
}

fn emit(jit: &Jit, kernel: &KernelSpec, chosen: &Chosen, name: &str, emit: Emit) -> Result<Vec<File>, Error> {
    let file = |extension: &str, bytes: Vec<u8>| File { name: format!("{name}.{extension}"), bytes };
    let (stage, extension) = match emit {
        Emit::Tile => (Stage::Tile, "tile.ir"),
        Emit::Scheduled => (Stage::Scheduled, "scheduled.ir"),
        Emit::Passes => (Stage::Passes, "passes.ir"),
        Emit::Mlir => (Stage::Mlir, "mlir"),
        Emit::Llvm => (Stage::Llvm, "ll"),
        Emit::Asm => (
            Stage::Asm,
            if jit.hardware().target.gpu().is_some_and(|gpu| gpu.vendor == Vendor::Nvidia) { "ptx" } else { "s" },
        ),
        Emit::Binary => {
            let compiled = chosen.built.compiled().ok_or_else(|| Error::Failed("the target has no binaries".into()))?;
            let extension = match compiled.kind {
                BinaryKind::Object => "o",
                BinaryKind::Cubin => "cubin",
                BinaryKind::Hsaco => "hsaco",
                BinaryKind::Ptx => "ptx",
            };
            let plan = format!("{:#}\n", json!(compiled.plan));
            return Ok(vec![file(extension, compiled.binary.clone()), file("plan.json", plan.into_bytes())]);
        }
    };
    Ok(vec![file(extension, jit.emit(kernel, &chosen.report.schedule, stage)?.into_bytes())])
}

/// Gives the file's path.
fn write(folder: &Path, file: &File) -> Result<String, Error> {
    let unusable = |error| Error::Input(format!("cannot use {} as the output folder: {error}", folder.display()));
    fs::create_dir_all(folder).map_err(unusable)?;
    let path = folder.join(&file.name).display().to_string();
    fs::write(folder.join(&file.name), &file.bytes)
        .map_err(|error| Error::Failed(format!("cannot write {path}: {error}")))?;
    Ok(path)
}
