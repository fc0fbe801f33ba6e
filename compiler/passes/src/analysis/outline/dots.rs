//! The dots of a kernel.

use crate::analysis::order::Order;
use crate::edit::Uses;
use rustc_hash::FxHashSet;
use tilewright_ir::{Def, Elem, Inst, Kernel, Op, Region, Scalar, Value};

pub struct DotSite {
    pub inst: Inst,
    pub region: Region,
    pub elem: Elem,
    /// M and N, and K.
    pub shape: [u32; 2],
    pub depth: u32,
    /// Whether both operands are decoded from MXFP4, with their scales along K.
    pub is_mxfp4: bool,
    /// Each operand under its transpose, if it has one, and whether that tile is `[K, rows]`.
    pub operands: [(Value, bool); 2],
    /// Whether no earlier dot of the region has the same operand.
    pub is_first_reader: [bool; 2],
    pub scaling: Option<Scaling>,
    /// Whether it adds to another dot's sums, and so needs no accumulator of its own.
    pub continues: bool,
    /// Whether it is in a loop that also reduces.
    pub reduces: bool,
}

/// The only use of a dot from zero: `user` is `dot * scale + acc`.
#[derive(Clone, Copy, Debug)]
pub struct Scaling {
    pub user: Inst,
    pub scale: Value,
    pub acc: Value,
}

impl DotSite {
    pub fn products(&self) -> u64 {
        u64::from(self.shape[0]) * u64::from(self.shape[1]) * u64::from(self.depth)
    }

    /// The instruction in whose place the matrix instructions run.
    pub fn runs_at(&self) -> Inst {
        self.scaling.map_or(self.inst, |scaling| scaling.user)
    }
}

pub fn sites(kernel: &Kernel, order: &Order, uses: &Uses) -> Vec<DotSite> {
    let (mut sites, mut sums, mut read) = (Vec::new(), FxHashSet::default(), FxHashSet::default());
    let reductions =
        order.insts.iter().filter(|&&inst| matches!(kernel.insts[inst].op, Op::Reduce { .. } | Op::Scan { .. }));
    let reducing: FxHashSet<Region> = reductions.map(|&inst| order.region(inst)).collect();
    for &inst in &order.insts {
        let Op::Dot { a, b, acc } = kernel.insts[inst].op else { continue };
        let (region, scaling) = (order.region(inst), scaling_of(kernel, order, uses, inst));
        let start = scaling.map_or(acc, |scaling| scaling.acc);
        let start = if let Some(&Op::Select(_, chosen, _)) = kernel.op_of(start) { chosen } else { start };
        let operands = [(a, false), (b, true)].map(|(value, is_second)| match kernel.op_of(value) {
            Some(&Op::Transpose { value, .. }) => (value, !is_second),
            _ => (value, is_second),
        });
        let site = DotSite {
            inst,
            region,
            elem: kernel.ty(a).elem,
            shape: [0, 1].map(|axis| kernel.ty(acc).shape[axis]),
            depth: kernel.ty(a).shape[1],
            is_mxfp4: is_mxfp4_dot(kernel, [a, b]),
            operands,
            is_first_reader: [a, b].map(|operand| read.insert((region, operand))),
            scaling,
            continues: matches!(kernel.def(start), Def::Result(other, _) if sums.contains(&other) && order.region(other) == region),
            reduces: reducing.contains(&region),
        };
        sums.insert(site.runs_at());
        sites.push(site);
    }
    sites
}

pub fn scaling_of(kernel: &Kernel, order: &Order, uses: &Uses, dot: Inst) -> Option<Scaling> {
    let Op::Dot { acc: start, .. } = kernel.insts[dot].op else { return None };
    let product = kernel.insts[dot].results[0];
    let [Some(user)] = uses[product][..] else { return None };
    let Op::Fma(x, y, acc) = kernel.insts[user].op else { return None };
    // Of two dots multiplied together, the first is the one that is scaled.
    let scale = if x == product {
        y
    } else {
        Some(x).filter(|&x| y == product && !matches!(kernel.op_of(x), Some(Op::Dot { .. })))?
    };
    let fits = kernel.constant(start) == Some(Scalar::zero(Elem::F32)) && order.region(user) == order.region(dot);
    fits.then_some(Scaling { user, scale, acc })
}

fn is_mxfp4(kernel: &Kernel, tile: Value) -> bool {
    let Some(&Op::Dequantize { codes, scales }) = kernel.op_of(tile) else { return false };
    [codes, scales].iter().all(|&part| kernel.ty(part).elem == Elem::U8)
        && kernel.ty(tile).elements() == 32 * kernel.ty(scales).elements()
}

fn is_mxfp4_dot(kernel: &Kernel, [a, b]: [Value; 2]) -> bool {
    is_mxfp4(kernel, a) && matches!(kernel.op_of(b), Some(&Op::Transpose { value, .. }) if is_mxfp4(kernel, value))
}
