"""What the tasks share that make one row of each text: embedding, classifying and reranking."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from copy import copy
from itertools import chain, groupby
from reprlib import repr as brief
from typing import Any, ClassVar, Literal, cast
from weakref import WeakKeyDictionary

from qiln.engine.generation import Generation
from qiln.engine.requests.intake import Intake, one_each
from qiln.engine.requests.pooled import PooledInput, PooledResult
from qiln.engine.requests.request import LoadedAdapter
from qiln.engine.results import Result
from qiln.errors import EngineError, RequestError, UnsupportedError
from qiln.info import ModelInfo
from qiln.llm.requests import Requests
from qiln.llm.texts import TextReader, list_texts
from qiln.runner import Floats
from qiln.series import as_list

Task = Literal["embed", "rerank", "classify"]

_BLOCK = 256  # texts that are tokenised in one call
_KEPT_BLOCKS = 16  # later ones are tokenised again when their turn comes, to keep memory flat


def tasks_of(info: ModelInfo, adapter: LoadedAdapter | None) -> tuple[str, ...]:
    """The methods that work."""
    labels = (adapter and adapter.labels) or len(info.pooling.labels)
    if labels:
        return ("rerank", "classify") if labels == 1 else ("classify",)
    return ("generate", "chat") if info.generates else ("embed",)


class PooledJob:
    """Texts that have passed every check, and have not run yet. Each task is a subclass."""

    task: ClassVar[Task]
    takes_pairs = True
    argument = "texts"  # what errors call them

    def __init__(
        self,
        pooler: "Pooler",
        texts: Any,
        adapters: Any = None,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
        dimensions: None = None,
    ) -> None:
        if not isinstance(truncate, bool):
            raise RequestError(f"truncate must be True or False, not {brief(truncate)}")
        self._pooler, self._truncate, task = pooler, truncate, self.task
        self.texts, adapters = list_texts(texts), as_list(adapters)
        names = one_each("adapters", adapters, len(self.texts))
        found = {name: pooler.adapter_for(task, name) for name in _distinct(adapters, names)}
        self._adapters = [found[name] for name in names]
        self._prompt = pooler.prompt(prompt, prompt_name)
        if dimensions is not None:
            raise RequestError(f"dimensions is for embed, not for {task}; leave it out")
        self._kept: list[list[PooledInput]] = []
        self.tokens = 0
        for first in range(0, len(self.texts), _BLOCK):
            block = self._block(first)
            self.tokens += sum(len(each.prompt.tokens) for each in block)
            if len(self._kept) < _KEPT_BLOCKS:
                self._kept.append(block)

    def __len__(self) -> int:
        return len(self.texts)

    def run(self, owner: object) -> Iterator[Floats]:
        """A row for each text, in order."""
        with closing(self._pooler.requests.feed(self._inputs(), owner)) as generations:
            yield from (self.row(each.result()) for each in generations)

    async def arun(self, owner: object) -> list[Floats]:
        with closing(self._pooler.requests.feed(self._inputs(), owner)) as generations:
            return [self.row(await each.aresult()) for each in generations]

    def submit(self, owner: object) -> list[Generation]:
        """Starts every text at once, for a caller that keeps its own count."""
        return self._pooler.requests.submit(self._inputs(), owner, [])

    def row(self, result: Result) -> Floats:
        vector = cast(PooledResult, result).vector
        if vector is None:
            raise EngineError("the request was cancelled")
        return vector

    def _inputs(self) -> Iterator[PooledInput]:
        later = map(self._block, range(len(self._kept) * _BLOCK, len(self), _BLOCK))
        return chain.from_iterable(chain(self._kept, later))

    def _block(self, first: int) -> list[PooledInput]:
        inputs: list[PooledInput] = []
        indices = range(first, min(first + _BLOCK, len(self)))
        for adapter, run in groupby(indices, self._adapters.__getitem__):
            texts = [self.texts[index] for index in run]
            reader = self._pooler.reader(adapter)
            width = (adapter and adapter.labels) or self._pooler.info.main.width
            try:
                for prompt in reader.read(texts, self._prompt, self._truncate, self.takes_pairs):
                    inputs.append(PooledInput(prompt, width, adapter))
            except RequestError as error:
                if len(self) == 1:
                    raise
                raise type(error)(f"{self.argument}[{first + len(inputs)}]: {error}") from None
        return inputs


class Pooler:
    """What a model's pooled requests share."""

    def __init__(self, info: ModelInfo, requests: Requests) -> None:
        self.info, self.requests = info, requests
        self._readers: WeakKeyDictionary[Intake, TextReader] = WeakKeyDictionary()

    def adapter_for(self, task: Task, name: str | None) -> LoadedAdapter | None:
        info, adapter = self.info, self.requests.adapters.get(name)
        works = tasks_of(info, adapter)
        if task not in works:
            who = info.name if name is None else f"{info.name} with the adapter {name!r}"
            advice = ""
            if task == "rerank" and "classify" in works:
                advice = " on (query, document) pairs, since it has several labels"
            elif task == "embed" and "generate" in works:
                advice = ", or load it with config_overrides={'pooling': 'lasttoken'}"
            raise UnsupportedError(f"{who} cannot {task}; use {' or '.join(works)}{advice}")
        if info.pooling.kind == "none":
            raise UnsupportedError(f"{info.name} was exported with no pooling; choose one")
        if info.pooling.untrained and not (adapter and adapter.labels):
            raise RequestError(
                f"{info.name} has no classifier of its own; name an adapter that has one (SEQ_CLS)"
            )
        return adapter

    def reader(self, adapter: LoadedAdapter | None) -> TextReader:
        intake = (adapter and adapter.intake) or self.requests.intake_for(None)
        if intake not in self._readers:
            # A copy, or the entry would keep its own key alive.
            self._readers[intake] = TextReader(copy(intake), self.info)
        return self._readers[intake]

    def prompt(self, text: str | None, name: str | None) -> str:
        prompts = dict(self.info.pooling.prompts)
        if text is not None:
            if name is not None or not isinstance(text, str):
                raise RequestError("give prompt as a text, or give prompt_name, but not both")
            return text
        name = self.info.pooling.default_prompt if name is None else name
        if name is not None and name not in list(prompts):
            known = f"it has {', '.join(prompts)}" if prompts else "give the text itself as prompt"
            raise RequestError(f"{self.info.name} has no prompt named {brief(name)}; {known}")
        return "" if name is None else prompts[name]


def _distinct(given: Any, names: Sequence[Any]) -> Iterable[Any]:
    """A lone name is checked even if there are no texts."""
    listed = names if isinstance(given, list | tuple) else [given]
    if not all(isinstance(name, str | None) for name in listed):
        raise RequestError("adapters is an adapter's name, or a list with a name or None for each")
    return dict.fromkeys(listed)
