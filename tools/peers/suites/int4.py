"""GEMMs and a MoE layer with int4 weights in groups of 128, against vLLM's Marlin.

Marlin's weights are repacked beforehand, which is not timed. Tilewright reads them in their natural order.
"""

import torch

import tilewright
from baselines import marlin
from cases import MOE
from harness.case import Case, Contender
from harness.check import Check
from harness.settings import SMALL
from inputs.data import BF16, copies, randn
from inputs.experts import Routing, experts_read, reference, uniform_routings
from inputs.quantize import Int4


def gemm(has_zeros: bool, m: int, n: int, k: int) -> Case:
    m, n, k = (7, 192, 256) if SMALL else (m, n, k)
    a, out = randn(m, k, dtype=BF16), randn(m, n, dtype=BF16)
    weights = [Int4.random(n, k, has_zeros=has_zeros) for _ in range(copies(n * k // 2, least=4))]

    def ours(number: int) -> torch.Tensor:
        codes, scales, zeros = weights[number]
        return tilewright.gemm(a, codes, w_scale=scales, w_zero=zeros, out=out)

    contenders: dict[str, Contender] = {"tilewright": lambda: ours, "marlin": lambda: marlin.dense(a, weights)}
    check = Check(a.float() @ weights[0].values().T)
    return Case(range(len(weights)), check, contenders, 2 * m * n * k, 2 * m * (k + n) + n * k * 33 // 64)


def moe(layer: str, tokens: int) -> Case:
    experts, inner, hidden, top_k = (4, 128, 256, 2) if SMALL else MOE[layer][1:]
    up, down = Int4.random(experts, 2 * inner, hidden), Int4.random(experts, hidden, inner)
    routings = uniform_routings(tokens, experts, top_k, hidden, BF16)

    def expert(e: int, x: torch.Tensor) -> torch.Tensor:
        gate, linear = (x @ up.expert(e).values().T).chunk(2, 1)
        return (torch.nn.functional.silu(gate) * linear) @ down.expert(e).values().T

    def ours(it: Routing) -> torch.Tensor:
        scales = {"w13_scale": up.scales, "w2_scale": down.scales}
        return tilewright.fused_experts(it.x, up.codes, down.codes, it.weight, it.ids, **scales)

    contenders: dict[str, Contender] = {
        "tilewright": lambda: ours,
        "marlin": lambda: marlin.pipeline(
            routings, marlin.packed_int4_experts(up), marlin.packed_int4_experts(down), sorts=True
        ),
    }
    count, check = 3 * hidden * inner, Check(reference(routings[0], expert), 1.5e-2)
    return Case(routings, check, contenders, 2 * tokens * top_k * count, int(experts_read(routings) * count * 33 / 64))
