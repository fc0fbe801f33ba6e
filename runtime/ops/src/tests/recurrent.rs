//! What the recurrent layers infer, and what they refuse.

use super::{jit, op, refused, settings, zeros};
use crate::{HostTensor, Op};
use tilewright_device::Device;
use tilewright_jit::Choice;

#[test]
fn groups_are_inferred_from_the_packed_rows() {
    for (name, text) in [
        ("gated_delta_prefill", "tokens=5 heads=6 key_heads=3 head_dim=16 value_dim=8"),
        ("mamba2_decode", "tokens=5 heads=6 groups=2 head_dim=8 state_dim=16"),
    ] {
        let given = op(name, text).unwrap();
        let inferred = Op::infer(name, &settings(""), &[given.inputs(), given.outputs()].concat()).unwrap();
        assert_eq!((inferred.key(), inferred.tokens()), (given.key(), 5));
        refused(Op::infer(name, &settings(""), given.inputs()), "tensor `states` is missing");
    }
}

#[test]
fn impossible_sizes_are_refused() {
    refused(op("gated_delta_decode", "tokens=1 heads=4 key_heads=3 head_dim=8"), "a multiple of `key_heads`");
    refused(op("mamba2_prefill", "tokens=1 heads=4 groups=0 head_dim=8 state_dim=8"), "`groups` must be at least 1");
    refused(op("mamba2_decode", "tokens=1 heads=4 groups=1 head_dim=8 state_dim=0"), "one row and one column");
    refused(op("causal_conv_decode", "tokens=1 channels=8 width=1"), "`width` must be at least 2");
}

#[test]
fn a_bad_batch_is_refused_by_name() {
    let (op, device) =
        (op("causal_conv_prefill", "tokens=8 seqs=2 slots=3 channels=4 width=4").unwrap(), Device::interpreter());
    let ready = op.compile(&jit(&device), &Choice::Model).unwrap();
    let run = |name: &str, values: [i32; 2]| {
        let good = [("slots", [2, 0]), ("lengths", [3, 9]), ("query_starts", [0, 3]), ("query_counts", [3, 5])];
        let indices = good.into_iter().chain([(name, values)]);
        let mut inputs = zeros(&op);
        inputs.extend(indices.map(|(name, values)| (name.to_owned(), HostTensor::from_i32(&[2], &values))));
        ready.run(&device, &inputs)
    };
    run("slots", [-1, -1]).unwrap();
    refused(run("slots", [2, 3]), "`slots[1]` is 3, but should be at least 0 and below 3, or -1 for padding");
    refused(run("slots", [2, 2]), "`slots[1]` is 2, but should be different from `slots[0]`");
    refused(run("lengths", [2, 9]), "`lengths[0]` is 2, but should be at least 3");
    refused(run("query_counts", [-1, 5]), "`query_counts[0]` is -1");
    refused(run("query_starts", [0, 4]), "`query_starts[1]` is 4, but should be where 5 of the 8 rows start");
    refused(run("query_starts", [0, 2]), "`query_starts[1]` is 2, but should be outside sequence 0");
}

#[test]
fn bad_runs_are_refused_by_name() {
    let (op, device) =
        (op("causal_conv_decode", "tokens=3 channels=4 width=4 runs=true").unwrap(), Device::interpreter());
    let ready = op.compile(&jit(&device), &Choice::Model).unwrap();
    let run = |runs: [[i32; 2]; 3], slots: [i32; 3]| {
        let mut inputs = zeros(&op);
        inputs.insert("runs".into(), HostTensor::from_i32(&[3, 2], runs.as_flattened()));
        inputs.extend(
            [("slots", slots), ("lengths", [1; 3])].map(|(name, it)| (name.into(), HostTensor::from_i32(&[3], &it))),
        );
        ready.run(&device, &inputs)
    };
    run([[2, 1], [0, 0], [1, 1]], [2, -1, 0]).unwrap();
    run([[1, 1], [0, 0], [1, 1]], [2, -1, -1]).unwrap();
    refused(run([[4, 1], [0, 0], [0, 0]], [2, -1, -1]), "`runs[0, 0]` is 4, but should be from 1 to the 3 rows");
    refused(run([[2, 1], [0, 0], [0, 0]], [2, -1, 0]), "`runs[2, 0]` is 0");
    refused(run([[2, 3], [0, 0], [1, 1]], [2, -1, 0]), "`runs[0, 1]` is 3, but should be from 1 to the run's 2 rows");
    refused(run([[2, 1], [1, 1], [1, 1]], [2, -1, 0]), "`runs[1, 0]` is 1, but should be 0");
    refused(run([[2, 1], [0, 0], [1, 1]], [2, 1, 0]), "`slots[1]` is 1, but should be -1");
}
