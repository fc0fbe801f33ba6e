//! The library compiles, and its routing and layer kernels are right. The conformance suite covers the matrix kernels.

use crate::harness::{UNWRITTEN, assert_close, compile, numbers, run, softmax};
use std::collections::{BTreeMap, BTreeSet};
use tilewright_dsl::library;
use tilewright_ir::Elem::{Bf16, F16, F32, I32};

const INF: f64 = f64::INFINITY;

fn layer(name: &str, settings: &[(&str, &str)], inputs: &[crate::harness::Input]) -> BTreeMap<String, Vec<f64>> {
    run(library::module("layers").unwrap(), name, settings, inputs)
}

#[test]
fn every_kernel_compiles_the_same_each_time() {
    for module in library::names().map(|name| library::module(name).unwrap()) {
        let print = || compile(module).unwrap().iter().map(ToString::to_string).collect::<Vec<_>>();
        assert_eq!(print(), print());
    }
    assert!(library::module("prelude").is_none());
}

#[derive(Clone, Copy)]
struct Routing {
    experts: usize,
    top_k: usize,
    groups: usize,
    top_groups: usize,
    sigmoid: bool,
    biased: bool,
    renormalize: bool,
}

const ROUTINGS: [Routing; 6] = {
    let plain =
        Routing { experts: 32, top_k: 8, groups: 1, top_groups: 1, sigmoid: false, biased: false, renormalize: true };
    [
        plain,
        Routing { experts: 5, top_k: 5, renormalize: false, ..plain },
        Routing { experts: 1, top_k: 1, sigmoid: true, ..plain },
        Routing { experts: 60, groups: 6, top_groups: 2, ..plain },
        Routing { experts: 256, groups: 8, top_groups: 4, sigmoid: true, biased: true, ..plain },
        Routing { experts: 6, top_k: 3, groups: 6, top_groups: 3, biased: true, ..plain },
    ]
};

/// The indices of the `count` largest, the lower index first among equals.
fn largest(values: impl Iterator<Item = (usize, f64)>, count: usize) -> Vec<usize> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(|a, b| b.1.total_cmp(&a.1));
    values.iter().take(count).map(|value| value.0).collect()
}

impl Routing {
    fn bias(self) -> Vec<f64> {
        numbers(9, self.experts).iter().map(|bias| if self.biased { bias / 16.0 } else { 0.0 }).collect()
    }

    fn run(self, logits: &[f64]) -> BTreeMap<String, Vec<f64>> {
        let [top_k, groups, top_groups] = [self.top_k, self.groups, self.top_groups].map(|count| count.to_string());
        let settings = [
            ("top_k", top_k.as_str()),
            ("groups", &groups),
            ("top_groups", &top_groups),
            ("scoring", if self.sigmoid { "sigmoid" } else { "softmax" }),
            ("renormalize", &self.renormalize.to_string()),
            ("scale", "2.5"),
        ];
        let (shape, bias) = ([logits.len() / self.experts, self.experts], self.bias());
        let inputs = [("logits", F32, &shape[..], logits), ("bias", F32, &shape[1..], &bias)];
        run(library::module("route").unwrap(), "route", &settings, &inputs[..1 + usize::from(self.biased)])
    }

    fn reference(self, row: &[f64]) -> Vec<(f64, f64)> {
        let score = if self.sigmoid { row.iter().map(|x| 1.0 / (1.0 + (-x).exp())).collect() } else { softmax(row) };
        let key: Vec<_> = score.iter().zip(self.bias()).map(|(score, bias)| score + bias).collect();
        let size = self.experts / self.groups;
        let merit = key.chunks(size).map(|group| {
            largest(group.iter().copied().enumerate(), 1 + usize::from(self.biased)).iter().map(|&i| group[i]).sum()
        });
        let kept = largest(merit.enumerate(), self.top_groups);
        let ids = largest(key.iter().copied().enumerate().filter(|(id, _)| kept.contains(&(id / size))), self.top_k);
        let total = if self.renormalize { ids.iter().map(|&id| score[id]).sum() } else { 1.0 };
        ids.iter().map(|&id| (id as f64, score[id] / total * 2.5)).collect()
    }
}

#[test]
fn route_follows_the_rules() {
    for routing in ROUTINGS {
        // Few distinct values, and one row of a single value, for the sake of ties.
        let mut logits: Vec<_> = numbers(1, 13 * routing.experts).iter().map(|x| (x * 2.0).floor() / 2.0).collect();
        logits[..routing.experts].fill(0.5);
        let (ids, weights): (Vec<_>, Vec<_>) =
            logits.chunks(routing.experts).flat_map(|row| routing.reference(row)).unzip();
        let out = routing.run(&logits);
        assert_eq!(out["topk_ids"], ids);
        assert_close(&out["topk_weights"], &weights, 1e-5, 0.0);
        assert!(routing.run(&[])["topk_ids"].is_empty());
    }
}

#[test]
fn route_gives_distinct_valid_ids_whatever_a_row_holds() {
    let odd = [f64::NAN, INF, -INF, 3e38, -3e38, 0.0];
    for routing in ROUTINGS {
        let row = |a, b| numbers(2, routing.experts).into_iter().map(move |x| if x < 2.0 { a } else { b });
        let logits: Vec<_> = odd.into_iter().flat_map(|a| odd.into_iter().flat_map(move |b| row(a, b))).collect();
        for ids in routing.run(&logits)["topk_ids"].chunks(routing.top_k) {
            let valid = ids.iter().filter(|&&id| (0.0..routing.experts as f64).contains(&id));
            assert_eq!(valid.map(|&id| id as usize).collect::<BTreeSet<_>>().len(), routing.top_k, "{ids:?}");
        }
    }
}

#[test]
fn embedding_and_gather_pick_rows() {
    let (table, ids) = (numbers(1, 3 * 1030), [2.0, -1.0, 0.0, 3.0]);
    let rows = [&table[2060..], &[0.0; 1030], &table[..1030]].concat();
    // The last id is no row's, and gives NaN.
    let picked = |out: &[f64], scale: f64| {
        let (found, lost) = out.split_at(rows.len());
        found.iter().zip(&rows).all(|(found, x)| *found == x * scale) && lost.iter().all(|x| x.is_nan())
    };
    let out = layer("embedding", &[("scale", "12")], &[("ids", I32, &[4], &ids), ("table", Bf16, &[3, 1030], &table)]);
    assert!(picked(&out["out"], 12.0));
    let out = layer("gather_rows", &[], &[("rows", I32, &[4], &ids), ("x", F32, &[3, 1030], &table)]);
    assert!(picked(&out["out"], 1.0));
}

#[test]
fn rms_norm_with_and_without_a_branch() {
    for (width, scale) in [(70, 0.0), (70, 0.25), (9001, 0.0), (9001, 0.25)] {
        let (residual, branch, weight) = (numbers(1, 2 * width), numbers(2, 2 * width), numbers(3, width));
        let shape = [2, width];
        let inputs = [
            ("residual", F32, &shape[..], &residual[..]),
            ("weight", F16, &shape[1..], &weight),
            ("branch", F16, &shape, &branch),
        ];
        let out = layer(
            "rms_norm",
            &[("t", "f16"), ("scale", "0.25"), ("eps", "0.5")],
            &inputs[..if scale > 0.0 { 3 } else { 2 }],
        );
        let sum: Vec<_> = residual.iter().zip(&branch).map(|(x, y)| x + y * scale).collect();
        let normed = sum.chunks(width).flat_map(|row| {
            let rms = (row.iter().map(|x| x * x).sum::<f64>() / width as f64 + 0.5).sqrt();
            row.iter().zip(&weight).map(move |(x, weight)| x / rms * weight)
        });
        assert_eq!(out["residual"], sum);
        assert_close(&out["out"], &normed.collect::<Vec<_>>(), 5e-4, 1e-4);
    }
}

#[test]
fn rope_rotates_and_fills_the_cache() {
    let (qkv, rotation) = (numbers(1, 2 * 8 * 6), numbers(2, 5 * 6));
    let inputs = [
        ("qkv", F32, &[2, 48][..], &qkv[..]),
        ("positions", I32, &[2], &[4.0, 1.0]),
        ("slots", I32, &[2], &[-1.0, 1.0]),
        ("rotation", F32, &[5, 2, 3], &rotation),
    ];
    // The tensor `slots` is no setting, so this is the dimension SLOTS.
    let sizes = [("heads", "4"), ("kv_heads", "2"), ("slots", "2"), ("d", "6"), ("dv", "6"), ("r", "6")];
    let out = layer("rope", &[&sizes[..], &[("t", "f32"), ("eps", "0")]].concat(), &inputs);
    let rotated = |range: std::ops::Range<usize>| -> Vec<f64> {
        let each = range.map(|i| {
            let row = &rotation[[4, 1][i / 48] * 6..];
            qkv[i] * row[i % 3] + row[3 + i % 3] * if i % 6 < 3 { -qkv[i + 3] } else { qkv[i - 3] }
        });
        each.collect()
    };
    assert_eq!(out["q"], [rotated(0..24), rotated(48..72)].concat());
    assert_eq!(out["keys"], [vec![UNWRITTEN; 12], rotated(72..84)].concat());
    assert_eq!(out["values"], [&[UNWRITTEN; 12], &qkv[84..]].concat());
}

#[test]
fn argmax_takes_the_lowest_of_the_largest() {
    const VOCAB: usize = 9001;
    let row = |rest: f64, peaks: &[usize]| (0..VOCAB).map(|i| if peaks.contains(&i) { -1.0 } else { rest }).collect();
    let rows: [Vec<_>; 5] = [
        row(-2.0, &[9000]),
        row(-2.0, &[4000, 4100, 8096]),
        row(f64::NAN, &[5000]),
        row(f64::NAN, &[]),
        row(-INF, &[]),
    ];
    let out = layer("argmax_rows", &[], &[("logits", F32, &[5, VOCAB], &rows.concat())]);
    assert_eq!(out["ids"], [9000.0, 4000.0, 5000.0, 0.0, 0.0]);
}
