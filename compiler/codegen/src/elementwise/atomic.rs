//! Atomics on one element, with relaxed ordering unless they signal or wait.

use super::Elementwise;
use super::signal::{signal, wait};
use crate::mlir::{Attributes, Type, Value};
use tilewright_ir::{AtomicOp, Elem};

/// `monotonic`, in the `llvm` dialect's enumeration.
const RELAXED: &str = "2";

impl Elementwise<'_> {
    /// Returns the old value. `operands` are the value, and the second operand if it has one. A wait reads `clock`.
    pub fn atomic(
        &self,
        op: AtomicOp,
        elem: Elem,
        pointer: Value,
        operands: &[Value],
        scope: Attributes,
        clock: impl Fn() -> Value,
    ) -> Value {
        let (b, value) = (self.b, operands[0]);
        // The numbers of the `llvm` dialect's enumeration.
        let kind = match (op, elem.is_float()) {
            (AtomicOp::Signal, _) => return signal(b, pointer, value),
            (AtomicOp::Wait(_), _) => return wait(b, pointer, [value, operands[1]], clock),
            (AtomicOp::CompareSwap(_), _) => return self.compare_swap(pointer, [operands[1], value], scope).0,
            (_, true) if !value.ty.is_float() => return self.add_by_swapping(elem, pointer, value, scope),
            (AtomicOp::Add, false) => "1",
            (AtomicOp::Max, false) => "7",
            (AtomicOp::Min, false) => "8",
            (AtomicOp::Add, true) => "11",
            (AtomicOp::Max, true) => "13",
            (AtomicOp::Min, true) => "14",
        };
        b.value(
            "llvm.atomicrmw",
            &[pointer, value],
            value.ty,
            &[&[("bin_op", kind), ("ordering", RELAXED)], scope].concat(),
        )
    }

    /// Gives the old value, and whether it was the expected one.
    fn compare_swap(&self, pointer: Value, [expected, new]: [Value; 2], scope: Attributes) -> (Value, Value) {
        let (b, orderings) = (self.b, [("success_ordering", RELAXED), ("failure_ordering", RELAXED)]);
        let operands = [pointer, b.to_bits(expected), b.to_bits(new)];
        let results =
            b.op_packed("llvm.cmpxchg", &operands, &[operands[1].ty, Type::I1], &[&orderings, scope].concat());
        (b.bitcast(results[0], new.ty), results[1])
    }

    /// For floats that are held as integers.
    fn add_by_swapping(&self, elem: Elem, pointer: Value, addend: Value, scope: Attributes) -> Value {
        let (b, widen) = (self.b, |value| self.cast(value, elem, Elem::F32));
        let attempt = |carried: &[Value]| {
            let sum = self.cast(b.add(widen(carried[0]), widen(addend)), Elem::F32, elem);
            let (old, is_done) = self.compare_swap(pointer, [carried[0], sum], scope);
            vec![old, b.xor(is_done, b.bool(true))]
        };
        b.while_loop(&[b.zero(addend.ty), b.bool(true)], |carried| carried[1], attempt)[0]
    }
}
