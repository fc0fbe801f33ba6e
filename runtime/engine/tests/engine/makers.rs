//! Checkpoints with the configs, names and shapes that each quantising tool writes.

use crate::families::recorded;
use crate::formats::{
    FP8, FP8_ACTIVATIONS, FP8_ROWS, Layout, MODELOPT, QUARK, SAME_WEIGHTS, difference, pair, rewritten,
};
use crate::running::{JIT, alone, relative_error, run, tokens};
use crate::tiny::{Saved, Tiny};
use crate::{assert_refused, model_ops};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use tilewright_device::Device;
use tilewright_engine::{Config, Engine, Format, Model, Request};
use tilewright_ir::Elem::{Bf16, F16, F32};
use tilewright_jit::{Jit, Options};
use tilewright_ops::{HostTensor, Op};
use tilewright_passes::Target;

const FP8_TENSOR: Layout = Layout { block: [1 << 20; 2], ..FP8_ROWS };
const FP8_BLOCKS: Layout = Layout { scales: (Bf16, "_scale"), ..FP8 };

fn products(ops: impl Iterator<Item = Op>) -> BTreeSet<String> {
    ops.filter(|op| ["gemm", "moe"].contains(&op.name())).map(|op| op.key().to_string()).collect()
}

fn tuned(saved: &Saved, tp: u32) -> Vec<Op> {
    model_ops((saved.path().to_str().unwrap(), None), tp, None, &[1]).unwrap()
}

/// The formats that `tune --model` predicts, each with its rule for quantising activations if it has one.
pub fn foreseen_formats(saved: &Saved, tp: u32) -> Vec<String> {
    let describe = |op: &Op| {
        let (format, activations) = (op.setting("format")?, op.setting("activations")?);
        Some(if activations == "given" { format } else { format!("{format} {activations}") })
    };
    tuned(saved, tp).iter().filter_map(describe).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The config alone must predict these formats, and exactly the ops that the checkpoint then runs.
#[track_caller]
pub fn assert_foreseen(saved: &Saved, formats: &[&str]) {
    assert_eq!(foreseen_formats(saved, 1), formats);
    let served = Engine::compile(&JIT, &saved.open(), &alone(1)).unwrap();
    assert_eq!(products(tuned(saved, 1).into_iter()), products(served.iter().map(|ready| ready.op().clone())));
}

pub fn with_config(mut model: Tiny, quantization: Value) -> Tiny {
    model.config["quantization_config"] = quantization;
    model
}

fn reshape(model: &mut Tiny, suffix: &str, shape: impl Fn(&[usize]) -> Vec<usize>) {
    model.tensors.iter_mut().filter(|it| it.0.ends_with(suffix)).for_each(|(_, it)| it.shape = shape(&it.shape));
}

fn squeeze(shape: &[usize]) -> Vec<usize> {
    shape.iter().copied().filter(|&size| size != 1).collect()
}

fn quark(weight: &Value, inputs: &Value) -> Value {
    let scheme = json!({ "weight": weight, "input_tensors": inputs, "output_tensors": null, "bias": null });
    json!({ "quant_method": "quark", "global_quant_config": scheme, "exclude": ["lm_head", "*.gate"] })
}

fn fp4(mode: Value) -> Value {
    json!({
        "dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0", "is_dynamic": true,
        "round_method": "half_even", "scale_calculation_mode": mode,
    })
}

pub fn compressed(format: &str, weights: Value, inputs: Value) -> Value {
    let group = json!({ "targets": ["Linear"], "weights": weights, "input_activations": inputs });
    json!({
        "quant_method": "compressed-tensors", "format": format, "config_groups": { "group_0": group },
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    })
}

fn compressed_fp8(strategy: &str, block: Value, inputs: Value) -> Value {
    let weights = json!({ "type": "float", "num_bits": 8, "strategy": strategy, "block_structure": block });
    compressed("float-quantized", weights, inputs)
}

fn modelopt(algorithm: &str) -> Value {
    json!({ "quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"] })
}

#[test]
fn fp8_by_rows_keeps_its_format_if_activations_are_quantised_and_is_otherwise_widened_exactly() {
    type Reshape = fn(&[usize]) -> Vec<usize>;
    let (dynamic, none) = (json!({ "type": "float", "num_bits": 8, "dynamic": true }), Value::Null);
    let per_row = json!({ "dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0 });
    let fp8 = json!({ "quant_method": "fp8", "activation_scheme": "static" });
    let small_blocks = Layout { block: [32, 64], ..FP8_BLOCKS };
    let cases: [(_, _, Reshape, _); 10] = [
        ("qwen3_moe", FP8_TENSOR, squeeze, fp8.clone()),
        ("qwen3_moe", Layout { scales: FP8.scales, ..FP8_TENSOR }, squeeze, fp8),
        ("qwen3_moe", FP8_TENSOR, squeeze, modelopt("FP8")),
        ("qwen3_moe", FP8_TENSOR, |_| vec![1], compressed_fp8("tensor", none.clone(), none.clone())),
        ("qwen3_moe", FP8_ROWS, squeeze, modelopt("FP8_PER_CHANNEL_PER_TOKEN")),
        ("qwen3_moe", FP8_ROWS, squeeze, quark(&per_row, &none)),
        ("qwen3_moe", FP8_ROWS, <[_]>::to_vec, compressed_fp8("channel", none.clone(), dynamic.clone())),
        ("qwen3", FP8_ROWS, <[_]>::to_vec, json!({ "quant_method": "fbgemm_fp8" })),
        ("qwen3", small_blocks, <[_]>::to_vec, compressed_fp8("block", json!([32, 64]), dynamic)),
        // Its inputs are not to be quantised.
        ("qwen3", FP8_BLOCKS, <[_]>::to_vec, compressed_fp8("block", json!([128, 128]), none)),
    ];
    for (index, (family, layout, shape, config)) in cases.into_iter().enumerate() {
        let [plain, mut quantised] = pair(family, &[("_proj", layout)]);
        reshape(&mut quantised, layout.scales.1, shape);
        let (plain, saved) = (plain.save(), with_config(quantised, config).save());
        let is_widened = [3, 5, 8, 9].contains(&index);
        assert_foreseen(&saved, if is_widened { &["bf16"] } else { &["bf16", "fp8_channel"] });
        assert_eq!(saved.open().notes().any(|note| note.contains("widened")), is_widened, "case {index}");
        let tp = 1 + index % 2;
        let [plain, quantised] = [&plain, &saved].map(|it| it.open().split(tp).unwrap());
        let error = difference(&plain, &quantised);
        assert!((error == 0.0) == is_widened && error < FP8_ACTIVATIONS, "case {index} is off by {error}");
    }
}

#[test]
fn fp8_in_blocks_keeps_its_kernel_under_each_makers_name() {
    let inputs = json!({ "type": "float", "num_bits": 8, "dynamic": true, "strategy": "group", "group_size": 128 });
    let [plain, quantised] = pair("qwen3_moe", &[("_proj", FP8_BLOCKS)]);
    let mut model = with_config(quantised, compressed_fp8("block", json!([128, 128]), inputs));
    let first = model.save();
    assert_foreseen(&first, &["bf16", "fp8_block"]);
    assert!(difference(&plain.save().open(), &first.open()) < FP8_ACTIVATIONS);

    reshape(&mut model, "_scale", |shape| vec![shape[0], 1, shape[1], 1]);
    let second = with_config(model, modelopt("FP8_PB_WO")).save();
    assert_foreseen(&second, &["bf16", "fp8_block"]);
    assert_eq!(difference(&first.open(), &second.open()), 0.0);
}

#[test]
fn experts_that_share_a_tensor_have_scales_in_any_shape() {
    for layout in [FP8_TENSOR, FP8_ROWS] {
        let [plain, mut quantised] = pair("granitemoe", &[("_linear", layout)]);
        let plain = plain.save().open();
        assert_eq!(difference(&plain, &quantised.save().open()), 0.0);
        reshape(&mut quantised, "_scale", squeeze);
        assert_eq!(difference(&plain, &quantised.save().open()), 0.0);
    }
}

#[test]
fn scales_for_columns_and_offsets_are_refused() {
    let name = "model.layers.0.mlp.down_proj.weight";
    let [plain, mut model] = pair("qwen3", &[("_proj", FP8_ROWS)]);
    let mut with_offset = |value| {
        model.tensors.insert(format!("{name}_zero_point"), HostTensor::from_f32(F32, &[128, 1], &[value; 128]));
        Model::open(&model.save().files)
    };
    assert_refused(with_offset(1.0), &[name, "not all zeros"]);
    assert_eq!(difference(&plain.save().open(), &with_offset(0.0).unwrap()), 0.0);
    reshape(&mut model, &format!("{name}_scale"), |_| vec![1, 128]);
    assert_refused(Model::open(&model.save().files), &[name, "[1, 128]"]);
}

fn transposed(tensor: &HostTensor) -> HostTensor {
    let (&[count, rows, columns], size) = (&tensor.shape[..], tensor.elem.bytes() as usize) else { panic!("not 3-D") };
    let source = |to: usize| to / (rows * columns) * rows * columns + to % rows * columns + to / rows % columns;
    let bytes =
        (0..count * rows * columns).flat_map(|to| &tensor.bytes[source(to) * size..][..size]).copied().collect();
    HostTensor { elem: tensor.elem, shape: vec![count, columns, rows], bytes }
}

/// gpt-oss in bf16, and with experts in a layout: `[experts, rows, columns]`, gate and up rows alternating.
fn gpt_oss(layout: Layout) -> [Tiny; 2] {
    let turn = |mut model: Tiny| {
        model.tensors.values_mut().filter(|it| it.shape.len() == 3).for_each(|it| *it = transposed(it));
        model
    };
    let [plain, quantised] = rewritten(|| turn(recorded("gpt_oss").model(Bf16)), &[("experts", layout)]);
    [turn(plain), quantised]
}

#[test]
fn gpt_oss_loads_with_a_module_for_each_expert() {
    let fixed = json!({ "dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": false });
    let per_row = json!({ "dtype": "fp8_e4m3", "qscheme": "per_channel" });
    for (layout, weight, formats, tolerance) in [
        (QUARK, fp4(json!("even")), &["bf16", "mxfp4"][..], SAME_WEIGHTS),
        (FP8_TENSOR, fixed.clone(), &["bf16", "fp8_channel"], FP8_ACTIVATIONS),
        (FP8_ROWS, per_row, &["bf16", "fp8_channel"], FP8_ACTIVATIONS),
    ] {
        let [plain, mut model] = gpt_oss(layout);
        for (name, all) in model.tensors.extract_if(.., |name, _| name.contains("experts")).collect::<Vec<_>>() {
            let ((module, rest), count) = (name.split_once("experts.").unwrap(), all.shape[0]);
            let rest = rest.replace("proj", "proj.weight").replace("weight_bias", "bias");
            for (expert, bytes) in all.bytes.chunks(all.bytes.len() / count).enumerate() {
                let own = HostTensor { elem: all.elem, shape: squeeze(&all.shape[1..]), bytes: bytes.to_vec() };
                model.tensors.insert(format!("{module}experts.{expert}.{rest}"), own);
            }
        }
        let mut config = quark(&weight, &fixed);
        config["exclude"] = json!(["lm_head", "*self_attn*", "*router*"]);
        let (plain, saved) = (plain.save(), with_config(model, config).save());
        assert_foreseen(&saved, formats);
        for tp in [1, 2] {
            let error = difference(&plain.open().split(tp).unwrap(), &saved.open().split(tp).unwrap());
            assert!(error <= tolerance, "{formats:?} on {tp} ranks is off by {error}");
        }
    }
}

#[test]
fn gpt_oss_loads_transposed_as_modelopt_saves_it() {
    for (layout, tolerance) in [(MODELOPT, SAME_WEIGHTS), (FP8_ROWS, 0.0)] {
        let [plain, mut model] = gpt_oss(layout);
        let turn = |(name, it): (String, HostTensor)| {
            (name.replace("_scale", "_weight_scale"), if it.shape.len() == 3 { transposed(&it) } else { it })
        };
        model.tensors = model.tensors.into_iter().map(turn).collect();
        let error = difference(&plain.save().open().split(2).unwrap(), &model.save().open().split(2).unwrap());
        assert!(error <= tolerance, "{error}");
    }
}

#[test]
fn fixed_scales_and_folded_algorithms_change_nothing() {
    let [_, model] = pair("qwen3", &[("_proj", QUARK)]);
    let mut model = with_config(model, quark(&fp4(json!("even")), &Value::Null));
    let bare = model.save().open();
    let config = &mut model.config["quantization_config"];
    config["algo_config"] =
        json!([{ "name": "autosmoothquant" }, { "name": "gptq" }, { "name": "rotation", "r1": true, "r4": false }]);
    let cached = json!({ "weight": fp4(json!("even")), "output_tensors": { "dtype": "fp8_e4m3" } });
    config["layer_quant_config"] = json!({ "*k_proj": cached, "*v_proj": cached });
    let scalar = HostTensor::from_f32(F32, &[], &[0.25]);
    for name in [
        "k_proj.output_scale",
        "v_proj.output_scale",
        "q_proj.output_scale",
        "prob_output_scale",
        "kv_scale",
        "q_scale",
        "k_proj.k_bias",
        "o_proj.input_scale_2",
        "o_proj.activation_scale",
        "o_proj.input_zero_point",
    ] {
        model.tensors.insert(format!("model.layers.0.self_attn.{name}"), scalar.clone());
    }
    let saved = model.save();
    assert_foreseen(&saved, &["bf16", "mxfp4"]);
    assert_eq!((difference(&bare, &saved.open()), saved.open().notes().count()), (0.0, 2));

    // The weights are wrong without this factor on their inputs.
    model.tensors.insert("model.layers.0.self_attn.o_proj.pre_quant_scale".into(), scalar);
    assert_refused(Model::open(&model.save().files), &["pre_quant_scale", "has no place"]);
}

#[test]
fn activations_are_rounded_by_the_checkpoints_rule() {
    let saved = |config| with_config(pair("qwen3", &[("_proj", QUARK)]).into_iter().nth(1).unwrap(), config).save();
    let by_mode = |mode: Value| quark(&fp4(json!("even")), &fp4(mode));
    let mx = json!({ "type": "float", "num_bits": 4, "strategy": "group", "group_size": 32, "dynamic": true });
    let mut mixed = by_mode(json!("even"));
    mixed["layer_quant_config"] = json!({
        "*.[0-0].self_attn.?_proj": by_mode(json!("floor"))["global_quant_config"],
        "*.1.self_attn*": { "weight": fp4(json!("even")), "input_tensors": null },
    });
    for (config, formats) in [
        (by_mode(json!("even")), &["bf16", "mxfp4 native_even"][..]),
        (by_mode(json!(null)), &["bf16", "mxfp4 native_even"]),
        (by_mode(json!("floor")), &["bf16", "mxfp4 native"]),
        (by_mode(json!("ceil")), &["bf16", "mxfp4 native_ceil"]),
        (compressed("mxfp4-pack-quantized", mx.clone(), mx), &["bf16", "mxfp4 native_even"]),
        (mixed, &["bf16", "mxfp4", "mxfp4 native", "mxfp4 native_even"]),
    ] {
        assert_foreseen(&saved(config), formats);
    }
    let fp8 = json!({ "dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": true });
    assert!(saved(quark(&fp4(json!("even")), &fp8)).open().notes().any(|note| note.contains("keep their 16 bits")));
}

#[test]
fn the_format_may_be_stated_only_in_modelopts_own_file() {
    let [_, model] = pair("qwen3_moe", &[("_proj", MODELOPT)]);
    let (saved, settings) = (model.save(), json!({ "quant_algo": "NVFP4", "exclude_modules": ["lm_head"] }));
    saved.write("hf_quant_config.json", json!({ "producer": { "name": "modelopt" }, "quantization": settings }));
    assert_foreseen(&saved, &["bf16", "nvfp4"]);
    assert_eq!(foreseen_formats(&saved, 2), ["bf16", "nvfp4"]);
    // Some versions wrote the same into config.json, with no method.
    assert_eq!(with_config(model, settings).save().config(), saved.config());

    let [_, model] =
        pair("qwen3_moe", &[("mlp.experts", MODELOPT), ("self_attn.o_proj", FP8_TENSOR), ("head", MODELOPT)]);
    let (saved, nvfp4) = (model.save(), json!({ "quant_algo": "NVFP4", "group_size": 16 }));
    let layers = json!({
        "model.layers.0.self_attn.o_proj": { "quant_algo": "FP8" }, "model.layers.1.self_attn.o_proj": { "quant_algo": "FP8" },
        "model.layers.1.mlp.experts": nvfp4, "lm_head": nvfp4,
    });
    let write = |settings| saved.write("hf_quant_config.json", json!({ "quantization": settings }));
    write(json!({ "quant_algo": "MIXED_PRECISION", "quantized_layers": layers }));
    assert_foreseen(&saved, &["bf16", "fp8_channel", "nvfp4"]);
    write(json!({ "quant_algo": "W4A16_AWQ" }));
    assert_refused(Config::load(&saved.files), &["hf_quant_config.json", "quant_algo", "W4A16_AWQ"]);
}

#[test]
fn matrices_that_the_loader_widens_are_foreseen() {
    let stated =
        |ignored: &[&str]| json!({ "quant_method": "fp8", "weight_block_size": [128, 128], "ignore": ignored });
    // Its keys have 96 rows.
    let [_, model] = pair("mimo_v2_flash", &[("_proj", FP8)]);
    assert_foreseen(&with_config(model, stated(&[])).save(), &["bf16", "fp8_block"]);
    // One op's matrices differ.
    let [_, model] = pair("qwen3_moe", &[("q_proj", FP8), ("experts.0", FP8), ("experts.1", FP8), ("experts.2", FP8)]);
    let spared = ["k_proj", "v_proj", "o_proj", "model.layers.0.mlp", "model.layers.1.mlp.experts.3"];
    assert_foreseen(&with_config(model, stated(&spared)).save(), &["bf16"]);
}

#[test]
fn each_group_of_compressed_tensors_has_its_own_format() {
    let of_mlp = ["gate_proj", "up_proj", "down_proj"].map(|name| (name, MODELOPT));
    let [_, model] = pair("qwen3_moe", &[&of_mlp[..], &[("_proj", FP8_BLOCKS)]].concat());
    let mut config = compressed_fp8("block", json!([128, 128]), json!({ "dynamic": true }));
    let weights = json!({ "type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16 });
    config["config_groups"]["group_1"] = json!({ "targets": ["re:(?!.*self_attn).*_proj$"], "weights": weights });
    config["format"] = json!("mixed-precision");
    assert_foreseen(&with_config(model, config).save(), &["bf16", "fp8_block", "nvfp4"]);
}

#[test]
fn an_f16_model_takes_the_type_that_its_format_needs() {
    let [plain, quantised] = pair("qwen3", &[("_proj", QUARK)]);
    let in_f16 = |mut model: Tiny| {
        let wide = model.tensors.values_mut().filter(|it| it.elem == Bf16);
        wide.for_each(|it| *it = HostTensor::from_f32(F16, &it.shape, &it.to_f32()));
        model.config["dtype"] = json!("float16");
        model
    };
    let quantised = with_config(quantised, quark(&fp4(json!("even")), &Value::Null));
    let (in_bf16, saved, plain) = (quantised.save(), in_f16(quantised).save(), in_f16(plain).save());
    assert_foreseen(&saved, &["bf16", "mxfp4"]);
    assert_eq!(difference(&in_bf16.open(), &saved.open()), 0.0);

    for format in [Format::Fp8Block, Format::Mxfp4] {
        let source = (plain.path().to_str().unwrap(), None);
        let tuned = model_ops(source, 1, Some(&format.to_string()), &[1]).unwrap();
        let served = Engine::compile(&JIT, &plain.open().quantize(format).unwrap(), &alone(1)).unwrap();
        assert_eq!(products(tuned.into_iter()), products(served.iter().map(|ready| ready.op().clone())));
    }
}

#[test]
fn a_setting_that_would_change_the_numbers_is_refused_by_name() {
    let by_quark = quark(&fp4(json!("even")), &fp4(json!("even")));
    let by_compressed = compressed_fp8("channel", Value::Null, Value::Null);
    let by_packing =
        compressed("pack-quantized", json!({ "type": "int", "num_bits": 4, "strategy": "channel" }), Value::Null);
    let columns = json!({ "dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 1 });
    for (config, path, value, named) in [
        (&by_quark, "algo_config", json!([{ "name": "rotation", "online_r1_rotation": true }]), "online_r1_rotation"),
        (&by_quark, "algo_config", json!([{ "name": "smooth" }, { "name": "rotation", "r4": true }]), "[1].r4"),
        (&by_quark, "algo_config", json!({ "name": "quarot" }), "quarot"),
        (&by_quark, "algo_config", json!([{ "name": "svdquant" }]), "svdquant"),
        (&by_quark, "export.weight_format", json!("fake_quantized"), "fake_quantized"),
        (&by_quark, "global_quant_config.bias", json!({ "dtype": "int8" }), "bias"),
        (&by_quark, "global_quant_config.weight", columns, "ch_axis"),
        (&by_quark, "global_quant_config.weight.scale_format", json!("e4m3"), "MXFP4"),
        (&by_quark, "global_quant_config.input_tensors.scale_calculation_mode", json!("rceil"), "rceil"),
        (&by_quark, "global_quant_config.input_tensors.round_method", json!("floor"), "round_method"),
        (&by_quark, "layer_type_quant_config.Linear.weight.dtype", json!("int4"), "int4"),
        (&by_compressed, "config_groups.group_0.weights.type", json!("posit"), "posit"),
        (&by_packing, "config_groups.group_0.weights.num_bits", json!(8), "num_bits"),
        (&by_packing, "config_groups.group_0.weights.actorder", json!("group"), "actorder"),
        (&json!({ "quant_method": "gptq" }), "desc_act", json!(true), "true"),
        (&json!({ "quant_method": "gptq" }), "bits", json!(8), "8"),
        (&json!({ "quant_method": "gptq" }), "checkpoint_format", json!("marlin"), "marlin"),
        (&json!({ "quant_method": "awq" }), "version", json!("gemv"), "gemv"),
        (&json!({ "quant_method": "mxfp8" }), "moe_quant_algo", json!("INT3"), "INT3"),
        (&by_compressed, "config_groups.group_0.weights.symmetric", json!(false), "symmetric"),
        (&by_compressed, "sparsity_config.format", json!("sparse-24-bitmask"), "sparse-24"),
        (&by_compressed, "transform_config.config_groups", json!({ "R1": {} }), "R1"),
        (&modelopt("NVFP4"), "group_size", json!(32), "32"),
        (&modelopt("NVFP4"), "quant_algo", json!("NVFP4_AWQ"), "NVFP4_AWQ"),
        (&json!({ "quant_method": "fp8" }), "fmt", json!("e5m2"), "e5m2"),
    ] {
        let mut whole = recorded("qwen3").config;
        whole["quantization_config"] = config.clone();
        *path.split('.').fold(&mut whole["quantization_config"], |outer, key| &mut outer[key]) = value;
        let field = path.split('.').next().unwrap();
        assert_refused(Config::load(&Saved::with_config(&whole).files), &["config.json", field, named]);
    }
}

/// Halving the codes and doubling the scales is exact, so only the order of the sums differs from the CPU's.
#[test]
fn gfx942_loads_fp8_as_fnuz_and_gives_the_same_logits() {
    let (target, per_token) = (Target::gpu_named("gfx942").unwrap(), modelopt("FP8_PER_CHANNEL_PER_TOKEN"));
    let gpu = Jit::new(&Device::simulator(target.clone(), 4, 0), Options { isolated: true, ..Options::default() });
    let [[_, blocks], [_, rows]] = [FP8, FP8_ROWS].map(|layout| pair("qwen3_moe", &[("_proj", layout)]));
    for model in [blocks, with_config(rows, per_token)] {
        let (model, request) = (model.save().open(), [Request { logits: true, ..Request::greedy(tokens(4, 1), 1) }]);
        assert!(products(model.ops(&target, &[1]).unwrap().into_iter()).iter().any(|key| key.contains("fnuz=1")));
        let [ours, truth] = [&gpu, &*JIT]
            .map(|jit| run(&mut Engine::new(jit, &model, &alone(4)).unwrap(), &request).unwrap().remove(0));
        let error = relative_error(&ours.logits[0], &truth.logits[0]);
        assert!(error < FP8_ACTIVATIONS / 5.0, "{error}");
    }
}
