//! The driver as an assembler, for machines with no `ptxas`.
//!
//! Only the driver's linker gives a cubin back, and it compiles relocatable code, in which `setmaxnreg` is ignored.
//! A kernel that uses it is compiled whole, by loading it: that gives the log to audit, but the binary stays PTX,
//! and later loads rely on the driver's own cache.

use super::{Gpu, check};
use crate::Error;
use crate::error::Result;
use crate::gpu::{as_guest, text};
use cudarc::driver::sys::{self, CUfunction_attribute as Attribute, CUjit_option as Setting};
use std::ffi::{CStr, CString, c_void};
use std::ptr;
use std::sync::Arc;
use std::time::SystemTime;
use tilewright_codegen::{Assembled, Assembler, Release};

const LOG_BYTES: usize = 64 << 10;

/// The installed `ptxas`, if the driver can load its cubins and it knows the card; otherwise the driver. Also returns
/// the assembler's CUDA release, as `13.0`, which is no older than `oldest`.
pub fn assembler(gpu: &Arc<Gpu>, oldest: Release) -> Result<(Assembler, String)> {
    let found = Assembler::find_ptxas(oldest).map_err(|error| Error::Input(error.to_string()))?;
    if let Some(ptxas @ Assembler::Ptxas { version, .. }) = &found
        && let Some(ptxas_release) = Release::parse(version)
        && suits(ptxas_release, gpu.release(), gpu.capability)
    {
        return Ok((ptxas.clone(), ptxas_release.to_string()));
    }
    if gpu.release() < oldest {
        return Err(Error::Input(format!(
            "the NVIDIA driver is for CUDA {}, which cannot assemble this GPU's kernels: install a driver for CUDA \
             {oldest} or newer, or put on PATH a ptxas of CUDA {}, from {oldest} on",
            gpu.release(),
            oldest.major
        )));
    }
    let owner = gpu.clone();
    let link = Arc::new(move |ptx: &str, arch: &str| {
        as_guest(&*owner, || assemble(ptx, arch)).flatten().map_err(|error| error.to_string())
    });
    Ok((Assembler::Driver { version: gpu.driver(), link }, gpu.release().to_string()))
}

/// Whether this `ptxas` can be used. CUDA 12.0 knows every card up to Hopper; a later card is only sure to be known
/// from the driver's release on.
fn suits(ptxas: Release, driver: Release, capability: u32) -> bool {
    (capability <= 90 || ptxas >= driver) && ptxas.major <= driver.major
}

/// The `CUjit_target` of `sm_89` or `sm_90a`: the compute capability, plus a base for an architecture-specific one.
fn jit_target(arch: &str) -> Option<usize> {
    let capability = arch.strip_prefix("sm_")?;
    let (capability, base) = capability.strip_suffix('a').map_or((capability, 0), |capability| (capability, 0x10000));
    Some(base + capability.parse::<usize>().ok()?)
}

/// The context must be current.
fn assemble(ptx: &str, arch: &str) -> Result<Assembled> {
    let target = jit_target(arch).ok_or_else(|| Error::Failed(format!("the driver cannot assemble for `{arch}`")))?;
    let once = |ptx: &str| {
        let source = CString::new(ptx).map_err(|_| Error::Failed("the PTX holds a NUL".into()))?;
        let linked = if ptx.contains("setmaxnreg") { None } else { link(&source, target).ok() };
        linked.filter(|linked| linked.log.contains(" registers")).map_or_else(|| compile_whole(&source), Ok)
    };
    let mut assembled = once(ptx)?;
    // The driver logs nothing for a kernel that is in its cache, so append a unique comment and assemble again.
    if !assembled.log.contains("spill") {
        assembled.log = once(&format!("{ptx}\n// {:?}\n", SystemTime::now()))?.log;
    }
    Ok(assembled)
}

/// Calls `compile` with options that ask for a verbose log, and gives that log. An error gets the error log.
fn with_logs<T>(compile: impl FnOnce(&mut [Setting], &mut [*mut c_void]) -> Result<T>) -> Result<(T, String)> {
    let (mut info, mut errors) = (vec![0u8; LOG_BYTES], vec![0u8; LOG_BYTES]);
    // A number is passed in the place of a pointer.
    let (mut settings, mut values): (Vec<_>, Vec<*mut c_void>) = [
        (Setting::CU_JIT_INFO_LOG_BUFFER, info.as_mut_ptr().cast()),
        (Setting::CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES, ptr::without_provenance_mut(LOG_BYTES)),
        (Setting::CU_JIT_ERROR_LOG_BUFFER, errors.as_mut_ptr().cast()),
        (Setting::CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, ptr::without_provenance_mut(LOG_BYTES)),
        (Setting::CU_JIT_GENERATE_LINE_INFO, ptr::without_provenance_mut(1)),
        (Setting::CU_JIT_LOG_VERBOSE, ptr::without_provenance_mut(1)),
    ]
    .into_iter()
    .unzip();
    match compile(&mut settings, &mut values) {
        Ok(value) => Ok((value, text(&info))),
        Err(error) => Err(Error::Failed(format!("{error}\n{}", text(&errors)).trim_end().to_owned())),
    }
}

/// Loads a cubin, or PTX that ends in a NUL. The context must be current.
pub fn load(image: &[u8]) -> Result<(sys::CUmodule, String)> {
    with_logs(|settings, values| {
        let (mut module, count) = (ptr::null_mut(), settings.len() as u32);
        // SAFETY: the image is whole, and the two arrays have `count` entries.
        let status = unsafe {
            sys::cuModuleLoadDataEx(
                &mut module,
                image.as_ptr().cast(),
                count,
                settings.as_mut_ptr(),
                values.as_mut_ptr(),
            )
        };
        check("cuModuleLoadDataEx", status).map(|()| module)
    })
}

fn link(ptx: &CStr, target: usize) -> Result<Assembled> {
    let (cubin, log) = with_logs(|settings, values| {
        let mut settings = [&*settings, &[Setting::CU_JIT_TARGET]].concat();
        let mut values = [&*values, &[ptr::without_provenance_mut(target)]].concat();
        let (mut state, mut cubin, mut size) = (ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: the arrays have one length, and they and the logs outlive the linker, which is destroyed once. The
        // driver only reads the text. The cubin belongs to the linker, and is copied first.
        unsafe {
            let created =
                sys::cuLinkCreate_v2(settings.len() as u32, settings.as_mut_ptr(), values.as_mut_ptr(), &mut state);
            check("cuLinkCreate", created)?;
            let (kind, data, name) = (sys::CUjitInputType::CU_JIT_INPUT_PTX, ptx.to_bytes_with_nul(), c"kernel.ptx");
            let (start, len) = (data.as_ptr().cast_mut().cast(), data.len());
            let added =
                sys::cuLinkAddData_v2(state, kind, start, len, name.as_ptr(), 0, ptr::null_mut(), ptr::null_mut());
            let linked = check("cuLinkAddData", added)
                .and_then(|()| check("cuLinkComplete", sys::cuLinkComplete(state, &mut cubin, &mut size)))
                .map(|()| std::slice::from_raw_parts(cubin.cast::<u8>(), size).to_vec());
            sys::cuLinkDestroy(state);
            linked
        }
    })?;
    Ok(Assembled { cubin, log })
}

fn compile_whole(ptx: &CStr) -> Result<Assembled> {
    let (module, log) = load(ptx.to_bytes_with_nul())?;
    let log = if log.contains(" registers") {
        Ok(log)
    } else {
        usage(module, &ptx.to_string_lossy()).map(|usage| log + &usage)
    };
    // SAFETY: the module was loaded just now, and never ran.
    unsafe { sys::cuModuleUnload(module) };
    Ok(Assembled { cubin: ptx.to_bytes().to_vec(), log: log? })
}

/// A loaded kernel's registers and stack, in the format of the assembler's log.
fn usage(module: sys::CUmodule, ptx: &str) -> Result<String> {
    let name = ptx.split_once(".entry").and_then(|(_, rest)| rest.split('(').next()).unwrap_or_default();
    let name = CString::new(name.trim()).unwrap_or_default();
    let (mut function, mut registers, mut local) = (ptr::null_mut(), 0, 0);
    // SAFETY: the module is loaded, and the pointers are to live locals.
    unsafe {
        check("cuModuleGetFunction", sys::cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
        let get = |value, attribute| check("cuFuncGetAttribute", sys::cuFuncGetAttribute(value, attribute, function));
        get(&raw mut registers, Attribute::CU_FUNC_ATTRIBUTE_NUM_REGS)?;
        get(&raw mut local, Attribute::CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)?;
    }
    Ok(format!("\nUsed {registers} registers, {local} bytes stack frame\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_processor_has_the_number_of_the_drivers_header() {
        assert_eq!(jit_target("sm_90a"), Some(sys::CUjit_target::CU_TARGET_COMPUTE_90A as usize));
        assert_eq!(jit_target("sm_90"), Some(sys::CUjit_target::CU_TARGET_COMPUTE_90 as usize));
        assert_eq!(jit_target("gfx942"), None);
    }

    #[test]
    fn ptxas_is_passed_over_where_the_card_or_the_driver_may_not_suit_it() {
        let suits = |ptxas, driver, capability| {
            suits(Release::parse(ptxas).unwrap(), Release::parse(driver).unwrap(), capability)
        };
        assert!(suits("12.4.131", "13.0", 90) && suits("12.9.41", "12.4", 80) && suits("13.0.88", "13.0", 120));
        assert!(!suits("13.0.88", "12.8", 90) && !suits("12.4.131", "12.8", 120));
    }
}
