"""Runs the PTX of one thread at a time, with no data, and notes where each value comes from.

Addresses are real numbers. A word from shared memory is the address of each of its bits, and a sum is the name of the
register that first held it. Barriers never wait. Whatever else an instruction gives is unknown.
"""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

# Where the block's shared memory and the kernel's tensors start.
SHARED, TENSORS = 1024, 1 << 40
MOST_STEPS = 50_000
NOTED = ("tcgen05.mma", "tcgen05.ld", "tcgen05.st", "mma.sync", "st.global")
ARITHMETIC: dict[str, Callable[..., int]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "neg", "xor", "eq", "ne", "lt", "le", "gt", "ge")
    },
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "div": operator.floordiv,
    "rem": operator.mod,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "min": min,
    "max": max,
    "cvt": int,
    "mad": lambda a, b, c: a * b + c,
    "bfe": lambda a, first, count: a >> first & (1 << count) - 1,
}

# From the lowest bit. 0 and 1 stand for themselves, and any other number for that bit of shared memory.
Bits = tuple[int, ...]


class Difference(Exception):
    """The code is not what the peer defines."""


@dataclass(frozen=True)
class Sum:
    event: int
    register: int


@dataclass(frozen=True)
class Instruction:
    guard: str | None
    name: str
    operands: list[list[str]]


@dataclass(frozen=True)
class Event:
    name: str
    operands: list[list[Any]]


def bits_of(value: int | Bits) -> Bits:
    return value if isinstance(value, tuple) else tuple(value >> place & 1 for place in range(32))


def word_at(address: int, count: int = 32) -> Bits:
    return (*range(8 * address, 8 * address + count), *[0] * (32 - count))


def moved(name: str, values: list[Any]) -> Bits | None:
    """The result of an instruction that only moves or clears bits."""
    word, other = bits_of(values[0]), values[-1]
    # Negation is how a case has an operand pass through registers. It leaves a bf16 in its place.
    if name == "xor" and other == -(1 << 31):
        return word
    if name == "prmt" and isinstance(other, int) and not other & 0x8888:
        both = word + bits_of(values[1])
        return tuple(both[8 * (other >> place // 8 * 4 & 7) + place % 8] for place in range(32))
    if name in ("and", "shl", "shr") and isinstance(other, int):
        if name == "and":
            return tuple(map(operator.mul, word, bits_of(other)))
        return ((0,) * other + word)[:32] if name == "shl" else (word + (0,) * other)[-32:]
    return None


def computed(parts: list[str], values: list[int]) -> int | None:
    kind = re.fullmatch(r"([bsu])(\d+)|pred", parts[-1])
    function = ARITHMETIC.get(parts[1] if parts[0] == "setp" else parts[0])
    if not kind or not function:
        return None
    width = int(kind[2] or 1)
    values = [value % (1 << width) for value in values]
    result = int(function(*(value - (value >> width - 1 << width) * (kind[1] == "s") for value in values)))
    if parts[0] == "cvt":
        return result % (1 << int(parts[1][1:]))
    return (result >> width * ("hi" in parts)) % (1 << width * (1 + ("wide" in parts)))


class Kernel:
    def __init__(self, ptx: str) -> None:
        self.code: list[Instruction] = []
        self.labels: dict[str, int] = {}
        head, body = re.sub(r"//.*|\.loc\s.*", "", ptx[ptx.rindex(".entry") :]).split("{", 1)
        self.pointers = re.findall(r"\.ptr[^,]* (\w+)", head)
        self.scalars = re.findall(r"\.param \.u32 (\w+)", head)
        for statement in body.split(";"):
            found = re.match(r"((?:[\s{}]|[$\w]+:(?!:))*)(?:@(\S+)\s+)?([\w.:]*)(.*)", statement, re.DOTALL)
            assert found
            self.labels |= dict.fromkeys(re.findall(r"(\$\w+):", found[1]), len(self.code))
            operands = re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+", found[4])
            lists = [re.sub(r"[\s{}\[\]]", "", operand).split(",") for operand in operands]
            self.code.append(Instruction(found[2], found[3], lists))

    def run(self, threads: int, rows: int, blocks: int = 1) -> list[list[Event]]:
        """The events of the first threads of the first block. The first scalar parameter is `rows`."""
        known = {
            "shared_memory": SHARED,
            "global_smem": SHARED,
            "%ctaid.x": 0,
            "%cluster_ctarank": 0,
            "%clusterid.x": 0,
        }
        known |= {"%nctaid.x": blocks, "%nclusterid.x": 1} | dict.fromkeys(self.pointers, TENSORS)
        known |= {name: rows * (name != self.scalars[-1]) for name in self.scalars}
        cells: dict[int, int] = {}
        rows_read: dict[tuple[int, int], int] = {}

        def run_all() -> list[list[Event]]:
            return [Thread(self, known | {"%tid.x": number}, cells, rows_read).run() for number in range(threads)]

        events = run_all()
        # `ldmatrix` takes addresses from other lanes, which only a second run knows.
        return run_all() if rows_read else events


class Thread:
    def __init__(
        self, kernel: Kernel, registers: dict[str, Any], cells: dict[int, int], rows_read: dict[tuple[int, int], int]
    ) -> None:
        self.kernel, self.registers, self.cells, self.rows_read = kernel, registers, cells, rows_read
        self.number: int = registers["%tid.x"]
        self.lane, self.reads = self.number % 32, 0
        self.events: list[Event] = []

    def value(self, text: str) -> Any:
        if text in self.registers:
            return self.registers[text]
        if "+" in text:
            start, offset = map(self.value, text.split("+"))
            return start + offset if isinstance(start, int) else None
        if re.fullmatch(r"-?\d\w*", text):
            return int(re.sub("^0f", "0x", text).rstrip("U"), 0)
        return None

    def run(self) -> list[Event]:
        place = 0
        for _ in range(MOST_STEPS):
            it, place = self.kernel.code[place], place + 1
            holds = self.value(it.guard.lstrip("!")) if it.guard else 1
            # A loop inside inline assembly only waits.
            if it.name.startswith("bra") and it.operands[0][0] in self.kernel.labels:
                if holds is None:
                    raise Difference(f"cannot evaluate the branch on {it.guard}")
            elif it.name.startswith("bra") or holds is None:
                continue
            if bool(holds) == (it.guard or "").startswith("!"):
                continue
            if it.name == "ret":
                return self.events
            if it.name.startswith("bra"):
                place = self.kernel.labels[it.operands[0][0]]
            elif it.operands:
                self.step(it)
        raise Difference("a thread does not end")

    def step(self, it: Instruction) -> None:
        lists = [[self.value(text) for text in operand] for operand in it.operands]
        targets, results = it.operands[0], list[Any]()
        if it.name.startswith(NOTED):
            results = [Sum(len(self.events), place) for place in range(len(targets))]
            self.events.append(Event(it.name, lists))
            if not it.name.startswith(("tcgen05.ld", "mma")):
                return
        elif it.name.startswith("tcgen05.alloc"):
            self.cells[lists[0][0]] = 0
            return
        elif it.name.startswith("elect"):
            targets, results = [targets[0].split("|")[1]], [int(self.lane == 0)]
        elif len(lists) < 2 or it.name.startswith(("st", "cp.", "mbarrier", "bar", "tcgen05", ".")):
            return
        else:
            results = self.results(it, [value for values in lists[1:] for value in values])
        self.registers.update(zip_longest(targets, results if len(results) == len(targets) else []))

    def matrices(self, address: int, count: int) -> list[Bits | None]:
        self.reads += 1
        self.rows_read[self.reads, self.number] = address
        givers = (self.number - self.lane + 8 * matrix + self.lane // 4 for matrix in range(count))
        rows = (self.rows_read.get((self.reads, giver)) for giver in givers)
        return [None if row is None else word_at(row + self.lane % 4 * 4) for row in rows]

    def results(self, it: Instruction, values: list[Any]) -> list[Any]:
        parts, count, first = it.name.split("."), len(it.operands[0]), values[0]
        if parts[0] == "ldmatrix":
            return self.matrices(first, count) if "trans" not in parts else []
        if parts[0] == "ld" and "shared" in it.name and isinstance(first, int):
            width = int(parts[-1][1:])
            if first in self.cells:
                return [self.cells[first]]
            return [word_at(first + place * width // 8, width) for place in range(count)] if width <= 32 else []
        if parts[0] == "mov" and len(values) == 2:
            is_number = all(isinstance(value, int) for value in values)
            return [first % (1 << 32) | values[1] % (1 << 32) << 32] if is_number else [values]
        if parts[0] == "mov" and count == 2:
            if isinstance(first, tuple):
                return [half + (0,) * 16 for half in (first[:16], first[16:])]
            return first if isinstance(first, list) else []
        # Our kernels shuffle only to tell the assembler that a value is uniform.
        if it.name.startswith(("mov", "ld.param", "shfl.sync.idx")):
            return [first]
        if parts[0] == "selp" and values[2] is not None:
            return [values[0] if values[2] else values[1]]
        # A scale for the whole tensor leaves each sum in its place.
        if it.name == "mul.rn.f32":
            return [value for value in values if isinstance(value, Sum)][:1]
        if all(isinstance(value, tuple) for value in values):
            if it.name == "cvt.rn.bf16x2.f32":
                return [values[1][16:] + first[16:]]
            if it.name == "cvt.u32.u16":
                return [first[:16] + (0,) * 16]
        if all(isinstance(value, int) for value in values):
            return [computed(parts, values)]
        return [moved(parts[0], values)] if all(isinstance(value, int | tuple) for value in values) else []
