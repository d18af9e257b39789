import pytest

from qiln import LLM
from tests.support.adapters import tiny_adapter
from tests.support.scripted import agent_checkpoint
from tests.support.serving import server_process
from tests.vision.kits import seeing_checkpoint


@pytest.fixture(scope="session")
def adapter_dir(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "adapters"
    for seed, name in enumerate(("sql", "poems", "spare")):
        tiny_adapter(tiny_llama, folder / name, seed=seed + 1)
    return folder


@pytest.fixture(scope="session")
def server(tiny_llama, adapter_dir, tmp_path_factory):
    """One real `qiln serve` process for most tests. None of them may make it log a traceback."""
    log = tmp_path_factory.mktemp("server") / "log"
    flags = ["--served-model-name", "tiny", "--weights", "exact", "--kv", "float32"]
    flags += [f"--adapter={name}={adapter_dir / name}" for name in ("sql", "poems")]
    with server_process(log, tiny_llama, "--adapter-dir", adapter_dir, *flags) as endpoint:
        yield endpoint
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="session")
def twin(tiny_llama, adapter_dir):
    """The server's model, in this process."""
    adapters = {folder.name: folder for folder in adapter_dir.iterdir()}
    with LLM(tiny_llama, weights="exact", kv="float32", threads=1, adapters=adapters) as llm:
        yield llm


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A real process, whose model reasons, calls get_weather, and then answers."""
    folder = tmp_path_factory.mktemp("agent")
    flags = ["--served-model-name", "agent", "--api-key", "sesame", "--weights", "exact"]
    flags += ["--allow-origin", "https://app.example", "--max-stored-bytes", 20_000]
    model = agent_checkpoint(folder / "model")
    with server_process(folder / "log", model, *flags, key="sesame") as endpoint:
        yield endpoint
    assert "Traceback" not in endpoint.log.read_text()


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    return seeing_checkpoint(tmp_path_factory.mktemp("seeing"), "idefics3")


@pytest.fixture(scope="session")
def seeing(seeing_model, tiny_llama, tmp_path_factory):
    """A real process with a model that sees, "eyes", and one that does not."""
    log = tmp_path_factory.mktemp("seeing-server") / "log"
    flags = ["--served-model-name", "eyes", "--log-prompts", "--weights=exact", "--kv=float32"]
    with server_process(log, seeing_model, tiny_llama, *flags) as endpoint:
        yield endpoint
    assert "Traceback" not in log.read_text()
