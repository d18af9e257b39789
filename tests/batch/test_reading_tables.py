"""From tables as people save them to prompts. Python's csv module writes the sound ones."""

import csv
import io
import random

import pytest

from qiln import Sampling
from qiln.batch.entry import BadLine
from qiln.batch.prompts import PromptsFile, open_lines
from qiln.batch.tables.prompts import TablePrompts
from qiln.batch.tables.template import Template
from qiln.errors import OptionError, RequestError

HEADER = ["id", "body", "note"]
ROWS = [
    ["007", "Caf\u00e9, shut; why?", ""],
    ["1.50", 'He said "no"\r\n\r\nand left\n', " padded "],
    ["NA", "{id} {0} {{x}}", "=1+1"],
]


def written(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


CLEAN = written([HEADER, *ROWS])
SEMICOLONS = written([HEADER, *ROWS], delimiter=";")
SAVED_AS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs in utf-16": written([HEADER, *ROWS], delimiter="\t").encode("utf-16"),
    "bars": written([HEADER, *ROWS], delimiter="|"),
    "marked and quoted": "\ufeff" + written([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "sep line": "sep=;\r\n" + SEMICOLONS,
    "old mac": written([HEADER, *ROWS], lineterminator="\r", quoting=csv.QUOTE_ALL),
    "dos": CLEAN + "\x1a",
    "empty rows": written([[], HEADER, ["", "", ""], *ROWS[:2], [], [" "], ROWS[2], ["", ""]]),
    "title": "Tickets, March\n" + SEMICOLONS,
    "title that is a column's name": written([["Body", "", ""], HEADER, *ROWS]),
    "wide title and a gap": written([["Made", "by", "me"], [], HEADER, *ROWS]),
    "header case": written([["ID", " Body\u00a0", "Note"], *ROWS]),
    "trailing delimiters": written([HEADER, *([*row, "", ""] for row in ROWS)]),
}


@pytest.fixture
def read(tmp_path):
    def read(data, template="{body}", name="t.csv", encoding=None):
        (path := tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        file = PromptsFile(open_lines(str(path), encoding), str(path))
        return list(
            TablePrompts(file, template, None, False, True).entries(Sampling(), None, False)
        )

    return read


def cells(items):
    return [list(item.cells.values()) for item in items]


@pytest.mark.parametrize("name", ["t.csv", "t.txt"])
@pytest.mark.parametrize("saved_as", SAVED_AS)
def test_a_table_as_people_save_it_reads_like_the_clean_one(read, saved_as, name):
    items = read(SAVED_AS[saved_as], "{id}: {body}", name)
    assert cells(items) == ROWS
    assert [item.prompt for item in items] == [f"{row[0]}: {row[1]}" for row in ROWS]
    assert cells(read(SAVED_AS[saved_as], "{body}", name)) == ROWS


def test_any_cells_that_a_writer_quotes_come_back(read):
    rng = random.Random(0)
    for _ in range(200):
        rows = [
            [
                str(n),
                *("".join(rng.choices('a ,;\t"\r\n|\u00e9\\', k=rng.randrange(6))) for _ in "ab"),
            ]
            for n in range(rng.randrange(1, 5))
        ]
        assert cells(read(written([HEADER, *rows], delimiter=rng.choice(",;\t")))) == rows


def test_a_code_page_reads_like_the_clean_file(read, capsys):
    assert cells(read(CLEAN.encode("cp1252"))) == ROWS
    assert capsys.readouterr().err.count("read as cp1252, which gives") == 1
    assert cells(read("id,caf\u00e9\n1,a\n".encode("cp1252"), "{caf\u00e9}")) == [["1", "a"]]
    bad, *rest = read(CLEAN.encode("cp1252"), encoding="utf-8")
    assert "--encoding cp1252" in bad.problem and cells(rest) == ROWS[1:]
    with pytest.raises(RequestError, match=r"header .* --encoding"):
        read("id,caf\u00e9\n1,a\n".encode("cp1252"), "{caf\u00e9}", encoding="utf-8")


@pytest.mark.parametrize("bodies", [['"Hi', "b", 'a 5"', "d"], ["a", '"b', 'c"', '"d']])
@pytest.mark.parametrize("layout", ["{0}\t{1}", "{1}\t{0}", "{0}\t{1}\tx"])
def test_quotes_in_tsv_without_quoting_join_no_rows(read, bodies, layout):
    lines = [layout.format("id", "body"), *(layout.format(*row) for row in enumerate(bodies))]
    assert [item.prompt for item in read("\n".join(lines), name="t.tsv")] == bodies


def test_tsv_of_one_column_says_that_quotes_join_its_lines(read, capsys):
    assert [item.prompt for item in read('body\n"a\nb"\n', name="t.tsv")] == ["a\nb"]
    assert "quotes that join" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("2,one, two,x", "['x'] is left over"),
        ('2,"never closed,x', "quote is not closed"),
        ("2", "no cell for 'body'"),
        ("2, ,x", "nothing in 'body'"),
        ("id,body,note", "repeats the header"),
    ],
)
@pytest.mark.parametrize("last", ["d", '"d"'])
def test_a_bad_row_has_its_number_and_loses_no_other(read, line, problem, last):
    first, bad, *rest = read(f'id,body,note\n1,"a\nb",x\n{line}\n3,c\n4,{last},x')
    assert isinstance(bad, BadLine) and bad.line == 3 and problem in bad.problem
    assert [item.prompt for item in (first, *rest)] == ["a\nb", "c", "d"]


@pytest.mark.parametrize(
    ("data", "prompts"),
    [
        ('body\nHello, you\n"a;\nb"\n', ["Hello, you", "a;\nb"]),
        ('id\tbody\n1\t"No," he said\n2\ta 5" nail\n', ['"No," he said', 'a 5" nail']),
        ('id, body\n1, "a, b"\n', ["a, b"]),
        ('id, x, body\n1,"a, b", c\n2, d, e\n', ["c", "e"]),
        ("id,body\n1, a\n", [" a"]),
        ("Body,body\na,b\n", ["b"]),
        ("id,body\n", []),
        (f"id,body\n1,{'a' * 200_000}\n", ["a" * 200_000]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_tables_that_are_typed_by_hand(read, data, prompts):
    assert [item.prompt for item in read(data)] == prompts


@pytest.mark.parametrize(
    ("data", "template", "message"),
    [
        (CLEAN, "{bdy}", "no column 'bdy', only 'id', 'body', 'note'; did you mean body"),
        (SEMICOLONS, None, "no column 'prompt', only 'id', 'body', 'note'.*--prompt-template"),
        ("id,kind,content\n1,body,a\n2,body,b\n", "{body}", "no column 'body'"),
        ("body,body\na,b\n", "{body}", "2 columns are named 'body'"),
        ("\n", "{body}", "is empty"),
    ],
)
def test_a_column_that_cannot_be_told_is_named(read, data, template, message):
    with pytest.raises(RequestError, match=message):
        read(data, template)


@pytest.mark.parametrize(
    ("template", "names", "filled"),
    [
        (
            "{a.b}{a[0]} {Price ($)}{0}{x!r:>5}",
            ["a.b", "a[0]", "Price ($)", "0", "x!r:>5"],
            "XX XXX",
        ),
        ("{{a}} {{{b}}}", ["b"], "{a} {X}"),
        ('As {"a": {"b": 1}} or {}: {c}', ["c"], 'As {"a": {"b": 1}} or {}: X'),
        ('{"a": {b}} {{"a": {{"b": 1}}}}', ["b"], '{"a": X} {"a": {"b": 1}}'),
        ("} {a} {", ["a"], "} X {"),
    ],
)
def test_a_template_takes_only_names_for_columns(template, names, filled):
    assert Template(template).names == names
    assert Template(template).fill(["X"] * len(names)) == filled


def test_a_template_must_name_a_column():
    with pytest.raises(OptionError, match="single braces"):
        Template("Classify: {{body}}")
