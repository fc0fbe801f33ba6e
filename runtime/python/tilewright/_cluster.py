"""Tuning over a Ray cluster. Files travel with the tasks, so the nodes need share no file system."""

import json
import math
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any, TypeAlias

from . import _command

# The contents of files, by their paths within a folder.
Files: TypeAlias = dict[str, bytes]

RETRIES = 3


def tune(
    subject: str,
    is_model: bool,
    words: list[str],
    tables: Path,
    device: str | None,
    shards: int | None,
    budget: float | None,
) -> dict[str, Any]:
    """Merges each shard's rows as soon as they arrive, so that a stopped job can resume from there."""
    try:
        import ray
    except ImportError as error:
        raise ImportError("`ray=True` needs Ray: pip install 'tilewright[ray]'") from error
    start = time.monotonic()
    if not ray.is_initialized():
        ray.init(address="auto")
    needs, devices = resources([node["Resources"] for node in ray.nodes() if node["Alive"]], device)
    home = Path(subject).absolute().parent
    subject, files = pack(subject, is_model)
    files |= read_tables(tables)
    words = [*words, *([] if device or "num_gpus" in needs else ["--device=cpu"])]
    words += [f"--model={subject}"] if is_model else ["--", subject]
    task = ray.remote(max_retries=RETRIES, retry_exceptions=[_command.KilledError], **needs)(tune_shard)
    count, shipped = shards or devices, ray.put(files)
    # With more shards than devices, the shards run in waves, which split the budget.
    words = [*([] if budget is None else [f"--budget={budget / math.ceil(count / devices)}"]), *words]
    waiting = {task.remote([f"--shard={i}/{count}", *words], shipped, home): i for i in range(1, count + 1)}
    rows, errors, written = [], [], set()
    try:
        while waiting:
            [done], _ = ray.wait(list(waiting))
            shard = waiting.pop(done)
            try:
                result, table = ray.get(done)
            except ValueError as error:
                raise ValueError(str(getattr(error, "cause", error))) from None
            except ray.exceptions.RayError as error:
                errors.append(f"shard {shard}/{count}: {error}")
                continue
            rows += result["rows"]
            errors += result["errors"]
            written |= merge(table, tables)
    finally:
        for reference in waiting:
            ray.cancel(reference, force=True)
    if len(written) > 1:
        message = f"the cluster's devices or toolchains differ, so each table has only some rows: {sorted(written)}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    seconds = time.monotonic() - start
    return {"table": min(written, default=None), "rows": rows, "devices": devices, "seconds": seconds, "errors": errors}


def resources(nodes: list[dict[str, float]], device: str | None) -> tuple[dict[str, int], int]:
    """The Ray resources of one shard, and how many shards run at once. A CPU is timed on all its cores."""
    gpus, cores = (sum(int(node.get("GPU", 0)) for node in nodes), [int(node.get("CPU", 0)) for node in nodes])
    if gpus and device != "cpu":
        return {"num_gpus": 1, "num_cpus": 0}, gpus
    if device not in (None, "cpu") or not any(cores):
        raise ValueError(f"the Ray cluster has no {'CPU' if device in (None, 'cpu') else 'GPU'}")
    return {"num_cpus": max(cores)}, cores.count(max(cores))


def pack(subject: str, is_model: bool) -> tuple[str, Files]:
    """The op's or model's name on a worker, and the local files that must be sent with it."""
    path = Path(subject)
    if is_model and path.is_dir():
        files = [path / "config.json", *path.glob("hf_quant_config.json")]
        return "./model", {f"model/{file.name}": file.read_bytes() for file in files}
    return (f"./{path.name}", {path.name: path.read_bytes()}) if path.is_file() else (subject, {})


def read_tables(folder: Path) -> Files:
    return {f"tables/{path.relative_to(folder)}": path.read_bytes() for path in folder.glob("*/*/*.toml")}


def unpack(files: Files, folder: str) -> Path:
    for name, contents in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(contents)
    return Path(folder)


def tune_shard(words: list[str], files: Files, home: Path) -> tuple[dict[str, Any], Files]:
    """Runs on a worker, and gives the command's JSON and the table that it wrote.

    Rows for a user's file refer to its copy in `home`, where `tables audit` will find it.
    """
    with tempfile.TemporaryDirectory() as folder:
        result = _command.run(["tune", "--tables=tables", *words], folder=unpack(files, folder))
        here, there = (json.dumps(f"{it}/", ensure_ascii=False)[:-1].encode() for it in (Path(folder).resolve(), home))
        return result, {it: Path(folder, it).read_bytes().replace(here, there) for it in [result["table"]] if it}


def merge(files: Files, tables: Path) -> set[str]:
    """Merges a shard's tables, and returns the paths of the tables that the rows went to."""
    if not files:
        return set()
    with tempfile.TemporaryDirectory() as folder:
        result = _command.run(["tables", "merge", f"--tables={tables}", str(unpack(files, folder) / "tables")])
    return {table["path"] for table in result["tables"]}
