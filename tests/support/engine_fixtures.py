import pytest

from qiln.engine.speculation.step_cost import StepCost
from qiln.tokenizer.tokenizer import load_tokenizer
from tests.support.checkpoints import save_tiny_tokenizer
from tests.support.fake_runner import fake_llm


@pytest.fixture(autouse=True)
def untimed_speculation(monkeypatch):
    """How much is guessed follows the clock, which no test should depend on."""
    note = StepCost.note
    monkeypatch.setattr(StepCost, "note", lambda cost, rows, seconds: note(cost, rows, cost(rows)))
    return note


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    save_tiny_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def tokenizer(tokenizer_folder):
    return load_tokenizer(tokenizer_folder)


@pytest.fixture
def make_llm(tokenizer_folder):
    """Makes LLMs over fake runners. After the test, none may hold a page or a request."""
    made = []

    def make(runner=None, folder=tokenizer_folder, **options):
        made.append(fake_llm(folder, runner, **options))
        return made[-1]

    yield make
    for llm in made:
        if not llm.stats().error:
            llm.logits([0])  # commands run in order, so earlier cancellations are done after this
            stats = llm.stats()
            assert (stats.running, stats.waiting, stats.free_pages) == (0, 0, stats.total_pages)
        llm.close()
