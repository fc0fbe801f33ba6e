"""Attention over a paged KV cache, with tensors as serving engines hold them.

A cache is a strided view, whose layout only its memory shows. So these calls have custom ops of their own, which keep
their arguments' strides and look at them when they run.
"""

from typing import Any, TypeAlias

import torch
from torch.compiler import is_dynamo_compiling

from ._inspection import inspectable
from ._library import library_op
from ._op import INSTEAD, LIBRARY, NUMBERS, Schedule, Settings, Tensors, scheduled
from ._pages import flatten
from ._tuning import Setting

# The output, or with `return_lse=True` the output and the log-sum-exp.
Attended: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor]

INPUTS = "q keys values key_scales value_scales k_scale v_scale pages lengths query_bounds sinks"
NAMES = INPUTS.split()
CACHES = NAMES[1:5]
OPS = {
    name: library_op(name, INPUTS, "q", "out lse") for name in ("attention_prefill", "attention_decode", "mla_decode")
}


@inspectable
def attention_prefill(
    q: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    pages: torch.Tensor,
    lengths: torch.Tensor,
    query_bounds: torch.Tensor,
    *,
    key_scales: torch.Tensor | None = None,
    value_scales: torch.Tensor | None = None,
    k_scale: torch.Tensor | None = None,
    v_scale: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    schedule: Schedule | None = None,
    **settings: Setting | None,
) -> Attended:
    """Attention for `q` [tokens, heads, D], of which sequence s has the rows `query_bounds[s]:query_bounds[s + 1]`.

    They are the last of its `lengths[s]` positions, whose pages are `pages[s]`. `keys` and `values` are
    [pages, page, kv_heads, channels], or [slots, kv_heads, channels] with the setting `page`, by default 1.
    """
    tensors = q, keys, values, key_scales, value_scales, k_scale, v_scale, pages, lengths, query_bounds, sinks
    return attention("attention_prefill", tensors, out, return_lse, settings, schedule)


@inspectable
def attention_decode(
    q: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    pages: torch.Tensor,
    lengths: torch.Tensor,
    *,
    key_scales: torch.Tensor | None = None,
    value_scales: torch.Tensor | None = None,
    k_scale: torch.Tensor | None = None,
    v_scale: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    schedule: Schedule | None = None,
    **settings: Setting | None,
) -> Attended:
    """As `attention_prefill`, for one query of each sequence, at its last position."""
    tensors = q, keys, values, key_scales, value_scales, k_scale, v_scale, pages, lengths, None, sinks
    return attention("attention_decode", tensors, out, return_lse, settings, schedule)


@inspectable
def mla_decode(
    q: torch.Tensor,
    keys: torch.Tensor,
    pages: torch.Tensor,
    lengths: torch.Tensor,
    *,
    scale: float,
    value_dim: int = 512,
    key_scales: torch.Tensor | None = None,
    k_scale: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    return_lse: bool = False,
    schedule: Schedule | None = None,
    **settings: Setting | None,
) -> Attended:
    """Absorbed latent attention for `q` [sequences, heads, 576]. A key's first `value_dim` channels are also its value.

    `keys` is [pages, page, 576], with or without an axis of 1 for its head, or [slots, 1, 576] with the setting `page`.
    """
    settings["scale"], settings["value_dim"] = scale, value_dim
    tensors = q, keys, None, key_scales, None, k_scale, None, pages, lengths, None, None
    return attention("mla_decode", tensors, out, return_lse, settings, schedule)


def attention(
    op: str,
    tensors: Tensors,
    out: torch.Tensor | None,
    return_lse: bool,
    options: dict[str, Setting | None],
    schedule: Schedule | None,
) -> Attended:
    settings = scheduled({key: value for key, value in options.items() if value is not None}, schedule)
    if op != "attention_prefill":
        settings.pop("causal", None)  # A last position sees every key either way.
    for name, tensor in zip([*NAMES, "out"], (*tensors, out), strict=True):
        if not isinstance(tensor, torch.Tensor) and (tensor is not None or name in ("q", "keys")):
            raise TypeError(f"`{name}` should be a tensor, not {type(tensor).__name__}")
    if is_dynamo_compiling() or (type(tensors[0]) is not torch.Tensor and INSTEAD not in settings):
        # Numbers may be symbolic, so they stay numbers. Everything else goes in one string.
        numbers = {key: value for key, value in settings.items() if isinstance(value, NUMBERS)}
        names = ",".join([*numbers, *(f"{key}={value}" for key, value in settings.items() if key not in numbers)])
        arguments = op, names, list(numbers.values()), return_lse, *tensors
        if out is None:
            results = torch.ops.tilewright.attend(*arguments)
        else:
            results = [out, blank_lse(out)] if return_lse else [out]
            torch.ops.tilewright.attend_into(*arguments, results)
    else:
        given = [] if out is None else [out, blank_lse(out)] if return_lse else [out]
        results = run(op, tensors, given, return_lse, settings)
    return (results[0], results[1]) if return_lse else results[0]


def blank_lse(out: torch.Tensor) -> torch.Tensor:
    return out.new_empty(out.shape[:2], dtype=torch.float32)


def run(
    op: str, tensors: Tensors, outputs: list[torch.Tensor], has_lse: bool, settings: Settings
) -> list[torch.Tensor]:
    """Runs an op on real tensors. It allocates the outputs if there are none."""
    given = {name: tensor for name, tensor in zip(NAMES, tensors, strict=True) if tensor is not None}
    caches = {name: given.pop(name) for name in CACHES if name in given}
    if caches["keys"].dtype == torch.uint8 and "key_scales" not in caches:
        raise ValueError("`keys` is uint8, which needs `key_scales` as NVFP4; view plain FP8 as `torch.float8_e4m3fn`")
    if op == "mla_decode":
        caches = {name: with_one_head(tensor) for name, tensor in caches.items()}
    heads = caches["keys"].shape[-2:-1].numel()
    caches = flatten(caches, settings)
    if (q := given["q"]).ndim != 3 or heads == 0 or q.shape[1] % heads:
        raise ValueError(
            f"tensor `q` is {list(q.shape)}, but should be [tokens, a multiple of {heads} heads, channels]"
        )
    split = heads, q.shape[1] // heads
    given["q"] = q.unflatten(1, split)
    if "sinks" in given:
        if given["sinks"].shape != q.shape[1:2]:
            raise ValueError(f"tensor `sinks` is {list(given['sinks'].shape)}, but `q` has {q.shape[1]} heads")
        given["sinks"] = given["sinks"].unflatten(0, split)
    if outputs and outputs[0].shape[:-1] != q.shape[:2]:
        raise ValueError(f"tensor `out` is {list(outputs[0].shape)}, but `q` is {list(q.shape)}")
    given.update(caches)
    given.update(zip(("out", "lse"), (tensor.unflatten(1, split) for tensor in outputs), strict=False))
    settings["lse"] = has_lse
    results = OPS[op].run(tuple(map(given.get, OPS[op].names)), settings)
    return outputs or [tensor.flatten(1, 2) for tensor in results]


def with_one_head(latents: torch.Tensor) -> torch.Tensor:
    """vLLM puts the one head before a page's tokens, or leaves it out."""
    if latents.ndim == 4 and latents.shape[1] == 1:
        return latents.transpose(1, 2)
    return latents.unsqueeze(2) if latents.ndim == 3 and latents.shape[1] != 1 else latents


def unpack(names: str, numbers: list[Any]) -> Settings:
    words = names.split(",") if names else []
    settings: Settings = dict(zip(words, numbers, strict=False))
    settings.update(text.partition("=")[::2] for text in words[len(numbers) :])
    return settings


def attend(op: str, names: str, numbers: list[Any], has_lse: bool, *tensors: Any) -> list[torch.Tensor]:
    with torch.no_grad():
        return run(op, tensors, [], has_lse, unpack(names, numbers))


def attend_into(op: str, names: str, numbers: list[Any], has_lse: bool, *tensors: Any) -> None:
    run(op, tensors[:-1], tensors[-1], has_lse, unpack(names, numbers))


def fake_attend(op: str, names: str, numbers: list[Any], has_lse: bool, *tensors: Any) -> list[torch.Tensor]:
    q, _, values, _, value_scales = tensors[:5]
    if values is None:
        width = unpack(names, numbers)["value_dim"]
    else:
        width = values.shape[-1] * (1 if value_scales is None else 2)
    out = q.new_empty((*q.shape[:2], width))
    return [out, blank_lse(out)] if has_lse else [out]


def keep_types(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    ctx.op, ctx.types = inputs[0], [None if it is None else (it.shape, it.dtype) for it in inputs[4:]]


def backward(ctx: Any, gradients: list[torch.Tensor]) -> tuple[Any, ...]:
    """As for the other ops, it fails only when it runs."""
    wanted = zip(ctx.types, ctx.needs_input_grad[4:], strict=True)
    missing = torch.ops.tilewright.no_gradient
    results = [missing(ctx.op, gradients[0], *kind) if is_wanted else None for kind, is_wanted in wanted]
    return None, None, [] if ctx.needs_input_grad[2] == [] else None, None, *results


PARAMETERS = ", ".join(["str op, str names, Scalar[] numbers, bool has_lse", *(f"Tensor? {name}" for name in NAMES)])
for real, fake, schema in [
    (attend, fake_attend, f"({PARAMETERS}) -> Tensor[]"),
    (attend_into, lambda *_: None, f"({PARAMETERS}, Tensor(a!)[] outputs) -> ()"),
]:
    LIBRARY.define(real.__name__ + schema, tags=(torch.Tag.needs_exact_strides,))
    LIBRARY.impl(real.__name__, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilewright::{real.__name__}", fake, lib=LIBRARY)
torch.library.register_autograd("tilewright::attend", backward, setup_context=keep_types, lib=LIBRARY)
