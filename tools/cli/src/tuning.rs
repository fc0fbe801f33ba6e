//! What `tune` and `tables upgrade` share: running the tuner, and reporting its results.

use crate::outcome::{Error, Outcome, columns, say};
use serde_json::json;
use std::path::{Path, PathBuf};
use std::time::Instant;
use tilewright_jit::{Jit, write_atomically};
use tilewright_tuner::{Finding, Job, Outcome as Row, Status, Task, Workers, report, tune};

/// With more rows than this, the final summary has one line for each shape instead.
const MOST_LINES: usize = 40;
/// The most warnings about dropped candidates for one row.
const MOST_WARNINGS: usize = 4;

#[derive(clap::Args)]
pub struct Tuning {
    /// Do only the Ith of N parts of the rows; `tables merge` joins the parts
    #[arg(long, value_name = "I/N", value_parser = shard)]
    shard: Option<(usize, usize)>,
    /// Measure again the rows that an earlier run finished
    #[arg(long)]
    force: bool,
    /// After the usual search, try every schedule of each kernel, and say how much that gained
    #[arg(long)]
    exhaustive: bool,
    /// Draw time against tokens in one page of HTML
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
}

fn shard(text: &str) -> Result<(usize, usize), &'static str> {
    let parts = text.split_once('/').and_then(|(i, n)| Some((i.trim().parse().ok()?, n.trim().parse().ok()?)));
    parts.filter(|&(i, n)| n > 0 && i <= n).ok_or("expected I/N with I up to N, as in 2/4")
}

impl Tuning {
    pub fn run(
        &self,
        jit: &Jit,
        workers: &Workers,
        tasks: Vec<Task>,
        tables: PathBuf,
        start: Instant,
    ) -> Result<Outcome, Error> {
        let unwritable =
            |path: &Path, why: &dyn std::fmt::Display| format!("cannot write --report {}: {why}", path.display());
        let has_folder =
            |path: &Path| path.parent().is_some_and(|it| it.as_os_str().is_empty() || it.is_dir() || it == tables);
        if let Some(path) = self.report.as_ref().filter(|path| path.is_dir() || !has_folder(path)) {
            return Err(Error::Input(unwritable(path, &"it should be a file in a folder that exists")));
        }
        let job =
            Job { tasks, tables, shard: self.shard.unwrap_or((1, 1)), force: self.force, exhaustive: self.exhaustive };
        let tuning = tune(jit, &job, workers, say_row)?;

        let count = |is: fn(&Status) -> bool| tuning.rows.iter().filter(|row| is(&row.status)).count();
        let mut text = if tuning.rows.is_empty() { String::new() } else { summary(&tuning.rows) };
        if let kept @ 1.. = count(|status| matches!(status, Status::Kept(_))) {
            text += &format!("{kept} of the rows were finished by an earlier run; --force measures them again.\n");
        }
        if let skipped @ 1.. = count(|status| matches!(status, Status::Skipped)) {
            text += &format!("The budget ran out before {skipped} of the rows; the same command goes on with them.\n");
        }
        text += &match (&tuning.table, &tuning.unwritten) {
            (None, _) => "No row was written.\n".into(),
            (Some(path), None) => format!("The rows are in {}\n", path.display()),
            (Some(path), Some(_)) => format!("Only some of the rows are in {}\n", path.display()),
        };
        let page = self.report.as_ref().and_then(|path| {
            let written = write_atomically(path, report(&jit.hardware().table_id(), &tuning.rows).as_bytes());
            written.err().map(|error| unwritable(path, &error))
        });
        let errors: Vec<_> = tuning.unwritten.iter().chain(&page).collect();
        errors.iter().for_each(|error| say(format!("error: {error}")));

        let has_failed = count(|status| matches!(status, Status::Failed { .. })) > 0;
        let passed = errors.is_empty() && !has_failed && (tuning.table.is_some() || tuning.rows.is_empty());
        let (table, seconds) =
            (tuning.table.as_ref().map(|path| path.display().to_string()), start.elapsed().as_secs_f64());
        let json = json!({ "table": table, "rows": tuning.rows, "devices": workers.commands.len(), "seconds": seconds, "errors": errors });
        Ok(Outcome { json, text, passed })
    }
}

fn say_row(row: &Row) {
    let name = format!("{} at {} tokens", row.name(), row.tokens);
    match &row.status {
        Status::Tuned(Finding { us, usual_us: Some(usual), cut_short, .. }) => {
            let (behind, tried) = (100.0 * (usual / us - 1.0), row.candidates.len());
            let search = if *cut_short { "a search that the budget cut short" } else { "an exhaustive search" };
            say(format!(
                "{name}: {us:.1} us by {search}, of {tried} candidates; the usual winner is {behind:.1}% slower"
            ));
        }
        Status::Tuned(Finding { us, cut_short: true, .. }) => {
            say(format!("{name}: {us:.1} us so far; the budget cut its search short"))
        }
        Status::Tuned(found) => say(format!("{name}: {:.1} us", found.us)),
        Status::Kept(_) | Status::Skipped => {}
        Status::Failed { reason } => say(format!("{name}: FAILED: {reason}")),
    }
    let dropped: Vec<_> = row.candidates.iter().filter(|trial| trial.is_alarming).collect();
    for trial in dropped.iter().take(MOST_WARNINGS) {
        say(format!("warning: dropped {}: {}", trial.describe(), trial.failed.as_deref().unwrap_or_default()));
    }
    if dropped.len() > MOST_WARNINGS {
        say(format!("warning: {} more were dropped; --json lists all", dropped.len() - MOST_WARNINGS));
    }
    if row.candidates.first().is_some_and(|default| default.is_alarming) {
        say("warning: the first is the cost model's own choice, which a run without this table gets");
    }
}

fn summary(rows: &[Row]) -> String {
    let is_long = rows.len() > MOST_LINES;
    let head = ["op", "tokens", "default, us", "tuned, us", "gain", "of the limit", "tried", "dropped"];
    let mut lines = vec![head.map(String::from).to_vec()];
    for shape in rows.chunk_by(|a, b| a.name() == b.name()) {
        for (number, rows) in shape.chunks(if is_long { shape.len() } else { 1 }).enumerate() {
            lines.push([vec![if number == 0 { rows[0].name() } else { String::new() }], cells(rows)].concat());
        }
    }
    columns(&lines) + if is_long { "Times are geometric means over the token counts.\n" } else { "" }
}

fn cells(rows: &[Row]) -> Vec<String> {
    let tokens = if let [only] = rows { only.tokens.to_string() } else { format!("{} counts", rows.len()) };
    let found: Vec<_> =
        rows.iter().filter_map(|row| row.finding().map(|it| [it.default_us, it.us, row.floor_us])).collect();
    let failed = rows.iter().any(|row| matches!(row.status, Status::Failed { .. }));
    if found.is_empty() || failed {
        return vec![tokens, if failed { "FAILED" } else { "skipped" }.into()];
    }
    let mean = |column: usize| (found.iter().map(|it| it[column].ln()).sum::<f64>() / found.len() as f64).exp();
    let ([default, tuned, floor], trials) = ([0, 1, 2].map(mean), || rows.iter().flat_map(|row| &row.candidates));
    let times = [
        format!("{default:.1}"),
        format!("{tuned:.1}"),
        format!("{:.2}x", default / tuned),
        format!("{:.0}%", 100.0 * floor / tuned),
    ];
    let counts = [trials().count(), trials().filter(|trial| trial.is_alarming).count()].map(|count| count.to_string());
    [tokens].into_iter().chain(times).chain(counts).collect()
}
