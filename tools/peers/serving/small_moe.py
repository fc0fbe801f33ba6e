"""A small random Qwen3 MoE, and how far an engine's log-probabilities are from its own in float32."""

from pathlib import Path
from typing import Any

import torch
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM


def write(folder: Path) -> None:
    """The experts write most of the residual stream, so a fault in them shows in the logits."""
    config = Qwen3MoeConfig(
        vocab_size=1024,
        hidden_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=128,
        num_experts=16,
        num_experts_per_tok=4,
        moe_intermediate_size=256,
        norm_topk_prob=True,
        max_position_embeddings=4096,
    )
    torch.manual_seed(0)
    model = Qwen3MoeForCausalLM(config)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            gain = 4 if "down_proj" in name else 0.5 if "o_proj" in name else 1
            weight.data.normal_(0, 1 if "embed" in name else gain * weight.shape[-1] ** -0.5)
    model.to(torch.bfloat16).save_pretrained(folder)


def errors(folder: Path, answers: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """Gives the root mean square error at each position, given the tokens that the engine itself chose."""
    model = Qwen3MoeForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    prefill, decode = [], []
    for answer in answers:
        exact = model(torch.tensor([answer["prompt"] + answer["output"][:-1]])).logits[0].log_softmax(-1)
        own = [
            torch.stack([row[token] - logprob for token, logprob in best]).square().mean().sqrt()
            for row, best in zip(exact, answer["best"], strict=True)
        ]
        prefill += own[: len(answer["prompt"])]
        decode += own[len(answer["prompt"]) :]
    return {"prefill": torch.stack(prefill), "decode": torch.stack(decode)}
