"""bf16 MoE layers against CUTLASS (as torch._grouped_mm), DeepGEMM and triton_kernels.

Our time includes the sort by expert, and no peer's does.
"""

from functools import cache, partial

from baselines import grouped_gemms, matmul_ogs
from harness.case import Case, Contender
from harness.check import Check
from harness.timer import Call
from inputs.experts import named_layer, reference


def case(name: str, tokens: int) -> Case:
    layer = named_layer(name)
    routings = layer.routings(tokens)
    up = cache(lambda: matmul_ogs.Weights(matmul_ogs.interleave(layer.w1).mT))

    def ogs(**constraints: int) -> Call:
        down = matmul_ogs.Weights(layer.w2.mT)
        return matmul_ogs.pipeline(routings, layer.e, up(), down, oai=False, sorts=False, **constraints)

    contenders: dict[str, Contender] = {"tilewright": lambda: layer.ours}
    for peer, library in (("grouped_mm", grouped_gemms.CUTLASS), ("deepgemm", grouped_gemms.DEEP_GEMM)):
        contenders[peer] = partial(grouped_gemms.pipeline, library, layer, routings)
        contenders[f"{peer}_alone"] = partial(grouped_gemms.alone, library, layer, routings)
    contenders["triton_kernels[default]"] = ogs
    contenders["triton_kernels[m128-not-persistent]"] = partial(ogs, is_persistent=False, block_m=128)
    return Case(routings, Check(reference(routings[0], layer.expert)), contenders, *layer.flops_and_bytes(routings))
