import shutil

import pytest

import qiln
from tests.support.checkpoints import tiny_checkpoint
from tests.support.hub_fixtures import server as hub  # noqa: F401
from tests.support.store_fixtures import checkpoint, home  # noqa: F401


@pytest.fixture(scope="session")
def sources(tiny_llama, tmp_path_factory):
    """Two models of one size that answer differently."""
    folder = tmp_path_factory.mktemp("sources")
    shutil.copytree(tiny_llama, folder / "one")
    tiny_checkpoint(folder / "two", "llama", seed=1)
    return folder


@pytest.fixture
def pair(sources, home):  # noqa: F811
    """Both are compiled, and each has its greedy answer to "Hi"."""
    answers = {}
    for name in ("one", "two"):
        with qiln.LLM(sources / name, weights="exact", threads=1) as llm:
            answers[name] = llm.generate("Hi", qiln.Sampling(max_tokens=8))[0].text
    assert answers["one"] != answers["two"]
    return answers
