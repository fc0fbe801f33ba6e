//! The sizes and the data that a bucket's kernels are probed with.
//!
//! The op that a bucket is compiled for would hide much: it fills its tiles, it has one sequence with no past, which may
//! be shorter than its window, and numbers near 1 show neither an `eps` nor a clamp.

use rand::SeedableRng;
use std::fmt;
use tilewright_jit::Error;
use tilewright_ops::{HostTensor, HostTensors, Op};
use tilewright_reference::{Random, Rows, Sequence, make_exact, random_inputs_where, set_sequences, shape};

/// The multiply-adds that a step's reference may take, and how many of those an element of an output is worth.
const PRODUCTS: f64 = 5e8;
const ELEMENT: f64 = 64.0;
/// The fewest tokens that a reference covers.
const FEWEST_ROWS: usize = 4;
/// The most tokens of a step that varies only the size of the numbers.
const FEW_TOKENS: u32 = 7;
/// The sequences of a ragged prefill, and the rows before theirs, which in an engine are those of decode.
const SEQUENCES: usize = 3;
const OTHER_ROWS: usize = 2;
/// The positions of a past beyond the op's window or typical context. It is no multiple of a page.
const PAST: usize = 101;
/// Sequences share pages beyond this many times the longest one's.
const POOL: usize = 4;
/// The tensors that ops normalise, and those that they clamp or cap something of.
const NORMALISED: [&str; 8] = ["residual", "branch", "shared", "x", "qkv", "qk", "latents", "squares"];
const LIMITED: [&str; 3] = ["x", "gate", "q"];
/// It takes numbers past the usual limits, and keeps their products within f16.
const LOUD: f32 = 8.0;

pub struct Step {
    pub op: Op,
    /// The tokens that the reference covers.
    pub rows: Rows,
    /// For an op that reads a page table.
    sequences: Vec<Sequence>,
    /// Whether it differs from the bucket's own op in all that an engine's steps do.
    is_ragged: bool,
    /// Whether it is a recurrent decode whose last row only pads it. No row has the first slot or the last.
    is_padded: bool,
    /// Some tensors, and a power of two that multiplies them.
    scaled: (&'static [&'static str], f32),
}

pub fn of(op: &Op) -> Result<Vec<Step>, Error> {
    let (library, odd) = (op.definition(), op.tokens().saturating_sub(2) | 1);
    let mut steps = vec![Step::new(op, op.tokens(), false)?, Step::new(op, odd, true)?];
    let number = |name| library.setting(name).and_then(|text| text.parse::<f32>().ok()).filter(|&it| it > 0.0);
    let quiet = number("eps").map(|eps| (&NORMALISED[..], eps.sqrt().log2().round().exp2()));
    let is_limited = ["moe", "gated_norm"].contains(&library.name()) || number("soft_cap").is_some();
    for scaled in quiet.into_iter().chain(is_limited.then_some((&LIMITED[..], LOUD))) {
        steps.push(Step { scaled, ..Step::new(op, odd.min(FEW_TOKENS), true)? });
    }
    if op.tokens() > 1 && !shape(library, "states").is_empty() && shape(library, "query_starts").is_empty() {
        let step = Step::new(op, op.tokens().min(SEQUENCES as u32), false)?;
        let op = sized(&step.op, &[("slots", SEQUENCES + 1)])?;
        steps.push(Step { op, rows: Rows::All, is_padded: true, ..step });
    }
    Ok(steps)
}

impl Step {
    fn new(compiled: &Op, tokens: u32, is_ragged: bool) -> Result<Step, Error> {
        let (library, count) = (compiled.definition(), tokens as usize);
        let has = |name| !shape(library, name).is_empty();
        let (op, is_paged) = (compiled.with_tokens(tokens)?, has("pages") && has("lengths"));
        let (op, sequences) = match library.name() {
            _ if is_paged && is_ragged && has("query_starts") => match paged(&op, true, OTHER_ROWS)? {
                // A sampled reference takes a row that is not written for an error.
                wider if rows(&wider.0) == Rows::All => wider,
                _ => paged(&op, true, 0)?,
            },
            _ if is_paged => paged(&op, is_ragged, 0)?,
            _ if !is_ragged => (op, Vec::new()),
            _ if has("query_starts") => (sized(&op, &[("seqs", count.min(SEQUENCES))])?, Vec::new()),
            "gather_rows" => (sized(&op, &[("picks", count), ("tokens", 2 * count + 1)])?, Vec::new()),
            _ if has("slots") && has("keys") => (sized(&op, &[("slots", 2 * count + 1)])?, Vec::new()),
            _ => (op, Vec::new()),
        };
        Ok(Step { rows: rows(&op), op, sequences, is_ragged, is_padded: false, scaled: (&[], 1.0) })
    }

    /// Adds the inputs that are not there yet.
    pub fn fill(&self, inputs: &mut HostTensors) {
        let (op, seed) = (self.op.definition(), u64::from(self.op.tokens()));
        let mut fresh = random_inputs_where(op, seed, |spec| !inputs.contains_key(&spec.name));
        if !self.sequences.is_empty() {
            set_sequences(op, &mut fresh, &self.sequences, &mut Random::seed_from_u64(seed));
        }
        let (names, factor) = self.scaled;
        for (name, tensor) in &mut fresh {
            make_exact(op, name, tensor, seed);
            if names.contains(&name.as_str()) {
                let factor = if name == "squares" { factor * factor } else { factor };
                let values: Vec<_> = tensor.to_f32().iter().map(|value| value * factor).collect();
                *tensor = HostTensor::from_f32(tensor.elem, &tensor.shape, &values);
            }
            // A row that only pads a batch has no slot, and must write nothing to the cache.
            if name == "slots" && self.is_ragged && op.tokens() > 1 && !shape(op, "keys").is_empty() {
                set_first(tensor, -1);
            }
        }
        if self.is_ragged && !shape(op, "states").is_empty() {
            self.begin_first_sequence(&mut fresh);
        }
        if self.is_padded {
            self.pad_last_row(&mut fresh);
        }
        inputs.extend(fresh);
    }

    fn pad_last_row(&self, inputs: &mut HostTensors) {
        let last = self.op.tokens() as usize - 1;
        let slots = (1..).take(last).chain([-1]).collect();
        let lengths = vec![2; last].into_iter().chain([0]).collect();
        for (name, values) in [("slots", slots), ("lengths", lengths), ("runs", vec![1i32; 2 * (last + 1)])] {
            let bytes: Vec<_> = values.into_iter().flat_map(i32::to_le_bytes).collect();
            inputs.get_mut(name).into_iter().for_each(|tensor| tensor.bytes.copy_from_slice(&bytes));
        }
    }

    /// Makes a recurrent op's first sequence a new one, which must ignore the state in its slot. In a prefill it also
    /// leaves its first row to no sequence.
    fn begin_first_sequence(&self, inputs: &mut HostTensors) {
        let count = inputs.get("query_counts").map_or(1, |counts| counts.to_i32()[0]);
        let left = i32::from(count > 1 && self.rows == Rows::All);
        for (name, value) in [("query_starts", left), ("query_counts", count - left), ("lengths", count - left)] {
            inputs.get_mut(name).into_iter().for_each(|tensor| set_first(tensor, value));
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "at {} tokens", self.op.tokens())?;
        if let Some(longest) = self.sequences.iter().map(|it| it.length).max() {
            write!(f, " of {} sequences with up to {longest} positions", self.sequences.len())?;
        }
        if self.is_padded {
            f.write_str(", of which the last has the slot -1")?;
        }
        match self.scaled.1 {
            1.0 => Ok(()),
            factor => write!(f, " and with numbers near {factor:.0e}"),
        }
    }
}

fn set_first(indices: &mut HostTensor, value: i32) {
    indices.bytes[..size_of::<i32>()].copy_from_slice(&value.to_le_bytes());
}

fn sized(op: &Op, sizes: &[(&str, usize)]) -> Result<Op, Error> {
    sizes.iter().try_fold(op.clone(), |op, &(name, size)| op.with_argument(name, size as u32))
}

/// An op that reads a page table, with sequences of different lengths. A prefill gets `others` more rows before theirs.
fn paged(op: &Op, is_ragged: bool, others: usize) -> Result<(Op, Vec<Sequence>), Error> {
    let (library, count) = (op.definition(), op.tokens() as usize);
    let number = |name| library.setting(name).and_then(|text| text.parse::<usize>().ok()).unwrap_or(0);
    let is_prefill = !shape(library, "query_starts").is_empty();
    let counts = match count {
        _ if !is_prefill => vec![1; count],
        SEQUENCES.. if is_ragged => vec![count / 3, count - count / 3 - 1, 1],
        _ => vec![count],
    };
    let most_past = if is_prefill && !is_ragged { 0 } else { number("window").max(number("context")) + PAST };
    let (mut sequences, mut start) = (Vec::new(), others);
    for (place, &queries) in counts.iter().enumerate() {
        // The first has the longest past, and the last of several has none.
        let past = most_past - most_past * place / (counts.len() - 1).max(1);
        sequences.push(Sequence { start, queries, length: past + queries });
        start += queries;
    }
    let longest = sequences.iter().map(|it| it.length).max().unwrap_or(1);
    let width = longest.div_ceil(number("page")).next_multiple_of(4);
    let slots = counts.len().min(POOL) * width * number("page");
    let mut sizes = vec![("tokens", start), ("max_pages", width), ("slots", slots), ("context", longest)];
    if is_prefill {
        sizes.extend([("seqs", counts.len()), ("most_queries", counts.iter().copied().max().unwrap_or(1))]);
    }
    Ok((sized(op, &sizes)?, sequences))
}

/// Every token, or as many as the reference has time for.
fn rows(op: &Op) -> Rows {
    let elements: usize = op.definition().outputs().iter().map(|spec| spec.elements()).sum();
    let (tokens, products) = (op.tokens() as usize, op.flops() / 2.0 + ELEMENT * elements as f64);
    let affordable = ((tokens as f64 * PRODUCTS / products.max(1.0)) as usize).max(FEWEST_ROWS);
    if affordable >= tokens { Rows::All } else { Rows::Sample(affordable) }
}
