//! Chooses the loads that pass through rings, and a buffer and a copy engine for each.
//!
//! A load can be staged when another role can work out its address: neither that nor the loops around it depend on a
//! dot or on what the kernel writes. It is staged if matrix instructions can read it where it lands, or if a dot of
//! the same region needs it in registers (a scale, or a code to decode), where waiting for it would stall them.
//!
//! In a skewed loop, what passes through registers can be converted or transposed on its way. That is done once for the
//! block, and not by each warp that reads it.

use crate::analysis::dependence::Dependents;
use crate::context::Context;
use crate::edit::{Uses, uses, written_tensors};
use crate::lower::stage_loads::scaled_use;
use crate::plan::copies::{buffer, buffer_for_threads, engine_for, swizzle_for};
use crate::plan::tiling::dot_tiling;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;
use tilewright_ir::{Buffer, Engine, Facts, Inst, Kernel, Op, Region, Value};

#[derive(Clone, Copy)]
pub struct Staged {
    pub buffer: Buffer,
    pub engine: Engine,
    /// Whether threads read it into registers.
    pub fetched: bool,
    /// The tile that the buffer holds: what is loaded, or a conversion of it.
    pub tile: Value,
    /// Whether it holds that transposed.
    pub turned: bool,
}

pub fn choose_loads(kernel: &mut Kernel, cx: Context) -> BTreeMap<Inst, Staged> {
    let (facts, uses, written) = (Facts::of(kernel), uses(kernel, kernel.body), written_tensors(kernel));
    let insts = kernel.walk(kernel.body);
    let touches_written = |op: &Op| op.view().is_some_and(|view| written.contains(&view.tensor));
    let sources = insts.iter().map(|&inst| &kernel.insts[inst]);
    let sources = sources.filter(|data| matches!(data.op, Op::Dot { .. }) || touches_written(&data.op));
    let computed = Dependents::of(kernel, sources.flat_map(|data| data.results.clone()));
    let regions = kernel.nested_regions(kernel.body).into_iter();
    let for_dots: FxHashSet<Value> = regions.flat_map(|region| needed_by_dots(kernel, &uses, region)).collect();
    let mut staged = BTreeMap::new();
    for &inst in &insts {
        let data = &kernel.insts[inst];
        let Op::Load(view) = &data.op else { continue };
        let (value, ty) = (data.results[0], kernel.ty(data.results[0]));
        if ty.shape.len() > 2 || touches_written(&data.op) || computed.reach(kernel, inst) {
            continue;
        }
        let gives_addresses = || {
            let dependents = Dependents::of(kernel, [value]);
            insts.iter().any(|&other| matches!(kernel.insts[other].op, Op::Load(_)) && dependents.reach(kernel, other))
        };
        let converted = match uses[value][..] {
            [Some(user)]
                if matches!(kernel.insts[user].op, Op::Cast(_) | Op::Halve(_)) && !cx.gpu.specializes_warps =>
            {
                kernel.insts[user].results[0]
            }
            _ => value,
        };
        let for_instructions = |turned: bool| {
            let swizzle = swizzle_for_dots(kernel, cx, &uses, converted, turned, false)?;
            let [rows, columns] = [turned, !turned].map(|axis| ty.shape[usize::from(axis)]);
            Some(buffer(kernel.ty(converted).elem, rows, columns, swizzle))
        };
        let (data, tile, turned, fetched) = match for_instructions(false) {
            Some(data) => (data, converted, false, false),
            None if let Some(data) = for_instructions(true).filter(|_| !cx.gpu.specializes_warps) => {
                (data, converted, true, false)
            }
            None if for_dots.contains(&value) && !gives_addresses() => (buffer_for_threads(ty), value, false, true),
            None => continue,
        };
        let is_changed = turned || tile != value;
        let engine = if is_changed { Engine::Threads } else { engine_for(kernel, &facts, cx.gpu, view, &data) };
        staged.insert(inst, Staged { buffer: kernel.buffers.push(data), engine, fetched, tile, turned });
    }
    staged
}

/// The values of a region from which the operands and scales of its own dots are computed.
fn needed_by_dots(kernel: &Kernel, uses: &Uses, region: Region) -> Vec<Value> {
    let mut needed = FxHashSet::default();
    for &inst in &kernel.regions[region].insts {
        if let Op::Dot { a, b, .. } = kernel.insts[inst].op {
            needed.extend([a, b].into_iter().chain(scaled_use(kernel, uses, region, inst).map(|scaled| scaled.scale)));
        }
    }
    let mut own = Vec::new();
    for data in kernel.regions[region].insts.iter().rev().map(|&inst| &kernel.insts[inst]) {
        if let [result] = data.results[..]
            && needed.contains(&result)
        {
            own.push(result);
            let passes_on = data.op.view().is_none() && !matches!(data.op, Op::Dot { .. });
            needed.extend(data.op.operands().into_iter().filter(|_| passes_on));
        }
    }
    own
}

/// The widest swizzle that suits every use of a loaded tile, if all are dots that can read it from shared memory.
/// `turned` says that the buffer holds its transpose, and `flipped` that `value` is its transpose.
fn swizzle_for_dots(
    kernel: &Kernel,
    cx: Context,
    uses: &Uses,
    value: Value,
    turned: bool,
    flipped: bool,
) -> Option<u32> {
    let for_use = |user: &Option<Inst>| match kernel.insts[(*user)?].op {
        Op::Transpose { .. } if !flipped => {
            swizzle_for_dots(kernel, cx, uses, kernel.insts[(*user)?].results[0], turned, true)
        }
        Op::Dot { a, b, acc } if acc != value => {
            let tiling = dot_tiling(kernel, cx, [a, b], acc).ok()?;
            let swizzle = |columns| swizzle_for(kernel.ty(a).elem, columns);
            // No instruction may start in the middle of a panel that runs along its rows or columns.
            let for_side = |second: bool| match (second ^ flipped ^ turned, second != tiling.swap) {
                // Padding would lie outside the buffer.
                (_, side) if tiling.shape[usize::from(side)] != kernel.ty(acc).shape[usize::from(second)] => None,
                (false, _) => swizzle(kernel.ty(a).shape[1]),
                _ if !tiling.mma.flexible => None,
                _ if tiling.mma.fragments.is_some() => swizzle(kernel.ty(acc).shape[usize::from(second)]),
                (true, false) => swizzle(tiling.mma.rows),
                (true, true) => swizzle(tiling.instruction_columns).min(swizzle(tiling.strip_columns)),
            };
            [(a, false), (b, true)].iter().filter(|side| side.0 == value).map(|side| for_side(side.1)).min()?
        }
        _ => None,
    };
    uses[value].iter().map(for_use).min()?
}
