//! Float64 references for the library's ops, written from their definitions and sharing nothing with the kernels.
//!
//! A reference gives each element its exact value and its own tolerance, which bounds the roundings that the op is
//! allowed to make on these particular inputs. No tolerance is a constant that was picked to make a test pass.

mod attention;
mod bounds;
mod cache;
mod dots;
mod draft;
mod formats;
mod gates;
mod inputs;
mod judge;
mod layers;
mod matrix;
mod mla_rope;
mod pages;
mod products;
mod recurrent;
mod route;
mod sample;
mod sparse;

pub(crate) use bounds::Expected;
pub(crate) use formats::{E2M1, E2M1_CODES};
pub use inputs::{Random, Sequence, drawn, ints, make_exact, random_inputs, random_inputs_where, set_sequences, shape};
pub use judge::Mismatch;
pub(crate) use matrix::Matrix;

use inputs::read_by;
use rayon::prelude::*;
use tilewright_ops::{HostTensors, Op};

/// Which tokens to compute.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rows {
    All,
    /// At most this many: the first, the last, and others spread between them.
    Sample(usize),
}

impl Rows {
    fn of(self, count: usize) -> Vec<usize> {
        match self {
            Rows::Sample(most) if most < count => {
                // The offset within each interval varies, so that the rows do not all have the same position in a tile.
                let stretch = count / most.max(1);
                let row = |i: usize| if i + 1 == most { count - 1 } else { i * stretch + i * 37 % stretch };
                (0..most).map(row).collect()
            }
            _ => (0..count).collect(),
        }
    }
}

/// Some rows of one output.
struct Part {
    name: String,
    rows: Vec<(usize, Vec<Expected>)>,
    /// Whether each byte of the output is two E2M1 numbers.
    has_nibbles: bool,
}

impl Part {
    fn new(name: &str, rows: &[usize], values: Vec<Vec<Expected>>) -> Part {
        Part { name: name.to_owned(), rows: rows.iter().copied().zip(values).collect(), has_nibbles: false }
    }

    fn compute(name: &str, rows: &[usize], row: impl Fn(usize) -> Vec<Expected> + Sync) -> Part {
        Part::new(name, rows, rows.par_iter().map(|&i| row(i)).collect())
    }
}

/// What an op's outputs must hold. It is computed once, and can judge any number of runs.
#[derive(Default)]
pub struct Reference {
    parts: Vec<Part>,
    /// An output whose every row must hold distinct ids below this number.
    distinct: Option<(&'static str, usize)>,
    /// Whether rows were left out, in which case the first part's tensor must at least hold no NaN.
    sampled: bool,
}

/// An op with its inputs, and the tokens that are asked for.
struct Problem<'a> {
    op: &'a Op,
    inputs: &'a HostTensors,
    rows: Rows,
}

impl Problem<'_> {
    /// An input with its last axis as the columns.
    fn matrix(&self, name: &str) -> Matrix<'_> {
        Matrix::of(&self.inputs[name])
    }

    fn optional(&self, name: &str) -> Option<Vec<f64>> {
        self.inputs.get(name).map(|tensor| Matrix::of(tensor).row(0))
    }

    fn ints(&self, name: &str) -> Vec<i32> {
        self.inputs[name].to_i32()
    }

    fn shape(&self, name: &str) -> &[usize] {
        shape(self.op, name)
    }

    /// The chosen rows of the tensor's first axis.
    fn rows(&self, name: &str) -> Vec<usize> {
        self.rows.of(self.shape(name)[0])
    }

    fn is(&self, setting: &str, value: &str) -> bool {
        self.op.setting(setting).is_some_and(|text| text == value)
    }

    /// A numeric setting, as the `f32` that the kernel gets.
    fn number(&self, setting: &str) -> f64 {
        self.op.setting(setting).and_then(|text| text.parse::<f32>().ok()).map_or(f64::NAN, f64::from)
    }
}

impl Reference {
    /// `None` unless the op is one of the library's and `inputs` has each tensor that it reads, in the op's shape.
    pub fn new(op: &Op, inputs: &HostTensors, rows: Rows) -> Option<Reference> {
        if !read_by(op).all(|spec| inputs.get(&spec.name).is_some_and(|given| given.spec(&spec.name) == *spec)) {
            return None;
        }
        let problem = Problem { op, inputs, rows };
        let parts = match op.name() {
            "gemm" => vec![products::gemm(&problem)],
            "head_gemm" => vec![products::head_gemm(&problem)],
            "gated_norm" => vec![gates::gated_norm(&problem)],
            "mask_logits" => vec![gates::mask_logits(&problem)],
            "soft_cap" => vec![gates::soft_cap(&problem)],
            "moe" => vec![products::moe(&problem)],
            "route" => route::route(&problem),
            "attention_prefill" | "mla_prefill" => attention::prefill(&problem),
            "attention_decode" | "mla_decode" => attention::decode(&problem),
            "mla_rope" => mla_rope::mla_rope(&problem),
            "index_rope" => sparse::index_rope(&problem),
            "index_prefill" | "index_decode" => vec![sparse::index(&problem)],
            "sparse_prefill" | "sparse_decode" => vec![sparse::attention(&problem)],
            "embedding" => vec![layers::embedding(&problem)],
            "rms_norm" => layers::rms_norm(&problem),
            "router" => vec![layers::router(&problem)],
            "rope" => layers::rope(&problem),
            "gather_rows" => vec![layers::gather_rows(&problem)],
            "argmax" => vec![layers::argmax(&problem)],
            "sample" => vec![sample::sample(&problem)],
            "mean_squares" => vec![layers::mean_squares(&problem)],
            "gather_pages" => vec![draft::gather_pages(&problem)],
            "tap" => vec![draft::tap(&problem)],
            "markov" => vec![draft::markov(&problem)],
            "confidence" => vec![draft::confidence(&problem)],
            "verify" => vec![draft::verify(&problem)],
            _ if recurrent::is_recurrent(op) => recurrent::parts(&problem),
            _ => return None,
        };
        let distinct = (op.name() == "route").then(|| ("topk_ids", problem.shape("logits")[1]));
        // `tap` writes only a part of each row.
        let sampled = op.name() != "tap" && parts[0].rows.len() < problem.shape(&parts[0].name)[0];
        Some(Reference { parts, distinct, sampled })
    }

    /// A reference that expects another run's outputs, within `relative` of each element. 0 requires equal values.
    pub fn like(outputs: &HostTensors, relative: f64) -> Reference {
        let part = |(name, tensor): (&String, _)| {
            let matrix = Matrix::by_first_axis(tensor);
            let relative = if tensor.elem.is_float() { relative } else { 0.0 };
            let near =
                |value: f64| Expected { value, bound: if value.is_finite() { relative * value.abs() } else { 0.0 } };
            Part::compute(name, &Rows::All.of(matrix.rows), |row| matrix.row(row).into_iter().map(near).collect())
        };
        Reference { parts: outputs.iter().map(part).collect(), ..Reference::default() }
    }

    /// The reference for the first `tokens` tokens alone.
    pub fn first(&self, tokens: usize) -> Reference {
        let part = |part: &Part| Part {
            name: part.name.clone(),
            rows: part.rows.iter().filter(|(row, _)| *row < tokens).cloned().collect(),
            has_nibbles: part.has_nibbles,
        };
        Reference { parts: self.parts.iter().map(part).collect(), ..*self }
    }
}
