//! The support matrix: records as Markdown tables.

use crate::{Outcome, Record, Status};
use std::collections::BTreeMap;
use tilewright_passes::Target;

const START: &str = "<!-- matrix -->";
const END: &str = "<!-- end of matrix -->";

const FORMATS: [&str; 4] = ["fp8_block", "mxfp4", "mxfp8", "nvfp4"];
const COLUMNS: [&str; 12] = [
    "bf16, f16",
    FORMATS[0],
    FORMATS[1],
    FORMATS[2],
    FORMATS[3],
    "int4, int8, fp8_channel",
    "Attention",
    "Other ops",
    "Language",
    "Canaries",
    "Table rows",
    "Speed",
];

/// Outcomes, each with the record that it is from.
type Latest<'a, Key> = BTreeMap<Key, (&'a Record, &'a Outcome)>;

/// The matrix column of a check, or `None` for a check of a model.
fn column(name: &str) -> Option<&'static str> {
    let parts: Vec<_> = name.split('/').collect();
    let has = |wanted: &str| parts.iter().any(|part| part.starts_with(wanted));
    Some(match parts[0] {
        "fidelity" | "meter" | "draft" | "accuracy" | "prompts" => return None,
        "language" | "random" => "Language",
        "canary" => "Canaries",
        "table" => "Table rows",
        "speed" => "Speed",
        "rope" => "Other ops",
        _ if has("index_") || has("sparse_") => "Attention",
        _ if has("attention") || has("mla_") => "Attention",
        _ if has("int4") || has("int8") || has("fp8_channel") => COLUMNS[5],
        _ => match FORMATS.into_iter().find(|format| has(format)) {
            Some(format) => format,
            None if has("gemm") || has("moe") || has("regression") => COLUMNS[0],
            None => "Other ops",
        },
    })
}

/// Renders a row for each device and toolchain, and below that the checks of models.
///
/// A run may be made in parts, so a row shows the latest outcome of each check. Only records from the same Tilewright
/// version as the row's latest record count, because an older version's passes say nothing about it. A failure stays
/// until the same check is run again.
pub fn matrix(records: &[Record]) -> String {
    let mut groups = BTreeMap::<_, Vec<&Record>>::new();
    for record in records {
        let order = Target::NAMES.iter().position(|name| *name == record.target);
        groups
            .entry((order, &record.no_quirk, &record.device, &record.toolchain, record.ran_on))
            .or_default()
            .push(record);
    }
    let (mut devices, mut models) = (Vec::new(), Vec::new());
    for mut group in groups.into_values() {
        group.sort_by_key(|record| &record.time);
        let latest = group[group.len() - 1];
        let (mut kernels, mut of_models) = (Latest::new(), Latest::new());
        for record in group.iter().filter(|record| record.tilewright == latest.tilewright) {
            kernels.retain(|_, &mut (earlier, check)| !outdates(record, earlier, check));
            for check in &record.report.checks {
                let (name, model) = (check.name.as_str(), record.model.as_deref().unwrap_or("Another server's"));
                let has_failed_otherwise =
                    |&(earlier, it): &(&Record, &Outcome)| it.status == Status::Fail && !repeats(record, earlier, name);
                // A check that did not apply does not replace an earlier outcome.
                match column(name) {
                    Some(_) if kernels.get(name).is_some_and(has_failed_otherwise) => {}
                    Some(_) if check.required => drop(kernels.insert(name, (*record, check))),
                    Some(_) => drop(kernels.entry(name).or_insert((*record, check))),
                    None if of_models.get(&(model, name)).is_some_and(has_failed_otherwise) => {}
                    None if check.required => drop(of_models.insert((model, name), (*record, check))),
                    None => {}
                }
            }
        }
        let (ran_on, day) = (format!("{:?}", latest.ran_on), latest.time.split('T').next().unwrap_or_default());
        let place = [&latest.variant(), &latest.device, &latest.toolchain, &ran_on, day].map(plain);
        let cell =
            |heading| tally(kernels.values().map(|it| it.1).filter(|check| column(&check.name) == Some(heading)));
        let cells = COLUMNS.map(cell);
        // A record with only model checks gets no row in the device table.
        if !kernels.is_empty() {
            devices.push([&place[..], &cells, &[plain(&latest.tilewright)]].concat());
        }
        models.extend(of_models.into_iter().map(|((model, name), (_, check))| {
            let status = check.status.to_string();
            [model, &latest.variant(), &latest.device, name, &status, &check.detail, &latest.tilewright]
                .map(plain)
                .to_vec()
        }));
    }
    let text = table(
        &[&["Target", "Device", "Toolchain", "Ran on", "Date"][..], &COLUMNS, &["Tilewright"]].concat(),
        &devices,
    );
    if models.is_empty() {
        text
    } else {
        text + "\n" + &table(&["Model", "Target", "Device", "Check", "Status", "Found", "Tilewright"], &models)
    }
}

/// Whether a later run repeated the same experiment. A run that records a baseline does not repeat a comparison.
fn repeats(later: &Record, earlier: &Record, name: &str) -> bool {
    let compares = name.starts_with("speed/") || ["fidelity", "draft", "accuracy/gsm8k-paired"].contains(&name);
    later.is_like(earlier) && !(compares && later.is_recording && !earlier.is_recording)
}

/// Whether a later run supersedes an outcome that stood for a whole run, or for a group of checks that could not be
/// listed.
fn outdates(later: &Record, earlier: &Record, check: &Outcome) -> bool {
    let is_member = |other: &Outcome| other.name.split_once('/').is_some_and(|(group, _)| group == check.name);
    match check.name.as_str() {
        "profile" | "device" | "baseline" => later.only.is_none() || later.only == earlier.only,
        "run" | "compiler" => later.is_like(earlier) && (later.only.is_none() || later.only == earlier.only),
        "table" | "speed" => later.report.checks.iter().any(is_member),
        _ => false,
    }
}

fn tally<'a>(checks: impl Iterator<Item = &'a Outcome> + Clone) -> String {
    let count = |is_counted: fn(&Outcome) -> bool| checks.clone().filter(|check| is_counted(check)).count();
    let parts = [
        (count(|check| check.status == Status::Pass), "", " passed"),
        (count(|check| check.status == Status::Fail), "**", " failed**"),
        (count(|check| check.status == Status::Skip && check.required), "**", " skipped**"),
        (count(|check| !check.required), "", " skipped"),
    ];
    let parts: Vec<_> = parts
        .iter()
        .filter(|part| part.0 > 0)
        .map(|(count, before, after)| format!("{before}{count}{after}"))
        .collect();
    if parts.is_empty() { "not run".into() } else { parts.join(", ") }
}

/// Escapes text for a Markdown table cell.
fn plain(text: &str) -> String {
    let escape = |c: char| match c {
        '\\' | '|' | '<' | '>' | '[' | ']' | '*' | '`' | '&' | '~' => format!("\\{c}"),
        _ if c.is_control() => " ".into(),
        _ => c.into(),
    };
    text.chars().map(escape).collect()
}

fn table(headings: &[&str], rows: &[Vec<String>]) -> String {
    let rows: String = rows.iter().map(|cells| format!("| {} |\n", cells.join(" | "))).collect();
    format!("| {} |\n|{}\n{rows}", headings.join(" | "), "---|".repeat(headings.len()))
}

/// Replaces the text between a page's two markers by the matrix.
pub fn splice(page: &str, matrix: &str) -> Result<String, String> {
    let parts = page.split_once(START).and_then(|(before, rest)| Some((before, rest.split_once(END)?.1)));
    let (before, after) = parts.ok_or(format!("it should have a line `{START}`, and a later one `{END}`"))?;
    let middle = format!("{START}\n{matrix}{END}");
    Ok(format!("{before}{}{after}", if page.contains("\r\n") { middle.replace('\n', "\r\n") } else { middle }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Report;
    use crate::record::tests::fixture;

    #[test]
    fn only_a_run_that_repeats_a_check_clears_its_failure() {
        let run = |day: u32, only: Option<&str>, check: Outcome| {
            let mut record = fixture().finished(Report::new(vec![check]));
            (record.time, record.only, record.model) = (format!("2027-01-0{day}T"), only.map(String::from), None);
            record
        };
        let [failed, passed] = [Status::Fail, Status::Pass].map(|status| move |name| Outcome::new(name, status, ""));
        for (first, only, second, is_cleared) in [
            (failed("gemm/edges"), None, Outcome::excused("gemm/edges", "waived"), false),
            (failed("gemm/edges"), Some("gemm"), passed("gemm/edges"), true),
            (failed("run"), Some("gemm"), passed("gemm/edges"), false),
            (failed("run"), None, passed("gemm/edges"), true),
            (failed("speed"), None, passed("gemm/edges"), false),
            (failed("speed"), Some("speed"), passed("speed/gemm/1"), true),
            (failed("accuracy/gsm8k"), None, passed("gemm/edges"), false),
        ] {
            let text = matrix(&[run(1, None, first), run(2, only, second)]);
            assert_eq!(!text.to_lowercase().contains("fail"), is_cleared, "{text}");
        }
    }

    #[test]
    fn a_pass_with_other_settings_clears_no_failure() {
        let run = |time: &str, status, set: &str, profile: Option<&str>| {
            let mut record = fixture().finished(Report::new(vec![Outcome::new("gemm/edges", status, "")]));
            (record.time, record.set, record.profile) = (time.into(), vec![set.into()], profile.map(String::from));
            record
        };
        let fails = |set, profile| {
            matrix(&[run("1", Status::Fail, "timeout=1", None), run("2", Status::Pass, set, profile)])
                .contains("failed")
        };
        assert_eq!(
            [fails("timeout=9", None), fails("seed=3", None), fails("timeout=1", Some("ab"))],
            [false, true, true]
        );
    }

    #[test]
    fn neither_a_looser_limit_nor_a_new_baseline_clears_a_failure() {
        let fails = |name, set: &[&str], is_recording| {
            let [first, mut second] = [("1", Status::Fail), ("2", Status::Pass)].map(|(time, status)| {
                let mut record = fixture().finished(Report::new(vec![Outcome::new(name, status, "")]));
                record.time = time.into();
                record
            });
            second.set.extend(set.iter().map(|&pair| pair.into()));
            second.is_recording = is_recording;
            matrix(&[first, second]).to_lowercase().contains("fail")
        };
        for (name, compares) in [("fidelity", true), ("speed/gemm/1", true), ("meter", false), ("gemm/edges", false)] {
            let found = [fails(name, &[], false), fails(name, &["seed=3"], false), fails(name, &[], true)];
            assert_eq!(found, [false, true, compares], "{name}");
        }
    }

    #[test]
    fn a_later_run_mends_a_check_and_another_version_starts_afresh() {
        let mut later = fixture().finished(Report::new(vec![Outcome::new("moe/mxfp4/edges", Status::Pass, "")]));
        later.time = "2026-12-26T00:00:00Z".into();
        let row = |records: &[Record]| matrix(records).lines().nth(2).unwrap().to_owned();
        let start = r"| gfx950 | A \| \<b\>card\</b\> | rocm-7.2 | Simulator | 2026-12-25 | 1 passed, 1 skipped | not run | **1 failed** |";
        assert!(row(&[fixture()]).starts_with(start), "{}", row(&[fixture()]));
        assert!(row(&[later.clone(), fixture()]).contains("26 | 1 passed, 1 skipped | not run | 1 passed |"));
        later.tilewright = "0.2.0".into();
        assert!(row(&[later, fixture()]).contains("26 | not run | not run | 1 passed |"));
    }
}
