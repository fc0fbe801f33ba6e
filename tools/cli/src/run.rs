//! `tilewright run`: one op, from a safetensors file to another.

use crate::flags::{Global, Scheduling, Set, say_explanations, say_schedules};
use crate::outcome::{Error, Outcome};
use serde_json::{Map, json};
use std::path::{Path, PathBuf};
use tilewright_ops::{HostTensors, Op, read_safetensors, write_safetensors};

#[derive(clap::Args)]
pub struct Args {
    /// A library op (gemm, moe, route, ...) or a .tile file
    op: String,
    /// The op's input tensors, by name. Shapes and formats come from them
    #[arg(long, value_name = "IN.safetensors")]
    input: PathBuf,
    /// Where its output tensors go
    #[arg(long, value_name = "OUT.safetensors")]
    output: PathBuf,
    #[command(flatten)]
    set: Set,
    /// The target, for a device that runs more than one
    #[arg(long)]
    target: Option<String>,
    #[command(flatten)]
    scheduling: Scheduling,
    /// Print each kernel's plan, and every place where it runs below the target's speed, with the line and the reason
    #[arg(long)]
    explain: bool,
}

pub fn run(args: &Args, global: &Global) -> Result<Outcome, Error> {
    let (device, jit) = args.scheduling.quirks.open(global, global.device(args.target.as_deref())?)?;
    let choice = args.scheduling.choice()?;
    let (op, inputs) = read_op(&args.op, &args.set, &args.input)?;
    if args.output.canonicalize().is_ok_and(|output| args.input.canonicalize().is_ok_and(|input| input == output)) {
        return Err(Error::Input(format!("--output {} would overwrite the input", args.output.display())));
    }
    let ready = op.compile(&jit, &choice)?;
    say_schedules(&jit, ready.kernels());
    if args.explain {
        say_explanations(&jit, &ready)?;
    }
    let outputs = ready.run(&device, &inputs)?;
    write_safetensors(&args.output, &outputs)?;

    let (mut described, mut text) = (Map::new(), String::new());
    for (name, tensor) in &outputs {
        described.insert(name.clone(), json!({ "type": tensor.elem, "shape": tensor.shape }));
        text += &format!("{name}: {:?} {} in {}\n", tensor.shape, tensor.elem, args.output.display());
    }
    let device = device.info().kind.to_string();
    Ok(Outcome::new(
        json!({ "op": op.name(), "device": device, "outputs": described, "kernels": ready.reports() }),
        text,
    ))
}

/// Reads a safetensors file, and returns the op that is inferred from its tensors, and the tensors.
pub fn read_op(name: &str, set: &Set, input: &Path) -> Result<(Op, HostTensors), Error> {
    let settings = set.settings()?;
    let inputs = read_safetensors(input)?;
    let specs: Vec<_> = inputs.iter().map(|(name, tensor)| tensor.spec(name)).collect();
    Ok((Op::infer(name, &settings, &specs)?, inputs))
}
