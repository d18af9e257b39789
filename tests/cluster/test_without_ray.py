import json
import socket
import sys

import pytest

from qiln import LLM
from qiln.cli import main


@pytest.fixture(params=["run", "serve"])
def command(request, tiny_llama, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hi\n")
    more = ["--prompts-file", str(tmp_path / "prompts.txt")] if request.param == "run" else []
    return [request.param, str(tiny_llama), *more, "--ray"]


def test_a_missing_ray_is_named_with_its_extra(command, monkeypatch, capsys):
    for name in [name for name in sys.modules if name.startswith("qiln.cluster")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "ray", None)
    assert main([*command, "127.0.0.1:1"]) == 2
    assert "pip install 'qiln[ray]'" in capsys.readouterr().err


def test_an_address_with_no_cluster_is_refused_at_once(command, capsys):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        assert main([*command, f"127.0.0.1:{reserved.getsockname()[1]}"]) == 2
    assert "cannot join a Ray cluster" in capsys.readouterr().err


def test_what_ray_prints_stays_out_of_the_results(tiny_llama, tmp_path, monkeypatch, capsys):
    def noisy(address, answer, items, save_early, arguments):
        with LLM(**arguments) as llm:
            for pair in answer(llm, items, save_early):
                print("(raylet) A worker died")
                yield pair

    monkeypatch.setattr("qiln.cluster.prompts.answer_on_ray", noisy)
    (tmp_path / "prompts.txt").write_text("One\nTwo\n")
    flags = ["--prompts-file", str(tmp_path / "prompts.txt"), "--json", "--max-tokens", "2"]
    assert main(["run", str(tiny_llama), *flags, "--ray", "unused"]) == 0
    printed = capsys.readouterr()
    assert [json.loads(line)["line"] for line in printed.out.splitlines()] == [1, 2]
    assert "A worker died" in printed.err
