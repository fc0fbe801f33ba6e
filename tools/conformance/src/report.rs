//! What a run of the suite says, as it goes and at its end.

use serde::Serialize;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Status {
    Pass,
    Fail,
    /// The check did not run, and says why. It is never a pass.
    Skip,
}

#[derive(Clone, Debug, Serialize)]
pub struct Outcome {
    pub name: String,
    pub status: Status,
    /// What was found. A failure names the worst elements, the shape and the schedules.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Counts {
    pub pass: usize,
    pub fail: usize,
    pub skip: usize,
}

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// `Pass` if no check failed and at least one passed, else `Fail`.
    pub verdict: Status,
    pub counts: Counts,
    pub checks: Vec<Outcome>,
}

/// One check at a time has the device, so a hang or a crash is that of the last one to be `Launching`.
#[derive(Clone, Copy, Debug)]
pub enum Progress<'a> {
    Launching(&'a str),
    Finished(&'a Outcome),
}

impl Report {
    pub(crate) fn new(checks: Vec<Outcome>) -> Report {
        let count = |status| checks.iter().filter(|check| check.status == status).count();
        let counts = Counts { pass: count(Status::Pass), fail: count(Status::Fail), skip: count(Status::Skip) };
        Report {
            verdict: if counts.pass > 0 && counts.fail == 0 { Status::Pass } else { Status::Fail },
            counts,
            checks,
        }
    }

    pub fn passed(&self) -> bool {
        self.verdict == Status::Pass
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Status::Pass => "PASS",
            Status::Fail => "FAIL",
            Status::Skip => "SKIP",
        })
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}: {}", self.status, self.name, self.detail)
    }
}

impl fmt::Display for Progress<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Progress::Launching(name) => write!(f, " ... {name}"),
            Progress::Finished(outcome) => outcome.fmt(f),
        }
    }
}

/// The checks that did not pass, then the verdict.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for check in self.checks.iter().filter(|check| check.status != Status::Pass) {
            writeln!(f, "{check}")?;
        }
        let Counts { pass, fail, skip } = self.counts;
        write!(f, "{}: {pass} passed, {fail} failed, {skip} skipped", self.verdict)?;
        if pass + fail == 0 { f.write_str("; no check ran") } else { Ok(()) }
    }
}
