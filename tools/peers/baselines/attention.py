"""The attention peers: vLLM's build of FlashAttention-3, and the back ends of PyTorch's own attention."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from baselines.packages import unpacked
from harness.timer import Call
from inputs import latents
from inputs.data import HALF
from inputs.sequences import PAGE, Inputs, Sequences


def sdpa(batch: Sequences, backend: SDPBackend, is_packed: bool = False) -> Call:
    """A packed decode passes the query heads of one KV head as if they were its queries."""

    def call(it: Inputs) -> torch.Tensor:
        k, v = it.k.transpose(1, 2), it.v.transpose(1, 2)
        with sdpa_kernel(backend):
            if is_packed:
                return scaled_dot_product_attention(it.q.view(batch.count, batch.kv_heads, batch.group, batch.d), k, v)
            q = it.q.transpose(1, 2)
            return scaled_dot_product_attention(q, k, v, is_causal=not batch.is_decode, enable_gqa=True).transpose(1, 2)

    return call


def fa3(batch: Sequences, is_paged: bool, is_planned: bool = False) -> Call:
    """Makes the calls of vLLM's flash_attn_interface.py. vLLM plans once for all layers, so a plan is not timed."""
    torch.ops.load_library(unpacked("fa3") / "vllm_fa3.so")
    ops, plan = torch.ops._vllm_fa3_C, None
    splits = (32 if is_planned else 0) if batch.is_decode else 1
    if is_planned:
        plan = ops.get_scheduler_metadata(
            *(batch.count, batch.queries, batch.length, batch.heads, batch.kv_heads, batch.d, batch.d, HALF),
            *(batch.lengths, batch.q_bounds, None, None, None, None, PAGE, 0),
            *(True, -1, -1, False),  # It is causal, with no window and no soft cap.
            *(splits, None, 0),
        )
    k_bounds, lengths, pages = (None, batch.lengths, batch.pages) if is_paged else (batch.k_bounds, None, None)

    def call(it: Inputs) -> torch.Tensor:
        k, v = (it.k_pool, it.v_pool) if is_paged else (it.k.flatten(0, 1), it.v.flatten(0, 1))
        return ops.fwd(
            *(it.q.flatten(0, 1), k, v, None, None, None, None),
            *(batch.q_bounds, k_bounds, None, None, lengths, batch.queries, batch.length, pages),
            *[None] * 8,  # There is no batch index, left padding, rotary embedding or FP8 scale.
            *(batch.d**-0.5, True, -1, -1, 0.0, True),  # It is causal, with no window and no soft cap.
            *(plan, splits, None, 0, None, 1, 0, None),
        )[0]

    return call


def fa3_latent(batch: latents.Latents, is_planned: bool) -> Call:
    """As vLLM's flashattn_mla.py: the rotated channels are the queries and keys, and `q_v` multiplies the values."""
    torch.ops.load_library(unpacked("fa3") / "vllm_fa3.so")
    ops, plan, splits, shared = torch.ops._vllm_fa3_C, None, 32 if is_planned else 0, latents.VALUE_WIDTH
    if is_planned:
        plan = ops.get_scheduler_metadata(
            *(batch.count, 1, batch.length, batch.heads, 1, latents.WIDTH - shared, shared, HALF),
            *(batch.lengths, batch.q_bounds, None, None, None, None, latents.PAGE, 0),
            *(True, -1, -1, False),
            *(splits, None, 0),
        )

    def call(it: latents.Inputs) -> torch.Tensor:
        pool = it.pool.unsqueeze(2)
        return ops.fwd(
            *(it.q[..., shared:], pool[..., shared:], pool[..., :shared], None, None, it.q[..., :shared], None),
            *(batch.q_bounds, None, None, None, batch.lengths, 1, batch.length, batch.pages),
            *[None] * 8,
            *(latents.SCALE, True, -1, -1, 0.0, True),
            *(plan, splits, None, 0, None, 1, 0, None),
        )[0]

    return call
