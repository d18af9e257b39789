"""Batch generation over a Ray Dataset, with one engine in each actor."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa  # type: ignore[import-untyped]
import ray.data

from qiln.batch.prompts import messages_in
from qiln.batch.tables.arrow import cells_of
from qiln.batch.tables.table import normalised
from qiln.cluster.connection import ROWS_PER_BLOCK, Worker, for_other_nodes, lay_out
from qiln.engine.generation import Generation, cancelling
from qiln.engine.results import Result
from qiln.engine.sampling.settings import SAMPLING_NAMES, Sampling
from qiln.errors import AdapterError, OptionError, QilnError, RequestError
from qiln.llm import LLM

Request = tuple[Any, Sampling, str | None]  # a prompt, its settings and its adapter's name
Outcome = Result | QilnError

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
    return dataset.repartition(target_num_rows_per_block=rows_per_block).map_batches(
        _RowWorker,
        fn_constructor_args=(for_other_nodes(model, layout, llm_arguments), sampling or Sampling()),
        batch_size=None,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(size=layout.engines),
        **{"num_cpus": layout.reserved_cpus, **(actor_options or {})},
    )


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


class _RowWorker(Worker):
    def __init__(self, llm_arguments: Mapping[str, Any], sampling: Sampling) -> None:
        super().__init__(llm_arguments)
        self._settings = {name: getattr(sampling, name) for name in SAMPLING_NAMES}

    def __call__(self, block: pa.Table) -> pa.Table:
        if taken := [name for name in (*_RESULT_COLUMNS, "error") if name in block.column_names]:
            raise RequestError(f"the results need the column {taken[0]!r}; rename the dataset's")
        if not {"prompt", "messages"} & set(block.column_names):
            raise RequestError("the dataset needs a column named prompt or messages")
        used = {"prompt", "messages", "adapter", *SAMPLING_NAMES}
        columns = {
            name: cells_of(block[name].combine_chunks()) for name in used & {*block.column_names}
        }
        rows = (
            dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)
        )
        with cancelling() as running:
            started = [_start(self.llm, self._request(row)) for row in rows]
            running.extend(item for item in started if isinstance(item, Generation))
            outcomes = list(map(_finish, started))
        for name, kind in _RESULT_COLUMNS.items():
            values = [getattr(outcome, name, None) for outcome in outcomes]
            block = block.append_column(name, pa.array(values, kind))
        errors = [str(item) if isinstance(item, QilnError) else None for item in outcomes]
        return block.append_column("error", pa.array(errors, pa.string()))

    def _request(self, row: dict[str, Any]) -> Request | QilnError:
        row = normalised(row)
        is_conversation = "messages" in row
        prompts = [row.pop(name) for name in ("prompt", "messages") if name in row]
        if len(prompts) != 1:
            return RequestError("a row needs a prompt or messages, and not both")
        if not isinstance(row.get("json_schema", ""), str):
            return RequestError("give json_schema as a JSON text: Arrow changes a schema's keys")
        adapter = row.pop("adapter", None)
        try:
            prompt = normalised(messages_in(prompts[0])) if is_conversation else prompts[0]
            return prompt, Sampling(**{**self._settings, **row}), adapter
        except RequestError as error:
            return error
