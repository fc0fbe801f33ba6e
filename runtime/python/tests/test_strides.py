"""Tensors are taken as PyTorch holds them."""

import pytest
import torch
from support import AXPY, DEVICE, Layer, assert_close, randn, weights

import tilewright

VIEWS = {
    "columns": lambda rows, columns: randn(rows, 3, columns)[:, 1],
    "transposed": lambda rows, columns: randn(columns, rows).T,
    "unaligned": lambda rows, columns: randn(rows, columns + 3)[:, 1:-2],
    "stepped": lambda rows, columns: randn(2 * rows, 2 * columns)[::2, ::2],
    "expanded": lambda rows, columns: randn(1, columns).expand(rows, columns),
}


@pytest.mark.parametrize("name, view", [(name, view) for name in ("a", "w", "out") for view in VIEWS][:-1])
def test_gemm(name, view):
    shapes = {"a": (72, 256), "w": (200, 256), "out": (72, 200)}
    given = {key: (VIEWS[view] if key == name else randn)(*shape) for key, shape in shapes.items()}
    bias, out = randn(400)[::2], given["out"]
    whole = out if out._base is None else out._base
    before, right = whole.clone(), given["a"].double() @ given["w"].double().T + bias
    assert_close(tilewright.gemm(**given, bias=bias), right)
    out.copy_(before.as_strided(out.shape, out.stride(), out.storage_offset()))
    assert torch.equal(whole, before)


def test_column_major_scales():
    given, values = weights("fp8_block", "w", 256, 512)
    a, a_scale = randn(72, 512, dtype=torch.float8_e4m3fn), randn(4, 72).float().T
    given["w_scale"] = given["w_scale"].T.contiguous().T
    right = (a.double() * a_scale.repeat_interleave(128, 1)) @ values.T
    assert_close(tilewright.gemm(a, a_scale=a_scale, **given), right)


def test_gemm_takes_leading_axes():
    w = randn(200, 256)
    for a in (randn(256), randn(2, 3, 256), randn(3, 2, 256).transpose(0, 1), randn(2, 0, 256)):
        out = randn(*a.shape[:-1], 208)[..., :200]
        assert tilewright.gemm(a, w, out=out) is out and torch.equal(out, tilewright.gemm(a, w))
        assert_close(out, a.double() @ w.double().T)
    with pytest.raises(ValueError, match="leading axes do not merge"):
        tilewright.gemm(randn(2, 3, 256), w, out=randn(3, 2, 200).transpose(0, 1))


@pytest.mark.parametrize("tokens", [1, 40])
def test_fused_experts_on_views_and_16_bit_weights(tokens):
    layer = Layer()
    given = layer.inputs(tokens)
    given["x"], given["topk_weights"] = randn(tokens, 512)[:, 256:], given["topk_weights"].bfloat16()
    given["topk_ids"] = given["topk_ids"].long().T.contiguous().T
    w13 = layer.weights["w13"].mT.contiguous().mT
    assert_close(tilewright.fused_experts(**given, w13=w13, w2=layer.weights["w2"]), layer.reference(**given))


def test_disjoint_views_of_one_buffer_are_taken_and_others_are_not():
    axpy, memory = tilewright.kernel(AXPY), randn(6, 24).float()
    x, y, out = memory.split(8, 1)
    right = torch.cat((x, y, 2 * x + y), 1)
    axpy(x, 2, y, out)
    assert torch.equal(memory, right)
    with pytest.raises(ValueError, match="`y` and `out` overlap"):
        axpy(x, 2, y, memory[:, 15:23])
    with pytest.raises(ValueError, match=r"`out` is written, but its strides .* overlap"):
        axpy(x, 2, y, torch.zeros(8, device=DEVICE).expand(6, 8))
    assert torch.equal(memory, right)


def test_views_under_torch_compile():
    axpy, qkv = tilewright.kernel(AXPY), randn(6, 24).float()
    both = torch.compile(lambda qkv: axpy(qkv[:, 8:16], 2, (qkv[:, :8].T + 1).T), fullgraph=True)
    assert torch.equal(both(qkv), 2 * qkv[:, 8:16] + (qkv[:, :8] + 1))
