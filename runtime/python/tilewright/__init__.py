"""Tilewright's kernels, and your own, on PyTorch's tensors."""

import importlib
import os
from typing import TYPE_CHECKING

from . import _native
from ._tuning import configure, tune

if TYPE_CHECKING:
    from ._attention import attention_decode, attention_prefill, mla_decode
    from ._kernel import Kernel, kernel
    from ._library import fused_experts, gemm, prepare

__all__ = [
    "Kernel",
    "attention_decode",
    "attention_prefill",
    "configure",
    "fused_experts",
    "gemm",
    "kernel",
    "mla_decode",
    "prepare",
    "tune",
]
__version__ = _native.VERSION

os.register_at_fork(after_in_child=_native.after_fork)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Imports PyTorch at the first use of a name that needs it. The command and `tune` run without."""
        if name not in __all__:
            raise AttributeError(f"module 'tilewright' has no attribute {name!r}")
        for module in (importlib.import_module(file, __name__) for file in ("._attention", "._kernel", "._library")):
            globals().update({name: getattr(module, name) for name in __all__ if hasattr(module, name)})
        return globals()[name]
