"""The prefix cache on disk."""

import errno
import os
import shutil
import subprocess
import sys
import threading

import pytest

from qiln import LLM, Sampling
from qiln.engine.memory.prefix_folder import PrefixFolder
from qiln.errors import OptionError, StorageError
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.fake_runner import FIXED, HYBRID, FakeRunner, fake_llm

SCORED = Sampling(max_tokens=4, ignore_eos=True, top_logprobs=3)
PROMPT = list(range(50))


def files_in(folder):
    return sorted(folder.glob("*/*"), key=lambda path: -path.stat().st_mtime_ns)


def answer(llm, prompt, adapter=None):
    with llm:
        (result,) = llm.generate([prompt], SCORED, adapter)
    return result.cached_tokens, result.top_logprobs


@pytest.fixture
def restart(tmp_path):
    """Answers one prompt with a new LLM over the same folder."""

    def run(prompt=PROMPT, layers=None, **options):
        runner = FakeRunner(**layers or {})
        llm = fake_llm(tmp_path, runner, prefix_cache_dir=tmp_path / "kept", **options)
        return answer(llm, prompt)

    return run


@pytest.mark.parametrize("layers", [None, HYBRID], ids=["plain", "hybrid"])
def test_a_prefix_outlives_its_llm_in_private_files(restart, tmp_path, layers):
    cached, scores = restart(layers=layers)
    assert cached == 0 and restart(layers=layers) == (48, scores)
    assert restart([*PROMPT[:20], 99], layers)[0] == (16 if layers else 20)
    assert restart([99, *PROMPT[1:]], layers)[0] == 0
    assert all(path.stat().st_mode & 0o077 == 0 for path in (tmp_path / "kept").rglob("*"))


@pytest.mark.parametrize("damage", ["flip", "cut", "grow", "swap", "delete", "folder"])
def test_a_damaged_entry_is_a_miss(restart, tmp_path, damage):
    _, scores = restart()
    path, other = files_in(tmp_path / "kept")[5:7]
    data = path.read_bytes()
    path.unlink()
    flipped = bytes([data[0] ^ 1]) + data[1:]
    contents = {"flip": flipped, "cut": data[:-1], "grow": data + b"0", "swap": other.read_bytes()}
    if damage in contents:
        path.write_bytes(contents[damage])
    elif damage == "folder":
        path.mkdir()
    assert restart() == (20, scores)
    assert damage == "folder" or restart() == (48, scores)


def test_the_oldest_entries_make_room_and_other_files_stay(restart, tmp_path):
    restart()
    (notes := files_in(tmp_path / "kept")[0].with_name("notes.txt")).write_text("mine")
    os.utime(notes, (0, 0))
    restart([7] * 50, prefix_cache_size=20 * 4096)
    assert notes.exists() and len(files_in(tmp_path / "kept")) <= 21
    assert restart([7] * 50)[0] == 48 and 0 < restart()[0] < 48


def test_steps_do_not_wait_for_the_disk_but_close_does(tmp_path, restart, monkeypatch):
    write, gate = PrefixFolder.write, threading.Event()
    monkeypatch.setattr(PrefixFolder, "write", lambda *given: gate.wait(60) and write(*given))
    with fake_llm(tmp_path, prefix_cache_dir=tmp_path / "kept") as llm:
        llm.generate([PROMPT], SCORED)
        assert not files_in(tmp_path / "kept")
        gate.set()
    assert restart()[0] == 48


def test_a_page_that_is_reused_before_it_is_written_is_left_out(tmp_path, restart, monkeypatch):
    write, gate = PrefixFolder.write, threading.Event()
    monkeypatch.setattr(PrefixFolder, "write", lambda *given: gate.wait(60) and write(*given))
    with fake_llm(tmp_path, FakeRunner(page_count=16), prefix_cache_dir=tmp_path / "kept") as llm:
        (first,) = llm.generate([PROMPT], SCORED)
        llm.generate([[7] * 60], SCORED)
        gate.set()
    assert restart() == (0, first.top_logprobs)


def test_a_full_disk_costs_one_notice(restart, monkeypatch, capsys):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tempfile.mkstemp", full)
    assert restart() == restart()
    assert capsys.readouterr().err.count("No space left") == 2


def test_a_folder_that_is_deleted_in_use_is_made_again(restart, tmp_path):
    llm = fake_llm(tmp_path, FakeRunner(), prefix_cache_dir=tmp_path / "kept")
    shutil.rmtree(tmp_path / "kept")
    _, want = answer(llm, PROMPT)
    cached, got = restart()
    assert cached > 0 and got == want
    assert files_in(tmp_path / "kept")[0].parent.stat().st_mode & 0o777 == 0o700


def test_what_cannot_be_honoured_is_refused(restart, tmp_path):
    for options in ({"prefix_cache": False}, {"prefix_cache_size": 0}, {"layers": FIXED}):
        with pytest.raises(OptionError, match=r"prefix_cache_(dir|size)"):
            restart(**options)
    with pytest.raises(OptionError, match="needs prefix_cache_dir"):
        fake_llm(tmp_path, prefix_cache_size=2**30)
    (tmp_path / "kept").write_text("a file")
    with pytest.raises(StorageError, match="kept"):
        restart()
    (tmp_path / f"qiln-prefixes-{os.geteuid()}").symlink_to(tmp_path)
    with pytest.raises(StorageError, match="link"):
        fake_llm(tmp_path, prefix_cache_dir=tmp_path)


def test_entries_are_keyed_by_weights_formats_and_adapter(tiny_llama, tmp_path):
    adapters = {"a": tiny_adapter(tiny_llama, tmp_path / "adapter")}
    other, prompt = tiny_checkpoint(tmp_path / "other", seed=1), list(range(100))
    variants = [
        (tiny_llama, {}, None),
        (tiny_llama, {"kv": "mxint8"}, None),
        (tiny_llama, {"weights": "int8"}, None),
        (tiny_llama, {"adapters": adapters}, "a"),
        (other, {}, None),
    ]
    cold, warm = (
        [
            answer(LLM(model, threads=1, prefix_cache_dir=tmp_path, **options), prompt, adapter)
            for model, options, adapter in variants
        ]
        for _ in range(2)
    )
    assert {cached for cached, _ in cold} == {0}
    assert warm == [(96, scores) for _, scores in cold]


def test_processes_share_a_folder_and_finish_writing_as_they_exit(tiny_llama, tmp_path):
    prompt = list(range(200))
    _, scores = answer(LLM(tiny_llama, threads=1), prompt)
    script = (
        "import sys, qiln; llm = qiln.LLM(sys.argv[1], threads=1, prefix_cache_dir=sys.argv[2]);"
        f"llm.generate([{prompt}], qiln.Sampling(max_tokens=1))"
    )
    command = [sys.executable, "-c", script, tiny_llama, tmp_path]
    assert [process.wait() for process in [subprocess.Popen(command) for _ in range(3)]] == [0] * 3
    assert answer(LLM(tiny_llama, threads=1, prefix_cache_dir=tmp_path), prompt) == (192, scores)
    assert len(files_in(tmp_path)) == 6
