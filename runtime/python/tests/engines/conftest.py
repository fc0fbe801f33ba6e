"""These cases import an engine, so test_plugins.py runs them in a process for each."""

import logging
import os

import pytest


@pytest.fixture
def log():
    """The messages that the plug-in writes to the engine's log."""
    from tilewright._plugins import notices

    messages, handler, logger = [], logging.Handler(), logging.getLogger(f"{os.environ['ENGINE']}.tilewright")
    handler.emit = lambda record: messages.append(record.getMessage())
    notices.say.cache_clear()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)
