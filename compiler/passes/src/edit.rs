//! What the passes share to read and change a kernel.

use cranelift_entity::SecondaryMap;
use rustc_hash::{FxHashMap, FxHashSet};
use tilewright_ir::{Builder, Few, Inst, Kernel, Op, Region, Tensor, Type, Value};

/// Values that stand for others from here on.
#[derive(Default)]
pub struct Renames(FxHashMap<Value, Value>);

impl Renames {
    pub fn add(&mut self, old: Value, new: Value) {
        self.0.insert(old, new);
    }

    pub fn add_all(&mut self, old: &[Value], new: &[Value]) {
        self.0.extend(old.iter().copied().zip(new.iter().copied()));
    }

    pub fn get(&self, value: Value) -> Value {
        self.0.get(&value).copied().unwrap_or(value)
    }

    pub fn apply<'v>(&self, values: impl IntoIterator<Item = &'v mut Value>) {
        for value in values {
            *value = self.get(*value);
        }
    }

    /// Renames every use in an instruction and in its regions.
    pub fn apply_within(&self, kernel: &mut Kernel, inst: Inst) {
        self.apply(kernel.insts[inst].op.operands_mut());
        for region in kernel.insts[inst].op.regions() {
            for inner in kernel.regions[region].insts.clone() {
                self.apply_within(kernel, inner);
            }
            self.apply(&mut kernel.regions[region].yields);
        }
    }
}

/// Builds a region again: `step` gets each of its instructions in turn, and appends what takes its place.
pub fn rebuild(kernel: &mut Kernel, region: Region, mut step: impl FnMut(&mut Builder, Inst)) {
    let insts = std::mem::take(&mut kernel.regions[region].insts);
    let mut builder = Builder::new(kernel, region);
    for inst in insts {
        builder.line = builder.kernel.insts[inst].line;
        step(&mut builder, inst);
    }
}

/// [`rebuild`] for a region and all inside it.
pub fn rebuild_all(kernel: &mut Kernel, region: Region, mut step: impl FnMut(&mut Builder, Inst)) {
    for region in kernel.nested_regions(region) {
        rebuild(kernel, region, &mut step);
    }
}

/// Appends an instruction that gives `value`, in the place of whatever gave it before.
pub fn define(b: &mut Builder, value: Value, op: Op) {
    let inst = b.kernel.new_inst(op, &[], b.line);
    b.kernel.set_results(inst, vec![value]);
    b.append(inst);
}

pub fn types(kernel: &Kernel, values: &[Value]) -> Vec<Type> {
    values.iter().map(|&value| kernel.ty(value).clone()).collect()
}

/// A deep copy of a region, with new values.
pub fn copy_region(kernel: &mut Kernel, region: Region, renames: &mut Renames) -> Region {
    let source = kernel.regions[region].clone();
    let copy = kernel.new_region(&types(kernel, &source.params));
    stand_in(kernel, &source.params, &kernel.regions[copy].params.clone(), renames);
    for inst in source.insts {
        let mut data = kernel.insts[inst].clone();
        renames.apply(data.op.operands_mut());
        for inner in data.op.regions_mut() {
            *inner = copy_region(kernel, *inner, renames);
        }
        let new = kernel.new_inst(data.op, &types(kernel, &data.results), data.line);
        stand_in(kernel, &data.results, &kernel.insts[new].results.clone(), renames);
        kernel.regions[copy].insts.push(new);
    }
    kernel.regions[copy].yields = source.yields.iter().map(|&value| renames.get(value)).collect();
    copy
}

fn stand_in(kernel: &mut Kernel, old: &[Value], new: &[Value], renames: &mut Renames) {
    renames.add_all(old, new);
    for (&old, &new) in old.iter().zip(new) {
        kernel.layout(old).cloned().into_iter().for_each(|layout| kernel.set_layout(new, layout));
    }
}

/// The uses of each value: an instruction, or `None` for a yield.
pub type Uses = SecondaryMap<Value, Few<Option<Inst>>>;

pub fn uses(kernel: &Kernel, region: Region) -> Uses {
    let mut uses = Uses::new();
    for region in kernel.nested_regions(region) {
        for &inst in &kernel.regions[region].insts {
            for value in kernel.insts[inst].op.operands() {
                uses[value].push(Some(inst));
            }
        }
        for &value in &kernel.regions[region].yields {
            uses[value].push(None);
        }
    }
    uses
}

/// An instruction's operation, and those in its regions.
pub fn ops_within(kernel: &Kernel, inst: Inst) -> impl Iterator<Item = &Op> {
    let op = &kernel.insts[inst].op;
    [op].into_iter().chain(op.regions().into_iter().flat_map(|region| kernel.ops(region)))
}

/// The tensors that the kernel writes, or that its peers may.
pub fn written_tensors(kernel: &Kernel) -> FxHashSet<Tensor> {
    kernel.changing_tensors().into_iter().collect()
}

/// A tile-level kernel's `Tiles`: the instruction, its counts and its body.
pub fn tiles(kernel: &Kernel) -> Option<(Inst, Vec<Value>, Region)> {
    kernel.regions[kernel.body].insts.iter().find_map(|&inst| match &kernel.insts[inst].op {
        Op::Tiles { counts, body } => Some((inst, counts.clone(), *body)),
        _ => None,
    })
}
