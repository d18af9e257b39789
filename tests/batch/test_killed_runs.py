"""A finished result is on disk, whatever ends the run and however it was retried."""

import json
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from qiln import LLM, Sampling
from qiln.batch.entry import Entry
from qiln.batch.growing_output import GrowingOutput
from qiln.batch.keys import Keys
from qiln.batch.running import in_order
from qiln.cli import main
from qiln.errors import RequestError
from tests.store.test_released_formats import FIXTURES

ITEMS = [Entry(line, f"prompt {line}", Sampling()) for line in range(1, 6)]
# Runs the command, and sends itself a signal once it has written 20 records.
KILLED = """
import os, sys
from qiln.batch.growing_output import GrowingOutput
from qiln.cli import main
write, written = GrowingOutput.write, []
def counted(*arguments):
    written.append(write(*arguments))
    if len(written) == 20:
        os.kill(os.getpid(), int(sys.argv[1]))
GrowingOutput.write = counted
main(sys.argv[2:])
"""


@dataclass
class Answer:
    text: str


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def refused(tiny_llama, tmp_path):
    """The command and the output of a run whose 40 lines were all too long."""
    prompts, output = tmp_path / "p.jsonl", tmp_path / "out.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": [n] * 40}) + "\n" for n in range(40)))
    files = [f"--prompts-file={prompts}", f"--output={output}"]
    command = ["run", str(tiny_llama), "--threads=1", "--max-tokens=2", "--weights=int8", *files]
    assert main([*command, "--ctx-len=32"]) == 2
    return [*command, "--ctx-len=64"], output


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_retried_results_outlive_a_kill(refused, capsys, how):
    command, output = refused
    assert (
        subprocess.run([sys.executable, "-c", KILLED, str(int(how)), *command]).returncode == -how
    )
    finished = [each["timings"] for each in records(output) if "text" in each]
    assert len(finished) == 20
    assert main(command) == 0 and "after the 20 results" in capsys.readouterr().err
    assert [each["line"] for each in records(output) if "text" in each] == list(range(1, 41))
    assert [each["timings"] for each in records(output)[:20]] == finished
    assert len(records(output)) == 40 and len(list(output.parent.iterdir())) == 2


def test_resuming_needs_no_room_for_a_second_copy(refused, capsys, monkeypatch):
    command, output = refused
    with monkeypatch.context() as patch:
        patch.setattr(
            "qiln.batch.record_file.shutil.disk_usage", lambda _: SimpleNamespace(free=100)
        )
        assert main(command) == 0 and "at its end" in capsys.readouterr().err
    assert [each["replaces"] for each in records(output)[40:]] == list(range(1, 41))
    assert main(command) == 0 and "0 answered" in capsys.readouterr().err
    assert [("text" in each, "replaces" in each) for each in records(output)] == [
        (True, False)
    ] * 40


def test_a_retry_can_be_cut_off_anywhere(tmp_path):
    def run(answer):
        output = GrowingOutput(str(path))
        for item in list(output.remaining(ITEMS.__iter__, [Keys("")])):
            output.write(item, answer(item))
        output.finish()
        before_closing = path.read_bytes()
        output.close()
        return before_closing

    path = tmp_path / "out"
    first = run(lambda item: Answer("old") if item.line % 2 else RequestError("too long"))
    appended, whole = run(lambda _: Answer(', "replaces": 1}')), path.read_bytes()
    for cut in range(len(first), len(appended) + 1, 7):
        path.write_bytes(appended[:cut] + b"\0" * (cut % 2))
        run(lambda _: Answer(', "replaces": 1}'))
        assert path.read_bytes() == whole
    assert [each["text"] == "old" for each in records(path)] == [True, False, True, False, True]


def test_results_that_wait_behind_a_slow_line_are_on_disk(tmp_path):
    (folder := tmp_path / "run").mkdir()
    output, slow_is_done, held = GrowingOutput(str(folder / "out")), threading.Event(), []

    def start(entry):
        done = slow_is_done.is_set if entry.line in (1, 4) else lambda: True
        return SimpleNamespace(unread=done, result=lambda: Answer(entry.prompt))

    def hold(item, outcome):
        output.save_early(item, outcome)
        held.append(item.line)
        if len(held) == 3:
            shutil.copytree(folder, tmp_path / "killed")
            slow_is_done.set()

    for item, outcome in in_order(output.remaining(ITEMS.__iter__, [Keys("")]), start, 10, hold):
        output.write(item, outcome)
    output.close()

    resumed = GrowingOutput(str(tmp_path / "killed" / "out"))
    left = list(resumed.remaining(ITEMS.__iter__, [Keys("")]))
    assert [item.line for item in left] == [1, 4]
    for item in left:
        resumed.write(item, Answer(item.prompt))
    resumed.finish()
    resumed.close()
    for each in (folder, tmp_path / "killed"):
        assert [record["text"] for record in records(each / "out")] == [i.prompt for i in ITEMS]
        assert [path.name for path in each.iterdir()] == ["out"]


@pytest.mark.parametrize("named", [0, 1, 2])
@pytest.mark.parametrize(("version", "weights"), [(1, "mxfp6"), (2, "q6")])
def test_a_released_file_goes_on_in_the_formats_that_it_began_in(
    tmp_path, capsys, version, weights, named
):
    run = FIXTURES / f"format-{version}" / "run"
    flags = [f"--weights={weights}", "--kv=float16"][:named]
    output = shutil.copyfile(run / "output.jsonl", tmp_path / "out")
    prompts = tmp_path / "p.jsonl"
    prompts.write_text((run / "prompts.jsonl").read_text() + '{"prompt": [5, 6], "logprobs": 0}\n')
    files = [f"--prompts-file={prompts}", f"--output={output}"]
    command = ["run", str(run.parent / "export"), "--max-tokens=4", "--threads=1", *files]
    assert main([*command, "--weights=q5"]) == main([*command, "--kv=q8"]) == 2
    assert main([*command, "--ctx-len=64", *flags]) == 0
    assert ("kv=float16, so it goes on" in capsys.readouterr().err) == (named < 2)
    with LLM(run.parent / "export", weights=weights, kv="float16", threads=1) as llm:
        wanted = llm.generate([[5, 6]], Sampling(max_tokens=4, logprobs=0))[0]
    assert records(output)[-1]["logprobs"] == wanted.logprobs


def test_a_file_is_not_carried_on_under_another_default(refused, monkeypatch):
    command = [word for word in refused[0] if "weights" not in word]
    assert main(command) == 0
    monkeypatch.setattr("qiln.batch.settings._CPU_DEFAULTS", "another")
    assert main(command) == 2
