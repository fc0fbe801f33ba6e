"""A script that calls `gemm` on the mock driver, with CPU tensors that say they are on its second GPU."""

import ctypes
import json
from pathlib import Path

import pytest
import torch

import tilewright

driver, stream, allocated = ctypes.CDLL("libcuda.so.1"), 0, []


def variable(name):
    return ctypes.c_uint64.in_dll(driver, name)


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda, device = True, torch.device("cuda", 1)


def empty(shape, dtype=torch.bfloat16, device=OnGpu.device, real=torch.empty):
    assert device == OnGpu.device
    tensor = real(shape, dtype=dtype).as_subclass(OnGpu)
    allocated.append(tensor.data_ptr())
    return tensor


torch.empty, torch._C._cuda_getCurrentRawStream = empty, lambda index: {1: stream}[index]
torch._C._cuda_getDevice = lambda: 0

tilewright._native.main([], ["compile", "gemm", "--target=sm_90a", "--set", "m=4096", "n=28672", "k=4096", "-o", "."])
plan = json.loads(Path("gemm.plan.json").read_text())
params = plan["launches"][0]["gpu"]["params"]
variable("parameter_count").value = len(params)


def launch(a, w, on, capture=0):
    """Checks one call's launch, and returns the address of its tile counter."""
    global stream
    stream, variable("capture").value, before = on, capture, variable("launches").value
    driver.cuCtxSetCurrent(ctypes.c_uint64(100))
    tensors = {"a": a, "w": w, "out": tilewright.gemm(a, w)}
    state = [variable(name).value for name in ("launches", "launch_stream", "launch_context")]
    assert state == [before + 1, on, 101], state
    context, mode = ctypes.c_uint64(), ctypes.c_int()
    driver.cuCtxGetCurrent(ctypes.byref(context))
    driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    assert (context.value, mode.value) == (100, 0)
    values = (ctypes.c_uint64 * len(params)).in_dll(driver, "parameters")
    maps = {
        plan["tensors"][it["map"]["tensor"]]["name"]: at for it, at in zip(params, values, strict=True) if "map" in it
    }
    assert maps["a"] % 16 == 0 and (maps["a"] == a.data_ptr() or a.data_ptr() % 16)
    assert (maps["w"], maps["out"]) == (w.data_ptr(), tensors["out"].data_ptr())
    return values[params.index("queue")]


a, other, w = empty((4096, 4096)), empty((4096, 4096)), empty((28672, 4096))
waits, counters = variable("waits").value, []
# The first call opens the device and loads its kernel during a capture.
for on, capture in [(11, 1), (11, 2), (12, 2), (11, 0), (12, 0), (0, 0)]:
    counters.append(launch(a, w, on, capture))
    assert (variable("filled").value, variable("filled_on").value) == (counters[-1], on)
    assert launch(other, w, on, capture) == counters[-1]
assert len(set(counters)) == len(counters)
launch(empty((4096 * 4096 + 1,))[1:].view(4096, 4096).as_subclass(OnGpu), w, 11)
assert variable("waits").value == waits

# A row-strided input keeps its tensor map.
columns = empty((4096, 3 * 4096))[:, 4096:8192].as_subclass(OnGpu)
launch(columns, w, 11)

# Launches that are moved to new addresses still refuse an output that overlaps an input.
square, variable("parameter_count").value = empty((4096, 4096)), 0
tilewright.gemm(a, square, out=other)
with pytest.raises(ValueError, match="overlap"):
    tilewright.gemm(a, square, out=a)

# A captured graph gets its workspace from PyTorch, which frees it with the graph. Outside a capture it is the stream's.
schedule = {"BM": 128, "BN": 128, "BK": 64, "warps": 8, "cluster": 2, "split": 2}
flags = ["--set", "m=4096", "n=4096", "k=4096", "--schedule", ",".join(f"{k}={v}" for k, v in schedule.items())]
tilewright._native.main([], ["compile", "gemm", "--target=sm_90a", *flags, "-o", "."])
params = json.loads(Path("gemm.plan.json").read_text())["launches"][0]["gpu"]["params"]
variable("parameter_count").value = len(params)
for capture in (3, 0):
    variable("capture").value = capture
    allocated.clear()
    tilewright.gemm(a, square, out=other, schedule=schedule)
    (place,) = (place for place, param in enumerate(params) if "workspace" in param)
    workspace = (ctypes.c_uint64 * len(params)).in_dll(driver, "parameters")[place]
    assert workspace and (workspace in allocated) == bool(capture)
