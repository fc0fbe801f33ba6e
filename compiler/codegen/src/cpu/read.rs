//! Evaluates a tile at a point: a stored one by reading it, a fused one by evaluating its operands there.

use super::emitter::{Buffer, Emitter, Reg};
use super::fusion::same_but_for_units;
use super::loops::{Point, innermost};
use crate::mlir::Type;
use cranelift_entity::EntityRef;
use std::collections::HashMap;
use tilewright_ir::{Op, Value};

/// One evaluation. A value that is the same in all lanes stays a scalar until it meets one that is not.
pub struct Reader<'e> {
    pub e: &'e Emitter<'e>,
    known: HashMap<(Value, Point), Reg>,
}

impl Emitter<'_> {
    pub fn reader(&self) -> Reader<'_> {
        Reader { e: self, known: HashMap::new() }
    }

    pub fn read(&self, value: Value, point: &Point) -> Reg {
        self.b.splat(self.reader().read(value, point), point.lanes)
    }

    /// Runs the instruction that defines `value`, whether or not that is fused.
    pub fn compute(&self, value: Value, point: &Point) -> Reg {
        self.b.splat(self.reader().compute(value, point), point.lanes)
    }

    /// The axis along which `value` is contiguous in memory, if it reads memory.
    pub fn grain(&self, value: Value) -> Option<usize> {
        match self.fusion.fused_op(value) {
            Some(Op::Broadcast { value, axes } | Op::Transpose { value, axes }) => Some(axes[self.grain(*value)?]),
            Some(op) if op.is_elementwise() => op.operands().into_iter().find_map(|operand| self.grain(operand)),
            _ => innermost(&self.kernel.ty(value).shape),
        }
    }
}

impl Reader<'_> {
    pub fn read(&mut self, value: Value, point: &Point) -> Reg {
        let e = self.e;
        if e.kernel.ty(value).is_scalar() {
            return e.scalar(value);
        }
        let key = (value, point.clone());
        if let Some(&known) = self.known.get(&key) {
            return known;
        }
        let reg = if e.fusion.is_fused(value) { self.compute(value, point) } else { e.fetch(&e.buffer(value), point) };
        self.known.insert(key, reg);
        reg
    }

    fn compute(&mut self, value: Value, point: &Point) -> Reg {
        let Emitter { b, kernel, math, .. } = *self.e;
        let (ty, op) = (kernel.ty(value), kernel.op_of(value).expect("a region's parameter is never computed"));
        match op {
            Op::Const(scalar) => math.constant(*scalar, 1),
            Op::Arg(arg) => self.e.args[arg.index()],
            Op::Iota => self.e.counting_from(b.trunc(point.at[0], Type::I32), point.lanes),
            Op::Load(view) => self.load(view, point),
            Op::Dequantize { .. } => self.dequantize(&self.e.quantised(value).expect("it is one"), ty.elem, point),
            Op::Broadcast { value, axes } | Op::Transpose { value, axes } => {
                let axes = axes.iter().zip(&kernel.ty(*value).shape).map(|(&axis, &len)| (len > 1).then_some(axis));
                self.read(*value, &point.project(axes, b.i64(0)))
            }
            Op::Reshape(from) if same_but_for_units(&kernel.ty(*from).shape, &ty.shape) => {
                let mut long = (0..ty.shape.len()).filter(|&axis| ty.shape[axis] > 1);
                let axes = kernel.ty(*from).shape.iter().map(|&len| if len > 1 { long.next() } else { None });
                self.read(*from, &point.project(axes, b.i64(0)))
            }
            Op::Reshape(from) => self.e.fetch(&Buffer { ty: ty.clone(), ..self.e.buffer(*from) }, point),
            _ => {
                let operands = op.operands();
                let regs: Vec<_> = operands.iter().map(|&operand| self.read(operand, point)).collect();
                let lanes = regs.iter().map(|reg| reg.ty.lanes).max().unwrap_or(1);
                let regs: Vec<_> = regs.into_iter().map(|reg| b.splat(reg, lanes)).collect();
                math.apply(op, &regs, kernel.ty(operands[0]).elem, ty.elem)
            }
        }
    }
}
