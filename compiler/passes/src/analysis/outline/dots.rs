//! The dots of a kernel.

use crate::Numbers;
use crate::analysis::order::Order;
use crate::edit::Uses;
use cranelift_entity::SecondaryMap;
use rustc_hash::FxHashSet;
use tilewright_ir::{Def, Elem, Few, Inst, Kernel, Op, Region, UnaryOp, Value};

pub struct DotSite {
    pub inst: Inst,
    pub region: Region,
    pub elem: Elem,
    /// M and N, and K.
    pub shape: [u32; 2],
    pub depth: u32,
    /// The narrower numbers that both operands are made of: TF32, or codes with their scales along K.
    pub narrower: Option<Numbers>,
    /// Each operand under its transpose, if it has one, and whether that tile is `[K, rows]`.
    pub operands: [(Value, bool); 2],
    /// Whether each operand is decoded from codes that lie along its rows, and not along K.
    pub is_decoded_across: [bool; 2],
    /// For each operand, the outermost loop around the dot in which it does not change.
    pub invariant_in: [Option<Inst>; 2],
    /// Whether no earlier dot of the region has the same operand.
    pub is_first_reader: [bool; 2],
    pub scaling: Option<Scaling>,
    /// Whether it adds to another dot's sums, and so needs no accumulator of its own.
    pub continues: bool,
    /// The dots of its region whose sums are in registers while it runs. Those that continue another's are left out.
    pub beside: Few<usize>,
    /// Whether each operand is computed element by element from a dot's result, and so has an accumulator's layout.
    pub takes_sums: [bool; 2],
    /// Whether its result is reduced along its rows, and along its columns.
    pub is_reduced: [bool; 2],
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
    let flow = Flow::of(kernel, order);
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
            narrower: narrower_numbers(kernel, [a, b]),
            operands,
            is_decoded_across: operands.map(|(tile, is_transposed)| is_transposed && is_decoded(kernel, tile)),
            invariant_in: [a, b].map(|operand| {
                let home = match kernel.def(operand) {
                    Def::Result(source, _) => order.region(source),
                    Def::Param(region, _) => region,
                };
                order.outermost_loop(kernel, inst, home)
            }),
            is_first_reader: [a, b].map(|operand| read.insert((region, operand))),
            scaling,
            continues: matches!(kernel.def(start), Def::Result(other, _) if sums.contains(&other) && order.region(other) == region),
            beside: Few::new(),
            takes_sums: operands.map(|(tile, _)| flow.is_sums[tile]),
            is_reduced: flow.is_reduced[kernel.insts[inst].results[0]],
            reduces: reducing.contains(&region),
        };
        sums.insert(site.runs_at());
        sites.push(site);
    }
    for dot in (0..sites.len()).filter(|&dot| !sites[dot].continues).collect::<Vec<_>>() {
        let (region, end) = (sites[dot].region, flow.ends[kernel.insts[sites[dot].inst].results[0]]);
        let others = sites[if end == CARRIED { 0 } else { dot }..].iter_mut();
        let others = others.take_while(|other| order.span(other.inst).start <= end);
        others.filter(|other| other.region == region).for_each(|other| other.beside.push(dot));
    }
    sites
}

/// The end of a value that leaves its region. A loop holds it from the start of each step.
const CARRIED: u32 = u32::MAX;

/// What becomes of values through the operations that keep them in their registers.
#[derive(Default)]
struct Flow {
    is_sums: SecondaryMap<Value, bool>,
    /// The place in the kernel's text of the last use.
    ends: SecondaryMap<Value, u32>,
    is_reduced: SecondaryMap<Value, [bool; 2]>,
}

impl Flow {
    fn of(kernel: &Kernel, order: &Order) -> Flow {
        let mut flow = Flow::default();
        for data in order.insts.iter().map(|&inst| &kernel.insts[inst]) {
            let passes = data.op.is_elementwise() && data.op.operands().iter().any(|&it| flow.is_sums[it]);
            if passes || matches!(data.op, Op::Dot { .. }) {
                flow.is_sums[data.results[0]] = true;
            }
            let yields = data.op.regions().into_iter().flat_map(|region| &kernel.regions[region].yields);
            yields.for_each(|&value| flow.ends[value] = CARRIED);
        }
        for &inst in order.insts.iter().rev() {
            let (op, results) = (&kernel.insts[inst].op, &kernel.insts[inst].results);
            for operand in op.operands() {
                let stays = op.is_elementwise() || matches!(*op, Op::Dot { acc, .. } if acc == operand);
                let later = if stays || matches!(op, Op::Transpose { .. }) { flow.ends[results[0]] } else { 0 };
                flow.ends[operand] = flow.ends[operand].max(later).max(order.span(inst).start);
                for axis in 0..2 {
                    let is_direct = matches!(*op, Op::Reduce { axis: own, .. } if own == axis);
                    flow.is_reduced[operand][axis] |= is_direct || (stays && flow.is_reduced[results[0]][axis]);
                }
            }
        }
        flow
    }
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
    let fits = kernel.is_zero(start) && order.region(user) == order.region(dot);
    (fits && !is_logit(kernel, uses, kernel.insts[user].results[0], LOGIT_DEPTH)).then_some(Scaling {
        user,
        scale,
        acc,
    })
}

/// How many operations may lie between a logit and its exponential.
const LOGIT_DEPTH: u32 = 5;

/// Whether a tile is exponentiated. What is added to such a product is a bias and no accumulator, so strips would save no registers.
fn is_logit(kernel: &Kernel, uses: &Uses, tile: Value, depth: u32) -> bool {
    uses[tile].iter().flatten().map(|&user| &kernel.insts[user]).any(|user| {
        matches!(user.op, Op::Unary(UnaryOp::Exp2, _))
            || (depth > 0 && user.op.is_elementwise() && is_logit(kernel, uses, user.results[0], depth - 1))
    })
}

fn is_decoded(kernel: &Kernel, mut tile: Value) -> bool {
    while let Some(&Op::Cast(source)) = kernel.op_of(tile) {
        tile = source;
    }
    matches!(kernel.op_of(tile), Some(Op::Dequantize { .. }))
}

/// The bits of each code, if the tile is decoded from an MX format.
fn mx_bits(kernel: &Kernel, tile: Value) -> Option<u32> {
    let &Op::Dequantize { codes, scales, .. } = kernel.op_of(tile)? else { return None };
    let is_mx = kernel.ty(scales).elem == Elem::U8 && kernel.ty(tile).elements() == 32 * kernel.ty(scales).elements();
    is_mx.then_some(if kernel.ty(codes).elem == Elem::U8 { 4 } else { 8 })
}

/// What `e4m3` scales are the absolute values of, if they are.
pub fn signed_scales(kernel: &Kernel, scales: Value) -> Option<Value> {
    let uncast = |value| if let Op::Cast(source) = *kernel.op_of(value)? { Some(source) } else { None };
    let &Op::Unary(UnaryOp::Abs, wide) = kernel.op_of(uncast(scales)?)? else { return None };
    uncast(wide).filter(|&signed| {
        [signed, scales].map(|it| kernel.ty(it).elem) == [Elem::E4m3; 2] && kernel.ty(wide).elem == Elem::F32
    })
}

/// The instruction for NVFP4 has no sign in its scales, so the source must drop that too.
fn is_nvfp4(kernel: &Kernel, tile: Value) -> bool {
    matches!(kernel.op_of(tile), Some(&Op::Dequantize { codes, scales, zeros: None })
        if kernel.ty(codes).elem == Elem::U8
            && kernel.ty(tile).elements() == 16 * kernel.ty(scales).elements()
            && signed_scales(kernel, scales).is_some())
}

pub fn is_tf32(kernel: &Kernel, tile: Value) -> bool {
    matches!(kernel.op_of(tile), Some(Op::Unary(UnaryOp::Tf32, _)))
}

/// See [`DotSite::narrower`].
pub fn narrower_numbers(kernel: &Kernel, operands: [Value; 2]) -> Option<Numbers> {
    let [a, b] =
        operands.map(|tile| if let Some(&Op::Transpose { value, .. }) = kernel.op_of(tile) { value } else { tile });
    if is_tf32(kernel, a) && is_tf32(kernel, b) {
        return Some(Numbers::Tf32);
    } else if is_nvfp4(kernel, operands[0]) && is_nvfp4(kernel, b) && b != operands[1] {
        return Some(Numbers::Nvfp4);
    }
    Some(Numbers::Mx([mx_bits(kernel, operands[0])?, mx_bits(kernel, b).filter(|_| b != operands[1])?]))
}
