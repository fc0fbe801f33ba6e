//! The all-reduce kernel, for ranks that share memory. It needs all its ranks at once, so it is no op of `--set`.

use crate::{Choice, Error, Jit, Op, Result, Settings, Source, Storage, TensorSpec};
use std::time::Duration;
use tilewright_device::{Device, Launch, Peers, Program, Tensor};
use tilewright_ir::{Elem, Scalar};

/// The numbers that share a scale.
const GROUP: usize = 32;

/// The tensors that the ranks share, and those that each rank keeps for itself from launch to launch.
const SHARED: [&str; 3] = ["inbox", "scales", "flags"];
const KEPT: [&str; 2] = ["rounds", "lost"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Every rank sends all its numbers to every other.
    OneShot,
    /// Each rank adds its share of the columns, and sends the sums to the others.
    TwoShot,
    /// Two-shot, with both messages rounded to codes of so many bits.
    Int8,
    Int4,
}

impl Method {
    /// The largest code, if it has codes.
    pub fn levels(self) -> Option<u32> {
        match self {
            Method::OneShot | Method::TwoShot => None,
            Method::Int8 => Some(127),
            Method::Int4 => Some(7),
        }
    }

    /// Whether it can take rows of this width. A row must fit in registers.
    pub fn fits(self, ranks: usize, width: usize) -> bool {
        (1..=8192).contains(&width) && width.is_multiple_of(self.parts(ranks) * self.levels().map_or(1, |_| GROUP))
    }

    fn parts(self, ranks: usize) -> usize {
        if self == Method::OneShot { 1 } else { ranks }
    }
}

/// The `rms_norm` that takes the sum as its last addend.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FusedNorm {
    pub weight: Elem,
    pub normalize: bool,
    /// Whether another addend, `branch`, comes first.
    pub has_branch: bool,
    pub has_residual_scale: bool,
    pub scale: f32,
    pub eps: f32,
}

/// What an all-reduce is compiled for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reduction {
    pub method: Method,
    pub elem: Elem,
    pub most_rows: usize,
    pub width: usize,
    pub norm: Option<FusedNorm>,
}

impl Reduction {
    /// One rank's kernel, on dense tensors. `lanes` is the most CTAs that it starts.
    pub fn op(&self, ranks: usize, lanes: usize) -> Result<Op> {
        let Reduction { method, elem, most_rows, width, norm } = *self;
        if !method.fits(ranks, width) {
            return Err(Error::Input(format!("{method:?} cannot sum rows of {width} over {ranks} ranks")));
        }
        let (wire, packed) = match method {
            Method::OneShot | Method::TwoShot => (elem, 1),
            Method::Int8 => (Elem::I8, 1),
            Method::Int4 => (Elem::U8, 2),
        };
        let sizes = [("tokens", most_rows), ("room", most_rows), ("h", width), ("ranks", ranks), ("lanes", lanes)];
        let sizes = sizes.into_iter().chain([("parts", method.parts(ranks)), ("packed", packed), ("group", GROUP)]);
        let mut settings = sizes.fold(Settings::default(), |all, (key, size)| all.with(key, size));
        settings = settings.with("t", elem).with("wire", wire).with("scales", method.levels().is_some());
        if let Some(FusedNorm { weight, normalize, has_branch, has_residual_scale, .. }) = norm {
            settings = ["residual", "weight", "out"].iter().fold(settings, |all, name| all.with(name, true));
            settings = settings.with("norm", weight).with("normalize", normalize).with("branch", has_branch);
            settings = settings.with("residual_scale", has_residual_scale);
        }
        Op::from_source(&Source::library("all_reduce"), &settings, &[])
    }

    /// Its schedule. The cost model cannot price a wait for another GPU, so the width of a row decides.
    pub fn choice(&self, jit: &Jit) -> Choice {
        let warps = if self.width <= 2048 { 4 } else { 8 };
        jit.hardware().target.gpu().map_or(Choice::Model, |_| Choice::Flag(vec![("warps".into(), warps)]))
    }
}

/// The ranks that all-reduces are built for.
pub struct Team {
    peers: Peers,
    lanes: usize,
    /// All of a rank's all-reduces share this, so that only the first waits for a dead peer.
    lost: Vec<Tensor>,
}

impl Team {
    /// Takes each rank's device. `lanes` CTAs of every rank must fit on the hardware at once.
    pub fn new(devices: &[Device], lanes: usize) -> Result<Team> {
        if lanes == 0 {
            return Err(Error::Input("an all-reduce needs at least one lane".into()));
        }
        let lost = devices.iter().map(|device| Ok(device.zeros(Elem::I32, &[lanes])?)).collect::<Result<_>>()?;
        Ok(Team { peers: Peers::new(devices)?, lanes, lost })
    }

    /// Allocates, compiles and loads an all-reduce, and gives each rank's end of it. All ranks get the same binary.
    pub fn build(&self, jit: &Jit, reduction: Reduction) -> Result<Vec<AllReduce>> {
        let devices = self.peers.devices();
        let mut op = reduction.op(devices.len(), self.lanes)?;
        let mut shared = Vec::new();
        for name in SHARED {
            let Some(spec) = op.outputs().iter().find(|spec| spec.name == name) else { continue };
            let views = self.peers.zeros(spec.elem, &spec.shape[1..])?;
            op = op.with_storage(name, Storage::of(&views[0]))?;
            shared.push((name, views));
        }
        let ready = op.compile(jit, &reduction.choice(jit))?;
        let is_callers = |spec: &&TensorSpec| !SHARED.iter().chain(&KEPT).any(|name| spec.name == *name);
        let (built, specs) = (&ready.kernels()[0].built, Vec::from_iter(op.tensors().filter(is_callers).cloned()));
        let end = |(rank, device): (usize, &Device)| {
            let program = match built.compiled() {
                Some(compiled) => device.load(&compiled.binary, &compiled.plan)?,
                None => built.program()?,
            };
            let kept = KEPT.into_iter().zip([device.zeros(Elem::I32, &[self.lanes])?, self.lost[rank].clone()]);
            let own = shared.iter().map(|(name, views)| (*name, views[rank].clone())).chain(kept).collect();
            Ok(AllReduce { reduction, rank, program, specs: specs.clone(), own, lost: self.lost[rank].clone() })
        };
        devices.iter().enumerate().map(end).collect()
    }
}

/// One rank's end of an all-reduce. All ranks must launch theirs equally often, each time on the same number of rows.
pub struct AllReduce {
    pub reduction: Reduction,
    /// For each lane, 1 once a peer has failed to come in time, and else 0. The rank's results are then NaN for good.
    pub lost: Tensor,
    rank: usize,
    program: Program,
    specs: Vec<TensorSpec>,
    own: Vec<(&'static str, Tensor)>,
}

impl AllReduce {
    /// The tensors that a launch takes: `part` and its sum `total`, and those of the norm, named as `rms_norm` names them.
    pub fn tensors(&self, rows: usize) -> impl Iterator<Item = TensorSpec> {
        self.specs.iter().map(move |spec| match spec.shape[..] {
            [_, width] => TensorSpec::new(&spec.name, spec.elem, &[rows, width]),
            _ => spec.clone(),
        })
    }

    /// `patience` is how long the launch waits for a peer.
    pub fn bind(&self, tensors: &[(&str, &Tensor)], patience: Duration) -> Result<Launch> {
        let Reduction { most_rows, norm, .. } = self.reduction;
        let part = tensors.iter().find(|(name, _)| *name == "part").and_then(|(_, part)| part.shape().first());
        if let Some(rows) = part.filter(|&&rows| rows > most_rows) {
            return Err(Error::Input(format!("the all-reduce has room for {most_rows} rows, not {rows}")));
        }
        let (scale, eps) = norm.map_or((1.0, 0.0), |norm| (norm.scale, norm.eps));
        let patience = i32::try_from(patience.as_millis()).unwrap_or(i32::MAX);
        let scalars: [(_, Scalar); 4] = [
            ("rank", (self.rank as i32).into()),
            ("patience", patience.into()),
            ("scale", scale.into()),
            ("eps", eps.into()),
        ];
        let all: Vec<_> =
            self.own.iter().map(|(name, tensor)| (*name, tensor)).chain(tensors.iter().copied()).collect();
        Ok(self.program.bind(&all, &scalars)?)
    }
}
