//! The self-test of each native path, as `native/PATH/N`. Its schedules are fixed, so that each case runs one form of the path.

use super::Suite;
use super::case::Case;
use super::formats::whole_numbers;
use super::language::agrees;
use crate::rig::{Rig, Stop, Tried};
use tilewright_jit::{Choice, Source};
use tilewright_ops::{Op, Ready, Settings};
use tilewright_passes::NativePath;

/// More steps than stages, and edges along every axis.
const GEMM: &str = "m=200 n=328 k=768 out=f32";
const MOE: &str = "tokens=70 experts=3 top_k=2 hidden=512 intermediate=256";
const PREFILL: &str = "tokens=150 seqs=2 kv_heads=2 group=4 head_dim=128";
const DECODE: &str = "tokens=3 context=300 kv_heads=2 group=8 head_dim=128";

/// An op, its sizes, its other settings and its schedule.
type Form = [&'static str; 4];

/// The words by which `--explain` shows that a kernel takes the path, and the cases.
fn forms(path: NativePath, has_tensor_memory: bool) -> (&'static str, Vec<Form>) {
    let [tall, swapped] = match has_tensor_memory {
        true => [
            "BM=256,BN=128,BK=256,warps=8,swap=0,stages=2,cluster=1,split=1",
            "BM=16,BN=128,BK=256,warps=4,swap=1,cluster=1,split=1",
        ],
        false => {
            ["BM=64,BN=64,BK=128,warps=4,across=2,swap=0,split=1", "BM=16,BN=64,BK=256,warps=4,across=1,swap=1,split=1"]
        }
    };
    let products =
        |format| vec![["gemm", GEMM, format, tall], ["gemm", GEMM, format, swapped], ["moe", MOE, format, swapped]];
    let attention =
        |prefill, decode| [["attention_prefill", PREFILL, "", prefill], ["attention_decode", DECODE, "", decode]];
    match path {
        NativePath::Tma => {
            let own = [
                ["gemm", "m=2100 n=1608 k=320", "", "BM=128,BN=128,BK=32,warps=4,stages=3,resident=1,queue=1,split=1"],
                ["gemm", GEMM, "format=mxfp4", "BM=16,BN=64,BK=128,warps=4,swap=1,split=3"],
                ["gemm", GEMM, "format=int8", tall],
                ["moe", MOE, "", tall],
            ];
            ("copied by TMA", [&own[..], &attention("BM=64,BN=32,warps=4", "BM=16,BN=64,warps=4")].concat())
        }
        NativePath::TensorMemory => {
            let own = [
                [
                    "gemm",
                    "m=2100 n=2568 k=320",
                    "",
                    "BM=128,BN=256,BK=64,warps=8,across=2,swap=0,stages=3,lag=1,queue=1,cluster=1,split=1",
                ],
                [
                    "gemm",
                    "m=200 n=328 k=768",
                    "format=f16",
                    "BM=128,BN=72,BK=32,warps=8,across=1,swap=0,resident=2,cluster=1,split=2",
                ],
                ["gemm", GEMM, "format=mxfp4", swapped],
                ["gemm", GEMM, "format=int4", "BM=8,BN=64,BK=128,warps=4,swap=1,cluster=1,split=1"],
                ["gemm", GEMM, "format=int8", tall],
                ["moe", MOE, "", swapped],
                ["attention_prefill", PREFILL, "", "BM=128,BN=64,warps=8,across=1,swap=0,lag=1"],
            ];
            let others = attention("BM=128,BN=128,warps=8,across=2,swap=0,lag=0", "BM=8,BN=64,warps=4,swap=1");
            ("in tensor memory", [&own[..], &others].concat())
        }
        NativePath::Fp8 => {
            let [tall, swapped] =
                ["BM=128,BN=128,BK=128,warps=8,swap=0,stages=2,split=1", "BM=16,BN=128,BK=128,warps=4,swap=1,split=1"];
            let (blocks, rows) = ("format=fp8_block", "format=fp8_channel");
            (
                "for e4m3 on",
                vec![["gemm", GEMM, blocks, tall], ["gemm", GEMM, rows, swapped], ["moe", MOE, blocks, swapped]],
            )
        }
        NativePath::Mxfp8 => ("for mxfp8 on", products("format=mxfp8 activations=native")),
        NativePath::Mxfp4 => ("for mxfp4 on", products("format=mxfp4 activations=native")),
        NativePath::Fp8ByFp4 => ("for mxfp8 by mxfp4 on", products("format=mxfp4 activations=mxfp8")),
        NativePath::Nvfp4 => ("for nvfp4 on", products("format=nvfp4 activations=native")),
        NativePath::CtaPairs => {
            let lagging = "BM=128,BN=256,BK=64,warps=8,across=2,swap=0,lag=1,cluster=2,cluster_axis=0,split=1";
            let decoding = "BM=32,BN=128,BK=128,warps=4,swap=1,cluster=2,cluster_axis=1,split=1";
            let each = [
                ("m=2100 n=2568 k=320", "", lagging),
                (GEMM, "format=int8", lagging),
                (GEMM, "format=fp8_channel", lagging),
                (GEMM, "format=fp8_block", "BM=128,BN=128,BK=128,warps=8,swap=0,cluster=2,cluster_axis=0,split=1"),
                (GEMM, "format=mxfp4", decoding),
            ];
            ("by a CTA pair", each.map(|(sizes, format, schedule)| ["gemm", sizes, format, schedule]).into())
        }
        NativePath::GatheredRows => {
            let [plain, narrow] =
                ["BM=64,BN=64,BK=128,swap=0,cluster=1,split=1", "BM=8,BN=64,BK=32,swap=1,cluster=1,split=1"];
            let each = [
                ("", plain),
                ("", narrow),
                ("format=fp8_block", swapped),
                ("format=mxfp4 activations=native", swapped),
            ];
            ("four gathered rows", each.map(|(format, schedule)| ["moe", MOE, format, schedule]).into())
        }
    }
}

const TF32: &str = "
kernel k(a: [400, 200] f32, w: [328, 200] f32, out: mut [400, 328] f32) {
    for (m, n) in tiles(400 by 128, 328 by 128) {
        var acc: [128, 128] f32 = 0
        for k in range(200 by 32) { acc += tf32(a[m, k]) @ tf32(w[n, k]).T }
        out[m, n] = acc
    }
}";

/// No op of the library takes this instruction, and users' kernels do.
fn add_tf32(suite: &mut Suite, path: NativePath, words: &'static str) {
    let cluster = if path == NativePath::CtaPairs { 2 } else { 1 };
    let fields = vec![("cluster", cluster), ("cluster_axis", 0), ("swap", 0), ("split", 1), ("mma_sync", 0)];
    suite.add(format!("native/{path}/tf32"), move |rig| {
        let op = Op::from_source(&Source::parse("tf32.tile", TF32)?, &Settings::default(), &[])?;
        let schedule: Vec<_> = fields.iter().map(|(name, value)| format!("{name}={value}")).collect();
        compile_taking(rig, &op, &schedule.join(","), words)?;
        agrees(rig, (&op, None), std::slice::from_ref(&fields), 0.0)
    });
}

fn compile_taking(rig: &Rig, op: &Op, schedule: &str, words: &str) -> Tried<Ready> {
    let ready = op.compile(rig.jit, &Choice::parse(schedule)?)?;
    let is_taken = ready.explain(rig.jit)?.iter().any(|plan| plan.contains(words));
    if is_taken { Ok(ready) } else { Err(Stop::Failed(format!("no kernel takes the path with {schedule}"))) }
}

pub(super) fn add(suite: &mut Suite) {
    let Some(gpu) = suite.gpu.clone() else { return };
    for &path in &gpu.paths {
        let (words, forms) = forms(path, gpu.tensor_columns > 0);
        if let NativePath::TensorMemory | NativePath::CtaPairs = path {
            add_tf32(suite, path, words);
        }
        for (number, [op, sizes, settings, schedule]) in forms.into_iter().enumerate() {
            // The large case gives each block several tiles, and the interpreter has few blocks.
            let is_large = sizes.starts_with("m=2100");
            let case = Case::new(op, if is_large && suite.slow { "m=400 n=328 k=320" } else { sizes }).with(settings);
            let case = if is_large { case.sample(64) } else { case }.edit(whole_numbers).runs(suite.repeats(10));
            suite.add(format!("native/{path}/{number}"), move |rig| {
                let op = case.op()?;
                let ready = compile_taking(rig, &op, &format!("{schedule},mma_sync=0"), words)?;
                case.check_compiled(rig, &op, &ready)
            });
        }
    }
}
