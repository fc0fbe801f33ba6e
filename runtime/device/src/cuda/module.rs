//! Loads a binary, and turns its plan and arguments into calls that are ready to start.

use super::context::{Context, Handle, Stream, check};
use super::tensor_map::{self, Parameter};
use super::{Allocation, link};
use crate::Error;
use crate::arguments::Arguments;
use crate::error::Result;
use cudarc::driver::sys::{self, CUlaunchAttributeID as AttributeId};
use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Arc;
use tilewright_passes::{GpuLaunch, Launch, Param, Plan};

pub struct Module {
    context: Arc<Context>,
    module: Handle<sys::CUmod_st>,
    functions: Vec<Function>,
}

struct Function {
    function: Handle<sys::CUfunc_st>,
    launch: GpuLaunch,
    /// The most blocks that a persistent grid should have.
    most_blocks: u32,
}

/// One launch, with its parameters encoded. It is valid while its module and tensors live.
pub struct Call {
    name: String,
    function: Handle<sys::CUfunc_st>,
    shape: Shape,
    dependent: bool,
    parameters: Vec<Parameter>,
    /// What the descriptors of empty tensors point at.
    _stand_ins: Vec<Allocation>,
}

#[derive(Clone, Copy)]
struct Shape {
    blocks: u32,
    threads: u32,
    shared_bytes: u32,
}

impl Shape {
    fn config(self, stream: &Stream, attributes: &mut [sys::CUlaunchAttribute]) -> sys::CUlaunchConfig {
        sys::CUlaunchConfig {
            gridDimX: self.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: self.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes,
            hStream: stream.raw(),
            attrs: if attributes.is_empty() { ptr::null_mut() } else { attributes.as_mut_ptr() },
            numAttrs: attributes.len() as u32,
        }
    }
}

fn attribute(id: AttributeId) -> sys::CUlaunchAttribute {
    sys::CUlaunchAttribute { id, pad: [0; _], value: sys::CUlaunchAttributeValue { pad: [0; _] } }
}

impl Module {
    /// `binary` is a cubin, or PTX for the driver to assemble.
    pub fn load(context: &Arc<Context>, binary: &[u8], plan: &Plan) -> Result<Module> {
        // PTX must end in a NUL, and a cubin is read in place as aligned words.
        let mut image = vec![0u64; binary.len() / 8 + 1];
        bytemuck::cast_slice_mut(&mut image)[..binary.len()].copy_from_slice(binary);
        // Assembling PTX takes long, so the stream is not held for it.
        context.make_current()?;
        let (module, _) = link::load(bytemuck::cast_slice(&image))?;
        let stream = context.stream()?;
        let functions = plan.launches.iter().map(|launch| match launch {
            Launch::Gpu(launch) => Function::find(&stream, module, launch),
            Launch::Cpu { .. } => Err(Error::Input(format!("kernel `{}` was compiled for the CPU", plan.kernel))),
        });
        let functions = functions.collect::<Result<_>>();
        drop(stream);
        let mut module = Module { context: context.clone(), module: Handle(module), functions: Vec::new() };
        module.functions = functions?;
        Ok(module)
    }

    /// The calls that have work to do.
    pub fn bind(&self, plan: &Plan, arguments: &Arguments, processors: u32) -> Result<Vec<Call>> {
        let mut calls = Vec::new();
        for Function { function, launch, most_blocks } in &self.functions {
            if launch.grid.overflows(&arguments.scalars) {
                return Err(Error::too_many_tiles(&plan.kernel));
            }
            let blocks = launch.grid.blocks(&arguments.scalars, processors).min(*most_blocks);
            if blocks > 0 {
                let mut stand_ins = Vec::new();
                let parameters = launch.params.iter().map(|param| self.encode(plan, param, arguments, &mut stand_ins));
                calls.push(Call {
                    name: format!("the launch of `{}`", launch.entry),
                    function: *function,
                    shape: Shape { blocks, threads: launch.threads, shared_bytes: launch.shared_bytes },
                    dependent: launch.dependent,
                    parameters: parameters.collect::<Result<_>>()?,
                    _stand_ins: stand_ins,
                });
            }
        }
        Ok(calls)
    }

    fn encode(
        &self,
        plan: &Plan,
        param: &Param,
        arguments: &Arguments,
        stand_ins: &mut Vec<Allocation>,
    ) -> Result<Parameter> {
        let tensor = |tensor: tilewright_ir::Tensor| &arguments.tensors[tensor.as_u32() as usize];
        match param {
            Param::Pointer(id) => Ok(Parameter::new(&(tensor(*id).buffer().address() as u64).to_le_bytes())),
            Param::Arg(arg) => Ok(Parameter::new(&arguments.scalars[arg.as_u32() as usize].bits.to_le_bytes())),
            Param::Blocks => Err(Error::Input("no CUDA kernel takes its grid as a parameter".into())),
            Param::Queue => Ok(Parameter::new(&self.context.queue.to_le_bytes())),
            Param::Map(map) => {
                let tensor = tensor(map.tensor);
                let (mut shape, mut address) = (tensor.shape().to_vec(), tensor.buffer().address() as u64);
                // A descriptor cannot be empty. One zero of its own reads as an empty tensor does, and takes writes.
                if tensor.buffer().is_empty() {
                    let stand_in = Allocation::new(&self.context, 256)?;
                    (shape, address) = (vec![1; shape.len()], stand_in.address());
                    stand_ins.push(stand_in);
                }
                self.context.make_current()?;
                tensor_map::encode(map, tensor.elem(), &shape, address).map_err(|error| {
                    let name = &plan.tensors[map.tensor.as_u32() as usize].name;
                    Error::Failed(format!("kernel `{}`, tensor `{name}`: {error}", plan.kernel))
                })
            }
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: every launch holds its module, and no work is left in the stream.
        self.context.retire(|| unsafe { sys::cuModuleUnload(self.module.0) });
    }
}

impl Function {
    fn find(stream: &Stream, module: sys::CUmodule, launch: &GpuLaunch) -> Result<Function> {
        let GpuLaunch { entry, grid, threads, shared_bytes, .. } = launch;
        let name = CString::new(entry.as_str()).map_err(|_| Error::Failed(format!("bad entry name {entry:?}")))?;
        let mut function = ptr::null_mut();
        // SAFETY: the context is current, the module is loaded, and the pointers are to live locals.
        unsafe {
            check(&format!("finding `{entry}`"), sys::cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            let status = sys::cuFuncSetAttribute(function, limit, shared_bytes.cast_signed());
            check(&format!("giving `{entry}` {shared_bytes} bytes of shared memory"), status)?;
        }
        let mut most_blocks = i32::MAX.cast_unsigned() / grid.cluster * grid.cluster;
        // A cluster lies within one group of multiprocessors, and groups differ in size, so fewer may fit than the
        // count of multiprocessors suggests. One that had to wait for the others to end would double the time.
        if grid.persistent && grid.cluster > 1 {
            let mut size = [attribute(AttributeId::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)];
            (size[0].value.clusterDim.x, size[0].value.clusterDim.y, size[0].value.clusterDim.z) = (grid.cluster, 1, 1);
            let shape = Shape { blocks: grid.cluster, threads: *threads, shared_bytes: *shared_bytes };
            let (config, mut clusters) = (shape.config(stream, &mut size), 0);
            // SAFETY: the function is loaded, and `config` points at `size`, which is live.
            let status = unsafe { sys::cuOccupancyMaxActiveClusters(&mut clusters, function, &config) };
            check("cuOccupancyMaxActiveClusters", status)?;
            most_blocks = clusters.max(1).cast_unsigned() * grid.cluster;
        }
        Ok(Function { function: Handle(function), launch: launch.clone(), most_blocks })
    }
}

impl Call {
    /// The size of a cluster is part of the kernel, so a launch need not give it.
    pub fn start(&self, stream: &Stream) -> Result<()> {
        let mut overlap = [attribute(AttributeId::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)];
        overlap[0].value.programmaticStreamSerializationAllowed = 1;
        let config = self.shape.config(stream, &mut overlap[..self.dependent.into()]);
        let mut pointers: Vec<*mut c_void> =
            self.parameters.iter().map(|p| ptr::from_ref(p).cast_mut().cast()).collect();
        // SAFETY: there is a pointer for each of the plan's parameters, which the driver only reads, and before it
        // returns. The arguments were checked against the plan, and memory is freed only once the stream has drained.
        check(&self.name, unsafe {
            sys::cuLaunchKernelEx(&config, self.function.0, pointers.as_mut_ptr(), ptr::null_mut())
        })
    }
}
