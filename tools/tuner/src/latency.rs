//! Host latencies: compiling a kernel or loading it from the cache, and queueing a launch.

use crate::timer::median;
use std::time::Instant;
use tilewright_device::Device;
use tilewright_jit::{CacheUse, Error, Jit, Options};
use tilewright_ops::Ready;

/// The kernel whose building is timed.
const KERNEL: &str = "moe_up";
const BUILDS: usize = 3;
/// Few enough for a GPU's queue to take them all without waiting.
const LAUNCHES: usize = 200;
const BATCHES: usize = 9;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Latency {
    /// From source to loaded, with an empty cache and the schedule known.
    Compile,
    /// The same in a new context, from the cache on disk.
    DiskCache,
    /// Starting a launch that is bound to its tensors. On the CPU that includes running it.
    Launch,
    BindAndLaunch,
}

impl Latency {
    /// The median, in microseconds.
    pub fn us(self, jit: &Jit, ready: &Ready) -> Result<f64, Error> {
        let device = jit.device().ok_or_else(|| Error::Input("measuring needs a device".into()))?;
        let times: Result<Vec<_>, _> = match self {
            Latency::Compile | Latency::DiskCache => (0..BUILDS).map(|_| self.build(jit, device, ready)).collect(),
            Latency::Launch | Latency::BindAndLaunch => (0..BATCHES).map(|_| self.launch(device, ready)).collect(),
        };
        Ok(median(&times?) * 1e6)
    }

    fn build(self, jit: &Jit, device: &Device, ready: &Ready) -> Result<f64, Error> {
        let mut kernels = ready.op().work(jit).kernels.into_iter().zip(ready.reports());
        let missing = || Error::Failed(format!("`{}` has no kernel `{KERNEL}`", ready.op().name()));
        let (kernel, report) = kernels.find(|(kernel, _)| kernel.name == KERNEL).ok_or_else(missing)?;
        let folder = tempfile::tempdir().map_err(|error| Error::Failed(format!("cannot make a cache: {error}")))?;
        let load = |expected: CacheUse| {
            let fresh =
                Jit::new(device, Options { cache: Some(folder.path().into()), isolated: true, ..Options::default() });
            let start = Instant::now();
            let built = fresh.build(&kernel, &report.schedule)?;
            built.program()?;
            let seconds = start.elapsed().as_secs_f64();
            let unexpected = || Error::Failed(format!("the cache in {} does not work", folder.path().display()));
            (built.cache == expected).then_some(seconds).ok_or_else(unexpected)
        };
        let cold = load(CacheUse::Miss)?;
        if self == Latency::Compile { Ok(cold) } else { load(CacheUse::Hit) }
    }

    fn launch(self, device: &Device, ready: &Ready) -> Result<f64, Error> {
        let specs: Vec<_> = ready.op().inputs().iter().chain(ready.op().outputs()).collect();
        let tensors = specs.iter().map(|spec| device.zeros(spec.elem, &spec.shape)).collect::<Result<Vec<_>, _>>()?;
        let named: Vec<_> = specs.iter().map(|spec| spec.name.as_str()).zip(&tensors).collect();
        let scratch = device.alloc(ready.scratch_bytes())?;
        let mut launches = ready.bind(&named, &scratch)?;
        device.run(&launches)?;
        device.synchronize()?;
        let start = Instant::now();
        for _ in 0..LAUNCHES {
            if self == Latency::BindAndLaunch {
                launches = ready.bind(&named, &scratch)?;
            }
            device.run(&launches)?;
        }
        let seconds = start.elapsed().as_secs_f64();
        device.synchronize()?;
        Ok(seconds / LAUNCHES as f64)
    }
}
