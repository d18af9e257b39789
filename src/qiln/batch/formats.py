"""The format of a file of prompts or results. Its suffix decides."""

import csv
import json
import re
from contextlib import suppress

from qiln.batch.compression import inner_suffix, is_compressed
from qiln.batch.lines import Lines
from qiln.errors import OptionError, RequestError

_FORMATS = {
    ".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "parquet", ".pq": "parquet",
    ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".xlsx": "xlsx", ".xlsm": "xlsx",
}  # fmt: skip
TABLES = ("csv", "tsv", "parquet", "xlsx")
SHEET_ROWS = 2**20  # the most in a workbook, with the header
_OTHER_TABLES = ".xls .ods .numbers .arrow .feather .npy .npz"
_ARCHIVES = ".zst .zip .7z .tar .tgz"
_UNREAD = {
    _OTHER_TABLES: "save the sheet as CSV or .xlsx, or the table as Parquet",
    _ARCHIVES: "unpack it, or pipe it into --prompts-file -",
    ".rtf .pdf .doc .docx .odt .pages .html .htm .xml .yaml .yml .toml .ipynb": (
        "save it as plain text with a prompt a line, as CSV or as JSON Lines"
    ),
}
_OR_AS_TEXT = "or pass --prompts-format text if each line is a prompt"

_DOCUMENT_START = re.compile(r'[\[{]$|\[\s*[{"].*[,\]}]$|\[\s*\{\s*"')
_OBJECT_START = re.compile(r"""\{\s*["']""")
_REQUEST = re.compile(r"""\{.*["'](prompt|messages)["']\s*:.*\},?$""")
_BATCH_START = re.compile(r'\{\s*"(custom_id|method|url|body)".*"(url": ?"/v1/|body": ?\{)')
_COLUMN = r'"?((prompt|text|question|instruction|input|message)s?|id)"?'
# Prose has a space after its commas, and thousands have three digits.
_HEADER = re.compile(rf"(^|[,;\t|] ?){_COLUMN}([,;\t|](?! )|$)|^sep=.$", re.IGNORECASE)
_PROSE = re.compile(r"[,;|] |\d,\d{3}\b")
_ROWS_SEEN = 20


def output_format(path: str) -> str:
    suffix = inner_suffix(path)
    if suffix in f".xlsm {_OTHER_TABLES} {_ARCHIVES}".split():
        raise OptionError(
            f"--output cannot write {suffix}; use .csv, .tsv, .xlsx, .parquet or .jsonl"
        )
    if suffix == ".xlsx" and is_compressed(path):
        raise OptionError(f"a workbook is compressed already; end --output {path} at .xlsx")
    return _FORMATS.get(suffix, "jsonl")


def input_format(path: str, lines: Lines) -> str:
    """Looks only at what the first read gave, so a pipe is never waited for."""
    suffix = inner_suffix(path)
    for suffixes, fix in _UNREAD.items():
        if suffix in suffixes.split():
            raise RequestError(f"{lines.name}: Qiln reads no {suffix} files; {fix}, {_OR_AS_TEXT}")
    format = _FORMATS.get(suffix)
    if format not in (None, "jsonl"):
        return format
    if re.match(b"PAR1[\0-\x1f]", lines.start_bytes):
        return "parquet"
    if lines.start_bytes.startswith(b"PK\3\4") and b"xl/" in lines.start_bytes:
        return "xlsx"
    rows = [row.strip(" \t") for row in re.split("[\r\n]+", lines.start.lstrip("\ufeff"))]
    rows = [row for row in rows if row] or [""]
    if _DOCUMENT_START.match(rows[0]):
        raise RequestError(
            f"{lines.name} is one JSON document, not JSON Lines; put each request on a line of "
            f"its own (jq -c '.[]' does), {_OR_AS_TEXT}"
        )
    if format or _OBJECT_START.match(rows[0]):
        return "openai" if any(map(_is_batch_request, rows)) else "jsonl"
    whole_rows = rows[:-1] if lines.start_is_cut and len(rows) > 2 else rows
    return "csv" if _is_table(whole_rows[:_ROWS_SEEN]) else "text"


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
    """It has a usual header near its top, or all of its rows have the same number of cells."""
    if len(rows) < 2:
        return False
    below_a_title = (row for row in rows[1:-1][:3] if re.search(r"[,;\t|]\S", row))
    if any(map(_HEADER.search, (rows[0], *below_a_title))):
        return True
    with suppress(csv.Error):
        for delimiter in () if _PROSE.search(rows[0]) else ",;\t|":
            widths = [len(cells) for cells in csv.reader(rows, delimiter=delimiter)]
            if len(widths) > 1 and min(widths) == max(widths) > 1:
                return True
    return False
