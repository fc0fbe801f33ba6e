"""One run of vLLM or SGLang for plugin_check.py, which sets the environment. The engines keep their defaults."""

import argparse
import json
import random
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from random_weights import spread_weights

# A position's best tokens, each with its log-probability.
Best = list[tuple[int, float]]
BEST, RUNS = 20, 3
# The prompts' lengths meet several buckets of tokens, and their number is not a size that the engines capture.
CHECKED_PROMPTS, CHECKED_OUTPUT = (5, 37, 300), 24


class Vllm:
    def __init__(self, model: Path, is_dummy: bool, length: int, more: dict[str, Any]) -> None:
        import vllm

        if is_dummy:
            # The worker imports this module, which replaces the dummy weights.
            more = more | {"load_format": "dummy", "worker_extension_cls": "vllm_serve.Worker"}
        self.sampling = vllm.SamplingParams
        self.engine = vllm.LLM(
            str(model), skip_tokenizer_init=True, enable_prefix_caching=False, max_model_len=length, **more
        )

    def generate(self, prompts: list[list[int]], count: int, best: int | None = None) -> Any:
        sampling = self.sampling(
            temperature=0, max_tokens=count, ignore_eos=True, detokenize=False, logprobs=best, prompt_logprobs=best
        )
        return self.engine.generate([{"prompt_token_ids": it} for it in prompts], sampling, use_tqdm=False)

    def scored(self, prompts: list[list[int]], count: int) -> list[tuple[list[int], list[Best]]]:
        """Gives each prompt's continuation, and the prediction of every token but the first."""
        results = []
        for answer in self.generate(prompts, count, BEST):
            positions = [*answer.prompt_logprobs[1:], *answer.outputs[0].logprobs]
            best = [[(token, it.logprob) for token, it in position.items()] for position in positions]
            results.append((list(answer.outputs[0].token_ids), best))
        return results

    def stop(self) -> None:
        del self.engine


class Sglang:
    def __init__(self, model: Path, is_dummy: bool, length: int, more: dict[str, Any]) -> None:
        import sglang

        self.engine = sglang.Engine(
            model_path=str(model),
            load_format="dummy" if is_dummy else "auto",
            skip_tokenizer_init=True,
            disable_radix_cache=True,
            context_length=length,
            log_level="info",
            **more,
        )

    def generate(self, prompts: list[list[int]], count: int, **scoring: Any) -> Any:
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        return self.engine.generate(input_ids=prompts, sampling_params=sampling, **scoring)

    def scored(self, prompts: list[list[int]], count: int) -> list[tuple[list[int], list[Best]]]:
        results = []
        for answer in self.generate(prompts, count, return_logprob=True, logprob_start_len=0, top_logprobs_num=BEST):
            notes = answer["meta_info"]
            positions = [*notes["input_top_logprobs"][1:], *notes["output_top_logprobs"]]
            best = [[(token, logprob) for logprob, token, _ in position] for position in positions]
            results.append(([token for _, token, _ in notes["output_token_logprobs"]], best))
        return results

    def stop(self) -> None:
        self.engine.shutdown()


def spread_sglangs_weights() -> None:
    from sglang.srt.model_loader import loader

    loader.initialize_dummy_weights = spread_weights


def logits(engine: Vllm | Sglang, tokens: range) -> list[dict[str, Any]]:
    prompts = [random.Random(length).choices(tokens, k=length) for length in CHECKED_PROMPTS]
    answers = zip(prompts, engine.scored(prompts, CHECKED_OUTPUT), strict=True)
    return [{"prompt": prompt, "output": output, "best": best} for prompt, (output, best) in answers]


def speed(engine: Vllm | Sglang, tokens: range, prompt: int, output: int, long_prompt: int) -> dict[str, float]:
    rng = random.Random(0)

    def seconds(length: int, count: int) -> float:
        """The median of several runs, after one that warms up."""
        times = []
        for _ in range(1 + RUNS):
            prompts, start = [rng.choices(tokens, k=length)], time.perf_counter()
            engine.generate(prompts, count)
            times.append(time.perf_counter() - start)
        return statistics.median(times[1:])

    return {
        "ms_per_token_at_one_stream": 1e3 * (seconds(prompt, output) - seconds(prompt, 1)) / (output - 1),
        "ms_to_first_token": 1e3 * seconds(long_prompt, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["vllm", "sglang"])
    parser.add_argument("case", choices=["logits", "speed"])
    parser.add_argument("model", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--lengths", type=json.loads, required=True)
    parser.add_argument("--arguments", type=json.loads, required=True)
    options = parser.parse_args()
    tokens = range(json.loads((options.model / "config.json").read_text())["vocab_size"])
    is_speed, (prompt, output, long_prompt) = options.case == "speed", options.lengths
    length = 64 + (max(prompt + output, long_prompt) if is_speed else max(CHECKED_PROMPTS) + CHECKED_OUTPUT)
    engine = (Vllm if options.engine == "vllm" else Sglang)(options.model, is_speed, length, options.arguments)
    try:
        result = speed(engine, tokens, prompt, output, long_prompt) if is_speed else logits(engine, tokens)
        options.out.write_text(json.dumps(result))
    finally:
        engine.stop()


if __name__ == "__main__":
    main()
# Each process that an engine spawns imports this file under another name, with the same arguments.
elif sys.argv[1:3] == ["sglang", "speed"]:
    spread_sglangs_weights()
