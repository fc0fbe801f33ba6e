"""tools/peers/compare.py on small CPU tensors, with faults planted in its workers."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import ROOT

pytest.importorskip("triton")

PEERS = ROOT / "tools/peers"
# Every process imports this. The second case of each worker meets the fault, once.
FAULT = """
import os, pathlib, tilewright

outputs, mark = [], pathlib.Path(__file__).with_name("met")

def gemm(a, w, out):
    from tilewright._library import gemm
    if not any(out is known for known in outputs):
        outputs.append(out)
    if len(outputs) > 1 and out is outputs[1] and ({is_lasting} or not mark.exists()):
        mark.touch()
        {fault}
    return gemm(a, w, out=out)

tilewright.gemm = gemm
"""


@pytest.fixture
def compare(tmp_path):
    """Gives the exit status and the report."""

    def run(*words, plant=""):
        (tmp_path / "sitecustomize.py").write_text(plant)
        paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, PEERS / "compare.py", "--device=cpu", "--rounds=2", f"--out={tmp_path}/out.json"]
        done = subprocess.run([*command, *words], env=os.environ | {"PYTHONPATH": paths}, timeout=240)
        return done.returncode, json.loads((tmp_path / "out.json").read_text())

    return run


def test_contenders_take_turns_to_go_first_and_the_fastest_peer_counts(monkeypatch):
    monkeypatch.syspath_prepend(PEERS)
    from harness.contest import Contest

    times, turns = {"tilewright": 2, "slow": 5, "triton[1]": 4, "triton[2]": 3, "gemm_alone": 1}, []

    def ask(step, key, name=None, *pace, more_seconds=0):
        turns.extend([] if pace or step != "time" else [name])
        return {"us": times.get(name), "contenders": list(times), "sizes": {}, "machine": {}, "is_tunable": False}

    contest = Contest("case", SimpleNamespace(ask=ask))
    contest.open(lambda name: True)
    contest.keep_best_configs()
    for number in range(2):
        contest.play_round(number)
    order = ["tilewright", "slow", "triton[2]", "gemm_alone"]
    assert turns == order + order[::-1]
    assert (contest.row()["peer"], contest.row()["ratio"]) == ("triton[2]", 1.5)


def test_an_update_in_place_is_checked_and_its_schedule_recorded(compare):
    status, report = compare("--only=edits/inplace")
    row = report["cases"]["edits/inplace"]
    assert status == 0 and row["peer"] == "base" and len(row["rounds_us"]) == 2
    assert "from the cost model" in row["schedules"][0]


@pytest.mark.parametrize(
    ("fault", "is_lasting", "reason"),
    [("return out", True, "relative error nan"), ("os._exit(7)", False, "ended with status 7")],
)
def test_a_failing_contender_costs_only_its_own_figure(compare, fault, is_lasting, reason):
    status, report = compare("--only=gemm-bf16/.*x6144", plant=FAULT.format(fault=fault, is_lasting=is_lasting))
    first, second, third = report["cases"].values()
    assert status == 1 and "ratio" in first and "ratio" in third
    assert reason in second["failed"] and "peer_us" in second and "ratio" not in second
    assert report["groups"]["bf16 GEMM against cuBLAS"]["failed"] == 1
