"""Compares the descriptors and layouts in our Blackwell PTX with CUTLASS's and Triton's. It needs no GPU.

It needs `triton`, a C++ compiler, and the headers of `nvidia-cutlass`, `nvidia-cuda-runtime` and `nvidia-cuda-cccl`.
Each comparison is then repeated with faults planted in our PTX, which it must find.

Tiles are taken to lie in shared memory as CuTe lays them out, and scales row by row, from the lowest address that is
read. The copies that put them there, a pair's second block and all barriers are not checked.
"""

import argparse
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from blackwell import comparisons
from blackwell.cases import CASES, Case
from blackwell.comparisons import Peers, Threads
from blackwell.cutlass import facts_of, instruction_name
from blackwell.evaluator import Difference, Kernel
from blackwell.triton_side import triton_ptx

# What each fault is, with a pattern in our PTX and its replacement.
Faults = dict[str, tuple[str, str]]
NAME: Faults = {"another group": (r"mma\.cta_group::1", "mma.cta_group::2"), "other scales": (r"\.ue8m0", ".ue4m3")}
INSTRUCTION: Faults = {
    "f16 sums": (r"(tcgen05\.mma.*0x\w+)90,", r"\g<1>80,"),
    "one scale id for all steps": (r"0x28a00010", "0x8a00000"),
}
MATRICES: Faults = {
    "Hopper's version": (r", 1073758272;", ", 1073741888;"),
    "a narrower swizzle": (r", 1073758272;", ", -2147467200;"),
    "half the stride": (r", 1073758272;", ", 1073758240;"),
    "a longer step": (r"((?:or\.b32|add\.s32)\s+%r\d+, %r\d+), 6;", r"\1, 8;"),
}
SUMS: Faults = {
    "exchanged registers": (r"(tcgen05\.ld\S+ \{%r\d+, )(%r\d+), (%r\d+)", r"\1\3, \2"),
    "the wrong half of the lanes": (r", 1048576;", ", 524288;"),
}
SCALES: Faults = {
    "exchanged columns": (r"(32x32b\S+ \[%r\d+\], \{)(%r\d+), (%r\d+)", r"\1\3, \2"),
    "exchanged operands": (r"(tcgen05\.mma.*0x28a00010, )(\[%r\d+\]), (\[%r\d+\])", r"\1\3, \2"),
}
OPERAND: Faults = {"exchanged registers": (r"(16x128b\S+ \[%r\d+\], \{%r\d+, )(%r\d+), (%r\d+)", r"\1\3, \2")}
FRAGMENTS: Faults = {
    "exchanged registers": (r"(mma\.sync[^}]*\}, \{%r\d+, )(%r\d+), (%r\d+)", r"\1\3, \2"),
    "exchanged scales": (r"(%r\d+), \{0, 0\}, (%r\d+)", r"\2, {0, 0}, \1"),
    "scales from other lanes": (r"\{0, 0\};", "{0, 1};"),
    "FP4 codes in the low bits": (r", 1010580540;", ", 252645135;"),
    "FP4 codes out of order": (r"0x5140", "0x1504"),
}


def has_tensor_memory(case: Case) -> bool:
    return case.target == "sm_100a"


def is_in_triton(case: Case) -> bool:
    """Triton has `mma.sync` for integers, and widens FP8 by FP4 to bf16. It is not asked for pairs or held operands."""
    return case.blocks == 1 and not case.held and case.types[0] == case.types[1] != "i8"


def has_triton_descriptors(case: Case) -> bool:
    return has_tensor_memory(case) and is_in_triton(case)


@dataclass(frozen=True)
class Comparison:
    name: str
    check: Callable[[Case, Threads, Peers], None]
    applies: Callable[[Case], bool]
    faults: Faults

    def difference(self, case: Case, threads: Threads, peers: Peers) -> str | None:
        try:
            self.check(case, threads, peers)
        except Difference as difference:
            return str(difference)
        return None


COMPARISONS = [
    Comparison("instruction, CUTLASS", comparisons.name_by_cutlass, lambda _: True, NAME),
    Comparison("instruction, Triton", comparisons.name_by_triton, is_in_triton, NAME),
    Comparison("instruction descriptors, CUTLASS", comparisons.instruction_by_cutlass, has_tensor_memory, INSTRUCTION),
    Comparison(
        "instruction descriptors, Triton", comparisons.instruction_by_triton, has_triton_descriptors, INSTRUCTION
    ),
    Comparison("matrix descriptors, CUTLASS", comparisons.matrices_by_cutlass, has_tensor_memory, MATRICES),
    Comparison("matrix descriptors, Triton", comparisons.matrices_by_triton, has_triton_descriptors, MATRICES),
    Comparison("sums in tensor memory, CUTLASS", comparisons.sums_in_tensor_memory, has_tensor_memory, SUMS),
    Comparison(
        "scales in tensor memory, CUTLASS",
        comparisons.scales_in_tensor_memory,
        lambda case: has_tensor_memory(case) and case.block > 0,
        SCALES,
    ),
    Comparison("operand in tensor memory, CUTLASS", comparisons.operand_in_tensor_memory, lambda it: it.held, OPERAND),
    Comparison("fragments and scales, CUTLASS", comparisons.fragments, lambda it: not has_tensor_memory(it), FRAGMENTS),
]


def events_of(case: Case, ptx: str) -> Threads:
    return Kernel(ptx).run(32 * case.warps, case.n if case.swap else case.m, case.blocks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--binary", default="target/release/tilewright")
    parser.add_argument("--cutlass", type=Path, required=True, metavar="INCLUDE_DIR", help="the folder with `cute`")
    parser.add_argument(
        "--cuda", type=Path, nargs="+", default=[Path("/usr/local/cuda/include")], help="CUDA's and CCCL's headers"
    )
    args = parser.parse_args()

    failures, agreed = 0, dict[str, list[tuple[Case, str, Peers]]]()
    for case, facts in zip(CASES, facts_of(CASES, args.cutlass, args.cuda), strict=True):
        ptx = case.ptx(args.binary)
        theirs = Kernel(triton_ptx(case)).run(1, case.m)[0] if is_in_triton(case) else []
        peers = Peers(facts, instruction_name(case, args.cutlass), comparisons.products(theirs))
        threads = events_of(case, ptx)
        for comparison in (it for it in COMPARISONS if it.applies(case)):
            difference = comparison.difference(case, threads, peers)
            print(
                f"{'DIFFERS' if difference else 'same':8}{case}: {comparison.name}"
                + f": {difference}" * bool(difference)
            )
            failures += bool(difference)
            agreed.setdefault(comparison.name, []).extend([] if difference else [(case, ptx, peers)])

    for comparison in COMPARISONS:
        for fault, (pattern, replacement) in comparison.faults.items():
            planted = [it for it in agreed[comparison.name] if re.search(pattern, it[1])][:1]
            is_found = any(
                comparison.difference(case, events_of(case, re.sub(pattern, replacement, ptx)), peers)
                for case, ptx, peers in planted
            )
            print(
                f"{'found' if is_found else 'MISSED':8}{fault}: {comparison.name}"
                + ": no place to plant it" * (not planted)
            )
            failures += not is_found
    return int(failures > 0)


if __name__ == "__main__":
    raise SystemExit(main())
