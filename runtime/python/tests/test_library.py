"""`gemm` and `fused_experts` give the right answer in every format and for every kind of tensor."""

import pytest
import torch
from support import DEVICE, FORMATS, Layer, assert_close, randn, weights

import tilewright

ROUNDING = {"fp8_block": 4e-2, "fp8_channel": 4e-2, "int8": 1.5e-2}


@pytest.mark.parametrize("format", FORMATS)
def test_gemm(format):
    given, w = weights(format, "w", 200, 256)
    dtype = torch.float16 if format == "f16" else torch.bfloat16
    a, bias = randn(7, 256, dtype=dtype), randn(200, dtype=dtype)
    out = tilewright.gemm(a, **given, bias=bias)
    assert (out.dtype, out.device) == (dtype, a.device)
    # The reference does not round activations to 8 bits.
    assert_close(out, a.double() @ w.T + bias, ROUNDING.get(format, 1e-2))


@pytest.mark.parametrize("format", FORMATS)
def test_fused_experts(format):
    layer = Layer(format)
    inputs = layer.inputs(7)
    out = tilewright.fused_experts(**inputs, **layer.weights)
    assert out.dtype == layer.dtype
    assert_close(out, layer.reference(**inputs), 2 * ROUNDING[format] if format in ROUNDING else 1e-2)


def test_quantised_activations_and_an_unrounded_result():
    given, w = weights("fp8_block", "w", 200, 256)
    a, scale = randn(7, 256, dtype=torch.float8_e4m3fn), 1 + randn(7, 2, dtype=torch.float32).abs()
    out = torch.full((7, 200), torch.nan, device=DEVICE)
    assert tilewright.gemm(a, **given, a_scale=scale, out=out) is out
    assert_close(out, a.double() * scale.repeat_interleave(128, 1) @ w.T, 1e-3)


def test_pytorchs_own_types_for_mxfp4():
    (given, _), a = weights("mxfp4", "w", 200, 256), randn(7, 256)
    w, scale = given["w"].view(torch.float4_e2m1fn_x2), given["w_scale"].view(torch.float8_e8m0fnu)
    assert torch.equal(tilewright.gemm(a, w, w_scale=scale), tilewright.gemm(a, **given))


def test_gpt_oss_layer_after_prepare():
    def activation(gate, up):
        gate = gate.clamp(max=7)
        return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)

    def published(tensor):
        return torch.stack(tensor.chunk(2, 1), 2).flatten(1, 2)

    layer, bias = Layer("mxfp4"), randn(4, 256)
    inputs, given = layer.inputs(7), dict(layer.weights)
    given["w13"] = tilewright.prepare(published(given["w13"]).view(4, 256, 8, 16))
    given["w2"] = given["w2"].view(4, 256, -1, 16)
    given["w13_scale"] = tilewright.prepare(published(given["w13_scale"]))
    given["w13_bias"] = tilewright.prepare(published(bias))
    out = tilewright.fused_experts(**inputs, **given, activation="swiglu_oai")
    assert_close(out, layer.reference(**inputs, activation=activation, w13_bias=bias))


@pytest.mark.parametrize("tokens", [0, 1, 7, 300])
def test_int64_ids_do_not_wrap_around(tokens):
    layer = Layer()
    inputs = layer.inputs(tokens)
    ids = inputs["topk_ids"] = inputs["topk_ids"].long()
    ids[0::3, 0] += 1 << 32
    ids[1::3, 1] = -1
    ids[2::3, 0] -= 1 << 32
    assert_close(tilewright.fused_experts(**inputs, **layer.weights), layer.reference(**inputs))


def test_an_expert_map():
    layer = Layer()
    inputs, experts = layer.inputs(7), torch.tensor([3, -1, 0, 2], dtype=torch.int32, device=DEVICE)
    out = tilewright.fused_experts(**inputs, **layer.weights, expert_map=experts)
    assert_close(out, layer.reference(**inputs | {"topk_ids": experts[inputs["topk_ids"]]}))


@pytest.mark.parametrize("m, n, k", [(0, 64, 64), (3, 0, 64), (3, 64, 0)])
def test_empty_tensors(m, n, k):
    assert torch.equal(tilewright.gemm(randn(m, k), randn(n, k)), randn(m, n) * 0)


def test_views_that_start_anywhere():
    def shifted(tensor):
        return torch.cat((tensor.flatten()[:1], tensor.flatten()))[1:].view(tensor.shape)

    layer = Layer()
    inputs = layer.inputs(7)
    for ids in (inputs["topk_ids"], inputs["topk_ids"].long()):
        given = inputs | layer.weights | {"topk_ids": ids}
        out = tilewright.fused_experts(**{name: shifted(tensor) for name, tensor in given.items()})
        assert_close(out, layer.reference(**inputs))


def test_out_may_be_a_part_of_a_tensor():
    a, w, whole = randn(7, 256), randn(200, 256), randn(9, 200)
    before = whole.clone()
    tilewright.gemm(a, w, out=whole[1:8])
    assert_close(whole[1:8], a.double() @ w.double().T)
    assert torch.equal(whole[::8], before[::8])


def test_a_launch_is_reused_only_for_its_own_addresses_shapes_and_types():
    memory, ws = randn(8, 256), [randn(200, 256) for _ in range(3)]
    for _ in range(2):
        for w in ws:
            for a in (memory[:7], memory[1:], memory[:5]):
                assert_close(tilewright.gemm(a, w), a.double() @ w.double().T)
            a, half = memory[:7].view(torch.float16), w.view(torch.float16)
            assert_close(tilewright.gemm(a, half), a.double() @ half.double().T)
            w.copy_(randn(200, 256))


def test_more_addresses_than_are_remembered():
    a, w = randn(2100, 64), randn(64, 64)
    assert_close(torch.cat([tilewright.gemm(row, w) for row in a.split(1)]), a.double() @ w.double().T)


def test_settings_reach_the_op():
    a, w = randn(40, 256), randn(200, 256)
    whole, first = (tilewright.gemm(rows, w, batch_invariant=True) for rows in (a, a[:1]))
    assert torch.equal(whole[:1], first)
    with pytest.raises(ValueError, match="no setting `batch_invariance`"):
        tilewright.gemm(a, w, batch_invariance=True)


def test_int8_sums_are_exact_past_what_float32_holds():
    a, w = (torch.full((rows, 4096), 127, dtype=torch.int8, device=DEVICE) for rows in (2, 8))
    a[:, 2048:], w[:, -1] = -127, 126
    scales = {name: torch.ones(rows, 1, device=DEVICE) for name, rows in (("a_scale", 2), ("w_scale", 8))}
    assert (tilewright.gemm(a, w, **scales, out=torch.empty(2, 8, device=DEVICE)) == 127).all()


def test_a_group_of_int4_must_divide_the_row():
    given, _ = weights("int4", "w", 8, 192)
    for columns, cause in ((12, "`group_size` is 16"), (5, "`group_size` is 39")):
        with pytest.raises(ValueError, match=cause):
            tilewright.gemm(randn(2, 192), given["w"], w_scale=randn(8, columns))
    with pytest.raises(ValueError, match="a multiple of 128"):
        tilewright.gemm(randn(2, 192), given["w"], w_scale=randn(8, 2), group_size=128)
