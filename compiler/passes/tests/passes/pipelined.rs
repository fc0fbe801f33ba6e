//! Loops on the targets that have no partitions.

use crate::{ATTENTION, GEMM, outputs, scheduled_for, target};
use tilewright_ir::{Kernel, Layout, Op, Operand, Region};
use tilewright_passes::geometry::Tiling;

const TILE: &str = "BM=64,BN=64,BK=64";

#[test]
fn an_accumulator_feeds_the_next_dot_and_its_other_operand_is_turned_on_the_way_in() {
    for name in ["sm_80", "gfx942", "gfx950", "gfx1201", "gfx1250"] {
        let kernel = scheduled_for(&target(name), ATTENTION, "stages=2").unwrap().kernel;
        assert!(!kernel.ops(kernel.body).any(|op| matches!(op, Op::Convert(_) | Op::SharedLoad(_))), "{name}");
    }
}

#[test]
fn tiles_are_all_visited_in_any_order_among_chiplets() {
    let run = |fields| {
        let kernel = scheduled_for(&target("gfx942"), GEMM, &format!("BM=16,BN=64,BK=256,{fields}")).unwrap().kernel;
        outputs(&kernel, 5 * 16).unwrap()
    };
    assert!(run("chiplet_run=2,band=2") == run("") && run("chiplet_run=3") == run(""));
}

/// The body of the loop that multiplies.
fn main_loop(kernel: &Kernel) -> Region {
    let multiplies = |region: &Region| {
        kernel.regions[*region].insts.iter().any(|&inst| matches!(kernel.insts[inst].op, Op::Mma { .. }))
    };
    kernel.nested_regions(kernel.body).into_iter().find(multiplies).unwrap()
}

#[test]
fn the_interpreter_misses_no_barrier_of_a_loop_and_no_wait_for_a_copy() {
    for (name, stages, barriers) in [("gfx950", 1, 2), ("gfx950", 3, 1), ("gfx942", 2, 2), ("gfx942", 3, 1)] {
        let kernel = scheduled_for(&target(name), GEMM, &format!("{TILE},stages={stages}")).unwrap().kernel;
        assert!(outputs(&kernel, 64).is_ok());
        let body = main_loop(&kernel);
        let mut found = kernel.regions[body].insts.clone();
        found.retain(|&inst| matches!(kernel.insts[inst].op, Op::PipelineBarrier { .. }));
        assert_eq!(found.len(), barriers, "{name} {stages}");
        for inst in found {
            let (mut without, mut hasty) = (kernel.clone(), kernel.clone());
            without.regions[body].insts.retain(|&other| other != inst);
            assert!(outputs(&without, 64).unwrap_err().contains("no barrier has shown"));
            if let Op::PipelineBarrier { pending: Some(pending), .. } = &mut hasty.insts[inst].op {
                *pending += 1;
                assert!(outputs(&hasty, 64).unwrap_err().contains("that the slot is full"));
            }
        }
    }
}

/// The bytes of all banks together, and the lanes whose 16-byte reads shared memory serves at once.
fn phases(name: &str) -> (u32, Vec<Vec<u32>>) {
    let (bytes, fours): (u32, &[&[u32]]) = match name {
        "gfx942" => (128, &[&[0, 5], &[1, 4], &[2, 7], &[3, 6]]),
        "gfx950" => (256, &[&[0, 3, 5, 6], &[1, 2, 4, 7]]),
        _ => (128, &[&[0, 1], &[2, 3], &[4, 5], &[6, 7]]),
    };
    let halves = (0..target(name).gpu().unwrap().lanes).step_by(32);
    let lanes =
        |half: u32, fours: &[u32]| fours.iter().flat_map(|four| (0..4).map(move |i| half + 4 * four + i)).collect();
    (bytes, halves.flat_map(|half| fours.iter().map(move |fours| lanes(half, fours))).collect())
}

/// Whether two lanes of a phase read different bytes of one bank, given the place of `[row, column]`.
fn conflicts(name: &str, layout: &Layout, per_read: usize, place: impl Fn(u32, u32) -> u32) -> bool {
    let (banks, phases) = phases(name);
    layout.register_coordinates().into_iter().step_by(per_read).any(|own| {
        phases.iter().any(|lanes| {
            let at = |&lane: &u32| {
                place(own[0] + layout.thread_offset(0, 1, lane), own[1] + layout.thread_offset(1, 1, lane))
            };
            let places: Vec<u32> = lanes.iter().map(at).collect();
            places.iter().any(|a| places.iter().any(|b| a != b && a % banks == b % banks))
        })
    })
}

#[test]
fn operands_are_read_without_bank_conflicts() {
    for name in ["gfx942", "gfx950", "gfx1151", "gfx1201"] {
        for (elem, depth) in [("bf16", 32), ("bf16", 64), ("bf16", 128), ("e4m3", 64), ("e4m3", 128)] {
            let (target, source) = (target(name), GEMM.replace("256] bf16", &format!("256] {elem}")));
            let scheduled = scheduled_for(&target, &source, &format!("BM=64,BN=64,BK={depth},across=2")).unwrap();
            let kernel = &scheduled.kernel;
            let Some(Op::Mma { a, b, plan, .. } | Op::ScaledMma { a, b, plan, .. }) =
                kernel.ops(kernel.body).find(|op| !op.slots_read().is_empty())
            else {
                panic!("{kernel}")
            };
            for (side, operand) in [a, b].into_iter().enumerate() {
                let Operand::Shared { slot, transposed: false } = operand else { panic!("{kernel}") };
                let (buffer, layout) =
                    (&kernel.buffers[slot.buffer], Tiling::of(target.gpu().unwrap(), *plan).operand(side, false));
                let per_read = 16 / buffer.elem.bytes();
                assert!(layout.run(1).is_multiple_of(per_read));
                let case = format!("{name} {elem} {depth} {side}");
                assert!(!conflicts(name, &layout, per_read as usize, |row, at| buffer.byte_offset(row, at)), "{case}");
                assert!(conflicts(name, &layout, per_read as usize, |row, at| buffer.plain_offset(row, at)), "{case}");
            }
        }
    }
}

#[test]
fn other_targets_knobs_are_refused_by_name() {
    for knob in ["pingpong=1", "queue=1", "cluster=2", "stream=1", "chiplet_run=2"] {
        let refusal = scheduled_for(&target("sm_80"), GEMM, &format!("{TILE},stages=2,{knob}")).unwrap_err();
        assert!(refusal.reason.contains(&format!("`{}`", &knob[..knob.len() - 2])), "{refusal}");
    }
}

#[test]
fn overlapped_reads_streamed_weights_and_split_loops_change_no_sum() {
    let run = |fields| outputs(&scheduled_for(&target("gfx950"), GEMM, fields).unwrap().kernel, 70).unwrap();
    for fields in [
        "BM=64,BN=64,BK=64,stages=2,lag=1",
        "BM=64,BN=64,BK=128,stages=4,lag=1,split=2",
        "BM=128,BN=64,BK=32,warps=8,stages=3,lag=1,pingpong=1",
        "BM=16,BN=64,BK=64,stages=2,stream=1",
        "BM=16,BN=64,BK=64,split=3",
        // There are 160 tiles, and the workspace has 64 slots.
        "BM=16,BN=16,BK=64,warps=1,split=32",
    ] {
        assert!(run(fields) == run(TILE), "{fields}");
    }
}

#[test]
fn clusters_that_share_loads_split_their_loop_through_the_workspace() {
    let adding = GEMM.replace("bf16(acc)", "bf16(acc + out[m, n])");
    let run = |fields| outputs(&scheduled_for(&target("sm_90a"), &adding, fields).unwrap().kernel, 170).unwrap();
    // The three rows of tiles leave a spare block. With BN=8 there are 96 tiles, and the workspace has 64 slots.
    for fields in ["BM=64,BN=64,BK=64,stages=3,cluster=2,split=3", "BM=64,BN=8,BK=64,cluster=2,cluster_axis=1,split=32"]
    {
        assert!(run(fields) == run(TILE), "{fields}");
    }
}

#[test]
fn staggered_warps_need_both_barriers_of_a_step() {
    let fields = "BM=128,BN=64,BK=32,warps=8,stages=3,lag=1,pingpong=1";
    let mut kernel = scheduled_for(&target("gfx950"), GEMM, fields).unwrap().kernel;
    let body = main_loop(&kernel);
    let is_last = |kernel: &Kernel, inst| matches!(kernel.insts[inst].op, Op::PipelineBarrier { pending: None, .. });
    kernel.regions[body].insts =
        kernel.regions[body].insts.iter().copied().filter(|&inst| !is_last(&kernel, inst)).collect();
    assert!(outputs(&kernel, 64).unwrap_err().contains("no barrier has shown"));
    // One would do if the warps kept together.
    for region in kernel.nested_regions(kernel.body) {
        kernel.regions[region].insts.retain(|&inst| !matches!(kernel.insts[inst].op, Op::Stagger | Op::Unstagger));
    }
    assert!(outputs(&kernel, 64).is_ok());
}

#[test]
fn without_clusters_a_split_loop_comes_before_the_accesses_to_what_is_written() {
    let split = |source: &str| scheduled_for(&target("gfx942"), source, &format!("{TILE},split=2"));
    let adding = GEMM.replace("= bf16(acc)", "= bf16(acc + out[m, n])");
    let whole = scheduled_for(&target("gfx942"), &adding, TILE).unwrap().kernel;
    assert!(outputs(&split(&adding).unwrap().kernel, 70).unwrap() == outputs(&whole, 70).unwrap());
    let refusal = split(&GEMM.replace("f32 = 0", "f32 = f32(out[m, n])")).unwrap_err();
    assert!(refusal.reason.contains("to follow it"), "{refusal}");
}
