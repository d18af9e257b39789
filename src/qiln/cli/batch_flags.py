"""The flags with which `run` and `embed` name their files."""

from collections.abc import Callable

from qiln.cli.replies import utf8

_FORMATS = ("text", "jsonl", "csv", "tsv", "parquet", "openai")


def add_file_flags(add: Callable[..., object]) -> None:
    add(
        "--prompts-file",
        metavar="FILE",
        help="one a line, JSON Lines, CSV, TSV, Parquet or an OpenAI batch; - is stdin",
    )
    add("--prompts-format", choices=_FORMATS, help="default: told from the file")
    add(
        "--prompt-template",
        type=utf8,
        metavar="TEXT",
        help="made from a row's columns, as in 'Classify: {body}' (default: {prompt})",
    )
    add(
        "--adapter-column",
        type=utf8,
        metavar="NAME",
        help="the column that names each row's --adapter (default: adapter)",
    )
    add("--encoding", metavar="NAME", help="of the input (default: UTF-8, or UTF-16 if it is)")
    add(
        "--output",
        metavar="FILE",
        help="write .jsonl, .csv, .tsv or .parquet here, carrying on where a run stopped",
    )
