//! Decides which all-reduces our kernel does, by which method, and with which norm.

use crate::graph::{Call, Graph, Place, kinds, tensor};
use crate::{Error, Limits, Options};
use std::str::FromStr;
use tilewright_device::Kind;
use tilewright_ops::{FusedNorm, Method, Op, Reduction};

/// Every rank writes to every other, which suits only a few.
const MOST_RANKS: usize = 8;

/// The largest message that the kernel takes, and the same with a codec.
const MOST_BYTES: usize = 8 << 20;
const MOST_CODED_BYTES: usize = 64 << 20;

/// What does the all-reduces.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AllReduceMode {
    /// As `Kernel`, except on AMD's GPUs.
    #[default]
    Auto,
    /// NCCL or RCCL alone, or on the CPU the sockets.
    Library,
    /// Our kernel for small messages, and the library for the rest.
    Kernel,
    /// As `Kernel`, and larger messages travel as codes of so many bits.
    Int8,
    Int4,
}

impl FromStr for AllReduceMode {
    type Err = Error;

    fn from_str(name: &str) -> Result<AllReduceMode, Error> {
        Ok(match name.trim().to_ascii_lowercase().as_str() {
            "auto" => AllReduceMode::Auto,
            "library" => AllReduceMode::Library,
            "kernel" => AllReduceMode::Kernel,
            "int8" => AllReduceMode::Int8,
            "int4" => AllReduceMode::Int4,
            _ => {
                return Err(Error::Input(format!(
                    "--all-reduce is `{name}`; expected auto, library, kernel, int8 or int4"
                )));
            }
        })
    }
}

impl AllReduceMode {
    /// Refuses a request for the kernel where it cannot run. `ranks` is `None` without collectives.
    pub(crate) fn check(self, options: &Options, ranks: Option<usize>) -> Result<(), Error> {
        let why = ranks.map_or(Some("it needs --tp or --collectives".into()), |ranks| obstacle(options, ranks));
        match why.filter(|_| ![AllReduceMode::Auto, AllReduceMode::Library].contains(&self)) {
            Some(why) => {
                Err(Error::Input(format!("--all-reduce {} cannot be used: {why}", format!("{self:?}").to_lowercase())))
            }
            None => Ok(()),
        }
    }

    /// The methods for rows of this width, each with the most bytes that it takes, in rising order.
    fn methods(self, ranks: usize, width: usize) -> Vec<(Method, usize)> {
        let codec = match self {
            AllReduceMode::Int8 => Some(Method::Int8),
            AllReduceMode::Int4 => Some(Method::Int4),
            _ => None,
        };
        let codec = codec.filter(|codec| codec.fits(ranks, width));
        // With two ranks, two shots move as many bytes as one.
        let one_shot = match ranks {
            ..=2 if codec.is_none() => MOST_BYTES,
            ..=4 => 512 << 10,
            _ => 256 << 10,
        };
        let larger = codec.map_or((Method::TwoShot, MOST_BYTES), |codec| (codec, MOST_CODED_BYTES));
        [(Method::OneShot, one_shot), larger].into_iter().filter(|(method, _)| method.fits(ranks, width)).collect()
    }
}

fn obstacle(options: &Options, ranks: usize) -> Option<String> {
    if options.meeting.as_ref().is_some_and(|meeting| meeting.nodes > 1) {
        Some("the ranks of several machines share no memory".into())
    } else if options.batch_invariant {
        Some("with --batch-invariant, the size of a batch must not decide how it is summed".into())
    } else {
        (ranks > MOST_RANKS).then(|| format!("it takes at most {MOST_RANKS} ranks"))
    }
}

/// ROCm may ignore a request for uncached memory, and a stale read may be too rare for the trial to see. So on
/// AMD's GPUs the user must ask for the kernel.
pub(super) fn has_kernels(options: &Options, kind: Kind, ranks: usize) -> bool {
    let is_wanted = match options.all_reduce {
        AllReduceMode::Auto => kind != Kind::Hip,
        mode => mode != AllReduceMode::Library,
    };
    is_wanted && obstacle(options, ranks).is_none()
}

pub(super) fn place<'a>(call: &'a Call, name: &str) -> Option<&'a Place> {
    call.tensors.iter().find(|(own, _)| own == name).map(|(_, place)| place)
}

/// The template of a call whose result is summed, and that of the next call if it is a norm that can be fused.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Site {
    template: usize,
    norm: Option<usize>,
}

impl Site {
    /// The site of the first of `calls`.
    pub fn of(graph: &Graph, calls: &[Call]) -> Site {
        let can_fuse = |next: &&Call| {
            let (own, norm) = (&graph.templates[calls[0].template], &graph.templates[next.template]);
            let last_addend = place(next, "shared").or(place(next, "branch"));
            norm.is(&kinds::RMS_NORM)
                && !norm.is_replaced()
                && norm.extent == own.extent
                && last_addend == calls[0].sum.as_ref()
        };
        Site { template: calls[0].template, norm: calls.get(1).filter(can_fuse).map(|next| next.template) }
    }

    /// The site of each all-reduce, in order.
    pub fn all(graph: &Graph) -> impl Iterator<Item = Site> {
        [&graph.calls, &graph.draft_calls].into_iter().flat_map(move |calls| {
            (0..calls.len())
                .filter(|&index| calls[index].sum.is_some())
                .map(move |index| Site::of(graph, &calls[index..]))
        })
    }

    /// The kernels that it needs, from the one for the fewest rows up.
    pub fn reductions(
        self,
        graph: &Graph,
        limits: Limits,
        mode: AllReduceMode,
        ranks: usize,
    ) -> Result<Vec<Reduction>, Error> {
        let largest = |template: usize| graph.templates[template].at(&limits.largest());
        let (op, mut reductions) = (largest(self.template)?, Vec::<Reduction>::new());
        let (norm, out) = (self.norm.map(|it| fused(&largest(it)?)).transpose()?, tensor(&op, "out"));
        let [rows, width] = out.shape[..] else { return Ok(reductions) };
        for (method, bytes) in mode.methods(ranks, width) {
            let most_rows = rows.min(bytes / (width * out.elem.bytes() as usize));
            if most_rows > reductions.last().map_or(0, |last| last.most_rows) {
                reductions.push(Reduction { method, elem: out.elem, most_rows, width, norm });
            }
        }
        Ok(reductions)
    }
}

fn fused(norm: &Op) -> Result<FusedNorm, Error> {
    fn setting<T: FromStr>(op: &Op, key: &str) -> Result<T, Error> {
        let value = op.setting(key).and_then(|text| text.parse().ok());
        value.ok_or_else(|| Error::Failed(format!("`{}` has no setting `{key}`", op.name())))
    }
    Ok(FusedNorm {
        weight: tensor(norm, "weight").elem,
        normalize: setting(norm, "normalize")?,
        has_branch: setting(norm, "shared")?,
        has_residual_scale: setting(norm, "residual_scale")?,
        scale: setting(norm, "scale")?,
        eps: setting(norm, "eps")?,
    })
}
