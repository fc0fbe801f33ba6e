"""What the MoE suites share: a layer's weights, routings, and the reference."""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import tilewright
from cases import MOE
from harness.settings import DEVICE, SMALL
from inputs.data import FP8, HALF, randn
from inputs.quantize import block_dequantize, block_quantize


@dataclass(frozen=True, eq=False)
class Routing:
    """One set of inputs: the activations, and the weights and the ids of each token's experts."""

    x: torch.Tensor
    weight: torch.Tensor
    ids: torch.Tensor


def uniform_routings(tokens: int, experts: int, top_k: int, hidden: int, dtype: torch.dtype = HALF) -> list[Routing]:
    """There are enough of them that the experts which one call reads are cold for the next."""
    # A case then gets the same routings whether or not another has already drawn its layer's weights.
    torch.manual_seed(tokens)
    tokens, count = (min(tokens, 3), 2) if SMALL else (tokens, 16 if tokens <= 16 else 3)
    x = randn(tokens, hidden, dtype=dtype)
    choices = [torch.randn(tokens, experts, device=DEVICE).topk(top_k) for _ in range(count)]
    return [Routing(x, scores.softmax(-1), ids.int()) for scores, ids in choices]


def experts_read(routings: Sequence[Routing]) -> float:
    return statistics.mean(len(routing.ids.unique()) for routing in routings)


def reference(routing: Routing, expert: Callable[[int, torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """`expert` takes an expert's number and its tokens in float32."""
    out = torch.zeros_like(routing.x, dtype=torch.float32)
    for e in routing.ids.unique().tolist():
        token, slot = (routing.ids == e).nonzero(as_tuple=True)
        out.index_add_(0, token, expert(e, routing.x[token].float()) * routing.weight[token, slot, None])
    return out


class Layer:
    """The weights of a layer in cases.py. Unless it is `filled` it has one blank expert, which will do to compile."""

    def __init__(self, name: str, filled: bool = True) -> None:
        self.format, self.e, self.n, self.k, self.top_k = MOE[name]
        if SMALL:
            self.e, self.n, self.k, self.top_k = 4, 256, 1024, 2
        self.fp8 = self.format == "fp8"
        self.w1, self.s1 = self.weights(2 * self.n, self.k, filled)
        self.w2, self.s2 = self.weights(self.k, self.n, filled)

    def weights(self, n: int, k: int, filled: bool) -> tuple[torch.Tensor, Any]:
        w = torch.empty(self.e if filled else 1, n, k, device=DEVICE, dtype=FP8 if self.fp8 else HALF)
        scale: Any = torch.ones(len(w), n // 128, k // 128, device=DEVICE) if self.fp8 else None
        for e in range(self.e if filled else 0):
            if self.fp8:
                w[e], scale[e] = block_quantize(randn(n, k, scale=k**-0.5))
            else:
                w[e] = randn(n, k, scale=k**-0.5)
        return w, scale

    def routings(self, tokens: int) -> list[Routing]:
        return uniform_routings(tokens, self.e, self.top_k, self.k)

    def values(self, e: int) -> tuple[torch.Tensor, torch.Tensor]:
        if self.fp8:
            return block_dequantize(self.w1[e], self.s1[e]), block_dequantize(self.w2[e], self.s2[e])
        return self.w1[e].float(), self.w2[e].float()

    def expert(self, e: int, x: torch.Tensor) -> torch.Tensor:
        w1, w2 = self.values(e)
        gate, up = (x @ w1.T).chunk(2, 1)
        return (torch.nn.functional.silu(gate) * up) @ w2.T

    def ours(self, it: Routing) -> torch.Tensor:
        return tilewright.fused_experts(it.x, self.w1, self.w2, it.weight, it.ids, w13_scale=self.s1, w2_scale=self.s2)

    def flops_and_bytes(self, routings: Sequence[Routing]) -> tuple[int, int]:
        tokens, weights = len(routings[0].x), 3 * self.n * self.k
        moved = experts_read(routings) * weights * self.w1.itemsize + 4 * tokens * self.k
        return 2 * tokens * self.top_k * weights, int(moved)


# A layer's weights serve all its token counts.
named_layer = functools.lru_cache(maxsize=1)(Layer)
