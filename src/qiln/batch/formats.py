"""Tells the formats of prompts apart, and names the other kinds of file, which are refused."""

import csv
import json
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from qiln.batch.lines import Lines
from qiln.errors import OptionError, RequestError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
}
_WORKBOOK, _ARROW = "a spreadsheet's workbook", "an Arrow file"
_DOCUMENT = "one JSON document, not JSON Lines"
# Each kind's suffixes, and how its files begin.
_KINDS = {
    _WORKBOOK: (".xlsx .xlsm .xls .ods .numbers", None),
    _ARROW: (".arrow .feather", r"ARROW1"),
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
_BATCH_START = re.compile(r'\{\s*"(custom_id|method|url|body)".*"(url": ?"/v1/|body": ?\{)')
_DOCUMENT_START = re.compile(r'[\[{]$|\[\s*[{"]')
_COLUMN = re.compile(r"(prompt|text|question|instruction|input|message)s?|id", re.IGNORECASE)
_ROWS_SEEN = 20


def output_format(path: str) -> str:
    suffix = Path(path).suffix.lower()
    if suffix in f"{_KINDS[_WORKBOOK][0]} {_KINDS[_ARROW][0]} .npy .npz".split():
        raise OptionError(f"--output cannot write {suffix}; use .csv, .tsv, .parquet or .jsonl")
    return _TABLE_SUFFIXES.get(suffix, "jsonl")


def tell_format(path: str, lines: Lines) -> str:
    """Looks only at what the first read gave, so a pipe is never waited for."""
    suffix, name = Path(path).suffix.lower(), lines.name
    rows = [row.strip(" \t") for row in re.split("[\r\n]+", lines.start.lstrip("\ufeff"))]
    rows = [row for row in rows if row]
    if _TABLE_SUFFIXES.get(suffix) == "parquet" or re.match(b"PAR1[\0-\x1f]", lines.start_bytes):
        return "parquet"
    for kind, (suffixes, opening) in _KINDS.items():
        if suffix in suffixes.split() or (opening and re.match(opening, "\n".join(rows), re.M)):
            raise _refusal(name, kind)
    lines.require_text()
    rows = [row for row in rows if not row.startswith(_COMMENT)]
    first = rows[0] if rows else ""
    if suffix in _TABLE_SUFFIXES and not is_request(first):
        return _TABLE_SUFFIXES[suffix]
    # In a file that calls itself text, a prompt may well begin with a bracket.
    if _DOCUMENT_START.match(first) and (suffix != ".txt" or first[-1] in "[{,]}"):
        raise _refusal(name, _DOCUMENT)
    requests = sum(map(is_request, rows))
    if suffix in _JSON_SUFFIXES or _OBJECT.match(first) or 0 < 2 * requests >= len(rows):
        return "openai" if any(map(_is_batch_request, rows)) else "jsonl"
    whole_rows = rows[:-1] if lines.start_is_cut and len(rows) > 2 else rows
    return "csv" if re.fullmatch("sep=.", first) or _is_table(whole_rows[:_ROWS_SEEN]) else "text"


def is_request(line: str) -> bool:
    """Whether a line was plainly meant as JSON Lines."""
    return line.endswith(("}", "},")) and _REQUEST.match(line) is not None


def _is_batch_request(line: str) -> bool:
    """A line that the first read cut off is known by how it begins."""
    with suppress(ValueError, RecursionError):
        fields = json.loads(line)
        return isinstance(fields, dict) and {"url", "body"} <= fields.keys() and "/v1/" in line
    return _BATCH_START.match(line) is not None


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
            is_header |= "prompt" in map(str.lower, row)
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
        _WORKBOOK: "save the sheet as CSV",
        _ARROW: "save it as Parquet",
        "compressed": "unpack it, or pipe it into --prompts-file -",
    }
    fix = fixes.get(kind, "save it as plain text with a prompt a line, as CSV or as JSON Lines")
    return RequestError(
        f"{name} is {kind}; {fix}, or pass --prompts-format text if each line is a prompt"
    )
