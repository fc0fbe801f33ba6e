//! How a command ends: what it prints, and its exit status. Nothing here panics, even if the streams are closed.

use serde_json::{Value, json};
use std::fmt::Display;
use std::io::{self, Write};

/// The result of a command that ran to its end.
pub struct Outcome {
    /// Standard output under `--json`: an object.
    pub json: Value,
    /// Standard output otherwise.
    pub text: String,
    /// Whether every check in it passed.
    pub passed: bool,
}

impl Outcome {
    pub fn new(json: Value, text: String) -> Outcome {
        Outcome { json, text, passed: true }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Exit status 2.
    #[error("{0}")]
    Input(String),
    /// Exit status 1.
    #[error("{0}")]
    Failed(String),
}

impl Error {
    pub fn new(is_bad_input: bool, message: impl Display) -> Error {
        if is_bad_input { Error::Input(message.to_string()) } else { Error::Failed(message.to_string()) }
    }
}

impl From<tilewright_jit::Error> for Error {
    fn from(error: tilewright_jit::Error) -> Error {
        Error::new(error.is_bad_input(), error)
    }
}

impl From<Error> for tilewright_jit::Error {
    fn from(error: Error) -> tilewright_jit::Error {
        match error {
            Error::Input(message) => tilewright_jit::Error::Input(message),
            Error::Failed(message) => tilewright_jit::Error::Failed(message),
        }
    }
}

impl From<tilewright_device::Error> for Error {
    fn from(error: tilewright_device::Error) -> Error {
        Error::new(error.is_bad_input(), error)
    }
}

/// A line on standard error. If that is closed, there is nobody to tell.
pub fn say(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Writes to standard output and flushes it. A broken pipe is not an error.
pub fn print(text: &str) -> Result<(), Error> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::Failed(format!("cannot write to standard output: {error}")))
        }
        _ => Ok(()),
    }
}

pub fn finish(result: Result<Outcome, Error>, json: bool) -> u8 {
    let printed = result.and_then(|outcome| {
        print(&if json { format!("{:#}\n", outcome.json) } else { outcome.text })?;
        Ok(outcome.passed)
    });
    match printed {
        Ok(passed) => u8::from(!passed),
        Err(error) => {
            say(format!("error: {error}"));
            fail(&error, json)
        }
    }
}

/// Ends with the help, the version, or what is wrong with the command line.
pub fn usage(error: &clap::Error, json: bool) -> u8 {
    let _ = error.print();
    if error.use_stderr() { fail(&Error::Input(error.to_string()), json) } else { 0 }
}

fn fail(error: &Error, json: bool) -> u8 {
    if json {
        let _ = print(&format!("{:#}\n", json!({ "error": error.to_string() })));
    }
    if matches!(error, Error::Input(_)) { 2 } else { 1 }
}

/// Lines of cells as aligned columns. A column of figures is aligned to the right.
pub fn columns(rows: &[Vec<String>]) -> String {
    let cells = |column: usize| rows.iter().filter_map(move |row| row.get(column));
    let is_figure = |cell: &String| cell.trim_end_matches(['%', 'x']).parse::<f64>().is_ok();
    let pad = |(column, cell): (usize, &String)| {
        let width = cells(column).map(|cell| cell.chars().count()).max().unwrap_or(0);
        if cells(column).any(is_figure) { format!("{cell:>width$}") } else { format!("{cell:width$}") }
    };
    let line = |row: &Vec<String>| row.iter().enumerate().map(pad).collect::<Vec<_>>().join("  ");
    rows.iter().map(|row| format!("{}\n", line(row).trim_end())).collect()
}
