"""A user's own kernel."""

import ctypes
import hashlib
import os
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeAlias

import torch

from . import _native, _tuning
from ._op import BACKWARDS, NUMBERS, Op, Schedule, Settings, Tensors, scheduled
from ._tuning import Setting, StrPath

# The file name that errors and tables use for source that was passed as text.
TEXT_NAME = "kernel.tile"
# Beside tensors of indices, `tune` uses the caller's values for those up to this size, since they may belong together.
SMALL_BYTES = 1 << 20

Argument: TypeAlias = torch.Tensor | float | None
Named: TypeAlias = torch.Tensor | Setting | Schedule | None


def kernel(source_or_path: StrPath) -> "Kernel":
    """Parses tile source, or the file that holds it. Each new shape is compiled at its first call."""
    return Kernel(source_or_path)


class Kernel:
    """Call it with the kernel's parameters, in order or by name, and by name any other setting, a tuning
    parameter or `schedule`.

    It returns its `mut` tensors: one, or a tuple of several. Those that are not passed start as zeros.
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

    def __call__(self, /, *arguments: Argument, **named: Named) -> Any:
        return one_or_all(self._op.run(*self._sort(arguments, named)))

    def explain(self, /, *arguments: Argument, target: str | None = None, **named: Named) -> str:
        """The plan of each kernel of such a call, and its remarks, for the tensors' device or for `target`."""
        return self._op.native.show(*self._sort(arguments, named), target, False)

    def asm(self, /, *arguments: Argument, target: str | None = None, **named: Named) -> str:
        """The PTX or the assembly of such a call, for the tensors' device or for `target`."""
        return self._op.native.show(*self._sort(arguments, named), target, True)

    def interpret(self, /, *arguments: Argument, **named: Named) -> Any:
        """Makes the call in the interpreter, which finds races. Tensors on a GPU are copied to the CPU and back."""
        return one_or_all(self._op.interpret(*self._sort(arguments, named)))

    def register_backward(self, backward: "Kernel") -> None:
        """Makes autograd use a kernel for the gradients of calls that allocate all their outputs.

        Its parameters are matched by name. It may read this kernel's tensors and scalars, and `grad_NAME` for each
        output. It writes `grad_NAME` for each input that has a gradient.
        """
        inputs = [name for name, is_written, _ in self._op.tensors if not is_written]
        for name, is_written, _ in backward._op.tensors:
            allowed = [f"grad_{it}" for it in (inputs if is_written else self._op.outputs)]
            allowed += [] if is_written else self._op.names
            if name not in allowed:
                verb = "writes" if is_written else "reads"
                raise ValueError(f"the backward kernel {verb} `{name}`, which is none of {allowed}")
        BACKWARDS[self._op.name] = backward._op

    def tune(
        self,
        /,
        *arguments: Argument,
        tokens: Iterable[int] | None = None,
        budget: float | None = None,
        check: StrPath | None = None,
        **named: torch.Tensor | Setting | None,
    ) -> dict[str, Any]:
        """Tunes it for a call with these arguments, on their device. Later calls use the rows, in any process.

        `tokens` lists other sizes of the first dynamic dimension to tune it at. No argument is changed. The data is
        random, unless a tensor holds indices or lengths. Then it and the other small tensors are used, and are saved
        beside the tables for `tables audit`.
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
        words = _tuning.pairs(shape)
        if indices := self._op.native.indices(described, settings):
            described = [it for it in described if it[0] in indices or given[it[0]].nbytes <= SMALL_BYTES]
            contents = [bytes_of(given[name]) for name, _, _ in described]
            file = kept(tables, "input.safetensors", repr(described).encode(), *contents)
            _native.save(file, list(zip(described, contents, strict=True)))
            words.append(f"--input={file}")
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
        # A file may have a setting of its own that is named `schedule`.
        schedule = None if "schedule" in self._op.settable else named.pop("schedule", None)
        for name, value in named.items():
            if isinstance(value, (*NUMBERS, str)):
                continue
            if not isinstance(value, Real):
                raise TypeError(f"`{name}` is none of the tensors {names}, so it should be a number or a string")
            named[name] = int(value) if isinstance(value, Integral) else float(value)
        return tensors, named if schedule is None else scheduled(named, schedule)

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


def one_or_all(outputs: Sequence[torch.Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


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
