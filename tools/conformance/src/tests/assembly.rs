//! Compiles the library at real shapes, with the cost model's schedules, through `ptxas`. The search for a default
//! moves on from a schedule that spills or whose `wgmma`s the assembler serialises. So these tests ask for exactly the
//! model's first choice: a fall-back to its second would hide the problem.

use super::{isolated, op};
use crate::runner::in_parallel;
use crate::suite::{program, random_op};
use rand::SeedableRng;
use tilewright_codegen::{Assembler, PTXAS_VARIABLE, Stage};
use tilewright_jit::{Choice, Jit, KernelSpec, model};
use tilewright_ops::Op;
use tilewright_passes::{Schedule, Target};
use tilewright_reference::Random;

const GRANITE: &str = "experts=32 top_k=8 hidden=1024 intermediate=512";
const QWEN: &str = "experts=128 top_k=8 hidden=2048 intermediate=768";
const MIXTRAL: &str = "experts=8 top_k=2 hidden=4096 intermediate=14336";

const SHAPES: [(&str, &str, &[u32]); 32] = [
    ("gemm", "n=4096 k=4096", &[1, 128, 4096]),
    ("gemm", "n=8192 k=8192 format=f16 bias=true", &[8192]),
    ("gemm", "n=49155 k=1024 out=f32", &[1]),
    ("gemm", "n=7168 k=2048 format=fp8_block a_scale=true", &[64, 4096]),
    ("moe", "experts=256 top_k=8 hidden=7168 intermediate=256 format=fp8_block", &[1, 8192]),
    ("moe", "experts=32 top_k=4 hidden=2880 intermediate=2880 format=mxfp4 w13_bias=true w2_bias=true", &[16, 8192]),
    ("moe", "experts=8 top_k=2 hidden=64 intermediate=64", &[1]),
    ("moe", GRANITE, &[1, 512]),
    ("moe", QWEN, &[16, 4096]),
    ("moe", MIXTRAL, &[64, 2048]),
    ("attention_prefill", "kv_heads=8 group=2 head_dim=64", &[512]),
    ("attention_prefill", "kv_heads=4 group=8 head_dim=128", &[4096]),
    ("attention_decode", "kv_heads=4 group=8 head_dim=128 context=2048", &[1, 64]),
    ("route", "experts=256 top_k=8 scoring=sigmoid bias=true groups=8 top_groups=4", &[64]),
    ("rms_norm", "h=4096 branch=true scale=1 eps=1e-6", &[64]),
    ("rope", "heads=32 kv_heads=4 d=128 slots=4096 positions=4096", &[64]),
    ("rope", "heads=48 kv_heads=8 d=128 rotary_dim=64 gain=true norm_over=token projected=f32", &[64]),
    ("rope", "heads=32 kv_heads=4 d=128 gain=true projected=f32", &[1]),
    ("attention_prefill", "kv_heads=8 group=8 head_dim=192 value_dim=128 window=129 sinks=true", &[2048]),
    ("attention_decode", "kv_heads=8 group=8 head_dim=64 window=128 sinks=true", &[16]),
    ("attention_decode", "kv_heads=4 group=8 head_dim=128 context=4096 kv_format=fp8", &[64]),
    ("attention_decode", "kv_heads=4 group=8 head_dim=128 context=4096 kv_format=nvfp4", &[64]),
    ("index_prefill", "heads=4 head_dim=128 top_k=16", &[131072]),
    ("index_decode", "heads=4 head_dim=128 top_k=16 context=131072", &[1, 8]),
    ("sparse_prefill", "kv_heads=4 group=16 head_dim=128 top_k=16", &[131072]),
    ("sparse_decode", "kv_heads=4 group=16 head_dim=128 top_k=16 context=131072", &[1, 8]),
    ("gated_delta_prefill", "seqs=4 heads=16 key_heads=16 head_dim=128", &[16384]),
    ("mamba2_prefill", "seqs=4 heads=64 groups=8 head_dim=64 state_dim=128", &[16384]),
    ("sample", "vocab=151936", &[1]),
    ("argmax", "vocab=151936", &[1]),
    ("markov", "block=7 vocab=151936 rank=256", &[1]),
    ("verify", "vocab=151936", &[8]),
];

/// The instructions that a kernel must have.
fn expected(kernel: &KernelSpec) -> &'static [&'static str] {
    const WGMMA: &str = "wgmma.mma_async";
    const TMA: &str = "cp.async.bulk.tensor";
    const GATHER: &str = "cp.async.cg";
    match kernel.name.as_str() {
        // Without the sort, each block is one token, and there are no rows to gather.
        "moe_up" if kernel.bindings.present.contains("ids") => &[WGMMA, TMA],
        "gemm" | "moe_down" => &[WGMMA, TMA, "mbarrier.try_wait"],
        "moe_up" => &[WGMMA, TMA, GATHER],
        "attention_prefill" | "attention_decode" => &[WGMMA, TMA],
        "index_score" | "sparse_by_token" | "sparse_by_block" => &[WGMMA],
        _ => &[],
    }
}

fn audit(jit: &Jit, kernel: &KernelSpec, schedule: &Schedule) -> Result<(), String> {
    let built = jit.build(kernel, schedule).map_err(|error| error.to_string())?;
    let resources = built.compiled().and_then(|compiled| compiled.resources).ok_or("it was not assembled")?;
    if resources.loss().is_some() || resources.stack_bytes > resources.spill_bytes.next_multiple_of(8) {
        return Err(format!("it uses local memory, or is serialised: {resources:?}"));
    }
    let wanted = expected(kernel);
    let ptx = if wanted.is_empty() { Ok(String::new()) } else { jit.emit(kernel, schedule, Stage::Asm) };
    let ptx = ptx.map_err(|error| error.to_string())?;
    wanted.iter().find(|&name| !ptx.contains(name)).map_or(Ok(()), |name| Err(format!("it has no {name}")))
}

fn audit_op(jit: &Jit, op: &Op) -> Result<(), String> {
    let (work, ready) = (op.work(jit), op.compile(jit, &Choice::Model).map_err(|error| error.to_string())?);
    for (kernel, report) in work.kernels.iter().zip(ready.reports()) {
        let shared: Vec<_> =
            report.schedule.params.clone().into_iter().filter(|(name, _)| work.shared.contains(name)).collect();
        let schedule = model::rank(jit.hardware(), kernel, &shared, &work.shared).unwrap().remove(0).schedule;
        audit(jit, kernel, &schedule).map_err(|why| format!("{} {schedule}: {why}", kernel.name))?;
    }
    Ok(())
}

pub fn assembling(target: Target) -> Jit {
    let how = "`make test` installs it; or `pip install nvidia-cuda-nvcc`, and put it on PATH or name it in";
    assert!(
        Assembler::find_ptxas(Default::default()).unwrap().is_some(),
        "this test needs ptxas: {how} {PTXAS_VARIABLE}"
    );
    Jit::for_target(target, None, None, isolated())
}

#[test]
fn the_library_assembles_with_no_spills_and_no_serialised_wgmma() {
    let jit = assembling(Target::sm_90a());
    let ops = SHAPES
        .iter()
        .flat_map(|(name, sizes, counts)| counts.iter().map(move |n| op(name, &format!("{sizes} tokens={n}"))));
    let faults = in_parallel(&ops.collect::<Vec<_>>(), |op| {
        audit_op(&jit, op).err().map(|why| format!("{op:?}: {why}\n")).unwrap_or_default()
    });
    assert!(faults.concat().is_empty(), "{}", faults.concat());
}

#[test]
fn the_language_programs_assemble() {
    assemble_programs(&assembling(Target::sm_90a()), "");
}

/// Compiles the test programs. The interpreter cannot tell whether the back end accepts them, and there may be no GPU.
pub fn assemble_programs(jit: &Jit, prefix: &str) {
    let faults = in_parallel(crate::suite::PROGRAMS, |program| match program.op() {
        Ok(op) if !op.name().starts_with(prefix) => None,
        Ok(op) => op.compile(jit, &Choice::Model).err().map(|error| format!("{}: {error}\n", op.name())),
        Err(stop) => Some(format!("{stop:?}\n")),
    });
    let faults: String = faults.into_iter().flatten().collect();
    assert!(faults.is_empty(), "{faults}");
}

/// The suite runs other random programs in the scheduled interpreter, which cannot tell whether a back end takes them.
#[test]
fn random_programs_assemble_for_every_gpu() {
    let jits: Vec<_> = Target::NAMES.iter().filter_map(|name| Target::gpu_named(name)).map(assembling).collect();
    let faults = in_parallel(&Vec::from_iter(0..4 * jits.len()), |&seed| {
        let (jit, program) = (&jits[seed % jits.len()], program(&mut Random::seed_from_u64(seed as u64)));
        let error = random_op(&program).unwrap().compile(jit, &Choice::Model).err()?;
        Some(format!("{}, {}: {error}\n{}", jit.hardware().target.name, program.settings, program.text))
    });
    let faults: String = faults.into_iter().flatten().collect();
    assert!(faults.is_empty(), "{faults}");
}

#[test]
fn random_programs_use_the_whole_language() {
    let all: String = (0..400).map(|seed| program(&mut Random::seed_from_u64(seed)).text).collect();
    let bodies: String = all.lines().filter(|line| !line.starts_with("fn ")).collect();
    let calls = "sort argsort topk scan reduce split stack concat rand randint isnan pow log1p turned print assert \
                 atomic_add atomic_min atomic_max atomic_cas dequantize_int4 tf32";
    let words = ["while ", "break", "continue", "return"].map(str::to_owned);
    for wanted in calls.split(' ').map(|name| format!("{name}(")).chain(words) {
        assert!(bodies.matches(&wanted).count() >= 3, "{wanted} is rare");
    }
}
