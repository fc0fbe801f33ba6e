//! Fault injection, for testing on any device that the tuner survives real faults.
//!
//! `TILEWRIGHT_PLANT=crash,hang,fault,compiler` injects each of these once, into the next non-default candidate. A release
//! build has none of this.

use serde::{Deserialize, Serialize};
use std::sync::Mutex;
use tilewright_ir::Elem;
use tilewright_jit::{Error, Jit, Source, lock};
use tilewright_ops::{Op, Settings};
use tilewright_passes::{LaunchPlan, Schedule};

const VARIABLE: &str = "TILEWRIGHT_PLANT";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Plant {
    /// The process aborts while it measures.
    Crash,
    /// A kernel never ends.
    Hang,
    /// A kernel writes a terabyte past its tensor.
    Fault,
    /// The process aborts while it compiles.
    Compiler,
}

/// The faults that have not been injected yet.
pub struct Plants(Mutex<Vec<Plant>>);

impl Plants {
    pub fn from_env() -> Result<Plants, Error> {
        let names = if cfg!(debug_assertions) { std::env::var(VARIABLE).unwrap_or_default() } else { String::new() };
        let plants = names.split_terminator(',').map(|name| serde_json::from_value(name.trim().into()));
        let plants = plants.collect::<Result<Vec<_>, _>>();
        Ok(Plants(plants.map_err(|error| Error::Input(format!("{VARIABLE}: {error}")))?.into()))
    }

    pub fn take(&self, compiling: bool) -> Option<Plant> {
        let mut plants = lock(&self.0);
        plants.iter().position(|&plant| (plant == Plant::Compiler) == compiling).map(|place| plants.remove(place))
    }
}

impl Plant {
    pub fn spring(self, jit: &Jit) -> Result<(), Error> {
        let (kernel, rows) = match self {
            _ if !cfg!(debug_assertions) => return Ok(()),
            Plant::Crash | Plant::Compiler => std::process::abort(),
            Plant::Fault => (0, 1 << 28),
            Plant::Hang => (1, 1),
        };
        let source = Source::parse("planted.tile", include_str!("planted.tile"))?;
        let build = |rows: u32| {
            let op = Op::from_source(&source, &Settings::default().with("rows", rows), &[])?;
            jit.build(&op.work(jit).kernels[kernel], &Schedule::default())
        };
        let (built, small) = (build(rows)?, build(1)?);
        let Some((device, compiled)) = jit.device().zip(built.compiled()) else { return Ok(()) };
        // Kernels cannot access memory out of bounds, so the launch plan misstates the tensors' sizes instead.
        let plan = LaunchPlan { tensors: small.plan().tensors.clone(), ..compiled.plan.clone() };
        let x = device.zeros(Elem::F32, &[1, 1024])?;
        let launch = [device.load(&compiled.binary, &plan)?.bind(&[("x", &x)], &[])?];
        device.run(&launch)?;
        Ok(device.synchronize()?)
    }
}
