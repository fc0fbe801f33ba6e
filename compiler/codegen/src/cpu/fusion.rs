//! Decides which tiles are stored, and which are computed where they are used.
//!
//! A tile is fused if that computes each element once, or if it is so cheap that computing it again costs no more
//! than reading it back. A fused tile is evaluated later than its instruction stands, so a load is fused only if the
//! kernel never writes its tensor.

use cranelift_entity::{EntitySet, SecondaryMap};
use std::collections::HashSet;
use tilewright_ir::{BinaryOp, Index, Inst, Kernel, Op, Region, Tensor, UnaryOp, Value};

/// The most operations that are repeated to save storing a tile.
const CHEAP: u32 = 6;
/// Evaluation recurses, so longer chains are cut.
const MAX_DEPTH: u32 = 48;

/// How the users of a tile visit its elements.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Visit {
    /// Each once, all in the numbered loop nest of that region and at the same point of it.
    Once(Region, u32),
    Repeatedly,
    /// By address.
    InMemory,
}

#[derive(Clone, Copy)]
struct Demand {
    visit: Visit,
    /// The longest chain of fused users.
    depth: u32,
}

/// A stored tile that an evaluation reads.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Source {
    pub value: Value,
    /// Whether element `i` of the result reads element `i` of it, and no other.
    pub aligned: bool,
}

pub struct Fusion<'k> {
    kernel: &'k Kernel,
    fused: EntitySet<Value>,
    written: EntitySet<Tensor>,
    /// The operations that make a tile from scalars and constant tensors alone, if they are at most `CHEAP`.
    cost: SecondaryMap<Value, Option<u32>>,
    demand: SecondaryMap<Value, Option<Demand>>,
    nests: u32,
}

/// Whether two shapes differ only in axes of length 1.
pub fn same_but_for_units(a: &[u32], b: &[u32]) -> bool {
    a.iter().filter(|&&len| len > 1).eq(b.iter().filter(|&&len| len > 1))
}

fn rearranges(op: &Op) -> bool {
    matches!(op, Op::Broadcast { .. } | Op::Transpose { .. } | Op::Reshape(_))
}

impl<'k> Fusion<'k> {
    pub fn of(kernel: &'k Kernel) -> Fusion<'k> {
        let (fused, written, cost, demand) = Default::default();
        let mut fusion = Fusion { kernel, fused, written, cost, demand, nests: 0 };
        for tensor in kernel.changing_tensors() {
            fusion.written.insert(tensor);
        }
        for inst in kernel.walk(kernel.body) {
            if let [result] = kernel.insts[inst].results[..] {
                fusion.cost[result] = fusion.cost_of(&kernel.insts[inst].op).filter(|&cost| cost <= CHEAP);
            }
        }
        fusion.decide(kernel.body);
        fusion
    }

    pub fn is_fused(&self, value: Value) -> bool {
        self.fused.contains(value)
    }

    /// The operation that gives `value`, if that is fused.
    pub fn fused_op(&self, value: Value) -> Option<&'k Op> {
        self.kernel.op_of(value).filter(|_| self.is_fused(value))
    }

    fn cost_of(&self, op: &Op) -> Option<u32> {
        let own = match op {
            Op::Iota => 1,
            // It costs more than 0, but storing the result would multiply the bytes that a dot must read.
            Op::Dequantize { .. } => 0,
            Op::Load(view) => {
                let gathers_lanes = matches!(view.index.last(), Some(Index::Gather(_)));
                return (!self.written.contains(view.tensor) && !gathers_lanes).then_some(2);
            }
            Op::Unary(op, _) if !matches!(op, UnaryOp::Neg | UnaryOp::Abs) => return None,
            Op::Binary(BinaryOp::Div | BinaryOp::Rem | BinaryOp::UDiv | BinaryOp::URem, ..) => return None,
            _ if op.is_elementwise() => 1,
            _ if rearranges(op) => 0,
            _ => return None,
        };
        let tiles = op.operands().into_iter().filter(|&operand| !self.kernel.ty(operand).is_scalar());
        Some(own + tiles.map(|tile| self.cost[tile]).sum::<Option<u32>>()?)
    }

    fn new_nest(&mut self, region: Region) -> Visit {
        self.nests += 1;
        Visit::Once(region, self.nests)
    }

    fn ask(&mut self, value: Value, visit: Visit, depth: u32) {
        let earlier = self.demand[value].unwrap_or(Demand { visit, depth });
        let visit = match (earlier.visit, visit) {
            (Visit::InMemory, _) | (_, Visit::InMemory) => Visit::InMemory,
            (a, b) if a == b => a,
            _ => Visit::Repeatedly,
        };
        self.demand[value] = Some(Demand { visit, depth: depth.max(earlier.depth) });
    }

    /// Goes backwards, so that all users of a tile are settled before it is.
    fn decide(&mut self, region: Region) {
        let kernel = self.kernel;
        for &value in &kernel.regions[region].yields {
            let visit = self.new_nest(region);
            self.ask(value, visit, 0);
        }
        for &inst in kernel.regions[region].insts.iter().rev() {
            for inner in kernel.insts[inst].op.regions() {
                self.decide(inner);
            }
            let demand = self.fuse(inst, region).unwrap_or_else(|| Demand { visit: self.new_nest(region), depth: 0 });
            self.ask_operands(inst, region, demand);
        }
    }

    /// Fuses the instruction into its users if that is profitable, and if so returns their demand.
    fn fuse(&mut self, inst: Inst, region: Region) -> Option<Demand> {
        let (op, results) = (&self.kernel.insts[inst].op, &self.kernel.insts[inst].results);
        let &result = results.first().filter(|&&result| !self.kernel.ty(result).is_scalar())?;
        let movable = match op {
            Op::Load(view) => !self.written.contains(view.tensor),
            _ => matches!(op, Op::Iota | Op::Dequantize { .. }) || op.is_elementwise() || rearranges(op),
        };
        let leaf = op.operands().iter().all(|&operand| self.kernel.ty(operand).is_scalar());
        let Demand { visit, depth } =
            self.demand[result].filter(|demand| movable && (leaf || demand.depth < MAX_DEPTH))?;
        let visit = match visit {
            Visit::Once(home, _) if home == region => visit,
            Visit::Once(..) | Visit::Repeatedly if rearranges(op) || self.cost[result].is_some() => Visit::Repeatedly,
            _ => return None,
        };
        self.fused.insert(result);
        Some(Demand { visit, depth: depth + 1 })
    }

    fn ask_operands(&mut self, inst: Inst, region: Region, Demand { visit, depth }: Demand) {
        let kernel = self.kernel;
        let op = &kernel.insts[inst].op;
        let whole = || {
            op.view().map_or_else(|| kernel.ty(kernel.insts[inst].results[0]).clone(), |view| kernel.view_type(view))
        };
        for operand in op.operands() {
            let ty = kernel.ty(operand);
            let spread = (op.view().is_some() || rearranges(op)) && ty.elements() < whole().elements();
            let visit = match op {
                Op::Reshape(_) if !same_but_for_units(&ty.shape, &whole().shape) => Visit::InMemory,
                Op::Dot { b, .. } if *b == operand => Visit::Repeatedly,
                Op::Dequantize { .. } => Visit::Repeatedly,
                _ if spread || visit == Visit::Repeatedly => Visit::Repeatedly,
                Op::Dot { .. } | Op::For { .. } => self.new_nest(region),
                _ if rearranges(op) => self.new_nest(region),
                _ => visit,
            };
            self.ask(operand, visit, depth);
        }
    }

    /// The stored tiles that evaluating `value` reads.
    pub fn sources(&self, value: Value) -> Vec<Source> {
        self.expand(vec![Source { value, aligned: true }])
    }

    /// The stored tiles that an instruction reads, apart from its regions.
    pub fn sources_of(&self, op: &Op) -> Vec<Source> {
        self.expand(operand_sources(op, true))
    }

    fn expand(&self, mut open: Vec<Source>) -> Vec<Source> {
        let (mut seen, mut stored) = (HashSet::new(), Vec::new());
        while let Some(source) = open.pop() {
            if self.kernel.ty(source.value).is_scalar() || !seen.insert(source) {
                continue;
            }
            match self.fused_op(source.value) {
                Some(op) => open.extend(operand_sources(op, source.aligned)),
                None => stored.push(source),
            }
        }
        stored
    }
}

fn operand_sources(op: &Op, aligned: bool) -> Vec<Source> {
    let lines_up = |position| op.is_elementwise() || matches!(op, Op::Dot { .. } if position == 2);
    let source = |(position, value)| Source { value, aligned: aligned && lines_up(position) };
    op.operands().into_iter().enumerate().map(source).collect()
}
