//! The linker, which turns an AMD object into the shared code object that HIP loads.

use crate::Error;
use std::ffi::{CString, c_char};
use std::os::unix::ffi::OsStringExt;
use std::sync::{Mutex, PoisonError};
use std::{env, fs, slice};

/// As in `shim.cpp`.
#[repr(C)]
struct Outcome {
    linked: bool,
    can_run_again: bool,
    bytes: *const u8,
    len: usize,
}

unsafe extern "C" {
    fn tilewright_lld(arguments: *const *const c_char, count: usize) -> Outcome;
}

/// lld has global state, which a fatal error leaves unfit for use.
static USABLE: Mutex<bool> = Mutex::new(true);

/// Links one relocatable ELF file into a shared object that imports nothing.
pub fn link(object: &[u8]) -> Result<Vec<u8>, Error> {
    let no_file =
        |error| Error::Assembler(format!("cannot use a temporary file in {}: {error}", env::temp_dir().display()));
    let folder = tempfile::tempdir().map_err(no_file)?;
    fs::write(folder.path().join("kernel.o"), object).map_err(no_file)?;
    let path = |name| CString::new(folder.path().join(name).into_os_string().into_vec()).expect("a path has no NUL");
    let (input, output) = (path("kernel.o"), path("kernel.so"));
    let arguments = [c"ld.lld", c"-shared", c"--no-undefined", c"--threads=1", &input, c"-o", &output];
    let arguments = arguments.map(|argument| argument.as_ptr());

    crate::llvm::initialize();
    let mut usable = USABLE.lock().unwrap_or_else(PoisonError::into_inner);
    if !*usable {
        return Err(Error::Internal("lld cannot run again after a fatal error".into()));
    }
    // SAFETY: the arguments are live strings, and the lock keeps other calls out until the bytes have been copied.
    let (outcome, bytes) = unsafe {
        let outcome = tilewright_lld(arguments.as_ptr(), arguments.len());
        let bytes = slice::from_raw_parts(outcome.bytes, outcome.len).to_vec();
        (outcome, bytes)
    };
    *usable = outcome.can_run_again;
    if outcome.linked { Ok(bytes) } else { Err(Error::Internal(String::from_utf8_lossy(&bytes).trim_end().into())) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use inkwell::OptimizationLevel;
    use inkwell::context::Context;
    use inkwell::targets::{CodeModel, FileType, RelocMode, Target, TargetMachine, TargetTriple};

    fn machine(triple: &str, processor: &str) -> TargetMachine {
        crate::llvm::initialize();
        let (triple, level) = (TargetTriple::create(triple), OptimizationLevel::None);
        let target = Target::from_triple(&triple).unwrap();
        target.create_target_machine(&triple, processor, "", level, RelocMode::PIC, CodeModel::Default).unwrap()
    }

    fn object(assembly: &str) -> Vec<u8> {
        let context = Context::create();
        let module = context.create_module("kernel");
        let machine = machine("amdgcn-amd-amdhsa", "gfx942");
        module.set_triple(&machine.get_triple());
        module.set_inline_assembly(assembly);
        machine.write_to_memory_buffer(&module, FileType::Object).unwrap().as_slice().to_vec()
    }

    const KERNEL: &str = ".text\n.globl kernel\nkernel: s_endpgm\n";

    #[test]
    fn threads_get_the_same_shared_object() {
        let object = object(KERNEL);
        let first = link(&object).unwrap();
        let (shared_object, amdgpu) = (3, 224);
        assert_eq!(first[16..20], [shared_object, 0, amdgpu, 0]);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..5).for_each(|_| assert_eq!(link(&object).unwrap(), first)));
            }
        });
    }

    #[test]
    fn an_error_is_returned_and_the_next_link_works() {
        let error = link(&object(".data\n.quad missing\n")).unwrap_err().to_string();
        assert!(error.contains("undefined symbol: missing"), "{error}");
        assert!(link(b"not an object").is_err());
        link(&object(KERNEL)).unwrap();
    }

    #[test]
    fn linking_leaves_llvm_options_alone() {
        link(&object(KERNEL)).unwrap();
        let layout = machine("nvptx64-nvidia-cuda", "sm_90a").get_target_data().get_data_layout();
        assert!(layout.as_str().to_string_lossy().contains("p3:32:32"), "{layout:?}");
    }
}
