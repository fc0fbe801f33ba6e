"""One case as the command sees it: who is still in, their times, and the row that they make."""

import statistics
from collections.abc import Callable
from typing import Any

from harness.names import OURS, TUNED, family, is_peer
from harness.remote import Remote, StepError

Row = dict[str, Any]

# These are the replays and the rest that choose among the configs of one peer.
BRIEFLY = 5, 0.03


class Contest:
    def __init__(self, key: str, remote: Remote) -> None:
        self.key, self.remote, self.is_tunable = key, remote, False
        self.head: Row = {}
        self.machine: Row = {}
        # Each contender has all that is known of it here, whether or not it still plays.
        self.contenders: dict[str, Row] = {}
        self.playing: list[str] = []

    def ask(self, name: str, *request: object, more_seconds: float = 0) -> Row | None:
        """A failure puts out the contender `name`, and nobody else."""
        try:
            return self.remote.ask(*request, more_seconds=more_seconds)
        except StepError as error:
            self.contenders[name] |= error.row
            self.playing.remove(name)
            return None

    def open(self, is_wanted: Callable[[str], bool]) -> None:
        try:
            answer = self.remote.ask("open", self.key)
        except StepError as error:
            self.head = error.row
            return
        self.head, self.machine, self.is_tunable = answer["sizes"], answer["machine"], answer["is_tunable"]
        self.playing = list(filter(is_wanted, answer["contenders"]))
        self.contenders = {name: {} for name in self.playing}

    def enter(self, name: str) -> None:
        if answer := self.ask(name, "enter", self.key, name):
            self.contenders[name] |= answer

    def enter_all(self) -> None:
        for name in list(self.playing):
            self.enter(name)

    def tune(self, seconds: float) -> None:
        if self.is_tunable and OURS in self.playing:
            self.contenders[TUNED] = {}
            self.playing.insert(self.playing.index(OURS) + 1, TUNED)
            if answer := self.ask(TUNED, "tune", self.key, seconds, more_seconds=seconds):
                self.contenders[TUNED] |= answer
                self.enter(TUNED)

    def keep_best_configs(self) -> None:
        for group in dict.fromkeys(map(family, self.playing)):
            configs, times = [name for name in self.playing if family(name) == group], {}
            for name in configs if len(configs) > 1 else []:
                if answer := self.ask(name, "time", self.key, name, *BRIEFLY):
                    times[name] = self.contenders[name]["brief_us"] = answer["us"]
            for name in sorted(times, key=times.__getitem__)[1:]:
                self.playing.remove(name)

    def play_round(self, number: int) -> None:
        """Whoever runs first finds the card cooler, so the order turns about from round to round."""
        for name in self.playing[:: -1 if number % 2 else 1]:
            if answer := self.ask(name, "time", self.key, name):
                self.contenders[name].setdefault("rounds_us", []).append(answer["us"])

    def row(self) -> Row:
        """Ours is at the top, and the tuned under `tuned`. Both ratios are to the fastest peer."""
        contenders = {name: dict(known) for name, known in self.contenders.items()}
        for known in contenders.values():
            if "rounds_us" in known and "failed" not in known:
                known["us"] = round(statistics.median(known["rounds_us"]), 2)
        peers = {name: known["us"] for name, known in contenders.items() if is_peer(name) and "us" in known}
        ours, tuned = contenders.pop(OURS, {}), contenders.pop(TUNED, None)
        row = self.head | ours
        if peers:
            best = min(peers, key=peers.__getitem__)
            row |= {"peer": best, "peer_us": peers[best], "peer_rounds_us": contenders[best]["rounds_us"]}
            for side in (row, tuned or {}):
                if "us" in side:
                    side["ratio"] = round(peers[best] / side["us"], 3)
        elif "us" in row and any(map(is_peer, contenders)):
            row["failed"] = "no peer was timed"
        if "us" not in row and not any("us" in known for known in contenders.values()):
            row.setdefault("failed", "nothing was timed")
        return row | ({"tuned": tuned} if tuned else {}) | {"contenders": contenders}
