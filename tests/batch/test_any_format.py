"""The same rows give the same prompts and cells in every format. pandas and pyarrow write them."""

import gzip
import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from qiln import Sampling
from qiln.batch.prompts import PromptsFile, open_lines
from qiln.batch.tables.prompts import TablePrompts
from qiln.batch.tables.table import cell_text
from tests.batch.test_tables import SAY, csv_rows, replies, tokens


def read(path, template=None):
    file = PromptsFile(open_lines(str(path), None), str(path))
    return list(TablePrompts(file, template, None, False, True).entries(Sampling(), None, False))


def saved_every_way(rows, folder, with_repr=False):
    """Yields each file's path."""
    frame, table = pd.DataFrame(rows), pa.Table.from_struct_array(pa.array(rows))
    flat = frame.map(lambda cell: cell_text(cell) if isinstance(cell, list | dict) else cell)
    writers = {
        "own.jsonl": lambda path: path.write_text("\n".join(map(json.dumps, rows))),
        "arrow.parquet": lambda path: pq.write_table(table, path, row_group_size=2),
        "pandas.parquet": frame.to_parquet,
        "again.parquet": lambda path: table.to_pandas().to_parquet(path),
        "flat.parquet": flat.to_parquet,
        "flat.jsonl.gz": lambda path: flat.to_json(path, orient="records", lines=True),
        "flat.csv": lambda path: flat.to_csv(path, index=False),
        "flat.tsv.gz": lambda path: flat.to_csv(path, index=False, sep="\t"),
    }
    if with_repr:
        writers["repr.csv"] = lambda path: frame.to_csv(path, index=False)
    else:
        padded = "\n".join(map(json.dumps, table.to_pylist()))
        writers["padded.jsonl"] = lambda path: path.write_text(padded)
    for name, write in writers.items():
        write(folder / name)
        yield folder / name


def text(rng):
    return "w" + "".join(rng.choices("a ,;\"'\n\\{}\u00e9\u732b", k=rng.randrange(6)))


def kind_of_value(rng, depth=0):
    """A maker of values that one Arrow type holds. Objects lack some of their keys."""
    choice = (
        rng.randrange(6 if depth < 3 else 4 if depth else 1) if depth else rng.choice([0, 4, 5])
    )
    if choice == 4:
        item = kind_of_value(rng, depth + 1)
        return lambda: [item() for _ in range(rng.randrange(1, 3))]
    if choice == 5:
        fields = {name: kind_of_value(rng, depth + 1) for name in "ab"}
        # Arrow orders fields as it first meets them, so these keep one order.
        return lambda: {name: fields[name]() for name in rng.choice(["a", "ab"])}
    makers = [lambda: text(rng), lambda: rng.choice([1, 2, 0.25, 7.5]), lambda: rng.random() < 0.5]
    return [*makers, makers[0]][choice]


@pytest.mark.parametrize("seed", range(25))
def test_any_rows_give_the_same_prompts_and_cells(tmp_path, seed):
    rng = random.Random(seed)
    columns = {name: kind_of_value(rng) for name in ("x", "y")}
    rows = [
        {"id": n, **{name: make() for name, make in columns.items() if not n or rng.random() < 0.8}}
        for n in range(5)
    ]

    def shown(cell):
        return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)

    def values(rows):
        """In which 1.0 equals 1."""
        return [[json.loads(c) if c[:1] in ("[", "{") else c for c in row] for row in rows]

    cells = [[shown(row.get(name, "")) for name in ("id", "x", "y")] for row in rows]
    for path in saved_every_way(rows, tmp_path):
        items = read(path, "{id}|{x}|{y}")
        assert [item.prompt for item in items] == list(map("|".join, cells)), path.name
        if path.name != "padded.jsonl":  # whose nulls are its own, and come through
            got = [[cell_text(item.cells.get(name)) for name in ("id", "x", "y")] for item in items]
            assert values(got) == values(cells), path.name


@pytest.mark.parametrize("seed", range(8))
def test_any_conversations_are_the_same_prompts(tmp_path, seed):
    rng = random.Random(seed)

    def conversation():
        arguments = rng.choice([{"city": text(rng)}, {"days": rng.randrange(9)}])
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        more = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "ok"}]
        return [{"role": "user", "content": text(rng)}, *more * rng.randrange(2)]

    rows = [{"messages": conversation(), "id": n} for n in range(4)]
    for path in saved_every_way(rows, tmp_path, with_repr=True):
        assert [item.prompt for item in read(path)] == [row["messages"] for row in rows], path.name


def test_rows_may_have_a_prompt_or_messages_with_tools(tmp_path):
    tools = [
        {"name": "f", "parameters": {"properties": {name: {"type": "string"}}}} for name in "ab"
    ]
    chat = [{"role": "user", "content": "hi"}]
    rows = [{"prompt": "a"}, *({"messages": chat, "tools": [tool]} for tool in tools)]
    for path in saved_every_way(rows, tmp_path, with_repr=True):
        if path.name != "flat.jsonl.gz":  # a request's tools are never text
            got = [(item.prompt, item.chat) for item in read(path)]
            assert got == [("a", {}), *((chat, {"tools": [tool]}) for tool in tools)], path.name


def test_arrows_own_types_read_as_json_would_hold_them(tmp_path):
    noon = pd.Timestamp("2024-02-01 12:00")
    columns = {
        "map": pa.array([[("k", 0.1)]], pa.map_(pa.string(), pa.float32())),
        "list": pa.array([[0.1, float("nan"), float("inf")]], pa.list_(pa.float32())),
        "kind": pa.array([0.1], pa.float32()).dictionary_encode(),
        "at": pa.array([noon], pa.timestamp("ms")),
        "in": pa.array(
            [[{"at": noon + pd.Timedelta(1)}]], pa.list_(pa.struct({"at": pa.timestamp("ns")}))
        ),
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    (item,) = read(tmp_path / "t.parquet", "{map} {list} {kind} {at} {in}")
    assert item.prompt == (
        '{"k": 0.1} [0.1, null, "inf"] 0.1 2024-02-01 12:00:00 '
        '[{"at": "2024-02-01 12:00:00.000000001"}]'
    )


@pytest.mark.parametrize("index", [pd.RangeIndex(5, 9, 2, name="id"), pd.Index([7, 3], name="id")])
def test_pandas_index_and_infinities_come_through(run, index):
    frame = pd.DataFrame({"body": ["a", "b"], "x": [np.inf, -np.inf]}, index)
    frame.to_parquet("in.parquet")
    for name in ("csv", "jsonl", "parquet"):
        assert run("in.parquet", *SAY, f"--output=out.{name}")[0] == 0
    assert pd.read_parquet("out.parquet")[["body", "x"]].equals(frame)
    assert pd.read_csv("out.csv", index_col="id")[["body", "x"]].equals(frame)
    lines = Path("out.jsonl").read_bytes().splitlines()
    rows = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert [(row["id"], row["x"]) for row in rows] == list(zip(index, ["inf", "-inf"], strict=True))


def test_a_large_category_is_stored_once(tmp_path):
    from qiln.batch.tables.parquet import ParquetTable, write_parquet

    rng = random.Random(0)
    names = [rng.randbytes(400).hex() for _ in range(8000)]
    frame = pd.DataFrame({"kind": pd.Categorical(names * 2, [*names, "unused"], ordered=True)})
    frame.to_parquet(source := tmp_path / "in.parquet")
    table = ParquetTable(open_lines(str(source), None))
    with open(output := tmp_path / "out.parquet", "wb") as file:
        write_parquet(file, table, ["text"], iter([{"text": "a"}] * len(frame)), {})
    assert output.stat().st_size < 1.5 * source.stat().st_size
    assert pd.read_parquet(output)["kind"].equals(pd.read_parquet(source)["kind"])


@pytest.mark.parametrize("name", ["out.csv.gz", "out.tsv.xz", "out.jsonl.bz2", "out.parquet.gz"])
def test_an_output_is_what_its_name_says(run, llm, name):
    Path("in.csv.gz").write_bytes(gzip.compress(b"body\na\nb\n"))
    for answered in (2, 0):
        assert f" {answered} answered" in run("in.csv.gz", *SAY, f"--output={name}")[2]
    with pd.io.common.get_handle(name, "rb", compression="infer", is_text=False) as packed:
        Path(Path(name).stem).write_bytes(packed.handle.read())
    assert tokens(Path(name).stem) == replies(llm, ["Say: a", "Say: b"])


def test_a_code_pages_table_comes_out_as_excel_opens_it(run):
    Path("in.csv").write_bytes("body\r\ncaf\u00e9\r\n".encode("cp1252"))
    status, _, err = run("in.csv", *SAY, "--output=out.csv", "--quiet")
    assert status == 0 and "cp1252" in err
    assert [row[0] for row in csv_rows("out.csv")] == ["\ufeffbody", "caf\u00e9"]


@pytest.mark.parametrize("name", ["in.txt.gz", "in.csv", "in.parquet"])
def test_a_file_that_cannot_be_read_costs_no_model(run, monkeypatch, name):
    noise = random.Random(0).randbytes(60_000)
    lines = [noise[at : at + 9].hex() for at in range(0, len(noise), 9)]
    pd.DataFrame({"prompt": lines}).to_parquet("in.parquet", row_group_size=999, compression="gzip")
    whole = Path("in.parquet").read_bytes()
    Path("in.parquet").write_bytes(whole[:40_000] + bytes(999) + whole[40_999:])
    Path("in.txt.gz").write_bytes(gzip.compress("\n".join(lines).encode())[:-99])
    Path("in.csv").write_bytes(noise)
    monkeypatch.setattr("qiln.batch.batch.LLM", None)
    status, _, err = run(name, "--output=out.jsonl")
    assert status == 2 and name in err and err.count("\n") == 1 and not Path("out.jsonl").exists()
