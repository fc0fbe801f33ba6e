"""A plain Triton GEMM, in 16 bits or block FP8, with a few configs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl

# BM, BN, BK, warps and stages. Block FP8 takes a step for each scale.
CONFIGS = [
    (16, 32, 256, 2, 2),
    (16, 64, 128, 4, 3),
    (64, 64, 128, 4, 2),
    (128, 128, 64, 4, 2),
    (128, 128, 64, 8, 3),
    (128, 256, 64, 8, 2),
    (256, 256, 64, 8, 2),
]


@triton.jit  # type: ignore[untyped-decorator]
def product(
    a: Any,
    w: Any,
    a_scale: Any,
    w_scale: Any,
    out: Any,
    M: int,
    N: tl.constexpr,
    K: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """BK must divide K. Tiles are visited in bands of eight rows."""
    band, place = tl.program_id(0) // (8 * tl.cdiv(N, BN)), tl.program_id(0) % (8 * tl.cdiv(N, BN))
    height = tl.minimum(tl.cdiv(M, BM) - 8 * band, 8)
    rows = (8 * band + place % height) * BM + tl.arange(0, BM)
    columns = place // height * BN + tl.arange(0, BN)
    m, n = tl.minimum(rows, M - 1), tl.minimum(columns, N - 1)
    sums = tl.zeros((BM, BN), tl.float32)
    for step in range(K // BK):
        k = step * BK + tl.arange(0, BK)
        left, right = tl.load(a + m[:, None] * K + k[None, :]), tl.load(w + n[None, :] * K + k[:, None])
        if a_scale is None:
            sums = tl.dot(left, right, sums)
        else:
            by_row, by_column = tl.load(a_scale + m * (K // BK) + step), tl.load(w_scale + n // BK * (K // BK) + step)
            sums += tl.dot(left, right) * by_row[:, None] * by_column[None, :]
    tl.store(out + rows[:, None] * N + columns[None, :], sums, (rows[:, None] < M) & (columns[None, :] < N))


def calls(
    a: torch.Tensor, w: torch.Tensor, a_scale: torch.Tensor | None, w_scale: torch.Tensor | None
) -> list[Callable[[], torch.Tensor]]:
    (m, k), n = a.shape, w.shape[0]

    def run(bm: int, bn: int, bk: int, warps: int, stages: int) -> torch.Tensor:
        out = torch.empty(m, n, dtype=a.dtype if a_scale is None else torch.bfloat16)
        grid, step = (triton.cdiv(m, bm) * triton.cdiv(n, bn),), bk if a_scale is None else 128
        product[grid](a, w, a_scale, w_scale, out, m, n, k, bm, bn, step, num_warps=warps, num_stages=stages)
        return out

    return [partial(run, *config) for config in CONFIGS]
