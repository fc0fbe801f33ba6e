"""A process that holds some cases on the device, and does one step at a time for harness/remote.py.

Each line of standard input is a request in JSON, and gets one line in answer. A step builds whatever it needs and does
not have yet, so a new process can take over from one that died.
"""

import importlib
import json
import logging
import logging.handlers
import os
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

import tilewright
from cases import CASES
from harness.case import Case
from harness.check import Check
from harness.names import OURS, TUNED
from harness.settings import DEVICE, SMALL
from harness.timer import Timer

Answer = dict[str, Any]


class Entry(NamedTuple):
    timer: Timer
    check: Check
    notes: Answer


class Steps:
    """`tables` is for Tilewright as it comes, and `scratch` gets the rows that are tuned here."""

    def __init__(self, tables: str | None, scratch: Path) -> None:
        self.tables, self.scratch = tables, scratch
        self.cases: dict[str, Case] = {}
        self.entries: dict[tuple[str, str], Entry] = {}
        self.tables_in_use = tables
        tilewright.configure(tables=tables)
        # Tilewright logs each schedule when it first plans a call.
        self.log = logging.handlers.BufferingHandler(sys.maxsize)
        logger = logging.getLogger("tilewright")
        logger.handlers, logger.propagate = [self.log], False
        logger.setLevel(logging.INFO)

    def case(self, key: str) -> Case:
        if key not in self.cases:
            recipe = CASES[key]
            torch.manual_seed(0)
            build = getattr(importlib.import_module(f"suites.{recipe.suite}"), recipe.function)
            self.cases[key] = build(*recipe.arguments)
        return self.cases[key]

    def use_tables(self, key: str, is_tuned: bool) -> None:
        """A graph that is already captured keeps its kernels, so the tuned and the untuned can take turns."""
        tables = self.tables
        if is_tuned:
            (self.scratch / key).mkdir(parents=True, exist_ok=True)
            tables = str(self.scratch / key)
        if tables != self.tables_in_use:
            tilewright.configure(tables=tables)
            self.tables_in_use = tables

    def open(self, key: str) -> Answer:
        case = self.case(key)
        if not SMALL:
            torch.cuda.synchronize()
        machine = {
            "gpu": "CPU" if SMALL else torch.cuda.get_device_name(),
            "torch": torch.__version__,
            "triton": triton.__version__,
            "tilewright": tilewright.__version__,
        }
        sizes = {"flops": case.flops, "bytes": case.bytes}
        return {"contenders": list(case.contenders), "is_tunable": bool(case.tune), "sizes": sizes, "machine": machine}

    def enter(self, key: str, name: str) -> Answer:
        """Compiles, captures and checks a contender."""
        if (key, name) not in self.entries:
            case = self.case(key)
            self.use_tables(key, name == TUNED)
            self.log.flush()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", RuntimeWarning)
                made = case.contenders[OURS if name == TUNED else name]()
                call, check = made if isinstance(made, tuple) else (made, case.check)
                timer = Timer(call, case.sets)
            notes = {
                "error": float(f"{check.verify(timer):.3g}"),
                "schedules": [record.getMessage() for record in self.log.buffer],
                "warnings": sorted({str(it.message) for it in caught if it.category is RuntimeWarning}),
            }
            self.entries[key, name] = Entry(timer, check, {field: it for field, it in notes.items() if it != []})
        return self.entries[key, name].notes

    def tune(self, key: str, seconds: float) -> Answer:
        tune = self.case(key).tune
        assert tune
        self.use_tables(key, True)
        return {"tuner": tune(seconds)["rows"][0]}

    def time(self, key: str, name: str, *pace: Any) -> Answer:
        """A time counts only if the graph is still right after it, which a race or a stale counter would spoil."""
        self.enter(key, name)
        timer, check, _ = self.entries[key, name]
        us = timer.us(*pace)
        check.verify(timer)
        return {"us": us}


def is_healthy() -> bool:
    """A fault spoils the CUDA context for good, and a failed capture can leave its stream or the generator engaged."""
    try:
        torch.randn(1, device=DEVICE).item()
        return SMALL or bool(torch.cuda.current_stream() == torch.cuda.default_stream())
    except Exception:
        return False


def main(descriptor: int) -> None:
    answers = os.fdopen(descriptor, "w", buffering=1)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    # Both the float32 references and cuBLAS's float32 GEMM need all the bits.
    torch.backends.cuda.matmul.allow_tf32 = False
    steps = Steps(sys.argv[1] or None, Path(sys.argv[2]))
    for line in sys.stdin:
        step, *arguments = json.loads(line)
        try:
            answer = getattr(steps, step)(*arguments)
        except Exception as error:
            answer = {"failed": f"{type(error).__name__}: {error}", "details": traceback.format_exc()}
            answer["is_fatal"] = not is_healthy()
        print(json.dumps(answer), file=answers)
