//! `language/*` and `strided/*`: the programs in `programs/`, which use the language in ways that the library does not. The device
//! must agree with the interpreter, which runs the front end's IR untouched by any pass.
//!
//! Inputs are small whole numbers, so sums are exact in any order and the results must be equal. A mutable tensor
//! whose name starts with `out` begins as poison, and must keep it wherever the interpreter's does.

use super::Suite;
use super::case::{settings, within};
use super::strides::Strides;
use crate::rig::{POISON, Rig, Stop, Tried, blame};
use rand::RngExt;
use std::collections::{BTreeMap, BTreeSet};
use tilewright_ir::{Elem, Kernel, Trial};
use tilewright_jit::{Choice, Error, Source};
use tilewright_ops::{HostTensor, HostTensors, Op, Ready, TensorSpec};
use tilewright_reference::{Random, Reference, drawn};

pub(crate) struct Program {
    name: &'static str,
    text: &'static str,
    settings: &'static str,
}

macro_rules! program {
    ($name:literal, $settings:literal) => {
        Program { name: $name, text: include_str!(concat!("../../programs/", $name, ".tile")), settings: $settings }
    };
}

pub(crate) const PROGRAMS: &[Program] = &[
    program!("odd_tiles", "m=10"),
    program!("long_tile", "m=3"),
    program!("integers", ""),
    program!("scalars", "m=19 shift=-7 gain=0.75"),
    program!("special_floats", ""),
    program!("casts", ""),
    program!("approximate", ""),
    program!("bytes", "m=15"),
    program!("tiny_tensors", ""),
    program!("masks", ""),
    program!("reductions", "m=3"),
    program!("scans", ""),
    program!("rank_three", ""),
    program!("unit_axes", ""),
    program!("transposes", "m=77"),
    program!("reshapes", ""),
    program!("gathers", ""),
    program!("scatter", "m=53"),
    program!("atomics", "m=1000"),
    program!("atomic_results", ""),
    program!("branches", "m=24"),
    program!("loops", "m=24"),
    program!("loaded_grid", ""),
    program!("no_tiles", ""),
    program!("spans", "m=29"),
    program!("far_spans", "far=2147483647"),
    program!("read_after_write", "m=5"),
    program!("dynamic_rows", "m=9 n=131"),
    program!("wrapped_index", "m=12"),
    program!("dot_plain", "m=100"),
    program!("dot_transposed", ""),
    program!("dot_computed", ""),
    program!("dot_f32", ""),
    program!("dot_small", ""),
    program!("dot_odd", ""),
    program!("dot_chain", ""),
    program!("dot_branch", "m=300"),
    program!("dot_shared_operand", ""),
    program!("dot_dynamic", "m=70 n=45 k=77"),
    program!("dot_ragged", ""),
    program!("dot_gathered", ""),
    program!("dot_written_operand", ""),
    program!("dot_epilogue", ""),
    program!("dot_before_tiles", "m=300"),
    program!("dot_counted_tiles", ""),
    program!("dot_earlier_sums", ""),
    program!("dot_read_twice", "m=70 gain=3"),
    program!("e4m3_casts", ""),
    program!("dequantize", "m=100"),
    program!("dot_decoded", "m=100"),
    program!("dot_scaled", "m=200"),
    program!("dot_fetched", ""),
    program!("dot_regrouped", ""),
    program!("fnuz_casts", ""),
    program!("dot_fp8_codes", ""),
    program!("dot_wrapped", "m=70 n=20"),
    program!("dot_cut_rows", ""),
    program!("dot_mxfp4", ""),
    program!("dot_carried", "m=40"),
    program!("warp_reductions", ""),
    program!("far_counts", "far=2147483647"),
    program!("dot_subtracted", "m=100"),
    program!("dot_alternating", ""),
    program!("dot_in_place", "m=130"),
    program!("dot_padded", ""),
    program!("dot_one_row", "m=3"),
    program!("dot_aligned", "m=70 n=40 k=200"),
    program!("wide_transposes", "m=104"),
    program!("large_exchange", ""),
    program!("large_scan", ""),
    program!("dot_guarded_use", ""),
    program!("dot_long", ""),
    program!("dot_unrolled", ""),
    program!("streams", "m=9"),
    program!("odd_rows", "m=19 n=777"),
    program!("dot_odd_rows", "m=150"),
    program!("dot_odd_depth", ""),
    program!("dot_late", ""),
    program!("dot_two_loops", "m=200"),
    program!("dot_row_maxima", "scale=0.3"),
    program!("dot_paged", ""),
    program!("dot_short_spans", ""),
    program!("dot_folded", ""),
    program!("dot_masked", "far=2147483600"),
    program!("dot_masked_fp8", ""),
    program!("running_sums", "m=9"),
    program!("dot_fixed_operand", "m=200"),
    program!("longs", "big=98765432101"),
    program!("small_types", "m=21"),
    program!("exits", "m=14"),
    program!("slices", "m=37"),
    program!("pairs", "m=100"),
    program!("combines", ""),
    program!("sorts", "m=6"),
    program!("philox", "seed=-12345678901"),
    program!("more_atomics", "m=300"),
    program!("asserted", "seqs=9"),
    program!("dot_int8", "m=20"),
    program!("dot_tf32", "m=100"),
    program!("dequantize_int4", "m=20"),
    program!("dot_batched", ""),
    program!("dot_until", "m=200"),
    program!("elementary", "seed=98765432101"),
    program!("signals", ""),
    program!("dot_skewed", ""),
    program!("dot_hanging", "m=141"),
    program!("dot_no_adapters", "m=128 adapters=0"),
    program!("fused_rows", "m=10"),
    program!("dot_fused", "m=70"),
    program!("dot_new_weights", "m=5"),
];

/// Those that also run on tensors with strides drawn at random.
const STRIDED: &[&str] = &[
    "dot_plain",
    "dot_aligned",
    "dot_gathered",
    "dot_paged",
    "dot_in_place",
    "dot_ragged",
    "odd_rows",
    "pairs",
    "rank_three",
];

/// The relative errors of the programs that are not exact. An instruction is allowed eight units in the last place, and a function
/// of the prelude the error of `pow`, both on the device and in the interpreter.
const INEXACT: [(&str, f64); 2] = [("approximate", 8.0 * f32::EPSILON as f64), ("elementary", 2.0 * 2e-6)];

pub(super) fn add(suite: &mut Suite) {
    // Other fields give other layouts and pipelines. A program may refuse any of them.
    for (program, warps) in PROGRAMS.iter().zip([8, 1, 12, 2].into_iter().cycle()) {
        let (has_dot, mut fields) = (program.name.starts_with("dot"), Vec::new());
        let takes_turns = has_dot && suite.gpu.as_ref().is_some_and(|gpu| gpu.has_async_mma());
        if let Some(gpu) = &suite.gpu {
            fields.push(("warps", if has_dot { 8 } else { warps }));
            fields.extend((!has_dot).then_some(("stages", 2)));
            fields.extend((has_dot && !gpu.warp_mma.is_empty()).then_some(("mma_sync", 1)));
            fields.extend((has_dot && gpu.max_cluster > 1).then_some(("cluster", 2)));
            fields.extend([("split", 2), ("lag", 1)].into_iter().filter(|_| has_dot));
            fields.extend((has_dot && !gpu.deals_pairs()).then_some(("stream", 1)));
        }
        suite.add(format!("language/{}", program.name), move |rig| {
            let mut each: Vec<_> = fields.iter().map(|&field| vec![field]).collect();
            each.extend(takes_turns.then(|| vec![("warps", 8), ("lag", 1), ("pingpong", 1)]));
            let relative = INEXACT.iter().find(|(name, _)| *name == program.name).map_or(0.0, |(_, error)| *error);
            agrees(rig, (&program.op()?, None), &each, relative)
        });
    }
    for program in PROGRAMS.iter().filter(|program| STRIDED.contains(&program.name)) {
        suite.add(format!("strided/{}", program.name), move |rig| {
            let op = program.op()?;
            agrees(rig, (&op, Some(&Strides::drawn(&op, &mut rig.random()))), &[], 0.0)
        });
    }
}

impl Program {
    pub fn op(&self) -> Tried<Op> {
        let source = Source::parse(&format!("{}.tile", self.name), self.text)?;
        Ok(Op::from_source(&source, &settings(self.settings)?, &[])?)
    }
}

/// Compares a file's kernels with the interpreter: with the default schedule, and with each list of `fields` that it
/// does not refuse. The interpreter's tensors are dense, whatever `strides` the device's have.
pub(super) fn agrees(
    rig: &Rig,
    (op, strides): (&Op, Option<&Strides>),
    fields: &[Vec<(&str, u32)>],
    relative: f64,
) -> Tried<String> {
    let placed = strides.map_or_else(|| Ok(op.clone()), |strides| strides.of(op))?;
    let mut compiled = vec![placed.compile(rig.jit, &Choice::Model)?];
    let mut also = String::new();
    for fields in fields {
        let flag = fields.iter().map(|&(name, value)| (name.to_owned(), value)).collect();
        match placed.compile(rig.jit, &Choice::Flag(flag)) {
            Err(Error::Refused(_)) => {
                let fields: Vec<_> = fields.iter().map(|(name, value)| format!("{name}={value}")).collect();
                also += &format!("; {} is refused", fields.join(","));
            }
            ready => compiled.push(ready?),
        }
    }
    let mut random = rig.random();
    let tensor = |spec: &TensorSpec| (spec.name.clone(), start(spec, &mut random));
    let inputs: HostTensors = op.inputs().iter().chain(op.outputs()).map(tensor).collect();
    // A program's result may depend on its tile sizes.
    let params = |ready: &Ready| Vec::from_iter(ready.reports().into_iter().map(|it| it.schedule.params));
    let mut references = BTreeMap::new();
    for params in compiled.iter().map(params).collect::<BTreeSet<_>>() {
        let specs = op.work(rig.jit).kernels;
        let kernels = specs.iter().zip(&params).map(|(spec, params)| spec.specialize(params));
        let outputs = interpreted(&kernels.collect::<Result<Vec<_>, _>>()?, op, &inputs)?;
        references.insert(params, outputs);
    }
    let mut worst = 0.0;
    for ready in &compiled {
        let expected = &references[&params(ready)];
        let judge = || {
            let outputs = strides.map_or_else(|| rig.run(op, ready, &inputs), |it| it.run(rig, ready, &inputs))?;
            let share = Reference::like(expected, relative).judge(&outputs)?;
            has_equal_longs(&outputs, expected).map(|()| share)
        };
        worst = blame(op, ready, judge)?.max(worst);
    }
    Ok(within(worst) + &also)
}

fn start(spec: &TensorSpec, random: &mut Random) -> HostTensor {
    if spec.name.starts_with("out") {
        return HostTensor { elem: spec.elem, shape: spec.shape.clone(), bytes: vec![POISON; spec.bytes()] };
    }
    let (least, most) = match spec.elem {
        Elem::U8 => (0, 255),
        Elem::I8 => (-128, 127),
        Elem::Bool => (0, 1),
        Elem::I32 | Elem::I64 => (-3, 12),
        _ => (-4, 4),
    };
    drawn(spec, random, |random| random.random_range(least..=most) as f32)
}

/// The mutable tensors after the interpreter has run.
fn interpreted(kernels: &[Kernel], op: &Op, inputs: &HostTensors) -> Tried<HostTensors> {
    let mut outputs = op.outputs().iter().map(|spec| (spec.name.clone(), inputs[&spec.name].clone())).collect();
    for kernel in kernels {
        op.interpret(kernel, inputs, &mut outputs, &Trial::default())??;
    }
    Ok(outputs)
}

/// The reference's `f64`s do not hold all the bits of an `i64`.
fn has_equal_longs(outputs: &HostTensors, expected: &HostTensors) -> Tried<()> {
    let wrong = expected.iter().find(|&(name, tensor)| tensor.elem == Elem::I64 && outputs[name] != *tensor);
    wrong.map_or(Ok(()), |(name, _)| Err(Stop::Failed(format!("the low bits of `{name}` are wrong"))))
}
