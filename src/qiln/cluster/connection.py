"""Joining a cluster, and sizing engines to its nodes."""

import logging
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

import ray

from qiln.errors import CapacityError, OptionError, TargetError
from qiln.llm import LLM
from qiln.progress import notice
from qiln.wording import first_line

ROWS_PER_BLOCK = 128  # enough to keep a batch full, and little to redo when a worker dies
_CONNECT_SECONDS = 5
_PATH_OR_NAME = ("model", "speculate", "tokenizer", "chat_template", "calibration")
_FOLDERS = ("cache_dir", "prefix_cache_dir")  # which may not exist yet


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Leaves the cluster afterwards, unless this process had already joined one."""
    if ray.is_initialized():
        yield
        return
    if not address or "://" in address:  # Ray Data does not work through Ray Client
        raise OptionError(f"give Ray's address as HOST:PORT or auto, not {address!r}")
    try:
        if address not in ("auto", "local"):
            _require_listener(address)
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise TargetError(
            f"cannot join a Ray cluster at {address}: {first_line(error)}; "
            "`ray start --head` starts one, and prints its address"
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def _require_listener(address: str) -> None:
    """Ray itself would go on trying a wrong address for many minutes."""
    parts = urlsplit(f"//{address}")
    if not parts.hostname or not parts.port:
        raise ValueError("write it as HOST:PORT")
    socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()


@dataclass(frozen=True)
class Layout:
    engines: int
    cpus: int  # for each engine

    @property
    def reserved_cpus(self) -> int:
        """Were every CPU reserved, the tasks that read and write rows would wait for ever."""
        return self.cpus - 1


class Worker:
    def __init__(self, llm_arguments: Mapping[str, Any]) -> None:
        self._llm_arguments = llm_arguments

    @cached_property
    def llm(self) -> LLM:
        # Not in the constructor, where Ray would report a refusal as the death of an actor.
        return LLM(**self._llm_arguments)


def lay_out(engines: int | None, threads: int | None) -> Layout:
    """By default a node gets one engine, which then batches the most requests per weight read."""
    for name, value in (("the number of engines", engines), ("threads", threads)):
        if value is not None and (not isinstance(value, int) or value < 1):
            raise OptionError(f"{name} must be 1 or more, not {value!r}")
    if not ray.is_initialized():
        raise TargetError("this process has not joined a Ray cluster; call ray.init() first")
    counts = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    nodes = [count for count in counts if count]
    if not nodes:
        if engines and threads:  # an autoscaler may yet add the nodes
            return Layout(engines, threads)
        raise CapacityError("the Ray cluster has no CPUs; add a node, or give engines and threads")
    engines_per_node = -(-(engines or 1) // len(nodes))
    cpus = threads or max(min(nodes) // engines_per_node, 1)
    if cpus > max(nodes):
        raise CapacityError(f"threads is {cpus}, but Ray's largest node has {max(nodes)} CPUs")
    room = sum(count // cpus for count in nodes)
    if engines and engines > room:
        notice(
            f"the cluster has CPUs for {room} engines, not {engines}; add nodes, or ask for fewer"
        )
    return Layout(engines or room, cpus)


def for_other_nodes(model: Any, layout: Layout, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for `LLM` in a worker, whose working folder is not ours."""
    portable = {**arguments, "model": model}
    for name, value in portable.items():
        if name in _PATH_OR_NAME and not (name == "speculate" and value in ("lookup", "off")):
            portable[name] = _absolute(value)
        elif name in _FOLDERS and value is not None:
            portable[name] = os.path.abspath(os.path.expanduser(value))
    if isinstance(adapters := portable.get("adapters"), Mapping):
        portable["adapters"] = {name: _absolute(source) for name, source in adapters.items()}
    # An engine that has a node to itself picks its threads there, from the physical cores.
    shares_a_node = any(node["Resources"].get("CPU", 0) >= 2 * layout.cpus for node in ray.nodes())
    if shares_a_node and portable.get("target") != "qaic":
        portable["threads"] = layout.cpus
    return portable


def _absolute(source: Any) -> Any:
    with suppress(TypeError):  # held in memory
        if os.path.exists(path := os.path.expanduser(source)):
            return os.path.abspath(path)
    return source
