//! The facts that the passes rely on, each against an enumeration or the interpreter.

use crate::{parse_schedule, prepared, specialized};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::collections::HashSet;
use tilewright_ir::{BufferData, Bytes, Elem, Kernel, Layout, Scalar, Trial, interpret};
use tilewright_passes::geometry::copy_layout;

/// The coordinates of each of a thread's registers.
fn held(layout: &Layout, warp: u32, lane: u32) -> Vec<Vec<u32>> {
    let place =
        |offsets: Vec<u32>| (0..).zip(offsets).map(|(axis, at)| at + layout.thread_offset(axis, warp, lane)).collect();
    layout.register_coordinates().into_iter().map(place).collect()
}

#[test]
fn copies_fill_a_slot_once_and_without_bank_conflicts() {
    for swizzle in [32, 64, 128] {
        let buffer = BufferData {
            pad: 0,
            elem: Elem::Bf16,
            rows: 64,
            columns: 128,
            swizzle,
            slots: 1,
            pipeline: None,
            offset: 0,
            stride: 0,
        };
        let layout = copy_layout(&buffer, 2, crate::target("sm_90a").gpu().unwrap(), 4);
        let mut written = HashSet::new();
        for (warp, register) in
            (0..4).flat_map(|warp| (0..layout.registers() as usize).step_by(8).map(move |r| (warp, r)))
        {
            let at = |lane| held(&layout, warp, lane).swap_remove(register);
            let units: Vec<u32> = (0..32).map(at).map(|at| buffer.byte_offset(at[0], at[1]) / 16).collect();
            // Eight lanes' 16-byte accesses are served together.
            assert!(units.chunks(8).all(|lanes| lanes.iter().map(|unit| unit % 8).collect::<HashSet<_>>().len() == 8));
            assert!(units.into_iter().all(|unit| written.insert(unit)));
        }
        assert_eq!(written, (0..buffer.slot_bytes() / 16).collect());
    }
}

fn integer_expression() -> impl Strategy<Value = String> {
    let leaves = ["i", "iota(8)", "n", "ROWS", "0", "1", "2", "3", "8", "31", "(-1)", "(-6)", "65536", "2147483647"];
    let operators = ["+", "-", "*", "/", "%", "&", "|", "^", "<<", ">>"];
    // Arithmetic on literals alone is the front end's business, so each gets a run-time zero.
    let leaf = proptest::sample::select(leaves.to_vec()).prop_map(|leaf| format!("(i * 0 + {leaf})"));
    leaf.prop_recursive(4, 24, 2, move |inner| {
        let pair = (inner.clone(), inner);
        prop_oneof![
            4 => (pair.clone(), proptest::sample::select(operators.to_vec())).prop_map(|((a, b), op)| format!("({a} {op} {b})")),
            1 => pair.clone().prop_map(|(a, b)| format!("minimum({a}, {b})")),
            1 => pair.clone().prop_map(|(a, b)| format!("maximum({a}, {b})")),
            2 => (pair, proptest::sample::select(vec!["<", "<=", "==", "!="])).prop_map(|((a, b), op)| format!("i32({a} {op} {b})")),
        ]
    })
}

fn output(kernel: &Kernel, n: i32) -> Vec<u8> {
    let mut out = vec![0; 3 * 8 * 4];
    let args: Vec<Scalar> = kernel.args.values().map(|arg| if arg.is_dim { 3 } else { n }.into()).collect();
    interpret(kernel, &mut [Bytes::Write(&mut out)], &args, &Trial::default()).unwrap();
    out
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_default_layout_holds_every_element(shape in prop::collection::vec(1u32..14, 1..4), vector in 0u32..4, warps in 1u32..13) {
        let layout = Layout::coalesced(&shape, 1 << vector, 32, warps);
        let all = (0..warps * 32).flat_map(|thread| held(&layout, thread / 32, thread % 32));
        let inside: HashSet<_> = all.filter(|at| at.iter().zip(&shape).all(|(at, size)| at < size)).collect();
        prop_assert_eq!(inside.len() as u32, shape.iter().product::<u32>());
    }

    #[test]
    fn a_reshaped_layout_moves_no_element(sizes in prop::array::uniform3(prop::sample::select(vec![1u32, 2, 3, 8, 32])), warps in 1u32..5) {
        let (from, to) = ([sizes[0] * sizes[1], sizes[2]], [sizes[0], sizes[1] * sizes[2]]);
        let layout = Layout::coalesced(&from, 4, 32, warps);
        if let Some(reshaped) = layout.reshaped(&from, &to) {
            let flat = |layout, columns: u32, thread: u32| held(layout, thread / 32, thread % 32).iter().map(|at| at[0] * columns + at[1]).collect::<Vec<_>>();
            prop_assert!((0..warps * 32).all(|thread| flat(&layout, from[1], thread) == flat(&reshaped, to[1], thread)));
        } else {
            prop_assert!(sizes.contains(&3) || warps == 3, "{layout} is all powers of two");
        }
    }

    #[test]
    fn simplifying_changes_no_integer(expression in integer_expression(), n in prop_oneof![-9..9, any::<i32>()]) {
        let source = format!("dyn ROWS\nkernel k(out: mut [ROWS, 8] i32, n: i32) {{ for i in tiles(ROWS) {{ out[i, :] = {expression} }} }}");
        let schedule = parse_schedule("");
        prop_assert_eq!(output(&prepared(&source, &schedule).unwrap().kernel, n), output(&specialized(&source, &schedule), n));
    }
}
