//! Finds, loads and starts the HIP runtime, once.

use super::card::Properties;
use super::version::Version;
use crate::Error;
use crate::error::Result;
use crate::gpu::{Api, Handle, Status, symbol};
use libloading::Library;
use std::env;
use std::error::Error as _;
use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::fs::{self, OpenOptions};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use tilewright_passes::Vendor;

pub const NO_ROCM: &str = "there is no ROCm";
/// The environment variable that names the HIP library to use.
pub const HIP_VARIABLE: &str = "TILEWRIGHT_HIP";

const FILES: [&str; 3] = ["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so"];

/// `hipErrorNoDevice`.
const NO_DEVICE: Status = 100;

/// `hipModuleLaunchKernel`: the function, the grid, the block, shared bytes, the stream, and the parameters in one of
/// two forms.
type Start = unsafe extern "C" fn(
    Handle,
    c_uint,
    c_uint,
    c_uint,
    c_uint,
    c_uint,
    c_uint,
    c_uint,
    Handle,
    *mut *mut c_void,
    *mut *mut c_void,
) -> Status;

pub struct Hip {
    pub api: Api,
    pub version: Version,
    /// The number of visible GPUs, at least one.
    pub count: c_int,
    pub properties: unsafe extern "C" fn(*mut Properties, c_int) -> Status,
    pub get_device: unsafe extern "C" fn(*mut c_int) -> Status,
    pub set_device: unsafe extern "C" fn(c_int) -> Status,
    pub load: unsafe extern "C" fn(*mut Handle, *const u8) -> Status,
    pub start: Start,
}

static LIBRARY: LazyLock<Result<Library>> = LazyLock::new(find);

impl Hip {
    pub fn get() -> Result<&'static Hip> {
        static HIP: LazyLock<Result<Hip>> = LazyLock::new(start);
        HIP.as_ref().map_err(Error::clone)
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// A failure is an error if the user named the library. Otherwise the library is skipped, as a missing one is.
fn unusable(why: &str) -> Error {
    match variable(HIP_VARIABLE) {
        Some(path) => Error::Input(format!("cannot use {} (set by {HIP_VARIABLE}): {why}", path.display())),
        None => Error::Unavailable(format!("ROCm's library cannot be used: {why}")),
    }
}

/// The HIP library that this process has already loaded, such as PyTorch's own. Its streams are not valid in any other
/// copy of HIP.
pub fn loaded_hip() -> Option<PathBuf> {
    let maps = fs::read("/proc/self/maps").ok()?;
    let paths =
        maps.split(|&byte| byte == b'\n').filter_map(|line| line.get(line.iter().position(|&byte| byte == b'/')?..));
    let mut paths = paths.map(|path| Path::new(OsStr::from_bytes(path)));
    paths.find(|path| path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"libamdhip64"))).map(Into::into)
}

fn find() -> Result<Library> {
    // SAFETY: this runs the initialisers of AMD's library, which is made to be loaded so.
    let open = |path: &Path| {
        unsafe { Library::new(path) }
            .map_err(|error| error.source().map_or_else(|| error.to_string(), ToString::to_string))
    };
    if let Some(path) = loaded_hip().or_else(|| variable(HIP_VARIABLE)) {
        return open(&path).map_err(|why| unusable(&why));
    }
    // The empty folder stands for the dynamic loader's search path.
    let prefixes = variable("ROCM_PATH").into_iter().chain(["/opt/rocm".into()]);
    let folders = [PathBuf::new()].into_iter().chain(prefixes.map(|prefix| prefix.join("lib")));
    let mut broken = None;
    for path in folders.flat_map(|folder| FILES.map(|file| folder.join(file))) {
        match open(&path) {
            Ok(library) => return Ok(library),
            Err(why) if why.starts_with(&format!("{}: cannot open", path.display())) => {}
            Err(why) => broken = broken.or(Some(unusable(&why))),
        }
    }
    let places = "on the loader's path, under ROCM_PATH or in /opt/rocm";
    Err(broken.unwrap_or_else(|| Error::Unavailable(format!("{NO_ROCM}: libamdhip64.so is not {places}"))))
}

fn start() -> Result<Hip> {
    type Number = unsafe extern "C" fn(*mut c_int) -> Status;
    let library = LIBRARY.as_ref().map_err(Error::clone)?;
    let old = |why: Error| unusable(&format!("{why}; ROCm 6 or later is needed"));
    // SAFETY: the library is HIP, each type is that of its header, and the pointers are to live locals.
    unsafe {
        let init: unsafe extern "C" fn(c_uint) -> Status = symbol(library, "hipInit").map_err(old)?;
        let get_count: Number = symbol(library, "hipGetDeviceCount").map_err(old)?;
        let get_version: Number = symbol(library, "hipRuntimeGetVersion").map_err(old)?;
        // The name without the suffix fills in ROCm 5's version of the structure.
        let properties = symbol(library, "hipGetDevicePropertiesR0600").map_err(old)?;
        let get_device = symbol(library, "hipGetDevice").map_err(old)?;
        let set_device = symbol(library, "hipSetDevice").map_err(old)?;
        let load = symbol(library, "hipModuleLoadData").map_err(old)?;
        let start = symbol(library, "hipModuleLaunchKernel").map_err(old)?;
        let api = Api::new(library, Vendor::Amd, describe).map_err(old)?;

        let (mut count, mut number) = (0, 0);
        let status = match init(0) {
            0 => get_count(&mut count),
            failed => failed,
        };
        if status != 0 || count <= 0 {
            let what = match status {
                0 | NO_DEVICE => "sees no GPU".to_owned(),
                _ => format!("did not start: {}", describe(status)),
            };
            return Err(Error::Unavailable(format!("ROCm is installed, but {what}{}", why_no_gpu())));
        }
        api.check("hipRuntimeGetVersion", get_version(&mut number))?;
        let version = Version::new(number, file_of(init as *const c_void).as_deref());
        Ok(Hip { api, version, count, properties, get_device, set_device, load, start })
    }
}

fn why_no_gpu() -> &'static str {
    match OpenOptions::new().read(true).write(true).open("/dev/kfd").map_err(|error| error.kind()) {
        Err(ErrorKind::NotFound) => " (there is no /dev/kfd: load the amdgpu driver, or pass it to the container)",
        Err(ErrorKind::PermissionDenied) => " (this user may not open /dev/kfd: join the group that owns it)",
        _ => "",
    }
}

/// The file that a loaded function came from, with links followed.
fn file_of(function: *const c_void) -> Option<PathBuf> {
    // SAFETY: the structure is plain pointers, and on success its name is a string that lives as the library does.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(function, &mut info) != 0).then(|| CStr::from_ptr(info.dli_fname))?
    };
    Path::new(OsStr::from_bytes(name.to_bytes())).canonicalize().ok()
}

fn describe(status: Status) -> String {
    type Explain = unsafe extern "C" fn(Status) -> *const c_char;
    // SAFETY: both functions have that type, and give a static string for any number.
    let explain = |function| unsafe {
        Some(CStr::from_ptr(symbol::<Explain>(LIBRARY.as_ref().ok()?, function).ok()?(status)).to_string_lossy())
    };
    match (explain("hipGetErrorName"), explain("hipGetErrorString")) {
        (Some(name), Some(text)) => format!("{name} ({text})"),
        _ => format!("HIP error {status}"),
    }
}
