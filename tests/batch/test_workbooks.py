"""Excel workbooks, in and out."""

import csv
import json
import zipfile
from datetime import date, datetime
from decimal import Decimal

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

SAY = "--prompt-template={zip} {day} {body}", "--max-tokens=2", "--raw"
HEADER = ["id", "zip", "day", "at", "price", "paid", "body"]
ROWS = [
    ["007", 501, date(2024, 2, 1), datetime(2024, 2, 1, 12, 30), 1.5, True, "first\nline"],
    ["008", 90210, date(1999, 12, 31), datetime(2001, 1, 1), -3, False, "zweite Größe"],
]


def save(path="in.xlsx", rows=ROWS):
    book = openpyxl.Workbook()
    book.active.title = "Notes"
    book.active.append(["Nothing to see"])
    sheet = book.create_sheet("Tickets")
    for row in (["Tickets of the year"], [], HEADER, rows[0], [], *rows[1:]):
        sheet.append(row)
    for row in sheet.iter_rows(min_row=4):
        row[1].number_format, row[4].number_format = "00000", "#,##0.00"
    book.save(path)


def rewrite(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in part for part in parts.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, part in parts.items():
            archive.writestr(name, part.replace(old, new))


def cells(path):
    return list(openpyxl.load_workbook(path).active.iter_rows(min_row=2))


def test_values_and_formats_survive(run):
    save()
    status, _, err = run("in.xlsx", *SAY, "--output=out.xlsx")
    assert status == 0 and "sheet 'Tickets'" in err and "row 3" in err
    given = pd.read_excel("in.xlsx", "Tickets", header=2, dtype=object).dropna()
    got = pd.read_excel("out.xlsx", "Tickets", dtype=object)
    assert got[HEADER].values.tolist() == given.values.tolist()
    first = cells("out.xlsx")[0]
    assert (first[0].value, first[1].number_format, first[4].number_format) == (
        *("007", "00000", "#,##0.00"),
    )
    assert "after the 2 results" in run("in.xlsx", *SAY, "--output=out.xlsx")[2]


def test_a_sheet_gives_the_prompts_of_the_csv_that_excel_would_save(run):
    save()
    with open("in.csv", "w", newline="", encoding="utf-8") as file:
        rows = [["00501", "2024-02-01", ROWS[0][-1]], ["90210", "1999-12-31", ROWS[1][-1]]]
        csv.writer(file).writerows([["zip", "day", "body"], *rows])
    flags = *SAY, "--json", "--prompt-logprobs=0"
    got, want = (
        [json.loads(line)["prompt_logprobs"] for line in run(name, *flags)[1].splitlines()]
        for name in ("in.xlsx", "in.csv")
    )
    assert got == want and len(got) == 2
    run("in.xlsx", *SAY, "--output=out.parquet")
    first = pq.read_table("out.parquet").to_pylist()[0]
    assert [first[name] for name in HEADER] == ["007", "00501", *ROWS[0][2:]]


def test_no_text_becomes_a_formula(run):
    texts = ["=1+1", "#N/A", "bell\x07 and\rreturn", "_x0007_"]
    lines = (json.dumps({"prompt": "a", "choices": [text], "id": text}) for text in texts)
    with open("in.jsonl", "w") as file:
        file.write("\n".join(lines))
    assert run("in.jsonl", "--output=out.xlsx")[0] == 0
    assert {cell.data_type for row in cells("out.xlsx") for cell in row[:4]} == {"s"}
    out = run("out.xlsx", "--max-tokens=1", "--json")[1]
    rows = list(map(json.loads, out.splitlines()))
    assert [row["id"] for row in rows] == [row["text"] for row in rows] == texts


def test_columns_of_other_formats_get_types_only_where_nothing_changes(run):
    with open("in.csv", "w") as file:
        file.write("prompt,id,long,price,day\n")
        file.write("a,007,1234567890123456789,1.50,2024-02-01\nb,12,1,,2024-02-02\n")
    run("in.csv", "--max-tokens=1", "--output=out.xlsx")
    first, second = cells("out.xlsx")
    assert [cell.value for cell in first[1:5]] == [
        *("007", "1234567890123456789", 1.5, datetime(2024, 2, 1)),
    ]
    assert (second[1].value, second[3].value, first[3].number_format) == ("12", None, "0.00")
    typed = {"prompt": "a", "at": datetime(2024, 2, 1, 9), "n": 2**60, "sum": Decimal("1.25")}
    pq.write_table(pa.Table.from_pylist([typed | {"code": "12"}]), "in.parquet")
    run("in.parquet", "--max-tokens=1", "--output=typed.xlsx")
    got = [cell.value for cell in cells("typed.xlsx")[0][1:5]]
    assert got == [typed["at"], str(2**60), 1.25, "12"]


def test_a_formula_counts_as_its_saved_value(run):
    save(rows=[[*ROWS[0][:-1], "=1+1"], [*ROWS[1][:-1], "=2+2"]])
    rewrite("in.xlsx", b"<f>1+1</f><v", b"<f>1+1</f><v>2</v><w")
    _, out, err = run("in.xlsx", *SAY, "--json")
    assert [json.loads(line)["body"] for line in out.splitlines()] == [2, None]
    assert "1 formulas of in.xlsx, from G6" in err


@pytest.mark.parametrize(
    ("file", "flag", "message"),
    [
        ("in.xlsx", "--sheet=Ticket", "did you mean Tickets?"),
        ("in.xlsx", "--sheet=notes", "the sheet 'Notes' of in.xlsx has no column 'zip'"),
        ("in.xlsx", "--output=out.xlsx.gz", "compressed already"),
        ("in.csv", "--sheet=Tickets", "--sheet is for a workbook"),
        ("cut.xlsx", "-q", "cannot read cut.xlsx as a workbook"),
        ("locked.xlsx", "-q", "has a password"),
    ],
)
def test_refusals(run, tmp_path, file, flag, message):
    save()
    (tmp_path / "in.csv").write_text("zip,day,body\n1,2,3\n")
    (tmp_path / "cut.xlsx").write_bytes((tmp_path / "in.xlsx").read_bytes()[:-200])
    (tmp_path / "locked.xlsx").write_bytes(bytes.fromhex("d0cf11e0a1b11ae1") + bytes(500))
    status, _, err = run(file, *SAY, flag)
    assert status == 2 and message in err
