"""Describes a serving engine's KV cache to the attention ops, which take dense tensors, without copying it."""

import functools
from typing import NamedTuple

import torch

from ._tuning import Setting


class Layout(NamedTuple):
    """How a cache's rows lie in memory, and the dense tensor that spans them."""

    page: int
    is_head_major: bool
    # The slots from one page to the next, or 0 if there is no gap.
    pitch: int
    shape: tuple[int, int, int]
    strides: tuple[int, int, int]


@functools.lru_cache(maxsize=256)
def layout_of(name: str, shape: tuple[int, ...], strides: tuple[int, ...], page: int | None, width: int) -> Layout:
    """`width` is the length of a row, which is more than the tensor's if keys and values lie side by side."""
    said = f"tensor `{name}` is {list(shape)} with strides {strides}"
    if len(shape) == 3:
        page = 1 if page is None else page
        if page < 1 or shape[0] % page:
            raise ValueError(f"tensor `{name}` has {shape[0]} slots, which is no whole number of pages of {page}")
        shape, strides = (shape[0] // page, page, *shape[1:]), (strides[0] * page, *strides)
    elif len(shape) != 4:
        raise ValueError(f"{said}, but should be [pages, page, kv_heads, channels] or [slots, kv_heads, channels]")
    elif page not in (None, shape[1]):
        raise ValueError(f"tensor `{name}` has pages of {shape[1]}, but `page` is {page}")
    pages, page, heads, _ = shape

    def has(*wanted: int) -> bool:
        return all(size <= 1 or own == it for size, own, it in zip(shape[1:], strides[1:], wanted, strict=True))

    is_head_major = not has(heads * width, width, 1)
    if is_head_major and not has(width, page * width, 1):
        raise ValueError(f"{said}, but each page should be dense, with either its tokens or its heads outermost")
    rows, slots = (1, page * heads) if is_head_major else (heads, page)
    pitch, rest = divmod(strides[0], rows * width) if pages > 1 and rows * width else (slots, 0)
    if rest or pitch < slots:
        raise ValueError(f"{said}, but its pages should not overlap, and be a multiple of {rows * width} apart")
    spanned = ((pages - 1) * pitch + slots if pages else 0, rows, width)
    return Layout(page, is_head_major, pitch if pitch > slots else 0, spanned, (rows * width, width, 1))


def are_joined(keys: torch.Tensor, values: torch.Tensor) -> bool:
    """Whether each value starts where its key ends."""
    return (
        values.data_ptr() - keys.data_ptr() == keys.shape[-1] * keys.itemsize
        and (values.shape[:-1], values.stride(), values.dtype) == (keys.shape[:-1], keys.stride(), keys.dtype)
        and values.untyped_storage().data_ptr() == keys.untyped_storage().data_ptr()
    )


def flatten(caches: dict[str, torch.Tensor], settings: dict[str, Setting]) -> dict[str, torch.Tensor]:
    """Dense views of the tensors of a cache, by the op's names. Adds the settings that describe them."""
    beside = 0
    if "values" in caches and caches["keys"].ndim > 0 and are_joined(caches["keys"], caches["values"]):
        settings["joined"], beside = True, caches.pop("values").shape[-1]
    page = int(settings["page"]) if "page" in settings else None
    layouts = {
        name: layout_of(name, it.shape, it.stride(), page, sum(it.shape[-1:]) + (beside if name == "keys" else 0))
        for name, it in caches.items()
    }
    keys = layouts["keys"]
    for name, layout in layouts.items():
        if layout[:3] != keys[:3]:
            raise ValueError(f"tensors `keys` and `{name}` should have pages of one size, order and distance in rows")
    settings["page"] = keys.page
    if keys.is_head_major:
        settings["head_major"] = True
    if keys.pitch:
        settings["page_pitch"] = keys.pitch
    return {name: it.as_strided(layouts[name].shape, layouts[name].strides) for name, it in caches.items()}
