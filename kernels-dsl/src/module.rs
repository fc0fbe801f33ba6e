//! One `.tile` file, parsed and checked.

use crate::check::{Program, check};
use crate::diagnostic::{Result, Source, quoted};
use crate::{Bindings, Diagnostic, MAX_SOURCE_BYTES, Signature, library, lower, parser};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use tilewright_ir::{Kernel, Line};

/// Cheap to clone.
#[derive(Clone)]
pub struct Module {
    source: Arc<Source>,
    program: Arc<Program>,
}

impl Module {
    /// `file_name` is only for messages.
    pub fn parse(file_name: &str, text: &str) -> Result<Module> {
        if text.len() > MAX_SOURCE_BYTES {
            let (size, limit) = (text.len(), MAX_SOURCE_BYTES);
            return Err(Diagnostic::new(format!("{file_name} has {size} bytes; the limit is 1 MiB ({limit} bytes)")));
        }
        let source = Source::new(file_name, text);
        let program = parser::parse(&source.text).and_then(|file| check(file, Some(library::prelude())));
        let program = program.map_err(|error| error.in_source(&source))?;
        if program.signatures.is_empty() {
            let help = "a kernel starts as `kernel name(x: [N] f32, out: mut [N] f32) {`";
            return Err(Diagnostic::new(format!("{file_name} has no kernel")).help(help));
        }
        Ok(Module { source, program: Arc::new(program) })
    }

    pub fn file_name(&self) -> &str {
        &self.source.name
    }

    /// The source, with no byte order mark and with `\n` for line ends. The IR also depends on [`library::PRELUDE`].
    pub fn text(&self) -> &str {
        &self.source.text
    }

    /// The source of each library file that it uses.
    pub fn imports(&self) -> &[&'static str] {
        &self.program.imports
    }

    /// The names of all kernels' tensors and scalars, in the order of the source.
    pub fn parameters(&self) -> impl Iterator<Item = &str> {
        self.program.kernels.iter().flat_map(|kernel| &kernel.params).map(|name| name.text.as_str())
    }

    /// In the order of the source. There is at least one.
    pub fn kernels(&self) -> &[Signature] {
        &self.program.signatures
    }

    pub fn signature(&self, kernel: &str) -> Result<&Signature> {
        Ok(&self.kernels()[self.position(kernel)?])
    }

    /// The tile-level IR of one kernel. A tuning parameter that is not in `params` has its default, and a name in
    /// `params` that the kernel does not use is ignored.
    pub fn specialize(&self, kernel: &str, bindings: &Bindings, params: &BTreeMap<String, u32>) -> Result<Kernel> {
        lower::lower((&self.program, self.file_name()), self.position(kernel)?, bindings, params)
            .map_err(|error| error.in_source(&self.source))
    }

    /// Shows why the compiler refused a kernel of this file, with the line that it is about.
    pub fn explain(&self, line: Option<Line>, reason: &str) -> Diagnostic {
        match line.and_then(|line| self.source.line(line.0)) {
            Some(span) => Diagnostic::at(span, reason).in_source(&self.source),
            None => Diagnostic::new(format!("{}: {reason}", self.file_name())),
        }
    }

    fn position(&self, kernel: &str) -> Result<usize> {
        self.kernels().iter().position(|signature| signature.name == kernel).ok_or_else(|| {
            let names = quoted(self.kernels().iter().map(|signature| &signature.name), "and");
            Diagnostic::new(format!("{} has no kernel `{kernel}`; it has {names}", self.file_name()))
        })
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Module").field(&self.file_name()).finish()
    }
}
