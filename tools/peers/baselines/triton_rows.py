"""Memory-bound kernels, as in Triton's tutorials. Each launcher takes the case's tensors, and then a config."""

import torch
import triton
import triton.language as tl

from harness.jit import jit


@jit
def softmax_kernel(x: tl.tensor, out: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr) -> None:
    column = tl.arange(0, BLOCK)
    at = tl.program_id(0) * N + column
    row = tl.load(x + at, mask=column < N, other=-float("inf")).to(tl.float32)
    weight = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, weight * (1 / tl.sum(weight, 0)), mask=column < N)


def softmax(x: torch.Tensor, out: torch.Tensor, warps: int) -> None:
    softmax_kernel[(len(x),)](x, out, x.shape[1], triton.next_power_of_2(x.shape[1]), num_warps=warps)


@jit
def top_and_total(x: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    top, total = -3e38, 0.0
    for start in range(0, N, BLOCK):
        column = start + tl.arange(0, BLOCK)
        logit = tl.load(x + column, mask=column < N, other=-float("inf")).to(tl.float32)
        new = tl.maximum(top, tl.max(logit, 0))
        total = total * tl.exp(top - new) + tl.sum(tl.exp(logit - new), 0)
        top = new
    return top, total


@jit
def softmax_long_kernel(x: tl.tensor, out: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * N
    top, total = top_and_total(x + row, N, BLOCK)
    share = 1 / total
    for start in range(0, N, BLOCK):
        column = start + tl.arange(0, BLOCK)
        logit = tl.load(x + row + column, mask=column < N).to(tl.float32)
        tl.store(out + row + column, tl.exp(logit - top) * share, mask=column < N)


def softmax_long(x: torch.Tensor, out: torch.Tensor, block: int, warps: int) -> None:
    softmax_long_kernel[(len(x),)](x, out, x.shape[1], block, num_warps=warps)


@jit
def cross_entropy_kernel(x: tl.tensor, label: tl.tensor, loss: tl.tensor, N: tl.constexpr, BLOCK: tl.constexpr) -> None:
    m = tl.program_id(0).to(tl.int64)
    top, total = top_and_total(x + m * N, N, BLOCK)
    tl.store(loss + m, top + tl.log(total) - tl.load(x + m * N + tl.load(label + m)).to(tl.float32))


def cross_entropy(x: torch.Tensor, label: torch.Tensor, loss: torch.Tensor, block: int, warps: int) -> None:
    cross_entropy_kernel[(len(x),)](x, label, loss, x.shape[1], block, num_warps=warps)


@jit
def add_rms_norm_kernel(
    x: tl.tensor, residual: tl.tensor, gain: tl.tensor, out: tl.tensor, added: tl.tensor, N: tl.constexpr
) -> None:
    at = tl.program_id(0) * N + tl.arange(0, N)
    y = tl.load(x + at).to(tl.float32) + tl.load(residual + at).to(tl.float32)
    tl.store(added + at, y)
    tl.store(out + at, y * tl.rsqrt(tl.sum(y * y, 0) / N + 1e-6) * tl.load(gain + tl.arange(0, N)).to(tl.float32))


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, gain: torch.Tensor, out: torch.Tensor, added: torch.Tensor, warps: int
) -> None:
    add_rms_norm_kernel[(len(x),)](x, residual, gain, out, added, x.shape[1], num_warps=warps)


@jit
def layer_norm_kernel(x: tl.tensor, gain: tl.tensor, bias: tl.tensor, out: tl.tensor, N: tl.constexpr) -> None:
    column = tl.arange(0, N)
    y = tl.load(x + tl.program_id(0) * N + column).to(tl.float32)
    y -= tl.sum(y, 0) / N
    y *= tl.rsqrt(tl.sum(y * y, 0) / N + 1e-5)
    tl.store(
        out + tl.program_id(0) * N + column,
        y * tl.load(gain + column).to(tl.float32) + tl.load(bias + column).to(tl.float32),
    )


def layer_norm(x: torch.Tensor, gain: torch.Tensor, bias: torch.Tensor, out: torch.Tensor, warps: int) -> None:
    layer_norm_kernel[(len(x),)](x, gain, bias, out, x.shape[1], num_warps=warps)


@jit
def transpose_kernel(
    x: tl.tensor, out: tl.tensor, M: tl.constexpr, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
) -> None:
    m, n = tl.program_id(1) * BM + tl.arange(0, BM), tl.program_id(0) * BN + tl.arange(0, BN)
    tile = tl.load(x + m[:, None] * N + n[None, :], mask=(m[:, None] < M) & (n[None, :] < N))
    tl.store(out + n[:, None] * M + m[None, :], tile.T, mask=(n[:, None] < N) & (m[None, :] < M))


def transpose(x: torch.Tensor, out: torch.Tensor, bm: int, bn: int, warps: int) -> None:
    transpose_kernel[(triton.cdiv(x.shape[1], bn), triton.cdiv(len(x), bm))](x, out, *x.shape, bm, bn, num_warps=warps)
