"""An MXFP4 MoE layer by vLLM's Marlin, padded as vLLM pads it. Its activation and its sum are Triton stand-ins."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from baselines import moe_steps
from baselines.packages import make_importable, unpacked
from harness.timer import Call
from inputs.experts import Routing
from inputs.quantize import Mxfp4, nibbles


class Packed(NamedTuple):
    """The fields are in the order that the kernel takes them."""

    codes: torch.Tensor
    bias: torch.Tensor
    scales: torch.Tensor


def packed(weights: Mxfp4, halves: int, n: int, k: int) -> Packed:
    """Pads each of the `halves` to [n, k], and does what gptq_marlin_repack does, by the Python that tests it."""
    make_importable("marlin")
    import vllm_marlin as vllm

    def grown(tensor: torch.Tensor, columns: int, value: int = 0) -> torch.Tensor:
        tensor = tensor.unflatten(1, (halves, -1))
        return pad(tensor, (0, columns - tensor.shape[3], 0, n - tensor.shape[2]), value=value).flatten(1, 2)

    device, size = weights.codes.device, halves * n
    order, shifts = vllm.get_weight_perm(4).to(device), torch.arange(0, 32, 4, device=device, dtype=torch.int32)
    mixed = (vllm.marlin_permute_weights(nibbles(it).T, k, size, order) for it in grown(weights.codes, k // 2))
    codes = torch.stack([(it.view(k // 16, -1, 8).int() << shifts).sum(-1, dtype=torch.int32) for it in mixed])
    scales = torch.stack([vllm.marlin_permute_scales(it.T, k, size, 32) for it in grown(weights.scales, k // 32, 120)])
    scales = scales.view(-1, 4)[:, [0, 2, 1, 3]].reshape(scales.shape).contiguous().view(torch.float8_e8m0fnu)
    return Packed(codes, vllm.marlin_permute_bias(grown(weights.bias[..., None], 1)[..., 0]), scales)


def packed_layer(up: Mxfp4, down: Mxfp4) -> tuple[Packed, Packed]:
    hidden, inner = -(-down.bias.shape[1] // 256) * 256, -(-up.bias.shape[1] // 256) * 128
    return packed(up, 2, inner, hidden), packed(down, 1, hidden, inner)


def pipeline(routings: Sequence[Routing], up: Packed, down: Packed, sorts: bool) -> Call:
    """With `sorts`, the sort by expert is timed too. The result has the padded width."""
    torch.ops.load_library(unpacked("marlin") / "vllm_moe.so")
    make_importable("marlin")
    from vllm_scalar_type import scalar_types

    ops, (experts, hidden), (tokens, top_k) = torch.ops._moe_C, down.bias.shape, routings[0].ids.shape
    # All routings share their activations, and padding those is not timed.
    x, rows = pad(routings[0].x, (0, hidden - routings[0].x.shape[1])), tokens * top_k
    processors = torch.cuda.get_device_properties(0).multi_processor_count
    locks = x.new_zeros(4 * processors, dtype=torch.int32)
    block = next((it for it in (8, 16, 32, 48) if rows / experts / it < 0.9), 64)
    size = min(rows + experts * (block - 1), rows * block) if rows < experts else rows + experts * (block - 1)

    def sort(routing: Routing) -> list[torch.Tensor]:
        order = [x.new_empty(length, dtype=torch.int32) for length in (size, -(-size // block), 1)]
        ops.moe_align_block_size(routing.ids, experts, block, *order, None)
        return order

    def gemm(a: torch.Tensor, w: Packed, order: list[torch.Tensor], routing: Routing, is_down: bool) -> torch.Tensor:
        n = w.bias.shape[1]
        return ops.moe_wna16_marlin_gemm(
            *(a, a.new_empty(rows, n), *w),
            *[None] * 5,  # There are no scales for `a`, no global scale, no zero points and no reordered groups.
            *(locks, *order, routing.weight, block, 1 if is_down else top_k, is_down),
            *(scalar_types.float4_e2m1f.id, len(a), n, a.shape[1]),
            *(
                True,
                False,
                True,
                False,
            ),  # K is whole, sums are in float32 and not atomic, and no zero point is a float.
            *(-1, -1, -1),  # The library chooses its tile and its blocks for each multiprocessor.
        )

    presorted = {} if sorts else {routing: sort(routing) for routing in routings}

    def call(routing: Routing) -> torch.Tensor:
        order = sort(routing) if sorts else presorted[routing]
        activated = moe_steps.activate(gemm(x, up, order, routing, False), oai=True)
        return moe_steps.combine(gemm(activated, down, order, routing, True), tokens, top_k)

    return call
