"""Measures what a JSON schema costs a running server: the time between a stream's tokens, with and without one."""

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


def between_tokens(url: str) -> tuple[float, float]:
    """The server's sum and count."""
    with urllib.request.urlopen(f"{url}/metrics") as answer:
        metrics = dict(line.rsplit(" ", 1) for line in answer.read().decode().splitlines() if line[:1].isalpha())
    seconds, count = (float(metrics[f"tilewright_inter_token_seconds_{part}"]) for part in ("sum", "count"))
    return seconds, count


def seconds_per_token(url: str, streams: int, fields: dict[str, Any]) -> float:
    def ask(seed: int) -> None:
        words = " ".join(map(str, random.Random(seed).choices(range(10_000), k=8)))
        body = {"messages": [{"role": "user", "content": words}], "max_tokens": TOKENS, "temperature": 0} | fields
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as answer:
            assert json.load(answer)["usage"]["completion_tokens"] == TOKENS

    before = between_tokens(url)
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(ask, range(streams)))
    after = between_tokens(url)
    return (after[0] - before[0]) / (after[1] - before[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8000")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    # The first round warms up.
    rounds = [
        {kind: seconds_per_token(options.url, options.streams, fields) for kind, fields in KINDS.items()}
        for _ in range(1 + options.rounds)
    ][1:]
    free, schema = (statistics.median(it[kind] for it in rounds) for kind in KINDS)
    print(f"{1e3 * free:.3f} ms a token, and {1e3 * schema:.3f} ms with a schema: {schema / free - 1:+.1%}")


if __name__ == "__main__":
    main()
