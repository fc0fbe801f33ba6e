"""Each comparison of our code's events with a peer's, which raises `Difference` at the first that it finds."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from blackwell.cases import BITS, Case
from blackwell.cutlass import Facts
from blackwell.evaluator import TENSORS, Difference, Event, Sum

# In a matrix descriptor.
ADDRESS, LEADING_OFFSET, STRIDE_OFFSET = 0x3FFF, 0x3FFF << 16, 0x3FFF << 32
# The lanes of a warp, in an address of tensor memory.
WARP_LANES = 32 << 16


@dataclass(frozen=True)
class Peers:
    facts: Facts
    cutlass_name: str
    # The products of Triton's first thread.
    triton: list[Event]


Threads = list[list[Event]]


def same(what: str, ours: Any, theirs: Any) -> None:
    def shown(value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(shown, value[:8]))}{', ...' * (len(value) > 8)}]"
        return hex(value) if isinstance(value, int) else str(value)

    if ours != theirs:
        raise Difference(f"{what}: ours is {shown(ours)}, and should be {shown(theirs)}")


def products(events: list[Event]) -> list[Event]:
    return [event for event in events if "mma" in event.name]


def column(events: list[Event], place: int) -> list[int]:
    return [event.operands[place][0] for event in products(events)]


def meaning(name: str) -> list[str]:
    """An instruction's modifiers, with one spelling for those that the PTX manual makes aliases."""
    aliases = {"block16": "scale_vec::4X", "block32": "scale_vec::2X", "kind::mxf4": "kind::mxf4nvf4"}
    parts = {aliases.get(part, part) for part in name.split(".")}
    # That kind has only one size of block.
    return sorted(parts - {"scale_vec::1X", "scale_vec::2X"} if "kind::mxf8f6f4" in parts else parts)


def name_by_cutlass(case: Case, threads: Threads, peers: Peers) -> None:
    for name in {event.name for event in products(threads[0])} or {"nothing"}:
        same("the instruction", meaning(name), meaning(peers.cutlass_name))


def name_by_triton(case: Case, threads: Threads, peers: Peers) -> None:
    for name in {event.name for event in products(threads[0])} or {"nothing"}:
        same("the instruction", meaning(name), meaning(peers.triton[0].name))


def instruction_by_cutlass(case: Case, threads: Threads, peers: Peers) -> None:
    steps = peers.facts["instruction"] * (1 if case.block else case.k // case.depth)
    same("the descriptors", column(threads[0], 3), [it for it in steps for _ in range(case.m // case.rows)])


def strips_first(case: Case, events: list[Event]) -> list[Event]:
    """Triton finishes one strip of rows before the next, and we take all strips at each step."""
    steps = case.k // case.depth
    return [event for step in range(steps) for event in events[step::steps]]


def instruction_by_triton(case: Case, threads: Threads, peers: Peers) -> None:
    same("the descriptors", column(threads[0], 3), column(strips_first(case, peers.triton), 3))


def same_matrices(case: Case, side: int, ours: list[int], theirs: list[int]) -> None:
    def relative(descriptors: list[int]) -> list[int]:
        # With a swizzle, a K-major operand has no use for its leading offset. CUTLASS gives it 1, and Triton 0.
        kept = -1 if case.transposed[side] else ~LEADING_OFFSET
        # Nor has one of eight rows for the offset of the next eight, which CUTLASS leaves 0.
        kept &= ~STRIDE_OFFSET if (case.m, case.n)[side] == 8 else -1
        return [it - (descriptors[0] & ADDRESS) & kept for it in descriptors]

    same(f"operand {side}, from its start", relative(ours), relative(theirs))
    swizzle_bytes = 256 >> (theirs[0] >> 62)
    same(f"operand {side}'s place in its swizzle", (ours[0] & ADDRESS) * 16 % (8 * swizzle_bytes), 0)


def matrices_by_cutlass(case: Case, threads: Threads, peers: Peers) -> None:
    if not case.held:
        same_matrices(case, 0, column(threads[0], 1), peers.facts["matrix0"])
    theirs = [it for it in peers.facts["matrix1"] for _ in range(case.m // case.rows)]
    same_matrices(case, 1, column(threads[0], 2), theirs)


def matrices_by_triton(case: Case, threads: Threads, peers: Peers) -> None:
    for side in (0, 1):
        same_matrices(case, side, column(threads[0], 1 + side), column(strips_first(case, peers.triton), 1 + side))


def cells(facts: Facts, thread: int, event: Event) -> list[int]:
    """The address in tensor memory of each register of a load or a store."""
    start, registers = event.operands[:: -1 if ".ld." in event.name else 1]
    same(f"the lanes that thread {thread} reaches", start[0] // WARP_LANES, thread // 32 % 4)
    offsets = facts[".".join(event.name.split(".")[4:6])]
    return [start[0] + offset for offset in offsets[thread % 32 * len(registers) :][: len(registers)]]


def stores(case: Case, events: list[Event]) -> Iterator[tuple[tuple[int, int], Any]]:
    """What is stored to each row and column, as the instruction counts them."""
    for event in events:
        for place, value in enumerate(event.operands[1] if event.name.startswith("st.global") else []):
            row, across = divmod((event.operands[0][0] - TENSORS) // 4 + place, case.m if case.swap else case.n)
            yield (across, row) if case.swap else (row, across), value


def sums_in_tensor_memory(case: Case, threads: Threads, peers: Peers) -> None:
    found = {}
    for thread, events in enumerate(threads):
        for place, value in stores(case, events):
            found[place] = isinstance(value, Sum) and cells(peers.facts, thread, events[value.event])[value.register]
    starts, strips = column(threads[0], 0), case.m // case.rows
    same("the sums of each step", starts, starts[:strips] * (case.k // case.depth))
    for row, across in product(range(case.m), range(case.n)):
        theirs = starts[row // case.rows] + peers.facts["sums"][row % case.rows * case.n + across]
        same(f"the cell of out[{row}, {across}]", found.get((row, across)), theirs)
    same("the cells in use", len(set(found.values())), case.m * case.n)


def scale_address(case: Case, bits: Any) -> int:
    """In shared memory. The sign of an E4M3 scale may have been cleared."""
    count = 7 if case.block == 16 else 8
    if not isinstance(bits, tuple) or bits[0] < 2 or bits[:count] != tuple(range(bits[0] & ~7, bits[0] + count)):
        raise Difference(f"a scale is no byte of shared memory, but {bits}")
    return int(bits[0] // 8)


def written(facts: Facts, threads: Threads) -> dict[int, Any]:
    """The cells of tensor memory, after all stores."""
    memory: dict[int, Any] = {}
    for thread, events in enumerate(threads):
        for event in events:
            if event.name.startswith("tcgen05.st"):
                memory.update(zip(cells(facts, thread, event), event.operands[1], strict=True))
    return memory


def operand_in_tensor_memory(case: Case, threads: Threads, peers: Peers) -> None:
    memory, found = written(peers.facts, threads), {}
    for number, start in enumerate(column(threads[0], 1)):
        step, strip = divmod(number, case.m // case.rows)
        for index, place in enumerate(peers.facts["operand"]):
            (row, depth), (cell, half) = divmod(index, case.depth), divmod(place, 2)
            word = memory.get(start + cell)
            if not isinstance(word, tuple):
                raise Difference(f"the cell {start + cell:#x} has nothing from shared memory")
            found[strip * case.rows + row, step * case.depth + depth] = word[16 * half] // 8
    ours, first = [found.get(place, -1) for place in product(range(case.m), range(case.k))], min(found.values())
    same("the addresses of its numbers", [it - first for it in ours], peers.facts["bytes0"][::2])


def scales_in_tensor_memory(case: Case, threads: Threads, peers: Peers) -> None:
    memory = written(peers.facts, threads)
    count, strips, starts = case.depth // case.block, case.m // case.rows, dict[int, int]()
    for (number, event), side in product(enumerate(products(threads[0])), (0, 1)):
        (step, strip), byte = divmod(number, strips), event.operands[3][0] >> (29, 4)[side] & 3
        for row, copy, block in product(range((case.rows, case.n)[side]), range(4), range(count)):
            cell, place = divmod(peers.facts["scales"][(row * 4 + copy) * count + block] + byte, 4)
            word = memory.get(event.operands[4 + side][0] + cell)
            address = scale_address(case, word and word[8 * place : 8 * place + 8])
            index = (row + strip * case.rows * (side == 0)) * (case.k // case.block) + step * count + block
            what = f"operand {side}'s scale for row {row} at step {step}"
            same(what, address - starts.setdefault(side, address), index)
    same("the operands with scales of their own", len(set(starts.values())), 2)


def held(case: Case, facts: Facts, lanes: list[Event], side: int) -> dict[tuple[int, int], int]:
    """The bit of shared memory at which each row and depth of an operand of `mma.sync` starts."""
    width, room, rows = BITS[case.types[side]], 256 // case.depth, (16, 8)[side]
    layout, found = facts[f"fragment{side}"], {}
    for index, place in enumerate(layout):
        lane, value = divmod(index, len(layout) // 32)
        word = lanes[lane].operands[1 + side][value * room // 32] or ()
        bits, shift = word[value * room % 32 :][:room], facts["shifts"][side]
        first = max(bits, default=0) // width * width
        same("a code's bits", bits, (*[0] * shift, *range(first, first + width), *[0] * (room - width - shift)))
        found[place % rows, place // rows] = first
    return found


def given_scales(case: Case, facts: Facts, lanes: list[Event], side: int) -> dict[tuple[int, int], int]:
    """The address of the scale of each row and depth. CuTe has a row in all lanes that a selector of 0 might choose."""
    layout, rows, found = facts[f"scales{side}"], (16, 8)[side], dict[tuple[int, int], int]()
    for index, place in enumerate(layout):
        lane, depth = divmod(index, case.depth)
        word, selectors = lanes[lane].operands[4 + 2 * side : 6 + 2 * side]
        same("the selectors of byte and lane", selectors, [0, 0])
        address = scale_address(case, word[0] and word[0][depth // case.block * 8 :][:8])
        same(f"lane {lane}'s scale", address, found.setdefault((place % rows, place // rows), address))
    return found


def fragments(case: Case, threads: Threads, peers: Peers) -> None:
    """Each stored sum must have each term of its row and column once, with the right scales. K may be in any order."""
    facts, warps = peers.facts, [threads[first : first + 32] for first in range(0, len(threads), 32)]
    issued = {
        (warp, number): [events[number] for events in lanes]
        for warp, lanes in enumerate(warps)
        for number, event in enumerate(lanes[0])
        if "mma" in event.name
    }
    # For each instruction and operand: the row of the tile, and the depths, in each of its rows.
    sides: list[dict[tuple[int, int], list[tuple[int, list[int]]]]] = [{}, {}]
    for side, rows in enumerate((16, 8)):
        width, index = BITS[case.types[side]], {at: place for place, at in enumerate(facts[f"bytes{side}"])}
        codes = {key: held(case, facts, lanes, side) for key, lanes in issued.items()}
        scales = {key: given_scales(case, facts, lanes, side) for key, lanes in issued.items()}
        code_start, scale_start = (min(min(it.values()) for it in each.values()) for each in (codes, scales))
        for key, row in product(issued, range(rows)):
            offsets = [codes[key][row, depth] - code_start for depth in range(case.depth)]
            places = [(8 * index.get(offset // 8, -1) + offset % 8) // width for offset in offsets]
            own = [scales[key][row, depth] - scale_start for depth in range(case.depth)]
            same(f"the scales of operand {side}'s row {row}", own, [place // case.block for place in places])
            same(f"the rows in operand {side}'s row {row}", len({place // case.k for place in places}), 1)
            sides[side].setdefault(key, []).append((places[0] // case.k, [place % case.k for place in places]))
    stored = []
    for thread, events in enumerate(threads):
        for place, value in stores(case, events):
            depths: list[int] = []
            while isinstance(value, Sum):
                across, row = divmod(facts["sums"][thread % 32 * 4 + value.register], 16)
                left, right = (sides[side][thread // 32, value.event][at] for side, at in enumerate((row, across)))
                same(f"the row and column of out{list(place)}", (left[0], right[0]), place)
                same("the depths of the right operand", right[1], left[1])
                depths, value = depths + left[1], events[value.event].operands[3][value.register]
            same(f"the terms of out{list(place)}", (value, sorted(depths)), (0, list(range(case.k))))
            stored.append(place)
    same("the stored sums", sorted(stored), list(product(range(case.m), range(case.n))))
