"""The threads that help the caller through a job, and park when there is none."""

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable

import numpy as np

from ggpy_cpu import runner
from ggpy_cpu.native import routine_address
from ggpy_cpu.runner import Board
from ggpy_cpu.target import Target

_TWO_WORDS = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)  # called without the GIL


def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _Helper(threading.Thread):
    def __init__(self, assist: Callable[[int, int], None], board: np.ndarray, number: int) -> None:
        super().__init__(name=f"ggpy-cpu-{number}", daemon=True)
        self._assist = assist
        self._board = board
        self._number = number
        self._bell = threading.Lock()  # free means rung; far quicker to ring than an Event
        self.dismissed = False

    def run(self) -> None:
        while self._bell.acquire() and not self.dismissed:
            self._assist(self._board.ctypes.data, self._number)

    def wake(self) -> None:
        if self._bell.locked():
            self._bell.release()


def _dismiss(helpers: list[_Helper]) -> None:
    for helper in helpers:
        helper.dismissed = True
        helper.wake()


class Crew:
    """It runs one job at a time: callers hold their backend's lock."""

    def __init__(self, target: Target) -> None:
        self._lead = _TWO_WORDS(routine_address(target, runner.lead))
        self._assist = _TWO_WORDS(routine_address(target, runner.assist))
        self._helpers: list[_Helper] = []
        self._start_afresh()
        weakref.finalize(self, _dismiss, self._helpers)

    def _start_afresh(self) -> None:
        self._process = os.getpid()
        self._helpers.clear()
        self._board = np.zeros(Board.SIZE, np.int64)
        self._board[Board.YIELD] = _yield_address()
        self._board_address = self._board.ctypes.data

    def run(self, job: int, threads: int) -> None:
        if self._helpers and self._process != os.getpid():  # a fork leaves the helpers behind
            self._start_afresh()
        if threads > 1:
            self._hire(threads - 1)
            for helper in self._helpers[: threads - 1]:
                helper.wake()
        self._lead(self._board_address, job)

    def _hire(self, count: int) -> None:
        while len(self._helpers) < count:
            self._process = os.getpid()
            helper = _Helper(self._assist, self._board, len(self._helpers) + 1)
            try:
                helper.start()
            except RuntimeError:  # the system allows no more, and a job needs none
                return
            self._helpers.append(helper)
