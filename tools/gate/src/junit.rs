//! A record as JUnit XML. JUnit tools treat a skip as harmless, so a skip that fails the run is written as an error.

use crate::{Outcome, Record, Status};
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};
use std::io;

pub fn xml(record: &Record) -> io::Result<String> {
    let mut suite = TestSuite::new(format!("tilewright {} {} {}", record.target, record.toolchain, record.device));
    suite.extra.insert("timestamp".into(), record.time.trim_end_matches('Z').into());
    suite.add_test_cases(record.report.checks.iter().map(case));
    if !record.report.passed() && !record.report.checks.iter().any(Outcome::fails_the_run) {
        suite.add_test_case(case(&Outcome::new("run", Status::Fail, "no check ran")));
    }
    Report::new("tilewright").add_test_suite(suite).to_string().map_err(io::Error::other)
}

fn case(check: &Outcome) -> TestCase {
    let mut status = match (check.status, check.required) {
        (Status::Pass, _) => TestCaseStatus::success(),
        (Status::Fail, _) => TestCaseStatus::non_success(NonSuccessKind::Failure),
        (Status::Skip, true) => TestCaseStatus::non_success(NonSuccessKind::Error),
        (Status::Skip, false) => TestCaseStatus::skipped(),
    };
    status.set_message(&check.detail).set_description(&check.detail);
    let mut case = TestCase::new(&check.name, status);
    case.set_classname(check.name.split('/').next().unwrap_or_default());
    if check.status == Status::Pass {
        case.set_system_out(&check.detail);
    }
    case
}

#[cfg(test)]
mod tests {
    use crate::Report;
    use crate::record::tests::fixture;

    #[test]
    fn text_stays_text_and_all_that_fails_the_run_is_red() {
        let xml = super::xml(&fixture()).unwrap();
        for count in [r#"tests="5""#, r#"failures="1""#, r#"errors="1""#, r#"skipped="1""#] {
            assert!(xml.contains(count), "{count}: {xml}");
        }
        assert!(xml.contains(r#"<failure message="[0] is &lt;inf&gt; &amp; "#), "{xml}");
        assert!(!xml.contains(|c: char| c.is_control() && c != '\n'), "{xml:?}");
        assert!(super::xml(&fixture().finished(Report::new(Vec::new()))).unwrap().contains(r#"failures="1""#));
    }
}
