"""A tiny model that recites scripts, and a server for it. Each token decides the next, whatever came before."""

import json
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

END = "<|stop|>"
HIDDEN = 384


def spelled(text: bytes) -> str:
    """The name that a byte-level vocabulary has for these bytes."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return "".join(chr(byte if byte in printable else 256 + others.index(byte)) for byte in text)


def write_model(folder: Path, template: str, specials: Sequence[str], scripts: Mapping[str, Sequence[str]]) -> None:
    """After a prompt that ends in a script's key, the model writes that script's tokens. No two tokens may be equal."""
    specials = [END, *specials]
    pieces = [piece for script in scripts.values() for piece in script]
    assert len(set(pieces)) == len(pieces)
    names = [spelled(bytes([byte])) for byte in range(256)] + specials
    names += [spelled(piece.encode()) for piece in pieces if piece not in specials]
    vocab = {name: index for index, name in enumerate(names)}
    assert len(vocab) == len(names) <= HIDDEN

    # Off its scripts it prefers to stop, and otherwise to close whatever JSON is open.
    head = np.zeros((len(names), HIDDEN), np.float32)
    for rank, name in enumerate(["0", '"', ":", ",", "]", "}", END]):
        head[vocab[name]] = 0.02 * (rank + 1)
    for key, script in scripts.items():
        ids = [vocab[piece if piece in specials else spelled(piece.encode())] for piece in [key, *script, END]]
        head[ids[1:], ids[:-1]] = 1
    tensors = {"model.embed_tokens.weight": np.eye(len(names), HIDDEN), "lm_head.weight": head}
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        tensors[f"model.{name}.weight"] = np.ones(HIDDEN)
    for name in ["self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"]:
        tensors[f"model.layers.0.{name}_proj.weight"] = np.zeros((16, HIDDEN))
    for name in ["self_attn.o", "mlp.down"]:
        tensors[f"model.layers.0.{name}_proj.weight"] = np.zeros((HIDDEN, 16))
    header, data = {}, b""
    for name, tensor in tensors.items():
        start, data = len(data), data + tensor.astype(np.float16).tobytes()
        header[name] = {"dtype": "F16", "shape": tensor.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)

    sizes = {"vocab_size": len(names), "hidden_size": HIDDEN, "intermediate_size": 16, "head_dim": 16}
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 1, "eos_token_id": vocab[END]}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    tokenizer = {
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
        "added_tokens": [{"id": vocab[name], "content": name, "special": True, **flags} for name in specials],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(template)


@contextmanager
def serving(folder: Path, *flags: str) -> Iterator[str]:
    """Serves the model in a folder as `m`, and gives the server's URL."""
    small = ["--served-name", "m", "--port", "0", "--max-batch", "2", "--chunk", "16", "--context", "2048"]
    command = [sys.executable, "-m", "tilewright", "serve", "--model", str(folder), *small, *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while "ready at " not in log:
                line = server.stderr.readline() if server.stderr else ""
                assert line, log
                log += line
            yield log.split("ready at ")[1].strip()
        finally:
            server.kill()
