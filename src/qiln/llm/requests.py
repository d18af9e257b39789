"""From a caller's prompts and settings to running requests."""

from collections.abc import Generator, Iterable, MutableSequence, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

from qiln.engine.adapters import AdapterTable
from qiln.engine.generation import Generation, cancelling
from qiln.engine.requests.intake import Intake, Prompt, list_prompts, one_each
from qiln.engine.requests.validated import ValidatedRequest
from qiln.engine.sampling.settings import Sampling
from qiln.engine.worker import Worker
from qiln.errors import RequestError, UnsupportedError
from qiln.inputs import whole_number
from qiln.runner import Limits
from qiln.series import as_inputs, as_list

if TYPE_CHECKING:
    from qiln.engine.requests.pooled import PooledInput

Samplings = Sampling | Sequence[Sampling] | None
AdapterNames = str | Sequence[str | None] | None

_Started = TypeVar("_Started", bound=MutableSequence[Generation])
_GREEDY = Sampling()
# A long list goes to the engine this many batches at a time: enough to keep it full behind a
# slow request, and few enough that its requests take little memory.
BATCHES_AHEAD = 32


class Requests:
    """All of this runs in the caller's thread. An `owner` is kept alive by its requests."""

    def __init__(
        self,
        intake: Intake,
        adapters: AdapterTable,
        worker: Worker,
        limits: Limits,
        methods: Sequence[str],  # to name, if it cannot generate
    ) -> None:
        self._intake = intake
        self.adapters = adapters
        self._worker = worker
        self._limits, self._methods = limits, methods

    def intake_for(self, adapter: str | None) -> Intake:
        loaded = self.adapters.get(adapter)
        return (loaded and loaded.intake) or self._intake

    def check(
        self, prompt: Prompt, sampling: Sampling | None, adapter: str | None
    ) -> ValidatedRequest:
        return self._check_each([prompt], [sampling], [adapter])[0]

    def check_all(self, prompts: Any, samplings: Any, names: Any) -> list[ValidatedRequest]:
        prompts, names = list_prompts(as_inputs("prompts", prompts)), as_list(names)
        samplings = one_each("Sampling settings", as_list(samplings), len(prompts))
        return self._check_each(prompts, samplings, one_each("adapters", names, len(prompts)))

    def _check_each(
        self, prompts: Sequence[Prompt], samplings: Sequence[Any], names: Sequence[Any]
    ) -> list[ValidatedRequest]:
        self._worker.check_alive()
        if "generate" not in self._methods:
            raise UnsupportedError(
                f"this model gives vectors or scores, not text; use {' or '.join(self._methods)}"
            )
        requests: list[ValidatedRequest] = []
        for index, (prompt, sampling) in enumerate(zip(prompts, samplings, strict=True)):
            adapter = self.adapters.get(names[index])
            if adapter and adapter.labels is not None:
                raise RequestError(f"adapter {names[index]!r} is a classifier; use classify")
            intake = (adapter and adapter.intake) or self._intake
            # The choices of one request repeat one prompt, which is read once.
            repeated = index and prompt is prompts[index - 1] and requests[-1].intake is intake
            try:
                ids = requests[-1].prompt if repeated else intake.read_prompt(prompt)
                sampling = _GREEDY if sampling is None else sampling
                intake.check(ids, sampling)
                requests.append(ValidatedRequest(ids, sampling, adapter, intake))
            except RequestError as error:
                if len(prompts) == 1:
                    raise
                raise type(error)(f"prompts[{index}]: {error}") from None
        return requests

    def repeat(self, requests: Iterable[ValidatedRequest], n: int) -> list[ValidatedRequest]:
        """`n` of each in a row. Choice i has the request's seed plus i."""
        n, repeated = whole_number("n", n, RequestError, 1), []
        for request in requests:
            repeated.append(request)
            sampling, seed = request.sampling, request.sampling.seed
            for choice in range(1, n):
                own = sampling if seed is None else replace(sampling, seed=seed + choice)
                repeated.append(replace(request, sampling=own))
        return repeated

    def submit(
        self,
        requests: Iterable["ValidatedRequest | PooledInput"],
        owner: object,
        into: _Started,
        stream: bool = False,
        client: object = None,
    ) -> _Started:
        """The requests of one call, or of one `client`, share one fair part of the batch."""
        client = client or object()
        started = [request.start(stream) for request in requests]
        for request in started:
            request.client = client
        self._worker.submit(started, owner, into)
        return into

    def feed(
        self, requests: Iterable["ValidatedRequest | PooledInput"], owner: object
    ) -> Generator[Generation, None, None]:
        """Yields each request's generation in turn; closing this cancels the unfinished ones."""
        batch, remaining, client = self._limits.max_chunks, iter(requests), object()
        with cancelling() as pending:
            self.submit(islice(remaining, batch * BATCHES_AHEAD), owner, pending, client=client)
            while pending:
                yield pending[0]
                pending.popleft()
                if len(pending) == batch * (BATCHES_AHEAD - 1):
                    self.submit(islice(remaining, batch), owner, pending, client=client)
