//! `tilewright bundle`: compiles all that serving a model needs into one file, for a target that need not be present.

use crate::flags::{Global, say_notes};
use crate::model::{BatchFlags, ModelFlags};
use crate::outcome::{Error, Outcome, say};
use crate::replacements;
use serde_json::json;
use std::path::PathBuf;
use tilewright_engine::Engine;
use tilewright_jit::target_named;
use tilewright_jit::{Bundle, Jit};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelFlags,
    /// What to compile for
    #[arg(long)]
    target: String,
    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// The toolchain whose tuning table to use, as in cuda-13.0
    #[arg(long)]
    toolchain: Option<String>,
    /// The device whose tuning table to use
    #[arg(long, value_name = "NAME")]
    device_name: Option<String>,
    #[command(flatten)]
    batch: BatchFlags,
}

pub fn run(args: &Args, global: &Global) -> Result<Outcome, Error> {
    let (typical, path) = (target_named(&args.target)?, &args.output);
    let target = if typical.paths().is_empty() { typical } else { global.target(&args.target)? };
    if path.is_dir() || path.parent().is_some_and(|folder| !folder.join(".").is_dir()) {
        return Err(Error::Input(format!("-o {} should be a file in a folder that exists", path.display())));
    }
    let options = args.batch.options(&target, &args.model);
    let jit = Jit::for_target(target, args.toolchain.as_deref(), args.device_name.as_deref(), global.options()?);
    let (ops, fusions) = Engine::compile_fused(&jit, &args.model.open(&args.model.files()?)?, &options)?;
    replacements::check_on_cpu(&ops, global)?;
    say_notes(&jit);
    args.model.say_untuned(&ops);

    let mut bundle = Bundle::new(&jit);
    ops.iter().try_for_each(|ready| bundle.add(&ready.op().work(&jit), ready.kernels()))?;
    fusions.iter().try_for_each(|it| bundle.add(&it.work, std::slice::from_ref(&it.chosen)))?;
    if !bundle.is_assembled() {
        say("note: no assembler was found, so the bundle holds PTX, which the driver will assemble as it loads");
    }
    let bytes = bundle.write(path)?;
    let text =
        format!("{}: {} kernels for {}, {:.1} MB\n", path.display(), bundle.kernels(), args.target, bytes as f64 / 1e6);
    Ok(Outcome::new(json!({ "file": path.to_string_lossy(), "kernels": bundle.kernels(), "bytes": bytes }), text))
}
