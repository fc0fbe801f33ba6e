"""What a call asks of NVIDIA's driver, which a mock can show where there is no GPU."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import DEVICE, python

HERE = Path(__file__).parent


@pytest.mark.skipif(DEVICE != "cpu", reason="test_gpu.py has the real driver")
@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs ptxas")
def test_streams_contexts_counters_and_tensor_maps(tmp_path):
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", HERE / "mock_driver.c"], check=True)
    (tmp_path / "libcuda.so").symlink_to("libcuda.so.1")
    python(HERE / "mock_gpu.py", cwd=tmp_path, env={**os.environ, "LD_LIBRARY_PATH": str(tmp_path)})
