"""Writes Granite's real weights as an f16 GGUF with no vocabulary, for llama.cpp's llama-bench."""

import argparse
from collections.abc import Iterator

import gguf
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYERS = 24
SETTINGS = {
    "context_length": 8192,
    "embedding_length": 1024,
    "block_count": LAYERS,
    "feed_forward_length": 512,
    "head_count": 16,
    "head_count_kv": 8,
    "layer_norm_rms_eps": 1e-6,
    "expert_count": 32,
    "expert_used_count": 8,
    "rope_freq_base": 1.5e6,
    "rope_dimension_count": 64,
    "vocab_size": 49155,
    "attention_scale": 1 / 64,
    "embedding_scale": 12.0,
    "residual_scale": 0.22,
    "logit_scale": 6.0,
    "tokenizer_model": "no_vocab",
}
# These are llama.cpp's names for a layer's tensors, and the checkpoint's.
NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_down_exps": "block_sparse_moe.output_linear",
}


def renamed(weights: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    yield "token_embd", weights["model.embed_tokens.weight"]
    yield "output_norm", weights["model.norm.weight"]
    for layer in range(LAYERS):
        for theirs, published in NAMES.items():
            yield f"blk.{layer}.{theirs}", weights[f"model.layers.{layer}.{published}.weight"]
        gate, up = weights[f"model.layers.{layer}.block_sparse_moe.input_linear.weight"].chunk(2, 1)
        yield f"blk.{layer}.ffn_gate_exps", gate
        yield f"blk.{layer}.ffn_up_exps", up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", help="the GGUF file to write")
    writer = gguf.GGUFWriter(parser.parse_args().out, "granitemoe")
    for key, value in SETTINGS.items():
        getattr(writer, f"add_{key}")(value)
    for name, tensor in renamed(load_file(hf_hub_download(MODEL, "model.safetensors"))):
        # llama.cpp keeps the norms and the routers in float32.
        stored = tensor.float() if tensor.dim() == 1 or name.endswith("ffn_gate_inp") else tensor.half()
        writer.add_tensor(f"{name}.weight", stored.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
