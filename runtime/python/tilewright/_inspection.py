"""The plan, the assembly and the interpreter for the library's ops, as a `Kernel` has them."""

from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec, Protocol, TypeVar, cast

from ._op import INSTEAD, Op, Runner, Settings, Tensors

Parameters = ParamSpec("Parameters")
Result_co = TypeVar("Result_co", covariant=True)


class Inspectable(Protocol[Parameters, Result_co]):
    def __call__(self, *arguments: Parameters.args, **named: Parameters.kwargs) -> Result_co: ...
    def explain(self, *arguments: Any, target: str | None = None, **named: Any) -> str: ...
    def asm(self, *arguments: Any, target: str | None = None, **named: Any) -> str: ...
    def interpret(self, *arguments: Parameters.args, **named: Parameters.kwargs) -> Result_co: ...


class Stopped(Exception):
    """Ends a function at its call of an op, and carries the op, the tensors and the settings."""


def stop(op: Op, tensors: Tensors, settings: Settings) -> NoReturn:
    raise Stopped(op, tensors, settings)


def inspectable(function: Callable[Parameters, Result_co]) -> Inspectable[Parameters, Result_co]:
    """Gives attributes to a function that runs one op with its `**settings`. Nothing wraps the function itself."""

    def call(runner: Runner, arguments: Any, named: Any) -> Result_co:
        return function(*arguments, **(named | {INSTEAD: runner}))

    def show(arguments: Any, named: Any, target: str | None, is_asm: bool) -> str:
        try:
            call(stop, arguments, named)
        except Stopped as stopped:
            op, tensors, settings = stopped.args
        return str(op.native.show(tensors, settings, target, is_asm))

    def explain(*arguments: Any, target: str | None = None, **named: Any) -> str:
        """The plan of each kernel of such a call, and its remarks, for the tensors' device or for `target`."""
        return show(arguments, named, target, False)

    def asm(*arguments: Any, target: str | None = None, **named: Any) -> str:
        """The PTX or the assembly of such a call, for the tensors' device or for `target`."""
        return show(arguments, named, target, True)

    def interpret(*arguments: Any, **named: Any) -> Result_co:
        """Makes the call in the interpreter. Tensors on a GPU are copied to the CPU and back."""
        return call(Op.interpret, arguments, named)

    vars(function).update(explain=explain, asm=asm, interpret=interpret)
    return cast("Inspectable[Parameters, Result_co]", function)
