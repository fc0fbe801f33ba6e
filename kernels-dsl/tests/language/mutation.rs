//! Damaged source gives either an error that can be printed or IR that the verifier accepts, and never a panic.

use crate::docs::blocks;
use crate::harness::compile_text;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use tilewright_dsl::library;

const SPLICES: &str = "( ) [ ] { } , : ; . .. = += @ * / % << && ! - == < ? _ \" // \n \r \t \0 é 中 \u{feff} \u{202e} 0 -1 1.5 1e99 \
    2147483647 0xffffffff 1048576 true None by in if else for let var fn kernel mut type dyn const tune tiles range unroll \
    f32 bf16 i32 u8 bool INF .T .start [:] [None] [:,None] span iota positions where sum cumsum argmax softmax reshape \
    transpose bitcast has atomic_add static_assert cdiv gelu";

/// Words, and every other character by itself.
fn pieces(source: &str) -> Vec<&str> {
    let is_word = |c: char| c.is_alphanumeric() || c == '_';
    let mut pieces = Vec::new();
    let mut rest = source;
    while let Some(first) = rest.chars().next() {
        let len = if is_word(first) { rest.find(|c| !is_word(c)).unwrap_or(rest.len()) } else { first.len_utf8() };
        pieces.push(&rest[..len]);
        rest = &rest[len..];
    }
    pieces
}

fn mutate<'s>(pieces: &mut Vec<&'s str>, splices: &[&'s str], rng: &mut StdRng) {
    let at = rng.random_range(0..pieces.len());
    let words: Vec<_> = (0..pieces.len()).filter(|&i| pieces[i].starts_with(char::is_alphanumeric)).collect();
    match rng.random_range(0..8) {
        0 => drop(pieces.drain(at..pieces.len().min(at + rng.random_range(1..6)))),
        1 => pieces.insert(at, splices.choose(rng).unwrap()),
        2 => pieces[at] = splices.choose(rng).unwrap(),
        3 => pieces[*words.choose(rng).unwrap()] = splices.choose(rng).unwrap(),
        // One word for a neighbour mostly still parses, and so reaches the type checks.
        _ => {
            let word = rng.random_range(0..words.len());
            let other = (word + rng.random_range(0..24)).saturating_sub(20).min(words.len() - 1);
            pieces[words[word]] = pieces[words[other]];
        }
    }
}

#[test]
fn mutants_never_panic() {
    let sources = library::names().map(|name| library::module(name).unwrap().text()).chain(blocks());
    let code =
        |source: &str| source.lines().filter(|line| !line.trim().starts_with("//")).collect::<Vec<_>>().join("\n");
    let sources: Vec<_> = sources.map(code).collect();
    let splices: Vec<_> = SPLICES.split(' ').collect();
    let (mut accepted, mut refused) = (0, 0);
    for seed in 0..3000 {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut pieces = pieces(sources.choose(&mut rng).unwrap());
        for _ in 0..rng.random_range(1..3) {
            mutate(&mut pieces, &splices, &mut rng);
        }
        if rng.random_ratio(1, 20) {
            pieces.truncate(rng.random_range(0..pieces.len()));
        }
        let mut source = pieces.concat();
        // A report cuts a long line short, and must do so between characters.
        if rng.random_ratio(1, 10) {
            source = source.replace("\n    ", "\u{3000}\t\u{a0}".repeat(rng.random_range(1..30)).as_str());
        }
        match std::panic::catch_unwind(|| compile_text(&source).map_err(|error| error.to_string())) {
            Ok(Ok(_)) => accepted += 1,
            Ok(Err(report)) => refused += usize::from(report.contains("test.tile")),
            Err(_) => panic!("seed {seed} panics:\n{source}"),
        }
    }
    assert!(
        accepted > 100 && accepted + refused == 3000,
        "{accepted} accepted, {refused} refused with the file's name"
    );
}
