//! The attributes that serving engines set on a tensor that they have reordered for their own kernels.
//!
//! Such a tensor keeps its shape, type and strides, so nothing else reveals the reordering.

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;

/// AITER, SGLang and vLLM set the first on weights. AITER and SGLang set the others where gate and up rows alternate.
pub const MARKS: [&str; 3] = ["is_shuffled", "gate_up_interleave", "gate_up_interleaved"];

/// Refuses the tensor `name` if it has a mark, or is a view of one that has.
#[pyfunction]
pub fn check_order(name: &str, tensor: &Bound<PyAny>) -> PyResult<()> {
    let py = tensor.py();
    let base = tensor.getattr(intern!(py, "_base"))?;
    for holder in [tensor, &base].into_iter().filter(|it| !it.is_none()) {
        // This runs on every call, so use `__dict__`: a missing attribute would cost an exception.
        let attributes = holder.getattr(intern!(py, "__dict__"))?;
        if !attributes.is_truthy()? {
            continue;
        }
        for mark in [intern!(py, MARKS[0]), intern!(py, MARKS[1]), intern!(py, MARKS[2])] {
            if attributes.contains(mark)? && attributes.get_item(mark)?.is_truthy()? {
                return Err(PyValueError::new_err(format!(
                    "tensor `{name}` has `{mark}` set, so it was reordered for another library's kernels; pass it in \
                     the checkpoint's order"
                )));
            }
        }
    }
    Ok(())
}
