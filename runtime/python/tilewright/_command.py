"""The `tilewright` command: as this process, or as a child of it."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from . import _native


def program(function: str) -> list[str]:
    """The command line that calls a function of this very module, however it was found, and from any folder."""
    code = f"import sys; sys.path[0] = sys.argv.pop(1); from tilewright._command import {function}; {function}()"
    return [sys.executable, "-S", "-c", code, str(Path(__file__).absolute().parent.parent)]


def main() -> NoReturn:
    # Python's own handler would only set a flag, and wait for the extension to return.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main(program("main"), sys.argv[1:]))


def child() -> NoReturn:
    """As `main`, but ends when the parent does, so that no orphan goes on using a GPU."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    main()


class KilledError(RuntimeError):
    """A signal ended the command."""


def run(words: Sequence[str], variables: Mapping[str, str] = {}, folder: Path | None = None) -> dict[str, Any]:
    """Runs the command and returns its JSON, even if one of its checks failed. Progress goes to standard error."""
    hip = _native.loaded_hip()
    environment = {**os.environ, **({"TILEWRIGHT_HIP": str(hip)} if hip else {}), **variables}
    command, pipe = [*program("child"), "--json", *words], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, cwd=folder) as process:
        assert process.stdout
        output, status = process.stdout.read(), process.wait()
    if status < 0:
        raise KilledError(f"`tilewright {words[0]}` was ended by signal {-status}")
    result: dict[str, Any] = json.loads(output or '{"error": "the command gave no result"}')
    if "error" in result:
        raise (ValueError if status == 2 else RuntimeError)(result["error"])
    return result
