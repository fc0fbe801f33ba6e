//! The checks. A name starts with its op or its kind, as in `gemm/odd/bf16`, `drawn/moe/3` or `language/scatter`.

mod all_reduce;
mod attention;
mod author;
mod cache;
mod canary;
mod case;
mod columns;
mod draft;
mod drawn;
mod experts;
mod formats;
mod gates;
mod gemm;
mod invariance;
mod language;
mod layers;
mod mla;
mod moe;
mod native;
mod random;
mod recurrent;
mod regression;
mod route;
mod sample;
mod sparse;
mod strides;

use crate::Options;
use crate::rig::{Rig, Stop, Tried};
use case::Case;
use tilewright_device::{Device, Kind};
use tilewright_passes::Gpu;
#[cfg(test)]
pub(crate) use {author::program, random::op as random_op};
#[cfg(test)]
pub(crate) use {case::change, formats::whole_numbers, language::PROGRAMS};

const FORMATS: [&str; 2] = ["bf16", "f16"];

/// A check's body, which returns a description of its result.
type Body = dyn Fn(&Rig) -> Tried<String> + Sync;

pub(crate) struct Check {
    pub name: String,
    pub body: Box<Body>,
}

/// The checks for one device, as they are collected.
struct Suite {
    checks: Vec<Check>,
    /// Whether kernels are interpreted or simulated, which leaves time for small shapes and few runs only.
    slow: bool,
    interprets: bool,
    /// Whether to leave out the sweep of every token count too.
    small: bool,
    gpu: Option<Gpu>,
}

impl Suite {
    /// A hidden size at which a GPU fuses a token's down projections and their sum into one kernel.
    fn wide(&self) -> &'static str {
        if self.slow { "hidden=224" } else { "hidden=5408" }
    }

    fn add(&mut self, name: impl Into<String>, body: impl Fn(&Rig) -> Tried<String> + Sync + 'static) {
        self.checks.push(Check { name: name.into(), body: Box::new(body) });
    }

    /// Adds a case as `OP/label`.
    fn case(&mut self, label: &str, case: Case) {
        self.add(format!("{}/{label}", case.op), move |rig| case.check(rig));
    }

    /// Adds a case as `OP/label/bf16` and `OP/label/f16`.
    fn both(&mut self, label: &str, case: Case) {
        for format in FORMATS {
            self.case(&format!("{label}/{format}"), case.clone().with(&format!("format={format}")));
        }
    }

    /// How often to repeat a run whose result must not vary.
    fn repeats(&self, most: usize) -> usize {
        if self.slow { 3 } else { most }
    }
}

pub(crate) fn checks(device: &Device, &Options { small, programs, .. }: &Options) -> Vec<Check> {
    let interprets = device.interprets();
    let mut suite =
        Suite { checks: Vec::new(), slow: small || interprets, interprets, small, gpu: device.target().gpu().cloned() };
    for add in [
        canary::add,
        gemm::add,
        moe::add,
        experts::add,
        formats::add,
        route::add,
        layers::add,
        gates::add,
        sample::add,
        draft::add,
        attention::add,
        cache::add,
        mla::add,
        sparse::add,
        recurrent::add,
        all_reduce::add,
        columns::add,
        invariance::add,
        drawn::add,
        regression::add,
        native::add,
    ] {
        add(&mut suite);
    }
    // These compare a device with the tile interpreter, so they are pointless on the interpreter itself.
    if device.info().kind != Kind::Interpreter {
        language::add(&mut suite);
        random::add(&mut suite, programs);
    }
    for check in suite.checks.iter_mut().filter(|check| small && check.name.ends_with("/large-offsets")) {
        check.body = Box::new(|_| Err(Stop::Skipped("it needs gigabytes, and `small` is set".into())));
    }
    suite.checks
}
