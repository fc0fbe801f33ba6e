//! Runs a graph's all-reduces: small ones with our own kernel, fused with the norm that follows, and the rest with the
//! collective library.

mod plan;
mod trial;

use crate::graph::{Call, Graph, Place};
use crate::{Error, Limits, Options};
pub use plan::AllReduceMode;
use plan::Site;
use std::collections::HashMap;
use std::time::Duration;
use tilewright_device::{Device, Rank, Task, Tensor};
use tilewright_jit::Jit;
use tilewright_ops::{AllReduce, Team, TensorSpec};

/// How long a kernel waits for a peer. On a GPU that ends before the watchdog of graphs does. Other ranks take turns
/// with the cores, and so can be far apart.
const GPU_PATIENCE: Duration = Duration::from_secs(10);
const HOST_PATIENCE: Duration = Duration::from_secs(60);

/// The most CTAs of an all-reduce.
const MOST_LANES: usize = 128;

/// One rank's all-reduce kernels. With none, the library does every sum.
#[derive(Default)]
pub(crate) struct Sums {
    kernels: Vec<AllReduce>,
    /// The kernels of each site, from the one for the fewest rows up.
    sites: HashMap<Site, Vec<usize>>,
    patience: Duration,
}

impl Sums {
    /// Builds the kernels of each rank of one process, given their devices and graphs. If that fails, it leaves a note.
    pub fn build(jit: &Jit, ranks: &[(&Device, &Graph)], options: &Options, limits: Limits) -> Vec<Sums> {
        let none = || ranks.iter().map(|_| Sums::default()).collect();
        if !plan::has_kernels(options, ranks[0].0.info().kind, ranks.len()) {
            return none();
        }
        Sums::try_build(jit, ranks, options.all_reduce, limits).unwrap_or_else(|error| {
            note_fallback(jit, &error.to_string());
            none()
        })
    }

    fn try_build(
        jit: &Jit,
        ranks: &[(&Device, &Graph)],
        mode: AllReduceMode,
        limits: Limits,
    ) -> Result<Vec<Sums>, Error> {
        let (devices, graph): (Vec<Device>, _) =
            (ranks.iter().map(|(device, _)| (*device).clone()).collect(), ranks[0].1);
        if ranks.iter().any(|(_, other)| !Site::all(other).eq(Site::all(graph))) {
            return Err(Error::Failed("the ranks run different ops after an all-reduce".into()));
        }
        let (mut reductions, mut sites) = (Vec::new(), HashMap::new());
        for site in Site::all(graph) {
            if sites.contains_key(&site) {
                continue;
            }
            let number = |reduction| {
                reductions.iter().position(|known| *known == reduction).unwrap_or_else(|| {
                    reductions.push(reduction);
                    reductions.len() - 1
                })
            };
            sites.insert(site, site.reductions(graph, limits, mode, ranks.len())?.into_iter().map(number).collect());
        }
        let (lanes, patience) = match devices[0].target().gpu() {
            Some(_) if !devices[0].interprets() => {
                (MOST_LANES.min(devices[0].info().processors as usize), GPU_PATIENCE)
            }
            _ => (1, HOST_PATIENCE),
        };
        let team = Team::new(&devices, lanes)?;
        let mut all: Vec<_> =
            devices.iter().map(|_| Sums { kernels: Vec::new(), sites: sites.clone(), patience }).collect();
        for reduction in reductions {
            all.iter_mut().zip(team.build(jit, reduction)?).for_each(|(sums, kernel)| sums.kernels.push(kernel));
        }
        Ok(all)
    }

    /// Compares the kernels with the library, and keeps them only if they agree on every rank. All ranks must call it together.
    pub fn checked(self, jit: &Jit, rank: &mut Rank) -> Result<Sums, Error> {
        let Some(first) = self.kernels.first() else { return Ok(self) };
        if let Some(why) = trial::fault(&self.kernels, rank, self.patience)? {
            note_fallback(jit, &why);
            return Ok(Sums::default());
        }
        rank.watch(first.lost.clone(), self.patience);
        Ok(self)
    }

    /// The task that sums `part` into `total` for the first of `calls`, and whether it does the second call's work too.
    pub fn task(
        &self,
        (graph, calls): (&Graph, &[Call]),
        [part, total]: [Tensor; 2],
        view: impl Fn(&Place, &TensorSpec) -> Result<Tensor, Error>,
    ) -> Result<(Task, bool), Error> {
        let rows = part.shape()[0];
        let mut kernels = self.sites.get(&Site::of(graph, calls)).into_iter().flatten().map(|&it| &self.kernels[it]);
        let Some(kernel) = kernels.find(|kernel| rows <= kernel.reduction.most_rows) else {
            return Ok((Task::Sum(part, total), false));
        };
        let mut views = Vec::new();
        for spec in kernel.tensors(rows) {
            let of_norm = kernel.reduction.norm.and(calls.get(1)).and_then(|norm| plan::place(norm, &spec.name));
            views.extend(of_norm.map(|place| view(place, &spec)).transpose()?.map(|view| (spec.name, view)));
        }
        let named = views.iter().map(|(name, view)| (name.as_str(), view)).chain([("part", &part), ("total", &total)]);
        Ok((Task::Launch(kernel.bind(&named.collect::<Vec<_>>(), self.patience)?), kernel.reduction.norm.is_some()))
    }
}

fn note_fallback(jit: &Jit, why: &str) {
    jit.note(format!("the all-reduce kernel is not used, so the collective library does every sum: {why}"));
}
