"""What a DSpark or DFlash draft proposes, in float64 and from its checkpoint alone, with no cache and no batching."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

MINIMAX = "DSparkMiniMaxDraftModel"


def is_minimax(config: dict[str, Any]) -> bool:
    return bool(config["architectures"] == [MINIMAX])


def flattened(config: dict[str, Any]) -> dict[str, Any]:
    """A draft's config with its fields at the top, as DeepSpec names them."""
    nested = config | config.get("text_config", {}) | config.get("dflash_config", {})
    return {name.removeprefix("dspark_").replace("noise_token", "mask_token"): it for name, it in nested.items()}


def minimax_name(name: str) -> str:
    """MiniMax's name for the tensor that DeepSpec calls `name`."""
    inner = re.sub(r"^norm", "final_norm", re.sub(r"^layers\.\d+", r"\g<0>.decoder_layer", name))
    return f"language_model.model.dspark.{inner}"


@dataclass
class Pass:
    """A row for each proposal."""

    logits: torch.Tensor
    confidence: torch.Tensor | None


def residual_streams(model: Any, tokens: list[int]) -> list[torch.Tensor]:
    """The residual stream before the first layer and after each. transformers' own list normalises the last one."""
    streams: list[torch.Tensor] = []
    readers = [*model.get_decoder().layers, model.get_decoder().norm]
    hooks = [it.register_forward_pre_hook(lambda _, given: streams.append(given[0][0].double())) for it in readers]
    with torch.inference_mode():
        model(torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return streams


class Oracle:
    def __init__(self, folder: Path, model: Any) -> None:
        config = json.loads((folder / "config.json").read_text())
        self.config: dict[str, Any] = flattened(config)
        self.model, self.is_minimax = model, is_minimax(config)
        shared = {"embed_tokens.weight": model.get_input_embeddings().weight, "lm_head.weight": model.lm_head.weight}
        saved = shared | load_file(folder / "model.safetensors")
        self.weights = {name: tensor.detach().double() for name, tensor in saved.items()}
        self.offset = int(config["architectures"] == ["DFlashDraftModel"])
        rotary = self.config.get("rope_parameters") or self.config.get("rope_scaling") or self.config
        if rotary.get("rope_type", "default") != "default":
            raise ValueError("the oracle has plain rotary embeddings only")
        self.theta = rotary["rope_theta"]

    def tensor(self, name: str) -> Any:
        """It is 0 if the checkpoint lacks it."""
        return self.weights.get(name, self.weights.get(minimax_name(name), 0))

    def linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return x @ self.tensor(f"{name}.weight").T + self.tensor(f"{name}.bias")

    def activation(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        if not self.is_minimax:
            return gate * gate.sigmoid() * up
        return gate.clamp(max=7) * (1.702 * gate.clamp(max=7)).sigmoid() * (up.clamp(-7, 7) + 1)

    def norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        mean = x.square().mean(-1, keepdim=True)
        return x / (mean + self.config["rms_norm_eps"]).sqrt() * (self.tensor(f"{name}.weight") + self.is_minimax)

    def rotate(self, heads: torch.Tensor, first: int) -> torch.Tensor:
        """Applies RoPE to [positions, heads, channels], starting at the position `first`."""
        rotating = self.config.get("rotary_dim", heads.shape[-1])
        low, high = heads[..., :rotating].chunk(2, -1)
        rates = self.theta ** -(torch.arange(low.shape[-1]).double() / low.shape[-1])
        angles = (first + torch.arange(len(heads)))[:, None, None] * rates
        turned = torch.complex(low, high) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag, heads[..., rotating:]], -1)

    def attention(self, name: str, context: torch.Tensor, block: torch.Tensor) -> torch.Tensor:
        """Each row of the block sees all the context and all the block, or the last of those that fit a window."""
        seen, width = torch.cat([context, block]), self.config["head_dim"]
        q, k, v = (
            self.linear(f"{name}.{part}_proj", rows).unflatten(1, (-1, width))
            for part, rows in (("q", block), ("k", seen), ("v", seen))
        )
        q, k = self.rotate(self.norm(f"{name}.q_norm", q), len(context)), self.rotate(self.norm(f"{name}.k_norm", k), 0)
        window = self.config["sliding_window"] if self.is_minimax else len(seen)
        k, v = k[-window:], v[-window:]
        scores = torch.einsum("qhgc,khc->qhgk", q.unflatten(1, (k.shape[1], -1)), k) / width**0.5
        return self.linear(f"{name}.o_proj", torch.einsum("qhgk,khc->qhgc", scores.softmax(-1), v).flatten(1))

    def states(self, tokens: list[int]) -> torch.Tensor:
        """The final state of each row of the block whose anchor is the last of `tokens`."""
        streams = residual_streams(self.model, tokens[:-1])
        taps = torch.cat([streams[layer + 1] for layer in self.config["target_layer_ids"]], 1)
        context = self.norm("hidden_norm", self.linear("fc", taps))
        masks = [self.config["mask_token_id"]] * (self.config["block_size"] - 1)
        x = self.weights["embed_tokens.weight"][[tokens[-1], *masks]]
        for layer in (f"layers.{index}" for index in range(self.config["num_hidden_layers"])):
            x = x + self.attention(f"{layer}.self_attn", context, self.norm(f"{layer}.input_layernorm", x))
            normed = self.norm(f"{layer}.post_attention_layernorm", x)
            gate, up = (self.linear(f"{layer}.mlp.{part}_proj", normed) for part in ("gate", "up"))
            x = x + self.linear(f"{layer}.mlp.down_proj", self.activation(gate, up))
        return self.norm("norm", x)

    def propose(self, tokens: list[int], proposed: list[int] | None = None, shift: int = 0) -> Pass:
        """Each row follows the previous token of `proposed`, or else the argmax. `shift` injects a wrong offset."""
        states = self.states(tokens).roll(-shift, 0)[self.offset :]
        logits, before, chain = self.linear("lm_head", states), tokens[-1], []
        for row in range(len(states)):
            chain.append(before)
            if self.config.get("markov_rank"):
                logits[row] += self.linear("markov_head.markov_w2", self.markov_vectors([before])[0])
            before = proposed[row] if proposed else int(logits[row].argmax())
        if not self.config.get("enable_confidence_head"):
            return Pass(logits, None)
        if self.config["confidence_head_with_markov"]:
            states = torch.cat([states, self.markov_vectors(chain)], 1)
        return Pass(logits, self.linear("confidence_head.proj", states)[:, 0].sigmoid())

    def markov_vectors(self, tokens: list[int]) -> torch.Tensor:
        return self.tensor("markov_head.markov_w1.weight")[tokens]
