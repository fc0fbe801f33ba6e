"""Measures what a JSON schema costs a running server: the time between a stream's tokens, with and without one.

Both sides sample. Under greedy decoding, random weights make every free stream repeat the same tokens, so that side
would read fewer experts. The output has each side's number of experts, to show whether their work was alike.
"""

import argparse
import json
import random
import statistics
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

TOKENS = 256
PERSON = {
    "type": "object",
    "properties": {"age": {"type": "integer", "minimum": 0, "maximum": 120}, "name": {"type": "string"}},
    "required": ["age", "name"],
}
# No answer ends before its last token, even with random weights.
SCHEMA = {"type": "array", "items": PERSON, "minItems": 100}
KINDS: dict[str, dict[str, Any]] = {
    "free": {"ignore_eos": True},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": SCHEMA}}},
}


# Each mean is one counter over another.
MEANS = [
    ("inter_token_seconds_sum", "inter_token_seconds_count"),
    ("sampled_experts_total", "sampled_steps_total"),
]


def counters(url: str) -> dict[str, float]:
    with urllib.request.urlopen(f"{url}/metrics") as answer:
        lines = [line.rsplit(" ", 1) for line in answer.read().decode().splitlines() if line[:1].isalpha()]
    return {name.removeprefix("tilewright_"): float(value) for name, value in lines}


def measure(url: str, streams: int, fields: dict[str, Any]) -> list[float]:
    """Gives the seconds between a stream's tokens, and the distinct experts of a layer in a step."""

    def ask(seed: int) -> None:
        words = " ".join(map(str, random.Random(seed).choices(range(10_000), k=8)))
        body = {"messages": [{"role": "user", "content": words}], "max_tokens": TOKENS, "seed": seed} | fields
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as answer:
            assert json.load(answer)["usage"]["completion_tokens"] == TOKENS

    before = counters(url)
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(ask, range(streams)))
    after = counters(url)
    return [(after[total] - before[total]) / (after[count] - before[count]) for total, count in MEANS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8000")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--temperature", type=float, default=1.0)
    options = parser.parse_args()
    sides = [fields | {"temperature": options.temperature} for fields in KINDS.values()]
    # The first round warms up.
    rounds = [[measure(options.url, options.streams, side) for side in sides] for _ in range(1 + options.rounds)][1:]
    free, schema = (
        [statistics.median(figure) for figure in zip(*side, strict=True)] for side in zip(*rounds, strict=True)
    )
    print(f"{1e3 * free[0]:.3f} ms a token, and {1e3 * schema[0]:.3f} ms with a schema: {schema[0] / free[0] - 1:+.1%}")
    print(f"{free[1]:.1f} experts a layer, and {schema[1]:.1f} with a schema")


if __name__ == "__main__":
    main()
