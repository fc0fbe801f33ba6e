"""The entry points that vLLM and SGLang call in each of their processes. They do nothing unless `VARIABLE` is 1."""

import importlib
import os
from importlib.metadata import version

from .notices import say

VARIABLE = "TILEWRIGHT_MOE"
# The plug-ins rely on the engines' internals, where a new option can change a layer's meaning without any error.
# So they run only in the series of releases that they are tested in.
SERIES = {"vllm": ("0.20", "0.36"), "sglang": ("1.0",)}


def register_vllm() -> None:
    register("vllm")


def register_sglang() -> None:
    register("sglang")


def register(engine: str) -> None:
    value = os.environ.get(VARIABLE, "")
    if value in ("", "0"):
        return
    if value != "1":
        say(engine, f"Tilewright is off, because {VARIABLE} should be 0 or 1, and is {value!r}.")
    elif ".".join((release := version(engine)).split(".")[:2]) not in SERIES[engine]:
        known = " and ".join(f"{series}.x" for series in SERIES[engine])
        say(engine, f"Tilewright is off, because its plug-in is for {engine} {known}, and this is {release}.")
    else:
        importlib.import_module(f".{engine}", __name__).install()
