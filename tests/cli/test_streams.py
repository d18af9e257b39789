"""The command under a shell's redirections."""

import json
import shlex
import subprocess
import sys

import pytest

from qiln import LLM, Sampling


@pytest.fixture(scope="module")
def shell(tiny_llama):
    def call(line):
        run = [sys.executable, "-m", "qiln", "run", str(tiny_llama), "--weights=int8"]
        line = line.replace("RUN", shlex.join([*run, "--threads=1", "--max-tokens=6"]))
        done = subprocess.run(["sh", "-c", line], capture_output=True, stdin=subprocess.DEVNULL)
        assert b"Traceback" not in done.stderr
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    return call


@pytest.fixture(scope="module")
def answer(tiny_llama):
    with LLM(tiny_llama, weights="int8", threads=1) as llm:
        yield (
            lambda text: llm.chat([{"role": "user", "content": text}], Sampling(max_tokens=6)).text
        )


def test_piped_text_beside_a_prompt_gets_a_notice_and_is_left_for_others(shell, answer):
    status, out, err = shell("echo TEXT | (RUN hi; cat)")
    assert (status, out) == (0, f"{answer('hi')}\nTEXT\n") and "--stdin" in err


def test_stdin_joins_the_two(shell, answer):
    status, out, err = shell("echo TEXT | RUN hi --stdin")
    assert (status, out) == (0, answer("hi\n\nTEXT") + "\n") and "not used" not in err


@pytest.mark.parametrize("stderr", ["2>&-", "2>/dev/full"])
def test_results_need_no_stderr(shell, answer, stderr):
    _, out, _ = shell(f"""printf '{{"prompt": 1}}\\n"hi"' | RUN --prompts-file - --json {stderr}""")
    assert [json.loads(line).get("text") for line in out.split("\n")[:-1]] == [None, answer("hi")]


def test_a_closed_stdout_is_refused_unless_the_results_go_elsewhere(shell, answer, tmp_path):
    status, _, err = shell("RUN hi >&-")
    assert status == 2 and "standard output is closed" in err
    assert shell(f"echo hi | RUN --prompts-file - --output {tmp_path}/out >&-")[0] == 0
    assert json.loads((tmp_path / "out").read_bytes())["text"] == answer("hi")
