//! The verifier: every rule of the IR that can be checked without running the kernel. This file has the structural
//! rules. A kernel that verifies cannot make the interpreter or a back end index out of range.

mod layouts;
mod shared;
mod types;

use crate::fault::{Checked, require};
use crate::print::Printer;
use crate::{Def, Dim, Elem, Fault, Inst, Kernel, MAX_DIM, MAX_TILE_ELEMENTS, Op, Region, Value};
use cranelift_entity::EntitySet;

/// Checks a kernel of either level, and reports the first rule that it breaks.
pub fn verify(kernel: &Kernel) -> Result<(), Fault> {
    let whole = |checked: Checked| checked.map_err(|reason| Fault::new(kernel, &reason));
    whole(parameters(kernel))?;
    whole(shared::declarations(kernel))?;
    whole(outline(kernel))?;
    Walk::new(kernel, true).region(kernel.body, None)?;
    if kernel.is_scheduled() { shared::ownership(kernel) } else { prologue(kernel) }
}

/// Checks a partly lowered kernel. It may mix instructions of both levels, and its tiles need no layouts.
pub fn verify_between_passes(kernel: &Kernel) -> Result<(), Fault> {
    let whole = parameters(kernel).and_then(|()| shared::declarations(kernel));
    whole.map_err(|reason| Fault::new(kernel, &reason))?;
    Walk::new(kernel, false).region(kernel.body, None)
}

fn parameters(kernel: &Kernel) -> Checked {
    for arg in kernel.args.values() {
        let allowed = arg.elem == Elem::I32 || (matches!(arg.elem, Elem::F32 | Elem::I64) && !arg.is_dim);
        require!(allowed, "the argument `{}` cannot be {}", arg.name, arg.elem);
    }
    for tensor in kernel.tensors.values() {
        require!(tensor.elem != Elem::Bool, "the tensor `{}` cannot hold bool", tensor.name);
        let valid = |dim: &Dim| match *dim {
            Dim::Static(size) => size <= MAX_DIM,
            Dim::Dynamic(arg) => kernel.args.get(arg).is_some_and(|arg| arg.is_dim),
        };
        let pitches = tensor.strides.as_ref().map(|strides| &strides.pitches);
        require!(pitches.is_none_or(|it| it.len() + 1 == tensor.dims.len()), "`{}` has the wrong strides", tensor.name);
        require!(
            tensor.dims.iter().chain(pitches.into_iter().flatten()).all(valid),
            "an axis of `{}` is past {MAX_DIM}, or no dimension",
            tensor.name
        );
    }
    Ok(())
}

/// The shape of the kernel's own body.
fn outline(kernel: &Kernel) -> Checked {
    let body = &kernel.regions[kernel.body];
    require!(body.params.is_empty() && body.yields.is_empty(), "its body has parameters or yields");
    if kernel.is_scheduled() {
        require!(body.insts.len() == 1, "a scheduled kernel's body must be its partitions alone");
        require!(kernel.cluster > 0, "a cluster needs a block");
    } else {
        let last = body.insts.last().map(|&inst| &kernel.insts[inst].op);
        require!(matches!(last, Some(Op::Tiles { .. })), "a tile-level kernel must end in `tiles`");
        let plain = kernel.buffers.is_empty() && kernel.pipelines.is_empty() && kernel.cluster == 1;
        require!(plain, "a tile-level kernel has no buffers, pipelines or clusters");
    }
    Ok(())
}

/// Every block or thread runs the code before `Tiles`, at any time, so that code must not access a tensor that the
/// kernel writes.
fn prologue(kernel: &Kernel) -> Result<(), Fault> {
    let written = kernel.changing_tensors();
    let before = kernel.walk(kernel.body).into_iter();
    let mut before = before.take_while(|&inst| !matches!(kernel.insts[inst].op, Op::Tiles { .. }));
    match before.find(|&inst| kernel.insts[inst].op.view().is_some_and(|view| written.contains(&view.tensor))) {
        Some(inst) => Err(Fault::at(kernel, inst, "a tensor that the kernel writes is touched before `tiles`")),
        None => Ok(()),
    }
}

struct Walk<'k> {
    kernel: &'k Kernel,
    /// Whether the kernel is wholly at one level.
    has_level: bool,
    visible: EntitySet<Value>,
    placed: EntitySet<Inst>,
    owned: EntitySet<Region>,
}

impl<'k> Walk<'k> {
    fn new(kernel: &'k Kernel, has_level: bool) -> Walk<'k> {
        Walk { kernel, has_level, visible: EntitySet::new(), placed: EntitySet::new(), owned: EntitySet::new() }
    }

    /// `warps` is the warp count of the enclosing partition. The caller takes the region's values out of scope.
    fn region(&mut self, region: Region, warps: Option<u32>) -> Result<(), Fault> {
        self.kernel.regions[region].insts.iter().try_for_each(|&inst| self.inst(inst, warps))?;
        shared::turns(self.kernel, region)
    }

    fn inst(&mut self, inst: Inst, warps: Option<u32>) -> Result<(), Fault> {
        let kernel = self.kernel;
        let data = &kernel.insts[inst];
        let here = |checked: Checked| checked.map_err(|reason| Fault::at(kernel, inst, &reason));
        here(self.place(inst, warps.is_some()))?;
        here(self.uses(&data.op.operands()))?;
        for (i, region) in data.op.regions().into_iter().enumerate() {
            let warps = if let (Op::Partitions(partitions), true) = (&data.op, self.has_level) {
                Some(partitions[i].warps)
            } else {
                warps
            };
            let inner = &kernel.regions[region];
            if self.owned.contains(region) {
                return here(Err("its region belongs to another instruction too".into()));
            }
            self.owned.insert(region);
            here(self.define(&inner.params, |i| Def::Param(region, i), warps))?;
            self.region(region, warps)?;
            here(self.uses(&inner.yields))?;
            for &value in inner.params.iter().chain(inner.insts.iter().flat_map(|&inst| &kernel.insts[inst].results)) {
                self.visible.remove(value);
            }
        }
        here(self.define(&data.results, |i| Def::Result(inst, i), warps))?;
        here(types::check(kernel, data))?;
        if warps.is_some() { here(layouts::agree(kernel, data)) } else { Ok(()) }
    }

    /// Whether the instruction may stand where it does.
    fn place(&mut self, inst: Inst, in_partition: bool) -> Checked {
        require!(!self.placed.contains(inst), "the instruction is in the kernel twice");
        self.placed.insert(inst);
        let ends_body = self.kernel.regions[self.kernel.body].insts.last() == Some(&inst);
        match self.kernel.insts[inst].op {
            _ if !self.has_level => {}
            Op::Tiles { .. } | Op::Partitions(_) => require!(ends_body, "only a kernel's last instruction may be this"),
            Op::BlockId
            | Op::BlockCount
            | Op::Convert(_)
            | Op::Barrier
            | Op::TakeTurn
            | Op::PassTurn
            | Op::Stagger
            | Op::Unstagger
            | Op::Interleave
            | Op::SharedStore { .. }
            | Op::TmaStore { .. } => {
                require!(in_partition, "this belongs to the scheduled level");
            }
            Op::AwaitPrevious | Op::LaunchDependents | Op::Prefetch { .. } | Op::Claim { .. } => {
                require!(in_partition, "the tile level knows nothing of launches")
            }
            Op::AreSettled(_)
            | Op::AwaitWriters(_)
            | Op::Reserve(_)
            | Op::StopsReserving { .. }
            | Op::WasReserved(_) => {
                require!(in_partition, "the tile level knows nothing of launches")
            }
            Op::Acquire(_) | Op::Copy { .. } | Op::Commit(_) | Op::Wait(_) | Op::Release(_) | Op::SharedLoad(_) => {
                require!(in_partition, "pipelines belong to the scheduled level");
            }
            Op::PipelineBarrier { .. } | Op::Peek(_) | Op::LoadBand { .. } | Op::LoadOperand { .. } => {
                require!(in_partition, "pipelines belong to the scheduled level")
            }
            ref op if op.view().is_some_and(|view| view.only_if.is_some()) => {
                require!(in_partition, "only the scheduled level puts conditions on views")
            }
            Op::Mma { scales, plan, .. } if scales.is_some() || plan.is_paired => {
                return Err("this product needs tensor memory".into());
            }
            Op::Mma { .. }
            | Op::Tmem(_)
            | Op::MmaWait { .. }
            | Op::ScaledMma { .. }
            | Op::StripMma { .. }
            | Op::AddStrip { .. }
            | Op::BlockScaledMma { .. }
            | Op::WorkspaceSum { .. }
            | Op::ClusterSum(_) => {
                require!(in_partition, "the tile level has `dot` instead")
            }
            _ => {}
        }
        Ok(())
    }

    fn uses(&self, values: &[Value]) -> Checked {
        match values.iter().find(|&&value| !self.visible.contains(value)) {
            Some(&value) => Err(format!("{} is used where it is not defined", Printer::new(self.kernel).name(value))),
            None => Ok(()),
        }
    }

    fn define(&mut self, values: &[Value], def: impl Fn(usize) -> Def, warps: Option<u32>) -> Checked {
        for (i, &value) in values.iter().enumerate() {
            let ty = self.kernel.ty(value);
            require!(self.kernel.def(value) == def(i), "{value} is on record as defined elsewhere");
            require!((1..=MAX_TILE_ELEMENTS).contains(&ty.elements()), "a tile of {ty} is empty or too large");
            if let Some(warps) = warps {
                layouts::fits(ty, self.kernel.layout(value), warps)?;
            }
            self.visible.insert(value);
        }
        Ok(())
    }
}
