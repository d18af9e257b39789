import os
import subprocess
import sys

import numpy as np
import pytest

import qiln
from qiln.cli import main
from qiln.errors import StorageError
from qiln.store.cache import Cache
from qiln.store.entries import sweep_staging
from tests.support.checkpoints import tiny_checkpoint


@pytest.fixture(scope="module")
def small_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    return [tiny_checkpoint(folder / f"m{seed}", seed=seed, num_hidden_layers=1) for seed in (0, 1)]


@pytest.mark.parametrize("fault", ["kill", "full"])
@pytest.mark.parametrize("where", ["cache", "folder", "direct"])
def test_every_write_can_fail(small_models, tmp_path, pytestconfig, where, fault):
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.faults", *small_models, tmp_path, where, fault],
        cwd=pytestconfig.rootpath,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) > 20


def test_four_processes_compile_once_and_agree(checkpoint, home):
    command = [
        sys.executable,
        "-m",
        "qiln",
        "run",
        checkpoint,
        "Hi",
        "--max-tokens=8",
        "--threads=1",
    ]
    jobs = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in "1234"
    ]
    texts, reports = zip(*(job.communicate() for job in jobs), strict=True)
    assert [job.returncode for job in jobs] == [0] * 4, reports
    assert len(set(texts)) == 1 and texts[0].strip()
    assert sum(b"from the checkpoint" in report for report in reports) == 1
    assert sum(b"compiling" in report for report in reports) == 1
    assert len(list((home / "packages").iterdir())) == 1


@pytest.mark.parametrize("target", ["cpu", "onnxruntime", "torch"])
def test_removing_the_cache_does_not_harm_a_running_model(checkpoint, home, target):
    with qiln.LLM(checkpoint, target=target, threads=1, ctx_len=32) as llm:
        want = llm.logits(llm.tokenizer.encode("Hi"))
    with qiln.LLM(checkpoint, target=target, threads=1, ctx_len=32) as llm:
        assert main(["cache", "remove", "--all"]) == 0
        assert not list(home.rglob("qiln-*.json"))
        np.testing.assert_array_equal(llm.logits(llm.tokenizer.encode("Hi")), want)
        assert llm.chat([{"role": "user", "content": "Hi"}], qiln.Sampling(max_tokens=2)).token_ids


def test_only_abandoned_work_is_swept_away(home):
    busy, abandoned, foreign = (
        home / "staging" / name for name in (f"export-{'a' * 16}", f"export-{'b' * 16}", "mine")
    )
    for folder in (busy, abandoned, foreign):
        folder.mkdir(parents=True)
    with Cache().lock("a" * 16):
        sweep_staging(Cache())
    assert (busy.exists(), abandoned.exists(), foreign.exists()) == (True, False, True)


def test_a_cache_that_cannot_be_made_is_named(checkpoint, home):
    home.write_text("a file")
    with pytest.raises(StorageError, match=f"cannot write to {home}.*QILN_HOME"):
        qiln.compile(checkpoint)
