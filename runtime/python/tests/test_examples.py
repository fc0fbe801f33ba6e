"""Each kernel in examples/ agrees with PyTorch."""

import itertools

import pytest
import torch
from support import DEVICE, ROOT, assert_close, randn
from torch.nn import functional

import tilewright


def example(name):
    return tilewright.kernel(ROOT / f"examples/{name}.tile")


def test_every_example_is_tested():
    assert all(f"test_{file.stem}" in globals() for file in ROOT.glob("examples/*.tile"))


def test_vector_add():
    x, y = randn(2500).float(), randn(2500).float()
    assert torch.equal(example("vector_add")(x, y), x + y)


def test_softmax():
    x = randn(5, 300).float()
    assert_close(example("softmax")(x), x.double().softmax(1), 1e-5)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_softmax_backward(is_compiled):
    # A source of its own, since a backward kernel stays registered for every kernel of the same source.
    softmax = tilewright.kernel((ROOT / "examples/softmax.tile").read_text())
    softmax.register_backward(example("softmax_backward"))
    x, weights = randn(5, 300).float().requires_grad_(), randn(300, 5).float().T
    call = torch.compile(lambda x: softmax(x), fullgraph=True, backend="aot_eager") if is_compiled else softmax
    (found,), (right,) = (torch.autograd.grad(y, x, weights) for y in (call(x), x.softmax(1)))
    assert_close(found, right.double(), 1e-5)
    with pytest.raises(ValueError, match="reads `y`"):
        softmax.register_backward(example("vector_add"))


def test_gemm_bias_gelu():
    a, w, bias = randn(70, 96), randn(50, 96, scale=0.1), randn(50)
    assert_close(example("gemm_bias_gelu")(a, w, bias), functional.gelu(a.double() @ w.double().T + bias))


def test_layer_norm():
    x, gain, bias = randn(5, 300), randn(300), randn(300)
    right = functional.layer_norm(x.double(), [300], gain.double(), bias.double(), 1e-5)
    assert_close(example("layer_norm")(x, gain, bias, 1e-5), right)


def test_attention():
    bounds = [0, 1, 1, 150, 190]
    q, k, v = randn(190, 3, 2, 64).unbind(1)
    out = example("attention")(q, k, v, torch.tensor(bounds, dtype=torch.int32, device=DEVICE), 149)
    for first, end in itertools.pairwise(bounds):
        parts = [it[first:end].transpose(0, 1).double() for it in (q, k, v)]
        assert_close(out[first:end], functional.scaled_dot_product_attention(*parts, is_causal=True).transpose(0, 1))


def test_dropout():
    dropout, x = example("dropout"), randn(40000).float().abs() + 1
    out = dropout(x, 0.25, 1 << 40)
    assert torch.equal(out, dropout(x, 0.25, 1 << 40)) and not torch.equal(out, dropout(x, 0.25, 0))
    assert abs((out == 0).double().mean() - 0.25) < 0.01
    torch.testing.assert_close(out[out != 0], x[out != 0] / 0.75)


def test_int8_gemm():
    a, w = (torch.randint(-128, 128, (rows, 320), dtype=torch.int8, device=DEVICE) for rows in (37, 72))
    a_scale, w_scale = randn(37).float(), randn(72).float()
    assert_close(example("int8_gemm")(a, w, a_scale, w_scale), a.double() @ w.double().T * a_scale[:, None] * w_scale)


def test_kv_write():
    _, key, value = randn(5, 3, 2, 64).unbind(1)
    cache, slots = randn(4, 2, 8, 2, 64), torch.tensor([9, -1, 31, 1 << 35, 0], device=DEVICE)
    right, real = cache.clone(), [0, 2, 4]
    right[slots[real] // 8, :, slots[real] % 8] = torch.stack((key, value), 1)[real]
    example("kv_write")(key, value, slots, *cache.unbind(1))
    assert torch.equal(cache, right)


@pytest.mark.parametrize("length, count", [(100, 6), (128, 40)])
def test_topk(length, count):
    x = randn(9, length, dtype=torch.float32)
    for found, right in zip(example("topk")(x, k=count), x.topk(count), strict=True):
        assert torch.equal(found, right)


def test_sort():
    x = randn(5, 256)
    assert torch.equal(example("sort")(x), x.sort().values)


def test_selective_scan():
    u, delta, b, c, a = (
        randn(2, 50, 24),
        randn(2, 50, 24),
        randn(2, 50, 8),
        randn(2, 50, 8),
        -randn(24, 8).float().abs(),
    )
    step, state, right = functional.softplus(delta.double())[..., None], 0, []
    for t in range(50):
        state = (step[:, t] * a).exp() * state + step[:, t] * u[:, t, :, None] * b[:, t, None]
        right.append((state * c[:, t, None]).sum(-1))
    assert_close(example("selective_scan")(u, delta, a, b, c), torch.stack(right, 1))
