"""Every case's name and shape. `tilewright bench` has the dense GEMMs and the MoE layers under the same names."""

import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

# (M, N, K): out[M, N] = a[M, K] @ w[N, K].T
GEMM_BF16 = [
    (16, 6144, 4096),
    (128, 6144, 4096),
    (1024, 6144, 4096),
    (4096, 4096, 4096),
    (4096, 28672, 4096),
    (8192, 8192, 8192),
]
# The widths of published models' hidden states, and of what they project those to or from.
HIDDEN = [2048, 2880, 3584, 4096, 5120, 6144, 7168, 8192]
PROJECTED = [1024, 1536, 2112, 4096, 5120, 6144, 11008, 12288, 14336, 16384, 18944, 28672]
GEMM_STRIDED = [(128, 6144, 4096), (4096, 4096, 4096)]
GEMM_BY_ROWS = [(4096, 4096, 4096), (4096, 14336, 4096), (8192, 8192, 8192)]
# Llama-3.1-8B's layers, and its largest again with zero points.
GEMM_INT4 = [
    (has_zeros, m, n, 4096 if n > 4096 else 14336)
    for has_zeros, n in ((False, 6144), (False, 28672), (False, 4096), (True, 28672))
    for m in (1, 16, 64, 128, 1024, 4096)
]
GEMM_FP8 = [(m, n, k) for m in (64, 4096) for n, k in ((2112, 7168), (24576, 1536), (7168, 16384), (7168, 2048))]
# name: (format, experts, intermediate size per rank, hidden size, top-k)
MOE = {
    "qwen3-30b-a3b": ("bf16", 128, 768, 2048, 8),
    "mixtral-tp2": ("bf16", 8, 7168, 4096, 2),
    "mimo-v2.5-pro-tp4": ("fp8", 384, 512, 6144, 8),
    "deepseek-v3-tp8": ("fp8", 256, 256, 7168, 8),
}
TOKENS = [1, 16, 128, 1024, 8192]

# (kernel, its sizes as suites/user.py takes them)
USER = [
    ("softmax", (4096, 4096)),
    ("softmax", (256, 131072)),
    ("add_rms_norm", (8192, 4096)),
    ("layer_norm", (8192, 4096)),
    ("transpose", (8192, 8192)),
    ("cross_entropy", (1024, 128256)),
    ("gemm_bias_gelu", (4096, 4096, 4096)),
    ("swiglu", (4096, 7168, 4096)),
    ("bmm", (32, 1024, 1024, 1024)),
]
# (heads, length, head size)
FLASH = (64, 4096, 128)
EDITS = ["base", "minus", "dynK", "biasinit", "batched", "inplace", "sparse", "fp8one", "fp8two", "f32", "tf32"]
# (sequences, length, query heads, KV heads, head size)
ATTENTION = {
    "prefill": [
        (1, 8192, 32, 4, 128),
        (1, 8192, 32, 8, 128),
        (4, 2048, 32, 8, 128),
        (1, 16384, 32, 8, 128),
        (1, 8192, 32, 8, 64),
        (4, 2048, 32, 8, 64),
    ],
    "decode": [(sequences, 4096, 32, kv_heads, 128) for kv_heads in (4, 8) for sequences in (1, 64)],
}
QUANTIZED_CACHES = [(kv_format, 64, 4096, 32, kv_heads, 128) for kv_format in ("fp8", "nvfp4") for kv_heads in (4, 8)]
# (sequences, length, query heads)
MLA = [(64, 4096, 16), (64, 4096, 128)]
# (phase, sequences, length, page size)
SPARSE = [
    (phase, sequences, 131072, page)
    for phase, sequences in (("prefill", 1), ("decode", 1), ("decode", 8), ("decode", 32))
    for page in (128, 16)
]
# (sequences, length, heads, head size)
GATED_DELTA = (4, 4096, 16, 128)
GROUPED = [(layer, tokens) for layer in ("qwen3-30b-a3b", "mixtral-tp2") for tokens in (1024, 8192)]
# Every run times this plain read too, as the yardstick for the cases that wait for memory.
YARDSTICK = "read-bandwidth"


class Recipe(NamedTuple):
    """Says how to build a case, so that the cases can be listed and shared out without importing PyTorch."""

    suite: str
    function: str
    arguments: tuple[object, ...] = ()
    # Cases that name the same process share it, because they share weights or have little to compile.
    process: str | None = None
    uses_tables: bool = True


def untuned(suite: str, arguments: tuple[object, ...]) -> Recipe:
    return Recipe(suite, "case", arguments, uses_tables=False)


def sized(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def random_gemms() -> Iterator[tuple[int, int, int]]:
    """M is log-uniform from 1 to 4096."""
    draw = random.Random(0)
    for _ in range(40):
        m, hidden, other = round(4096 ** draw.random()), draw.choice(HIDDEN), draw.choice(PROJECTED)
        yield (m, hidden, other) if draw.random() < 0.5 else (m, other, hidden)


def recipes() -> Iterator[tuple[str, Recipe]]:
    yield YARDSTICK, Recipe("bandwidth", "read")
    for mnk in GEMM_BF16:
        yield f"gemm-bf16/{sized(mnk)}", Recipe("gemm", "bf16", mnk, process="gemm-bf16")
    for index, mnk in enumerate(random_gemms()):
        yield f"gemm-random/{sized(mnk)}", Recipe("gemm", "bf16", mnk, f"gemm-random-{index % 8}", uses_tables=False)
    for mnk in GEMM_STRIDED:
        yield f"gemm-strided/{sized(mnk)}", Recipe("gemm", "strided", mnk, process="gemm-strided")
    for mnk in GEMM_FP8:
        yield f"gemm-fp8/{sized(mnk)}", Recipe("gemm", "fp8", mnk)
    for name, mnk in itertools.product(("int8", "fp8_channel"), GEMM_BY_ROWS):
        yield f"gemm-{name}/{sized(mnk)}", Recipe("gemm", "by_rows", (name, *mnk), process=f"gemm-{name}")
    for has_zeros, m, n, k in GEMM_INT4:
        name = f"gemm-int4/{sized((m, n, k))}{'-zeros' if has_zeros else ''}"
        yield name, Recipe("int4", "gemm", (has_zeros, m, n, k))
    for tokens in TOKENS:
        yield f"moe-int4/qwen3-30b-a3b/{tokens}", Recipe("int4", "moe", ("qwen3-30b-a3b", tokens))
    for layer in MOE:
        for tokens in TOKENS:
            yield f"moe/{layer}/{tokens}", Recipe("moe", "case", (layer, tokens), process=layer)
    for kernel, sizes in USER:
        yield f"user/{kernel}/{sized(sizes)}", Recipe("user", kernel, sizes, uses_tables=False)
    for suffix, is_causal in (("-causal", True), ("", False)):
        yield f"flash/{sized(FLASH)}{suffix}", Recipe("user", "flash", (*FLASH, is_causal), uses_tables=False)
    for edit in EDITS:
        yield f"edits/{edit}", untuned("edits", (edit,))
    for phase, shapes in ATTENTION.items():
        for shape in shapes:
            yield "attention-{}/{}x{}/{}q{}kv-d{}".format(phase, *shape), untuned("attention", (phase, *shape))
    for cached in QUANTIZED_CACHES:
        yield "attention-decode-{}/{}x{}/{}q{}kv-d{}".format(*cached), untuned("quantized_cache", cached)
    for latent in MLA:
        yield "mla-decode/{}x{}/{}".format(*latent), untuned("mla", latent)
    for problem in SPARSE:
        yield "sparse-{}/{}x{}/page{}".format(*problem), untuned("sparse", problem)
    yield f"gated-delta-prefill/{sized(GATED_DELTA[:2])}", untuned("gated_delta", GATED_DELTA)
    for tokens in TOKENS:
        yield f"mxfp4/gpt-oss-20b/{tokens}", Recipe("mxfp4", "case", (tokens,))
    for layer, tokens in GROUPED:
        yield f"grouped/{layer}/{tokens}", Recipe("grouped", "case", (layer, tokens))


CASES = dict(recipes())
