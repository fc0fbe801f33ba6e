"""The method that every peer is measured by, and that `tilewright bench` shares.

Random normal data, uniform random routing, one CUDA graph of several calls that rotate over enough weights or
routings to defeat the L2, a short rest, and the median of the graph's replays.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import triton

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
COLD_BYTES = 256 << 20
# The card throttles under sustained work, so every contender starts from the same pause.
REST_SECONDS = 0.1

Call = Callable[[], object]
jit: Callable[[Callable[..., None]], Any] = triton.jit


class Timer:
    """One graph that holds all of `calls`. It keeps them, and so their tensors, alive."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls
        for call in calls:
            call()
        torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            for call in calls:
                self.last = call()

    def replays_truly(self) -> bool:
        """Whether the graph, run again, gives its last call's result: one that skips work would seem fast."""
        expected = self.calls[-1]()
        assert isinstance(expected, torch.Tensor) and isinstance(self.last, torch.Tensor)
        expected = expected.clone()
        for _ in range(2):
            self.last.fill_(torch.nan)
            self.graph.replay()
        return bool(torch.equal(self.last, expected))

    def us(self, replays: int = 15, rest: float = REST_SECONDS) -> float:
        """Median microseconds per call."""
        time.sleep(rest)
        times: list[float] = []
        for _ in range(replays + 2):
            start, end = torch.cuda.Event(True), torch.cuda.Event(True)
            start.record()
            self.graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) * 1e3 / len(self.calls))
        return round(statistics.median(times[2:]), 2)


@dataclass
class Case:
    """A peer whose output has been checked, ready to be timed any number of times."""

    peer: str
    timer: Timer
    # Checks Tilewright on the same tensors, by the same reference and limit, and gives its timer.
    ours: Callable[[], Timer]
    flops: int
    bytes: int
    # Figures for orientation that do less than the whole op. They are built only when asked for.
    partial: dict[str, Callable[[], Timer]] = field(default_factory=dict)


def check(name: str, out: torch.Tensor, ref: torch.Tensor, limit: float) -> None:
    error = ((out.float() - ref).norm() / ref.norm()).item()
    if not error < limit:
        raise AssertionError(f"{name}: relative error {error:.4f}, limit {limit}")


def checked(calls: Sequence[Callable[[], torch.Tensor]], reference: Callable[[], torch.Tensor], limit: float) -> Timer:
    """A timer of Tilewright's `calls`, of which the first must give the `reference`."""
    check("tilewright", calls[0](), reference(), limit)
    timer = Timer(calls)
    if not timer.replays_truly():
        raise AssertionError("tilewright: the graph that is timed gives another result than a plain call")
    return timer


def randn(*shape: int, scale: float = 1.0) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=BF16) * scale


def copies(nbytes: int) -> int:
    return max(4, min(32, COLD_BYTES // nbytes + 1))
