//! The shape of AMD's hot loops under their default schedules. Nobody here can time them, so counts hold them instead.

use super::assembly::assembling;
use super::op;
use std::collections::HashMap;
use std::io::Write;
use std::process::Command;
use tilewright_codegen::Stage;
use tilewright_jit::Choice;
use tilewright_passes::{Schedule, Target};

const LAYER: &str = "experts=256 hidden=7168 intermediate=256 top_k=8";
const SQUARE: &str = "m=4096 n=4096 k=4096";

/// The innermost loop with the most matrix instructions, and of those the shortest.
struct Loop {
    code: Vec<String>,
    schedule: Schedule,
}

fn is_matrix(line: &str) -> bool {
    line.starts_with("v_mfma") || line.starts_with("v_wmma")
}

impl Loop {
    /// Of the op's first kernel that multiplies.
    fn of(target: &str, name: &str, settings: &str) -> Loop {
        let (jit, op) = (assembling(Target::gpu_named(target).unwrap()), op(name, settings));
        let (work, reports) = (op.work(&jit), op.compile(&jit, &Choice::Model).unwrap().reports());
        let (kernel, report) = work.kernels.iter().zip(reports).find(|(kernel, _)| kernel.is_matrix()).unwrap();
        let text = jit.emit(kernel, &report.schedule, Stage::Asm).unwrap();
        let (mut labels, mut code, mut loops) = (HashMap::new(), Vec::new(), Vec::new());
        for line in text.lines().map(|line| line.split(';').next().unwrap().trim()) {
            if let Some(label) = line.strip_suffix(':') {
                labels.insert(label, code.len());
            } else if line.starts_with(|first: char| first.is_ascii_lowercase()) {
                code.push(line.to_owned());
                let target = line.split_once("branch").and_then(|(_, rest)| labels.get(rest.split(' ').next_back()?));
                loops.extend(target.map(|&start| start..code.len()));
            }
        }
        let products = |range: &std::ops::Range<usize>| code[range.clone()].iter().filter(|it| is_matrix(it)).count();
        loops.retain(|range| products(range) > 0);
        let is_innermost = |own: &&std::ops::Range<usize>| {
            loops.iter().all(|other| other == *own || other.start < own.start || other.end > own.end)
        };
        let hottest = loops.iter().filter(is_innermost).min_by_key(|it| (std::cmp::Reverse(products(it)), it.len()));
        Loop { code: code[hottest.unwrap().clone()].to_vec(), schedule: report.schedule }
    }

    fn count(&self, counts: impl Fn(&str) -> bool) -> f64 {
        self.code.iter().filter(|line| counts(line)).count() as f64
    }

    fn has(&self, text: &str) -> bool {
        self.code.iter().any(|line| line.contains(text))
    }

    fn vector_instructions(&self) -> f64 {
        self.count(|line| line.starts_with("v_") && !is_matrix(line) && line != "v_nop")
    }

    fn field(&self, name: &str) -> f64 {
        self.schedule.get(name).unwrap().into()
    }

    /// What `llvm-mca` counts for some of its instructions on gfx950.
    fn cycles(&self, counts: impl Fn(&str) -> bool) -> f64 {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        self.code.iter().filter(|line| counts(line)).for_each(|line| writeln!(file, "{line}").unwrap());
        let mut command = Command::new(concat!(env!("LLVM_SYS_221_PREFIX"), "/bin/llvm-mca"));
        command.args(["-mtriple=amdgcn-amd-amdhsa", "-mcpu=gfx950", "-iterations=20", "-all-views=0", "-summary-view"]);
        let report = String::from_utf8(command.arg(file.path()).output().unwrap().stdout).unwrap();
        report.split_once("Total Cycles:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    }
}

#[test]
fn one_token_fills_the_card_and_its_weights_skip_the_lds() {
    for (target, format) in
        [("gfx942", "fp8_block fnuz=1"), ("gfx950", "fp8_block"), ("gfx950", "mxfp4 activations=native")]
    {
        let found = Loop::of(target, "moe", &format!("tokens=1 {LAYER} format={format}"));
        let groups = 8.0 * (256.0 / found.field("BN")) * found.field("split");
        assert!(groups >= 192.0 && found.field("BN") >= 16.0 * found.field("warps"), "{target}: {}", found.schedule);
        let streamed = found.count(|line| line.starts_with("buffer_load_dwordx4") && line.ends_with(" nt"));
        let bytes = 2.0 * found.field("BN") * found.field("BK") / if format.starts_with("mx") { 2.0 } else { 1.0 };
        assert_eq!(streamed * 16.0 * 64.0 * found.field("warps"), bytes, "{target} {format}");
        assert!(!found.has("vmcnt(0)"), "{target} {format}");
    }
}

#[test]
fn gfx942_does_not_convert_fnuz_weights() {
    let found = Loop::of("gfx942", "moe", &format!("tokens=4096 {LAYER} format=fp8_block fnuz=1"));
    assert!(found.vector_instructions() <= 3.0 * found.count(is_matrix), "{}", found.schedule);
}

#[test]
fn gfx950s_gemm_keeps_its_matrix_unit_busy() {
    let found = Loop::of("gfx950", "gemm", SQUARE);
    let busy = found.cycles(is_matrix) / found.cycles(|line| !line.contains("branch"));
    assert!(busy >= 0.915, "{busy} with {}", found.schedule);
}

#[test]
fn gfx950_reads_scales_by_the_word() {
    let found = Loop::of("gfx950", "moe", &format!("tokens=4096 {LAYER} format=mxfp4 activations=native"));
    assert!(!found.has("ds_read_u8") && found.count(|_| true) <= 4.0 * found.count(is_matrix), "{}", found.schedule);
    for format in ["mxfp8 activations=native", "mxfp4 activations=mxfp8"] {
        assert!(Loop::of("gfx950", "gemm", &format!("{SQUARE} format={format}")).has("v_mfma_scale"), "{format}");
    }
}

#[test]
fn gfx950s_attention_takes_keys_and_values_straight_into_the_lds() {
    let found = Loop::of("gfx950", "attention_prefill", "tokens=4096 kv_heads=8 group=4 head_dim=128 page=16");
    let blocks = found.field("BM") / found.field("warps") * found.field("BN") / (32.0 * 32.0);
    assert!(found.count(|_| true) <= 300.0 * blocks && !found.has("ds_write"), "{}", found.schedule);
    assert!(found.has("v_mfma_f32_32x32x16") && found.has("ds_read_b64_tr_b16"));
}

#[test]
fn mxfp4_is_decoded_cheaply() {
    let found = Loop::of("gfx1250", "moe", &format!("tokens=4096 {LAYER} format=mxfp4"));
    assert!(found.vector_instructions() <= 4.0 * found.count(is_matrix) && found.has("tensor_load_to_lds"));
    // A lane gives each of gfx1151's instructions 16 weights.
    let found = Loop::of("gfx1151", "moe", &format!("tokens=1 {LAYER} format=mxfp4"));
    assert!(found.vector_instructions() <= 3.0 * 16.0 * found.count(is_matrix), "{}", found.schedule);
}
