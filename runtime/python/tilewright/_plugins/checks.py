"""Checks that apply to both engines. Each raises `Unsupported` for a layer that must stay with its engine."""

import dataclasses
import re
import sys
import traceback
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

# These loaders read checkpoints. Others may bring weights that were already repacked for the engine's kernels.
LOADERS = {"auto", "dummy", "fastsafetensors", "hf", "instanttensor", "mistral", "pt", "runai_streamer", "safetensors"}
# The gate's factor and the clamp of the activation `swiglu_oai`.
OAI_ALPHA, OAI_LIMIT = 1.702, 7.0


class Unsupported(Exception):
    """Its text completes the sentence "Tilewright leaves a layer to the engine, because ..."."""


def refuse(features: Mapping[str, object]) -> None:
    """Takes the names of features that the plug-ins lack, each with whether it is in use."""
    for name, is_used in features.items():
        if is_used:
            raise Unsupported(f"it uses {name}")


def by_class(table: Mapping[str, T], instance: object, package: str) -> T:
    """Looks up an instance of one of the package's own classes. A subclass may mean anything, so it is refused."""
    kind = type(instance)
    if kind.__name__ not in table or not kind.__module__.startswith(f"{package}."):
        raise Unsupported(f"the plug-in does not know the class {kind.__module__}.{kind.__name__}")
    return table[kind.__name__]


def check_fields(config: Any, understood: Collection[str]) -> None:
    """Every other field of the dataclass must have its default. A flag that is off may also be `None`."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.name not in understood and value != field.default and not (value is None and field.default is False):
            raise Unsupported(f"it has {field.name}={value!r}")


def check_loader(load_format: object) -> None:
    if (name := getattr(load_format, "value", load_format)) not in LOADERS:
        raise Unsupported(f"the load format {name!r} may bring weights that are already repacked")


def calling_models() -> set[str]:
    """The names of the engine's models that have code on the stack. While a layer is built, those own it."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return {match[1] for module in modules if (match := re.search(r"\.models\.(\w+)", module))}


def check_models(owners: set[str], bypassing: set[str]) -> None:
    if names := owners & bypassing:
        raise Unsupported(f"the model {min(names)} has code of its own that reads the experts' weights")
