"""Absorbed decode of multi-head latent attention, against FlashAttention-3 on the same pages."""

from functools import partial
from typing import Any

import torch

import tilewright
from baselines.attention import fa3_latent
from harness.case import Case, Contender
from harness.check import Check
from harness.settings import DEVICE, SMALL
from inputs.data import copies
from inputs.latents import PAGE, SCALE, VALUE_WIDTH, WIDTH, Inputs, Latents


def check(batch: Latents, inputs: Inputs) -> Check:
    results = []
    for q, pages in zip(inputs.q, batch.pages, strict=True):
        keys = inputs.pool[pages.long()].flatten(0, 1).float()
        results.append((q.float() @ keys.T * SCALE).softmax(-1) @ keys[:, :VALUE_WIDTH])
    return Check(torch.stack(results))


def case(count: int, length: int, heads: int) -> Case:
    count, length = (2, 2 * PAGE) if SMALL else (count, length)
    batch, nbytes = Latents(count, length, heads), 2 * count * (length * WIDTH + heads * (WIDTH + VALUE_WIDTH))
    sets = [batch.draw() for _ in range(copies(nbytes))]

    def ours(it: Inputs) -> torch.Tensor:
        return tilewright.mla_decode(it.q, it.pool, batch.pages, batch.lengths, scale=SCALE, context=length)

    def tune(seconds: float) -> dict[str, Any]:
        shape: dict[str, Any] = {"heads": heads, "page": PAGE, "context": length}
        return tilewright.tune("mla_decode", tokens=[count], budget=seconds, device=DEVICE, **shape)

    contenders: dict[str, Contender] = {
        "tilewright": lambda: ours,
        "fa3_paged[planned]": partial(fa3_latent, batch, is_planned=True),
        "fa3_paged[unplanned]": partial(fa3_latent, batch, is_planned=False),
    }
    flops = 2 * count * heads * length * (WIDTH + VALUE_WIDTH)
    return Case(sets, check(batch, sets[0]), contenders, flops, nbytes, tune)
