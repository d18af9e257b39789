"""Cross-attention's memory: an encoder's keys and values, written once and then only read.

They are made before a request joins the batch, and go to the runner with each of its chunks.
"""

from collections.abc import Iterable
from weakref import WeakValueDictionary, ref

from qiln.prompt import Source
from qiln.runner import SourceKv

MOST_BYTES = 2**30  # that running requests hold, and as many again that wait for a retry


class SourceMemory:
    """An entry lasts while a request uses it, or while a caller holds the `Source` it came from.

    So a caller can ask about one recording several times, and one who has finished pays nothing.
    """

    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._known: WeakValueDictionary[str, SourceKv] = WeakValueDictionary()
        self._kept: dict[str, tuple[ref[Source], SourceKv]] = {}  # the latest is last

    def recall(self, key: str) -> SourceKv | None:
        return self._known.get(key)

    def keep(self, key: str, source: Source, memory: SourceKv) -> None:
        kept = self._kept
        kept.pop(key, None)
        while self.is_full(each for _, each in list(kept.values())[1:]):
            kept.pop(next(iter(list(kept)), ""), None)
        self._known[key] = memory
        kept[key] = ref(source, lambda _: kept.pop(key, None)), memory  # on any thread

    def is_full(self, used: Iterable[SourceKv]) -> bool:
        """Whether the encoder should wait until some of these are no longer needed."""
        distinct = set(used)
        return len(distinct) >= self._batch or sum(x.nbytes for x in distinct) >= MOST_BYTES

    def forget_idle(self) -> None:
        self._kept.clear()
