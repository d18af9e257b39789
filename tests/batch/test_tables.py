"""`qiln run` on tables. csv, pandas and pyarrow read what it writes; `LLM` gives the replies."""

import csv
import json
import signal
import subprocess
import sys
from datetime import date
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from qiln import Sampling
from qiln.batch.whole_output import WholeOutput

FEW = Sampling(max_tokens=4)
SAY = ("--max-tokens=4", "--prompt-template=Say: {body}")
TICKETS = {
    "id": ["007", "1.50", "NA"],
    "body": ["one", 'a "b",\r\nc', "-{id}"],
    "Text": ["=A1", "", " "],
}
RESULTS = ["result_text", "finish_reason", "prompt_tokens", "token_ids", "error"]
READ = {
    "csv": lambda path: pd.read_csv(path, dtype=str, na_filter=False),
    "tsv": lambda path: pd.read_csv(path, dtype=str, na_filter=False, sep="\t"),
    "parquet": pd.read_parquet,
    "jsonl": lambda path: pd.read_json(path, lines=True, dtype=False),
}
WRITE = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "jsonl": lambda frame, path: frame.to_json(path, lines=True, orient="records"),
}


def replies(llm, prompts, adapters=None):
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return [result.token_ids for result in llm.generate(chats, FEW, adapters)]


def tokens(path):
    column = READ[path.rpartition(".")[2]](path)["token_ids"]
    return [json.loads(ids or "null") if isinstance(ids, str) else list(ids) for ids in column]


def csv_rows(path, **dialect):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file, **dialect))


@pytest.mark.parametrize("source", WRITE)
@pytest.mark.parametrize("format", READ)
def test_every_cell_comes_through_beside_its_own_reply(run, llm, source, format):
    WRITE[source](pd.DataFrame(TICKETS), f"in.{source}")
    assert run(f"in.{source}", *SAY, f"--output=out.{format}")[0] == 0
    frame = READ[format](f"out.{format}")
    assert frame[list(TICKETS)].to_dict("list") == TICKETS
    assert format == "jsonl" or list(frame) == [*TICKETS, *RESULTS]
    want = replies(llm, [f"Say: {body}" for body in TICKETS["body"]])
    assert tokens(f"out.{format}") == want and len(set(map(tuple, want))) == 3


def test_parquet_types_come_through_and_fill_a_template(run, llm):
    count = 600  # more than one batch, in groups that are no multiple of one
    table = pa.table(
        {
            "n": pa.array(range(count), pa.uint16()),
            "at": pa.array([1_000_000_001] * count, pa.timestamp("ns", "Europe/Paris")),
            "day": [date(2024, 2, 1), None] * (count // 2),
            "price": [Decimal("1.50")] * count,
            "a.b": pa.array([0.1] * count, pa.float32()),
            "kind": pa.array(["x", "y"] * (count // 2)).dictionary_encode(),
            "nested": [{"tags": ["a", None], "raw": b"\xff"}] * count,
            "map": pa.array([[("k", 1)]] * count, pa.map_(pa.string(), pa.int8())),
        },
        metadata={"owner": "me"},
    )
    pq.write_table(table, "in.parquet", row_group_size=290)
    flags = ["--max-tokens=4", "--prompt-template={n} {day} {price} {a.b}"]
    assert run("in.parquet", *flags, "--output=out.parquet")[0] == 0
    got = pq.read_table("out.parquet")
    assert got.select(table.column_names).equals(pq.read_table("in.parquet"))
    assert got.schema.metadata[b"owner"] == b"me"
    prompts = [f"{n} {'' if n % 2 else '2024-02-01'} 1.50 0.1" for n in range(count)]
    assert got["token_ids"].to_pylist() == replies(llm, prompts)
    pq.write_table(table[:1], "one.parquet")
    row = json.loads(run("one.parquet", *flags, "--json")[1])
    assert pd.Timestamp(row["at"]).value == 1_000_000_001
    assert row["nested"] == {"tags": ["a", None], "raw": "/w=="}


def test_parquet_may_have_empty_groups_and_repeated_names(run, llm):
    table = pa.table([["a"], [1], [2]], names=["body", "x", "x"])
    with pq.ParquetWriter("in.parquet", table.schema) as writer:
        for part in (table, table[:0], table):
            writer.write_table(part)
    assert run("in.parquet", *SAY, "--output=out.parquet")[0] == 0
    got = pq.ParquetFile("out.parquet").read()
    assert got.select(range(3)).equals(pa.concat_tables([table, table]))
    assert got["token_ids"].to_pylist() == replies(llm, ["Say: a"] * 2)
    Path("in.parquet").write_bytes(Path("in.parquet").read_bytes()[:-9])
    assert "cannot read in.parquet as Parquet" in run("in.parquet", *SAY)[2]


def test_json_lines_keep_their_keys_and_values(run):
    lines = [
        {"body": "a", "big": 2**60 + 1, "mixed": 1, "tags": ["x"], "error": "mine"},
        {"body": "b", "big": 0.5, "mixed": "1", "tags": [], "late": {"k": None}},
    ]
    Path("in.jsonl").write_text("\n{broken\n".join(map(json.dumps, lines)))
    for format in ("jsonl", "parquet"):
        assert run("in.jsonl", *SAY, f"--output=out.{format}")[0] == 2
    first, bad, last = map(json.loads, Path("out.jsonl").read_text().split("\n")[:3])
    assert lines[0].items() <= first.items() and lines[1].items() <= last.items()
    assert "late" not in first and "not valid JSON" in bad["result_error"]
    got = pq.read_table("out.parquet").to_pydict()
    assert got["big"] == [str(2**60 + 1), None, "0.5"] and got["tags"] == [["x"], None, []]
    assert got["late"] == [None, None, '{"k": null}']


def test_requests_and_messages_need_no_template(run, llm):
    chats = [[{"role": "user", "content": text}] for text in "ab"]
    pd.DataFrame({"messages": chats}).to_parquet("in.parquet")
    Path("in.txt").write_text("a\nb\n")
    Path("in.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b", "max_tokens": 4, "id": 1}\n')
    for name in ("parquet", "txt", "jsonl"):
        assert run(f"in.{name}", "--max-tokens=4", f"--output={name}.csv")[0] == 0
        assert tokens(f"{name}.csv") == replies(llm, "ab")


def test_a_spreadsheet_gets_its_own_dialect_and_header_back(run):
    Path("in.csv").write_text("x;body;x;\n1,5;a;2;3\n", encoding="utf-8-sig")
    for format in ("csv", "parquet"):
        assert run("in.csv", *SAY, f"--output=out.{format}")[0] == 0
    header, row = csv_rows("out.csv", delimiter=";")
    assert (header[:4], row[:4]) == (["\ufeffx", "body", "x", ""], ["1,5", "a", "2", "3"])
    assert pq.read_table("out.parquet").column_names[:4] == ["x", "body", "x_3", "column_4"]


def test_a_column_chooses_the_adapter(run, llm, adapter):
    Path("in.csv").write_text("body,Adapter,other\na,sql,\na,, sql \na,sqk,\n")
    flags = ["in.csv", *SAY, f"--adapter=sql={adapter}"]
    base, tuned = replies(llm, ["Say: a"] * 2, [None, "sql"])
    status, _, err = run(*flags, "--output=a.csv")
    assert status == 2 and "row 4: unknown adapter" in err
    assert tokens("a.csv") == [tuned, base, None] and base != tuned
    run(*flags, "--use-adapter=sql", "--output=b.csv")
    assert tokens("b.csv") == [tuned, tuned, None]
    assert (
        "'Adapter' is copied as data" in run(*flags, "--adapter-column=other", "--output=c.csv")[2]
    )
    assert tokens("c.csv") == [base, tuned, base]


@pytest.mark.parametrize("reply", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1"])
def test_a_reply_is_never_a_formula(run, reply):
    Path("in.csv").write_text("prompt\n=1+1\n")
    for format in ("csv", "parquet"):
        assert run("in.csv", f"--choice={reply}", f"--output=out.{format}")[0] == 0
    assert csv_rows("out.csv")[1][:2] == ["=1+1", f"'{reply}"]
    assert pq.read_table("out.parquet")["text"].to_pylist() == [reply]


def test_a_reply_is_quoted_where_another_delimiter_would_start_a_formula(run):
    Path("in.csv").write_text("prompt\na\n")
    assert run("in.csv", "--choice=a;=1+1", "--output=out.csv")[0] == 0
    assert ',"a;=1+1",' in Path("out.csv").read_text()


def test_a_schemas_fields_become_columns_and_a_cut_reply_is_tried_again(run):
    reply = {"id": "=B2", "score": -2, "ok": True, "tags": ["a"], "reasoning": "so"}
    properties = {name: {"const": value} for name, value in reply.items()}
    properties["score"]["type"] = "number"
    schema = {"properties": properties, "required": list(reply), "additionalProperties": False}
    wrapped = {"$ref": "#/$defs/reply", "$defs": {"reply": {"type": "object", **schema}}}
    Path("schema.json").write_text(json.dumps(wrapped), encoding="utf-8-sig")
    Path("in.csv").write_text(f"id,prompt\n1,a\n2,{'b ' * 75}\n")
    flags = ["in.csv", "--raw", "--json-schema=schema.json"]
    status, _, err = run(*flags, "--ctx-len=160", "--max-tokens=99", "--output=out.csv")
    assert status == 2 and "row 3: the reply was cut off" in err
    whole, cut = READ["csv"]("out.csv").to_dict("records")
    assert list(whole.values())[2:7] == ["'=B2", "-2", "true", '["a"]', "so"]
    assert (cut["result_id"], cut["finish_reason"], cut["text"][0]) == ("", "length", "{")
    status, _, err = run(*flags, "--max-tokens=100", "--output=out.csv")
    assert status == 0 and "after the 1 results" in err
    assert READ["csv"]("out.csv")["reasoning"].tolist() == ["so", "so"]
    run(*flags, "--output=out.parquet")
    got = pq.read_table("out.parquet").select(["result_id", "score", "ok", "tags", "reasoning"])
    assert list(got.to_pylist()[0].values()) == list(reply.values())
    assert got["score"].type == pa.float64()


def test_a_run_carries_on_with_the_same_prompts_wherever_they_stand(run, llm):
    source, flags = Path("in.csv"), ["in.csv", *SAY, "--output=out.csv"]
    source.write_text("id,body\n1,a\n2,\n")
    assert run(*flags)[0] == 2
    source.write_text("id,body\none,a\n2,b\n3,c\n")
    status, _, err = run(*flags)
    assert status == 0 and "after the 1 results" in err and "2 answered" in err
    assert tokens("out.csv") == replies(llm, ["Say: a", "Say: b", "Say: c"])
    assert csv_rows("out.csv")[1][0] == "one"
    before = Path("out.csv").read_bytes()
    status, _, err = run(*flags, "--prompt-template={body}")
    assert status == 2 and "not a result of these" in err and Path("out.csv").read_bytes() == before
    for bodies, new in ("cab", 0), ("b", 0), ("d", 1), ("adbec", 1):
        source.write_text("\n".join(["body", *bodies]))
        status, _, err = run(*flags)
        assert status == 0 and f" {new} answered" in err
        assert tokens("out.csv") == replies(llm, [f"Say: {body}" for body in bodies])
    source.write_text("body\na")
    Path("out.csv").unlink()
    assert run(*flags, "--prompt-template={body}")[0] == 0
    assert tokens("out.csv") == replies(llm, ["a"])


def test_no_file_but_its_own_is_replaced(run):
    Path("in.csv").write_text("body\na\n")
    Path("theirs.csv").write_text("mine\n")
    run("in.csv", *SAY, "--output=edited.csv")
    Path("edited.csv").write_text("checked by hand\n")
    for name, message in {"in": "is the input", "theirs": "exists", "edited": "changed"}.items():
        before = Path(f"{name}.csv").read_bytes()
        status, _, err = run("in.csv", *SAY, f"--output={name}.csv")
        assert status == 2 and message in err and Path(f"{name}.csv").read_bytes() == before
    assert "cannot write .ods" in run("in.csv", *SAY, "--output=out.ods")[2]


def test_an_input_that_changes_during_the_run_is_not_joined(run, monkeypatch):
    def publish(*arguments, real=WholeOutput.finish):
        Path("in.csv").write_text("body\nb\na\n")
        real(*arguments)

    Path("in.csv").write_text("body\na\nb\n")
    monkeypatch.setattr(WholeOutput, "finish", publish)
    assert "input changed" in run("in.csv", *SAY, "--output=out.csv")[2]
    assert not Path("out.csv").exists()


def test_json_lines_under_a_tables_name_still_resume(run):
    Path("in.txt").write_text("a\n")
    run("in.txt", "--max-tokens=4", "--output=old.jsonl")
    Path("old.jsonl").rename("old.csv")
    Path("in.txt").write_text("a\nb\n")
    assert "after the 1 results" in run("in.txt", "--max-tokens=4", "--output=old.csv")[2]
    assert READ["jsonl"]("old.csv")["line"].tolist() == [1, 2]


KILLED = """
import os, sys, pkgutil
from qiln.cli import main
owner, name, calls = pkgutil.resolve_name(sys.argv[1]), sys.argv[2], iter(range(int(sys.argv[3])))
def dying(*arguments, real=getattr(owner, name)):
    if next(calls, None) is None:
        os.kill(os.getpid(), 9)
    return real(*arguments)
setattr(owner, name, dying)
main(sys.argv[4:])
"""


@pytest.mark.parametrize(
    ("where", "left"),
    [
        ("qiln.batch.output:Output write 2", range(4)),
        ("pyarrow.parquet:ParquetWriter close 0", [0]),
        ("qiln.batch.whole_output:os replace 0", [0]),
    ],
)
def test_a_killed_run_on_a_pipe_resumes(run, llm, tiny_llama, where, left):
    pd.DataFrame({"body": list("abcde")}).to_parquet("in.parquet")
    flags = [*SAY, "--output=out.parquet", "--max-batch=1"]
    command = [*where.split(), "run", tiny_llama, "--threads=1", "--prompts-file=-", *flags]
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, *command], input=Path("in.parquet").read_bytes()
    )
    assert killed.returncode == -signal.SIGKILL and not Path("out.parquet").exists()
    status, _, err = run("in.parquet", *flags)
    assert status == 0 and any(f" {count} answered" in err for count in left)
    assert tokens("out.parquet") == replies(llm, [f"Say: {body}" for body in "abcde"])


def test_only_parquet_needs_pyarrow(run, monkeypatch):
    monkeypatch.delitem(sys.modules, "qiln.batch.tables.parquet", raising=False)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    Path("in.csv").write_text("body\na\n")
    assert run("in.csv", *SAY, "--output=out.csv")[0] == 0
    status, _, err = run("in.csv", *SAY, "--output=out.parquet")
    assert status == 2 and err.count("\n") == 1 and "qiln[tables]" in err
