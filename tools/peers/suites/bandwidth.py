"""A kernel that only sums 2 GiB, which shows how fast this card reads during this run."""

import torch
import triton.language as tl

from harness.case import Case
from harness.check import Check
from harness.jit import jit
from harness.settings import DEVICE, SMALL
from inputs.data import randn


@jit
def read_kernel(source: tl.tensor, sums: tl.tensor) -> None:
    at = tl.program_id(0) * 8192 + tl.arange(0, 8192)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(source + at).to(tl.float32)))


def read() -> Case:
    source = randn(2 if SMALL else 1 << 17, 8192)
    sums = torch.empty(len(source), device=DEVICE)

    def call(source: torch.Tensor) -> torch.Tensor:
        read_kernel[(len(sums),)](source, sums)
        return sums

    return Case([source], Check(source.sum(1, dtype=torch.float32)), {"read": lambda: call}, 0, source.nbytes)
