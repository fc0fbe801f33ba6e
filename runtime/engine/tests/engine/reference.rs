//! GraniteMoE's forward pass in float64, a token at a time. It shares no code with the engine.

use crate::tiny::{HEAD_DIM, HEADS, HIDDEN, INTERMEDIATE, KV_HEADS, LAYERS, TOP_K, Tiny};
use std::collections::HashMap;

/// The result at one position.
pub struct Answer {
    pub logits: Vec<f64>,
    /// The smallest margin, over the layers, between the last expert chosen and the first one not chosen.
    pub routing_margin: f64,
}

pub fn forward(model: &Tiny, tokens: &[u32]) -> Vec<Answer> {
    let widen = |values: Vec<f32>| values.into_iter().map(f64::from).collect::<Vec<_>>();
    let tensors: HashMap<_, _> = model.tensors.iter().map(|(name, t)| (name.as_str(), widen(t.to_f32()))).collect();
    let setting = |name: &str| model.config[name].as_f64().unwrap();
    let norm = |x: &[f64], weight: &[f64]| -> Vec<f64> {
        let root = (dot(x, x) / x.len() as f64 + setting("rms_norm_eps")).sqrt();
        x.iter().zip(weight).map(|(x, weight)| x / root * weight).collect()
    };
    let (table, joining) = (&tensors["model.embed_tokens.weight"], setting("residual_multiplier"));
    let mut cache: Vec<Vec<(Vec<f64>, Vec<f64>)>> = vec![Vec::new(); LAYERS];
    let mut answers = Vec::new();

    for (position, &token) in tokens.iter().enumerate() {
        let mut x = vec![0.0; HIDDEN];
        add(&mut x, setting("embedding_multiplier"), row(table, token as usize, HIDDEN));
        let mut routing_margin = f64::INFINITY;
        for (layer, seen) in cache.iter_mut().enumerate() {
            let weight = |name: &str| &tensors[format!("model.layers.{layer}.{name}.weight").as_str()];
            let h = norm(&x, weight("input_layernorm"));
            let [q, k, v] = ["q", "k", "v"].map(|name| project(weight(&format!("self_attn.{name}_proj")), &h));
            let [q, k] = [q, k].map(|heads| rotate(&heads, position, setting("rope_theta")));
            seen.push((k, v));
            let mut attended = vec![0.0; HEADS * HEAD_DIM];
            for (head, out) in attended.chunks_mut(HEAD_DIM).enumerate() {
                let (query, kv) = (row(&q, head, HEAD_DIM), head * KV_HEADS / HEADS);
                let scores =
                    seen.iter().map(|(k, _)| dot(query, row(k, kv, HEAD_DIM)) * setting("attention_multiplier"));
                for (share, (_, v)) in softmax(scores.collect()).into_iter().zip(seen.iter()) {
                    add(out, share, row(v, kv, HEAD_DIM));
                }
            }
            add(&mut x, joining, &project(weight("self_attn.o_proj"), &attended));

            let h = norm(&x, weight("post_attention_layernorm"));
            let mut ranked: Vec<_> =
                project(weight("block_sparse_moe.router.layer"), &h).into_iter().enumerate().collect();
            ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
            routing_margin = routing_margin.min(ranked[TOP_K - 1].1 - ranked[TOP_K].1);
            let shares = softmax(ranked[..TOP_K].iter().map(|&(_, score)| score).collect());
            for (share, &(expert, _)) in shares.into_iter().zip(&ranked) {
                let both = project(row(weight("block_sparse_moe.input_linear"), expert, 2 * INTERMEDIATE * HIDDEN), &h);
                let (gate, up) = both.split_at(INTERMEDIATE);
                let inner: Vec<f64> = gate.iter().zip(up).map(|(g, u)| g / (1.0 + (-g).exp()) * u).collect();
                let down = row(weight("block_sparse_moe.output_linear"), expert, HIDDEN * INTERMEDIATE);
                add(&mut x, joining * share, &project(down, &inner));
            }
        }
        let logits = project(tensors.get("lm_head.weight").unwrap_or(table), &norm(&x, &tensors["model.norm.weight"]));
        answers.push(Answer { logits: logits.iter().map(|x| x / setting("logits_scaling")).collect(), routing_margin });
    }
    answers
}

pub fn softmax(scores: Vec<f64>) -> Vec<f64> {
    let total: f64 = scores.iter().map(|score| score.exp()).sum();
    scores.iter().map(|score| score.exp() / total).collect()
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn row(matrix: &[f64], index: usize, width: usize) -> &[f64] {
    &matrix[index * width..][..width]
}

fn project(matrix: &[f64], x: &[f64]) -> Vec<f64> {
    matrix.chunks(x.len()).map(|row| dot(row, x)).collect()
}

fn add(total: &mut [f64], factor: f64, x: &[f64]) {
    total.iter_mut().zip(x).for_each(|(total, x)| *total += factor * x);
}

fn rotate(heads: &[f64], position: usize, theta: f64) -> Vec<f64> {
    let half = HEAD_DIM / 2;
    let turn = |(index, x): (usize, &f64)| {
        let angle = position as f64 / theta.powf((2 * (index % half)) as f64 / HEAD_DIM as f64);
        let partner = if index % HEAD_DIM < half { -heads[index + half] } else { heads[index - half] };
        x * angle.cos() + partner * angle.sin()
    };
    heads.iter().enumerate().map(turn).collect()
}
