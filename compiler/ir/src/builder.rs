//! Appends instructions to a region, and works out their result types. It checks nothing: the verifier does.

use crate::{
    Arg, BinaryOp, CompareOp, Dim, Elem, Few, Inst, Kernel, Line, Op, ReduceOp, Region, Scalar, Type, UnaryOp,
};
use crate::{Value, View};

pub struct Builder<'k> {
    pub kernel: &'k mut Kernel,
    /// The region that instructions go to.
    pub region: Region,
    /// The source line that new instructions get.
    pub line: Line,
}

impl<'k> Builder<'k> {
    pub fn new(kernel: &'k mut Kernel, region: Region) -> Builder<'k> {
        Builder { kernel, region, line: Line::default() }
    }

    pub fn ty(&self, value: Value) -> Type {
        self.kernel.ty(value).clone()
    }

    /// Appends an instruction that exists already.
    pub fn append(&mut self, inst: Inst) {
        self.kernel.regions[self.region].insts.push(inst);
    }

    pub fn inst(&mut self, op: Op, results: &[Type]) -> Few<Value> {
        let inst = self.kernel.new_inst(op, results, self.line);
        self.append(inst);
        self.kernel.insts[inst].results.clone()
    }

    /// An instruction with one result.
    pub fn value(&mut self, op: Op, ty: Type) -> Value {
        self.inst(op, &[ty])[0]
    }

    /// An instruction with no results.
    pub fn effect(&mut self, op: Op) {
        self.inst(op, &[]);
    }

    /// Makes a region and fills it by `fill`, which gets its parameters and returns what it yields.
    pub fn nest(&mut self, params: &[Type], fill: impl FnOnce(&mut Self, &[Value]) -> Vec<Value>) -> Region {
        let region = self.kernel.new_region(params);
        let outer = std::mem::replace(&mut self.region, region);
        let params = self.kernel.regions[region].params.clone();
        self.kernel.regions[region].yields = fill(self, &params);
        self.region = outer;
        region
    }

    /// An `If` with no results and nothing in its other branch.
    pub fn when(&mut self, condition: Value, fill: impl FnOnce(&mut Self)) {
        let then = self.nest(&[], |b, _| {
            fill(b);
            vec![]
        });
        let otherwise = self.kernel.new_region(&[]);
        self.effect(Op::If { condition, then, otherwise });
    }

    pub fn constant(&mut self, scalar: impl Into<Scalar>) -> Value {
        let scalar = scalar.into();
        self.value(Op::Const(scalar), Type::scalar(scalar.elem))
    }

    /// A tile of one constant.
    pub fn splat(&mut self, scalar: impl Into<Scalar>, shape: &[u32]) -> Value {
        let value = self.constant(scalar);
        self.broadcast(value, &[], shape)
    }

    pub fn arg(&mut self, arg: Arg) -> Value {
        self.value(Op::Arg(arg), Type::scalar(self.kernel.args[arg].elem))
    }

    pub fn dim(&mut self, dim: Dim) -> Value {
        match dim {
            Dim::Static(size) => self.constant(size.cast_signed()),
            Dim::Dynamic(arg) => self.arg(arg),
        }
    }

    pub fn iota(&mut self, len: u32) -> Value {
        self.value(Op::Iota, Type::tile(Elem::I32, &[len]))
    }

    pub fn unary(&mut self, op: UnaryOp, value: Value) -> Value {
        self.value(Op::Unary(op, value), self.ty(value))
    }

    pub fn binary(&mut self, op: BinaryOp, a: Value, b: Value) -> Value {
        self.value(Op::Binary(op, a, b), self.ty(a))
    }

    /// `a op b` for a constant `b`.
    pub fn binary_const(&mut self, op: BinaryOp, a: Value, b: impl Into<Scalar>) -> Value {
        let b = self.splat(b, &self.ty(a).shape);
        self.binary(op, a, b)
    }

    pub fn compare(&mut self, op: CompareOp, a: Value, b: Value) -> Value {
        self.value(Op::Compare(op, a, b), self.ty(a).with_elem(Elem::Bool))
    }

    pub fn select(&mut self, condition: Value, a: Value, b: Value) -> Value {
        self.value(Op::Select(condition, a, b), self.ty(a))
    }

    pub fn cast(&mut self, value: Value, elem: Elem) -> Value {
        let ty = self.ty(value);
        if ty.elem == elem { value } else { self.value(Op::Cast(value), ty.with_elem(elem)) }
    }

    pub fn broadcast(&mut self, value: Value, axes: &[usize], shape: &[u32]) -> Value {
        let ty = self.ty(value);
        if ty.shape == shape {
            return value;
        }
        self.value(Op::Broadcast { value, axes: axes.to_vec() }, Type::tile(ty.elem, shape))
    }

    pub fn transpose(&mut self, value: Value, axes: &[usize]) -> Value {
        let from = self.ty(value);
        let mut ty = from.clone();
        for (&axis, &size) in axes.iter().zip(&from.shape) {
            ty.shape[axis] = size;
        }
        self.value(Op::Transpose { value, axes: axes.to_vec() }, ty)
    }

    pub fn reduce(&mut self, op: ReduceOp, value: Value, axis: usize) -> Value {
        let mut ty = self.ty(value);
        ty.shape.remove(axis);
        self.value(Op::Reduce { op, value, axis }, ty)
    }

    pub fn load(&mut self, view: View) -> Value {
        let ty = self.kernel.view_type(&view);
        self.value(Op::Load(view), ty)
    }
}
