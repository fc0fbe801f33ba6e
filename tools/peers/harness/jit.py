"""Triton's decorator, with a type that mypy can follow where Triton is not installed."""

from collections.abc import Callable
from typing import Any

import triton

jit: Callable[[Callable[..., object]], Any] = triton.jit
