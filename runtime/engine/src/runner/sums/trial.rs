//! The check at start-up: each all-reduce kernel must give the sums that the collective library gives.

use crate::Error;
use std::time::Duration;
use tilewright_device::{Rank, Task, Tensor};
use tilewright_ops::{AllReduce, HostTensor};

/// The inputs are whole numbers of up to this size, so their sums are exact in any order.
const LARGEST: usize = 7;

/// The ranks start together, so they need only this share of their usual patience.
const PATIENCE_SHARE: f64 = 0.2;

struct Trial<'a> {
    kernel: &'a AllReduce,
    /// The kernel's task and the library's, and where each leaves its sums.
    tasks: [Task; 2],
    totals: [Tensor; 2],
}

/// Why the kernels cannot be trusted, if any rank found a reason. All ranks must call it together.
pub(super) fn fault(kernels: &[AllReduce], rank: &Rank, patience: Duration) -> Result<Option<String>, Error> {
    let group = rank.group().expect("a rank with all-reduces has a group");
    let mut trials = Vec::new();
    for kernel in kernels {
        // Every lane gets several rows, and the third launch reuses the memory of the first.
        let rows = kernel.reduction.most_rows.min(2 * kernel.lost.shape()[0] + 1);
        for rows in [rows, 1, rows] {
            let seed = trials.len() * group.size() + group.rank();
            trials.push(Trial::new(kernel, rows, seed, patience.mul_f64(PATIENCE_SHARE))?);
        }
    }
    // An allocation or a free can synchronise every GPU of the process, so no rank makes one between here and the verdict.
    group.barrier()?;
    for side in 0..2 {
        trials.iter().try_for_each(|trial| rank.run(&trial.tasks[side..=side]))?;
    }
    let faults = trials.iter().map(|trial| trial.fault(group.size())).collect::<Result<Vec<_>, _>>()?;
    let own = faults.into_iter().flatten().next().map(|why| format!("on rank {} {why}", group.rank()));
    let first = |all: Vec<Vec<u8>>| Ok(all.into_iter().find(|why| !why.is_empty()).unwrap_or_default());
    let verdict = group.agree(own.unwrap_or_default().into(), first)?;
    Ok((!verdict.is_empty()).then(|| String::from_utf8_lossy(&verdict).into()))
}

impl Trial<'_> {
    fn new(kernel: &AllReduce, rows: usize, seed: usize, patience: Duration) -> Result<Trial<'_>, Error> {
        let (device, elem, shape) =
            (kernel.lost.buffer().device(), kernel.reduction.elem, [rows, kernel.reduction.width]);
        let hash = |index: usize| (index + 1).wrapping_mul(2 * seed + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        let numbers = (0..rows * shape[1]).map(|index| (hash(index) % (2 * LARGEST + 1)) as f32 - LARGEST as f32);
        let part = HostTensor::from_f32(elem, &shape, &numbers.collect::<Vec<_>>()).upload(device)?;
        let totals = [device.zeros(elem, &shape)?, device.zeros(elem, &shape)?];
        totals[0].buffer().fill(0xff)?;
        let mut tensors = Vec::new();
        for spec in kernel.tensors(rows) {
            let tensor = match spec.name.as_str() {
                "part" => part.clone(),
                "total" => totals[0].clone(),
                _ => device.zeros(spec.elem, &spec.shape)?,
            };
            tensors.push((spec.name, tensor));
        }
        let named: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
        let tasks = [Task::Launch(kernel.bind(&named, patience)?), Task::Sum(part, totals[1].clone())];
        Ok(Trial { kernel, tasks, totals })
    }

    fn fault(&self, ranks: usize) -> Result<Option<String>, Error> {
        if self.kernel.lost.read::<i32>()?.contains(&1) {
            return Ok(Some("a trial waited in vain for a peer".into()));
        }
        // A codec is off by half a step for each rank's part, and for their sum. The result is then rounded.
        let method = self.kernel.reduction.method;
        let tolerance = method.levels().map_or(0.0, |levels| (ranks * LARGEST) as f32 * (1.1 / levels as f32 + 0.004));
        let (found, expected) = (HostTensor::download(&self.totals[0])?, HostTensor::download(&self.totals[1])?);
        let mut pairs = found.to_f32().into_iter().zip(expected.to_f32());
        let wrong = pairs.find(|(found, expected)| found.is_nan() || (found - expected).abs() > tolerance);
        Ok(wrong
            .map(|(found, expected)| format!("a trial of {method:?} gave {found} where the library gave {expected}")))
    }
}
