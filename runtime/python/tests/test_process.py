"""Sharing a process: with threads, forks and Triton's LLVM. And the command."""

import importlib.util
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import AXPY, Layer, assert_close, python, randn

import tilewright


def test_threads_share_kernels_but_no_scratch_memory():
    layer = Layer()

    def work(tokens):
        inputs = layer.inputs(tokens)
        for _ in range(20):
            assert_close(tilewright.fused_experts(**inputs, **layer.weights), layer.reference(**inputs))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [7, 7, 8, 8, 5, 6]))


def test_python_goes_on_while_a_kernel_compiles():
    a, w = randn(33, 136), randn(72, 136)
    with ThreadPoolExecutor(1) as pool:
        times = [time.monotonic()]
        compiled = pool.submit(tilewright.gemm, a, w)
        while not compiled.done():
            time.sleep(0.001)
            times.append(time.monotonic())
    assert_close(compiled.result(), a.double() @ w.double().T)
    assert len(times) > 10


def double_on_the_cpu(columns):
    x = torch.ones(64, columns)
    return tilewright.kernel(AXPY)(x, 2).tolist() == [[2] * columns] * 64


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_compiles_and_runs():
    assert double_on_the_cpu(3)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map_async(double_on_the_cpu, [3, 5]).get(60) == [True, True]


def test_the_extension_exports_no_llvm():
    def symbols(which):
        command = ["nm", "--dynamic", "--format=just-symbols", which, tilewright._native.__file__]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()

    assert symbols("--defined-only") == ["PyInit__native"]
    # The one import is a weak symbol that no LLVM defines: the initialiser of a thread-local variable that needs none.
    imports = {name for name in symbols("--undefined-only") if "llvm" in name.lower() or "mlir" in name.lower()}
    assert imports <= {"_ZTHN4llvm8parallel11threadIndexE"}


TRITON = """
import os, sys
import torch
# Each library's symbols are offered to the other, which is the worst that a process can do.
sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)
for name in sys.argv[1:]:
    __import__(name)
import tilewright, triton, triton.language as tl
from triton.backends.compiler import GPUTarget

@triton.jit
def copy(source, to, N: tl.constexpr):
    tl.store(to + tl.arange(0, N), tl.load(source + tl.arange(0, N)))

turns = [(64, ("cuda", 90, 32), "ptx", "sm_90"), (128, ("hip", "gfx942", 64), "amdgcn", "gfx942")]
for n, target, stage, word in turns:
    source = triton.compiler.ASTSource(copy, {"source": "*fp32", "to": "*fp32", "N": "constexpr"}, {"N": n})
    assert word in triton.compile(source, target=GPUTarget(*target)).asm[stage]
    ones = torch.ones(2, n, dtype=torch.bfloat16)
    assert tilewright.gemm(ones, ones).tolist() == [[n, n], [n, n]]
    ours = f"compile gemm --set m=16 n=64 k={n} --emit binary --target {word.replace('90', '90a')} -o out"
    assert tilewright._native.main([], ours.split()) == 0
"""


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
@pytest.mark.parametrize("order", [("triton", "tilewright"), ("tilewright", "triton")])
def test_triton_and_tilewright_take_turns_to_compile_for_gpus(order, tmp_path):
    (tmp_path / "both.py").write_text(TRITON)
    python(
        "both.py",
        *order,
        cwd=tmp_path,
        env={**os.environ, "XDG_CACHE_HOME": str(tmp_path), "TRITON_ALWAYS_COMPILE": "1"},
    )


def test_the_command_gives_its_exit_status_and_json(tmp_path):
    command = [sys.executable, "-m", "tilewright", "run", "gemm", "--input", b"\xff", "--output", "out", "--json"]
    done = subprocess.run(command, capture_output=True, cwd=tmp_path, check=False)
    assert done.returncode == 2 and "cannot read" in json.loads(done.stdout)["error"]
    assert python("-m", "tilewright", "--version").split() == ["tilewright", tilewright.__version__]
    assert "bench-serve" in python("-m", "tilewright", "completions", "bash")


def test_ctrl_c_ends_the_command(tmp_path):
    words = f"-m tilewright tune gemm --set n=64 k=64 --device cpu --tables {tmp_path}".split()
    with subprocess.Popen([sys.executable, *words], stderr=subprocess.PIPE, preexec_fn=heed_ctrl_c) as process:
        assert b"tokens" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == -signal.SIGINT


def heed_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)
