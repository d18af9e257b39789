import pytest

from tests.support.listener import Listener


@pytest.fixture
def listener():
    return Listener()


@pytest.fixture
def llm(listener, tiny_llama):
    with listener.llm(tiny_llama) as llm:
        yield llm
