"""The native loop that replays a recording, on any number of threads.

All items of all calls are numbered in one sequence. Threads claim runs of them from one counter,
and add what they have finished to another. A barrier is a wait for that second count, and not for
the other threads, so one that is late, asleep or descheduled holds nobody up unless it has work.
"""

import enum
from collections.abc import Callable

from ggpy_cpu.kernels.vector.code import Code, Index, Pointer, Variable
from ggpy_cpu.kernels.vector.values import Value
from ggpy_cpu.target import host_architecture

SPINS = 200
"""How many times a waiting thread polls before it starts to yield its core between polls."""
IDLE_POLLS = 3000
"""How many times a worker polls for another job before it parks: a millisecond or two."""


class Entry(enum.IntEnum):
    """The words that describe one call."""

    KERNEL = 0
    FIELDS = 1
    FIRST = 2  # the number of its first item
    STOP = 3
    AFTER = 4  # how many items must be finished before it starts
    GRAIN = 5  # the fewest items that are worth claiming


class Job(enum.IntEnum):
    """The words that describe a recording. Its entries follow."""

    CALLS = 0
    ITEMS = 1
    THREADS = 2
    SCRATCH = 3
    SCRATCH_PITCH = 4


class Shared(enum.IntEnum):
    """The words that threads share, with the busy ones in cache lines of their own."""

    CLAIMED = 0
    FINISHED = 16
    OPEN = 32  # the serial number of the job that workers may join, or 0
    SERIAL = 33
    JOB = 34
    YIELD = 35  # the address of the system's function
    ACTIVE_WORKERS = 48
    SIZE = 64


def _read(place: Pointer) -> Value:
    return place.address.code.emit(f"load atomic i64, {place.address} seq_cst, align 8", "i64")


def _change(how: str, place: Pointer, operand: Index) -> None:
    code = place.address.code
    code.emit(f"atomicrmw {how} {place.address}, {code.index(operand)} seq_cst", "i64")


def _replaced(place: Pointer, old: Value, new: Value) -> Value:
    code = old.code
    pair = code.emit(f"cmpxchg {place.address}, {old}, {new} seq_cst seq_cst", "{i64, i1}")
    return code.emit(f"extractvalue {pair}, 1", "i1")


def _address(words: Pointer, at: int, dtype: str = "i64") -> Pointer:
    return Pointer(words.at(at).cast("ptr").load(), dtype)


def _back_off(code: Code, shared: Pointer, polls: Variable) -> None:
    polls.value += 1
    if host_architecture() == "x86_64":
        code.call("llvm.x86.sse2.pause", [])
    with code.when(polls.value > SPINS):
        code.call_address(_address(shared, Shared.YIELD).address)


def _wait(code: Code, shared: Pointer, pending: Callable[[], Value]) -> None:
    polls = Variable(code.index(0))
    with code.repeat(pending):
        _back_off(code, shared, polls)


def _work(code: Code, shared: Pointer, job: Pointer, thread: Index) -> None:
    """Returns once every item is claimed."""
    pitch = job.at(Job.SCRATCH_PITCH).load()
    scratch = _address(job, Job.SCRATCH, "i8").at(pitch * thread)
    shares = job.at(Job.THREADS).load() * 2
    for call in code.loop(0, job.at(Job.CALLS).load()):
        _work_on(code, shared, job.at(call * len(Entry) + len(Job)), shares, scratch)


def _work_on(code: Code, shared: Pointer, entry: Pointer, shares: Value, scratch: Pointer) -> None:
    claimed, finished = shared.at(Shared.CLAIMED), shared.at(Shared.FINISHED)
    first, stop, after, grain = (entry.at(word).load() for word in list(Entry)[Entry.FIRST :])
    _wait(code, shared, lambda: _read(finished) < after)
    start = Variable(_read(claimed))
    with code.repeat(lambda: start.value < stop):
        # Long runs first, and short ones last, so that the threads finish together.
        left = stop - start.value
        count = (left // shares).at_least(grain).at_most(left)
        with code.when(_replaced(claimed, start.value, start.value + count)):
            kernel, fields = _address(entry, Entry.KERNEL), _address(entry, Entry.FIELDS)
            item = start.value - first
            code.call_address(kernel.address, fields, item, item + count, scratch)
            _change("add", finished, count)
        start.value = _read(claimed)


def run_job(code: Code) -> None:
    """`run_job(shared, job)` runs a job, with any workers that join. All have left on return."""
    shared, job = (Pointer(code.parameter("ptr"), "i64") for _ in range(2))
    for counter in (Shared.CLAIMED, Shared.FINISHED):
        shared.at(counter).store(code.index(0))
    with code.when(job.at(Job.THREADS).load() > 1):
        serial = shared.at(Shared.SERIAL).load() + 1
        shared.at(Shared.SERIAL).store(serial)
        shared.at(Shared.JOB).store(job.address)
        _change("xchg", shared.at(Shared.OPEN), serial)
    _work(code, shared, job, 0)
    _wait(code, shared, lambda: _read(shared.at(Shared.FINISHED)) < job.at(Job.ITEMS).load())
    _change("xchg", shared.at(Shared.OPEN), 0)
    _wait(code, shared, lambda: _read(shared.at(Shared.ACTIVE_WORKERS)) > 0)


def run_worker(code: Code) -> None:
    """`run_worker(shared, thread)` joins each job that has room, until it is idle for a while."""
    shared, thread = Pointer(code.parameter("ptr"), "i64"), code.parameter()
    polls, latest = Variable(code.index(0)), Variable(code.index(0))
    with code.repeat(lambda: polls.value < IDLE_POLLS):
        serial = _read(shared.at(Shared.OPEN))
        with code.when(serial > latest.value):
            latest.value = serial
            _change("add", shared.at(Shared.ACTIVE_WORKERS), 1)
            # The job may have closed meanwhile. If it has not, its caller now waits for us.
            with code.when(_read(shared.at(Shared.OPEN)).equals(serial)):
                job = _address(shared, Shared.JOB)
                with code.when(thread < job.at(Job.THREADS).load()):
                    _work(code, shared, job, thread)
                    polls.value = code.index(0)
            _change("sub", shared.at(Shared.ACTIVE_WORKERS), 1)
        _back_off(code, shared, polls)
