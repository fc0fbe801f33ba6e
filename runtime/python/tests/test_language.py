"""What the front end builds from simpler instructions, against PyTorch and plain Python.

The conformance suite compares each device with the interpreter, and so cannot see a fault that both share.
"""

import itertools

import pytest
import torch
from support import DEVICE, ROOT, randn

import tilewright


def program(name):
    return tilewright.kernel(ROOT / f"tools/conformance/programs/{name}.tile")


def integers(*shape, least=-3, most=12, dtype=torch.int32):
    return torch.randint(least, most + 1, shape, device=DEVICE).to(dtype)


def test_exits():
    x, n = integers(14, 200), torch.arange(-2, 12, dtype=torch.int32, device=DEVICE)
    out, steps = program("exits")(x, n)
    for m, own in enumerate(n.tolist()):
        row = x[m].abs() * (m + 1)
        halvings = row.max().item().bit_length() - 1
        total = sum((x[k] for k in range(min(m + 3, 14)) if n[k] % 3), 0 * row)
        row = row >> halvings
        assert torch.equal(out[:, m], torch.stack((row, total, (total - row) * (own not in range(3)))))
        last = max(own - 1, 0) if own in range(3) else 2
        assert steps[:, m].tolist() == [halvings * ((own > 0) - (own < 0)), min(max(own // 3, 0), 3), last]


def test_slices_and_joins():
    x, at = randn(16, 96), torch.full([16], 5, dtype=torch.int32, device=DEVICE)
    out, parts, columns = program("slices")(x, at)
    made = x.float() * 2 + torch.arange(96, device=DEVICE)
    a, b, c = made.chunk(3, 1)
    swapped = made.view(16, 48, 2).flip(2).flatten(1)
    wholes = torch.cat((c, -a, b), 1), x.roll(48, 1), made.roll(-5, 1), swapped, made.roll(8, 0)
    assert torch.equal(out, torch.stack(wholes))
    assert torch.equal(parts, torch.stack((c, made[:, ::3], x[:, 7:39])))
    assert torch.equal(columns, made[:, [95, 5]].T)


def test_paired_indices():
    x, y, z = randn(100, 10).float(), integers(100, least=0, most=9, dtype=torch.int64), randn(100, 3, 10)
    out, ones, deep, counts = program("pairs")(x, y, z)
    rows = torch.arange(100, device=DEVICE)
    assert torch.equal(out, x[rows, y]) and torch.equal(ones, torch.eye(10, device=DEVICE)[y])
    assert torch.equal(deep, z[rows, y % 4 % 3].float() * (y % 4 < 3)[:, None])
    assert torch.equal(counts.flatten(), (rows % 7 * 10 + y).bincount(minlength=70).int())


def test_scans_and_reductions_keep_their_order():
    x, y = integers(12, 160), integers(12, 160)
    out, rows, columns = program("combines")(x, y)
    states = list(itertools.accumulate(range(1, 160), lambda state, t: state * x[:, t] + y[:, t], initial=y[:, 0]))
    assert torch.equal(out[0], torch.stack(states, 1)) and torch.equal(rows[1], states[-1])
    first, second = (list(itertools.accumulate(it - 6, lambda a, b: torch.where(b > 0, b, a))) for it in (x, y))
    assert torch.equal(out[1], torch.stack(first)) and torch.equal(columns, second[-1])


def test_sorts_with_ties_and_nans():
    x = integers(6, 64, least=-4, most=4, dtype=torch.float32)
    row = torch.where(x == 4, torch.nan, torch.where(x == -4, -torch.inf, x + 0.5))
    few, many = (it.sort(descending=True, stable=True) for it in (row[:, :50], row))
    tops = [torch.cat((a[:, :5], b[:, :20]), 1) for a, b in zip(few, many, strict=True)]
    for found, right in zip(program("sorts")(x), [*row.sort(stable=True), *tops], strict=True):
        torch.testing.assert_close(found, right.to(found.dtype), rtol=0, atol=0, equal_nan=True)


def test_longs():
    x, big = integers(6, 70, least=1, dtype=torch.int64), 98765432101
    table = randn(9, 70).float()
    out, rows, floats = program("longs")(x, torch.arange(6, device=DEVICE), table, big)
    wide = x * big + torch.arange(70, device=DEVICE)
    assert torch.equal(out[0], wide * wide ^ wide >> 7) and torch.equal(out[4], wide.cumsum(1))
    assert torch.equal(out[1], wide // (x * 0x1_0000_0001) + wide % 1000003)
    assert torch.equal(rows, torch.stack((wide.sum(1), wide.amin(1), wide.amax(1))))
    assert (
        torch.equal(floats[0], wide.float()) and torch.equal(floats[1, ::2], table[:6:2]) and not floats[1, 1::2].any()
    )


def test_small_types():
    x, keep = integers(21, 48, least=-128, most=127, dtype=torch.int8), integers(21, 48) > 4
    y = randn(21, 48, dtype=torch.float8_e5m2, scale=3)
    out, flags, codes, floats = program("small_types")(x, keep, y)
    assert torch.equal(out[0], x * 3) and torch.equal(out[1], (x * 1.75).clamp(-128, 127).to(torch.int8))
    assert flags.dtype == torch.bool and torch.equal(flags, keep != (x < 0))
    right = torch.stack(((x * y.float() * 200).clamp(-57344, 57344), x * 2.0**-20))
    assert torch.equal(codes.float(), right.to(y.dtype).float()) and torch.equal(floats[0], y.float() + x)


@pytest.mark.parametrize("least", [-128, 120])
def test_int8_dots_are_exact(least):
    a, w = (integers(rows, 2304, least=least, most=127, dtype=torch.int8) for rows in (20, 72))
    assert torch.equal(program("dot_int8")(a, w), (a.double() @ w.double().T + 0x1000_0001).int())


def test_batched_dots():
    a, b, c = (integers(*shape).bfloat16() for shape in [(6, 32, 48), (6, 48, 16), (64, 32)])
    out, _ = program("dot_batched")(a, b, c.to(torch.float8_e5m2))
    assert torch.equal(out.double(), torch.stack((a.double() @ b.double(), (a.double() + 1) @ b[0].double())))


@pytest.mark.parametrize(
    "statement, words",
    [
        ("out[:] = tl.arange(0, 4)", r"iota\(LENGTH\)"),
        ("out[:] = clip(out[:], 0, 1)", r"clamp\(x, low, high\)"),
        ("break", "no sequential loop"),
        ("out[:] = (out[:] + 1)[2:6]", "outside an axis of 4"),
        ("out[0:3] = sort(out[0:3], 0)", "power of two"),
    ],
)
def test_mistakes_are_explained(statement, words):
    with pytest.raises(ValueError, match=words):
        tilewright.kernel(f"kernel k(out: mut [4] f32) {{ {statement} }}")(randn(4).float())
