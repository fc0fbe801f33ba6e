//! The clock of a wait. A kernel imports nothing, so it makes the system calls of x86-64 Linux itself.

use crate::mlir::{Builder, Type, Value};

const NANOSLEEP: i64 = 35;
const CLOCK_GETTIME: i64 = 228;
const MONOTONIC: i64 = 1;

const PAUSE_NANOSECONDS: i64 = 20_000;

/// Sleeps briefly, since the peer may need this core. Then it gives the time in nanoseconds.
pub fn pause_and_read(b: &Builder) -> Value {
    let call = |number, first, second| {
        let constraints = "={rax},0,{rdi},{rsi},~{rcx},~{r11},~{memory}";
        b.asm("syscall", constraints, &[b.i64(number), first, second], &[Type::I64]);
    };
    // A `timespec`.
    let seconds = b.alloca(16, 8);
    let nanoseconds = b.offset_const(seconds, 8);
    b.store(b.i64(0), seconds, 8);
    b.store(b.i64(PAUSE_NANOSECONDS), nanoseconds, 8);
    call(NANOSLEEP, seconds, b.i64(0));
    call(CLOCK_GETTIME, b.i64(MONOTONIC), seconds);
    b.add(b.mul_const(b.load(Type::I64, seconds, 8), 1_000_000_000), b.load(Type::I64, nanoseconds, 8))
}
