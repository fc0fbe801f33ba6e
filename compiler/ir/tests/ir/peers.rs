//! Signals and waits at the scheduled level, where one thread acts for a whole block.

use crate::assert_fault;
use std::sync::atomic::AtomicU8;
use tilewright_ir::{Bytes, Fault, Peers, Trial, interpret, parse};

const KERNEL: &str = "kernel meet(inbox: mut [1] i32, flags: mut [1] i32) {
  partition warps 0..+4 {
    store inbox[0], 7
    barrier // releases
    %0 = atomic_signal flags[0], 1 : i32
    %1 = atomic_wait flags[0], 1, 0 : i32
    barrier // acquires
    %2 = load inbox[0] : i32
  }
}";

fn run(text: &str) -> Result<(), Fault> {
    let (memory, peers) = (<[[AtomicU8; 4]; 2]>::default(), Peers::default());
    let mut tensors = memory.each_ref().map(|bytes| Bytes::Shared(bytes, &peers, 0));
    interpret(&parse(text).unwrap(), &mut tensors, &[], &Trial::default())
}

#[test]
fn a_barrier_must_precede_a_signal_and_follow_a_wait() {
    assert_eq!(run(KERNEL), Ok(()));
    assert_fault(run(&KERNEL.replace("barrier // releases", "")), "no barrier between an access and this signal");
    assert_fault(run(&KERNEL.replace("barrier // acquires", "")), "no barrier between a wait and this access");
}
