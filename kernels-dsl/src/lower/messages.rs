//! `print` and `assert`, as writes to the kernel's [log](tilewright_ir::message).

use super::Lowering;
use super::call::Argument;
use super::value::{Num, Val};
use crate::Diagnostic;
use crate::diagnostic::{Loc, Result};
use tilewright_ir::BinaryOp::{Add, Mul, Shr};
use tilewright_ir::message::{FAILED, FAILURE, LOG, LOG_WORDS, Message, PRINTED, Part, RECORDS};
use tilewright_ir::{
    AtomicOp, Builder, CompareOp, Dim, Elem, Index, Op, ReduceOp, Tensor, TensorData, Type, Value, View,
};

/// A record that is ready to be written: its length, and its words in scalars and tiles.
struct Record {
    log: Tensor,
    words: u32,
    values: Vec<Value>,
}

impl Lowering<'_> {
    pub(super) fn print(&mut self, args: &[Argument], loc: Loc) -> Result<()> {
        let (mut parts, mut values) = (Vec::new(), Vec::new());
        for (val, loc) in args {
            match *val {
                Val::Text(text) => parts.push(Part::Text(text.to_owned())),
                Val::Type(elem) => parts.push(Part::Text(elem.to_string())),
                _ => {
                    let num = self.operand_of(val, *loc)?.num;
                    let num = self.cast(num, self.elem(num).arithmetic());
                    parts.push(Part::Value(self.elem(num), self.ty(num).shape.to_vec()));
                    let value = self.value(num);
                    values.extend(words_of(&mut self.emit(), value));
                }
            }
        }
        let (record, mut b) = (self.record(parts, values, loc)?, self.emit());
        // Once the log is full its count stops growing, and so never wraps around.
        let (printed, room) = (count(&mut b, record.log, PRINTED, 0), b.constant(LOG_WORDS as i32));
        let has_room = b.compare(CompareOp::Le, printed, room);
        b.when(has_room, |b| {
            let place = count(b, record.log, PRINTED, record.words);
            let place = b.binary_const(Add, place, RECORDS as i32);
            record.write(b, place);
        });
        Ok(())
    }

    pub(super) fn assert(&mut self, args: &[Argument], loc: Loc) -> Result<()> {
        let condition = self.number(&args[0])?;
        self.require_bool(condition)?;
        let mut parts = vec![Part::Text(match args.get(1) {
            None => "assertion failed".to_owned(),
            Some((Val::Text(text), _)) => format!("assertion failed: {text}"),
            Some((other, loc)) => return Err(self.expected("a string", other, *loc)),
        })];
        if condition.num == Num::of(true) {
            return Ok(());
        }
        let (shape, holds, mut b) = (self.ty(condition.num).shape, self.value(condition.num), self.emit());
        let (places, never) = (places(&mut b, &shape), b.splat(i32::MAX, &shape));
        let failures = b.select(holds, never, places);
        let first = (0..shape.len()).rev().fold(failures, |tile, axis| b.reduce(ReduceOp::Min, tile, axis));
        let never = b.constant(i32::MAX);
        let fails = b.compare(CompareOp::Lt, first, never);
        parts.extend((!shape.is_empty()).then(|| Part::Position(shape.to_vec())));
        let record = self.record(parts, Vec::from_iter((!shape.is_empty()).then_some(first)), loc)?;
        self.emit().when(fails, |b| {
            let (earlier, zero) = (count(b, record.log, FAILED, 1), b.constant(0));
            let is_first = b.compare(CompareOp::Eq, earlier, zero);
            b.when(is_first, |b| {
                let place = b.constant(FAILURE as i32);
                record.write(b, place);
            });
        });
        Ok(())
    }

    /// Adds a message to the kernel, and the log too if it is the first.
    fn record(&mut self, parts: Vec<Part>, values: Vec<Value>, loc: Loc) -> Result<Record> {
        if self.region == self.kernel.body {
            return Err(
                Diagnostic::at(loc, "`print` and `assert` cannot come before `tiles`").help("move this into the loop")
            );
        } else if self.signature.tensor(LOG).is_some() {
            return Err(Diagnostic::at(
                loc,
                format!("a kernel that prints or asserts cannot have a tensor named `{LOG}`"),
            ));
        }
        let (indices, positions): (_, Vec<_>) = self.tile.iter().cloned().unzip();
        let message = Message { place: format!("{}:{}", self.file, self.line.0), indices, parts };
        let words = message.words();
        if words > LOG_WORDS - RECORDS {
            return Err(Diagnostic::at(
                loc,
                format!("this prints more than the limit of {} numbers", LOG_WORDS - RECORDS),
            ));
        }
        if self.kernel.messages.is_empty() {
            self.kernel.tensors.push(TensorData::dense(LOG.to_owned(), Elem::I32, vec![Dim::Static(LOG_WORDS)], true));
        }
        let head = [Num::of(self.kernel.messages.len() as i32)].into_iter().chain(positions);
        let values = head.map(|num| self.value(num)).chain(values).collect();
        self.kernel.messages.push(message);
        Ok(Record { log: self.kernel.tensors.keys().next_back().expect("the log is the last tensor"), words, values })
    }
}

impl Record {
    fn write(&self, b: &mut Builder, mut place: Value) {
        for &value in &self.values {
            let ty = b.ty(value);
            let (offsets, first) = (places(b, &ty.shape), b.broadcast(place, &[], &ty.shape));
            let at = b.binary(Add, offsets, first);
            b.effect(Op::Store(
                View::new(self.log, vec![if ty.is_scalar() { Index::At(at) } else { Index::Gather(at) }]),
                value,
            ));
            place = b.binary_const(Add, place, ty.elements() as i32);
        }
    }
}

/// Adds to one of the log's counts, and gives what it was.
fn count(b: &mut Builder, log: Tensor, word: u32, more: u32) -> Value {
    let [word, more] = [word, more].map(|number| b.constant(number as i32));
    b.value(Op::Atomic(View::new(log, vec![Index::At(word)]), more, AtomicOp::Add), Type::scalar(Elem::I32))
}

/// The row-major place of each element of a tile.
fn places(b: &mut Builder, shape: &[u32]) -> Value {
    shape.iter().enumerate().fold(b.splat(0, shape), |outer, (axis, &len)| {
        let (own, outer) = (b.iota(len), b.binary_const(Mul, outer, len as i32));
        let own = b.broadcast(own, &[axis], shape);
        b.binary(Add, outer, own)
    })
}

fn words_of(b: &mut Builder, value: Value) -> Vec<Value> {
    match b.ty(value).elem {
        Elem::F32 => vec![b.value(Op::Bitcast(value), b.ty(value).with_elem(Elem::I32))],
        Elem::I64 => [value, b.binary_const(Shr, value, 32i64)].map(|word| b.cast(word, Elem::I32)).into(),
        _ => vec![b.cast(value, Elem::I32)],
    }
}
