"""Builds, loads and calls SGLang's own MoE layer on the CPU."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from checkpoints import EXPERTS, HIDDEN, TOP_K
from sglang.srt import plugins, runtime_context
from sglang.srt.layers import moe, quantization
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization import mxfp4, utils
from sglang.srt.model_loader.loader import DefaultModelLoader

NAME = "sglang"
MODELS = ["srt/models"]
# These read the weights' shapes or their scales' flags, or read the weights only under a runner that is refused.
HARMLESS_MODELS = {"bailing_moe_linear", "deepseek_common", "deepseek_v2", "dots3_common", "nemotron_h"}
BACKEND = "moe_runner_backend"
MOST_TOKENS = "chunked_prefill_size"
KINDS = [
    *("bf16", "f16", "fp8", "mxfp8", "w8a8_fp8", "w8a8_int8", "gptq", "awq", "modelopt_nvfp4"),
    *("compressed_fp8_block", "compressed_fp8_channel", "compressed_mxfp4", "compressed_nvfp4", "compressed_int4"),
]
GPT_OSS = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "with_bias": True}


def awq_pack(codes, bits, k, n):
    """SGLang has no packer for AWQ. The cases for vLLM use vLLM's."""
    return utils.pack_cols(codes.view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].view(k, n), bits, k, n)


packers = SimpleNamespace(pack_rows=utils.pack_rows, awq_pack=awq_pack)


def gpt_oss_activation(both):
    return fused_moe.swiglu_gpt_oss_sigmoid_alpha(both, 1.702, 7.0)


def start():
    plugins.load_plugins()
    # These ask the GPU.
    mock.patch("sglang.srt.layers.quantization.awq.awq.verify_marlin_supported").start()
    mock.patch("sglang.srt.layers.quantization.awq.awq.check_moe_marlin_supports_layer").start()
    mock.patch("sglang.srt.layers.moe.token_dispatcher.standard.get_device", lambda: "cpu").start()


def quantization_config(config):
    if config is None:
        return None
    # SGLang lists this one only where there is a GPU.
    if config["quant_method"] == "mxfp4":
        return mxfp4.Mxfp4Config.from_config(config)
    names = {"gptq": "gptq_marlin", "awq": "awq_marlin", "modelopt": "modelopt_fp4"}
    name = names.get(config["quant_method"], config["quant_method"])
    return quantization.get_quantization_config(name).from_config(config | {"packed_modules_mapping": {}})


@contextlib.contextmanager
def as_rank(rank, is_expert_parallel):
    kind = "moe_ep" if is_expert_parallel else "moe_tp"
    yield {
        "ranks": {
            "tp_size": 2,
            "tp_rank": rank,
            "attn_tp_size": 2,
            "attn_tp_rank": rank,
            f"{kind}_size": 2,
            f"{kind}_rank": rank,
        }
    }


class Built:
    """`settings` are arguments of the server, and `options` go to the layer."""

    def __init__(self, checkpoint, settings=None, ranks=None, **options):
        self.settings = {MOST_TOKENS: 1, "device": "cpu"} | (settings or {})
        if checkpoint.format == "nvfp4":
            self.settings.setdefault(BACKEND, "marlin")
        self.ranks = {"moe_ep_size": 1, "moe_ep_rank": 0, "moe_tp_size": 1, "moe_tp_rank": 0} | (ranks or {})
        with self.server():
            self.layer = FusedMoE(
                num_experts=EXPERTS,
                top_k=TOP_K,
                hidden_size=getattr(checkpoint, "hidden", HIDDEN),
                intermediate_size=checkpoint.intermediate,
                layer_id=0,
                params_dtype=checkpoint.dtype,
                quant_config=quantization_config(checkpoint.config),
                prefix="model.layers.0.mlp.experts",
                # Otherwise compressed-tensors' MXFP4 has the method of gpt-oss, which has its own cases.
                serves_fused_mxfp4=False,
                **options,
            )

    @contextlib.contextmanager
    def server(self):
        with (
            runtime_context.get_context().override_server_args(**self.settings),
            runtime_context.get_parallel().override(
                tp_group=SimpleNamespace(world_size=self.ranks.get("tp_size", 1)), **self.ranks
            ),
        ):
            moe.initialize_moe_config()
            yield

    def load(self, checkpoint):
        with self.server():
            checkpoint.load(self.layer)

    def finish_loading(self):
        with self.server():
            DefaultModelLoader.postprocess_weights(torch.nn.Sequential(self.layer), torch.device("cpu"))

    def __call__(self, x, topk_weights, topk_ids):
        with self.server():
            return self.layer(x.clone(), StandardTopKOutput(topk_weights, topk_ids, None))
