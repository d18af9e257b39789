"""Turns options into threads and KV pages, or refuses before anything is allocated."""

from dataclasses import dataclass
from math import prod

from qiln import _native
from qiln.errors import CapacityError, OptionError
from qiln.info import GraphInfo, ModelInfo
from qiln.options import Options
from qiln.targets.cpu import machine
from qiln.wording import size_text

SLOTS_EACH = 4  # of recurrent state: two for a running sequence, and two snapshots
LEAST_SLOTS = 16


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


def plan_pages(
    options: Options, info: ModelInfo, graph: GraphInfo, weight_bytes: int
) -> MemoryPlan:
    """A full context for every sequence, as far as the budget allows."""
    assert options.kv and options.ctx_len and options.max_batch and options.prefill_chunk
    page_bytes = window_bytes = window = 0
    for layer in graph.kv:
        size = layer.heads * _native.kv_head_bytes(options.kv, layer.head_dim)
        if layer.window and layer.window < _native.MAX_POSITION:
            window_bytes, window = window_bytes + size, max(window, layer.window)
        else:
            page_bytes += size
    state_bytes = 4 * sum(map(prod, graph.states))
    pages = -(-options.ctx_len // _native.PAGE)
    window_pages = min(pages, (window + options.prefill_chunk) // _native.PAGE + 2)
    needed = pages * page_bytes + window_pages * window_bytes + SLOTS_EACH * state_bytes
    memory = machine.total_memory()
    context = f"ctx_len={options.ctx_len} needs {size_text(needed)} of {options.kv} KV"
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

    if not 0 < window < options.ctx_len:
        window = window_pages = 0
    slots = share(SLOTS_EACH) if state_bytes else 0
    if slots and options.kv_memory is None:  # a small batch, too, has conversations to remember
        slots = max(slots, min(LEAST_SLOTS, (spare // 2 - budget) // state_bytes))
    return MemoryPlan(share(pages), window, share(window_pages), slots)
