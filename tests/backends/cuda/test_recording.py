"""How launches are prepared and enqueued, with the driver mocked."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

import ggpy as gg
from ggpy.codegen.gpu.ranges import by_range
from ggpy.graph.dims import Sizes
from ggpy.runtime.backend import Buffer
from ggpy_cuda.runtime import driver
from ggpy_cuda.runtime.launch import Code, Launch, Scratch
from ggpy_cuda.runtime.recording import Recording
from tests.backends.cuda.dry_run import HOPPER

CODE = Code("kernel", "")


@pytest.fixture
def arguments(monkeypatch):
    """The first argument of each launch that is enqueued."""
    seen = []

    def prepared(function, threads, stream, given, *_, **__):
        words = [word for argument in given for word in argument]
        return SimpleNamespace(words=words, launch=lambda *grid: seen.append(words[0]))

    monkeypatch.setattr(driver, "PreparedLaunch", prepared)
    monkeypatch.setattr(driver, "static_shared_bytes", lambda function: 0)
    return seen


def at_its_size(nbytes):
    return Buffer(SimpleNamespace(ptr=nbytes), 0, nbytes)


def recorded(work):
    recorder = MagicMock(load=lambda codes: {x: MagicMock() for x in codes})
    return Recording(recorder, HOPPER, work, lambda x: at_its_size(x.nbytes), at_its_size)


def test_all_launches_of_a_call_get_the_same_scratch_after_it_has_grown(arguments):
    def launch(nbytes):
        return Launch(CODE, (1, 1), (Scratch(nbytes),))

    ranged = by_range(gg.dim("rows", 64), [8], lambda most: [launch(4096 if most == 8 else 256)])
    recording = recorded([launch(16), *ranged])
    for rows in (64, 8):
        recording.at(Sizes({"rows": rows}))()
    assert arguments == [256, 256, 4096, 4096]


def test_a_result_is_redirected_in_the_last_launch_and_for_one_call(arguments):
    first, last = gg.input("first", 8), gg.input("last", 16)
    replay = recorded([Launch(CODE, (1, 1), (x,), results=(x,)) for x in (first, last)]).at(
        Sizes({})
    )
    assert list(replay.results) == [64]
    replay.redirected(64, 999)
    replay()
    assert arguments == [32, 999, 32, 64]
