//! `gather_pages/*`, `tap/*`, `markov/*`, `confidence/*` and `verify/*`.

use super::Suite;
use super::case::{Case, change};
use super::layers::straying;

pub(super) fn add(suite: &mut Suite) {
    suite.case("unaligned", straying(Case::new("gather_pages", "tokens=19 seqs=5 max_pages=301"), "owners", 5.0));
    suite.case("middle", Case::new("tap", "tokens=5 h=1027 taps=3 index=1"));

    let head =
        |op, settings| straying(Case::new(op, settings).with("tokens=9 block=3 row=2 vocab=301"), "previous", 301.0);
    suite.case("unaligned", head("markov", "rank=40"));
    suite.case("no-rank", head("markov", "rank=0 format=f16"));
    suite.case("unaligned", head("confidence", "h=77 rank=40"));
    suite.case("no-rank", head("confidence", "h=1160 rank=0 format=f16"));

    let sizes = if suite.slow { "tokens=16 drafted=7 vocab=301" } else { "tokens=200 drafted=50 vocab=4999" };
    for rule in ["block", "token"] {
        // In two rows `sample` found logits that are not finite.
        let case = Case::new("verify", &format!("{sizes} rule={rule} scale=0.8")).edit(|_, inputs, _| {
            change(inputs, "drawn", |row, id| id[..usize::from(row == 4 || row == 10)].fill(-1.0));
        });
        suite.case(rule, case.runs(2));
    }
    let stray = Case::new("verify", "tokens=16 drafted=7 vocab=301 rule=token").edit(|_, inputs, _| {
        for (name, row, id) in [("proposed", 0, 301.0), ("proposed", 1, -2.0), ("sources", 4, 7.0), ("depths", 8, 9.0)]
        {
            change(inputs, name, |own, entry| entry[0] = if own == row { id } else { entry[0] });
        }
    });
    suite.case("ids-out-of-range", stray);
}
