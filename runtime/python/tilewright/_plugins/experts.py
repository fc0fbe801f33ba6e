"""The experts of one of an engine's layers, running on `fused_experts`."""

from typing import Any, NoReturn

import torch

from .._library import fused_experts
from .checks import Unsupported
from .weights import Description, parameter_names, read

# The layers that have been compiled. Most of a model's layers are alike.
COMPILED: set[object] = set()


class Experts:
    """The weights stay parameters of the layer, under the engine's names, so an update in place takes effect."""

    def __init__(self, layer: torch.nn.Module, description: Description, expert_map: torch.Tensor | None) -> None:
        """Raises `Unsupported` with the layer unchanged, or else converts the parameters that need it."""
        self.description, self.names = description, parameter_names(layer, description)
        self.settings: dict[str, Any] = {"activation": description.activation}
        if description.storage.format:
            self.settings["format"] = description.storage.format
        if description.is_batch_invariant:
            self.settings["batch_invariant"] = True
        tensors = read(layer, self.names, description)
        self.compile(tensors if expert_map is None else tensors | {"expert_map": expert_map})
        self.keep(layer, tensors)

    def __call__(
        self,
        layer: torch.nn.Module,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        expert_map: torch.Tensor | None = None,
    ) -> torch.Tensor:
        tensors = {argument: getattr(layer, name) for argument, name in self.names.items()}
        return fused_experts(
            x, topk_weights=topk_weights, topk_ids=topk_ids, expert_map=expert_map, **tensors, **self.settings
        )

    def reload(self, layer: torch.nn.Module) -> None:
        """Converts the parameters again, if the engine has replaced them with a checkpoint's."""
        if not any(is_converted(getattr(layer, name)) for name in self.names.values()):
            self.keep(layer, read(layer, self.names, self.description))

    def keep(self, layer: torch.nn.Module, tensors: dict[str, torch.Tensor]) -> None:
        for argument, name in self.names.items():
            if tensors[argument] is not getattr(layer, name):
                parameter = torch.nn.Parameter(tensors[argument], requires_grad=False)
                parameter.weight_loader = refuse_update
                setattr(layer, name, parameter)

    def compile(self, tensors: dict[str, torch.Tensor]) -> None:
        """Runs every bucket of tokens, so that no request waits for the compiler or meets a layer that it refuses."""
        it, device = self.description, tensors["w13"].device
        shapes = tuple((name, tensor.dtype, tensor.shape, tensor.stride()) for name, tensor in tensors.items())
        key = shapes, tuple(self.settings.items()), device, it.dtype, it.top_k, it.most_tokens
        if key in COMPILED:
            return
        for tokens in token_counts(it.most_tokens):
            x = torch.zeros(tokens, it.hidden, dtype=it.dtype, device=device)
            weights = torch.zeros(tokens, it.top_k, dtype=torch.float32, device=device)
            ids = torch.full((tokens, it.top_k), -1, dtype=torch.int32, device=device)
            try:
                fused_experts(x, topk_weights=weights, topk_ids=ids, **tensors, **self.settings)
            except (TypeError, ValueError, RuntimeError) as error:
                raise Unsupported(f"`fused_experts` refuses it: {error}") from error
        COMPILED.add(key)

    def summary(self, layer: torch.nn.Module, expert_map: torch.Tensor | None) -> str:
        """The layer's settings, as `tilewright tune moe --set` takes them."""
        it, (experts, rows, _) = self.description, getattr(layer, self.names["w13"]).shape
        settings = {"experts": experts, "hidden": it.hidden, "intermediate": rows // (1 + (it.activation != "relu2"))}
        settings |= {"top_k": it.top_k, "format": "f16" if it.dtype == torch.float16 else "bf16", **self.settings}
        if it.storage.format and it.dtype == torch.float16:
            settings["dtype"] = "f16"
        if it.storage.group_size:
            settings["group_size"] = it.storage.group_size
        if expert_map is not None:
            settings |= {"expert_map": True, "global_experts": len(expert_map)}
        settings |= {argument: True for argument in self.names if argument.endswith(("_bias", "_zero"))}
        return " ".join(f"{name}={value}".lower() for name, value in settings.items())


def token_counts(most: int) -> list[int]:
    """One count from each bucket up to `most`. Buckets end at powers of two, and from 24 on also between them."""
    powers = [1 << exponent for exponent in range(most.bit_length() + 1)]
    return sorted({min(end, most) for end in [*powers, *(power // 4 * 3 for power in powers if power >= 32)]})


def refuse_update(*_arguments: object, **_keywords: object) -> NoReturn:
    raise RuntimeError("Tilewright has converted this MoE weight, so a checkpoint's tensor cannot be copied into it")


def is_converted(parameter: torch.Tensor) -> bool:
    return getattr(parameter, "weight_loader", None) is refuse_update
