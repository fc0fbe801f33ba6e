"""The one thing that a suite gives the harness."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from harness.check import Check
from harness.timer import Call

# A contender gives its call when asked, so that a failure to load or to compile is its own. One that computes
# something other than the case's result gives its own check too.
Contender: TypeAlias = Callable[[], Call | tuple[Call, Check]]


@dataclass(frozen=True)
class Case:
    """One problem, and all who solve it on the same tensors. harness/names.py says what a contender's name means."""

    sets: Sequence[Any]
    check: Check
    contenders: Mapping[str, Contender]
    flops: int
    bytes: int
    # This tunes Tilewright for so many seconds, and gives the tuner's report. Cases with built-in rows have none.
    tune: Callable[[float], dict[str, Any]] | None = None
