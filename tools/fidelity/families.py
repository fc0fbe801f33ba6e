"""Compares our logits with transformers' on a small model of each family, and in each quantised layout.

The truth is transformers in float32 on the weights that a checkpoint stands for. The yardstick is the error of
transformers itself in bfloat16, with its activations quantised where the layout asks for that. Needs no network.
"""

import argparse
import json
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import tiny
import torch
from layouts import LAYOUTS, Layout
from runner import Run, arguments, forced_logits, generate, step_errors, verdict
from safetensors.torch import save_file

# It passes the sliding windows, the original context of the scaled rotary embeddings, the blocks that an indexer
# picks, a scan's chunks of 64, and a step's chunk. The recorded prompts are its start.
PROMPT = [(index * index + 7 * index + index // 131) % 131 for index in range(170)]
CHUNK = 96
SHORT, LONG = 41, 75
# A rounding that changes an expert choice affects the rest of its run, so take the median of several runs.
RUNS = 7
STEPS = 8
# Where activations are quantised, that is nearly all of the error, and is as large for us as for the yardstick.
QUANTISED_MARGIN = 1.25


def all_logits(model: Any, runs: list[Run]) -> torch.Tensor:
    return torch.cat([forced_logits(model, run) for run in runs])


def rounded_logits(folder: Path, runs: list[Run], layout: Layout | None) -> torch.Tensor:
    model, linear = tiny.load(folder, torch.bfloat16), torch.nn.functional.linear
    pattern = next(iter(layout.weights)).replace(r"\.weight$", r"(\.weight)?$") if layout else ""
    chosen = {it.untyped_storage().data_ptr() for name, it in model.named_parameters() if re.search(pattern, name)}

    def product(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if layout and layout.inputs and w.untyped_storage().data_ptr() in chosen:
            x = layout.inputs(x).to(x.dtype)
        return linear(x, w, bias)

    with patch("torch.nn.functional.linear", product):
        return all_logits(model, runs)


def publish(family: str, layout: Layout | None, saved: dict[str, torch.Tensor], plain: Path, folder: Path) -> None:
    """Writes our checkpoint into `folder`, and replaces the weights in `plain` by those that it stands for."""
    stored: dict[str, torch.Tensor] = {}
    tensors, rules = tiny.chunks(family, saved), layout.weights if layout else {}
    for name, tensor in tensors.items():
        rule: Callable[..., Any] | None = next((it for key, it in rules.items() if re.search(key, name)), None)
        # Give the blocks different magnitudes, so that using the wrong scale is detected.
        uneven = (
            tensor
            * torch.linspace(0.5, 1.5, tensor.numel()).view_as(tensor)
            * torch.linspace(0.4, 1.6, tensor.shape[-1])
        )
        parts, tensors[name] = rule(uneven) if rule else ({"": tensor}, tensor)
        for suffix, part in parts.items():
            own = name.removesuffix(".weight") if suffix.startswith(".") else name
            stored[own + suffix] = (part if name in saved else part.flatten(0, 1)).contiguous()
    meant = {name: it.float().contiguous() for name, it in tiny.unchunked(tensors, saved).items()}
    save_file(meant, plain / "model.safetensors")
    folder.mkdir()
    save_file(stored, folder / "model.safetensors")
    config = tiny.published_config(family, plain) | ({"quantization_config": layout.config} if layout else {})
    (folder / "config.json").write_text(json.dumps(config))


def check(options: argparse.Namespace, label: str, family: str, layout: Layout | None) -> tuple[str, bool]:
    with tempfile.TemporaryDirectory() as name:
        plain, ours = Path(name), Path(name) / "published"
        publish(family, layout, tiny.save(family, plain, torch.bfloat16), plain, ours)
        runs = []
        for seed in range(RUNS):
            ids = ",".join(map(str, shifted(seed)))
            flags = ["--prompt-ids", ids, "--max-tokens", str(STEPS), "--temperature", "3", "--seed", str(seed)]
            flags += ["--chunk", str(CHUNK), "--tp", str(options.tp)]
            runs.append(generate(options, str(ours), options.device, flags))
        truth = all_logits(tiny.load(plain, torch.float32), runs)
        logits = torch.cat([run.logits for run in runs]), rounded_logits(plain, runs, layout)
        error, yardstick = (step_errors(it, truth).median() for it in logits)
    limit = yardstick * (QUANTISED_MARGIN if layout and layout.inputs else 1)
    return f"{label}: off by {error:.4f}, and transformers in bfloat16 by {yardstick:.4f}", bool(error <= limit)


def shifted(number: int, length: int = len(PROMPT)) -> list[int]:
    return [(token + 17 * number) % 131 for token in PROMPT[:length]]


def routing_margin(model: Any, prompt: list[int]) -> float:
    """How near any choice of experts or of blocks comes to a tie, which a rounding could break either way."""
    margins, topk = [1.0], torch.topk

    def watched(scores: torch.Tensor, k: int, **options: Any) -> Any:
        if k < scores.shape[-1]:
            ranked = scores.sort(descending=True).values
            margins.append(float((ranked[..., k - 1] - ranked[..., k]).nan_to_num(1.0).min()))
        return topk(scores, k, **options)

    with patch("torch.topk", watched), patch("torch.Tensor.topk", watched):
        model(torch.tensor([prompt]))
    return min(margins)


def record(path: Path) -> None:
    """Writes what `make test` compares with: each family's config, its tensors, and its answers in float32."""
    lines = []
    for family, options in tiny.FAMILIES.items():
        # The tests make MiMo-V2.5's chunks themselves.
        if family == "mimo_v2":
            continue
        length = LONG if {"index_block_size", "linear_num_key_heads", "ssm_state_size"} & set(options) else SHORT
        with tempfile.TemporaryDirectory() as name, torch.inference_mode():
            tensors = tiny.save(family, Path(name), torch.float16)
            model = tiny.load(Path(name), torch.float32)
            prompt = max((shifted(number, length) for number in range(131)), key=partial(routing_margin, model))
            logprobs = model(torch.tensor([prompt])).logits[0].log_softmax(1)
            entry = {
                "config": tiny.published_config(family, Path(name)),
                "tensors": {name: list(tensor.shape) for name, tensor in tensors.items()},
                "prompt": prompt,
                "next": [round(float(row[token]), 4) for row, token in zip(logprobs, prompt[1:], strict=False)],
                "last": [round(value, 4) for value in logprobs[-1].tolist()],
            }
        lines.append(json.dumps(entry, separators=(",", ":")) + "\n")
    path.write_text("".join(lines))


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases whose name matches")
    parser.add_argument("--record", type=Path, metavar="FILE", help="write the fixture of the engine's tests instead")
    options = parser.parse_args()
    if options.record:
        record(options.record)
        return
    cases: list[tuple[str, str, Layout | None]] = [(family, family, None) for family in tiny.FAMILIES]
    cases += [(f"{label} ({layout.family})", layout.family, layout) for label, layout in LAYOUTS.items()]
    verdict(dict(check(options, *case) for case in cases if re.search(options.only, case[0])))


if __name__ == "__main__":
    main()
