"""What is particular to vLLM."""

import dataclasses
from unittest import mock

import pytest
import torch
from steps import TOKENS, assert_left, assert_runs, checkpoint, loaded, rig
from support import assert_close
from vllm import envs
from vllm.model_executor.layers import activation
from vllm.model_executor.model_loader import reload

ACTIVATIONS = [
    ({"activation": "gelu"}, lambda both: activation.GeluAndMul.forward_native(mock.Mock(approximate="none"), both)),
    (
        {"activation": "relu2_no_mul"}
        | ({"is_act_and_mul": False} if rig.IS_OLD else {"ckpt_names": ("up", "down", None)}),
        lambda up: activation.ReLUSquaredActivation.forward_native(None, up),
    ),
]
LEFT = [
    ({"swiglu_limit": 10.0}, "limit=10.0"),
    ({"activation": "swiglustep"}, "swiglustep"),
    ({"settings": {"load_config.load_format": "sharded_state"}}, "sharded_state"),
    ({"settings": {"offload_config.uva.cpu_offload_gb": 1}}, "offloaded"),
]
if not rig.IS_OLD:
    OAI = {"activation": "swigluoai_uninterleave", "swiglu_alpha": 1.702, "swiglu_beta": 1.0, "swiglu_limit": 7.0}
    OAI_MODULE = mock.Mock(alpha=1.702, beta=1.0, swiglu_limit=7.0)
    ACTIVATIONS += [(OAI, lambda both: activation.SiluAndMulWithClamp.forward_native(OAI_MODULE, both))]
    TANH_MODULE = mock.Mock(approximate="tanh")
    ACTIVATIONS += [({"activation": "gelu_tanh"}, lambda both: activation.GeluAndMul.forward_native(TANH_MODULE, both))]
    LEFT += [(OAI | {"swiglu_alpha": 1.5}, "alpha=1.5"), ({"activation_situ_beta": 4.0}, "activation_situ_beta=4.0")]


@pytest.mark.parametrize("options, function", ACTIVATIONS)
def test_activations_match_vllms_own(options, function, log):
    made = checkpoint(is_gated="no_mul" not in options["activation"])
    assert_runs(loaded(made, **options), made, activation=function)
    # The two forms of GELU are closer than the test's limit.
    assert ("gelu_tanh" in log[0]) == (options["activation"] == "gelu_tanh")


@pytest.mark.parametrize("options, reason", LEFT)
def test_other_options_are_left(options, reason, log):
    assert_left(rig.Built(checkpoint(), **options), log, reason)


@pytest.mark.parametrize(
    "field, value, reason",
    [("dp_size", 2, "data, context"), ("sp_size", 2, "sequence parallelism"), ("enable_eplb", True, "balancing")],
)
def test_other_parallelism_is_left(field, value, reason, log):
    built = rig.Built(checkpoint())
    setattr(built.layer.moe_config.moe_parallel_config, field, value)
    assert_left(built, log, reason)


@pytest.mark.parametrize("field, value", [("is_lora_enabled", True), ("moe_backend", "batched_triton")])
def test_other_kernels_are_left(field, value, log):
    built = rig.Built(checkpoint())
    setattr(built.layer.moe_config, field, value)
    assert_left(built, log, str(value))


def test_a_field_that_a_later_release_adds_is_refused_once_it_is_set(log):
    built = rig.Built(checkpoint())
    config = built.layer.moe_config
    config.__class__ = dataclasses.make_dataclass("Later", [("rotation", int, 0)], bases=(type(config),))
    config.rotation = 1
    assert_left(built, log, "rotation=1")


def test_fp8_blocks_that_the_gate_does_not_fill_are_left(log):
    """vLLM has two blocks of scales for these 192 rows, as the op expects, but the second starts at row 96."""
    built = rig.Built(checkpoint("fp8"))
    layer, config = built.layer, built.layer.moe_config
    config.intermediate_size_per_partition_unpadded = 96
    layer.w13_weight.data, layer.w2_weight.data = layer.w13_weight[:, :192].clone(), layer.w2_weight[..., :96].clone()
    assert_left(built, log, "96 gate rows")


def test_shared_experts_and_the_routing_scale_are_applied_once():
    made, shared = checkpoint(), torch.nn.Linear(256, 256, dtype=torch.bfloat16).requires_grad_(False)
    if rig.IS_OLD:
        scaling = {"apply_routed_scale_to_output": True}
    else:
        scaling = {"routed_scale_mode": rig.fused_moe.layer.RoutedScaleMode.OUTPUT_FP16_GUARD}
    with mock.patch.object(envs, "VLLM_DISABLE_SHARED_EXPERTS_STREAM", True):
        built = loaded(made, shared_experts=shared, routed_scaling_factor=2.5, **scaling)
    inputs = made.inputs(TOKENS)
    assert_close(built(**inputs), 2.5 * made.expected(inputs) + shared(inputs["x"]).double(), made.limit)


def test_vllms_reloading_converts_the_new_weights_in_place():
    first, second = checkpoint("gptq"), checkpoint("gptq", seed=1)
    built = rig.Built(first)
    reload.record_metadata_for_reloading(built.module)
    built.load(first)
    built.finish_loading()
    address = built.layer.w13_qweight.data_ptr()
    reload.initialize_layerwise_reload(built.module)
    built.load(second)
    reload.finalize_layerwise_processing(built.module, mock.Mock())
    assert_runs(built, second)
    assert built.layer.w13_qweight.data_ptr() == address


def test_batch_invariance_reaches_the_op(log):
    made = checkpoint()
    built = rig.Built(made)
    built.load(made)
    with mock.patch.object(envs, "VLLM_BATCH_INVARIANT", True):
        built.finish_loading()
    assert "batch_invariant=true" in log[0]
    assert_runs(built, made)


def test_the_compile_cache_depends_on_the_variable():
    """The compiled graph pads the input of some of vLLM's kernels, and not ours."""
    assert envs.compile_factors()["TILEWRIGHT_MOE"] == "1"
