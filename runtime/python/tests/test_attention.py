"""The attention functions, on caches and tables as vLLM and SGLang hold them."""

import itertools

import pytest
import torch
import torch._inductor.config
from support import DEVICE, E2M1, assert_close, needs_gpu, randn
from torch._dynamo.testing import CompileCounterWithBackend

import tilewright

PAGES, PAGE, KV_HEADS, HEADS, D = 12, 16, 2, 6, 64
FP8 = torch.float8_e4m3fn


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


class Batch:
    """Sequences on shuffled pages. The table is a slice of a wider one, and `q` of a fused projection."""

    def __init__(self, lengths=(40, 1, 33), counts=(17, 1, 5), heads=HEADS, d=D):
        self.lengths, self.bounds = ints(lengths), ints([0, *itertools.accumulate(counts)])
        self.pages = torch.randperm(PAGES, device=DEVICE).int().view(len(lengths), -1)[:, :3]
        self.q = randn(sum(counts), heads + 2, d)[:, :heads]

    def reference(self, keys, values, scale=D**-0.5, causal=True, window=0, soft_cap=0, sinks=None):
        """The output and the log-sum-exp, from caches of [pages, page, kv_heads, channels]."""
        outs, sums = [], []
        for table, length, (start, end) in zip(
            self.pages.long(), self.lengths.tolist(), itertools.pairwise(self.bounds.tolist()), strict=True
        ):
            group = self.q.shape[1] // keys.shape[2]
            k, v = (it.double()[table].flatten(0, 1)[:length].repeat_interleave(group, 1) for it in (keys, values))
            logits = torch.einsum("qhd,khd->qhk", self.q[start:end].double(), k) * scale
            logits = soft_cap * torch.tanh(logits / soft_cap) if soft_cap else logits
            positions = torch.arange(length, device=DEVICE)
            behind = positions[length - (end - start) :, None, None] - positions
            if causal:
                logits = logits.masked_fill((behind < 0) | (behind >= (window or length)), -torch.inf)
            lse = logits.logsumexp(-1) if sinks is None else logits.logsumexp(-1).logaddexp(sinks.double())
            outs.append(torch.einsum("qhk,khd->qhd", (logits - lse[..., None]).exp(), v))
            sums.append(lse)
        return torch.cat(outs), torch.cat(sums)

    def prefill(self, keys, values, **options):
        return tilewright.attention_prefill(self.q, keys, values, self.pages, self.lengths, self.bounds, **options)

    def decode(self, keys, values, **options):
        return tilewright.attention_decode(self.q, keys, values, self.pages, self.lengths, **options)


def decoding(**options):
    return Batch(counts=(1, 1, 1), **options)


def vllm(order, dtype=torch.bfloat16):
    """The second of three layers, whose axes are layers, blocks, heads, tokens and channels, laid out in this order."""
    sizes = {"L": 3, "B": PAGES, "H": KV_HEADS, "N": PAGE, "C": 2 * D}
    cache = randn(*map(sizes.get, order), dtype=dtype).permute(*map(order.index, "LBHNC"))[1]
    return cache.transpose(1, 2).split(D, dim=-1)


LAYOUTS = {
    "separate": lambda: randn(2, PAGES, PAGE, KV_HEADS, D).unbind(0),
    "alternating pages": lambda: randn(PAGES, 2, PAGE, KV_HEADS, D).unbind(1),
    "separate, heads first": lambda: randn(2, PAGES, KV_HEADS, PAGE, D).transpose(2, 3).unbind(0),
    **{order: lambda order=order: vllm(order) for order in ("LBNHC", "LBHNC", "BLNHC", "BLHNC")},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_read_in_place(layout):
    (keys, values), prefill, decode = LAYOUTS[layout](), Batch(), decoding()
    assert_close(prefill.prefill(keys, values), prefill.reference(keys, values)[0])
    decode.q, decode.pages = decode.q.contiguous(), decode.pages.contiguous()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = decode.decode(keys, values)
    assert_close(out, decode.reference(keys, values)[0])
    called = {event.name for event in profile.events()}
    assert "aten::as_strided" in called and not called & {"aten::copy_", "aten::clone", "aten::item"}


def test_sglangs_pool_of_tokens_with_and_without_pages():
    (keys, values), batch = LAYOUTS["separate"](), Batch()
    expected, pool = batch.reference(keys, values)[0], (keys.flatten(0, 1), values.flatten(0, 1))
    assert_close(batch.prefill(*pool, page=PAGE), expected)
    batch.pages = (batch.pages[:, :, None] * PAGE + ints(range(PAGE))).flatten(1)
    assert_close(batch.prefill(*pool), expected)


@pytest.mark.parametrize("options", [{"causal": False}, {"window": 9, "scale": 0.3}, {"soft_cap": 1.5}])
def test_options_with_sinks_and_the_log_sum_exp(options):
    cache, batch = vllm("LBNHC"), Batch()
    options = options | {"sinks": randn(HEADS, dtype=torch.float32)}
    given = torch.full_like(batch.q, torch.nan, memory_format=torch.contiguous_format)
    out, lse = batch.prefill(*cache, out=given, return_lse=True, most_queries=17, **options)
    expected = batch.reference(*cache, **options)
    assert out is given
    assert_close(out, expected[0])
    assert_close(lse, expected[1], 1e-5)


def test_an_fp8_cache_with_scales():
    (keys, values), batch = vllm("LBNHC", FP8), decoding()
    k_scale, v_scale = torch.tensor(0.7, device=DEVICE), torch.tensor(3.0, device=DEVICE)
    out = batch.decode(keys, values, k_scale=k_scale, v_scale=v_scale)
    assert_close(out, batch.reference(keys.double() * 0.7, values.double() * 3)[0])


def nvfp4(*shape):
    codes = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8)
    scales = (0.1 + 0.5 * torch.rand(*shape[:-1], shape[-1] // 16)).to(FP8)
    numbers = E2M1[torch.stack((codes & 15, codes >> 4), -1).flatten(-2).long()]
    return codes.to(DEVICE), scales.to(DEVICE), (numbers * scales.double().repeat_interleave(16, -1)).to(DEVICE)


def test_an_nvfp4_cache_with_its_heads_first():
    keys, values = ([it.transpose(1, 2) for it in nvfp4(PAGES, KV_HEADS, PAGE, width)] for width in (D, 32))
    batch, scales = decoding(), {"key_scales": keys[1], "value_scales": values[1]}
    compiled = torch.compile(batch.decode, backend="aot_eager", fullgraph=True)
    for decode in (batch.decode, compiled):
        assert_close(decode(keys[0], values[0], **scales), batch.reference(keys[2], values[2])[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_mla_decode_takes_each_engines_shape(dtype):
    latents, batch = randn(PAGES, PAGE, 576, dtype=dtype), decoding(heads=16, d=576)
    expected = batch.reference(latents[:, :, None], latents[:, :, None, :512], 0.07)
    for keys, page in [
        (latents, {}),
        (latents[:, None], {}),
        (latents[:, :, None], {}),
        (latents.view(-1, 1, 576), {"page": PAGE}),
    ]:
        out, lse = tilewright.mla_decode(batch.q, keys, batch.pages, batch.lengths, scale=0.07, return_lse=True, **page)
        assert_close(out, expected[0])
        assert_close(lse, expected[1], 1e-5)


@pytest.mark.parametrize("layout", ["separate", "BLHNC"])
def test_a_page_past_the_cache_gives_nan_in_its_sequence_alone(layout):
    cache, batch = LAYOUTS[layout](), decoding()
    batch.pages[0, 1], batch.pages[2, 0] = PAGES, PAGES - 1
    out = batch.decode(*cache)
    assert out[0].isnan().all() and out[1:].isfinite().all()


def test_bounds_that_fall_make_every_row_nan():
    batch = Batch()
    batch.bounds = ints([0, 17, 12, 23])
    assert batch.prefill(*LAYOUTS["separate"]()).isnan().all()


def test_settings_of_none_and_a_causal_decode_are_the_defaults():
    cache, batch = LAYOUTS["separate"](), decoding()
    assert batch.decode(*cache, causal=True, scale=None, window=None, soft_cap=None).equal(batch.decode(*cache))


def test_refusals_name_their_cause():
    (keys, values), batch = LAYOUTS["separate"](), decoding()
    for cache, options, message in [
        (vllm("LHBNC"), {}, "`keys` is .* each page should be dense"),
        ((keys, LAYOUTS["alternating pages"]()[1]), {}, "`keys` and `values` should have pages of one size"),
        ((keys, values), {"page": 8}, "`keys` has pages of 16, but `page` is 8"),
        ((keys.flatten(0, 1), values.flatten(0, 1)), {"page": 5}, "192 slots, which is no whole number"),
        ((keys.view(torch.uint8), values.view(torch.uint8)), {}, "view plain FP8 as"),
        ((keys, values.to(FP8)), {}, "tensor `values`"),
        (randn(2, PAGES, PAGE, 4, D), {}, "a multiple of 4 heads"),
        ((keys, values), {"sinks": randn(5, dtype=torch.float32)}, "`sinks` is \\[5\\]"),
        ((keys, values), {"k_scale": torch.ones(1, device=DEVICE)}, "takes no tensor `k_scale`"),
        ((keys, values), {"k_scale": 1.0}, "`k_scale` should be a tensor"),
        ((keys, values), {"soft_cap": -1.0}, "`soft_cap` must be a positive number"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            batch.decode(*cache, **options)
    batch.bounds = batch.bounds[:-1]
    with pytest.raises(ValueError, match="`query_bounds` has 3 elements"):
        batch.prefill(keys, values)


@torch._inductor.config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False})
def test_inductor_keeps_a_caches_strides_and_any_number_of_tokens():
    def model(q, cache, pages, lengths, bounds, out):
        keys, values = cache.transpose(1, 2).split(D, dim=-1)
        most = q.shape[0]
        _, lse = tilewright.attention_prefill(
            q * 2, keys, values, pages, lengths, bounds, out=out, return_lse=True, most_queries=most, causal=False
        )
        return lse, tilewright.attention_decode(out[:3], keys, values, pages, lengths, scale=0.2) * 2

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    cache = randn(PAGES, 3, PAGE, KV_HEADS, 2 * D)[:, 1].transpose(1, 2)
    for count in (17, 20, 9):
        batch = Batch(counts=(count, 1, 5))
        q, ours, eager = batch.q.contiguous(), randn(*batch.q.shape), randn(*batch.q.shape)
        torch._dynamo.mark_dynamic(q, 0)
        torch._dynamo.mark_dynamic(ours, 0)
        tensors = q, cache, batch.pages, batch.lengths, batch.bounds
        assert all(map(torch.equal, compiled(*tensors, ours), model(*tensors, eager)))
        assert torch.equal(ours, eager)
    assert counter.frame_count == 1


def test_a_query_with_a_gradient_compiles_and_has_no_backward_pass():
    latents, batch = randn(PAGES, PAGE, 80), decoding(d=80)
    q = torch.nn.Parameter(batch.q.contiguous())

    def model(pages):
        return tilewright.mla_decode(q, latents, pages, batch.lengths, scale=0.1, value_dim=64)

    for run in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        out = run(batch.pages)
        assert_close(out, batch.reference(latents[:, :, None], latents[:, :, None, :64], 0.1)[0])
        with pytest.raises(RuntimeError, match="no backward pass"):
            out.sum().backward()


@needs_gpu
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_a_graph_replays_for_new_lengths_and_pages(phase):
    cache, batch, graph = vllm("LBNHC"), Batch() if phase == "prefill" else decoding(), torch.cuda.CUDAGraph()
    getattr(batch, phase)(*cache)
    with torch.cuda.graph(graph):
        out = getattr(batch, phase)(*cache)
    for lengths in ([20, 48, 7], [48, 2, 30]):
        batch.lengths.copy_(ints(lengths))
        batch.pages.copy_(Batch().pages)
        cache[0].normal_()
        graph.replay()
        assert_close(out, batch.reference(*cache)[0])


def test_a_tuning_parameter_the_plan_the_assembly_and_the_interpreter():
    (keys, values), prefill, decode = LAYOUTS["LBHNC"](), Batch(), decoding()
    latents = decoding(heads=4, d=192)
    assert_close(prefill.prefill(keys, values, BN=32), prefill.reference(keys, values)[0])
    arguments = torch.nn.Parameter(prefill.q), keys, values, prefill.pages, prefill.lengths, prefill.bounds
    assert "BN=32" in tilewright.attention_prefill.explain(*arguments, target="sm_80", BN=32)
    out, lse = tilewright.attention_decode.interpret(
        decode.q, keys, values, decode.pages, decode.lengths, return_lse=True
    )
    for found, expected in zip((out, lse), decode.reference(keys, values), strict=True):
        assert_close(found, expected)
    arguments = latents.q, randn(PAGES, PAGE, 192), latents.pages, latents.lengths
    assert "mma.sync" in tilewright.mla_decode.asm(*arguments, scale=0.1, value_dim=128, target="sm_80")
