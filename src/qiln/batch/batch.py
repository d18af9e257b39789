"""One run over a file of prompts: its input, its output, and the model between them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, BinaryIO

from qiln.adapters.choice import choose_adapter
from qiln.batch import pictures
from qiln.batch.compression import inner_suffix, is_compressed
from qiln.batch.entry import Item
from qiln.batch.formats import SHEET_ROWS, TABLES, output_format
from qiln.batch.growing_output import GrowingOutput
from qiln.batch.keys import Keys, is_random, sampling_settings
from qiln.batch.output import Output
from qiln.batch.prompts import PromptsFile, open_lines
from qiln.batch.records import Outcome, json_line, record
from qiln.batch.running import SaveEarly
from qiln.batch.saved import Items, Joined
from qiln.batch.settings import RunSettings
from qiln.batch.tables.fields import require_whole, schema_fields
from qiln.batch.tables.prompts import TablePrompts
from qiln.batch.tables.results import GENERATED, ResultColumns, ResultFields
from qiln.batch.tables.writing import joined_cells, write_table
from qiln.batch.whole_output import WholeOutput, Write
from qiln.errors import OptionError
from qiln.llm.model import LLM
from qiln.options import DEFAULT_IMAGE_PIXELS
from qiln.progress import notice
from qiln.store.migrations import results_1, run_settings


@dataclass(frozen=True)
class BatchOptions:
    """Each has the name of its flag."""

    prompts_file: str  # "-" is standard input
    prompts_format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    prompt_template: str | None = None
    adapter_column: str | None = None
    image_column: str | None = None
    use_adapter: str | None = None
    output: str | None = None


class Batch:
    """Take the items that have no result yet, answer them, and pass the outcomes through `save`."""

    def __init__(
        self, options: BatchOptions, llm_arguments: Mapping[str, Any], opened: ExitStack
    ) -> None:
        """The model and the output close with `opened`."""
        self.options, self.llm_arguments, self.opened = options, dict(llm_arguments), opened
        path, output = options.prompts_file, options.output
        if output and os.path.exists(output):
            given = os.fstat(0) if path == "-" else os.path.exists(path) and os.stat(path)
            if given and os.path.isfile(output) and os.path.samestat(given, os.stat(output)):
                raise OptionError(f"--output {output} is the input; write to another file")
        lines = open_lines(path, options.encoding)
        self.file = PromptsFile(lines, path, options.prompts_format, options.sheet)
        if self.file.format == "openai" and self.file.is_guessed and options.prompt_template:
            self.file.format = "jsonl"
        self.unit = "line"  # what an item's number counts
        self.items_left: int | None = None  # unknown for a pipe
        self.has_pictures = options.image_column is not None
        self.output: Output | None = None
        self.write: Write | None = None  # for an output that is written whole, at the end
        self.as_json: Callable[[Item, Outcome], bytes] = lambda *both: json_line(record(*both))
        self._llm: LLM | None = None
        self._packs = False
        self._flags: Any = None  # those that make items of the rows
        self._is_table = self.file.format in TABLES
        self._is_table |= (options.prompt_template, options.adapter_column) != (None, None)
        self._is_table |= self.has_pictures

    def llm(self) -> LLM:
        """Loads the model on the first call. Call it late, so that a bad file costs no wait."""
        self._llm = self._llm or self.opened.enter_context(LLM(**self.llm_arguments))
        return self._llm

    def chosen_adapter(self) -> str | None:
        return choose_adapter(self.llm_arguments.get("adapters", ()), self.options.use_adapter)

    def remaining_prompts(self, system: str | None, **defaults: Any) -> Iterator[Item]:
        """For generating. `defaults` are as for `read`."""
        return self.remaining(self.read(GENERATED, **defaults), system=system)

    def read(self, kind: ResultFields, **defaults: Any) -> Items:
        """`defaults` are the arguments of `PromptsFile.entries`, without the adapter."""
        options, format, sampling = self.options, self._output_format(), defaults["sampling"]
        self._flags = [
            *(options.prompt_template, options.adapter_column, options.image_column),
            *(options.use_adapter, defaults["raw"], defaults.get("chat") or {}),
            sampling_settings(sampling, is_whole=sampling.json_schema is not None),
        ]
        if not self._is_table and format == "jsonl":
            self.write = _write_records if self._packs else None
            adapter = options.use_adapter if self.file.format == "jsonl" else self.chosen_adapter()
            return partial(self.file.entries, adapter=adapter, **defaults)
        prompts = TablePrompts(
            self.file,
            options.prompt_template,
            options.adapter_column,
            has_adapters="adapters" in self.llm_arguments,
            # Equal prompts tell their samples apart by the other cells.
            needs_all_cells=format != "parquet" or is_random(sampling),
            image_column=options.image_column,
        )
        self.unit, table = prompts.unit, prompts.table
        self.write = partial(write_table, format, table, kind)
        schema = sampling.json_schema
        if schema is not None and not schema_fields(schema):
            notice("the schema names no properties, so the replies are not split into columns")
        columns = ResultColumns(table.columns, kind, schema_fields(schema))
        self.as_json = lambda item, outcome: json_line(
            joined_cells(item, record(item, outcome), columns)
        )
        rows_choose = prompts.names_adapters and options.use_adapter is None
        adapter = None if rows_choose else self.chosen_adapter()
        return partial(prompts.entries, adapter=adapter, **defaults)

    def remaining(
        self,
        rows: Items,
        key: Callable[[str], str] = str,
        system: str | None = None,
        all_random: bool = False,
    ) -> Iterator[Item]:
        """Opens the output. `key` adds the command's own settings to the key of the model's."""
        source, path = self.options.prompts_file, self.options.output
        is_stream = not os.path.isfile(source) or source.startswith("/dev/")
        folder = "" if is_stream else os.path.dirname(source)

        def items() -> Iterator[Item]:
            return (pictures.relative_to(folder, item) for item in rows())

        lines = self.file.lines
        if self.file.format == "openai":
            lines.rewind()
        if lines.rewinds:
            self._survey(items())
        if not path:
            return items()
        output = WholeOutput(path, self.write) if self.write else GrowingOutput(path)
        self.output = self.opened.enter_context(closing(output))
        if output.is_begun and not lines.rewinds:
            lines.rewind()
            self._survey(items())
        pixels = self.llm_arguments.get("max_image_pixels") or DEFAULT_IMAGE_PIXELS
        settings = RunSettings(self.llm_arguments, system)
        own, older = settings.key(), run_settings.older_keys(settings)
        versions = {key(own): None} | {key(each): older[each] for each in older if each != own}
        keys = [Keys(each, self._flags, pixels, all_random) for each in versions]
        left, saved = output.remaining(items, keys), output.saved
        if version := versions[saved.keys.settings]:
            self._go_on_with(run_settings.options_to_go_on_with(settings, version))
        self.items_left = self.items_left and self.items_left - saved.answered
        if saved.answered:
            where = "saved for" if self.write else "in"
            notice(f"carrying on after the {saved.answered} results {where} {path}")
        elif self.write:
            notice(f"results are saved as they come, and {path} is written when all are there")
        return left

    @property
    def is_answered(self) -> bool:
        """Whether earlier runs have left nothing for a model to do."""
        return bool(self.output and self.output.saved.answered and self.items_left == 0)

    @property
    def save_early(self) -> SaveEarly | None:
        """Saves an outcome that is ready before an earlier one."""
        if (output := self.output) is None:
            return None
        return lambda item, outcome: output.save_early(item, require_whole(item, outcome))

    def save(self, outcomes: Iterable[tuple[Item, Outcome]]) -> Iterator[tuple[Item, Outcome]]:
        """Yields each outcome once it is in the output, if there is one."""
        for item, outcome in outcomes:
            outcome = require_whole(item, outcome)
            if self.output:
                self.output.write(item, outcome)
            yield item, outcome
        if self.output:
            self.output.finish()

    def _go_on_with(self, options: Mapping[str, str]) -> None:
        if self._llm and options:  # too late to change them
            flags = " ".join(f"--{name} {value}" for name, value in options.items())
            raise OptionError(f"{self.options.output} needs {flags}")
        self.llm_arguments |= options

    def _output_format(self) -> str:
        path = self.options.output
        if not path or (not self._is_table and results_1.goes_on_as_json_lines(path)):
            return "jsonl"
        self._packs = is_compressed(path)
        if (format := output_format(path)) == "parquet":
            import_module("qiln.batch.tables.parquet")  # fail now, and not when the work is done
        return format

    def _survey(self, items: Iterator[Item]) -> None:
        """Reads all of the input, so that a file that is cut short costs no model and no work."""
        self.items_left = 0
        for item in items:
            self.items_left += 1
            self.has_pictures = self.has_pictures or pictures.has_pictures(item)
        if self.items_left >= SHEET_ROWS and inner_suffix(self.options.output or "") == ".xlsx":
            raise OptionError(
                f"a sheet holds {SHEET_ROWS - 1} rows, and the input has {self.items_left}; "
                "write .csv or .parquet"
            )


def _write_records(file: BinaryIO, joined: Joined) -> None:
    file.writelines(json_line(fields) for _, fields in joined())
