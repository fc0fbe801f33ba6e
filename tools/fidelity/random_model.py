"""Compares our logits with transformers' on a checkpoint of Granite's shape with random weights. Needs no network.

The truth is transformers in float32, and the yardstick is the error of transformers itself in bfloat16.
"""

import tempfile
import time
from typing import Any

import torch
from runner import Run, arguments, forced_logits, generate, step_errors, verdict
from transformers import AutoModelForCausalLM, GraniteMoeConfig

# granite-3.1-1b-a400m, with no token that ends a text.
GRANITE = {
    "vocab_size": 49155,
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 131072,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1500000.0},
    "rms_norm_eps": 1e-6,
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.015625,
    "residual_multiplier": 0.22,
    "logits_scaling": 6.0,
    "tie_word_embeddings": True,
    "eos_token_id": None,
}

# A weight's standard deviation is its gain, 1 unless listed, over the root of its row's length. With transformers' own
# small weights attention is uniform and the layers add next to nothing. With larger ones than these the model is
# chaotic, and rounding errors grow until they would hide a fault.
GAINS = {"q_proj": 4.0, "k_proj": 4.0, "router": 2.0}
FINAL_NORM = 16.0

# One prompt within a page of the cache, one of several pages, and one past a chunk of prefill.
PROMPT_LENGTHS = [5, 90, 600]


def build(layers: int, device: str) -> Any:
    torch.manual_seed(0)
    with torch.device(device):
        config = GraniteMoeConfig(num_hidden_layers=layers, **GRANITE)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.data.uniform_(0.5, 1.5)
        else:
            gain = next((gain for part, gain in GAINS.items() if part in name), 1.0)
            weight.data.normal_(0, gain / weight.shape[-1] ** 0.5)
    # With weights of one sign, a tied head would always predict the token that it was given.
    model.model.norm.weight.data[::2] *= -1
    model.model.norm.weight.data *= FINAL_NORM
    return model.eval()


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--max-tokens", type=int, default=24)
    options = parser.parse_args()
    start = time.perf_counter()

    model = build(options.layers, options.device)
    runs: list[Run] = []
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, max_shard_size="1GB")
        for length in PROMPT_LENGTHS:
            ids = ",".join(map(str, torch.randint(model.config.vocab_size, (length,)).tolist()))
            flags = ["--prompt-ids", ids, "--max-tokens", str(options.max_tokens)]
            runs.append(generate(options, folder, options.device, flags))

    def all_logits() -> torch.Tensor:
        return torch.cat([forced_logits(model, run) for run in runs])

    rounded = all_logits()
    model.float()
    truth = all_logits()
    # The check must be able to fail: silence the attention of one layer, and then its experts.
    faults = []
    layer = model.model.layers[options.layers // 2]
    for part in (layer.self_attn.o_proj, layer.block_sparse_moe):
        hook = part.register_forward_hook(lambda _module, _inputs, output: output * 0)
        faults.append(float(step_errors(all_logits(), truth).mean()))
        hook.remove()

    logits = torch.cat([run.logits for run in runs])
    ours, theirs = step_errors(logits, truth), step_errors(rounded, truth)
    tokens = [token for run in runs for token in run.report["token_ids"]]
    print("prompt   prefill: ours  bfloat16   decode: ours  bfloat16   tokens/s")
    for run, a, b in zip(runs, ours.split(options.max_tokens), theirs.split(options.max_tokens), strict=True):
        length, speed = len(run.report["prompt_ids"]), run.report["timings"]["decode_tokens_per_second"]
        print(f"{length:6} {a[0]:15.4f} {b[0]:9.4f} {a[1:].mean():14.4f} {b[1:].mean():9.4f} {speed:10.1f}")
    best = truth.argmax(1)
    print(
        f"the best token is float32's in {(logits.argmax(1) == best).sum()} of {len(best)} steps "
        f"(bfloat16: {(rounded.argmax(1) == best).sum()}); {len(set(tokens))} distinct tokens; "
        f"logits spread by {truth.std(1).mean():.2f}; {time.perf_counter() - start:.0f} s"
    )
    verdict(
        {
            f"mean error {ours.mean():.4f}, within bfloat16's {theirs.mean():.4f}": bool(ours.mean() <= theirs.mean()),
            # Single steps vary widely: a rounding that changes an expert choice costs more than other roundings.
            f"worst step {ours.max():.4f}, within twice bfloat16's {theirs.max():.4f}": bool(
                ours.max() <= 2 * theirs.max()
            ),
            "each token is the best of our logits": tokens == logits.argmax(1).tolist(),
            f"one layer without its attention ({faults[0]:.4f}) or its experts ({faults[1]:.4f}) would fail": bool(
                min(faults) > theirs.mean()
            ),
        }
    )


if __name__ == "__main__":
    main()
