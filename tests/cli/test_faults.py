"""A kill or a full disk at any write leaves no half result, and the same command then succeeds."""

import os
import subprocess
import sys

import pytest

from qiln.cli import main
from tests.labels.conftest import encoder, teams, tickets, write_csv  # noqa: F401
from tests.support.audio import bursts, encoded
from tests.support.hub_fixtures import server as hub  # noqa: F401
from tests.support.recognisers import tiny_wav2vec2

pytestmark = pytest.mark.slow
TABLE = ["--prompt-template={Body}", "--threads=1"]


@pytest.fixture(params=["kill", "full"])
def fail_each_write(request, tmp_path, monkeypatch, pytestconfig):
    (root := tmp_path / "root").mkdir()
    monkeypatch.chdir(root)
    monkeypatch.setenv("QILN_HOME", str(root / "home"))

    def run(result, *words):
        alone = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        done = subprocess.run(
            [sys.executable, "-m", "tests.support.command_faults", request.param, result, *words],
            env={**os.environ, **alone, "PYTHONPATH": str(pytestconfig.rootpath)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        assert int(done.stdout) > 3

    return run


@pytest.mark.parametrize("output", ["out/", "out/all.csv"])
def test_transcribing(fail_each_write, tmp_path, output):
    model, calls = tiny_wav2vec2(tmp_path / "model").folder, tmp_path / "calls"
    calls.mkdir()
    for seconds in (1, 5):
        (calls / f"{seconds}.wav").write_bytes(encoded(bursts(seconds)))
    words = ["transcribe", str(model), "--threads=1", "--ctx-len=100"]
    assert main([*words, str(calls / "1.wav")]) == 0
    fail_each_write("out/[!.]*", *words, calls, f"--output={output}")


def test_training_over_an_earlier_head(fail_each_write, encoder, tmp_path):  # noqa: F811
    rows = tickets(40)
    old = write_csv(tmp_path / "old.csv", [(text, f"old {team}") for text, team in rows])
    new = write_csv(tmp_path / "new.csv", rows[4:])
    words = ["train", str(encoder), *TABLE, "--label-column=Team", "--out=out"]
    assert main([*words, f"--prompts-file={old}"]) == 0
    fail_each_write("out/[!.]*", *words, f"--prompts-file={new}")


def test_classifying(teams, fail_each_write, tmp_path):  # noqa: F811
    rows = write_csv(tmp_path / "new.csv", tickets(20))
    words = ["classify", str(teams), *TABLE, f"--prompts-file={rows}"]
    assert main(words) == 0
    fail_each_write("out.csv", *words, "--output=out.csv")


def test_pulling(fail_each_write, hub, tiny_llama):  # noqa: F811
    hub.publish("owner/name", tiny_llama)
    words = ["pull", "owner/name", "--weights=exact", "--cache-dir=downloads"]
    fail_each_write("home/packages/*/[!.]*", *words)
