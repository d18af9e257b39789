"""A result belongs to its row's prompt and settings. A stub stands in for the model."""

import csv
import gzip
import json
import random
import shutil
from contextlib import ExitStack
from dataclasses import dataclass, field, make_dataclass
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

from qiln import Sampling
from qiln.batch.batch import Batch, BatchOptions
from qiln.batch.entry import BadLine, Entry
from qiln.batch.keys import Keys
from qiln.batch.tables.results import GENERATED
from qiln.cli import main
from qiln.errors import RequestError, StorageError
from tests.store.test_released_formats import FIXTURES

MODEL = FIXTURES / "format-2" / "cpu-exact"  # only for its key
OUTPUTS = ["out.jsonl", "out.jsonl.gz", "out.csv", "out.parquet"]


@dataclass
class Answer:
    text: str


class Killed(Exception):
    pass


@pytest.fixture
def answer(tmp_path, monkeypatch):
    """Runs (id, prompt) rows, and gives the prompts that were asked. No two replies are alike."""
    monkeypatch.chdir(tmp_path)
    serial = count()

    def answer(rows, output, kill_after=None, rng=None, **settings):
        is_table = "jsonl" not in output
        frame = pd.DataFrame(rows, columns=["id", "prompt"])
        source = "in.parquet" if is_table else "in.jsonl"
        frame.to_parquet(source) if is_table else frame.to_json(
            source, orient="records", lines=True
        )
        asked = []

        def outcomes(items):
            made = [(item, reply(item)) for item in list(items)[:kill_after]]
            early = rng.sample(made, len(made) // 2) if rng else []
            for pair in early:
                batch.save_early(*pair)
            for at, pair in enumerate(made):
                if kill_after is not None and all(each in early for each in made[at:]):
                    break
                yield pair
            if kill_after is not None:
                raise Killed

        def reply(item):
            if isinstance(item, BadLine) or item.prompt == "bad":
                return RequestError("no")
            asked.append(item.prompt)
            return Answer(f"{item.prompt} {next(serial)}")

        with ExitStack() as opened:
            batch = Batch(BatchOptions(source, output=output), {"model": MODEL}, opened)
            items = batch.read(GENERATED, sampling=Sampling(**settings), raw=True)
            try:
                list(batch.save(outcomes(batch.remaining(items))))
            except Killed:
                assert kill_after is not None
        return asked

    return answer


def texts(output):
    if "jsonl" in output:
        with (gzip.open if output.endswith("gz") else open)(output, "rt") as file:
            rows = list(map(json.loads, file))
        assert [row["line"] for row in rows] == list(range(1, len(rows) + 1))
    else:
        rows = (pd.read_csv if "csv" in output else pd.read_parquet)(output).to_dict("records")
    return [(row["id"], row["text"] if pd.notna(row.get("text")) else None) for row in rows]


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("settings", [{}, {"temperature": 1, "seed": 1}, {"temperature": 1}])
def test_no_row_is_asked_twice_however_rows_move_and_runs_end(answer, output, settings):
    rng, is_random = random.Random(output), settings == {"temperature": 1}
    prompts = {n: "bad" if n % 7 == 3 else f"p{n}" for n in range(24)}
    asked, had, rows = [], {}, [(0, "p0")]
    for _ in range(25):
        change = rng.randrange(4)
        if change == 0:
            rows = rng.sample(list(prompts.items()), rng.randrange(1, 12))
        elif change == 1:
            rows = rows + rng.sample(sorted(prompts.items() - set(rows)), len(rows) < 20)
        elif change == 2:
            rows = rows[: rng.randrange(len(rows)) + 1]
        kill_after = rng.choice([None, rng.randrange(5)])
        asked += answer(rows, output, kill_after, rng, **settings)
        assert len(set(asked)) == len(asked)
        if kill_after is None:
            assert [label for label, _ in texts(output)] == [label for label, _ in rows]
            for label, text in texts(output):
                assert (text or "bad").split()[0] == prompts[label]
                assert had.setdefault(label, text) == text
    answer([(0, "p0")], output, **settings)
    assert answer([(0, "p0"), (99, "p0")], output, **settings) == ["p0"] * is_random


@pytest.mark.parametrize("output", OUTPUTS)
def test_equal_rows_each_keep_their_own_sample(answer, output):
    rows = [(n, "same") for n in range(4)]
    assert len(answer(rows, output, temperature=1)) == 4
    first = dict(texts(output))
    assert len(set(first.values())) == 4
    assert (
        answer(rows[2:], output, temperature=1) == []
        and dict(texts(output)).items() < first.items()
    )
    assert answer([(9, "same"), *rows[::-1]], output, temperature=1) == ["same"]
    new, *old = texts(output)
    assert dict(old) == first and new[1] not in first.values()
    # With other ids, they still have a sample each.
    assert answer([(n + 20, "same") for n in range(5)], output, temperature=1) == []
    assert len(set(dict(texts(output)).values())) == 5


def test_a_sample_that_a_kill_left_in_two_files_is_given_once(answer):
    answer([(0, "same")], "out.jsonl", temperature=1)
    shutil.copy("out.jsonl", ".out.jsonl.early")
    assert answer([(0, "same"), (1, "same")], "out.jsonl", temperature=1) == ["same"]
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize("output", OUTPUTS)
def test_other_settings_are_refused_until_the_output_is_removed(answer, output):
    answer([(0, "a"), (1, "b")], output)
    answer([(0, "a")], output)
    before = Path(output).read_bytes()
    with pytest.raises(StorageError, match="not a result of these"):
        answer([(0, "a")], output, max_tokens=3)
    assert Path(output).read_bytes() == before
    Path(output).unlink()
    assert answer([(0, "a"), (1, "b")], output) == ["a", "b"]


def test_a_full_disk_at_the_end_loses_nothing(answer, monkeypatch):
    answer([(0, "a"), (1, "b")], "out.jsonl")
    before = Path("out.jsonl").read_bytes()
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="No space"):
        patch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=-1))
        answer([(2, "c"), (1, "b")], "out.jsonl")
    assert Path("out.jsonl").read_bytes() == before
    assert answer([(2, "c"), (1, "b"), (0, "a")], "out.jsonl") == []


def test_a_later_setting_changes_a_key_only_when_it_is_set(monkeypatch):
    more = [("later", int, field(default=0))]
    later = make_dataclass("Sampling", more, bases=(Sampling,), frozen=True)
    today = Keys("").of(Entry(1, "a", Sampling(top_k=2)))
    monkeypatch.setattr("qiln.batch.keys._DEFAULTS", vars(later()))
    assert Keys("").of(Entry(1, "a", later(top_k=2))) == today
    assert Keys("").of(Entry(1, "a", later(top_k=2, later=1))) != today


@pytest.mark.parametrize("format", ["format-1", "format-2"])
@pytest.mark.parametrize("moves_at_once", [True, False])
def test_a_released_output_follows_its_rows(tmp_path, monkeypatch, capsys, format, moves_at_once):
    monkeypatch.chdir(shutil.copytree(FIXTURES / format / "run", tmp_path / "run"))
    command = ["run", str(FIXTURES / format / "export"), "--max-tokens=4", "--ctx-len=64"]
    command += ["--threads=1", "--prompts-file=prompts.jsonl", "--output=output.jsonl"]
    lines = Path("prompts.jsonl").read_text().splitlines()
    old = [json.loads(line) for line in Path("output.jsonl").read_bytes().splitlines()[:4]]
    if not moves_at_once:  # then no search is needed, as it would have to be in a long file
        assert main(command) == 0
        monkeypatch.setattr("qiln.store.migrations.results_2.OldResults._search", None)
    for order in ([3, 0], [2, 3, 0]):
        Path("prompts.jsonl").write_text("\n".join(lines[at] for at in order))
        assert main(command) == 0 and " 0 answered" in capsys.readouterr().err
        new = map(json.loads, Path("output.jsonl").read_bytes().splitlines())
        assert [(each["line"], each["timings"]) for each in new] == [
            (line, old[at]["timings"]) for line, at in enumerate(order, 1)
        ]


def test_a_released_journal_follows_its_rows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-2" / "table", tmp_path / "table"))
    old = list(csv.reader(Path("output.csv").read_text().splitlines()))
    Path("rows.csv").write_text("id,prompt\n1,new\n007,the sea is near\n")
    command = ["run", str(FIXTURES / "format-2" / "export"), "--max-tokens=4", "--threads=1"]
    assert main([*command, "--prompts-file=rows.csv", "--output=output.csv"]) == 0
    assert " 1 answered" in capsys.readouterr().err
    assert list(csv.reader(Path("output.csv").read_text().splitlines()))[-1] == old[1]


def test_a_sorted_batch_file_keeps_its_responses(run):
    def responses(*labels):
        body = {"prompt": "hi", "max_tokens": 3}
        lines = [{"custom_id": each, "url": "/v1/completions", "body": body} for each in labels]
        Path("in.jsonl").write_text("\n".join(map(json.dumps, lines)))
        assert run("in.jsonl", "--output=out.jsonl")[0] == 0
        lines = map(json.loads, Path("out.jsonl").read_bytes().splitlines())
        return {line["custom_id"]: line["response"]["body"]["id"] for line in lines}

    first, second = responses("a", "b"), responses("c", "b", "a")
    assert list(second) == ["c", "b", "a"] and first.items() < second.items()
    assert len(set(second.values())) == 3
