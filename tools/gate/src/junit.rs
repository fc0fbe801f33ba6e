//! A record as JUnit XML. JUnit tools treat a skip as harmless, so a skip that fails the run is written as an error.

use crate::{Outcome, Record, Status};

pub fn xml(record: &Record) -> String {
    let mut checks = record.report.checks.clone();
    if !record.report.passed() && !checks.iter().any(Outcome::fails_the_run) {
        checks.push(Outcome::new("run", Status::Fail, "no check ran"));
    }
    let element = |check: &Outcome| match (check.status, check.required) {
        (Status::Pass, _) => "system-out",
        (Status::Fail, _) => "failure",
        (Status::Skip, true) => "error",
        (Status::Skip, false) => "skipped",
    };
    let [failures, errors, skipped] =
        ["failure", "error", "skipped"].map(|name| checks.iter().filter(|check| element(check) == name).count());
    let suite = escaped(&format!("tilewright {} {} {}", record.target, record.toolchain, record.device));
    let case = |check: &Outcome| {
        let (name, detail, element) = (escaped(&check.name), escaped(&check.detail), element(check));
        let (group, message) = (name.split('/').next().unwrap_or_default(), format!(" message=\"{detail}\""));
        let message = if check.status == Status::Pass { "" } else { &message };
        format!("<testcase classname=\"{group}\" name=\"{name}\"><{element}{message}>{detail}</{element}></testcase>\n")
    };
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n<testsuite name=\"{suite}\" timestamp=\"{}\" tests=\"{}\" \
         failures=\"{failures}\" errors=\"{errors}\" skipped=\"{skipped}\">\n{}</testsuite>\n</testsuites>\n",
        escaped(record.time.trim_end_matches('Z')),
        checks.len(),
        checks.iter().map(case).collect::<String>()
    )
}

/// XML has no way to write most control characters.
fn escaped(text: &str) -> String {
    let escape = |c: char| match c {
        '&' | '<' | '>' | '"' | '\n' | '\t' => format!("&#{};", u32::from(c)),
        '\0'..'\u{20}' | '\u{fffe}' | '\u{ffff}' => char::REPLACEMENT_CHARACTER.into(),
        _ => c.into(),
    };
    text.chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use crate::Report;
    use crate::record::tests::fixture;

    #[test]
    fn text_stays_text_and_all_that_fails_the_run_is_red() {
        let xml = super::xml(&fixture());
        assert!(xml.contains(r#"tests="5" failures="1" errors="1" skipped="1""#), "{xml}");
        assert!(xml.contains("<failure message=\"[0] is &#60;inf&#62; &#38; \u{fffd}&#34;more&#34;\">"), "{xml}");
        assert!(super::xml(&fixture().finished(Report::new(Vec::new()))).contains(r#"failures="1""#));
    }
}
