"""Causal prefill and decode with grouped queries, on shuffled pages, against FlashAttention-3, cuDNN and FA2.

`fa3_paged` reads the same pages as Tilewright. The `_dense` peers read dense keys, which is an easier job.
"""

from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend

import tilewright
from baselines.attention import fa3, sdpa
from harness.case import Case, Contender
from harness.check import Check
from harness.settings import DEVICE, SMALL
from harness.timer import Call
from inputs.data import copies
from inputs.sequences import Inputs, Sequences


def check(batch: Sequences, inputs: Inputs) -> Check:
    """Checks up to 64 queries of each sequence."""
    rows = torch.linspace(0, batch.queries - 1, min(batch.queries, 64), device=DEVICE).long()
    seen = torch.arange(batch.length, device=DEVICE) <= rows[:, None] + batch.length - batch.queries
    results = []
    for q, k, v in zip(inputs.q, inputs.k, inputs.v, strict=True):
        grouped = q[rows].float().unflatten(1, (batch.kv_heads, batch.group))
        logits = torch.einsum("qhgd,khd->hgqk", grouped, k.float()) * batch.d**-0.5
        results.append(torch.einsum("hgqk,khd->qhgd", logits.masked_fill(~seen, -torch.inf).softmax(-1), v.float()))
    reference = torch.stack(results).flatten(2, 3)
    # Late queries average many values and so give small results. Each is scaled to count alike.
    size = reference.square().mean((2, 3), keepdim=True).sqrt()
    return Check(reference / size, pick=lambda out: out.reshape(inputs.q.shape)[:, rows].float() / size)


def ours(batch: Sequences, settings: dict[str, Any]) -> Call:
    def call(it: Inputs) -> torch.Tensor:
        tensors = it.q.flatten(0, 1), it.k_pool, it.v_pool, batch.pages, batch.lengths
        if batch.is_decode:
            return tilewright.attention_decode(*tensors, **settings)
        return tilewright.attention_prefill(*tensors, batch.q_bounds, **settings)

    return call


def case(phase: str, count: int, length: int, heads: int, kv_heads: int, d: int) -> Case:
    count, length = (min(count, 2), 96) if SMALL else (count, length)
    batch, op_name = Sequences(phase == "decode", count, length, heads, kv_heads, d), f"attention_{phase}"
    nbytes = 4 * count * d * (length * kv_heads + batch.queries * heads)
    sets = [batch.draw() for _ in range(copies(nbytes))]
    settings: dict[str, Any] = {"context": length} | ({} if batch.is_decode else {"most_queries": length})

    def tune(seconds: float) -> dict[str, Any]:
        shape: dict[str, Any] = {"kv_heads": kv_heads, "group": batch.group, "head_dim": d} | (
            {} if batch.is_decode else {"seqs": count}
        )
        return tilewright.tune(
            op_name, tokens=[count * batch.queries], budget=seconds, device=DEVICE, **settings | shape
        )

    contenders: dict[str, Contender] = {
        "tilewright": partial(ours, batch, settings),
        "cudnn_dense": partial(sdpa, batch, SDPBackend.CUDNN_ATTENTION),
        "fa2_dense": partial(sdpa, batch, SDPBackend.FLASH_ATTENTION),
        "fa3_dense": partial(fa3, batch, is_paged=False),
        "fa3_paged[planned]": partial(fa3, batch, is_paged=True, is_planned=True),
        "fa3_paged[unplanned]": partial(fa3, batch, is_paged=True),
    }
    if batch.is_decode:
        contenders["cudnn_dense_packed"] = partial(sdpa, batch, SDPBackend.CUDNN_ATTENTION, is_packed=True)
    pairs = length if batch.is_decode else length * (length + 1) // 2
    return Case(sets, check(batch, sets[0]), contenders, 4 * count * heads * d * pairs, nbytes, tune)
