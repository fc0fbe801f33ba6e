"""examples/serve_sglang.py against SGLang's own source, which is read and not imported: it needs a GPU's libraries."""

import ast
import importlib.util
import inspect
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from support import ROOT, Layer, assert_close

SGLANG = importlib.util.find_spec("sglang")
pytestmark = pytest.mark.skipif(not SGLANG, reason="needs SGLang's package")
RUNNER = "sglang.srt.layers.moe.moe_runner"


def path_of(module):
    return Path(SGLANG.submodule_search_locations[0]).parent / f"{module.replace('.', '/')}.py"


def definition(module, name):
    return next(it for it in ast.parse(path_of(module).read_text()).body if getattr(it, "name", "") == name)


@pytest.fixture
def hooked(monkeypatch):
    """SGLang's `fused_experts` once its own registry has applied the hook, and a mock of the kernels that it calls."""
    monkeypatch.setitem(sys.modules, "sglang.cli.main", MagicMock(spec=["main"]))
    assert definition("sglang.cli.main", "main")
    registry = SimpleNamespace(**runpy.run_path(str(path_of("sglang.srt.plugins.hook_registry"))))
    monkeypatch.setitem(sys.modules, "sglang.srt.plugins.hook_registry", registry)
    runpy.run_path(str(ROOT / "examples/serve_sglang.py"))
    [(target, [(kind, hook, _)])] = registry.HookRegistry._hooks.items()
    theirs = MagicMock()
    names = {"inplace_fused_experts": theirs, "outplace_fused_experts": theirs}
    exec("from __future__ import annotations\n" + ast.unparse(definition(*target.rsplit(".", 1))), names)
    return registry._wrap_fn(names["fused_experts"], hook, kind), theirs


def arguments(layer, inputs, config, **options):
    """The keyword arguments that SGLang's runner passes, with its defaults."""
    caller = definition(f"{RUNNER}.triton", "fused_experts_none_to_triton")
    [call] = [it for it in ast.walk(caller) if isinstance(it, ast.Call) and ast.unparse(it.func) == "fused_experts"]
    assert not call.args
    given = {it.arg: False if it.arg.startswith(("use_", "per_", "fuse_")) else None for it in call.keywords}
    fields = [it for it in definition(f"{RUNNER}.base", "MoeRunnerConfig").body if isinstance(it, ast.AnnAssign)]
    defaults = {it.target.id: ast.literal_eval(it.value) for it in fields}
    assert config.keys() <= defaults.keys() and options.keys() <= given.keys()
    assert "topk_weights: torch.Tensor\n    topk_ids" in ast.unparse(
        definition("sglang.srt.layers.moe.topk", "StandardTopKOutput")
    )
    topk = MagicMock(topk_weights=inputs["topk_weights"], topk_ids=inputs["topk_ids"])
    topk.__iter__.return_value = [topk.topk_weights, topk.topk_ids, None]
    tensors = {"hidden_states": inputs["x"].clone(), "w1": layer.weights["w13"], "w2": layer.weights["w2"]}
    return given | tensors | options | {"topk_output": topk, "moe_runner_config": SimpleNamespace(**defaults | config)}


@pytest.mark.parametrize(
    "format, inplace, scale", [("bf16", True, None), ("bf16", False, 2.5), ("fp8_block", True, 2.5)]
)
def test_usual_layers_run_on_tilewright(hooked, format, inplace, scale):
    (fused_experts, theirs), layer, options = hooked, Layer(format), {}
    if format == "fp8_block":
        options = {"w1_scale": layer.weights["w13_scale"], "w2_scale": layer.weights["w2_scale"]}
        options |= {"use_fp8_w8a8": True, "block_shape": [128, 128]}
    inputs = layer.inputs(7)
    given = arguments(layer, inputs, {"inplace": inplace, "routed_scaling_factor": scale}, **options)
    out = fused_experts(**given)
    assert_close(out, (scale or 1) * layer.reference(**inputs), 8e-2 if options else 1e-2)
    assert torch.equal(given["hidden_states"], out if inplace else inputs["x"]) and not theirs.called


@pytest.mark.parametrize(
    "flags, applies",
    [({"_is_cuda"}, True), ({"_is_hip"}, True), ({"_is_hip", "_use_aiter"}, False), ({"_has_vllm_ops"}, False)],
)
def test_the_routing_scale_is_applied_where_sglang_would_apply_it(hooked, flags, applies):
    (fused_experts, _), layer, kernels = hooked, Layer(), MagicMock()
    module = inspect.unwrap(fused_experts).__globals__
    every = ["_is_cuda", "_is_musa", "_is_hip", "_is_xpu", "_use_aiter", "_has_vllm_ops"]
    module |= {flag: flag in flags for flag in every} | {"_use_moe_sum_reduce_torch_compile": lambda _: False}
    module |= {
        name: getattr(kernels, name) for name in ["moe_sum", "moe_sum_reduce", "moe_sum_reduce_triton", "vllm_ops"]
    }
    combine = definition(f"{RUNNER}.triton_utils.fused_moe", "moe_combine_topk")
    exec("from __future__ import annotations\n" + ast.unparse(combine), module)
    module["moe_combine_topk"](torch.zeros(7, 2, 8), None, 2.5)
    [(_, passed, _)] = kernels.mock_calls
    assert (passed[2:] == (2.5,)) == applies

    inputs = layer.inputs(7)
    out = fused_experts(**arguments(layer, inputs, {"routed_scaling_factor": 2.5}))
    assert_close(out, (2.5 if applies else 1) * layer.reference(**inputs))


def test_shuffled_weights_are_refused(hooked):
    (fused_experts, _), layer = hooked, Layer()
    layer.weights["w2"].is_shuffled = True
    with pytest.raises(ValueError, match="`w2` has `is_shuffled` set"):
        fused_experts(**arguments(layer, layer.inputs(7), {}))


@pytest.mark.parametrize(
    "config, options",
    [
        ({"activation": "gelu_tanh"}, {}),
        ({"is_gated": False}, {}),
        ({"no_combine": True, "inplace": False}, {}),
        ({"apply_router_weight_on_input": True}, {}),
        ({"gemm1_alpha": 1.702}, {}),
        ({"gemm1_clamp_limit": 7.0}, {}),
        ({"swiglu_limit": 10}, {}),
        ({}, {"b1": torch.zeros(4, 256)}),
        ({}, {"fuse_swiglu_interleaved": True}),
        ({}, {"use_fp8_w8a8": True, "w1_scale": torch.ones(4), "w2_scale": torch.ones(4)}),
    ],
)
def test_other_layers_are_left_to_sglang(hooked, config, options):
    (fused_experts, theirs), layer = hooked, Layer()
    fused_experts(**arguments(layer, layer.inputs(7), config, **options))
    assert theirs.called


def test_sglang_reads_no_field_of_the_config_that_the_example_does_not_know():
    theirs = ast.walk(definition(f"{RUNNER}.triton_utils.fused_moe", "fused_experts"))
    read = {it.attr for it in theirs if isinstance(it, ast.Attribute) and ast.unparse(it.value) == "moe_runner_config"}
    example = (ROOT / "examples/serve_sglang.py").read_text()
    # The first two say only whether ids may be -1. The others matter only with `gemm1_alpha` or `no_combine`.
    harmless = {"num_experts", "num_local_experts", "gate_up_interleaved", "no_combine_keep_router_weight"}
    assert {field for field in read if field not in example} == harmless
