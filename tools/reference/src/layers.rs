//! The small ops of a decoder.

use super::bounds::{Expected, F32, sum};
use super::dots::dot;
use super::{Matrix, Part, Problem, cache};
use tilewright_ir::Elem;

pub(super) fn embedding(problem: &Problem) -> Part {
    let (ids, table, scale) = (problem.ints("ids"), problem.matrix("table"), problem.number("scale"));
    let scaled = |value: f64| Expected::exactly(value * scale).rounded(Elem::F32);
    Part::compute("out", &problem.rows("out"), |token| {
        table.picked(ids[token].into()).into_iter().map(scaled).collect()
    })
}

pub(super) fn gather_rows(problem: &Problem) -> Part {
    let (picks, x) = (problem.ints("rows"), problem.matrix("x"));
    Part::compute("out", &problem.rows("out"), |i| exactly(&x.picked(picks[i].into())))
}

fn exactly(values: &[f64]) -> Vec<Expected> {
    values.iter().copied().map(Expected::exactly).collect()
}

/// The lowest id among the largest, where a NaN ranks with -∞.
pub(super) fn argmax(problem: &Problem) -> Part {
    let logits = problem.matrix("logits");
    Part::compute("ids", &problem.rows("logits"), |token| {
        let better = |best: (usize, f64), next: (usize, f64)| if next.1 > best.1 { next } else { best };
        exactly(&[logits.row(token).into_iter().enumerate().fold((0, f64::NEG_INFINITY), better).0 as f64])
    })
}

pub(super) fn rms_norm(problem: &Problem) -> Vec<Part> {
    let (residual, weight, rows) = (problem.matrix("residual"), problem.matrix("weight"), problem.rows("out"));
    let (branch, scale) = (problem.inputs.get("branch").map(Matrix::of), problem.number("scale"));
    let stream = |token| -> Vec<Expected> {
        let Some(branch) = branch else { return exactly(&residual.row(token)) };
        let add = |(x, y): (Expected, f64)| {
            Expected { value: x.value + y * scale, bound: x.bound + F32 * (y * scale).abs() }.after(1.0)
        };
        let branches = [Some(branch), problem.inputs.get("shared").map(Matrix::of)].into_iter().flatten();
        let sum =
            branches.fold(exactly(&residual.row(token)), |x, y| x.into_iter().zip(y.row(token)).map(add).collect());
        match problem.optional("residual_scale") {
            Some(factor) => sum.into_iter().map(|x| x.times(Expected::exactly(factor[0]))).collect(),
            None => sum,
        }
    };
    let elem = problem.op.outputs()[1].elem;
    let out = Part::compute("out", &rows, |token| {
        let (x, width) = (stream(token), weight.columns as f64);
        if problem.is("normalize", "false") {
            return x.into_iter().zip(exactly(&weight.row(0))).map(|(x, gain)| x.times(gain).rounded(elem)).collect();
        }
        let mean = x.iter().map(|x| x.value * x.value).sum::<f64>() / width;
        let factor = (mean + problem.number("eps")).sqrt().recip();
        let scaled = |(x, gain): (&Expected, f64)| Expected {
            value: x.value * factor * gain,
            bound: x.bound * factor * gain.abs(),
        };
        x.iter().zip(weight.row(0)).map(|pair| scaled(pair).after(16.0 + 2.0 * width.sqrt()).rounded(elem)).collect()
    });
    vec![out, Part::compute("residual", &rows, stream)]
}

pub(super) fn router(problem: &Problem) -> Part {
    let (gain, w, bias) = (problem.matrix("gain").row(0), problem.matrix("w"), problem.optional("bias"));
    Part::compute("logits", &problem.rows("logits"), |token| {
        let (x, width) = (problem.matrix("residual").row(token), gain.len() as f64);
        let factor = (x.iter().map(|x| x * x).sum::<f64>() / width + problem.number("eps")).sqrt().recip();
        let normed: Vec<_> = x.iter().zip(&gain).map(|(x, gain)| x * factor * gain).collect();
        let logit = |expert: usize| {
            let product = dot(&normed, &w.row(expert)).after(16.0 + 2.0 * width.sqrt());
            Expected { value: product.value + bias.as_ref().map_or(0.0, |bias| bias[expert]), ..product }.after(1.0)
        };
        (0..w.rows).map(logit).collect()
    })
}

pub(super) fn mean_squares(problem: &Problem) -> Part {
    let [queries, keys] = ["queries", "keys"].map(|name| problem.number(name) as usize);
    Part::compute("out", &problem.rows("out"), |token| {
        let mean = |part: &[f64]| {
            let mean = part.iter().map(|x| x * x).sum::<f64>() / part.len() as f64 * problem.number("scale");
            sum(mean, mean, part.len()).after(4.0)
        };
        let row = problem.matrix("qkv").row(token);
        vec![mean(&row[..queries]), mean(&row[queries..][..keys])]
    })
}

pub(super) fn rope(problem: &Problem) -> Vec<Part> {
    let (qkv, rotation, rows) = (problem.matrix("qkv"), problem.matrix("rotation"), problem.rows("q"));
    let (positions, slots) = (problem.ints("positions"), problem.ints("slots"));
    let (heads, kv_heads, half) = (problem.shape("q")[1], problem.shape("keys")[1], rotation.columns);
    let (width, elem) = (problem.shape("q")[2], problem.op.outputs()[0].elem);
    let value_width = problem.op.setting("value_dim").and_then(|text| text.parse().ok()).unwrap_or(width);
    let (rotating, starts) = (heads + kv_heads, problem.inputs.get("starts").map(|starts| starts.to_i32()));
    // A token's heads, one after the other. They are all NaN if one lies outside the projection.
    let packed = |token: usize| {
        let (row, length) = (qkv.row(token), rotating * width + kv_heads * value_width);
        let Some(starts) = &starts else { return row[..length].to_vec() };
        let head = |(number, &start): (usize, &i32)| {
            row.get(usize::try_from(start).ok()?..)?.get(..if number < rotating { width } else { value_width })
        };
        let each: Option<Vec<_>> = starts.iter().enumerate().map(head).collect();
        each.map_or_else(|| vec![f64::NAN; length], |each| each.concat())
    };
    // Each channel's value, and how many roundings to `f32` it is worth.
    let head = |token: usize, number: usize| -> (Vec<f64>, f64) {
        let row = packed(token);
        let own = &row[number * width..][..width];
        let Some(gain) = problem.inputs.get("gain") else { return (own.to_vec(), 0.0) };
        let (queries, keys) = row[..rotating * width].split_at(heads * width);
        let all = if number < heads { queries } else { keys };
        let together = if problem.is("norm_over", "head") { own } else { all };
        let mean = match problem.inputs.get("squares") {
            Some(given) => Matrix::of(given).row(token)[usize::from(number >= heads)],
            None => together.iter().map(|x| x * x).sum::<f64>() / together.len() as f64,
        };
        let root = (mean + problem.number("eps")).sqrt();
        let normalised = own.iter().zip(Matrix::of(gain).row(number)).map(|(x, gain)| x / root * gain);
        (normalised.collect(), 16.0 + 2.0 * (together.len() as f64).sqrt())
    };
    let rotated = |token: usize, number: usize| {
        let is_sound = positions[token] >= 0 && (-1..problem.shape("keys")[0] as i32).contains(&slots[token]);
        let row = |part| if is_sound { 2 * i64::from(positions[token]) + part } else { i64::MAX };
        let [cosine, sine] = [0, 1].map(|part| rotation.picked(row(part)));
        let (x, roundings) = head(token, number);
        (0..width).map(move |i| {
            let (own, other) = match i / half {
                0 => (x[i] * cosine[i], -x[i + half] * sine[i]),
                1 => (x[i] * cosine[i - half], x[i - half] * sine[i - half]),
                _ => (x[i], 0.0),
            };
            Expected { value: own + other, bound: (2.0 + roundings) * F32 * (own.abs() + other.abs()) }
        })
    };
    let queries = |token| (0..heads).flat_map(|number| rotated(token, number)).map(|it| it.rounded(elem)).collect();
    let keys = |token| (0..kv_heads).flat_map(|number| rotated(token, heads + number)).collect();
    let value = |head: &[f64]| {
        if !problem.is("norm_values", "true") {
            return exactly(head);
        }
        let width = head.len() as f64;
        let root = (head.iter().map(|x| x * x).sum::<f64>() / width + problem.number("eps")).sqrt();
        head.iter().map(|x| Expected::exactly(x / root).after(16.0 + 2.0 * width.sqrt())).collect()
    };
    let values = |token| packed(token)[rotating * width..].chunks(value_width.max(1)).flat_map(value).collect();
    let mut parts = vec![Part::compute("q", &rows, queries)];
    parts.extend(cache::written(problem, cache::KEYS, elem, keys));
    parts.extend(cache::written(problem, cache::VALUES, elem, values));
    parts
}
