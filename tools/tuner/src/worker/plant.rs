//! Planted faults, for testing that the tuner outlives real ones on any device.
//!
//! `TILEWRIGHT_PLANT=crash,hang,fault,compiler` gives each of these, once, to the next candidate that is no default.

use serde::{Deserialize, Serialize};
use std::sync::Mutex;
use tilewright_ir::Elem;
use tilewright_jit::{Error, Jit, Source, lock};
use tilewright_ops::{Op, Settings};
use tilewright_passes::{Plan, Schedule};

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

/// Those that have not been used.
pub struct Plants(Mutex<Vec<Plant>>);

impl Plants {
    pub fn from_env() -> Result<Plants, Error> {
        let names = std::env::var(VARIABLE).unwrap_or_default();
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
        // No kernel can leave its tensors, so it is the plan that lies about their size.
        let plan = Plan { tensors: small.plan().tensors.clone(), ..compiled.plan.clone() };
        let x = device.zeros(Elem::F32, &[1, 1024])?;
        let launch = [device.load(&compiled.binary, &plan)?.bind(&[("x", &x)], &[])?];
        device.run(&launch)?;
        Ok(device.synchronize()?)
    }
}
