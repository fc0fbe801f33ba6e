"""A tensor that an engine has reordered for its own kernels is refused, however it reaches one of ours."""

from collections.abc import Callable

import pytest
import torch
from support import AXPY, Layer, assert_close, randn

import tilewright


def marked(tensor: torch.Tensor, mark: str = "is_shuffled") -> torch.Tensor:
    copy = tensor.clone()
    setattr(copy, mark, True)
    return copy


@pytest.mark.parametrize(
    "name, mark",
    [
        ("w13", "is_shuffled"),
        ("w2_scale", "is_shuffled"),
        ("w13", "gate_up_interleaved"),
        ("w13", "gate_up_interleave"),
    ],
)
def test_a_mark_counts_at_every_call(name: str, mark: str) -> None:
    layer = Layer("fp8_block")
    inputs, parameter = layer.inputs(7), torch.nn.Parameter(layer.weights[name], requires_grad=False)
    given = inputs | layer.weights | {name: parameter}
    setattr(parameter, mark, False)
    assert_close(tilewright.fused_experts(**given), layer.reference(**inputs), 8e-2)
    # Engines reorder in place, so the call is the same as the one before in all else.
    setattr(parameter, mark, True)
    with pytest.raises(ValueError, match=f"`{name}` has `{mark}` set"):
        tilewright.fused_experts(**given)


def test_other_ops_views_and_copies() -> None:
    layer, axpy = Layer("mxfp4"), tilewright.kernel(AXPY)
    blocks = marked(layer.weights["w2"].unflatten(2, (-1, 16)))
    calls: list[tuple[str, Callable[[], object]]] = [
        ("w", lambda: tilewright.gemm(randn(7, 256), marked(randn(8, 256)))),
        ("w", lambda: tilewright.gemm(randn(7, 256), marked(randn(2, 8, 256))[1])),
        ("w", lambda: tilewright.gemm(randn(7, 256).requires_grad_(), marked(randn(8, 256)))),
        ("x", lambda: axpy(marked(randn(2, 8).float()), 2.0)),
        ("w2", lambda: tilewright.fused_experts(**layer.inputs(7) | layer.weights | {"w2": blocks})),
        ("tensor", lambda: tilewright.prepare(blocks)),
    ]
    for name, call in calls:
        with pytest.raises(ValueError, match=f"`{name}` has `is_shuffled` set"):
            call()


@pytest.mark.parametrize("is_view", [False, True])
def test_compiled_calls(is_view: bool) -> None:
    def model(a: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return tilewright.gemm(a, w[:4] if is_view else w)

    torch.compiler.reset()
    compiled, a, w = torch.compile(model, backend="aot_eager"), randn(7, 256), randn(8, 256)
    assert torch.equal(compiled(a, w), model(a, w))
    with pytest.raises(ValueError, match="`w` has `is_shuffled` set"):
        compiled(a, marked(w))
    torch.compiler.reset()
    with pytest.raises(Exception, match="`w` has `is_shuffled` set"):
        torch.compile(model, backend="aot_eager", fullgraph=True)(a, marked(w))
