//! Builds `src/lld/shim.cpp`, and links it with a copy of lld whose calls are redirected to the shim's stubs.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

const SHIM: &str = "src/lld/shim.cpp";

/// Each of lld's calls that would disturb the rest of the process, and what it calls instead.
const REDIRECTS: [(&str, &str); 2] = [
    // This resets LLVM's options, which other threads are compiling with.
    ("_ZN4llvm2cl25ResetAllOptionOccurrencesEv", NOTHING),
    // Creating an output file permanently replaces the SIGINT and SIGTERM handlers.
    ("_ZN4llvm16FileOutputBuffer6createENS_9StringRefEmj", "tilewright_lld_create"),
];

const NOTHING: &str = "tilewright_lld_nothing";

pub fn build() -> io::Result<()> {
    println!("cargo::rerun-if-env-changed=MLIR_SYS_220_PREFIX");
    let folder = |variable| env::var_os(variable).map(PathBuf::from).ok_or_else(|| io::Error::other(variable));
    let (llvm, out) = (folder("MLIR_SYS_220_PREFIX")?, folder("OUT_DIR")?);
    let mut shim = cc::Build::new();
    shim.cpp(true).std("c++17").flag("-fno-rtti").define("NDEBUG", None).flag("-isystem").flag(llvm.join("include"));
    shim.file(SHIM).compile("lldShim");
    for library in ["lldELF", "lldCommon"] {
        let file = format!("lib{library}.a");
        redirect(&llvm, &llvm.join("lib").join(&file), &out.join(file.replace("lld", "ownlld")))?;
        println!("cargo::rustc-link-lib=static=own{library}");
    }
    Ok(())
}

fn redirect(llvm: &Path, library: &Path, copy: &Path) -> io::Result<()> {
    let mut objcopy = Command::new(llvm.join("bin/llvm-objcopy"));
    objcopy.args(REDIRECTS.map(|(from, to)| format!("--redefine-sym={from}={to}")));
    // lld initialises every back end, for link-time optimisation. That would link them all into the binary.
    let targets = fs::read_to_string(llvm.join("include/llvm/Config/Targets.def"))?;
    for target in targets.lines().filter_map(|line| line.strip_prefix("LLVM_TARGET(")?.strip_suffix(')')) {
        let parts = ["Target", "TargetInfo", "TargetMC", "AsmPrinter", "AsmParser"];
        objcopy.args(parts.map(|part| format!("--redefine-sym=LLVMInitialize{target}{part}={NOTHING}")));
    }
    if objcopy.args([library, copy]).status()?.success() {
        Ok(())
    } else {
        Err(io::Error::other(format!("cannot copy {}; `tools/setup.sh build` installs it", library.display())))
    }
}
