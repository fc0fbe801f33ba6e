"""A small MoE layer as each kind of checkpoint publishes it, with the exact values of its weights."""

import torch
from compressed_tensors.compressors import pack_to_int32
from support import Layer, silu_and_mul, weights

EXPERTS, HIDDEN, INTERMEDIATE, TOP_K, GROUP = 4, 256, 128, 2, 64


def compressed(format, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"all": group}, "ignore": []}


def numbers(bits, type, strategy, **more):
    return {"num_bits": bits, "type": type, "strategy": strategy, "symmetric": True, "dynamic": False} | more


def compressed_int4(**more):
    return compressed("pack-quantized", numbers(4, "int", "group", group_size=GROUP) | more)


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quantization": {"quant_algo": algorithm, "exclude_modules": []} | more}


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
MX = {"group_size": 32, "scale_dtype": "torch.uint8"}
# Each kind has its format, and the `quantization_config` of its config.json.
KINDS = {
    "bf16": ("bf16", None),
    "f16": ("f16", None),
    "fp8": ("fp8_block", FP8),
    "mxfp8": ("mxfp8", FP8 | {"quant_method": "mxfp8", "weight_block_size": [1, 32]}),
    "w8a8_fp8": ("fp8_channel", {"quant_method": "w8a8_fp8"}),
    "w8a8_int8": ("int8", {"quant_method": "w8a8_int8"}),
    "gptq": ("int4", GPTQ),
    "awq": ("int4", {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}),
    "modelopt_nvfp4": ("nvfp4", modelopt("NVFP4", group_size=16, kv_cache_quant_algo=None)),
    "modelopt_mxfp8": ("mxfp8", modelopt("MXFP8", kv_cache_quant_algo=None)),
    "compressed_fp8_block": (
        "fp8_block",
        compressed(
            "float-quantized",
            numbers(8, "float", "block", block_structure=[128, 128]),
            numbers(8, "float", "group", group_size=128, dynamic=True),
        ),
    ),
    "compressed_fp8_channel": (
        "fp8_channel",
        compressed("float-quantized", numbers(8, "float", "channel"), numbers(8, "float", "token", dynamic=True)),
    ),
    "compressed_int8": (
        "int8",
        compressed("int-quantized", numbers(8, "int", "channel"), numbers(8, "int", "token", dynamic=True)),
    ),
    "compressed_mxfp4": ("mxfp4", compressed("mxfp4-pack-quantized", numbers(4, "float", "group", **MX))),
    "compressed_mxfp8": ("mxfp8", compressed("mxfp8-quantized", numbers(8, "float", "group", **MX))),
    "compressed_nvfp4": (
        "nvfp4",
        compressed("nvfp4-pack-quantized", numbers(4, "float", "tensor_group", group_size=16)),
    ),
    "compressed_int4": ("int4", compressed_int4()),
    "compressed_int4_zero": ("int4", compressed_int4(symmetric=False)),
}


def int4_matrix(kind, packers, n, k):
    """The codes are packed by the libraries that write and read such checkpoints."""
    codes, groups = torch.randint(16, (n, k)), (n, k // GROUP)
    scale = ((0.2 + torch.rand(groups)) / 64).bfloat16()
    zero = torch.randint(4, 12, groups) if kind in ("awq", "compressed_int4_zero") else torch.full(groups, 8)
    values = (codes.double() - zero.repeat_interleave(GROUP, 1)) * scale.repeat_interleave(GROUP, 1)
    if kind == "gptq":
        return {"qweight": packers.pack_rows(codes.T, 4, k, n), "scales": scale.T}, values
    if kind == "awq":
        qweight, qzeros = (packers.awq_pack(it.T.contiguous(), 4, *it.T.shape) for it in (codes, zero))
        return {"qweight": qweight, "scales": scale.T, "qzeros": qzeros}, values
    tensors = {"weight_packed": pack_to_int32((codes - 8).char(), 4), "weight_scale": scale}
    if kind == "compressed_int4_zero":
        tensors["weight_zero_point"] = pack_to_int32((zero - 8).char(), 4, packed_dim=0)
    return tensors, values


def matrix(kind, packers, n, k):
    """The tensors of one projection of one expert, by the last part of their names, and its values."""
    format, is_compressed = KINDS[kind][0], kind.startswith("compressed")
    if format == "int4":
        return int4_matrix(kind, packers, n, k)
    given, values = weights(format, "w", n, k)
    tensors = {"weight_packed" if is_compressed and "fp4" in format else "weight": given["w"]}
    if "w_scale" in given:
        tensors["weight_scale_inv" if kind in ("fp8", "mxfp8") else "weight_scale"] = given["w_scale"]
    if format == "nvfp4":
        second = given["w_scale_2"]
        tensors |= {"weight_global_scale": 1 / second} if is_compressed else {"weight_scale_2": second}
    return tensors, values


class Checkpoint(Layer):
    """`tensors` holds each expert's gate, down and up projections, which the engines call w1, w2 and w3."""

    def __init__(self, kind, packers, is_gated=True, intermediate=INTERMEDIATE):
        self.format, self.config = KINDS[kind]
        self.dtype, self.intermediate = torch.float16 if kind == "f16" else torch.bfloat16, intermediate
        self.tensors, values = {}, {}
        for expert in range(EXPERTS):
            for shard in ["w1", "w2", "w3"][: 2 + is_gated]:
                shape = (HIDDEN, intermediate) if shard == "w2" else (intermediate, HIDDEN)
                self.tensors[expert, shard], values[expert, shard] = matrix(kind, packers, *shape)
        self.w2 = torch.stack([values[expert, "w2"] for expert in range(EXPERTS)])
        firsts = ["w1", "w3"][: 1 + is_gated]
        self.w13 = torch.stack([torch.cat([values[expert, it] for it in firsts]) for expert in range(EXPERTS)])

    def load(self, layer):
        """Passes each tensor to the engine's loader, as its models do."""
        for (expert, shard), tensors in self.tensors.items():
            for suffix, tensor in tensors.items():
                name = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
                parameter = getattr(layer, name)
                parameter.weight_loader(parameter, tensor, f"experts.{name}", shard, expert)

    # SGLang's activations would otherwise be compiled, which takes 20 seconds.
    @torch.compiler.set_stance("force_eager")
    def expected(self, inputs, activation=None, experts=range(EXPERTS), columns=slice(None)):
        """`activation` takes all of the first product. One rank has only some `experts`, or some `columns` of w2."""
        x, out = inputs["x"].double(), 0
        for expert in experts:
            both = x @ self.w13[expert].T + self.bias("w13", expert)
            hidden = activation(both) if activation else silu_and_mul(*both.chunk(2, 1))
            share = (inputs["topk_weights"] * (inputs["topk_ids"] == expert)).sum(1, keepdim=True)
            out += share * (hidden[:, columns] @ self.w2[expert][:, columns].T + self.bias("w2", expert))
        return out

    def bias(self, matrix, expert):
        return 0

    @property
    def limit(self):
        """The formats that quantise activations have a larger error."""
        return 8e-2 if self.format in ("fp8_block", "fp8_channel", "int8") else 1.5e-2


class GptOss(Checkpoint):
    """gpt-oss has one tensor for all experts, with biases, and with gate and up rows that alternate.

    Its sizes are not round, so the engines pad them for their MXFP4 kernels.
    """

    hidden = 160

    def __init__(self, format, intermediate=160):
        self.format, self.dtype, self.intermediate = format, torch.bfloat16, intermediate
        self.config = {"quant_method": "mxfp4"} if format == "mxfp4" else None
        first, self.w13 = weights(format, "w13_weight", EXPERTS, 2 * self.intermediate, self.hidden)
        second, self.w2 = weights(format, "w2_weight", EXPERTS, self.hidden, self.intermediate)
        biases = {"w13_bias": 4 * torch.randn(self.w13.shape[:2]), "w2_bias": torch.randn(self.w2.shape[:2])}
        self.tensors = first | second | {name: bias.bfloat16() for name, bias in biases.items()}

    def load(self, layer):
        """The engines' loaders put each of these tensors in the corner of its parameter."""
        for name, tensor in self.tensors.items():
            parameter = getattr(layer, name if hasattr(layer, name) else name.replace("_bias", "_weight_bias"))
            parameter.data[tuple(map(slice, tensor.shape))] = tensor

    def inputs(self, tokens):
        inputs = super().inputs(tokens)
        return inputs | {"x": inputs["x"][:, : self.hidden].contiguous()}

    def bias(self, matrix, expert):
        return self.tensors[f"{matrix}_bias"][expert].double()
