"""How many threads are worth running."""

import contextlib
import ctypes
import math
import os
import sys
from pathlib import Path

SYSTEM = Path("/sys")


def _allowed() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def logical_cores() -> int:
    return len(_allowed())


def physical_cores() -> int:
    """The cores that this process may use, within its container's share of time."""
    if sys.platform == "darwin":
        count, size = ctypes.c_int(0), ctypes.c_size_t(4)
        ask = ctypes.CDLL(None).sysctlbyname
        ask(b"hw.physicalcpu", ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0))
        return count.value or logical_cores()
    cores = len({_siblings(cpu) for cpu in _allowed()})
    with contextlib.suppress(OSError, ValueError):  # no limit reads "max"
        quota, period = map(int, (SYSTEM / "fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def _siblings(cpu: int) -> str:
    try:
        return (SYSTEM / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)
