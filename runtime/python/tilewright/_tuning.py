"""Tuning, and the tables that calls use."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from . import _cluster, _command, _native

StrPath: TypeAlias = str | os.PathLike[str]
Setting: TypeAlias = int | float | str


def configure(*, tables: StrPath | None = None, cache: StrPath | None = None, strict_tables: bool = False) -> None:
    """Sets what the command's `--tables`, `--cache` and `--strict-tables` do, for all later calls."""
    _native.configure(tables, cache, strict_tables)


def tune(
    op: StrPath | None = None,
    *,
    model: StrPath | None = None,
    tp: int | None = None,
    tokens: Iterable[int] | None = None,
    budget: float | None = None,
    routing: StrPath | None = None,
    force: bool = False,
    device: str | None = None,
    tables: StrPath | None = None,
    ray: bool = False,
    shards: int | None = None,
    **settings: Setting,
) -> dict[str, Any]:
    """Tunes a library op or a `.tile` file, sized by `settings`, or a `model`'s ops, as `tilewright tune` does.

    With `ray`, the rows are shared out over the Ray cluster in `shards` parts, by default one for each GPU. The rows
    go to `tables`, by default the folder that calls use. The result is the command's JSON. A row that fails raises
    `RuntimeError`, once the others are written.
    """
    if (op is None) == (model is None):
        raise ValueError("give either `op` or `model`")
    if shards is not None and not (ray and shards > 0):
        raise ValueError("`shards` should be 1 or more, and needs `ray=True`")
    format = settings.pop("format", None) if op is None else None
    words = flags(tp=tp, format=format, tokens=listed(tokens), routing=routing, device=device) + pairs(settings)
    words += ["--force"] if force else []
    folder = Path(tables).absolute() if tables is not None else tables_folder()
    subject = os.fspath(op if op is not None else model or "")
    if ray:
        return finished(_cluster.tune(subject, op is None, words, folder, device, shards, budget))
    words += flags(budget=budget)
    return tune_here([*words, *([f"--model={subject}"] if op is None else ["--", subject])], folder)


def tune_here(words: list[str], tables: Path, variables: Mapping[str, str] = {}) -> dict[str, Any]:
    return finished(_command.run(["tune", *flags(tables=tables, cache=_native.folders()[1]), *words], variables))


def finished(result: dict[str, Any]) -> dict[str, Any]:
    _native.reload()
    failed = [row for row in result["rows"] if row["status"] == "failed"]
    errors = [f"{row['op']} {row['shape']} at {row['tokens']} tokens: {row['reason']}" for row in failed]
    if errors := errors + result["errors"]:
        raise RuntimeError("\n".join(["tuning failed:", *errors]))
    if result["rows"] and all(row["status"] == "skipped" for row in result["rows"]):
        raise RuntimeError("the budget ran out before any row was tuned")
    return result


def tables_folder() -> Path:
    if (folder := _native.folders()[0]) is None:
        raise ValueError("there is no folder for the user's tables; call `tilewright.configure(tables=...)`")
    return folder


def flags(**values: object) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


def pairs(settings: Mapping[str, Setting]) -> list[str]:
    return [f"--set={key}={value}" for key, value in settings.items()]


def listed(tokens: Iterable[int] | None) -> str | None:
    return None if tokens is None else ",".join(map(str, tokens))
