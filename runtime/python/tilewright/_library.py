"""The library's ops. Their formats follow from the types of the weights and scales."""

import torch

from . import _native
from ._inspection import inspectable
from ._op import Op, Schedule, check_order, scheduled
from ._tuning import Setting


def library_op(name: str, inputs: str, per_token: str, outputs: str = "out") -> Op:
    """Declares a library op. Its outputs and the `per_token` inputs have a row for each token."""
    written = outputs.split()
    rows = [*per_token.split(), *written]
    tensors = [*inputs.split(), *written]
    return Op(_native.Op.library(name, [(it, it in written, ["tokens"] if it in rows else []) for it in tensors]))


GEMM = library_op("gemm", "a w a_scale w_scale w_scale_2 w_zero bias", "a a_scale")
MOE = library_op(
    "moe",
    "x w13 w2 topk_weights topk_ids w13_scale w2_scale w13_scale_2 w2_scale_2 w13_zero w2_zero "
    "w13_bias w2_bias expert_map",
    "x topk_weights topk_ids",
)


@inspectable
def gemm(
    a: torch.Tensor,
    w: torch.Tensor,
    *,
    a_scale: torch.Tensor | None = None,
    w_scale: torch.Tensor | None = None,
    w_scale_2: torch.Tensor | None = None,
    w_zero: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    schedule: Schedule | None = None,
    **settings: Setting,
) -> torch.Tensor:
    """`a @ w.T + bias`, for `a` [..., K] and `w` [N, K]. `out` may be float32, and may overlap no other argument."""
    if schedule is not None:
        scheduled(settings, schedule)
    if not isinstance(a, torch.Tensor) or a.ndim == 2 or a.ndim == 0:
        return GEMM.run((a, w, a_scale, w_scale, w_scale_2, w_zero, bias, out), settings)[0]
    given = {"a": a, "a_scale": a_scale, "out": out}
    rows = {name: as_rows(name, tensor, a.shape[:-1]) for name, tensor in given.items() if tensor is not None}
    result = GEMM.run((rows["a"], w, rows.get("a_scale"), w_scale, w_scale_2, w_zero, bias, rows.get("out")), settings)[
        0
    ]
    return result.view(*a.shape[:-1], result.shape[1]) if out is None else out


def as_rows(name: str, tensor: torch.Tensor, batch: torch.Size) -> torch.Tensor:
    """Merges a tensor's leading axes. An input is copied if its strides do not allow that."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"`{name}` should be a tensor, not {type(tensor).__name__}")
    if tensor.ndim == 0 or tensor.shape[:-1] != batch:
        raise ValueError(f"tensor `{name}` is {list(tensor.shape)}, but `a` has the leading axes {list(batch)}")
    check_order(name, tensor)
    if name != "out":
        return tensor.reshape(batch.numel(), tensor.shape[-1])
    try:
        return tensor.view(batch.numel(), tensor.shape[-1])
    except RuntimeError as error:
        raise ValueError(f"tensor `out` has the strides {tensor.stride()}, so its leading axes do not merge") from error


@inspectable
def fused_experts(
    x: torch.Tensor,
    w13: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    w13_scale: torch.Tensor | None = None,
    w2_scale: torch.Tensor | None = None,
    activation: str = "swiglu",
    w13_scale_2: torch.Tensor | None = None,
    w2_scale_2: torch.Tensor | None = None,
    w13_zero: torch.Tensor | None = None,
    w2_zero: torch.Tensor | None = None,
    w13_bias: torch.Tensor | None = None,
    w2_bias: torch.Tensor | None = None,
    expert_map: torch.Tensor | None = None,
    schedule: Schedule | None = None,
    **settings: Setting,
) -> torch.Tensor:
    """A mixture-of-experts layer, for `x` [T, H], `w13` [E, 2I, H] with the gate's rows first, and `w2` [E, H, I].

    `topk_weights` [T, k] is float32 or 16-bit, and `topk_ids` int32 or int64. An id that names no expert adds zero.
    """
    settings["activation"] = activation
    if schedule is not None:
        scheduled(settings, schedule)
    # Flatten gpt-oss's `down_proj_blocks` here. Using `prepare` on them would give a wrong result.
    if isinstance(w2, torch.Tensor) and w2.ndim == 4 and w2.itemsize == 1 and w2.is_contiguous():
        check_order("w2", w2)
        w2 = w2.flatten(2)
    scales = w13_scale, w2_scale, w13_scale_2, w2_scale_2, w13_zero, w2_zero
    return MOE.run((x, w13, w2, topk_weights, topk_ids, *scales, w13_bias, w2_bias, expert_map, None), settings)[0]


def prepare(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of gpt-oss's `gate_up_proj` blocks, scales or bias, with the gate's rows first.

    As published, gate and up rows alternate. Blocks of [E, 2I, H/32, 16] become [E, 2I, H/2]. It is not
    for `down_proj`, which `fused_experts` takes as published.
    """
    if not 2 <= tensor.dim() <= 4 or tensor.shape[1] % 2:
        raise ValueError(f"`tensor` is {list(tensor.shape)}, but should be [E, 2I] with up to two more axes")
    # Accept a tensor that is marked only as interleaved: undoing that is this function's purpose.
    if getattr(tensor, "is_shuffled", False):
        check_order("tensor", tensor)
    rows = (tensor.flatten(2) if tensor.dim() == 4 else tensor).view(
        torch.uint8 if tensor.itemsize == 1 else tensor.dtype
    )
    return torch.cat((rows[:, 0::2], rows[:, 1::2]), 1).contiguous().view(tensor.dtype)
