"""What `run` and `embed` share for a file of prompts: opening it, and where the results go."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from qiln.batch.formats import output_format
from qiln.batch.journal import Items, JournaledOutput, Write
from qiln.batch.output import OutputFile, holds_records
from qiln.batch.prompts import PromptsFile, open_lines
from qiln.batch.records import Item, Outcome, json_line, record
from qiln.batch.tables.fields import require_whole, schema_fields
from qiln.batch.tables.prompts import TablePrompts
from qiln.batch.tables.results import ResultColumns, ResultFields
from qiln.batch.tables.writing import joined_cells, write_table
from qiln.cli.replies import chosen_adapter
from qiln.cli.streams import print_error
from qiln.errors import OptionError, QilnError
from qiln.progress import notice, shows_bars, track


class Batch:
    """One run's input and output. Call `remaining`, and then `deliver`."""

    def __init__(self, args: Namespace, opened: ExitStack) -> None:
        self._args, self._opened, self._stdout = args, opened, sys.stdout
        path, output = args.prompts_file, args.output
        if output and os.path.exists(output):
            given = os.fstat(0) if path == "-" else os.path.exists(path) and os.stat(path)
            if given and os.path.isfile(output) and os.path.samestat(given, os.stat(output)):
                raise OptionError(f"--output {output} is the input; write to another file")
        self.file = PromptsFile(open_lines(path, args.encoding), path, args.prompts_format)
        if self.file.format == "openai" and self.file.is_guessed and args.prompt_template:
            self.file.format = "jsonl"
        self.unit, self.done, self.failed = "line", 0, 0
        self.output: OutputFile | None = None
        self.write: Write | None = None  # for an output that is written whole, at the end
        self.printed: Callable[[Item, Outcome], bytes] = lambda *both: json_line(record(*both))
        self._is_table = self.file.format in ("csv", "tsv", "parquet")
        self._is_table |= (args.prompt_template, args.adapter_column) != (None, None)

    def read(self, kind: ResultFields, **defaults: Any) -> Items:
        """`defaults` are the arguments of `PromptsFile.entries`, without the adapter."""
        args, format = self._args, self._output_format()
        if not self._is_table and format == "jsonl":
            adapter = args.use_adapter if self.file.format == "jsonl" else chosen_adapter(args)
            return partial(self.file.entries, adapter=adapter, **defaults)
        prompts = TablePrompts(
            self.file,
            args.prompt_template,
            args.adapter_column,
            has_adapters=bool(args.adapter),
            needs_all_cells=format != "parquet",
        )
        self.unit, table = prompts.unit, prompts.table
        self.write = partial(write_table, format, table, kind)
        schema = defaults["sampling"].json_schema
        if schema is not None and not schema_fields(schema):
            notice("the schema names no properties, so the replies are not split into columns")
        columns = ResultColumns(table.columns, kind, schema_fields(schema))
        self.printed = lambda item, outcome: json_line(
            joined_cells(item, record(item, outcome), columns)
        )
        names_own = prompts.names_adapters and args.use_adapter is None
        adapter = None if names_own else chosen_adapter(args)
        return partial(prompts.entries, adapter=adapter, **defaults)

    def remaining(
        self,
        items: Items,
        key: Callable[[], str],
        open_plain: Callable[[], OutputFile] | None = None,
    ) -> Iterator[Item]:
        """Opens the output. `key` gives whatever decides the results, besides the items."""
        self._items, path = items, self._args.output
        self._total = self._count()
        if not path:
            return items()
        if self.write:
            output: OutputFile = JournaledOutput(path, key())
        else:
            output = open_plain() if open_plain else OutputFile(path, key())
        self.output = self._opened.enter_context(closing(output))
        left = output.remaining(items())
        if output.kept:
            where = "saved for" if self.write else "in"
            notice(f"carrying on after the {output.kept} results {where} {path}")
        elif self.write:
            notice(f"results are saved as they come, and {path} is written when all are there")
        return left

    @property
    def hold(self) -> Callable[[Item, Outcome], None] | None:
        if (output := self.output) is None:
            return None
        return lambda item, outcome: output.hold(item, require_whole(item, outcome))

    def deliver(self, outcomes: Iterable[tuple[Item, Outcome]], label: str) -> Iterator[Outcome]:
        """Saves or prints every outcome, and yields those that did not fail."""
        output = self.output
        if output or not self._stdout.isatty():  # a bar would garble the results
            kept = output.kept if output else 0
            outcomes = track(outcomes, label, self._total and self._total - kept)
        for item, outcome in outcomes:
            outcome = require_whole(item, outcome)
            if output:
                output.write(item, outcome)
            else:
                print(self.printed(item, outcome).decode(), end="", file=self._stdout, flush=True)
            if isinstance(outcome, QilnError):
                self.failed += 1
                print_error(f"{self.unit} {item.line}: {outcome}")
            else:
                self.done += 1
                yield outcome
        if isinstance(output, JournaledOutput) and self.write:
            output.publish(self._items, self.write)

    def _output_format(self) -> str:
        path = self._args.output
        if not path:
            return "jsonl"
        if holds_records(path) and not self._is_table:  # the first release wrote it, by any name
            if Path(path).suffix.lower() not in (".jsonl", ".ndjson", ".json"):
                notice(f"{path} was begun as JSON Lines, and goes on so")
            return "jsonl"
        if (format := output_format(path)) == "parquet":
            import_module("qiln.batch.tables.parquet")  # now, and not when the work is done
        return format

    def _count(self) -> int | None:
        """For the bar; None if counting would consume the prompts."""
        path = self._args.prompts_file
        if not shows_bars():
            return None
        if self.write:
            return sum(1 for _ in self._items())
        return (
            sum(1 for _ in open_lines(path, self._args.encoding)) if os.path.isfile(path) else None
        )
