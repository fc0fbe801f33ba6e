"""Asks CUTLASS's headers about each case, through a program for the host."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from blackwell.cases import BITS, Case

Facts = dict[str, list[int]]

TYPES = {
    "bf16": "bfloat16_t",
    "f16": "half_t",
    "tf32": "tfloat32_t",
    "i8": "int8_t",
    "e4m3": "float_e4m3_t",
    "e2m1": "float_e2m1_t",
}


def calls(case: Case, number: int) -> Iterator[str]:
    a, b = (TYPES[name] for name in case.types)
    scale = "float_ue4m3_t" if case.block == 16 else "float_ue8m0_t"
    if case.target != "sm_100a":
        atom = f"SM120::BLOCKSCALED::SM120_16x8x{case.depth}_TN_VS<{a}, {b}, float, {scale}, {case.block}>"
        yield f"fragments<{atom}>({number});"
        for side, rows in enumerate([case.m, case.n]):
            yield f'addresses<{rows}, {case.k * BITS[case.types[side]] // 8}>({number}, "bytes{side}");'
        return
    majors = ["Major::MN" if turned else "Major::K" for turned in case.transposed]
    stored, k = ("uint8_t", case.k // 2) if case.types[0] == "e2m1" else (a, case.k)
    for side, (rows, own) in enumerate([(case.m, case.rows), (case.n // case.blocks,) * 2]):
        yield f'descriptors<{stored}, {rows}, {k}, {own}, {majors[side]}>({number}, "matrix{side}");'
    yield f"sums<{case.rows}, {case.n}, {case.blocks}>({number});"
    if case.held:
        yield f"operand<{a}, {case.rows}, {case.depth}>({number});"
        yield f'addresses<{case.m}, {case.k * 2}>({number}, "bytes0");'
    if case.block:
        yield f"scaled<{a}, {scale}, {case.n}, {case.k}, {case.block}>({number});"
    else:
        sums = "int32_t" if case.types[0] == "i8" else "float"
        yield f"plain<{a}, {b}, {sums}, {case.rows * case.blocks}, {case.n}, {', '.join(majors)}>({number});"


def facts_of(cases: list[Case], include: Path, cuda: list[Path]) -> list[Facts]:
    """Each case's facts, which include the shapes of `tcgen05.ld` and `tcgen05.st`."""
    body = [call for number, case in enumerate(cases) for call in calls(case, number)]
    for lanes, bits in [(16, 256), (16, 128), (32, 32)]:
        for repeats in (1, 2, 4, 8):
            body.append(f'access<SM100_TMEM_LOAD_{lanes}dp{bits}b{repeats}x>("{lanes}x{bits}b.x{repeats}");')
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "facts.cpp"), Path(folder, "facts")
        source.write_text("\n".join(['#include "facts.hpp"', "int main() {", *body, "}"]))
        folders = [f"-I{it}" for it in (Path(__file__).parent, include, *cuda, *(it / "cccl" for it in cuda))]
        subprocess.run(["c++", "-std=c++17", "-w", *folders, source, "-o", program], check=True)
        text = subprocess.run([program], check=True, capture_output=True, text=True).stdout
    rows = [line.split() for line in text.splitlines()]
    return [
        {name: list(map(int, values)) for owner, name, *values in rows if int(owner) in (number, -1)}
        for number in range(len(cases))
    ]


def instruction_name(case: Case, include: Path) -> str:
    """The name of the PTX instruction in the body of CuTe's operation for the case."""
    if case.target != "sm_100a":
        scale = "ue4m3" if case.block == 16 else "ue8m0"
        ending = (
            rf"{case.depth // case.block}X\.m16n8k{case.depth}\.row\.col\.f32\.{'.'.join(case.types)}\.f32\.{scale}"
        )
        return str(re.findall(rf'"(mma\.sync\S*{ending})', (include / "cute/arch/mma_sm120.hpp").read_text())[0])
    family = {"tf32": "TF32", "i8": "S8", "e4m3": "MXF8F6F4" if case.block else "F8F6F4", "e2m1": "MXF4"}
    operation = (
        f"SM100_MMA_{family.get(case.types[0], 'F16BF16')}{'_2x1SM' * (case.blocks > 1)}_{'TS' if case.held else 'SS'}"
    )
    body = (include / "cute/arch/mma_sm100_umma.hpp").read_text().split(f"struct {operation}\n")[1].split("\n};")[0]
    names: list[str] = re.findall(r'"(tcgen05\.mma\S*)', body)
    return next(name for name in names if len(names) == 1 or name.endswith(f"block{case.block}"))
