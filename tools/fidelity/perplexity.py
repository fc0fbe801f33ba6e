"""Measures what `--quantize` does to a model's perplexity, through `tilewright serve`."""

import argparse
import json
import math
import subprocess
import sys
import urllib.request
from pathlib import Path


def logprobs(command: list[str], texts: list[str]) -> list[float]:
    """The log-probability of each token after the first of its text."""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            for line in server.stderr or []:
                log += line
                if line.startswith("ready at "):
                    body = json.dumps({"prompt": texts, "max_tokens": 0, "echo": True, "logprobs": 0}).encode()
                    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                    choices = json.load(direct.open(f"{line.split()[-1]}/v1/completions", body))["choices"]
                    return [value for choice in choices for value in choice["logprobs"]["token_logprobs"][1:]]
            sys.exit(f"tilewright failed:\n{log}")
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON lines; a text is a line's strings, joined by line feeds")
    parser.add_argument("--texts", type=int, default=32, choices=range(1, 129), metavar="1..128")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[2] / "target/release/tilewright")
    options = parser.parse_args()
    lines = [line for line in options.data.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
    texts = [
        "\n".join(it for it in json.loads(line).values() if isinstance(it, str)) for line in lines[: options.texts]
    ]
    command = [str(options.binary), "serve", "--model", options.model, "--port", "0", "--step-timeout", "3600"]
    # A step scores as many positions as the batch has room for.
    command += ["--max-batch", "256", "--chunk", "256"]
    for flags in ([], ["--quantize", "fp8_block"], ["--quantize", "mxfp4"]):
        values = logprobs(command + flags, texts)
        perplexity = math.exp(-sum(values) / len(values))
        print(f"{' '.join(flags) or 'as published'}: {perplexity:.3f} over {len(values)} tokens", flush=True)


if __name__ == "__main__":
    main()
