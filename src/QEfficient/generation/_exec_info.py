"""What a generation call returns, and how it is printed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from qiln.engine.results import Result

Ids = NDArray[np.int64]
T = TypeVar("T")

_RULE_WIDTH = 69


class PerfMetrics(NamedTuple):
    """Times are seconds. Rates are tokens a second, for one sequence."""

    prefill_time: float
    decode_perf: float
    total_perf: float
    total_time: float


def _taking_perf_metrics(cls: type[T]) -> type[T]:
    """Later versions give the four figures as one object, by keyword or in their place."""
    plain = cls.__init__

    @wraps(plain)
    def init(self: T, *args: Any, perf_metrics: Any = None, **kwargs: Any) -> None:
        if args and hasattr(args[-1], "decode_perf"):
            args, perf_metrics = args[:-1], args[-1]
        if perf_metrics is not None:
            kwargs |= {name: getattr(perf_metrics, name) for name in PerfMetrics._fields}
        plain(self, *args, **kwargs)

    cls.__init__ = init  # type: ignore[method-assign,assignment]
    return cls


@_taking_perf_metrics
@dataclass(repr=False, eq=False)
class CloudAI100ExecInfo:
    batch_size: int
    generated_texts: list[Any]  # [batch][row]; flat with continuous batching
    generated_ids: list[Ids] | Ids  # a [rows, ctx_len] array per batch; one array with it
    prefill_time: float
    decode_perf: float
    total_perf: float
    total_time: float

    def __post_init__(self) -> None:
        self._batch_fill = 1.0  # the share of the batches' rows that held a prompt

    @property
    def perf_metrics(self) -> PerfMetrics:
        return PerfMetrics(self.prefill_time, self.decode_perf, self.total_perf, self.total_time)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CloudAI100ExecInfo) and self._content() == other._content()

    def __hash__(self) -> int:
        return hash((self.batch_size, self.perf_metrics))

    def _content(self) -> object:
        ids = [np.asarray(each).tolist() for each in self.generated_ids]
        return self.batch_size, self.generated_texts, ids, self.perf_metrics

    def __repr__(self) -> str:
        rows = self.batch_size * self._batch_fill
        return (
            f"Average Prefill time a.k.a TTFT is= {self.prefill_time:.2f}\n"
            f"Decode token/sec is= {self.decode_perf * rows:.2f}\n"
            f"Total token/sec is= {self.total_perf * rows:.2f}\n"
            f"Total (E2E) inference time is= {self.total_time:.2f}"
        )


def measured_info(
    batch_size: int, results: Sequence[Result], width: int, pad_id: int, seconds: float
) -> CloudAI100ExecInfo:
    """With flat texts, and one array of ids. Its printed rates count no row that was idle."""
    texts, ids = [x.text for x in results], padded(list(map(ids_with_stop, results)), width, pad_id)
    info = CloudAI100ExecInfo(batch_size, texts, ids, *measure(results, seconds))
    info._batch_fill = rate(len(texts), -(-len(texts) // batch_size) * batch_size)
    return info


def print_latency_stats_kv(
    prompt: object, exec_info: CloudAI100ExecInfo, automation: bool = False
) -> None:
    if automation:
        print(f"input= {prompt}\noutput= {exec_info.generated_texts}\n{exec_info}")
    else:
        title = " Performance Stats ".center(_RULE_WIDTH, "=")
        batch = "Batch Performance :\n" if exec_info.batch_size > 1 else ""
        print(f"\n{title}\n{batch}{exec_info}\n{'=' * _RULE_WIDTH}")


def ids_with_stop(result: Result) -> list[int]:
    return result.token_ids + ([] if result.stop_token is None else [result.stop_token])


def padded(rows: Sequence[Sequence[int]], width: int, filler: int) -> Ids:
    table = np.full((len(rows), width), filler, np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return table


def rate(count: float, seconds: float) -> float:
    return count / seconds if seconds > 0 else 0.0


def measure(results: Sequence[Result], total_time: float) -> PerfMetrics:
    """A prompt's clock starts when it gets a place in the batch, not while it waits for one."""
    ran = [(len(ids), result.timings) for result in results if (ids := ids_with_stop(result))]
    prefill = sum(timings.first_token - timings.queued for _, timings in ran)
    decode = sum(timings.total - timings.first_token for _, timings in ran)
    tokens = sum(count for count, _ in ran)
    return PerfMetrics(
        prefill / max(len(ran), 1),
        rate(tokens - len(ran), decode),
        rate(tokens, prefill + decode),
        total_time,
    )
