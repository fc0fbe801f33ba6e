//! A built kernel as text, for the tests that look for instructions.

use std::io::Write;
use std::process::Command;
use tilewright_codegen::{BinaryKind, Stage};
use tilewright_jit::{Jit, KernelSpec};
use tilewright_passes::Schedule;

/// Runs one of LLVM's tools on a file of these bytes. Gives its output, or its complaint.
pub fn llvm_tool(name: &str, flags: &[&str], bytes: &[u8]) -> Result<String, String> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    let mut command = Command::new(format!("{}/bin/{name}", env!("LLVM_SYS_221_PREFIX")));
    let output = command.args(flags).arg(file.path()).output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// Its assembly, or PTX. AMD's is read back from the code object, which is much quicker than to generate it again.
pub fn listing(jit: &Jit, kernel: &KernelSpec, schedule: &Schedule) -> String {
    let built = jit.build(kernel, schedule).unwrap();
    let Some(compiled) = built.compiled().filter(|it| it.kind == BinaryKind::Hsaco) else {
        return jit.emit(kernel, schedule, Stage::Asm).unwrap();
    };
    let text = llvm_tool("llvm-objdump", &["--disassemble"], &compiled.binary).unwrap();
    // Headers and labels are not indented, and dots stand for a run of zeros.
    let lines: Vec<_> = text.lines().filter(|line| line.starts_with('\t') && line.trim() != "...").collect();
    assert!(text.contains("s_endpgm") && !text.contains("\t.long"), "some words are no instruction:\n{text}");
    lines.join("\n")
}
