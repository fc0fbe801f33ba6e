"""Finds the hot loop of AMD assembly, and counts what is in it."""

import re
import subprocess
from dataclasses import dataclass

LABEL = re.compile(r"(?:[0-9a-f]+ <)?([.\w]+)>?:")
INSTRUCTION = re.compile(r"\s+([a-z]+_\w+.*)")
SHAPE = re.compile(r"v_(?:mfma|wmma)\w*?_(\d+)x(\d+)x(\d+)")
# The chips for which `llvm-mca` has a model of the matrix unit.
MODELLED = ("gfx942", "gfx950")
ITERATIONS = 20


def is_matrix(line: str) -> bool:
    return bool(SHAPE.match(line))


@dataclass(frozen=True)
class Loop:
    arch: str
    code: list[str]

    @staticmethod
    def of(arch: str, assembly: str) -> "Loop":
        """Of the innermost loops that multiply, the one with the most matrix instructions, and then the shortest."""
        labels: dict[str, int] = {}
        code: list[str] = []
        spans: list[range] = []
        for line in assembly.splitlines():
            line = re.split(r";|//", line)[0].rstrip()
            if label := LABEL.fullmatch(line):
                labels[label[1]] = len(code)
            elif instruction := INSTRUCTION.fullmatch(line):
                code.append(instruction[1])
                name, *operands = instruction[1].split()
                if "branch" in name and operands[0] in labels:
                    spans.append(range(labels[operands[0]], len(code)))
        loops = {span: Loop(arch, code[span.start : span.stop]) for span in spans}
        loops = {span: loop for span, loop in loops.items() if loop.matrix}

        def is_innermost(own: range) -> bool:
            return all(other == own or other.start < own.start or other.stop > own.stop for other in loops)

        return max((loops[span] for span in loops if is_innermost(span)), key=lambda it: (it.matrix, -len(it.code)))

    @property
    def matrix(self) -> int:
        return sum(map(is_matrix, self.code))

    @property
    def vector(self) -> int:
        return sum(line.startswith("v_") and not is_matrix(line) and line != "v_nop" for line in self.code)

    @property
    def products(self) -> int:
        """The multiply-adds of one turn."""
        shapes = (shape.groups() for line in self.code if (shape := SHAPE.match(line)))
        return sum(int(m) * int(n) * int(k) for m, n, k in shapes)

    def busy(self, mca: str) -> float | None:
        """The time of the matrix instructions alone over that of the loop, for one wave, as `llvm-mca` models it."""

        def cycles(lines: list[str]) -> int:
            flags = [f"-mcpu={self.arch}", f"-iterations={ITERATIONS}", "-all-views=0", "-summary-view"]
            command = [mca, "-mtriple=amdgcn-amd-amdhsa", *flags]
            report = subprocess.run(command, input="\n".join(lines), check=True, capture_output=True, text=True).stdout
            return int(re.findall(r"Total Cycles: +(\d+)", report)[0])

        if self.arch not in MODELLED:
            return None
        return cycles(list(filter(is_matrix, self.code))) / cycles([it for it in self.code if "branch" not in it])
