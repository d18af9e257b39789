import pytest

from tests.support.adapters import tiny_adapter
from tests.support.qaic import qaic_sdk  # noqa: F401

pytest.register_assert_rewrite("tests.targets.platforms")


@pytest.fixture(scope="module")
def platform(request, tmp_path_factory):
    """Parametrised indirectly, from the lists in `platforms`."""
    with request.param.installed(tmp_path_factory.mktemp("sdk")):
        yield request.param


@pytest.fixture(scope="session")
def llama_adapters(tiny_llama, tmp_path_factory):
    """Of unequal ranks, on different sites."""
    folder = tmp_path_factory.mktemp("adapters")
    ends = ["q_proj", "embed_tokens", "lm_head"]
    return {
        "all": tiny_adapter(tiny_llama, folder / "all", seed=1, r=5),
        "ends": tiny_adapter(tiny_llama, folder / "ends", seed=2, r=8, target_modules=ends),
    }
