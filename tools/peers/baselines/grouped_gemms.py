"""A MoE layer made of two grouped GEMMs, by CUTLASS or DeepGEMM. The sort by expert is not timed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from baselines import moe_steps
from baselines.packages import load_deep_gemm
from harness.check import Check
from harness.timer import Call
from inputs.data import HALF, randn
from inputs.experts import Layer, Routing
from inputs.quantize import group_quantize

# A tensor comes with its block scales if it is FP8.
Scaled = tuple[torch.Tensor, torch.Tensor | None]


class Order(NamedTuple):
    """Gives the row of each token's each choice, the end of each expert's rows, and the expert of each row."""

    place: torch.Tensor
    ends: torch.Tensor
    owners: torch.Tensor


class Library(NamedTuple):
    gemm: Callable[[Scaled, Scaled, Order], torch.Tensor]
    # Each expert's rows are padded to a multiple of this.
    alignment: int


def cutlass(a: Scaled, w: Scaled, order: Order) -> torch.Tensor:
    return torch._grouped_mm(a[0], w[0].mT, offs=order.ends)


def deep_gemm(a: Scaled, w: Scaled, order: Order) -> torch.Tensor:
    out = a[0].new_empty(len(a[0]), w[0].shape[1], dtype=HALF)
    if w[1] is None:
        load_deep_gemm().m_grouped_bf16_gemm_nt_contiguous(a[0], w[0], out, order.owners)
    else:
        load_deep_gemm().m_grouped_fp8_gemm_nt_contiguous(a, w, out, order.owners, disable_ue8m0_cast=True)
    return out


CUTLASS, DEEP_GEMM = Library(cutlass, 1), Library(deep_gemm, 128)


def sort(ids: torch.Tensor, experts: int, alignment: int) -> Order:
    flat = ids.flatten().long()
    order, counts = flat.argsort(stable=True), flat.bincount(minlength=experts)
    padded = (counts + alignment - 1) // alignment * alignment
    shift = (padded.cumsum(0) - padded) - (counts.cumsum(0) - counts)
    place = torch.empty_like(flat)
    place[order] = torch.arange(len(flat), device=flat.device) + shift[flat[order]]
    return Order(place.int().view_as(ids), padded.cumsum(0).int(), torch.repeat_interleave(padded).int())


def pipeline(library: Library, layer: Layer, routings: Sequence[Routing]) -> Call:
    """Runs a bf16 layer, with Triton kernels for the gather, the activation and the weighted sum."""
    orders = {routing: sort(routing.ids, layer.e, library.alignment) for routing in routings}

    def call(routing: Routing) -> torch.Tensor:
        order = orders[routing]
        rows = moe_steps.spread(routing.x, order.place, len(order.owners))
        hidden = moe_steps.activate(library.gemm((rows, None), (layer.w1, None), order))
        parts = library.gemm((hidden, None), (layer.w2, None), order)
        return moe_steps.combine(parts, len(routing.x), layer.top_k, order.place, routing.weight)

    return call


def alone(library: Library, layer: Layer, routings: Sequence[Routing]) -> tuple[Call, Check]:
    """Runs only the two GEMMs, on rows that are already sorted and quantised. The last expert's rows are checked."""
    orders = {routing: sort(routing.ids, layer.e, library.alignment) for routing in routings}
    most = max(len(order.owners) for order in orders.values())
    rows = randn(most, layer.k), randn(most, layer.n)

    def operand(a: torch.Tensor) -> Scaled:
        if not layer.fp8:
            return a, None
        codes, scale = group_quantize(a)
        return codes, scale.T.contiguous().T

    operands = {routing: [operand(a[: len(order.owners)]) for a in rows] for routing, order in orders.items()}

    def call(routing: Routing) -> tuple[torch.Tensor, ...]:
        (x, hidden), order = operands[routing], orders[routing]
        return library.gemm(x, (layer.w1, layer.s1), order), library.gemm(hidden, (layer.w2, layer.s2), order)

    owners = orders[routings[0]].owners
    last = (owners == owners[-1]).nonzero()[:, 0]
    reference = tuple(a[last].float() @ w.T for a, w in zip(rows, layer.values(int(owners[-1])), strict=True))
    return call, Check(reference, 6e-2 if layer.fp8 else 1e-2, lambda out: out[last])
