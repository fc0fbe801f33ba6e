"""The library's MoE layer against SGLang's. Our time includes the sort by expert, and SGLang's does not."""

from baselines import grouped_gemms, sglang_moe
from harness.case import Case, Contender
from harness.check import Check
from inputs.experts import named_layer, reference


def case(name: str, tokens: int) -> Case:
    layer = named_layer(name)
    routings = layer.routings(tokens)
    contenders: dict[str, Contender] = {
        "tilewright": lambda: layer.ours,
        "sglang": lambda: sglang_moe.pipeline(layer, routings, *sglang_moe.best_configs()[f"{name}/{tokens}"]),
    }
    if tokens >= 8192:
        contenders["deepgemm_alone"] = lambda: grouped_gemms.alone(grouped_gemms.DEEP_GEMM, layer, routings)
    check = Check(reference(routings[0], layer.expert), 6e-2 if layer.fp8 else 1e-2)
    return Case(routings, check, contenders, *layer.flops_and_bytes(routings))
