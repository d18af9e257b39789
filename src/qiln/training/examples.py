"""Reads a file of examples: texts with their labels or replies, or whole conversations."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from reprlib import repr as brief
from typing import Any
from unicodedata import normalize

from qiln.batch.entry import BadLine
from qiln.batch.prompts import PromptsFile, messages_in, nested_in, open_lines
from qiln.batch.tables.prompts import TablePrompts, open_table
from qiln.batch.tables.table import cell_text, find_column, folded, missing_column, normalised
from qiln.engine.sampling.settings import Sampling
from qiln.errors import RequestError
from qiln.progress import notice, warn

_SHOWN = 3
_FAILED_FORMULA = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!)")


@dataclass(frozen=True)
class ExamplesFile:
    """Each has the name of its flag."""

    prompts_file: str
    prompts_format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    prompt_template: str | None = None

    def open(self) -> PromptsFile:
        lines = open_lines(self.prompts_file, self.encoding)
        return PromptsFile(lines, self.prompts_file, self.prompts_format, self.sheet)


@dataclass(frozen=True)
class Example:
    row: int
    text: str
    answer: str  # a label or a reply


@dataclass(frozen=True)
class Conversation:
    row: int
    messages: list[Any]
    options: Mapping[str, Any] = field(default_factory=dict)  # fields of `Chat`


class LeftOut:
    """Counts the rows that cannot be used, by their reason."""

    def __init__(self) -> None:
        self._rows: dict[str, list[int]] = defaultdict(list)

    def add(self, row: int, reason: str) -> None:
        self._rows[reason].append(row)

    def report(self) -> None:
        commonest = sorted(self._rows.items(), key=lambda each: -len(each[1]))
        for reason, rows in commonest[:_SHOWN]:
            listed = ", ".join(map(str, rows[:_SHOWN])) + ", ..." * (len(rows) > _SHOWN)
            count = "1 row is" if len(rows) == 1 else f"{len(rows)} rows are"
            warn(f"{count} left out ({listed}): {reason}")
        if others := sum(len(rows) for _, rows in commonest[_SHOWN:]):
            warn(f"{others} more rows are left out, for other reasons")


def read_answered(source: ExamplesFile, column: str, are_labels: bool) -> list[Example]:
    file, left_out, examples = source.open(), LeftOut(), []
    prompts = TablePrompts(file, source.prompt_template or "{prompt}", None, False, True)
    if (found := find_column(prompts.table, column)) is None:
        error = str(missing_column(column, prompts.table.header, file.lines.name))
        raise RequestError(error.partition(", and write {{")[0])
    if found in prompts.columns:
        raise RequestError(
            f"the text holds the column {found!r}, which is the answer; take it out of "
            "--prompt-template, or the model will only learn to copy it"
        )
    for item in prompts.entries(Sampling(), None, raw=True):
        cell = (item.cells or {}).get(found)
        answer = cell_text(normalised([cell])[0])  # a column with gaps has 1.0 for 1
        if isinstance(item, BadLine):
            left_out.add(item.line, item.problem)
        elif not answer.strip() or _FAILED_FORMULA.fullmatch(answer):
            left_out.add(item.line, f"no {'label' if are_labels else 'reply'} in {found!r}")
        elif are_labels and isinstance(cell, list | dict):
            left_out.add(item.line, f"{found!r} holds a list or an object, and not one label")
        else:
            examples.append(Example(item.line, str(item.prompt), answer))
    left_out.report()
    return _with_one_spelling(examples) if are_labels else examples


def read_conversations(source: ExamplesFile) -> list[Conversation]:
    """Any other column is passed over."""
    file, left_out, conversations = source.open(), LeftOut(), []
    advice = "for a table of prompts, name the answers with --reply-column or --label-column"
    try:
        table = open_table(file, ["messages"])
    except RequestError as error:
        raise RequestError(f"{str(error).partition('; name one')[0]}; {advice}") from None
    if (column := find_column(table, "messages")) is None:
        raise RequestError(f"{file.lines.name} has no 'messages'; {advice}")
    tools = find_column(table, "tools")
    for row in table.rows():
        try:
            if row.problem:
                raise RequestError(row.problem)
            messages = normalised(messages_in(row.cells.get(column)))
        except RequestError as error:
            left_out.add(row.number, str(error))
            continue
        given = {name: row.cells.get(name) for name in ("template_kwargs", "reasoning_effort")}
        given["tools"] = normalised(nested_in(row.cells.get(tools or "")))
        options = {name: value for name, value in given.items() if value}
        conversations.append(Conversation(row.number, messages, options))
    left_out.report()
    return conversations


def label_counts(labels: Iterable[str], most: int = 8) -> str:
    counts = Counter(labels).most_common()
    listed = ", ".join(f"{brief(label)} {count}" for label, count in counts[:most])
    return listed + f", and {len(counts) - most} more" * (len(counts) > most) or "none"


def _with_one_spelling(examples: list[Example]) -> list[Example]:
    """Labels that differ only in letter case or spaces take their commonest spelling."""

    def key(label: str) -> str:
        return folded(normalize("NFC", label)).replace(" ", "")

    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for example in examples:
        spellings[key(example.answer)][example.answer] += 1
    chosen = {name: " ".join(each.most_common(1)[0][0].split()) for name, each in spellings.items()}
    merged = [name for name, each in spellings.items() if len(each) > 1]
    for name in merged[: 3 * _SHOWN]:
        notice(f"{' and '.join(map(repr, spellings[name]))} are one label, {chosen[name]!r}")
    if len(merged) > 3 * _SHOWN:
        notice(f"{len(merged) - 3 * _SHOWN} more labels have several spellings too")
    return [replace(each, answer=chosen[key(each.answer)]) for each in examples]
