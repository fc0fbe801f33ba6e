"""The command's end of a worker process. It replaces a process that has crashed, hung or lost its device."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# Libraries print to standard output, even on import, so the answers first take its place and it joins the log.
START = "import os; answers = os.dup(1); os.dup2(2, 1); from harness.worker import main; main(answers)"
# A report keeps this many characters from the end of a traceback or a log.
DETAILS = 4000


class StepError(Exception):
    """A step failed. `row` has the reason in one line, and a traceback or the end of the worker's log."""

    def __init__(self, reason: str, details: str = "") -> None:
        super().__init__(reason)
        reason = " ".join(reason.split())
        # Compilers quote the source first, and give the cause last.
        brief = reason if len(reason) <= 300 else f"{reason[:150]} ... {reason[-145:]}"
        self.row = {"failed": brief, "details": details[-DETAILS:]}


class Remote:
    """Its process starts at the first request, and again at the first after a loss."""

    def __init__(self, environment: Mapping[str, str], tables: str | None, scratch: Path, timeout: float) -> None:
        self.command = [sys.executable, "-P", "-c", START, tables or "", str(scratch)]
        paths = [str(Path(__file__).resolve().parents[1]), environment.get("PYTHONPATH", "")]
        self.environment = {**environment, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
        scratch.mkdir(parents=True, exist_ok=True)
        self.log, self.timeout, self.losses = scratch / "worker.log", timeout, 0
        self.process: subprocess.Popen[bytes] | None = None
        self.is_closed, self.lock = False, threading.Lock()

    def running(self) -> subprocess.Popen[bytes]:
        with self.lock:
            if self.is_closed:
                raise StepError("the run was stopped")
            if self.process is None:
                with self.log.open("wb") as log:
                    pipe = subprocess.PIPE
                    self.process = subprocess.Popen(
                        self.command, stdin=pipe, stdout=pipe, stderr=log, env=self.environment, process_group=0
                    )
            return self.process

    def ask(self, *request: object, more_seconds: float = 0) -> dict[str, Any]:
        """Has the worker do one of its steps, and gives the answer."""
        process, seconds = self.running(), self.timeout + more_seconds
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), json.dumps(request).encode() + b"\n")
        is_in_time = bool(select.select([process.stdout], [], [], seconds)[0])
        line = process.stdout.readline() if is_in_time else b""
        if not line.endswith(b"\n"):
            status = self.end()
            reason = f"its process ended with status {status}" if is_in_time else f"it hung for {seconds:g} s"
            raise StepError(reason, self.log.read_text(errors="replace"))
        answer: dict[str, Any] = json.loads(line)
        if "failed" in answer:
            if answer["is_fatal"]:
                self.end()
            raise StepError(answer["failed"], answer["details"])
        return answer

    def kill(self) -> None:
        """Signals the group, which also holds any compiler or tuner that the worker has started."""
        if self.process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def end(self) -> int | None:
        """Waits until the process is gone, and with it its work and its memory on the device."""
        with self.lock:
            self.kill()
            process, self.process = self.process, None
        if process is None:
            return None
        self.losses += 1
        with process:
            return process.wait()

    def close(self) -> None:
        """Fails the request in hand and all later ones. Any thread may call it."""
        with self.lock:
            self.is_closed = True
            self.kill()
