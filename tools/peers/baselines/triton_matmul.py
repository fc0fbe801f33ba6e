"""A Triton GEMM that uses TMA, with three endings. Each launcher takes the case's tensors, and then a config."""

from typing import Any

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from harness.jit import jit

describe = TensorDescriptor.from_tensor


@jit
def place(
    tile: tl.tensor, M: tl.constexpr, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Gives a tile's matrix, and its first row and column there. Tiles are visited in bands of 8."""
    rows, columns = tl.cdiv(M, BM), tl.cdiv(N, BN)
    batch, tile = tile // (rows * columns), tile % (rows * columns)
    first = tile // (8 * columns) * 8
    height = tl.minimum(rows - first, 8)
    return batch, (first + tile % height) * BM, tile % (8 * columns) // height * BN


@jit
def matmul_kernel(
    a: tl.tensor_descriptor,
    w: tl.tensor_descriptor,
    other: tl.tensor,
    out: tl.tensor_descriptor,
    TILES: tl.constexpr,
    STEP: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    KIND: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    for tile in tl.range(tl.program_id(0), TILES, STEP, flatten=STEP < TILES):
        batch, m, n = place(tile, M, N, BM, BN)
        acc, up = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            rows = a.load([batch * M + m, k])
            if KIND == "bmm":
                acc = tl.dot(rows, w.load([batch * K + k, n]), acc)
            else:
                acc = tl.dot(rows, w.load([n, k]).T, acc)
            if KIND == "swiglu":
                up = tl.dot(rows, other.load([n, k]).T, up)
        if KIND == "gelu":
            acc += tl.load(other + n + tl.arange(0, BN)).to(tl.float32)[None, :]
            acc = 0.5 * acc * (1 + tl.erf(acc * 0.7071067811865476))
        if KIND == "swiglu":
            acc = acc * tl.sigmoid(acc) * up
        out.store([batch * M + m, n], acc.to(out.dtype))


def matmul(
    kind: str,
    a: torch.Tensor,
    w: torch.Tensor,
    other: torch.Tensor | None,
    out: torch.Tensor,
    bm: int,
    bn: int,
    warps: int,
    stages: int,
    persistent: int,
) -> None:
    """M, N and K must be whole tiles. `other` is the bias, or the second matrix of weights."""
    (m, k), n = a.shape[-2:], out.shape[-1]
    tiles = out.numel() // (bm * bn)
    processors = torch.cuda.get_device_properties(0).multi_processor_count if a.is_cuda else 1
    blocks = min(tiles, processors) if persistent else tiles
    w = describe(w.flatten(0, -2), [64, bn] if kind == "bmm" else [bn, 64])
    other = describe(other, [bn, 64]) if kind == "swiglu" else other
    a, out = describe(a.flatten(0, -2), [bm, 64]), describe(out.flatten(0, -2), [bm, bn])
    matmul_kernel[(blocks,)](
        a, w, other, out, tiles, blocks, m, n, k, kind, bm, bn, 64, num_warps=warps, num_stages=stages
    )


def gemm_bias_gelu(*arguments: Any) -> None:
    matmul("gelu", *arguments)


def swiglu(*arguments: Any) -> None:
    matmul("swiglu", *arguments)


def bmm(a: torch.Tensor, b: torch.Tensor, *arguments: Any) -> None:
    matmul("bmm", a, b, None, *arguments)
