"""What cannot be computed as it is given raises an exception that names the argument."""

import pytest
import torch
from support import DEVICE, Layer, needs_gpu, randn, weights

import tilewright


def without_memory(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    "name, make, error, words",
    [
        ("a", lambda: randn(7, 256).to_sparse(), ValueError, "sparse"),
        ("a", lambda: randn(7, 256)._neg_view(), ValueError, "negated"),
        ("a", lambda: without_memory(randn(7, 256)), ValueError, "no memory"),
        ("a", lambda: randn(7, 256).float(), ValueError, "bf16 or f16"),
        ("a", lambda: randn(7, 256).double(), TypeError, "float64"),
        ("a", lambda: randn(7, 256).long(), ValueError, "bf16 or f16"),
        ("w", lambda: randn(1, 200, 256), ValueError, "rank"),
        ("a", lambda: randn(7, 256).to("meta"), ValueError, "meta"),
        ("a", lambda: None, ValueError, "missing"),
        ("w", lambda: randn(200, 256).to("meta"), ValueError, "meta"),
        ("w", lambda: randn(200, 256).half(), ValueError, "bf16"),
        ("w", lambda: randn(200, 128), ValueError, "K = 256"),
        ("w", lambda: [[1.0]], TypeError, "list"),
        ("w_scale", lambda: randn(2, 2).float(), ValueError, "takes no tensor"),
        ("out", lambda: randn(1, 200).expand(7, 200), ValueError, "overlap"),
        ("out", lambda: randn(8, 200), ValueError, "M = 7"),
        ("out", lambda: randn(7, 200).half(), ValueError, "f16"),
    ],
)
def test_gemm(name, make, error, words):
    with pytest.raises(error, match=f"`{name}`") as raised:
        tilewright.gemm(**{"a": randn(7, 256), "w": randn(200, 256), name: make()})
    assert words in str(raised.value)


@pytest.mark.parametrize(
    "name, change",
    [
        ("topk_weights", lambda tensor: tensor.int()),
        ("topk_ids", lambda tensor: tensor.float()),
        ("w2", lambda tensor: tensor.view(torch.float8_e4m3fnuz)),
        ("w13_scale", lambda tensor: None),
        ("w2_scale", lambda tensor: tensor.flatten()[:4]),
    ],
)
def test_fused_experts(name, change):
    layer = Layer("fp8_block")
    given = layer.inputs(7) | layer.weights
    with pytest.raises(ValueError, match=f"`{name}`"):
        tilewright.fused_experts(**given | {name: change(given[name])})


def test_sizes_that_disagree_are_all_shown():
    layer = Layer()
    with pytest.raises(ValueError, match=r"w13 \[4, 256, 256\] bf16, w2 \[4, 128, 256\] bf16"):
        tilewright.fused_experts(**layer.inputs(7), **layer.weights | {"w2": randn(4, 128, 256)})


def test_an_unknown_activation():
    layer = Layer()
    with pytest.raises(ValueError, match="activation=relu"):
        tilewright.fused_experts(**layer.inputs(7), **layer.weights, activation="relu")


@pytest.mark.parametrize("format", ["bf16", "fp8_block"])
def test_out_may_not_overlap_an_input(format):
    (given, _), memory = weights(format, "w", 200, 256), randn(2 * 7 * 256)
    a, before = memory[: 7 * 256].view(7, 256), memory.clone()
    with pytest.raises(ValueError, match="`a` and `out` overlap"):
        tilewright.gemm(a, **given, out=memory[7 * 256 - 8 :][:1400].view(7, 200))
    assert torch.equal(memory, before)
    tilewright.gemm(a, **given, out=memory[7 * 256 :][:1400].view(7, 200))


@needs_gpu
def test_tensors_on_the_wrong_device():
    with pytest.raises(ValueError, match="`w` is on the device cpu"):
        tilewright.gemm(randn(7, 256), randn(200, 256).cpu())


def test_a_gradient_is_never_dropped_in_silence():
    a, w = randn(7, 256), torch.nn.Parameter(randn(200, 256))
    out = tilewright.gemm(a, w)
    with torch.no_grad():
        assert torch.equal(out, tilewright.gemm(a, w))
    with pytest.raises(RuntimeError, match="`gemm` has no backward pass"):
        (out.sum() + w.sum()).backward()
    with pytest.raises(ValueError, match="`w` requires a gradient"):
        tilewright.gemm(a, w, out=randn(7, 200))


def test_autograd_notices_that_out_was_overwritten():
    out = randn(7, 200)
    loss = (torch.ones(1, device=DEVICE, requires_grad=True) * out).sum()
    tilewright.gemm(randn(7, 256), randn(200, 256), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        tilewright.gemm(randn(7, 256), randn(200, 256), out=randn(7, 200))
