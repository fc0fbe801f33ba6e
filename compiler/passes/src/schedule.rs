//! How a kernel is to be run. The source says what it computes.

use crate::Refusal;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

/// One way to run one kernel. The defaults ask for nothing special, and a kernel or target that cannot honour
/// another value refuses it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Schedule {
    /// The kernel's own tuning parameters, such as its tile sizes.
    #[serde(flatten)]
    pub params: BTreeMap<String, u32>,
    /// The warps that compute. A kernel whose loads are staged gets one more group of warps to copy.
    pub warps: u32,
    /// Slots in the pipeline of each innermost loop that stages loads.
    pub stages: u32,
    /// 1 to leave a loop's matrix instructions running while the next step starts, 0 to wait for them. Warp-level
    /// instructions run half a step behind the reads of their operands.
    pub lag: u32,
    /// Blocks that work on neighbouring tiles and share the loads that those have in common.
    pub cluster: u32,
    /// The axis of `tiles` along which they are neighbours.
    pub cluster_axis: u32,
    /// Tiles are visited in bands this high, column by column, so that those in flight share operands in cache.
    pub band: u32,
    /// 1 to compute each dot transposed, which suits few rows and many columns.
    pub swap: u32,
    /// Blocks that share a multiprocessor, in a kernel whose loads are staged.
    pub resident: u32,
    /// Blocks that share one tile's accumulating loop. Their sums are added in a fixed order.
    pub split: u32,
    /// Steps of its first tile whose weights a block asks the cache for while the kernel before it still runs. A
    /// weight is any tensor with no dynamic dimension.
    pub prefetch: u32,
    /// 1 to tell the cache that weights are read once, so that it keeps other data instead. On AMD, weights that
    /// only one warp needs then skip shared memory.
    pub stream: u32,
    /// 1 to hand out tiles from a queue instead of in turn. Blocks that take turns drift apart, until neighbouring
    /// tiles no longer find each other's operands in the cache.
    pub queue: u32,
    /// The groups of warps that stand side by side on a dot. Where its rows are too few for the others, there are more.
    pub across: u32,
    /// Tiles in a row that go to the same chiplet, and so share its cache.
    pub chiplet_run: u32,
    /// 1 to let the next kernel start as soon as this one has, and not only once the one before this has ended.
    pub early: u32,
    /// 1 to use warp-level matrix instructions (`mma.sync`) on a target that also has `wgmma`. They take dots of 16 rows,
    /// and both operands from registers.
    pub mma_sync: u32,
    /// 1 to make the warpgroups take turns to start their dots, so that one's arithmetic runs beside another's dots.
    /// On CDNA, half of the warps multiply while the others read.
    pub pingpong: u32,
}

impl Default for Schedule {
    fn default() -> Schedule {
        let params = BTreeMap::new();
        Schedule {
            params,
            warps: 4,
            stages: 1,
            lag: 0,
            cluster: 1,
            cluster_axis: 0,
            band: 1,
            swap: 0,
            resident: 1,
            split: 1,
            prefetch: 0,
            stream: 0,
            queue: 0,
            across: 1,
            chiplet_run: 1,
            early: 0,
            mma_sync: 0,
            pingpong: 0,
        }
    }
}

impl Schedule {
    /// The fields that every schedule has. A tuning parameter cannot take one of these names.
    pub const KNOBS: [&str; 17] = [
        "warps",
        "stages",
        "lag",
        "cluster",
        "cluster_axis",
        "band",
        "swap",
        "resident",
        "split",
        "prefetch",
        "stream",
        "queue",
        "across",
        "chiplet_run",
        "early",
        "mma_sync",
        "pingpong",
    ];

    /// The knob that a name means, in any letter case or as Triton spells it. The latter is only for suggestions.
    pub fn knob_meant(name: &str) -> Option<&'static str> {
        let foreign = [("num_warps", "warps"), ("num_stages", "stages"), ("num_ctas", "cluster")];
        let mut spellings = foreign.into_iter().chain(Schedule::KNOBS.map(|knob| (knob, knob)));
        spellings.find(|(spelling, _)| spelling.eq_ignore_ascii_case(name)).map(|(_, knob)| knob)
    }

    fn knobs_mut(&mut self) -> [&mut u32; 17] {
        let Schedule {
            params: _,
            warps,
            stages,
            lag,
            cluster,
            cluster_axis,
            band,
            swap,
            resident,
            split,
            prefetch,
            stream,
            queue,
            across,
            chiplet_run,
            early,
            mma_sync,
            pingpong,
        } = self;
        [
            warps,
            stages,
            lag,
            cluster,
            cluster_axis,
            band,
            swap,
            resident,
            split,
            prefetch,
            stream,
            queue,
            across,
            chiplet_run,
            early,
            mma_sync,
            pingpong,
        ]
    }

    /// Every field with its value: the parameters, then the knobs.
    pub fn fields(&self) -> Vec<(String, u32)> {
        let knobs = Schedule::KNOBS.map(str::to_owned).into_iter().zip(self.clone().knobs_mut().map(|knob| *knob));
        self.params.clone().into_iter().chain(knobs).collect()
    }

    /// The fields that say something: the parameters, and the knobs that are not at their default.
    pub fn chosen_fields(&self) -> Vec<(String, u32)> {
        let default = Schedule::default().fields();
        self.fields().into_iter().filter(|field| !default.contains(field)).collect()
    }

    /// The knob or parameter of that name, in any letter case.
    pub fn get(&self, name: &str) -> Option<u32> {
        self.fields().into_iter().find(|(field, _)| field.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    /// Sets a knob, or a parameter that the schedule already has, by its name in any letter case.
    pub fn set(&mut self, name: &str, value: u32) -> Result<(), Refusal> {
        if let Some((_, param)) = self.params.iter_mut().find(|(param, _)| param.eq_ignore_ascii_case(name)) {
            *param = value;
        } else if let Some(knob) = Schedule::KNOBS.iter().position(|knob| knob.eq_ignore_ascii_case(name)) {
            *self.knobs_mut()[knob] = value;
        } else {
            let names: Vec<_> = self.fields().into_iter().map(|(field, _)| field).collect();
            return Err(Refusal::new(format!("the schedule has no field `{name}`; it has {}", names.join(", "))));
        }
        Ok(())
    }
}

/// As `--schedule` takes it, without the knobs that have their default.
impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = self
            .chosen_fields()
            .into_iter()
            .map(|(name, value)| format!("{name}={value}"))
            .collect::<Vec<_>>()
            .join(",");
        f.write_str(if text.is_empty() { "default" } else { &text })
    }
}
