"""The inputs of an attention case, as dense tensors and as shuffled pages."""

from typing import NamedTuple

import torch

from harness.settings import DEVICE
from inputs.data import randn

PAGE = 16


class Inputs(NamedTuple):
    """The first three are [sequences, tokens, heads, d], and the pools are [pages, PAGE, heads, d]."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    k_pool: torch.Tensor
    v_pool: torch.Tensor


class Sequences:
    """A batch of sequences of one length, with the tables that all sets of inputs share."""

    def __init__(self, is_decode: bool, count: int, length: int, heads: int, kv_heads: int, d: int) -> None:
        self.is_decode, self.count, self.length, self.queries = is_decode, count, length, 1 if is_decode else length
        self.heads, self.kv_heads, self.group, self.d = heads, kv_heads, heads // kv_heads, d
        self.pages = torch.randperm(count * length // PAGE, device=DEVICE).int().view(count, -1)
        self.lengths = self.pages.new_full((count,), length)
        numbers = torch.arange(count + 1, device=DEVICE, dtype=torch.int32)
        self.q_bounds, self.k_bounds = numbers * self.queries, numbers * length

    def paged(self, dense: torch.Tensor) -> torch.Tensor:
        pool = torch.empty_like(dense).view(-1, PAGE, self.kv_heads, self.d)
        pool[self.pages.flatten().long()] = dense.view_as(pool)
        return pool

    def draw(self) -> Inputs:
        k, v = (randn(self.count, self.length, self.kv_heads, self.d) for _ in "kv")
        return Inputs(randn(self.count, self.queries, self.heads, self.d), k, v, self.paged(k), self.paged(v))
