"""Counts the hot loops of our AMD code beside Triton's and AITER's. It needs `triton` and LLVM's tools, and no GPU."""

import argparse
import subprocess
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import triton
from amd.kernels import attention_variants, product_variants
from amd.loops import Loop

SQUARE = "gemm m=4096 n=4096 k=4096"
LAYER = "moe experts=256 hidden=7168 intermediate=256 top_k=8"
PREFILL = "attention_prefill tokens=4096 kv_heads=8 group=4 head_dim=128 page=16"
W4A4 = "format=mxfp4 activations=native"

# Each unit of work, with how many of them a loop has.
UNITS: dict[str, Callable[[Loop], float]] = {
    "matrix instruction": lambda loop: loop.matrix,
    "32x32 scores": lambda loop: loop.products / (32 * 32 * 2 * 128),
    "weight of a lane": lambda loop: 16 * loop.matrix,
}


@dataclass(frozen=True)
class Case:
    arch: str
    name: str
    op: str
    triton: Callable[[str], Iterable[str]] | None = None
    # A code object under `hsa/<arch>` in AITER's source.
    aiter: str | None = None
    unit: str = "matrix instruction"


def products(form: str, gathers: bool) -> Callable[[str], Iterable[str]]:
    return lambda arch: product_variants(arch, form, gathers)


CASES = [
    Case("gfx950", "bf16 GEMM", SQUARE, products("bf16", False), "bf16gemm/bf16gemm_bf16_tn_256x256.co"),
    Case("gfx942", "bf16 GEMM", SQUARE, products("bf16", False)),
    Case(
        "gfx942",
        "FP8 MoE",
        f"{LAYER} tokens=4096 format=fp8_block fnuz=1",
        products("fp8_block", True),
        "fmoe/silu/fmoe_bf16_blockscaleFp8_g1u1_vs_silu_1tg_32x256.co",
    ),
    Case("gfx950", "W4A4 MoE", f"{LAYER} tokens=4096 {W4A4}", products("mxfp4", True)),
    Case(
        "gfx950",
        "W4A4 GEMM",
        f"{SQUARE} {W4A4}",
        products("mxfp4", False),
        "f4gemm/f4gemm_bf16_per1x32Fp4_BpreShuffle_256x256.co",
    ),
    Case("gfx950", "Attention", PREFILL, attention_variants, "fmha_v3_fwd/fwd_hd128_bf16.co", "32x32 scores"),
    Case("gfx942", "Attention", PREFILL, attention_variants, unit="32x32 scores"),
    Case("gfx1250", "MXFP4 MoE", f"{LAYER} tokens=4096 format=mxfp4"),
    Case("gfx1151", "MXFP4 MoE, one token", f"{LAYER} tokens=1 format=mxfp4", unit="weight of a lane"),
]


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def ours(tilewright: str, case: Case) -> Loop:
    """Of the op's first kernel that multiplies, with the cost model's schedule."""
    op, *settings = case.op.split()
    kernels = output(tilewright, "compile", op, "--target", case.arch, "--emit", "asm", "--set", *settings)
    return Loop.of(case.arch, next(it for it in kernels.split(".amdgcn_target") if "v_mfma" in it or "v_wmma" in it))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tilewright", default="target/release/tilewright")
    parser.add_argument("--aiter", type=Path, help="a checkout of ROCm/aiter; without one, its column is empty")
    parser.add_argument("--llvm", type=Path, default="/usr/lib/llvm-22/bin", help="where llvm-mca and llvm-objdump are")
    args = parser.parse_args()

    def cell(case: Case, loop: Loop | None) -> str:
        if loop is None:
            return ""
        units, busy = UNITS[case.unit](loop), loop.busy(str(args.llvm / "llvm-mca"))
        return f"{len(loop.code) / units:.1f}, {loop.vector / units:.1f}" + (f", {busy:.0%}" if busy else "")

    print(f"| Target | Loop | For each | Ours | Triton {triton.__version__} | AITER |\n|---|---|---|---|---|---|")
    for case in CASES:
        variants = [Loop.of(case.arch, text) for text in (case.triton(case.arch) if case.triton else [])]
        best = min(variants, key=lambda loop: len(loop.code) / loop.products, default=None)
        aiter = None
        if args.aiter and case.aiter:
            flags = ["-d", "--symbolize-operands", f"--mcpu={case.arch}"]
            aiter = Loop.of(
                case.arch, output(args.llvm / "llvm-objdump", *flags, args.aiter / "hsa" / case.arch / case.aiter)
            )
        cells = " | ".join(cell(case, loop) for loop in (ours(args.tilewright, case), best, aiter))
        print(f"| {case.arch} | {case.name} | {case.unit} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
