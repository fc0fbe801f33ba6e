"""Chooses SGLang's configs among all that it ships for similar layers. sglang-best.json holds the result."""

import json
import multiprocessing
import re
import statistics
import time

import torch
import triton
from cases import MOE
from method import Timer, randn
from moe import Config, Moe
from packages import HERE


def candidates(name: str, m: int) -> list[Config]:
    """Every config that SGLang ships for a similar layer on Hopper at this token count, with and without TMA."""
    format, e, n, _, _ = MOE[name]
    found = {}
    for path in sorted(HERE.glob("configs/*/*.json")):
        file_e, file_n = map(int, re.findall(r"^E=(\d+),N=(\d+)", path.name)[0])
        same_format = "[128, 128]" in path.name if format == "fp8" else "dtype" not in path.name
        if same_format and 0.6 < file_e / e < 1.6 and 0.7 < file_n / n < 1.4:
            table = json.loads(path.read_text())
            config = table[min(table, key=lambda key: abs(int(key) - m))]
            for tma in (False, True):
                variant = {**config, "USE_TMA": tma}
                found[json.dumps(variant, sort_keys=True)] = variant
    return list(found.values())


def precompile(job: tuple[str, int, Config]) -> float | None:
    """Fills Triton's cache from a worker process; returns the seconds that the first launch took."""
    name, m, config = job
    moe = Moe(name, filled=False)
    steps, _ = moe.stages(randn(m, moe.k), moe.route(m), config, config)
    try:
        start = time.time()
        steps[0]()
        seconds = time.time() - start
        steps[2]()
        torch.cuda.synchronize()
        return seconds
    except triton.OutOfResources:
        return None


def retune(moe: Moe, name: str, m: int) -> list[Config]:
    """The best pair of up and down configs, each chosen on its own."""
    x, routings = moe.inputs(m)
    best: dict[tuple[int, int], tuple[float, Config]] = {}
    for config in candidates(name, m):
        pipelines = [moe.stages(x, routing, config, config)[0] for routing in routings]
        for step in (0, 2):
            try:
                timed = (Timer([steps[step] for steps in pipelines]).us(3, rest=0), config)
            except triton.OutOfResources:
                continue
            key = (config["BLOCK_SIZE_M"], step)
            best[key] = min(best.get(key, timed), timed, key=lambda pair: pair[0])
    blocks = [block for block, step in best if step == 0 and (block, 2) in best]
    block = min(blocks, key=lambda block: best[block, 0][0] + best[block, 2][0])
    return [best[block, 0][1], best[block, 2][1]]


def precompile_all(wanted: list[tuple[str, int]]) -> float | None:
    """Compiles every candidate of these layers and token counts; returns the median seconds that one took."""
    jobs = [(name, m, config) for name, m in wanted for config in candidates(name, m)]
    with multiprocessing.get_context("spawn").Pool(14) as pool:
        seconds = [s for s in pool.map(precompile, jobs, 1) if s and s > 0.1]
    return round(statistics.median(seconds), 2) if seconds else None
