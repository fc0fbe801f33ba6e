"""Loads SGLang's file of MoE kernels without the rest of SGLang."""

import functools
import importlib.util
import re
import sys
import types
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import triton.language as tl

from baselines.packages import unpacked
from harness.jit import jit
from harness.settings import SMALL
from inputs.quantize import group_quantize


def load_file(name: str, path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot load {path}")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def load_sglang() -> Any:
    """SGLang's kernel file, unchanged, with the rest of SGLang replaced by the answers it gives on Hopper."""
    answers = dict(
        is_arch_support_pdl=lambda: not SMALL,
        is_batch_invariant_mode_enabled=lambda: False,
        get_moe_padding_size=lambda _: 0,
        is_cuda=lambda: True,
        is_hip=lambda: False,
        is_sm90_supported=lambda: True,
        sglang_per_token_group_quant_fp8=group_quantize,
        ue8m0_to_fp32=unreached,
    )
    source = unpacked("sglang") / "fused_moe_triton_kernels.py"
    for name in re.findall(r"^from (sglang[\w.]*) import", source.read_text(), re.M):
        stub = sys.modules[name] = types.ModuleType(name)
        vars(stub)["__getattr__"] = lambda key: answers[key] if key in answers else unknown(key)
    load_file("sglang.kernels.numerics", unpacked("sglang") / "numerics.py")
    return load_file("sglang_moe", source)


@jit
def unreached(_: tl.tensor) -> None:
    tl.static_assert(False, "these cases have float32 scales")


def unknown(key: str) -> MagicMock:
    if key.startswith("__"):
        raise AttributeError(key)
    return MagicMock()
