"""The plug-in for vLLM. The weights are in a `FusedMoE` in release 0.20, and in a `RoutedExperts` in 0.36."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor import utils
from vllm.model_executor.layers.fused_moe import layer as moe_layer
from vllm.platforms import current_platform

from . import VARIABLE, storage
from .checks import OAI_ALPHA, OAI_LIMIT, Unsupported, by_class, check_fields, check_loader, refuse
from .storage import Storage
from .takeover import Engine
from .weights import Description

LAYERS = dict.fromkeys(["FusedMoE", "RoutedExperts", "GptOssRoutedExperts"])
BYPASSING_MODELS = {
    *("beam", "deepseek_v4", "deepseek_v41", "ergo", "flint", "glm5next", "inkling", "inkling2", "kimi_k3"),
    *("minimax_m3", "mistral", "muse_spark", "nemotron_shortcut", "qwen4_exp", "step5", "zaya"),
}
# The fields of `FusedMoEConfig` that `describe` reads, or that concern only the code around the experts.
FIELDS = {
    *("num_experts", "num_local_experts", "num_logical_experts", "experts_per_token", "in_dtype", "device"),
    *("hidden_dim", "hidden_dim_unpadded", "intermediate_size", "intermediate_size_per_partition"),
    *("intermediate_size_per_partition_unpadded", "max_num_tokens", "max_capture_size", "has_bias", "moe_backend"),
    *("activation", "is_act_and_mul", "swiglu_alpha", "swiglu_beta", "swiglu_limit", "moe_parallel_config"),
    *("routing_method", "router_logits_dtype", "has_hash_routing", "require_decomposed_backend", "disable_inplace"),
    *("shared_expert_prefix", "skip_final_all_reduce", "elastic_ep_max_dp_size"),
}
# Each has the name of our activation, and whether gate and up rows alternate. The keys hold alpha, beta and the limit.
ACTIVATIONS = {
    ("silu", None, None, None): ("swiglu", False),
    ("gelu", None, None, None): ("gelu", False),
    ("gelu_tanh", None, None, None): ("gelu_tanh", False),
    ("relu2_no_mul", None, None, None): ("relu2", False),
    ("swigluoai", None, None, None): ("swiglu_oai", True),
    ("swigluoai_uninterleave", OAI_ALPHA, 1.0, OAI_LIMIT): ("swiglu_oai", False),
}


def compressed_int4(method: Any, layer: Any) -> Storage:
    weights = method.weight_quant
    return storage.compressed_int4(method, weights.symmetric, weights.actorder, layer.w13_weight_packed.is_transposed)


def gpt_oss_mxfp4(_method: Any, layer: Any) -> Storage:
    """This method gives its kernels gpt-oss's constants, whatever the layer's activation is."""
    refuse({"gpt-oss's MXFP4 method with another activation": layer.activation.value != "swigluoai"})
    return storage.MXFP4


def modelopt_nvfp4(method: Any, _layer: Any) -> Storage:
    refuse({"compressed NVFP4 scales": getattr(method, "csf_scales", False)})
    return storage.MODELOPT_NVFP4


METHODS: dict[str, Callable[[Any, Any], Storage]] = {
    "UnquantizedFusedMoEMethod": lambda *_: storage.UNQUANTIZED,
    "Fp8MoEMethod": lambda method, _: storage.block_fp8(method.weight_block_size, storage.SCALED_INV),
    "GptOssMxfp4MoEMethod": gpt_oss_mxfp4,
    "Mxfp4MoEMethod": lambda *_: storage.MXFP4,
    "PackedMxfp4MoEMethod": lambda *_: storage.PACKED_MXFP4,
    "ModelOptNvFp4FusedMoE": modelopt_nvfp4,
    "ModelOptMxFp8FusedMoE": lambda *_: storage.MXFP8,
    "CompressedTensorsW8A8Fp8MoEMethod": lambda method, _: storage.compressed_fp8(method),
    "CompressedTensorsW8A8Int8MoEMethod": lambda *_: storage.INT8,
    "CompressedTensorsW8A8Mxfp8MoEMethod": lambda *_: storage.MXFP8,
    "CompressedTensorsW4A4Mxfp4MoEMethod": lambda *_: storage.PACKED_MXFP4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda *_: storage.PACKED_NVFP4,
    "CompressedTensorsWNA16MoEMethod": compressed_int4,
    "CompressedTensorsWNA16MarlinMoEMethod": compressed_int4,
    "GPTQMarlinMoEMethod": lambda method, _: storage.gptq(method.quant_config),
    "AutoGPTQMoEMethod": lambda method, _: storage.gptq(method.quant_config),
    "AWQMarlinMoEMethod": lambda method, _: storage.awq(method.quant_config),
    "AutoAWQMoEMethod": lambda method, _: storage.awq(method.quant_config),
}


def describe(layer: Any, settings: Any) -> Description:
    """`settings` is the `VllmConfig` under which the layer was built."""
    by_class(LAYERS, layer, "vllm")
    config, parallel, offload = layer.moe_config, layer.moe_config.moe_parallel_config, settings.offload_config
    fused_shared = getattr(layer, "expert_map_manager", layer).num_fused_shared_experts
    check_fields(config, FIELDS)
    check_loader(settings.load_config.load_format)
    refuse(
        {
            "a device that is neither NVIDIA's nor AMD's": not current_platform.is_cuda_alike(),
            f"--moe-backend {config.moe_backend}": config.moe_backend not in ("auto", "triton", "marlin"),
            "data, context or sequence parallelism": max(parallel.dp_size, parallel.pcp_size, parallel.sp_size) > 1,
            "expert load balancing": parallel.enable_eplb,
            "AITER": layer.rocm_aiter_fmoe_enabled,
            "offloaded weights": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            "weights that were processed before loading": getattr(utils, "is_weights_pre_processed", bool)(),
            "shared experts fused with the routed ones": fused_shared,
            "routing weights on the experts' input": layer.apply_router_weight_on_input,
        }
    )
    constants = [getattr(layer, f"swiglu_{name}", None) for name in ("alpha", "beta", "limit")]
    if (key := (layer.activation.value, *constants)) not in ACTIVATIONS:
        raise Unsupported("its activation is {} with alpha={}, beta={} and limit={}".format(*key))
    activation, is_interleaved = ACTIVATIONS[key]
    return Description(
        storage=by_class(METHODS, layer.quant_method, "vllm")(layer.quant_method, layer),
        dtype=config.in_dtype,
        hidden=config.hidden_dim_unpadded,
        intermediate=config.intermediate_size_per_partition_unpadded,
        top_k=config.experts_per_token,
        activation=activation,
        is_interleaved=is_interleaved,
        has_bias=config.has_bias,
        is_batch_invariant=envs.VLLM_BATCH_INVARIANT,
        most_tokens=config.max_num_tokens,
    )


class Overrides:
    """With no kernel of its own in the method, vLLM routes, runs the shared experts and reduces around `apply`."""

    is_monolithic = False
    skip_forward_padding = True
    has_unpadded_output = False

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, routing_tables: object = None) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: object = None,
        shared_experts_input: object = None,
    ) -> torch.Tensor:
        return layer.tilewright(layer, x, topk_weights, topk_ids, layer.expert_map)


@functools.cache
def install() -> None:
    # vLLM puts the variables that it knows in the key of its compile cache, and copies them to its Ray workers.
    envs.environment_variables[VARIABLE] = lambda: os.environ.get(VARIABLE)
    # `register_oot` would miss the layer's subclasses, and only one plug-in in a process can use it for a class.
    kind = getattr(moe_layer, "RoutedExperts", None) or moe_layer.FusedMoE
    build = kind.__init__

    @functools.wraps(build)
    def build_and_watch(layer: Any, *arguments: Any, **keywords: Any) -> None:
        build(layer, *arguments, **keywords)
        described = functools.partial(describe, settings=get_current_vllm_config())
        Engine("vllm", "vLLM", BYPASSING_MODELS, described, lambda it: it.expert_map, Overrides).watch(layer)

    kind.__init__ = build_and_watch
