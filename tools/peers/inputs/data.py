"""Random tensors, and how many sets of them it takes to defeat the L2."""

import torch

from harness.settings import DEVICE, SMALL

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
# Triton's interpreter cannot compute in bf16.
HALF = torch.float16 if SMALL else BF16
COLD_BYTES = 256 << 20


def randn(*shape: int, scale: float = 1.0, dtype: torch.dtype = HALF) -> torch.Tensor:
    return torch.randn(*shape, device=DEVICE, dtype=dtype).mul_(scale)


def copies(nbytes: int, least: int = 2) -> int:
    return 2 if SMALL else max(least, min(32, COLD_BYTES // nbytes + 1))
