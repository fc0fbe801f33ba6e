"""The plug-ins, in the releases of vLLM and SGLang that `tools/setup.sh test` puts in the virtual environment."""

import os
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from support import python

from tilewright import _plugins

ENGINES, CASES = Path(sys.prefix) / "engines", Path(__file__).with_name("engines")


@pytest.mark.parametrize("release", ["vllm-0.20.2", "vllm-0.36.0", "sglang-1.0.1"])
def test_the_cases_pass_in_the_engine(release):
    assert (ENGINES / release).is_dir(), "run tools/setup.sh test"
    engine = release.partition("-")[0]
    paths = [*filter(None, [os.environ.get("PYTHONPATH")]), str(ENGINES / release), str(ENGINES / "common")]
    variables = {"ENGINE": engine, "TILEWRIGHT_MOE": "1", "PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1"}
    # The engines are installed without their GPU libraries.
    variables |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    files = CASES / "common_cases.py", CASES / f"{engine}_cases.py"
    report = python("-m", "pytest", "--quiet", "--disable-warnings", *files, env=os.environ | variables)
    assert "skipped" not in report.splitlines()[-1]


@pytest.fixture(params=["vllm.general_plugins", "sglang.srt.plugins"])
def register(request, monkeypatch):
    """Calls an entry point of the installed wheel. No engine is on this process's path, so importing one would fail."""
    [entry] = entry_points(group=request.param, name="tilewright")
    _plugins.say.cache_clear()
    monkeypatch.setitem(sys.modules, request.param.partition(".")[0], None)
    return entry.load()


@pytest.mark.parametrize("value", [None, "", "0"])
def test_without_the_variable_the_plug_in_does_nothing(register, value, monkeypatch, caplog):
    monkeypatch.delenv("TILEWRIGHT_MOE", raising=False)
    if value is not None:
        monkeypatch.setenv("TILEWRIGHT_MOE", value)
    register()
    assert not caplog.messages


@pytest.mark.parametrize("value, reason", [("yes", "should be 0 or 1, and is 'yes'"), ("1", "and this is 0.2.0")])
def test_a_bad_value_or_an_untested_release_is_reported_once(register, value, reason, monkeypatch, caplog):
    monkeypatch.setenv("TILEWRIGHT_MOE", value)
    monkeypatch.setattr(_plugins, "version", lambda _: "0.2.0")
    register()
    register()
    [message] = caplog.messages
    assert message.startswith("Tilewright is off") and reason in message
