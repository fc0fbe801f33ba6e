"""Compares `tilewright bench` with the peers on one card, in alternating rounds.

The card's speed drifts, so only figures from one run compare. The peers are built once, and stay in this process.
A ratio is the peer's median time over ours: above 1, Tilewright is faster. The exit status is 1 if a case failed.
"""

import argparse
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from method import Case
from peers import all_cases, best_configs, machine


@dataclass
class Tally:
    """One case's times, a figure for each round."""

    case: Case | None = None
    ours: list[float] = field(default_factory=list)
    theirs: list[float] = field(default_factory=list)
    kernels: object = None
    failed: str | None = None

    def summary(self) -> dict[str, Any]:
        if self.failed or not self.case:
            return {"failed": self.failed}
        ours, theirs = statistics.median(self.ours), statistics.median(self.theirs)
        medians = {"us": ours, "peer": self.case.peer, "peer_us": theirs, "ratio": round(theirs / ours, 3)}
        return {**medians, "rounds_us": self.ours, "peer_rounds_us": self.theirs, "kernels": self.kernels}


def our_round(command: list[str], tallies: dict[str, Tally]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    cases = json.loads(done.stdout or "{}").get("cases")
    if not cases:
        sys.exit(f"{' '.join(command)} gave no cases (exit status {done.returncode}):\n{done.stderr}")
    for key, result in cases.items():
        tally = tallies.setdefault(key, Tally())
        if "us" in result:
            tally.ours.append(result["us"])
            tally.kernels = result["kernels"]
        else:
            tally.failed = f"tilewright: {result['failed']}"


def peer_round(tallies: dict[str, Tally]) -> None:
    for key, build in all_cases(best_configs()).items():
        tally = tallies.get(key)
        if tally and not tally.failed:
            try:
                tally.case = tally.case or build()
                tally.theirs.append(tally.case.timer.us())
            except Exception as error:  # one broken peer must not cost the other rows
                tally.failed = f"peer: {error!r}"[:400]
    for tally in tallies.values():
        if not tally.case and not tally.failed:
            tally.failed = "no peer has this case"


def table(cases: dict[str, dict[str, Any]]) -> str:
    lines = [f"{'case':28} {'ours, us':>10} {'peer, us':>10} {'ratio':>6}  peer"]
    for key, row in cases.items():
        if "failed" in row:
            lines.append(f"{key:28} FAILED: {row['failed']}")
        else:
            lines.append(f"{key:28} {row['us']:10.1f} {row['peer_us']:10.1f} {row['ratio']:6.3f}  {row['peer']}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tilewright", default="target/release/tilewright", help="the binary to run")
    parser.add_argument("--only", help="compare the cases whose name matches this pattern")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tables", help="the folder of tuning tables for `tilewright bench`")
    parser.add_argument("--out", default="compare.json")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    command = [args.tilewright, "bench", "--device", "cuda", "--json"]
    command += [f"--{name}={value}" for name in ("only", "tables") if (value := getattr(args, name))]
    torch.manual_seed(0)
    tallies: dict[str, Tally] = {}
    cases: dict[str, dict[str, Any]] = {}
    for done in range(1, args.rounds + 1):
        our_round(command, tallies)
        peer_round(tallies)
        order = [key for key in all_cases({}) if key in tallies]
        cases = {key: tallies[key].summary() for key in dict.fromkeys([*order, *tallies])}
        Path(args.out).write_text(json.dumps({**machine(), "rounds": done, "cases": cases}, indent=1))
        print(f"round {done} of {args.rounds} done", file=sys.stderr, flush=True)
    print(table(cases))
    sys.exit(int(any("failed" in row for row in cases.values())))


if __name__ == "__main__":
    main()
