//! Loads and starts NVIDIA's driver, once.

use crate::Error;
use crate::error::Result;
use crate::gpu::{Api, Status, symbol};
use cudarc::driver::sys::{self, CUresult};
use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::LazyLock;
use tilewright_codegen::Release;
use tilewright_passes::Vendor;

pub const NO_DRIVER: &str = "there is no NVIDIA driver";
pub const NO_GPU: &str = "the NVIDIA driver is installed, but sees no GPU";

/// CUDA 12.0 introduced tensor maps. cudarc panics on a missing symbol, so nothing newer is ever called.
const OLDEST_DRIVER: Release = Release { major: 12, minor: 0 };

pub struct Cuda {
    pub api: Api,
    /// The CUDA release that the driver implements.
    pub release: Release,
}

impl Cuda {
    pub fn get() -> Result<&'static Cuda> {
        static CUDA: LazyLock<Result<Cuda>> = LazyLock::new(start);
        CUDA.as_ref().map_err(Error::clone)
    }
}

fn start() -> Result<Cuda> {
    let unavailable = |why: String| Err(Error::Unavailable(why));
    // SAFETY: this runs the initialisers of NVIDIA's library, which is made to be loaded so.
    if !unsafe { sys::is_culib_present() } {
        return unavailable(format!("{NO_DRIVER}: libcuda.so.1 was not found"));
    }
    // SAFETY: the library is present, and every version of it has this function.
    match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_SUCCESS => {}
        CUresult::CUDA_ERROR_NO_DEVICE => return unavailable(NO_GPU.into()),
        error => return unavailable(format!("the NVIDIA driver did not start: {}", describe(error as Status))),
    }
    let mut version = 0;
    // SAFETY: as above, and the pointer is to a live local.
    check("cuDriverGetVersion", unsafe { sys::cuDriverGetVersion(&mut version) })?;
    let (release, oldest) = (Release { major: version / 1000, minor: version % 1000 / 10 }, OLDEST_DRIVER);
    if release < oldest {
        return unavailable(format!("the NVIDIA driver is for CUDA {release}, and {oldest} or newer is needed"));
    }
    // SAFETY: the library is NVIDIA's.
    Ok(Cuda { api: unsafe { Api::new(sys::culib(), Vendor::Nvidia, describe) }?, release })
}

/// Turns a failed status into an error that names the call.
pub fn check(call: &str, status: CUresult) -> Result<()> {
    status.result().map_err(|_| Error::Failed(format!("{call} failed: {}", describe(status as Status))))
}

/// A newer driver has errors that [`CUresult`] lacks, so this takes a number.
fn describe(status: Status) -> String {
    type Explain = unsafe extern "C" fn(Status, *mut *const c_char) -> Status;
    // SAFETY: the library is present, both functions have that type, and on success they give a static string.
    let explain = |function| unsafe {
        let mut text = ptr::null();
        let explained = symbol::<Explain>(sys::culib(), function).ok()?(status, &mut text) == 0;
        explained.then(|| CStr::from_ptr(text).to_string_lossy())
    };
    match (explain("cuGetErrorName"), explain("cuGetErrorString")) {
        (Some(name), Some(text)) => format!("{name} ({text})"),
        _ => format!("CUDA error {status}"),
    }
}
