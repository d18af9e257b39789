import shutil

import pytest


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Each of these tests starts with an empty cache."""
    monkeypatch.setenv("QILN_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def checkpoint(tiny_llama, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(tiny_llama, tmp_path / "tiny")
