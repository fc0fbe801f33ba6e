"""Times one other library on the cases of `tilewright qualify`: peers.py PEER DEVICE CASES.

CASES is a JSON object of each case's settings. Each line printed is a JSON object with one case's `us`, or why it
`failed`. A case that the library has no kernel for gets no line.
"""

import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

Settings = dict[str, Any]
Call = Callable[[], torch.Tensor]

BLOCK = 128
# As `bench` does, calls take turns on copies of the weights, so that no cache holds them.
COLD_BYTES, MOST_COPIES, REPLAYS = 1 << 30, 64, 15
# The relative error in the norm. A MoE in FP8 quantises its activations twice, and the reference does not.
TOLERANCE = {False: 0.02, True: 0.1}


@dataclass
class Matrix:
    """Numbers, or FP8 codes with a scale for each `rows` by 128 of them."""

    data: torch.Tensor
    scale: torch.Tensor | None = None
    rows: int = BLOCK

    def exact(self, *index: int) -> torch.Tensor:
        data = self.data[index].float()
        if self.scale is None:
            return data
        scales = self.scale[index].repeat_interleave(self.rows, 0).repeat_interleave(BLOCK, 1)
        return data * scales[: data.shape[0], : data.shape[1]]


@dataclass
class Problem:
    """A GEMM has one weight. A MoE has two, and each token's weights and experts."""

    inputs: Matrix
    weights: list[Matrix]
    routing: tuple[torch.Tensor, torch.Tensor] | None = None

    def expected(self) -> torch.Tensor:
        x = self.inputs.exact()
        if self.routing is None:
            return x @ self.weights[0].exact().T
        (shares, ids), out = self.routing, torch.zeros_like(x)
        for expert in ids.unique().tolist():
            tokens, picks = (ids == expert).nonzero(as_tuple=True)
            gate, up = (x[tokens] @ self.weights[0].exact(expert).T).chunk(2, -1)
            result = (torch.nn.functional.silu(gate) * up) @ self.weights[1].exact(expert).T
            out[tokens] += shares[tokens, picks, None] * result
        return out


def drawn(shape: list[int], form: str, rows: int = BLOCK) -> Matrix:
    gain = 1 if rows == 1 else shape[-1] ** -0.5
    numbers = torch.randn(shape, dtype=torch.float16 if form == "f16" else torch.bfloat16)
    if form != "fp8_block":
        return Matrix(numbers.mul_(gain))
    is_fnuz = torch.version.hip and "gfx942" in torch.cuda.get_device_properties(0).gcnArchName
    scale = (torch.rand([*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // BLOCK)]) + 0.5) * gain
    return Matrix(numbers.to(torch.float8_e4m3fnuz if is_fnuz else torch.float8_e4m3fn), scale, rows)


def problem_of(case: Settings) -> Problem:
    form, tokens = case["format"], case["tokens"]
    if case["op"] == "gemm":
        return Problem(drawn([tokens, case["k"]], form, 1), [drawn([case["n"], case["k"]], form)])
    experts, hidden, inner = case["experts"], case["hidden"], case["intermediate"]
    shares, ids = torch.rand(tokens, experts).topk(case["top_k"])
    weights = [drawn([experts, 2 * inner, hidden], form), drawn([experts, hidden, inner], form)]
    return Problem(drawn([tokens, hidden], "bf16", 1), weights, (shares / case["top_k"], ids.int()))


def aiter_calls(problem: Problem) -> list[Call]:
    """AITER picks its own kernel. Its MoE takes weights that it has reordered beforehand."""
    import aiter
    from aiter.fused_moe import fused_moe
    from aiter.ops.shuffle import shuffle_weight
    from aiter.tuned_gemm import tgemm

    x, w = problem.inputs, problem.weights[0]
    if problem.routing is None and w.scale is None:
        return [lambda: tgemm.mm(x.data, w.data)]
    if problem.routing is None:
        return [lambda: aiter.gemm_a8w8_blockscale(x.data, w.data, x.scale, w.scale)]
    tensors = [x.data, *(shuffle_weight(it.data) for it in problem.weights), *problem.routing]
    kind = aiter.QuantType.No if w.scale is None else aiter.QuantType.per_1x128
    return [lambda: fused_moe(*tensors, quant_type=kind, w1_scale=w.scale, w2_scale=problem.weights[1].scale)]


def triton_calls(problem: Problem) -> list[Call]:
    from triton_gemm import calls

    x, w = problem.inputs, problem.weights[0]
    return calls(x.data, w.data, x.scale, w.scale)


PEERS = {"triton": (triton_calls, ["gemm"]), "aiter": (aiter_calls, ["gemm", "moe"])}


def microseconds(calls: list[Call], is_gpu: bool) -> float:
    def replay() -> None:
        for call in calls:
            call()

    run, times = replay, []
    if is_gpu:
        replay()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replay()
        run = graph.replay
    for _ in range(REPLAYS if is_gpu else 1):
        if is_gpu:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            run()
            end.record()
            end.synchronize()
            times.append(1e3 * start.elapsed_time(end))
        else:
            began = time.perf_counter()
            run()
            times.append(1e6 * (time.perf_counter() - began))
    return float(statistics.median(times) / len(calls))


def measure(candidates: Callable[[Problem], list[Call]], case: Settings, is_gpu: bool) -> Settings:
    """The time of the fastest candidate that is right."""
    problem = problem_of(case)
    expected, copies = problem.expected(), [candidates(problem)]
    for _ in range(min(COLD_BYTES // sum(it.data.nbytes for it in problem.weights), MOST_COPIES) if is_gpu else 0):
        weights = [replace(it, data=it.data.clone()) for it in problem.weights]
        copies.append(candidates(replace(problem, weights=weights)))
    times, why = [], ""
    for calls in zip(*copies, strict=True):
        try:
            error = float((calls[0]().float() - expected).norm() / expected.norm())
            if not error <= TOLERANCE[case["op"] == "moe" and case["format"] == "fp8_block"]:
                raise ArithmeticError(f"its result is wrong, with a relative error of {error:.2g}")
            times.append(microseconds(list(calls), is_gpu))
        except Exception as fault:
            why = str(fault)
    return {"us": round(min(times), 2)} if times else {"failed": why}


def main() -> None:
    peer, device, cases = sys.argv[1:]
    candidates, ops = PEERS[peer]
    print(json.dumps({"version": getattr(importlib.import_module(peer), "__version__", "unknown")}), flush=True)
    torch.set_default_device(device)
    for name, case in json.loads(cases).items():
        if case["op"] in ops and case.get("format") in ("bf16", "f16", "fp8_block"):
            try:
                result = measure(candidates, case, device != "cpu")
            except Exception as fault:
                result = {"failed": str(fault)}
            print(json.dumps({"cases": {name: result}}), flush=True)


if __name__ == "__main__":
    main()
