"""The Triton kernels of flash-linear-attention, with its own autotuning over all its configs."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner

from baselines.packages import make_importable


def compile_configs_in_parallel() -> None:
    """The autotuner compiles its configs one by one, which takes minutes here. It prunes them just before that."""
    prune = Autotuner.prune_configs

    def prune_and_compile(self: Any, kwargs: dict[str, Any]) -> Any:
        configs = prune(self, kwargs)
        # The autotuner meets a config's error again, and then passes over it or raises it.
        with ThreadPoolExecutor(os.cpu_count()) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for config in configs:
                self.fn.run(*self.nargs.values(), **kwargs | config.all_kwargs() | {"warmup": True})
        return configs

    Autotuner.prune_configs = prune_and_compile


@functools.cache
def load_gated_delta_rule() -> Any:
    # Its other back ends are not Triton, and a choice made while other workers use the card must not be kept.
    os.environ |= {"FLA_DISABLE_BACKEND_DISPATCH": "1", "FLA_CACHE_RESULTS": "0"}
    make_importable("fla")
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    compile_configs_in_parallel()
    return chunk_gated_delta_rule
