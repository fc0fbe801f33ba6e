"""The same products from Triton, compiled with no GPU."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from blackwell.cases import Case

TYPES = {"bf16": "bf16", "f16": "fp16", "tf32": "fp32", "i8": "i8", "e4m3": "fp8e4nv", "e2m1": "u8"}


def product(
    a: tl.tensor,
    b: tl.tensor,
    a_scale: tl.tensor,
    b_scale: tl.tensor,
    out: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    A_TURNED: tl.constexpr,
    B_TURNED: tl.constexpr,
) -> None:
    a_depth: tl.constexpr = K // 2 if A == "e2m1" else K
    b_depth: tl.constexpr = K // 2 if B == "e2m1" else K
    rows, columns = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    across, down = tl.arange(0, a_depth)[None, :], tl.arange(0, b_depth)[:, None]
    x = tl.load(a + (across * M + rows if A_TURNED else rows * a_depth + across))
    y = tl.load(b + (down * N + columns if B_TURNED else columns * b_depth + down))
    if BLOCK:
        blocks = tl.arange(0, K // BLOCK)[None, :]
        x_scales = tl.load(a_scale + rows * (K // BLOCK) + blocks)
        y_scales = tl.load(b_scale + tl.arange(0, N)[:, None] * (K // BLOCK) + blocks)
        sums = tl.dot_scaled(x, x_scales, A, y, y_scales, B)
    else:
        sums = tl.dot(x, y)
    tl.store(out + rows * N + columns, sums)


def triton_ptx(case: Case) -> str:
    scale = "fp8e4nv" if case.block == 16 else "u8"
    kinds = [*(TYPES[name] for name in case.types), scale, scale, "i32" if case.types[0] == "i8" else "fp32"]
    types = {name: f"*{kind}" for name, kind in zip(["a", "b", "a_scale", "b_scale", "out"], kinds, strict=True)}
    values = [case.m, case.n, case.k, case.block, *case.types, *case.transposed]
    constants = dict(zip(["M", "N", "K", "BLOCK", "A", "B", "A_TURNED", "B_TURNED"], values, strict=True))
    aligned = {(place,): [["tt.divisibility", 16]] for place in range(len(types))}
    source = ASTSource(triton.jit(product), types | dict.fromkeys(constants, "constexpr"), constants, aligned)
    target = GPUTarget("cuda", 100 if case.target == "sm_100a" else 120, 32)
    return str(triton.compile(source, target, {"num_warps": 4}).asm["ptx"])
