"""Unpacks the archives that prepare.sh made, each when a contender first needs it."""

import fcntl
import functools
import hashlib
import os
import shutil
import sys
import tarfile
from pathlib import Path
from typing import Any

from harness.settings import PACKAGES


@functools.cache
def unpacked(name: str) -> Path:
    """Gives the archive's folder in the user's cache. Workers share it, and so do later runs."""
    archive = PACKAGES / f"{name}.tar.xz"
    if not archive.is_file():
        raise FileNotFoundError(f"there is no {archive}; run tools/peers/prepare.sh, or pass --packages")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tilewright-peers")
    folder = cache / f"{name}-{hashlib.sha256(archive.read_bytes()).hexdigest()[:16]}"
    cache.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            draft = folder.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            with tarfile.open(archive) as tar:
                tar.extractall(draft, filter="data")
            draft.rename(folder)
    return folder


def make_importable(name: str) -> None:
    if (folder := str(unpacked(name))) not in sys.path:
        sys.path.insert(0, folder)


def load_deep_gemm() -> Any:
    make_importable("deep_gemm")
    import deep_gemm

    return deep_gemm
