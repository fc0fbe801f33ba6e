//! The calls that CUDA and HIP share, found by name in a loaded library.

use crate::Error;
use crate::error::Result;
use libloading::Library;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use tilewright_passes::Vendor;

/// What every call returns. Zero is success.
pub type Status = c_int;

/// A driver's object, which any thread may use once it has made the GPU current.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Handle(pub *mut c_void);

impl Handle {
    pub const NULL: Handle = Handle(ptr::null_mut());
}

// SAFETY: the pointer is opaque, and both interfaces are thread-safe.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

/// Makes a method of each call, whose error names the call and the driver's reason.
macro_rules! calls {
    ($($call:ident($($argument:ident: $type:ty),*) = $cuda:literal, $hip:literal;)*) => {
        pub struct Api {
            pub library: &'static Library,
            pub vendor: Vendor,
            describe: fn(Status) -> String,
            $($call: (&'static str, unsafe extern "C" fn($($type),*) -> Status),)*
        }

        impl Api {
            /// `describe` names a status. The error is that of [`symbol`].
            ///
            /// # Safety
            /// The library is that vendor's.
            pub unsafe fn new(
                library: &'static Library,
                vendor: Vendor,
                describe: fn(Status) -> String,
            ) -> Result<Api> {
                $(let $call = if vendor == Vendor::Nvidia { $cuda } else { $hip };)*
                // SAFETY: the types below are those of both vendors' headers.
                Ok(Api { library, vendor, describe, $($call: ($call, unsafe { symbol(library, $call) }?),)* })
            }

            $(pub unsafe fn $call(&self, $($argument: $type),*) -> Result<()> {
                // SAFETY: the caller keeps to the vendor's rules for the call.
                self.check(self.$call.0, unsafe { self.$call.1($($argument),*) })
            })*
        }
    };
}

calls! {
    alloc(address: *mut u64, len: usize) = "cuMemAlloc_v2", "hipMalloc";
    free(address: u64) = "cuMemFree_v2", "hipFree";
    alloc_pinned(pointer: *mut *mut u8, len: usize, flags: c_uint) = "cuMemHostAlloc", "hipHostMalloc";
    free_pinned(pointer: *mut u8) = "cuMemFreeHost", "hipHostFree";
    memory(free: *mut usize, total: *mut usize) = "cuMemGetInfo_v2", "hipMemGetInfo";
    fill(to: u64, byte: u8, len: usize, stream: Handle) = "cuMemsetD8Async", "hipMemsetD8Async";
    write(to: u64, from: *const u8, len: usize, stream: Handle) = "cuMemcpyHtoDAsync_v2", "hipMemcpyHtoDAsync";
    copy(to: u64, from: u64, len: usize, stream: Handle) = "cuMemcpyDtoDAsync_v2", "hipMemcpyDtoDAsync";
    read(to: *mut u8, from: u64, len: usize, stream: Handle) = "cuMemcpyDtoHAsync_v2", "hipMemcpyDtoHAsync";

    create_stream(stream: *mut Handle, flags: c_uint) = "cuStreamCreate", "hipStreamCreateWithFlags";
    synchronize(stream: Handle) = "cuStreamSynchronize", "hipStreamSynchronize";
    destroy_stream(stream: Handle) = "cuStreamDestroy_v2", "hipStreamDestroy";

    create_event(event: *mut Handle, flags: c_uint) = "cuEventCreate", "hipEventCreateWithFlags";
    record(event: Handle, stream: Handle) = "cuEventRecord", "hipEventRecord";
    wait_for_event(event: Handle) = "cuEventSynchronize", "hipEventSynchronize";
    elapsed(milliseconds: *mut f32, start: Handle, end: Handle) = "cuEventElapsedTime", "hipEventElapsedTime";
    destroy_event(event: Handle) = "cuEventDestroy_v2", "hipEventDestroy";

    find(function: *mut Handle, module: Handle, name: *const c_char) = "cuModuleGetFunction", "hipModuleGetFunction";
    unload(module: Handle) = "cuModuleUnload", "hipModuleUnload";

    begin_capture(stream: Handle, mode: c_uint) = "cuStreamBeginCapture_v2", "hipStreamBeginCapture";
    end_capture(stream: Handle, graph: *mut Handle) = "cuStreamEndCapture", "hipStreamEndCapture";
    capture_info(stream: Handle, status: *mut c_uint, id: *mut u64)
        = "cuStreamGetCaptureInfo", "hipStreamGetCaptureInfo";
    exchange_capture_mode(mode: *mut c_uint)
        = "cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode";
    instantiate(executable: *mut Handle, graph: Handle, flags: u64)
        = "cuGraphInstantiateWithFlags", "hipGraphInstantiateWithFlags";
    destroy_graph(graph: Handle) = "cuGraphDestroy", "hipGraphDestroy";
    replay(executable: Handle, stream: Handle) = "cuGraphLaunch", "hipGraphLaunch";
    destroy_executable(executable: Handle) = "cuGraphExecDestroy", "hipGraphExecDestroy";
}

impl Api {
    pub fn check(&self, what: &str, status: Status) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(Error::Failed(format!("{what} failed: {}", (self.describe)(status)))) }
    }
}

/// One function of a library, or [`Error::Unavailable`] with its name.
///
/// # Safety
/// `F` is the type of a pointer to that function.
pub unsafe fn symbol<F: Copy>(library: &'static Library, name: &str) -> Result<F> {
    // SAFETY: the caller vouches for the type, and the library stays loaded.
    let found = unsafe { library.get::<F>(name) };
    found.map(|function| *function).map_err(|_| Error::Unavailable(format!("the GPU's library has no `{name}`")))
}

/// What a driver wrote into a zeroed buffer.
pub fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), CStr::to_string_lossy).into()
}
