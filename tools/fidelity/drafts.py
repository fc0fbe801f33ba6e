"""Compares each pass of a draft network with the oracle, on small random checkpoints or on the pair that is given.

A broken draft leaves the text right and only lowers acceptance, so its own logits are compared. Needs no network.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import tiny
import torch
from oracle import MINIMAX, Oracle, Pass, flattened, is_minimax, minimax_name
from runner import Run, arguments, generate, step_errors, verdict
from safetensors.torch import save_file

PROMPT = [(index * index + 7 * index) % 131 for index in range(21)]
# Eight roundings of the type that the model runs in, as a share of the logits' spread.
TOLERANCES = {"f16": 8 * 2.0**-11, "bf16": 8 * 2.0**-8}

COMMON = tiny.COMMON | {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}, "num_target_layers": 2}
DEEPSPEC = {"architectures": ["Qwen3DSparkModel"], "block_size": 3, "mask_token_id": 130}
HEADS = {"markov_rank": 16, "markov_head_type": "vanilla", "enable_confidence_head": True}

# The model's family, and the draft's config.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "DSpark": ("qwen3", DEEPSPEC | HEADS | {"target_layer_ids": [-1, 0], "confidence_head_with_markov": True}),
    "DFlash as DeepSpec saves it": ("granitemoe", DEEPSPEC | {"target_layer_ids": [0, 1], "markov_rank": 0}),
    "DFlash as its authors do": (
        "qwen3",
        {
            "architectures": ["DFlashDraftModel"],
            "block_size": 4,
            "dflash_config": {"target_layer_ids": [0, 1], "mask_token_id": 7},
        },
    ),
    "DSpark as MiniMax saves it": (
        "minimax_m3_vl",
        {
            "architectures": [MINIMAX],
            "text_config": COMMON | {"num_target_layers": 3, "rotary_dim": 32, "sliding_window": 12},
            "num_target_layers": 3,
            "dspark_block_size": 3,
            "dspark_noise_token_id": 130,
            "dspark_markov_rank": 16,
            "dspark_ffn_hidden_size": 128,
            "dspark_target_layer_ids": [0, 2],
            "dflash_config": {"num_hidden_layers": 2, "layer_types": ["sliding_attention"] * 2},
            "enable_confidence_head": True,
            "confidence_head_with_markov": True,
        },
    ),
}


def shapes(saved: dict[str, Any]) -> dict[str, list[int]]:
    found = usual_shapes(flattened(saved))
    return {minimax_name(name): shape for name, shape in found.items()} if is_minimax(saved) else found


def usual_shapes(config: dict[str, Any]) -> dict[str, list[int]]:
    vocabulary, hidden, inner, width = (
        config[name] for name in ("vocab_size", "hidden_size", "intermediate_size", "head_dim")
    )
    queries, keys = config["num_attention_heads"] * width, config["num_key_value_heads"] * width
    layer = {
        "input_layernorm": [hidden],
        "self_attn.q_proj": [queries, hidden],
        "self_attn.k_proj": [keys, hidden],
        "self_attn.v_proj": [keys, hidden],
        "self_attn.q_norm": [width],
        "self_attn.k_norm": [width],
        "self_attn.o_proj": [hidden, queries],
        "post_attention_layernorm": [hidden],
        "mlp.gate_proj": [inner, hidden],
        "mlp.up_proj": [inner, hidden],
        "mlp.down_proj": [hidden, inner],
    }
    found = {f"layers.{i}.{name}": shape for i in range(config["num_hidden_layers"]) for name, shape in layer.items()}
    found |= {"fc": [hidden, 2 * hidden], "hidden_norm": [hidden], "norm": [hidden]}
    if "dflash_config" not in config:
        found |= {"embed_tokens": [vocabulary, hidden], "lm_head": [vocabulary, hidden]}
    if not (rank := config.get("markov_rank")):
        return {f"{name}.weight": shape for name, shape in found.items()}
    found |= {f"markov_head.markov_{side}": [vocabulary, rank] for side in ("w1", "w2")}
    found["confidence_head.proj"] = [1, hidden + rank]
    return {f"{name}.weight": shape for name, shape in found.items()} | {"confidence_head.proj.bias": [1]}


def save(case: str, folder: Path) -> None:
    """Saves a model, with its draft in the folder `draft`."""
    family, config = CASES[case][0], COMMON | CASES[case][1]
    tiny.save(family, folder, torch.float16)
    (folder / "draft").mkdir()
    (folder / "draft/config.json").write_text(json.dumps(config))
    tensors = {name: tiny.weight(name, shape, family).half() for name, shape in shapes(config).items()}
    save_file(tensors, folder / "draft/model.safetensors")


def expected(oracle: Oracle, run: Run, shift: int) -> list[Pass]:
    """The oracle's result for each of a run's passes, teacher-forced so that a near-tie affects no other pass."""
    tokens, anchors = run.report["prompt_ids"] + run.report["token_ids"], run.draft["anchors"]
    return [
        oracle.propose(tokens[: anchor + 1], run.draft["ids"][anchors == anchor].tolist(), shift)
        for anchor in anchors.unique().tolist()
    ]


def check(options: argparse.Namespace, label: str, model: Path, draft: Path) -> dict[str, bool]:
    oracle, tolerance = Oracle(draft, tiny.load(model, torch.float32)), TOLERANCES[options.dtype]
    depth = oracle.config["block_size"] - oracle.offset
    flags = ["--prompt-ids", ",".join(map(str, PROMPT)), "--max-tokens", "40", "--dtype", options.dtype]
    flags += ["--draft", str(draft), "--draft-depth", str(depth), "--tp", str(options.tp)]
    # At so high a temperature even a random draft is often accepted, and later passes read the rows that verified it.
    runs = [generate(options, str(model), options.device, [*flags, "--temperature", t, "--seed", "1"]) for t in "04"]
    ours = {name: torch.cat([run.draft[name] for run in runs]) for name in runs[0].draft}
    right, shifted = ([it for run in runs for it in expected(oracle, run, shift)] for shift in (0, 1))
    errors, shifted_errors = (
        step_errors(ours["logits"], torch.cat([it.logits for it in passes])) for passes in (right, shifted)
    )
    greedy, accepted = runs[0].draft, sum(run.report["draft"]["accepted"] for run in runs)
    checks = {
        f"{len(right)} passes are off by at most {errors.max():.4f}, within {tolerance:.4f}": errors.max() < tolerance,
        f"shifted by a row, every row would fail, by {shifted_errors.min():.4f} or more": shifted_errors.min()
        > tolerance,
        "each greedy proposal is the best of its logits": greedy["ids"].tolist() == greedy["logits"].argmax(1).tolist(),
        f"some passes followed accepted proposals ({accepted})": accepted > 0,
    }
    if right[0].confidence is not None:
        error = (ours["confidence"] - torch.cat([it.confidence for it in right])).abs().max()
        checks[f"its confidence is off by at most {error:.4f}"] = error < tolerance
    return {f"{label}: {name}": bool(passed) for name, passed in checks.items()}


def record(path: Path) -> None:
    """Writes what `make test` compares with: each draft's config and tensors, and the oracle's first greedy pass."""
    lines = []
    for case, (family, config) in CASES.items():
        with tempfile.TemporaryDirectory() as name, torch.inference_mode():
            save(case, Path(name))
            model = tiny.load(Path(name), torch.float32)
            anchor = int(model(torch.tensor([PROMPT])).logits[0, -1].argmax())
            first = Oracle(Path(name) / "draft", model).propose([*PROMPT, anchor])
        entry = {
            "family": family,
            "config": COMMON | config,
            "tensors": shapes(COMMON | config),
            "prompt": PROMPT,
            "logits": first.logits.round(decimals=4).tolist(),
            "confidence": None if first.confidence is None else first.confidence.round(decimals=4).tolist(),
        }
        lines.append(json.dumps(entry, separators=(",", ":")) + "\n")
    path.write_text("".join(lines))


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=TOLERANCES, default="f16")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pair", type=Path, nargs=2, metavar=("MODEL", "DRAFT"), help="two unquantised checkpoints")
    parser.add_argument("--record", type=Path, metavar="FILE", help="write the fixture of the engine's tests instead")
    options = parser.parse_args()
    if options.record:
        record(options.record)
        return
    checks = check(options, str(options.pair[1]), *options.pair) if options.pair else {}
    for case in [] if options.pair else CASES:
        with tempfile.TemporaryDirectory() as name:
            save(case, Path(name))
            checks |= check(options, case, Path(name), Path(name) / "draft")
    verdict(checks)


if __name__ == "__main__":
    main()
