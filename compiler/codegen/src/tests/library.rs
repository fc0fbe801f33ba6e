//! The kernel library on every kind of processor, with inner- and outer-product dots and at sizes that leave tails.

use super::harness::{Case, load, processors, schedule};
use tilewright_dsl::library;
use tilewright_passes::{Target, prepare};

/// Floats may differ from the interpreter's by `tolerance`, times their size if that is above 1.
fn check(path: &str, settings: &str, schedules: &[&str], tolerance: f32, fill: impl Fn(Case) -> Case) {
    let (file, name) = path.split_once("::").unwrap();
    for schedule in schedules.iter().map(|fields| schedule(fields)) {
        let case = fill(Case::new(library::module(file).unwrap(), name, settings, &schedule));
        for processor in processors() {
            let prepared = prepare(case.kernel.clone(), &Target::cpu(processor.clone()), &schedule).unwrap().kernel;
            let label = format!("{path} with {settings} and {schedule} on {}", processor.model);
            let close = |got: f32, wanted: f32| (got - wanted).abs() <= tolerance * wanted.abs().max(1.0);
            case.check(&load(&prepared, &processor, &schedule), &label, close);
        }
    }
}

/// Tolerances: for the order of `f32` sums, and one unit in the last place of `bf16`.
const F32: f32 = 2e-5;
const BF16: f32 = 1.0 / 128.0;

#[test]
fn gemm() {
    let schedules = ["BM=1 BN=16 BK=256", "BM=7 BN=6 BK=131 band=2", "BM=20 BN=80 BK=48"];
    check("gemm::gemm", "M=23 N=83 K=203 T=bf16 Out=f32 bias", &schedules, F32, |case| case);
    check("gemm::gemm", "M=9 N=64 K=128 T=f16 Out=f32", &["BM=4 BN=32 BK=128", "BM=16 BN=64 BK=64"], F32, |case| case);
    check("gemm::gemm", "M=2 N=70 K=500 T=f32", &["BM=2 BN=67 BK=512"], F32, |case| case);
    for least in ["M=0 N=5 K=3", "M=2 N=5 K=0", "M=1 N=1 K=1"] {
        check("gemm::gemm", least, &["BM=1 BN=16 BK=16"], 0.0, |case| case);
    }
}

#[test]
fn experts() {
    let sizes = "E=3 H=72 I=40 ROWS=32 BLOCKS=4";
    let schedules = ["BM=1 BN=16 BK=72", "BM=8 BN=32 BK=32"];
    let blocks = |case: Case| case.with("used", [4]).with("block_expert", [2, 0, u32::MAX, 1]);
    check("moe::moe_up", &format!("{sizes} TOKENS=3 ACTIVATION=swiglu"), &schedules, BF16, blocks);
    check("moe::moe_down", sizes, &schedules[..1], BF16, blocks);
    check("moe::moe_combine", "TOKENS=5 PAIRS=15 TOP_K=3 E=3 H=70 ROWS=4", &[""], BF16, |case| case);
    check("route::route", "TOKENS=6 E=20 TOP_K=3 GROUPS=4 TOP_GROUPS=2 scale=2 bias", &[""], F32, |case| case);
}

#[test]
fn attention() {
    let sizes = "T=f32 SEQS=2 KV_HEADS=2 GROUP=2 D=24 DV=24 SLOTS=96 MAX_PAGES=6 PAGE=8 scale=0.3";
    let cache = |case: Case| case.with("pages", (0..12).rev()).with("lengths", [45, 9]);
    check("attention::attention_decode", &format!("{sizes} SPLITS=2"), &["BM=2 BN=16"], F32, cache);
    let queries = |case| cache(case).with("query_starts", [0, 20]).with("query_counts", [20, 9]);
    let sizes = format!("{sizes} TOKENS=29 most_queries=20");
    check("attention::attention_prefill", &sizes, &["BM=16 BN=16"], F32, queries);
}

#[test]
fn layers() {
    check("layers::rms_norm", "TOKENS=2 H=100 scale=0.2 eps=0.001 branch", &[""], BF16, |case| case);
    let sizes = "TOKENS=2 HEADS=4 KV_HEADS=2 D=12 DV=12 R=12 eps=0 POSITIONS=4 SLOTS=3";
    check("layers::rope", sizes, &[""], BF16, |case| case.with("slots", [u32::MAX, 2]));
    check("layers::argmax_rows", "TOKENS=2 VOCAB=2051", &["CHUNK=1024"], 0.0, |case| case);
}
