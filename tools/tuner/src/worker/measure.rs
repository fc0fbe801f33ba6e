//! What a worker does on its device: checking candidates, and timing them.

use super::process::Answer;
use super::{Candidate, Heat, Setback, Step};
use crate::data::{index_tensors, resized};
use crate::interpreted::{Effort, is_undefined};
use crate::probe::Probe;
use crate::ragged::ragged_ops;
use crate::routing::Routing;
use crate::timer::median;
use crate::workload::{Material, Stock, Workload};
use rayon::prelude::*;
use serde_json::json;
use std::collections::HashMap;
use std::time::{Duration, Instant};
use tilewright_device::Device;
use tilewright_jit::{Choice, Error, Jit, Options, Setup, Source};
use tilewright_ops::{Op, Ready, read_safetensors};

/// A candidate that is slower than the best by these factors after one replay, or after two, is not replayed again.
const BEHIND: [f64; 2] = [1.1, 1.03];
/// A graph's first replay includes its upload, so a replay that is shorter than this is always repeated.
const LONG_REPLAY: Duration = Duration::from_millis(2);
/// The most and the fewest turns of each finalist.
const TURNS: usize = 11;
const FEWEST_TURNS: usize = 3;
/// The kernels that stay loaded.
const MOST_LOADED: usize = 256;

pub struct Measurer {
    device: Device,
    options: Options,
    jit: Jit,
    tried: usize,
    /// Shared weights. All rows that are open at one time have the same shape.
    stock: Stock,
    rows: HashMap<usize, OpenRow>,
}

struct OpenRow {
    op: Op,
    workload: Workload,
    witness: Option<Ready>,
    /// The op at other sizes that the row serves.
    ragged: Vec<(Op, Workload)>,
    /// Whether the witness has run at those sizes.
    has_ragged_witness: bool,
    /// For a file that replaces an op, what an engine will check before it serves.
    probes: Vec<Probe>,
}

impl Measurer {
    pub fn new(device: &Device, options: &Options) -> Measurer {
        let (jit, stock, rows) = (Jit::new(device, options.clone()), Stock::default(), HashMap::new());
        Measurer { device: device.clone(), options: options.clone(), jit, tried: 0, stock, rows }
    }

    pub fn take(&mut self, number: usize, step: Step) -> Answer {
        let Measurer { jit, stock, rows, .. } = self;
        let unopened = || Setback::Crash("the worker was replaced".into());
        match step {
            Step::Open { op, setup } => {
                let row = OpenRow::new(jit, op.op()?, &setup, stock)?;
                let params = json!(row.workload.reference.params());
                rows.insert(number, row);
                Ok(params)
            }
            Step::Try { candidate, best_us, plant } => {
                self.tried += 1;
                if self.tried.is_multiple_of(MOST_LOADED) {
                    *jit = Jit::new(&self.device, self.options.clone());
                }
                let row = rows.get_mut(&number).ok_or_else(unopened)?;
                let ready = row.op.compile(jit, &Choice::Exact(candidate))?;
                plant.map(|plant| plant.spring(jit)).transpose().map_err(fault)?;
                let error = row.check(&ready, stock)?;
                Ok(json!(Heat { us: row.time(&ready, best_us).map_err(fault)?, error }))
            }
            Step::CheckRagged { candidate } => {
                let row = rows.get_mut(&number).ok_or_else(unopened)?;
                let ready = row.op.compile(jit, &Choice::Exact(candidate))?;
                Ok(json!(row.check_ragged(jit, &ready, stock)?))
            }
            Step::Alternate { candidates, within } => {
                let row = rows.get_mut(&number).ok_or_else(unopened)?;
                Ok(json!(row.alternate(jit, candidates, within).map_err(fault)?))
            }
            Step::Close => Ok(json!(rows.remove(&number).map(drop))),
        }
    }
}

/// After a failure on the device, nothing in its context can be trusted.
fn fault(error: Error) -> Setback {
    if error.is_bad_input() { error.into() } else { Setback::Fault(error.to_string()) }
}

/// Compiles the op with the schedules of `ready`. A different row alignment selects another variant of a file's
/// kernels. If that variant refuses the schedule, the table row would not be used for it, so only the tuning parameters
/// are kept.
fn like(jit: &Jit, op: &Op, ready: &Ready) -> Result<Ready, Error> {
    let multiples = |op: &Op| op.work(jit).kernels.into_iter().map(|it| it.bindings.multiples).collect::<Vec<_>>();
    if op.source().is_none() || multiples(op) == multiples(ready.op()) {
        return op.reuse(ready);
    }
    let schedules: Vec<_> = ready.reports().into_iter().map(|report| report.schedule).collect();
    let params = schedules.iter().flat_map(|schedule| schedule.params.clone()).collect();
    op.compile(jit, &Choice::Exact(schedules)).or_else(|_| op.compile(jit, &Choice::Flag(params)))
}

fn at(op: &Op) -> String {
    let arguments: String = op.arguments().iter().map(|(name, value)| format!(" and {name}={value}")).collect();
    format!("at {} tokens{arguments}", op.tokens())
}

impl OpenRow {
    fn new(jit: &Jit, op: Op, setup: &Setup, stock: &mut Stock) -> Result<OpenRow, Error> {
        let given = setup.input.as_ref().map(|path| read_safetensors(path.as_ref())).transpose()?;
        let check = setup.check.as_ref().map(|path| Source::read(path.as_ref())).transpose()?;
        let (routing, indices) = (&Routing::open(setup.routing.as_deref(), &op)?, index_tensors(jit, op.definition())?);
        for spec in op.inputs().iter().filter(|spec| indices.contains(&spec.name.as_str())) {
            if given.as_ref().and_then(|all| all.get(&spec.name)).is_some_and(|it| it.shape != spec.shape) {
                let (name, tokens) = (&spec.name, op.tokens());
                return Err(Error::Input(format!(
                    "`{name}` holds indices for another number of tokens than {tokens}: give an --input for each count"
                )));
            }
        }
        let open = |op: &Op, effort, stock: &mut Stock| {
            // A library op's indices can be generated for any size.
            let given = given.as_ref().filter(|_| effort == Effort::Full || op.source().is_some());
            let given = given.map(|given| resized(given, op));
            Workload::new(jit, op, Material { given, routing, check: check.as_ref(), effort }, stock)
        };
        let others = ragged_ops(jit, &op)?;
        // A file's sizes share no tensors, so their references are interpreted side by side.
        let (workload, briefs): (_, Vec<_>) = if op.definition().source().is_some() {
            let briefs = || others.par_iter().map(|other| open(other, Effort::Brief, &mut Stock::default())).collect();
            rayon::join(|| open(&op, Effort::Full, &mut Stock::default()), briefs)
        } else {
            (
                Ok(open(&op, Effort::Full, stock)?),
                others.iter().map(|other| open(other, Effort::Brief, stock)).collect(),
            )
        };
        let (workload, mut ragged) = (workload?, Vec::new());
        for (other, brief) in others.into_iter().zip(briefs) {
            match brief {
                Ok(workload) => ragged.push((other, workload)),
                // The kernel is not valid at this size, whatever its schedule.
                Err(error) if is_undefined(&error) => {}
                Err(error) => return Err(error.within(format!("{}, which the row would serve too", at(&other)))),
            }
        }
        let probes = match jit.device().filter(|_| op.replaced().is_some()) {
            Some(device) => Probe::all(device, &op, &mut stock.probed)?,
            None => Vec::new(),
        };
        Ok(OpenRow { op, workload, witness: None, ragged, has_ragged_witness: false, probes })
    }

    fn check_ragged(&mut self, jit: &Jit, ready: &Ready, stock: &mut Stock) -> Result<(), Setback> {
        // A file's reference may cover only a sample, so run the witness first to define the rest.
        let is_first = !std::mem::replace(&mut self.has_ragged_witness, true) && self.op.source().is_some();
        let schedules = |ready: &Ready| ready.reports().into_iter().map(|report| report.schedule).collect::<Vec<_>>();
        let witness = self.witness.as_ref().filter(|witness| is_first && schedules(witness) != schedules(ready));
        for (op, workload) in &mut self.ragged {
            if let Some(witness) = witness {
                workload.check(&like(jit, op, witness)?, stock).map(drop).map_err(fault)?;
            }
            let verdict = workload.check(&like(jit, op, ready)?, stock).map_err(fault)?;
            verdict.map_err(|why| Setback::Wrong(format!("{}, {why}", at(op))))?;
        }
        self.probes.iter().try_for_each(|probe| probe.run(ready).map_err(fault)?.map_err(Setback::Wrong))?;
        Ok(())
    }

    fn check(&mut self, ready: &Ready, stock: &mut Stock) -> Result<f64, Setback> {
        let verdict = self.workload.check(ready, stock).map_err(fault)?;
        if let (Err(why), Some(witness)) = (&verdict, &self.witness)
            && self.workload.check(witness, stock).map_err(fault)?.is_err()
        {
            return Err(Setback::Fault(format!("a schedule that was right before it is wrong after it: {why}")));
        }
        let error = verdict.map_err(Setback::Wrong)?;
        self.witness.get_or_insert_with(|| ready.clone());
        Ok(error)
    }

    fn time(&mut self, ready: &Ready, best_us: Option<f64>) -> Result<f64, Error> {
        let is_behind = |us: f64, replays: usize| best_us.is_some_and(|best| us > best * BEHIND[replays - 1]);
        let (timer, start) = (self.workload.brief_timer(ready)?, Instant::now());
        let first = timer.replay()?;
        if is_behind(first, 1) && start.elapsed() > LONG_REPLAY {
            return Ok(first);
        }
        let us = first.min(timer.replay()?);
        Ok(if is_behind(us, 2) { us } else { median(&[us, timer.replay()?, timer.replay()?]) })
    }

    fn alternate(
        &mut self,
        jit: &Jit,
        candidates: Vec<Candidate>,
        within: Option<Duration>,
    ) -> Result<Vec<Vec<f64>>, Error> {
        let make = if within.is_some() { Workload::timer } else { Workload::brief_timer };
        let timer = |candidate| make(&mut self.workload, &self.op.compile(jit, &Choice::Exact(candidate))?);
        let (start, timers) = (Instant::now(), candidates.into_iter().map(timer).collect::<Result<Vec<_>, _>>()?);
        let mut times = vec![Vec::new(); timers.len()];
        for turn in (0..TURNS).take_while(|&turn| turn < FEWEST_TURNS || start.elapsed() < within.unwrap_or_default()) {
            for place in (0..timers.len()).map(|place| (place + turn) % timers.len()) {
                times[place].push(timers[place].replay()?);
            }
        }
        Ok(times)
    }
}
