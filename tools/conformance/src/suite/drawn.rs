//! `drawn/*`: random shapes and schedules, drawn from the seed. Most of these schedules would never be chosen, but a
//! table or a flag can ask for any, and each must be correct or refused. A check keeps drawing until its kernels are
//! accepted, and fails if they never are, so a pass always means that something ran.

use super::case::Case;
use super::formats::whole_numbers;
use super::{FORMATS, Suite, attention, mla, route};
use crate::rig::{Rig, Stop, Tried};
use rand::RngExt;
use rand::seq::IndexedRandom;
use tilewright_jit::{Choice, Error, Jit, KernelSpec, model};
use tilewright_ops::Op;
use tilewright_passes::{Gpu, Schedule};
use tilewright_reference::Random;

/// How many shapes a check tries, and for each kernel how many schedules.
const SHAPES: usize = 12;
const SCHEDULES: usize = 40;

/// Field values to draw from, which may be outside the tuner's search space. Each field keeps the kernel's own value
/// with the probability `KEEP`.
pub(super) const KNOBS: [(&str, &[u32]); 16] = [
    ("warps", &[4, 8, 12, 2, 1]),
    ("stages", &[1, 2, 3, 4, 5]),
    ("lag", &[0, 1]),
    ("cluster", &[1, 2, 4]),
    ("cluster_axis", &[0, 1]),
    ("band", &[1, 2, 3, 8]),
    ("swap", &[0, 1]),
    ("resident", &[1, 2]),
    ("prefetch", &[0, 2]),
    ("stream", &[0, 1]),
    ("queue", &[0, 1]),
    ("split", &[1, 2, 3, 8]),
    ("across", &[1, 2, 4]),
    ("chiplet_run", &[1, 2, 3]),
    ("early", &[0, 1]),
    ("pingpong", &[0, 1]),
];
const KEEP: f64 = 0.7;

/// Field values that a GPU's GEMM must accept for some shape, if the target supports them, so that refusals cannot
/// leave one untested.
const INSISTED: [&[(&str, u32)]; 22] = [
    &[("warps", 8)],
    &[("warps", 12)],
    &[("stages", 1)],
    &[("stages", 2)],
    &[("stages", 4)],
    &[("warps", 8), ("across", 2)],
    &[("chiplet_run", 2)],
    &[("mma_sync", 1)],
    &[("lag", 1)],
    &[("cluster", 2), ("cluster_axis", 0)],
    &[("cluster", 2), ("cluster_axis", 1)],
    &[("band", 3)],
    &[("swap", 1)],
    &[("resident", 2)],
    &[("queue", 1)],
    &[("queue", 1), ("cluster", 2)],
    &[("queue", 1), ("split", 3)],
    &[("cluster", 2), ("split", 3)],
    &[("split", 2)],
    &[("split", 5)],
    &[("prefetch", 3), ("stream", 1)],
    &[("early", 1), ("queue", 1)],
];
/// The same for a quantised one.
const INSISTED_QUANTIZED: [&[(&str, u32)]; 4] = [&[("swap", 0)], &[("swap", 1)], &[("cluster", 2)], &[("split", 2)]];

/// The same for a target without warp specialisation, with rows that are aligned.
const INSISTED_PIPELINED: [&[(&str, u32)]; 6] = [
    &[("lag", 1), ("stages", 3)],
    &[("lag", 1), ("stages", 3), ("split", 2)],
    &[("lag", 1), ("pingpong", 1), ("warps", 8), ("stages", 4)],
    &[("stream", 1)],
    &[("stream", 1), ("split", 3)],
    &[("split", 32)],
];

/// Draws an op's sizes.
type Shape = fn(&mut Random) -> Case;

pub(super) fn add(suite: &mut Suite) {
    let kinds: [(&str, Shape, usize); 13] = [
        ("gemm", gemm, 12),
        ("moe", moe, 8),
        ("quantized-gemm", quantized_gemm, 6),
        ("quantized-moe", quantized_moe, 4),
        ("attention_prefill", prefill, 4),
        ("attention_decode", decode, 4),
        ("route", route, 4),
        ("rms_norm", rms_norm, 2),
        ("ungated-moe", ungated_moe, 3),
        ("head_gemm", head_gemm, 4),
        ("mla_prefill", mla_prefill, 3),
        ("gated_norm", gated_norm, 2),
        ("runs", runs, 6),
    ];
    for (op, shape, count) in kinds {
        (0..count).for_each(|i| suite.add(format!("drawn/{op}/{i}"), move |rig| draw(rig, shape, &[])));
    }
    if let Some(gpu) = suite.gpu.clone() {
        insist(suite, &gpu, "gemm", gemm, &INSISTED);
        insist(suite, &gpu, "quantized-gemm", quantized_gemm, &INSISTED_QUANTIZED);
        if !gpu.specializes_warps {
            insist(suite, &gpu, "aligned-gemm", aligned_gemm, &INSISTED_PIPELINED);
            insist(suite, &gpu, "aligned-moe", aligned_moe, &INSISTED_PIPELINED);
            let formats: [(&str, Shape); 2] = [("streamed-gemm", streamed_gemm), ("streamed-moe", streamed_moe)];
            for (kind, shape) in formats.into_iter().filter(|_| has(&gpu, ("stream", 1))) {
                (0..6).for_each(|i| {
                    suite.add(format!("drawn/{kind}/{i}"), move |rig| draw(rig, shape, &[("stream", 1)]))
                });
            }
        }
    }
}

/// Whether a GPU supports this value of a schedule field for some kernel.
fn has(gpu: &Gpu, (name, value): (&str, u32)) -> bool {
    match name {
        "queue" => gpu.specializes_warps,
        "pingpong" => gpu.takes_turns(),
        "lag" => gpu.has_async_mma() || !gpu.specializes_warps,
        "cluster" | "cluster_axis" => gpu.max_cluster > 1,
        "prefetch" => gpu.tma_box > 0,
        "stream" => gpu.tma_box > 0 || !gpu.deals_pairs(),
        "mma_sync" => !gpu.warp_mma.is_empty(),
        "early" => gpu.overlaps_launches,
        "chiplet_run" => gpu.chiplets > 1,
        "warps" => value.is_multiple_of(if gpu.specializes_warps { 4 } else { 1 }),
        _ => true,
    }
}

fn insist(suite: &mut Suite, gpu: &Gpu, kind: &str, shape: Shape, all: &[&'static [(&str, u32)]]) {
    // Without clusters the parts of a split meet in a workspace, which rules out a queue.
    let clash = |knobs: &[(&str, u32)]| gpu.max_cluster == 1 && matches!(knobs, [("queue", _), ("split", _)]);
    for &knobs in all.iter().filter(|knobs| !clash(knobs) && knobs.iter().all(|&knob| has(gpu, knob))) {
        let label = knobs.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(",");
        suite.add(format!("drawn/{kind}/{label}"), move |rig| draw(rig, shape, knobs));
    }
}

fn draw(rig: &Rig, shape: Shape, insisted: &[(&str, u32)]) -> Tried<String> {
    let (mut random, mut refusal) = (rig.random(), String::new());
    for _ in 0..SHAPES {
        let case = shape(&mut random).runs(2);
        let op = case.op()?;
        let chosen = schedules(rig.jit, &op, insisted, &mut random);
        match chosen.and_then(|schedules| op.compile(rig.jit, &Choice::Exact(schedules))) {
            Ok(ready) => {
                let first = ready.reports().into_iter().max_by_key(|kernel| kernel.schedule.params.len());
                let schedule = first.map(|kernel| kernel.schedule).unwrap_or_default();
                let found = case.check_compiled(rig, &op, &ready)?;
                return Ok(format!("{found} [{} tokens={}; {schedule}]", op.key(), op.tokens()));
            }
            Err(Error::Refused(reason)) => refusal = reason,
            Err(error) => return Err(Stop::Failed(format!("{error} [{} tokens={}]", op.key(), op.tokens()))),
        }
    }
    Err(Stop::Failed(format!("the schedules for {SHAPES} shapes were all refused, the last because {refusal}")))
}

/// One schedule for each of an op's kernels, equal in the parameters that those share.
fn schedules(jit: &Jit, op: &Op, insisted: &[(&str, u32)], random: &mut Random) -> Result<Vec<Schedule>, Error> {
    let work = op.work(jit);
    let mut shared: Vec<(String, u32)> = Vec::new();
    let mut next = |kernel: &KernelSpec| {
        let own = shared.iter().filter(|(name, _)| kernel.params().iter().any(|(param, _)| param == name));
        let insisted = if kernel.is_matrix() { insisted } else { &[] };
        let schedule = schedule(jit, kernel, &own.cloned().collect::<Vec<_>>(), insisted, random)?;
        shared.extend(schedule.fields().into_iter().filter(|(name, _)| work.shared.contains(name)));
        Ok(schedule)
    };
    work.kernels.iter().map(&mut next).collect()
}

fn schedule(
    jit: &Jit,
    kernel: &KernelSpec,
    fixed: &[(String, u32)],
    insisted: &[(&str, u32)],
    random: &mut Random,
) -> Result<Schedule, Error> {
    let candidates = model::candidates(jit.hardware(), kernel, fixed);
    let held: Vec<_> = insisted.iter().map(|&(name, value)| (name.to_owned(), value)).collect();
    let mut outcome = Err(Error::Refused(format!("`{}` has no candidates", kernel.name)));
    for _ in 0..SCHEDULES {
        let Some(candidate) = candidates.choose(random) else { break };
        let mut schedule = candidate.schedule.clone();
        let stirred = KNOBS.map(|(name, values)| (!random.random_bool(KEEP)).then(|| (name, pick(values, random))));
        let known = |&knob: &(&str, u32)| jit.hardware().target.gpu().map_or(knob.0 == "band", |gpu| has(gpu, knob));
        for (name, value) in stirred.into_iter().flatten().filter(known).chain(insisted.iter().copied()) {
            schedule.set(name, value).map_err(|refusal| Error::Failed(refusal.reason))?;
        }
        outcome = model::fit(jit.hardware(), kernel, &schedule, &held);
        if !matches!(outcome, Err(Error::Refused(_))) {
            break;
        }
    }
    outcome
}

fn pick<T: Copy>(values: &[T], random: &mut Random) -> T {
    values[random.random_range(0..values.len())]
}

/// A number from 1 to one of `limits`.
fn up_to(limits: &[usize], random: &mut Random) -> usize {
    let most = pick(limits, random);
    random.random_range(1..=most)
}

/// A size up to about `most`: arbitrary, aligned for copies, or next to a tile boundary.
fn size(most: usize, random: &mut Random) -> usize {
    let any = random.random_range(1..=most);
    match random.random_range(0..6) {
        0 => any,
        1 => any.next_multiple_of(64) + pick(&[0, 2], random) - 1,
        2 | 3 => any.next_multiple_of(8),
        _ => any.next_multiple_of(64),
    }
}

fn format(random: &mut Random) -> String {
    format!("format={}", pick(&FORMATS, random))
}

fn gemm(random: &mut Random) -> Case {
    let (m, n, k) = (up_to(&[20, 600], random), size(400, random), size(400, random));
    let (bias, out) = (random.random_bool(0.5), pick(&["", "", "out=f32"], random));
    Case::new("gemm", &format!("m={m} n={n} k={k} bias={bias} {out} {}", format(random)))
}

fn aligned_gemm(random: &mut Random) -> Case {
    let (m, n, k) = (up_to(&[20, 300], random), size(400, random), size(600, random).next_multiple_of(8));
    Case::new("gemm", &format!("m={m} n={n} k={k} bias=true {}", format(random)))
}

fn aligned_moe(random: &mut Random) -> Case {
    let [hidden, inner] = [400, 200].map(|most| size(most, random).next_multiple_of(8));
    let sizes =
        format!("tokens={} experts=4 top_k=2 hidden={hidden} intermediate={inner}", random.random_range(9..=60));
    Case::new("moe", &format!("{sizes} {}", format(random)))
}

fn streamed_gemm(random: &mut Random) -> Case {
    let (m, n, k) = (up_to(&[4, 40], random), size(300, random), size(900, random).next_multiple_of(128));
    Case::new("gemm", &format!("m={m} n={n} k={k} {}", quantized(random).0))
}

fn streamed_moe(random: &mut Random) -> Case {
    let [hidden, inner] = [500, 300].map(|most| size(most, random).next_multiple_of(128));
    let sizes = format!("tokens={} experts=4 top_k=2 hidden={hidden} intermediate={inner}", up_to(&[2, 20], random));
    Case::new("moe", &format!("{sizes} {}", quantized(random).0)).edit(whole_numbers)
}

fn moe(random: &mut Random) -> Case {
    let (tokens, experts) = (up_to(&[8, 150], random), random.random_range(1..=9));
    let (top_k, hidden, inner) = (random.random_range(1..=experts.min(3)), size(200, random), size(150, random));
    let activation = pick(&["swiglu", "swiglu_oai", "gelu"], random);
    Case::new("moe", &format!("tokens={tokens} experts={experts} top_k={top_k} hidden={hidden} intermediate={inner}"))
        .with(&format!("activation={activation} {}", format(random)))
}

/// The settings of a quantised format, and the number that its K dimensions must be multiples of.
fn quantized(random: &mut Random) -> (&'static str, usize) {
    let formats = [
        ("format=fp8_block", 1),
        ("format=fp8_block", 16),
        ("format=fp8_block dtype=f16", 128),
        ("format=mxfp4", 32),
        ("format=mxfp4", 128),
        ("format=mxfp4 activations=native", 32),
        ("format=mxfp4 activations=mxfp8", 128),
        ("format=fp8_block fnuz=1", 128),
        ("format=mxfp8", 32),
        ("format=nvfp4", 16),
        ("format=int4 group_size=32", 32),
        ("format=int8", 1),
        ("format=fp8_channel", 16),
    ];
    pick(&formats, random)
}

fn quantized_gemm(random: &mut Random) -> Case {
    let ((format, step), bias) = (quantized(random), random.random_bool(0.5));
    let (m, n, k) = (up_to(&[20, 300], random), size(300, random), size(600, random).next_multiple_of(step));
    Case::new("gemm", &format!("m={m} n={n} k={k} bias={bias} {format}"))
}

fn quantized_moe(random: &mut Random) -> Case {
    let ((format, step), bias) = (quantized(random), random.random_bool(0.5));
    let [hidden, inner] = [300, 200].map(|most| size(most, random).next_multiple_of(step));
    let (tokens, experts, shared) = (up_to(&[2, 80], random), random.random_range(3..=6), random.random_range(0..=1));
    Case::new("moe", &format!("tokens={tokens} experts={experts} top_k=2 hidden={hidden} intermediate={inner}"))
        .with(&format!("shared_experts={shared} w13_bias={bias} w2_bias={bias} {format}"))
        .edit(whole_numbers)
}

fn heads(random: &mut Random) -> (String, usize) {
    let (kv_heads, group) = (random.random_range(1..=2), random.random_range(1..=4));
    let (width, page) = (pick(&[32, 64, 96, 128], random), pick(&[1, 5, 16, 64], random));
    (format!("kv_heads={kv_heads} group={group} head_dim={width} {}", format(random)), page)
}

fn prefill(random: &mut Random) -> Case {
    let sequence = |random: &mut Random| {
        let queries = random.random_range(1..=100);
        (queries, queries + random.random_range(0..=100))
    };
    let (settings, page) = heads(random);
    attention::prefill(&settings, page, &[sequence(random), sequence(random)])
}

fn decode(random: &mut Random) -> Case {
    let lengths: Vec<_> = (0..random.random_range(1..=4)).map(|_| random.random_range(0..=400)).collect();
    let (settings, page) = heads(random);
    attention::decode(&format!("{settings} splits={}", random.random_range(1..=4)), page, &lengths)
}

fn route(random: &mut Random) -> Case {
    let (groups, size) = (pick(&[1, 1, 3, 8], random), random.random_range(2..=40));
    let top_groups = random.random_range(1..=groups);
    let top_k = random.random_range(1..=(top_groups * size).min(9));
    let (scoring, bias, renormalize) =
        (pick(&["softmax", "sigmoid"], random), random.random_bool(0.5), random.random_bool(0.5));
    let case = Case::new("route", &format!("tokens=43 experts={} top_k={top_k} scale=1.5", groups * size)).with(
        &format!("groups={groups} top_groups={top_groups} scoring={scoring} bias={bias} renormalize={renormalize}"),
    );
    route::hostile(case)
}

fn rms_norm(random: &mut Random) -> Case {
    let (width, branch) = (size(5000, random), random.random_bool(0.5));
    Case::new("rms_norm", &format!("tokens=6 h={width} branch={branch} scale=0.5 eps=1e-5 {}", format(random)))
}

fn ungated_moe(random: &mut Random) -> Case {
    quantized_moe(random).with("activation=relu2")
}

fn head_gemm(random: &mut Random) -> Case {
    let (m, n, k) = (up_to(&[20, 300], random), size(300, random), size(200, random));
    let (heads, kept) = (random.random_range(1..=3), pick(&[0, 5, 8, 64], random));
    Case::new("head_gemm", &format!("m={m} heads={heads} n={n} k={k} kept={kept} {}", format(random)))
}

fn mla_prefill(random: &mut Random) -> Case {
    let (heads, page) = (pick(&[1, 3, 4, 16], random), pick(&[1, 5, 16, 64], random));
    let sizes = pick(&["head_dim=80 value_dim=64", "head_dim=192 value_dim=128"], random);
    let queries = random.random_range(1..=40);
    let sequences = [(queries, queries + random.random_range(0..=100)), (3, 3)];
    mla::chunks(&format!("heads={heads} {sizes} {}", format(random)), page, &sequences)
}

fn gated_norm(random: &mut Random) -> Case {
    let (groups, width, norm) = (up_to(&[3, 40], random), size(600, random), pick(&["before", "after"], random));
    Case::new("gated_norm", &format!("tokens=5 groups={groups} group_size={width} norm={norm} gate=true weight=true"))
}

/// A recurrent layer's decode, with several tokens for each sequence.
fn runs(random: &mut Random) -> Case {
    let layers = [
        ("gated_delta_decode", "heads=2 key_heads=1 head_dim=32 value_dim"),
        ("mamba2_decode", "heads=2 groups=1 state_dim=32 head_dim"),
        ("causal_conv_decode", "width=4 channels"),
    ];
    let ((op, sizes), tokens, width) = (pick(&layers, random), random.random_range(5..=18), size(130, random));
    Case::new(op, &format!("tokens={tokens} {sizes}={width} runs=true"))
}
