"""The quantised formats.

Block FP8 has a scale for each 128x128 block of weights, and one for each token and 128 channels of activations. MXFP4
has two E2M1 codes in a byte, and a power of two for each 32 of them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from harness.jit import jit
from harness.settings import DEVICE, SMALL
from inputs.data import BF16, FP8


def block_quantize(w: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """[N, K] -> FP8 values and one float32 scale per 128x128 block."""
    n, k = w.shape
    blocks = torch.nn.functional.pad(w.float(), (0, 0, 0, -n % 128)).view(-1, 128, k // 128, 128)
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    return (blocks / scale).to(FP8).view(-1, k)[:n].contiguous(), scale[:, 0, :, 0].contiguous()


def block_dequantize(q: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return q.float() * scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: q.shape[0]]


@jit
def group_quantize_kernel(x: tl.tensor, q: tl.tensor, scale: tl.tensor, groups: tl.tensor, ROWS: tl.constexpr) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    at = row[:, None] * 128 + tl.arange(0, 128)[None, :]
    value = tl.load(x + at, mask=row[:, None] < groups).to(tl.float32)
    step = tl.maximum(tl.max(tl.abs(value), 1), 1e-10) / 448
    tl.store(q + at, (value / step[:, None]).to(q.dtype.element_ty), mask=row[:, None] < groups)
    tl.store(scale + row, step, mask=row < groups)


def group_quantize(x: torch.Tensor, group: int = 128) -> tuple[torch.Tensor, torch.Tensor]:
    """Per-token, per-128 activation quantisation; stands in for SGLang's CUDA kernel."""
    if SMALL:
        # Triton's interpreter rounds to FP8 wrongly.
        groups = x.float().unflatten(1, (-1, group))
        steps = groups.abs().amax(2).clamp(min=1e-10) / 448
        return (groups / steps[..., None]).to(FP8).flatten(1), steps
    q = torch.empty_like(x, dtype=FP8)
    scale = torch.empty(x.shape[0], x.shape[1] // group, device=x.device)
    group_quantize_kernel[(triton.cdiv(scale.numel(), 16),)](x, q, scale, scale.numel(), 16)
    return q, scale


def nibbles(codes: torch.Tensor) -> torch.Tensor:
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def e2m1(codes: torch.Tensor) -> torch.Tensor:
    """The two numbers in each byte, in float32."""
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=codes.device)
    return torch.cat([sizes, -sizes])[nibbles(codes).int()]


class Mxfp4(NamedTuple):
    """These are one GEMM's weights for all experts: [E, N, K/2] and [E, N, K/32] bytes, and an [E, N] bias."""

    codes: torch.Tensor
    scales: torch.Tensor
    bias: torch.Tensor

    def apply(self, e: int, x: torch.Tensor) -> torch.Tensor:
        """Multiplies by one expert's weights in float32, and adds its bias."""
        values = e2m1(self.codes[e])
        return x @ (values * torch.exp2(self.scales[e].float() - 127).repeat_interleave(32, -1)).T + self.bias[e]


class Int4(NamedTuple):
    """Weights in groups of 128: [..., N, K/2] bytes, and [..., N, K/128] scales and zero points, by default 8."""

    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None

    @staticmethod
    def random(*shape: int, has_zeros: bool = False) -> "Int4":
        """`shape` is that of the weights."""
        *rows, k = shape
        codes = torch.randint(0, 256, (*rows, k // 2), device=DEVICE, dtype=torch.uint8)
        scales = ((0.5 + torch.rand(*rows, k // 128, device=DEVICE)) * k**-0.5 / 4).to(BF16)
        return Int4(codes, scales, torch.randint_like(scales, 16, dtype=torch.uint8) if has_zeros else None)

    def expert(self, e: int) -> "Int4":
        return Int4(self.codes[e], self.scales[e], None if self.zeros is None else self.zeros[e])

    def values(self) -> torch.Tensor:
        zeros = 8 if self.zeros is None else self.zeros[..., None]
        return ((nibbles(self.codes).unflatten(-1, (-1, 128)).float() - zeros) * self.scales[..., None]).flatten(-2)
