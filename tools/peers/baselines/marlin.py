"""vLLM's Marlin: an int4 GEMM, and a MoE layer in int4 or in MXFP4, which is padded as vLLM pads it.

The layer's activation and its sum are Triton stand-ins.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from baselines import moe_steps
from baselines.packages import make_importable, unpacked
from harness.timer import Call
from inputs.experts import Routing
from inputs.quantize import Int4, Mxfp4, nibbles


class Packed(NamedTuple):
    """The fields are in the order that the kernel takes them."""

    codes: torch.Tensor
    bias: torch.Tensor | None
    scales: torch.Tensor


def words(numbers: torch.Tensor) -> torch.Tensor:
    """Packs each eight 4-bit numbers of a matrix's rows."""
    shifts = torch.arange(0, 32, 4, device=numbers.device, dtype=torch.int32)
    return (numbers.reshape(len(numbers), -1, 8).int() << shifts).sum(-1, dtype=torch.int32)


def repacked(codes: torch.Tensor) -> torch.Tensor:
    """Does to [N, K/2] bytes what gptq_marlin_repack does, by the Python that tests it."""
    make_importable("marlin")
    import vllm_marlin as vllm

    order = vllm.get_weight_perm(4).to(codes.device)
    return words(vllm.marlin_permute_weights(nibbles(codes).T, 2 * codes.shape[1], len(codes), order))


def packed_int4(weights: Int4) -> Packed:
    codes, (n, groups) = repacked(weights.codes), weights.scales.shape
    import vllm_marlin as vllm

    return Packed(codes, None, vllm.marlin_permute_scales(weights.scales.T, 128 * groups, n, 128))


def packed_int4_experts(weights: Int4) -> Packed:
    each = [packed_int4(weights.expert(e)) for e in range(len(weights.codes))]
    return Packed(torch.stack([it.codes for it in each]), None, torch.stack([it.scales for it in each]))


def dense(a: torch.Tensor, weights: Sequence[Int4]) -> Call:
    """The call takes the number of a set of weights."""
    torch.ops.load_library(unpacked("marlin") / "vllm_dense.so")
    prepared, (n, groups) = [packed_int4(it) for it in weights], weights[0].scales.shape
    import vllm_marlin as vllm
    from vllm_scalar_type import scalar_types

    def zero_points(zeros: torch.Tensor) -> torch.Tensor:
        permuted = vllm.marlin_permute_scales(zeros.T, 128 * groups, n, 128)
        return words(permuted.view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].view(groups, n))

    zeros = [None if it.zeros is None else zero_points(it.zeros) for it in weights]
    kind = scalar_types.uint4b8 if zeros[0] is None else scalar_types.uint4
    locks = a.new_zeros(torch.cuda.get_device_properties(0).multi_processor_count, dtype=torch.int32)

    def call(number: int) -> torch.Tensor:
        # These are vLLM's defaults: K is whole, and sums are in float32 and not atomic.
        unused = None, None
        arguments = (*prepared[number], *unused, zeros[number], *unused, locks, kind.id, len(a), n, a.shape[1])
        return torch.ops._C.marlin_gemm(a, None, *arguments, True, False, True, False)

    return call


def packed(weights: Mxfp4, halves: int, n: int, k: int) -> Packed:
    """Pads each of the `halves` to [n, k]."""
    make_importable("marlin")
    import vllm_marlin as vllm

    def grown(tensor: torch.Tensor, columns: int, value: int = 0) -> torch.Tensor:
        tensor = tensor.unflatten(1, (halves, -1))
        return pad(tensor, (0, columns - tensor.shape[3], 0, n - tensor.shape[2]), value=value).flatten(1, 2)

    size, codes = halves * n, torch.stack([repacked(it) for it in grown(weights.codes, k // 2)])
    scales = torch.stack([vllm.marlin_permute_scales(it.T, k, size, 32) for it in grown(weights.scales, k // 32, 120)])
    scales = scales.view(-1, 4)[:, [0, 2, 1, 3]].reshape(scales.shape).contiguous().view(torch.float8_e8m0fnu)
    return Packed(codes, vllm.marlin_permute_bias(grown(weights.bias[..., None], 1)[..., 0]), scales)


def packed_layer(up: Mxfp4, down: Mxfp4) -> tuple[Packed, Packed]:
    hidden, inner = -(-down.bias.shape[1] // 256) * 256, -(-up.bias.shape[1] // 256) * 128
    return packed(up, 2, inner, hidden), packed(down, 1, hidden, inner)


def pipeline(routings: Sequence[Routing], up: Packed, down: Packed, sorts: bool) -> Call:
    """With `sorts`, the sort by expert is timed too. An MXFP4 layer is gpt-oss's, with a padded result."""
    torch.ops.load_library(unpacked("marlin") / "vllm_moe.so")
    make_importable("marlin")
    from vllm_scalar_type import scalar_types

    ops, (experts, _, hidden), (tokens, top_k) = torch.ops._moe_C, down.scales.shape, routings[0].ids.shape
    is_mxfp4 = down.scales.dtype == torch.float8_e8m0fnu
    kind = scalar_types.float4_e2m1f if is_mxfp4 else scalar_types.uint4b8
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
        n = w.scales.shape[2]
        return ops.moe_wna16_marlin_gemm(
            *(a, a.new_empty(rows, n), *w),
            *[None] * 5,  # There are no scales for `a`, no global scale, no zero points and no reordered groups.
            *(locks, *order, routing.weight, block, 1 if is_down else top_k, is_down),
            *(kind.id, len(a), n, a.shape[1]),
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
        activated = moe_steps.activate(gemm(x, up, order, routing, False), oai=is_mxfp4)
        return moe_steps.combine(gemm(activated, down, order, routing, True), tokens, top_k)

    return call
