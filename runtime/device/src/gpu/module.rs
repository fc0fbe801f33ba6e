//! Loads a binary, and turns its plan and arguments into calls that are ready to start.

use super::context::Scratch;
use super::overlap::Footprint;
use super::{Allocation, Context, Handle};
use crate::arguments::Arguments;
use crate::error::Result;
use crate::{Error, Tensor};
use std::collections::hash_map::{Entry, HashMap};
use std::ffi::CString;
use std::sync::{Arc, Mutex, PoisonError};
use tilewright_passes::{GpuLaunch, Launch, LaunchPlan, Param};

pub struct Module {
    context: Arc<Context>,
    module: Handle,
    functions: Vec<Function>,
    /// What the descriptors of empty tensors point at.
    stand_ins: Mutex<HashMap<tilewright_ir::Tensor, Allocation>>,
    /// A driver may read the binary again while it is loaded.
    _image: Vec<u64>,
}

struct Function {
    function: Handle,
    launch: GpuLaunch,
    /// The most blocks that a persistent grid should have.
    most_blocks: u32,
}

/// One launch, with its parameters encoded. It is valid while its module and tensors live.
pub struct Call {
    /// Names the launch in error messages.
    pub name: String,
    pub function: Handle,
    pub shape: Shape,
    pub dependent: bool,
    pub parameters: Vec<Parameter>,
    /// The index of the parameter that points to the counters, and that of the workspace with its bytes. They point to those of the
    /// context's own stream.
    pub counters: Option<usize>,
    pub workspace: Option<(usize, usize)>,
    /// Each parameter that has the address of a tensor that is not empty, with that tensor, and whether it is a tensor map.
    pub tensors: Vec<(usize, usize, bool)>,
    /// For a kernel that can overlap its neighbours.
    pub footprint: Option<Arc<Footprint>>,
}

impl Call {
    /// A copy that is valid as long as `self` is.
    pub fn duplicate(&self) -> Call {
        let (name, parameters, tensors) = (self.name.clone(), self.parameters.clone(), self.tensors.clone());
        Call { name, parameters, tensors, footprint: self.footprint.clone(), ..*self }
    }
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
}

/// One kernel parameter, in storage with the size and alignment of the largest kind: a CUDA 13 tensor map.
#[derive(Clone)]
#[repr(C, align(128))]
pub struct Parameter {
    room: [u8; 128],
    len: usize,
}

impl Parameter {
    pub fn new(bytes: &[u8]) -> Parameter {
        let mut room = [0; _];
        room[..bytes.len()].copy_from_slice(bytes);
        Parameter { room, len: bytes.len() }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.room[..self.len]
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.room[..self.len]
    }
}

impl Module {
    pub fn load(context: &Arc<Context>, binary: &[u8], plan: &LaunchPlan) -> Result<Module> {
        // PTX must end in a NUL, and an ELF file is read in place as aligned words.
        let mut image = vec![0u64; binary.len() / 8 + 1];
        bytemuck::cast_slice_mut(&mut image)[..binary.len()].copy_from_slice(binary);
        // Assembling PTX takes long, so the stream is not held for it.
        context.driver.make_current()?;
        let handle = context.driver.load(bytemuck::cast_slice(&image))?;
        let (context, stand_ins) = (context.clone(), Mutex::default());
        let mut module = Module { context, module: handle, functions: Vec::new(), stand_ins, _image: image };
        for launch in &plan.launches {
            let Launch::Gpu(launch) = launch else {
                return Err(Error::Input(format!("kernel `{}` was compiled for the CPU", plan.kernel)));
            };
            module.functions.push(module.find(launch)?);
        }
        Ok(module)
    }

    fn find(&self, launch: &GpuLaunch) -> Result<Function> {
        let failed = |why: String| Error::Failed(format!("cannot find the entry {:?}: {why}", launch.entry));
        let name = CString::new(launch.entry.as_str()).map_err(|error| failed(error.to_string()))?;
        let (stream, mut function) = (self.context.stream()?, Handle::NULL);
        // SAFETY: the GPU is current, the module is loaded, and the pointers are to live locals.
        let found = unsafe { self.context.api.find(&mut function, self.module, name.as_ptr()) };
        found.map_err(|error| failed(error.to_string()))?;
        let most_blocks = self.context.driver.prepare(&stream, function, launch)?;
        Ok(Function { function, launch: launch.clone(), most_blocks })
    }

    /// Encodes the module's launches for these arguments, and leaves out any with an empty grid.
    pub fn bind(&self, plan: &LaunchPlan, arguments: &Arguments, processors: u32) -> Result<Vec<Call>> {
        let mut calls = Vec::new();
        for Function { function, launch, most_blocks } in &self.functions {
            if launch.grid.overflows(&arguments.scalars) {
                return Err(Error::too_many_tiles(&plan.kernel));
            }
            let blocks = launch.grid.blocks(&arguments.scalars, processors).min(*most_blocks);
            if blocks > 0 {
                let parameters = launch.params.iter().map(|param| self.encode(plan, launch, param, arguments, blocks));
                let tensors = launch.params.iter().enumerate().filter_map(|(place, param)| {
                    let (tensor, is_map) = match param {
                        Param::Pointer(tensor) => (tensor.as_u32() as usize, false),
                        Param::Map(map) => (map.tensor.as_u32() as usize, true),
                        _ => return None,
                    };
                    (!arguments.tensors[tensor].buffer().is_empty()).then_some((place, tensor, is_map))
                });
                calls.push(Call {
                    tensors: tensors.collect(),
                    footprint: footprint(plan, launch, arguments).map(Arc::new),
                    name: format!("the launch of `{}`", launch.entry),
                    function: *function,
                    shape: Shape { blocks, threads: launch.threads, shared_bytes: launch.shared_bytes },
                    dependent: launch.dependent,
                    parameters: parameters.collect::<Result<_>>()?,
                    counters: launch.params.iter().position(|param| *param == Param::Queue),
                    workspace: (0..)
                        .zip(&launch.params)
                        .find_map(|(place, it)| Some((place, workspace_bytes(launch, it, arguments)?))),
                });
            }
        }
        Ok(calls)
    }

    fn encode(
        &self,
        plan: &LaunchPlan,
        launch: &GpuLaunch,
        param: &Param,
        arguments: &Arguments,
        blocks: u32,
    ) -> Result<Parameter> {
        let tensor = |tensor: tilewright_ir::Tensor| &arguments.tensors[tensor.as_u32() as usize];
        match param {
            Param::Pointer(id) => Ok(Parameter::new(&(tensor(*id).buffer().address() as u64).to_le_bytes())),
            Param::Arg(arg) => {
                let scalar = arguments.scalars[arg.as_u32() as usize];
                Ok(Parameter::new(&scalar.bits.to_le_bytes()[..scalar.elem.bytes() as usize]))
            }
            Param::Overlap(overlap) => Ok(Parameter::new(&overlap.unknown().to_le_bytes())),
            Param::Blocks => Ok(Parameter::new(&blocks.to_le_bytes())),
            Param::Queue | Param::Workspace(_) => {
                let scratch = workspace_bytes(launch, param, arguments)
                    .map_or(Scratch::Counters { capture: None }, Scratch::workspace);
                let stream = self.context.stream()?;
                // SAFETY: holding the stream has made the GPU current.
                Ok(Parameter::new(&unsafe { self.context.scratch_of(stream.raw(), scratch) }?.to_le_bytes()))
            }
            Param::Map(map) => {
                let tensor = tensor(map.tensor);
                let mut axes: Vec<_> = tensor.shape().iter().copied().zip(tensor.strides()).collect();
                let (mut address, map) = (tensor.buffer().address() as u64, &map.cut_to(tensor.shape()));
                if tensor.buffer().is_empty() {
                    (axes, address) = (vec![(1, 1); axes.len()], self.stand_in(map.tensor)?);
                }
                self.context.driver.make_current()?;
                self.context.driver.tensor_map(map, tensor.elem(), &axes, address).map_err(|error| {
                    let name = &plan.tensors[map.tensor.as_u32() as usize].name;
                    Error::Failed(format!("kernel `{}`, tensor `{name}`: {error}", plan.kernel))
                })
            }
        }
    }

    /// A tensor map cannot describe an empty tensor. So each gets its own single zero element, which reads as an empty
    /// tensor does and absorbs writes.
    fn stand_in(&self, tensor: tilewright_ir::Tensor) -> Result<u64> {
        match self.stand_ins.lock().unwrap_or_else(PoisonError::into_inner).entry(tensor) {
            Entry::Occupied(known) => Ok(known.get().address()),
            Entry::Vacant(place) => {
                let zero = Allocation::new(&self.context, 256)?;
                // It may be read on another stream than the one that cleared it.
                self.context.stream()?.synchronize()?;
                Ok(place.insert(zero).address())
            }
        }
    }
}

fn footprint(plan: &LaunchPlan, launch: &GpuLaunch, arguments: &Arguments) -> Option<Footprint> {
    let range = |tensor: &Tensor| tensor.buffer().address()..tensor.buffer().address() + tensor.buffer().len();
    launch.params.iter().enumerate().find_map(|(parameter, param)| {
        let Param::Overlap(overlap) = param else { return None };
        let written = plan.tensors.iter().zip(&arguments.tensors).filter(|(data, _)| data.mutable);
        Some(Footprint {
            parameter,
            watched: overlap.watched.iter().map(|it| range(&arguments.tensors[it.as_u32() as usize])).collect(),
            written: written.map(|(_, tensor)| range(tensor)).collect(),
            has_peers: arguments.has_peers(),
            is_early: overlap.is_early,
        })
    })
}

fn workspace_bytes(launch: &GpuLaunch, param: &Param, arguments: &Arguments) -> Option<usize> {
    let Param::Workspace(workspace) = param else { return None };
    Some(workspace.bytes(&launch.grid, &arguments.scalars) as usize)
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: every launch holds its module, and no work is left in the stream.
        self.context.retire(|api| unsafe { api.unload(self.module) });
    }
}
