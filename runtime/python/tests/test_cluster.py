"""Tuning on a Ray cluster of this machine's CPU."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import AXPY, python

import tilewright
from tilewright._cluster import resources

ray = pytest.importorskip("ray")


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    """A cluster on loopback only. Without the file written here, Ray would query the clouds' metadata services."""
    home = tmp_path_factory.mktemp("ray")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
        ray.init("local", num_cpus=1, num_gpus=0, include_dashboard=False, object_store_memory=80 << 20)
        yield
        ray.shutdown()


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def shard_process(word):
    """The command of this test's own cluster that has `word` among its arguments, if one is running."""
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            pid = ancestor = int(folder.name)
            if word.encode() in (folder / "cmdline").read_bytes():
                while ancestor not in (0, os.getpid()):
                    ancestor = parent(ancestor)
                if ancestor:
                    return pid
        except OSError:
            continue
    return None


def test_a_lost_workers_shard_is_tried_again(tables, tmp_path):
    (tmp_path / "axpy.tile").write_text(AXPY)
    job = {"op": tmp_path / "axpy.tile", "n": 8, "alpha": 2, "tokens": [1, 4, 16], "ray": True, "shards": 2}
    with ThreadPoolExecutor(1) as pool:
        tuning = pool.submit(tilewright.tune, **job)
        while not (command := shard_process("--shard=2/2")):
            assert not tuning.done(), tuning.result()
            time.sleep(0.005)
        os.kill(parent(command), signal.SIGKILL)
        result = tuning.result()
    assert sorted((row["tokens"], row["status"]) for row in result["rows"]) == [(n, "tuned") for n in (1, 4, 16)]
    assert Path(result["table"]).is_relative_to(tables) and Path(result["table"]).read_text().count("[[row]]") == 3
    assert [row["status"] for row in tilewright.tune(**job)["rows"]] == ["kept"] * 3
    assert Path(result["table"]).read_text().count(f'"{job["op"]}"') == 3


def test_a_models_rows_are_shared_out_and_merged(tables, tmp_path):
    config = {"model_type": "granitemoe", "vocab_size": 8, "hidden_size": 16, "intermediate_size": 16}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_local_experts": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    result = tilewright.tune(model=tmp_path, tokens=[1], ray=True, shards=2)
    assert ["nvfp4" in str(row["shape"]) for row in result["rows"] if row["op"] == "moe"] == [True]
    words = ["tune", "--model", tmp_path, "--tokens=1", "--device=cpu", "--tables", tables, "--json"]
    alone = json.loads(python("-m", "tilewright", *words))["rows"]
    assert len(alone) == len(result["rows"]) > 2 and {row["status"] for row in alone} == {"kept"}


def test_bad_input_is_not_tried_again(tables):
    with pytest.raises(ValueError, match=r"^`gemm` has no setting `q`"):
        tilewright.tune("gemm", n=64, k=64, q=1, ray=True)
    with pytest.raises(ValueError, match="has no GPU"):
        tilewright.tune("gemm", n=64, k=64, device="cuda", ray=True)


def test_a_shard_holds_one_gpu_or_a_whole_cpu():
    nodes = [{"CPU": 4.0}, {"CPU": 64.0, "GPU": 8.0}, {"CPU": 64.0, "GPU": 4.0}]
    assert resources(nodes, None) == ({"num_gpus": 1, "num_cpus": 0}, 12)
    assert resources(nodes, "cpu") == ({"num_cpus": 64}, 2)
