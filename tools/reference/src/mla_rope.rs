//! The rotation of latent attention's queries, and the writing of its cache.

use super::bounds::{Expected, F32};
use super::{Part, Problem, cache};

pub(super) fn mla_rope(problem: &Problem) -> Vec<Part> {
    let (q, latents, rotation) = (problem.matrix("q"), problem.matrix("latents"), problem.matrix("rotation"));
    let (positions, slots, rows) = (problem.ints("positions"), problem.ints("slots"), problem.rows("q"));
    let (heads, gain) = (problem.shape("q")[1], problem.optional("gain"));
    // The channels that stay, and the last ones rotated in adjacent pairs.
    let split = |token: usize, mut head: Vec<f64>| {
        let is_sound = positions[token] >= 0 && (-1..problem.shape("keys")[0] as i32).contains(&slots[token]);
        let row = |part| if is_sound { 2 * i64::from(positions[token]) + part } else { i64::MAX };
        let [cosine, sine] = [0, 1].map(|part| rotation.picked(row(part)));
        let x = head.split_off(head.len() - 2 * rotation.columns);
        let rotated = (0..x.len()).map(|i| {
            let (own, other) = (x[i] * cosine[i / 2], x[i ^ 1] * sine[i / 2] * if i % 2 == 0 { -1.0 } else { 1.0 });
            Expected { value: own + other, bound: 2.0 * F32 * (own.abs() + other.abs()) }
        });
        (head, rotated.collect::<Vec<_>>())
    };
    let query = |token: usize, head: usize| {
        let (kept, rotated) = split(token, q.row(token * heads + head));
        kept.into_iter().map(Expected::exactly).chain(rotated.into_iter().map(|it| it.rounded(q.elem)))
    };
    let key = |token: usize| -> Vec<Expected> {
        let (latent, rotated) = split(token, latents.row(token));
        let width = latent.len() as f64;
        let root = (latent.iter().map(|x| x * x).sum::<f64>() / width + problem.number("eps")).sqrt();
        let normalised = latent.iter().enumerate().map(|(i, &x)| match &gain {
            Some(gain) => Expected::exactly(x / root * gain[i]).after(16.0 + 2.0 * width.sqrt()),
            None => Expected::exactly(x),
        });
        normalised.chain(rotated).collect()
    };
    let mut parts = vec![Part::compute("q", &rows, |token| (0..heads).flat_map(|head| query(token, head)).collect())];
    parts.extend(cache::written(problem, cache::KEYS, q.elem, key));
    if problem.is("rows", "true") {
        parts.push(Part::compute("rows", &rows, |token| key(token).into_iter().map(|it| it.rounded(q.elem)).collect()));
    }
    parts
}
