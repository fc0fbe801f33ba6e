"""A user's own kernel: loading, calling and tuning it."""

import copy
import json
import logging
import re

import numpy
import pytest
import torch
from support import AXPY, DEVICE, HISTOGRAM, ROOT, assert_close, python, randn
from torch.autograd import forward_ad

import tilewright


def test_a_file_as_an_editor_may_save_it(tmp_path):
    path = tmp_path / "my {kernel}.TILE"
    path.write_bytes(b"\xef\xbb\xbf" + (ROOT / "examples/softmax.tile").read_bytes().replace(b"\n", b"\r\n"))
    x = randn(5, 300, dtype=torch.float32)
    for name in (path, str(path)):
        assert_close(tilewright.kernel(name)(x), x.double().softmax(1), 1e-5)


def test_arguments_in_order_or_by_name():
    axpy, x, y = tilewright.kernel(AXPY), randn(5, 8).float(), randn(5, 8).float()
    assert torch.equal(axpy(x, 2), 2 * x)
    assert torch.equal(axpy(x, 0.5, y), x / 2 + y)
    out = torch.empty_like(x)
    assert axpy(y=y, out=out, alpha=4, x=x) is out
    assert torch.equal(out, 4 * x + y)
    for call, error, words in [
        (lambda: axpy(x), ValueError, "needs a value for `alpha`"),
        (lambda: axpy(x, 1, x=x), TypeError, "`x` is given twice"),
        (lambda: axpy(x, 1, y, out, 2), TypeError, "too many"),
        (lambda: axpy(x, 1, 2), TypeError, "`y` should be a tensor"),
        (lambda: axpy(x, 1, z=y), TypeError, "`z` is none of the tensors"),
        (lambda: axpy(x, 1, beta=2), ValueError, "no setting `beta`"),
        (lambda: axpy(x, 1, out=x), ValueError, "`x` and `out` overlap"),
        (lambda: axpy(alpha=1), TypeError, "needs a tensor"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_an_output_is_not_taken_for_an_optional_tensor_that_was_left_out():
    scale = tilewright.kernel("kernel k(x: [4] f32, y?: [4] f32, a: f32, out: mut [4] f32) { out[:] = a * x[:] }")
    x, out = randn(4).float(), randn(4).float()
    with pytest.raises(TypeError, match="`a` is none of the tensors"):
        scale(x, 2.0, out)
    assert copy.deepcopy(scale)(x, None, numpy.float32(2), out) is out and torch.equal(out, 2 * x)


def test_a_tangent_is_refused_and_not_dropped():
    with forward_ad.dual_level(), pytest.raises(ValueError, match="forward-mode"):
        tilewright.kernel(AXPY)(forward_ad.make_dual(randn(5, 8).float(), randn(5, 8).float()), 2)


PRODUCT = """use formats
kernel part(
    a: [16, 256] Input, a_scale: [16, cdiv(256, SCALE_COLUMNS)] InputScale, w: [1, 256, 256] Code,
    w_scale: [1, cdiv(256, SCALE_ROWS), cdiv(256, SCALE_COLUMNS)] Scale, out: mut [16, 256] f32,
) {
    for n in tiles(96..256 by BN) {
        var acc: [16, BN] f32 = 0
        for step in range(FROM..200 by BK) {
            for j in unroll(slices()) {
                let k = slice(step, j)
                acc += product(inputs(a, a_scale, span(0, 16), k), w, w_scale, 0, 0, n, k)
            }
        }
        out[:, n] = acc
    }
}
const FROM = 0"""


def test_formats_serve_a_part_of_a_product_or_refuse():
    part, blocks = tilewright.kernel(PRODUCT), {"scale_rows": 128, "scale_columns": 128}
    a, w = (torch.ones(shape, device=DEVICE).to(torch.float8_e4m3fn) for shape in [(16, 256), (1, 256, 256)])
    a_scale, w_scale = torch.ones(16, 2, device=DEVICE), torch.tensor([[[1.0, 1.0], [4.0, 4.0]]], device=DEVICE)
    assert part(a, a_scale, w, w_scale, **blocks)[0].tolist() == [0] * 96 + [200] * 32 + [800] * 128
    with pytest.raises(ValueError, match="known multiple"):
        part(a, a_scale, w, w_scale, **blocks, FROM=3)
    with pytest.raises(ValueError, match="must be f32"):
        part(a, a_scale.byte(), w, w_scale.byte(), **blocks)


def test_outputs_start_as_zeros_or_as_given():
    histogram, values = tilewright.kernel(HISTOGRAM), torch.randint(5, (100,), dtype=torch.int32, device=DEVICE)
    for _ in range(3):
        counts, total = histogram(values, bins=5)
        assert counts.tolist() == values.bincount().tolist() and total.item() == 100
    histogram(values, counts, total)
    assert counts.sum().item() == total.item() == 200
    for call in (histogram, torch.compile(lambda *tensors: histogram(*tensors), fullgraph=True, backend="aot_eager")):
        before = counts.sum().item()
        same, fresh = call(values, counts)
        assert same is counts and counts.sum().item() == before + 100 and fresh.item() == 100


@pytest.mark.parametrize(
    "statement, right",
    [
        ("for i in tiles(N by 2) { out[i] = 1 }", [1, 1, 1]),
        ("for i in tiles(N - 1) { out[i] = 1 }", [1, 1, 0]),
        ("for i in tiles(N) { if x[i] > 1 { out[i] = 1 } }", [0, 0, 1]),
        ("for i in tiles(N) { out[i] += 1 }", [1, 1, 1]),
    ],
)
def test_an_output_is_zeroed_unless_it_is_wholly_written(statement, right):
    kernel = tilewright.kernel(f"dyn N\nkernel k(x: [N] f32, out: mut [N] f32) {{ {statement} }}")
    x = torch.arange(3.0, device=DEVICE)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = kernel(x)
    assert out.tolist() == right
    assert any(event.name == "aten::zeros" for event in profile.events()) != ("by 2" in statement)


def test_bad_source_is_shown_with_its_line():
    with pytest.raises(ValueError, match=r"(?s)kernel\.tile:2.*\^"):
        tilewright.kernel("dyn M\nkernel broken(x: [M] f33) {}")
    with pytest.raises(ValueError, match=r"cannot read nowhere\.tile"):
        tilewright.kernel("nowhere.tile")
    with pytest.raises(ValueError, match="128"):
        tilewright.kernel("kernel deep(x: mut [1] f32) { x[0] = " + "(" * 5000)


def origins(caplog, call):
    caplog.clear()
    with caplog.at_level(logging.INFO, "tilewright"):
        call()
    return {re.search(r"from the (table|cost model)", message)[1] for message in caplog.messages}


def test_calls_use_what_tune_finds(tables, caplog):
    axpy, x = tilewright.kernel(AXPY), randn(64, 8).float()
    assert origins(caplog, lambda: axpy(x, 2)) == {"cost model"}
    result = axpy.tune(x, 2, tokens=[4, 64])
    assert [(row["tokens"], row["status"]) for row in result["rows"]] == [(4, "tuned"), (64, "tuned")]
    assert origins(caplog, lambda: axpy(x, 2)) == {"table"}
    assert torch.equal(axpy(x, 2), 2 * x)
    with pytest.warns(RuntimeWarning, match="uncovered at 4096 tokens"):
        axpy(randn(4096, 8).float(), 2)
    # The row names a file that is still there.
    shown = json.loads(python("-m", "tilewright", "tune", *tables.glob("kernels/*/kernel.tile"), *KEPT, tables))
    assert [row["status"] for row in shown["rows"]] == ["kept"]


KEPT = ["--set", "m=64", "n=8", "alpha=2", "--json", "--tables"]


def test_a_kernel_that_takes_indices_is_tuned_on_them(tables, caplog, tmp_path):
    (tmp_path / "histogram.tile").write_text(HISTOGRAM)
    histogram = tilewright.kernel(tmp_path / "histogram.tile")
    (tmp_path / "histogram.tile").write_text("// edited since")
    values = torch.randint(5, (100,), dtype=torch.int32, device=DEVICE)
    assert histogram.tune(values, bins=5)["rows"][0]["status"] == "tuned"
    assert origins(caplog, lambda: histogram(values, bins=5)) == {"table"}


def test_tuning_keeps_the_indices_and_not_the_weights(tables):
    source = """dyn M
    kernel pick(w: [V, 512] f32, ids: [M] i64, out: mut [M, 512] f32) {
        for m in tiles(M) { out[m, :] = w[ids[m], :] }
    }"""
    result = tilewright.kernel(source).tune(randn(1024, 512).float(), torch.arange(9, device=DEVICE), budget=4)
    assert result["rows"][0]["status"] == "tuned"
    assert [file.stat().st_size < 1000 for file in tables.glob("kernels/*/input.safetensors")] == [True]
    audit = json.loads(python("-m", "tilewright", "tables", "audit", "--json", "--tables", tables))
    assert len(audit["rows"]) == 1


def test_a_library_op_is_tuned_by_its_settings(tables, caplog):
    tilewright.tune("gemm", n=64, k=64, tokens=[2], budget=4)
    assert origins(caplog, lambda: tilewright.gemm(randn(2, 64), randn(64, 64))) == {"table"}
    with pytest.raises(ValueError, match="no setting `q`"):
        tilewright.tune("gemm", n=64, k=64, q=1)
