"""Small models of each family, saved by transformers, whose weights are seeded by their names."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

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

SIGMOID = {"n_routed_experts": 8, "num_experts_per_tok": 2, "routed_scaling_factor": 1.5, "moe_intermediate_size": 128}
GROUPED = {**SIGMOID, "n_group": 4, "topk_group": 2}
MIMO = {**GROUPED, "head_dim": 48, "v_head_dim": 32, "sliding_window": 9}
LATENT = {
    "num_key_value_heads": 4,
    "head_dim": 32,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 48,
    "v_head_dim": 32,
    "kv_lora_rank": 96,
    "first_k_dense_replace": 1,
}
DELTA: dict[str, Any] = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
}
QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 256,
}
GEMMA = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 9, "vocab_size_per_layer_input": 131}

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
    "mimo_v2_flash": MIMO,
    "mistral": {"sliding_window": 9},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1, "tie_word_embeddings": True},
    "minimax_m3_vl": {
        **EXPERTS,
        "num_hidden_layers": 3,
        "layer_types": ["full_attention", "indexed_attention", "indexed_attention"],
        "mlp_layer_types": ["dense", "dense", "sparse"],
        "dense_intermediate_size": 256,
        "shared_intermediate_size": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
        "index_n_heads": 2,
        "index_head_dim": 32,
        "index_block_size": 16,
        "index_topk_blocks": 3,
    },
    "mimo_v2": {**MIMO, "head_dim": 96, "v_head_dim": 64},
    "deepseek_v3": {
        **LATENT,
        **GROUPED,
        "q_lora_rank": 128,
        "rope_parameters": {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, **STRETCHED},
    },
    "kimi_k2": {**LATENT, **SIGMOID, "q_lora_rank": None, "n_group": 1, "topk_group": 1, "n_shared_experts": 2},
    "qwen3_next": {**DELTA, **QWEN_EXPERTS, "mlp_only_layers": [0, 1]},
    "qwen3_5": DELTA,
    "qwen3_5_moe_text": {**DELTA, **QWEN_EXPERTS, "num_hidden_layers": 2, "layer_types": DELTA["layer_types"][:2]},
    "gemma4": {
        **GEMMA,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
        "final_logit_softcapping": 3.0,
    },
    "gemma4_text": {
        **GEMMA,
        "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "nemotron_h": {
        **GROUPED,
        "hybrid_override_pattern": "M*-ME",
        "layer_norm_epsilon": 0.01,
        "mamba_num_heads": 8,
        "mamba_head_dim": 32,
        "n_groups": 2,
        "ssm_state_size": 32,
        "moe_shared_expert_intermediate_size": 256,
        "moe_latent_size": 64,
    },
}

# transformers runs these as another family. `published_config` and `chunks` give what their makers publish.
ALIASES = {"mimo_v2": "mimo_v2_flash", "kimi_k2": "deepseek_v3"}
# The families that are published inside a multimodal model, each with the smallest encoder of images.
VISION: dict[str, dict[str, int] | None] = {
    "minimax_m3_vl": {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1},
    "qwen3_5": {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 1, "out_hidden_size": 128},
    "gemma4": None,
}


def is_centred(family: str) -> bool:
    """Whether its norms' weights are offsets from 1."""
    return family.startswith(("minimax_m3", "qwen3_next", "qwen3_5"))


def weight(name: str, shape: list[int], family: str) -> torch.Tensor:
    """Uniform numbers of six bits, which every float type holds exactly. The engine's tests compute the same."""
    seed = sum(byte * 257**place for place, byte in enumerate(reversed(name.encode()))) % 2**64
    state = np.arange(math.prod(shape), dtype=np.uint64) * np.uint64(0x2545F4914F6CDD1D) + np.uint64(seed)
    for _ in range(2):
        state *= np.uint64(0x9E3779B97F4A7C15)
        state ^= state >> np.uint64(32)
    unit = torch.from_numpy((state >> np.uint64(58)).astype(np.float32) - 31.5).reshape(shape) / 32
    if "norm" in name or "scalar" in name:
        return int(not is_centred(family) or "linear_attn" in name) + unit / 2
    return unit / 8 if (len(shape) > 1 and "conv1d" not in name) or "correction" in name else unit


def auto_class(family: str) -> Any:
    return AutoModelForImageTextToText if family in VISION else AutoModelForCausalLM


def save(family: str, folder: Path, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Saves a model under the names that its makers publish, and gives its tensors."""
    options = {**COMMON, **FAMILIES[family]}
    if family in VISION:
        options = {"text_config": options, "vision_config": VISION[family], "projector_hidden_size": 32}
    config = AutoConfig.for_model(ALIASES.get(family, family), **options)
    auto_class(config.model_type).from_config(config, dtype=dtype).save_pretrained(folder)
    path = folder / "model.safetensors"
    tensors = {name: weight(name, list(saved.shape), family).to(saved.dtype) for name, saved in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})
    return tensors


def load(folder: Path, dtype: torch.dtype) -> Any:
    options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    family = json.loads((folder / "config.json").read_text())["model_type"]
    return auto_class(family).from_pretrained(folder, **options).eval()


def chunks(family: str, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """For MiMo-V2.5, each layer's queries, keys and values as one tensor of [chunks, rows, columns]."""
    tensors = dict(tensors)
    for name in [name for name in tensors if family == "mimo_v2" and name.endswith("q_proj.weight")]:
        parts = [tensors.pop(name.replace("q_proj", f"{side}_proj")) for side in "qkv"]
        count = COMMON["num_key_value_heads"]
        tensors[name.replace("q_proj", "qkv_proj")] = torch.cat([it.unflatten(0, (count, -1)) for it in parts], 1)
    return tensors


def unchunked(tensors: dict[str, torch.Tensor], like: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Undoes `chunks`, which made them from tensors `like` these."""
    tensors = dict(tensors)
    for name in [name for name in tensors if name not in like]:
        names = [name.replace("qkv_proj", f"{side}_proj") for side in "qkv"]
        parts = tensors[name].split([len(like[it]) // len(tensors[name]) for it in names], 1)
        tensors |= {own: part.flatten(0, 1) for own, part in zip(names, parts, strict=True)}
    return {name: tensors[name] for name in like}


def published_config(family: str, folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((folder / "config.json").read_text()) | {"model_type": family}
    if family == "mimo_v2":
        config |= {"architectures": ["MiMoV2ForCausalLM"], "attention_projection_layout": "fused_qkv"}
    return config
