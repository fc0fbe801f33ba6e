"""Rewrites a bf16 checkpoint in each published quantised layout."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = torch.float8_e4m3fn

# The stored tensors and the dequantised weights. A key is a suffix of the weight's name, or after a dot, another name
# in its module.
Quantised = tuple[dict[str, torch.Tensor], torch.Tensor]


def groups(x: torch.Tensor, size: int) -> torch.Tensor:
    return x.float().unflatten(-1, (-1, size))


def largest(x: torch.Tensor) -> torch.Tensor:
    return x.abs().amax(-1, keepdim=True).clamp_min(1e-10)


def four_bits(x: torch.Tensor, scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    index = ((x / scale).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (index + 8 * (x < 0)).flatten(-2).to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, (E2M1[index] * x.sign() * scale).flatten(-2)


def mxfp4(w: torch.Tensor) -> Quantised:
    exponent = largest(groups(w, 32)).log2().floor() - 2
    codes, meant = four_bits(groups(w, 32), exponent.exp2())
    return {"": codes, "_scale": (exponent[..., 0] + 127).to(torch.uint8)}, meant


def even_inputs(x: torch.Tensor) -> torch.Tensor:
    """MXFP4 by Quark's usual rule, which doubles a block's scale once its largest number would be 7 or more."""
    scale = (largest(groups(x, 32)) / 7).log2().floor().exp2() * 2
    return four_bits(groups(x, 32), scale)[1]


def gpt_oss(w: torch.Tensor) -> Quantised:
    tensors, meant = mxfp4(w.mT)
    return {"_blocks": tensors[""].unflatten(-1, (-1, 16)), "_scales": tensors["_scale"]}, meant.mT


def mxfp8(w: torch.Tensor) -> Quantised:
    exponent = largest(groups(w, 32)).log2().floor() - 7
    codes = (groups(w, 32) / exponent.exp2()).to(E4M3)
    tensors = {"": codes.flatten(-2), "_scale_inv": (exponent[..., 0] + 127).to(torch.uint8)}
    return tensors, (codes.float() * exponent.exp2()).flatten(-2)


def modelopt(w: torch.Tensor) -> Quantised:
    second = w.float().abs().max() / (6 * 448)
    scale = (largest(groups(w, 16)) / 6 / second).to(E4M3)
    codes, meant = four_bits(groups(w, 16), scale.float() * second)
    return {"": codes, "_scale": scale[..., 0], "_scale_2": second}, meant


def compressed(w: torch.Tensor) -> Quantised:
    tensors, meant = modelopt(w)
    return {"_packed": tensors[""], "_scale": tensors["_scale"], "_global_scale": 1 / tensors["_scale_2"][None]}, meant


def fp8_block(w: torch.Tensor) -> Quantised:
    if w.dim() == 3:
        each_chunk = [fp8_block(chunk) for chunk in w]
        stored = {suffix: torch.stack([parts[suffix] for parts, _ in each_chunk]) for suffix in ("", "_scale_inv")}
        return stored, torch.stack([meant for _, meant in each_chunk])
    rows, columns = w.shape
    scale = torch.nn.functional.max_pool2d(w.float().abs()[None], 128, ceil_mode=True)[0] / 448
    each = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    codes = (w / each).to(E4M3)
    return {"": codes, "_scale_inv": scale}, codes.float() * each


def fp8_rows(w: torch.Tensor) -> Quantised:
    scale = largest(w.float()) / 448
    codes = (w / scale).to(E4M3)
    return {"": codes, "_scale": scale[:, 0]}, codes.float() * scale


def fp8_tensor(w: torch.Tensor) -> Quantised:
    scale = w.float().abs().max() / 448
    codes = (w / scale).to(E4M3)
    return {"": codes, "_scale": scale}, codes.float() * scale


def compressed_block(w: torch.Tensor) -> Quantised:
    tensors, meant = fp8_block(w)
    return {"": tensors[""], "_scale": tensors["_scale_inv"]}, meant


def fp8_inputs(x: torch.Tensor) -> torch.Tensor:
    scale = largest(groups(x, 128)) / 448
    return ((groups(x, 128) / scale).to(E4M3).float() * scale).flatten(-2)


def int8_rows(w: torch.Tensor) -> Quantised:
    scale = largest(w.float()) / 127
    codes = (w / scale).round()
    return {"": codes.to(torch.int8), "_scale": scale}, codes * scale


def by_token(rows: Callable[[torch.Tensor], Quantised]) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda x: rows(x.flatten(0, -2))[1].view_as(x)


def words(numbers: torch.Tensor, order: tuple[int, ...] = tuple(range(8))) -> torch.Tensor:
    """Packs each eight numbers of a row. Nibble i holds the one at `order[i]`."""
    nibbles = numbers.long().unflatten(-1, (-1, 8))[..., list(order)] & 15
    return (nibbles << 4 * torch.arange(8)).sum(-1).to(torch.int32)


def int4(w: torch.Tensor, method: str, size: int, is_symmetric: bool = False) -> Quantised:
    low, high = groups(w, size).aminmax(dim=-1, keepdim=True)
    scale = (largest(groups(w, size)) / 7 if is_symmetric else (high - low) / 15).bfloat16()
    zero = torch.full_like(low, 8) if is_symmetric else (-low / scale).round().clamp(1, 15)
    codes = (groups(w, size) / scale + zero).round().clamp(0, 15)
    meant, codes, scale, zero = ((codes - zero) * scale).flatten(-2), codes.flatten(-2), scale[..., 0], zero[..., 0]
    if method == "awq":
        order = (0, 2, 4, 6, 1, 3, 5, 7)
        return {".qweight": words(codes.T, order), ".qzeros": words(zero.T, order), ".scales": scale.T}, meant
    if method.startswith("gptq"):
        zeros, indices = words(zero.T - int(method == "gptq")), torch.arange(w.shape[1], dtype=torch.int32) // size
        return {".qweight": words(codes).T, ".qzeros": zeros, ".scales": scale.T, ".g_idx": indices}, meant
    stored = {"_packed": words(codes), "_scale": scale, "_shape": torch.tensor(w.shape)}
    return stored | ({} if is_symmetric else {"_zero_point": words(zero.T).T}), meant


def quark_mxfp8(w: torch.Tensor) -> Quantised:
    tensors, meant = mxfp8(w)
    return {"": tensors[""], "_scale": tensors["_scale_inv"]}, meant


@dataclass
class Layout:
    family: str
    config: dict[str, Any]
    # For each pattern of names, the function that quantises those weights.
    weights: dict[str, Callable[[torch.Tensor], Quantised]]
    # The function that quantises the activations of the first pattern's layers.
    inputs: Callable[[torch.Tensor], torch.Tensor] | None = None


ALL = r"(proj|w\d)\.weight$"
FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
QUARK = {"quant_method": "quark", "global_quant_config": {"weight": FP4}, "exclude": ["*self_attn*"]}
SHARED = {"*shared_mlp*": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel"}}}


def compressed_fp8(**weights: Any) -> dict[str, Any]:
    floats = {"type": "float", "num_bits": 8}
    group = {"targets": ["Linear"], "weights": floats | weights, "input_activations": floats | {"dynamic": True}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


def compressed_integers(storage: str, inputs: dict[str, Any] | None, **weights: Any) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": {"type": "int", **weights}, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": storage, "config_groups": {"group_0": group}}


def packed(size: int, is_symmetric: bool) -> dict[str, Any]:
    weights = {"num_bits": 4, "strategy": "group", "group_size": size, "symmetric": is_symmetric}
    return compressed_integers("pack-quantized", None, **weights)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False}
W8A8 = compressed_integers("int-quantized", {"type": "int", "num_bits": 8, "dynamic": True}, num_bits=8)
M3_EXPERTS, M3_LAYERS = r"experts\.\d+\.w\d\.weight$", r"language_model.*proj\.weight$"
M3_MXFP8 = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
M3_QUARK = {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [1, 32], "scale_type": "e8m0"}

LAYOUTS = {
    "AWQ": Layout("qwen2", {"quant_method": "awq", "group_size": 128}, {ALL: partial(int4, method="awq", size=128)}),
    "GPTQ": Layout("mixtral", GPTQ, {ALL: partial(int4, method="gptq", size=64)}),
    "GPTQ, version 2": Layout(
        "mistral", GPTQ | {"checkpoint_format": "gptq_v2"}, {ALL: partial(int4, method="gptq_v2", size=64)}
    ),
    "int4, compressed-tensors": Layout(
        "kimi_k2", packed(32, True), {r"experts.*proj\.weight$": partial(int4, method="", size=32, is_symmetric=True)}
    ),
    "int4 with zero points, compressed-tensors": Layout(
        "qwen3_moe", packed(128, False), {ALL: partial(int4, method="", size=128)}
    ),
    "W8A8": Layout("qwen3_moe", W8A8, {ALL: int8_rows}, by_token(int8_rows)),
    "MXFP8, as MiniMax has it": Layout("minimax_m3_vl", M3_MXFP8, {M3_EXPERTS: mxfp8, M3_LAYERS: mxfp8}),
    "MXFP8 with NVFP4 experts": Layout(
        "minimax_m3_vl", M3_MXFP8 | {"moe_quant_algo": "NVFP4"}, {M3_EXPERTS: compressed, M3_LAYERS: mxfp8}
    ),
    "Quark MXFP8 with MXFP4 experts": Layout(
        "minimax_m3_vl",
        {**QUARK, "exclude": [], "layer_quant_config": {"*_proj": {"weight": M3_QUARK}}},
        {M3_EXPERTS: mxfp4, M3_LAYERS: quark_mxfp8},
    ),
    "block FP8 in chunks": Layout("mimo_v2", FP8, {r"(?<!o)_proj\.weight$": fp8_block}, fp8_inputs),
    "block FP8 with MLA": Layout("deepseek_v3", FP8, {r"(?<!kv_b)_proj(_with_mqa)?\.weight$": fp8_block}, fp8_inputs),
    "block FP8 with DeltaNet": Layout("qwen3_5_moe_text", FP8, {r"proj(_qkv|_z)?\.weight$": fp8_block}, fp8_inputs),
    "FP8 for each tensor": Layout("mixtral", {"quant_method": "fp8"}, {ALL: fp8_tensor}, by_token(fp8_rows)),
    "FP8 for each tensor, ModelOpt": Layout(
        "llama", {"quant_method": "modelopt", "quant_algo": "FP8"}, {ALL: fp8_tensor}, by_token(fp8_rows)
    ),
    "FP8 for each row": Layout("qwen3_moe", compressed_fp8(strategy="channel"), {ALL: fp8_rows}, by_token(fp8_rows)),
    "block FP8, compressed-tensors": Layout(
        "qwen3_moe", compressed_fp8(strategy="block", block_structure=[128, 128]), {ALL: compressed_block}, fp8_inputs
    ),
    "block FP8": Layout("minimax_m2", FP8, {ALL: fp8_block}, fp8_inputs),
    "block FP8, heads that cut blocks": Layout("mimo_v2_flash", FP8, {ALL: fp8_block}, fp8_inputs),
    "gpt-oss MXFP4": Layout("gpt_oss", {"quant_method": "mxfp4"}, {r"experts\.\w+_proj$": gpt_oss}),
    "Quark MXFP4": Layout(
        "qwen3_moe",
        {**QUARK, "global_quant_config": {"weight": FP4, "input_tensors": FP4}},
        {r"mlp.*proj\.weight$": mxfp4},
        even_inputs,
    ),
    "Quark MXFP4, FP8 shared expert": Layout(
        "granitemoeshared", {**QUARK, "layer_quant_config": SHARED}, {r"moe\.\w+_linear": mxfp4, "shared_mlp": fp8_rows}
    ),
    "MXFP4, block FP8 shared expert": Layout(
        "granitemoeshared", QUARK, {"shared_mlp": fp8_block, r"moe\.\w+_linear": mxfp4}, fp8_inputs
    ),
    "MXFP8": Layout("qwen3_moe", {"quant_method": "mxfp8"}, {ALL: mxfp8}),
    "NVFP4, ModelOpt": Layout("mixtral", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, {ALL: modelopt}),
    "NVFP4, compressed-tensors": Layout(
        "qwen3", {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, {ALL: compressed}
    ),
}
