"""Under `torch.compile`, and PyTorch's other tracers."""

import pytest
import torch
import torch._inductor.config
from support import AXPY, DEVICE, HISTOGRAM, Layer, assert_close, needs_gpu, python, randn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import tilewright


# Without these, most of its time goes to building Inductor's own headers.
@torch._inductor.config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False})
def test_inductor_takes_every_kind_of_call_in_one_graph():
    layer, w, axpy = Layer(), randn(200, 256), tilewright.kernel(AXPY)

    def model(x, topk_weights, topk_ids, out):
        # Inductor is free to lay this out by columns, unless the op says otherwise.
        hidden = tilewright.fused_experts(
            (x.T.contiguous() * 2).T.contiguous(), **layer.weights, topk_weights=topk_weights, topk_ids=topk_ids
        )
        tilewright.gemm(hidden, w, out=out)
        return axpy(out.float(), 0.5) + 1

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for tokens in (5, 7, 6):
        inputs, ours, eager = layer.inputs(tokens), randn(tokens, 200), randn(tokens, 200)
        for tensor in (*inputs.values(), ours):
            torch._dynamo.mark_dynamic(tensor, 0)
        assert torch.equal(compiled(**inputs, out=ours), model(**inputs, out=eager))
        assert torch.equal(ours, eager)
    assert counter.frame_count == 1


@torch._inductor.config.patch(
    {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "disable_padding_cpu": False}
)
def test_inductor_neither_transposes_nor_pads_an_argument():
    def model(x, a, w):
        return tilewright.gemm(x.T.contiguous(), w), tilewright.gemm(a * 2, w)

    tensors = randn(1368, 7), randn(7, 1368), randn(8, 1368)
    assert all(map(torch.equal, torch.compile(model, fullgraph=True)(*tensors), model(*tensors)))


def test_scalars_settings_and_several_outputs():
    axpy, histogram = tilewright.kernel(AXPY), tilewright.kernel(HISTOGRAM)

    def model(values, alpha):
        counts, total = histogram(values, bins=5)
        histogram(values, counts, total)
        return axpy(counts.float().view(1, 5), alpha), axpy(total.float().view(1, 1), values.shape[0])

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for count, alpha in [(100, 0.5), (110, 0.25), (120, 2.0)]:
        values = torch.randint(5, (count,), dtype=torch.int32, device=DEVICE)
        scaled, total = compiled(values, alpha)
        assert torch.equal(scaled[0], 2 * alpha * values.bincount()) and total.item() == 2 * count * count


def test_a_module_with_parameters_compiles_and_has_no_backward_pass():
    a, w = randn(7, 256), torch.nn.Parameter(randn(200, 256))
    out = torch.compile(lambda a: tilewright.gemm(a, w), backend="aot_eager", fullgraph=True)(a)
    assert_close(out, a.double() @ w.double().T)
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()


def test_a_recorded_call_is_replayed_on_new_tensors():
    class Module(torch.nn.Module):
        def forward(self, a, w):
            return tilewright.gemm(a, w, batch_invariant=True)

    example, a, w = (randn(7, 256), randn(200, 256)), randn(7, 256), randn(200, 256)
    for recorded in (make_fx(Module())(*example), torch.export.export(Module(), example).module()):
        assert torch.equal(recorded(a, w), Module()(a, w))


def test_the_first_use_may_be_inside_a_compiled_function():
    code = """
import sys, tilewright
assert "torch" not in sys.modules
import torch
ones = torch.ones(2, 8, dtype=torch.bfloat16)
print(torch.compile(lambda a: tilewright.gemm(a, a), backend="eager", fullgraph=True)(ones).tolist())
"""
    assert python("-c", code).strip() == "[[8.0, 8.0], [8.0, 8.0]]"


@needs_gpu
def test_inductors_own_cuda_graphs():
    layer = Layer()

    def model(inputs):
        return tilewright.fused_experts(**inputs, **layer.weights) * 2

    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        inputs = layer.inputs(7)
        assert torch.equal(compiled(inputs), model(inputs))
