//! `sample/*`: ordinary rows, rows of ties, infinities and NaN, and the ends of each setting's range.

use super::Suite;
use super::case::{Case, change};
use super::route::hostile;

/// Gives the rows each of `values` in turn.
fn cycling(case: Case, name: &'static str, values: &'static [f32]) -> Case {
    case.edit(move |_, inputs, _| change(inputs, name, |row, setting| setting[0] = values[row % values.len()]))
}

pub(super) fn add(suite: &mut Suite) {
    let rows = |tokens: usize, vocabulary: usize| Case::new("sample", &format!("tokens={tokens} vocab={vocabulary}"));
    suite.case("vocabulary", if suite.slow { rows(6, 4999) } else { rows(40, 49155) }.runs(2));
    let warm = |case| cycling(case, "temperature", &[0.8]);
    suite.case("hostile", warm(hostile(rows(17, 301))));
    suite.case("hostile-greedy", cycling(hostile(rows(17, 301)), "temperature", &[0.0]));
    suite.case("one-id", warm(rows(3, 1)));
    suite.case("zero-tokens", rows(0, 301));

    // Thousands of tokens then share the bin of the cut, or come before it.
    let long = |factor: fn(f32) -> f32| {
        let case = warm(rows(if suite.slow { 4 } else { 24 }, 4999));
        let case = case.edit(move |_, inputs, _| {
            change(inputs, "logits", |_, row| row.iter_mut().for_each(|it| *it = factor(*it)))
        });
        cycling(cycling(case, "top_k", &[0.0, 3000.0, 50.0]), "top_p", &[0.9, 1.0])
    };
    let (ties, flat) =
        (long(|logit| (logit / 8.0).round()), long(|logit| if logit > 9.0 { -1e30 } else { logit / 1e3 }));
    suite.case("ties", ties);
    suite.case("flat", flat);

    let stray = cycling(rows(24, 301), "temperature", &[1.0, -1.0, f32::NAN, 0.0]);
    let stray = cycling(stray, "uniform", &[0.5, 1.5, -0.1, f32::NAN, 0.2]);
    suite.case("settings-out-of-range", cycling(stray, "top_p", &[1.0, 0.5, f32::NAN]));

    let ends = cycling(rows(if suite.slow { 15 } else { 420 }, 301), "temperature", &[1e-30, 1.0, 1e30]);
    let ends = cycling(ends, "uniform", &[0.0, 0.3, 0.6, 1.0 - f32::EPSILON / 2.0]);
    let ends = cycling(ends, "top_k", &[1.0, 300.0, 301.0, -1.0, 7.0]);
    suite.case("ends", cycling(ends, "top_p", &[1.0, 0.0, 1e-9, 0.999, 0.5, 1.0, 0.9]));
}
