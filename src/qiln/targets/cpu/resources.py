"""Turns options into threads and KV pages, or refuses before anything is allocated."""

from qiln import _native
from qiln.errors import CapacityError, OptionError
from qiln.info import ModelInfo
from qiln.options import Options
from qiln.targets.cpu import machine
from qiln.wording import size_text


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
    side = 4096  # of a matrix that needs no padding
    size = _native.packed_size(info.weight_type if weights == "exact" else weights, side, side)
    return info.parameters * size // side**2


def plan_pages(options: Options, info: ModelInfo, weight_bytes: int) -> int:
    """A full context for every sequence, as far as the budget allows."""
    assert options.kv and options.ctx_len and options.max_batch
    kv = options.kv
    page_bytes = sum(layer.heads * _native.kv_head_bytes(kv, layer.head_dim) for layer in info.kv)
    one_sequence = -(-options.ctx_len // _native.PAGE)
    needed, memory = one_sequence * page_bytes, machine.total_memory()
    context = f"ctx_len={options.ctx_len} needs {size_text(needed)} of {options.kv} KV"
    if weight_bytes + needed > memory:
        raise CapacityError(
            f"{info.name} needs {size_text(weight_bytes)} for {options.weights} weights, and "
            f"{context}, but there is {size_text(memory)} of memory; "
            "choose a smaller ctx_len, kv or weights format"
        )
    spare = memory - weight_bytes
    if options.kv_memory is None:
        full_batch = one_sequence * options.max_batch
        return max(one_sequence, min(full_batch, spare // 2 // max(page_bytes, 1), 2**31 - 1))
    if not needed <= options.kv_memory <= spare:
        raise CapacityError(
            f"kv_memory is {size_text(options.kv_memory)}, but {context} and the weights leave "
            f"{size_text(spare)}; choose a value between those, or a smaller ctx_len"
        )
    return min(options.kv_memory // max(page_bytes, 1), 2**31 - 1)
