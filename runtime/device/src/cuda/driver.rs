//! An open GPU: its primary context, and how CUDA loads and launches a kernel.
//!
//! Clusters, programmatic dependent launch and tensor maps are requested only by plans that use them, which are
//! Hopper's.

use super::library::Cuda;
use super::{check, link, tensor_map};
use crate::error::Result;
use crate::gpu::{Api, Call, Driver, Handle, Parameter, Shape, Stream};
use cudarc::driver::sys::{self, CUlaunchAttributeID as AttributeId};
use std::ffi::c_void;
use std::ptr;
use tilewright_codegen::Release;
use tilewright_ir::Elem;
use tilewright_passes::{GpuLaunch, TensorMap};

pub struct Gpu {
    cuda: &'static Cuda,
    device: sys::CUdevice,
    context: Handle,
    /// The compute capability, as 86 or 120.
    pub capability: u32,
}

impl Gpu {
    pub fn new(cuda: &'static Cuda, device: sys::CUdevice, capability: u32) -> Result<Gpu> {
        let mut context = ptr::null_mut();
        // SAFETY: the driver is initialised, `device` is one of its own, and the pointer is to a live local.
        check("cuDevicePrimaryCtxRetain", unsafe { sys::cuDevicePrimaryCtxRetain(&mut context, device) })?;
        Ok(Gpu { cuda, device, context: Handle(context.cast()), capability })
    }

    pub fn release(&self) -> Release {
        self.cuda.release
    }

    /// The driver's own version where Linux gives it, and its CUDA release.
    pub fn driver(&self) -> String {
        match std::fs::read_to_string("/sys/module/nvidia/version") {
            Ok(version) => format!("{} (CUDA {})", version.trim(), self.release()),
            Err(_) => format!("CUDA {}", self.release()),
        }
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: this balances the retain in `new`.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

impl Driver for Gpu {
    fn api(&self) -> &'static Api {
        &self.cuda.api
    }

    fn ordinal(&self) -> u32 {
        self.device.cast_unsigned()
    }

    fn make_current(&self) -> Result<()> {
        self.restore(self.context)
    }

    fn current(&self) -> Result<Handle> {
        let mut context = ptr::null_mut();
        // SAFETY: the driver is initialised, and the pointer is to a live local.
        check("cuCtxGetCurrent", unsafe { sys::cuCtxGetCurrent(&mut context) }).map(|()| Handle(context.cast()))
    }

    fn restore(&self, context: Handle) -> Result<()> {
        // SAFETY: the context is null, or ours, which is retained while `self` lives, or was current just now.
        check("cuCtxSetCurrent", unsafe { sys::cuCtxSetCurrent(context.0.cast()) })
    }

    /// Takes a cubin, or PTX for the driver to assemble.
    fn load(&self, image: &[u8]) -> Result<Handle> {
        link::load(image).map(|(module, _)| Handle(module.cast()))
    }

    fn prepare(&self, stream: &Stream, function: Handle, launch: &GpuLaunch) -> Result<u32> {
        let GpuLaunch { entry, grid, threads, shared_bytes, .. } = launch;
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the context is current, and the function is loaded.
        let status = unsafe { sys::cuFuncSetAttribute(function.0.cast(), limit, shared_bytes.cast_signed()) };
        check(&format!("giving `{entry}` {shared_bytes} bytes of shared memory"), status)?;
        if !grid.persistent || grid.cluster == 1 {
            return Ok(i32::MAX.cast_unsigned() / grid.cluster * grid.cluster);
        }
        // A cluster lies within one GPC, and GPCs differ in size, so fewer clusters may fit than the SM count suggests.
        // A persistent cluster that had to wait for the others to exit would double the time.
        let mut size = [attribute(AttributeId::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)];
        (size[0].value.clusterDim.x, size[0].value.clusterDim.y, size[0].value.clusterDim.z) = (grid.cluster, 1, 1);
        let shape = Shape { blocks: grid.cluster, threads: *threads, shared_bytes: *shared_bytes };
        let (config, mut clusters) = (config(shape, stream, &mut size), 0);
        // SAFETY: the function is loaded, and `config` points at `size`, which is live.
        let status = unsafe { sys::cuOccupancyMaxActiveClusters(&mut clusters, function.0.cast(), &config) };
        check("cuOccupancyMaxActiveClusters", status)?;
        Ok(clusters.max(1).cast_unsigned() * grid.cluster)
    }

    fn tensor_map(&self, map: &TensorMap, elem: Elem, axes: &[(usize, usize)], address: u64) -> Result<Parameter> {
        tensor_map::encode(map, elem, axes, address)
    }

    fn move_tensor_map(&self, map: &mut Parameter, address: u64) -> Result<()> {
        let (map, address) = (map.bytes_mut().as_mut_ptr().cast(), ptr::without_provenance_mut(address as usize));
        // SAFETY: a parameter has the size and the alignment of a tensor map.
        check("cuTensorMapReplaceAddress", unsafe { sys::cuTensorMapReplaceAddress(map, address) })
    }

    /// The size of a cluster is part of the kernel, so a launch need not give it.
    fn start(&self, stream: &Stream, call: &Call) -> Result<()> {
        let mut overlap = [attribute(AttributeId::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)];
        overlap[0].value.programmaticStreamSerializationAllowed = 1;
        let config = config(call.shape, stream, &mut overlap[..call.dependent.into()]);
        let mut pointers: Vec<*mut c_void> =
            call.parameters.iter().map(|parameter| parameter.bytes().as_ptr().cast_mut().cast()).collect();
        // SAFETY: there is a pointer for each of the plan's parameters, which the driver only reads, and before it
        // returns. The arguments were checked against the plan, and memory is freed only once the stream has drained.
        check(&call.name, unsafe {
            sys::cuLaunchKernelEx(&config, call.function.0.cast(), pointers.as_mut_ptr(), ptr::null_mut())
        })
    }
}

fn config(shape: Shape, stream: &Stream, attributes: &mut [sys::CUlaunchAttribute]) -> sys::CUlaunchConfig {
    sys::CUlaunchConfig {
        gridDimX: shape.blocks,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: shape.threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: shape.shared_bytes,
        hStream: stream.raw().0.cast(),
        attrs: if attributes.is_empty() { ptr::null_mut() } else { attributes.as_mut_ptr() },
        numAttrs: attributes.len() as u32,
    }
}

fn attribute(id: AttributeId) -> sys::CUlaunchAttribute {
    sys::CUlaunchAttribute { id, pad: [0; _], value: sys::CUlaunchAttributeValue { pad: [0; _] } }
}
