//! Products in tensor memory. Each test plants a fault in a scheduled kernel's text, and the interpreter must find it.

use crate::{ATTENTION, GEMM, outputs, scheduled_for, target};
use tilewright_ir::parse;

const LAGGING: &str = "BM=128,BN=64,BK=64,stages=2,lag=1";

fn text(source: &str, schedule: &str) -> String {
    let text = scheduled_for(&target("sm_100a"), source, schedule).unwrap().kernel.to_string();
    assert!(text.contains("tmem.mma") && run(&text).is_ok(), "{text}");
    text
}

fn run(text: &str) -> Result<Vec<u8>, String> {
    outputs(&parse(text).map_err(|fault| fault.to_string())?, 256)
}

fn assert_faults(text: &str, cause: &str) {
    let fault = run(text).expect_err(text);
    assert!(fault.contains(cause), "{fault}");
}

#[test]
fn one_block_and_a_pair_give_hoppers_result() {
    let expected = outputs(&scheduled_for(&target("sm_90a"), GEMM, LAGGING).unwrap().kernel, 256);
    for schedule in [LAGGING, "BM=128,BN=256,BK=64,warps=8,across=2,stages=2,cluster=2"] {
        assert!(run(&text(GEMM, schedule)) == expected, "{schedule}");
    }
}

#[test]
fn sums_that_are_read_with_no_wait_are_a_fault() {
    assert_faults(
        &text(GEMM, LAGGING).replace("mma_wait pending 0", "mma_wait pending 1"),
        "an incomplete mma writes these columns",
    );
}

#[test]
fn a_slot_that_is_released_before_its_product_completes_is_a_fault() {
    assert_faults(&text(GEMM, LAGGING).replace("mma_wait pending 1", "mma_wait pending 2"), "incomplete mma");
}

#[test]
fn a_leak_and_a_use_without_columns_are_faults() {
    let text = text(GEMM, LAGGING);
    assert_faults(&text.replace("tmem.free", ""), "without freeing its tensor memory");
    assert_faults(&text.replace("tmem.allocate columns 64", "tmem.allocate columns 32"), "not allocated");
}

#[test]
fn no_access_to_tensor_memory_can_do_without_the_barriers() {
    for text in [text(GEMM, LAGGING), text(ATTENTION, "stages=2")] {
        for access in ["tmem.load", "tmem.free"] {
            let before = &text[..text.find(access).unwrap()];
            let place = before.rfind(" barrier\n").unwrap();
            assert_faults(&(text[..place].to_owned() + &text[place + " barrier".len()..]), "there is no barrier");
        }
    }
}
