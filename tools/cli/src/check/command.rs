//! Derives two things from the command line: a description of the model, and the command that repeats one check.

use std::ffi::OsString;
use std::path::Path;
use tilewright_gate::{Outcome, Status};

/// Flags, and whether each takes a value.
type Flags<'a> = &'a [(&'a str, bool)];

/// Splits `words` into those that belong to `flags`, and the others.
fn split(words: &[OsString], flags: Flags) -> [Vec<String>; 2] {
    let (mut words, mut parts) =
        (words.iter().map(|word| word.to_string_lossy().into_owned()), [Vec::new(), Vec::new()]);
    while let Some(word) = words.next() {
        let flag = flags.iter().find(|(flag, _)| word.split('=').next() == Some(flag));
        let value = flag.is_some_and(|&(flag, has_value)| has_value && word == flag).then(|| words.next()).flatten();
        parts[usize::from(flag.is_none())].extend([word].into_iter().chain(value));
    }
    parts
}

/// A folder's own name, or the last part of a hub id, so that a copy has the name of its original.
pub fn name(model: &str) -> String {
    let path = std::path::absolute(model).unwrap_or_else(|_| model.into());
    path.file_name().map_or(model.into(), |name| name.to_string_lossy().into_owned())
}

/// The model's name, with the flags that change what it computes.
pub fn describe(model: &str, words: &[OsString]) -> String {
    let valued = ["--dtype", "--quantize", "--tp", "--draft", "--kernel"].map(|flag| (flag, true));
    let [flags, _] = split(words, &[&valued[..], &[("--dummy-weights", false), ("--batch-invariant", false)]].concat());
    let words = flags.iter().flat_map(|word| word.splitn(2, '='));
    let short = |word: &str| if Path::new(word).is_dir() { name(word) } else { word.into() };
    [name(model)].into_iter().chain(words.map(short)).collect::<Vec<_>>().join(" ")
}

/// The command that repeats a failed check, if `--only` can select it.
pub fn repeating(check: &Outcome, words: &[OsString]) -> Option<String> {
    if check.status != Status::Fail || check.name == "compiler" {
        return None;
    }
    let left_out = [("--only", true), ("--output", true), ("-o", true), ("--json", false), ("--record", false)];
    let [_, mut words] = split(words, &left_out);
    words.extend(["--only".into(), format!("^{}$", regex::escape(&check.name).replace(r"\-", "-"))]);
    shlex::try_join(words.iter().map(String::as_str)).ok()
}
