"""Decode from an FP8 or an NVFP4 cache. Its peer is Tilewright's own decode from the same numbers in 16 bits."""

from typing import Any, NamedTuple

import torch

import tilewright
from harness.case import Case, Contender
from harness.settings import DEVICE, SMALL
from inputs.data import FP8, HALF, copies
from inputs.quantize import e2m1
from inputs.sequences import PAGE, Inputs, Sequences
from suites.attention import check


class Quantized(NamedTuple):
    """The arguments that hold a quantised cache, and the same numbers unquantised."""

    cache: dict[str, torch.Tensor]
    plain: Inputs


def draw(batch: Sequences, kv_format: str) -> Quantized:
    inputs, cache, pools = batch.draw(), {}, []
    for name, pool in (("key", inputs.k_pool), ("value", inputs.v_pool)):
        if kv_format == "fp8":
            cache[f"{name}s"] = pool.to(FP8)
            pools.append(cache[f"{name}s"].to(HALF))
        else:
            codes = cache[f"{name}s"] = torch.randint_like(pool[..., ::2], 256, dtype=torch.uint8).contiguous()
            scales = cache[f"{name}_scales"] = (0.2 + 0.2 * pool[..., ::16].abs()).to(FP8).contiguous()
            pools.append(e2m1(codes).to(HALF) * scales.to(HALF).repeat_interleave(16, -1))
    k, v = (pool[batch.pages.long()].flatten(1, 2) for pool in pools)
    return Quantized(cache, Inputs(inputs.q, k, v, *pools))


def case(kv_format: str, count: int, length: int, heads: int, kv_heads: int, d: int) -> Case:
    count, length = (2, 96) if SMALL else (count, length)
    batch = Sequences(True, count, length, heads, kv_heads, d)
    nbytes = 2 * count * (length * kv_heads * (d if kv_format == "fp8" else d // 2 + d // 16) + 2 * heads * d)
    sets = [draw(batch, kv_format) for _ in range(copies(nbytes))]
    tables: dict[str, Any] = {"pages": batch.pages, "lengths": batch.lengths, "context": length}

    def ours(it: Quantized) -> torch.Tensor:
        return tilewright.attention_decode(it.plain.q[:, 0], **it.cache, **tables)

    def unquantized(it: Quantized) -> torch.Tensor:
        return tilewright.attention_decode(it.plain.q[:, 0], it.plain.k_pool, it.plain.v_pool, **tables)

    def tune(seconds: float) -> dict[str, Any]:
        shape: dict[str, Any] = {"kv_heads": kv_heads, "group": batch.group, "head_dim": d, "page": PAGE}
        shape |= {"kv_format": kv_format, "context": length}
        return tilewright.tune("attention_decode", tokens=[count], budget=seconds, device=DEVICE, **shape)

    contenders: dict[str, Contender] = {"tilewright": lambda: ours, "unquantized": lambda: unquantized}
    return Case(sets, check(batch, sets[0].plain), contenders, 4 * count * heads * d * length, nbytes, tune)
