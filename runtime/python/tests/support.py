"""Random tensors in each format, and float64 references."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[3]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
FORMATS = ["bf16", "f16", "fp8_block", "mxfp4", "mxfp8", "nvfp4", "int4", "int8", "fp8_channel"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)

AXPY = """
dyn M
tune ROWS in [4, 16]
kernel axpy(x: [M, N] f32, alpha: f32, y?: [M, N] f32, out: mut [M, N] f32) {
    for m in tiles(M by ROWS) {
        if has(y) { out[m, :] = alpha * x[m, :] + y[m, :] } else { out[m, :] = alpha * x[m, :] }
    }
}
"""
HISTOGRAM = """
dyn COUNT
tune CHUNK in [64, 256]
kernel histogram(values: [COUNT] i32, counts: mut [BINS] i32, total: mut [1] i32) {
    for i in tiles(COUNT by CHUNK) {
        atomic_add(counts[where(positions(i) < COUNT, values[i], -1)], 1)
        atomic_add(total[where(positions(i) < COUNT, 0, -1)], 1)
    }
}
"""


def randn(*shape, dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(shape) * scale).to(dtype).to(DEVICE)


def int4_weights(_, name, shape):
    codes, groups = torch.randint(16, shape, dtype=torch.uint8), (*shape[:-1], shape[-1] // 64)
    scale, zero = ((0.2 + torch.rand(groups)) / 64).bfloat16(), torch.randint(6, 10, groups, dtype=torch.uint8)
    values = (codes.double() - zero.repeat_interleave(64, -1)) * scale.repeat_interleave(64, -1)
    return {name: codes[..., ::2] | codes[..., 1::2] << 4, f"{name}_scale": scale, f"{name}_zero": zero}, values


def row_scaled_weights(format, name, shape):
    codes = (32 * torch.randn(shape)).clamp(-128, 127).to(torch.int8 if format == "int8" else torch.float8_e4m3fn)
    scale = (0.2 + torch.rand(*shape[:-1], 1)) / 512
    return {name: codes, f"{name}_scale": scale}, codes.double() * scale


def weights(format, name, *shape):
    """The arguments that hold random weights, and the weights' values."""
    *outer, n, k = shape
    if format in ("bf16", "f16"):
        codes = randn(*shape, dtype=torch.float16 if format == "f16" else torch.bfloat16, scale=k**-0.5)
        return {name: codes}, codes.double()
    if format in ("int4", "int8", "fp8_channel"):
        given, values = (int4_weights if format == "int4" else row_scaled_weights)(format, name, shape)
        return {key: tensor.to(DEVICE) for key, tensor in given.items()}, values.to(DEVICE)
    if format in ("mxfp4", "nvfp4"):
        codes = torch.randint(256, (*outer, n, k // 2), dtype=torch.uint8)
        values = E2M1[torch.stack((codes & 15, codes >> 4), -1).flatten(-2).long()]
    else:
        codes = (3 * torch.randn(shape)).to(torch.float8_e4m3fn)
        values = codes.double()
    given = {name: codes}
    if format == "fp8_block":
        scale = given[f"{name}_scale"] = (0.2 + torch.rand(*outer, -(-n // 128), k // 128)) / 32
        values *= scale.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :n, :]
    elif format == "nvfp4":
        scale = given[f"{name}_scale"] = (0.2 + torch.rand(*outer, n, k // 16)).to(torch.float8_e4m3fn)
        second = given[f"{name}_scale_2"] = (0.5 + torch.rand(outer)) / 32
        values *= scale.double().repeat_interleave(16, -1) * second[..., None, None]
    else:
        scale = given[f"{name}_scale"] = torch.randint(120, 123, (*outer, n, k // 32), dtype=torch.uint8)
        values *= torch.exp2(scale.double() - 127).repeat_interleave(32, -1)
    return {key: tensor.to(DEVICE) for key, tensor in given.items()}, values.to(DEVICE)


def silu_and_mul(gate, up):
    return torch.nn.functional.silu(gate) * up


class Layer:
    """Four experts, of which each token takes two."""

    def __init__(self, format="bf16"):
        self.dtype = torch.float16 if format == "f16" else torch.bfloat16
        (first, self.w13), (second, self.w2) = weights(format, "w13", 4, 256, 256), weights(format, "w2", 4, 256, 128)
        self.weights = first | second

    def inputs(self, tokens):
        scores, ids = randn(tokens, 4, dtype=torch.float32).topk(2)
        return {"x": randn(tokens, 256, dtype=self.dtype), "topk_weights": scores.softmax(-1), "topk_ids": ids.int()}

    def reference(self, x, topk_weights, topk_ids, activation=silu_and_mul, w13_bias=None):
        out = torch.zeros_like(x, dtype=torch.float64)
        for expert in range(len(self.w13)):
            both = x.double() @ self.w13[expert].T + (0 if w13_bias is None else w13_bias[expert].double())
            share = (topk_weights * (topk_ids == expert)).sum(1, keepdim=True)
            out += share * (activation(*both.chunk(2, 1)) @ self.w2[expert].T)
        return out


def assert_close(out, reference, limit=1e-2):
    """Row by row, so that one bad token cannot hide among many."""
    assert out.shape == reference.shape
    error, size = (out.double() - reference).norm(dim=-1), reference.norm(dim=-1)
    assert (error <= limit * size).all(), (error / size).max()


def python(*words, **options):
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, timeout=240, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
