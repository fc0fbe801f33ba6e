"""One GEMM in eleven spellings, with no table. Each one's peer is its plain form, so a ratio is the cost of an edit.

`base` is its own peer, which shows the noise. `fp8one` is measured against `base`, and `f32` and `tf32` against cuBLAS.
"""

from collections.abc import Callable
from functools import partial

import torch

import tilewright
from harness.case import Case, Contender
from harness.check import Check
from harness.settings import CHECKOUT, DEVICE, SMALL
from harness.timer import Call
from inputs.data import BF16, FP8, copies, randn

FOLDER = CHECKOUT / "tests/kernels/edits"
# The kernels' tables of scales and of blocks to keep are sized for 4096.
M = N = K = 256 if SMALL else 4096
# Each table of scales holds one number, so the result does not depend on the size of a tile. Both are exact in bf16.
A_SCALE, W_SCALE = 0.5, 1 / 32

# A set of inputs has the kernel's tensors by name.
Tensors = dict[str, torch.Tensor]


def tensors(edit: str) -> Tensors:
    batch, dtype = [2] if edit == "batched" else [], torch.float32 if edit.endswith("f32") else BF16
    found = {
        "a": randn(*batch, M, K, dtype=dtype),
        "w": randn(*batch, N, K, scale=K**-0.5, dtype=dtype),
        "out": randn(*batch, M, N, dtype=dtype),
    }
    if edit == "biasinit":
        found["bias"] = randn(N, dtype=torch.float32)
    elif edit == "sparse":
        found["keep"] = torch.ones(64, 64, device=DEVICE, dtype=torch.int32)
    elif edit.startswith("fp8"):
        found["a"], found["sa"] = (found["a"] / A_SCALE).to(FP8), torch.full((M, 32), A_SCALE, device=DEVICE)
        found["w"], found["sw"] = (found["w"] / W_SCALE).to(FP8), torch.full((32, 32), W_SCALE, device=DEVICE)
    return found


def values(inputs: Tensors, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives the numbers that `a` and `w` stand for."""
    a, w = inputs["a"].to(dtype), inputs["w"].to(dtype)
    return (a * A_SCALE, w * W_SCALE) if "sa" in inputs else (a, w)


def load(edit: str) -> Callable[..., torch.Tensor]:
    return tilewright.kernel(FOLDER / f"{edit}.tile")


def spelt(edit: str) -> Call:
    kernel = load(edit)
    return lambda inputs: kernel(**inputs)


def base(sets: list[Tensors], product: torch.Tensor) -> tuple[Call, Check]:
    """Runs the plain GEMM on the same numbers, once for each matrix of a batch."""
    kernel, operands = load("base"), {id(inputs): values(inputs, BF16) for inputs in sets}

    def call(inputs: Tensors) -> torch.Tensor:
        (a, w), out = operands[id(inputs)], inputs["out"]
        for matrices in zip(a, w, out, strict=True) if out.dim() == 3 else [(a, w, out)]:
            kernel(*matrices)
        return out

    return call, Check(product)


def check(edit: str, inputs: Tensors, product: torch.Tensor) -> Check:
    match edit:
        case "minus":
            return Check(-product)
        case "biasinit":
            return Check(product + inputs["bias"])
        case "inplace":
            # Each set has its own `out`, so one replay adds to it once. The start is as large as the product, so that
            # leaving out either, or adding twice, is far over the limit.
            return Check(product + inputs["out"], start=inputs["out"].clone())
        case "f32":
            # TF32 would be off by 3e-4.
            return Check(product, limit=1e-5)
        case "tf32":
            return Check(product, limit=1e-3)
    return Check(product)


def cublas(inputs: Tensors, is_tf32: bool) -> torch.Tensor:
    torch.backends.cuda.matmul.allow_tf32 = is_tf32
    try:
        return torch.mm(inputs["a"], inputs["w"].T, out=inputs["out"])
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def case(edit: str) -> Case:
    first = tensors(edit)
    nbytes = sum(tensor.nbytes for tensor in first.values())
    sets = [first, *(tensors(edit) for _ in range(copies(nbytes) - 1))]
    a, w = values(first, torch.float64)
    product = a @ w.mT
    contenders: dict[str, Contender] = {"tilewright": partial(spelt, edit)}
    if edit.endswith("f32"):
        contenders["cublas"] = lambda: partial(cublas, is_tf32=edit == "tf32")
    elif edit == "fp8two":
        contenders["fp8one"] = partial(spelt, "fp8one")
    else:
        contenders["base"] = partial(base, sets, product)
    return Case(sets, check(edit, first, product), contenders, 2 * product.numel() * K, nbytes)
