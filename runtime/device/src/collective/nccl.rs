//! NCCL, and RCCL, which has the same interface. Either is loaded when it is first needed.

use crate::error::Result;
use crate::gpu::{Context, Handle, Status, Stream, symbol};
use crate::{Error, Kind, Tensor};
use libloading::Library;
use std::env;
use std::error::Error as _;
use std::ffi::{CStr, c_char, c_int};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use tilewright_ir::Elem;

/// Names the library to use.
const VARIABLE: &str = "TILEWRIGHT_NCCL";

/// 2.14 added `ncclGetLastError`; graph capture and `bf16` came earlier.
const OLDEST: c_int = 21400;
const SUM: c_int = 0;

/// An `ncclUniqueId`, with which the ranks of one communicator find each other.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Id(pub [u8; 128]);

pub struct Nccl {
    new_id: unsafe extern "C" fn(*mut Id) -> Status,
    join: unsafe extern "C" fn(*mut Handle, c_int, Id, c_int) -> Status,
    all_reduce: unsafe extern "C" fn(usize, usize, usize, c_int, c_int, Handle, Handle) -> Status,
    abort: unsafe extern "C" fn(Handle) -> Status,
    describe: unsafe extern "C" fn(Status) -> *const c_char,
    last_error: unsafe extern "C" fn(Handle) -> *const c_char,
}

impl Nccl {
    pub fn get(kind: Kind) -> Result<&'static Nccl> {
        static LIBRARIES: [OnceLock<Result<Nccl>>; 2] = [const { OnceLock::new() }; 2];
        let named = env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from);
        let library = LIBRARIES[usize::from(kind == Kind::Hip)].get_or_init(|| Nccl::find(kind, named));
        library.as_ref().map_err(Error::clone)
    }

    pub(super) fn find(kind: Kind, named: Option<PathBuf>) -> Result<Nccl> {
        if let Some(path) = named {
            let unusable = |why| Error::Input(format!("cannot use {} (set by {VARIABLE}): {why}", path.display()));
            return Nccl::load(&path).map_err(unusable);
        }
        let rocm = env::var_os("ROCM_PATH").map_or("/opt/rocm".into(), PathBuf::from);
        let (name, paths) = match kind {
            Kind::Hip => ("RCCL", vec!["librccl.so.1".into(), rocm.join("lib/librccl.so.1")]),
            _ => ("NCCL", vec![PathBuf::from("libnccl.so.2")]),
        };
        let first = Nccl::load(&paths[0]);
        paths[1..].iter().fold(first, |found, path| found.or_else(|why| Nccl::load(path).or(Err(why)))).map_err(|why| {
            Error::Unavailable(format!("several ranks need {name} ({why}): install it, or name its file in {VARIABLE}"))
        })
    }

    fn load(path: &Path) -> std::result::Result<Nccl, String> {
        // SAFETY: this runs the initialisers of the vendor's library, which is made to be loaded so.
        let library = unsafe { Library::new(path) };
        let library = library.map_err(|error| error.source().map_or_else(|| error.to_string(), ToString::to_string))?;
        let (library, mut version) = (&*Box::leak(Box::new(library)), 0);
        // SAFETY: the types are those of `nccl.h` and `rccl.h`, and the pointer is to a live local.
        let mut bind = || unsafe {
            symbol::<unsafe extern "C" fn(*mut c_int) -> Status>(library, "ncclGetVersion")?(&mut version);
            if version < OLDEST {
                return Err(Error::Unavailable(format!("its version is {version}, and {OLDEST} or newer is needed")));
            }
            Ok(Nccl {
                new_id: symbol(library, "ncclGetUniqueId")?,
                join: symbol(library, "ncclCommInitRank")?,
                all_reduce: symbol(library, "ncclAllReduce")?,
                abort: symbol(library, "ncclCommAbort")?,
                describe: symbol(library, "ncclGetErrorString")?,
                last_error: symbol(library, "ncclGetLastError")?,
            })
        };
        bind().map_err(|error| error.to_string())
    }

    fn check(&self, call: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both give a static string or null, and the second ignores its communicator.
        let texts = unsafe { [(self.describe)(status), (self.last_error)(Handle::NULL)] };
        // SAFETY: as above.
        let texts = texts.into_iter().filter(|text| !text.is_null()).map(|text| unsafe { CStr::from_ptr(text) });
        let texts: Vec<_> = texts.map(CStr::to_string_lossy).filter(|text| !text.is_empty()).collect();
        Err(Error::Failed(format!("{call} failed: {}", texts.join(": "))))
    }

    pub fn new_id(&self) -> Result<Id> {
        let mut id = Id([0; 128]);
        // SAFETY: the pointer is to a live local.
        self.check("ncclGetUniqueId", unsafe { (self.new_id)(&mut id) }).map(|()| id)
    }

    /// Waits for all the other ranks, however long they take.
    pub fn join(&'static self, context: Arc<Context>, id: Id, rank: usize, size: usize) -> Result<Communicator> {
        context.driver.make_current()?;
        let mut handle = Handle::NULL;
        // SAFETY: the GPU is current, and the pointer is to a live local.
        self.check("ncclCommInitRank", unsafe { (self.join)(&mut handle, size as c_int, id, rank as c_int) })?;
        Ok(Communicator { nccl: self, context, handle, is_over: AtomicBool::new(false) })
    }
}

/// It must outlive every graph that holds one of its sums.
pub struct Communicator {
    nccl: &'static Nccl,
    context: Arc<Context>,
    handle: Handle,
    is_over: AtomicBool,
}

impl Communicator {
    /// An all-reduce. `from` and `to` have the same type and shape, are on this GPU, and live until the stream has
    /// drained.
    pub fn sum(&self, stream: &Stream, from: &Tensor, to: &Tensor) -> Result<()> {
        let kind = match from.elem() {
            Elem::F16 => 6,
            Elem::F32 => 7,
            _ => 9,
        };
        if self.is_over.load(SeqCst) {
            return Err(Error::Failed("the ranks have parted".into()));
        }
        let (count, [from, to]) = (from.shape().iter().product(), [from, to].map(|it| it.buffer().address()));
        // SAFETY: the GPU is current, the communicator is live, and the caller vouches for the tensors.
        let status = unsafe { (self.nccl.all_reduce)(from, to, count, kind, SUM, self.handle, stream.raw()) };
        self.nccl.check("ncclAllReduce", status)
    }

    /// Aborts all-reduces that wait for a dead rank, and frees the communicator. Unlike `ncclCommDestroy` it waits for
    /// no other rank, but it may wait for graphs to be destroyed.
    pub fn abort(&self) {
        if !self.is_over.swap(true, SeqCst) && self.context.driver.make_current().is_ok() {
            // SAFETY: this is the only call, and NCCL allows it while another thread is inside the communicator.
            unsafe { (self.nccl.abort)(self.handle) };
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.context.retire(|_| Ok(()));
        self.abort();
    }
}
