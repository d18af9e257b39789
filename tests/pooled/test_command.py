"""`qiln embed`."""

import json
import subprocess

import numpy as np
import pytest

from qiln.cli import main
from tests.cluster.conftest import cluster  # noqa: F401
from tests.support.encoders import TEXTS, assert_close
from tests.support.serving import qiln_command

LONG = "the cat ran to a dog. " * 20


@pytest.fixture
def command(embedder, tmp_path):
    texts = tmp_path / "texts.txt"
    texts.write_text("\n".join([*TEXTS, LONG, "last"]), encoding="utf-8")
    flags = ["--prompts-file", texts, "--weights=exact", "--threads=1", "--prompt-name=query"]
    return ["embed", *map(str, [embedder[0], *flags])]


def test_a_run_carries_on_and_retries_what_was_too_long(command, embedder, tmp_path, capsys):
    output = tmp_path / "vectors.jsonl"
    command += ["--output", str(output)]
    assert main(command) == 2
    assert "line 5: the input has" in capsys.readouterr().err
    output.write_bytes(output.read_bytes()[:-30])
    assert main([*command, "--truncate"]) == 0
    assert "after the 4 results" in capsys.readouterr().err
    got = [json.loads(line)["embedding"] for line in output.read_text().splitlines()]
    assert_close(np.array(got), embedder[1].encode([*TEXTS, LONG, "last"], prompt_name="query"))
    assert main([*command, "--dimensions=4"]) == 2
    assert "not a result of these" in capsys.readouterr().err


@pytest.mark.slow
def test_a_cluster_gives_the_same_bits(command, cluster, capsys):  # noqa: F811
    status = main(command)
    there = subprocess.run(
        qiln_command(*command, "--ray", cluster.address), capture_output=True, text=True
    )
    assert (there.returncode, there.stdout) == (status, capsys.readouterr().out), there.stderr
