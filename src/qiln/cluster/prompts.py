"""Answers a file's rows on a Ray cluster. Each engine is sent a block whenever it is free."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError

from qiln.batch import pictures
from qiln.batch.entry import BadLine, Entry, Item
from qiln.batch.records import Outcome
from qiln.batch.running import Answer, SaveEarly
from qiln.cluster.connection import ROWS_PER_BLOCK, Worker, connected, for_other_nodes, lay_out
from qiln.errors import QilnError, RequestError, TargetError

_RETRIES = 3  # of a block whose worker dies
_BLOCKS_AHEAD = 16  # for each engine, behind a slow block; this bounds the driver's memory


@dataclass
class _Block:
    items: list[Item]
    outcomes: list[Outcome] | None = None


class _BlockWorker(Worker):
    def ready(self) -> None:
        """Its answer says that Ray has found room for this actor."""

    def answer(self, answer: Answer, items: list[Item]) -> list[Outcome] | QilnError:
        try:
            return [outcome for _, outcome in answer(self.llm, items, None)]
        except QilnError as error:  # it fails the whole run, so the driver raises it
            return error


def answer_on_ray(
    address: str,
    answer: Answer,
    items: Iterable[Item],
    save_early: SaveEarly | None,
    llm_arguments: Mapping[str, Any],
) -> Generator[tuple[Item, Outcome], None, None]:
    """In order. A block that is finished before an earlier one goes to `save_early` at once."""
    with connected(address):
        layout = lay_out(None, llm_arguments.get("threads"))
        arguments = for_other_nodes(llm_arguments["model"], layout, llm_arguments)
        actor = ray.remote(
            num_cpus=layout.reserved_cpus,
            scheduling_strategy="SPREAD",
            max_restarts=-1,
            max_task_retries=_RETRIES,
        )(_BlockWorker)
        workers = [actor.remote(arguments) for _ in range(layout.engines)]
        try:
            yield from _in_order(workers, answer, _blocks(items, len(workers)), save_early)
        except RayError as error:
            reason = str(error).strip().splitlines()[-1]
            raise TargetError(f"a Ray worker failed: {reason}") from None
        finally:
            for worker in workers:
                ray.kill(worker)


def _in_order(
    workers: list[Any], answer: Answer, blocks: Iterator[_Block], save_early: SaveEarly | None
) -> Iterator[tuple[Item, Outcome]]:
    running: dict[Any, tuple[Any, _Block | None]] = {
        worker.ready.remote(): (worker, None) for worker in workers
    }
    idle, sent, following = [], deque[_Block](), next(blocks, None)
    while following or sent:
        (done,), _ = ray.wait(list(running))
        worker, block = running.pop(done)
        idle.append(worker)
        if isinstance(outcomes := ray.get(done), QilnError):
            raise outcomes
        if block:
            block.outcomes = list(map(_named, block.items, outcomes))
            if save_early and block is not sent[0]:
                for item, outcome in zip(block.items, block.outcomes, strict=True):
                    save_early(item, outcome)
        while sent and (ready := sent[0].outcomes) is not None:
            yield from zip(sent.popleft().items, ready, strict=True)
        while idle and following and len(sent) < _BLOCKS_AHEAD * len(workers):
            worker = idle.pop()
            call = worker.answer.remote(answer, list(map(_portable, following.items)))
            running[call] = worker, following
            sent.append(following)
            following = next(blocks, None)


def _blocks(items: Iterable[Item], engines: int) -> Iterator[_Block]:
    """A block for each engine at a time, so that a short file is shared out too."""
    held: list[Item] = []
    weight = 0

    def shared() -> Iterator[_Block]:
        size = max(-(-len(held) // engines), 1)
        return (_Block(held[at : at + size]) for at in range(0, len(held), size))

    for item in items:
        held.append(item)
        weight += ROWS_PER_BLOCK // pictures.ROWS_AHEAD if pictures.has_pictures(item) else 1
        if weight >= ROWS_PER_BLOCK * engines:
            yield from shared()
            held, weight = [], 0
    yield from shared()


def _portable(item: Item) -> Item:
    """With its pictures' bytes, since a worker may not have our disk."""
    try:
        if isinstance(item, Entry):
            prompt = pictures.with_files(item.prompt, pictures.file_bytes)
            return replace(item, prompt=prompt, cells=None)
        return replace(item, cells=None)
    except RequestError as error:
        return BadLine(item.line, str(error))


def _named(item: Item, outcome: Outcome) -> Outcome:
    if isinstance(outcome, QilnError) and pictures.has_pictures(item):
        return pictures.file_at_fault(item) or outcome
    return outcome
