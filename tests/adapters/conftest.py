import functools

import pytest

from tests.support.adapters import info_of, tiny_adapter


@pytest.fixture(scope="session")
def llama_info(tiny_llama):
    return info_of(tiny_llama)


@pytest.fixture(scope="session")
def qv_adapter(tiny_llama, tmp_path_factory):
    """Shared between tests: copy it before changing it."""
    folder = tmp_path_factory.mktemp("qv")
    return tiny_adapter(tiny_llama, folder, target_modules=["q_proj", "v_proj"])


@pytest.fixture(scope="module")
def bench_for(request, tmp_path_factory):
    """`bench_for(model)`: the test module's own `Bench` of that model, which is made once."""

    @functools.cache
    def get(model):
        bench = request.module.Bench(model, tmp_path_factory.mktemp(model))
        request.addfinalizer(bench.close)
        return bench

    return get
