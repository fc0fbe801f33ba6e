"""Reads the weights of an engine's layer as the arguments of `fused_experts`, without changing the layer."""

from dataclasses import dataclass

import torch

from .. import _native
from .._library import prepare
from .checks import Unsupported, refuse
from .storage import Storage

# These parameters belong to the router, which the engine still runs.
ROUTING = {"e_score_correction_bias", "hash_indices_table"}
MX_BLOCK = 32


@dataclass(frozen=True)
class Description:
    """What an engine says of a layer. The sizes are one rank's, without the padding that the engine's kernels need."""

    storage: Storage
    dtype: torch.dtype
    hidden: int
    intermediate: int
    top_k: int
    activation: str
    is_interleaved: bool
    has_bias: bool
    is_batch_invariant: bool
    most_tokens: int


def parameter_names(layer: torch.nn.Module, description: Description) -> dict[str, str]:
    """Gives the name of the layer's parameter for each argument. A parameter that has no known role is refused."""
    storage, held = description.storage, dict(layer.named_parameters(recurse=False))
    names: dict[str, str] = {}
    known = set(ROUTING)
    for matrix in ("w13", "w2"):
        names |= {matrix + suffix: f"{matrix}_{name}" for suffix, name in storage.names.items()}
        known |= {f"{matrix}_{name}" for name in storage.unused}
        for bias in {f"{matrix}_bias", f"{matrix}_weight_bias"} & held.keys():
            known.add(bias)
            # Some formats make a bias of zeros for every layer.
            if description.has_bias or held[bias].any():
                names[f"{matrix}_bias"] = bias
    if missing := set(names.values()) - held.keys():
        raise Unsupported(f"it lacks the parameter {min(missing)}")
    if unknown := held.keys() - known - set(names.values()):
        raise Unsupported(f"the plug-in does not know its parameter {min(unknown)}")
    return names


def read(layer: torch.nn.Module, names: dict[str, str], description: Description) -> dict[str, torch.Tensor]:
    """A parameter that needs no conversion is returned itself."""
    storage, tensors = description.storage, {}
    refuse({"gate and up rows that alternate, in this format": description.is_interleaved > storage.may_interleave})
    for argument, name in names.items():
        tensor, suffix = getattr(layer, name), argument.removeprefix("w13").removeprefix("w2")
        # A conversion would lose the mark.
        if marks := [mark for mark in _native.MARKS if getattr(tensor, mark, False)]:
            raise Unsupported(f"its parameter {name} has `{marks[0]}` set, so it was reordered for other kernels")
        if suffix in storage.conversions:
            tensor = storage.conversions[suffix](tensor.data)
        if suffix == "_bias" and tensor.dtype != description.dtype:
            tensor = tensor.data.to(description.dtype)
        tensors[argument] = prepare(tensor.data) if description.is_interleaved and "w13" in argument else tensor
    if storage.format == "mxfp4":
        tensors = unpadded(tensors, description)
    check_sizes(tensors, description)
    return tensors


def unpadded(tensors: dict[str, torch.Tensor], description: Description) -> dict[str, torch.Tensor]:
    """Cuts the padding from MXFP4 weights, which saves work and gives them the shape that the tuning tables have."""
    hidden, padded = description.hidden, 2 * tensors["w2"].shape[2]
    # Ranks split the checkpoint at whole blocks, so one can hold a little more than its even share.
    kept = min(-(-description.intermediate // MX_BLOCK) * MX_BLOCK, padded)
    if tensors["w2"].data[:, :hidden, kept // 2 :].any():
        kept = padded
    cut = {}
    for argument, tensor in tensors.items():
        if argument.startswith("w13"):
            part, columns = tensor.data.unflatten(1, (-1, padded))[:, :, :kept].flatten(1, 2), hidden
        else:
            part, columns = tensor.data[:, :hidden], kept
        if not argument.endswith("_bias"):
            part = part[..., : columns // (MX_BLOCK if argument.endswith("_scale") else 2)]
        cut[argument] = tensor if part.shape == tensor.shape else part.contiguous()
    return cut


def check_sizes(tensors: dict[str, torch.Tensor], description: Description) -> None:
    """Checks what `fused_experts` cannot, because it infers sizes from the tensors."""
    storage, hidden, intermediate = description.storage, description.hidden, description.intermediate
    is_gated = description.activation != "relu2"
    rows = tensors["w13"].shape[1], tensors["w2"].shape[1]
    refuse({"padded weights": storage.format != "mxfp4" and rows != ((1 + is_gated) * intermediate, hidden)})
    # The engines start a new block at the first up row, and `fused_experts` does not.
    if storage.format == "fp8_block" and is_gated and intermediate % 128:
        raise Unsupported(f"its {intermediate} gate rows are not whole FP8 blocks")
    if (size := storage.group_size) is not None:
        columns = tensors["w13_scale"].shape[2] * size, tensors["w2_scale"].shape[2] * size
        refuse({f"scales that are not for whole groups (group_size={size})": columns != (hidden, intermediate)})
