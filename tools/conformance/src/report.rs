//! The progress and the final report of a run of the suite.

use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Status {
    Pass,
    Fail,
    /// The check did not run, and says why. It is never a pass.
    Skip,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub name: String,
    pub status: Status,
    /// Whether a run needs it to pass. Only a skip can be excused.
    pub required: bool,
    /// What was found. A failure names the worst elements, the shape and the schedules.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub pass: usize,
    pub fail: usize,
    pub skip: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// `Pass` if every required check passed, and there was one, else `Fail`.
    pub verdict: Status,
    pub counts: Counts,
    pub checks: Vec<Outcome>,
}

/// Only one check uses the device at a time, so a hang or a crash belongs to the last one that reported `Launching`.
#[derive(Clone, Copy, Debug)]
pub enum Progress<'a> {
    Launching(&'a str),
    Finished(&'a Outcome),
}

impl Outcome {
    pub fn new(name: &str, status: Status, detail: impl ToString) -> Outcome {
        Outcome { name: name.into(), status, required: true, detail: detail.to_string() }
    }

    /// A skip that does not fail the run.
    pub fn excused(name: &str, why: impl ToString) -> Outcome {
        Outcome { required: false, ..Outcome::new(name, Status::Skip, why) }
    }

    pub fn fails_the_run(&self) -> bool {
        self.status == Status::Fail || (self.status == Status::Skip && self.required)
    }
}

impl Report {
    pub fn new(checks: Vec<Outcome>) -> Report {
        let count = |status| checks.iter().filter(|check| check.status == status).count();
        let counts = Counts { pass: count(Status::Pass), fail: count(Status::Fail), skip: count(Status::Skip) };
        Report {
            verdict: if counts.pass > 0 && !checks.iter().any(Outcome::fails_the_run) {
                Status::Pass
            } else {
                Status::Fail
            },
            counts,
            checks,
        }
    }

    pub fn passed(&self) -> bool {
        self.verdict == Status::Pass
    }

    /// The verdict, with the counts.
    pub fn summary(&self) -> String {
        let Counts { pass, fail, skip } = self.counts;
        let remark = match self.checks.iter().filter(|check| check.fails_the_run()).count() - fail {
            0 if pass + fail == 0 => "; no check ran".into(),
            0 => String::new(),
            required => format!(", of which {required} required"),
        };
        format!("{}: {pass} passed, {fail} failed, {skip} skipped{remark}", self.verdict)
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
        let mark = if self.status == Status::Skip && self.required { " (required)" } else { "" };
        write!(f, "{} {}{mark}: {}", self.status, self.name, self.detail)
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

/// The checks that did not pass, then the summary.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for check in self.checks.iter().filter(|check| check.status != Status::Pass) {
            writeln!(f, "{check}")?;
        }
        f.write_str(&self.summary())
    }
}
