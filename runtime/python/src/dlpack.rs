//! Reads a tensor through DLPack's exchange interface, which takes one C call instead of six Python calls.

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;

/// The major version whose structures these are.
const VERSION: u32 = 1;

/// `DLTensor`.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    /// The device type and index.
    device: [u32; 2],
    rank: u32,
    /// The type code, bits and lanes.
    dtype: u32,
    sizes: *const usize,
    strides: *const usize,
    byte_offset: usize,
}

type Describe = unsafe extern "C" fn(*mut pyo3::ffi::PyObject, *mut Tensor) -> c_int;

/// The leading fields of `DLPackExchangeAPI`.
#[repr(C)]
struct Table {
    version: [u32; 2],
    unused: [*const c_void; 4],
    describe: Option<Describe>,
}

pub struct Exchange(Describe);

impl Exchange {
    /// The exchange interface of a tensor class.
    pub fn of(class: &Bound<PyAny>) -> PyResult<Exchange> {
        let missing = || PyRuntimeError::new_err("Tilewright needs PyTorch 2.11 or later, with DLPack 1");
        let capsule = class.getattr("__dlpack_c_exchange_api__").map_err(|_| missing())?;
        // SAFETY: the capsule's name is checked, and under that name is a static table, which starts with its version.
        unsafe {
            let table = pyo3::ffi::PyCapsule_GetPointer(capsule.as_ptr(), c"dlpack_exchange_api".as_ptr());
            if table.is_null() {
                return Err(PyErr::fetch(class.py()));
            }
            let describe = (*table.cast::<u32>() == VERSION).then(|| (*table.cast::<Table>()).describe);
            describe.flatten().map(Exchange).ok_or_else(missing)
        }
    }

    /// Appends a tensor's device, type, sizes and strides to `words`, and gives its address.
    ///
    /// # Safety
    /// It is an instance of the class.
    pub unsafe fn read(&self, tensor: &Bound<PyAny>, words: &mut Vec<usize>) -> PyResult<usize> {
        let mut read = MaybeUninit::uninit();
        // SAFETY: on success the structure is filled in, and its arrays are the tensor's until Python next runs.
        unsafe {
            if self.0(tensor.as_ptr(), read.as_mut_ptr()) != 0 {
                return Err(PyErr::fetch(tensor.py()));
            }
            let Tensor { data, device, rank, dtype, sizes, strides, byte_offset } = read.assume_init();
            words.extend([device[0], device[1], dtype, rank].map(|word| word as usize));
            for array in [sizes, strides].into_iter().filter(|array| !array.is_null()) {
                words.extend_from_slice(slice::from_raw_parts(array, rank as usize));
            }
            Ok(data.addr() + byte_offset)
        }
    }
}
