"""The small steps of a MoE layer in Triton, for the peers that bring only the two GEMMs."""

import torch
import triton
import triton.language as tl

from harness.jit import jit


@jit
def spread_kernel(
    x: tl.tensor, place: tl.tensor, out: tl.tensor, H: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(x + token * H + column, mask=column < H)
    for slot in tl.static_range(TOP_K):
        tl.store(out + tl.load(place + token * TOP_K + slot) * H + column, row, mask=column < H)


@jit
def activation_kernel(
    gate_up: tl.tensor, out: tl.tensor, rows: tl.tensor, N: tl.constexpr, OAI: tl.constexpr, ROWS: tl.constexpr
) -> None:
    row = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(0) * 256 + tl.arange(0, 256))[None, :]
    mask = (row < rows) & (column < N)
    gate = tl.load(gate_up + row * 2 * N + column, mask=mask).to(tl.float32)
    up = tl.load(gate_up + row * 2 * N + N + column, mask=mask).to(tl.float32)
    if OAI:
        gate = tl.minimum(gate, 7.0)
        y = gate * tl.sigmoid(1.702 * gate) * (tl.minimum(tl.maximum(up, -7.0), 7.0) + 1)
    else:
        y = gate * tl.sigmoid(gate) * up
    tl.store(out + row * N + column, y.to(out.dtype.element_ty), mask=mask)


@jit
def combine_kernel(
    parts: tl.tensor,
    place: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    H: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        at = token * TOP_K + slot
        if place is not None:
            total += tl.load(parts + tl.load(place + at) * H + column, mask=column < H).to(tl.float32) * tl.load(
                weight + at
            )
        else:
            total += tl.load(parts + at * H + column, mask=column < H).to(tl.float32)
    tl.store(out + token * H + column, total.to(out.dtype.element_ty), mask=column < H)


def spread(x: torch.Tensor, place: torch.Tensor, rows: int) -> torch.Tensor:
    """Copies each token to the row that `place` gives for each of its experts."""
    out = x.new_empty(rows, x.shape[1])
    spread_kernel[(len(x), triton.cdiv(x.shape[1], 1024))](x, place, out, x.shape[1], place.shape[1], 1024)
    return out


def activate(gate_up: torch.Tensor, oai: bool = False) -> torch.Tensor:
    """Applies SwiGLU, or with `oai` the clamped form that gpt-oss has."""
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    activation_kernel[(triton.cdiv(out.shape[1], 256), triton.cdiv(len(out), 8))](
        gate_up, out, len(out), out.shape[1], oai, 8
    )
    return out


def combine(
    parts: torch.Tensor, tokens: int, top_k: int, place: torch.Tensor | None = None, weight: torch.Tensor | None = None
) -> torch.Tensor:
    """Sums each token's rows. With no `place`, they lie together and are weighted already."""
    out = parts.new_empty(tokens, parts.shape[1])
    combine_kernel[(tokens, triton.cdiv(out.shape[1], 1024))](parts, place, weight, out, out.shape[1], top_k, 1024)
    return out
