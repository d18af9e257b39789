"""`LLM`: a loaded model, which threads and event loops can share."""

import os
import weakref
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from qiln.checkpoint.hub import Hub
from qiln.engine.adapters import AdapterTable
from qiln.engine.generation import Generation, cancelling
from qiln.engine.requests.intake import Messages, PromptLike
from qiln.engine.results import Piece, Result, Stats
from qiln.engine.sampling.settings import Sampling
from qiln.engine.worker import Worker
from qiln.errors import OptionError, RequestError
from qiln.llm.generate import PromptChecker, Samplings, allocate_logits, repeat
from qiln.llm.loading import EngineOptions, build_batcher, model_intake, model_tokenizer
from qiln.llm.recommended import recommended_settings
from qiln.llm.requests import AdapterNames, Requests
from qiln.options import LARGEST, Options
from qiln.pipeline import prepare
from qiln.runner import Floats, Runner
from qiln.series import as_inputs, as_list
from qiln.store.artifacts import Package
from qiln.targets import get_target
from qiln.tokenizer.stop_tokens import stop_ids
from qiln.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from qiln.adapters.reader import AdapterSource
    from qiln.llm.classify import Classification
    from qiln.llm.pooled import Pooler
    from qiln.llm.tag import Entity
    from qiln.llm.texts import Text
    from qiln.llm.transcribe.results import Transcript
    from qiln.llm.transcribe.transcriber import Transcriber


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
        prefix_cache_dir: str | os.PathLike[str] | None = None,
        prefix_cache_size: int | None = None,
        speculate: Any = None,
        draft_tokens: int | None = None,
        adapters: "Mapping[str, AdapterSource] | None" = None,
        tokenizer: Any = None,
        chat_template: str | os.PathLike[str] | None = None,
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
        engine = EngineOptions(
            prefix_cache, speculate, draft_tokens, prefix_cache_dir, prefix_cache_size
        )
        if adapters is not None and not isinstance(adapters, Mapping):
            raise OptionError("adapters maps names to folders, as in {'sql': 'path/to/sql'}")
        hub = Hub(token, revision, cache_dir, offline)
        get_target(options.target).require_library()
        if adapters:
            from qiln.llm.adapter_loading import prepare_with_adapters

            package, options, adapters = prepare_with_adapters(
                model, options, hub, adapters, config_overrides, tokenizer
            )
        else:
            package, options = prepare(
                model, options, hub=hub, config_overrides=config_overrides, tokenizer=tokenizer
            )
        package.info.require_whole_model()
        runner = get_target(options.target).open(package, options)
        self._start(
            package,
            runner,
            options,
            tokenizer,
            chat_template,
            engine,
            hub,
            own_runner=True,
            fixed_stops="eos_token_id" in (config_overrides or {}),
        )
        try:
            for name, source in (adapters or {}).items():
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
        chat_template: str | os.PathLike[str] | None = None,
        prefix_cache: bool | None = None,
        prefix_cache_dir: str | os.PathLike[str] | None = None,
        prefix_cache_size: int | None = None,
        speculate: Any = None,
        draft_tokens: int | None = None,
        own_runner: bool = True,
    ) -> "LLM":
        """An LLM over a runner that is open already, which it closes only if it owns it."""
        llm = cls.__new__(cls)
        engine = EngineOptions(
            prefix_cache, speculate, draft_tokens, prefix_cache_dir, prefix_cache_size
        )
        options = options or package.options
        llm._start(package, runner, options, tokenizer, chat_template, engine, Hub(), own_runner)
        return llm

    def _start(
        self,
        package: Package,
        runner: Runner,
        options: Options,
        tokenizer: Any,
        template: str | os.PathLike[str] | None,
        engine: EngineOptions,
        hub: Hub,
        own_runner: bool,
        fixed_stops: bool = False,
    ) -> None:
        self.package, self.runner, self.options = package, runner, options
        self.info, self.limits, self.ctx_len = package.info, runner.limits, runner.limits.ctx_len
        # A revision names a commit of the model, not of its adapters or its draft model.
        self._hub, self._template = replace(hub, revision=None), template
        with ExitStack() as opened:
            if own_runner:
                opened.callback(runner.close)
            self.tokenizer = model_tokenizer(package.folder, tokenizer, template)
            if template is not None and not fixed_stops:  # it may end a reply with another token
                stops = stop_ids(self.info.stop_ids, self.tokenizer, self.info.vocab_size)
                self.info = replace(self.info, stop_ids=stops)
            self._batcher = build_batcher(
                runner, package, options, self.tokenizer, engine, self._hub, opened
            )
            release = opened.pop_all()
        self._worker = Worker(self._batcher, release.close)
        self._adapters = AdapterTable(runner, self.info, self._worker)
        release.callback(self._adapters.close)
        intake = model_intake(self.info, self.tokenizer, self.limits, options)
        self._requests = Requests(intake, self._adapters, self._worker, self.limits.max_chunks)
        self._prompts = PromptChecker(self.info, self._requests, self._batcher.memory.longest_chunk)
        self._close = weakref.finalize(self, self._worker.close)

    def generate(
        self,
        prompts: Iterable[PromptLike] | PromptLike,
        sampling: Samplings = None,
        adapters: AdapterNames = None,
    ) -> list[Result]:
        """One result per prompt, in order. Nothing runs unless every prompt passes its checks."""
        requests = self._prompts.check_all(prompts, sampling, adapters)
        with closing(self._requests.feed(requests, self)) as generations:
            return [generation.result() for generation in generations]

    async def agenerate(
        self,
        prompts: Iterable[PromptLike] | PromptLike,
        sampling: Samplings = None,
        adapters: AdapterNames = None,
    ) -> list[Result]:
        import asyncio

        requests = await asyncio.to_thread(self._prompts.check_all, prompts, sampling, adapters)
        with closing(self._requests.feed(requests, self)) as generations:
            return [await generation.aresult() for generation in generations]

    def stream(
        self, prompt: PromptLike, sampling: Sampling | None = None, adapter: str | None = None
    ) -> Generator[Piece, None, None]:
        """Checks the prompt now, and runs it once it is read. Dropping the stream cancels it."""
        request = self._prompts.check(prompt, sampling, adapter)

        def pieces() -> Generator[Piece, None, None]:
            with cancelling() as started:
                self._requests.submit([request], self, started, stream=True)
                yield from started[0]

        return pieces()

    def astream(
        self, prompt: PromptLike, sampling: Sampling | None = None, adapter: str | None = None
    ) -> AsyncGenerator[Piece, None]:
        request = self._prompts.check(prompt, sampling, adapter)

        async def pieces() -> AsyncGenerator[Piece, None]:
            with cancelling() as started:
                self._requests.submit([request], self, started, stream=True)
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
        template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Result:
        """The assistant's next reply. Further keywords are the fields of `qiln.chat.Chat`."""
        from qiln.chat.conversation import Chat

        messages, tools = as_inputs("messages", messages), as_list(tools)
        chat = Chat.parse(messages, tools=tools, template_kwargs=template_kwargs, **options)
        return self.generate([chat], sampling, adapter)[0]

    def embed(
        self,
        texts: "Iterable[Text] | Text | None" = None,
        adapters: AdapterNames = None,
        *,
        images: Any = None,
        **settings: Any,
    ) -> Floats:
        """Float32 [texts or images, width], pooled and normalised as the model says.

        The settings are `dimensions`, and for texts `prompt` or `prompt_name`, and `truncate`.
        """
        if images is not None:
            from qiln.llm.embed_pictures import PictureEmbedder

            if texts is not None:
                raise RequestError("embed takes texts or images; call it once for each")
            return PictureEmbedder(self.pooler, **settings).matrix(images, adapters, self)
        from qiln.llm.embed import EmbedJob

        job = EmbedJob(self.pooler, texts, adapters, **settings)
        return job.matrix(job.run(self))

    def rerank(
        self, query: str, documents: Iterable[str], adapter: str | None = None, **settings: Any
    ) -> Floats:
        """Float32 [documents]: the model's raw scores, in the given order."""
        from qiln.llm.classify import RerankJob, paired

        job = RerankJob(self.pooler, paired(query, documents), adapter, **settings)
        return job.scores(job.run(self))

    def classify(
        self, texts: "Iterable[Text] | Text", adapters: AdapterNames = None, **settings: Any
    ) -> "list[Classification]":
        """A label and its rivals' scores for each text, or for each pair of texts.

        With `labels`, an entailment model, an embedder or a chat model chooses among those.
        """
        from qiln.llm.zero_shot import classify_job

        job = classify_job(self.pooler, texts, adapters, **settings)
        return job.classified(job.run(self))

    def tag(
        self, texts: Iterable[str] | str, adapters: AdapterNames = None, **settings: Any
    ) -> "list[list[Entity]]":
        """The entities in each text, of any length. The settings are `aggregation` and `stride`."""
        from qiln.llm.tag import TagJob

        job = TagJob(self.pooler, texts, adapters, **settings)
        return job.tagged(job.run(self))

    def transcribe(
        self,
        recordings: Any,
        adapters: AdapterNames = None,
        *,
        keep_errors: bool = False,
        **settings: Any,
    ) -> "list[Transcript]":
        """A transcript for each path, file, file's bytes or array of 16 kHz samples.

        The settings are `language`, `task`, `prompt`, `timestamps`, `temperature` and
        `skip_silence`. With `keep_errors`, a bad recording's error takes its transcript's place.
        """
        return self.transcriber.transcribe(recordings, adapters, self, keep_errors, **settings)

    def logits(self, prompt: PromptLike, adapter: str | None = None) -> Floats:
        """Float32 [tokens, vocab]: row i scores the token that follows token i."""
        request = self._prompts.check(prompt, Sampling(max_tokens=0), adapter)
        logits = allocate_logits(len(request.prompt.tokens), request.intake.vocab_size)
        with cancelling() as started:
            self._requests.submit([replace(request, logits_out=logits)], self, started)[0].result()
        return logits

    @cached_property
    def pooler(self) -> "Pooler":
        from qiln.llm.pooled import Pooler

        return Pooler(self.info, self._requests)

    @cached_property
    def transcriber(self) -> "Transcriber":
        from qiln.llm.transcribe.transcriber import Transcriber

        return Transcriber(self.info, self._requests, self.limits.max_chunks)

    @cached_property
    def recommended_settings(self) -> Mapping[str, Any]:
        """Only those fields of `recommended_sampling` that the checkpoint sets."""
        return recommended_settings(self.package)

    @property
    def recommended_sampling(self) -> Sampling:
        return Sampling(**self.recommended_settings)

    def tokenizer_for(self, adapter: str | None) -> Tokenizer | None:
        """The adapter's own tokenizer and chat template, or else the model's."""
        return self._requests.intake_for(adapter).tokenizer

    def check(
        self, prompt: PromptLike, sampling: Sampling | None = None, adapter: str | None = None
    ) -> list[int]:
        """Raises whatever `submit` would, runs nothing, and returns the prompt's token ids."""
        return list(self._prompts.check(prompt, sampling, adapter).prompt.text_ids)

    def tokenize(self, prompt: PromptLike, adapter: str | None = None) -> list[int]:
        """The token ids that the model would get, even if they do not fit its context."""
        intake = self._requests.intake_for(adapter).with_context(LARGEST["ctx_len"])
        return list(intake.read_prompt(prompt).tokens)

    def submit(
        self,
        prompt: PromptLike,
        sampling: Sampling | None = None,
        adapter: str | None = None,
        *,
        stream: bool = False,
    ) -> Generation:
        """Starts a request without waiting for it. With `stream`, it gives a piece a step."""
        request = self._prompts.check(prompt, sampling, adapter)
        return self._requests.submit([request], self, [], stream)[0]

    def submit_all(
        self,
        prompts: Iterable[PromptLike],
        sampling: Samplings = None,
        adapters: AdapterNames = None,
        *,
        stream: bool = False,
        n: int = 1,
    ) -> list[Generation]:
        """Starts all of these requests together, or none of them; `n` in a row for each prompt."""
        requests = self._prompts.check_all(prompts, sampling, adapters)
        return self._requests.submit(repeat(requests, n), self, [], stream)

    @property
    def adapters(self) -> tuple[str, ...]:
        return self._adapters.names

    def load_adapter(
        self, name: str, source: "AdapterSource", *, drop_missing_layers: bool = False
    ) -> None:
        """Adds or replaces a PEFT adapter or a head. Requests already made keep their weights."""
        from qiln.llm.adapter_loading import AdapterLoader

        target, live = self.options.target, self.limits.live_adapters
        loader = AdapterLoader(self.info, self._requests, target, live, self._template, self._hub)
        loader.load(name, source, drop_missing_layers, self)

    def unload_adapter(self, name: str) -> None:
        """Frees the name now, and the memory when the last request that uses it ends."""
        self._worker.check_alive()
        self._adapters.unload(name)

    def clear_prefix_cache(self) -> None:
        """Forgets every cached prefix that no running request is using."""
        self._worker.post(self._batcher.forget_idle)

    def take_turns(self, turn: AbstractContextManager[object]) -> None:
        """Runs each step inside `turn`. Models that share a lock so share the cores."""
        self._worker.turn = turn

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
