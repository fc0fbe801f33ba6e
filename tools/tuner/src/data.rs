//! The test data for a user's file. It must not hide a bug: doubling zeros changes nothing, nor does transposing a
//! constant tensor, and any two NaNs compare equal here.

use crate::check::Check;
use crate::interpreted::{Effort, Interpreted, Program};
use crate::roles::Roles;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use tilewright_ir::Elem;
use tilewright_jit::{Error, Jit, Source};
use tilewright_ops::{HostTensor, HostTensors, Op, TensorSpec};
use tilewright_reference::{Random, drawn};

/// NaN in every float type, and -1 as an integer.
pub const POISON: u8 = 0xff;

pub struct FileData {
    /// All inputs, and each output as it is before a run.
    pub tensors: HostTensors,
    pub reference: Interpreted,
}

#[derive(Clone, Copy, PartialEq)]
enum Spread {
    /// Normal floats, and any bytes.
    Wide,
    /// Floats between 0.25 and 0.75, and bytes that are near 1 as E8M0: for logarithms, roots and exponents.
    Tame,
    /// Floats of many magnitudes, with some infinities and NaNs: for kernels that only clamp or sanitise their data.
    Wild,
}

impl FileData {
    /// Uses random data for tensors that are not `given`, and for given data tensors that are constant.
    pub fn new(
        jit: &Jit,
        op: &Op,
        (given, seed): (&HostTensors, u64),
        check: Option<&Source>,
        effort: Effort,
    ) -> Result<FileData, Error> {
        let program = Program::of(jit, op)?;
        let roles = Roles::of(&program.kernels);
        let is_missing = |spec: &&TensorSpec| holds_indices(&roles, spec) && !given.contains_key(&spec.name);
        if let Some(TensorSpec { name, .. }) = op.inputs().iter().find(is_missing) {
            let advice = "and random ones would mean nothing: give the op's tensors with --input";
            return Err(Error::Input(format!("`{name}` holds integers that are not packed codes, {advice}")));
        }
        let attempt = |spread: Spread| {
            let tensors = tensors(op, &roles, (given, seed), spread);
            let check = check.map(|source| Check::new(jit, source, op, &tensors)).transpose()?;
            let reference = Interpreted::new(op, &program, &tensors, check, effort)?;
            Ok::<_, Error>(FileData { tensors, reference })
        };
        let wide = attempt(Spread::Wide)?;
        Ok(match wide.reference.finite_share() {
            1.0 if wide.reference.changed_all() => wide,
            1.0 => {
                let is_better = |wild: &FileData| {
                    wild.reference.changed() > wide.reference.changed() && wild.reference.finite_share() > 0.5
                };
                Some(attempt(Spread::Wild)?).filter(is_better).unwrap_or(wide)
            }
            share => Some(attempt(Spread::Tame)?).filter(|tame| tame.reference.finite_share() > share).unwrap_or(wide),
        })
    }

    /// Refuses data on which any result would pass.
    pub fn telling(self, op: &Op) -> Result<FileData, Error> {
        let (name, advice) = (op.name(), "on this data, so a wrong result would pass: give other tensors with --input");
        match (self.reference.changed(), self.reference.finite_share()) {
            (0, _) if !self.reference.sampled => Err(Error::Input(format!("`{name}` changes nothing {advice}"))),
            (_, 0.0) => Err(Error::Input(format!("an output of `{name}` has no finite number {advice}"))),
            _ => Ok(self),
        }
    }
}

fn holds_indices(roles: &Roles, spec: &TensorSpec) -> bool {
    spec.elem.is_index() && roles.holds_indices(&spec.name)
}

/// The names of an op's index tensors, whose values cannot be altered. For a library op, that is every `i32` or `i64` input.
pub fn index_tensors<'o>(jit: &Jit, op: &'o Op) -> Result<Vec<&'o str>, Error> {
    let roles = op.source().map(|_| Program::of(jit, op)).transpose()?.map(|program| Roles::of(&program.kernels));
    let is_index = |spec: &&TensorSpec| roles.as_ref().map_or(spec.elem.is_index(), |it| holds_indices(it, spec));
    Ok(op.inputs().iter().filter(is_index).map(|spec| spec.name.as_str()).collect())
}

fn tensors(op: &Op, roles: &Roles, (given, seed): (&HostTensors, u64), spread: Spread) -> HostTensors {
    let mut random = Random::seed_from_u64(seed);
    let each = op.inputs().iter().chain(op.outputs()).map(|spec| {
        let filled = |byte| HostTensor { elem: spec.elem, shape: spec.shape.clone(), bytes: vec![byte; spec.bytes()] };
        let is_output = op.outputs().contains(spec);
        let is_loaded = roles.loaded.contains(&spec.name);
        let is_data = !roles.steering.contains(&spec.name) && (is_output || !holds_indices(roles, spec));
        let tensor = match given.get(&spec.name) {
            Some(given) if !(is_loaded && (spec.elem.is_float() || is_data) && is_uniform(given)) => given.clone(),
            _ if is_output && !roles.read.contains(&spec.name) => filled(POISON),
            // An accumulator or a counter starts at zero, as it does in a normal call.
            _ if is_output && (!is_loaded || (!spec.elem.is_float() && roles.steering.contains(&spec.name))) => {
                filled(0)
            }
            _ => random_tensor(spec, roles, spread, &mut random),
        };
        (spec.name.clone(), tensor)
    });
    each.collect()
}

fn is_uniform(tensor: &HostTensor) -> bool {
    let size = tensor.elem.bytes() as usize;
    tensor.bytes.len() > size && tensor.bytes[size..] == tensor.bytes[..tensor.bytes.len() - size]
}

fn random_tensor(spec: &TensorSpec, roles: &Roles, spread: Spread, random: &mut Random) -> HostTensor {
    let between = |least: i32, most: i32, random: &mut Random| random.random_range(least..=most) as f32;
    match spec.elem {
        Elem::I32 | Elem::I64 if roles.holds_indices(&spec.name) => drawn(spec, random, |it| between(1, 99, it)),
        Elem::Bool => drawn(spec, random, |it| between(0, 1, it)),
        Elem::I8 | Elem::I32 | Elem::I64 => {
            let mut bytes = vec![0; spec.bytes()];
            random.fill(&mut bytes[..]);
            HostTensor { elem: spec.elem, shape: spec.shape.clone(), bytes }
        }
        Elem::U8 if roles.exponents.contains(&spec.name) => drawn(spec, random, |it| between(125, 129, it)),
        Elem::U8 if spread == Spread::Tame => drawn(spec, random, |it| between(120, 134, it)),
        // A byte may be a flag or a small index too, so many are small.
        Elem::U8 => drawn(spec, random, |it| between(0, if it.random() { 3 } else { 255 }, it)),
        _ if spread == Spread::Tame => drawn(spec, random, |it| it.random_range(0.25..0.75)),
        _ if spread == Spread::Wild => drawn(spec, random, |it| match it.random_range(0..64) {
            special @ 0..3 => [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][special],
            _ => it.sample::<f32, _>(StandardNormal) * 10f32.powi(it.random_range(-6..=6)),
        }),
        _ => drawn(spec, random, |it| it.sample(StandardNormal)),
    }
}

/// Resizes the given tensors to an op's shapes, by truncating or repeating along each axis.
pub fn resized(given: &HostTensors, op: &Op) -> HostTensors {
    fn append(from: &[u8], old: &[usize], new: &[usize], size: usize, to: &mut Vec<u8>) {
        match (old, new) {
            _ if old == new => to.extend(from),
            ([rows, old @ ..], [wanted, new @ ..]) if !from.is_empty() => {
                from.chunks(from.len() / rows).cycle().take(*wanted).for_each(|row| append(row, old, new, size, to));
            }
            _ => to.resize(to.len() + size * new.iter().product::<usize>(), 0),
        }
    }
    let each = op.inputs().iter().chain(op.outputs()).filter_map(|spec| {
        let (old, mut bytes) = (given.get(&spec.name)?, Vec::with_capacity(spec.bytes()));
        append(&old.bytes, &old.shape, &spec.shape, spec.elem.bytes() as usize, &mut bytes);
        Some((spec.name.clone(), HostTensor { elem: old.elem, shape: spec.shape.clone(), bytes }))
    });
    each.collect()
}
