"""The products that are compared, each of one tile and one step, and our compiler's PTX for them."""

import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

BITS = {"bf16": 16, "f16": 16, "tf32": 32, "i8": 8, "e4m3": 8, "e2m1": 4}
# The settings of `gemm` for the types of its two operands and the size of a block.
FORMATS = {
    ("e4m3", "e4m3", 32): "format=mxfp8 activations=native",
    ("e2m1", "e2m1", 32): "format=mxfp4 activations=native",
    ("e4m3", "e2m1", 32): "format=mxfp4 activations=mxfp8",
    ("e2m1", "e2m1", 16): "format=nvfp4 activations=native",
}


@dataclass(frozen=True)
class Case:
    """`a[m, k] @ b[n, k].T` as the instruction sees it. A swapped product has the weights as `a`."""

    target: str
    types: tuple[str, str]
    m: int
    n: int
    k: int
    # The codes that share a scale, if there are scales.
    block: int = 0
    transposed: tuple[bool, bool] = (False, False)
    blocks: int = 1
    warps: int = 4
    across: int = 1
    swap: bool = False
    # Whether `a` goes through registers to tensor memory.
    held: bool = False

    def __str__(self) -> str:
        operands = " by ".join(name + ".T" * turned for name, turned in zip(self.types, self.transposed, strict=True))
        notes = f", blocks of {self.block}" * bool(self.block) + ", pair" * (self.blocks > 1) + ", swapped" * self.swap
        notes += ", from tensor memory" * self.held
        return f"{self.target} {operands} {self.m}x{self.n}x{self.k}{notes}"

    @property
    def depth(self) -> int:
        """Of one instruction."""
        return 256 // max(BITS[name] for name in self.types)

    @property
    def rows(self) -> int:
        """Of one block's part of a `tcgen05.mma`."""
        return min(self.m, 128)

    def ptx(self, binary: str) -> str:
        order = -1 if self.swap else 1
        (m, n), (left, right) = (self.m, self.n)[::order], self.types[::order]
        schedule = f"BM={m},BN={n},BK={self.k},warps={self.warps},across={self.across},swap={self.swap:d},split=1"
        if self.target == "sm_100a":
            schedule += f",mma_sync=0,cluster={self.blocks}" + ",cluster_axis=0" * (self.blocks > 1)
        with tempfile.TemporaryDirectory() as folder:
            if self.block:
                settings = f"m={m} n={n} k={self.k} out=f32 {FORMATS[left, right, self.block]}"
                op = ["gemm", "--set", *settings.split()]
            else:
                op = [f"{folder}/product.tile"]
                Path(op[0]).write_text(self.source(m * self.blocks, n))
            command = [binary, "compile", *op, "--target", self.target, "--schedule", schedule, "--emit", "asm"]
            done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{self}: {done.stderr}")
        return done.stdout[done.stdout.rindex(".entry") :]

    def source(self, m: int, n: int) -> str:
        name, (a_turned, b_turned) = self.types[0], self.transposed
        stored, sums = {"tf32": "f32"}.get(name, name), "i32" if name == "i8" else "f32"
        a_shape, a = ([self.k, m], "a[k, m].T") if a_turned else ([m, self.k], "a[m, k]")
        b_shape, b = ([self.k, n], "b[k, n]") if b_turned else ([n, self.k], "b[n, k].T")
        a = f"bf16(-{a})" if self.held else a
        product = f"tf32({a}) @ tf32({b})" if name == "tf32" else f"{a} @ {b}"
        return f"""
kernel product(a: {a_shape} {stored}, b: {b_shape} {stored}, out: mut [{m}, {n}] {sums}) {{
    for (m, n) in tiles({m} by BM, {n} by BN) {{
        var acc: [BM, BN] {sums} = 0
        for k in range({self.k} by BK) {{ acc += {product} }}
        out[m, n] = acc
    }}
}}
"""


BF16, FP8, FP4 = ("bf16", "bf16"), ("e4m3", "e4m3"), ("e2m1", "e2m1")
CASES = [
    Case("sm_100a", BF16, 128, 256, 128, warps=8, across=2),
    Case("sm_100a", BF16, 64, 64, 32),
    Case("sm_100a", BF16, 256, 64, 64, warps=8),
    Case("sm_100a", ("f16", "f16"), 128, 16, 16),
    Case("sm_100a", BF16, 128, 128, 64, transposed=(True, False)),
    Case("sm_100a", BF16, 128, 128, 64, transposed=(False, True)),
    Case("sm_100a", BF16, 128, 64, 64, held=True),
    Case("sm_100a", BF16, 64, 8, 64, held=True),
    Case("sm_100a", BF16, 256, 32, 64, warps=8, held=True),
    Case("sm_100a", ("tf32", "tf32"), 128, 64, 32),
    Case("sm_100a", ("i8", "i8"), 128, 128, 128),
    Case("sm_100a", FP8, 128, 128, 128),
    Case("sm_100a", BF16, 128, 128, 64, blocks=2),
    Case("sm_100a", ("i8", "i8"), 128, 64, 128, blocks=2),
    Case("sm_100a", FP8, 128, 128, 256, 32),
    Case("sm_100a", FP8, 128, 256, 128, 32, warps=8, across=2),
    Case("sm_100a", FP4, 128, 128, 256, 32),
    Case("sm_100a", FP4, 256, 128, 256, 32, warps=8),
    Case("sm_100a", FP4, 128, 16, 256, 32, swap=True),
    Case("sm_100a", FP4, 128, 128, 256, 16),
    Case("sm_120a", FP8, 64, 32, 128, 32, across=2),
    Case("sm_120a", FP4, 64, 32, 256, 32, across=2),
    Case("sm_120a", FP4, 64, 32, 128, 16, across=2),
    Case("sm_120a", FP4, 64, 16, 256, 16, swap=True),
    Case("sm_120a", ("e4m3", "e2m1"), 64, 32, 128, 32, across=2),
    Case("sm_120a", ("e2m1", "e4m3"), 64, 16, 128, 32, swap=True),
    Case("sm_121a", FP4, 64, 32, 128, 32, across=2),
]
