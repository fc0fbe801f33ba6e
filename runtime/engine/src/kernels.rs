//! A program's kernels, compiled for each bucket of token counts. A step uses the smallest bucket that holds it, so
//! nothing is compiled after start-up.

use crate::batch::Sizes;
use crate::format::plain_type;
use crate::options::MOST_DRAFTED_ROWS;
use crate::program::{Extent, Program, Template};
use crate::{Drafting, Error, Format, Hub, Model, ModelFiles, Options};
use rayon::prelude::{ParallelBridge, ParallelIterator};
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use tilewright_jit::{Choice, Jit, bucket};
use tilewright_ops::{Op, Ready};

/// `tune --model` tunes a token count up to this as a decode batch too, and a larger one only as a prefill.
const MOST_TUNED_SEQUENCES: usize = 256;

/// For each of the program's templates, its compiled ops in order of size.
pub(crate) struct Kernels(Vec<Vec<Ready>>);

/// The buckets that ops of an extent need, given the most decode rows and draft blocks. `buckets` must be ascending.
fn buckets_for(extent: Extent, buckets: &[usize], [rows, blocks]: [usize; 2]) -> Vec<usize> {
    let up_to = |most| buckets.iter().copied().filter(|&count| count < most).chain([most]).collect();
    match extent {
        Extent::Tokens => buckets.to_vec(),
        Extent::Prefill => buckets.iter().copied().filter(|&count| count > 1).collect(),
        Extent::Decode | Extent::Picking | Extent::Answers => up_to(rows),
        Extent::Blocks => up_to(blocks),
    }
}

impl Kernels {
    pub fn compile(jit: &Jit, program: &Program, options: &Options, model: &Model) -> Result<Kernels, Error> {
        let (limits, buckets) = (options.limits(model), options.buckets(model));
        let counts = |template: &Template| buckets_for(template.extent, &buckets, [limits.rows, limits.blocks()]);
        let templates = program.templates.iter().enumerate();
        let mut jobs: Vec<_> =
            templates.flat_map(|(index, it)| counts(it).into_iter().map(move |count| (index, count))).collect();
        // Attention's kernels take several times as long to compile as the others, so they start first.
        let is_attention = |index: usize| matches!(program.templates[index].extent, Extent::Prefill | Extent::Decode);
        jobs.sort_by_key(|&(index, count)| Reverse((is_attention(index), count)));
        let compile = |(index, count): (usize, usize)| {
            Ok(((index, count), program.templates[index].typical(count)?.compile(jit, &Choice::Best)?))
        };
        let compiled: BTreeMap<_, _> = jobs.into_iter().par_bridge().map(compile).collect::<Result<_, Error>>()?;
        let mut kernels = vec![Vec::new(); program.templates.len()];
        compiled.into_iter().for_each(|((index, _), ready)| kernels[index].push(ready));
        Ok(Kernels(kernels))
    }

    /// A template's op at one step's sizes, or `None` if it has no rows in that step.
    pub fn at(&self, program: &Program, index: usize, sizes: &Sizes) -> Result<Option<Ready>, Error> {
        let count = program.templates[index].extent.count(sizes);
        match self.0[index].iter().find(|ready| ready.op().tokens() as usize >= count) {
            _ if count == 0 => Ok(None),
            Some(compiled) => program.templates[index].at(sizes)?.reuse(compiled).map(Some),
            None => Err(Error::Failed(format!("no kernel was compiled for a step of {count} tokens"))),
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &Ready> {
        self.0.iter().flatten()
    }

    /// The most scratch memory that any op needs. An op's scratch peaks at its bucket's largest size.
    pub fn scratch_bytes(&self) -> usize {
        self.all().map(Ready::scratch_bytes).max().unwrap_or(0)
    }

    /// The compiled ops, one for each tuning table row.
    pub fn distinct(&self) -> Vec<Ready> {
        let mut rows = HashSet::new();
        self.all().filter(|ready| rows.insert((ready.op().key(), bucket(ready.op().tokens())))).cloned().collect()
    }
}

/// The distinct ops that a model and its draft run at each of these token counts, on one of `tp` ranks. It reads none
/// of the model's weights. `format` is a type for all the weights, or a quantised format for those that `--quantize`
/// would convert.
pub fn model_ops(
    (model, draft): (&str, Option<&Drafting>),
    tp: u32,
    format: Option<&str>,
    tokens: &[u32],
) -> Result<Vec<Op>, Error> {
    let model = Model::dummy(&ModelFiles::locate(model, Hub::from_env())?)?;
    let mut model = draft.into_iter().try_fold(model, Model::with_draft)?;
    if let Some(name) = format {
        let elem = plain_type(name);
        model.set_format(if elem.is_some() { Format::Plain } else { name.parse()? });
        model.config.elem = elem.unwrap_or(model.config.elem);
    }
    let model = if tp == 1 { model } else { model.split(tp as usize)? };
    let (program, mut known, mut ops) = (Program::new(&model.design(false)?, true)?, HashSet::new(), Vec::new());
    let most_rows = if draft.is_some() { MOST_DRAFTED_ROWS } else { MOST_TUNED_SEQUENCES };
    for count in tokens.iter().map(|&count| count as usize).filter(|&count| count > 0) {
        let sizes = [most_rows, MOST_TUNED_SEQUENCES].map(|most| if count <= most { count } else { 1 });
        for template in &program.templates {
            for count in buckets_for(template.extent, &[count], sizes) {
                let op = template.typical(count)?;
                if known.insert((op.key(), bucket(op.tokens()))) {
                    ops.push(op);
                }
            }
        }
    }
    Ok(ops)
}
