//! What a kernel that is shaped like attention gets, however it is spelt.

use crate::scheduled;
use tilewright_ir::{Engine, Kernel, Op, Owner, parse, verify};

const TWO_GROUPS: &str = "warps=8,stages=2,lag=1";

/// A loop of two dots, over the rows `slot` of a cache, whose scores are kept where `mask` holds.
fn source(slot: &str, mask: &str) -> String {
    format!(
        "dyn S
        kernel attend(q: [S, 64] f16, k: [S, 64] f16, v: [S, 64] f16, ids: [S] i32, far: i32, out: mut [S, 64] f32) {{
            for m in tiles(S by 128) {{
                let (rows, last) = (q[m, :], positions(m)[:, None])
                var acc: [128, 64] f32 = 0
                for n in range(S by 64) {{
                    let key = positions(n)
                    acc += f16(where({mask}, rows @ k[{slot}, :].T, 0)) @ v[{slot}, :]
                }}
                out[m, :] = acc
            }}
        }}"
    )
}

fn kernel(slot: &str, mask: &str, schedule: &str) -> Kernel {
    scheduled(&source(slot, mask), schedule).unwrap().kernel
}

/// Of each loop that starts matrix instructions, whether it also masks their results.
fn masked_loops(kernel: &Kernel) -> Vec<bool> {
    let own = |op: &Op| match *op {
        Op::For { body, .. } => Some(kernel.regions[body].insts.iter().map(|&inst| &kernel.insts[inst].op)),
        _ => None,
    };
    let loops =
        kernel.ops(kernel.body).filter_map(own).filter(|ops| ops.clone().any(|op| matches!(op, Op::Mma { .. })));
    loops.map(|mut ops| ops.any(|op| matches!(op, Op::Select(_, a, _) if kernel.ty(*a).shape.len() == 2))).collect()
}

#[test]
fn only_the_edges_of_a_loop_are_masked() {
    let cases: [(&str, &[bool]); 7] = [
        ("key <= last", &[false, true]),
        ("!(last + far < key)", &[false, true]),
        ("key < S && key / 1 <= minimum(last, far)", &[false, true]),
        ("key <= last && last - key < 300", &[true, false, true]),
        ("key <= last || key < far", &[true]),
        ("key % 3 <= ids[m][:, None]", &[true]),
        ("ids[n] > 0", &[true]),
    ];
    for (mask, expected) in cases {
        assert_eq!(masked_loops(&kernel("n", mask, TWO_GROUPS)), expected, "{mask}");
    }
}

#[test]
fn a_bias_or_an_additive_mask_keeps_the_overlap() {
    let scores = "exp2(rows @ k[n, :].T * 0.1 + where(key <= last, 0.0, -1e6))";
    let source = source("n", "true").replace("where(true, rows @ k[n, :].T, 0)", scores);
    let kernel = scheduled(&source, &format!("{TWO_GROUPS},pingpong=1")).unwrap().kernel;
    assert_eq!(masked_loops(&kernel), [false, true]);
}

#[test]
fn gathered_runs_are_copied_by_tma() {
    let cases = [
        ("ids[key / 16] * 16 + key % 16", Some(16)),
        ("where(key < far, (key & 7) + (ids[key >> 3] << 3), -1)", Some(8)),
        ("where(key >= far && key < S, ids[key / 256] * 300 + key % 256, -5)", Some(32)),
        ("key + far", Some(32)),
        ("ids[key / 4] * 4 + key % 4", None),
        ("ids[(key + far) / 16] * 16 + (key + far) % 16", None),
        ("where(ids[n] > 0, key, -1)", None),
        ("ids[n]", None),
    ];
    for (slot, expected) in cases {
        let kernel = kernel(slot, "key <= last", TWO_GROUPS);
        let run = |op: &Op| match op {
            Op::Copy { from, engine, .. } if kernel.tensors[from.tensor].name == "k" => {
                Some(matches!(engine, Engine::Tma { .. }).then_some(from.mode.run))
            }
            _ => None,
        };
        assert_eq!(kernel.ops(kernel.body).find_map(run), Some(expected), "{slot}");
    }
}

#[test]
fn a_turn_covers_both_dots_and_no_wait_for_them() {
    let kernel = kernel("n", "key <= last", &format!("{TWO_GROUPS},pingpong=1"));
    let letter = |op: &Op| match op {
        Op::TakeTurn => Some('['),
        Op::PassTurn => Some(']'),
        Op::Mma { .. } => Some('m'),
        Op::MmaWait { .. } => Some('w'),
        _ => None,
    };
    assert_eq!(kernel.ops(kernel.body).filter_map(letter).collect::<String>(), "mw[mm]ww[mm]wwmw");
    let blocking = parse(&kernel.to_string().replacen("take_turn", "take_turn\nbarrier", 1)).unwrap();
    assert!(verify(&blocking).unwrap_err().to_string().contains("cannot be part of a turn"));
    for schedule in ["warps=4,stages=2,lag=1,pingpong=1", "warps=8,stages=2,pingpong=1"] {
        let refusal = scheduled(&source("n", "key <= last"), schedule).unwrap_err();
        assert!(refusal.reason.contains("`pingpong` needs"), "{schedule}: {}", refusal.reason);
    }
}

#[test]
fn a_step_neither_finishes_a_running_sum_nor_stores_an_unchanged_operand() {
    let source = crate::ATTENTION.replace("q[m, :]", "f16(q[m, :] * 0.5)");
    let kernel = scheduled(&source, "swap=1,stages=2").unwrap().kernel;
    let has_mma = |body| kernel.regions[body].insts.iter().any(|&inst| matches!(kernel.insts[inst].op, Op::Mma { .. }));
    let step = kernel.ops(kernel.body).find_map(|op| op.regions().into_iter().find(|&body| has_mma(body))).unwrap();
    // Only the weights pass through shared memory.
    assert_eq!(kernel.ops(step).filter(|op| matches!(op, Op::SharedStore { .. })).count(), 1);
    let is_in_thread = |op: &Op| match *op {
        Op::Reduce { value, axis, .. } => {
            Some(kernel.layout(value).unwrap().digits(axis).iter().all(|digit| digit.owner == Owner::Register))
        }
        _ => None,
    };
    assert_eq!(kernel.ops(step).filter_map(is_in_thread).collect::<Vec<_>>(), [true]);
}
