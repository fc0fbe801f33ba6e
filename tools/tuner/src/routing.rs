//! Which experts the tokens of a MoE layer choose while it is measured.

use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::{IndexedRandom, SliceRandom};
use safetensors::{Dtype, SafeTensors};
use std::collections::BTreeSet;
use std::path::Path;
use tilewright_device::MappedFile;
use tilewright_jit::Error;
use tilewright_ops::{HostTensor, Op};

/// The draws that the expected traffic is averaged over.
const DRAWS: u64 = 3;

pub enum Routing {
    Uniform,
    /// The expert of rank r is chosen with a weight of 1/r. The ranking changes with each draw, as it does between
    /// layers.
    Skewed,
    /// Each token's ids, one token after another.
    Recorded(Vec<i32>),
}

impl Routing {
    pub const TENSOR: &str = "topk_ids";
    pub const SKEWED: &str = "skewed";

    /// Parses the `routing` field of a row.
    pub fn open(name: Option<&str>, op: &Op) -> Result<Routing, Error> {
        match name {
            None => Ok(Routing::Uniform),
            Some(Routing::SKEWED) => Ok(Routing::Skewed),
            Some(path) => read(path, op).map(Routing::Recorded).map_err(|why| Error::Input(format!("{path}: {why}"))),
        }
    }

    /// Generates the op's `topk_ids`. Returns `None` for uniform routing, which random inputs already have.
    pub fn draw(&self, op: &Op, number: u64) -> Option<HostTensor> {
        let (tokens, (experts, top_k)) = (op.tokens() as usize, sizes(op));
        let ids: Vec<_> = match self {
            Routing::Uniform => return None,
            Routing::Skewed => {
                let mut random = Xoshiro256PlusPlus::seed_from_u64(number);
                let mut ids: Vec<_> = (0..experts as i32).collect();
                ids.shuffle(&mut random);
                let ranked: Vec<_> = ids.into_iter().zip(1..).map(|(id, rank)| (id, 1.0 / f64::from(rank))).collect();
                let token = |_| {
                    let chosen = ranked.sample_weighted(&mut random, top_k, |(_, weight)| *weight);
                    chosen
                        .into_iter()
                        .flatten()
                        .map(|(id, _)| *id)
                        .chain(std::iter::repeat(-1))
                        .take(top_k)
                        .collect::<Vec<_>>()
                };
                (0..tokens).flat_map(token).collect()
            }
            Routing::Recorded(ids) => {
                let count = tokens * top_k;
                ids.iter().copied().cycle().skip(number as usize * count % ids.len()).take(count).collect()
            }
        };
        Some(HostTensor::from_i32(&[tokens, top_k], &ids))
    }

    /// The op's minimum memory traffic, counting only the weights of the chosen experts.
    pub fn bytes(&self, op: &Op) -> f64 {
        let chosen = |ids: HostTensor| ids.to_i32().into_iter().filter(|&id| id >= 0).collect::<BTreeSet<_>>().len();
        let Some(chosen) = (0..DRAWS).map(|number| self.draw(op, number).map(chosen)).sum::<Option<usize>>() else {
            return op.bytes();
        };
        let share = chosen as f64 / DRAWS as f64 / sizes(op).0.max(1) as f64;
        let tensors = op.inputs().iter().chain(op.definition().outputs());
        tensors.map(|spec| spec.bytes() as f64 * if spec.name.starts_with('w') { share } else { 1.0 }).sum()
    }
}

/// The number of experts that a token may choose from, and top-k.
fn sizes(op: &Op) -> (usize, usize) {
    let number = |key| op.definition().setting(key).and_then(|text| text.parse::<usize>().ok()).unwrap_or(0);
    let map = op.inputs().iter().find(|spec| spec.name == "expert_map");
    (map.map_or(number("experts").saturating_sub(number("shared_experts")), |map| map.shape[0]), number("top_k"))
}

fn read(path: &str, op: &Op) -> Result<Vec<i32>, String> {
    let (name, (experts, top_k)) = (Routing::TENSOR, sizes(op));
    let unreadable = |error| format!("cannot read it ({error}); a routing is uniform, skewed or a safetensors file");
    let file = MappedFile::open(Path::new(path)).map_err(unreadable)?;
    let tensors = SafeTensors::deserialize(file.bytes()).map_err(|error| format!("not a safetensors file: {error}"))?;
    let view = tensors.tensor(name).map_err(|_| format!("it has no tensor `{name}`"))?;
    let ids: Vec<i64> = match view.dtype() {
        Dtype::I32 => view.data().as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes).into()).collect(),
        Dtype::I64 => view.data().as_chunks().0.iter().map(|&bytes| i64::from_le_bytes(bytes)).collect(),
        other => return Err(format!("`{name}` is {other}, but should be I32 or I64")),
    };
    if ids.is_empty() || view.shape().last() != Some(&top_k) {
        return Err(format!("`{name}` is {:?}, but should be [tokens, {top_k}], with a token or more", view.shape()));
    }
    match ids.iter().find(|id| !(-1..experts as i64).contains(id)) {
        Some(id) => Err(format!("`{name}` holds {id}, and the layer has {experts} experts")),
        None => Ok(ids.into_iter().map(|id| id as i32).collect()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tilewright_ops::Settings;

    fn layer(tokens: u32) -> Op {
        let sizes = Settings::parse(&["experts=64", "top_k=2", "hidden=256", "intermediate=256"]).unwrap();
        Op::new("moe", &sizes.with("tokens", tokens)).unwrap()
    }

    #[test]
    fn skewed_tokens_crowd_one_expert_and_never_repeat_it() {
        let ids = Routing::Skewed.draw(&layer(1000), 0).unwrap().to_i32();
        assert!(ids.chunks(2).all(|token| token[0] != token[1]) && ids.iter().all(|id| (0..64).contains(id)));
        // A token's first choice is the top-ranked expert with a chance of 1 / (1 + 1/2 + ... + 1/64) = 0.21.
        let most = (0..64).map(|expert| ids.iter().filter(|&&id| id == expert).count()).max().unwrap();
        assert!((330..450).contains(&most), "{most}");
        assert!(Routing::Skewed.bytes(&layer(32)) < 0.85 * Routing::Uniform.bytes(&layer(32)));
    }

    #[test]
    fn a_recording_is_played_in_order_and_round_again() {
        let draw = |number| Routing::Recorded(vec![0, 1, 2, 3, 4, -1]).draw(&layer(2), number).unwrap().to_i32();
        assert_eq!([0, 1].map(draw), [[0, 1, 2, 3], [4, -1, 0, 1]]);
    }
}
