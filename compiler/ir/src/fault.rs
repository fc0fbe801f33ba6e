//! What the verifier and the interpreter report.

use crate::print::Printer;
use crate::{Inst, Kernel, Line};

/// A rule of the IR that a kernel breaks, as it is written or as it runs.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    /// Names the kernel, and quotes the instruction as the printer shows it.
    pub message: String,
    /// The source line of that instruction, if it has one.
    pub line: Option<Line>,
}

impl Fault {
    pub(crate) fn new(kernel: &Kernel, reason: &str) -> Fault {
        Fault { message: format!("kernel `{}`: {reason}", kernel.name), line: None }
    }

    pub(crate) fn at(kernel: &Kernel, inst: Inst, reason: &str) -> Fault {
        let line = Some(kernel.insts[inst].line).filter(|line| line.0 > 0);
        let source = line.map(|line| format!(" (line {})", line.0)).unwrap_or_default();
        let text = Printer::new(kernel).heading(inst);
        Fault { line, ..Fault::new(kernel, &format!("{reason}, at `{text}`{source}")) }
    }
}

/// The outcome of a check that does not know which instruction it is about.
pub(crate) type Checked<T = ()> = Result<T, String>;

/// Returns the formatted reason unless the condition holds.
macro_rules! require {
    ($condition:expr, $($reason:tt)+) => {
        if !$condition {
            return Err(format!($($reason)+));
        }
    };
}
pub(crate) use require;
