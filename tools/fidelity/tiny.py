"""Small models of each family, saved by transformers, whose weights are seeded by their names."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

COMMON: dict[str, Any] = {
    "vocab_size": 131,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 0.01,
    "bos_token_id": None,
    "eos_token_id": None,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GRANITE = {**EXPERTS, "embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.7}
STRETCHED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}

# Between them, they switch on every option that the decoder has.
FAMILIES: dict[str, dict[str, Any]] = {
    "granitemoe": {**GRANITE, "logits_scaling": 0.5, "tie_word_embeddings": True},
    "granitemoeshared": {**GRANITE, "shared_intermediate_size": 256},
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED},
    },
    "mixtral": {**EXPERTS, "sliding_window": 9, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "qwen3": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3_moe": {
        **EXPERTS,
        "moe_intermediate_size": 128,
        "mlp_only_layers": [0],
        "rope_parameters": {"rope_type": "yarn", **STRETCHED},
    },
    "gpt_oss": {
        **EXPERTS,
        "sliding_window": 9,
        "rope_parameters": {"rope_type": "yarn", "truncate": False, **STRETCHED},
    },
    "minimax_m2": {**EXPERTS, "rotary_dim": 32},
    "mimo_v2_flash": {
        "head_dim": 48,
        "v_head_dim": 32,
        "sliding_window": 9,
        "moe_intermediate_size": 128,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 1.5,
    },
}


def weight(name: str, shape: list[int]) -> torch.Tensor:
    """Uniform numbers of six bits, which every float type holds exactly. The engine's tests compute the same."""
    seed = sum(byte * 257**place for place, byte in enumerate(reversed(name.encode()))) % 2**64
    state = np.arange(math.prod(shape), dtype=np.uint64) * np.uint64(0x2545F4914F6CDD1D) + np.uint64(seed)
    for _ in range(2):
        state *= np.uint64(0x9E3779B97F4A7C15)
        state ^= state >> np.uint64(32)
    unit = torch.from_numpy((state >> np.uint64(58)).astype(np.float32) - 31.5).reshape(shape) / 32
    if "norm" in name:
        return 1 + unit / 2
    return unit / 8 if len(shape) > 1 or "correction" in name else unit


def save(family: str, folder: Path, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Saves a model under the names that its makers publish, and gives its tensors."""
    config = AutoConfig.for_model(family, **{**COMMON, **FAMILIES[family]})
    AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    path = folder / "model.safetensors"
    tensors = {name: weight(name, list(saved.shape)).to(saved.dtype) for name, saved in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})
    return tensors


def load(folder: Path, dtype: torch.dtype) -> Any:
    options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, **options).eval()
