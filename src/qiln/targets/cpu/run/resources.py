"""Turns options into threads and KV pages, or refuses before anything is allocated."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

from qiln import _native
from qiln.errors import CapacityError, OptionError
from qiln.info import DRAFT, GraphInfo, ModelInfo
from qiln.options import LARGEST, Options
from qiln.targets.cpu import machine
from qiln.wording import size_text

SLOTS_EACH = 4  # of recurrent state: two for a running sequence, and two snapshots
LEAST_SLOTS = 16
LEAST_CONTEXT = 4096  # memory shortens the default context no further
_CONTEXT_STEP = 1024


def plan_threads(options: Options) -> list[tuple[int, tuple[int, ...]]]:
    """For each device, its number of threads and the CPUs to pin them to, if any."""
    if options.devices is None:
        return [(options.threads or machine.allowed_threads(), ())]
    known = machine.list_devices()
    for device in options.devices:
        if device not in known:
            listed = "; ".join(f"{d} (CPUs {','.join(map(str, c))})" for d, c in known.items())
            raise OptionError(f"there is no device {device}; this machine has {listed}")
    chosen = [known[device] for device in options.devices]
    cores = [machine.physical_cores(cpus) for cpus in chosen]
    threads = options.threads or max(len(chosen), min(sum(cores), machine.cpu_allowance()))
    if threads < len(chosen):
        raise OptionError(f"{len(chosen)} devices need a thread each, but threads={threads}")
    counts = [1] * len(chosen)
    for _ in range(threads - len(chosen)):
        counts[min(range(len(chosen)), key=lambda d: counts[d] / cores[d])] += 1
    return list(zip(counts, chosen, strict=True))


def is_crowded(plan: list[tuple[int, tuple[int, ...]]]) -> bool:
    pinned = {cpu for _, cpus in plan for cpu in cpus}
    threads = sum(count for count, _ in plan)
    return threads > min(machine.cpu_allowance(), len(pinned) or threads)


def least_weight_bytes(info: ModelInfo, weights: str) -> int:
    if weights == "checkpoint":
        return info.parameters * min(info.packed_bits, 8) // 8
    side = 4096  # of a matrix that needs no padding
    size = _native.packed_size(info.weight_type if weights == "exact" else weights, side, side)
    return info.parameters * size // side**2


@dataclass(eq=False, repr=False)
class MemoryPlan:
    pages: int
    window: int  # 0 if no layer's is shorter than the context
    window_pages: int
    state_slots: int


def default_context(
    options: Options, info: ModelInfo, weight_bytes: int, long_beyond: Iterable[int] = ()
) -> int:
    """The model's own, as far as one sequence fits the budget.

    LongRoPE's factors for contexts over `long_beyond` would change short prompts' results too.
    """
    limits = [info.trained_context, info.max_context or LARGEST["ctx_len"], LARGEST["ctx_len"]]
    longest = min(*limits, *(each for each in long_beyond if each >= LEAST_CONTEXT))
    budget = options.kv_memory or (machine.total_memory() - weight_bytes) // 2
    lengths = range(LEAST_CONTEXT, longest + _CONTEXT_STEP, _CONTEXT_STEP)
    fitting = bisect_right(lengths, budget, key=_Sizes(options, info, info.main).needed)
    return min(longest, lengths[fitting - 1] if fitting else LEAST_CONTEXT)


def kv_bytes_per_token(graph: GraphInfo, kv: str) -> int:
    pages = (_native.kv_page_bytes(kv, each.heads, each.head_dim, each.rotary) for each in graph.kv)
    return sum(pages) // _native.PAGE


class _Sizes:
    """Of one sequence's memory."""

    def __init__(self, options: Options, info: ModelInfo, graph: GraphInfo) -> None:
        assert options.kv and options.prefill_chunk
        self._chunk = options.prefill_chunk
        self._page_bytes = self._window_bytes = self.window = 0
        # A draft head has a page for each of its model's.
        serves = info.has_draft_head and graph.name == info.main.name != DRAFT
        for layer in (*graph.kv, *(info.graph(DRAFT).kv if serves else ())):
            size = _native.kv_page_bytes(options.kv, layer.heads, layer.head_dim, layer.rotary)
            if layer.window and layer.window < _native.MAX_POSITION:
                self._window_bytes += size
                self.window = max(self.window, layer.window)
            else:
                self._page_bytes += size
        self.state_bytes = 4 * sum(map(prod, graph.states))

    def pages(self, ctx_len: int) -> tuple[int, int]:
        """Those of full attention, and those of the window."""
        pages = -(-ctx_len // _native.PAGE)
        return pages, min(pages, (self.window + self._chunk) // _native.PAGE + 2)

    def needed(self, ctx_len: int) -> int:
        pages, window_pages = self.pages(ctx_len)
        kv_bytes = pages * self._page_bytes + window_pages * self._window_bytes
        return kv_bytes + SLOTS_EACH * self.state_bytes


def plan_pages(
    options: Options, info: ModelInfo, graph: GraphInfo, weight_bytes: int
) -> MemoryPlan:
    """A full context for every sequence, as far as the budget allows. None of it is touched yet."""
    assert options.max_batch
    sizes, ctx_len = _Sizes(options, info, graph), options.ctx_len
    ctx_len = ctx_len or default_context(options, info, weight_bytes)
    (pages, window_pages), needed = sizes.pages(ctx_len), sizes.needed(ctx_len)
    window, state_bytes = sizes.window, sizes.state_bytes
    memory = machine.total_memory()
    context = f"ctx_len={ctx_len} needs {size_text(needed)} of {options.kv} KV"
    if weight_bytes + needed > memory:
        raise CapacityError(
            f"{info.name} needs {size_text(weight_bytes)} for {options.weights} weights, and "
            f"{context}, but there is {size_text(memory)} of memory; "
            "choose a smaller ctx_len, kv or weights format"
        )
    spare = memory - weight_bytes
    if options.kv_memory is not None and not needed <= options.kv_memory <= spare:
        raise CapacityError(
            f"kv_memory is {size_text(options.kv_memory)}, but {context} and the weights leave "
            f"{size_text(spare)}; choose a value between those, or a smaller ctx_len"
        )
    budget = options.kv_memory or max(needed, min(needed * options.max_batch, spare // 2))

    def share(each: int) -> int:
        return min(each * budget // needed, 2**31 - 1) if needed else each

    if not 0 < window < ctx_len:
        window = window_pages = 0
    slots = share(SLOTS_EACH) if state_bytes else 0
    if slots and options.kv_memory is None:  # a small batch, too, has conversations to remember
        slots = max(slots, min(LEAST_SLOTS, (spare // 2 - budget) // state_bytes))
    return MemoryPlan(share(pages), window, share(window_pages), slots)
