"""Answers a file's prompts on a Ray cluster, in order."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from qiln.adapters.reader import fetch_adapter
from qiln.batch.entry import BadLine
from qiln.batch.records import Item, Outcome
from qiln.batch.settings import adapters_hub, model_hub
from qiln.chat.conversation import can_chat
from qiln.checkpoint.hub import open_repository
from qiln.checkpoint.layout import tokenizer_files
from qiln.checkpoint.source import is_gguf
from qiln.errors import QilnError, RequestError
from qiln.pipeline import recipe_for, stage_of
from qiln.tokenizer.adapted import has_own_template
from qiln.tokenizer.tokenizer import load_tokenizer


def answer_on_ray(
    address: str, system: str | None, items: Iterable[Item], **llm_arguments: Any
) -> Iterator[tuple[Item, Outcome]]:
    from qiln.cluster.batch import generate_in_order  # this imports Ray

    read: deque[tuple[Item, QilnError | None]] = deque()
    has_template = cache(partial(_has_chat_template, llm_arguments))
    has_template(None)  # a model that cannot be found fails the run, and not each line

    def requests() -> Iterator[tuple[Any, ...]]:
        for item in items:
            try:
                if isinstance(item, BadLine):
                    raise RequestError(item.problem)
                prompt = item.as_prompt(system, not item.raw and has_template(item.adapter))
            except QilnError as error:
                read.append((item, error))
            else:
                read.append((item, None))
                yield prompt, item.sampling, item.adapter

    def bad_lines() -> Iterator[tuple[Item, Outcome]]:
        while read and read[0][1] is not None:
            yield read.popleft()

    for outcome in generate_in_order(address, requests(), **llm_arguments):
        yield from bad_lines()
        yield read.popleft()[0], outcome
    yield from bad_lines()


def _has_chat_template(llm_arguments: Mapping[str, Any], adapter: str | None) -> bool:
    """Fetches only the tokenizer: this machine may have no room for the model."""
    if llm_arguments.get("chat_template") is not None:
        return True
    if source := llm_arguments.get("adapters", {}).get(adapter):
        folder = fetch_adapter(source, hub=adapters_hub(llm_arguments)).folder
        if folder and has_own_template(folder):
            return True
    given = llm_arguments["model"]
    path = Path(given).expanduser()
    model = path.parent if path.suffix == ".onnx" else given
    repository = open_repository(model, model_hub(llm_arguments))
    if is_gguf(repository) and not stage_of(model):  # its tokenizer is inside the weights' file
        return can_chat(recipe_for(given, hub=repository.hub).checkpoint.tokenizer)
    repository.fetch(tokenizer_files(repository.files))
    return can_chat(load_tokenizer(repository.folder))
