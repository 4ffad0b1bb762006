"""The native loop that replays a recording, on any number of threads.

All items of all calls are numbered in one sequence. Threads claim runs of them from one counter,
and add what they have finished to another. A barrier is a wait for that second count, and not for
the other threads, so one that is late, asleep or descheduled holds nobody up unless it has work.
"""

import enum
from collections.abc import Callable

from ggpy_cpu.target import host_architecture
from ggpy_cpu.vector.code import Code, Index, Pointer, Variable
from ggpy_cpu.vector.values import Value

SPINS = 200
"""How often a waiting thread looks before it starts to yield its core between looks."""
IDLE_LOOKS = 3000
"""How often a helper looks for another job before it parks: a millisecond or two."""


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


class Board(enum.IntEnum):
    """The words that threads share, with the busy ones in cache lines of their own."""

    CLAIMED = 0
    FINISHED = 16
    OPEN = 32  # the serial number of the job that helpers may join, or 0
    SERIAL = 33
    JOB = 34
    YIELD = 35  # the address of the system's function
    HELPING = 48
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


def _rest(code: Code, board: Pointer, looks: Variable) -> None:
    looks.value += 1
    if host_architecture() == "x86_64":
        code.call("llvm.x86.sse2.pause", [])
    with code.when(looks.value > SPINS):
        code.call_address(_address(board, Board.YIELD).address)


def _wait(code: Code, board: Pointer, pending: Callable[[], Value]) -> None:
    looks = Variable(code.index(0))
    with code.repeat(pending):
        _rest(code, board, looks)


def _work(code: Code, board: Pointer, job: Pointer, thread: Index) -> None:
    """Returns once every item is claimed."""
    pitch = job.at(Job.SCRATCH_PITCH).load()
    scratch = _address(job, Job.SCRATCH, "i8").at(pitch * thread)
    shares = job.at(Job.THREADS).load() * 2
    for call in code.loop(0, job.at(Job.CALLS).load()):
        _work_on(code, board, job.at(call * len(Entry) + len(Job)), shares, scratch)


def _work_on(code: Code, board: Pointer, entry: Pointer, shares: Value, scratch: Pointer) -> None:
    claimed, finished = board.at(Board.CLAIMED), board.at(Board.FINISHED)
    first, stop, after, grain = (entry.at(word).load() for word in list(Entry)[Entry.FIRST :])
    _wait(code, board, lambda: _read(finished) < after)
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


def lead(code: Code) -> None:
    """`lead(board, job)` runs a job, with any helpers that turn up. None is in it on return."""
    board, job = (Pointer(code.parameter("ptr"), "i64") for _ in range(2))
    for counter in (Board.CLAIMED, Board.FINISHED):
        board.at(counter).store(code.index(0))
    with code.when(job.at(Job.THREADS).load() > 1):
        serial = board.at(Board.SERIAL).load() + 1
        board.at(Board.SERIAL).store(serial)
        board.at(Board.JOB).store(job.address)
        _change("xchg", board.at(Board.OPEN), serial)
    _work(code, board, job, 0)
    _wait(code, board, lambda: _read(board.at(Board.FINISHED)) < job.at(Job.ITEMS).load())
    _change("xchg", board.at(Board.OPEN), 0)
    _wait(code, board, lambda: _read(board.at(Board.HELPING)) > 0)


def assist(code: Code) -> None:
    """`assist(board, thread)` joins each job that has room for it, until none comes for a while."""
    board, thread = Pointer(code.parameter("ptr"), "i64"), code.parameter()
    looks, latest = Variable(code.index(0)), Variable(code.index(0))
    with code.repeat(lambda: looks.value < IDLE_LOOKS):
        serial = _read(board.at(Board.OPEN))
        with code.when(serial > latest.value):
            latest.value = serial
            _change("add", board.at(Board.HELPING), 1)
            # The job may have closed meanwhile. If it has not, its leader now waits for us.
            with code.when(_read(board.at(Board.OPEN)).equals(serial)):
                job = _address(board, Board.JOB)
                with code.when(thread < job.at(Job.THREADS).load()):
                    _work(code, board, job, thread)
                    looks.value = code.index(0)
            _change("sub", board.at(Board.HELPING), 1)
        _rest(code, board, looks)
