"""SGLang's command, with Tilewright's fused MoE: python serve_sglang.py serve --moe-runner-backend triton ..."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from sglang.cli.main import main
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

import tilewright

ACTIVATIONS = {"silu": "swiglu", "gelu": "gelu"}
LEFT_TO_SGLANG = ("no_combine", "apply_router_weight_on_input", "gemm1_alpha", "gemm1_clamp_limit", "swiglu_limit")


def fused_experts(
    theirs: Callable[..., Any],
    hidden_states: Any,
    w1: Any,
    w2: Any,
    topk_output: Any,
    moe_runner_config: Any,
    **more: Any,
) -> Any:
    """Takes the 16-bit and block-FP8 layers, and leaves any with an option that it does not know to SGLang."""
    config, used = moe_runner_config, {name for name, value in more.items() if value is not None and value is not False}
    is_fp8 = used == {"use_fp8_w8a8", "w1_scale", "w2_scale", "block_shape"} and list(more["block_shape"]) == [128, 128]
    is_plain = config.is_gated and not any(getattr(config, name) for name in LEFT_TO_SGLANG)
    fits = w1.dtype == torch.float8_e4m3fn if is_fp8 else not used and w1.element_size() == 2
    if not (fits and is_plain and config.activation in ACTIVATIONS):
        return theirs(hidden_states, w1, w2, topk_output, config, **more)
    out = tilewright.fused_experts(
        *(hidden_states, w1, w2, topk_output.topk_weights.float(), topk_output.topk_ids),
        w13_scale=more.get("w1_scale"),
        w2_scale=more.get("w2_scale"),
        activation=ACTIVATIONS[config.activation],
    )
    # Where SGLang sums the experts with AITER's kernel or vLLM's, it applies the routing scale outside this function.
    flags = inspect.unwrap(theirs).__globals__
    is_scaled_elsewhere = flags.get("_use_aiter") or flags.get("_has_vllm_ops")
    scale = 1.0 if is_scaled_elsewhere or config.routed_scaling_factor is None else config.routed_scaling_factor
    return torch.mul(out, scale, out=hidden_states if config.inplace else out)


# Outside the guard, because each process that SGLang spawns imports this file and needs the hook.
HookRegistry.register(
    "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe.fused_experts", fused_experts, HookType.AROUND
)

if __name__ == "__main__":
    main()
