"""Runs vLLM or SGLang with and without Tilewright's plug-in. The exit status is 1 unless the plug-in passes.

`logits` compares both runs of a small random MoE with the same model in float32. `speed` times one stream and a long
prompt on a config with random weights, and the plug-in must be faster at both.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
# Rounding changes a few tokens' choice of experts in any 16-bit run, so the largest error says nothing.
QUANTILES, MOST_ERROR_RATIO = (0.5, 0.8), 1.5
# Rounding to bf16 gives about a fifth of this. It keeps two runs that are both wrong from passing.
MOST_ERROR = 0.05


def run(options: argparse.Namespace, model: Path, is_on: bool) -> Any:
    stem = options.out / f"{options.engine}-{options.case}-{'with' if is_on else 'without'}"
    result, log = stem.with_suffix(".json"), stem.with_suffix(".log")
    command = [sys.executable, str(HERE / "engine_run.py"), options.engine, options.case, str(model), str(result)]
    command += [f"--lengths={options.lengths}", f"--arguments={options.arguments}"]
    paths = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    variables = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": paths, "TILEWRIGHT_MOE": str(int(is_on))}
    result.unlink(missing_ok=True)
    with log.open("w") as file:
        subprocess.run(command, env=os.environ | variables, stdout=file, stderr=subprocess.STDOUT)
    text = log.read_text()
    if not result.exists():
        sys.exit(f"{text[-4000:]}\nThe engine failed. Its whole log is {log}.")
    if ("Tilewright runs the MoE layers" in text) != is_on or "Tilewright leaves" in text:
        said = [line for line in text.splitlines() if "Tilewright" in line]
        sys.exit("\n".join([*said, f"The plug-in should have run {'every' if is_on else 'no'} layer. See {log}."]))
    return json.loads(result.read_text())


def logits(options: argparse.Namespace) -> list[dict[str, Any]]:
    import small_moe

    small_moe.write(model := options.out / "small-moe")
    theirs, ours = (small_moe.errors(model, run(options, model, is_on)) for is_on in (False, True))
    rows = []
    for phase in theirs:
        for quantile in QUANTILES:
            before, after = (float(errors[phase].quantile(quantile)) for errors in (theirs, ours))
            row = {"figure": f"{phase}_error_at_quantile_{quantile}", "without": before, "with": after}
            rows.append(row | {"passed": after <= min(MOST_ERROR_RATIO * before, MOST_ERROR)})
    return rows


def speed(options: argparse.Namespace) -> list[dict[str, Any]]:
    theirs, ours = (run(options, options.model, is_on) for is_on in (False, True))
    return [{"figure": it, "without": theirs[it], "with": ours[it], "passed": ours[it] < theirs[it]} for it in theirs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument("case", choices=["logits", "speed"])
    parser.add_argument("--out", type=Path, required=True, help="the folder for the logs and the results")
    parser.add_argument("--model", type=Path, default=HERE / "models/qwen3-30b-a3b", help="the config that speed times")
    parser.add_argument(
        "--lengths",
        default="[1024, 256, 8192]",
        help="the tokens of the stream's prompt, its output, and the long prompt",
    )
    parser.add_argument("--arguments", default="{}", help="more arguments for the engine, as a JSON object")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    rows = logits(options) if options.case == "logits" else speed(options)
    for row in rows:
        print(json.dumps({"engine": options.engine} | row))
    sys.exit(not all(row["passed"] for row in rows))


if __name__ == "__main__":
    main()
