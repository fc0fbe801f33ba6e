//! From an MLIR module to optimised LLVM IR, assembly or an object file.

use crate::Error;
use crate::amdgpu::SGPR_SPILL_VGPRS;
use crate::mlir::Builder;
use inkwell::OptimizationLevel;
use inkwell::attributes::{Attribute, AttributeLoc};
use inkwell::context::Context;
use inkwell::llvm_sys::core::{LLVMGetCalledValue, LLVMGetInlineAsmHasSideEffects, LLVMIsAInlineAsm};
use inkwell::module::Module;
use inkwell::passes::PassBuilderOptions;
use inkwell::targets::{CodeModel, FileType, InitializationConfig, RelocMode, Target, TargetMachine, TargetTriple};
use inkwell::values::{AsValueRef, CallSiteValue};
use std::ffi::{CStr, CString};
use std::sync::Once;

pub fn initialize() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        Target::initialize_x86(&InitializationConfig::default());
        Target::initialize_nvptx(&InitializationConfig::default());
        Target::initialize_amd_gpu(&InitializationConfig::default());
        // These have no other interface. The first makes pointers to shared memory 32 bits wide, the second keeps
        // MFMA accumulators in VGPRs rather than AGPRs, and the third keeps spilled SGPRs out of scratch memory.
        let spills =
            CString::new(format!("-amdgpu-num-vgprs-for-wwm-alloc={SGPR_SPILL_VGPRS}")).expect("it has no NUL");
        let options = [c"tilewright", c"-nvptx-short-ptr", c"-amdgpu-mfma-vgpr-form", &spills].map(CStr::as_ptr);
        // SAFETY: the strings outlive the call, and nothing uses LLVM before this returns.
        unsafe { inkwell::llvm_sys::support::LLVMParseCommandLineOptions(4, options.as_ptr(), c"".as_ptr()) };
    });
}

/// The version of the LLVM that is linked in, as `22.1.0`.
pub fn llvm_version() -> String {
    let (major, minor, patch) = inkwell::support::get_llvm_version();
    format!("{major}.{minor}.{patch}")
}

/// What to make of a module.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    /// Optimised LLVM IR, as text.
    Ir,
    Assembly,
    Object,
}

/// LLVM, set up for one processor.
pub struct Llvm {
    machine: TargetMachine,
    pipeline: &'static str,
}

fn internal(error: impl ToString) -> Error {
    Error::Internal(error.to_string())
}

/// Marks each inline assembly with side effects as `convergent`, for which MLIR has no attribute. Otherwise LLVM may copy a
/// barrier or an `mma.sync` into both arms of a divergent branch, where the two halves of a warp wait for each other for ever.
fn keep_assembly_convergent(module: &Module) {
    let kind = Attribute::get_named_enum_kind_id("convergent");
    let convergent = module.get_context().create_enum_attribute(kind, 0);
    let blocks = module.get_functions().flat_map(|function| function.get_basic_block_iter());
    let instructions = blocks.flat_map(|block| block.get_instructions());
    for call in instructions.filter_map(|instruction| CallSiteValue::try_from(instruction).ok()) {
        // SAFETY: `call` is a live call, and its callee is asked about side effects only if it is inline assembly.
        let has_side_effects = unsafe {
            let assembly = LLVMIsAInlineAsm(LLVMGetCalledValue(call.as_value_ref()));
            !assembly.is_null() && LLVMGetInlineAsmHasSideEffects(assembly) != 0
        };
        if has_side_effects {
            call.add_attribute(AttributeLoc::Function, convergent);
        }
    }
}

/// Marks the parameters as `noundef`. Otherwise strength reduction looks for a proof of that for each pair of addresses, which
/// takes seconds in a kernel with hundreds of loads.
fn define_parameters(module: &Module) {
    let defined = module.get_context().create_enum_attribute(Attribute::get_named_enum_kind_id("noundef"), 0);
    for function in module.get_functions().filter(|function| function.count_basic_blocks() > 0) {
        (0..function.count_params()).for_each(|place| function.add_attribute(AttributeLoc::Param(place), defined));
    }
}

impl Llvm {
    /// `pipeline` is in the syntax of `opt -passes`.
    pub fn new(triple: &str, processor: &str, features: &str, pipeline: &'static str) -> Result<Llvm, Error> {
        initialize();
        let triple = TargetTriple::create(triple);
        let (level, relocation, model) = (OptimizationLevel::Default, RelocMode::PIC, CodeModel::Default);
        let target = Target::from_triple(&triple).map_err(internal)?;
        let machine = target.create_target_machine(&triple, processor, features, level, relocation, model);
        Ok(Llvm { machine: machine.ok_or_else(|| internal(format!("LLVM has no `{processor}`")))?, pipeline })
    }

    /// An empty module for this processor.
    pub fn builder(&self) -> Builder {
        let triple = format!("{:?}", self.machine.get_triple().as_str());
        let layout = format!("{:?}", self.machine.get_target_data().get_data_layout().as_str());
        Builder::new(&[("llvm.target_triple", &triple), ("llvm.data_layout", &layout)])
    }

    pub fn compile(&self, builder: Builder, output: Output) -> Result<Vec<u8>, Error> {
        let context = Context::create();
        let translate = |module: &melior::ir::Module| {
            // SAFETY: both arguments are live. The result is null or a module of `context` that nothing else owns.
            unsafe {
                let raw = mlir_sys::mlirTranslateModuleToLLVMIR(module.as_operation().to_raw(), context.raw().cast());
                (!raw.is_null()).then(|| Module::new(raw.cast()))
            }
        };
        let module = builder.lower(translate).map_err(Error::Internal)?;
        keep_assembly_convergent(&module);
        define_parameters(&module);
        // Our back ends choose vector widths and unroll by themselves. On a GPU, vectorising would also pack the
        // accumulators, which matrix instructions need in separate registers.
        let options = PassBuilderOptions::create();
        options.set_loop_vectorization(false);
        options.set_loop_slp_vectorization(false);
        options.set_loop_interleaving(false);
        options.set_loop_unrolling(false);
        module.run_passes(self.pipeline, &self.machine, options).map_err(internal)?;
        let file = match output {
            Output::Ir => return Ok(module.to_string().into_bytes()),
            Output::Assembly => FileType::Assembly,
            Output::Object => FileType::Object,
        };
        let buffer = self.machine.write_to_memory_buffer(&module, file).map_err(internal)?;
        // SAFETY: the buffer is live. Its own `as_slice` would add a terminating zero.
        Ok(unsafe {
            use inkwell::llvm_sys::core::{LLVMGetBufferSize, LLVMGetBufferStart};
            let raw = buffer.as_mut_ptr();
            std::slice::from_raw_parts(LLVMGetBufferStart(raw).cast::<u8>(), LLVMGetBufferSize(raw)).to_vec()
        })
    }
}
