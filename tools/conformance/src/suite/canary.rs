//! `canary/*`: inputs that are designed to expose one kind of fault.
//!
//! Each has a *twin*, a positive control: the same check with that fault injected. The twin runs on the same device,
//! every time, and must fail. Otherwise a pass of the canary would mean nothing.

use super::Suite;
use super::case::{Case, change, reference, settings, within};
use super::moe::moe;
use crate::rig::{Rig, Stop, Tried, blame};
use tilewright_ir::Elem;
use tilewright_jit::{Choice, Source};
use tilewright_ops::{HostTensors, Op};
use tilewright_reference::Rows;

#[derive(Clone, Copy)]
enum Fault {
    /// Accumulation in this type.
    Sums(Elem),
    /// The kernel reads other values than the reference does.
    Misread(&'static str, fn(&mut HostTensors)),
}

pub(super) fn add(suite: &mut Suite) {
    let rows = |name, row: Vec<f32>| {
        move |_: &Op, inputs: &mut HostTensors, _: &mut _| change(inputs, name, |_, old| old.copy_from_slice(&row))
    };
    let product = |a: Vec<f32>, w: Vec<f32>| {
        Case::new("gemm", &format!("m=16 n=32 k={} format=f16", a.len())).edit(rows("a", a)).edit(rows("w", w))
    };
    let canaries = [
        // The partial sums reach four million, and the whole is 512.
        (
            "f16-overflow",
            product(vec![256.0; 128], [&[256.0; 63][..], &[-256.0; 63], &[1.0; 2]].concat()),
            Fault::Sums(Elem::F16),
        ),
        // 4096 + 1 - 4096.
        (
            "small-terms",
            product(vec![1.0; 192], [[64.0; 64], [1.0 / 64.0; 64], [-64.0; 64]].concat()),
            Fault::Sums(Elem::Bf16),
        ),
        // Some matrix instructions, such as the MI200's, flush these to zero.
        (
            "f16-subnormals",
            product(vec![2f32.powi(-20); 64], vec![4096.0; 64]),
            Fault::Misread("subnormals as zero", |inputs| change(inputs, "a", |_, row| row.fill(0.0))),
        ),
        (
            "last-term",
            Case::new("gemm", "m=16 n=32 k=1032"),
            Fault::Misread("one term of 1032 dropped", |inputs| change(inputs, "a", |_, row| row[1031] = 0.0)),
        ),
        (
            "block-scales",
            Case::new("gemm", "m=16 n=128 k=256 format=fp8_block").edit(rows("w_scale", vec![1e-3, 1.05e-3])),
            Fault::Misread("one scale for two blocks", |inputs| change(inputs, "w_scale", |_, row| row[1] = row[0])),
        ),
        (
            "expert-scale",
            moe(16, "experts=4 top_k=2 hidden=128 intermediate=64"),
            Fault::Misread("one expert 5% too large", |inputs| {
                let chosen = inputs["topk_ids"].to_i32()[0] as usize;
                change(inputs, "w2", |expert, row| {
                    row.iter_mut().filter(|_| expert == chosen).for_each(|x| *x *= 1.05)
                });
            }),
        ),
    ];
    for (name, case, fault) in canaries {
        suite.add(format!("canary/{name}"), move |rig| check(rig, &case, fault));
    }
}

fn short_sums(like: &Op, sum: Elem) -> Tried<Op> {
    let source = Source::parse("short_sums.tile", include_str!("short_sums.tile"))?;
    Ok(Op::from_source(&source, &settings(&format!("sum={sum}"))?, like.inputs())?)
}

fn check(rig: &Rig, case: &Case, fault: Fault) -> Tried<String> {
    let library = case.op()?;
    let inputs = case.inputs(&library, &mut rig.random());
    let (reference, mut misread) = (reference(&library, &inputs, Rows::All)?, inputs.clone());
    let (op, twin, planted) = match (fault, rig.options.accumulate) {
        (Fault::Sums(sum), Elem::F32) => (library.clone(), short_sums(&library, sum)?, format!("{sum} sums")),
        (Fault::Sums(sum), own) => (short_sums(&library, own)?, short_sums(&library, sum)?, format!("{sum} sums")),
        (Fault::Misread(what, spoil), _) => {
            spoil(&mut misread);
            (library.clone(), library, what.into())
        }
    };
    let [ready, twin_ready] = [op.compile(rig.jit, &Choice::Best)?, twin.compile(rig.jit, &Choice::Best)?];
    let share = blame(&op, &ready, || Ok(reference.judge(&rig.run(&op, &ready, &inputs)?)?))?;
    match reference.judge(&blame(&twin, &twin_ready, || rig.run(&twin, &twin_ready, &misread))?) {
        Ok(_) => Err(Stop::Blind(format!("it cannot fail on this target: it also passes with {planted}"))),
        Err(_) => Ok(format!("{}, and wrong with {planted}", within(share))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::suite::Check;
    use crate::{Options, Status, runner};
    use tilewright_device::Device;
    use tilewright_jit::Jit;

    #[test]
    fn a_canary_whose_twin_passes_is_not_green() {
        // These sums are far from the largest f16.
        let case = Case::new("gemm", "m=16 n=32 k=64 format=f16");
        let blind =
            Check { name: "blind".into(), body: Box::new(move |rig| check(rig, &case, Fault::Sums(Elem::F16))) };
        let sound = Check { name: "sound".into(), body: Box::new(|_| Ok(String::new())) };
        let jit = Jit::new(&Device::cpu(), crate::tests::isolated());
        let report = runner::run_these(&jit, &Options::default(), &[blind, sound], &|_| {});
        assert_eq!((report.checks[0].status, report.verdict), (Status::Skip, Status::Fail), "{report}");
    }
}
