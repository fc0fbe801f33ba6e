"""How the engines hold each format once a checkpoint is loaded, and before they repack it for their own kernels.

vLLM and SGLang name their parameters alike: `w13_` or `w2_`, and then a suffix that depends on the format.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .checks import Unsupported, refuse


@dataclass(frozen=True)
class Storage:
    """The keys of `names` and `conversions` are the suffixes of the arguments of `fused_experts`."""

    # This is `None` for 16-bit weights.
    format: str | None
    names: Mapping[str, str]
    conversions: Mapping[str, Callable[[torch.Tensor], torch.Tensor]] = field(default_factory=dict)
    # The suffixes of the parameters that do not affect the result.
    unused: tuple[str, ...] = ()
    group_size: int | None = None
    # Whether the engines' kernels agree that gate and up rows alternate where a layer says so.
    may_interleave: bool = False


SCALED = {"": "weight", "_scale": "weight_scale"}
SCALED_INV = {"": "weight", "_scale": "weight_scale_inv"}
PACKED = {"": "weight_packed", "_scale": "weight_scale"}

UNQUANTIZED = Storage(None, {"": "weight"}, may_interleave=True)
INT8 = Storage("int8", SCALED)
FP8_CHANNEL = Storage("fp8_channel", SCALED)
MXFP8 = Storage("mxfp8", SCALED)
MXFP4 = Storage("mxfp4", SCALED, may_interleave=True)
# Activations stay in 16 bits with 4-bit weights, so their scales are not needed.
PACKED_MXFP4 = Storage("mxfp4", PACKED, unused=("input_global_scale",))
MODELOPT_NVFP4 = Storage("nvfp4", SCALED | {"_scale_2": "weight_scale_2"}, unused=("input_scale",))
# compressed-tensors divides by its global scale.
PACKED_NVFP4 = Storage(
    "nvfp4", PACKED | {"_scale_2": "weight_global_scale"}, {"_scale_2": torch.reciprocal}, ("input_global_scale",)
)


def block_fp8(block: Any, names: Mapping[str, str]) -> Storage:
    refuse({"FP8 with one scale for each tensor": block is None})
    refuse({f"FP8 blocks of {list(block)}": list(block) != [128, 128]})
    return Storage("fp8_block", names)


def compressed_fp8(method: Any) -> Storage:
    refuse({"static scales for its activations": method.static_input_scales})
    return FP8_CHANNEL if method.weight_quant.strategy == "channel" else block_fp8(method.weight_block_size, SCALED)


def compressed_int4(scheme: Any, is_symmetric: bool, actorder: object, is_transposed: bool) -> Storage:
    """`actorder` is harmless where it only set the order in which the columns were rounded."""
    check_int4(scheme.num_bits, actorder not in (None, False, "weight", "static"))
    refuse({"zero points in a transposed layout": is_transposed and not is_symmetric})
    unused = ("weight_shape", "weight_g_idx", "g_idx_sort_indices")
    if is_transposed:
        return Storage("int4", PACKED, {"": transposed_bytes, "_scale": transposed}, unused, scheme.group_size)
    names = PACKED if is_symmetric else PACKED | {"_zero": "weight_zero_point"}
    conversions = {"": as_bytes, "_zero": lambda words: transposed(nibbles(transposed(words)))}
    return Storage("int4", names, conversions, unused, scheme.group_size)


def gptq(config: Any) -> Storage:
    check_int4(config.weight_bits, config.desc_act)
    refuse({"GPTQ with zero points": not config.is_sym})
    names, conversions = {"": "qweight", "_scale": "scales"}, {"": transposed_bytes, "_scale": transposed}
    return Storage("int4", names, conversions, ("qzeros", "g_idx", "g_idx_sort_indices"), config.group_size)


def awq(config: Any) -> Storage:
    check_int4(config.weight_bits, False)
    refuse({"AWQ without zero points": not config.zero_point})
    names = {"": "qweight", "_scale": "scales", "_zero": "qzeros"}
    conversions = {"": lambda words: paired(awq_codes(words)), "_scale": transposed, "_zero": awq_codes}
    return Storage("int4", names, conversions, group_size=config.group_size)


def check_int4(bits: int, is_reordered: bool) -> None:
    refuse({f"{bits}-bit weights with 16-bit activations": bits != 4, "columns in activation order": is_reordered})


def transposed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(1, 2).contiguous()


def as_bytes(words: torch.Tensor) -> torch.Tensor:
    if words.dtype != torch.int32:
        raise Unsupported(f"its packed weights are {words.dtype}, and not 32-bit words")
    return words.view(torch.uint8)


def transposed_bytes(words: torch.Tensor) -> torch.Tensor:
    return as_bytes(transposed(words))


def nibbles(words: torch.Tensor) -> torch.Tensor:
    """Gives a byte for each 4-bit code, lowest first."""
    pairs = as_bytes(words)
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)


def paired(codes: torch.Tensor) -> torch.Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4


def awq_codes(words: torch.Tensor) -> torch.Tensor:
    """Unpacks [E, K, N/8] into [E, N, K]. A word holds the four even rows of its eight, and then the four odd ones."""
    return transposed(nibbles(words).unflatten(-1, (-1, 2, 4)).transpose(-1, -2).flatten(2))
