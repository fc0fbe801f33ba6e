//! `tilewright._native`: runs ops on PyTorch's tensors, and contains the command-line tool.
//!
//! It reaches PyTorch only through Python and DLPack, so one build serves every version. A [`call`] reads its tensors
//! ([`torch`]), looks up the [`plan`] for their shapes and the launches for their addresses in the [`session`], and
//! starts those.

#![allow(unsafe_code)]

mod call;
mod dlpack;
mod marks;
mod op;
mod plan;
mod session;
mod torch;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use tilewright_jit::Error;

fn exception(error: impl Into<Error>) -> PyErr {
    let error = error.into();
    // In Python, settings are keyword arguments.
    let message = error.to_string().replace("--set ", "").replace("--schedule", "`schedule`");
    if error.is_bad_input() { PyValueError::new_err(message) } else { PyRuntimeError::new_err(message) }
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;
    use std::ffi::OsString;
    use std::path::PathBuf;

    #[pymodule_export]
    use crate::marks::check_order;
    #[pymodule_export]
    use crate::op::{NativeOp, save};
    #[pymodule_export]
    use crate::session::{after_fork, configure, folders, reload};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const IS_DEBUG: bool = cfg!(debug_assertions);

    #[pymodule_export]
    const MARKS: [&str; 3] = crate::marks::MARKS;

    #[pyfunction]
    fn main(py: Python, program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
        py.detach(|| tilewright_cli::main(program, arguments))
    }

    #[pyfunction]
    fn loaded_hip() -> Option<PathBuf> {
        tilewright_device::loaded_hip()
    }
}
