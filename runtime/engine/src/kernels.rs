//! The kernels of a program, for a ladder of sizes. A step takes those of the first rung that holds it, so once these
//! are compiled nothing else ever is.

use crate::batch::Sizes;
use crate::format::plain_type;
use crate::program::{Extent, Program};
use crate::{Config, Error, Format, Hub, ModelFiles};
use rayon::prelude::{IntoParallelIterator, IntoParallelRefIterator, ParallelIterator};
use std::collections::HashSet;
use tilewright_ir::Elem;
use tilewright_jit::{Choice, Jit, bucket};
use tilewright_ops::{Op, Ready};
use tilewright_passes::Target;

/// `tune --model` takes a count up to this for a batch of sequences too, and a larger one only for a prompt.
const MOST_TUNED_SEQUENCES: usize = 256;

/// For each of the program's templates, in order of size.
pub(crate) struct Kernels(Vec<Vec<Ready>>);

/// The sizes of `ladder`, which rises, that ops of an extent need.
fn rungs(extent: Extent, ladder: &[usize], sequences: usize) -> Vec<usize> {
    match extent {
        Extent::Tokens | Extent::Filing => ladder.to_vec(),
        Extent::Readers => ladder.iter().copied().filter(|&count| count > 1).collect(),
        _ => ladder.iter().copied().filter(|&count| count < sequences).chain([sequences]).collect(),
    }
}

impl Kernels {
    pub fn compile(jit: &Jit, program: &Program, ladder: &[usize], sequences: usize) -> Result<Kernels, Error> {
        let each = program.templates.par_iter().map(|template| {
            let counts = rungs(template.extent, ladder, sequences).into_par_iter();
            counts.map(|count| template.typical(count)?.compile(jit, &Choice::Best)).collect()
        });
        each.collect::<Result<_, _>>().map(Kernels)
    }

    /// Each template's op for one step, unless the step has nothing for it.
    pub fn at(&self, program: &Program, sizes: &Sizes) -> Result<Vec<Option<Ready>>, Error> {
        let each = program.templates.iter().zip(&self.0).map(|(template, ladder)| {
            let count = template.extent.count(sizes);
            (count > 0).then(|| match ladder.iter().find(|ready| ready.op().tokens() as usize >= count) {
                Some(rung) => template.at(sizes)?.reuse(rung),
                None => Err(Error::Failed(format!("no kernel was compiled for a step of {count} tokens"))),
            })
        });
        each.map(Option::transpose).collect()
    }

    pub fn all(&self) -> impl Iterator<Item = &Ready> {
        self.0.iter().flatten()
    }

    /// An op needs no more below its rung than on it.
    pub fn scratch_bytes(&self) -> usize {
        self.all().map(Ready::scratch_bytes).max().unwrap_or(0)
    }

    /// One for each row of a tuning table.
    pub fn distinct(&self) -> Vec<Ready> {
        let mut rows = HashSet::new();
        self.all().filter(|ready| rows.insert((ready.op().key(), bucket(ready.op().tokens())))).cloned().collect()
    }
}

/// The distinct ops that a model runs at each of these token counts, on one of `tp` ranks. Reads `config.json` alone.
/// `format` is a type for all the weights, or a quantised format for those that `--quantize` would give it.
pub fn model_ops(
    model: &str,
    target: &Target,
    tp: u32,
    format: Option<&str>,
    tokens: &[u32],
) -> Result<Vec<Op>, Error> {
    let mut config = Config::load(&ModelFiles::locate(model, Hub::from_env())?)?;
    config.shard(tp as usize)?;
    config.suit(target);
    if let Some(name) = format {
        let elem = plain_type(name);
        config.set_format(if elem.is_some() { Format::Plain } else { name.parse()? });
        config.elem = elem.unwrap_or(Elem::Bf16);
    }
    let (program, mut rows, mut ops) = (Program::new(&config, false)?, HashSet::new(), Vec::new());
    for count in tokens.iter().map(|&count| count as usize).filter(|&count| count > 0) {
        let sequences = if count <= MOST_TUNED_SEQUENCES { count } else { 1 };
        for template in &program.templates {
            for count in rungs(template.extent, &[count], sequences) {
                let op = template.typical(count)?;
                if rows.insert((op.key(), bucket(op.tokens()))) {
                    ops.push(op);
                }
            }
        }
    }
    Ok(ops)
}
