"""The peers' side of `tilewright qualify`, on the CPU: Triton's interpreter, and a stand-in for AITER."""

import json
import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[3] / "tools/cli/src/qualify/peers.py"

AITER = """
import sys, types, torch

QuantType = types.SimpleNamespace(No=0, per_1x128=1)
tgemm = types.SimpleNamespace(mm=lambda x, w: x @ w.T)
shuffle_weight = lambda w: w
gemm_a8w8_blockscale = lambda x, w, x_scale, w_scale: x.float() @ w.float().T

def fused_moe(x, w1, w2, shares, ids, **_):
    gate, up = torch.einsum("th,tkih->tki", x, w1[ids]).chunk(2, -1)
    return torch.einsum("tki,tkhi,tk->th", torch.nn.functional.silu(gate) * up, w2[ids], shares.to(x.dtype))

for name in ("fused_moe", "ops", "ops.shuffle", "tuned_gemm"):
    sys.modules[f"aiter.{name}"] = sys.modules["aiter"]
"""


def test_triton_is_checked_and_timed_in_both_formats():
    cases = {it: {"op": "gemm", "format": it, "tokens": 20, "n": 200, "k": 256} for it in ("f16", "fp8_block", "mxfp4")}
    command = [sys.executable, SCRIPT, "triton", "cpu", json.dumps(cases)]
    printed = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"}, text=True)
    version, *lines = map(json.loads, printed.splitlines())
    results = {name: result for line in lines for name, result in line["cases"].items()}
    assert version["version"].startswith("3.")
    assert {name: list(result) for name, result in results.items()} == {"f16": ["us"], "fp8_block": ["us"]}, results


def test_a_peer_with_a_wrong_result_gets_no_time(tmp_path):
    (tmp_path / "aiter.py").write_text(AITER)
    gemm = {"op": "gemm", "tokens": 5, "n": 64, "k": 256}
    moe = {"op": "moe", "format": "bf16", "tokens": 5, "experts": 4, "top_k": 2, "hidden": 128, "intermediate": 64}
    cases = {"gemm": gemm | {"format": "bf16"}, "unscaled": gemm | {"format": "fp8_block"}, "moe": moe}
    command = [sys.executable, SCRIPT, "aiter", "cpu", json.dumps(cases)]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, text=True)
    results = {name: it for line in printed.splitlines()[1:] for name, it in json.loads(line)["cases"].items()}
    assert results["gemm"]["us"] > 0 and results["moe"]["us"] > 0
    assert results["unscaled"]["failed"].startswith("its result is wrong")
