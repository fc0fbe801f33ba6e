//! `random/*`: programs that nobody has seen, drawn from the seed. Each must compile with the default schedule, and
//! agree with the interpreter both with that and with a few fields drawn at random, unless those are refused. One in
//! three runs on tensors that are not dense.

use super::Suite;
use super::author::{Program, program};
use super::case::settings;
use super::drawn::KNOBS;
use super::language::agrees;
use super::strides::Strides;
use crate::rig::{Rig, Stop, Tried};
use rand::RngExt;
use rand::seq::IndexedRandom;
use tilewright_jit::Source;
use tilewright_ops::Op;
use tilewright_passes::Gpu;
use tilewright_reference::Random;

pub(super) fn add(suite: &mut Suite, count: Option<usize>) {
    for number in 0..count.unwrap_or(if suite.slow { 12 } else { 48 }) {
        let gpu = suite.gpu.clone();
        suite.add(format!("random/{number}"), move |rig| check(rig, gpu.as_ref()));
    }
}

pub(crate) fn op(Program { text, settings: sizes }: &Program) -> Tried<Op> {
    Ok(Op::from_source(&Source::parse("random.tile", text)?, &settings(sizes)?, &[])?)
}

fn check(rig: &Rig, gpu: Option<&Gpu>) -> Tried<String> {
    let mut random = rig.random();
    let program = program(&mut random);
    let fields: Vec<_> = gpu.map(|gpu| fields(gpu, &mut random)).into_iter().collect();
    let run = |op: Op| {
        let strides = random.random_ratio(1, 3).then(|| Strides::drawn(&op, &mut random));
        agrees(rig, (&op, strides.as_ref()), &fields, 0.0)
    };
    op(&program).and_then(run).map_err(|stop| match stop {
        Stop::Failed(why) => Stop::Failed(format!("{why}\n// --set {}\n{}", program.settings, program.text)),
        skipped => skipped,
    })
}

/// One or two fields that the target has.
fn fields(gpu: &Gpu, random: &mut Random) -> Vec<(&'static str, u32)> {
    let names: &[&str] = match gpu.specializes_warps {
        true => &["warps", "warps", "stages", "lag", "lag", "swap", "cluster", "split", "queue", "mma_sync"],
        false => &["warps", "warps", "stages", "swap", "across", "split", "lag", "stream"],
    };
    let field = |random: &mut Random| {
        let name = *names.choose(random)?;
        let values = KNOBS.iter().find(|(knob, _)| *knob == name).map_or(&[1][..], |(_, values)| &values[1..]);
        Some((name, *values.choose(random)?))
    };
    let mut fields: Vec<_> = (0..2).filter_map(|_| field(random)).collect();
    fields.truncate(*[1, 1, 2].choose(random).unwrap_or(&1));
    fields.dedup_by_key(|(name, _)| *name);
    fields
}
