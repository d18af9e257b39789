import io
import json
import os
import signal
import subprocess
import sys

import pytest

from qiln import LLM, Sampling
from qiln.batch.growing_output import GrowingOutput
from qiln.cli import main
from tests.support.adapters import tiny_adapter

FEW = Sampling(max_tokens=6)
QILN = [sys.executable, "-m", "qiln"]


@pytest.fixture(scope="module")
def adapter(tiny_llama, tmp_path_factory):
    return tiny_adapter(tiny_llama, tmp_path_factory.mktemp("adapter"))


@pytest.fixture(scope="module")
def llm(tiny_llama, adapter):
    with LLM(tiny_llama, threads=1, adapters={"sql": adapter}) as llm:
        yield llm


@pytest.fixture
def qiln(tiny_llama, capsys):
    def call(command, *arguments):
        status = main(
            [command, str(tiny_llama), "--threads=1", "--max-tokens=6", *map(str, arguments)]
        )
        return status, *capsys.readouterr()

    return call


def user(text):
    return {"role": "user", "content": text}


def records(text):
    return [json.loads(line) for line in text.split("\n") if line]


def write_lines(path, lines):
    path.write_text(
        "".join(f"{line if isinstance(line, str) else json.dumps(line)}\n" for line in lines)
    )
    return path


def test_run_applies_the_chat_template_unless_raw(qiln, llm):
    system = {"role": "system", "content": "be brief"}
    chat, raw, briefed = llm.generate([[user("hi")], "hi", [system, user("hi")]], FEW)
    assert len({chat.text, raw.text, briefed.text}) == 3
    status, out, err = qiln("run", "hi")
    assert (status, out) == (0, chat.text + "\n") and "tokens/s" in err
    assert qiln("run", "hi", "--raw")[1] == raw.text + "\n"
    assert qiln("run", "hi", "--system", "be brief")[1] == briefed.text + "\n"


def test_json_has_the_results_fields_and_flags_reach_the_sampler(qiln, llm):
    flags = ["--temperature=1", "--seed=3", "--logit-bias=7=4", "--logprobs=0"]
    (got,) = records(qiln("run", "hi", "--raw", "--json", *flags)[1])
    (want,) = llm.generate(
        "hi", Sampling(max_tokens=6, temperature=1, seed=3, logit_bias={7: 4}, logprobs=0)
    )
    for name in ("text", "token_ids", "finish_reason", "logprobs", "prompt_tokens"):
        assert got[name] == getattr(want, name)
    assert got["timings"]["total"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "empty"),
        (["x" * 300], "256"),
        (["hi", "--temperature=nan"], "temperature"),
        (["hi", "--prompts-file=x"], "not both"),
        (["hi", "--output=x"], "--prompts-file"),
        (["hi", "--logprobs=1"], "--json"),
        (["hi", "--adapter=a=x", "--adapter=b=y"], "--use-adapter"),
        (["--prompts-file=absent.txt"], "absent.txt"),
    ],
)
def test_a_refusal_is_short_and_exits_with_2(qiln, arguments, message):
    status, out, err = qiln("run", "-q", *arguments)
    assert (status, out) == (2, "") and message in err and err.count("\n") == 1


def test_a_prompts_file_keeps_its_order_around_bad_lines(qiln, llm, adapter, tmp_path):
    lines = [
        {"prompt": "one", "max_tokens": 40, "id": "first"},
        "{broken",
        {"messages": [user("one")], "adapter": "sql"},
        {"prompt": "one", "adapter": "absent"},
        {"prompt": [5, 6], "max_tokens": 1},
    ]
    path = write_lines(tmp_path / "prompts.jsonl", lines)
    status, out, err = qiln("run", "--prompts-file", path, "--json", f"--adapter=sql={adapter}")
    got = records(out)
    want = llm.generate(
        [[user("one")], [user("one")], [5, 6]],
        [Sampling(max_tokens=n) for n in (40, 6, 1)],
        [None, "sql", None],
    )
    assert [record["line"] for record in got] == [1, 2, 3, 4, 5] and got[0]["id"] == "first"
    assert [record["token_ids"] for record in got[::2]] == [result.token_ids for result in want]
    assert status == 2 and "line 2: not valid JSON" in err and "line 4: unknown adapter" in err


def test_a_lone_adapter_answers_plain_prompts(qiln, llm, adapter, tmp_path):
    tuned = llm.chat([user("hi")], FEW, "sql").text
    assert tuned != llm.chat([user("hi")], FEW).text
    for source in (["hi"], ["--prompts-file", write_lines(tmp_path / "p.txt", ["hi"])]):
        assert qiln("run", *source, f"--adapter=sql={adapter}")[1] == tuned + "\n"


def test_output_carries_on_from_any_cut_and_retries_mended_lines(qiln, tmp_path):
    lines = [{"prompt": f"number {n}"} for n in range(5)]
    prompts, output = write_lines(tmp_path / "p.jsonl", lines), tmp_path / "out.jsonl"

    def run(*more):
        status, _, err = qiln("run", "--prompts-file", prompts, "--output", output, *more)
        return status, err

    def answers():
        return [
            (each["line"], each.get("token_ids")) for each in records(output.read_text("utf-8"))
        ]

    assert run()[0] == 0
    whole, want = output.read_bytes(), answers()
    first = whole.index(b"\n") + 1
    for cut in (0, 3, first - 1, first, first + 20, len(whole) - 1, len(whole)):
        output.write_bytes(whole[:cut])
        kept = whole[: whole.rfind(b"\n", 0, cut) + 1]
        assert run()[0] == 0 and answers() == want and output.read_bytes().startswith(kept)

    status, err = run("--seed=1")
    assert status == 2 and "not a result of these prompts" in err and output.read_bytes() == whole

    output.unlink()
    write_lines(prompts, [lines[0], "{broken", *lines[2:4]])
    assert run()[0] == run()[0] == 2 and answers()[1] == (2, None)
    write_lines(prompts, lines)
    status, err = run()
    assert status == 0 and answers() == want and "2 answered" in err
    assert sorted(tmp_path.iterdir()) == [output, prompts]


def test_output_never_harms_another_file_or_another_run(qiln, tmp_path):
    prompts, notes = write_lines(tmp_path / "p.txt", ["hi"]), tmp_path / "notes"
    notes.write_text("my notes")
    for path in (prompts, notes):
        before = path.read_bytes()
        assert qiln("run", "--prompts-file", prompts, "--output", path)[0] == 2
        assert path.read_bytes() == before
    held = GrowingOutput(str(tmp_path / "out"))
    assert "another run" in qiln("run", "--prompts-file", prompts, "--output", tmp_path / "out")[2]
    held.close()


def test_standard_input_is_answered_line_by_line_under_an_ascii_locale(tiny_llama, llm):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [*QILN, "run", tiny_llama, "--threads=1", "--max-tokens=6", "--json"]
    options = {"env": {**os.environ, **ascii_only}, "stdout": subprocess.PIPE}
    want = llm.chat([user("caf\u00e9")], FEW).text
    assert (
        json.loads(subprocess.run([*command, "caf\u00e9".encode()], **options).stdout)["text"]
        == want
    )
    piped = subprocess.run(command, input="caf\u00e9\r\n".encode("utf-16"), **options)
    assert json.loads(piped.stdout)["text"] == want

    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*command, "--prompts-file=-"],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
        **pipes,
    ) as process:
        for _ in range(2):
            process.stdin.write("caf\u00e9\n".encode())
            process.stdin.flush()
            assert json.loads(process.stdout.readline())["text"] == want
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130 and b"Traceback" not in process.stderr.read()


def test_chat_remembers_and_reuses_its_kv(qiln, llm, monkeypatch):
    first = "tell me a long story about the sea, and about the stars"
    monkeypatch.setattr(
        sys, "stdin", io.StringIO(f"{first}\ngo\\\non\n/reset\n{first}\n/exit\nx\n")
    )
    status, out, err = qiln("chat")
    one = llm.chat([user(first)], FEW).text
    two = llm.chat([user(first), {"role": "assistant", "content": one}, user("go\non")], FEW).text
    assert (status, out) == (0, f"{one}\n{two}\n{one}\n") and err.count("cached)") == 2


def test_chat_says_when_it_forgets_and_survives_a_message_that_is_too_long(qiln, monkeypatch):
    said = ["x" * 70] * 4 + ["x" * 300, "/adapter absent", "hi"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(said)))
    status, _, err = qiln("chat")
    assert status == 0 and "forgotten" in err
    assert (err.count("tokens/s"), err.count("error")) == (5, 2)
