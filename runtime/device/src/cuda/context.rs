//! Opens the GPU, and owns the one stream that all its work goes through.

use crate::error::Result;
use crate::{Error, Info, Kind};
use cudarc::driver::DriverError;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use std::ffi::CStr;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tilewright_passes::Target;

/// CUDA 12.0, which brought tensor maps. cudarc panics on a missing symbol, so nothing newer is ever called.
const OLDEST_DRIVER: i32 = 12000;

/// Names a failed driver call and its error.
pub fn check(call: &str, status: CUresult) -> Result<()> {
    status.result().map_err(|error| Error::Failed(format!("{call} failed: {}", describe(error))))
}

fn describe(error: DriverError) -> String {
    match (error.error_name(), error.error_string()) {
        (Ok(name), Ok(text)) => format!("{} ({})", name.to_string_lossy(), text.to_string_lossy()),
        _ => format!("CUDA error {}", error.0 as u32),
    }
}

/// A driver object, which any thread may use once it has made the context current.
#[derive(Clone, Copy)]
pub struct Handle<T>(pub *mut T);

// SAFETY: the pointer is opaque, and the driver API is thread-safe.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

pub struct Context {
    device: sys::CUdevice,
    context: Handle<sys::CUctx_st>,
    stream: Mutex<Handle<sys::CUstream_st>>,
    /// The counter from which kernels take tiles. Each leaves it zero, and one stream runs one at a time.
    pub queue: sys::CUdeviceptr,
    /// As 1000 * major + 10 * minor.
    version: i32,
}

/// Proof that the context is current on this thread, and that no other thread is using its stream. Dropping an
/// allocation, module or graph takes the stream too, so none may be dropped while this is held.
pub struct Stream<'a>(MutexGuard<'a, Handle<sys::CUstream_st>>);

impl Stream<'_> {
    pub fn raw(&self) -> sys::CUstream {
        self.0.0
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        check("work on the GPU", unsafe { sys::cuStreamSynchronize(self.raw()) })
    }
}

impl Context {
    /// Opens the first GPU that there is a target for.
    pub fn open() -> Result<(Arc<Context>, Target)> {
        let version = start_driver()?;
        let (device, target) = find_gpu()?;
        let (mut context, mut stream, mut queue) = (ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: the driver is initialised, `device` is one of its own, and the pointers are to live locals.
        unsafe {
            check("cuDevicePrimaryCtxRetain", sys::cuDevicePrimaryCtxRetain(&mut context, device))?;
            check("cuCtxSetCurrent", sys::cuCtxSetCurrent(context))?;
            let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            check("cuStreamCreate", sys::cuStreamCreate(&mut stream, flags))?;
            check("cuMemAlloc", sys::cuMemAlloc_v2(&mut queue, 4))?;
            check("cuMemsetD8", sys::cuMemsetD8Async(queue, 0, 4, stream))?;
        }
        Ok((
            Arc::new(Context { device, context: Handle(context), stream: Mutex::new(Handle(stream)), queue, version }),
            target,
        ))
    }

    pub fn make_current(&self) -> Result<()> {
        // SAFETY: the context is retained while `self` lives.
        check("cuCtxSetCurrent", unsafe { sys::cuCtxSetCurrent(self.context.0) })
    }

    pub fn stream(&self) -> Result<Stream<'_>> {
        self.make_current()?;
        Ok(Stream(self.stream.lock().unwrap_or_else(PoisonError::into_inner)))
    }

    /// Frees something once the work that may be using it is over. If the GPU has faulted, the next call that can
    /// report it will.
    pub fn retire(&self, free: impl FnOnce() -> CUresult) {
        if let Ok(stream) = self.stream() {
            let _ = stream.synchronize();
            free();
        }
    }

    /// The CUDA release that the driver implements, as `13.0`.
    pub fn release(&self) -> String {
        release(self.version)
    }

    /// The driver's own version where Linux gives it, and its CUDA release.
    pub fn driver(&self) -> String {
        match std::fs::read_to_string("/sys/module/nvidia/version") {
            Ok(version) => format!("{} (CUDA {})", version.trim(), self.release()),
            Err(_) => format!("CUDA {}", self.release()),
        }
    }

    pub fn info(&self, toolchain: String) -> Result<Info> {
        let mut memory = 0;
        // SAFETY: the device is valid, and the pointer is to a live local.
        check("cuDeviceTotalMem", unsafe { sys::cuDeviceTotalMem_v2(&mut memory, self.device) })?;
        Ok(Info {
            kind: Kind::Cuda,
            name: name(self.device)?,
            processors: attribute(self.device, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            memory_bytes: memory as u64,
            l2_bytes: attribute(self.device, Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?.into(),
            driver: Some(self.driver()),
            toolchain,
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let stream = self.stream.get_mut().unwrap_or_else(PoisonError::into_inner).0;
        // SAFETY: all that was made in the context holds it, so nothing is left to use the queue.
        self.retire(|| unsafe { sys::cuMemFree_v2(self.queue) });
        // SAFETY: nor the stream.
        self.retire(|| unsafe { sys::cuStreamDestroy_v2(stream) });
        // SAFETY: this balances the retain in `open`.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

fn release(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// Gives the driver's version.
fn start_driver() -> Result<i32> {
    let unavailable = |why: String| Err(Error::Unavailable(why));
    // SAFETY: this runs the initialisers of NVIDIA's library, which is made to be loaded so.
    if !unsafe { sys::is_culib_present() } {
        return unavailable("there is no NVIDIA driver: libcuda.so.1 was not found".into());
    }
    // SAFETY: the library is present, and every version of it has this function.
    match unsafe { sys::cuInit(0) }.result() {
        Ok(()) => {}
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => return unavailable(NO_GPU.into()),
        Err(error) => return unavailable(format!("the NVIDIA driver did not start: {}", describe(error))),
    }
    let mut version = 0;
    // SAFETY: as above, and the pointer is to a live local.
    check("cuDriverGetVersion", unsafe { sys::cuDriverGetVersion(&mut version) })?;
    if version < OLDEST_DRIVER {
        let (found, needed) = (release(version), release(OLDEST_DRIVER));
        return unavailable(format!("the NVIDIA driver is for CUDA {found}, and {needed} or newer is needed"));
    }
    Ok(version)
}

const NO_GPU: &str = "the NVIDIA driver is installed, but sees no GPU";

fn find_gpu() -> Result<(sys::CUdevice, Target)> {
    let mut count = 0;
    // SAFETY: the driver is initialised, and the pointer is to a live local.
    check("cuDeviceGetCount", unsafe { sys::cuDeviceGetCount(&mut count) })?;
    let mut why = NO_GPU.to_owned();
    for ordinal in 0..count {
        let mut device = 0;
        // SAFETY: as above.
        check("cuDeviceGet", unsafe { sys::cuDeviceGet(&mut device, ordinal) })?;
        let major = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if (major, minor) == (9, 0) {
            return Ok((device, Target::sm_90a()));
        }
        why = format!("{} has compute capability {major}.{minor}, and only Hopper (9.0) is supported", name(device)?);
    }
    Err(Error::Unavailable(why))
}

fn attribute(device: sys::CUdevice, attribute: Attribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: the device is valid, and the pointer is to a live local.
    check("cuDeviceGetAttribute", unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) })?;
    Ok(value.cast_unsigned())
}

fn name(device: sys::CUdevice) -> Result<String> {
    let mut name = [0u8; 256];
    // SAFETY: the device is valid, and the driver writes no more than the length it is given.
    check("cuDeviceGetName", unsafe { sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device) })?;
    Ok(text(&name))
}

/// What the driver wrote into a zeroed buffer.
pub fn text(bytes: &[u8]) -> String {
    CStr::from_bytes_until_nul(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), CStr::to_string_lossy).into()
}
