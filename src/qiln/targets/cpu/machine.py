"""What this process may use of the machine: processors, NUMA nodes, memory, instruction sets."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from qiln import _native
from qiln.errors import OptionError

SYS = Path("/sys")
PROC = Path("/proc")
MAX_CPU = 8191


def instruction_set() -> str:
    usable = _native.instruction_sets()
    chosen = os.environ.get("QILN_ISA") or usable[0]
    if chosen not in usable:
        raise OptionError(
            f"QILN_ISA={chosen} is not an instruction set that this processor can run; "
            f"unset it, or choose from {', '.join(usable)}"
        )
    return chosen


def processor() -> str:
    """What tells one kind from another, where the system says."""
    try:
        with open(PROC / "cpuinfo", encoding="ascii", errors="replace") as file:
            first = file.read(2048).partition("\n\n")[0]  # all of it is slow on many cores
    except OSError:
        return ""
    return ";".join(re.findall(r"^(?:vendor_id|cpu family|model|CPU (?:impl|part)).*", first, re.M))


def allowed_cpus() -> tuple[int, ...]:
    if hasattr(os, "sched_getaffinity"):
        return tuple(sorted(os.sched_getaffinity(0)))
    return tuple(range(os.cpu_count() or 1))


def cpu_allowance() -> int:
    """How many threads can run at once, given affinity and the control group's quota."""
    quotas: list[float] = [len(allowed_cpus())]
    for group in _control_groups("cpu"):
        words = _read(group / "cpu.max").split() or [
            _read(group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if len(words) == 2 and all(word.isdigit() for word in words) and int(words[1]):
            quotas.append(int(words[0]) / int(words[1]))
    return max(1, math.floor(min(quotas)))


def physical_cores(cpus: tuple[int, ...]) -> int:
    """Two threads of one core share its vector units, and only slow each other down."""
    topology = SYS / "devices/system/cpu"
    return len({_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


def allowed_threads() -> int:
    """The default number of threads."""
    return min(physical_cores(allowed_cpus()), cpu_allowance(), _native.MAX_THREADS)


def list_devices() -> dict[int, tuple[int, ...]]:
    """The usable CPUs of each device: a NUMA node, or an entry of QILN_DEVICES."""
    allowed = allowed_cpus()
    if by_hand := os.environ.get("QILN_DEVICES", "").strip():
        devices = dict(enumerate(map(_cpu_list, by_hand.strip(";").split(";"))))
        if not all(cpus and set(cpus) <= set(allowed) for cpus in devices.values()):
            raise OptionError(
                f"QILN_DEVICES={by_hand!r} must list CPUs for each device, as in '0-15;16-31', "
                f"from those that this process may use: {','.join(map(str, allowed))}"
            )
        return devices
    nodes = {
        int(node.name[4:]): tuple(c for c in _cpu_list(_read(node / "cpulist")) if c in allowed)
        for node in (SYS / "devices/system/node").glob("node[0-9]*")
    }
    return {node: nodes[node] for node in sorted(nodes) if nodes[node]} or {0: allowed}


def total_memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _control_groups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            limits.append(int(limit))
    return min(limits)


def _cpu_list(text: str) -> tuple[int, ...]:
    """Reads "0-3,8"; anything else gives no CPUs."""
    cpus: set[int] = set()
    for part in text.replace(" ", "").split(","):
        match = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) <= MAX_CPU:
            return ()
        cpus.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return tuple(sorted(cpus))


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, any of which may set a limit."""
    for line in _read(PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "" or controller in controllers.split(","):
            root = SYS / "fs/cgroup" / (controllers and controller)
            group = Path(path.lstrip("/"))
            yield from (root / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="ascii", errors="replace").strip()
    except OSError:
        return ""
