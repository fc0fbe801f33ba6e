//! Random programs, for what fusion, buffer reuse and updates in place could get wrong.
//!
//! Values are integers, and small ones where they pass through floats, so results are exact in any order.

use super::harness::{Case, exactly, load, processors};
use rand::rngs::Xoshiro256PlusPlus as Random;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use tilewright_ir::{BinaryOp, Builder, CompareOp, Dim, Elem, Index, Kernel, Op, ReduceOp, Scalar, Tensor};
use tilewright_ir::{TensorData, Type, Value, View};
use tilewright_passes::{Schedule, Target, prepare};

struct Author {
    random: Random,
    /// The lengths that axes have. They are few, so that shapes often agree.
    lengths: [u32; 3],
    /// The `i32` values in scope.
    values: Vec<Value>,
    tensors: Vec<Vec<Scalar>>,
}

impl Author {
    fn any<T: Clone>(&mut self, options: &[T]) -> T {
        options.choose(&mut self.random).unwrap().clone()
    }

    fn length(&mut self) -> u32 {
        self.any(&self.lengths.clone())
    }

    fn shape(&mut self) -> Vec<u32> {
        let shape: Vec<_> = (0..self.any(&[0, 1, 2, 2, 2, 2, 3])).map(|_| self.length()).collect();
        if shape.iter().product::<u32>() > 10_000 { shape[1..].to_vec() } else { shape }
    }

    fn recent(&mut self) -> Value {
        let reach = self.any(&[1, 2, 4, 100]).min(self.values.len());
        self.values[self.values.len() - 1 - self.random.random_range(0..reach)]
    }

    /// A value in scope, brought to `shape` by whatever it takes.
    fn shaped(&mut self, b: &mut Builder, shape: &[u32]) -> Value {
        let mut value = self.recent();
        loop {
            let (own, wanted) = (b.ty(value), Type::tile(Elem::I32, shape));
            if own == wanted && self.random.random_bool(0.8) {
                return value;
            }
            let mut axes: Vec<_> = (0..shape.len()).collect();
            axes.shuffle(&mut self.random);
            axes.truncate(own.shape.len());
            if axes.iter().map(|&axis| shape[axis]).eq(own.shape.iter().copied()) {
                let mut sorted = axes.clone();
                sorted.sort_unstable();
                let order: Vec<_> = axes.iter().map(|axis| sorted.binary_search(axis).unwrap()).collect();
                let value = if axes == sorted { value } else { b.transpose(value, &order) };
                return b.broadcast(value, &sorted, shape);
            }
            if own.elements() == wanted.elements() {
                return b.value(Op::Reshape(value), wanted);
            }
            let op = self.any(&[ReduceOp::Sum, ReduceOp::Sum, ReduceOp::Min, ReduceOp::Max]);
            value = b.reduce(op, value, self.random.random_range(0..own.shape.len()));
        }
    }

    /// From -2 to `limit + 1`.
    fn position(&mut self, b: &mut Builder, shape: &[u32], limit: u32) -> Value {
        let value = self.shaped(b, shape);
        let value = b.binary_const(BinaryOp::Rem, value, limit.cast_signed() + 4);
        b.binary_const(BinaryOp::Sub, value, 2)
    }

    fn small(&mut self, b: &mut Builder, shape: &[u32], elem: Elem) -> Value {
        let value = self.position(b, shape, 7);
        b.cast(value, elem)
    }

    fn condition(&mut self, b: &mut Builder, shape: &[u32]) -> Value {
        let (x, y) = (self.position(b, shape, 3), b.splat(1, shape));
        b.compare(CompareOp::Lt, x, y)
    }

    fn tensor(&mut self, b: &mut Builder, elem: Elem, shape: &[u32], mutable: bool) -> Tensor {
        let draw = |_| Scalar::from(self.random.random_range(-9..10)).cast(elem);
        self.tensors.push((0..shape.iter().product::<u32>()).map(draw).collect());
        let (name, dims) = (format!("t{}", self.tensors.len()), shape.iter().map(|&len| Dim::Static(len)).collect());
        b.kernel.tensors.push(TensorData::dense(name, elem, dims, mutable))
    }

    /// A view of a new tensor. No two elements of a mutable one have the same position.
    fn view(&mut self, b: &mut Builder, elem: Elem, shape: &[u32], mutable: bool) -> View {
        let (mut index, mut dims) = (Vec::new(), Vec::new());
        for &len in shape {
            let size = self.any(&[len, len, len, len + 3, len / 16 * 16 + 1]);
            let start = if self.random.random_bool(0.6) { b.constant(0) } else { self.position(b, &[], 2) };
            index.push(match self.random.random_range(0..6) {
                0 if mutable => {
                    let (steps, top) = (b.iota(len), b.splat(len.cast_signed() - 2, &[len]));
                    Index::Gather(b.binary(BinaryOp::Sub, top, steps))
                }
                0 => Index::Gather(self.position(b, &[len], size)),
                1 => Index::Span { start, len, end: Some(self.position(b, &[], size)) },
                _ => Index::Span { start, len, end: None },
            });
            dims.push(size);
        }
        if shape.is_empty() || self.random.random_bool(0.2) {
            let axis = self.random.random_range(0..=shape.len());
            index.insert(axis, Index::At(self.position(b, &[], 4)));
            dims.insert(axis, 5);
        }
        View::new(self.tensor(b, elem, &dims, mutable), index)
    }

    fn factor(&mut self, b: &mut Builder, elem: Elem, [rows, columns]: [u32; 2]) -> Value {
        match self.random.random_range(0..3) {
            0 => self.small(b, &[rows, columns], elem),
            1 => {
                let view = self.view(b, elem, &[rows, columns], false);
                b.load(view)
            }
            _ => {
                let value = self.factor(b, elem, [columns, rows]);
                b.transpose(value, &[1, 0])
            }
        }
    }

    fn keep(&mut self, b: &mut Builder, value: Value) {
        let shape = b.ty(value).shape;
        let index = shape.iter().map(|&len| Index::Span { start: b.constant(0), len, end: None }).collect();
        let tensor = self.tensor(b, Elem::I32, &shape, true);
        b.effect(Op::Store(View::new(tensor, index), value));
    }

    fn block(&mut self, b: &mut Builder, params: &[Value], depth: u32, yields: &[Type]) -> Vec<Value> {
        let outer = self.values.len();
        self.values.extend(params);
        for _ in 0..self.random.random_range(0..5) + if depth == 0 { 6 } else { 0 } {
            let made = self.statement(b, depth);
            self.values.extend(made);
        }
        let yields = yields.iter().map(|ty| self.shaped(b, &ty.shape)).collect();
        for value in self.values.split_off(outer).into_iter().rev().take(if depth == 0 { 4 } else { 0 }) {
            self.keep(b, value);
        }
        yields
    }

    fn statement(&mut self, b: &mut Builder, depth: u32) -> Vec<Value> {
        let like = self.recent();
        let shape = if self.random.random_bool(0.7) { b.ty(like).shape.to_vec() } else { self.shape() };
        let ty = Type::tile(Elem::I32, &shape);
        let storage = self.any(&[Elem::U8, Elem::I32, Elem::E4m3, Elem::F16, Elem::Bf16, Elem::F32]);
        let value = match self.random.random_range(0..14) {
            0 | 1 if depth < 2 => return self.control(b, &ty, depth),
            2 => {
                let (condition, x, y) = (self.condition(b, &shape), self.shaped(b, &shape), self.shaped(b, &shape));
                b.select(condition, x, y)
            }
            3 if !shape.is_empty() => {
                let (value, axis) = (self.shaped(b, &shape), self.random.random_range(0..shape.len()));
                b.value(Op::Scan { value, axis }, ty)
            }
            4 => {
                let view = self.view(b, storage, &shape, false);
                b.load(view)
            }
            5 => {
                let (view, value) = (self.view(b, storage, &shape, true), self.small(b, &shape, storage));
                let before = b.load(view.clone());
                b.effect(Op::Store(view, value));
                before
            }
            6 => {
                let elem = self.any(&[Elem::I32, Elem::F32]);
                let (view, value) = (self.view(b, elem, &shape, true), self.small(b, &shape, elem));
                b.value(Op::Atomic(view, value, tilewright_ir::AtomicOp::Add), ty.with_elem(elem))
            }
            7 | 8 => {
                let (elem, [m, n, k]) =
                    (self.any(&[Elem::E4m3, Elem::F16, Elem::Bf16, Elem::F32]), [(); 3].map(|()| self.length()));
                let (left, right) = (self.factor(b, elem, [m, k]), self.factor(b, elem, [k, n]));
                let acc = self.small(b, &[m, n], Elem::F32);
                b.value(Op::Dot { a: left, b: right, acc }, b.ty(acc))
            }
            _ => {
                let (x, y) = (self.shaped(b, &shape), self.shaped(b, &shape));
                let scaled = b.binary_const(BinaryOp::Mul, x, 3);
                b.binary(self.any(&[BinaryOp::Add, BinaryOp::Sub, BinaryOp::Xor]), scaled, y)
            }
        };
        vec![b.cast(value, Elem::I32)]
    }

    fn control(&mut self, b: &mut Builder, ty: &Type, depth: u32) -> Vec<Value> {
        let mut types = vec![ty.clone(); self.random.random_range(1..4)];
        types.push(Type::tile(Elem::I32, &self.shape()));
        types.shuffle(&mut self.random);
        if self.random.random_bool(0.3) {
            let condition = self.condition(b, &[]);
            let [then, otherwise] = [(); 2].map(|()| b.nest(&[], |b, _| self.block(b, &[], depth + 1, &types)));
            return b.inst(Op::If { condition, then, otherwise }, &types).to_vec();
        }
        let count = b.constant(self.any(&[-1, 1, 2, 3, 3]));
        let init = types.iter().map(|ty| self.shaped(b, &ty.shape)).collect();
        let params = [&[Type::scalar(Elem::I32)], &types[..]].concat();
        let body = b.nest(&params, |b, params| self.block(b, params, depth + 1, &types));
        b.inst(Op::For { count, init, body }, &types).to_vec()
    }
}

fn program(seed: u64) -> Case {
    let mut random = Random::seed_from_u64(seed);
    let lengths =
        [&[1, 2, 3, 4][..], &[1, 5, 8, 13, 16], &[7, 17, 32, 47, 70]].map(|of| *of.choose(&mut random).unwrap());
    let mut author = Author { random, lengths, values: Vec::new(), tensors: Vec::new() };
    let mut kernel = Kernel::new("random");
    let top = kernel.body;
    let mut b = Builder::new(&mut kernel, top);
    author.values.push(b.iota(lengths[2]));
    for _ in 0..2 {
        let shape = [author.length(), author.length()];
        let value = author.factor(&mut b, Elem::I32, shape);
        author.values.push(value);
    }
    let counts = vec![b.constant(1)];
    let body = b.nest(&[Type::scalar(Elem::I32)], |b, _| author.block(b, &[], 0, &[]));
    b.effect(Op::Tiles { counts, body });
    Case { kernel, tensors: author.tensors, args: Vec::new() }
}

#[test]
fn random_programs_match_the_interpreter() {
    let schedule = Schedule::default();
    for (seed, processor) in (0..60).zip(processors().iter().cycle()) {
        let case = program(seed);
        let prepared = prepare(case.kernel.clone(), &Target::cpu(processor.clone()), &schedule).unwrap().kernel;
        let code = load(if seed % 2 == 0 { &case.kernel } else { &prepared }, processor, &schedule);
        case.check(&code, &format!("seed {seed} on {}", processor.model), exactly);
    }
}
