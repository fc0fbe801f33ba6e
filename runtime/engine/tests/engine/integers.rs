//! Integer checkpoints, against the same weights in bf16. Their scales are powers of two, so that the weights are exact.

use crate::assert_refused;
use crate::families::{recorded, six_bits};
use crate::formats::{SAME_WEIGHTS, difference};
use crate::makers::{assert_foreseen, compressed, with_config};
use crate::tiny::Tiny;
use serde_json::{Value, json};
use tilewright_engine::Model;
use tilewright_ir::Elem::{Bf16, F16, I8, I32};
use tilewright_ops::HostTensor;

/// Rounding each token's activations to 8 bits costs about a hundredth in each product.
const INT8_ACTIVATIONS: f32 = 0.05;

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Awq,
    /// What is added to a stored zero point.
    Gptq(u32),
    Packed {
        has_zeros: bool,
    },
    Int8,
}

fn table<T>([rows, columns]: [usize; 2], at: impl Fn(usize, usize) -> T) -> Vec<T> {
    (0..rows * columns).map(|index| at(index / columns, index % columns)).collect()
}

/// A tensor of words. `nibble` gives each of a word's eight numbers, the lowest first.
fn words(shape: [usize; 2], nibble: impl Fn(usize, usize, usize) -> u32) -> HostTensor {
    let word = |row, column| (0..8).map(|place| (nibble(row, column, place) & 15) << (4 * place)).sum::<u32>();
    HostTensor {
        elem: I32,
        shape: shape.into(),
        bytes: table(shape, word).into_iter().flat_map(u32::to_le_bytes).collect(),
    }
}

/// The plain model, and the one whose projections are integers in groups of this size.
fn pair(family: &str, method: Method, group: usize) -> [Tiny; 2] {
    let [mut plain, mut quantised] = [(); 2].map(|()| recorded(family).model(Bf16));
    (plain.config["dtype"], quantised.config["dtype"]) = (json!("bfloat16"), json!("bfloat16"));
    for (name, stored) in quantised.tensors.extract_if(.., |name, _| name.ends_with("_proj.weight")).collect::<Vec<_>>()
    {
        let (rows, columns, bits) = (stored.shape[0], stored.shape[1], six_bits(&name));
        let (group, has_zeros) =
            (group.min(columns), !matches!(method, Method::Packed { has_zeros: false } | Method::Int8));
        let groups = columns / group;
        let code = |n: usize, k: usize| u32::from(bits(n * columns + k) % 16);
        let zero = |n: usize, g: usize| if has_zeros { u32::from(6 + bits(!(n * groups + g)) % 4) } else { 8 };
        let scale = |n: usize, g: usize| (f32::from(bits(!(n * groups + g)) / 4 % 3) - 7.0).exp2();
        let centred = |n, k| code(n, k) as f32 - zero(n, k / group) as f32;
        let meant = table([rows, columns], |n, k| centred(n, k) * scale(n, k / group));
        plain.tensors.insert(name.clone(), HostTensor::from_f32(Bf16, &[rows, columns], &meant));

        let by_rows = HostTensor::from_f32(Bf16, &[rows, groups], &table([rows, groups], scale));
        let by_groups = HostTensor::from_f32(F16, &[groups, rows], &table([groups, rows], |g, n| scale(n, g)));
        let shuffled = |word: usize, place: usize| 8 * word + [0, 2, 4, 6, 1, 3, 5, 7][place];
        let tensors = match method {
            Method::Awq => vec![
                ("qweight", words([columns, rows / 8], |k, j, i| code(shuffled(j, i), k))),
                ("qzeros", words([groups, rows / 8], |g, j, i| zero(shuffled(j, i), g))),
                ("scales", by_groups),
            ],
            Method::Gptq(offset) => vec![
                ("qweight", words([columns / 8, rows], |j, n, i| code(n, 8 * j + i))),
                ("qzeros", words([groups, rows / 8], |g, j, i| zero(8 * j + i, g) - offset)),
                ("scales", by_groups),
                ("g_idx", HostTensor::from_f32(I32, &[columns], &table([1, columns], |_, k| (k / group) as f32))),
            ],
            Method::Packed { .. } => {
                let zeros = ("weight_zero_point", words([rows / 8, groups], |j, g, i| zero(8 * j + i, g)));
                let codes = ("weight_packed", words([rows, columns / 8], |n, j, i| code(n, 8 * j + i)));
                [codes, ("weight_scale", by_rows)].into_iter().chain(has_zeros.then_some(zeros)).collect()
            }
            Method::Int8 => {
                vec![
                    ("weight", HostTensor::from_f32(I8, &[rows, columns], &table([rows, columns], centred))),
                    ("weight_scale", by_rows),
                ]
            }
        };
        quantised.tensors.extend(tensors.into_iter().map(|(part, tensor)| (name.replace("weight", part), tensor)));
    }
    [plain, quantised]
}

fn packed(group: usize, has_zeros: bool) -> Value {
    let weights =
        json!({ "type": "int", "num_bits": 4, "strategy": "group", "group_size": group, "symmetric": !has_zeros });
    compressed("pack-quantized", weights, Value::Null)
}

/// With four ranks, each has a part of a group.
#[test]
fn each_packing_keeps_its_format_and_gives_the_logits_of_its_weights() {
    let int8 = json!({ "type": "int", "num_bits": 8, "strategy": "channel", "dynamic": true });
    for (family, method, group, config) in [
        ("qwen2", Method::Awq, 128, json!({ "quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM" })),
        (
            "qwen3_moe",
            Method::Gptq(1),
            64,
            json!({ "quant_method": "gptq", "group_size": 64, "dynamic": { "lm_head": {} } }),
        ),
        (
            "mistral",
            Method::Gptq(0),
            256,
            json!({ "quant_method": "gptq", "group_size": -1, "checkpoint_format": "gptq_v2" }),
        ),
        ("qwen3_moe", Method::Packed { has_zeros: true }, 64, packed(64, true)),
        ("qwen2", Method::Packed { has_zeros: false }, 32, packed(32, false)),
        ("qwen3_moe", Method::Int8, 256, compressed("int-quantized", int8.clone(), int8)),
    ] {
        let (format, tolerance) =
            if method == Method::Int8 { ("int8", INT8_ACTIVATIONS) } else { ("int4", SAME_WEIGHTS) };
        let [plain, quantised] = pair(family, method, group);
        let (plain, saved) = (plain.save(), with_config(quantised, config.clone()).save());
        assert_foreseen(&saved, &["bf16", format]);
        for tp in [1, 4] {
            let [plain, model] = [&plain, &saved].map(|it| it.open().split(tp).unwrap());
            let error = difference(&plain, &model);
            assert!(error < tolerance && model.notes().count() == 0, "{config} on {tp} ranks is off by {error}");
        }
    }
}

#[test]
fn a_misread_zero_point_shows_and_scattered_groups_are_refused() {
    let [plain, quantised] = pair("qwen2", Method::Gptq(1), 64);
    assert_refused(Model::open(&quantised.save().files), &["qweight", "awq or gptq"]);
    let mut model = with_config(quantised, json!({ "quant_method": "gptq", "group_size": 64, "format": "gptq_v2" }));
    assert!(difference(&plain.save().open(), &model.save().open()) > SAME_WEIGHTS);
    let name = "model.layers.1.mlp.up_proj.g_idx";
    model.tensors.get_mut(name).unwrap().bytes.rotate_left(4);
    assert_refused(Model::open(&model.save().files), &[name, "desc_act"]);
}
