//! Seeded inputs like those that an op gets in a model: valid ids, and weights that keep sums near 1.

use crate::pages::Pages;
use crate::{E2M1, E2M1_CODES, cache, recurrent, sparse};
use rand::seq::{SliceRandom, index};
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use rayon::prelude::*;
use tilewright_ir::{Elem, Scalar};
use tilewright_ops::{HostTensor, HostTensors, Op, TensorSpec};

pub type Random = rand::rngs::Xoshiro256PlusPlus;

/// The standard deviations of the codes of quantised normal data. They matter because a GPU's speed depends on its
/// data.
const E4M3_DEVIATION: f32 = 112.0;
const E2M1_DEVIATION: f32 = 2.5;
const INT8_DEVIATION: f32 = 32.0;
const INT4_DEVIATION: f32 = 4.0;

/// The outputs that are updated in place, besides the states of the recurrent ops.
const UPDATED: [(&str, &str); 4] =
    [("rms_norm", "residual"), ("mla_rope", "q"), ("soft_cap", "logits"), ("mask_logits", "logits")];

/// Each tensor that an op reads. A `.tile` file gets normal floats, and integers from 0 to 7.
pub fn random_inputs(op: &Op, seed: u64) -> HostTensors {
    random_inputs_where(op, seed, |_| true)
}

/// Generates only the `wanted` inputs, for a caller that keeps an op's weights from one token count to the next.
pub fn random_inputs_where(op: &Op, seed: u64, wanted: impl Fn(&TensorSpec) -> bool) -> HostTensors {
    let mut random = Random::seed_from_u64(seed);
    let mut inputs: HostTensors =
        read_by(op).filter(|spec| wanted(spec)).map(|spec| (spec.name.clone(), input(op, spec, &mut random))).collect();
    if op.source().is_none() && !shape(op, "lengths").is_empty() && !shape(op, "pages").is_empty() {
        let sequences = even_sequences(op);
        set_sequences(op, &mut inputs, &sequences, &mut random);
        inputs.retain(|name, tensor| wanted(&tensor.spec(name)));
    }
    if recurrent::is_recurrent(op) {
        recurrent::set_typical(op, &mut inputs, &mut random);
    }
    inputs
}

/// Makes an FP8 layer's first GEMM exact on any device, by using integers as codes. Few activations can then round
/// either way, and the tolerance is several times tighter than for normal data. It takes one of the op's random inputs,
/// and returns whether it changed it.
pub fn make_exact(op: &Op, name: &str, tensor: &mut HostTensor, seed: u64) -> bool {
    let spec = tensor.spec(name);
    match (op.name(), op.setting("format").as_deref(), name) {
        // With 7 as the largest value of a block, the codes are multiples of 64.
        ("moe", Some("fp8_block"), "x") => {
            let encode = |value: f32| (Scalar::from(value).cast(spec.elem).bits as u16).to_le_bytes();
            let units: [[_; 15]; 3] =
                [0.5, 0.25, 0.125].map(|unit| std::array::from_fn(|i| encode((i as f32 - 7.0) * unit)));
            let rows = tensor.bytes.as_chunks_mut().0.par_chunks_mut(spec.shape[1].max(1));
            rows.enumerate().for_each(|(number, row)| {
                let mut random = Random::seed_from_u64(seed.wrapping_add(number as u64));
                for block in row.chunks_mut(128) {
                    let values = &units[random.random_range(0..units.len())];
                    block.fill_with(|| values[random.random_range(0..values.len())]);
                    block[0] = values[14];
                }
            });
        }
        ("moe", Some("fp8_block"), "w13") => {
            // Free the old tensor first, because two may not fit in memory.
            tensor.bytes = Vec::new();
            *tensor = drawn(&spec, &mut Random::seed_from_u64(seed), |it| it.random_range(-3..=3) as f32);
        }
        ("moe", Some("fp8_block"), "w13_scale") => {
            let scales: Vec<_> = tensor.to_f32().iter().map(|scale| scale * 56.0).collect();
            *tensor = HostTensor::from_f32(spec.elem, &spec.shape, &scales);
        }
        // In eighths, the scores are exact in any order, so every schedule makes the same choice.
        ("index_prefill" | "index_decode", _, "q" | "keys") if spec.elem != Elem::U8 => {
            let eighths = |value: f32| (value * 8.0).round() / 8.0;
            if spec.elem.bytes() == 1 { map_codes::<1>(tensor, eighths) } else { map_codes::<2>(tensor, eighths) }
        }
        _ => return false,
    }
    true
}

/// Applies a function to elements of one or two bytes through a table of all their codes, because a cache can be gigabytes.
fn map_codes<const SIZE: usize>(tensor: &mut HostTensor, function: impl Fn(f32) -> f32) {
    let mapped = |code: usize| {
        let value = function(Scalar::from_bytes(tensor.elem, &code.to_le_bytes()[..SIZE]).to_f32());
        std::array::from_fn(|i| Scalar::from(value).cast(tensor.elem).bits.to_le_bytes()[i])
    };
    let table: Vec<[u8; SIZE]> = (0..1 << (8 * SIZE)).map(mapped).collect();
    let code = |bytes: &[u8; SIZE]| bytes.iter().rev().fold(0, |code, &byte| code << 8 | usize::from(byte));
    tensor.bytes.as_chunks_mut().0.par_iter_mut().for_each(|element| *element = table[code(element)]);
}

/// Its inputs, and an output that it updates.
pub(crate) fn read_by(op: &Op) -> impl Iterator<Item = &TensorSpec> {
    let is_updated = |spec: &&TensorSpec| UPDATED.contains(&(op.name(), &spec.name));
    let states = op.outputs().iter().filter(|spec| recurrent::is_recurrent(op) && spec.name == "states");
    op.inputs().iter().chain(op.outputs().iter().filter(is_updated)).chain(states)
}

pub fn shape<'a>(op: &'a Op, name: &str) -> &'a [usize] {
    op.inputs().iter().chain(op.outputs()).find(|spec| spec.name == name).map_or(&[], |spec| &spec.shape)
}

pub(crate) fn setting(op: &Op, name: &str) -> usize {
    op.setting(name).and_then(|text| text.parse().ok()).unwrap_or(0)
}

fn input(op: &Op, spec: &TensorSpec, random: &mut Random) -> HostTensor {
    let (count, width) = (spec.shape.iter().product(), spec.shape.last().copied().unwrap_or(1).max(1));
    let normal =
        |deviation: f32, random: &mut Random| drawn(spec, random, |it| deviation * it.sample::<f32, _>(StandardNormal));
    let below = |limit: usize, random: &mut Random| {
        ints(&spec.shape, (0..count).map(|_| random.random_range(0..limit.max(1)) as i32))
    };
    let caches = op.setting("kv_format").map(|_| [cache::KEYS, cache::VALUES]);
    if let Some(tensor) = caches.and_then(|caches| cache::random(spec, &caches, random)) {
        return tensor;
    }
    match (op.name(), spec.name.as_str()) {
        ("gemm" | "moe", _) if spec.name.contains("_scale") => scales(op, spec, random),
        ("gemm" | "moe", _) if spec.name.ends_with("_zero") => drawn(spec, random, |it| it.random_range(5..12) as f32),
        ("gemm" | "moe", _) if spec.elem == Elem::I8 => normal(INT8_DEVIATION, random),
        ("gemm" | "moe", _) if spec.elem == Elem::U8 && op.setting("group_size").is_some() => {
            drawn(spec, random, |it| it.random_range(0..256) as f32)
        }
        ("gemm" | "moe", _) if matches!(spec.elem, Elem::E4m3 | Elem::E4m3Fnuz) => normal(E4M3_DEVIATION, random),
        ("gemm" | "moe", _) if spec.elem == Elem::U8 => drawn(spec, random, |it| nibble(it) + 16.0 * nibble(it)),
        ("gemm" | "head_gemm" | "router", "w") | ("moe", "w13" | "w2") => normal((width as f32).sqrt().recip(), random),
        ("moe", "expert_map") => {
            let mut map = distinct(count, routed_experts(op), random);
            map.shuffle(random);
            ints(&spec.shape, map)
        }
        ("moe", "topk_ids") => {
            let experts = shape(op, "expert_map").first().copied().unwrap_or(routed_experts(op));
            ints(&spec.shape, (0..spec.shape[0]).flat_map(|_| distinct(spec.shape[1], experts, random)))
        }
        ("moe", "topk_weights") => drawn(spec, random, |it| it.random_range(0.2..1.8) / width as f32),
        ("route", "bias") => normal(0.1, random),
        ("route", "logits") | ("attention_prefill" | "attention_decode" | "mla_decode", "q") => normal(2.0, random),
        ("sparse_prefill" | "sparse_decode" | "mla_prefill", "q") | ("gated_norm", "gate") => normal(2.0, random),
        ("route", "expert_scale") | ("rms_norm", "residual_scale") => {
            drawn(spec, random, |it| it.random_range(0.5..1.5))
        }
        ("soft_cap", "logits") => normal(20.0, random),
        ("mask_logits", "allowed") => ints(&spec.shape, (0..count).map(|_| random.random::<i32>())),
        ("rope", "starts") => ints(&spec.shape, head_starts(op, random)),
        ("sample", "logits") => normal(3.0, random),
        ("sample", "temperature") => drawn(spec, random, |it| [0.0, 0.3, 1.0, 1.7][it.random_range(0..4)]),
        ("sample", "top_k") => drawn(spec, random, |it| [0.0, 0.0, 2.0, 20.0][it.random_range(0..4)]),
        ("sample" | "verify", "top_p") => drawn(spec, random, |it| it.random_range(0.3..1.5f32).min(1.0)),
        ("sample" | "verify", "uniform" | "trial") => drawn(spec, random, |it| it.random()),
        ("verify", "temperature") => drawn(spec, random, |it| it.random_range(0.7..2.0)),
        ("verify", "top_k") => drawn(spec, random, |it| [0.0, 0.0, 0.0, 200.0][it.random_range(0..4)]),
        // Sequences of three proposals each.
        ("verify", "depths") => ints(&spec.shape, (0..count as i32).map(|row| row % 4)),
        ("verify", "proposed") => {
            let ids = below(setting(op, "vocab"), random).to_i32().into_iter().enumerate();
            ints(&spec.shape, ids.map(|(row, id)| if row % 4 == 3 { -1 } else { id }))
        }
        ("verify", "drawn") | ("markov" | "confidence", "previous") => below(setting(op, "vocab"), random),
        ("verify", "sources") => below(shape(op, "drafted")[0], random),
        ("confidence", "weight") => normal((width as f32).sqrt().recip(), random),
        ("gather_pages", "owners") => below(shape(op, "tables")[0], random),
        ("gather_pages", "tables") => below(1 << 20, random),
        ("rope", "squares") => drawn(spec, random, |it| it.random_range(0.5..2.0)),
        ("embedding", "ids") => below(shape(op, "table")[0], random),
        ("gather_rows", "rows") => below(shape(op, "x")[0], random),
        ("rope" | "mla_rope" | "index_rope", "positions") => below(shape(op, "rotation")[0], random),
        ("rope" | "mla_rope" | "index_rope", "slots") => {
            ints(&spec.shape, distinct(count, shape(op, "keys")[0], random))
        }
        _ if spec.elem.is_float() => normal(1.0, random),
        _ => drawn(spec, random, |it| it.random_range(0..8) as f32),
    }
}

/// The first columns of `rope`'s heads, which lie in a random order with the spare columns somewhere among them.
fn head_starts(op: &Op, random: &mut Random) -> Vec<i32> {
    let [heads, kv_heads, width] = ["heads", "kv_heads", "head_dim"].map(|name| setting(op, name));
    let mut widths = vec![width; heads + kv_heads];
    widths.extend(std::iter::repeat_n(setting(op, "value_dim"), kv_heads).chain([setting(op, "spare")]));
    let (mut starts, mut next) = (vec![0; widths.len()], 0);
    for head in index::sample(random, widths.len(), widths.len()) {
        (starts[head], next) = (next as i32, next + widths[head]);
    }
    starts.pop();
    starts
}

fn routed_experts(op: &Op) -> usize {
    shape(op, "w2")[0] - setting(op, "shared_experts")
}

fn nibble(random: &mut Random) -> f32 {
    let number = E2M1.round(f64::from(E2M1_DEVIATION * random.sample::<f32, _>(StandardNormal)));
    E2M1_CODES.iter().position(|code| code.to_bits() == number.to_bits()).unwrap_or(0) as f32
}

/// Scales that bring a tensor's codes back to the magnitude of unquantised values. They vary from half to twice that,
/// so that using the wrong scale is detected.
fn scales(op: &Op, spec: &TensorSpec, random: &mut Random) -> HostTensor {
    const NVFP4_SCALE: f32 = 200.0;
    let owner = spec.name.split('_').next().unwrap_or_default();
    let width = shape(op, owner).last().map_or(1, |&width| width.max(1)) as f32;
    let typical = match op.inputs().iter().find(|it| it.name == owner).map(|it| it.elem) {
        Some(Elem::I8) => (INT8_DEVIATION * if owner == "a" { 1.0 } else { width.sqrt() }).recip(),
        _ if owner == "a" => E4M3_DEVIATION.recip(),
        _ if op.setting("group_size").is_some() => (INT4_DEVIATION * (2.0 * width).sqrt()).recip(),
        Some(Elem::U8) => (E2M1_DEVIATION * (2.0 * width).sqrt()).recip(),
        _ => (E4M3_DEVIATION * width.sqrt()).recip(),
    };
    drawn(spec, random, |it| {
        let spread = it.random_range(-1f32..1.0).exp2();
        match spec.elem {
            Elem::U8 => 127.0 + (typical * spread).log2().round(),
            Elem::E4m3 => NVFP4_SCALE * spread,
            _ if spec.name.ends_with("_2") => typical * spread / NVFP4_SCALE,
            _ => typical * spread,
        }
    })
}

/// `count` different numbers below `limit`, and -1 once there are no more.
fn distinct(count: usize, limit: usize, random: &mut Random) -> Vec<i32> {
    let picks = index::sample(random, limit, count.min(limit)).into_iter().map(|pick| pick as i32);
    picks.chain(std::iter::repeat(-1)).take(count).collect()
}

pub fn ints(shape: &[usize], values: impl IntoIterator<Item = i32>) -> HostTensor {
    HostTensor::from_i32(shape, &values.into_iter().collect::<Vec<_>>())
}

/// A tensor of values from `draw`. Its elements come from a palette of a few thousand, so that gigabytes are generated
/// quickly.
pub fn drawn(spec: &TensorSpec, random: &mut Random, draw: impl Fn(&mut Random) -> f32) -> HostTensor {
    const PALETTE_BITS: usize = 12;
    const CHUNK: usize = 1 << 18;
    fn fill<const SIZE: usize>(bytes: &mut [u8], palette: &[u64], seed: u64) {
        let palette: Vec<[u8; SIZE]> =
            palette.iter().map(|bits| std::array::from_fn(|i| bits.to_le_bytes()[i])).collect();
        bytes.as_chunks_mut::<SIZE>().0.par_chunks_mut(CHUNK).enumerate().for_each(|(chunk, elements)| {
            let mut random = Random::seed_from_u64(seed.wrapping_add(chunk as u64));
            for group in elements.chunks_mut(64 / PALETTE_BITS) {
                let mut picks: u64 = random.random();
                for element in group {
                    *element = palette[picks as usize % (1 << PALETTE_BITS)];
                    picks >>= PALETTE_BITS;
                }
            }
        });
    }
    let palette: Vec<_> = (0..1 << PALETTE_BITS).map(|_| Scalar::from(draw(random)).cast(spec.elem).bits).collect();
    let (mut bytes, seed) = (vec![0; spec.bytes()], random.random());
    match spec.elem.bytes() {
        1 => fill::<1>(&mut bytes, &palette, seed),
        2 => fill::<2>(&mut bytes, &palette, seed),
        4 => fill::<4>(&mut bytes, &palette, seed),
        _ => fill::<8>(&mut bytes, &palette, seed),
    }
    HostTensor { elem: spec.elem, shape: spec.shape.clone(), bytes }
}

/// One sequence of an attention op. Its queries are the rows of `q` from `start`, and are at its last positions.
#[derive(Clone, Copy)]
pub struct Sequence {
    pub start: usize,
    pub queries: usize,
    pub length: usize,
}

/// The tokens shared evenly among the sequences, each as long as the op's `context`.
fn even_sequences(op: &Op) -> Vec<Sequence> {
    let (tokens, count) = (shape(op, "q")[0], shape(op, "pages")[0]);
    let room = shape(op, "pages")[1] * setting(op, "page");
    let sequence = |s: usize| {
        let start = tokens * s / count;
        let queries = tokens * (s + 1) / count - start;
        Sequence { start, queries, length: setting(op, "context").min(room).max(queries) }
    };
    (0..count).map(sequence).collect()
}

/// Gives the sequences shuffled pages, which are shared only if there are too few. Unused cache slots hold NaN, and
/// unused page table entries point to some other page.
pub fn set_sequences(op: &Op, inputs: &mut HostTensors, sequences: &[Sequence], random: &mut Random) {
    let (layout, heads, width) = (Pages::of(op), shape(op, "q")[1], shape(op, "pages")[1]);
    let (page, mut pool) = (layout.size, Vec::from_iter(0..layout.count().max(1)));
    pool.shuffle(random);
    let (mut table, mut used) = (Vec::new(), vec![false; layout.rows()]);
    let mut free = pool.iter().cycle();
    for sequence in sequences {
        let own: Vec<_> = free.by_ref().take(sequence.length.div_ceil(page)).copied().collect();
        let places = (0..sequence.length).flat_map(|position| (0..heads).map(move |head| (position, head)));
        let rows = places.filter_map(|(position, head)| layout.row(own[position / page] as i64, position, head));
        rows.for_each(|row| used[row] = true);
        table.extend((0..width).map(|i| own.get(i).map_or(pool[pool.len() - 1], |&number| number) as i32));
    }
    inputs.insert("pages".into(), ints(shape(op, "pages"), table));

    for spec in op.inputs() {
        let each = |field: fn(&Sequence) -> usize| ints(&spec.shape, sequences.iter().map(|it| field(it) as i32));
        let tensor = match spec.name.as_str() {
            "lengths" => each(|it| it.length),
            "query_starts" => each(|it| it.start),
            "query_counts" => each(|it| it.queries),
            "query_bounds" => {
                let ends = sequences.iter().map(|it| it.start + it.queries);
                ints(
                    &spec.shape,
                    [sequences.first().map_or(0, |it| it.start)].into_iter().chain(ends).map(|it| it as i32),
                )
            }
            "blocks" => sparse::random_blocks(spec, setting(op, "block"), sequences, random),
            "keys" | "values" | "key_scales" | "value_scales" => {
                let mut cache = input(op, spec, random);
                // The indexer's heads all share one row.
                let count = (spec.shape[0] * spec.shape[1]).max(1);
                let used = used.iter().step_by((layout.rows() / count).max(1));
                let rows = cache.bytes.chunks_mut((spec.bytes() / count).max(1)).zip(used);
                rows.filter(|(_, used)| !**used).for_each(|(row, _)| row.fill(0xff));
                cache
            }
            _ => continue,
        };
        inputs.insert(spec.name.clone(), tensor);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tilewright_ops::Settings;

    #[test]
    fn an_indexers_exact_keys_are_the_nearest_eighths() {
        for format in ["format=bf16", "format=f16", "kv_format=fp8"] {
            let settings = Settings::parse(&["tokens=1", "heads=1", "head_dim=4", "top_k=1", format]).unwrap();
            let op = Op::new("index_decode", &settings).unwrap();
            let mut keys =
                HostTensor::from_f32(random_inputs(&op, 0)["keys"].elem, &[4], &[0.03, -0.22, 1.5, f32::NAN]);
            assert!(make_exact(&op, "keys", &mut keys, 0));
            assert_eq!(format!("{:?}", keys.to_f32()), "[0.0, -0.25, 1.5, NaN]");
        }
    }
}
