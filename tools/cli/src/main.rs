//! The `tilewright` binary.

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    let mut words = env::args_os();
    let name = words.next();
    let program = env::current_exe().ok().map(Into::into).or(name).unwrap_or_default();
    tilewright_cli::main(vec![program], words).into()
}
