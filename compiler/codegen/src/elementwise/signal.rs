//! Signals and waits on one flag: a release store and acquire loads, at the scope of the whole system.

use crate::mlir::{Builder, Predicate, Type, Value};

/// The numbers of the `llvm` dialect's enumeration.
const ACQUIRE: &str = "4";
const RELEASE: &str = "5";

/// Gives the instruction's result, which is zero.
pub fn signal(b: &Builder, flag: Value, value: Value) -> Value {
    b.op("llvm.store", &[value, flag], &[], &[("alignment", "4"), ("ordering", RELEASE)]);
    b.i32(0)
}

/// Polls a flag, and gives 1 if it has not reached `wanted` in time. `nanoseconds` reads a steady clock as an `i64`, and
/// may pause first. It is not called if the first poll succeeds.
pub fn wait(b: &Builder, flag: Value, [wanted, milliseconds]: [Value; 2], nanoseconds: impl Fn() -> Value) -> Value {
    let is_early = || {
        let seen = b.value("llvm.load", &[flag], Type::I32, &[("alignment", "4"), ("ordering", ACQUIRE)]);
        b.compare(Predicate::Lt, b.sub(seen, wanted), b.i32(0))
    };
    let poll = || {
        let deadline = b.add(nanoseconds(), b.mul_const(b.sext(milliseconds, Type::I64), 1_000_000));
        // The clock is read before the flag, so that a thread that was suspended past its deadline looks once more.
        let step = |_: &[Value]| vec![b.compare(Predicate::Lt, nanoseconds(), deadline), is_early()];
        vec![b.while_loop(&[b.bool(true); 2], |it| b.and(it[0], it[1]), step)[1]]
    };
    b.zext(b.if_else(is_early(), &[Type::I1], poll, || vec![b.bool(false)])[0], Type::I32)
}
