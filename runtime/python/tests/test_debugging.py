"""Looking into a kernel: `print`, `assert`, the interpreter, the plan and the assembly."""

import logging

import pytest
import torch
from support import AXPY, DEVICE, Layer, assert_close, randn

import tilewright

TALKER = """dyn M
kernel talk(x: [M, 3] f32, ids: [M] i64, out: mut [M] f32) {
    for m in tiles(M) {
        print("id", ids[m], x[m, :], x[m, 0] > 0)
        assert(x[m, :] < 7, "too large")
        out[m] = sum(x[m, :], 0)
    }
}"""


@pytest.mark.parametrize("is_interpreted", [False, True])
def test_print_and_assert_name_the_line_and_the_tile(capfd, is_interpreted):
    talk = tilewright.kernel(TALKER).interpret if is_interpreted else tilewright.kernel(TALKER)
    x, ids = torch.arange(9.0, device=DEVICE).view(3, 3), torch.tensor([-1, 1 << 40, 2], device=DEVICE)
    with pytest.raises(RuntimeError, match=r"kernel.tile:5 m=2: assertion failed: too large at \[1\]"):
        talk(x, ids)
    capfd.readouterr()
    assert talk(x[:2], ids[:2]).tolist() == [3, 12]
    assert capfd.readouterr().err.splitlines() == [
        "kernel.tile:4 m=0: id -1 [0.0, 1.0, 2.0] false",
        "kernel.tile:4 m=1: id 1099511627776 [3.0, 4.0, 5.0] true",
    ]


def test_the_interpreter_finds_a_race():
    source = "kernel k(at: [4] i64, out: mut [4] i32) { for i in tiles(4) { out[at[i]] += i } }"
    scatter, out = tilewright.kernel(source), torch.ones(8, dtype=torch.int32, device=DEVICE)[::2]
    assert scatter.interpret(torch.tensor([3, 2, 1, 0], device=DEVICE), out) is out and out.tolist() == [4, 3, 2, 1]
    with pytest.raises(RuntimeError, match="race"):
        scatter.interpret(torch.tensor([3, 3, 1, 0], device=DEVICE))


def test_the_plan_and_the_assembly_follow_the_call():
    product = tilewright.kernel(
        """dyn M
        kernel product(a: [M, K] bf16, w: [N, K] bf16, out: mut [M, N] f32) {
            for (m, n) in tiles(M by BM, N by BN) { out[m, n] = a[m, :] @ w[n, :].T }
        }"""
    )
    a, w = randn(512, 3 * 256)[:, :256], randn(256, 512).T
    assert "BM=128" in product.explain(a, w, target="sm_90a", bm=128)
    ptx = product.asm(a, w, target="sm_90a", schedule={"BM": 64, "BN": 64})
    assert "wgmma.mma_async.sync.aligned.m64n64k16" in ptx and "cp.async.bulk.tensor" in ptx
    assert "product" in product.asm(a, w)
    with pytest.raises(ValueError, match="the target `sm_7` is not supported"):
        product.explain(a, w, target="sm_7")


def test_a_schedule_or_a_tuning_parameter_on_any_call(caplog):
    axpy, x = tilewright.kernel(AXPY), randn(64, 8).float()
    a, w = randn(64, 64), randn(64, 64)
    for call, field, right in [
        (lambda: axpy(x, 2, ROWS=16), "ROWS=16", 2 * x),
        (lambda: axpy(x, 2, schedule="rows=4"), "ROWS=4", 2 * x),
        (lambda: tilewright.gemm(a, w, schedule={"BK": 32}), "BK=32", a @ w.T),
        (lambda: tilewright.gemm(a, w, BK=16), "BK=16", a @ w.T),
        (torch.compile(lambda: tilewright.gemm(a, w, bn=16), fullgraph=True, backend="eager"), "BN=16", a @ w.T),
        (
            torch.compile(lambda: axpy(x[:9], 2, schedule={"ROWS": 16}), fullgraph=True, backend="eager"),
            "ROWS=16",
            2 * x[:9],
        ),
    ]:
        caplog.clear()
        with caplog.at_level(logging.INFO, "tilewright"):
            torch.testing.assert_close(call(), right)
        assert any(field in message and "from the call" in message for message in caplog.messages)
    for schedule, error, words in [
        ("stage=2", ValueError, "no field `stage`"),
        ({"num_stages": 2}, ValueError, "help: write `stages`"),
        ("warps", ValueError, "NAME="),
        (3, TypeError, "dict"),
    ]:
        with pytest.raises(error, match=words):
            axpy(x, 2, schedule=schedule)
    for call in (lambda **named: axpy(x, 2, **named), lambda **named: tilewright.gemm(a, w, **named)):
        for keyword, field in [("num_warps", "warps"), ("num_stages", "stages"), ("warps", "warps")]:
            with pytest.raises(ValueError, match=f'help: write `schedule={{"{field}": 8}}`'):
                call(**{keyword: 8})
    with pytest.raises(ValueError, match="two values"):
        tilewright.gemm(a, w, BK=32, schedule="BK=64")


def test_the_librarys_products_have_a_plan_assembly_and_the_interpreter():
    a, w, out = randn(2, 3, 64), randn(32, 64), torch.zeros(2, 3, 32, device=DEVICE)
    assert "BK=32" in tilewright.gemm.explain(a, w, out=out, target="sm_90a", BK=32)
    assert "v_mfma" in tilewright.gemm.asm(a, w, target="gfx942") and not out.any()
    assert tilewright.gemm.interpret(a, w, out=out) is out
    assert_close(out, a.double() @ w.double().T)
    layer = Layer()
    inputs = layer.inputs(3)
    assert "BK=32" in tilewright.fused_experts.explain(**inputs, **layer.weights, target="sm_80", bk=32)
    assert_close(tilewright.fused_experts.interpret(**inputs, **layer.weights), layer.reference(**inputs))
