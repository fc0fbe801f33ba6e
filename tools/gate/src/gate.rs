//! One run of the gate: its checks, their outcomes, and the watchdog for stalled checks.

use crate::profile::Profile;
use crate::{Baseline, Outcome, Progress, Report, Status, checks};
use regex::Regex;
use std::path::Path;
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};
use tilewright_engine::{Engine, ModelFiles};
use tilewright_jit::{Error, Jit, lock};
use tilewright_tuner::Workers;

pub struct Plan<'a> {
    pub jit: &'a Jit,
    pub profile: &'a Profile,
    pub only: Option<&'a Regex>,
    pub baseline: &'a Baseline,
    /// The file that `--baseline` names.
    pub baseline_file: Option<&'a Path>,
    /// Whether to measure a new baseline.
    pub is_recording: bool,
    /// The tuner's workers. An interpreter has none.
    pub workers: Option<&'a Workers>,
    /// The folder that `--tables` names.
    pub tables: Option<&'a Path>,
    pub strict_tables: bool,
    /// Why no GPU was found, if the run fell back to the CPU although a GPU's software is installed.
    pub lost_gpu: Option<String>,
    pub model: Option<Subject<'a>>,
    /// An external server, to use instead of starting one for `model`.
    pub server: Option<Remote<'a>>,
    pub data: Option<&'a Path>,
    pub progress: &'a (dyn Fn(Progress) + Sync),
    /// Receives the report if a check stalls. It should exit the process, because the check cannot be stopped.
    pub on_stall: &'a (dyn Fn(Report) + Sync),
}

/// The model under test.
pub struct Subject<'a> {
    /// The key of its baselines.
    pub name: String,
    /// The name, with the flags that it runs with.
    pub description: String,
    pub files: &'a ModelFiles,
    pub has_draft: bool,
    /// Checks its files and its flags, and loads nothing.
    pub inspect: &'a (dyn Fn() -> Result<(), Error> + Sync),
    pub start: &'a (dyn Fn() -> Result<Engine, Error> + Sync),
}

pub struct Remote<'a> {
    pub url: &'a str,
    pub api_key: Option<&'a str>,
}

/// Why a check did not pass.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Stop {
    Failed(String),
    /// It should have run, and could not.
    Skipped(String),
    /// It does not apply.
    Excused(String),
}

impl<E: std::error::Error> From<E> for Stop {
    fn from(error: E) -> Stop {
        Stop::Failed(error.to_string())
    }
}

/// The message of a check that passed, or why it did not pass.
pub(crate) type Finding = Result<String, Stop>;

pub(crate) struct Gate<'a> {
    pub plan: &'a Plan<'a>,
    /// What is to be recorded.
    pub measured: Mutex<Baseline>,
    chosen: Vec<Regex>,
    required: Vec<Regex>,
    waived: Vec<(Regex, &'a str)>,
    outcomes: Mutex<Vec<Outcome>>,
    /// The running check, the time of its last progress, and its timeout. It is `None` while a check enforces its own
    /// timeouts.
    watched: Mutex<Option<(String, Instant, Duration)>>,
}

/// Gives the report, and the baseline that was measured. Bad input is refused before any check runs.
pub fn run(plan: &Plan) -> Result<(Report, Baseline), Error> {
    let Profile { checks: chosen, require, waive, .. } = plan.profile;
    let gate = &Gate {
        plan,
        chosen: chosen.iter().map(|pattern| pattern.regex()).collect(),
        required: require.iter().map(|pattern| pattern.regex()).collect(),
        waived: waive.iter().map(|(pattern, why)| (pattern.regex(), why.as_str())).collect(),
        measured: Mutex::default(),
        outcomes: Mutex::default(),
        watched: Mutex::default(),
    };
    let (alive, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let _alive = alive;
        scope.spawn(move || {
            while ended.recv_timeout(gate.patience() / 8) == Err(mpsc::RecvTimeoutError::Timeout) {
                gate.look_for_stall();
            }
        });
        checks::all(gate)
    })?;
    for (verb, patterns) in [("requires", &gate.required), ("chooses", &gate.chosen)] {
        for pattern in patterns.iter().filter(|_| plan.only.is_none()) {
            let matches =
                |name: &str| pattern.is_match(name) || verb == "chooses" && pattern.is_match(&format!("{name}/"));
            if !lock(&gate.outcomes).iter().any(|outcome| matches(&outcome.name)) {
                gate.add(Outcome::new(
                    "profile",
                    Status::Skip,
                    format!("it {verb} `{pattern}`, which matches no check"),
                ));
            }
        }
    }
    if let Some(path) = plan.baseline_file.filter(|path| plan.only.is_none() && !plan.is_recording && !path.exists()) {
        let why = format!("there is no baseline at {}: `--record` makes one", path.display());
        gate.add(Outcome::new("baseline", Status::Skip, why));
    }
    if let Some(why) = &plan.lost_gpu {
        gate.add(Outcome::new("device", Status::Skip, format!("{why}; `--device cpu` says that the CPU is meant")));
    }
    Ok((gate.report(), lock(&gate.measured).clone()))
}

impl Gate<'_> {
    fn is_chosen(&self, name: &str) -> bool {
        self.plan.only.is_none_or(|only| only.is_match(name))
            && (self.chosen.is_empty() || self.chosen.iter().any(|pattern| pattern.is_match(name)))
    }

    fn waiver(&self, name: &str) -> Option<&str> {
        self.waived.iter().find(|(pattern, _)| pattern.is_match(name)).map(|(_, why)| *why)
    }

    pub fn will_run(&self, name: &str) -> bool {
        self.is_chosen(name) && self.waiver(name).is_none()
    }

    /// Like [`Gate::will_run`], but also reports a waived check. Call it once for each check.
    pub fn admits(&self, name: &str) -> bool {
        if let Some(why) = self.waiver(name).filter(|_| self.is_chosen(name)) {
            self.add(Outcome::excused(name, format!("the profile waives it: {why}")));
        }
        self.will_run(name)
    }

    /// Runs a check under the watchdog, if it is selected.
    pub fn check(&self, name: &str, body: impl FnOnce() -> Finding) {
        if self.admits(name) {
            self.watch(name);
            (self.plan.progress)(Progress::Launching(name));
            let finding = body();
            self.look_away();
            self.conclude(name, finding);
        }
    }

    /// Reports an outcome that is already known, if the check is selected.
    pub fn tell(&self, name: &str, finding: Finding) {
        if self.admits(name) {
            self.conclude(name, finding);
        }
    }

    /// Like [`Gate::tell`], for a whole group `GROUP/...` whose checks cannot even be listed. A pattern for the group's
    /// members selects it.
    pub fn tell_for_all(&self, group: &str, stop: Stop) {
        let members = format!("{group}/");
        match [group, &members].into_iter().find_map(|name| self.waiver(name)) {
            _ if !self.is_chosen(group) && !self.is_chosen(&members) => {}
            Some(why) => self.add(Outcome::excused(group, format!("the profile waives it: {why}"))),
            None => self.conclude(group, Err(stop)),
        }
    }

    pub fn conclude(&self, name: &str, finding: Finding) {
        self.add(match finding {
            Ok(detail) => Outcome::new(name, Status::Pass, detail),
            Err(Stop::Failed(why)) => Outcome::new(name, Status::Fail, why),
            Err(Stop::Skipped(why)) => Outcome::new(name, Status::Skip, why),
            Err(Stop::Excused(why)) => Outcome::excused(name, why),
        });
    }

    pub fn add(&self, mut outcome: Outcome) {
        let is_required = self.required.iter().any(|pattern| pattern.is_match(&outcome.name));
        outcome.required |= is_required && self.waiver(&outcome.name).is_none();
        (self.plan.progress)(Progress::Finished(&outcome));
        lock(&self.outcomes).push(outcome);
        self.tick();
    }

    pub fn patience(&self) -> Duration {
        Duration::from_secs(self.plan.profile.timeout.0.into())
    }

    pub fn watch(&self, name: &str) {
        self.watch_for(name, self.patience());
    }

    pub fn watch_for(&self, name: &str, patience: Duration) {
        *lock(&self.watched) = Some((name.into(), Instant::now(), patience));
    }

    /// Tells the watchdog that the running check has made progress.
    pub fn tick(&self) {
        lock(&self.watched).iter_mut().for_each(|(_, since, _)| *since = Instant::now());
    }

    pub fn look_away(&self) {
        *lock(&self.watched) = None;
    }

    fn look_for_stall(&self) {
        let stalled = lock(&self.watched).take_if(|(_, since, patience)| since.elapsed() > *patience);
        if let Some((name, _, patience)) = stalled {
            let why = format!("it made no progress for {patience:?}, so no later check ran");
            self.add(Outcome::new(&name, Status::Fail, why));
            (self.plan.on_stall)(self.report());
        }
    }

    /// The report, sorted so that it does not depend on which check finished first.
    fn report(&self) -> Report {
        let mut outcomes = lock(&self.outcomes).clone();
        outcomes.sort_by(|a, b| a.name.cmp(&b.name));
        Report::new(outcomes)
    }
}
