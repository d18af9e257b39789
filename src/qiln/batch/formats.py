"""Tells text from JSON Lines, and names the other kinds of file, whose lines are not prompts."""

import csv
import re
from itertools import pairwise
from pathlib import Path

from qiln.batch.lines import Lines
from qiln.errors import RequestError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE = "a table (CSV, TSV or a spreadsheet)"
_DOCUMENT = "one JSON document, not JSON Lines"
# Each kind's suffixes, and how its files begin.
_KINDS = {
    _TABLE: (".csv .tsv .xlsx .xls .ods .parquet .arrow .feather", r"PAR1[\0-\x1f]|ARROW1|sep=.$"),
    "an RTF document": (".rtf", r"\{\\rtf"),
    "a PDF document": (".pdf", r"%PDF-\d"),
    "a word processor's document": (".doc .docx .odt .pages", None),
    "a ZIP archive or an Office document": (".zip", r"PK\x03\x04"),
    "compressed": (".gz .bz2 .xz .zst", r"\x1f\udcff\x08|BZh\d1AY|\udcff7zXZ"),
    "HTML or XML": (".html .htm .xml", r"(?i:<\?xml |<!doctype html|<html[ >])"),
    "YAML": (".yaml .yml", r"%YAML|---\n(- |\w+:)|(#.*\n)*(prompts:$|- +(prompt|messages):\s)"),
    "TOML": (".toml", r"\[\[\w+\]\]$|prompts = \["),
    "a notebook": (".ipynb", None),
}
_COMMENT = ("#", "//")
_OBJECT = re.compile(r"""\{\s*["']""")
_REQUEST = re.compile(r"""\{.*["'](prompt|messages)["']\s*:.*\},?$""")
_DOCUMENT_START = re.compile(r'[\[{]$|\[\s*[{"]')
_COLUMN = re.compile(r"(prompt|text|question|instruction|input|message)s?|id", re.IGNORECASE)
_ROWS_SEEN = 20


def tell_format(path: str, lines: Lines) -> str:
    """Looks only at what the first read gave, so a pipe is never waited for."""
    suffix, name = Path(path).suffix.lower(), lines.name
    rows = [row.strip(" \t") for row in re.split("[\r\n]+", lines.start.lstrip("\ufeff"))]
    rows = [row for row in rows if row]
    for kind, (suffixes, opening) in _KINDS.items():
        if suffix in suffixes.split() or (opening and re.match(opening, "\n".join(rows), re.M)):
            raise _refusal(name, kind)
    lines.require_text()
    rows = [row for row in rows if not row.startswith(_COMMENT)]
    first = rows[0] if rows else ""
    # In a file that calls itself text, a prompt may well begin with a bracket.
    if _DOCUMENT_START.match(first) and (suffix != ".txt" or first[-1] in "[{,]}"):
        raise _refusal(name, _DOCUMENT)
    requests = sum(map(is_request, rows))
    if suffix in _JSON_SUFFIXES or _OBJECT.match(first) or 0 < 2 * requests >= len(rows):
        return "jsonl"
    whole_rows = rows[:-1] if lines.start_is_cut and len(rows) > 2 else rows
    if _is_table(whole_rows[:_ROWS_SEEN]):
        raise _refusal(name, _TABLE)
    return "text"


def is_request(line: str) -> bool:
    """Whether a line was plainly meant as JSON Lines."""
    return line.endswith(("}", "},")) and _REQUEST.match(line) is not None


def _is_table(rows: list[str]) -> bool:
    if len(rows) < 2:
        return False
    if _COLUMN.fullmatch(rows[0].strip('"')):
        return True
    for delimiter in ",;\t|":
        try:
            cells = list(csv.reader(rows, delimiter=delimiter))
        except csv.Error:
            continue
        # A header, perhaps under a title.
        for row, following in pairwise(cells[:5]):
            names = [cell.strip() for cell in row]
            is_header = any(map(_COLUMN.fullmatch, names)) and all(n.count(" ") < 3 for n in names)
            if is_header and min(len(row), len(following)) > 1:
                return True
        # Or columns without one. Prose has a space after its commas, and a number has digits.
        widths = {len(row) for row in cells}
        is_prose = re.search(rf"{re.escape(delimiter)} |\d,\d{{3}}\b", rows[0])
        if len(widths) == 1 and min(widths) > 1 and len(cells) > 1 and not is_prose:
            return True
    return False


def _refusal(name: str, kind: str) -> RequestError:
    fixes = {
        _DOCUMENT: "put each request on a line of its own (jq -c '.[]' does)",
        "compressed": "unpack it, or pipe it into --prompts-file -",
    }
    fix = fixes.get(kind, "save it as plain text with a prompt a line, or as JSON Lines")
    return RequestError(
        f"{name} is {kind}; {fix}, or pass --prompts-format text if each line is a prompt"
    )
