"""The way that every contender is timed, which `tilewright bench` shares.

One CUDA graph holds a call for each set of inputs, and there are enough sets to defeat the L2. After a short rest, the
median of the graph's replays counts.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from harness.settings import SMALL

Result: TypeAlias = torch.Tensor | tuple[torch.Tensor, ...]
# A call takes one set of inputs.
Call: TypeAlias = Callable[[Any], Result]

REPLAYS, WARM_UPS = 15, 2
# The card throttles under sustained work, so every contender starts from the same pause.
REST_SECONDS = 0.1


class Timer:
    """Holds the graph, and keeps its tensors alive. The first set goes last, so that `result` is the first set's."""

    def __init__(self, call: Call, sets: Sequence[Any]) -> None:
        self.call, self.sets, self.graph = call, [*sets[1:], sets[0]], None
        self.call_each()
        if not SMALL:
            torch.cuda.synchronize()
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.call_each()

    def call_each(self) -> None:
        for inputs in self.sets:
            self.result = self.call(inputs)

    def replay(self) -> None:
        if self.graph is None:
            self.call_each()
        else:
            self.graph.replay()

    def replay_us(self) -> float:
        if SMALL:
            began = time.perf_counter()
            self.replay()
            return (time.perf_counter() - began) * 1e6
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        self.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    def us(self, replays: int = REPLAYS, rest: float = REST_SECONDS) -> float:
        """Gives the median microseconds of one call."""
        if SMALL:
            times = [self.replay_us()]
        else:
            time.sleep(rest)
            times = [self.replay_us() for _ in range(WARM_UPS + replays)][WARM_UPS:]
        return round(statistics.median(times) / len(self.sets), 2)
