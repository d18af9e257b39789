import pytest

from qiln import LLM
from qiln.cli import main
from tests.support.adapters import tiny_adapter


@pytest.fixture(scope="session")
def adapter(tiny_llama, tmp_path_factory):
    return tiny_adapter(tiny_llama, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def llm(tiny_llama, adapter):
    with LLM(tiny_llama, threads=1, adapters={"sql": adapter}) as llm:
        yield llm


@pytest.fixture
def run(tiny_llama, tmp_path, monkeypatch, capsys):
    """`qiln run` on a file, in an empty folder. Gives the status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(file, *flags):
        capsys.readouterr()
        status = main(["run", str(tiny_llama), "--threads=1", f"--prompts-file={file}", *flags])
        return status, *capsys.readouterr()

    return run
