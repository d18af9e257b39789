"""The defaults follow what the process is allowed, and what cannot fit is refused beforehand."""

import os

import pytest

from qiln.errors import CapacityError, OptionError
from qiln.options import Options
from qiln.targets.cpu import machine
from qiln.targets.cpu.run import resources


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Stands in for /sys and /proc: eight cores of two threads each, on two NUMA nodes."""

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(machine, "SYS", tmp_path / "sys")
    monkeypatch.setattr(machine, "PROC", tmp_path / "proc")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    for cpu in range(16):
        siblings = f"{cpu % 8},{cpu % 8 + 8}"
        write(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", siblings)
    write("sys/devices/system/node/node0/cpulist", "0-3,8-11")
    write("sys/devices/system/node/node1/cpulist", "4-7,12-15")
    write("proc/self/cgroup", "0::/jobs/one")
    return write


def test_the_default_is_one_thread_for_each_physical_core(system):
    assert machine.allowed_threads() == 8


def test_the_default_follows_affinity(system, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 8, 1})
    assert machine.allowed_threads() == 2
    assert machine.list_devices() == {0: (0, 1, 8)}


@pytest.mark.parametrize(("quota", "threads"), [("250000", 2), ("50000", 1), ("max", 8)])
def test_the_default_follows_the_quota_of_any_enclosing_group(system, quota, threads):
    system("sys/fs/cgroup/jobs/cpu.max", f"{quota} 100000")
    system("sys/fs/cgroup/jobs/one/cpu.max", "max 100000")
    assert machine.allowed_threads() == threads


def test_the_default_follows_a_first_version_quota(system):
    system("proc/self/cgroup", "4:cpu,cpuacct:/docker/1\n3:memory:/docker/1")
    system("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "300000")
    system("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000")
    system("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000000")
    assert (machine.allowed_threads(), machine.total_memory()) == (3, 1000000)


def test_threads_beyond_the_allowance_do_not_spin(system):
    crowded = [resources.is_crowded(resources.plan_threads(Options(threads=n))) for n in (16, 17)]
    assert crowded == [False, True]


def test_devices_are_numa_nodes_that_share_the_threads(system):
    first, second = (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)
    assert resources.plan_threads(Options(devices=(0, 1))) == [(4, first), (4, second)]
    assert resources.plan_threads(Options(devices=(1, 0), threads=5)) == [(3, second), (2, first)]
    with pytest.raises(OptionError, match="a thread each"):
        resources.plan_threads(Options(devices=(0, 1), threads=1))


def test_devices_can_be_defined_by_hand(system, monkeypatch):
    monkeypatch.setenv("QILN_DEVICES", "0-1, 5; 2-3")
    assert machine.list_devices() == {0: (0, 1, 5), 1: (2, 3)}


@pytest.mark.parametrize("text", ["0-1;;2", "3-1", "zero", "0;99", "0-99999999999"])
def test_bad_device_lists_are_refused(system, monkeypatch, text):
    monkeypatch.setenv("QILN_DEVICES", text)
    with pytest.raises(OptionError, match="QILN_DEVICES"):
        machine.list_devices()


@pytest.mark.parametrize(
    ("memory", "options", "words"),
    [
        (10**4, {}, r"needs \d+.\d kB for q6 weights.* there is 10.0 kB of memory"),
        (10**8, {"ctx_len": 2**22}, r"ctx_len=4194304 needs \d.\d GB of q8 KV"),
        (10**8, {"kv_memory": 1000}, r"kv_memory is 1.0 kB, but ctx_len=256 needs"),
        (10**8, {"kv_memory": 10**9}, r"kv_memory is 1.0 GB, .* leave 99.\d MB"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_sizes(
    system, tiny_llama, open_runner, memory, options, words
):
    system("sys/fs/cgroup/jobs/one/memory.max", str(memory))
    with pytest.raises(CapacityError, match=words):
        open_runner(tiny_llama, **options)


def test_another_targets_option_is_refused_by_name(tiny_llama, open_runner):
    with pytest.raises(OptionError, match="cannot honour mos"):
        open_runner(tiny_llama, mos=2)
