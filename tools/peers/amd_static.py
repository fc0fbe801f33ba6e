"""Compares our AMD code for a bf16 GEMM with Triton's for the same tile. It needs `triton`, and no GPU."""

import argparse
import re
import subprocess
from typing import NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

DEPTH = 64
STAGES = 2
# The side of a tile, and its warps.
TILES = [(128, 4), (256, 8)]


class Count(NamedTuple):
    per_matrix: float
    registers: int
    lds: int

    def __str__(self) -> str:
        return f"{self.per_matrix:.2f} | {self.registers} | {self.lds}"


def gemm(
    a: tl.tensor,
    w: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    side: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    across = tl.cdiv(n, side)
    rows = tl.program_id(0) // across * side + tl.arange(0, side)
    columns = tl.program_id(0) % across * side + tl.arange(0, side)
    left = a + (rows % m)[:, None] * k + tl.arange(0, depth)[None, :]
    right = w + (columns % n)[None, :] * k + tl.arange(0, depth)[:, None]
    acc = tl.zeros((side, side), tl.float32)
    for _ in range(tl.cdiv(k, depth)):
        acc = tl.dot(tl.load(left), tl.load(right), acc)
        left += depth
        right += depth
    inside = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(out + rows[:, None] * n + columns[None, :], acc.to(tl.bfloat16), mask=inside)


def count(assembly: str, dynamic_lds: int = 0) -> Count:
    """Of the shortest loop that has matrix instructions."""
    labels: dict[str, int] = {}
    code: list[str] = []
    loops: list[list[str]] = []
    for line in assembly.splitlines():
        if label := re.match(r"(\.LBB\w+):", line):
            labels[label[1]] = len(code)
        elif instruction := re.match(r"\s+([a-z]+_\w+)\s*(\S*)", line):
            code.append(instruction[1])
            if "branch" in instruction[1] and instruction[2] in labels:
                loops.append(code[labels[instruction[2]] :])
    loop = min((loop for loop in loops if any("mfma" in name for name in loop)), key=len)
    figures = {key: int(value) for key, value in re.findall(r"\.(\w+): +(\d+)\n", assembly)}
    per_matrix = len(loop) / sum("mfma" in name for name in loop)
    return Count(per_matrix, figures["vgpr_count"], figures["group_segment_fixed_size"] + dynamic_lds)


def theirs(arch: str, side: int, warps: int) -> Count:
    """With our shape of instruction, so that the counts compare, and the better of its ways to read operands."""
    signature = dict.fromkeys(["a", "w", "out"], "*bf16") | dict.fromkeys("mnk", "i32")
    signature |= dict.fromkeys(["side", "depth"], "constexpr")
    # What Triton's launcher infers of aligned tensors under 2 GiB.
    facts = {(i,): [["tt.divisibility", 16]] + [["tt.pointer_range", 32]] * (i < 3) for i in (0, 1, 2, 4, 5)}
    source = ASTSource(triton.jit(gemm), signature, {"side": side, "depth": DEPTH}, facts)
    options = {"num_warps": warps, "num_stages": STAGES, "matrix_instr_nonkdim": 16}
    packs = [1, 2] if arch == "gfx942" else [1]
    kernels = [triton.compile(source, GPUTarget("hip", arch, 64), options | {"kpack": pack}) for pack in packs]
    return min(count(kernel.asm["amdgcn"], kernel.metadata.shared) for kernel in kernels)


def ours(tilewright: str, arch: str, side: int, warps: int) -> Count:
    schedule = f"BM={side},BN={side},BK={DEPTH},warps={warps},across=2,stages={STAGES}"
    command = [tilewright, "compile", "gemm", "--target", arch, "--schedule", schedule, "--emit", "asm"]
    done = subprocess.run([*command, "--set", "m=4096", "n=4096", "k=4096"], check=True, capture_output=True, text=True)
    return count(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tilewright", default="target/release/tilewright")
    tilewright = parser.parse_args().tilewright
    print(
        f"Instructions for each matrix instruction, registers and LDS bytes: ours, then Triton {triton.__version__}'s"
    )
    for arch in ("gfx942", "gfx950"):
        for side, warps in TILES:
            both = f"{ours(tilewright, arch, side, warps)} | {theirs(arch, side, warps)}"
            print(f"| {arch} | {side}x{side}x{DEPTH}, {warps} warps | {both} |")


if __name__ == "__main__":
    main()
