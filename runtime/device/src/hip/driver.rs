//! An open GPU: how HIP loads and launches a kernel.

use super::library::Hip;
use crate::Error;
use crate::error::Result;
use crate::gpu::{Api, Call, Driver, Handle, Parameter, Shape, Stream};
use std::ffi::c_void;
use std::ptr;
use tilewright_ir::Elem;
use tilewright_passes::{GpuLaunch, TensorMap};

pub struct Gpu {
    pub hip: &'static Hip,
    pub ordinal: i32,
}

impl Driver for Gpu {
    fn api(&self) -> &'static Api {
        &self.hip.api
    }

    fn ordinal(&self) -> u32 {
        self.ordinal.cast_unsigned()
    }

    fn make_current(&self) -> Result<()> {
        self.restore(Handle(ptr::without_provenance_mut(self.ordinal as usize)))
    }

    /// The GPU's number.
    fn current(&self) -> Result<Handle> {
        let mut ordinal = 0;
        // SAFETY: the runtime is started, and the pointer is to a live local.
        self.api().check("hipGetDevice", unsafe { (self.hip.get_device)(&mut ordinal) })?;
        Ok(Handle(ptr::without_provenance_mut(ordinal as usize)))
    }

    fn restore(&self, ordinal: Handle) -> Result<()> {
        // SAFETY: the runtime is started.
        self.api().check("hipSetDevice", unsafe { (self.hip.set_device)(ordinal.0.addr() as i32) })
    }

    /// Takes a linked code object.
    fn load(&self, image: &[u8]) -> Result<Handle> {
        let mut module = Handle::NULL;
        // SAFETY: the image is whole, and the pointer is to a live local.
        self.api().check("hipModuleLoadData", unsafe { (self.hip.load)(&mut module, image.as_ptr()) })?;
        Ok(module)
    }

    /// The hardware counts a grid in threads, in 32 bits.
    fn prepare(&self, _: &Stream, _: Handle, launch: &GpuLaunch) -> Result<u32> {
        Ok(i32::MAX.cast_unsigned() / launch.threads.max(1))
    }

    fn tensor_map(&self, _: &TensorMap, _: Elem, _: &[(usize, usize)], _: u64) -> Result<Parameter> {
        Err(Error::Input("an AMD GPU takes no tensor map".into()))
    }

    fn move_tensor_map(&self, _: &mut Parameter, _: u64) -> Result<()> {
        Err(Error::Input("an AMD GPU takes no tensor map".into()))
    }

    fn start(&self, stream: &Stream, call: &Call) -> Result<()> {
        let mut packed = pack(&call.parameters);
        let mut len = packed.len();
        // A list of keys and values: `HIP_LAUNCH_PARAM_BUFFER_POINTER`, `_BUFFER_SIZE` and `_END`.
        let key = ptr::without_provenance_mut::<c_void>;
        let mut extra = [key(1), packed.as_mut_ptr().cast(), key(2), (&raw mut len).cast(), key(3)];
        let (Shape { blocks, threads, shared_bytes }, stream, extra) = (call.shape, stream.raw(), extra.as_mut_ptr());
        // SAFETY: the runtime copies the parameters before it returns, also into a graph. The arguments were checked
        // against the plan, and memory is freed only once the stream has drained.
        self.api().check(&call.name, unsafe {
            (self.hip.start)(call.function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, ptr::null_mut(), extra)
        })
    }
}

/// Packs the parameters as a C structure would, each aligned to its size.
fn pack(parameters: &[Parameter]) -> Vec<u8> {
    let mut packed = Vec::new();
    for bytes in parameters.iter().map(Parameter::bytes) {
        packed.resize(packed.len().next_multiple_of(bytes.len()), 0);
        packed.extend(bytes);
    }
    packed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pointer_after_a_scalar_is_aligned() {
        let parameters = [&[1; 4][..], &[2; 8], &[3; 4], &[4; 4]].map(Parameter::new);
        assert_eq!(pack(&parameters), [[1; 4], [0; 4], [2; 4], [2; 4], [3; 4], [4; 4]].concat());
    }
}
