"""A user's own kernel."""

import ctypes
import hashlib
import os
from collections.abc import Iterable
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch

from . import _native, _tuning
from ._op import NUMBERS, Op, Settings, Tensors
from ._tuning import Setting, StrPath

# The file name that errors and tables use for source that was passed as text.
TEXT_NAME = "kernel.tile"


def kernel(source_or_path: StrPath) -> "Kernel":
    """Parses tile source, or the file that holds it. Each new shape is compiled at its first call."""
    return Kernel(source_or_path)


class Kernel:
    """Call it with the kernel's parameters, in order or by name, and any other setting by name.

    It returns its `mut` tensors: one, or a tuple of several. If none of them is passed, they start as zeros.
    """

    def __init__(self, source_or_path: StrPath) -> None:
        given = os.fspath(source_or_path)
        is_text = isinstance(source_or_path, str) and any(mark in given for mark in "{\n") and not os.path.isfile(given)
        if is_text:
            self._take(None, _native.Op.file(TEXT_NAME, given))
        else:
            self._take(Path(given).absolute(), _native.Op.file(given, None))

    def _take(self, path: Path | None, native: _native.Op) -> None:
        self._path, self._op, self._order = path, Op(native), list(dict.fromkeys(native.parameters))

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self._path, self._op.native.text)

    def __repr__(self) -> str:
        return f"<tilewright.Kernel {self._op.name}>"

    def __call__(self, /, *arguments: torch.Tensor | float | None, **named: torch.Tensor | Setting | None) -> Any:
        outputs = self._op.run(*self._sort(arguments, named))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def tune(
        self,
        /,
        *arguments: torch.Tensor | float | None,
        tokens: Iterable[int] | None = None,
        budget: float | None = None,
        check: StrPath | None = None,
        **named: torch.Tensor | Setting | None,
    ) -> dict[str, Any]:
        """Tunes it for a call with these arguments, on their device. Later calls use the rows, in any process.

        `tokens` lists other sizes of the first dynamic dimension to tune it at. No argument is changed. The data is
        random, unless a tensor is int32: then the arguments are used, and saved beside the tables for `tables audit`.
        `check` is the file or the source of a check, for a kernel with several valid results.
        """
        tensors, settings = self._sort(arguments, named)
        given = {name: tensor for name, tensor in zip(self._op.names, tensors, strict=True) if tensor is not None}
        devices = {tensor.device for tensor in given.values()}
        if len(devices) != 1:
            raise ValueError(f"`tune` needs tensors that are on one device, not on {sorted(map(str, devices))}")
        described = [(name, tensor.dtype, list(tensor.shape)) for name, tensor in given.items()]
        _, shape = self._op.native.describe(described, settings)
        tables = _tuning.tables_folder()
        if any(tensor.dtype == torch.int32 for tensor in given.values()):
            contents = [bytes_of(tensor) for tensor in given.values()]
            file = kept(tables, "input.safetensors", repr(described).encode(), *contents)
            _native.save(file, list(zip(described, contents, strict=True)))
            words = [f"--input={file}", *_tuning.pairs(settings)]
        else:
            words = _tuning.pairs(shape)
        checker = None if check is None else Kernel(check)._file(tables)
        words += _tuning.flags(tokens=_tuning.listed(tokens), check=checker)
        kind, variables = only(devices.pop())
        words += [*_tuning.flags(budget=budget, device=kind), str(self._file(tables))]
        return _tuning.tune_here(words, tables, variables)

    def _sort(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Tensors, Settings]:
        names = self._op.names
        if len(arguments) > len(self._order):
            raise TypeError(f"too many arguments: {self._op.name} takes {self._order}")
        for name, value in zip(self._order, arguments, strict=False):
            if name in named:
                raise TypeError(f"`{name}` is given twice")
            named[name] = value
        tensors = tuple([named.pop(name, None) for name in names])
        for name, value in named.items():
            if isinstance(value, (*NUMBERS, str)):
                continue
            if not isinstance(value, Real):
                raise TypeError(f"`{name}` is none of the tensors {names}, so it should be a number or a string")
            named[name] = int(value) if isinstance(value, Integral) else float(value)
        return tensors, named

    def _file(self, tables: Path) -> Path:
        """The path of a file that holds the source as it was parsed."""
        path, text = self._path, self._op.native.text or ""
        try:
            if path and _native.Op.file(path, None).name == self._op.name:
                return path
        except ValueError:
            pass
        copy = kept(tables, path.name if path else TEXT_NAME, text.encode())
        draft = copy.with_name(f".{os.getpid()}")
        draft.write_bytes(text.encode())
        return draft.replace(copy)


def restore(path: Path | None, text: str) -> Kernel:
    """Rebuilds a kernel from its saved text, even if its file has changed or is gone."""
    copy = Kernel.__new__(Kernel)
    copy._take(path, _native.Op.file(path or TEXT_NAME, text))
    return copy


def kept(tables: Path, name: str, *contents: bytes) -> Path:
    """The path at which to save a file that a table's row will refer to."""
    digest = hashlib.sha256()
    for part in contents:
        digest.update(part)
    folder = tables / "kernels" / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


def bytes_of(tensor: torch.Tensor) -> bytes:
    dense = tensor.detach().cpu().contiguous()
    return bytes((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())) if dense.nbytes else b""


def only(device: torch.device) -> tuple[str, dict[str, str]]:
    """The command's `--device`, and the variable that hides every other GPU from it."""
    if device.type != "cuda":
        return device.type, {}
    kind = "hip" if torch.version.hip else "cuda"
    variable = f"{kind.upper()}_VISIBLE_DEVICES"
    visible = os.environ.get(variable) or os.environ.get("CUDA_VISIBLE_DEVICES")
    return kind, {variable: visible.split(",")[device.index] if visible else str(device.index)}
