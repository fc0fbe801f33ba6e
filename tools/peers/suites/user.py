"""Kernels that users write: tile/*.tile, with no table and tuned, against Triton, torch.compile and PyTorch.

Tilewright and Triton are given their outputs, since Tilewright would otherwise zero them first. PyTorch and
torch.compile allocate theirs, which takes no time in a graph.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewright
from baselines import triton_flash, triton_matmul, triton_rows
from harness.case import Case, Contender
from harness.check import Check
from harness.settings import DEVICE, SMALL
from harness.timer import Call, Result
from inputs.data import copies, randn

FOLDER = Path(__file__).with_name("tile")

# These are Triton's configs, with the fields in the order that each launcher takes them.
WARPS = [(2,), (4,), (8,), (16,)]
BLOCKS = [(2048, 4), (4096, 8), (8192, 16), (16384, 16), (16384, 32)]
TRANSPOSES = [(64, 64, 4), (64, 64, 8), (128, 64, 8), (128, 128, 8)]
MATMULS = [(128, 256, 8, 3, 1), (128, 256, 8, 3, 0), (128, 128, 4, 4, 1), (128, 128, 4, 3, 0), (128, 128, 8, 4, 1)]
SWIGLUS = [(128, 128, 8, 3, 1), (128, 128, 8, 4, 1), (128, 128, 8, 4, 0), (128, 64, 4, 3, 0)]
FLASHES = [(128, 128, 8, 2), (128, 128, 8, 3), (128, 64, 8, 3), (128, 64, 4, 2), (64, 64, 4, 2)]

# A formula is an op in PyTorch, which takes the inputs alone.
Formula = Callable[..., Result]


class Arguments(NamedTuple):
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]


def eager(formula: Formula) -> Contender:
    return lambda: lambda it: formula(*it.inputs)


def compiled(formula: Formula) -> Contender:
    return lambda: eager(torch.compile(formula, dynamic=False, fullgraph=True))()


def user_case(
    launcher: Callable[..., None],
    configs: Sequence[tuple[int, ...]],
    draw: Callable[[], Arguments],
    formula: Formula,
    peers: Mapping[str, Contender],
    *,
    flops: int = 0,
    limit: float = 1e-2,
    sample: list[int] | slice = slice(None),
    **settings: Any,
) -> Case:
    """The tile file is named as Triton's `launcher` is. The reference is `formula` on a `sample` of the first axis."""
    first = draw()
    nbytes = sum(tensor.nbytes for side in first for tensor in side)
    sets = [first, *(draw() for _ in range(copies(nbytes) - 1))]
    kernel = cache(lambda: tilewright.kernel(FOLDER / f"{launcher.__name__}.tile"))

    def triton(config: tuple[int, ...]) -> Call:
        def call(it: Arguments) -> Result:
            launcher(*it.inputs, *it.outputs, *config, **settings)
            return tuple(it.outputs)

        return call

    def tune(seconds: float) -> dict[str, Any]:
        return kernel().tune(*first.inputs, budget=seconds, **settings)

    contenders: dict[str, Contender] = {
        "tilewright": lambda: lambda it: kernel()(*it.inputs, *it.outputs, **settings),
        **{f"triton[{','.join(map(str, config))}]": partial(triton, config) for config in configs},
        **peers,
    }
    wide = [tensor[sample].float() if tensor.is_floating_point() else tensor[sample] for tensor in first.inputs]
    return Case(sets, Check(formula(*wide), limit, lambda out: out[sample]), contenders, flops, nbytes, tune)


def softmax(m: int, n: int) -> Case:
    launcher, configs = (triton_rows.softmax, WARPS) if n <= 16384 else (triton_rows.softmax_long, BLOCKS)
    m, n = (5, n // 13) if SMALL else (m, n)

    def formula(x: torch.Tensor) -> torch.Tensor:
        return x.softmax(1)

    peers = {"torch": eager(formula), "torch_compile": compiled(formula)}
    return user_case(launcher, configs, lambda: Arguments([randn(m, n)], [randn(m, n)]), formula, peers)


def add_rms_norm(m: int, n: int) -> Case:
    m, n = (5, 256) if SMALL else (m, n)

    def draw() -> Arguments:
        return Arguments([randn(m, n), randn(m, n), randn(n)], [randn(m, n), randn(m, n)])

    def formula(x: torch.Tensor, residual: torch.Tensor, gain: torch.Tensor) -> Result:
        y = x.float() + residual.float()
        return (y * (y.square().mean(1, keepdim=True) + 1e-6).rsqrt() * gain).to(x.dtype), y.to(x.dtype)

    return user_case(triton_rows.add_rms_norm, WARPS, draw, formula, {"torch_compile": compiled(formula)})


def layer_norm(m: int, n: int) -> Case:
    m, n = (5, 256) if SMALL else (m, n)

    def draw() -> Arguments:
        return Arguments([randn(m, n), randn(n), randn(n)], [randn(m, n)])

    def formula(x: torch.Tensor, gain: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, (n,), gain, bias)

    peers = {"torch": eager(formula), "torch_compile": compiled(formula)}
    return user_case(triton_rows.layer_norm, WARPS, draw, formula, peers)


def cross_entropy(m: int, n: int) -> Case:
    m, n = (5, 9000) if SMALL else (m, n)

    def draw() -> Arguments:
        labels = torch.randint(0, n, (m,), device=DEVICE, dtype=torch.int32)
        return Arguments([randn(m, n), labels], [torch.empty(m, device=DEVICE)])

    def formula(x: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(x.float(), label.long(), reduction="none")

    return user_case(triton_rows.cross_entropy, BLOCKS, draw, formula, {"torch_compile": compiled(formula)}, limit=1e-4)


def transpose(m: int, n: int) -> Case:
    m, n = (100, 200) if SMALL else (m, n)

    def formula(x: torch.Tensor) -> torch.Tensor:
        return x.T.contiguous()

    peers = {"torch_compile": compiled(formula)}
    return user_case(triton_rows.transpose, TRANSPOSES, lambda: Arguments([randn(m, n)], [randn(n, m)]), formula, peers)


def gemm_bias_gelu(m: int, n: int, k: int) -> Case:
    m, n, k = (256, 256, 128) if SMALL else (m, n, k)

    def draw() -> Arguments:
        return Arguments([randn(m, k), randn(n, k, scale=k**-0.5), randn(n)], [randn(m, n)])

    def formula(a: torch.Tensor, w: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return functional.gelu(torch.addmm(bias, a, w.T))

    def gemm_alone() -> tuple[Call, Check]:
        a, w, _ = case.sets[0].inputs
        return (lambda it: it.inputs[0] @ it.inputs[1].T), Check(a.float() @ w.float().T)

    peers = {
        # cuBLASLt's fused GELU is the tanh form, which is within the limit.
        "cublaslt_fused": eager(lambda a, w, bias: torch._addmm_activation(bias, a, w.T, use_gelu=True)),
        "cublas_alone": gemm_alone,
        "torch_compile": compiled(formula),
    }
    case = user_case(triton_matmul.gemm_bias_gelu, MATMULS, draw, formula, peers, flops=2 * m * n * k)
    return case


def swiglu(m: int, n: int, k: int) -> Case:
    m, n, k = (256, 256, 128) if SMALL else (m, n, k)

    def draw() -> Arguments:
        return Arguments([randn(m, k), randn(n, k, scale=k**-0.5), randn(n, k, scale=k**-0.5)], [randn(m, n)])

    def formula(a: torch.Tensor, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return functional.silu(a @ gate.T) * (a @ up.T)

    peers = {"torch_compile": compiled(formula)}
    return user_case(triton_matmul.swiglu, SWIGLUS, draw, formula, peers, flops=4 * m * n * k)


def bmm(batch: int, m: int, n: int, k: int) -> Case:
    batch, m, n, k = (2, 256, 256, 128) if SMALL else (batch, m, n, k)

    def draw() -> Arguments:
        return Arguments([randn(batch, m, k), randn(batch, k, n, scale=k**-0.5)], [randn(batch, m, n)])

    peers = {"cublas": eager(torch.bmm)}
    return user_case(triton_matmul.bmm, MATMULS, draw, torch.bmm, peers, flops=2 * batch * m * n * k)


def flash(heads: int, length: int, d: int, causal: bool) -> Case:
    heads, length = (2, 256) if SMALL else (heads, length)

    def draw() -> Arguments:
        return Arguments([randn(heads, length, d) for _ in "qkv"], [randn(heads, length, d)])

    def sdpa(backend: SDPBackend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=causal)[0]

    backends = {"cudnn": SDPBackend.CUDNN_ATTENTION, "fa2": SDPBackend.FLASH_ATTENTION}
    peers = {name: eager(partial(sdpa, backend)) for name, backend in backends.items()}
    formula, flops = partial(sdpa, SDPBackend.MATH), (2 if causal else 4) * heads * length * length * d
    ends = [0, heads - 1]
    return user_case(triton_flash.flash, FLASHES, draw, formula, peers, flops=flops, sample=ends, causal=causal)
