"""gpt-oss-20b's MoE layer in MXFP4, with biases, against vLLM's Marlin and triton_kernels.

Tilewright, `marlin` and `triton_kernels` count everything from `topk_ids` to `out`. The `_presorted` peers leave out
the sort by expert.
"""

from functools import cache, partial

import torch

import tilewright
from baselines import marlin, matmul_ogs
from harness.case import Case, Contender
from harness.check import Check
from harness.settings import DEVICE, SMALL
from harness.timer import Call
from inputs.data import BF16, randn
from inputs.experts import Routing, experts_read, reference, uniform_routings
from inputs.quantize import Mxfp4

EXPERTS, TOP_K = 32, 4
HIDDEN = INNER = 320 if SMALL else 2880


def weights(n: int, k: int) -> Mxfp4:
    codes = torch.randint(0, 256, (EXPERTS, n, k // 2), device=DEVICE, dtype=torch.uint8)
    scales = torch.randint(118, 122, (EXPERTS, n, k // 32), device=DEVICE, dtype=torch.uint8)
    return Mxfp4(codes, scales, randn(EXPERTS, n, scale=0.1, dtype=BF16))


def case(tokens: int) -> Case:
    up, down = weights(2 * INNER, HIDDEN), weights(HIDDEN, INNER)
    routings = uniform_routings(tokens, EXPERTS, TOP_K, HIDDEN, BF16)

    def expert(e: int, x: torch.Tensor) -> torch.Tensor:
        gate, linear = up.apply(e, x).chunk(2, 1)
        gate = gate.clamp(max=7)
        return down.apply(e, gate * torch.sigmoid(1.702 * gate) * (linear.clamp(-7, 7) + 1))

    def ours(it: Routing) -> torch.Tensor:
        more = {"w13_scale": up.scales, "w2_scale": down.scales, "w13_bias": up.bias, "w2_bias": down.bias}
        return tilewright.fused_experts(it.x, up.codes, down.codes, it.weight, it.ids, activation="swiglu_oai", **more)

    packed = cache(lambda: marlin.packed_layer(up, down))

    @cache
    def swizzled(warps: int) -> tuple[matmul_ogs.Weights, matmul_ogs.Weights]:
        codes, scales, bias = map(matmul_ogs.interleave, up)
        return matmul_ogs.swizzled_mxfp4(codes, scales, bias, warps), matmul_ogs.swizzled_mxfp4(*down, warps)

    def ogs(warps: int, sorts: bool) -> Call:
        return matmul_ogs.pipeline(routings, EXPERTS, *swizzled(warps), oai=True, sorts=sorts)

    contenders: dict[str, Contender] = {
        "tilewright": lambda: ours,
        "marlin": lambda: marlin.pipeline(routings, *packed(), sorts=True),
        "marlin_presorted": lambda: marlin.pipeline(routings, *packed(), sorts=False),
    }
    for warps in (8, 4):
        contenders[f"triton_kernels_presorted[w{warps}]"] = partial(ogs, warps, False)
        contenders[f"triton_kernels[w{warps}]"] = partial(ogs, warps, True)
    check = Check(reference(routings[0], expert), 1.5e-2, lambda out: out[:, :HIDDEN])
    count = 3 * HIDDEN * INNER
    return Case(routings, check, contenders, 2 * tokens * TOP_K * count, int(experts_read(routings) * count * 17 / 32))
