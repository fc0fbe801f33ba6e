"""tools/peers/compare.py on small CPU tensors, with stand-ins for the peers' GPU kernels and for the timer."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
from support import ROOT

import tilewright

pytest.importorskip("triton")


class OnTheCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        options = options or {}
        return function(*arguments, **options | ({"device": "cpu"} if "device" in options else {}))


@pytest.fixture
def compare(monkeypatch, tmp_path):
    """Gives the exit status, the report, and who was timed in which order. A peer takes 3 us, and Tilewright 2."""
    monkeypatch.syspath_prepend(ROOT / "tools/peers")
    import compare
    import gemm
    import method
    import moe
    import peers

    turns, runs, real_run = [], [], tilewright._op.Op.run
    monkeypatch.setattr(tilewright._op.Op, "run", lambda *arguments: runs.append(1) or real_run(*arguments))

    class Timer:
        def __init__(self, calls):
            self.calls = calls

        def replays_truly(self):
            return True

        def us(self):
            runs.clear()
            for call in self.calls:
                call()
            turns.append("ours" if runs else "theirs")
            return 2 if runs else 3

    def fp8_gemm_nt(a, w, out, **_):
        out.copy_(a[0].float() * a[1].repeat_interleave(128, 1) @ gemm.block_dequantize(*w).T)

    def group_quantize(x):
        return x.to(method.FP8), 1 + torch.rand(len(x), x.shape[1] // 128)

    for module in (method, gemm, moe):
        monkeypatch.setattr(module, "Timer", Timer)
    monkeypatch.setattr(gemm, "group_quantize", group_quantize)
    monkeypatch.setattr(gemm, "load_deep_gemm", lambda: SimpleNamespace(fp8_gemm_nt=fp8_gemm_nt))
    monkeypatch.setattr(moe.Moe, "stages", lambda self, x, routing: ([], self.reference(x, routing)))
    layers = {format: (format, 4, 128, 256, 2) for format in ("bf16", "fp8")}
    monkeypatch.setattr(moe, "MOE", layers)
    for name, value in {
        "GEMM_BF16": [(7, 200, 256)],
        "GEMM_FP8": [(7, 200, 256)],
        "MOE": layers,
        "TOKENS": [7],
    }.items():
        monkeypatch.setattr(peers, name, value)
    monkeypatch.setattr(compare, "best_configs", lambda: {"bf16/7": [], "fp8/7": []})
    monkeypatch.setattr(compare, "machine", dict)
    monkeypatch.setattr(compare, "read_tb_s", lambda: 1)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["compare.py", "--rounds=2", f"--out={tmp_path}/out.json", *words])
        with OnTheCpu():
            return compare.main(), json.loads((tmp_path / "out.json").read_text()), turns

    return run


def test_both_sides_take_turns_to_go_first(compare):
    status, report, turns = compare()
    assert [row.get("ratio", row) for row in report["cases"].values()] == [1.5] * 4 and status == 0
    assert turns == ["ours", "theirs"] * 4 + ["theirs", "ours"] * 4


def test_the_peers_result_cannot_pass_for_ours(compare, monkeypatch):
    monkeypatch.setattr(tilewright, "gemm", lambda *_, out, **__: out)
    status, report, turns = compare("--only=gemm-fp8")
    assert "tilewright: relative error nan" in report["cases"]["gemm-fp8/7x200x256"]["failed"]
    assert status == 1 and not turns
