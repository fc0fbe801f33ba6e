"""What the plug-in must do in every engine."""

import ast
import importlib
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from checkpoints import GptOss, compressed_int4
from steps import TOKENS, assert_left, assert_runs, checkpoint, loaded, rig
from support import assert_close

import tilewright
from tilewright._plugins import experts

plugin = importlib.import_module(f"tilewright._plugins.{rig.NAME}")


@pytest.mark.parametrize("kind", rig.KINDS)
def test_each_kind_of_checkpoint_gives_the_reference(kind, log):
    made = checkpoint(kind)
    built = loaded(made)
    assert len(log) == 1 and f"format={made.format}" in log[0], log
    assert_runs(built, made)


@pytest.mark.parametrize("format, backend", [("bf16", "auto"), ("mxfp4", "auto"), ("mxfp4", "marlin")])
def test_gpt_oss_runs_at_the_sizes_of_its_checkpoint(format, backend, log):
    """The engines pad the intermediate size of MXFP4 weights, and for Marlin the hidden size too."""
    made = GptOss(format)
    built = loaded(made, settings={rig.BACKEND: backend}, **rig.GPT_OSS)
    assert "hidden=160 intermediate=160" in log[0], log
    assert_runs(built, made, activation=rig.gpt_oss_activation)
    # The rows must not be reordered twice.
    built.finish_loading()
    assert_runs(built, made, activation=rig.gpt_oss_activation)


def test_mxfp4_weights_that_were_loaded_into_the_padding_are_kept():
    made = GptOss("mxfp4", intermediate=192)
    made.intermediate = 160
    built = loaded(made, **rig.GPT_OSS)
    assert_runs(built, made, activation=rig.gpt_oss_activation)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("kind", ["bf16", "awq"])
def test_a_tensor_parallel_rank_gives_its_part(kind, rank):
    made = checkpoint(kind, intermediate=256)
    with rig.as_rank(rank, is_expert_parallel=False) as options:
        assert_runs(loaded(made, **options), made, columns=slice(128 * rank, 128 * rank + 128))


@pytest.mark.parametrize("rank", [0, 1])
def test_an_expert_parallel_rank_gives_its_part(rank):
    made = checkpoint()
    with rig.as_rank(rank, is_expert_parallel=True) as options:
        assert_runs(loaded(made, **options), made, experts=[2 * rank, 2 * rank + 1])


def test_padding_rows_and_an_empty_batch_give_nothing():
    made = checkpoint()
    built, inputs = loaded(made), made.inputs(TOKENS)
    inputs["topk_ids"][-2:] = -1
    assert_close(built(**inputs), made.expected(inputs))
    assert built(**made.inputs(0)).shape == (0, 256)


def test_an_update_in_place_takes_effect():
    built, other = loaded(checkpoint()), checkpoint(seed=1)
    built.load(other)
    assert_runs(built, other)


def test_an_update_of_converted_weights_is_refused():
    made = checkpoint("awq")
    with pytest.raises(RuntimeError, match="has converted this MoE weight"):
        loaded(made).load(made)


def test_a_call_takes_its_schedule_from_a_table(tables, caplog, log):
    """The line that the plug-in logs has the settings to tune with."""
    made = checkpoint()
    built = loaded(made)
    settings = dict(re.findall(r"(\w+)=(\w+)", log[0]))
    tilewright.tune("moe", tokens=[TOKENS], budget=1, device="cpu", **settings)
    with caplog.at_level("INFO", "tilewright"):
        assert_runs(built, made)
    assert f"from the table {tables}" in caplog.text


def test_the_buckets_are_compiled_while_loading_and_only_for_the_first_layer():
    made = checkpoint()
    with mock.patch.object(experts, "fused_experts") as op, mock.patch.object(experts, "COMPILED", set()):
        for _ in range(2):
            loaded(made, settings={rig.MOST_TOKENS: 100})
    assert [len(call.args[0]) for call in op.mock_calls] == [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 100]


@pytest.mark.parametrize("kind, name", [("bf16", "w2_weight"), ("gptq", "w13_qweight"), ("fp8", "w2_weight_scale_inv")])
@pytest.mark.parametrize("mark", ["is_shuffled", "gate_up_interleaved"])
def test_reordered_weights_are_left(kind, name, mark, log):
    built = rig.Built(checkpoint(kind))
    setattr(getattr(built.layer, name), mark, True)
    assert_left(built, log, f"{name} has `{mark}` set")


@pytest.mark.parametrize(
    "kind, config, reason",
    [
        ("fp8", {"weight_block_size": None}, "one scale for each tensor"),
        ("gptq", {"bits": 8}, "8-bit weights"),
        ("gptq", {"group_size": -1}, "group_size=-1"),
        ("compressed_int4", compressed_int4(num_bits=8), "8-bit weights"),
    ],
)
def test_other_formats_are_left(kind, config, reason, log):
    assert_left(rig.Built(checkpoint(kind, config)), log, reason)


def test_routing_weights_on_the_input_are_left_and_that_is_said_once(log):
    for _ in range(2):
        assert_left(rig.Built(checkpoint(), apply_router_weight_on_input=True), log, "input")


def test_an_unknown_parameter_is_left(log):
    built = rig.Built(checkpoint())
    built.layer.w2_rotation = torch.nn.Parameter(torch.ones(4), requires_grad=False)
    assert_left(built, log, "its parameter w2_rotation")


def test_a_subclass_of_a_known_method_is_left(log):
    built = rig.Built(checkpoint())
    method = built.layer.quant_method
    method.__class__ = type(type(method).__name__, (type(method),), {"__module__": "vendor"})
    assert_left(built, log, "the class vendor.UnquantizedFusedMoEMethod")


def test_a_layer_that_the_op_refuses_is_left_unconverted(log):
    made = checkpoint("awq")
    built = rig.Built(made)
    built.load(made)
    built.layer.w2_scales.data = built.layer.w2_scales.data.float()
    assert_left(built, log, "`fused_experts` refuses it")


def test_a_layer_that_was_left_is_not_taken_after_the_engine_has_repacked_it(log):
    built = rig.Built(checkpoint())
    built.layer.w2_weight.is_shuffled = True
    assert_left(built, log, "is_shuffled")
    built.layer.w2_weight.is_shuffled = False
    assert_left(built, log, "is_shuffled")


def test_a_model_that_reads_the_weights_itself_is_left(log):
    built = eval("build(made)", {"__name__": f"{rig.NAME}.models.ergo.moe", "build": rig.Built, "made": checkpoint()})
    assert_left(built, log, "the model ergo has code of its own")


def test_every_model_that_reads_the_weights_itself_is_known():
    root, found = Path(importlib.import_module(rig.NAME).__file__).parent, set()
    for folder in rig.MODELS:
        for path in (root / folder).rglob("*.py"):
            name, text = path.relative_to(root / folder).parts[0].removesuffix(".py"), path.read_text()
            if name not in found and re.search(r"\.w13_|\.moe_kernel", text):
                names = {node.attr for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Attribute)}
                found |= {name for it in names if it.startswith("w13_") or it == "moe_kernel"}
    assert found
    assert found - plugin.BYPASSING_MODELS == rig.HARMLESS_MODELS
