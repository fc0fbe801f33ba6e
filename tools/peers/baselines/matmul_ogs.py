"""A MoE layer by the `matmul_ogs` of triton_kernels, as vLLM calls it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from baselines.packages import make_importable
from harness.jit import jit
from harness.timer import Call
from inputs.experts import Routing


class Weights(NamedTuple):
    """These are one GEMM's, as [E, K, N] and in the library's own layout."""

    values: Any
    bias: torch.Tensor | None = None
    precision: Any = None


def interleave(tensor: torch.Tensor) -> torch.Tensor:
    """Takes the gate's rows first, and gives gate and up rows by turns, as the fused activation reads them."""
    return torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2).contiguous()


def swizzled_mxfp4(codes: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor, warps: int) -> Weights:
    make_importable("triton_kernels")
    from triton_kernels.matmul_ogs import PrecisionConfig
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details import layout

    codes = convert_layout(wrap_torch_tensor(codes.mT, dtype=FP4), layout.HopperMXValueLayout, mx_axis=1)
    scales = convert_layout(wrap_torch_tensor(scales.mT), layout.HopperMXScaleLayout, mx_axis=1, num_warps=warps)
    return Weights(codes, bias.float(), PrecisionConfig(weight_scale=scales))


@jit
def plain_swiglu(x: tl.tensor, unused: tl.tensor) -> tl.tensor:
    gate, up = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return gate * tl.sigmoid(gate) * up


def pipeline(
    routings: Sequence[Routing], experts: int, up: Weights, down: Weights, oai: bool, sorts: bool, **constraints: int
) -> Call:
    """`oai` chooses gpt-oss's activation. With `sorts`, vLLM's sort by expert is timed too."""
    make_importable("triton_kernels")
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
    from triton_kernels.matmul_ogs_details import opt_flags
    from triton_kernels.swiglu import swiglu_fn
    from vllm_routing import make_routing_data

    if oai:
        activation = FusedActivation(FnSpecs("swiglu", swiglu_fn, ("alpha", "limit"), reduction_n=2), (1.702, 7.0))
    else:
        activation = FusedActivation(FnSpecs("plain_swiglu", plain_swiglu, ("unused",), reduction_n=2), (0.0,))

    def sort(routing: Routing) -> Any:
        return make_routing_data(routing.ids, routing.weight, experts)

    presorted = {} if sorts else {routing: sort(routing) for routing in routings}

    def call(routing: Routing) -> torch.Tensor:
        opt_flags.reset_opt_flags_constraints()
        opt_flags.update_opt_flags_constraints({"split_k": 1, **constraints})
        data, gather, scatter = sort(routing) if sorts else presorted[routing]
        first = {"gather_indx": gather, "precision_config": up.precision, "fused_activation": activation}
        second = {"scatter_indx": scatter, "precision_config": down.precision, "gammas": data.gate_scal}
        hidden = matmul_ogs(routing.x, up.values, up.bias, data, **first)
        return matmul_ogs(hidden, down.values, down.bias, data, **second)

    return call
