//! What an op asks to have compiled.

use crate::error::Result;
use crate::store::Key;
use crate::{Error, Hints, Source};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use tilewright_dsl::Bindings;
use tilewright_ir::{Kernel, Line, Op};
use tilewright_passes::{Refusal, Remark, Schedule, fuse_kernels, simplified};

/// One kernel, with everything that is compiled into it except its schedule.
#[derive(Clone, Debug)]
pub struct KernelSpec {
    pub source: Source,
    pub name: String,
    pub bindings: Bindings,
    pub hints: Hints,
    /// Field values that every schedule must have, because the op guarantees bitwise results that depend on them.
    pub pinned: Vec<(String, u32)>,
    /// The later kernels that are fused into it.
    pub followers: Vec<Follower>,
}

/// A kernel that runs as the end of each tile of another.
#[derive(Clone, Debug)]
pub struct Follower {
    pub kernel: KernelSpec,
    pub params: BTreeMap<String, u32>,
    /// Each of its tensors that the kernels before it have too, and their name for it.
    pub same: Vec<(String, String)>,
}

/// An op and its static shape, as a table names them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct OpKey {
    /// A library op's name, or a file's name, `@` and the start of its hash.
    pub op: String,
    pub shape: BTreeMap<String, String>,
}

/// The kernels of one op, for one bucket of token counts.
#[derive(Clone, Debug)]
pub struct Work {
    pub key: OpKey,
    /// The bucket.
    pub tokens: u32,
    pub kernels: Vec<KernelSpec>,
    /// The tuning parameters that must be equal in all the kernels that have them.
    pub shared: Vec<String>,
}

impl KernelSpec {
    /// The tuning parameters, each with the candidates that the source declares. A tile size may have none.
    pub fn params(&self) -> Vec<(String, Vec<u32>)> {
        let tuning = self.source.module().signature(&self.name).into_iter().flat_map(|signature| &signature.tuning);
        tuning.map(|param| (param.name.clone(), param.candidates.clone())).collect()
    }

    pub fn specialize(&self, params: &BTreeMap<String, u32>) -> Result<Kernel> {
        let mut kernel = self.source.module().specialize(&self.name, &self.bindings, params)?;
        kernel.file = self.source.path.as_deref().map(str::to_owned);
        for arg in kernel.args.values_mut() {
            arg.multiple = self.bindings.multiples.get(&arg.name).copied().unwrap_or(1);
        }
        for (place, Follower { kernel: next, params, same }) in (1..).zip(&self.followers) {
            let next = simplified(next.specialize(params)?);
            let fused = fuse_kernels(&simplified(kernel), &next, same, &Follower::prefix(place));
            kernel = fused.map_err(|refusal| Error::Refused(refusal.reason))?;
        }
        Ok(kernel)
    }

    /// Formats a refusal for the user, with its source line.
    pub fn refused(&self, schedule: &Schedule, refusal: &Refusal) -> Error {
        let reason = format!("kernel `{}` cannot run with the schedule {schedule}: {}", self.name, refusal.reason);
        Error::Refused(self.source.module().explain(refusal.line, &reason).to_string())
    }

    /// Formats a remark for the user, with its source line.
    pub fn remarked(&self, Remark { line, reason, .. }: &Remark) -> String {
        let line = (*line > 0).then_some(Line(*line));
        self.source.module().explain(line, &format!("kernel `{}`: {reason}", self.name)).to_string()
    }

    pub(crate) fn check_pins(&self, schedule: &Schedule) -> Result<()> {
        let Some((name, value)) = self.pinned.iter().find(|(name, value)| schedule.get(name) != Some(*value)) else {
            return Ok(());
        };
        Err(self.refused(schedule, &Refusal::new(format!("the op's settings need `{name}` to be {value}"))))
    }

    /// A schedule that has exactly this kernel's parameters, spelled as the source spells them.
    pub(crate) fn canonical(&self, schedule: &Schedule) -> Result<Schedule> {
        // A parameter that is left out has its first candidate, if it declares any.
        let params =
            self.params().into_iter().map(|(name, values)| (name, values.first().copied().unwrap_or(0))).collect();
        let mut canonical = Schedule { params, ..schedule.clone() };
        let refused = |refusal| self.refused(schedule, &refusal);
        if let Some(missing) =
            canonical.params.iter().find(|&(name, &value)| value == 0 && schedule.get(name).is_none()).map(|it| it.0)
        {
            return Err(refused(Refusal::new(format!("it has no value for `{missing}`"))));
        }
        schedule.params.iter().try_for_each(|(name, &value)| canonical.set(name, value)).map_err(refused)?;
        Ok(canonical)
    }

    /// Whether it has a dot. If it cannot be specialised with trial parameters, it counts as having one if a tile size
    /// is left to the target.
    pub fn is_matrix(&self) -> bool {
        let params = self.params();
        let probe = params.iter().map(|(name, values)| (name.clone(), values.first().copied().unwrap_or(64)));
        match self.specialize(&probe.collect()) {
            Ok(kernel) => kernel.ops(kernel.body).any(|op| matches!(op, Op::Dot { .. })),
            Err(_) => params.iter().any(|(_, values)| values.is_empty()),
        }
    }

    /// Everything that determines its IR, apart from the tuning parameters and the compiler.
    pub fn identity(&self) -> String {
        let followers =
            self.followers.iter().map(|it| format!(" then {} {:?} {:?}", it.kernel.identity(), it.params, it.same));
        format!("{} {} {:?}{}", self.source.hash(), self.name, self.bindings, followers.collect::<String>())
    }
}

impl Follower {
    /// What a fused kernel puts before the names of the tensors and arguments of its kernel at that place.
    pub fn prefix(place: usize) -> String {
        if place == 0 { String::new() } else { format!("{place}.") }
    }
}

impl Work {
    /// A short hash of its kernels' source files.
    pub fn source_hash(&self) -> String {
        let hashes: BTreeSet<_> = self.kernels.iter().map(|kernel| kernel.source.hash()).collect();
        Key::of(&Vec::from_iter(hashes)).to_string()[..16].to_owned()
    }

    /// Checks that there is a schedule for each kernel, with its pinned fields, and that they agree on the shared
    /// parameters.
    pub(crate) fn check(&self, schedules: &[Schedule]) -> Result<()> {
        let (op, kernels) = (&self.key.op, self.kernels.len());
        if schedules.len() != kernels {
            return Err(Error::Input(format!("`{op}` has {kernels} kernels, not {}", schedules.len())));
        }
        self.kernels.iter().zip(schedules).try_for_each(|(kernel, schedule)| kernel.check_pins(schedule))?;
        for name in &self.shared {
            let values: BTreeSet<_> = schedules.iter().filter_map(|schedule| schedule.params.get(name)).collect();
            if values.len() > 1 {
                return Err(Error::Refused(format!("the kernels of `{op}` must share one `{name}`, not {values:?}")));
            }
        }
        Ok(())
    }
}

impl OpKey {
    /// In the shape of a file that replaces a library op, the entry that holds that op's key. It keeps apart the uses
    /// whose settings the file cannot see. No name in a file can be spelt like it.
    pub const IN_PLACE_OF: &str = "in-place-of";

    pub fn is_file(&self) -> bool {
        self.op.contains('@')
    }
}

/// As in `gemm format=bf16 k=64 n=32`.
impl fmt::Display for OpKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.op)?;
        self.shape.iter().try_for_each(|(name, value)| write!(f, " {name}={value}"))
    }
}
