//! The targets that use software pipelining without warp specialisation: runs the suite in the scheduled interpreter,
//! and inspects the library's generated code.

use super::assembly::{assemble_programs, assembling};
use super::listing::{listing, llvm_tool};
use super::{conforms_with, op};
use crate::Options;
use crate::runner::in_parallel;
use std::collections::BTreeSet;
use tilewright_codegen::{BinaryKind, Stage};
use tilewright_device::Device;
use tilewright_jit::{Choice, Jit, KernelSpec, Report};
use tilewright_ops::{Elem, FusedNorm, Method, Reduction};
use tilewright_passes::{Card, Gpu, Target, Vendor};

const LAYER: &str = "experts=32 top_k=4 hidden=2048 intermediate=768";
const MIMO: &str = "experts=384 top_k=8 hidden=6144 intermediate=512 format=fp8_block";

/// Every kernel of the library, and every format.
const OPS: &[(&str, &[&str])] = &[
    ("gemm", &["m=4096 n=4096 k=4096"]),
    ("gemm", &["m=3 n=4096 k=4096 format=f16 bias=true"]),
    ("gemm", &["m=4096 n=7168 k=2048 format=fp8_block a_scale=true"]),
    ("gemm", &["m=16 n=4096 k=4096 format=mxfp8"]),
    ("gemm", &["m=16 n=4096 k=4096 format=nvfp4"]),
    ("gemm", &["m=16 n=4096 k=4096 format=int4 w_zero=true"]),
    ("gemm", &["m=4096 n=4096 k=4096 format=int8"]),
    ("gemm", &["m=4096 n=4096 k=4096 format=fp8_channel"]),
    ("moe", &["tokens=2048", LAYER]),
    ("moe", &["tokens=128", MIMO]),
    ("moe", &["tokens=128 format=int8", LAYER]),
    ("moe", &["tokens=1 experts=8 top_k=2 hidden=12288 intermediate=512 format=mxfp4"]),
    ("moe", &["tokens=128 format=mxfp4 activations=native", LAYER]),
    ("attention_prefill", &["tokens=4096 kv_heads=4 group=8 head_dim=128"]),
    ("attention_decode", &["tokens=8 kv_heads=4 group=8 head_dim=80 context=2048"]),
    ("attention_decode", &["tokens=1 kv_heads=4 group=4 head_dim=256 context=2048"]),
    ("attention_prefill", &["tokens=512 kv_heads=1 group=8 head_dim=64 bounds=3"]),
    ("attention_decode", &["tokens=64 kv_heads=4 group=8 head_dim=128 context=4096 kv_format=nvfp4"]),
    ("mla_decode", &["tokens=64 heads=16 head_dim=192 value_dim=128 context=4096"]),
    ("mla_prefill", &["tokens=4096 heads=16 head_dim=128 value_dim=64"]),
    ("head_gemm", &["m=4096 heads=128 n=512 k=128 kept=64"]),
    ("gated_norm", &["tokens=64 groups=32 group_size=128 gate=true weight=true"]),
    ("mask_logits", &["tokens=64 vocab=151936"]),
    ("soft_cap", &["tokens=1 vocab=262144"]),
    ("mla_rope", &["tokens=64 heads=128 gain=true kv_format=nvfp4"]),
    ("index_rope", &["tokens=64 heads=4 head_dim=128 rotary_dim=64"]),
    ("index_prefill", &["tokens=131072 heads=4 head_dim=128 top_k=16"]),
    ("index_decode", &["tokens=1 heads=4 head_dim=128 top_k=16 page=128 context=1048576"]),
    ("sparse_prefill", &["tokens=131072 kv_heads=4 group=16 head_dim=128 top_k=16"]),
    ("sparse_decode", &["tokens=8 kv_heads=4 group=16 head_dim=128 top_k=16 page=128 context=131072"]),
    ("gated_delta_prefill", &["tokens=16384 seqs=4 heads=32 key_heads=16 head_dim=128"]),
    ("gated_delta_decode", &["tokens=64 heads=32 key_heads=16 head_dim=128"]),
    ("gated_delta_decode", &["tokens=64 heads=32 key_heads=16 head_dim=128 runs=true"]),
    ("mamba2_prefill", &["tokens=16384 seqs=4 heads=64 groups=8 head_dim=64 state_dim=64"]),
    ("mamba2_decode", &["tokens=64 heads=64 groups=8 head_dim=64 state_dim=128"]),
    ("causal_conv_prefill", &["tokens=16384 seqs=4 channels=8192 width=4"]),
    ("causal_conv_decode", &["tokens=64 channels=6144 width=4 bias=true"]),
    ("route", &["tokens=64 experts=256 top_k=8 scoring=sigmoid bias=true groups=8 top_groups=4"]),
    ("router", &["tokens=1 experts=128 hidden=2048"]),
    ("router", &["tokens=512 experts=256 hidden=3072 weights=f32"]),
    ("router", &["tokens=512 experts=256 hidden=3072 format=f16"]),
    ("rms_norm", &["tokens=64 h=4096 branch=true scale=1 eps=1e-6"]),
    ("rope", &["tokens=64 heads=32 kv_heads=4 d=128 slots=4096 positions=4096"]),
    ("embedding", &["tokens=64 vocab=4096 h=1024 scale=1"]),
    ("gather_rows", &["tokens=64 picks=4 h=1024"]),
    ("sample", &["tokens=1 vocab=151936"]),
    ("argmax", &["tokens=1 vocab=151936"]),
    ("mean_squares", &["tokens=64 n=2048 queries=1536 keys=256"]),
    ("gather_pages", &["tokens=64"]),
    ("tap", &["tokens=64 h=4096 taps=5"]),
    ("markov", &["tokens=8 block=7 vocab=151936 rank=256"]),
    ("confidence", &["tokens=8 block=7 vocab=151936 rank=256 h=4096"]),
    ("verify", &["tokens=8 vocab=151936"]),
];

/// The widest heads and states. They must compile, but may spill.
const WIDE: [(&str, &str); 4] = [
    ("mamba2_prefill", "tokens=16384 seqs=4 heads=64 groups=8 head_dim=64 state_dim=128"),
    ("attention_prefill", "tokens=512 kv_heads=1 group=8 head_dim=576"),
    ("mla_decode", "tokens=64 heads=16 context=4096"),
    ("mla_prefill", "tokens=4096 heads=128"),
];

/// The instructions that a matrix kernel must have, given its type of inputs. A bar separates alternatives.
fn expected(target: &str, input: &str) -> Vec<&'static str> {
    let (matrix, copy) = match (target, input) {
        ("sm_100a", _) => ("tcgen05.mma|mma.sync", "cp.async"),
        ("sm_89" | "sm_120a" | "sm_121a", _) => ("mma.sync", "ldmatrix"),
        ("sm_80", "i8") => ("mma.sync.aligned.m16n8k32.row.col.s32", "ldmatrix"),
        ("gfx90a", "i8") => ("v_mfma_i32_16x16x16i8", "buffer_load_dwordx4"),
        ("gfx942", "i8") => ("v_mfma_i32_16x16x32_i8", "buffer_load_dwordx4"),
        ("gfx950", "i8") => ("v_mfma_i32_16x16x64_i8", "offen lds|offen nt"),
        ("gfx1250", "i8") => ("v_wmma_i32_16x16x64_iu8", "ds_load_b128"),
        (_, "i8") => ("v_wmma_i32_16x16x16_iu8", "ds_load_b128"),
        ("sm_80", _) => ("mma.sync.aligned.m16n8k16", "ldmatrix"),
        ("gfx942", "e4m3") => ("v_mfma_f32_16x16x32_fp8_fp8", "buffer_load_dwordx4"),
        ("gfx90a" | "gfx942", _) => ("v_mfma_f32_16x16x16|v_mfma_f32_32x32x8", "buffer_load_dwordx4"),
        ("gfx950", "e4m3") => ("v_mfma_f32_16x16x128_f8f6f4", "offen lds|offen nt"),
        ("gfx950", "u8") => ("v_mfma_scale_f32_16x16x128_f8f6f4", "offen lds|offen nt"),
        ("gfx950", _) => ("v_mfma_f32_16x16x32|v_mfma_f32_32x32x16", "ds_read_b128|offen nt"),
        ("gfx1250", "u8") => ("v_wmma_scale_f32_16x16x128_f8f6f4", "ds_load_b128"),
        ("gfx1201", "e4m3") => ("v_wmma_f32_16x16x16_fp8_fp8", "buffer_load_b128"),
        ("gfx1100" | "gfx1150" | "gfx1151" | "gfx1201", _) => ("v_wmma_f32_16x16x16", "ds_load_b128"),
        (_, "e4m3") => ("v_wmma_f32_16x16x32_bf16", "ds_load_b128"),
        _ => ("v_wmma_f32_16x16x32", "ds_load_b128"),
    };
    vec![matrix, copy]
}

/// Assembles with `llvm-mc`, because LLVM can emit an instruction that its own assembler rejects for the chip.
fn assemble(text: &str, gpu: &Gpu) -> Result<(), String> {
    let flags = ["-triple=amdgcn-amd-amdhsa", "-filetype=null", &format!("-mcpu={}", gpu.processor)];
    llvm_tool("llvm-mc", &flags, text.as_bytes()).map(drop)
}

fn audit(jit: &Jit, kernel: &KernelSpec, report: &Report) -> Result<(), String> {
    let target = &jit.hardware().target;
    let (gpu, built) = (target.gpu().unwrap(), jit.build(kernel, &report.schedule).unwrap());
    let compiled = built.compiled().unwrap();
    let resources = compiled.resources.ok_or("it was not assembled")?;
    if resources.loss().is_some() || resources.stack_bytes > resources.spill_bytes.next_multiple_of(8) {
        return Err(format!("it uses local memory, or is serialised: {resources:?}"));
    }
    // Not the disassembly, in which an instruction that was encoded wrongly can read as another.
    let text = jit.emit(kernel, &report.schedule, Stage::Asm).unwrap();
    if gpu.vendor == Vendor::Amd {
        assemble(&text, gpu)?;
        let figure =
            |key| text.split_once(key).and_then(|(_, rest)| rest.split_whitespace().next()?.parse::<u32>().ok());
        let is_linked = compiled.kind == BinaryKind::Hsaco && compiled.binary[16] == 3;
        if !is_linked || figure(".private_segment_fixed_size:") != Some(0) || figure(".vgpr_spill_count:") != Some(0) {
            return Err("it is not linked, or it spills".into());
        }
        figure(".group_segment_fixed_size:").filter(|&bytes| bytes <= gpu.shared_bytes).ok_or("it has too much LDS")?;
    }
    let input = kernel.bindings.types.get("Input").map_or("", |elem| elem.name());
    if !report.quirks.is_empty() && text.contains("fp8_fp8") {
        return Err("it has an FP8 matrix instruction in spite of its quirks".into());
    }
    if text.contains("s_set_vgpr_msb") {
        return Err("it switches banks of registers".into());
    }
    if text.contains("v_fma_mixlo_bf16") {
        return Err("it has an instruction for which LLVM may misread an f16 operand".into());
    }
    let has_dot = report.schedule.params.contains_key("BN");
    let mut wanted = if has_dot { expected(target.name, input) } else { vec![] };
    // Unless its weights are bf16, the router computes both operands in registers.
    if kernel.name == "router_tiles" && kernel.bindings.types.get("W") != Some(&Elem::Bf16) {
        wanted.truncate(1);
    }
    // All of its operands are gathered along a `dyn` axis, which takes full pointers.
    if kernel.name == "sparse_by_block" && ["gfx90a", "gfx942"].contains(&target.name) {
        wanted[1] = "global_load_dwordx4";
    }
    wanted
        .iter()
        .find(|names| !names.split('|').any(|name| text.contains(name)))
        .map_or(Ok(()), |name| Err(format!("it has no {name}")))
}

/// Gives the names of each op's kernels.
fn audit_ops(jit: &Jit, ops: &[(&str, &[&str])]) -> Vec<Vec<String>> {
    in_parallel(ops, |(name, settings)| {
        let op = op(name, &settings.join(" "));
        let reports = op.compile(jit, &Choice::Model).unwrap_or_else(|error| panic!("{op:?}: {error}")).reports();
        for (kernel, report) in op.work(jit).kernels.iter().zip(&reports) {
            audit(jit, kernel, report)
                .unwrap_or_else(|why| panic!("{op:?}, {} {}: {why}", kernel.name, report.schedule));
        }
        reports.into_iter().map(|report| report.name).collect::<Vec<_>>()
    })
}

fn the_library_compiles(name: &str) {
    let jit = assembling(Target::gpu_named(name).unwrap());
    let audited = audit_ops(&jit, OPS);
    for (name, settings) in WIDE {
        op(name, settings).compile(&jit, &Choice::Model).unwrap_or_else(|error| panic!("{name} {settings}: {error}"));
    }
    let files = tilewright_dsl::library::names().filter_map(tilewright_dsl::library::module);
    let all: BTreeSet<_> = files.flat_map(|file| file.kernels()).map(|kernel| kernel.name.clone()).collect();
    // It is no op, and has a test of its own.
    assert_eq!(BTreeSet::from_iter(audited.concat().into_iter().chain(["all_reduce".into()])), all);
}

/// The interpreter cannot see whether a signal and a wait reach as far as another GPU.
#[test]
fn the_all_reduce_assembles_for_every_gpu_with_flags_at_system_scope() {
    let norm = FusedNorm {
        weight: Elem::Bf16,
        normalize: true,
        has_branch: true,
        has_residual_scale: false,
        scale: 1.0,
        eps: 1e-6,
    };
    in_parallel(&Vec::from_iter(Target::NAMES.iter().filter_map(|name| Target::gpu_named(name))), |target| {
        let wanted: &[&str] = match target.name {
            "gfx942" | "gfx950" => &["buffer_wbl2 sc0 sc1", "buffer_inv sc0 sc1", "s_memrealtime"],
            "gfx90a" => &["buffer_wbl2", "buffer_invl2", "s_memrealtime"],
            "gfx1100" | "gfx1150" | "gfx1151" => &["buffer_gl1_inv", "MSG_RTN_GET_REALTIME"],
            "gfx1201" | "gfx1250" => {
                &["global_wb scope:SCOPE_SYS", "global_inv scope:SCOPE_SYS", "MSG_RTN_GET_REALTIME"]
            }
            _ => &["st.release.sys", "ld.acquire.sys", "%globaltimer"],
        };
        let jit = assembling(target.clone());
        for (method, ranks, width) in
            [(Method::OneShot, 8, 4096), (Method::TwoShot, 8, 7168), (Method::Int8, 4, 6144), (Method::Int4, 2, 2048)]
        {
            let reduction = Reduction { method, elem: Elem::Bf16, most_rows: 256, width, norm: Some(norm) };
            let op = reduction.op(ranks, 128).unwrap();
            let (kernel, report) =
                (&op.work(&jit).kernels[0], op.compile(&jit, &reduction.choice(&jit)).unwrap().reports().remove(0));
            audit(&jit, kernel, &report).unwrap_or_else(|why| panic!("{method:?} on {}: {why}", target.name));
            let text = listing(&jit, kernel, &report.schedule);
            assert_eq!(wanted.iter().find(|&name| !text.contains(name)), None, "{}", target.name);
        }
    });
}

macro_rules! for_targets {
    ($($name:ident),*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn conforms_in_the_scheduled_interpreter() {
                let device = Device::simulator(Target::gpu_named(stringify!($name)).unwrap(), 4, 0);
                conforms_with(&device, &Options { small: true, ..Options::default() });
            }

            #[test]
            fn takes_the_whole_library() {
                the_library_compiles(stringify!($name));
            }
        }
    )*};
}

for_targets!(sm_80, gfx942, gfx950, gfx1151, gfx1201, gfx1250);

/// Its plans are of gfx942's kind, so the suite is not interpreted again.
#[test]
fn gfx90a_takes_the_whole_library() {
    the_library_compiles("gfx90a");
}

#[test]
fn blackwell_takes_the_whole_library() {
    ["sm_100a", "sm_120a"].into_iter().for_each(the_library_compiles);
}

/// Each has the plans of a target above, so the matrix products in every format stand for the library.
#[test]
fn the_other_chips_take_the_gemms() {
    let gemms: Vec<_> = OPS.iter().copied().filter(|(name, _)| *name == "gemm").collect();
    for name in ["sm_89", "sm_121a", "gfx1100", "gfx1150"] {
        audit_ops(&assembling(Target::gpu_named(name).unwrap()), &gemms);
    }
}

/// A later NVIDIA card runs `sm_80`'s PTX, which cannot name that card's own instructions.
#[test]
fn a_blackwell_card_takes_the_gemms() {
    let gemms = OPS.iter().filter(|(name, _)| *name == "gemm");
    let jit = assembling(Target::sm_80(Card { capability: 120, ..Card::A100 }));
    in_parallel(&Vec::from_iter(gemms), |(name, settings)| {
        op(name, &settings.join(" "))
            .compile(&jit, &Choice::Model)
            .unwrap_or_else(|error| panic!("{settings:?}: {error}"));
    });
}

/// These programs have fixed tile sizes, and these two targets have the tightest register budgets.
#[test]
fn the_programs_with_dots_fit_the_registers() {
    for name in ["sm_80", "gfx1151"] {
        assemble_programs(&assembling(Target::gpu_named(name).unwrap()), "dot_");
    }
}

#[test]
fn the_assembler_rejects_an_instruction_that_the_chip_lacks() {
    let on = |name| assemble("v_cvt_scalef32_pk_bf16_fp4 v0, v1, v2", Target::gpu_named(name).unwrap().gpu().unwrap());
    assert!(on("gfx950").is_ok() && on("gfx942").is_err());
}

/// A lane that is masked off gives a matrix instruction no operands, and the interpreter cannot see LLVM move one.
#[test]
fn no_wmma_runs_under_a_lane_mask() {
    let jit = assembling(Target::gpu_named("gfx1151").unwrap());
    let mut ops = crate::suite::PROGRAMS.iter().map(|program| program.op().unwrap());
    let op = ops.find(|op| op.name().starts_with("dot_guarded_use")).unwrap();
    let schedule = op.compile(&jit, &Choice::Flag(vec![("warps".into(), 8)])).unwrap().reports().remove(0).schedule;
    let (text, mut is_masked) = (jit.emit(&op.work(&jit).kernels[0], &schedule, Stage::Asm).unwrap(), false);
    assert!(text.contains("v_wmma") && text.contains("s_and_saveexec"), "{text}");
    for line in text.lines() {
        let restores = line.contains("s_or_b32 exec") || line.contains("s_mov_b32 exec");
        is_masked = (is_masked && !restores) || line.contains("s_and_saveexec") || line.contains("v_cmpx");
        assert!(!(is_masked && line.contains("v_wmma")), "{text}");
    }
}
