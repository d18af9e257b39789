"""Pictures on the command line and in files of prompts. `LLM` gives the replies."""

import io
import json
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

from qiln import LLM, Sampling
from qiln.batch.entry import Entry
from qiln.batch.pictures import ROWS_AHEAD
from qiln.batch.running import in_order
from qiln.cli import main
from tests.vision.kits import asking, picture, seeing_checkpoint

FEW = Sampling(max_tokens=4, logprobs=0)
A, B = picture(40, 24), picture(24, 40, 1)
TABLE = ("--image-column=file", "--prompt-template=What?", "--logprobs=0", "--output=out.jsonl")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return seeing_checkpoint(tmp_path_factory.mktemp("sees"), "idefics3")


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, threads=1) as llm:
        yield llm


@pytest.fixture
def qiln(model, tmp_path, monkeypatch, capsys):
    """Runs in a folder whose `data` has the pictures."""
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    A.save("data/a.png")
    B.save("data/b b.png")
    Path("data/cut.png").write_bytes(Path("data/a.png").read_bytes()[:99])

    def qiln(command, *flags, model=model):
        capsys.readouterr()
        return main(
            [command, str(model), "--threads=1", "--max-tokens=4", *flags]
        ), *capsys.readouterr()

    return qiln


def scores(llm, *parts):
    return llm.chat(asking(*parts), FEW).logprobs


def naming(path):
    """A user's message, as JSON holds it."""
    return json.loads(json.dumps(asking(Path(path), "What?"), default=str))


def written(name="logprobs"):
    return [json.loads(line).get(name) for line in Path("out.jsonl").read_bytes().splitlines()]


def test_run_shows_its_pictures_in_order(qiln, llm):
    flags = ["What?", "--image=data/a.png", "--image=data/b b.png", "--json", "--logprobs=0"]
    got = json.loads(qiln("run", *flags)[1])
    assert got["logprobs"] == scores(llm, A, B, "What?") != scores(llm, B, A, "What?")
    assert (
        json.loads(qiln("run", *flags, "--max-image-pixels=1")[1])["prompt_tokens"]
        < got["prompt_tokens"]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["hi", "--image=data/cut.png"], "the picture data/cut.png cannot be read"),
        (["hi", "--image=~absent.png"], "the picture ~absent.png cannot be read"),
        (["hi", "--image=data/a.png", "--raw"], "chat template"),
        (["--prompts-file=x", "--image=data/a.png"], "--image-column"),
        (["hi", "--image-column=file"], "--prompts-file"),
    ],
)
def test_a_bad_picture_or_flag_costs_no_model(qiln, flags, message):
    status, _, err = qiln("run", *flags, model="data")
    assert status == 2 and message in err


def test_a_tables_pictures_lie_beside_it_and_are_resumed_by_content(qiln, llm):
    def run(*files, flags=()):
        pd.DataFrame({"n": 1, "file": files}).to_csv("data/in.csv", index=False)
        return qiln("run", "--prompts-file=data/in.csv", *TABLE, *flags)[2]

    a, b = scores(llm, A, "What?"), scores(llm, B, "What?")
    Path("data/huge.png").write_bytes(b"P")
    with open("data/huge.png", "ab") as file:
        file.truncate(65 * 10**6)
    bad = ["cut.png", "absent.png", "huge.png", "in.csv"]
    run("a.png", *bad, "", '["a.png", "b b.png"]')
    assert written() == [a, *[None] * 5, scores(llm, A, B, "What?")]
    for error, words in zip(written("error")[1:], [*bad, "nothing in 'file'"], strict=False):
        assert words in error
    Path("data/a.png").rename("data/moved.png")
    B.save("data/a.png")
    assert " 1 answered" in run("a.png", "moved.png") and written() == [b, a]
    assert " 1 answered" in run("a.png", flags=["--max-image-pixels=1"]) and written() != [b]


def test_parquet_may_hold_the_pictures_themselves(qiln, llm):
    cells = [{"bytes": Path("data/a.png").read_bytes(), "path": "x"}, {"path": "b b.png"}]
    pd.DataFrame({"file": cells}).to_parquet("data/in.parquet")
    assert qiln("run", "--prompts-file=data/in.parquet", *TABLE)[0] == 0
    assert written() == [scores(llm, A, "What?"), scores(llm, B, "What?")]


def test_pictures_in_messages_lie_beside_their_file_and_are_resumed_by_content(qiln, llm):
    lines = [{"messages": naming(name)} for name in ("a.png", "b b.png")]
    Path("data/in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["--prompts-file=data/in.jsonl", *TABLE[2:]]
    assert qiln("run", *flags)[0] == 0
    assert written() == [scores(llm, A, "What?"), scores(llm, B, "What?")]
    picture(30, 30, 2).save("data/a.png")
    assert " 1 answered" in qiln("run", *flags)[2]
    assert written()[0] == scores(llm, picture(30, 30, 2), "What?")


def test_a_batch_file_may_name_pictures(qiln, llm):
    bodies = [{"messages": naming(name), "temperature": 0} for name in ("a.png", "cut.png")]
    lines = [
        {"custom_id": str(n), "url": "/v1/chat/completions", "body": body}
        for n, body in enumerate(bodies)
    ]
    Path("data/in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert qiln("run", "--prompts-file=data/in.jsonl", "--output=out.jsonl")[0] == 2
    good, bad = (response["body"] for response in written("response"))
    want = llm.chat(asking(A, "What?"), FEW)
    assert good["choices"][0]["message"]["content"] == want.content
    assert good["usage"]["prompt_tokens"] == want.prompt_tokens
    assert "data/cut.png" in bad["error"]["message"]


@pytest.mark.parametrize(
    "flags", [["--prompts-file=in.csv", *TABLE[:2]], ["--prompts-file=in.jsonl"]]
)
def test_a_model_without_a_tower_says_so_once_and_runs_no_row(qiln, tiny_llama, flags):
    Path("in.csv").write_text("file\n" + "data/a.png\n" * 3)
    lines = [{"prompt": "hi"}, *[{"messages": naming("data/a.png")}] * 3]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    status, out, err = qiln("run", *flags, model=tiny_llama)
    assert (status, out, err.count("no vision tower")) == (2, "", 1)


def test_few_rows_with_pictures_are_held_at_once():
    def start(entry):
        started.append(entry.line)
        if len(started) == ROWS_AHEAD:
            is_full.set()
        return SimpleNamespace(result=lambda: is_full.wait() and len(started))

    started, is_full = [], threading.Event()
    items = [Entry(line, asking(b"pixels"), FEW) for line in range(200)]
    held = [count - item.line for item, count in in_order(items, start, 999, None)]
    assert len(held) == 200 and max(held) == ROWS_AHEAD


def test_chat_keeps_its_pictures_and_survives_a_bad_one(qiln, llm, monkeypatch):
    said = "What?\n/image data/cut.png\n/image 'data/b b.png'\nAnd?\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO(said))
    status, out, err = qiln("chat", "--image=data/a.png")
    one = llm.chat(turns := asking(A, "What?"), FEW)
    turns += [{"role": "assistant", "content": one.content}, *asking(B, "And?")]
    two = llm.chat(turns, FEW)
    assert (status, out) == (0, f"{one.content}\n{two.content}\n")
    assert f"prompt {two.prompt_tokens} tokens" in err and "data/cut.png cannot be read" in err


def test_chat_counts_a_pictures_tokens_when_it_forgets(qiln, llm, monkeypatch):
    length = len(llm.check(asking(A, "What?")))
    monkeypatch.setattr(sys, "stdin", io.StringIO("/image data/a.png\nWhat?\n" * 3))
    status, _, err = qiln("chat", f"--ctx-len={length * 3 // 2}")
    assert status == 0 and "error" not in err and err.count("forgotten") == 2
