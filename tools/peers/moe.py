"""The MoE peer: SGLang's Triton kernel, with Triton stand-ins for its small CUDA kernels."""

import functools
import statistics
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from cases import MOE
from method import BF16, FP8, Call, Case, Timer, check, checked, jit, randn
from packages import load_deep_gemm, load_sglang
from quantize import block_dequantize, block_quantize, group_quantize

import tilewright

Config = dict[str, Any]
# The weights and the ids of each token's experts.
Routing = tuple[torch.Tensor, torch.Tensor]


class Moe:
    """One layer's weights, and SGLang's pipeline over them: up, SiLU-and-multiply, down, sum."""

    def __init__(self, name: str, filled: bool = True) -> None:
        self.format, self.e, self.n, self.k, self.top_k = MOE[name]
        self.fp8 = self.format == "fp8"
        self.w1, self.s1 = self.weights(2 * self.n, self.k, filled)
        self.w2, self.s2 = self.weights(self.k, self.n, filled)

    def weights(self, n: int, k: int, filled: bool) -> tuple[torch.Tensor, Any]:
        w = torch.empty(self.e if filled else 1, n, k, device="cuda", dtype=FP8 if self.fp8 else BF16)
        scale: Any = torch.ones(len(w), n // 128, k // 128, device="cuda") if self.fp8 else None
        for e in range(self.e if filled else 0):
            if self.fp8:
                w[e], scale[e] = block_quantize(randn(n, k, scale=k**-0.5))
            else:
                w[e] = randn(n, k, scale=k**-0.5)
        return w, scale

    def route(self, m: int) -> Routing:
        weight, ids = torch.randn(m, self.e, device="cuda").topk(self.top_k)
        return weight.softmax(-1), ids.int()

    def inputs(self, m: int) -> tuple[torch.Tensor, list[Routing]]:
        """Activations, and enough routings that the experts which one call reads are cold for the next."""
        return randn(m, self.k), [self.route(m) for _ in range(16 if m <= 16 else 3)]

    def align(self, ids: torch.Tensor, block: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Sorts tokens by expert. Not timed, which favours the peer by its one or two launches."""
        flat = ids.flatten().long()
        order, counts = flat.argsort(stable=True), flat.bincount(minlength=self.e)
        padded = (counts + block - 1) // block * block
        size = min(flat.numel() * block, flat.numel() + (self.e + 1) * (block - 1))
        slots = torch.full((size,), flat.numel(), device="cuda", dtype=torch.int32)
        shift = (padded.cumsum(0) - padded) - (counts.cumsum(0) - counts)
        slots[torch.arange(flat.numel(), device="cuda") + shift[flat[order]]] = order.int()
        experts = torch.zeros(triton.cdiv(size, block), device="cuda", dtype=torch.int32)
        owners = torch.repeat_interleave(padded // block) % len(self.w1)
        experts[: len(owners)] = owners.int()
        return slots, experts, padded.sum().int().view(1)

    def stages(self, x: torch.Tensor, routing: Routing, up: Config, down: Config) -> tuple[list[Call], torch.Tensor]:
        """The pipeline's four steps as closures, and its output. `up` and `down` share BLOCK_SIZE_M."""
        sgl, (weight, ids), m = load_sglang(), routing, len(x)
        aligned = self.align(ids, up["BLOCK_SIZE_M"])
        gate_up, hidden = randn(m * self.top_k, 2 * self.n), randn(m * self.top_k, self.n)
        parts, out = randn(m, self.top_k, self.k), torch.empty_like(x)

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
                tl.bfloat16,
                self.fp8,
                False,
                False,
                False,
                False,
                [128, 128] if self.fp8 else None,
                b_use_tma=config.pop("USE_TMA", False),
                filter_expert=False,
            )

        rows = 1 if m < 64 else 4
        return [
            lambda: gemm(x, self.w1, self.s1, gate_up, False, self.top_k, up),
            lambda: silu_mul_kernel[(triton.cdiv(len(hidden), rows), self.n // 256)](
                gate_up, hidden, len(hidden), self.n, rows
            ),
            lambda: gemm(hidden, self.w2, self.s2, parts, True, 1, down),
            lambda: sum_kernel[(m, self.k // 1024)](parts, out, self.k, self.top_k),
        ], out

    def reference(self, x: torch.Tensor, routing: Routing) -> torch.Tensor:
        (weight, ids), out = routing, torch.zeros_like(x, dtype=torch.float32)
        for e in ids.unique().tolist():
            w1, w2 = (
                (block_dequantize(self.w1[e], self.s1[e]), block_dequantize(self.w2[e], self.s2[e]))
                if self.fp8
                else (self.w1[e].float(), self.w2[e].float())
            )
            token, slot = (ids == e).nonzero(as_tuple=True)
            gate, up = (x[token].float() @ w1.T).chunk(2, 1)
            out.index_add_(0, token, (torch.nn.functional.silu(gate) * up) @ w2.T * weight[token, slot, None])
        return out


@jit
def silu_mul_kernel(gate_up: tl.tensor, out: tl.tensor, rows: tl.tensor, N: tl.constexpr, ROWS: tl.constexpr) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * 256 + tl.arange(0, 256))[None, :]
    gate = tl.load(gate_up + row * 2 * N + column, mask=row < rows).to(tl.float32)
    up = tl.load(gate_up + row * 2 * N + N + column, mask=row < rows).to(tl.float32)
    tl.store(out + row * N + column, (gate * tl.sigmoid(gate) * up).to(tl.bfloat16), mask=row < rows)


@jit
def sum_kernel(parts: tl.tensor, out: tl.tensor, K: tl.constexpr, TOP_K: tl.constexpr) -> None:
    token, column = tl.program_id(0), tl.program_id(1) * 1024 + tl.arange(0, 1024)
    total = tl.zeros((1024,), tl.float32)
    for slot in tl.static_range(TOP_K):
        total += tl.load(parts + (token * TOP_K + slot) * K + column).to(tl.float32)
    tl.store(out + token * K + column, total.to(tl.bfloat16))


def in_order(steps: Sequence[Call]) -> None:
    for step in steps:
        step()


def grouped_gemms_alone(moe: Moe, routings: list[Routing]) -> Timer:
    """DeepGEMM's two grouped GEMMs on rows already sorted and quantised: no gather, activation or sum."""
    deep_gemm, calls = load_deep_gemm(), []
    for _, ids in routings:
        padded = (ids.flatten().long().bincount(minlength=moe.e) + 127) // 128 * 128
        owners = torch.repeat_interleave(padded).int()
        pair = []
        for w, scale in ((moe.w1, moe.s1), (moe.w2, moe.s2)):
            a, out = randn(len(owners), w.shape[2]), randn(len(owners), w.shape[1])
            last = w[owners[-1]]
            if moe.fp8:
                q, q_scale = group_quantize(a)
                operands, options = ((q, q_scale.T.contiguous().T), (w, scale)), {"disable_ue8m0_cast": True}
                gemm, last = deep_gemm.m_grouped_fp8_gemm_nt_contiguous, block_dequantize(last, scale[owners[-1]])
            else:
                gemm, operands, options = deep_gemm.m_grouped_bf16_gemm_nt_contiguous, (a, w), {}
            pair.append(functools.partial(gemm, *operands, out, owners, **options))
            pair[-1]()
            check("deepgemm", out[-128:], a[-128:].float() @ last.float().T, 6e-2 if moe.fp8 else 1e-2)
        calls.append(functools.partial(in_order, pair))
    return Timer(calls)


def moe_case(moe: Moe, m: int, configs: list[Config]) -> Case:
    x, routings = moe.inputs(m)
    pipelines = [moe.stages(x, routing, *configs) for routing in routings]
    calls = [functools.partial(in_order, steps) for steps, _ in pipelines]
    calls[0]()
    reference, limit = functools.partial(moe.reference, x, routings[0]), 6e-2 if moe.fp8 else 1e-2
    check("sglang", pipelines[0][1], reference(), limit)

    def ours() -> Timer:
        layer = functools.partial(tilewright.fused_experts, x, moe.w1, moe.w2, w13_scale=moe.s1, w2_scale=moe.s2)
        return checked([functools.partial(layer, *routing) for routing in routings], reference, limit)

    touched = statistics.mean(len(ids.unique()) for _, ids in routings)
    moved = int(touched * 3 * moe.n * moe.k * (1 if moe.fp8 else 2) + 4 * m * moe.k)
    case = Case("sglang", Timer(calls), ours, 6 * m * moe.top_k * moe.n * moe.k, moved)
    if m >= 8192:
        case.partial["deepgemm_gemms_alone"] = lambda: grouped_gemms_alone(moe, routings)
    return case
