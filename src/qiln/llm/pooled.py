"""What the tasks share that make rows of texts: embedding, classifying, reranking and tagging."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from reprlib import repr as brief
from typing import Any, ClassVar, Literal, cast
from weakref import WeakKeyDictionary

import numpy as np

from qiln.engine.generation import Generation
from qiln.engine.requests.intake import one_each
from qiln.engine.requests.pooled import PooledInput, PooledResult
from qiln.engine.requests.request import LoadedAdapter
from qiln.engine.results import Result
from qiln.errors import EngineError, RequestError, UnsupportedError
from qiln.info import ModelInfo, PoolingInfo
from qiln.inputs import whole_number
from qiln.llm.requests import Requests
from qiln.llm.texts import TextReader, list_texts
from qiln.prompt import Prompt, Source
from qiln.runner import Floats
from qiln.series import as_list

Task = Literal["embed", "rerank", "classify", "tag"]

BLOCK = 256  # texts that are tokenised in one call
_KEPT_BLOCKS = 16  # later ones are tokenised again when their turn comes, to keep memory flat


def tasks_of(info: ModelInfo, adapter: LoadedAdapter | None) -> tuple[str, ...]:
    """The methods that work."""
    if info.speech:
        return ("transcribe",)
    labels = (adapter and adapter.labels) or len(info.pooling.labels)
    if labels and info.pooling.kind == "none":
        return ("tag",)
    if labels:
        return ("rerank", "classify") if labels == 1 else ("classify",)
    return ("generate", "chat") if info.generates else ("embed",)


class PooledJob:
    """Texts that have passed every check, and have not run yet. Each task is a subclass."""

    task: ClassVar[Task]
    takes_pairs = True
    argument = "texts"  # what errors call them
    block = BLOCK

    def __init__(
        self,
        pooler: "Pooler",
        texts: Any,
        adapters: Any = None,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
        longest: int | None = None,
        dimensions: None = None,
    ) -> None:
        """`longest` lowers the limit on an input's tokens."""
        if longest is not None:
            longest = whole_number("the limit of tokens", longest, RequestError, 1)
        self._longest = longest
        if not isinstance(truncate, bool):
            raise RequestError(f"truncate must be True or False, not {brief(truncate)}")
        self._pooler, self._truncate, task = pooler, truncate, self.task
        self.texts, adapters = list_texts(texts), as_list(adapters)
        names = one_each("adapters", adapters, len(self.texts))
        found = {name: self._adapter_named(name) for name in _distinct(adapters, names)}
        self._adapters = [found[name] for name in names]
        askers = list(found.values())
        if not self.texts and adapters is None:  # a trial of the settings, for whoever has them
            askers = pooler.adapters_with(prompt_name) or askers
        self._prompts = {adapter: pooler.prompt(prompt, prompt_name, adapter) for adapter in askers}
        if dimensions is not None:
            raise RequestError(f"dimensions is for embed, not for {task}; leave it out")
        self._kept: list[list[PooledInput]] = []
        self.tokens = self.filling = 0  # the latter counts texts that fill the context
        for first in range(0, len(self.texts), self.block):
            block = self._block(first)
            self.tokens += sum(len(each.prompt.tokens) for each in block)
            limit = pooler.requests.intake_for(None).ctx_len
            self.filling += sum(len(each.prompt.tokens) == limit for each in block)
            if len(self._kept) < _KEPT_BLOCKS:
                self._kept.append(block)

    def __len__(self) -> int:
        return len(self.texts)

    def run(self, owner: object) -> Iterator[Floats]:
        """A row for each request, in order. Most tasks have one request for each text."""
        with closing(self._pooler.requests.feed(self._inputs(), owner)) as generations:
            yield from (self.row(each.result()) for each in generations)

    async def arun(self, owner: object) -> list[Floats]:
        with closing(self._pooler.requests.feed(self._inputs(), owner)) as generations:
            return [self.row(await each.aresult()) for each in generations]

    def submit(self, owner: object) -> list[Generation]:
        """Starts every text at once, for a caller that keeps its own count."""
        return self._pooler.requests.submit(self._inputs(), owner, [])

    @staticmethod
    def row(result: Result) -> Floats:
        vector = cast(PooledResult, result).vector
        if vector is None:
            raise EngineError("the request was cancelled")
        return vector

    def _adapter_named(self, name: str | None) -> LoadedAdapter | None:
        return self._pooler.adapter_for(self.task, name)

    def _read(self, texts: list[Any], adapter: LoadedAdapter | None) -> Iterator[list[PooledInput]]:
        """The requests of each text in turn."""
        reader, before = self._pooler.reader(adapter).within(self._longest), self._prompts[adapter]
        prompts = reader.read(texts, before, self._truncate, self.takes_pairs)
        return ([self._input(prompt, adapter)] for prompt in prompts)

    def _input(self, prompt: Prompt, adapter: LoadedAdapter | None) -> PooledInput:
        return self._pooler.input_of(prompt, adapter)

    def _inputs(self) -> Iterator[PooledInput]:
        later = map(self._block, range(len(self._kept) * self.block, len(self), self.block))
        return chain.from_iterable(chain(self._kept, later))

    def _block(self, first: int) -> list[PooledInput]:
        inputs: list[list[PooledInput]] = []
        indices = range(first, min(first + self.block, len(self)))
        for adapter, run in groupby(indices, self._adapters.__getitem__):
            texts = [self.texts[index] for index in run]
            try:
                inputs.extend(self._read(texts, adapter))
            except RequestError as error:
                if len(self) == 1:
                    raise
                raise type(error)(f"{self.argument}[{first + len(inputs)}]: {error}") from None
        return list(chain.from_iterable(inputs))


class Pooler:
    """What a model's pooled requests share."""

    def __init__(self, info: ModelInfo, requests: Requests) -> None:
        self.info, self.requests = info, requests
        self._readers: WeakKeyDictionary[object, TextReader] = WeakKeyDictionary()
        # By adapter: the last zero-shot question, and its scorer.
        self.scorers: WeakKeyDictionary[object, tuple[Any, Any]] = WeakKeyDictionary()

    def adapter_for(self, task: Task, name: str | None) -> LoadedAdapter | None:
        info, adapter = self.info, self.requests.adapters.get(name)
        works = tasks_of(info, adapter)
        if task not in works:
            who = info.name if name is None else f"{info.name} with the adapter {name!r}"
            advice = ""
            if task == "rerank" and "classify" in works:
                advice = " on (query, document) pairs, since it has several labels"
            elif task == "classify" and ("embed" in works or "chat" in works):
                advice = ", or name the labels to choose from (labels)"
            elif task == "embed" and "generate" in works:
                advice = ", or load it with config_overrides={'pooling': 'lasttoken'}"
            raise UnsupportedError(f"{who} cannot {task}; use {' or '.join(works)}{advice}")
        if info.pooling.kind == "none" and task != "tag":
            raise UnsupportedError(f"{info.name} was exported with no pooling; choose one")
        if info.pooling.untrained and not (adapter and adapter.labels):
            raise RequestError(
                f"{info.name} has no classifier of its own; name an adapter that has one (SEQ_CLS)"
            )
        return adapter

    def reader(self, adapter: LoadedAdapter | None) -> TextReader:
        intake = self.requests.intake_of(adapter)
        key, pooling = adapter if adapter and adapter.pooling else intake, self.pooling_of(adapter)
        if key not in self._readers:
            # Always a copy, or the entry would keep its own key alive.
            intake = intake.with_context(min(intake.ctx_len, pooling.longest or intake.ctx_len))
            self._readers[key] = TextReader(intake, self.info, pooling)
        return self._readers[key]

    def pooling_of(self, adapter: LoadedAdapter | None) -> PoolingInfo:
        return (adapter and adapter.pooling) or self.info.pooling

    def adapters_with(self, prompt_name: str | None) -> list[LoadedAdapter | None]:
        table = self.requests.adapters
        loaded = map(table.get, table.names) if isinstance(prompt_name, str) else ()
        return [each for each in loaded if prompt_name in dict(self.pooling_of(each).prompts)]

    def input_of(self, prompt: Prompt, adapter: LoadedAdapter | None) -> PooledInput:
        """What the graph leaves undone of the pooling is done with its rows."""
        if adapter and (head := adapter.head):
            plain = self.input_of(prompt, None)
            return replace(plain, finish=lambda rows: head(plain.finish(rows)))
        own, width = self.pooling_of(adapter), (adapter and adapter.labels) or self.info.main.width
        if source := self.info.source:  # the decoder reads the text again, one token behind
            tokens = [*source.start, *prompt.tokens[:-1]]
            prompt = Prompt(tokens, source=Source.of_text(prompt.tokens))
        if self.info.main.result == "hidden":
            skipped = sum(span.end - span.start for span in prompt.spans if not span.pooled)
            finish = partial(_pooled, own, skipped)
            first_row = None if own.kind == "last" else 0
            return PooledInput(Prompt(prompt.tokens), width, adapter, finish, first_row)
        if own.normalized and not self.info.pooling.normalized:
            return PooledInput(prompt, width, adapter, partial(_pooled, own, 0))
        return PooledInput(prompt, width, adapter)

    def prompt(self, text: str | None, name: str | None, adapter: LoadedAdapter | None) -> str:
        pooling = self.pooling_of(adapter)
        prompts = dict(pooling.prompts)
        if text is not None:
            if name is not None or not isinstance(text, str):
                raise RequestError("give prompt as a text, or give prompt_name, but not both")
            return text
        name = pooling.default_prompt if name is None else name
        if name is not None and name not in list(prompts):
            known = f"it has {', '.join(prompts)}" if prompts else "give the text itself as prompt"
            raise RequestError(f"{self.info.name} has no prompt named {brief(name)}; {known}")
        return "" if name is None else prompts[name]


def unit_length(row: Floats) -> Floats:
    return np.asarray(row / max(np.linalg.norm(row), np.float32(1e-12)))


def _pooled(pooling: PoolingInfo, skipped: int, rows: Floats) -> Floats:
    match pooling.kind:
        case "mean":
            row = rows[skipped:].mean(axis=0, dtype=np.float64).astype(np.float32)
        case "max":
            row = rows[skipped:].max(axis=0)
        case kind:
            row = rows[0 if kind == "first" else -1].copy()
    return unit_length(row) if pooling.normalized else np.asarray(row)


def _distinct(given: Any, names: Sequence[Any]) -> Iterable[Any]:
    """A lone name is checked even if there are no texts."""
    listed = names if isinstance(given, list | tuple) else [given]
    if not all(isinstance(name, str | None) for name in listed):
        raise RequestError("adapters is an adapter's name, or a list with a name or None for each")
    return dict.fromkeys(listed)
