"""Batch generation over a Ray Dataset, with one engine in each actor."""

import logging
import pickle
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped]
import ray.data
from ray.exceptions import RayError

from qiln.cluster.connection import Layout, connected, for_other_nodes, lay_out
from qiln.engine.generation import Generation, cancelling
from qiln.engine.results import Result
from qiln.engine.sampling.settings import SAMPLING_NAMES, Sampling
from qiln.errors import AdapterError, OptionError, QilnError, RequestError, TargetError
from qiln.llm import LLM

Request = tuple[Any, Sampling, str | None]  # a prompt, its settings and its adapter's name
Outcome = Result | QilnError

ROWS_PER_BLOCK = 128  # enough to keep a batch full, and little to redo when a worker dies
_REQUESTS_PER_DATASET = 65_536  # bounds the driver's memory; each dataset starts its actors anew
_RESULT_COLUMNS = {
    "text": pa.string(),
    "token_ids": pa.list_(pa.int32()),
    "finish_reason": pa.string(),
    "prompt_tokens": pa.int32(),
    "cached_tokens": pa.int32(),
    "logprobs": pa.list_(pa.float64()),
    "prompt_logprobs": pa.list_(pa.float64()),
}


def generate_dataset(
    dataset: Any,
    model: Any,
    sampling: Sampling | None = None,
    *,
    workers: int | None = None,
    rows_per_block: int = ROWS_PER_BLOCK,
    actor_options: Mapping[str, Any] | None = None,
    **llm_arguments: Any,
) -> Any:
    """A lazy Dataset of the same rows, with each one's result, or its `error`, in new columns.

    A row has a `prompt` or `messages`, and perhaps an `adapter` and any of `Sampling`'s fields.
    """
    if not isinstance(rows_per_block, int) or rows_per_block < 1:
        raise OptionError(f"rows_per_block must be 1 or more, not {rows_per_block!r}")
    layout = lay_out(workers, llm_arguments.get("threads"))
    return _map_engines(
        dataset.repartition(target_num_rows_per_block=rows_per_block),
        _RowWorker,
        layout,
        (for_other_nodes(model, layout, llm_arguments), sampling or Sampling()),
        actor_options or {},
    )


def generate_in_order(
    address: str,
    requests: Iterable[Request],
    *,
    model: Any,
    worker: type | None = None,
    **llm_arguments: Any,
) -> Iterator[Outcome]:
    """Joins the cluster, and yields each request's result, or its own refusal, in order."""
    with connected(address):
        layout = lay_out(None, llm_arguments.get("threads"))
        arguments = for_other_nodes(model, layout, llm_arguments)
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        remaining = iter(requests)
        while window := [pickle.dumps(item) for item in islice(remaining, _REQUESTS_PER_DATASET)]:
            yield from _run_window(window, layout, arguments, worker or RequestWorker)


def _run_window(
    window: list[bytes], layout: Layout, arguments: Any, worker: type
) -> Iterator[Outcome]:
    size = min(ROWS_PER_BLOCK, -(-len(window) // layout.engines))
    blocks = [pa.table({"item": window[at : at + size]}) for at in range(0, len(window), size)]
    dataset = ray.data.from_arrow(blocks)
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_progress_bars = False
    dataset.context.print_on_execution_start = False
    layout = Layout(min(layout.engines, len(blocks)), layout.cpus)
    results = _map_engines(dataset, worker, layout, (arguments,), {})
    try:
        for block in results.iter_batches(batch_size=None, batch_format="pyarrow"):
            for outcomes in map(pickle.loads, block["outcomes"].to_pylist()):
                if isinstance(outcomes, QilnError):
                    raise outcomes
                yield from outcomes
    except RayError as error:
        raise TargetError(f"a Ray worker failed: {str(error).strip().splitlines()[-1]}") from None


def _map_engines(
    dataset: Any,
    worker: type,
    layout: Layout,
    arguments: tuple[Any, ...],
    options: Mapping[str, Any],
) -> Any:
    return dataset.map_batches(
        worker,
        fn_constructor_args=arguments,
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=layout.engines),
        # Were every CPU reserved, the tasks that read and write the rows would wait for ever.
        **{"num_cpus": layout.cpus - 1, **options},
    )


class _Worker:
    def __init__(self, llm_arguments: Mapping[str, Any]) -> None:
        self._llm_arguments = llm_arguments

    @cached_property
    def _llm(self) -> LLM:
        # Not in the constructor, where Ray would report a refusal as the death of an actor.
        return LLM(**self._llm_arguments)

    def _generate(self, requests: Iterable[Request | QilnError]) -> list[Outcome]:
        llm = self._llm
        with cancelling() as running:
            started = [_start(llm, request) for request in requests]
            running.extend(item for item in started if isinstance(item, Generation))
            return [_finish(item) for item in started]


def _start(llm: LLM, request: Request | QilnError) -> Generation | QilnError:
    try:
        return request if isinstance(request, QilnError) else llm.submit(*request)
    except (RequestError, AdapterError) as error:
        return error


def _finish(started: Generation | QilnError) -> Outcome:
    try:
        return started if isinstance(started, QilnError) else started.result()
    except RequestError as error:
        return error


class RequestWorker(_Worker):
    def __call__(self, block: pa.Table) -> pa.Table:
        outcomes: list[Outcome] | QilnError
        try:
            outcomes = self._generate(map(pickle.loads, block["item"].to_pylist()))
        except QilnError as error:  # it fails the whole run, so the driver raises it
            outcomes = error
        return pa.table({"outcomes": [pickle.dumps(outcomes)]})


class _RowWorker(_Worker):
    def __init__(self, llm_arguments: Mapping[str, Any], sampling: Sampling) -> None:
        super().__init__(llm_arguments)
        self._settings = {name: getattr(sampling, name) for name in SAMPLING_NAMES}

    def __call__(self, block: pa.Table) -> pa.Table:
        if taken := [name for name in (*_RESULT_COLUMNS, "error") if name in block.column_names]:
            raise RequestError(f"the results need the column {taken[0]!r}; rename the dataset's")
        if not {"prompt", "messages"} & set(block.column_names):
            raise RequestError("the dataset needs a column named prompt or messages")
        used = {"prompt", "messages", "adapter", *SAMPLING_NAMES}
        rows = block.select([name for name in block.column_names if name in used]).to_pylist()
        outcomes = self._generate(map(self._request, rows))
        for name, kind in _RESULT_COLUMNS.items():
            values = [getattr(outcome, name, None) for outcome in outcomes]
            block = block.append_column(name, pa.array(values, kind))
        errors = [str(item) if isinstance(item, QilnError) else None for item in outcomes]
        return block.append_column("error", pa.array(errors, pa.string()))

    def _request(self, row: dict[str, Any]) -> Request | QilnError:
        row = _without_nulls(row)
        prompts = [row.pop(name) for name in ("prompt", "messages") if name in row]
        if len(prompts) != 1:
            return RequestError("a row needs a prompt or messages, and not both")
        if not isinstance(row.get("json_schema", ""), str):
            return RequestError("give json_schema as a JSON text: Arrow changes a schema's keys")
        adapter = row.pop("adapter", None)
        try:
            return prompts[0], Sampling(**{**self._settings, **row}), adapter
        except RequestError as error:
            return error


def _without_nulls(value: Any) -> Any:
    """Arrow gives every row each field that any row has, as a null."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
