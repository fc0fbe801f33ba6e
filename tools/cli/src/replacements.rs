//! `--kernel`: says which uses of an op a user's file takes, and checks its results before anything is served.

use crate::flags::Global;
use crate::outcome::{Error, say};
use std::collections::BTreeMap;
use std::time::Instant;
use tilewright_device::Device;
use tilewright_jit::{Choice, Jit};
use tilewright_ops::{Op, Ready};
use tilewright_tuner::{check_replacements, describe_use};

/// The largest bucket that is checked on the CPU in the place of a device that is not there.
const MOST_CPU_TOKENS: u32 = 8;

/// For each file, how many of its op's uses it takes, and why it does not fit each of the others.
pub fn say_uses(ops: &[&Op]) {
    let files: BTreeMap<_, _> = ops.iter().filter_map(|op| Some((op.replaced()?.name(), op.source()?))).collect();
    for (name, source) in files {
        let uses = ops.iter().filter(|op| op.definition().name() == name);
        let uses: BTreeMap<_, _> = uses.map(|op| (describe_use(op), op)).collect();
        let (file, taken) = (source.module().file_name(), uses.values().filter(|op| op.replaced().is_some()).count());
        say(format!("{file} takes {taken} of the model's {} uses of `{name}`", uses.len()));
        for (description, op) in uses.iter().filter(|(_, op)| op.replaced().is_none()) {
            let why = op.replaced_by(source).err().map(|error| error.to_string()).unwrap_or_default();
            let why = why.lines().next().unwrap_or_default();
            say(format!("note: the library runs {description}, which {file} does not fit: {why}"));
        }
    }
}

/// Checks the files among all the ops that an engine has compiled, on its device.
pub fn check(jit: &Jit, ops: &[Ready]) -> Result<(), Error> {
    say_uses(&Vec::from_iter(ops.iter().map(Ready::op)));
    run(jit.device().ok_or_else(|| Error::Input("running a model needs a device".into()))?, ops)
}

/// For ops that were compiled without a device: compiles the files' small buckets for the CPU, and checks those.
pub fn check_on_cpu(ops: &[Ready], global: &Global) -> Result<(), Error> {
    let ops = Vec::from_iter(ops.iter().map(Ready::op));
    if ops.iter().all(|op| op.replaced().is_none()) {
        return Ok(());
    }
    say_uses(&ops);
    let device = Device::cpu();
    let jit = Jit::new(&device, global.options()?);
    let small = ops.iter().filter(|op| op.replaced().is_some() && op.tokens() <= MOST_CPU_TOKENS);
    run(&device, &small.map(|op| op.compile(&jit, &Choice::Model)).collect::<Result<Vec<_>, _>>()?)
}

fn run(device: &Device, ops: &[Ready]) -> Result<(), Error> {
    let (start, name) = (Instant::now(), &device.info().name);
    let runs = check_replacements(device, ops)?;
    let seconds = start.elapsed().as_secs_f64();
    say(format!("--kernel: {runs} runs on {name} match the float64 reference, checked in {seconds:.1} s"));
    Ok(())
}
