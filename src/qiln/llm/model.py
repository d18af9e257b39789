"""`LLM`: a loaded model, which threads and event loops can share."""

import os
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, MutableSequence, Sequence
from contextlib import ExitStack, closing
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from qiln.checkpoint.hub import Hub
from qiln.engine.adapters import AdapterTable
from qiln.engine.generation import Generation, cancelling
from qiln.engine.intake import Intake, Messages, Prompt, ValidatedRequest, list_prompts, one_each
from qiln.engine.results import Piece, Result, Stats
from qiln.engine.sampling import Sampling
from qiln.engine.worker import Worker
from qiln.errors import AdapterError, OptionError, RequestError, UnsupportedError
from qiln.llm.loading import EngineOptions, build_batcher, prepare_model
from qiln.options import Options
from qiln.runner import Floats, Runner
from qiln.store.artifacts import Package
from qiln.targets import get_target
from qiln.tokenizer.tokenizer import Tokenizer, load_tokenizer, wrap_tokenizer

if TYPE_CHECKING:
    from qiln.adapters.reader import AdapterSource

Samplings = Sampling | Sequence[Sampling] | None
AdapterNames = str | Sequence[str | None] | None

_Started = TypeVar("_Started", bound=MutableSequence[Generation])
_GREEDY = Sampling()
# A long list goes to the engine this many batches at a time: enough to keep it full behind a
# slow request, and few enough that other threads get their turn.
BATCHES_AHEAD = 32


class LLM:
    """Loads a hub id, checkpoint folder, export or package, compiling it if the cache lacks it.

    Further keywords are the fields of `qiln.options.Options`. None always means the default.
    """

    def __init__(
        self,
        model: Any,
        *,
        target: str | None = None,
        weights: str | None = None,
        kv: str | None = None,
        ctx_len: int | None = None,
        max_batch: int | None = None,
        prefill_chunk: int | None = None,
        threads: int | None = None,
        prefix_cache: bool | None = None,
        speculate: Any = None,
        draft_tokens: int | None = None,
        adapters: "Mapping[str, AdapterSource] | None" = None,
        tokenizer: Any = None,
        config_overrides: Mapping[str, Any] | None = None,
        token: str | None = None,
        revision: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        offline: bool | None = None,
        **other_options: Any,
    ) -> None:
        EngineOptions.refuse_misspelt(other_options)
        options = Options.parse(
            target=target,
            weights=weights,
            kv=kv,
            ctx_len=ctx_len,
            max_batch=max_batch,
            prefill_chunk=prefill_chunk,
            threads=threads,
            **other_options,
        )
        engine = EngineOptions(prefix_cache, speculate, draft_tokens)
        if adapters is not None and not isinstance(adapters, Mapping):
            raise OptionError("adapters maps names to folders, as in {'sql': 'path/to/sql'}")
        hub = Hub(token, revision, cache_dir, offline)
        package, options, live_adapters = prepare_model(
            model, options, hub, adapters or {}, config_overrides, tokenizer
        )
        runner = get_target(options.target).open(package, options)
        self._start(package, runner, options, tokenizer, engine, hub, own_runner=True)
        try:
            for name, source in live_adapters.items():
                self.load_adapter(name, source)
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_runner(
        cls,
        package: Package,
        runner: Runner,
        options: Options | None = None,
        *,
        tokenizer: Any = None,
        prefix_cache: bool | None = None,
        speculate: Any = None,
        draft_tokens: int | None = None,
        own_runner: bool = True,
    ) -> "LLM":
        """An LLM over a runner that is open already, which it closes only if it owns it."""
        llm = cls.__new__(cls)
        engine = EngineOptions(prefix_cache, speculate, draft_tokens)
        llm._start(
            package, runner, options or package.options, tokenizer, engine, Hub(), own_runner
        )
        return llm

    def _start(
        self,
        package: Package,
        runner: Runner,
        options: Options,
        tokenizer: Any,
        engine: EngineOptions,
        hub: Hub,
        own_runner: bool,
    ) -> None:
        self.package, self.runner, self.options = package, runner, options
        self.info, self.limits, self.ctx_len = package.info, runner.limits, runner.limits.ctx_len
        # A revision names a commit of the model, not of its adapters or its draft model.
        self._hub = Hub(hub.token, None, hub.cache_dir, hub.offline)
        with ExitStack() as opened:
            if own_runner:
                opened.callback(runner.close)
            self.tokenizer: Tokenizer | None = (
                load_tokenizer(package.folder) if tokenizer is None else wrap_tokenizer(tokenizer)
            )
            self._intake = Intake(self.tokenizer, self.limits, self.info.stop_ids)
            self._batcher = build_batcher(
                runner, package, options, self.tokenizer, engine, self._hub, opened
            )
            release = opened.pop_all()
        self._worker = Worker(self._batcher, release.close)
        self._adapters = AdapterTable(runner, self.info.adapters, self._worker)
        release.callback(self._adapters.close)
        self._close = weakref.finalize(self, self._worker.close)

    def generate(
        self,
        prompts: Iterable[Prompt] | Prompt,
        sampling: Samplings = None,
        adapters: AdapterNames = None,
    ) -> list[Result]:
        """One result per prompt, in order. Nothing runs unless every prompt passes its checks."""
        with closing(self._feed(self._check_all(prompts, sampling, adapters))) as generations:
            return [generation.result() for generation in generations]

    async def agenerate(
        self,
        prompts: Iterable[Prompt] | Prompt,
        sampling: Samplings = None,
        adapters: AdapterNames = None,
    ) -> list[Result]:
        import asyncio

        requests = await asyncio.to_thread(self._check_all, prompts, sampling, adapters)
        with closing(self._feed(requests)) as generations:
            return [await generation.aresult() for generation in generations]

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, adapter: str | None = None
    ) -> Generator[Piece, None, None]:
        """Checks the prompt now, and runs it once it is read. Dropping the stream cancels it."""
        request = self._check(prompt, sampling, adapter)

        def pieces() -> Generator[Piece, None, None]:
            with cancelling() as started:
                self._submit([request], started, stream=True)
                yield from started[0]

        return pieces()

    def astream(
        self, prompt: Prompt, sampling: Sampling | None = None, adapter: str | None = None
    ) -> AsyncGenerator[Piece, None]:
        request = self._check(prompt, sampling, adapter)

        async def pieces() -> AsyncGenerator[Piece, None]:
            with cancelling() as started:
                self._submit([request], started, stream=True)
                async for piece in started[0]:
                    yield piece

        return pieces()

    def chat(
        self,
        messages: Messages,
        sampling: Sampling | None = None,
        adapter: str | None = None,
        *,
        tools: Messages | None = None,
    ) -> Result:
        """The assistant's next reply. Earlier turns come from the prefix cache."""
        ids = self._intake.tokenizer_for("a conversation").encode_chat(messages, tools)
        return self.generate([ids], [sampling or _GREEDY], [adapter])[0]

    def logits(self, prompt: Prompt, adapter: str | None = None) -> Floats:
        """Float32 [tokens, vocab]: row i scores the token that follows token i."""
        request = self._check(prompt, Sampling(max_tokens=0), adapter)
        logits = np.empty((len(request.prompt), self.limits.vocab_size), np.float32)
        with cancelling() as started:
            self._worker.submit([self._intake.start(request, False, logits)], self, started)
            started[0].result()
        return logits

    def check(
        self, prompt: Prompt, sampling: Sampling | None = None, adapter: str | None = None
    ) -> list[int]:
        """Raises whatever `submit` would, runs nothing, and returns the prompt's token ids."""
        return self._check(prompt, sampling, adapter).prompt

    def submit(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        adapter: str | None = None,
        *,
        stream: bool = False,
    ) -> Generation:
        """Starts a request without waiting for it. With `stream`, it gives a piece a step."""
        return self._submit([self._check(prompt, sampling, adapter)], [], stream)[0]

    def submit_all(
        self,
        prompts: Iterable[Prompt],
        sampling: Samplings = None,
        adapters: AdapterNames = None,
        *,
        stream: bool = False,
    ) -> list[Generation]:
        """Starts all of these requests together, or none of them."""
        return self._submit(self._check_all(prompts, sampling, adapters), [], stream)

    @property
    def adapters(self) -> tuple[str, ...]:
        return self._adapters.names

    def load_adapter(
        self, name: str, source: "AdapterSource", *, drop_missing_layers: bool = False
    ) -> None:
        """Adds or replaces a PEFT adapter. Requests already made finish on the weights they had."""
        from qiln.adapters.reader import read_adapter

        self._worker.check_alive()
        if not isinstance(name, str) or not name:
            raise AdapterError(f"an adapter's name must be a text that is not empty, not {name!r}")
        if not self.limits.ragged:
            raise UnsupportedError(
                f"the {self.options.target} target cannot load adapters while it runs; "
                "build them in, with LLM(checkpoint, target=..., adapters={name: source})"
            )
        adapter = read_adapter(
            source, self.info.sites, hub=self._hub, drop_missing_layers=drop_missing_layers
        )
        self._adapters.load(name, adapter)

    def unload_adapter(self, name: str) -> None:
        """Frees the name now, and the memory when the last request that uses it ends."""
        self._worker.check_alive()
        self._adapters.unload(name)

    def clear_prefix_cache(self) -> None:
        """Forgets every cached prefix that no running request is using."""
        self._worker.post(self._batcher.scheduler.pool.forget_idle)

    def stats(self) -> Stats:
        return self._worker.stats()

    def close(self) -> None:
        """Frees the model. Unfinished requests fail with EngineError."""
        self._close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LLM {self.info.name} on {self.options.target}, {self.options.weights} weights>"

    def _check(
        self, prompt: Prompt, sampling: Sampling | None, adapter: str | None
    ) -> ValidatedRequest:
        self._worker.check_alive()
        sampling = _GREEDY if sampling is None else sampling
        return self._intake.check(prompt, sampling, self._adapters.get(adapter))

    def _check_all(
        self, prompts: Any, sampling: Samplings, adapters: AdapterNames
    ) -> list[ValidatedRequest]:
        self._worker.check_alive()
        prompts = list_prompts(prompts)
        samplings = one_each("Sampling settings", sampling, len(prompts))
        names = one_each("adapters", adapters, len(prompts))
        requests: list[ValidatedRequest] = []
        try:
            requests.extend(map(self._check, prompts, samplings, names))
        except RequestError as error:
            if len(prompts) == 1:
                raise
            raise RequestError(f"prompts[{len(requests)}]: {error}") from None
        return requests

    def _submit(
        self, requests: Iterable[ValidatedRequest], into: _Started, stream: bool = False
    ) -> _Started:
        self._worker.submit([self._intake.start(each, stream) for each in requests], self, into)
        return into

    def _feed(self, requests: list[ValidatedRequest]) -> Generator[Generation, None, None]:
        """Yields each request's generation in turn; closing this cancels the unfinished ones."""
        batch, remaining = self.limits.max_chunks, iter(requests)
        with cancelling() as pending:
            self._submit(islice(remaining, batch * BATCHES_AHEAD), pending)
            while pending:
                yield pending[0]
                pending.popleft()
                if len(pending) == batch * (BATCHES_AHEAD - 1):
                    self._submit(islice(remaining, batch), pending)
