"""Runs `tilewright generate` and transformers on the same tokens, for the fidelity checks."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

# Starts a command and prints its peak resident memory. Linux counts in that peak the memory of the process that
# forked it, so the command is started from this small interpreter and not from the one that holds torch.
MEASURE = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
sys.exit(status)
"""


@dataclass
class Run:
    """One run of `tilewright generate`."""

    report: dict[str, Any]
    logits: torch.Tensor
    peak_bytes: int
    # What a draft network proposed: `anchors`, `ids`, `logits` and `confidence`.
    draft: dict[str, torch.Tensor]


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    default = Path(__file__).parents[2] / "target/release/tilewright"
    parser.add_argument("--binary", type=Path, default=default, help="default: target/release/tilewright")
    parser.add_argument("--tables", help="passed on to tilewright")
    return parser


def generate(options: argparse.Namespace, model: str, device: str, flags: list[str]) -> Run:
    if not os.access(options.binary, os.X_OK):
        sys.exit(f"{options.binary} is not a program: run `make build`, or pass --binary")
    with tempfile.TemporaryDirectory() as folder:
        logits = f"{folder}/logits.safetensors"
        command = [str(options.binary.resolve()), "generate", "--model", model, "--device", device, *flags]
        # The checks judge the likeliest token, whatever penalties the model publishes.
        command += ["--repetition-penalty", "1"]
        command += ["--json", "--logits", logits, *(["--tables", options.tables] if options.tables else [])]
        done = subprocess.run([sys.executable, "-c", MEASURE, *command], capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(f"tilewright failed:\n{done.stderr}")
        report, peak = done.stdout.rstrip().rsplit("\n", 1)
        saved = {name: tensor.clone() for name, tensor in load_file(logits).items()}
        own = saved.pop("logits")
        return Run(json.loads(report), own, int(peak), {name.removeprefix("draft_"): it for name, it in saved.items()})


def forced_logits(model: Any, run: Run) -> torch.Tensor:
    """The model's logits at each step of a run, teacher-forced so that a near-tie affects no other step."""
    prompt, generated = run.report["prompt_ids"], run.report["token_ids"]
    ids = torch.tensor([prompt + generated[:-1]], device=model.device)
    with torch.inference_mode():
        return model(ids, use_cache=False, logits_to_keep=len(generated)).logits[0].float().cpu()


def step_errors(logits: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """For each step, the RMS error as a share of the spread of the true logits."""
    return (logits - truth).square().mean(1).sqrt() / truth.std(1)


def verdict(checks: dict[str, bool]) -> None:
    for name, passed in checks.items():
        print("PASS" if passed else "FAIL", name)
    sys.exit(0 if all(checks.values()) else 1)
