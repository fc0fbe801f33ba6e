"""Triton kernels that do what ours do in their hot loops, compiled for AMD with no GPU."""

from collections.abc import Callable, Iterator
from itertools import product

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


def products(
    a: tl.tensor,
    w: tl.tensor,
    a_scale: tl.tensor,
    w_scale: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    GATHERS: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """A GEMM, or with `GATHERS` one of a MoE layer. `k` and `BK` count elements as they are stored."""
    own = tl.program_id(0) * BM + tl.arange(0, BM)
    rows = tl.load(tokens + own) if GATHERS else own
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    left = a + rows[:, None] * k + tl.arange(0, BK)[None, :]
    right = w + columns[None, :] * k + tl.arange(0, BK)[:, None]
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(k, BK)):
        x, y = tl.load(left), tl.load(right)
        if FORMAT == "bf16":
            acc = tl.dot(x, y, acc)
        elif FORMAT == "fp8_block":
            x_scales = tl.load(a_scale + rows * (k // BK) + step)
            y_scales = tl.load(w_scale + columns // 128 * (k // BK) + step)
            acc += tl.dot(x, y) * x_scales[:, None] * y_scales[None, :]
        else:
            groups = step * (BK // 16) + tl.arange(0, BK // 16)[None, :]
            x_scales = tl.load(a_scale + rows[:, None] * (k // 16) + groups)
            y_scales = tl.load(w_scale + columns[:, None] * (k // 16) + groups)
            acc = tl.dot_scaled(x, x_scales, "e2m1", y, y_scales, "e2m1", acc)
        left += BK
        right += BK
    tl.store(out + own[:, None] * n + columns[None, :], acc.to(tl.bfloat16))


def attention(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, n: tl.tensor, BM: tl.constexpr, BN: tl.constexpr
) -> None:
    """The unmasked steps, on dense keys of 128 channels."""
    channels = tl.arange(0, 128)[None, :]
    own = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None] * 128 + channels
    query, keys = tl.load(q + own), tl.arange(0, BN)[:, None] * 128 + channels
    acc, total, top = tl.zeros((BM, 128), tl.float32), tl.zeros((BM,), tl.float32), tl.full((BM,), -1e30, tl.float32)
    for first in range(0, n, BN):
        score = tl.dot(query, tl.load(k + first * 128 + keys).T)
        peak = tl.maximum(top, tl.max(score, 1) * 0.1275)
        weight, fade = tl.exp2(score * 0.1275 - peak[:, None]), tl.exp2(top - peak)
        total = total * fade + tl.sum(weight, 1)
        acc = tl.dot(weight.to(tl.bfloat16), tl.load(v + first * 128 + keys), acc * fade[:, None])
        top = peak
    tl.store(out + own, (acc / total[:, None]).to(tl.bfloat16))


def assembly(
    kernel: Callable[..., None], arch: str, types: dict[str, str], constants: dict[str, object], **options: int
) -> str:
    # What Triton's launcher infers of aligned tensors under 2 GiB.
    facts = {
        (place,): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * kind.startswith("*")
        for place, kind in enumerate(types.values())
    }
    source = ASTSource(triton.jit(kernel), types | dict.fromkeys(constants, "constexpr"), constants, facts)
    return str(triton.compile(source, GPUTarget("hip", arch, 64), options | {"num_stages": 2}).asm["amdgcn"])


def product_variants(arch: str, form: str, gathers: bool) -> Iterator[str]:
    """With 16x16 instructions, as ours have, so that the counts compare."""
    code, scale, depth = {"bf16": ("bf16", "fp32", 64), "fp8_block": ("fp8e4b8", "fp32", 128)}.get(
        form, ("u8", "u8", 128)
    )
    tensors = {"a": code, "w": code, "a_scale": scale, "w_scale": scale, "tokens": "i32", "out": "bf16"}
    types = {name: f"*{kind}" for name, kind in tensors.items()} | {"n": "i32", "k": "i32"}
    tiles = [(64, 128, 4), (128, 128, 4), (128, 256, 8)] + [(256, 256, 8)] * (not gathers)
    for (rows, columns, warps), pack in product(tiles, [1, 2] if arch == "gfx942" else [1]):
        constants = {"FORMAT": form, "GATHERS": gathers, "BM": rows, "BN": columns, "BK": depth}
        yield assembly(products, arch, types, constants, num_warps=warps, matrix_instr_nonkdim=16, kpack=pack)


def attention_variants(arch: str) -> Iterator[str]:
    types = dict.fromkeys(["q", "k", "v", "out"], "*bf16") | {"n": "i32"}
    for keys in (32, 64):
        yield assembly(attention, arch, types, {"BM": 128, "BN": keys}, num_warps=4, matrix_instr_nonkdim=32)
