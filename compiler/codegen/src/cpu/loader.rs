//! Links a CPU object into this process and calls it.
//!
//! The object exports `count(arguments, scratch, failed) -> u64` and `entry(arguments, scratch, failed, first, end)`,
//! and imports nothing. `arguments` holds one 64-bit word for each tensor's address, then one for each scalar's bits.
//! `failed` points to a word that gets the source line of a loop that is past its limit.

use crate::Error;
use inkwell::llvm_sys::core::LLVMCreateMemoryBufferWithMemoryRangeCopy;
use inkwell::llvm_sys::error::{LLVMDisposeErrorMessage, LLVMErrorRef, LLVMGetErrorMessage};
use inkwell::llvm_sys::orc2::lljit::{self, LLVMOrcLLJITRef};
use std::cell::RefCell;
use std::ffi::{CStr, CString};
use std::ops::Range;
use std::{mem, ptr};
use tilewright_ir::{Line, Scalar};
use tilewright_passes::Launch;

type CountFn = unsafe extern "C" fn(*const u64, *mut u8, *mut u32) -> u64;
type EntryFn = unsafe extern "C" fn(*const u64, *mut u8, *mut u32, u64, u64);

/// The arguments of one launch.
#[derive(Clone, Debug)]
pub struct CpuArguments(Vec<u64>);

impl CpuArguments {
    /// Both in the order of the plan.
    pub fn new(tensors: impl IntoIterator<Item = *mut u8>, args: &[Scalar]) -> CpuArguments {
        let addresses = tensors.into_iter().map(|tensor| tensor.expose_provenance() as u64);
        CpuArguments(addresses.chain(args.iter().map(|arg| arg.bits)).collect())
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

thread_local! {
    /// Shared by all kernels, so that it stays in cache from one to the next.
    static SCRATCH: RefCell<Vec<CacheLine>> = const { RefCell::new(Vec::new()) };
}

/// LLVM's JIT linker, which owns the code that it has linked.
struct Linker(LLVMOrcLLJITRef);

impl Drop for Linker {
    fn drop(&mut self) {
        // SAFETY: this is the only owner. If unmapping fails there is nothing more to do about it.
        let _ = unsafe { check(lljit::LLVMOrcDisposeLLJIT(self.0)) };
    }
}

/// # Safety
/// `error` is null, or an error that has not been consumed.
unsafe fn check(error: LLVMErrorRef) -> Result<(), Error> {
    if error.is_null() {
        return Ok(());
    }
    // SAFETY: the message is a C string that we own until we dispose of it.
    unsafe {
        let message = LLVMGetErrorMessage(error);
        let text = CStr::from_ptr(message).to_string_lossy().into_owned();
        LLVMDisposeErrorMessage(message);
        Err(Error::Load(text))
    }
}

impl Linker {
    fn new(object: &[u8]) -> Result<Linker, Error> {
        crate::llvm::initialize();
        let mut raw = ptr::null_mut();
        // SAFETY: a null builder asks for the defaults. The linker takes over the buffer, which is a copy.
        unsafe {
            check(lljit::LLVMOrcCreateLLJIT(&mut raw, ptr::null_mut()))?;
            let linker = Linker(raw);
            let buffer = LLVMCreateMemoryBufferWithMemoryRangeCopy(object.as_ptr().cast(), object.len(), c"".as_ptr());
            check(lljit::LLVMOrcLLJITAddObjectFile(raw, lljit::LLVMOrcLLJITGetMainJITDylib(raw), buffer))?;
            Ok(linker)
        }
    }

    fn address(&self, symbol: &str) -> Result<*const (), Error> {
        let name = CString::new(symbol).map_err(|error| Error::Load(error.to_string()))?;
        let mut address = 0;
        // SAFETY: the linker and the name are live.
        unsafe { check(lljit::LLVMOrcLLJITLookup(self.0, &mut address, name.as_ptr()))? };
        Ok(ptr::with_exposed_provenance(address as usize))
    }
}

/// A kernel in executable memory, which is freed on drop. Any number of threads may run it at once.
pub struct CpuKernel {
    count: CountFn,
    entry: EntryFn,
    scratch_bytes: usize,
    _linker: Linker,
}

// SAFETY: the code has no state, and after loading the linker is only ever dropped, which any thread may do.
unsafe impl Send for CpuKernel {}
// SAFETY: as above.
unsafe impl Sync for CpuKernel {}

impl CpuKernel {
    /// Links a binary of kind `Object`, for its plan's launch. None of its code runs yet.
    pub fn load(object: &[u8], launch: &Launch) -> Result<CpuKernel, Error> {
        let Launch::Cpu { count, entry, scratch_bytes } = launch else {
            return Err(Error::Load("it was compiled for a GPU".to_owned()));
        };
        if *scratch_bytes > super::MAX_SCRATCH_BYTES {
            return Err(Error::Load(format!("its plan asks for {scratch_bytes} bytes of scratch memory")));
        }
        let linker = Linker::new(object)?;
        let (count, entry) = (linker.address(count)?, linker.address(entry)?);
        // SAFETY: the back end gives the two functions these signatures.
        let (count, entry) =
            unsafe { (mem::transmute::<*const (), CountFn>(count), mem::transmute::<*const (), EntryFn>(entry)) };
        Ok(CpuKernel { count, entry, scratch_bytes: *scratch_bytes as usize, _linker: linker })
    }

    /// Lends the calling thread's scratch memory. It starts as NaNs, because no kernel may rely on its contents. The
    /// error is the source line of a loop that exceeds its limit.
    fn with_scratch<R>(&self, call: impl FnOnce(*mut u8, *mut u32) -> R) -> Result<R, Line> {
        SCRATCH.with_borrow_mut(|scratch| {
            let lines = self.scratch_bytes.div_ceil(size_of::<CacheLine>()).max(scratch.len());
            scratch.resize(lines, CacheLine([0xff; 64]));
            let mut failed = u32::MAX;
            let result = call(scratch.as_mut_ptr().cast(), &raw mut failed);
            if failed == u32::MAX { Ok(result) } else { Err(Line(failed)) }
        })
    }

    /// How many iterations the kernel's `tiles` has. Past `MAX_DIM` the number is not exact, and the launch must be
    /// refused.
    ///
    /// # Safety
    /// The object was compiled for this processor. `arguments` match its plan, and each tensor is as large as its
    /// dimensions say and stays valid during the call.
    pub unsafe fn count(&self, arguments: &CpuArguments) -> Result<u64, Line> {
        // SAFETY: the caller vouches for the arguments, and the scratch memory is as large as the plan asks.
        self.with_scratch(|scratch, failed| unsafe { (self.count)(arguments.0.as_ptr(), scratch, failed) })
    }

    /// Runs a part of `0..count` on this thread. Neighbouring tiles share operands, so long runs are best.
    ///
    /// # Safety
    /// As for [`CpuKernel::count`]. Meanwhile only other tiles of this launch touch the mutable tensors.
    pub unsafe fn run(&self, arguments: &CpuArguments, tiles: Range<u64>) -> Result<(), Line> {
        // SAFETY: as in `count`.
        self.with_scratch(|scratch, failed| unsafe {
            (self.entry)(arguments.0.as_ptr(), scratch, failed, tiles.start, tiles.end)
        })
    }
}
