"""Flash attention as in Triton's tutorial, with TMA. Only the blocks on the diagonal pay for the causal mask."""

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from harness.jit import jit

describe = TensorDescriptor.from_tensor


@jit
def attend(
    acc: tl.tensor,
    total: tl.tensor,
    top: tl.tensor,
    query: tl.tensor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    base: tl.tensor,
    rows: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    scale: tl.tensor,
    BN: tl.constexpr,
    MASK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    for n in tl.range(low, high, BN):
        score = tl.dot(query, k.load([base + n, 0]).T)
        if MASK:
            score = tl.where(rows[:, None] >= n + tl.arange(0, BN)[None, :], score, -1e30)
        new = tl.maximum(top, tl.max(score, 1) * scale)
        weight, fade = tl.exp2(score * scale - new[:, None]), tl.exp2(top - new)
        total = total * fade + tl.sum(weight, 1)
        acc = tl.dot(weight.to(query.dtype), v.load([base + n, 0]), acc * fade[:, None])
        top = new
    return acc, total, top


@jit
def flash_kernel(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    scale: tl.tensor,
    S: tl.constexpr,
    D: tl.constexpr,
    CAUSAL: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    m, base = (tl.num_programs(0) - 1 - tl.program_id(0)) * BM, tl.program_id(1) * S
    query, rows = q.load([base + m, 0]), m + tl.arange(0, BM)
    acc, total, top = tl.zeros((BM, D), tl.float32), tl.zeros((BM,), tl.float32), tl.full((BM,), -1e30, tl.float32)
    if CAUSAL:
        acc, total, top = attend(acc, total, top, query, k, v, base, rows, 0, m, scale, BN, False)
        acc, total, top = attend(acc, total, top, query, k, v, base, rows, m, m + BM, scale, BN, True)
    else:
        acc, total, top = attend(acc, total, top, query, k, v, base, rows, 0, S, scale, BN, False)
    out.store([base + m, 0], (acc * (1 / total)[:, None]).to(out.dtype))


def flash(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    bm: int,
    bn: int,
    warps: int,
    stages: int,
    causal: bool,
) -> None:
    heads, s, d = q.shape
    described = [describe(t.flatten(0, 1), [rows, d]) for t, rows in ((q, bm), (k, bn), (v, bn), (out, bm))]
    flash_kernel[(s // bm, heads)](
        *described, d**-0.5 * 1.4426950408889634, s, d, causal, bm, bn, num_warps=warps, num_stages=stages
    )
