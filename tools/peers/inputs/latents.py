"""The inputs of a case of latent attention: one head of 576 channels on shuffled pages, for all query heads."""

from typing import NamedTuple

import torch

from harness.settings import DEVICE
from inputs.data import randn

PAGE, WIDTH, VALUE_WIDTH = 64, 576, 512
# DeepSeek's heads have 192 channels before they are absorbed.
SCALE = 192**-0.5


class Inputs(NamedTuple):
    """`q` is [sequences, heads, WIDTH], and `pool` is [pages, PAGE, WIDTH]."""

    q: torch.Tensor
    pool: torch.Tensor


class Latents:
    """A batch of sequences of one length, with the tables that all sets of inputs share."""

    def __init__(self, count: int, length: int, heads: int) -> None:
        self.count, self.length, self.heads = count, length, heads
        self.pages = torch.randperm(count * length // PAGE, device=DEVICE).int().view(count, -1)
        self.lengths = self.pages.new_full((count,), length)
        self.q_bounds = torch.arange(count + 1, device=DEVICE, dtype=torch.int32)

    def draw(self) -> Inputs:
        return Inputs(randn(self.count, self.heads, WIDTH), randn(self.pages.numel(), PAGE, WIDTH))
