"""The library's GEMM against cuBLAS, DeepGEMM and PyTorch's 8-bit products. The calls rotate over the weights."""

import torch

import tilewright
from baselines.packages import load_deep_gemm
from harness.case import Case, Contender
from harness.check import Check
from harness.settings import SMALL
from harness.timer import Call
from inputs.data import BF16, copies, randn
from inputs.quantize import block_dequantize, block_quantize, group_quantize

SMALL_SHAPE = 7, 200, 256


def bf16(m: int, n: int, k: int) -> Case:
    m, n, k = SMALL_SHAPE if SMALL else (m, n, k)
    a, out = randn(m, k, dtype=BF16), randn(m, n, dtype=BF16)
    weights = [randn(n, k, scale=k**-0.5, dtype=BF16) for _ in range(copies(2 * n * k, least=4))]
    contenders: dict[str, Contender] = {
        "tilewright": lambda: lambda w: tilewright.gemm(a, w, out=out),
        "cublas": lambda: lambda w: torch.mm(a, w.T, out=out),
    }
    check = Check(a.float() @ weights[0].float().T)
    return Case(weights, check, contenders, 2 * m * n * k, 2 * (m * k + n * k + m * n))


def strided(m: int, n: int, k: int) -> Case:
    """Every tensor is a slice of the columns of a wider one. The peer is our own GEMM on dense copies."""
    m, n, k = SMALL_SHAPE if SMALL else (m, n, k)
    a, out = randn(m, 3 * k, dtype=BF16)[:, k : 2 * k], randn(m, 2 * n, dtype=BF16)[:, n:]
    views = [randn(n, 2 * k, scale=k**-0.5, dtype=BF16)[:, :k] for _ in range(copies(2 * n * k, least=4))]
    dense_a, dense_out = a.contiguous(), out.contiguous()
    contenders: dict[str, Contender] = {
        "tilewright": lambda: lambda w: tilewright.gemm(a, w[0], out=out),
        "dense": lambda: lambda w: tilewright.gemm(dense_a, w[1], out=dense_out),
    }
    check = Check(a.float() @ views[0].float().T)
    return Case([(w, w.contiguous()) for w in views], check, contenders, 2 * m * n * k, 2 * (m * k + n * k + m * n))


def fp8(m: int, n: int, k: int) -> Case:
    m, n, k = SMALL_SHAPE if SMALL else (m, n, k)
    (a, a_scale), out = group_quantize(randn(m, k)), randn(m, n, dtype=BF16)
    weights = [block_quantize(randn(n, k, scale=k**-0.5)) for _ in range(copies(n * k, least=4))]

    def deepgemm() -> Call:
        # Each side has the activations' scales in the order that it reads them.
        library, by_columns = load_deep_gemm(), a_scale.T.contiguous().T

        def call(w: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
            library.fp8_gemm_nt((a, by_columns), w, out, compiled_dims="nk", disable_ue8m0_cast=True)
            return out

        return call

    contenders: dict[str, Contender] = {
        "tilewright": lambda: lambda w: tilewright.gemm(a, w[0], a_scale=a_scale, w_scale=w[1], out=out),
        "deepgemm": deepgemm,
    }
    check = Check((a.float() * a_scale.repeat_interleave(128, 1)) @ block_dequantize(*weights[0]).T)
    return Case(weights, check, contenders, 2 * m * n * k, m * k + n * k + 2 * m * n)


def by_rows(name: str, m: int, n: int, k: int) -> Case:
    """Both sides are given quantised activations. `torch._int_mm` applies no scales, and writes its int32 sums."""
    m, n, k = SMALL_SHAPE if SMALL else (m, n, k)

    def draw(rows: int, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
        x = randn(rows, k, scale=scale).float()
        unit = x.abs().amax(1, keepdim=True) / (127 if name == "int8" else 448)
        return (x / unit).round().to(torch.int8) if name == "int8" else (x / unit).to(torch.float8_e4m3fn), unit

    (a, a_scale), out = draw(m, 1), randn(m, n, dtype=BF16)
    weights = [draw(n, k**-0.5) for _ in range(copies(n * k, least=4))]
    sums = a.float() @ weights[0][0].float().T
    contenders: dict[str, Contender] = {
        "tilewright": lambda: lambda w: tilewright.gemm(a, w[0], a_scale=a_scale, w_scale=w[1], out=out)
    }
    if name == "int8":
        unscaled = Check(sums, start=sums.new_zeros((), dtype=torch.int32))
        contenders["int_mm"] = lambda: (lambda w: torch._int_mm(a, w[0].T), unscaled)
    else:
        contenders["scaled_mm"] = lambda: lambda w: torch._scaled_mm(a, w[0].T, a_scale, w[1].T, out_dtype=BF16)
    check = Check(sums * a_scale * weights[0][1].T)
    return Case(weights, check, contenders, 2 * m * n * k, m * k + n * k + 2 * m * n)
