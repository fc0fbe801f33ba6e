"""SGLang's Triton kernel for MoE layers, with Triton stand-ins for its small CUDA kernels."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

from baselines.sglang_loader import load_sglang
from harness.jit import jit
from harness.settings import SMALL
from harness.timer import Call
from inputs.data import randn
from inputs.experts import Layer, Routing

Config = dict[str, Any]
Step = Callable[[], object]

BEST_CONFIGS = Path(__file__).with_name("sglang-best.json")


def best_configs() -> dict[str, list[Config]]:
    """Gives the up and the down config of each layer and token count, as retune.py chose them."""
    return dict(json.loads(BEST_CONFIGS.read_text()))


def align(layer: Layer, ids: torch.Tensor, block: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Sorts tokens by expert. Not timed, which favours the peer by its one or two launches."""
    flat = ids.flatten().long()
    order, counts = flat.argsort(stable=True), flat.bincount(minlength=layer.e)
    padded = (counts + block - 1) // block * block
    size = min(flat.numel() * block, flat.numel() + (layer.e + 1) * (block - 1))
    slots = torch.full((size,), flat.numel(), device=ids.device, dtype=torch.int32)
    shift = (padded.cumsum(0) - padded) - (counts.cumsum(0) - counts)
    slots[torch.arange(flat.numel(), device=ids.device) + shift[flat[order]]] = order.int()
    experts = torch.zeros(triton.cdiv(size, block), device=ids.device, dtype=torch.int32)
    owners = torch.repeat_interleave(padded // block) % len(layer.w1)
    experts[: len(owners)] = owners.int()
    return slots, experts, padded.sum().int().view(1)


def stages(layer: Layer, routing: Routing, up: Config, down: Config) -> tuple[list[Step], torch.Tensor]:
    """Gives the four steps (up, SiLU-and-multiply, down, sum) and the output. Both configs have one BLOCK_SIZE_M."""
    sgl, x, weight, ids, m = load_sglang(), routing.x, routing.weight, routing.ids, len(routing.x)
    aligned = align(layer, ids, up["BLOCK_SIZE_M"])
    gate_up, hidden = randn(m * layer.top_k, 2 * layer.n), randn(m * layer.top_k, layer.n)
    parts, out = randn(m, layer.top_k, layer.k), torch.empty_like(x)

    def gemm(
        a: torch.Tensor, w: torch.Tensor, scale: Any, c: torch.Tensor, weighted: bool, top_k: int, config: Config
    ) -> None:
        config = dict(config)
        sgl.invoke_fused_moe_kernel(
            a,
            w,
            None,
            c,
            None,
            scale,
            None,
            weight,
            ids,
            *aligned,
            weighted,
            top_k,
            config,
            tl.float16 if SMALL else tl.bfloat16,
            layer.fp8,
            False,
            False,
            False,
            False,
            [128, 128] if layer.fp8 else None,
            b_use_tma=config.pop("USE_TMA", False),
            filter_expert=False,
        )

    rows = 1 if m < 64 else 4
    return [
        lambda: gemm(x, layer.w1, layer.s1, gate_up, False, layer.top_k, up),
        lambda: silu_mul_kernel[(triton.cdiv(len(hidden), rows), layer.n // 256)](
            gate_up, hidden, len(hidden), layer.n, rows
        ),
        lambda: gemm(hidden, layer.w2, layer.s2, parts, True, 1, down),
        lambda: sum_kernel[(m, layer.k // 1024)](parts, out, layer.k, layer.top_k),
    ], out


def pipeline(layer: Layer, routings: Sequence[Routing], up: Config, down: Config) -> Call:
    ready = {routing: stages(layer, routing, up, down) for routing in routings}

    def call(routing: Routing) -> torch.Tensor:
        steps, out = ready[routing]
        for step in steps:
            step()
        return out

    return call


@jit
def silu_mul_kernel(gate_up: tl.tensor, out: tl.tensor, rows: tl.tensor, N: tl.constexpr, ROWS: tl.constexpr) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * 256 + tl.arange(0, 256))[None, :]
    gate = tl.load(gate_up + row * 2 * N + column, mask=row < rows).to(tl.float32)
    up = tl.load(gate_up + row * 2 * N + N + column, mask=row < rows).to(tl.float32)
    tl.store(out + row * N + column, (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty), mask=row < rows)


@jit
def sum_kernel(parts: tl.tensor, out: tl.tensor, K: tl.constexpr, TOP_K: tl.constexpr) -> None:
    token, column = tl.program_id(0), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    total = tl.zeros((1024,), tl.float32)
    for slot in tl.static_range(TOP_K):
        total += tl.load(parts + (token * TOP_K + slot) * K + column).to(tl.float32)
    tl.store(out + token * K + column, total.to(out.dtype.element_ty))
