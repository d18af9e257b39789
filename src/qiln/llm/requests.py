"""What every task shares: starting requests that have passed their checks."""

from collections.abc import Generator, Iterable, MutableSequence, Sequence
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

from qiln.engine.adapters import AdapterTable
from qiln.engine.generation import Generation, cancelling
from qiln.engine.requests.intake import Intake
from qiln.engine.requests.request import LoadedAdapter
from qiln.engine.requests.validated import ValidatedRequest
from qiln.engine.tenant import current_tenant
from qiln.engine.worker import Worker

if TYPE_CHECKING:
    from qiln.engine.requests.pooled import PooledInput, PooledSource

    _Checked = ValidatedRequest | PooledInput | PooledSource

AdapterNames = str | Sequence[str | None] | None

_Started = TypeVar("_Started", bound=MutableSequence[Generation])
# A long list goes to the engine this many batches at a time: enough to keep it full behind a
# slow request, and few enough that its requests take little memory.
BATCHES_AHEAD = 32


class Requests:
    """All of this runs in the caller's thread. An `owner` is kept alive by its requests."""

    def __init__(self, intake: Intake, adapters: AdapterTable, worker: Worker, batch: int) -> None:
        self._intake = intake
        self.adapters = adapters
        self.worker = worker
        self._batch = batch

    def intake_for(self, adapter: str | None) -> Intake:
        return self.intake_of(self.adapters.get(adapter))

    def intake_of(self, adapter: LoadedAdapter | None) -> Intake:
        return (adapter and adapter.intake) or self._intake

    def submit(
        self,
        requests: Iterable["_Checked"],
        owner: object,
        into: _Started,
        stream: bool = False,
        client: object = None,
    ) -> _Started:
        """The requests of one call, or of one `client`, share one fair part of the batch."""
        client, tenant = client or object(), current_tenant()
        started = [request.start(stream) for request in requests]
        for request in started:
            request.client = client
            request.tenant, request.cache_salt = tenant
        self.worker.submit(started, owner, into)
        return into

    def feed(
        self, requests: Iterable["_Checked"], owner: object, batch: int | None = None
    ) -> Generator[Generation, None, None]:
        """Yields each request's generation in turn; closing this cancels the unfinished ones."""
        batch, remaining, client = batch or self._batch, iter(requests), object()
        with cancelling() as pending:
            self.submit(islice(remaining, batch * BATCHES_AHEAD), owner, pending, client=client)
            while pending:
                yield pending[0]
                pending.popleft()
                if len(pending) == batch * (BATCHES_AHEAD - 1):
                    self.submit(islice(remaining, batch), owner, pending, client=client)
