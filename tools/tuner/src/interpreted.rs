//! The reference for a user's own kernel: the tile interpreter, which shares nothing with the passes or the back ends.
//!
//! It runs the kernel with its default parameters. Where all the tiles would take too long, it runs a sample of them,
//! and only what those write is known.

use crate::check::Check;
use crate::compare::{check_updated, compare, elements, row_bytes, tolerance};
use rayon::prelude::*;
use std::collections::BTreeMap;
use tilewright_ir::BinaryOp::{Add, Div, Max, Min, Mul, Rem, Sub};
use tilewright_ir::{Builder, Elem, Kernel, Op as Inst, Trial, Type};
use tilewright_jit::{Error, Jit, KernelSpec, model};
use tilewright_ops::{HostTensor, HostTensors, Op};

/// The operations that the interpreter gets through in about a second.
const PATIENCE: f64 = 2e8;
/// A kernel that cannot be sampled is refused if its work exceeds `PATIENCE` by this factor.
const MOST_PATIENCE: f64 = 60.0;
const FEWEST_TILES: f64 = 4.0;
const UNDEFINED: &str = "has no one right result";
/// The sizes to try for a tile size that has no default. A small one divides more dimensions.
const TILE_SIZES: [u32; 3] = [32, 64, 128];

/// How much of a large kernel is worth interpreting.
#[derive(Clone, Copy, PartialEq)]
pub enum Effort {
    Full,
    /// For a size that is not timed, and is checked only for its edge tiles.
    Brief,
}

/// A file's kernels at the first value of each tuning parameter. They define the correct result.
pub struct Program {
    specs: Vec<KernelSpec>,
    params: BTreeMap<String, u32>,
    pub kernels: Vec<Kernel>,
}

impl Program {
    pub fn of(jit: &Jit, op: &Op) -> Result<Program, Error> {
        let specs = op.work(jit).kernels;
        with_defaults(&specs).map(|(params, kernels)| Program { specs, params, kernels })
    }
}

pub struct Interpreted {
    pub params: BTreeMap<String, u32>,
    /// What the outputs hold before a run.
    pub initial: HostTensors,
    pub sampled: bool,
    pub tolerance: f64,
    pub check: Option<Check>,
    /// The expected outputs, after applying the check if there is one.
    outputs: HostTensors,
}

impl Interpreted {
    /// `tensors` has the op's inputs, and its outputs as they are before a run.
    pub fn new(
        op: &Op,
        Program { specs, params, kernels }: &Program,
        tensors: &HostTensors,
        check: Option<Check>,
        effort: Effort,
    ) -> Result<Interpreted, Error> {
        let mut kernels = kernels.clone();
        let types = |kernel: &Kernel| {
            let values = kernel.insts.values().flat_map(|inst| &inst.results);
            values.map(|&value| kernel.ty(value).elem).collect::<Vec<_>>()
        };
        let tolerance = kernels.iter().flat_map(types).map(tolerance).fold(0.0, f64::max);
        let initial: HostTensors = op.outputs().iter().map(|it| (it.name.clone(), tensors[&it.name].clone())).collect();

        let sizes = specs.iter().map(|spec| model::workload(spec, params)).collect::<Result<Vec<_>, _>>()?;
        let operations: f64 = sizes.iter().map(|(tiles, each)| tiles * each).sum();
        // Tiles cannot be sampled if a later kernel or a check reads what all of them wrote, or if an atomic sum needs
        // all its terms.
        let is_atomic = |op: &Inst| matches!(op, Inst::Atomic(..));
        let separable = check.is_none() && matches!(&kernels[..], [only] if !only.ops(only.body).any(is_atomic));
        let patience = if effort == Effort::Full { PATIENCE } else { PATIENCE / 8.0 };
        let affordable = (patience / sizes[0].1).max(FEWEST_TILES);
        let sampled = separable && sizes[0].0 > affordable;
        if sampled {
            sample_tiles(&mut kernels[0], affordable as i32);
        } else if !separable && effort == Effort::Full && operations > PATIENCE * MOST_PATIENCE {
            return Err(Error::Input(format!(
                "cannot check `{}`: a file with atomics, several kernels or a --check is interpreted whole, and at \
                 this size that would take minutes; tune it at a smaller one",
                op.name()
            )));
        }
        let mut outputs = initial.clone();
        kernels.iter().try_for_each(|kernel| run(op, kernel, tensors, &mut outputs, !sampled))?;
        if let Some(check) = &check {
            outputs = check.apply(&outputs)?;
        }
        Ok(Interpreted { params: params.clone(), initial, sampled, tolerance, check, outputs })
    }

    /// The lowest fraction, over the outputs, of finite numbers among the elements that were written.
    pub fn finite_share(&self) -> f64 {
        let share = |(name, tensor): (&String, &HostTensor)| {
            let before = self.initial.get(name).map_or(&[][..], |it| &it.bytes);
            let count = |(number, row): (usize, &[u8])| {
                let before = before.get(number * row.len()..(number + 1) * row.len()).unwrap_or_default();
                let (row, mut before) = (if row == before { &[] } else { row }, elements(tensor.elem, before));
                let written = elements(tensor.elem, row).filter(|&element| before.next() != Some(element));
                written.fold((0, 0), |(finite, all), it| (finite + u64::from(it.to_f32().is_finite()), all + 1u64))
            };
            let rows = tensor.bytes.par_chunks(row_bytes(tensor)).enumerate();
            let (finite, all) = rows.map(count).reduce(|| (0, 0), |a, b| (a.0 + b.0, a.1 + b.1));
            if all == 0 { 1.0 } else { finite as f64 / all as f64 }
        };
        self.outputs.iter().map(share).fold(1.0, f64::min)
    }

    /// How many outputs it changed.
    pub fn changed(&self) -> usize {
        self.outputs.iter().filter(|&(name, tensor)| self.initial.get(name) != Some(tensor)).count()
    }

    pub fn changed_all(&self) -> bool {
        self.changed() == self.outputs.len()
    }

    /// The worst error as a share of the tolerance, or what is wrong.
    pub fn judge(&self, outputs: &HostTensors) -> Result<f64, String> {
        self.outputs.iter().try_fold(0.0, |worst, (name, want)| {
            let (got, before) = (&outputs[name], self.initial.get(name));
            let error = compare(name, got, want, before.filter(|_| self.sampled), self.tolerance)?;
            before.map_or(Ok(()), |before| check_updated(name, got, want, before))?;
            Ok(f64::max(worst, error / self.tolerance))
        })
    }
}

fn with_defaults(specs: &[KernelSpec]) -> Result<(BTreeMap<String, u32>, Vec<Kernel>), Error> {
    let attempt = |size: u32| {
        let default = |(name, values): (String, Vec<u32>)| (name, values.first().copied().unwrap_or(size));
        let params = specs.iter().flat_map(KernelSpec::params).map(default).collect();
        let kernels: Result<_, Error> = specs.iter().map(|spec| spec.specialize(&params)).collect();
        kernels.map(|kernels| (params, kernels))
    };
    TILE_SIZES[1..].iter().fold(attempt(TILE_SIZES[0]), |found, &size| found.or_else(|_| attempt(size)))
}

fn run(op: &Op, kernel: &Kernel, inputs: &HostTensors, outputs: &mut HostTensors, races: bool) -> Result<(), Error> {
    op.interpret(kernel, inputs, outputs, &Trial { races, ..Trial::default() })?
        .map_err(|fault| Error::Input(format!("`{}` {UNDEFINED}: {fault}", op.name())))
}

/// Whether the reference itself had a data race or exceeded a limit.
pub fn is_undefined(error: &Error) -> bool {
    error.to_string().contains(UNDEFINED)
}

/// Makes the kernel run at most `samples` of its tiles: the last one, and one from each equal interval of the others.
fn sample_tiles(kernel: &mut Kernel, samples: i32) {
    let Some(tiles) = kernel.regions[kernel.body].insts.pop() else { return };
    let Inst::Tiles { counts, body } = kernel.insts[tiles].op.clone() else {
        unreachable!("a kernel ends in its tiles")
    };
    let top = kernel.body;
    let mut b = Builder::new(kernel, top);
    let counts: Vec<_> = counts.into_iter().map(|count| b.binary_const(Max, count, 0)).collect();
    let total = counts[1..].iter().fold(counts[0], |product, &count| b.binary(Mul, product, count));
    let count = b.binary_const(Min, total, samples);
    let (stretch, last) = (b.binary(Div, total, count), b.binary_const(Sub, total, 1));
    let indices = b.kernel.regions[body].params.clone();
    let sampled = b.nest(&[Type::scalar(Elem::I32)], |b, params| {
        // The offset within an interval varies, so that the tiles do not all lie in one column.
        let (start, offset) = (b.binary(Mul, params[0], stretch), b.binary_const(Mul, params[0], 37));
        let offset = b.binary(Rem, offset, stretch);
        let back = b.binary(Add, start, offset);
        let mut rest = b.binary(Sub, last, back);
        for (&index, &count) in indices.iter().zip(&counts).rev() {
            let remainder = b.kernel.new_inst(Inst::Binary(Rem, rest, count), &[], b.line);
            b.kernel.set_results(remainder, vec![index]);
            b.append(remainder);
            rest = b.binary(Div, rest, count);
        }
        b.kernel.regions[body].insts.clone().into_iter().for_each(|inst| b.append(inst));
        vec![]
    });
    b.effect(Inst::Tiles { counts: vec![count], body: sampled });
}
