"""Streams, graphs, several devices and the host's time, on a real GPU."""

import functools
import time

import pytest
import torch
from support import Layer, assert_close, needs_gpu, python, randn

import tilewright

pytestmark = needs_gpu
# Long enough for the host to queue all that follows it.
BUSY_CYCLES = 100_000_000


def test_a_call_is_ordered_on_the_current_stream_and_does_not_wait():
    layer, stream = Layer(), torch.cuda.Stream()
    inputs, x = layer.inputs(7), randn(7, 256)
    with torch.cuda.stream(stream):
        stream.wait_stream(torch.cuda.default_stream())
        tilewright.fused_experts(**inputs, **layer.weights).clone()
        torch.cuda._sleep(BUSY_CYCLES)
        inputs["x"].copy_(x)
        out = tilewright.fused_experts(**inputs, **layer.weights).clone()
        assert not stream.query()
    stream.synchronize()
    assert_close(out, layer.reference(**inputs))


@pytest.mark.parametrize("tokens", [1, 300])
def test_calls_of_one_shape_each_use_their_own_tensors(tokens):
    layers = [Layer(), Layer()]
    calls = [(layer, layer.inputs(tokens)) for layer in layers * 2]
    for _ in range(20):
        outputs = [tilewright.fused_experts(**inputs, **layer.weights) for layer, inputs in calls]
    for out, (layer, inputs) in zip(outputs, calls, strict=True):
        assert_close(out, layer.reference(**inputs))


@pytest.mark.parametrize("m, n, k, splits", [(4096, 28672, 4096, False), (256, 512, 16384, True)])
def test_streams_and_graphs_that_run_together_share_no_state(m, n, k, splits):
    """On an H100 the first shape uses the dynamic tile scheduler, which has a counter. The other uses the workspace."""
    has_clusters = torch.version.cuda and torch.cuda.get_device_capability() == (9, 0)
    schedule = {"split": 4} | ({"cluster": 2} if has_clusters else {})
    gemm = functools.partial(tilewright.gemm, schedule=schedule) if splits else tilewright.gemm
    w, inputs = randn(k, n).T.contiguous(), [randn(m, k) for _ in range(4)]
    expected = [gemm(a, w) for a in inputs]
    assert_close(expected[0][:64], inputs[0][:64].double() @ w.double().T)
    outs, graphs = [torch.empty_like(out) for out in expected], [torch.cuda.CUDAGraph() for _ in range(2)]
    for graph, a, out in zip(graphs, inputs, outs, strict=False):
        with torch.cuda.graph(graph):
            gemm(a, w, out=out)
    calls = [graph.replay for graph in graphs] + [lambda i=i: gemm(inputs[i], w, out=outs[i]) for i in (2, 3)]
    streams = [torch.cuda.Stream() for _ in calls]
    for _ in range(5):
        for out in outs:
            out.fill_(torch.nan)
        torch.cuda.synchronize()
        for stream, call in zip(streams, calls, strict=True):
            with torch.cuda.stream(stream):
                call()
        torch.cuda.synchronize()
        assert all(map(torch.equal, outs, expected))


@pytest.mark.parametrize("format, tokens", [("bf16", 1), ("bf16", 300), ("fp8_block", 7), ("mxfp4", 7)])
def test_a_graph_replays_for_new_tokens_and_routings(format, tokens):
    layer, graph = Layer(format), torch.cuda.CUDAGraph()
    inputs = layer.inputs(tokens)
    inputs["topk_ids"] = inputs["topk_ids"].long()
    tilewright.fused_experts(**inputs, **layer.weights)
    with torch.cuda.graph(graph):
        out = tilewright.fused_experts(**inputs, **layer.weights)
    # The graph must outlive every cache, and own its scratch memory.
    tilewright.configure()
    torch.cuda.empty_cache()
    for _ in range(3):
        for name, tensor in layer.inputs(tokens).items():
            inputs[name].copy_(tensor)
        litter = [torch.full((1 << size,), -1, dtype=torch.int8, device="cuda") for size in range(9, 22)]
        graph.replay()
        assert torch.equal(out, tilewright.fused_experts(**inputs, **layer.weights))
        assert_close(out, layer.reference(**inputs), 1e-1 if format == "fp8_block" else 1e-2)
        assert all((tensor == -1).all() for tensor in litter)


@pytest.mark.parametrize("format, tokens", [("bf16", 1), ("fp8_block", 300)])
def test_a_call_that_is_repeated_sees_new_contents_and_can_still_be_captured(format, tokens):
    """After some repeats its launches become a graph of their own."""
    layer, stream, graph = Layer(format), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    versions = [layer.inputs(tokens) for _ in range(3)]
    expected = [tilewright.fused_experts(**inputs, **layer.weights) for inputs in versions]
    inputs, same = layer.inputs(tokens), torch.zeros(80, dtype=torch.bool, device="cuda")
    for on in (torch.cuda.default_stream(), stream):
        torch.cuda.synchronize()
        with torch.cuda.stream(on):
            same.fill_(False)
            torch.cuda._sleep(BUSY_CYCLES)
            for turn in range(len(same)):
                for name, tensor in versions[turn % 3].items():
                    inputs[name].copy_(tensor)
                same[turn] = (tilewright.fused_experts(**inputs, **layer.weights) == expected[turn % 3]).all()
            # This drops the graph, which may still be running.
            tilewright.configure()
            assert same.all()
    with torch.cuda.graph(graph):
        for _ in range(40):
            out = tilewright.fused_experts(**inputs, **layer.weights)
    for name, tensor in versions[0].items():
        inputs[name].copy_(tensor)
    graph.replay()
    assert torch.equal(out, expected[0])


FIRST_CALL = """
import os, sys, torch, tilewright
os.environ["TILEWRIGHT_PTXAS"] = sys.argv[1]
tilewright.configure(cache=sys.argv[2])
a, w = torch.ones(2, 512, 512, dtype=torch.bfloat16, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = tilewright.gemm(a, w)
a *= 2
graph.replay()
assert (out == 1024).all()
"""


@pytest.mark.parametrize("ptxas", ["", "none"])
def test_the_first_call_of_all_may_be_captured(ptxas, tmp_path):
    python("-c", FIRST_CALL, ptxas, tmp_path)


def test_scratch_memory_is_pytorchs_and_is_given_back():
    layer = Layer()
    inputs = layer.inputs(300)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    out = tilewright.fused_experts(**inputs, **layer.weights)
    assert torch.cuda.max_memory_allocated() > before + 2 * out.nbytes
    assert torch.cuda.memory_allocated() <= before + out.nbytes


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_call_runs_where_its_tensors_are():
    a, w = randn(7, 256).to(1), randn(200, 256).to(1)
    assert_close(tilewright.gemm(a, w), a.double() @ w.double().T)
    assert torch.cuda.current_device() == 0


@pytest.mark.skipif(tilewright._native.IS_DEBUG, reason="needs the optimised extension of `make test-wheel`")
@pytest.mark.parametrize("case", ["gemm", "bf16/1", "fp8_block/1", "bf16/16", "fp8_block/16"])
def test_host_time(case):
    """The GPU is kept busy, and its queue short of full, so that only the host is timed."""
    if case == "gemm":
        function, arguments = tilewright.gemm, {"a": randn(7, 256), "w": randn(200, 256)}
    else:
        layer = Layer(case.split("/")[0])
        function, arguments = tilewright.fused_experts, layer.inputs(int(case.split("/")[1])) | layer.weights
    times = []
    for _ in range(11):
        torch.cuda.synchronize()
        torch.cuda._sleep(BUSY_CYCLES // 10)
        start = time.perf_counter()
        for _ in range(100):
            function(**arguments)
        times.append((time.perf_counter() - start) * 1e4)
    print(f"\n{case}: {sorted(times)[5]:.1f} us of the host's time a call")
    assert sorted(times)[5] < 15
