"""Times vLLM's offline engine and `tilewright bench-serve` in turns on the same loads, from a config.json alone.

    python3 vllm_serve.py MODEL_FOLDER [--rounds 3] [--out serving.json]

Both keep their defaults, less vLLM's prefix caching. vLLM sleeps, and so frees its memory, while Tilewright runs.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import vllm
from random_weights import spread_weights
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

# This is done at import, so that the engine's process has it too.
DummyModelLoader.load_weights = lambda _loader, model, _config: spread_weights(model)

Figures = dict[str, float]


class Load(NamedTuple):
    streams: int
    prompt: int
    output: int
    field: str  # The figure that it is judged by, as `bench-serve` names it.


LOADS = {
    "one stream": Load(1, 1024, 256, "stream_tokens_per_second"),
    "64 streams": Load(64, 1024, 256, "output_tokens_per_second"),
    "a prompt of 8192": Load(1, 8192, 1, "first_token_seconds"),
}


class Worker:
    """vLLM adds these methods to its worker."""

    model_runner: Any

    def draw_weights(self) -> None:
        spread_weights(self.model_runner.model)


class Vllm:
    def __init__(self, model: Path) -> None:
        self.tokens = range(json.loads((model / "config.json").read_text())["vocab_size"])
        self.rng = random.Random(0)
        self.engine = vllm.LLM(
            str(model),
            load_format="dummy",
            skip_tokenizer_init=True,
            enable_prefix_caching=False,
            enable_sleep_mode=True,
            max_model_len=9216,
            disable_log_stats=False,  # This gives each request its time stamps, and the server has it so too.
            worker_extension_cls="vllm_serve.Worker",
        )

    def run(self, load: Load) -> float:
        prompts = [{"prompt_token_ids": self.rng.choices(self.tokens, k=load.prompt)} for _ in range(load.streams)]
        sampling = vllm.SamplingParams(temperature=0, max_tokens=load.output, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        answers = self.engine.generate(prompts, sampling, use_tqdm=False)
        seconds = time.perf_counter() - start
        assert all(len(answer.outputs[0].token_ids) == load.output for answer in answers)
        if load.field == "stream_tokens_per_second":
            return float((load.output - 1) / (answers[0].metrics.last_token_ts - answers[0].metrics.first_token_ts))
        return seconds if load.field == "first_token_seconds" else load.streams * load.output / seconds

    def round(self) -> Figures:
        """Wakes the engine if it sleeps, times every load after a short warm-up, and puts it to sleep."""
        if self.engine.llm_engine.is_sleeping():
            self.engine.wake_up()
            self.engine.collective_rpc("draw_weights")
        figures = {}
        for name, load in LOADS.items():
            self.run(load._replace(prompt=load.prompt // min(load.streams, 4), output=min(load.output, 8)))
            figures[name] = self.run(load)
        self.engine.sleep(level=2)
        return figures


def tilewright(model: Path) -> Figures:
    """One process runs all the loads that differ only in their streams."""
    figures: Figures = {}
    for prompt, output in dict.fromkeys((load.prompt, load.output) for load in LOADS.values()):
        loads = {name: load for name, load in LOADS.items() if (load.prompt, load.output) == (prompt, output)}
        command = [sys.executable, "-m", "tilewright", "bench-serve", f"--model={model}", "--dummy-weights", "--json"]
        command += [f"--prompt-tokens={prompt}", f"--output-tokens={output}", "--bandwidth=3200"]
        command += ["--streams=" + ",".join(str(load.streams) for load in loads.values())]
        rows = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["loads"]
        figures |= {name: row[load.field] for (name, load), row in zip(loads.items(), rows, strict=True)}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("serving.json"))
    options = parser.parse_args()
    peer = Vllm(options.model)
    rounds: list[dict[str, Figures]] = []
    for _ in range(options.rounds):
        rounds.append({"vllm": peer.round(), "tilewright": tilewright(options.model)})
        options.out.write_text(json.dumps({"model": options.model.name, "vllm": vllm.__version__, "rounds": rounds}))
    for name, load in LOADS.items():
        ours, theirs = (statistics.median(it[side][name] for it in rounds) for side in ("tilewright", "vllm"))
        ratio = theirs / ours if load.field == "first_token_seconds" else ours / theirs
        print(f"{name}, {load.field}: ours {ours:.4g}, vLLM's {theirs:.4g}, {ratio:.3f} times as fast")


if __name__ == "__main__":
    main()
