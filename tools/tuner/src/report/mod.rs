//! The tuning report: one HTML page, which loads nothing and runs no script.

mod chart;

use crate::Finding;
use crate::tune::{Outcome, Status};
use tilewright_jit::TableId;

pub fn report(id: &TableId, rows: &[Outcome]) -> String {
    let TableId { arch, toolchain, device } = id;
    let (style, device, tools) = (include_str!("style.css"), escaped(device), escaped(&format!("{arch}, {toolchain}")));
    let shapes: String = rows.chunk_by(|a, b| a.name() == b.name()).map(section).collect();
    format!(
        "<!doctype html>\n<html lang='en'><meta charset='utf-8'><meta name='viewport' content='width=device-width'>\n\
         <title>Tuning on {device}</title>\n<style>\n{style}</style>\n<h1>Tuning on {device}</h1>\n<p>{tools}</p>\n\
         <p>The default is the cost model's schedule. The floor is the op's arithmetic at the device's peak rate, or \
         its least traffic at the memory's, whichever takes longer.</p>\n{shapes}</html>\n"
    )
}

/// The chart and the table of one shape.
fn section(rows: &[Outcome]) -> String {
    let mut rows: Vec<_> = rows.iter().collect();
    rows.sort_by_key(|row| row.tokens);
    let times =
        |us: fn(&Finding) -> f64| rows.iter().filter_map(|row| Some((row.tokens, us(row.finding()?)))).collect();
    let floor = rows.iter().map(|row| (row.tokens, row.floor_us)).collect();
    let series = [("floor", floor), ("default", times(|it| it.default_us)), ("tuned", times(|it| it.us))];
    let chart = if rows.iter().any(|row| row.finding().is_some()) { chart::chart(&series) } else { String::new() };
    let head = "<tr><th>tokens<th>default, µs<th>tuned, µs<th>gain<th>floor, µs<th>of the limit";
    let (name, lines) = (escaped(&rows[0].name()), rows.iter().map(|row| line(row)).collect::<String>());
    format!("<h2>{name}</h2>\n<section>{chart}\n<table>{head}\n{lines}</table></section>\n")
}

fn line(Outcome { tokens, floor_us, status, .. }: &Outcome) -> String {
    match status {
        Status::Tuned(Finding { default_us, us, schedules, .. })
        | Status::Kept(Finding { default_us, us, schedules, .. }) => {
            let schedules: Vec<_> = schedules.iter().map(|(kernel, it)| escaped(&format!("{kernel}: {it}"))).collect();
            let (title, gain, share) = (schedules.join("\n"), default_us / us, 100.0 * floor_us / us);
            format!(
                "<tr title='{title}'><td>{tokens}<td>{default_us:.1}<td>{us:.1}<td>{gain:.2}×<td>{floor_us:.1}<td>{share:.0}%\n"
            )
        }
        Status::Skipped => format!("<tr><td>{tokens}<td colspan='5'>skipped: the budget ran out\n"),
        Status::Failed { reason } => format!("<tr><td>{tokens}<td colspan='5'>failed: {}\n", escaped(reason)),
    }
}

fn escaped(text: &str) -> String {
    text.chars().map(|c| if "&<>\"'".contains(c) { format!("&#{};", u32::from(c)) } else { c.into() }).collect()
}
