"""The tests run on a GPU if PyTorch has one, and keep out of the user's folders."""

import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    for variable in ("XDG_CACHE_HOME", "XDG_DATA_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture
def tables(tmp_path):
    import tilewright

    (tmp_path / "tables").mkdir()
    tilewright.configure(tables=tmp_path / "tables")
    yield tmp_path / "tables"
    tilewright.configure()
