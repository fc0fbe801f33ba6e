"""Measures how much slower the cost model's schedules are than tuned ones, on seeded random shapes.

The model is not fitted to these shapes; if it ever is, use another seed. A short budget tries few candidates and so
flatters the model: each line says how many it took. The exit status is 1 if a shape could not be tuned.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

FORMATS = ["bf16", "fp8_block", "bf16", "fp8_block", "mxfp4"]
# Making and copying more weights than this would take much of a shape's budget.
MOST_WEIGHTS = 400e6


def shape(number: int, draw: random.Random) -> tuple[str, dict[str, Any]]:
    """GEMMs and MoE layers take turns, and so do the formats. Sizes are uniform in their logarithm."""

    def size(least: int, most: int, step: int = 1) -> int:
        return round(least * float((most / least) ** draw.random()) / step) * step

    common = {"format": FORMATS[number % len(FORMATS)], "tokens": size(1, 8192)}
    if number % 2 == 0:
        return "gemm", {**common, "n": size(1024, 16384, 128), "k": size(1024, 16384, 128)}
    while True:
        experts, hidden, inner = size(8, 256, 8), size(1024, 7168, 128), size(256, 4096, 128)
        if 3 * experts * hidden * inner <= MOST_WEIGHTS:
            top_k = draw.choice([k for k in (2, 4, 6, 8) if 4 * k <= experts])
            return "moe", {**common, "experts": experts, "hidden": hidden, "intermediate": inner, "top_k": top_k}


def tune(command: list[str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as tables:
        done = subprocess.run([*command, "--tables", tables, "--json"], capture_output=True, text=True, check=False)
    rows = json.loads(done.stdout or "{}").get("rows")
    return dict(rows[0]) if rows else {"status": "failed", "reason": done.stderr.strip()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tilewright", default="target/release/tilewright", help="the binary to run")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shapes", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--budget", type=float, default=8.0, help="seconds for each shape, start-up included")
    parser.add_argument("--out", default="model_error.json", help="gets every candidate's predicted and measured time")
    args = parser.parse_args()
    draw, rows, ratios = random.Random(args.seed), [], []
    for number in range(args.shapes):
        op, settings = shape(number, draw)
        pairs = [f"{key}={value}" for key, value in settings.items()]
        row = tune([args.tilewright, "tune", op, f"--device={args.device}", f"--budget={args.budget}", "--set", *pairs])
        if row["status"] != "tuned":
            found = f"FAILED: {row.get('reason', 'the budget ran out')}"
        elif (tried := sum("us" in candidate for candidate in row["candidates"])) < 2:
            found = "FAILED: no schedule but the model's was timed"
        else:
            ratios.append(row["default_us"] / row["us"])
            found = f"{ratios[-1]:.3f} ({row['default_us']:.1f} over {row['us']:.1f} us, {tried} tried)"
        print(f"{op} {' '.join(pairs)}: {found}", flush=True)
        rows.append(row)
        Path(args.out).write_text(json.dumps({"seed": args.seed, "rows": rows}, indent=1))
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"default over tuned on {len(ratios)} shapes: geometric mean {mean:.3f}, worst {max(ratios):.3f}")
    sys.exit(int(len(ratios) < args.shapes))


if __name__ == "__main__":
    main()
