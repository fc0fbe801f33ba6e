"""Runs the cases in waves, each of which has a process for every core.

The processes of a wave compile and check in parallel. From then on one of them works at a time, while the others
wait for a request, so neither the tuner nor the timer shares the card or the cores with anything.
"""

import itertools
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from cases import CASES
from harness.contest import Contest
from harness.names import is_part
from harness.remote import Remote
from harness.settings import environment


@dataclass(frozen=True)
class Options:
    """These are compare.py's flags."""

    rounds: int
    tune: float
    skip: re.Pattern[str] | None
    parts: bool
    tables: str | None
    jobs: int
    timeout: float
    device: str
    packages: Path

    def is_wanted(self, name: str) -> bool:
        return (self.parts or not is_part(name)) and not (self.skip and self.skip.search(name))


# The contests of a team share a process.
Team = Sequence[Contest]


def teams(keys: Iterable[str], options: Options, scratch: Path) -> list[Team]:
    """Nothing is started yet."""
    remotes: dict[str, Remote] = {}
    found: dict[str, list[Contest]] = {}
    for key in keys:
        recipe = CASES[key]
        if (process := recipe.process or key) not in remotes:
            folder, variables = scratch / str(len(remotes)), environment(options.device, options.packages)
            if not recipe.uses_tables:
                variables["XDG_DATA_HOME"] = str(folder)  # The user's own tables lie under it.
                variables["TILEWRIGHT_BUILT_IN_TABLES"] = "none"
            tables = options.tables if recipe.uses_tables else None
            remotes[process] = Remote(variables, tables, folder, options.timeout)
        found.setdefault(process, []).append(Contest(key, remotes[process]))
    return list(found.values())


def build(team: Team, options: Options) -> None:
    """A lost process takes its graphs with it. Each loss puts one contender out, and the others are built again."""
    remote, losses = team[0].remote, -1
    for contest in team:
        contest.open(options.is_wanted)
    while losses != remote.losses:
        losses = remote.losses
        for contest in team:
            contest.enter_all()


def play(wave: Sequence[Team], options: Options) -> Iterator[str]:
    contests, remotes = list(itertools.chain(*wave)), [team[0].remote for team in wave]
    pool = ThreadPoolExecutor(len(wave))
    try:
        list(pool.map(build, wave, itertools.repeat(options)))
        yield "built"
        if options.tune:
            for contest in contests:
                contest.tune(options.tune)
            yield "tuned"
        for contest in contests:
            contest.keep_best_configs()
        for number in range(options.rounds):
            for contest in contests:
                contest.play_round(number)
            yield f"round {number + 1} of {options.rounds} done"
    finally:
        for remote in remotes:
            remote.close()
        pool.shutdown()
        for remote in remotes:
            remote.end()


def run(everyone: Sequence[Team], options: Options) -> Generator[str, None, None]:
    """Says what has been done, each time that there is more to report. Closing it ends the processes."""
    waves = [everyone[at : at + options.jobs] for at in range(0, len(everyone), options.jobs)]
    for number, wave in enumerate(waves, 1):
        yield f"wave {number} of {len(waves)} begun"
        yield from play(wave, options)
