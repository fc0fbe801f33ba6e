//! What layers keep of earlier tokens, KV caches and recurrent states, and the calls that read a batch's part of them.

use super::kinds::{self, Kind};
use super::{Builder, Extent, Field, Node, Place};
use crate::batch::PAGE;
use crate::checkpoint::Numbers;
use crate::config::Rotary;
use crate::{Error, KvFormat};

/// For keys and for values: the ops' tensors of codes, of NVFP4's scales, and of the whole cache's scale.
const TENSORS: [[&str; 3]; 2] = [["keys", "key_scales", "k_scale"], ["values", "value_scales", "v_scale"]];

/// One layer's keys, and its values if those are apart.
#[derive(Clone)]
pub(crate) struct Cache {
    name: String,
    pool: usize,
    format: KvFormat,
    /// The checkpoint's scale of the keys, and of the values if there are any.
    scales: Vec<f32>,
}

impl Cache {
    fn give(&self, node: Node) -> Node {
        let place = |tensor: &str| Place::Cache { name: format!("{}.{tensor}", self.name), pool: self.pool };
        self.scales.iter().zip(TENSORS).fold(
            node.set("kv_format", self.format),
            |node, (&scale, [codes, blocks, whole])| {
                let node = node.with(codes, place(codes));
                match self.format {
                    KvFormat::Auto => node,
                    KvFormat::Fp8 => node.maybe(whole, Some(Numbers::constant(1, scale))),
                    KvFormat::Nvfp4 => node.with(blocks, place(blocks)),
                }
            },
        )
    }
}

impl Builder<'_> {
    /// The cache `name`, with `parts` tensors. With a `window`, its pages are freed once no query sees them. In FP8
    /// it has the scales of the attention `module`, if there is one and it has any.
    pub fn cache(
        &mut self,
        name: String,
        parts: usize,
        window: Option<usize>,
        module: Option<&str>,
    ) -> Result<Cache, Error> {
        let (format, windows) = (self.stage.kv_format, &mut self.graph.facts.windows);
        windows.extend(window.filter(|window| !windows.contains(window)));
        let pool = windows.iter().position(|&other| Some(other) == window).map_or(0, |index| index + 1);
        let mut scales = vec![1.0; parts];
        for (scale, side) in scales.iter_mut().zip(["k", "v"]) {
            let Some(module) = module.filter(|_| format == KvFormat::Fp8) else { break };
            let within =
                |names: &[&str]| Vec::from_iter(names.iter().map(|it| format!("{module}.{}", it.replace('#', side))));
            self.source.refuse_offsets(&within(&["#_zero_point", "#_proj.#_bias"]), "an FP8 cache has no offsets")?;
            let names = within(&["#_scale", "#_proj.#_scale", "#_proj.output_scale", "kv_scale"]);
            *scale = self.source.scale(&names)?.unwrap_or(1.0);
        }
        Ok(Cache { name, pool, format, scales })
    }

    /// Emits an op that rotates heads and writes to a cache.
    pub fn write_cache(&mut self, part: &str, kind: &'static Kind, node: Node, cache: &Cache, rotary: &Rotary) {
        let rotaries = &mut self.graph.rotaries;
        let index = rotaries.iter().position(|other| other == rotary).unwrap_or_else(|| {
            rotaries.push(rotary.clone());
            rotaries.len() - 1
        });
        let node = cache.give(node).set("rotary_dim", rotary.channels).with("rotation", Place::Rotation(index));
        let node = node.with("positions", Place::Index(Field::Positions));
        self.emit(part, kind, node.with("slots", Place::Index(Field::Slots(cache.pool))));
    }

    /// Emits the decode op and the prefill op that read a cache.
    pub fn read_cache(&mut self, part: &str, [decode, prefill]: &'static [Kind; 2], node: Node, cache: &Cache) {
        let (node, pages) = (cache.give(node).set("page", PAGE), self.decode_pages(cache.pool));
        self.emit(part, decode, node.clone().with("pages", pages).with("lengths", Place::Index(Field::DecodeLengths)));
        if self.stage.extent == Extent::Tokens {
            self.emit(part, prefill, prefilling(node.with("pages", Place::PrefillPages(cache.pool))));
        }
    }

    /// The page table of each decode row. Where a sequence may have several rows, a pass gathers those once.
    fn decode_pages(&mut self, pool: usize) -> Place {
        if !self.verifies {
            return Place::DecodePages(pool);
        }
        let rows = Place::RowPages(pool);
        if self.graph.calls.iter().flat_map(|call| &call.tensors).all(|(_, place)| *place != rows) {
            let node =
                Node::default().with("owners", Place::Index(Field::Owners)).with("tables", Place::DecodePages(pool));
            self.emit("pages", &kinds::GATHER_PAGES, node.with("out", rows.clone()));
        }
        rows
    }

    /// Emits the ops of a layer with a state, into the work buffer that is called as they are.
    pub fn recur(&mut self, part: &'static str, [decode, prefill]: &'static [Kind; 2], node: Node) -> Place {
        self.graph.facts.has_states = true;
        let node = node.with("states", Place::State(self.label(part))).with("out", Place::Work(part));
        // The convolution's prefill writes every row, so decode comes second.
        self.emit(part, prefill, prefilling(node.clone().with("slots", Place::Index(Field::PrefillStates))));
        let node =
            node.with("slots", Place::Index(Field::DecodeStates)).with("lengths", Place::Index(Field::DecodeLengths));
        self.emit(part, decode, node.maybe("runs", self.verifies.then_some(Place::Index(Field::Runs))));
        Place::Work(part)
    }
}

fn prefilling(node: Node) -> Node {
    let fields = [
        ("lengths", Field::PrefillLengths),
        ("query_starts", Field::QueryStarts),
        ("query_counts", Field::QueryCounts),
    ];
    fields.into_iter().fold(node, |node, (name, field)| node.with(name, Place::Index(field)))
}
