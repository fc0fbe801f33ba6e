//! Judges users' files that are to run in the place of library ops.

use crate::probe::{Probe, Weights};
use tilewright_device::Device;
use tilewright_jit::Error;
use tilewright_ops::{Op, Ready};

/// The arguments that only say which sizes a schedule is chosen for.
const TYPICAL_SIZES: [&str; 2] = ["context", "max_pages"];

/// A library op, or the one that a file replaces, with the settings that do not change from step to step.
pub fn describe_use(op: &Op) -> String {
    let arguments = op.definition().arguments().into_iter().filter(|(name, _)| !TYPICAL_SIZES.contains(&name.as_str()));
    arguments.fold(op.definition().key().to_string(), |text, (name, value)| format!("{text} {name}={value}"))
}

/// Runs the probes of each of these ops that replaces another, and returns their number. No two ops are taken to be
/// alike, since they may differ in a setting that neither their kernels nor their keys show.
pub fn check_replacements(device: &Device, ops: &[Ready]) -> Result<usize, Error> {
    let (mut weights, mut runs) = (Weights::default(), 0);
    for ready in ops {
        let op = ready.op();
        let Some((library, source)) = op.replaced().zip(op.source()) else { continue };
        let flag = format!("--kernel {}={}", library.name(), source.module().file_name());
        let within = |error: Error| error.within(format!("{flag}: checking it as {}", describe_use(op)));
        for probe in Probe::all(device, op, &mut weights).map_err(within)? {
            let wrong = |why| Error::Input(format!("{flag} does not compute {}: {why}", describe_use(op)));
            probe.run(ready).map_err(within)?.map_err(wrong)?;
            runs += 1;
        }
    }
    Ok(runs)
}
