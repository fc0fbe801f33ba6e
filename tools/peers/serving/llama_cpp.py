"""Times Granite's decoding on the CPU beside llama.cpp's, with the same tensors quantised on both sides."""

import argparse
import json
import os
import statistics
import subprocess
from pathlib import Path
from typing import Any

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 128
# Our flags, and the options and the type for llama-quantize. Neither side quantises the embeddings or the head.
FORMATS = {
    "f16": (["--dtype", "f16"], [], None),
    "8 bits": (["--quantize", "fp8_block"], ["--pure"], "Q8_0"),
    "4 bits": (["--quantize", "mxfp4"], ["--tensor-type", "attn_(q|k|v|output)=f16"], "MXFP4_MOE"),
}


def output(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ).stdout


def answer(*command: object) -> Any:
    return json.loads(output(*command))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path, help="the file that granite_gguf.py wrote; the other formats go beside it")
    parser.add_argument("programs", type=Path, help="the folder with llama-bench and llama-quantize")
    parser.add_argument("--binary", default="tilewright")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name, (flags, choices, kind) in FORMATS.items():
        file = options.gguf.with_suffix(f".{kind}.gguf") if kind else options.gguf
        if kind and not file.exists():
            ends = ["--token-embedding-type", "f16", "--output-tensor-type", "f16"]
            output(options.programs / "llama-quantize", *ends, *choices, options.gguf, file, kind)
        own = [
            options.binary,
            "generate",
            "--device",
            "cpu",
            "--model",
            MODEL,
            "--prompt-ids",
            1,
            "--max-tokens",
            TOKENS,
        ]
        peer = [options.programs / "llama-bench", "-m", file, "-t", len(os.sched_getaffinity(0)), "-p", 0, "-n", TOKENS]
        ours, theirs = [], []
        for _ in range(options.rounds):
            ours.append(answer(*own, "--json", *flags)["timings"]["decode_tokens_per_second"])
            theirs.append(answer(*peer, "-r", 1, "-o", "json")[0]["avg_ts"])
        ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
        speeds = f"{statistics.median(ours):.1f} tokens/s, llama.cpp {statistics.median(theirs):.1f}"
        print(f"{name}: {speeds}, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
