//! Tensor parallelism: each rank has an equal share of a layer's heads, and of every expert's width.

use crate::{Error, Format};
use std::ops::Range;

#[derive(Clone, Copy)]
pub(crate) struct Shard {
    pub rank: usize,
    pub ranks: usize,
}

impl Shard {
    /// This rank's share of `count` things, whose number the config calls `name`.
    pub fn share(self, name: &str, count: usize) -> Result<Range<usize>, Error> {
        let Shard { rank, ranks } = self;
        if !count.is_multiple_of(ranks) {
            return Err(Error::Input(format!("--tp {ranks} does not divide the model's {name} ({count})")));
        }
        Ok(rank * count / ranks..(rank + 1) * count / ranks)
    }

    /// The same, except that with fewer things than ranks, neighbouring ranks get the same one.
    pub fn share_or_copy(self, name: &str, count: usize) -> Result<Range<usize>, Error> {
        let own = self.rank * count / self.ranks;
        if self.ranks.is_multiple_of(count) { Ok(own..own + 1) } else { self.share(name, count) }
    }

    pub fn all(self) -> impl Iterator<Item = Shard> {
        (0..self.ranks).map(move |rank| Shard { rank, ..self })
    }

    /// Checks that each rank can have this many of the columns of a matrix.
    pub fn check_columns(self, what: &str, columns: usize, format: Format) -> Result<(), Error> {
        match (self.ranks, format.block_columns()) {
            (ranks, block) if ranks == 1 || columns.is_multiple_of(block) => Ok(()),
            (ranks, block) => Err(Error::Input(format!(
                "--tp {ranks} would cut a scale block: each rank would have {columns} of the {} columns of {what}, and \
                 {format} needs a multiple of {block}",
                columns * ranks
            ))),
        }
    }
}
