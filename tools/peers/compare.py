"""Compares Tilewright with its peers on the same tensors, taking turns case by case.

The card's speed drifts, so only figures from one run compare. A ratio is the best peer's median time over ours: above
1, Tilewright is faster. The exit status is 1 if anything failed, other than some of the configs of one peer.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import summary
from cases import CASES, YARDSTICK
from harness import settings, waves
from harness.contest import Contest


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def parse() -> tuple[list[str], Path, waves.Options]:
    # prepare.sh leaves a link to this script in the folder that it fills.
    script = Path(sys.argv[0])
    packages = script.parent if script.is_symlink() else settings.PACKAGES
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", type=pattern, default="", metavar="REGEX", help="compare the cases whose name matches")
    add("--rounds", type=int, default=4, metavar="N", help="with an even number, each side goes first as often")
    add("--tune", type=float, default=0, metavar="SECONDS", help="also tune each user kernel and attention case")
    add("--out", type=Path, default="compare.json", metavar="FILE")
    add("--tables", metavar="DIR", help="tuning tables for the library's ops, searched before all others")
    add("--skip", type=pattern, metavar="REGEX", help="leave out the contenders whose name matches")
    add("--parts", action="store_true", help="also time the peers' GEMMs alone, which do less than the whole op")
    add("--packages", type=Path, default=packages, metavar="DIR", help="the folder that prepare.sh filled")
    add("--jobs", type=int, default=min(cores, 16), metavar="N", help="processes that hold cases at one time")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="after this, one step of a contender has hung")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="the CPU tries the scripts at small sizes")
    add("--list", action="store_true", help="print the names of the cases, and run nothing")
    flags = vars(parser.parse_args())
    only, out, is_listing = flags.pop("only"), flags.pop("out"), flags.pop("list")
    keys, options = [key for key in CASES if key != YARDSTICK and only.search(key)], waves.Options(**flags)
    for is_wrong, message in [
        (not keys, "--only matches no case"),
        (min(options.rounds, options.jobs) < 1, "--rounds and --jobs must be at least 1"),
        (not (options.tune >= 0 and options.timeout > 0), "--tune must be at least 0, and --timeout more than 0"),
        (out.is_dir() or not out.parent.is_dir(), "--out must name a file in a folder that exists"),
        (options.tables and not Path(options.tables).is_dir(), "--tables must name a folder"),
    ]:
        if is_wrong:
            parser.error(message)
    if is_listing:
        print("\n".join(keys))
        parser.exit()
    return keys, out, options


def report(contests: Sequence[Contest], options: waves.Options, is_finished: bool) -> dict[str, Any]:
    cases = {contest.key: contest.row() for contest in contests}
    read = cases.pop(YARDSTICK)
    return {
        **next((contest.machine for contest in contests if contest.machine), {}),
        "rounds": options.rounds,
        "tune_seconds": options.tune,
        "finished": is_finished,
        "read_tb_s": round(read["bytes"] / read["peer_us"] / 1e6, 2) if "peer_us" in read else None,
        "read": read,
        "groups": summary.groups(cases),
        "cases": cases,
    }


def main() -> int:
    keys, out, options = parse()
    start, is_finished = time.monotonic(), False
    # A run that is cut short by a time limit still ends its processes, and reports what it has.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="peers-") as scratch:
        teams = waves.teams([YARDSTICK, *keys], options, Path(scratch))
        contests = [contest for team in teams for contest in team]
        with contextlib.suppress(KeyboardInterrupt), contextlib.closing(waves.run(teams, options)) as stages:
            for stage in stages:
                print(f"{stage} after {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
                out.write_text(json.dumps(report(contests, options, False), indent=1))
            is_finished = True
    final = report(contests, options, is_finished)
    out.write_text(json.dumps(final, indent=1))
    print(summary.text(final))
    if final["read_tb_s"]:
        print(f"\nA plain read reached {final['read_tb_s']} TB/s on this {final['gpu']}.")
    return int(not is_finished or bool(summary.failures(final["cases"])))


if __name__ == "__main__":
    sys.exit(main())
