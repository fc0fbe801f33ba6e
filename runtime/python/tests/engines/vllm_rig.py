"""Builds, loads and calls vLLM's own MoE layer on the CPU, while vLLM believes that it has an H100."""

import contextlib
import functools
import importlib
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import vllm.platforms
import vllm.plugins
from checkpoints import EXPERTS, HIDDEN, TOP_K
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum


class Hopper(Platform):
    _enum, device_name, device_type, dispatch_key, dist_backend = PlatformEnum.CUDA, "cpu", "cpu", "CPU", "gloo"

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 132

    @classmethod
    def supports_fp8(cls):
        return True


# vLLM's other modules read the platform as they are imported.
vllm.platforms.current_platform = Hopper()
# These are questions to its CUDA extension, which cannot be loaded here.
for question in (
    "scaled_mm_supports_fp8",
    "scaled_mm_supports_block_fp8",
    "scaled_mm_supports_fp4",
    "group_gemm_supported",
):
    setattr(torch.ops._C, f"cutlass_{question}", lambda capability: False)
sys.modules["vllm.vllm_flash_attn"] = mock.MagicMock()
# In a server, too, the plug-in is the first to import the MoE layer.
vllm.plugins.load_general_plugins()

from vllm import config as configs  # noqa: E402
from vllm import distributed, forward_context  # noqa: E402
from vllm.model_executor.layers import activation, fused_moe, quantization  # noqa: E402
from vllm.model_executor.model_loader.utils import process_weights_after_loading  # noqa: E402

NAME, IS_OLD = "vllm", vllm.__version__.startswith("0.20")
MODELS = ["model_executor/models", "models"]
# This one reads the weights only on Intel's GPUs.
HARMLESS_MODELS = set() if IS_OLD else {"qwen3_5"}
BACKEND = "kernel_config.moe_backend"
MOST_TOKENS = "scheduler_config.max_num_batched_tokens"
packers = importlib.import_module("vllm.model_executor.layers.quantization.utils.quant_utils")
KINDS = [
    *("bf16", "f16", "fp8", "gptq", "awq", "modelopt_nvfp4", "compressed_fp8_block"),
    *("compressed_fp8_channel", "compressed_int8", "compressed_mxfp4", "compressed_mxfp8", "compressed_nvfp4"),
    "compressed_int4",
    # The old release cannot build these layers itself.
    *([] if IS_OLD else ["compressed_int4_zero", "modelopt_mxfp8"]),
]
GPT_OSS = {"activation": "swigluoai", "has_bias": True}


def gpt_oss_activation(both):
    return activation.SwigluOAIAndMul.forward_native(SimpleNamespace(alpha=1.702, limit=7.0), both)


def start():
    with configs.set_current_vllm_config(configs.VllmConfig()):
        distributed.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        distributed.initialize_model_parallel()


def quantization_config(config):
    if config is None:
        return None
    names = {"gptq": "gptq_marlin", "awq": "awq_marlin", "mxfp4": "gpt_oss_mxfp4"}
    name = names.get(config["quant_method"], config["quant_method"])
    if name == "modelopt":
        name = {"NVFP4": "modelopt_fp4", "MXFP8": "modelopt_mxfp8"}[config["quantization"]["quant_algo"]]
    return quantization.get_quantization_config(name).from_config(dict(config))


@contextlib.contextmanager
def as_rank(rank, is_expert_parallel):
    """One of two ranks, whose result is not reduced with the other's."""
    with (
        mock.patch.multiple(distributed.get_tp_group(), world_size=2, rank_in_group=rank),
        mock.patch.object(distributed.get_tp_group(), "all_reduce", lambda tensor: tensor),
    ):
        yield {"settings": {"parallel_config.enable_expert_parallel": is_expert_parallel}}


class Built:
    """`settings` are fields of the `VllmConfig`, and `options` go to the layer."""

    def __init__(self, checkpoint, settings=None, **options):
        self.config = configs.VllmConfig()
        for path, value in ({MOST_TOKENS: 1} | (settings or {})).items():
            *owners, name = path.split(".")
            setattr(functools.reduce(getattr, owners, self.config), name, value)
        factory = fused_moe.FusedMoE if IS_OLD else fused_moe.FusedMoEFactory
        with configs.set_current_vllm_config(self.config):
            self.module = factory(
                num_experts=EXPERTS,
                top_k=TOP_K,
                hidden_size=getattr(checkpoint, "hidden", HIDDEN),
                intermediate_size=checkpoint.intermediate,
                params_dtype=checkpoint.dtype,
                quant_config=quantization_config(checkpoint.config),
                prefix="model.layers.0.mlp.experts",
                # vLLM's own routing is a CUDA kernel.
                custom_routing_function=lambda **_: self.routing,
                **options,
            )
        self.layer = self.module if IS_OLD else self.module.routed_experts

    def load(self, checkpoint):
        checkpoint.load(self.layer)

    def finish_loading(self):
        model_config = mock.MagicMock(quantization=None)
        with configs.set_current_vllm_config(self.config):
            process_weights_after_loading(torch.nn.Sequential(self.module), model_config, torch.device("cpu"))
            if IS_OLD and hasattr(self.layer, "tilewright"):
                self.layer.maybe_init_modular_kernel()

    def __call__(self, x, topk_weights, topk_ids):
        self.routing = topk_weights, topk_ids
        with configs.set_current_vllm_config(self.config), forward_context.set_forward_context(None, self.config):
            return self.module(x.clone(), torch.zeros(len(x), EXPERTS))
