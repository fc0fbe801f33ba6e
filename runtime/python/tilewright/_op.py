"""The two ways to run an op: directly through the extension, or as a custom op when PyTorch must see the call.

The custom ops serve every kernel, which they take by name. `call` allocates the outputs, `call_into` is given them, and
`blanks` allocates those that a call into the others lacks.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, cast

import torch
from torch.compiler import is_dynamo_compiling

from . import _native
from ._tuning import Setting

Settings: TypeAlias = dict[str, Setting]
Schedule: TypeAlias = str | Mapping[str, int]
Tensors: TypeAlias = tuple[torch.Tensor | None, ...]
Runner: TypeAlias = Callable[["Op", Tensors, Settings], Sequence[torch.Tensor]]

# The key of a setting that holds a `Runner`, which then takes the call. Like any setting, it passes through the
# function of a library op, which so prepares the arguments in its usual way.
INSTEAD = "call.instead"


class Op:
    def __init__(self, native: _native.Op) -> None:
        self.native, self.name, self.tensors, self.scalars = native, native.name, native.tensors, native.scalars
        self.names = [name for name, _, _ in self.tensors]
        # Lists, which Dynamo can trace. A call can give a setting in any letter case.
        settable, outputs = native.declared
        self.settable = [name.lower() for name in settable]
        self.outputs = [name for name in self.names if name in outputs]
        OPS[self.name] = self

    def run(self, tensors: Tensors, settings: Settings) -> Sequence[torch.Tensor]:
        """Takes a tensor or `None` for each tensor parameter, and returns the tensors that the op writes."""
        if INSTEAD in settings:
            return cast("Runner", settings.pop(INSTEAD))(self, tensors, settings)
        if not is_dynamo_compiling() and (outputs := self.native.run(tensors, settings, False)) is not None:
            return outputs
        read, written = {}, {}
        for (name, is_written, _), tensor in zip(self.tensors, tensors, strict=True):
            if isinstance(tensor, torch.Tensor) and is_written:
                written[name] = tensor
            elif isinstance(tensor, torch.Tensor):
                read[name] = tensor
            elif tensor is not None:
                raise TypeError(f"`{name}` should be a tensor, not {type(tensor).__name__}")
        for name, tensor in {**read, **written}.items():
            check_order(name, tensor)
        # Numbers may be symbolic, so they stay numbers. Everything else goes in one string, which any tracer supports.
        numbers = {key: value for key, value in settings.items() if isinstance(value, NUMBERS)}
        texts = [f"{key}={value}" for key, value in settings.items() if key not in numbers]
        names = ",".join([*read, *written, *numbers, *texts])
        if not written:
            return list(torch.ops.tilewright.call(self.name, names, list(read.values()), list(numbers.values())))
        for name, tensor in {**read, **written}.items():
            if tensor.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"tensor `{name}` requires a gradient, which a call that is given its outputs loses")
        if missing := [name for name in self.outputs if name not in written]:
            given = [*read.values(), *written.values()]
            blanks = torch.ops.tilewright.blanks(self.name, names, given, list(numbers.values()))
            written.update(zip(missing, blanks, strict=True))
            names = ",".join([*read, *written, *numbers, *texts])
        arguments = list(read.values()), list(written.values()), list(numbers.values())
        torch.ops.tilewright.call_into(self.name, names, *arguments)
        return [written[name] for name in self.names if name in written]

    def interpret(self, tensors: Tensors, settings: Settings) -> Sequence[torch.Tensor]:
        """As `run`, in the interpreter. Tensors on a GPU are copied to the CPU and back."""
        copies = tuple(tensor.cpu() if isinstance(tensor, torch.Tensor) else tensor for tensor in tensors)
        with torch.no_grad():
            outputs = self.native.run(copies, settings, True, True) or ()
            given = {id(copy): tensor for copy, tensor in zip(copies, tensors, strict=True) if tensor is not None}
            device = next(iter(given.values())).device
            return [given[id(it)].copy_(it) if id(it) in given else it.to(device) for it in outputs]


def scheduled(settings: Settings, schedule: Schedule | None) -> Settings:
    """Adds a schedule's fields to the settings, as the extension takes them."""
    if isinstance(schedule, str):
        fields = [field.partition("=") for field in schedule.split(",") if field.strip()]
        settings.update({f"schedule.{name.strip()}": value for name, _, value in fields})
    elif isinstance(schedule, Mapping):
        settings.update({f"schedule.{name}": str(value) for name, value in schedule.items()})
    elif schedule is not None:
        raise TypeError(f"`schedule` should be a string or a dict, not {type(schedule).__name__}")
    return settings


NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
OPS: dict[str, Op] = {}
# The backward kernel of an op, by its name.
BACKWARDS: dict[str, Op] = {}


def check_order(name: str, tensor: torch.Tensor) -> None:
    """Refuses a tensor that an engine has marked as reordered. A view or a copy in a traced graph loses the mark."""
    if not is_dynamo_compiling():
        _native.check_order(name, tensor)
    # Dynamo cannot trace the extension. It can trace this, and then guards on the marks.
    elif marks := [mark for mark in _native.MARKS for it in (tensor, tensor._base) if getattr(it, mark, False)]:
        raise ValueError(f"tensor `{name}` has `{marks[0]}` set, so it was reordered for another library's kernels")


def unpack(op: str, names: str, tensors: list[torch.Tensor], numbers: list[Any]) -> tuple[Op, Tensors, Settings]:
    if op not in OPS:
        raise ValueError(f"this process has no kernel {op}; load it with `tilewright.kernel` first")
    words = names.split(",")
    given, keys = dict(zip(words, tensors, strict=False)), words[len(tensors) :]
    settings: Settings = dict(zip(keys, numbers, strict=False))
    settings.update(text.partition("=")[::2] for text in keys[len(numbers) :])
    return OPS[op], tuple(map(given.get, OPS[op].names)), settings


def call(name: str, names: str, inputs: list[torch.Tensor], numbers: list[Any]) -> list[torch.Tensor]:
    op, tensors, settings = unpack(name, names, inputs, numbers)
    return list(op.native.run(tensors, settings, True) or ())


def call_into(
    name: str, names: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor], numbers: list[Any]
) -> None:
    call(name, names, inputs + outputs, numbers)


def blanks(name: str, names: str, inputs: list[torch.Tensor], numbers: list[Any]) -> list[torch.Tensor]:
    return [tensor.zero_() for tensor in fake_call(name, names, inputs, numbers)]


def fake_call(name: str, names: str, inputs: list[torch.Tensor], numbers: list[Any]) -> list[torch.Tensor]:
    """The outputs that are not given, left empty.

    A dynamic axis keeps its symbol. Any other size is compiled into the kernel, and so specialises the graph too.
    """
    op, tensors, settings = unpack(name, names, inputs, numbers)
    scalars = {scalar.lower() for scalar in op.scalars}
    settings = {key: plain(value) for key, value in settings.items() if key.lower() not in scalars}
    fixed = {key.lower() for key in settings}
    axes = {
        name: {index: axis for index, axis in enumerate(own) if axis and not fixed & {axis.lower(), "tokens"}}
        for name, _, own in op.tensors
    }
    symbols: dict[str | None, Any] = {}
    described = []
    for name, tensor in zip(op.names, tensors, strict=True):
        if tensor is not None:
            shape = [1 if index in axes[name] else int(size) for index, size in enumerate(tensor.shape)]
            described.append((name, tensor.dtype, shape))
            for index, size in enumerate(tensor.shape):
                if index in axes[name]:
                    symbols.setdefault(axes[name][index], size)
    return [
        inputs[0].new_empty([symbols.get(axes[name].get(index), size) for index, size in enumerate(shape)], dtype=dtype)
        for name, dtype, shape in op.native.describe(described, settings)[0]
        if all(name != given for given, _, _ in described)
    ]


def plain(value: Any) -> Any:
    return (
        int(value) if isinstance(value, torch.SymInt) else float(value) if isinstance(value, torch.SymFloat) else value
    )


def keep(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    """Saves what the op's backward kernel reads, if it has one."""
    op, tensors, settings = unpack(*inputs)
    ctx.op, ctx.names = op, inputs[1].split(",")[: len(inputs[2])]
    ctx.types, ctx.kernel = [(tensor.shape, tensor.dtype) for tensor in inputs[2]], BACKWARDS.get(op.name)
    if ctx.kernel:
        known = dict(zip(op.names, tensors, strict=True)) | dict(zip(op.outputs, output, strict=True))
        ctx.save_for_backward(*map(known.get, ctx.kernel.names))
        ctx.settings = {key: value for key, value in settings.items() if key.lower() in ctx.kernel.settable}


def backward(ctx: Any, gradients: list[torch.Tensor]) -> tuple[Any, ...]:
    """A missing gradient fails when it runs, and not when it is traced, so that a model compiles for inference."""
    found = {}
    if ctx.kernel:
        given = dict(zip(ctx.kernel.names, ctx.saved_tensors, strict=True))
        given.update({f"grad_{name}": gradient for name, gradient in zip(ctx.op.outputs, gradients, strict=True)})
        results = ctx.kernel.run(tuple(map(given.get, ctx.kernel.names)), ctx.settings)
        found = dict(zip(ctx.kernel.outputs, results, strict=True))

    def gradient(name: str, shape: torch.Size, dtype: torch.dtype) -> Any:
        if f"grad_{name}" in found:
            return found[f"grad_{name}"].view(shape)
        return torch.ops.tilewright.no_gradient(ctx.op.name, gradients[0], shape, dtype)

    wanted = zip(ctx.names, ctx.types, ctx.needs_input_grad[2], strict=True)
    results = [gradient(name, *kind) if is_wanted else None for name, kind, is_wanted in wanted]
    # PyTorch mistakes an empty list of numbers for a list of tensors.
    return None, None, results, [] if ctx.needs_input_grad[3] == [] else None


def no_gradient(op: str, gradient: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
    raise RuntimeError(f"Tilewright's `{op}` has no backward pass for an input that requires a gradient")


def define(schema: str, real: Any, fake: Any) -> None:
    LIBRARY.define(real.__name__ + schema, tags=(torch.Tag.flexible_layout,))
    LIBRARY.impl(real.__name__, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilewright::{real.__name__}", fake, lib=LIBRARY)


LIBRARY = torch.library.Library("tilewright", "DEF")
define("(str op, str names, Tensor[] inputs, Scalar[] numbers) -> Tensor[]", call, fake_call)
define("(str op, str names, Tensor[] inputs, Scalar[] numbers) -> Tensor[]", blanks, fake_call)
define("(str op, str names, Tensor[] inputs, Tensor(a!)[] outputs, Scalar[] numbers) -> ()", call_into, lambda *_: None)
define(
    "(str op, Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor",
    no_gradient,
    lambda _, gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype),
)
torch.library.register_autograd("tilewright::call", backward, setup_context=keep, lib=LIBRARY)
