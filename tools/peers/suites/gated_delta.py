"""The gated delta rule's prefill against flash-linear-attention, from the projections to the outputs and last states.

The peer gets queries, keys and values as three tensors, and sequences of one length, which is an easier job.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import softplus

import tilewright
from baselines.linear_attention import load_gated_delta_rule
from harness.case import Case, Contender
from harness.check import Check
from harness.settings import DEVICE, SMALL
from harness.timer import Call, Result
from inputs.data import copies, randn


class Inputs(NamedTuple):
    """All but the last two start with the axes of sequences and tokens."""

    qkv: torch.Tensor
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    a: torch.Tensor
    b: torch.Tensor
    a_log: torch.Tensor
    dt_bias: torch.Tensor


def draw(count: int, length: int, heads: int, d: int) -> Inputs:
    qkv = randn(count, length, 3, heads, d)
    q, k, v = (part.contiguous() for part in qkv.unbind(2))
    a_log, dt_bias = torch.linspace(-4, 1, heads, device=DEVICE), torch.full((heads,), -2.0, device=DEVICE)
    return Inputs(qkv, q, k, v, randn(count, length, heads), randn(count, length, heads), a_log, dt_bias)


def recurrence(it: Inputs) -> Result:
    """Takes one token at a time, in float32."""
    count, length, heads, d = it.q.shape
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (it.q.float(), it.k.float()))
    fade, beta = (-it.a_log.exp() * softplus(it.a.float() + it.dt_bias)).exp(), it.b.float().sigmoid()
    state, out = torch.zeros(count, heads, d, d, device=DEVICE), torch.empty_like(q)
    for t in range(length):
        state *= fade[:, t, :, None, None]
        key = k[:, t, :, None, :]
        state += ((it.v[:, t] - (state * key).sum(-1)) * beta[:, t, :, None])[..., None] * key
        out[:, t] = (state * q[:, t, :, None, :]).sum(-1) * d**-0.5
    return out, state


def ours(count: int, length: int, heads: int, d: int) -> Call:
    from tilewright import _native, _op  # The package has no public recurrent layers.

    names = ["qkv", "a", "b", "a_log", "dt_bias", "slots", "lengths", "query_starts", "query_counts", "out", "states"]
    op = _op.Op(_native.Op.library("gated_delta_prefill", [(it, it in ("out", "states"), []) for it in names]))
    slots = torch.arange(count, dtype=torch.int32, device=DEVICE)
    lengths = torch.full_like(slots, length)
    batch = slots, lengths, slots * length, lengths
    states = torch.empty(count, heads, d, d, device=DEVICE)

    def call(it: Inputs) -> Result:
        rows = (x.view(count * length, -1) for x in (it.qkv, it.a, it.b))
        out = torch.empty_like(it.v).flatten(0, 1)
        op.run((*rows, it.a_log, it.dt_bias, *batch, out, states), {})
        return out, states

    return call


def fla() -> Call:
    rule = load_gated_delta_rule()
    fused = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}

    def call(it: Inputs) -> Result:
        out, states = rule(
            it.q, it.k, it.v, it.a, it.b, A_log=it.a_log, dt_bias=it.dt_bias, output_final_state=True, **fused
        )
        return out, states.mT

    return call


def case(count: int, length: int, heads: int, d: int) -> Case:
    count, length, heads = (2, 96, 2) if SMALL else (count, length, heads)
    nbytes = count * heads * d * (8 * length + 4 * d)
    sets = [draw(count, length, heads, d) for _ in range(copies(nbytes))]

    def tune(seconds: float) -> dict[str, Any]:
        shape: dict[str, Any] = {"seqs": count, "heads": heads, "key_heads": heads, "head_dim": d}
        shape["format"] = "f16" if SMALL else "bf16"
        return tilewright.tune("gated_delta_prefill", tokens=[count * length], budget=seconds, device=DEVICE, **shape)

    contenders: dict[str, Contender] = {"tilewright": partial(ours, count, length, heads, d), "fla": fla}
    return Case(sets, Check(recurrence(sets[0])), contenders, 6 * count * length * heads * d * d, nbytes, tune)
