//! Quantised checkpoints, against the same weights in bf16. Codes and scales are chosen so that their products are
//! exact in bf16.

use crate::assert_refused;
use crate::families::{recorded, six_bits};
use crate::running::{JIT, alone, relative_error, run, tokens};
use crate::tiny::Tiny;
use serde_json::json;
use tilewright_engine::{Engine, Format, Model, Request};
use tilewright_ir::Elem::{self, Bf16, E4m3, F32, U8};
use tilewright_ops::HostTensor;

const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// Quantising activations to e4m3 costs a few hundredths. A misread scale costs several times that.
pub const FP8_ACTIVATIONS: f32 = 0.15;
/// Otherwise only the order of sums differs, and with it a few roundings to bf16.
pub const SAME_WEIGHTS: f32 = 0.01;

#[derive(Clone, Copy)]
pub struct Layout {
    /// The type and the suffix of the codes and of the scales, and the rows and columns that share a scale.
    pub codes: (Elem, &'static str),
    pub scales: (Elem, &'static str),
    pub block: [usize; 2],
    /// The suffix of the tensor that halves all weights, and what it holds.
    pub second: Option<(&'static str, f32)>,
}

pub const FP8: Layout = Layout { codes: (E4m3, ""), scales: (F32, "_scale_inv"), block: [128, 128], second: None };
pub const FP8_ROWS: Layout = Layout { scales: (F32, "_scale"), block: [1, 1 << 20], ..FP8 };
const MXFP8: Layout = Layout { scales: (U8, "_scale_inv"), block: [1, 32], ..FP8 };
pub const QUARK: Layout = Layout { codes: (U8, ""), scales: (U8, "_scale"), ..MXFP8 };
pub const GPT_OSS: Layout = Layout { codes: (U8, "_blocks"), scales: (U8, "_scales"), ..MXFP8 };
pub const MODELOPT: Layout =
    Layout { scales: (E4m3, "_scale"), block: [1, 16], second: Some(("_scale_2", 0.5)), ..QUARK };
const COMPRESSED: Layout = Layout { codes: (U8, "_packed"), second: Some(("_global_scale", 2.0)), ..MODELOPT };

/// Gives the weight `name` new values: unquantised in `plain`, and in the given layout in `quantised`.
pub fn rewrite(name: &str, layout: Layout, plain: &mut Tiny, quantised: &mut Tiny) {
    let stored = quantised.tensors.remove(name).unwrap().shape;
    let is_transposed = layout.codes.1 == "_blocks";
    let (outer, &[a, b]) = stored.split_last_chunk().unwrap();
    let ([rows, columns], [height, width]) = (if is_transposed { [b, a] } else { [a, b] }, layout.block);
    let (count, grid) = (outer.iter().product::<usize>(), [rows.div_ceil(height), columns.div_ceil(width)]);
    let codes: Vec<_> = (0..count * rows * columns).map(six_bits(name)).map(|bits| bits % 16).collect();
    let numbers: Vec<_> =
        codes.iter().map(|&code| E2M1[usize::from(code % 8)] * if code < 8 { 1.0 } else { -1.0 }).collect();
    let exponents: Vec<_> = (0..count * grid[0] * grid[1])
        .map(|index| !index)
        .map(six_bits(name))
        .map(|bits| f32::from(bits % 3) - 7.0)
        .collect();

    let mut meant = vec![0.0; numbers.len()];
    for (index, number) in numbers.iter().enumerate() {
        let (matrix, row, column) = (index / (rows * columns), index / columns % rows, index % columns);
        let place = if is_transposed { (matrix * columns + column) * rows + row } else { index };
        meant[place] = number * exponents[(matrix * grid[0] + row / height) * grid[1] + column / width].exp2();
    }
    plain.tensors.insert(name.into(), HostTensor::from_f32(Bf16, &stored, &meant));

    let mut add = |(elem, suffix): (Elem, &str), inner: &[usize], values: Vec<f32>| {
        quantised
            .tensors
            .insert(format!("{name}{suffix}"), HostTensor::from_f32(elem, &[outer, inner].concat(), &values));
    };
    let packed = codes.chunks(2).map(|pair| f32::from(pair[0] | pair[1] << 4)).collect();
    match layout.codes {
        (U8, "_blocks") => add(layout.codes, &[rows, columns / 32, 16], packed),
        (U8, _) => add(layout.codes, &[rows, columns / 2], packed),
        _ => add(layout.codes, &[rows, columns], numbers),
    }
    let doubling = if layout.second.is_some() { 2.0 } else { 1.0 };
    let scale = |exponent: &f32| if layout.scales.0 == U8 { exponent + 127.0 } else { exponent.exp2() * doubling };
    add(layout.scales, &grid, exponents.iter().map(scale).collect());
    layout.second.into_iter().for_each(|(suffix, value)| add((F32, suffix), &[], vec![value; count]));
}

pub fn pair(family: &str, layouts: &[(&str, Layout)]) -> [Tiny; 2] {
    rewritten(|| recorded(family).model(Bf16), layouts)
}

/// The plain model and the quantised one. A weight gets the layout of the first pattern that its name contains.
pub fn rewritten(model: impl Fn() -> Tiny, layouts: &[(&str, Layout)]) -> [Tiny; 2] {
    let (mut plain, mut quantised) = (model(), model());
    (plain.config["dtype"], quantised.config["dtype"]) = (json!("bfloat16"), json!("bfloat16"));
    let names: Vec<_> = plain.tensors.keys().filter(|name| !name.ends_with("bias")).cloned().collect();
    for name in names {
        if let Some(&(_, layout)) = layouts.iter().find(|(part, _)| name.contains(part)) {
            rewrite(&name, layout, &mut plain, &mut quantised);
        }
    }
    [plain, quantised]
}

/// The median over some prompts of the RMS difference of the logits, as a share of their size.
pub fn difference(a: &Model, b: &Model) -> f32 {
    let requests: Vec<_> =
        (0..9).map(|stride| Request { logits: true, ..Request::greedy(tokens(4, stride), 1) }).collect();
    let [a, b] = [a, b].map(|model| run(&mut Engine::new(&JIT, model, &alone(1)).unwrap(), &requests).unwrap());
    let mut each: Vec<_> = a.iter().zip(&b).map(|(a, b)| relative_error(&b.logits[0], &a.logits[0])).collect();
    each.sort_by(f32::total_cmp);
    each[each.len() / 2]
}

#[test]
fn each_published_layout_gives_the_logits_of_its_weights() {
    let cases = [
        ("qwen3_moe", &[("_proj", FP8)][..], FP8_ACTIVATIONS, false),
        ("qwen3_moe", &[("_proj", MXFP8)], SAME_WEIGHTS, false),
        ("qwen3_moe", &[("mlp.experts", MODELOPT), ("_proj", COMPRESSED)], SAME_WEIGHTS, false),
        ("gpt_oss", &[("experts", GPT_OSS)], SAME_WEIGHTS, false),
        ("granitemoeshared", &[("shared_mlp", FP8), ("_linear", QUARK)], FP8_ACTIVATIONS, false),
        ("granitemoeshared", &[("shared_mlp", FP8_ROWS), ("_linear", QUARK)], SAME_WEIGHTS, true),
    ];
    for (index, (family, layouts, tolerance, is_widened)) in cases.into_iter().enumerate() {
        let [plain, mut quantised] = pair(family, layouts);
        let (plain, model) = (plain.save().open(), quantised.save().open());
        assert_eq!(model.notes().any(|note| note.contains("widened")), is_widened);
        let error = difference(&plain, &model);
        assert!(error < tolerance, "case {index} is off by {error}");

        let is_scales = |name: &str| name.contains(layouts[0].0) && name.ends_with(layouts[0].1.scales.1);
        for (_, scales) in quantised.tensors.iter_mut().filter(|(name, _)| is_scales(name)) {
            scales.bytes.rotate_left(scales.elem.bytes() as usize);
        }
        let error = difference(&plain, &quantised.save().open());
        assert!(error > tolerance, "in case {index}, misplaced scales cost only {error}");
    }
}

#[test]
fn quantising_on_load_keeps_weights_that_the_format_holds() {
    let [plain, quantised] =
        pair("qwen3_moe", &[("mlp.experts", QUARK), ("mlp.down", QUARK), ("mlp.up", QUARK), ("mlp.gate_", QUARK)]);
    let (plain, quantised) = (plain.save(), quantised.save());
    assert_eq!(difference(&quantised.open(), &plain.open().quantize(Format::Mxfp4).unwrap()), 0.0);
    let error = difference(&plain.open(), &plain.open().quantize(Format::Fp8Block).unwrap());
    assert!(0.0 < error && error < FP8_ACTIVATIONS, "{error}");
    assert_refused(quantised.open().quantize(Format::Fp8Block), &["quantised already"]);
    assert_refused(plain.open().quantize(Format::Nvfp4), &["fp8_block or mxfp4"]);
}

#[test]
fn a_wrong_scale_is_named_and_an_unused_one_is_reported() {
    let name = "model.layers.1.self_attn.q_proj.weight_scale_inv";
    let ones = |elem, shape: &[usize]| Some(HostTensor::from_f32(elem, shape, &vec![1.0; shape.iter().product()]));
    for (tensor, message) in
        [(None, "is missing"), (ones(F32, &[4, 2]), "implies [2, 1]"), (ones(Elem::I32, &[2, 1]), "is I32")]
    {
        let [_, mut model] = pair("qwen3", &[("_proj", FP8)]);
        model.tensors.remove(name);
        model.tensors.extend(tensor.map(|tensor| (name.to_owned(), tensor)));
        assert_refused(Model::open(&model.save().files), &[name, message]);
    }
    let [_, mut model] = pair("qwen3", &[("_proj", MODELOPT)]);
    model.config["quantization_config"] = json!({ "quant_method": "modelopt", "quant_algo": "NVFP4" });
    model.tensors.extend(ones(F32, &[]).map(|scale| ("model.layers.0.self_attn.k_proj.k_scale".to_owned(), scale)));
    assert!(model.save().open().notes().any(|note| note.contains("only with --kv-format fp8")));
}

/// MiMo-V2-Flash with its published heads. In the full layer, each head's keys and values are quantised as one matrix.
fn headwise() -> [Tiny; 2] {
    const KEYS: usize = 192;
    const VALUES: usize = 128;
    let mut recorded = recorded("mimo_v2_flash");
    (recorded.config["head_dim"], recorded.config["v_head_dim"]) = (json!(KEYS), json!(VALUES));
    for (name, shape) in recorded.tensors.iter_mut().filter(|(name, _)| name.contains("attn") && name.contains("proj"))
    {
        shape[usize::from(name.contains("o_proj"))] *= 4;
    }
    let mut models = [(); 2].map(|()| recorded.model(Bf16));
    let module = "model.layers.0.self_attn";
    for head in ["first", "second"] {
        let [plain, quantised] = &mut models;
        quantised.tensors.insert(head.into(), HostTensor::from_f32(Bf16, &[KEYS + VALUES, 128], &[0.0; 320 * 128]));
        rewrite(head, FP8, plain, quantised);
    }
    for (model, suffix, key_rows) in [(0, "", KEYS), (1, "", KEYS), (1, "_scale_inv", 2)] {
        let tensors = &mut models[model].tensors;
        let heads = ["first", "second"].map(|head| tensors.remove(&format!("{head}{suffix}")).unwrap());
        let (rows, columns, elem) = (heads[0].shape[0], heads[0].shape[1], heads[0].elem);
        for (name, own) in [("k_proj", 0..key_rows), ("v_proj", key_rows..rows)] {
            let numbers = heads.iter().flat_map(|head| head.to_f32()[own.start * columns..own.end * columns].to_vec());
            let tensor = HostTensor::from_f32(elem, &[2 * own.len(), columns], &numbers.collect::<Vec<_>>());
            tensors.insert(format!("{module}.{name}.weight{suffix}"), tensor);
        }
    }
    models
}

#[test]
fn a_block_that_runs_from_keys_into_values_scales_both() {
    let [plain, mut quantised] = headwise();
    let mut stated = Tiny { config: quantised.config.clone(), tensors: quantised.tensors.clone() };
    let others = ["o_proj", "mlp", "layers.1"];
    stated.config["quantization_config"] =
        json!({ "quant_method": "fp8", "weight_block_size": [128, 128], "ignored_layers": others });
    assert_eq!(crate::makers::foreseen_formats(&stated.save(), 1), ["f16"]);
    let plain = plain.save();
    for tp in [1, 2] {
        let model = quantised.save().open().split(tp).unwrap();
        assert!(model.notes().any(|note| note.contains("widened")));
        assert_eq!(difference(&plain.open().split(tp).unwrap(), &model), 0.0);
    }

    let name = "model.layers.0.self_attn.v_proj.weight_scale_inv";
    quantised.tensors.insert(name.into(), HostTensor::from_f32(F32, &[2, 1], &[1.0; 2]));
    assert!(difference(&plain.open(), &quantised.save().open()) > SAME_WEIGHTS);
    quantised.tensors.insert(name.into(), HostTensor::from_f32(F32, &[4, 1], &[1.0; 4]));
    assert_refused(Model::open(&quantised.save().files), &[name, "implies [2, 1]"]);
}
