//! What the cost model may expect of the values that a kernel meets at run time. No result depends on them.

use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hints {
    args: BTreeMap<String, f64>,
    loaded: BTreeMap<String, f64>,
    blocks: BTreeMap<String, PaddedGroups>,
    distinct: BTreeMap<String, f64>,
    pub(crate) indices_are_early: bool,
}

/// Items that each fall into a group at random, every group then being padded to whole blocks.
#[derive(Clone, Debug, PartialEq)]
pub struct PaddedGroups {
    pub groups: f64,
    pub items: f64,
    /// That an item is in a given group.
    pub chance: f64,
    /// The tuning parameter that is the size of a block.
    pub height: String,
}

impl PaddedGroups {
    /// The expected number of groups with an item.
    pub fn occupied(&self) -> f64 {
        self.groups * (1.0 - (1.0 - self.chance.min(1.0)).powf(self.items))
    }

    /// The expected number of blocks: a group has one for each multiple of `height` that its size exceeds.
    fn blocks(&self, height: f64) -> f64 {
        let mean = self.items * self.chance;
        let deviation = (mean * (1.0 - self.chance.min(1.0))).sqrt().max(1e-3);
        if deviation > height {
            return self.groups * (mean / height + 0.5 - 0.5 / height);
        }
        // The logistic curve is within a hundredth of the normal distribution.
        let exceeds = |blocks: f64| 1.0 / (1.0 + (1.702 * (blocks * height + 0.5 - mean) / deviation).exp());
        let certain = ((mean / height).floor() - 8.0).max(0.0);
        self.occupied() + self.groups * (certain + (1..=16).map(|i| exceeds(certain + f64::from(i))).sum::<f64>())
    }
}

impl Hints {
    /// With the value of a dynamic dimension or a scalar parameter.
    pub fn with_arg(mut self, name: &str, value: f64) -> Hints {
        self.args.insert(name.to_owned(), value);
        self
    }

    /// With a typical element of an `i32` tensor.
    pub fn with_loaded(mut self, tensor: &str, value: f64) -> Hints {
        self.loaded.insert(tensor.to_owned(), value);
        self
    }

    /// With a tensor that holds the number of blocks of some groups.
    pub fn with_blocks(mut self, tensor: &str, groups: PaddedGroups) -> Hints {
        self.blocks.insert(tensor.to_owned(), groups);
        self
    }

    /// With the number of different values in a tensor of indices.
    pub fn with_distinct(mut self, tensor: &str, count: f64) -> Hints {
        self.distinct.insert(tensor.to_owned(), count);
        self
    }

    /// With whether the indices that the kernel reads are a good guess even before the launch that precedes it ends.
    pub fn with_early_indices(self, indices_are_early: bool) -> Hints {
        Hints { indices_are_early, ..self }
    }

    pub fn arg(&self, name: &str) -> Option<f64> {
        self.args.get(name).copied()
    }

    /// A typical element of a tensor, under these tuning parameters.
    pub fn loaded(&self, tensor: &str, params: &BTreeMap<String, u32>) -> Option<f64> {
        let blocks = || {
            let groups = self.blocks.get(tensor)?;
            Some(groups.blocks((*params.get(&groups.height)?).max(1).into()))
        };
        self.loaded.get(tensor).copied().or_else(blocks)
    }

    pub fn distinct(&self, tensor: &str) -> Option<f64> {
        self.distinct.get(tensor).copied()
    }
}
