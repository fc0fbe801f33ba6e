"""Prints the licences of the Rust crates that the binary and the Python extension link."""

import json
import re
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import Any

ROOT_PACKAGE = "tilewright-python"
LICENCE_FILE = re.compile(r"licen[cs]e|copying|copyright|notice", re.IGNORECASE)


def cargo(*words: str) -> str:
    return subprocess.run(["cargo", *words, "--locked"], stdout=subprocess.PIPE, text=True, check=True).stdout


def linked_crates() -> list[dict[str, Any]]:
    tree = cargo("tree", "--package", ROOT_PACKAGE, "--edges=normal,no-proc-macro", "--prefix=none")
    linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
    packages = json.loads(cargo("metadata", "--format-version=1", "--filter-platform=host-tuple"))["packages"]
    return [it for it in packages if it["source"] and (it["name"], f"v{it['version']}") in linked]


def texts(crate: dict[str, Any]) -> set[str]:
    """Those of bundled C libraries too. A crate that ships none is named with its licence and its authors."""
    files = Path(crate["manifest_path"]).parent.rglob("*")
    found = {it.read_text(errors="replace").strip() for it in files if it.is_file() and is_licence(it)}
    authors = ", ".join(crate["authors"]) or f"the authors of {crate['name']}"
    return found or {f"By {authors} ({crate['repository']}), under the terms of {crate['license']}."}


def is_licence(file: Path) -> bool:
    return bool(LICENCE_FILE.match(file.name)) and file.suffix != ".rs"


def main() -> None:
    users: dict[str, list[str]] = defaultdict(list)
    for crate in linked_crates():
        for text in sorted(texts(crate)):
            users[text].append(f"{crate['name']} {crate['version']} ({crate['license']})")
    for text, crates in users.items():
        print("=" * 80, *crates, "=" * 80, "", text, "", sep="\n")


if __name__ == "__main__":
    main()
