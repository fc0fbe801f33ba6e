"""Compares Tilewright with the peers in one process, on the same tensors, taking turns case by case.

The card's speed drifts, so only figures from one run compare. A ratio is the peer's median time over ours: above 1,
Tilewright is faster. The exit status is 1 if a case failed.
"""

import argparse
import json
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import summary
import torch
from cases import GEMM_FP8
from gemm import start_compiling_fp8
from method import Case
from peers import all_cases, best_configs, machine, read_tb_s

import tilewright


class Contest:
    """One case, with both sides checked, and their times: a figure for each round."""

    def __init__(self, case: Case) -> None:
        self.case, self.timer = case, case.ours()
        self.ours: list[float] = []
        self.theirs: list[float] = []

    def play_round(self) -> None:
        """Whichever side runs first finds the card cooler, so that changes from round to round."""
        sides = [(self.timer, self.ours), (self.case.timer, self.theirs)]
        for timer, times in reversed(sides) if len(self.ours) % 2 else sides:
            times.append(timer.us())

    def row(self) -> dict[str, Any]:
        case, ours, theirs = self.case, statistics.median(self.ours), statistics.median(self.theirs)
        row = {
            "flops": case.flops,
            "bytes": case.bytes,
            "us": round(ours, 2),
            "rounds_us": self.ours,
            "peer": case.peer,
        }
        return row | {"peer_us": round(theirs, 2), "ratio": round(theirs / ours, 3), "peer_rounds_us": self.theirs}


def build(builders: dict[str, Callable[[], Case]]) -> tuple[dict[str, Contest], summary.Rows]:
    """The contests, and the rows of the cases that failed.

    DeepGEMM's kernels compile in other processes meanwhile. All have ended before anything is timed.
    """
    fp8 = {key: (m, n, k) for m, n, k in GEMM_FP8 if (key := f"gemm-fp8/{m}x{n}x{k}") in builders}
    workers = start_compiling_fp8(list(fp8.values()))
    contests, failed = {}, {}
    for key in sorted(builders, key=fp8.__contains__):
        while key in fp8 and workers:
            workers.pop().join()
        try:
            contests[key] = Contest(builders[key]())
        except Exception as error:  # one broken case must not cost the other rows
            failed[key] = {"failed": repr(error)[:400]}
    torch.cuda.empty_cache()
    return contests, failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="compare the cases whose name matches this pattern")
    parser.add_argument("--rounds", type=int, default=4, help="with an even number, each side goes first as often")
    parser.add_argument("--tables", help="a folder of tuning tables, searched before the user's and the built-in ones")
    parser.add_argument("--out", default="compare.json")
    args = parser.parse_args()
    builders = {key: builder for key, builder in all_cases(best_configs()).items() if re.search(args.only, key)}
    if args.rounds < 1 or not builders:
        parser.error("--rounds must be at least 1" if builders else "--only matches no case")
    tilewright.configure(tables=args.tables)
    torch.manual_seed(0)
    start = time.monotonic()
    contests, failed = build(builders)
    print(f"built after {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    bandwidths = []
    for done in range(1, args.rounds + 1):
        for contest in contests.values():
            contest.play_round()
        bandwidths.append(read_tb_s())
        cases = {key: failed.get(key) or contests[key].row() for key in builders}
        report = {**machine(), "rounds": done, "read_tb_s": statistics.median(bandwidths)}
        Path(args.out).write_text(json.dumps(report | {"groups": summary.groups(cases), "cases": cases}, indent=1))
        print(f"round {done} of {args.rounds} done after {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    print(summary.text(cases))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
