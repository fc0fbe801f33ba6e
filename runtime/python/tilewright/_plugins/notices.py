"""What the plug-ins write to an engine's log."""

import functools
import logging


@functools.cache
def say(engine: str, text: str, level: int = logging.WARNING) -> None:
    """Logs each text once in a process. A child of the engine's logger gets the engine's handlers."""
    logging.getLogger(f"{engine}.tilewright").log(level, "%s", text)
