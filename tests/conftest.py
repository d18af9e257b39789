"""Fixtures for the whole suite."""

import gc
import os

import pytest

# Or torch's idle threads spin, on cores that the other test processes need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
pytest.register_assert_rewrite("tests.support")

from tests.support.checkpoints import tiny_checkpoint  # noqa: E402


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through torch and every test module again


@pytest.fixture(scope="session", autouse=True)
def qiln_home(tmp_path_factory):
    """Keeps the tests, and the processes that they start, out of the user's own cache."""
    home = tmp_path_factory.mktemp("qiln-home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QILN_HOME", str(home))
        patch.setenv("OLLAMA_MODELS", str(home / "no-ollama"))
        yield home


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A checkpoint folder that many tests share: copy it before changing it."""
    return tiny_checkpoint(tmp_path_factory.mktemp("checkpoint") / "tiny-llama", "llama")


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    """A checkpoint folder that many tests share: copy it before changing it."""
    return tiny_checkpoint(tmp_path_factory.mktemp("checkpoint") / "tiny-gpt2", "gpt2")
