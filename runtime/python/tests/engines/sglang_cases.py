"""What is particular to SGLang."""

from unittest import mock

import pytest
import torch
from checkpoints import compressed_int4
from sglang.srt.layers.activation import GeluAndMul
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from steps import TOKENS, assert_left, assert_runs, checkpoint, loaded, rig
from support import assert_close

OAI = {"gemm1_alpha": 1.702, "gemm1_beta": 1.0, "gemm1_clamp_limit": 7.0, "gate_up_interleaved": False}


@pytest.mark.parametrize(
    "options, function",
    [
        ({"activation": "gelu"}, lambda both: GeluAndMul.forward_native(mock.Mock(approximate="none"), both)),
        ({"activation": "gelu_tanh"}, lambda both: GeluAndMul.forward_native(mock.Mock(approximate="tanh"), both)),
        ({"activation": "relu2", "is_gated": False}, lambda up: up.relu().square()),
        (OAI, lambda both: fused_moe.swiglu_no_interleaved_with_alpha_and_limit(both, 1.702, 7.0)),
    ],
)
def test_activations_match_sglangs_own(options, function, log):
    made = checkpoint(is_gated=options.get("is_gated", True))
    assert_runs(loaded(made, **options), made, activation=function)
    # The two forms of GELU are closer than the test's limit.
    assert f"activation={options.get('activation', 'swiglu_oai')}" in log[0].split()


@pytest.mark.parametrize("kind, scale", [("bf16", 2.5), ("compressed_int4", 2.5), ("compressed_mxfp4", 1)])
def test_the_routing_scale_is_applied_unless_the_router_has_applied_it(kind, scale):
    made = checkpoint(kind)
    built = rig.Built(made, routed_scaling_factor=2.5)
    built.load(made)
    with mock.patch("sglang.srt.utils.is_cuda", lambda: True):
        built.finish_loading()
    assert built.layer.should_fuse_routed_scaling_factor_in_topk == (scale == 1)
    assert_runs(built, made, scale=scale)


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"routed_scaling_factor": 2.5}, "a routing scale on a device"),
        ({"no_combine": True, "inplace": False}, "no_combine=True"),
        ({"swiglu_limit": 10}, "swiglu_limit=10"),
        ({"gemm1_clamp_limit": 7.0}, "limit=7.0"),
        ({"is_gated": False}, "is_gated=False"),
        (OAI | {"gemm1_alpha": 1.5}, "alpha=1.5"),
    ],
)
def test_other_options_are_left(options, reason, log):
    assert_left(rig.Built(checkpoint(), **options), log, reason)


@pytest.mark.parametrize(
    "name, value, reason",
    [
        ("moe_runner_backend", "flashinfer_trtllm", "its runner is flashinfer_trtllm"),
        ("moe_a2a_backend", "deepep", "--moe-a2a-backend deepep"),
        ("enable_lora", True, "LoRA"),
        ("enable_eplb", True, "balancing"),
        ("enable_prefill_cp", True, "context parallelism"),
        ("cpu_offload_gb", 1, "offloaded"),
        ("load_format", "sharded_state", "sharded_state"),
    ],
)
def test_other_arguments_of_the_server_are_left(name, value, reason, log):
    built = rig.Built(checkpoint())
    built.settings[name] = value
    assert_left(built, log, reason)


@pytest.mark.parametrize(
    "kind, config, options, reason",
    [
        ("compressed_int4", compressed_int4(symmetric=False), {}, "zero points"),
        ("gptq", {"desc_act": True}, {}, "activation order"),
        ("fp8", {"weight_block_size": [64, 64]}, {}, "FP8 blocks of [64, 64]"),
        ("fp8", None, OAI | {"gate_up_interleaved": True}, "rows that alternate"),
    ],
)
def test_other_layouts_are_left(kind, config, options, reason, log):
    assert_left(rig.Built(checkpoint(kind, config), **options), log, reason)


def test_deterministic_inference_reaches_the_op(log):
    made = checkpoint()
    built = rig.Built(made)
    built.load(made)
    built.settings["enable_deterministic_inference"] = True
    built.finish_loading()
    assert "batch_invariant=true" in log[0]
    assert_runs(built, made)


def test_the_experts_are_traced_with_no_graph_break():
    made = checkpoint()
    built, inputs = loaded(made, routed_scaling_factor=1.0), made.inputs(TOKENS)
    routing = rig.StandardTopKOutput(inputs["topk_weights"], inputs["topk_ids"], None)
    dispatched = built.layer.dispatcher.dispatch(inputs["x"], routing)
    traced = torch.compile(built.layer.run_moe_core, fullgraph=True, backend="eager")
    assert_close(traced(dispatched).hidden_states, made.expected(inputs))
