//! Walks a kernel's instructions, and keeps track of where each value is.

use super::fusion::{Fusion, Source};
use super::lifetimes::Lifetimes;
use super::loops::Point;
use super::scratch::Scratch;
use super::{ZEROS, host};
use crate::elementwise::Elementwise;
use crate::mlir::{self, Builder, Predicate};
use cranelift_entity::SecondaryMap;
use std::cell::RefCell;
use tilewright_ir::{Elem, Facts, Inst, InstData, Kernel, Op, Type, Value};
use tilewright_passes::Cpu;

/// A scalar or a vector in the generated code.
pub type Reg = mlir::Value;

pub struct Analysis<'k> {
    facts: Facts,
    fusion: Fusion<'k>,
    lifetimes: Lifetimes,
}

impl Analysis<'_> {
    pub fn of(kernel: &Kernel) -> Analysis<'_> {
        let fusion = Fusion::of(kernel);
        Analysis { facts: Facts::of(kernel), lifetimes: Lifetimes::of(kernel, &fusion), fusion }
    }
}

/// A row-major tile in scratch memory, with a byte for each `bool`.
#[derive(Clone, Debug)]
pub struct Buffer {
    pub offset: u64,
    pub ty: Type,
}

/// The state of one generated function.
pub struct Emitter<'a> {
    pub b: &'a Builder,
    pub kernel: &'a Kernel,
    pub cpu: &'a Cpu,
    pub math: Elementwise<'a>,
    pub facts: &'a Facts,
    pub fusion: &'a Fusion<'a>,
    pub lifetimes: &'a Lifetimes,
    /// How many 32-bit lanes a vector has.
    pub width: u32,
    /// The address of each tensor, and the value of each scalar argument.
    pub tensors: Vec<Reg>,
    pub args: Vec<Reg>,
    /// The address of as many zeros as any row of a view has.
    pub zeros: Reg,
    pub scratch: RefCell<Scratch>,
    scratch_base: Reg,
    /// The address of the word that gets the line of a failed [`Op::CheckCount`].
    failed_line: Reg,
    scalars: RefCell<SecondaryMap<Value, Option<Reg>>>,
    buffers: RefCell<SecondaryMap<Value, Option<Buffer>>>,
}

impl<'a> Emitter<'a> {
    pub fn new(
        b: &'a Builder,
        kernel: &'a Kernel,
        cpu: &'a Cpu,
        analysis: &'a Analysis,
        [arguments, scratch_base, failed_line]: [Reg; 3],
    ) -> Emitter<'a> {
        let math = Elementwise::new(b, host::hardware(cpu));
        let types =
            kernel.tensors.keys().map(|_| mlir::Type::PTR).chain(kernel.args.values().map(|arg| math.ty(arg.elem)));
        let mut tensors: Vec<_> =
            (0..).zip(types).map(|(i, ty)| b.load(ty, b.offset_const(arguments, 8 * i), 8)).collect();
        Emitter {
            b,
            kernel,
            cpu,
            math,
            facts: &analysis.facts,
            fusion: &analysis.fusion,
            lifetimes: &analysis.lifetimes,
            width: cpu.vector_bits / 32,
            args: tensors.split_off(kernel.tensors.len()),
            tensors,
            zeros: b.address_of(ZEROS, 0),
            scratch: RefCell::default(),
            scratch_base,
            failed_line,
            scalars: RefCell::default(),
            buffers: RefCell::default(),
        }
    }

    pub fn insts(&self, insts: &[Inst]) {
        for &inst in insts {
            let InstData { op, results, line } = &self.kernel.insts[inst];
            self.scratch.borrow_mut().now = self.lifetimes.start[inst];
            self.scratch.borrow_mut().line = *line;
            match op {
                Op::For { count, init, body } => self.for_loop(*count, init, *body, results),
                Op::If { condition, then, otherwise } => self.branch(*condition, [*then, *otherwise], results),
                Op::CheckCount(condition) => {
                    let b = self.b;
                    let fails = b.compare(Predicate::Eq, self.scalar(*condition), b.int(mlir::Type::I1, 0));
                    b.when(fails, || b.store(b.i32(line.0.cast_signed()), self.failed_line, 4));
                }
                Op::Store(view, value) => self.store(view, *value),
                Op::Atomic(view, value, how) => {
                    self.define(op, results[0], 1, |at| self.atomic(*how, view, *value, at))
                }
                Op::BreakIf(_) => {}
                Op::Reduce { op: how, value, axis } => self.reduce(op, *how, *value, *axis, results[0]),
                Op::Scan { value, axis } => self.scan(*value, *axis, &self.place(op, results[0])),
                Op::Dot { a, b, acc } => self.dot(*a, *b, *acc, &self.place(op, results[0])),
                _ if self.fusion.is_fused(results[0]) => {}
                _ => self.define(op, results[0], self.width, |at| self.compute(results[0], at)),
            }
        }
    }

    /// Makes the result of `op`, given a way to compute it at a point of up to `lanes` lanes.
    pub fn define(&self, op: &Op, result: Value, lanes: u32, compute: impl Fn(&Point) -> Reg) {
        if self.kernel.ty(result).is_scalar() {
            return self.set_scalar(result, compute(&Point::scalar(Vec::new())));
        }
        let buffer = self.place(op, result);
        self.sweep(&buffer.ty.shape, lanes, |at| self.write(&buffer, at, compute(at)));
    }

    /// Finds a buffer for the result of `op`. It reuses the buffer of a tile that dies here, if each element of that is
    /// read before the same element is written. This is what updates accumulators in place.
    fn place(&self, op: &Op, result: Value) -> Buffer {
        let (ty, sources) = (self.kernel.ty(result), self.fusion.sources_of(op));
        let heir = sources.iter().map(|source| source.value).find(|&value| {
            let same_size = self.kernel.ty(value).elem.bytes() == ty.elem.bytes();
            same_size && self.dies_now(value) && !sources.contains(&Source { value, aligned: false })
        });
        let buffer = match heir {
            Some(value) => Buffer { offset: self.buffer(value).offset, ty: ty.clone() },
            None => self.temporary(ty),
        };
        self.set_buffer(result, &buffer);
        buffer
    }

    pub fn dies_now(&self, value: Value) -> bool {
        self.lifetimes.last_read[value] == self.scratch.borrow().now
    }

    /// A buffer that lasts for the current instruction.
    pub fn temporary(&self, ty: &Type) -> Buffer {
        Buffer { offset: self.scratch.borrow_mut().take(ty.elements() * u64::from(ty.elem.bytes())), ty: ty.clone() }
    }

    pub fn scalar(&self, value: Value) -> Reg {
        self.scalars.borrow()[value].expect("a scalar is defined before it is used")
    }

    pub fn set_scalar(&self, value: Value, reg: Reg) {
        self.scalars.borrow_mut()[value] = Some(reg);
    }

    pub fn buffer(&self, value: Value) -> Buffer {
        self.buffers.borrow()[value].clone().expect("a stored tile is defined before it is used")
    }

    pub fn set_buffer(&self, value: Value, buffer: &Buffer) {
        self.scratch.borrow_mut().keep(buffer.offset, self.lifetimes.last_read[value]);
        self.buffers.borrow_mut()[value] = Some(buffer.clone());
    }

    pub fn is_in(&self, value: Value, buffer: &Buffer) -> bool {
        self.buffers.borrow()[value].as_ref().is_some_and(|own| own.offset == buffer.offset)
    }

    pub fn fill(&self, buffer: &Buffer, compute: impl Fn(&Point) -> Reg) {
        self.sweep(&buffer.ty.shape, self.width, |at| self.write(buffer, at, compute(at)));
    }

    /// Gets a tile into a buffer, unless it is there.
    pub fn copy(&self, value: Value, to: &Buffer) {
        if !self.is_in(value, to) {
            self.fill(to, |at| self.read(value, at));
        }
    }

    /// The address of a point's first element, and the bytes from one lane to the next.
    fn address(&self, buffer: &Buffer, point: &Point) -> (Reg, i64) {
        let Type { elem, shape } = &buffer.ty;
        let stride =
            |axis: usize| shape[axis + 1..].iter().fold(elem.bytes().into(), |n: i64, &len| n * i64::from(len));
        let mut address = self.b.offset_const(self.scratch_base, buffer.offset.cast_signed());
        for axis in (0..shape.len()).filter(|&axis| shape[axis] > 1) {
            address = self.b.offset(address, self.b.mul_const(point.at[axis], stride(axis)));
        }
        (address, if point.lanes > 1 { stride(point.axis) } else { elem.bytes().into() })
    }

    pub fn fetch(&self, buffer: &Buffer, point: &Point) -> Reg {
        let (b, elem, lanes) = (self.b, buffer.ty.elem, point.lanes);
        let ty = self.math.ty(if elem == Elem::Bool { Elem::U8 } else { elem }).vector(lanes);
        let (address, stride) = self.address(buffer, point);
        let raw = if stride == elem.bytes().into() {
            b.load(ty, address, elem.bytes())
        } else {
            let offsets = b.mul_const(b.lane_numbers(mlir::Type::I32.vector(lanes)), stride);
            b.masked_load(ty, b.offset(address, offsets), b.int(mlir::Type::I1.vector(lanes), 1))
        };
        if elem == Elem::Bool { b.compare(Predicate::Ne, raw, b.zero(ty)) } else { raw }
    }

    /// The lanes must be contiguous in the buffer.
    pub fn write(&self, buffer: &Buffer, point: &Point, value: Reg) {
        let elem = buffer.ty.elem;
        let raw = if elem == Elem::Bool { self.b.zext(value, mlir::Type::I8) } else { value };
        self.b.store(raw, self.address(buffer, point).0, elem.bytes());
    }
}
