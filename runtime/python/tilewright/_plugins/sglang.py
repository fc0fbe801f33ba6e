"""The plug-in for SGLang."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from sglang.srt import runtime_context, utils
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from . import storage
from .checks import OAI_ALPHA, OAI_LIMIT, Unsupported, by_class, check_fields, check_loader, refuse
from .storage import Storage
from .takeover import Engine
from .weights import Description

LAYERS = {"FusedMoE": None}
BYPASSING_MODELS = {
    *("bailing_moe_v3", "beam", "ergo", "glm5_next", "inkling_common", "kimi_k3", "kimi_k3_amd", "longcat_flash"),
    *("muse_spark", "qwen4_exp"),
}
# The fields of `MoeRunnerConfig` that this file reads, or that concern only the code around the experts. `inplace`
# allows a runner to overwrite its input, and does not require it.
FIELDS = {
    *("num_experts", "num_local_experts", "num_fused_shared_experts", "top_k", "params_dtype", "layer", "layer_id"),
    *("hidden_size", "intermediate_size_per_partition", "routing_method_type", "runner_backend", "inplace"),
    *("activation", "is_gated", "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "gate_up_interleaved"),
    "routed_scaling_factor",
}
# The keys hold the activation, whether it has a gate, alpha, beta and the limit.
ACTIVATIONS = {
    ("silu", True, None, None, None): "swiglu",
    ("gelu", True, None, None, None): "gelu",
    ("gelu_tanh", True, None, None, None): "gelu_tanh",
    ("relu2", False, None, None, None): "relu2",
    ("silu", True, OAI_ALPHA, None, OAI_LIMIT): "swiglu_oai",
    ("silu", True, OAI_ALPHA, 1.0, OAI_LIMIT): "swiglu_oai",
}


def fp8(method: Any) -> Storage:
    refuse(
        {
            "4-bit experts in an FP8 checkpoint": method.is_fp4_expert,
            "quantisation while loading": not method.quant_config.is_checkpoint_fp8_serialized,
        }
    )
    if method.use_mxfp8:
        return Storage("mxfp8", storage.SCALED_INV)
    return storage.block_fp8(method.weight_block_size, storage.SCALED_INV)


def compressed_int4(scheme: Any) -> Storage:
    return storage.compressed_int4(scheme, scheme.sym, scheme.actorder, is_transposed=True)


METHODS: dict[str, Callable[[Any], Storage]] = {
    "UnquantizedFusedMoEMethod": lambda _: storage.UNQUANTIZED,
    "Fp8MoEMethod": fp8,
    "W8A8FP8MoEMethod": lambda _: storage.FP8_CHANNEL,
    "W8A8Int8MoEMethod": lambda _: storage.INT8,
    "Mxfp4MoEMethod": lambda _: storage.MXFP4,
    "ModelOptNvFp4FusedMoEMethod": lambda _: storage.MODELOPT_NVFP4,
}
# These methods pass all of their work to the layer's `scheme`.
DELEGATING_METHODS = {"CompressedTensorsFusedMoEMethod", "GPTQMarlinMoEMethod", "AWQMoEMethod"}
SCHEMES: dict[str, Callable[[Any], Storage]] = {
    "CompressedTensorsW8A8Fp8MoE": storage.compressed_fp8,
    "CompressedTensorsW4A16Mxfp4MoE": lambda _: storage.PACKED_MXFP4,
    "CompressedTensorsW4A16Nvfp4MoE": lambda _: storage.PACKED_NVFP4,
    "CompressedTensorsWNA16MoE": compressed_int4,
    "CompressedTensorsWNA16TritonMoE": compressed_int4,
    "GPTQMarlinMoEScheme": lambda scheme: storage.gptq(scheme.quant_config),
    "AWQMoEScheme": lambda scheme: storage.awq(scheme.quant_config),
}


def storage_of(layer: Any) -> Storage:
    if type(layer.quant_method).__name__ in DELEGATING_METHODS:
        return by_class(SCHEMES, layer.scheme, "sglang")(layer.scheme)
    return by_class(METHODS, layer.quant_method, "sglang")(layer.quant_method)


def routing_scale(layer: Any) -> float:
    """The factor that SGLang's Triton and Marlin runners apply on a GPU."""
    scale = layer.moe_runner_config.routed_scaling_factor
    return 1.0 if scale is None or layer.should_fuse_routed_scaling_factor_in_topk else float(scale)


def check_server(layer: Any) -> None:
    from sglang.srt.layers.moe import get_moe_a2a_backend, get_moe_runner_backend

    options, lora, exchange = runtime_context.get_exec(), runtime_context.get_lora(), get_moe_a2a_backend()
    parallel = runtime_context.get_parallel()
    check_loader(runtime_context.get_model().load_format)
    # Other runners load the weights in another order, take other routing results, or scale them elsewhere.
    for runner, allowed in (get_moe_runner_backend(), ("auto",)), (layer.runner_backend, ()):
        if (name := getattr(runner, "value", None)) not in ("triton", "marlin", *allowed):
            raise Unsupported(f"its runner is {name}, and the plug-in needs --moe-runner-backend triton or marlin")
    refuse(
        {
            f"--moe-a2a-backend {exchange.value}": not exchange.is_none(),
            "AITER": utils.is_hip() and utils.get_bool_env_var("SGLANG_USE_AITER"),
            "LoRA": lora.enable_lora or lora.lora_paths,
            "expert load balancing": options.moe.enable_eplb or options.moe.elastic_ep_backend,
            "weights that are fetched from other ranks": parallel.dwdp_size > 1,
            # With it, a model may pass FP8 rows beside a `hidden_states` that was never written.
            "context parallelism": parallel.enable_prefill_cp,
            "offloaded weights": options.offload.cpu_offload_gb > 0 or options.offload.offload_group_size > 0,
            # There, some models apply the scale themselves.
            "a routing scale on a device that is not NVIDIA's": routing_scale(layer) != 1 and not utils.is_cuda(),
        }
    )


def describe(layer: Any) -> Description:
    by_class(LAYERS, layer, "sglang")
    config, schedule = layer.moe_runner_config, runtime_context.get_schedule()
    check_server(layer)
    check_fields(config, FIELDS)
    refuse({"no fixed number of experts for each token": config.top_k is None})
    key = config.activation, config.is_gated, config.gemm1_alpha, config.gemm1_beta, config.gemm1_clamp_limit
    if key not in ACTIVATIONS:
        raise Unsupported("its activation is {} with is_gated={}, alpha={}, beta={} and limit={}".format(*key))
    chunk = schedule.chunked_prefill_size or 0
    return Description(
        storage=storage_of(layer),
        dtype=config.params_dtype,
        hidden=layer.hidden_size_unpadded,
        intermediate=config.intermediate_size_per_partition,
        top_k=config.top_k,
        activation=ACTIVATIONS[key],
        # The flag is true by default, and has a meaning only for this activation.
        is_interleaved=ACTIVATIONS[key] == "swiglu_oai" and config.gate_up_interleaved,
        has_bias=layer.with_bias,
        is_batch_invariant=runtime_context.get_exec().deterministic.enable_deterministic_inference,
        most_tokens=chunk if chunk > 0 else schedule.max_prefill_tokens,
    )


class Overrides:
    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput

        # With expert parallelism, the dispatcher has already made the ids local, and -1 for other ranks' experts.
        routing, scale = dispatch_output.topk_output, routing_scale(layer)
        weights = routing.topk_weights if scale == 1 else routing.topk_weights.float() * scale
        return StandardCombineInput(layer.tilewright(layer, dispatch_output.hidden_states, weights, routing.topk_ids))


@functools.cache
def install() -> None:
    # SGLang shows every logger at INFO, where ours has several lines for each new number of tokens.
    if (logger := logging.getLogger("tilewright")).level == logging.NOTSET:
        logger.setLevel(logging.WARNING)
    engine = Engine("sglang", "SGLang", BYPASSING_MODELS, describe, lambda _: None, Overrides)
    HookRegistry.register(
        "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.__init__",
        lambda _result, layer, *_arguments, **_keywords: engine.watch(layer),
        HookType.AFTER,
    )
