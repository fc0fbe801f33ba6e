"""Times vLLM's offline engine on the loads of `tilewright bench-serve`, from a config.json alone.

    python3 vllm_serve.py MODEL_FOLDER [--out results.jsonl] [--label TEXT]

vLLM keeps its defaults (torch.compile, CUDA graphs, its own engine process), less prefix caching.
Every figure is the median of three runs after a warm-up, and the runs are kept beside it.
"""

import time

# The cold start includes the imports.
STARTED = time.perf_counter()

import argparse
import json
import os
import random
import statistics
from collections.abc import Callable
from typing import Any

import torch
import vllm
from random_weights import spread_weights
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

PROMPT, OUTPUT, LONG_PROMPT, STREAMS, RUNS = 1024, 256, 8192, 64, 3

# This is done at import, so that the engine's process has it too.
DummyModelLoader.load_weights = lambda _loader, model, _config: spread_weights(model)


class RoutingProbe:
    """Runs in the worker. Counts the distinct experts of 64 tokens in each layer of a prefill."""

    def watch_routing(self, top_k: int) -> None:
        from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

        self.experts_seen: list[int] = []
        inner = MoERunner._apply_quant_method

        def watched(runner: Any, *args: Any, **named: Any) -> Any:
            self.experts_seen.append(named["router_logits"][-STREAMS:].topk(top_k).indices.unique().numel())
            return inner(runner, *args, **named)

        MoERunner._apply_quant_method = watched

    def routing(self) -> list[int]:
        return self.experts_seen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--out", default="results.jsonl")
    parser.add_argument("--label", default="default")
    args = parser.parse_args()
    with open(os.path.join(args.model, "config.json")) as file:
        config = json.load(file)

    def report(case: str, **fields: Any) -> None:
        row = {"engine": f"vllm {vllm.__version__}", "label": args.label}
        row |= {"model": os.path.basename(args.model.rstrip("/")), "case": case, **fields}
        print(json.dumps(row), flush=True)
        with open(args.out, "a") as file:
            print(json.dumps(row), file=file)

    llm = vllm.LLM(
        args.model,
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=9216,
        disable_log_stats=False,  # This gives each request its time stamps, and the server has it so too.
        worker_extension_cls="vllm_serve.RoutingProbe",
    )
    report("start", seconds=time.perf_counter() - STARTED, device=torch.cuda.get_device_name())
    rng = random.Random(0)

    def generate(
        streams: int, prompt: int, output: int, temperature: float = 0.0, top_p: float = 1.0
    ) -> tuple[float, Any]:
        tokens = range(config["vocab_size"])
        prompts = [{"prompt_token_ids": rng.choices(tokens, k=prompt)} for _ in range(streams)]
        sampling = vllm.SamplingParams(
            temperature=temperature, top_p=top_p, max_tokens=output, ignore_eos=True, detokenize=False
        )
        start = time.perf_counter()
        answers = llm.generate(prompts, sampling, use_tqdm=False)
        seconds = time.perf_counter() - start
        assert all(len(answer.outputs[0].token_ids) == output for answer in answers)
        return seconds, answers

    def decode(streams: int, **sampling: float) -> dict[str, float]:
        first, _ = generate(streams, PROMPT, 1, **sampling)
        whole, answers = generate(streams, PROMPT, OUTPUT, **sampling)
        spans = [answer.metrics.last_token_ts - answer.metrics.first_token_ts for answer in answers]
        return {
            "subtracted_tokens_per_second": (OUTPUT - 1) / (whole - first),
            # These two are defined as bench-serve defines them.
            "stream_tokens_per_second": (OUTPUT - 1) / statistics.median(spans),
            "output_tokens_per_second": streams * OUTPUT / whole,
            "one_token_run_seconds": first,
            "distinct_last_tokens": len({answer.outputs[0].token_ids[-1] for answer in answers}),
        }

    def measure(case: str, run: Callable[[], dict[str, float]]) -> None:
        run()
        runs = [run() for _ in range(RUNS)]
        report(case, **{key: statistics.median(r[key] for r in runs) for key in runs[0]}, runs=runs)

    measure("greedy-1", lambda: decode(1))
    measure("sampled-1", lambda: decode(1, temperature=0.7, top_p=0.9))
    measure("prefill-8192", lambda: {"first_token_seconds": generate(1, LONG_PROMPT, 1)[0]})
    measure("greedy-64", lambda: decode(STREAMS))

    # This comes last, since the probe slows the engine.
    if top_k := config.get("num_experts_per_tok"):
        llm.collective_rpc("watch_routing", args=(top_k,))
        generate(1, PROMPT, 1)
        seen = llm.collective_rpc("routing")[0]
        report("routing", mean_experts_of_64_tokens=statistics.mean(seen), fewest=min(seen))


if __name__ == "__main__":
    main()
