"""Chooses SGLang's configs among all that it ships for similar layers. It takes minutes on a GPU.

It writes a file that can take the place of baselines/sglang-best.json.
"""

import argparse
import json
import multiprocessing
import re
from collections.abc import Sequence
from pathlib import Path

import torch
import triton

from baselines.packages import unpacked
from baselines.sglang_moe import Config, Step, best_configs, stages
from cases import MOE, TOKENS
from harness.timer import Timer
from inputs.experts import Layer, named_layer


def candidates(name: str, m: int) -> list[Config]:
    """Every config that SGLang ships for a similar layer on Hopper at this token count, with and without TMA."""
    format, e, n, _, _ = MOE[name]
    found = {}
    for path in sorted(unpacked("sglang").glob("configs/*/*.json")):
        file_e, file_n = map(int, re.findall(r"^E=(\d+),N=(\d+)", path.name)[0])
        same_format = "[128, 128]" in path.name if format == "fp8" else "dtype" not in path.name
        if same_format and 0.6 < file_e / e < 1.6 and 0.7 < file_n / n < 1.4:
            table = json.loads(path.read_text())
            config = table[min(table, key=lambda key: abs(int(key) - m))]
            for tma in (False, True):
                variant = {**config, "USE_TMA": tma}
                found[json.dumps(variant, sort_keys=True)] = variant
    return list(found.values())


def precompile(name: str, m: int, config: Config) -> None:
    """Fills Triton's cache from another process."""
    layer = Layer(name, filled=False)
    steps, _ = stages(layer, layer.routings(m)[0], config, config)
    try:
        steps[0]()
        steps[2]()
        torch.cuda.synchronize()
    except triton.OutOfResources:
        pass


def step_us(steps: Sequence[Step]) -> float:
    return Timer(lambda step: step(), steps).us(3, rest=0)


def retune(name: str, m: int) -> list[Config]:
    """Gives the best pair of up and down configs, each chosen on its own."""
    layer = named_layer(name)
    routings = layer.routings(m)
    best: dict[tuple[int, int], tuple[float, Config]] = {}
    for config in candidates(name, m):
        pipelines = [stages(layer, routing, config, config)[0] for routing in routings]
        for step in (0, 2):
            try:
                timed = (step_us([steps[step] for steps in pipelines]), config)
            except triton.OutOfResources:
                continue
            key = (config["BLOCK_SIZE_M"], step)
            best[key] = min(best.get(key, timed), timed, key=lambda pair: pair[0])
    blocks = [block for block, step in best if step == 0 and (block, 2) in best]
    block = min(blocks, key=lambda block: best[block, 0][0] + best[block, 2][0])
    return [best[block, 0][1], best[block, 2][1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="choose again for the `moe/` cases whose name matches")
    parser.add_argument("--out", type=Path, default="sglang-best.json")
    args = parser.parse_args()
    wanted = [(name, m) for name in MOE for m in TOKENS if re.search(args.only, f"moe/{name}/{m}")]
    if not wanted:
        parser.error("--only matches no case")
    with multiprocessing.get_context("spawn").Pool(min(14, multiprocessing.cpu_count())) as pool:
        pool.starmap(precompile, [(name, m, config) for name, m in wanted for config in candidates(name, m)], 1)
    configs = best_configs()
    for name, m in wanted:
        configs[f"{name}/{m}"] = retune(name, m)
        print(f"{name}/{m}", configs[f"{name}/{m}"], flush=True)
        lines = [f" {json.dumps(key)}: {json.dumps(pair)}" for key, pair in configs.items()]
        args.out.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
