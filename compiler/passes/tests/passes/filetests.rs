//! Passes as text in and text out. Each file in `filetests/` has a tile-level kernel, and comments that name a target, a
//! schedule and a pass. The snapshot beside it is the kernel after that pass.

use crate::{outputs, parse_schedule, target};
use std::fs;
use std::path::{Path, PathBuf};
use tilewright_ir::{Kernel, parse, verify};
use tilewright_passes::{prepare_traced, schedule_traced};

fn files() -> Vec<PathBuf> {
    let folder = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/passes/filetests")).unwrap();
    let files: Vec<_> = folder.map(|it| it.unwrap().path()).filter(|it| it.extension().unwrap() == "ir").collect();
    assert!(!files.is_empty());
    files
}

/// The kernel as it is given, after each pass in turn, and the pass that the file names.
fn run(file: &Path) -> (Kernel, Vec<(String, Kernel)>, String) {
    let text = fs::read_to_string(file).unwrap();
    let field = |name: &str| text.lines().find_map(|line| line.strip_prefix(&format!("// {name}:"))).unwrap().trim();
    let body: String =
        text.split_inclusive('\n').map(|line| if line.starts_with("//") { "\n" } else { line }).collect();
    let kernel = parse(&body).unwrap_or_else(|fault| panic!("{}: {fault}", file.display()));
    verify(&kernel).unwrap();

    let (target, mut after) = (target(field("target")), Vec::new());
    let trace = &mut |pass: &str, kernel: &Kernel| after.push((pass.to_owned(), kernel.clone()));
    let prepared = prepare_traced(kernel.clone(), &target, &parse_schedule(field("schedule")), trace).unwrap();
    schedule_traced(&prepared, target.gpu().unwrap(), trace).unwrap();
    (kernel, after, field("after").to_owned())
}

#[test]
fn each_pass_gives_its_snapshot() {
    for file in files() {
        let ((_, after, pass), name) = (run(&file), file.file_stem().unwrap().to_str().unwrap());
        let (_, kernel) = after.iter().find(|(name, _)| *name == pass).unwrap();
        insta::with_settings!({ snapshot_path => "filetests", prepend_module_to_snapshot => false, omit_expression => true }, {
            insta::assert_snapshot!(name, kernel);
        });
    }
}

#[test]
fn what_any_pass_leaves_is_read_back_as_it_was_printed() {
    for file in files() {
        for (pass, kernel) in run(&file).1 {
            let text = kernel.to_string();
            let read = parse(&text).unwrap_or_else(|fault| panic!("after {pass}: {fault}\n{text}"));
            assert_eq!(read.to_string(), text, "after {pass}");
        }
    }
}

#[test]
fn a_scheduled_kernel_that_is_read_back_computes_what_its_file_does() {
    // Attention's sums of exponentials depend on their order.
    for file in files().into_iter().filter(|file| !fs::read_to_string(file).unwrap().contains("exp2")) {
        let (given, mut after, _) = run(&file);
        let scheduled = parse(&after.pop().unwrap().1.to_string()).unwrap();
        verify(&scheduled).unwrap();
        assert!(outputs(&scheduled, 70).unwrap() == outputs(&given, 70).unwrap(), "{}", file.display());
    }
}

#[test]
fn text_that_is_no_kernel_is_refused_with_its_line() {
    let text = fs::read_to_string(files().into_iter().find(|file| file.ends_with("fuse.ir")).unwrap()).unwrap();
    let text = &text[text.find("\nkernel").unwrap() + 1..];
    let line = 1 + text.lines().position(|line| line.contains("= dot ")).unwrap();
    let fault = parse(&text.replace("= dot ", "= dolt ")).unwrap_err().to_string();
    assert!(fault.contains(&format!("line {line}:")) && fault.contains("dolt"), "{fault}");
    assert!(text.char_indices().step_by(7).all(|(end, _)| end + 2 >= text.len() || parse(&text[..end]).is_err()));
}
