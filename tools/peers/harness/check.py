"""Checks the very graph that is timed, since one that skips work would seem fast."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from harness.timer import Result, Timer


def tensors(result: Result) -> tuple[torch.Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


@dataclass(frozen=True)
class Check:
    """What a call must give for the first set of inputs."""

    # It is computed in float32 or better.
    reference: Result
    # This bounds the norm of each output's error over the norm of its reference.
    limit: float = 1e-2
    # This takes from an output the part that the reference holds.
    pick: Callable[[torch.Tensor], torch.Tensor] = lambda out: out
    # A call that adds to its output starts from this. Any other starts from NaN, which shows what it leaves unwritten.
    start: torch.Tensor | None = None

    def verify(self, timer: Timer) -> float:
        """Replays the graph once, and gives the worst relative error, or raises if that is over the limit."""
        for out in tensors(timer.result):
            if self.start is None:
                out.fill_(torch.nan)
            else:
                out.copy_(self.start)
        timer.replay()
        errors = []
        for out, reference in zip(tensors(timer.result), tensors(self.reference), strict=True):
            found = self.pick(out).to(reference.dtype).reshape(reference.shape)
            errors.append(float((found - reference).norm() / reference.norm()))
            if not errors[-1] < self.limit:
                raise AssertionError(f"relative error {errors[-1]:.3g}, limit {self.limit}")
        return max(errors)
