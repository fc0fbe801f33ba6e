"""The GEMM peers: cuBLAS in bf16, and DeepGEMM in block FP8."""

import multiprocessing
from functools import partial
from multiprocessing.process import BaseProcess

import torch
from method import Case, Timer, check, checked, copies, randn
from packages import load_deep_gemm, unpack_deep_gemm
from quantize import block_dequantize, block_quantize, group_quantize

import tilewright


def gemm_bf16(m: int, n: int, k: int) -> Case:
    a, out = randn(m, k), randn(m, n)
    weights = [randn(n, k, scale=k**-0.5) for _ in range(copies(2 * n * k))]

    def reference() -> torch.Tensor:
        return a.float() @ weights[0].float().T

    def ours() -> Timer:
        out.fill_(torch.nan)
        return checked([partial(tilewright.gemm, a, w, out=out) for w in weights], reference, 1e-2)

    check("cublas", a @ weights[0].T, reference(), 1e-2)
    timer = Timer([partial(torch.mm, a, w.T, out=out) for w in weights])
    return Case("cublas", timer, ours, 2 * m * n * k, 2 * (m * k + n * k + m * n))


def gemm_fp8(m: int, n: int, k: int) -> Case:
    deep_gemm = load_deep_gemm()
    a, a_scale = group_quantize(randn(m, k))
    weights = [block_quantize(randn(n, k, scale=k**-0.5)) for _ in range(copies(n * k))]
    # Each side has the activations' scales in the order that it reads them.
    by_columns, out = a_scale.T.contiguous().T, randn(m, n)

    def reference() -> torch.Tensor:
        return (a.float() * a_scale.repeat_interleave(128, 1)) @ block_dequantize(*weights[0]).T

    def ours() -> Timer:
        out.fill_(torch.nan)
        gemm = partial(tilewright.gemm, a, a_scale=a_scale, out=out)
        return checked([partial(gemm, w, w_scale=scale) for w, scale in weights], reference, 1e-2)

    calls = [
        partial(deep_gemm.fp8_gemm_nt, (a, by_columns), w, out, compiled_dims="nk", disable_ue8m0_cast=True)
        for w in weights
    ]
    calls[0]()
    check("deepgemm", out, reference(), 1e-2)
    return Case("deepgemm", Timer(calls), ours, 2 * m * n * k, m * k + n * k + 2 * m * n)


def start_compiling_fp8(shapes: list[tuple[int, int, int]]) -> list[BaseProcess]:
    """Fills DeepGEMM's disk cache from a process for each shape: one after another, they would take a minute."""
    if shapes:
        unpack_deep_gemm()
    context = multiprocessing.get_context("spawn")
    workers: list[BaseProcess] = [context.Process(target=gemm_fp8, args=shape, daemon=True) for shape in shapes]
    for worker in workers:
        worker.start()
    return workers
