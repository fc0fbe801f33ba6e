"""Takes over an engine's layer between the loading of its weights and their repacking.

In both engines a layer has a `quant_method`, whose `process_weights_after_loading` repacks the weights, and whose
`apply` runs them. A layer that Tilewright declines goes through both as it would without the plug-in.
"""

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .checks import Unsupported, calling_models, check_models, refuse
from .experts import Experts
from .notices import say
from .weights import Description


@dataclass(frozen=True)
class Engine:
    package: str
    name: str
    # The models that read their experts' weights directly, and may expect them to be repacked.
    bypassing_models: set[str]
    # Raises `Unsupported` for a layer that it does not fully understand.
    describe: Callable[[Any], Description]
    expert_map: Callable[[Any], torch.Tensor | None]
    # Its attributes replace those of the method of a layer that Tilewright runs.
    overrides: type

    def watch(self, layer: Any) -> None:
        """Puts the decision in front of the repacking of a layer that has just been built."""
        method = layer.quant_method
        method.process_weights_after_loading = functools.partial(self.decide, method, calling_models())

    def decide(self, method: Any, owners: set[str], layer: Any) -> None:
        # The decision is final, since the weights of a declined layer are about to be repacked.
        del method.process_weights_after_loading
        try:
            check_models(owners, self.bypassing_models)
            refuse({"a wrapper around its quantisation method": layer.quant_method is not method})
            layer.tilewright = Experts(layer, self.describe(layer), self.expert_map(layer))
        except Unsupported as reason:
            say(self.package, f"Tilewright leaves a MoE layer to {self.name}, with any like it, because {reason}.")
        else:
            method.__class__ = overridden(method.__class__, self.overrides)
            summary = layer.tilewright.summary(layer, self.expert_map(layer))
            say(self.package, f"Tilewright runs the MoE layers with {summary}", logging.INFO)
            return
        method.process_weights_after_loading(layer)


@functools.cache
def overridden(kind: type, overrides: type) -> type:
    """The subclass keeps the name, because the engines' weight loaders choose what to do by it."""
    # The overrides are copied, because an object cannot take a class whose first base is new to it.
    members = {name: member for name, member in vars(overrides).items() if not name.startswith("__")}
    members["process_weights_after_loading"] = lambda _method, layer: layer.tilewright.reload(layer)
    return type(kind.__name__, (kind,), members)
