"""Compares `tilewright bench` with the peers on one card, in alternating rounds.

The card's speed drifts, so only figures from one run compare. The peers are built once, and stay in this process.
A ratio is the peer's median time over ours: above 1, Tilewright is faster. The exit status is 1 if a case failed.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import summary
import torch
from cases import GEMM_FP8
from gemm import start_compiling_fp8
from method import Case
from peers import all_cases, best_configs, machine, read_tb_s


@dataclass
class Tally:
    """One case's times, a figure for each round."""

    peer: Case | None = None
    ours: list[float] = field(default_factory=list)
    theirs: list[float] = field(default_factory=list)
    # The rest of what `tilewright bench` says of it.
    details: dict[str, Any] = field(default_factory=dict)
    failed: str | None = None

    def row(self) -> dict[str, Any]:
        if self.failed or not self.ours:
            return {"failed": self.failed or "tilewright has no such case"}
        ours = statistics.median(self.ours)
        row = {**self.details, "us": ours, "rounds_us": self.ours}
        if self.peer:
            theirs = statistics.median(self.theirs)
            row.update(peer=self.peer.peer, peer_us=theirs, ratio=round(theirs / ours, 3), peer_rounds_us=self.theirs)
        return row


def build_peers(only: str, tallies: dict[str, Tally]) -> None:
    """DeepGEMM's kernels compile in other processes meanwhile. All have ended before anything is timed."""
    builders = {key: build for key, build in all_cases(best_configs()).items() if re.search(only, key)}
    fp8 = {key: (m, n, k) for m, n, k in GEMM_FP8 if (key := f"gemm-fp8/{m}x{n}x{k}") in builders}
    workers = start_compiling_fp8(list(fp8.values()))
    tallies.update({key: Tally() for key in builders})
    for key in sorted(builders, key=fp8.__contains__):
        while key in fp8 and workers:
            workers.pop().join()
        try:
            tallies[key].peer = builders[key]()
        except Exception as error:  # one broken peer must not cost the other rows
            tallies[key].failed = f"peer: {error!r}"[:400]
    torch.cuda.empty_cache()


def our_round(command: list[str], tallies: dict[str, Tally]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    cases = json.loads(done.stdout or "{}").get("cases")
    if not cases:
        sys.exit(f"{' '.join(command)} gave no cases (exit status {done.returncode}):\n{done.stderr}")
    for key, result in cases.items():
        if "us" in result:
            tallies[key].ours.append(result["us"])
            tallies[key].details = result
        else:
            tallies[key].failed = f"tilewright: {result['failed']}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tilewright", default="target/release/tilewright", help="the binary to run")
    parser.add_argument("--only", default="", help="compare the cases whose name matches this pattern")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tables", help="the folder of tuning tables for `tilewright bench`")
    parser.add_argument("--out", default="compare.json")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    command = [args.tilewright, "bench", "--device", "cuda", "--json"]
    command += [f"--{name}={value}" for name in ("only", "tables") if (value := getattr(args, name))]
    torch.manual_seed(0)
    start = time.monotonic()
    tallies: dict[str, Tally] = defaultdict(Tally)
    build_peers(args.only, tallies)
    print(f"peers built after {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    bandwidths = []
    for done in range(1, args.rounds + 1):
        our_round(command, tallies)
        for tally in tallies.values():
            if tally.peer and not tally.failed:
                tally.theirs.append(tally.peer.timer.us())
        bandwidths.append(read_tb_s())
        cases, bandwidth = {key: tally.row() for key, tally in tallies.items()}, statistics.median(bandwidths)
        report = {**machine(), "rounds": done, "read_tb_s": bandwidth, "groups": summary.groups(cases), "cases": cases}
        Path(args.out).write_text(json.dumps(report, indent=1))
        print(f"round {done} of {args.rounds} done after {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    print(summary.text(cases, bandwidth))
    sys.exit(int(any("failed" in row for row in cases.values())))


if __name__ == "__main__":
    main()
