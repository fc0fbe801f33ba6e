//! The `tilewright` command, for the binary and for the Python package.
//!
//! Each command is a module with its `Args` and a `run` that gives an [`Outcome`]. Standard output carries the
//! result alone, as one JSON object under `--json`; all else goes to standard error. The exit status is 0 for done,
//! 1 for a failed check or a failure at run time, and 2 for bad input.

mod bench;
mod bench_serve;
mod bundle;
mod cache;
mod check;
mod compile;
mod doctor;
mod flags;
mod generate;
mod lsp;
mod measuring;
mod model;
mod outcome;
mod qualify;
mod replacements;
mod run;
mod self_test;
mod serve;
mod spellings;
mod tables;
mod tune;
mod tuning;

pub use self_test::{Tested, Verdict, tested};

use clap::{CommandFactory, Parser, Subcommand};
use flags::Global;
use outcome::{Error, Outcome, say};
use std::ffi::OsString;
use std::panic;

/// Compiles tile programs into fast kernels, tunes them, and runs models with them.
#[derive(Parser)]
#[command(name = "tilewright", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten, next_help_heading = "Options of every command")]
    global: Global,
}

#[derive(Subcommand)]
enum Command {
    /// Compile an op for a target, which need not be present
    Compile(compile::Args),
    /// Run an op on the tensors of a safetensors file
    Run(run::Args),
    /// Measure schedules of an op, or of a model's ops, and write the best to a table
    Tune(tune::Args),
    /// Work with tuning tables
    #[command(subcommand)]
    Tables(tables::Command),
    /// List, clear or limit the cache of compiled kernels
    #[command(subcommand)]
    Cache(cache::Command),
    #[command(hide = true)]
    Worker(measuring::WorkerArgs),
    #[command(hide = true)]
    SelfTest(self_test::Args),
    /// Continue a prompt with a model
    Generate(generate::Args),
    /// Serve a model over HTTP, with OpenAI's API
    Serve(serve::Args),
    /// Compile all that a model needs into one file, for a target that need not be present
    Bundle(bundle::Args),
    /// Serve a model on the loopback interface, and measure it under load
    BenchServe(bench_serve::Args),
    /// Check kernels, tables and a model against references and a baseline
    Check(check::Args),
    /// Check and time the benchmark's cases
    Bench(bench::Args),
    /// Check, tune and time this device, and leave the results in one folder
    Qualify(qualify::Args),
    /// Explain this machine: devices, toolchains, tables, and what is missing
    Doctor(doctor::Args),
    /// Serve an editor of .tile files, with the Language Server Protocol on standard input and output
    Lsp {
        /// Changes nothing; some editors pass it
        #[arg(long)]
        stdio: bool,
    },
    /// Print the script that completes this command in a shell
    Completions { shell: clap_complete::Shell },
}

fn dispatch(Cli { command, global }: &Cli) -> Result<Outcome, Error> {
    match command {
        Command::Compile(args) => compile::run(args, global),
        Command::Run(args) => run::run(args, global),
        Command::Tune(args) => tune::run(args, global),
        Command::Tables(command) => tables::run(command, global),
        Command::Cache(command) => cache::run(command, global),
        Command::Worker(args) => measuring::work(args, global),
        Command::SelfTest(args) => self_test::run(args, global),
        Command::Generate(args) => generate::run(args, global),
        Command::Serve(args) => serve::run(args, global),
        Command::Bundle(args) => bundle::run(args, global),
        Command::BenchServe(args) => bench_serve::run(args, global),
        Command::Check(args) => check::run(args, global),
        Command::Bench(args) => bench::run(args, global),
        Command::Qualify(args) => qualify::run(args, global),
        Command::Doctor(args) => doctor::run(args, global),
        Command::Lsp { .. } => lsp::run(),
        Command::Completions { shell } => Ok(completions(*shell)),
    }
}

fn completions(shell: clap_complete::Shell) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tilewright", &mut script);
    let script = String::from_utf8_lossy(&script).into_owned();
    Outcome::new(serde_json::json!({ "script": script }), script)
}

/// Runs the command with these `arguments`, and gives its exit status. It takes over the process's panic hook.
///
/// `program` is the command line that leads here in a new process, which is how the tuner starts its workers.
pub fn main(program: Vec<OsString>, arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let words = flags::spread_settings(["tilewright".into()].into_iter().chain(arguments));
    let mut cli = match Cli::try_parse_from(&words) {
        Ok(cli) => cli,
        Err(mut error) => {
            let all = Cli::command();
            spellings::suggest(&mut error, words.iter().find_map(|word| all.find_subcommand(word)));
            return outcome::usage(&error, words.iter().any(|word| word == "--json"));
        }
    };
    (cli.global.program, cli.global.words) = (program, words);
    // A panic still ends as scripts expect: with a message, a JSON object and a status of 1.
    panic::set_hook(Box::new(|info| say(format!("internal error: {info}"))));
    let result = panic::catch_unwind(|| dispatch(&cli));
    let bug = |_| Err(Error::Failed("a bug in Tilewright stopped the command; please report it".into()));
    outcome::finish(result.unwrap_or_else(bug), cli.global.json)
}
