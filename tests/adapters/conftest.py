import pytest

from tests.support.adapters import sites_of, tiny_adapter


@pytest.fixture(scope="session")
def llama_sites(tiny_llama):
    return sites_of(tiny_llama)


@pytest.fixture(scope="session")
def qv_adapter(tiny_llama, tmp_path_factory):
    """Shared between tests: copy it before changing it."""
    folder = tmp_path_factory.mktemp("qv")
    return tiny_adapter(tiny_llama, folder, target_modules=["q_proj", "v_proj"])
