"""Compares `tilewright generate` with transformers in float32, on a real model on the CPU: tokens, speed, memory."""

import statistics
import time
from pathlib import Path
from typing import Any

import torch
from runner import arguments, forced_logits, generate, verdict
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file

RECORDS = " ".join(f"Locker {number} holds {number * 37 % 101} coins." for number in range(1, 56))

# Each prompt, and whether it skips the chat template. The last is longer than one chunk of prefill.
PROMPTS = [
    ("Explain how a mixture-of-experts layer works.", False),
    ("Write a Python function that merges two sorted lists.", False),
    ("用中文介绍一下长城。🏯", False),
    ("The three laws of thermodynamics are", True),
    (f"{RECORDS} Describe these records, and say what locker 12 holds.", False),
]

# bf16 has 8 bits, so at the size of a winning logit, 16 to 32, its values are this far apart.
NEAR_TIE = 0.125
SPEED_UP = 3.0
SPARE_BYTES = 0.5e9


class Clock:
    """A streamer for transformers that notes when each token arrives. The first call brings the prompt."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def reference(model: Any, prompt: list[int], count: int) -> tuple[list[int], float]:
    """The greedy tokens, and the tokens a second after the first."""
    clock, ids = Clock(), torch.tensor([prompt])
    out = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, streamer=clock
    )
    times = clock.times[1:]
    return out[0, len(prompt) :].tolist(), (len(times) - 1) / (times[-1] - times[0])


def use_fastest_experts(model: Any) -> None:
    """transformers has several ways to run experts, and its default need not decode fastest here."""
    speeds = {}
    # Not batched_mm, which copies an expert's weights for each token: slow on a CPU, and too large for a long prompt.
    for way in ("eager", "grouped_mm"):
        model.set_experts_implementation(way)
        # Twice, since a first call is slower than the rest.
        speeds[way] = max(reference(model, [1], 6)[1] for _ in range(2))
    model.set_experts_implementation(max(speeds, key=speeds.__getitem__))
    print("transformers' tokens/s:", ", ".join(f"{way} {speed:.1f}" for way, speed in speeds.items()))


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--dtype", help="passed on to tilewright")
    options = parser.parse_args()
    if options.max_tokens < 2:
        parser.error("--max-tokens must be 2 or more, for there to be a decode step")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    size = sum(
        file.stat().st_size for file in Path(cached_file(options.model, "config.json")).parent.glob("*.safetensors")
    )
    if hasattr(model.config, "num_experts_per_tok"):
        use_fastest_experts(model)

    same_prompts, same_text, gaps, ratios, peaks = [], [], [], [], []
    for text, raw in PROMPTS:
        flags = ["--prompt", text, "--max-tokens", str(options.max_tokens), *(["--raw"] if raw else [])]
        flags += ["--dtype", options.dtype] if options.dtype else []
        run = generate(options, options.model, "cpu", flags)
        ours, speed = run.report["token_ids"], run.report["timings"]["decode_tokens_per_second"]
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
        )
        prompt = tokenizer(text if raw else chat, add_special_tokens=raw)["input_ids"]
        theirs, their_speed = reference(model, prompt, options.max_tokens)
        logits = forced_logits(model, run)
        behind = (logits.max(1).values - logits[torch.arange(len(ours)), ours]).tolist()

        same_prompts.append(prompt == run.report["prompt_ids"])
        decoded = tokenizer.decode(ours, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        same_text.append(decoded == run.report["text"])
        gaps += behind
        ratios.append(speed / their_speed)
        peaks.append(run.peak_bytes)
        shared = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), len(ours))
        error = (run.logits - logits).square().mean().sqrt()
        print(f"{text[:48]!r}, {len(prompt)} tokens")
        print(f"  the first {shared} of {len(ours)} tokens are transformers' own; logits are off by {error:.3f} (RMS)")
        for step, gap in enumerate(behind):
            if gap > 0:
                print(f"  step {step}: transformers puts our token {gap:.4f} behind its best")
        print(
            f"  {speed:.1f} tokens/s against {their_speed:.1f}; peak memory {run.peak_bytes / 1e9:.2f} GB", flush=True
        )

    ratio, threads = statistics.median(ratios), torch.get_num_threads()
    verdict(
        {
            "the prompts' ids are transformers'": all(same_prompts),
            "the streamed text is what transformers decodes": all(same_text),
            f"{gaps.count(0)} of {len(gaps)} tokens are transformers' best, and the rest within {max(gaps):.4f} of it "
            f"(a near-tie is {NEAR_TIE})": max(gaps) <= NEAR_TIE,
            f"decoding is {ratio:.2f} times as fast as transformers on {threads} threads "
            f"(the median; at least {SPEED_UP})": ratio >= SPEED_UP,
            f"peak memory is {max(peaks) / 1e9:.2f} GB (at most {(size + SPARE_BYTES) / 1e9:.2f})": max(peaks)
            <= size + SPARE_BYTES,
        }
    )


if __name__ == "__main__":
    main()
